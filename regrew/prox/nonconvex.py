"""Sparsity without shrinkage. None of these is convex; each prox is a global minimizer, for every step."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp

from regrew.core import checks, devices
from regrew.core.types import Array, Tree
from regrew.prox import arguments
from regrew.prox.entrywise import soft_threshold
from regrew.prox.regularizer import Regularizer, entrywise, rowwise
from regrew.prox.terms import Axis, Rule

# On a CPU, up to this length, a partial sort is less work than bisection's twenty or so passes.
_SHORT_ROW = 2048

_L0 = Rule(
    "l0",
    prox=lambda x, step, strength: jnp.where(jnp.abs(x) < jnp.sqrt(2 * step * strength), 0, x),
    value=lambda x, strength: strength * (x != 0),
    convex=False,
)


def l0(strength: Tree) -> Regularizer:
    """Returns λ times the number of non-zero entries.

    Args:
        strength: λ, at least 0: a number, or a tree of numbers or arrays like the parameters.

    Returns:
        A `Regularizer`.

    >>> import regrew as rg
    >>> rg.prox.l0(0.5).prox([2.0, 0.9], 1.0)
    Array([2., 0.], dtype=float32)
    """
    return entrywise(_L0, strength=arguments.weights("strength", strength))


def _mcp_value(x: Array, strength: Array, gamma: Array) -> Array:
    size = jnp.minimum(jnp.abs(x), gamma * strength)
    return size * (strength - size / (2 * gamma))


def _mcp_prox(x: Array, step: Array, strength: Array, gamma: Array) -> Array:
    # From step = γ on the subproblem is concave between 0 and γλ, and the map is a hard threshold.
    gain = jnp.where(step < gamma, gamma, 0) / jnp.where(step < gamma, gamma - step, 1)
    untouched = jnp.abs(x) >= strength * jnp.sqrt(gamma * jnp.maximum(gamma, step))
    return jnp.where(untouched, x, gain * soft_threshold(x, step * strength))


_MCP = Rule("mcp", _mcp_prox, _mcp_value, convex=False)


def mcp(strength: Tree, gamma: Tree = 3.0) -> Regularizer:
    """Returns the minimax concave penalty: λ|x| − x²/(2γ) up to |x| = γλ, and constant beyond.

    Args:
        strength: λ, at least 0: a number, or a tree of numbers or arrays like the parameters.
        gamma: γ. The larger it is, the more the penalty is like `l1`.

    Returns:
        A `Regularizer`.

    >>> import regrew as rg
    >>> rg.prox.mcp(1.0).prox([0.5, 2.0, 4.0], 1.0)
    Array([0. , 1.5, 4. ], dtype=float32)
    """
    strength, gamma = arguments.weights("strength", strength), arguments.positive("gamma", gamma)
    return entrywise(_MCP, strength=strength, gamma=gamma)


def _scad_value(x: Array, strength: Array, a: Array) -> Array:
    size = jnp.minimum(jnp.abs(x), a * strength)
    return strength * size - jax.nn.relu(size - strength) ** 2 / (2 * (a - 1))


def _scad_prox(x: Array, step: Array, strength: Array, a: Array) -> Array:
    size, convex = jnp.abs(x), step < a - 1
    gain = (a - 1) / jnp.where(convex, a - 1 - step, 1)
    small = soft_threshold(x, step * strength)
    middle = gain * soft_threshold(x, step * strength * a / (a - 1))
    # Where the subproblem is not convex the middle piece drops out, and x is kept once that is the cheaper.
    jump = strength * jnp.where(step < a + 1, (a + 1 + step) / 2, jnp.sqrt(jnp.maximum(step, 1) * (a + 1)))
    untouched = size >= jnp.where(convex, a * strength, jump)
    return jnp.where(untouched, x, jnp.where(convex & (size > strength * (1 + step)), middle, small))


_SCAD = Rule("scad", _scad_prox, _scad_value, convex=False)


def scad(strength: Tree, a: Tree = 3.7) -> Regularizer:
    """Returns the penalty whose slope is λ up to |x| = λ, and falls evenly to 0 at |x| = aλ.

    Args:
        strength: λ, at least 0: a number, or a tree of numbers or arrays like the parameters.
        a: The multiple of λ beyond which the penalty is flat.

    Returns:
        A `Regularizer`.

    >>> import regrew as rg
    >>> rg.prox.scad(1.0).prox([0.5, 1.5, 5.0], 1.0)
    Array([0. , 0.5, 5. ], dtype=float32)
    """
    a = arguments.checked("a", a, lambda x: (x > 1) & (x < float("inf")), "above 1 and finite")
    return entrywise(_SCAD, strength=arguments.weights("strength", strength), a=a)


def _largest_with(k: int, kept_from: Callable[[Array], Array], count: Array, high: Array) -> tuple[Array, Array]:
    """Bisects [0, high) for an integer at which k entries are kept, or the last at which more are.

    Returns it with the number kept there. `count` is the number kept at 0.
    """

    def unsettled(carry: tuple[Array, Array, Array]) -> Array:
        low, high, count = carry
        return (count > k) & (high - low > 1)

    def halve(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        low, high, count = carry
        middle = low + (high - low) // 2
        found = jnp.sum(kept_from(middle), axis=-1, keepdims=True, dtype=count.dtype)
        enough = found >= k
        return (
            jnp.where(enough, middle, low),
            jnp.where(enough, high, middle),
            jnp.where(enough, found, count),
        )

    start = (jnp.zeros_like(high), high, count)
    low, _, count = jax.lax.while_loop(lambda carry: unsettled(carry).any(), halve, start)
    return low, count


def keep_largest(x: Array, k: int) -> Array:
    """Zeroes all but the k largest entries of each row."""
    n = x.shape[-1]
    if k == 0 or k >= n:
        return x if k else jnp.zeros_like(x)
    sizes = jax.lax.stop_gradient(jnp.abs(x))
    if n <= _SHORT_ROW or not devices.on_cpu():
        top, places = jax.lax.top_k(jnp.where(jnp.isnan(sizes), jnp.inf, sizes), k)
        least = top.min(-1, keepdims=True)
        last = jnp.where(top == least, places, 0).max(-1, keepdims=True)
        return jnp.where((sizes < least) | ((sizes == least) & (jnp.arange(n) > last)), 0, x)
    # Non-negative floats are ordered as their bits are, with NaN last.
    sizes = jax.lax.bitcast_convert_type(sizes, jnp.dtype(f"uint{8 * x.dtype.itemsize}"))
    earliness = jnp.arange(n, dtype=sizes.dtype)[::-1]
    high = sizes.max(-1, keepdims=True) + 1
    # Floats are summed faster than integers, and count exactly up to 2²⁴.
    count = jnp.full(high.shape, n, jnp.float32 if n <= 2**24 else jnp.int32)
    size, count = _largest_with(k, lambda least: sizes >= least, count, high)

    def kept(least: Array) -> Array:
        return (sizes > size) | ((sizes == size) & (earliness >= least))

    return jnp.where(kept(_largest_with(k, kept, count, jnp.full_like(high, n))[0]), x, 0)


_TOP_K = Rule("top_k", keep_largest, convex=False)


def top_k(k: int, axis: Axis = None) -> Regularizer:
    """Returns the set with at most k non-zero entries, in the whole tree or along an axis of each leaf.

    Of equally large entries, the earlier are kept.

    Args:
        k: The most entries that are not zero.
        axis: The axis of each leaf that it acts along, or None for all leaves as one vector.

    Returns:
        A `Regularizer`.

    >>> import regrew as rg
    >>> rg.prox.top_k(1).prox([1.0, -3.0, 2.0])
    Array([ 0., -3.,  0.], dtype=float32)
    """
    return rowwise(_TOP_K, axis, options={"k": checks.count("k", k, least=0)})
