"""Maps that pool neighbouring entries, exactly and in linear time.

Each is one loop over scalars that writes an array before it reads it. XLA then updates the array in place, and
on a CPU compiles the whole loop into one kernel.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from regrew.core import checks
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
    """Returns the nearest non-decreasing vector. A block's mean and size are kept at its last index."""

    def pool(carry: Any) -> Any:
        means, sizes, end, mean, size = carry
        means, sizes = _write(means, mean, end), _write(sizes, size, end)
        before, count = _read(means, end - size), _read(sizes, end - size)
        merge = (size <= end) & (before > mean)
        merged = before + (mean - before) * (size.astype(x.dtype) / (size + count).astype(x.dtype))
        mean, size = jnp.where(merge, merged, _read(x, end + 1)), jnp.where(merge, size + count, 1)
        return means, sizes, jnp.where(merge, end, end + 1), mean, size

    start = (jnp.zeros_like(x), jnp.zeros(x.shape, jnp.int32), jnp.int32(0), x[0], jnp.int32(1))
    means, sizes, *_ = jax.lax.while_loop(lambda carry: carry[2] < len(x), pool, start)

    def fill(carry: Any, block: Any) -> Any:
        mean, left = (jnp.where(carry[1] == 0, new, old) for new, old in zip(block, carry, strict=True))
        return (mean, left - 1), mean

    return jax.lax.scan(fill, (x[0], jnp.int32(0)), (means, sizes), reverse=True)[1]


def _isotonic(x: Array, increasing: bool) -> Array:
    if not increasing:
        return -_isotonic(-x, True)
    return solvers.implicit(functools.partial(solvers.row_by_row, _pool_violators), _mean_over_runs, x)


_MONOTONE = Rule("monotone", _isotonic)


def monotone(axis: Axis = -1, *, increasing: bool = True) -> Regularizer:
    """Returns the set θ₁ ≤ θ₂ ≤ …, or the reverse, along an axis of each leaf."""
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
    """
    weights = arguments.array("weights", arguments.weights("weights", weights), ndim=1)
    checks.require("weights", weights, lambda x: np.diff(x) <= 0, "in non-increasing order")
    return rowwise(_SORTED_L1, axis, weights=weights)


def _denoise(x: Array, strength: Array) -> Array:
    """Returns the prox of total variation, by Johnson's dynamic program.

    Given the next entry, the best value of each entry is that one clipped to an interval. The interval's ends
    are roots of a piecewise linear function, whose knots are kept in a deque. Even turns find the lower end
    from the left, and odd turns the upper end from the right; the knots that they pass are dropped.
    """
    n = len(x)
    # Beyond this the result is constant, and a larger strength would only cost digits.
    strength = jnp.minimum(strength, n * (x.max() - x.min()))
    first = jnp.stack([x[0] - strength, x[0] + strength])
    starts = jnp.repeat(x.at[-1].add(strength), 2)

    def search(carry: Any) -> Any:
        knots, bends, ends, turn, near, far, root, slope = carry
        odd = turn & 1
        inward = 1 - 2 * odd
        knots, bends = _write(knots, root, near - inward), _write(bends, inward * slope, near - inward)
        knot, passed = _read(knots, near), slope + inward * _read(bends, near)
        drop = (inward * (far - near) >= odd) & jnp.where(odd, knot > root, knot < root)
        moved = knot + (root - knot) * (slope.astype(x.dtype) / passed.astype(x.dtype))
        dropped = (turn, near + inward, far, moved, passed)
        finished = (turn + 1, far, near - inward, _read(starts, turn + 1), 1)
        rest = (jnp.where(drop, a, b) for a, b in zip(dropped, finished, strict=True))
        return knots, bends, _write(ends, root, turn), *rest

    knots, bends = jnp.pad(first, n), jnp.pad(jnp.array([1, -1], jnp.int32), n)
    start = (
        knots,
        bends,
        jnp.pad(first, (0, 2 * n - 2)),
        *map(jnp.int32, (2, n, n + 1)),
        starts[2],
        jnp.int32(1),
    )
    ends = jax.lax.while_loop(lambda carry: carry[3] < 2 * n - 1, search, start)[2]

    def follow(after: Array, interval: Array) -> tuple[Array, Array]:
        entry = jnp.clip(after, interval[0], interval[1])
        return entry, entry

    return jax.lax.scan(follow, ends[-2], ends.at[-1].set(ends[-2]).reshape(n, 2), reverse=True)[1]


def _variation_prox(x: Array, step: Array, strength: Array) -> Array:
    def formula(pooled: Array, x: Array, strength: Array) -> Array:
        jumps = jnp.sign(jnp.diff(pooled, prepend=pooled[..., :1], append=pooled[..., -1:]))
        return _mean_over_runs(pooled, x + strength * jnp.diff(jumps))

    if x.shape[-1] == 1:
        return x
    return solvers.implicit(functools.partial(solvers.row_by_row, _denoise), formula, x, step * strength)


_VARIATION = Rule("total_variation", _variation_prox, lambda x, strength: strength * jnp.abs(jnp.diff(x)))


def total_variation(strength: Scalar, axis: Axis = -1) -> Regularizer:
    """Returns λ Σ|θᵢ₊₁ − θᵢ| along an axis of each leaf, which makes runs of entries exactly equal."""
    return rowwise(_VARIATION, axis, strength=arguments.number("strength", strength))


def fused_lasso(l1_strength: Scalar, variation_strength: Scalar, axis: Axis = -1) -> Regularizer:
    """Returns λ₁‖θ‖₁ + λ₂ Σ|θᵢ₊₁ − θᵢ|."""
    return l1(l1_strength) + total_variation(variation_strength, axis)
