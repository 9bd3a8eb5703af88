"""Running means and variances."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from regrew.core.devices import contract
from regrew.core.moments import pooled
from regrew.core.types import Array
from regrew.problems.lanes import Lanes


class Moments(NamedTuple):
    """Until the first update, they leave values as they are."""

    mean: Array
    variance: Array
    seen: Array

    @staticmethod
    def start(shape: tuple[int, ...]) -> "Moments":
        return Moments(jnp.zeros(shape), jnp.ones(shape), jnp.zeros(()))

    def updated(self, values: Array, weights: Array, lanes: Lanes, memory: Any = jnp.inf) -> "Moments":
        """Adds `values` (time, lanes, ...) with `weights` (time, lanes). The past counts as `memory` at most."""
        weights = lanes.masked(weights.T.astype(self.mean.dtype)).T
        count = lanes.combine(weights.sum())
        mean = lanes.combine(contract(weights, values, 2)) / count
        variance = lanes.combine(contract(weights, (values - mean) ** 2, 2)) / count
        total = jnp.minimum(self.seen, memory) + count
        return Moments(*pooled(self[:2], (mean, variance), count / total), total)

    @property
    def spread(self) -> Array:
        """Never 0, nor lost in the rounding of the mean."""
        return jnp.sqrt(self.variance + 1e-10 * self.mean**2 + 1e-20)

    def standard(self, values: Array) -> Array:
        """Clipped, since an entry that has never varied has no scale yet."""
        return jax.lax.clamp(-5.0, (values - self.mean) / self.spread, 5.0)
