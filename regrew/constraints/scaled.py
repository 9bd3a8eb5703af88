"""A program in other units."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from regrew.constraints.program import Program
from regrew.core.types import Array, Scalar


class Units(NamedTuple):
    """What counts as 1, in the user's units. All are powers of 2, so changing units rounds nothing."""

    variables: Array
    objective: Array
    constraints: Array


class ScaledProgram(NamedTuple):
    """A `Program` whose variables, objective and constraints are divided by their units."""

    program: Program
    units: Units

    @property
    def regularized(self) -> bool:
        return self.program.regularized

    @property
    def is_inequality(self) -> np.ndarray:
        return self.program.is_inequality

    @property
    def epsilon(self) -> float:
        return self.program.epsilon

    @property
    def unit_steps(self) -> Array:
        """What a prox step of 1 is for each variable, in the user's units."""
        return self.units.variables * (self.units.variables * (1 / self.units.objective))

    def evaluate(self, x: Array) -> tuple[Array, Array]:
        value, constraints = self.program.evaluate(x * self.units.variables)
        return value * (1 / self.units.objective), constraints * (1 / self.units.constraints)

    def lagrangian(self, x: Array, multipliers: Array) -> Array:
        value, constraints = self.evaluate(x)
        return value + jnp.sum(multipliers * constraints)

    def regularization(self, x: Array) -> Array:
        return self.program.regularization(x * self.units.variables) * (1 / self.units.objective)

    def prox(self, x: Array, step: Scalar) -> Array:
        if not self.regularized:
            return x
        limits = jnp.finfo(x.dtype)
        steps = jnp.clip(step * self.unit_steps, limits.tiny, limits.max)
        return self.program.prox(x * self.units.variables, steps) * (1 / self.units.variables)

    def tie(self, values: Array) -> Array:
        return self.program.tie(values)

    def clip(self, values: Array) -> Array:
        return self.program.clip(values)
