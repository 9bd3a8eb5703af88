"""Maps that pool neighbouring entries, exactly and in linear time.

Each is one loop over scalars that writes an array before it reads it. XLA then updates the array in place,
and on a CPU compiles the whole loop into one kernel.
"""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from regrew.core import checks
from regrew.core.control import select, unpacked
from regrew.core.types import Array, Scalar
from regrew.prox import arguments, solvers
from regrew.prox.entrywise import l1
from regrew.prox.regularizer import Regularizer, rowwise
from regrew.prox.terms import Axis, Rule

_read = functools.partial(jax.lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
_write = functools.partial(jax.lax.dynamic_update_index_in_dim, axis=0, allow_negative_indices=False)


@functools.partial(jnp.vectorize, signature="(n),(n)->(n)")
def _mean_over_runs(pooled: Array, x: Array) -> Array:
    """Averages x over each run of equal entries in `pooled`."""
    runs = jnp.cumsum(jnp.diff(pooled, prepend=pooled[:1]) != 0)
    sums = jax.ops.segment_sum(jnp.stack([x, jnp.ones_like(x)], 1), runs, len(x), indices_are_sorted=True)
    return sums[runs, 0] / sums[runs, 1]


def _pool_violators(x: Array) -> Array:
    """Returns the nearest non-decreasing vector. A block's mean and size are kept at its last index.

    Each mean carries what rounding took from it, or it would drift over a long block.
    """

    def pool(carry: Any) -> Any:
        means, rests, sizes, end, mean, rest, size = carry
        means, rests, sizes = _write(means, mean, end), _write(rests, rest, end), _write(sizes, size, end)
        before, before_rest, count = (_read(array, end - size) for array in (means, rests, sizes))
        merge, is_longer = (size <= end) & (before > mean), size > count
        share = jnp.where(is_longer, -count, size).astype(x.dtype) / (size + count).astype(x.dtype)
        anchor = jnp.where(is_longer, mean, before)
        change = jnp.where(is_longer, rest, before_rest) + (mean - before + rest - before_rest) * share
        merged = (end, anchor + change, change - (anchor + change - anchor), size + count)
        return means, rests, sizes, *select(merge, merged, (end + 1, _read(x, end + 1), 0, 1))

    zeros, sizes = jnp.zeros_like(x), jnp.zeros(x.shape, jnp.int32)
    start = (zeros, zeros, sizes, sizes[0], x[0], zeros[0], jnp.int32(1))
    means, _, sizes, *_ = jax.lax.while_loop(
        unpacked(lambda _means, _rests, _sizes, end, *_: end < len(x)), pool, start
    )

    def fill(carry: Any, block: Any) -> Any:
        _, left = carry
        mean, left = select(left == 0, block, carry)
        return (mean, left - 1), mean

    return jax.lax.scan(fill, (x[0], jnp.int32(0)), (means, sizes), reverse=True)[1]


def _isotonic(x: Array, increasing: bool) -> Array:
    if not increasing:
        return -_isotonic(-x, True)
    return solvers.implicit(functools.partial(solvers.row_by_row, _pool_violators), _mean_over_runs, x)


_MONOTONE = Rule("monotone", _isotonic)


def monotone(axis: Axis = -1, *, increasing: bool = True) -> Regularizer:
    """Returns the set θ₁ ≤ θ₂ ≤ …, or the reverse, along an axis of each leaf.

    Args:
        axis: The axis of each leaf that it acts along, or None for all leaves as one vector.
        increasing: False for the reverse order.

    Returns:
        A `Regularizer`.

    >>> import regrew as rg
    >>> rg.prox.monotone().prox([1.0, 3.0, 2.0])
    Array([1. , 2.5, 2.5], dtype=float32)
    """
    return rowwise(_MONOTONE, axis, options={"increasing": bool(increasing)})


def _sorted_l1_prox(x: Array, step: Array, weights: Array) -> Array:
    order = jnp.argsort(-jnp.abs(x), axis=-1)
    sizes = jnp.take_along_axis(jnp.abs(x), order, axis=-1) - step * _for_ranks(weights, x)
    sizes = jax.nn.relu(_isotonic(sizes, increasing=False))
    return jnp.sign(x) * jnp.put_along_axis(jnp.zeros_like(x), order, sizes, axis=-1, inplace=False)


def _for_ranks(weights: Array, x: Array) -> Array:
    if weights.shape != x.shape[-1:]:
        raise ValueError(f"sorted_l1 needs {x.shape[-1]} weights, one for each entry; got {len(weights)}")
    return weights


_SORTED_L1 = Rule(
    "sorted_l1", _sorted_l1_prox, lambda x, weights: _for_ranks(weights, x) * -jnp.sort(-jnp.abs(x), axis=-1)
)


def sorted_l1(weights: Any, axis: Axis = None) -> Regularizer:
    """Returns Σ wᵢ|θ|₍ᵢ₎ (SLOPE), where the largest weight meets the largest entry.

    It acts on the whole tree, or along an axis of each leaf. `weights` is a vector that never increases.

    Args:
        weights: w, one for each entry, at least 0 and never increasing.
        axis: The axis of each leaf that it acts along, or None for all leaves as one vector.

    Returns:
        A `Regularizer`.

    >>> import regrew as rg
    >>> rg.prox.sorted_l1([2.0, 1.0]).prox([2.0, 5.0], 1.0)
    Array([1., 3.], dtype=float32)
    """
    weights = arguments.array("weights", arguments.weights("weights", weights), ndim=1)
    checks.require("weights", weights, lambda x: np.diff(x) <= 0, "in non-increasing order")
    return rowwise(_SORTED_L1, axis, weights=weights)


def _running_sums(x: Array) -> tuple[Array, Array]:
    """Returns the sums of the first 0 to n entries, each as two floats, so differences stay exact."""

    def add(total: Any, entry: Array) -> Any:
        rounded = total[0] + entry
        taken = rounded - total[0]
        rest = (total[0] - (rounded - taken)) + (entry - taken) + total[1]
        return (rounded + rest, rest - ((rounded + rest) - rounded)), total

    return jax.lax.scan(add, (jnp.zeros((), x.dtype),) * 2, jnp.pad(x, (0, 1)))[1]


def _denoise(x: Array, strength: Array) -> Array:
    """Returns the prox of total variation, by Johnson's dynamic program.

    Given the next entry, the best value of entry k is that one clipped to an interval. Turn 2k + 2 finds its
    lower end, and the next turn its upper end, as roots of a piecewise linear function. Its pieces lie in a
    deque, each named by the turn that made it. A turn walks in from its side, dropping what it passes.
    """
    n = len(x)
    # Beyond this the result is constant, and a larger strength would only cost digits.
    strength = jnp.minimum(strength, n * (x.max() - x.min()))
    sums, rests = _running_sums(x)
    rests = rests.at[0].add(strength).at[n].add(strength)  # No jump is charged before or after the sequence.

    def search(carry: Any) -> Any:
        pieces, knots, ends, turn, near, far = carry
        upper = turn & 1
        inward = 1 - 2 * upper
        pieces = _write(pieces, turn, near - inward)
        piece = _read(pieces, near)
        last, first = turn >> 1, piece >> 1
        jumps = (upper - (piece & 1)).astype(x.dtype) * (2 * strength)
        total = (_read(sums, last) - _read(sums, first)) + (_read(rests, last) - _read(rests, first) + jumps)
        root = total / (last - first).astype(x.dtype)
        knots = _write(knots, root, near - 1 + upper)  # Knot i lies between pieces i and i + 1.
        knot = _read(knots, near - upper)
        drop = (inward * (far - near) > upper) & jnp.where(upper, knot > root, knot < root)
        places = select(drop, (turn, near + inward, far), (turn + 1, far, near - inward))
        return pieces, knots, _write(ends, root, turn), *places

    unset = jnp.full(2 * n + 2, jnp.inf, x.dtype)
    start = (jnp.zeros(2 * n + 2, jnp.int32), unset, unset, *map(jnp.int32, (2, n, n)))
    _, _, ends, *_ = jax.lax.while_loop(unpacked(lambda _pieces, _knots, _ends, turn, *_: turn <= 2 * n), search, start)

    def follow(after: Any, _: None) -> tuple[Any, Array]:
        turn, entry = after
        entry = jnp.clip(entry, _read(ends, turn), _read(ends, turn + 1))
        return (turn - 2, entry), entry

    return jax.lax.scan(follow, (2 * n, ends[2 * n]), length=n, reverse=True)[1]


def _variation_prox(x: Array, step: Array, strength: Array) -> Array:
    def formula(pooled: Array, x: Array, strength: Array) -> Array:
        jumps = jnp.sign(jnp.diff(pooled, prepend=pooled[..., :1], append=pooled[..., -1:]))
        return _mean_over_runs(pooled, x + strength * jnp.diff(jumps))

    if x.shape[-1] == 1:
        return x
    return solvers.implicit(functools.partial(solvers.row_by_row, _denoise), formula, x, step * strength)


_VARIATION = Rule("total_variation", _variation_prox, lambda x, strength: strength * jnp.abs(jnp.diff(x)))


def total_variation(strength: Scalar, axis: Axis = -1) -> Regularizer:
    """Returns λ Σ|θᵢ₊₁ − θᵢ| along an axis of each leaf, which makes runs of entries exactly equal.

    Args:
        strength: λ, a number of at least 0.
        axis: The axis of each leaf that it acts along, or None for all leaves as one vector.

    Returns:
        A `Regularizer`.

    >>> import regrew as rg
    >>> rg.prox.total_variation(1.0).prox([0.0, 1.0, 5.0], 1.0)
    Array([1., 1., 4.], dtype=float32)
    """
    return rowwise(_VARIATION, axis, strength=arguments.number("strength", strength))


def fused_lasso(l1_strength: Scalar, variation_strength: Scalar, axis: Axis = -1) -> Regularizer:
    """Returns λ₁‖θ‖₁ + λ₂ Σ|θᵢ₊₁ − θᵢ|.

    Args:
        l1_strength: λ₁, a number of at least 0.
        variation_strength: λ₂, likewise.
        axis: The axis of each leaf that it acts along, or None for all leaves as one vector.

    Returns:
        A `Regularizer`.

    >>> import regrew as rg
    >>> rg.prox.fused_lasso(0.5, 1.0).prox([3.0, 2.0], 1.0)
    Array([2., 2.], dtype=float32)
    """
    return l1(l1_strength) + total_variation(variation_strength, axis)
