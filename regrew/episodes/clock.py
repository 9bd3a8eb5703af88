"""When episodes end, and what each step counts for."""

import math

import jax
import jax.numpy as jnp

from regrew.core import checks
from regrew.core.parts import Part, static
from regrew.core.types import Array, Key, Scalar

_UNIFORM_BITS = 23


class Clock(Part):
    """Step t counts γᵗ, up to a time limit.

    With no limit, the first 2/(1 − γ) steps are always taken. After them the weight stays as it is and the
    episode goes on with probability γ a step, which is the same in expectation and truncates nothing.
    """

    horizon: int | None = static()
    discount: Scalar
    certain: int = static(init=False)  # the steps that every episode takes unless it terminates
    longest: int = static(init=False)

    def __post_init__(self) -> None:
        checks.fraction("discount", self.discount)
        if self.horizon is None and (checks.is_traced(self.discount) or float(self.discount) >= 1):
            raise ValueError(
                "with no time limit, the discount must be a fixed number below 1, since it sets how long "
                f"episodes last; got {self.discount}. Give horizon= or discount="
            )
        if self.horizon is not None:
            self._set(certain=self.horizon, longest=self.horizon)
        else:
            certain, discount = math.ceil(2 / (1 - float(self.discount))), float(self.discount)
            self._set(
                certain=certain, longest=certain + (2 + int(-_UNIFORM_BITS / math.log2(discount)) if discount else 1)
            )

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
