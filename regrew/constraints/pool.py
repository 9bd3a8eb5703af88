"""Running moments of the reward and the costs, pooled over batches of any size."""

from typing import NamedTuple

import jax.numpy as jnp

from regrew.core import moments
from regrew.core.types import Array, Scalar


class PooledMoments(NamedTuple):
    """Weighted moments of samples. Arrays have one entry for each channel: the reward, then each cost."""

    weight: Array  # a scalar; each sample counts 1 when it is new
    mean: Array
    variance: Array  # as `moments.square` gives it
    effective: Array  # a scalar: the number of equally weighted samples whose mean is as precise

    @staticmethod
    def none(channels: int) -> PooledMoments:
        zero, zeros = jnp.zeros((), float), jnp.zeros(channels, float)
        return PooledMoments(zero, zeros, zeros, zero)

    def pooled(self, new: PooledMoments, memory: Scalar = 1.0) -> PooledMoments:
        """Returns the moments of both sets of samples, with these samples' weights multiplied by `memory`."""
        weight = memory * self.weight + new.weight
        share = new.weight / moments.unit(weight)
        effective = 1 / ((1 - share) ** 2 / jnp.maximum(self.effective, 1) + share**2 / jnp.maximum(new.effective, 1))
        return PooledMoments(weight, *moments.pooled(self[1:3], new[1:3], share), effective)

    @property
    def spread(self) -> Array:
        return moments.root(self.variance)

    @property
    def stderr(self) -> Array:
        return jnp.where(self.effective > 1, self.spread / jnp.sqrt(self.effective - 1), jnp.inf)
