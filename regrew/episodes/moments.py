"""Running means and variances."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from regrew.core import moments
from regrew.core.devices import contract
from regrew.core.types import Array
from regrew.problems.lanes import Lanes


class Moments(NamedTuple):
    """Until the first update, they leave values as they are."""

    mean: Array
    variance: Array  # as `moments.square` gives it
    seen: Array

    @staticmethod
    def start(shape: tuple[int, ...]) -> Moments:
        return Moments(jnp.zeros(shape), jnp.ones(shape), jnp.zeros(()))

    def updated(self, values: Array, weights: Array, lanes: Lanes, memory: Any = jnp.inf, recency: int = 0) -> Moments:
        """Adds `values` (time, lanes, ...) with `weights` (time, lanes).

        The past counts as `memory` at most, and the t-th value counts as t to the power `recency`.
        """
        weights = lanes.masked(weights.T.astype(self.mean.dtype)).T
        count = lanes.combine(weights.sum())

        def average(values: Array) -> Array:
            return lanes.combine(contract(weights, values, 2)) / count

        mean = average(values)
        variance = moments.square(moments.root_mean_square(values - mean, average))
        total = jnp.minimum(self.seen, memory) + count
        share = 1 - (1 - count / total) ** (recency + 1) if recency else count / total
        return Moments(*moments.pooled((self.mean, self.variance), (mean, variance), share), total)

    @property
    def spread(self) -> Array:
        """Never 0, nor lost in the rounding of the mean."""
        return jnp.maximum(jnp.hypot(moments.root(self.variance), 1e-5 * self.mean), 1e-30)

    def standard(self, values: Array) -> Array:
        """Clipped, since an entry that has never varied has no scale yet."""
        return jnp.clip((values - self.mean) / self.spread, -5.0, 5.0)
