"""Running moments of the reward and the costs, pooled over batches of any size."""

from typing import NamedTuple

import jax.numpy as jnp

from regrew.core.types import Array, Scalar


class Moments(NamedTuple):
    """Weighted moments of samples. Arrays have one entry for each channel: the reward, then each cost."""

    weight: Array  # a scalar; each sample counts 1 when it is new
    mean: Array
    variance: Array
    effective: Array  # a scalar: the number of equally weighted samples whose mean is as precise

    @staticmethod
    def none(channels: int) -> "Moments":
        zero, zeros = jnp.zeros((), float), jnp.zeros(channels, float)
        return Moments(zero, zeros, zeros, zero)

    def pooled(self, new: "Moments", memory: Scalar = 1.0) -> "Moments":
        """Returns the moments of both sets of samples, with these samples' weights multiplied by `memory`."""
        weight = memory * self.weight + new.weight
        share, jump = new.weight / weight, new.mean - self.mean
        variance = (1 - share) * self.variance + share * new.variance + share * (1 - share) * jump * jump
        effective = 1 / ((1 - share) ** 2 / jnp.maximum(self.effective, 1) + share**2 / new.effective)
        return Moments(weight, self.mean + share * jump, variance, effective)

    @property
    def stderr(self) -> Array:
        return jnp.where(self.effective > 1, jnp.sqrt(self.variance / (self.effective - 1)), jnp.inf)


def spread(variance: Array) -> Array:
    """Returns the standard deviation as a unit to divide by: 1 where nothing has varied yet."""
    return jnp.sqrt(jnp.where(variance > 0, variance, 1))
