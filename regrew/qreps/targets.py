"""What a sampled round takes the next state to be worth: the critic's value, the episode's own return, or a mix.

The critic has little noise, but it cannot see the time left, and a network's errors would move the optimum. The
episode's return is unbiased for the problem's objective.
"""

from typing import NamedTuple

import jax.numpy as jnp

from regrew.core.types import Array, Scalar

_FADING_ROUNDS = 24
_LONGEST_DISCOUNT = 0.99
_DAMPING = 0.1  # A network critic that follows the whole gradient flattens the differences between actions.


class Target(NamedTuple):
    """x′ is worth `discount`·V(x′), plus `trace` times the discounted return from there, itself so defined: TD(λ).

    Attributes:
        lookahead: The weight of the gradient through V(x′).
        past_limit: Whether V(x′) counts at a time limit too.
        floor: From 0 to 1, how firmly rare actions are kept from vanishing.
    """

    discount: Scalar
    trace: Scalar = 0.0
    lookahead: Scalar = 1.0
    past_limit: bool = False
    floor: Scalar = 0.0


RETURNS = Target(discount=0.0, trace=1.0)


def fading(discount: Scalar, rounds: Array) -> Target:
    """Starts with a critic that is quick to learn, and tends to `RETURNS`.

    Until then the target may prefer the wrong action, so the others are kept in play.
    """
    share = 1 / (1 + (rounds / _FADING_ROUNDS) ** 6)
    return Target(
        share * jnp.minimum(discount, _LONGEST_DISCOUNT), 1 - share, _DAMPING, past_limit=True, floor=share ** (1 / 3)
    )
