"""The units of the variables: for each, the distance over which the problem stops being linear in it.

That is about a standard deviation for the mean of a sampler, and a residual over a feature for a weight of a
regression. It depends neither on the reward's units nor on where θ = 0 lies.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from regrew.core import chain
from regrew.core.checks import precise
from regrew.core.control import any_across_vmap, fold
from regrew.core.params import as_params, statistics_of, trained, with_statistics
from regrew.core.types import Array, Key, Method, Params, Tree
from regrew.problems.base import BaseProblem
from regrew.problems.surrogate import EXACT

SAMPLES = 64  # in the batch that lengths are measured on
_MOST_ENTRIES, _MOST_LEAVES = 128, 32  # that get a length each
_RANGE = 80  # of the search, in powers of two
_SHORTEST, _LONGEST = -2, 4  # the exponents that count as 0
_UNKNOWN = -1000


class Lengths(NamedTuple):
    """The base-2 logarithm of each group's length. A run that was stored without them had zeros."""

    exponents: Array


class State(NamedTuple):
    paced: Any
    lengths: Lengths


def measuring(problem: BaseProblem, size: int, make: Callable[[Tree], Method]) -> Method:
    """Runs `make(lengths)`, a `paced` method, with lengths that its first step measures on `size` samples."""

    def init(params: Params) -> State:
        params = as_params(params)
        exponents = jnp.zeros(_group_sizes(params).size, jnp.int32)
        return State(make(_lengths(exponents, params)).init(params), Lengths(exponents))

    def update(updates: Tree, state: State, params: Params = None, **extra: Any) -> tuple[Tree, State]:
        key, _ = chain.claim_key(None, {"key": extra.get("key"), "notes": chain.Notes()})
        if params is None:
            raise TypeError("auto samples at the parameters: update(updates, state, params, key=key)")
        point, first, known = jax.lax.stop_gradient(as_params(params)), state.paced.taken == 0, state.lengths.exponents

        def measure() -> Array:
            return jnp.where(first, _exponents(problem, size, point, key), known)

        exponents = jax.lax.cond(any_across_vmap(first), measure, lambda: known)
        updates, paced = make(_lengths(exponents, point)).update(updates, state.paced, params, **extra)
        return updates, State(paced, Lengths(exponents))

    return Method(init, update)  # pyright: ignore


def measured(problem: BaseProblem, params: Params, key: Key) -> Tree:
    """Returns the lengths at `params`, as a tree like its trained part."""
    return _lengths(_exponents(problem, SAMPLES, params, key), params)


def _groups(params: Params) -> list[np.ndarray]:
    """Numbers the entries of a small model, the leaves of a larger one, and all of a very large one as 0."""
    leaves = jax.tree.leaves(trained(params))
    if sum(leaf.size for leaf in leaves) > _MOST_ENTRIES:
        return [np.array(index if len(leaves) <= _MOST_LEAVES else 0) for index in range(len(leaves))]
    starts = itertools.accumulate((leaf.size for leaf in leaves), initial=0)
    return [start + np.arange(leaf.size).reshape(leaf.shape) for start, leaf in zip(starts, leaves, strict=False)]


def _group_sizes(params: Params) -> np.ndarray:
    sizes = np.zeros(1 + max((group.max(initial=0) for group in _groups(params)), default=0))
    for group, leaf in zip(_groups(params), jax.tree.leaves(trained(params)), strict=True):
        sizes[group] += leaf.size / max(group.size, 1)
    return sizes


def _by_group(function: Callable[[Array, np.ndarray], Array], params: Params) -> Tree:
    """Maps `function(leaf, its groups)` over the trained parameters."""
    leaves, structure = jax.tree.flatten(trained(params))
    return structure.unflatten(map(function, leaves, _groups(params), strict=True))


def _lengths(exponents: Array, params: Params) -> Tree:
    """A length is never so short that a hundredth of it is lost in the rounding of θ."""

    def length(leaf: Array, groups: np.ndarray) -> Array:
        first = groups.min(initial=len(exponents))
        own = exponents[first : first + groups.size].reshape(groups.shape)
        least = 128 * jnp.finfo(precise(leaf).dtype).eps * jnp.abs(precise(leaf))
        return jnp.maximum(_power_of_two(own), jnp.where(jnp.isfinite(least), least, 0))

    return _by_group(length, params)


def _power_of_two(exponent: Array) -> Array:
    """Writes the bits of the float32, which `exp2` would round."""
    return ((exponent + 127) << 23).view(jnp.float32)


def _exponents(problem: BaseProblem, size: int, params: Params, key: Key) -> Array:
    """Returns each group's exponent: that of its straighter channel, or 0 if both stay straight."""
    sizes, (values, count) = _group_sizes(params), _sample_values(problem, size, params, key)

    def search(index: Array) -> Array:
        def at(distance: Array) -> Array:
            def moved(leaf: Array, groups: np.ndarray) -> Array:
                return jnp.where(groups == index // count, leaf + distance * _signs(leaf), leaf).astype(leaf.dtype)

            return jnp.stack(values(with_statistics(_by_group(moved, params), statistics_of(params))))[index % count]

        return _search(at)

    found = jax.lax.map(search, jnp.arange(sizes.size * count)).reshape(-1, count).max(1)
    known = found != _UNKNOWN
    # Lengths near 1 count as 1. A move of n entries at once is √n times as long as that of each.
    ordinary = (found >= _SHORTEST - np.log2(np.maximum(sizes, 1)) / 2) & (found <= _LONGEST)
    if sizes.max() <= 1:  # single entries keep their lengths unless all are alike
        ordinary = (ordinary | ~known).all() & (found.max() - found.min(where=known, initial=_RANGE) <= 2)
    return jnp.where(known & ~ordinary, found, 0)


def _signs(leaf: Array) -> Array:
    """Returns ±1 with no pattern, from a hash that costs less to compile than a random draw."""
    index = jnp.arange(leaf.size, dtype=jnp.uint32).reshape(leaf.shape)
    return jnp.where(index * index * jnp.uint32(0x9E3779B1) >> 31, -1, 1)


def _sample_values(
    problem: BaseProblem, size: int, params: Params, key: Key
) -> tuple[Callable[[Params], list[Array]], int]:
    """Returns a function of θ that gives each sample's value in one or two channels, and their number.

    The random numbers are the same at every θ.
    """
    lanes = problem.lanes(size)
    if problem.traits.only_rows or not problem.traits.score_term:

        def outcomes(point: Params) -> list[Array]:
            samples = problem.samples(point, key, lanes)
            reward = samples.reward.ravel()
            return [reward] if samples.cost is None else [reward, samples.cost.reshape(reward.size, -1).sum(1)]

        return outcomes, len(jax.eval_shape(outcomes, params))
    if problem.traits.python_score:  # which runs only for the samples that are counted; the log-weights suffice
        problem = problem.replace(score=lambda *_: 0.0)
    batch = problem.draw(params, problem.start(params, lanes), key, lanes)[0]

    def reweighted(point: Params) -> list[Array]:
        terms = problem.surrogate(point, batch, EXACT)
        # Log-weights are 0 where the batch was drawn. Adding ±1 gives them the spread that a long move has.
        return [values[: lanes.size] for values in (terms.values[:, 0], terms.log_weight + _signs(terms.log_weight))]

    return reweighted, 2


class _Search(NamedTuple):
    exponent: Array
    stride: Array  # the next change of the exponent
    found: Array
    done: Array


def _search(at: Callable[[Array], Array]) -> Array:
    """Returns the exponent of the shortest distance over which `at` bends, searching up or down from 1."""

    def advance(last: _Search) -> _Search:
        exponent = last.exponent + last.stride
        line = _line(jax.lax.map(at, jnp.linspace(-1, 1, 5, dtype=jnp.float32) * _power_of_two(exponent)))
        bent = line.bend > jnp.maximum(line.change / 4, line.floor)
        too_far = ~line.defined | (bent & (line.bend > line.spread / 10))
        shrinking = jnp.where(last.stride == 0, too_far, last.stride < 0)
        done = jnp.where(shrinking, ~too_far, bent | ~line.defined)
        # Neither underflow nor rounding noise, whose bend exceeds its change, is a sign of the units.
        telling = jnp.where(shrinking, line.change + line.floor > 0, bent & (line.bend < 1.2 * line.change))
        found = jnp.where(done & telling, exponent + shrinking, _UNKNOWN)
        stride = jnp.where(shrinking, -1, jnp.where(line.bend <= jnp.maximum(line.change / 32, line.floor / 8), 3, 1))
        new = _Search(exponent, stride, found, done | (jnp.abs(exponent) >= _RANGE))
        return jax.tree.map(lambda new, old: new.astype(old.dtype), new, last)

    start = _Search(jnp.int32(0), jnp.int32(0), jnp.int32(_UNKNOWN), jnp.array(False))
    return jax.lax.while_loop(lambda last: ~last.done, advance, start).found


class _Line(NamedTuple):
    """What the samples' values do along a line through θ, on average."""

    change: Array  # their first differences
    bend: Array  # their second differences
    spread: Array  # among the samples at θ; if there is none, their size
    floor: Array  # the least bend that counts
    defined: Array  # each is finite on one side at least


def _line(values: Array) -> _Line:
    """Takes (points, samples) values at five evenly spaced points."""

    def total(differences: Array) -> Array:
        return fold(jnp.add, jnp.where(jnp.isfinite(differences), jnp.abs(differences), 0).T)

    here, curves = values[2], jnp.diff(values, 2, axis=0)
    missing = jnp.where(fold(jnp.logical_or, jnp.isfinite(curves).T), 0, jnp.inf)
    parts = [total(jnp.diff(values, axis=0)) + missing, total(curves), here - jnp.roll(here, 1), here]
    change, bend, spread, size = jnp.abs(jnp.stack(parts)).mean(1)  # one reduction compiles sooner than four
    floor = jnp.maximum(1e-3 * spread, 32 * jnp.finfo(jnp.float32).eps * size)
    return _Line(change, bend, jnp.where(spread > 0, spread, size), floor, jnp.isfinite(change + bend))
