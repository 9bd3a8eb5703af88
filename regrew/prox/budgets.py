"""Boxes cut by one linear constraint. The projection is clip(x − τw) for the τ that spends the budget."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from regrew.core.types import Array, Scalar, Tree
from regrew.prox import arguments, solvers
from regrew.prox.entrywise import clip
from regrew.prox.regularizer import Regularizer, rowwise
from regrew.prox.terms import Axis, Rule
from regrew.prox.thresholds import row_sum

# Each round gains the dtype's digits, so this many cover float64's whole range.
_ROUNDS = 24


class _Budget(NamedTuple):
    low: Array
    high: Array
    weights: Array
    total: Array

    def excess(self, x: Array) -> Array:
        return row_sum(self.weights * clip(x, self.low, self.high)) - self.total

    def level(self, x: Array, at_low: Array, at_high: Array) -> tuple[Array, Array]:
        """Returns the τ that spends the budget if just these entries are on bounds, and whether any is free."""
        pinned = jnp.where(at_low, self.low, jnp.where(at_high, self.high, x))
        slope = row_sum(jnp.where(at_low | at_high, 0, self.weights**2))
        return solvers.divide(row_sum(self.weights * pinned) - self.total, slope), slope > 0


def _level(x: Array, budget: _Budget) -> Array:
    """Variable fixing: solve as if all entries were free, and pin those that the bracket on τ has decided."""
    low, high, weights, _ = budget

    def advance(carry: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        level, left, right, moving = carry
        excess = budget.excess(x - level * weights)
        left, right = jnp.where(excess >= 0, level, left), jnp.where(excess <= 0, level, right)
        ends = x - left * weights, x - right * weights
        new, any_free = budget.level(x, jnp.maximum(*ends) <= low, jnp.minimum(*ends) >= high)
        new = jnp.where(moving & any_free, jnp.clip(new, left, right), level)
        return new, left, right, moving & (left < new) & (new < right)

    none = jnp.zeros(x.shape, bool)
    start, moving = budget.level(x, none, none)
    wide = jnp.full_like(start, jnp.inf)
    return jax.lax.while_loop(lambda carry: carry[3].any(), advance, (start, -wide, wide, moving))[0]


def _unclipped(x: Array, budget: _Budget, settled: Array) -> Array:
    """Returns x − τw, or NaN if the set is empty. Where x is huge τ has too few digits, and it is redone."""

    def advance(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        x, done, count = carry
        x = jnp.where(done, x, x - _level(x, budget) * budget.weights)
        size = row_sum(jnp.abs(budget.weights * clip(x, budget.low, budget.high)))
        return x, done | (jnp.abs(budget.excess(x)) <= 4 * solvers.tolerance(x.dtype) * size), count + 1

    x, done, _ = jax.lax.while_loop(
        lambda carry: ~carry[1].all() & (carry[2] < _ROUNDS), advance, (x, settled, 0)
    )
    return jnp.where(done, x, jnp.nan)


def _project(x: Array, low: Array, high: Array, weights: Array, total: Array, at_most: bool) -> Array:
    def formula(solution: Array, x: Array, budget: _Budget, settled: Array) -> Array:
        level, _ = budget.level(x, solution < budget.low, solution > budget.high)
        return x - jnp.where(settled, 0, level) * budget.weights

    budget = _Budget(low, high, weights, total)
    settled = budget.excess(x) <= 0 if at_most else jnp.zeros((*x.shape[:-1], 1), bool)
    return clip(solvers.implicit(_unclipped, formula, x, budget, settled), low, high)


_rule = functools.partial(
    Rule, prox=_project, clip=lambda x, low, high, **_: clip(x, low, high), can_fail=True
)
_BOX_BUDGET, _CAPPED_SIMPLEX = _rule("box_budget"), _rule("capped_simplex")


def box_budget(
    low: Tree, high: Tree, total: Scalar, weights: Tree = 1.0, axis: Axis = None, *, at_most: bool = False
) -> Regularizer:
    """Returns the set low ≤ θ ≤ high, Σ wᵢθᵢ = total, over the whole tree or along an axis of each leaf.

    With `at_most`, the sum may fall short of the total.
    """
    low, high = arguments.bounds(low, high)
    entries = {"low": low, "high": high, "weights": arguments.finite("weights", weights)}
    total = arguments.single("total", arguments.finite("total", total))
    return rowwise(_BOX_BUDGET, axis, entries, {"at_most": bool(at_most)}, total=total)


def capped_simplex(cap: Tree, axis: Axis = -1, total: Scalar = 1.0) -> Regularizer:
    """Returns the set 0 ≤ θ ≤ cap, Σθ = total, along an axis of each leaf; with None, over the whole tree."""
    cap = arguments.checked("cap", cap, lambda x: x >= 0, "non-negative")
    entries = {"low": 0.0, "high": cap, "weights": 1.0}
    return rowwise(_CAPPED_SIMPLEX, axis, entries, {"at_most": False}, total=arguments.number("total", total))
