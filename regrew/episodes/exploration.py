"""What keeps a policy exploring while it learns from replay: a bonus for its entropy, and noise that persists.

Both fade with the `steps` taken since rewards first differed. A Gaussian's spread is measured in a `unit`, which is
None for choices.
"""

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
_HOLDING = 4  # one lane in this many holds continuous noise, since held torques topple a robot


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


def holds(key: Key, lanes: Lanes, unit: Array | None, steps: Array, length: int) -> Array:
    """Returns for how many steps each lane keeps its noise. Noise that persists reaches places that jitter does not."""
    chance, scale = jax.vmap(lambda key: jax.random.uniform(key, (2,)), out_axes=1)(lanes.keys(key))
    may = (unit is None) | (steps == 0) | (lanes.index() % _HOLDING == 0)
    holding = may & (chance < 1 / (1 + (steps / _FADING) ** 2))
    return jnp.where(holding, jnp.ceil(length ** jnp.sqrt(scale)), 1).astype(jnp.int32)


def _log_spread(distribution: Any, unit: Array) -> Array:
    return jnp.broadcast_to(distribution.log_std - jnp.log(unit), jnp.shape(distribution.mean))
