"""Maps built on the Euclidean norm: of the whole tree, of rows, or of groups."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from regrew.core import checks, devices
from regrew.core.control import any_across_vmap, fold, unpacked
from regrew.core.types import Array, Scalar, Tree
from regrew.prox import arguments, solvers
from regrew.prox.entrywise import l1
from regrew.prox.regularizer import Regularizer, leafwise, rowwise
from regrew.prox.terms import Axis, Rule, axes_of


@jax.tree_util.register_static
class _Along:
    """Groups that run along some axes. Reductions keep those axes, so they broadcast as they are."""

    def __init__(self, axis: Axis) -> None:
        self.axis = axis
        self.sum = functools.partial(jnp.sum, axis=axis, keepdims=True)
        self.max = functools.partial(jnp.max, axis=axis, keepdims=True)

    def spread(self, values: Array) -> Array:
        return values


@jax.tree_util.register_pytree_node_class
class _ById:
    """Groups of a vector's entries, each with an id below `count`."""

    def __init__(self, ids: Array, count: int) -> None:
        self.ids, self.count = ids, count

    def sum(self, x: Array) -> Array:
        return jax.ops.segment_sum(x, self.ids, self.count)

    def max(self, x: Array) -> Array:
        return jnp.zeros(self.count, x.dtype).at[self.ids].max(x)

    def spread(self, values: Array) -> Array:
        return values[self.ids] if values.ndim else values

    def tree_flatten(self) -> tuple[tuple[Array], int]:
        return (self.ids,), self.count

    @classmethod
    def tree_unflatten(cls, count: int, children: tuple[Array]) -> _ById:
        return cls(*children, count)


_Groups = _Along | _ById
_ROWS = _Along(-1)


def norm(x: Array, groups: _Groups = _ROWS) -> Array:
    """Returns each group's norm, free of overflow and underflow, with a derivative of 0 at 0."""

    def solve(x: Array, groups: _Groups) -> Array:
        if isinstance(groups, _Along) and groups.axis in (-1, x.ndim - 1) and x.ndim and 0 < x.shape[-1] <= 8:
            peak = fold(jnp.maximum, jnp.abs(x))  # short rows fuse into one pass, which costs less than a branch
            unit = jnp.where(peak > 0, peak, 1)
            return (peak * jnp.sqrt(sum((column / unit) ** 2 for column in jnp.unstack(x, axis=-1))))[..., None]

        def rescaled() -> Array:
            peak = groups.max(jnp.abs(x))
            return peak * jnp.sqrt(groups.sum(solvers.divide(x, groups.spread(peak)) ** 2))

        info, squares = jnp.finfo(x.dtype), groups.sum(x * x)
        # One sum finds both troubles: an overflow makes it NaN, and an underflow at least 1.
        lost = ~(jnp.sum(0 * squares + info.tiny / info.eps**2 / squares) < 1)
        return jax.lax.cond(any_across_vmap(lost), rescaled, lambda: jnp.sqrt(squares))

    def formula(size: Array, x: Array, groups: _Groups) -> Array:
        return groups.sum(x * solvers.divide(x, 2 * groups.spread(size)))

    return solvers.implicit(solve, formula, x, groups)


def _shrink(x: Array, step: Array, strength: Array, groups: _Groups) -> Array:
    if step.ndim:
        return _shrink_in_metric(x, step * groups.spread(strength), groups)
    return x * groups.spread(jax.nn.relu(1 - solvers.divide(step * strength, norm(x, groups))))


def _shrink_in_metric(x: Array, thresholds: Array, groups: _Groups) -> Array:
    """Returns xᵢ·r/(r + tᵢ), where r, the result's norm, solves ‖x/(r + t)‖ = 1 or else is 0."""

    def newton(size: Array, x: Array, thresholds: Array, groups: _Groups) -> Array:
        # 1/‖x/(r + t)‖ is concave and nearly linear in r, so the steps rise to the root in a few rounds.
        inverse = solvers.divide(1.0, groups.spread(size) + thresholds)
        squares = (x * inverse) ** 2
        total = groups.sum(squares)
        root = jnp.sqrt(jnp.where(total > 0, total, 1))
        return jax.nn.relu(size + solvers.divide(total * (root - 1), groups.sum(squares * inverse)))

    def solve(x: Array, thresholds: Array, groups: _Groups) -> Array:
        def advance(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            before, _ = carry
            size = jnp.maximum(before, newton(before, x, thresholds, groups))
            return size, jnp.any(size > before * (1 + solvers.tolerance(x.dtype)))

        start = groups.max(jax.nn.relu(jnp.abs(x) - thresholds))
        return devices.converge(unpacked(lambda _, moving: moving), advance, (start, jnp.array(True)))[0]

    size = groups.spread(solvers.implicit(solve, newton, x, thresholds, groups))
    return x * solvers.divide(size, size + thresholds, 1.0)


def _group_rule(name: str, grouping: Callable[..., _Groups]) -> Rule:
    """Returns the rule for Σ λ‖group‖, given how to find the groups from its settings."""
    return Rule(
        name,
        lambda x, step, strength, **rest: _shrink(x, step, strength, grouping(x, strength, **rest)),
        lambda x, strength, **rest: strength * norm(x, grouping(x, strength, **rest)),
        metric=True,
    )


def _along_axis(x: Array, strength: Array, axis: Axis) -> _Groups:
    sizes = (1,) * (x.ndim - strength.ndim) + strength.shape
    if any(sizes[one] != 1 for one in axes_of(axis, x.shape, "the leaf")):
        raise ValueError(f"strength must have length 1 along axis {axis}, where a group runs; got shape {sizes}")
    return _Along(axis)


_L2_NORM = _group_rule("l2_norm", lambda *_: _ROWS)
_GROUPS_ALONG = _group_rule("group_lasso", _along_axis)
_GROUPS_BY_ID = _group_rule(
    "group_lasso", lambda x, _, groups, count: _ById(jnp.broadcast_to(groups, x.shape).astype(int), count)
)
_UNSET: Any = object()


def l2_norm(strength: Scalar) -> Regularizer:
    """Returns λ‖θ‖₂, not squared, over the whole tree.

    Args:
        strength: λ, a number of at least 0.

    Returns:
        A `Regularizer`.

    >>> import regrew as rg
    >>> rg.prox.l2_norm(2.5).prox([3.0, 4.0], 1.0)
    Array([1.5, 2. ], dtype=float32)
    """
    return rowwise(_L2_NORM, None, strength=arguments.number("strength", strength))


def group_lasso(strength: Tree, axis: Axis = _UNSET, *, groups: Tree = None) -> Regularizer:
    """Returns Σ λ‖θ_g‖₂ over groups g, which sets whole groups to exactly zero.

    Args:
        strength: One number, or one for each group: with an axis, of length 1 along it; with ids, a vector.
        axis: The axis, or axes, that a group runs along. With None each leaf is one group.
        groups: In place of an axis, each entry's group, counted from 0. A group may span leaves.

    Returns:
        A `Regularizer`.

    >>> group_lasso(1.0, axis=1).prox([[3.0, 4.0], [0.3, 0.4]])
    Array([[2.4, 3.2],
           [0. , 0. ]], dtype=float32)
    """
    strength = arguments.weights("strength", strength)
    if (axis is _UNSET) == (groups is None):
        raise TypeError("group_lasso needs either the axis that a group runs along (None: each leaf) or groups=")
    if groups is None:
        axis = arguments.axis(axis)
        return leafwise(_GROUPS_ALONG, axis, {"strength": strength}, {"axis": axis})
    if checks.is_traced(groups):
        raise TypeError("groups fixes the shape of arrays, so it cannot be traced; pass a NumPy array")
    # Ids travel as floats, like every setting that is laid out as the parameters are.
    whole = "whole numbers from 0 to 2²⁴"
    groups = arguments.checked("groups", groups, lambda x: (x >= 0) & (x <= 2**24) & (x % 1 == 0), whole)
    count = 1 + int(max(np.max(np.asarray(ids), initial=0) for ids in jax.tree.leaves(groups)))
    if np.shape(strength) not in ((), (count,)):
        raise ValueError(f"strength must be one number or {count}, one a group; got shape {np.shape(strength)}")
    return rowwise(_GROUPS_BY_ID, None, {"groups": groups}, {"count": count}, strength=strength)


def sparse_group_lasso(
    l1_strength: Tree, group_strength: Tree, axis: Axis = _UNSET, *, groups: Tree = None
) -> Regularizer:
    """Returns λ₁‖θ‖₁ + Σ λ_g‖θ_g‖₂, with groups as in `group_lasso`.

    Args:
        l1_strength: λ₁, as for `l1`.
        group_strength: λ_g, as for `group_lasso`.
        axis: As for `group_lasso`.
        groups: As for `group_lasso`.

    Returns:
        A `Regularizer`.

    >>> import regrew as rg
    >>> rg.prox.sparse_group_lasso(1.0, 2.5, axis=1).prox([[4.0, 5.0], [1.0, 2.0]], 1.0)
    Array([[1.5, 2. ],
           [0. , 0. ]], dtype=float32)
    """
    return l1(l1_strength) + group_lasso(group_strength, axis, groups=groups)


def _project_ball(x: Array, radius: Array) -> Array:
    size = norm(x)
    outside = size > radius
    return x * jnp.where(outside, jnp.where(outside, radius, 0) / jnp.where(outside, size, 1), 1)


_L2_BALL = Rule("l2_ball", _project_ball)


def l2_ball(radius: Scalar, axis: Axis = None) -> Regularizer:
    """Returns the set ‖θ‖₂ ≤ radius, over the whole tree or along an axis of each leaf.

    Args:
        radius: At least 0.
        axis: The axis of each leaf that it acts along, or None for all leaves as one vector.

    Returns:
        A `Regularizer`.

    >>> import regrew as rg
    >>> rg.prox.l2_ball(2.5).prox([3.0, 4.0])
    Array([1.5, 2. ], dtype=float32)
    """
    return rowwise(_L2_BALL, axis, radius=arguments.radius(radius))


def _project_sphere(x: Array, radius: Array) -> Array:
    size = norm(x)
    return jnp.where(size == 0, radius / x.shape[-1] ** 0.5, x * solvers.divide(radius, size))


_SPHERE = Rule("sphere", _project_sphere, convex=False)


def sphere(radius: Scalar = 1.0, axis: Axis = None) -> Regularizer:
    """Returns the set ‖θ‖₂ = radius, over the whole tree or along an axis. It is not convex.

    The origin goes to the point whose entries are all equal and positive.

    Args:
        radius: At least 0.
        axis: The axis of each leaf that it acts along, or None for all leaves as one vector.

    Returns:
        A `Regularizer`.

    >>> import regrew as rg
    >>> rg.prox.sphere(10.0).prox([3.0, 4.0])
    Array([6., 8.], dtype=float32)
    """
    return rowwise(_SPHERE, axis, radius=arguments.number("radius", radius))


def _project_cone(x: Array) -> Array:
    size, height = norm(x[..., :-1]) if x.shape[-1] > 1 else jnp.zeros_like(x), x[..., -1:]
    rim = jax.nn.relu(size / 2 + height / 2)
    is_height = jnp.arange(x.shape[-1]) == x.shape[-1] - 1
    return jnp.where(size <= height, x, jnp.where(is_height, rim, x * solvers.divide(rim, size)))


_CONE = Rule("second_order_cone", _project_cone)


def second_order_cone(axis: Axis = -1) -> Regularizer:
    """Returns the set ‖θ[:-1]‖₂ ≤ θ[-1], along an axis of each leaf; with None, over the whole tree.

    Args:
        axis: The axis of each leaf that it acts along, or None for all leaves as one vector.

    Returns:
        A `Regularizer`.

    >>> import regrew as rg
    >>> rg.prox.second_order_cone().prox([2.0, 0.0])
    Array([1., 1.], dtype=float32)
    """
    return rowwise(_CONE, axis)
