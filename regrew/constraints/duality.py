"""The dual function and the duality gap."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from regrew.constraints.minimization import MAX_ITERATIONS, solution_of, stopping
from regrew.constraints.newton import penalty_term
from regrew.constraints.program import Function, Program, program_of
from regrew.constraints.status import Status
from regrew.constraints.tracing import ravel
from regrew.core import checks, programs
from regrew.core.params import as_params
from regrew.core.types import Array, Params, Scalar, Tree


class Dual(NamedTuple):
    """The dual function at some multipliers, as `dual_function` returns it.

    Attributes:
        value: The least value of the Lagrangian over x.
        x: The point that attains it.
        success: Whether the search for that point succeeded.
        status: How it ended, a `Status`.

    >>> import regrew as rg
    >>> dual = rg.constraints.dual_function(lambda x: x**2, 0.0, inequality=lambda x: 1 - x, inequality_multipliers=1.0)
    >>> print(f"{dual.value:.2f} at {dual.x:.2f}")
    0.75 at 0.50
    """

    value: Array
    x: Params
    success: Array
    status: Array


class Gap(NamedTuple):
    """A duality gap, as `duality_gap` returns it.

    Attributes:
        gap: `primal` less the dual's value. At a feasible x it bounds how far x is from optimal.
        primal: f(x) + G(x).
        dual: The dual function, a `Dual`.

    >>> import regrew as rg
    >>> found = rg.constraints.duality_gap(lambda x: x**2, 1.0, inequality=lambda x: 1 - x, inequality_multipliers=1.0)
    >>> print(f"{found.gap:.2f} = {found.primal:.2f} - {found.dual.value:.2f}")
    0.25 = 1.00 - 0.75
    """

    gap: Array
    primal: Array
    dual: Dual


def dual_function(
    f: Function,
    x0: Params,
    *,
    inequality: Function | None = None,
    equality: Function | None = None,
    regularizer: Any = None,
    inequality_multipliers: Tree = None,
    equality_multipliers: Tree = None,
    penalty: Scalar | None = None,
    tolerance: Scalar | None = None,
    max_iterations: int = MAX_ITERATIONS,
) -> Dual:
    """Returns d(λ, ν) = minₓ f + G + λ·g + ν·h, searching from `x0`. It is −∞ where that is unbounded.

    d(λ, ν) is at most the constrained minimum **if the search finds the global minimum**. It does when it
    succeeds and f, G and g are convex and h is affine. Otherwise it may stop at a local one, whose value is
    too high and bounds nothing: `vmap` over starts and take the least.

    With a `penalty` ρ this is the augmented dual, whose terms are (max(0, λ + ρg)² − λ²)/2ρ and νh + ρh²/2.
    It is a bound in the same sense, and a large enough ρ can close a non-convex program's gap.

    Args:
        f, inequality, equality, regularizer, tolerance, max_iterations: As for `minimize`.
        x0: Where the search starts.
        inequality_multipliers: λ ≥ 0, shaped like `inequality(x)`. By default 0.
        equality_multipliers: ν, shaped like `equality(x)`. By default 0.
        penalty: ρ > 0, for the augmented dual.

    Returns:
        A `Dual`: the value, the point that attains it, and how the search ended.

    >>> dual = dual_function(lambda x: x**2, 0.0, inequality=lambda x: 1 - x, inequality_multipliers=1.0)
    >>> round(float(dual.value), 4)
    0.75
    """
    for leaf in jax.tree.leaves(inequality_multipliers):
        checks.non_negative("inequality_multipliers", leaf)
    if penalty is not None:
        checks.positive("penalty", penalty)
    x0 = as_params(x0)
    program = program_of(f, x0, inequality, equality, regularizer)
    multipliers = program.join(inequality_multipliers, equality_multipliers)
    return _dual(program, x0, multipliers, penalty, *stopping(program, tolerance, max_iterations))


@programs.jit
def _dual(
    program: Program,
    x0: Params,
    multipliers: Array,
    penalty: Scalar | None,
    tolerance: Scalar,
    max_iterations: int,
) -> Dual:
    def lagrangian(point: Params) -> Array:
        if penalty is None:
            return program.lagrangian(ravel(point), multipliers)
        value, constraints = program.evaluate(ravel(point))
        return value + penalty_term(program, multipliers, penalty, constraints)

    relaxed = dataclasses.replace(program_of(lagrangian, x0, None, None, None), nonsmooth=program.nonsmooth)
    found = solution_of(relaxed, x0, tolerance, max_iterations)
    value = jnp.where(found.status == Status.UNBOUNDED, -jnp.inf, found.value)
    return Dual(value, found.x, found.success, found.status)


def duality_gap(f: Function, x: Params, *, regularizer: Any = None, start: Params = None, **options: Any) -> Gap:
    """Returns f(x) + G(x) − d(λ, ν). The search for d starts at `start`, or at x.

    If x is feasible and d is a bound (see `dual_function`), x is within the gap of the global minimum. At
    the solution of a convex program with a strictly feasible point the gap is 0. It says nothing about an
    infeasible x, so check `kkt(...).feasibility` too.

    Args:
        f: The objective.
        x: The point to judge.
        regularizer: A convex G.
        start: Where the search for d starts.
        **options: The constraints, the multipliers and the other options of `dual_function`.

    Returns:
        A `Gap`: the gap, f(x) + G(x), and the `Dual`.

    >>> found = duality_gap(lambda x: x**2, 1.0, inequality=lambda x: 1 - x, inequality_multipliers=1.0)
    >>> round(float(found.gap), 4)
    0.25
    """
    x = as_params(x)
    dual = dual_function(f, x if start is None else start, regularizer=regularizer, **options)
    primal = checks.scalar("f", f(x)) + (0 if regularizer is None else regularizer.value(x))
    return Gap(primal - dual.value, primal, dual)
