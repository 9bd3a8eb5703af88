"""Maps that subtract one threshold from a vector. Newton's method finds it, so nothing is sorted."""

import jax
import jax.numpy as jnp
import numpy as np

from regrew.core import checks
from regrew.core.types import Array, Scalar, Tree
from regrew.prox import arguments
from regrew.prox.entrywise import clip
from regrew.prox.regularizer import Regularizer, rowwise
from regrew.prox.terms import Axis, Rule


def total_of(x: Array) -> Array:
    return jnp.sum(x, axis=-1, keepdims=True)


def _level(x: Array, total: Array, weights: Array | None, least: Array | float) -> Array:
    """Returns the τ at which Σ max(x − weights·τ, 0) = total, or `least` if that is higher.

    The sum is convex and piecewise linear in τ, so Newton's steps from below only ever drop entries, and end
    exactly when none drops (Michelot's algorithm).
    """

    def newton(x: Array, total: Array, weights: Array | None, level: Array) -> tuple[Array, Array]:
        kept = x >= level if weights is None else x >= weights * level
        count = total_of(jnp.where(kept, 1 if weights is None else weights, jnp.zeros_like(x)))
        excess = total_of(jnp.where(kept, x, 0)) - total
        return jnp.where(count > 0, excess / jnp.where(count > 0, count, 1), level), count

    fixed = jax.lax.stop_gradient((x, total, weights))

    def advance(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        level, previous, _ = carry
        new, count = newton(*fixed, level)
        return jnp.maximum(new, level), count, jnp.any((new > level) & (count < previous))

    # No entry of the result exceeds the total, which bounds τ from below.
    highest = jnp.max(x if weights is None else (x - total) / weights, axis=-1, keepdims=True)
    start = jax.lax.stop_gradient(jnp.maximum(highest - total if weights is None else highest, least))
    level, _, _ = jax.lax.while_loop(
        lambda carry: carry[2], advance, (start, jnp.full_like(start, jnp.inf), jnp.array(True))
    )
    # One more step has the right derivative. Its value is the same, so only differentiation pays for it.
    return _with_derivative_of(lambda *inputs: newton(*inputs)[0], level, x, total, weights)


def _with_derivative_of(formula, level: Array, *inputs: Tree) -> Array:  # noqa: ANN001
    @jax.custom_jvp
    def result(level: Array, *_: Tree) -> Array:
        return level

    result.defjvp(
        lambda primals, tangents: (
            result(*primals),
            jax.jvp(lambda *inputs: formula(*inputs, primals[0]), primals[1:], tangents[1:])[1],
        )
    )
    return result(level, *inputs)


def _below_peak(x: Array) -> tuple[Array, Array]:
    """Returns x − max x and max x. Measured from the peak, a small total is not lost beside huge entries."""
    peak = jax.lax.stop_gradient(jnp.max(x, axis=-1, keepdims=True))
    return x - peak, peak


def _project_simplex(x: Array, step: Array, total: Array) -> Array:
    if step.ndim:
        weights = jnp.where(step > 0, step, 1)
        return jax.nn.relu(x - weights * _level(x, total, weights, -jnp.inf))
    x, _ = _below_peak(x)
    return jax.nn.relu(x - _level(x, total, None, -jnp.inf))


_SIMPLEX = Rule("simplex", _project_simplex, metric=True)


def simplex(axis: Axis = -1, total: Scalar = 1.0) -> Regularizer:
    """Returns the set θ ≥ 0, Σθ = total, along an axis of each leaf; with None, over the whole tree.

    >>> simplex().prox([[2.0, 0.0], [1.0, 1.0]])
    Array([[1. , 0. ],
           [0.5, 0.5]], dtype=float32)
    """
    return rowwise(_SIMPLEX, axis, total=arguments.number("total", total))
