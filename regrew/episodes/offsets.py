"""A constant in every step's reward, kept out of the critic, whose error in fitting it would hide the rest."""

from typing import NamedTuple

import jax.numpy as jnp

from regrew.core import checks, moments
from regrew.core.types import Array, Scalar
from regrew.episodes.rollout import Steps
from regrew.problems.lanes import Lanes

_DWARFS = 16  # the least offset, in mean deviations of the rewards


class Offset(NamedTuple):
    """The constant of each channel. A run that was stored without it had zeros."""

    values: Array


def common_offset(rewards: Array, steps: Steps, horizon: int, lanes: Lanes) -> Offset:
    """Returns the mean reward if that dwarfs the rewards' differences and no episode ends early, and otherwise 0."""

    def mean(values: Array) -> Array:
        return lanes.sum(jnp.where(steps.alive[..., None], values, 0).sum(0)) / lanes.sum(steps.alive.sum(0))

    centre, early = moments.centre(rewards, mean), lanes.sum((steps.terminated & (steps.time + 1 < horizon)).sum(0))
    return Offset(jnp.where((early == 0) & (jnp.abs(centre) > _DWARFS * mean(jnp.abs(rewards - centre))), centre, 0))


def removed(offset: Offset, rewards: Array, steps: Steps, left: Array, discount: Scalar) -> Array:
    """Returns rewards with the same advantages: a last step is charged the constants of the steps `left`."""
    rate = jnp.log(jnp.maximum(checks.floating(discount), 1e-30))
    missed = jnp.where(rate < 0, discount * jnp.expm1(left * rate) / jnp.expm1(jnp.where(rate < 0, rate, -1)), left)
    charged = jnp.where(steps.terminated, missed, 0)[..., None] * offset.values
    return jnp.where(steps.alive[..., None], rewards - offset.values - charged, 0).astype(rewards.dtype)
