"""Keeping the perturbations of `zeroth_order` inside the regularizer's sets, outside which a score may be undefined."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from regrew.core.params import as_params, trained
from regrew.core.reports import Report
from regrew.core.types import Array, Key, Method, Params, Scalar, Tree
from regrew.problems.base import BaseProblem, Samples, Wrapper
from regrew.problems.lanes import Lanes
from regrew.prox import Regularizer
from regrew.prox.leaves import flatten, replace


class _Projected(Wrapper):
    """Draws at the nearest point of the sets."""

    sets: Regularizer

    def draw(self, params: Params, memory: Tree, key: Key, lanes: Lanes) -> tuple[Any, Tree, Report]:
        return self.problem.draw(self.sets.prox(params), memory, key, lanes)

    def samples(self, params: Params, key: Key, lanes: Lanes) -> Samples:
        return self.problem.samples(self.sets.prox(params), key, lanes)


def sets_of(regularizer: Regularizer) -> Regularizer | None:
    """Returns the terms that are sets, or None if there are none."""
    pairs = zip(regularizer.terms, regularizer.patterns, strict=True)
    kept = [(term, patterns) for term, patterns in pairs if term.traits.constraint]
    return Regularizer(*zip(*kept, strict=True)) if kept else None


def projected(problem: BaseProblem, sets: Regularizer) -> BaseProblem:
    return problem.wrap(lambda problem: _Projected(problem, sets))


def narrowing(sets: Regularizer, smoothing: Callable[[Scalar], Tree], build: Callable[..., Method]) -> Method:
    """Returns `build(smoothing)`, with less smoothing near a bound: a perturbation that is cut off is biased."""

    def spreads(params: Params, count: Scalar) -> Tree:
        def bound(side: float) -> Tree:
            far = flatten(jax.tree.map(lambda leaf: jnp.full_like(leaf, side), params))
            return replace(params, sets.bind(params).clip(far))

        def narrowed(usual: Array, x: Array, low: Array, high: Array) -> Array:
            usual = jnp.where(high > low, jnp.minimum(usual, (high - low) / 4), usual)
            return jnp.clip(jnp.minimum(x - low, high - x) / 2, usual / 8, usual)

        usual = jax.tree.broadcast(smoothing(count), params)
        return jax.tree.map(narrowed, usual, params, bound(-jnp.inf), bound(jnp.inf))

    def update(updates: Tree, state: Tree, params: Params = None, **extra: Any) -> tuple[Tree, Tree]:
        here = smoothing if params is None else functools.partial(spreads, trained(as_params(params)))
        return build(here).update(updates, state, params, **extra)

    return Method(build(smoothing).init, update)  # pyright: ignore
