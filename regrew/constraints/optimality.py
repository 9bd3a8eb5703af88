"""The Karush-Kuhn-Tucker conditions, as four residuals."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from regrew.constraints.program import Function, Program, program_of
from regrew.constraints.scaled import ScaledProgram
from regrew.constraints.tracing import ravel
from regrew.core import checks, programs
from regrew.core.params import as_params
from regrew.core.types import Array, Params, Scalar, Tree
from regrew.prox.solvers import largest


class KKT(NamedTuple):
    """How far each condition is from holding, for L = f + λ·g + ν·h. Each is the largest over its entries.

    Attributes:
        feasibility: max(g, 0) and |h|.
        dual_feasibility: max(−λ, 0).
        complementary_slackness: |λᵢgᵢ|.
        stationarity: |∇ₓL|; with a regularizer, |x − prox_{sG}(x − s∇ₓL)| / s.

    >>> import regrew as rg
    >>> rg.constraints.KKT(0.0, 0.0, 0.25, 0.5).residual
    Array(0.5, dtype=float32)
    """

    feasibility: Array
    dual_feasibility: Array
    complementary_slackness: Array
    stationarity: Array

    @property
    def residual(self) -> Array:
        """The largest of the four."""
        return jnp.max(jnp.stack(self), axis=0)


def kkt(
    f: Function,
    x: Params,
    *,
    inequality: Function | None = None,
    equality: Function | None = None,
    regularizer: Any = None,
    inequality_multipliers: Tree = None,
    equality_multipliers: Tree = None,
    step: Scalar | None = None,
) -> KKT:
    """Returns the KKT residuals of any point and multipliers. Multipliers left out are 0.

    The conditions are necessary at a minimum that meets a constraint qualification, and sufficient when f,
    G and the inequalities are convex and the equalities affine. A point outside the regularizer's set is never
    stationary.

    Args:
        f, inequality, equality, regularizer: As for `minimize`.
        x: The point, a pytree.
        inequality_multipliers: λ, shaped like `inequality(x)`.
        equality_multipliers: ν, shaped like `equality(x)`.
        step: The s of `KKT.stationarity`, by default max(1, ‖x‖∞) / max(1, ‖∇f‖∞).

    Returns:
        The four residuals, as a `KKT`, in the units of the functions.

    >>> report = kkt(lambda x: x**2, 1.0, inequality=lambda x: 1 - x, inequality_multipliers=1.5)
    >>> float(report.feasibility), float(report.stationarity)
    (0.0, 0.5)
    """
    if step is not None:
        checks.positive("step", step)
    x = as_params(x)
    program = program_of(f, x, inequality, equality, regularizer)
    return _kkt(program, x, program.join(inequality_multipliers, equality_multipliers), step)


@programs.jit
def _kkt(program: Program, point: Params, multipliers: Array, step: Scalar | None) -> KKT:
    x = ravel(point)
    (value, constraints), pull = jax.vjp(program.evaluate, x)
    one = jnp.ones_like(value)
    if step is None:
        step = jnp.maximum(1, largest(x)) / jnp.maximum(1, largest(pull((one, jnp.zeros_like(constraints)))[0]))
    return residuals(program, x, constraints, multipliers, pull((one, multipliers))[0], step)


def residuals(program: Program, x: Array, constraints: Array, multipliers: Array, gradient: Array, step: Scalar) -> KKT:
    """Returns the report, given c(x) and the Lagrangian's gradient."""
    signed = jnp.where(program.is_inequality, multipliers, 0)
    # Adding G's subgradient, rather than subtracting two points, keeps a gradient below x's rounding.
    mapping = gradient + subgradient(program, x - step * gradient, step) if program.regularized else gradient
    return KKT(
        largest(program.clip(constraints)),
        largest(jnp.minimum(signed, 0)),
        largest(signed * constraints),
        largest(mapping),
    )


def subgradient(program: Program | ScaledProgram, z: Array, step: Scalar) -> Array:
    """Returns (z − prox_{sG}(z)) / s, which lies in ∂G at that prox."""
    return (z - program.prox(z, step)) / step
