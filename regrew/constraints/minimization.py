"""Constrained minimization of a smooth function."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from regrew.constraints import implicit
from regrew.constraints.optimality import KKT
from regrew.constraints.program import Function, Program, program_of
from regrew.constraints.status import Status
from regrew.constraints.tracing import ravel
from regrew.core import checks, programs
from regrew.core.params import as_params
from regrew.core.types import Array, Params, Scalar, Tree

MAX_ITERATIONS = 1000


class Solution(NamedTuple):
    """What `minimize` found.

    Attributes:
        x: The point, shaped like the start.
        value: f(x) + G(x).
        success: Whether the status is `Status.SUCCESS`. If so, no residual of `kkt` exceeds its `tolerance`.
        status: A `Status`, as an int32 array.
        kkt: The residuals of the point and the multipliers.
        inequality_multipliers: λ ≥ 0, shaped like `inequality(x)`.
        equality_multipliers: ν, shaped like `equality(x)`.
        tolerance: The bound that each residual was held to.
        iterations: Newton steps taken to reach the point.
        hessian_products: Conjugate gradient steps taken, those of the second-order test too.

    >>> import regrew as rg
    >>> found = rg.constraints.minimize(lambda x: (x - 3) ** 2, 0.0, inequality=lambda x: x - 1)
    >>> print(f"{found.x:.2f} {found.inequality_multipliers:.2f} {found.success}")
    1.00 4.00 True
    """

    x: Params
    value: Array
    success: Array
    status: Array
    kkt: KKT
    inequality_multipliers: Tree
    equality_multipliers: Tree
    tolerance: KKT
    iterations: Array
    hessian_products: Array

    @property
    def message(self) -> Any:
        """The status in words; for a batch of solutions, nested lists of them."""
        return np.vectorize(lambda status: Status(status).message, otypes=[object])(self.status).tolist()


def minimize(
    f: Function,
    x0: Params,
    *,
    inequality: Function | None = None,
    equality: Function | None = None,
    regularizer: Any = None,
    tolerance: Scalar | None = None,
    max_iterations: int = MAX_ITERATIONS,
) -> Solution:
    """Finds a local minimum of f(x) + G(x) subject to inequality(x) ≤ 0 and equality(x) = 0.

    The method is an augmented Lagrangian with semismooth Newton steps, and forms no matrix beyond 32
    variables. It scales the variables and the functions itself, and leaves a saddle or a maximum. It works under
    `jit` and `vmap`. The point, the value and the multipliers of a successful solve are differentiable in
    whatever the functions and the regularizer close over.

    Args:
        f: A twice differentiable scalar function of the point.
        x0: The start, a pytree. It need not be feasible.
        inequality: Returns a scalar, an array or a pytree of values to keep at or below 0.
        equality: Likewise, to keep at 0.
        regularizer: A convex G. The functions are evaluated only inside its set, so bounds belong here.
        tolerance: For the KKT residuals, relative to the program's scale: by default 1e-5 in float32 and
            1e-9 in float64. Where rounding prevents that, the floor that rounding sets is accepted.
        max_iterations: The most Newton steps to take.

    Returns:
        A `Solution`. A failure raises nothing, so check its `success`, and read its `message`.

    >>> solution = minimize(lambda x: x @ x, [3.0, 0.0], inequality=lambda x: 2 - x.sum())
    >>> print(solution.x.round(3), f"{solution.inequality_multipliers:.3f}", solution.success)
    [1. 1.] 2.000 True
    """
    x0 = as_params(x0)
    program = program_of(f, x0, inequality, equality, regularizer)
    return solution_of(program, x0, *stopping(program, tolerance, max_iterations))


def stopping(program: Program, tolerance: Scalar | None, max_iterations: int) -> tuple[Scalar, int]:
    """Returns the checked tolerance, or the default for the program's precision, and iteration limit."""
    if tolerance is None:
        tolerance = 1e-5 if program.epsilon > 1e-10 else 1e-9
    else:
        checks.positive("tolerance", tolerance)
    return tolerance, checks.count("max_iterations", max_iterations, least=0)


@programs.jit
def solution_of(program: Program, x0: Params, tolerance: Array, max_iterations: Array) -> Solution:
    """Runs the solver on a traced program, and returns its results in the user's units and shapes."""
    start = ravel(x0)
    outcome = implicit.solve(program, start, tolerance.astype(start.dtype), max_iterations)
    units = outcome.units
    x, multipliers = outcome.x * units.variables, outcome.multipliers * units.objective / units.constraints
    return Solution(
        program.point(x),
        program.evaluate(x)[0] + program.regularization(x),
        outcome.status == Status.SUCCESS,
        outcome.status,
        outcome.kkt,
        *program.split(multipliers),
        tolerance=outcome.tolerance,
        iterations=outcome.iterations,
        hessian_products=outcome.products,
    )
