"""When episodes end, and what each step counts for."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from regrew.core import checks
from regrew.core.types import Array, Key, Scalar

_UNIFORM_BITS = 23


@dataclasses.dataclass(frozen=True)
class Clock:
    """Step t counts γᵗ, up to a time limit.

    With no limit, the first 2/(1 − γ) steps are always taken. After them the weight stays as it is and the
    episode goes on with probability γ a step, which is the same in expectation and truncates nothing.
    """

    horizon: int | None
    discount: Scalar

    def __post_init__(self) -> None:
        checks.fraction("discount", self.discount)
        if self.horizon is None and (checks.is_traced(self.discount) or float(self.discount) >= 1):
            raise ValueError(
                "with no time limit, the discount must be a fixed number below 1, since it sets how long "
                f"episodes last; got {self.discount}. Give horizon= or discount="
            )

    @property
    def certain(self) -> int:
        """The steps that every episode takes unless it terminates."""
        return self.horizon or math.ceil(2 / (1 - float(self.discount)))

    @property
    def longest(self) -> int:
        if self.horizon is not None or float(self.discount) == 0:
            return self.certain + (self.horizon is None)
        return self.certain + 2 + int(-_UNIFORM_BITS / math.log2(float(self.discount)))

    def limit(self, key: Key) -> Array:
        """Draws one episode's time limit."""
        if self.horizon is not None:
            return jnp.int32(self.horizon)
        uniform = 1 - jax.random.uniform(key, dtype=jnp.float32)  # at least 2⁻²³
        return self.certain + 1 + (jnp.log(uniform) / jnp.log(self.discount)).astype(jnp.int32)

    def weight(self, time: Array) -> Array:
        return checks.floating(self.discount) ** jnp.minimum(time, self.certain)

    def continuation(self, time: Array) -> Array:
        """Returns weight(t + 1) / weight(t)."""
        return jnp.where(time < self.certain, checks.floating(self.discount), 1)
