"""Boxes cut by one linear constraint. The projection is clip(x − τw) for the τ that spends the budget."""

from __future__ import annotations

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from regrew.core import devices
from regrew.core.control import unpacked
from regrew.core.types import Array, Scalar, Tree
from regrew.prox import arguments, solvers
from regrew.prox.entrywise import clip
from regrew.prox.regularizer import Regularizer, rowwise
from regrew.prox.terms import Axis, Rule
from regrew.prox.thresholds import is_positive, row_sum

# Each round gains the dtype's digits, so this many cover float64's whole range.
_ROUNDS = 24


class _Budget(NamedTuple):
    low: Array
    high: Array
    weights: Array
    total: Array

    def spending(self, x: Array) -> Array:
        # Written as a minimum of a maximum, it would become a clamp, which XLA does not fuse into a sum.
        return self.weights * -jnp.maximum(-jnp.maximum(x, self.low), -self.high)

    def slope(self, x: Array) -> Array:
        """Returns how fast the spending falls as x moves against the weights."""
        return row_sum(self.weights**2 * is_positive(jnp.minimum(x + -self.low, self.high - x)))


class _Search(NamedTuple):
    level: Array
    left: Array
    right: Array
    stride: Array  # the last step
    goal: Array  # the excess below which that step counts as progress
    moving: Array


def _level(x: Array, budget: _Budget, tolerance: Array, moving: Array) -> Array:
    """Finds τ by Newton's method. Where that is slow, it doubles its stride to bracket τ, then bisects."""
    steepest = row_sum(jnp.broadcast_to(budget.weights**2, (*jnp.shape(budget.weights)[:-1], x.shape[-1])))

    def advance(search: _Search) -> _Search:
        level, left, right, stride, goal, moving = search
        excess = row_sum(budget.spending(x - level * budget.weights)) - budget.total
        slope = budget.slope(x + -level * budget.weights)
        left, right = jnp.where(excess > 0, level, left), jnp.where(excess < 0, level, right)
        step = excess / jnp.where(slope > 0, slope, steepest)
        newton = (jnp.abs(excess) < goal) & (slope > 0) & (left <= level + step) & (level + step <= right)
        bracketed = jnp.isfinite(left) & jnp.isfinite(right)
        stretch = jnp.sign(excess) * jnp.maximum(jnp.abs(step), 2 * jnp.abs(stride))
        new = jnp.where(newton, level + step, jnp.where(bracketed, left / 2 + right / 2, level + stretch))
        goal = jnp.where(newton, jnp.abs(excess) / 4, jnp.where(bracketed, jnp.inf, 0))
        moving &= jnp.abs(excess) > tolerance
        new = jnp.where(moving, new, level)
        return _Search(new, left, right, new - level, goal, moving & (left < new) & (new < right))

    zero = jnp.zeros_like(tolerance)
    start = _Search(zero, zero - jnp.inf, zero + jnp.inf, zero, zero + jnp.inf, moving)
    return devices.converge(lambda search: search.moving.any(), advance, start).level


def _unclipped(x: Array, budget: _Budget, settled: Array) -> Array:
    """Returns x − τw, or NaN if the set is empty. Where τ lacks the digits, the rest is found anew."""

    def advance(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        x, moving, count = carry
        size = row_sum(jnp.abs(budget.spending(x)))
        level = _level(x, budget, solvers.tolerance(x.dtype) * (size + jnp.abs(budget.total)), moving)
        level = jnp.where(jnp.isfinite(level), level, jnp.nan)
        return x - level * budget.weights, jnp.abs(level) > 0, count + 1

    x, moving, _ = jax.lax.while_loop(
        unpacked(lambda _, moving, count: moving.any() & (count < _ROUNDS)), advance, (x, ~settled, jnp.int32(0))
    )
    return jnp.where(moving, jnp.nan, x)


def _project(x: Array, low: Array, high: Array, weights: Array, total: Array, at_most: bool) -> Array:
    def formula(solution: Array, x: Array, budget: _Budget, settled: Array) -> Array:
        low, high, weights, total = budget
        pinned = jnp.where(solution < low, low, jnp.where(solution > high, high, x))
        slope = row_sum(weights**2 * ((low <= solution) & (solution <= high)))
        level = solvers.divide(row_sum(weights * pinned) - total, slope)
        return x - jnp.where(settled, 0, level) * weights

    budget = _Budget(low, high, weights, total)
    settled = row_sum(budget.spending(x)) <= total if at_most else jnp.zeros((*x.shape[:-1], 1), bool)
    return clip(solvers.implicit(_unclipped, formula, x, budget, settled), low, high)


_rule = functools.partial(Rule, prox=_project, clip=lambda x, low, high, **_: clip(x, low, high), can_fail=True)
_BOX_BUDGET, _CAPPED_SIMPLEX = _rule("box_budget"), _rule("capped_simplex")


def box_budget(
    low: Tree, high: Tree, total: Scalar, weights: Tree = 1.0, axis: Axis = None, *, at_most: bool = False
) -> Regularizer:
    """Returns the set low ≤ θ ≤ high, Σ wᵢθᵢ = total, over the whole tree or along an axis of each leaf.

    With `at_most`, the sum may fall short of the total.

    Args:
        low: The lower bound: a number, or a tree of numbers or arrays like the parameters.
        high: The upper bound, likewise.
        total: The budget.
        weights: w, positive: a number, or a tree like the parameters.
        axis: The axis of each leaf that it acts along, or None for all leaves as one vector.
        at_most: Whether the weighted sum may be less than `total`.

    Returns:
        A `Regularizer`.

    >>> import regrew as rg
    >>> rg.prox.box_budget(0, 1, total=1.5).prox([2.0, 0.5, 0.5])
    Array([1.  , 0.25, 0.25], dtype=float32)
    """
    low, high = arguments.bounds(low, high)
    entries = {"low": low, "high": high, "weights": arguments.finite("weights", weights)}
    total = arguments.single("total", arguments.finite("total", total))
    return rowwise(_BOX_BUDGET, axis, entries, {"at_most": bool(at_most)}, total=total)


def capped_simplex(cap: Tree, axis: Axis = -1, total: Scalar = 1.0) -> Regularizer:
    """Returns the set 0 ≤ θ ≤ cap, Σθ = total, along an axis of each leaf; with None, over the whole tree.

    Args:
        cap: The largest value of an entry: a number, or a tree like the parameters.
        axis: The axis of each leaf that it acts along, or None for all leaves as one vector.
        total: What the entries sum to.

    Returns:
        A `Regularizer`.

    >>> import regrew as rg
    >>> [round(x, 3) for x in rg.prox.capped_simplex(0.5).prox([2.0, 0.0, 0.0]).tolist()]
    [0.5, 0.25, 0.25]
    """
    cap = arguments.checked("cap", cap, lambda x: x >= 0, "non-negative")
    entries = {"low": 0.0, "high": cap, "weights": 1.0}
    return rowwise(_CAPPED_SIMPLEX, axis, entries, {"at_most": False}, total=arguments.number("total", total))
