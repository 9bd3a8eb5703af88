"""The first-order test: each KKT residual against the size of the terms that make it up."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from regrew.constraints.expansion import Expansion
from regrew.constraints.optimality import subgradient
from regrew.constraints.scaled import ScaledProgram
from regrew.core.types import Array, Scalar
from regrew.prox.solvers import largest

_SMALL = 1e-3  # of a unit: what a variable or a multiplier that tends to 0 is measured against


class Residuals(NamedTuple):
    """The residuals of a point and its multipliers."""

    report: Array  # the four fields of `KKT` in the user's units, above their bounds
    converged: Array
    infeasibility: Array  # this and the next two are at most 1 where rounding may be all that is left
    slackness: Array
    stationarity: Array
    imbalance: Array  # the 2-norm of the stationarity residual

    @property
    def error(self) -> Array:
        return jnp.maximum(jnp.maximum(self.infeasibility, self.slackness), self.stationarity)


def progress(program: ScaledProgram, at: Expansion, multipliers: Array, tolerance: Scalar, slowed: Array) -> Residuals:
    """Judges each variable and each constraint by its own terms, so that no choice of units can hide a residual.

    Rounding excuses a residual at once only if the steps have `slowed`.
    """
    units, weights, rounding = program.units, jnp.abs(multipliers), 4 * program.epsilon
    gradient = at.gradient + at.transposed_jacobian(multipliers)
    active = (multipliers != 0) | ~program.is_inequality
    forces = program.tie(jnp.abs(at.gradient) + at.column_norms(jnp.where(active, weights + _SMALL, 0)))
    curvatures = program.tie(at.curvatures)
    terms = program.tie(at.gradient_reach) + jnp.sqrt(curvatures) * jnp.sqrt(jnp.abs(at.value)) + forces
    if program.regularized:
        forces = jnp.where(forces + curvatures > 0, forces, 1)
        steps = 1 / (forces + curvatures)
        gradient += subgradient(program, at.x - steps * gradient, steps)
        terms += program.tie(jnp.abs(at.x)) / steps

    # One entry for each violation, each product λg and each variable.
    slackness = jnp.where(program.is_inequality, multipliers * at.constraints, 0)
    residuals = jnp.abs(jnp.concatenate([program.clip(at.constraints), slackness, gradient]))
    kinds = np.repeat([0, 2, 3], [weights.size, weights.size, gradient.size]) == np.arange(4)[:, None]
    per_variable = units.objective / units.variables
    to_user = jnp.concatenate([units.constraints, jnp.full_like(weights, units.objective), per_variable])

    def bounds(tolerance: Scalar, slopes: Array, curvatures: Array, rounding: Scalar) -> Array:
        allowed = tolerance * slopes + rounding * at.constraint_reach
        balance = tolerance * (forces + curvatures) + rounding * terms
        return jnp.concatenate([allowed, weights * allowed + tolerance * _SMALL, balance])

    # Rounding in the coarsest variable disturbs the steps of all.
    loose = bounds(tolerance + jnp.minimum(rounding * largest(at.x), 1e-2), at.slopes, curvatures, 4 * rounding)
    slopes = jnp.minimum(at.slopes, at.constraint_reach + _SMALL * at.slopes)
    strict = bounds(tolerance, slopes, _SMALL * curvatures, slowed * rounding)
    # Large units do not loosen the tolerance: it also holds as the user would read it.
    ceiling = tolerance * jnp.where(kinds[0], 1, jnp.maximum(1, largest(at.gradient * per_variable)))
    strict = jnp.minimum(strict, ceiling / to_user)
    converged = jnp.all(residuals <= strict)

    errors = jnp.where(residuals == 0, 0, residuals / loose)
    table = jnp.stack([residuals * to_user, jnp.where(converged, strict, loose) * to_user, errors])
    worst = jnp.where(kinds, table[:, None], 0).max(-1)
    infeasibility, _, slackness, stationarity = worst[2]
    return Residuals(worst[:2], converged, infeasibility, slackness, stationarity, jnp.linalg.norm(gradient))
