"""Derivatives of a solution, by the implicit function theorem on its KKT equations."""

import jax
import jax.numpy as jnp
import numpy as np

from regrew.constraints import solver
from regrew.constraints.linear import solve_symmetric
from regrew.constraints.program import Program
from regrew.constraints.scaled import ScaledProgram
from regrew.core.types import Array, Scalar


@jax.custom_jvp
def solve(program: Program, x0: Array, tolerance: Scalar, max_iterations: Scalar) -> solver.SearchEnd:
    """Runs the solver. The point and the multipliers are differentiable in the program's constants."""
    return solver.solve(program, x0, tolerance, max_iterations)


@solve.defjvp
def _(primals: tuple, tangents: tuple) -> tuple[solver.SearchEnd, solver.SearchEnd]:
    outcome = solve(*primals)
    x, multipliers = _sensitivity(primals[0], tangents[0], outcome)
    return outcome, jax.tree.map(_no_change, outcome)._replace(x=x, multipliers=multipliers)


def _no_change(leaf: Array) -> Array | np.ndarray:
    floating = jnp.issubdtype(leaf.dtype, jnp.floating)
    return jnp.zeros_like(leaf) if floating else np.zeros(leaf.shape, jax.dtypes.float0)


def _sensitivity(program: Program, change: Program, outcome: solver.SearchEnd) -> tuple[Array, Array]:
    """Differentiates ∇L(x, y) + z − x = 0 with x = prox(z), c = 0 where active and y = 0 elsewhere.

    The unknowns are z and y, in the solver's units. Multiplying the first block by the prox's Jacobian
    makes the system symmetric.
    """
    x, multipliers, units = outcome.x, outcome.multipliers, jax.lax.stop_gradient(outcome.units)
    solved = ScaledProgram(program, units)
    active = (multipliers > 0) | ~solved.is_inequality
    z = x - jax.grad(solved.lagrangian)(x, multipliers)
    _, project = jax.linearize(lambda z: solved.prox(z, 1.0), z)

    def equations(unknowns: Array, program: Program) -> tuple[Array, Array, Array]:
        scaled, (z, free) = ScaledProgram(program, units), jnp.split(unknowns, [x.size])
        point, y = scaled.prox(z, 1.0), jnp.where(active, free, 0)
        stationarity = jax.grad(scaled.lagrangian)(point, y) + (z - point)
        feasibility = jnp.where(active, scaled.evaluate(point)[1], free)
        return jnp.concatenate([project(stationarity), feasibility]), point, y

    unknowns = jnp.concatenate([z, multipliers])
    _, push = jax.linearize(lambda unknowns: equations(unknowns, program), unknowns)
    _, (imbalance, direct, _) = jax.jvp(lambda program: equations(unknowns, program), (program,), (change,))
    _, point, y = push(solve_symmetric(lambda v: push(v)[0], -imbalance))
    return point + direct, y
