"""Projection on any polyhedron, by the dual active-set method of Goldfarb and Idnani."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from regrew.core import checks
from regrew.core.types import Array
from regrew.prox import arguments, solvers
from regrew.prox.linear_algebra import require_columns, system
from regrew.prox.norms import norm
from regrew.prox.regularizer import Regularizer, rowwise
from regrew.prox.terms import Axis, Rule


class _Search(NamedTuple):
    point: Array  # (n,)
    multipliers: Array  # (m,)
    active: Array  # (m,)
    dual_rows: Array  # (m, n): the active rows' pseudo-inverse, transposed; zero for the others
    entering: Array  # the violated constraint that is being added
    violated: Array
    rounds: Array


def _search(x: Array, rows: Array, limits: Array) -> tuple[Array, Array]:
    """Returns the projection, NaN if there is none, and its active constraints. Rows have unit length.

    Each round moves toward one violated constraint along those already active, until it holds or an active
    multiplier reaches zero and that constraint leaves. Active rows stay independent, whatever A's rank.
    """
    eps, indices = float(jnp.finfo(x.dtype).eps), jnp.arange(len(rows))

    def worst(point: Array, active: Array) -> tuple[Array, Array]:
        violations = jnp.where(active, -jnp.inf, rows @ point - limits)
        # The floor is for a solution at the origin, where the point itself has no size.
        size = jnp.maximum(solvers.largest(point), eps * solvers.largest(x))
        return jnp.argmax(violations), violations.max() > 4 * solvers.tolerance(x.dtype) * size

    def advance(search: _Search) -> _Search:
        point, multipliers, active, dual_rows, entering, _, count = search
        direction, shares = rows[entering], jnp.zeros_like(multipliers)
        for _ in range(2):  # Orthogonalizing twice restores the digits that the first pass cancels.
            share = dual_rows @ direction
            direction, shares = direction - share @ rows, shares + share
        square = direction @ direction
        independent = square > (30 * eps) ** 2 * (1 + shares @ shares)
        full = jnp.where(independent, (rows[entering] @ point - limits[entering]) / square, jnp.inf)
        ratios = jnp.where(active & (shares > 30 * eps), multipliers / shares, jnp.inf)
        leaving, joins = jnp.argmin(ratios), full <= ratios.min()
        length = jnp.minimum(full, ratios.min())  # Infinite if the set is empty.

        joining = shares - (indices == entering)
        pivot = jnp.where(joins, direction, dual_rows[leaving])
        dual_rows -= jnp.outer(jnp.where(joins, joining, dual_rows @ pivot), pivot / (pivot @ pivot))
        active = jnp.where(joins, active | (indices == entering), active & (indices != leaving))
        dual_rows = jnp.where(active[:, None], dual_rows, 0)
        point -= length * jnp.where(independent, direction, 0)
        for _ in range(2):  # Keeps rounding from building up in the active constraints.
            point -= jnp.where(active, rows @ point - limits, 0) @ dual_rows
        following, violated = worst(point, active)
        entering, violated = jnp.where(joins, following, entering), violated | ~joins
        return _Search(point, multipliers - length * joining, active, dual_rows, entering, violated, count + 1)

    none = jnp.zeros(len(rows), bool)
    start = _Search(x, jnp.zeros_like(limits), none, jnp.zeros_like(rows), *worst(x, none), jnp.int32(0))
    end = jax.lax.while_loop(lambda search: search.violated & (search.rounds < 50 * len(rows)), advance, start)
    return jnp.where(end.violated, jnp.nan, end.point), end.active


def _project(x: Array, matrix: Array, limits: Array) -> Array:
    require_columns(matrix, x)
    lengths = norm(matrix)
    lengths = jnp.where(lengths == 0, 1, lengths)
    # Dividing an infinite limit would give its row's length a NaN derivative.
    finite = jnp.isfinite(limits)
    rows, limits = matrix / lengths, jnp.where(finite, jnp.where(finite, limits, 0) / lengths[:, 0], limits)

    def formula(solution: tuple[Array, Array], x: Array, rows: Array, limits: Array) -> tuple[Array, Array]:
        _, active = solution
        face = jnp.where(active[:, None], rows, 0)
        return x - jnp.linalg.pinv(face) @ (face @ x - jnp.where(active, limits, 0)), active

    return jnp.vectorize(lambda x: solvers.implicit(_search, formula, x, rows, limits)[0], signature="(n)->(n)")(x)


_POLYHEDRON = Rule("polyhedron", _project, can_fail=True)


def polyhedron(matrix: Any, limits: Any, equalities: tuple[Any, Any] | None = None, axis: Axis = None) -> Regularizer:
    """Returns the set Aθ ≤ limits, over the whole tree or along an axis of each leaf.

    Args:
        matrix: A, with a column for each entry.
        limits: One number for each row of A.
        equalities: A matrix C and a target d, to require Cθ = d as well.
        axis: The axis of each leaf that it acts along, or None for all leaves as one vector.

    Returns:
        A `Regularizer`.

    >>> import regrew as rg
    >>> rg.prox.polyhedron([[1, 1]], [2]).prox([2.0, 2.0]).round(3)
    Array([1., 1.], dtype=float32)
    """
    limits = arguments.checked("limits", limits, lambda x: x > -np.inf, "above −∞, or the set is empty")
    matrix, limits = system(matrix, "limits", limits)
    if equalities is not None:
        rows, target = system(equalities[0], "target", arguments.finite("target", equalities[1]))
        if rows.shape[1] != matrix.shape[1]:
            raise ValueError(f"the equalities have {rows.shape[1]} columns, but matrix has {matrix.shape[1]}")
        join = jnp.concatenate if checks.is_traced((matrix, limits, rows, target)) else np.concatenate
        matrix, limits = join([matrix, rows, -rows]), join([limits, target, -target])
    checks.count("the number of constraints", len(matrix))
    return rowwise(_POLYHEDRON, axis, matrix=matrix, limits=limits)
