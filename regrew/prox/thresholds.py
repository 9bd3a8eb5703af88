"""Maps that subtract one threshold from a vector. Newton's method finds it, so nothing is sorted."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from regrew.core import devices
from regrew.core.control import unpacked
from regrew.core.types import Array, Scalar
from regrew.prox import arguments, solvers
from regrew.prox.entrywise import clip
from regrew.prox.regularizer import Regularizer, rowwise
from regrew.prox.terms import Axis, Rule

_LONG, _BLOCK = 16_384, 16


def row_sum(x: Array) -> Array:
    return jnp.sum(x, axis=-1, keepdims=True)


def is_positive(x: Array) -> Array:
    """Returns 1.0 where x > 0, else 0.0, in a form that XLA fuses into a sum on a CPU.

    It fuses arithmetic there, but no comparison, and nothing that two sums share, even a broadcast scalar.
    Hence −0.0 here, and the opposite signs of τ in sums that run side by side.
    """
    return jnp.minimum(jnp.maximum(x, -0.0) * jnp.finfo(x.dtype).max, 1)


def _threshold(start: Array, x: Array, total: Array, weights: Array | float = 1.0) -> Array:
    """Returns the τ at which Σ max(x − weights·τ, 0) = total, or `start` if that is higher.

    The sum is convex and piecewise linear in τ, so Newton's steps from below only ever drop entries, and end
    exactly when none drops (Michelot's algorithm).
    """

    def solve(start: Array, x: Array, total: Array, weights: Array) -> Array:
        def advance(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            level, previous, _ = carry
            excess = row_sum(jnp.maximum(x - weights * level, 0)) - total
            slope = row_sum(weights * is_positive(x + weights * -level))
            new = jnp.maximum(level + solvers.divide(excess, slope), level)
            return new, slope, jnp.any((new > level) & (slope < previous))

        if x.shape[-1] >= _LONG and jnp.ndim(weights) == 0 and devices.on_cpu():
            # Any subset's threshold is a lower bound, and that of the blocks' maxima is nearly the answer.
            blocks = x[..., : x.shape[-1] // _BLOCK * _BLOCK].reshape(*x.shape[:-1], _BLOCK, -1)
            start = solve(start, blocks.max(-2), total, weights)
        first = (start, jnp.full_like(start, jnp.inf), jnp.array(True))
        return devices.converge(unpacked(lambda _level, _slope, moving: moving), advance, first)[0]

    def formula(level: Array, _: Array, x: Array, total: Array, weights: Array) -> Array:
        kept = x >= weights * level
        return solvers.divide(row_sum(jnp.where(kept, x, 0)) - total, row_sum(kept * jnp.asarray(weights, x.dtype)))

    return solvers.implicit(solve, formula, start, x, total, weights)


def _offset_and_start(x: Array, total: Array) -> tuple[Array, Array]:
    """Returns an origin to measure from, and from there a lower bound on the threshold.

    A small total would be lost beside huge entries, so those are measured from the largest, which is exact
    for every entry that is kept.
    """
    peak, total = jax.lax.stop_gradient((jnp.max(x, axis=-1, keepdims=True), total))
    offset = jnp.where(jnp.abs(peak) > 2 * total, peak, 0)
    return offset, (peak - offset) - total


def _project_simplex(x: Array, step: Array, total: Array) -> Array:
    if step.ndim:
        # An entry with no step stays where it is, unless the whole row has none.
        weights = jnp.where(step > 0, step, jnp.finfo(x.dtype).eps ** 2)
        start = jnp.max((x - total) / weights, axis=-1, keepdims=True)
        return jax.nn.relu(x - weights * _threshold(start, x, total, weights))
    offset, start = _offset_and_start(x, total)
    x = x - offset
    return jax.nn.relu(x - _threshold(start, x, total))


_SIMPLEX = Rule("simplex", _project_simplex, metric=True)


def simplex(axis: Axis = -1, total: Scalar = 1.0) -> Regularizer:
    """Returns the set θ ≥ 0, Σθ = total, along an axis of each leaf; with None, over the whole tree.

    Args:
        axis: The axis of each leaf that it acts along, or None for all leaves as one vector.
        total: What the entries sum to.

    Returns:
        A `Regularizer`.

    >>> simplex().prox([[2.0, 0.0], [1.0, 1.0]])
    Array([[1. , 0. ],
           [0.5, 0.5]], dtype=float32)
    """
    return rowwise(_SIMPLEX, axis, total=arguments.number("total", total))


def _l1_threshold(x: Array, radius: Array) -> tuple[Array, Array, Array]:
    """Returns the l1 ball's threshold as an offset and a rest, and whether x is inside already."""
    offset, start = _offset_and_start(jnp.abs(x), radius)
    level = _threshold(jnp.maximum(start, -offset), jnp.abs(x) - offset, radius)
    return offset, level, level <= -offset


def project_l1_ball(x: Array, radius: Array) -> Array:
    offset, level, inside = _l1_threshold(x, radius)
    size = (jnp.abs(x) - offset) - level
    return jnp.where(inside, x, jnp.where(size <= 0, 0, jnp.where(x < 0, -size, size)))


_L1_BALL = Rule("l1_ball", project_l1_ball)


def l1_ball(radius: Scalar, axis: Axis = None) -> Regularizer:
    """Returns the set ‖θ‖₁ ≤ radius, over the whole tree or along an axis of each leaf.

    Args:
        radius: At least 0.
        axis: The axis of each leaf that it acts along, or None for all leaves as one vector.

    Returns:
        A `Regularizer`.

    >>> import regrew as rg
    >>> rg.prox.l1_ball(1.0).prox([2.0, 0.5])
    Array([1., 0.], dtype=float32)
    """
    return rowwise(_L1_BALL, axis, radius=arguments.radius(radius))


def _linf_prox(x: Array, step: Array, strength: Array) -> Array:
    offset, level, inside = _l1_threshold(x, step * strength)
    cap = jnp.where(inside, 0, offset + level)
    return clip(x, -cap, cap)


_LINF_NORM = Rule("linf_norm", _linf_prox, lambda x, strength: strength * jnp.abs(x).max(-1))


def linf_norm(strength: Scalar, axis: Axis = None) -> Regularizer:
    """Returns λ max|θᵢ| over the whole tree, or its sum over the rows along an axis.

    Args:
        strength: λ, a number of at least 0.
        axis: The axis of each leaf that it acts along, or None for all leaves as one vector.

    Returns:
        A `Regularizer`.

    >>> import regrew as rg
    >>> rg.prox.linf_norm(1.0).prox([3.0, 1.0], 1.0)
    Array([2., 1.], dtype=float32)
    """
    return rowwise(_LINF_NORM, axis, strength=arguments.number("strength", strength))
