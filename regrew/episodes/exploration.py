"""What keeps a policy exploring while it learns from replay: a bonus for its entropy, and noise that persists.

Both fade with the `steps` taken since rewards first differed. A Gaussian's spread is measured in a `unit`, which is
None for choices.

With many continuous actions, strong or held noise topples a robot, and so do the first moves of a policy whose critic
sees only a few steps ahead. Unless that ends the episode, it may then learn to crawl. Hence a gentle start.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from regrew import distributions
from regrew.core.types import Array, Key
from regrew.problems.lanes import Lanes

_LEAST_WEIGHT, _FIRST_WEIGHT, _MOST_WEIGHT = 1e-3, 0.03, 0.3  # of the bonus, beside rewards of size 1
_INTEGRAL, _PROPORTIONAL = 0.2, 2.0  # the gains that steer the weight's logarithm
_WALL = 10  # how steeply the bonus falls for a mean outside the box
_FADING = 10_000  # steps
_SOFTENING = 0.65  # of the first noise, at most
_HOLDING = 4  # one lane in this many holds continuous noise
_PERSISTENCE = 0.6  # the least chance that such a lane holds it, while episodes end early


def spread_bonus(distribution: Any, unit: Array) -> Array:
    """Returns one Gaussian's entropy, bent to peak at the spread `unit`, and with the mean inside its bounds."""
    log_spread, outside = _log_spread(distribution, unit), 0.0
    if isinstance(distribution, distributions.ClippedNormal):
        outside = (distribution.mean - jnp.clip(distribution.mean, distribution.low, distribution.high)) / unit
    return jnp.sum(log_spread - jnp.exp(2 * log_spread) / 2 - _WALL * outside**2)


def shortfall(distribution: Any, unit: Array | None, steps: Array) -> Array:
    """Returns how much less random one distribution is than it should be."""
    if unit is not None:
        return jnp.log(0.03 + 0.77 / (1 + steps / (2 * _FADING))) - _log_spread(distribution, unit).mean()
    if isinstance(distribution, distributions.Bits):
        most = distribution.logits.size * np.log(2)
    else:
        most = jnp.log(jnp.isfinite(distribution.log_probs).sum(-1)).sum()
    share = distribution.entropy() / jnp.where(most > 0, most, 1)
    return jnp.where(most > 0, 2 * (0.2 + 0.5 / (1 + steps / _FADING) - share), 0)


def first_log_weight() -> Array:
    return jnp.log(jnp.array(_FIRST_WEIGHT, float))


def steered(log_weight: Array, shortfall: Array) -> tuple[Array, Array]:
    """Returns the new slow part of the bonus's weight, and the weight to use now."""
    shortfall = jnp.clip(shortfall, -0.5, 0.5)
    log_weight = jnp.clip(log_weight + _INTEGRAL * shortfall, np.log(_LEAST_WEIGHT), np.log(_MOST_WEIGHT))
    return log_weight, jnp.minimum(jnp.exp(log_weight + _PROPORTIONAL * shortfall), _MOST_WEIGHT)


def gentleness(unit: Array | None, ends_early: Array) -> Array:
    """Returns how gently to start, from 0 to 1. Where a fall ends the episode, it would only teach standing still."""
    return jnp.where(ends_early, 0, 0 if unit is None else 1 - 1 / unit.size)


def patience(gentleness: Array) -> Array:
    """Returns the steps for which only the critic learns."""
    return _FADING / 2 * gentleness


def noise_filter(
    key: Key, lanes: Lanes, unit: Array | None, ends_early: Array, steps: Array, length: int
) -> Callable[[Array], Array]:
    """Returns what to do to a segment's noise, (time, lanes, ...): hold it in some lanes, and soften it at first.

    Noise that persists reaches places that jitter does not. Until rewards differ, nothing is held back. Holding
    goes on while episodes end early, since jitter may leave a robot in a gait that ends in a fall.
    """
    chance, scale = jax.vmap(lambda key: jax.random.uniform(key, (2,)), out_axes=1)(lanes.keys(key))
    gentle = jnp.where(steps > 0, gentleness(unit, ends_early), 0)
    may = (unit is None) | (steps == 0) | (lanes.index() % _HOLDING == 0)
    least = _PERSISTENCE * (ends_early & (unit is not None))
    holding = may & (chance < jnp.maximum(1 / (1 + (steps / _FADING) ** 2), least))
    hold = jnp.where(holding, jnp.ceil(length ** ((1 - gentle) * jnp.sqrt(scale))), 1).astype(jnp.int32)
    loudness = 1 - _SOFTENING * gentle / (1 + (steps / (2 * _FADING)) ** 2)
    rows, columns = jnp.arange(length)[:, None] // hold * hold, jnp.arange(len(hold))
    return lambda noise: loudness.astype(noise.dtype) * noise[rows, columns]


def _log_spread(distribution: Any, unit: Array) -> Array:
    return jnp.broadcast_to(distribution.log_std - jnp.log(unit), jnp.shape(distribution.mean))
