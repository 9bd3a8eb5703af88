"""The first-order test: each KKT residual against the size of the terms that make it up."""

from typing import NamedTuple

import jax.numpy as jnp

from regrew.constraints.expansion import Expansion
from regrew.constraints.optimality import KKT, subgradient
from regrew.constraints.scaled import Scaled
from regrew.core.types import Array, Scalar
from regrew.prox.solvers import largest

_NEAR_ZERO = 1e-3  # of a variable's unit: below this its error is absolute, and above it relative


class Progress(NamedTuple):
    """The residuals of a point and its multipliers."""

    kkt: KKT  # this and the next are in the user's units
    tolerance: KKT
    converged: Array
    infeasibility: Array  # this and the next two are at most 1 where rounding may be all that is left
    slackness: Array
    stationarity: Array
    imbalance: Array  # the 2-norm of the stationarity residual

    @property
    def error(self) -> Array:
        return jnp.maximum(jnp.maximum(self.infeasibility, self.slackness), self.stationarity)


def progress(program: Scaled, at: Expansion, multipliers: Array, tolerance: Scalar, slowed: Array) -> Progress:
    """Judges each variable and each constraint by its own terms, so that no choice of units can hide a residual."""
    units, weights, rounding = program.units, jnp.abs(multipliers), 4 * program.epsilon
    violations = jnp.abs(program.clip(at.constraints))
    slackness = jnp.abs(jnp.where(program.is_inequality, multipliers * at.constraints, 0))
    gradient = at.gradient + at.transposed_jacobian(multipliers)
    # A multiplier that tends to 0 is measured against its unit.
    active = (multipliers != 0) | ~program.is_inequality
    forces = program.tie(jnp.abs(at.gradient) + at.column_norms(jnp.where(active, weights + _NEAR_ZERO, 0)))
    curvatures, gradient_reach = program.tie(at.curvatures), program.tie(at.gradient_reach)
    blur = rounding * (gradient_reach + jnp.sqrt(curvatures) * jnp.sqrt(jnp.abs(at.value)) + forces)
    if program.regularized:
        forces = jnp.where(forces + curvatures > 0, forces, 1)
        steps = 1 / (forces + curvatures)
        gradient += subgradient(program, at.x - steps * gradient, steps)
        blur += rounding * program.tie(jnp.abs(at.x)) / steps
    stationarity, to_user = jnp.abs(gradient), units.objective / units.variables

    def bounds(tolerance: Scalar, slopes: Array, curvatures: Array, ulps: Scalar) -> tuple[Array, Array, Array]:
        allowed = tolerance * slopes + ulps * rounding * at.constraint_reach
        return allowed, weights * allowed + tolerance * _NEAR_ZERO, tolerance * (forces + curvatures) + ulps * blur

    def report(feasibility: Array, slackness: Array, stationarity: Array) -> KKT:
        entries = feasibility * units.constraints, jnp.zeros_like(slackness), slackness * units.objective
        return KKT(*map(largest, (*entries, stationarity * to_user)))

    def errors(limits: tuple[Array, Array, Array]) -> list[Array]:
        pairs = zip((violations, slackness, stationarity), limits, strict=True)
        return [largest(jnp.where(residual == 0, 0, residual / limit)) for residual, limit in pairs]

    # Rounding in the coarsest variable disturbs the steps of all.
    loose = bounds(tolerance + jnp.minimum(rounding * largest(at.x), 1e-2), at.slopes, curvatures, 4)
    feasibility, complementarity, balance = bounds(
        tolerance,
        jnp.minimum(at.slopes, at.constraint_reach + _NEAR_ZERO * at.slopes),
        _NEAR_ZERO * curvatures,
        slowed,
    )
    # Large units do not loosen the tolerance: it also holds as the user would read it.
    ceiling = tolerance * jnp.maximum(1, largest(at.gradient * to_user))
    strict = (
        jnp.minimum(feasibility, tolerance / units.constraints),
        jnp.minimum(
            complementarity,
            (ceiling + tolerance * largest(weights / units.constraints) * units.objective) / units.objective,
        ),
        jnp.minimum(balance, ceiling / to_user),
    )
    converged = jnp.max(jnp.stack(errors(strict))) <= 1
    return Progress(
        report(violations, slackness, stationarity),
        report(*(jnp.where(converged, *pair) for pair in zip(strict, loose, strict=True))),
        converged,
        *errors(loose),
        jnp.linalg.norm(gradient),
    )
