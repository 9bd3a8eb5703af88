"""How good a deployed model is, how far it is from stable, and whether retraining would get there."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from regrew.core import checks, moments, programs
from regrew.core.params import as_params
from regrew.core.types import Array, Key, Params
from regrew.performative.deployment import drawn, without_score_term
from regrew.performative.retraining import retrained
from regrew.problems.base import BaseProblem
from regrew.problems.evaluation import evaluate
from regrew.prox import Regularizer

_ROUNDS = 10


class Risk(NamedTuple):
    mean: Array
    stderr: Array


def risk(problem: BaseProblem, regularizer: Regularizer | None, params: Params, key: Key, samples: int) -> Risk:
    """Estimates the performative risk, E_{z~D(θ)} ℓ(θ, z) + G(θ).

    Args:
        problem: A performative problem, whose samples z depend on θ and whose reward is −ℓ(θ, z).
        regularizer: G, or None.
        params: The parameters θ.
        key: A PRNG key.
        samples: How many to draw.

    Returns:
        Its `mean`, and that estimate's `stderr`.

    >>> import jax, regrew as rg
    >>> prices = rg.performative.problem(lambda t, key: 1 + t / 4, lambda t, z: t**2 / 2 - t * z)
    >>> float(rg.performative.risk(prices, None, 2.0, jax.random.key(0), 2).mean)
    -1.0
    """
    reward = evaluate(problem, params, key, samples)
    return Risk(-reward.mean + (0 if regularizer is None else regularizer.value(params)), reward.stderr)


def instability(problem: BaseProblem, regularizer: Regularizer | None, params: Params, key: Key, samples: int) -> Array:
    """Returns how far one round of retraining moves θ; the stable point is within that over 1 − its rate.

    Args:
        problem: A performative problem, whose samples z depend on θ and whose reward is −ℓ(θ, z).
        regularizer: G, or None.
        params: The parameters θ.
        key: A PRNG key.
        samples: How many to draw for each expectation.

    Returns:
        The length of that move.

    >>> import jax, regrew as rg
    >>> prices = rg.performative.problem(lambda t, key: 1 + t / 4, lambda t, z: t**2 / 2 - t * z)
    >>> print(f"{rg.performative.instability(prices, None, 0.0, jax.random.key(0), 1):.2f}")
    1.00
    """
    return _moves(problem, regularizer, params, key, samples, 1)[0]


def contraction_rate(
    problem: BaseProblem, regularizer: Regularizer | None, params: Params, key: Key, samples: int
) -> Array:
    """Returns the factor by which a round of retraining from θ multiplies the error: it converges if below 1.

    The rounds share their random numbers, so sampling noise does not hide the rate. Start away from the stable
    point: the result is 0 if the second round does not move.

    Args:
        problem: A performative problem, whose samples z depend on θ and whose reward is −ℓ(θ, z).
        regularizer: G, or None.
        params: The parameters θ.
        key: A PRNG key.
        samples: How many to draw for each expectation.

    Returns:
        The second round's move over the first one's.

    >>> import jax, regrew as rg
    >>> prices = rg.performative.problem(lambda t, key: 1 + t / 4, lambda t, z: t**2 / 2 - t * z)
    >>> print(f"{rg.performative.contraction_rate(prices, None, 0.0, jax.random.key(0), 1):.2f}")
    0.25
    """
    moves = _moves(problem, regularizer, params, key, samples, _ROUNDS)
    last = jnp.maximum(jnp.cumprod(moves > 1e-3 * moves[0]).sum() - 1, 1)  # later moves are lost in rounding
    return jnp.where(moves[0] == 0, 0, moves[last] / moves[last - 1])


def _moves(
    problem: BaseProblem, regularizer: Regularizer | None, params: Params, key: Key, samples: int, rounds: int
) -> Array:
    """Returns the lengths of the rounds' moves, NaN from one that found no minimum."""
    still, lanes = without_score_term(problem, "samples", samples)

    def run(params: Params, key: Key, regularizer: Regularizer | None) -> Array:
        def retrain(params: Params, _: None) -> tuple[Params, Array]:
            losses, _report = drawn(still, lanes, params, key)
            move, trouble = retrained(lambda point: losses(point).sum(), regularizer, params)
            return optax.apply_updates(params, move), jnp.where(trouble, jnp.nan, moments.norm(move))

        return jax.lax.scan(retrain, params, length=rounds)[1]

    return programs.call(run, as_params(params), checks.key(key), regularizer, owner=problem)
