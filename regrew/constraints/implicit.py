"""Derivatives of a solution, by the implicit function theorem on its KKT equations."""

import jax
import jax.numpy as jnp
import numpy as np

from regrew.constraints import solver
from regrew.constraints.linear import solve_symmetric
from regrew.constraints.program import Program
from regrew.core.types import Array, Scalar


@jax.custom_jvp
def solve(program: Program, x0: Array, tolerance: Scalar, max_iterations: Scalar) -> solver.Outcome:
    """Runs the solver. The point and the multipliers are differentiable in the program's constants."""
    return solver.solve(program, x0, tolerance, max_iterations)


@solve.defjvp
def _(primals: tuple, tangents: tuple) -> tuple[solver.Outcome, solver.Outcome]:
    outcome = solve(*primals)
    x, multipliers = _sensitivity(primals[0], tangents[0], outcome)
    return outcome, jax.tree.map(_no_change, outcome)._replace(x=x, multipliers=multipliers)


def _no_change(leaf: Array) -> Array | np.ndarray:
    floating = jnp.issubdtype(leaf.dtype, jnp.floating)
    return jnp.zeros_like(leaf) if floating else np.zeros(leaf.shape, jax.dtypes.float0)


def _sensitivity(program: Program, change: Program, outcome: solver.Outcome) -> tuple[Array, Array]:
    """Differentiates ∇L(x, y) + (z − x)/s = 0 with x = prox(z), c = 0 where active and y = 0 elsewhere.

    The unknowns are z and y. Multiplying the first block by the prox's Jacobian makes the system symmetric.
    """
    x, multipliers = outcome.x, outcome.multipliers
    step, sizes = jax.lax.stop_gradient((outcome.prox_step, outcome.sizes))
    active = (multipliers > 0) | ~program.is_inequality
    z = x - step * jax.grad(program.lagrangian)(x, multipliers)
    _, project = jax.linearize(lambda z: program.prox(z, step), z)

    # The multipliers and the equations are scaled to the units of x.
    def equations(unknowns: Array, program: Program) -> tuple[Array, Array, Array]:
        z, scaled = jnp.split(unknowns, [x.size])
        point, y = program.prox(z, step), jnp.where(active, scaled, 0) / (step * sizes)
        stationarity = step * jax.grad(program.lagrangian)(point, y) + (z - point)
        feasibility = jnp.where(active, program.evaluate(point)[1] / sizes, scaled)
        return jnp.concatenate([project(stationarity), feasibility]), point, y

    unknowns = jnp.concatenate([z, multipliers * step * sizes])
    _, push = jax.linearize(lambda unknowns: equations(unknowns, program), unknowns)
    _, (imbalance, direct, _) = jax.jvp(lambda program: equations(unknowns, program), (program,), (change,))
    _, point, y = push(solve_symmetric(lambda v: push(v)[0], -imbalance))
    return point + direct, y
