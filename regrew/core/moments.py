"""Means, variances and norms of numbers in any units.

The square of a float32 overflows above 2e19 and underflows below 1e-19, so only ratios are squared here.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from regrew.core.checks import precise
from regrew.core.types import Array, Tree

Mean = Callable[[Array], Array]


def square(root: Array) -> Array:
    """Returns root² for a state to keep, or −root where the dtype cannot hold the square."""
    squared = root * root
    return jnp.where(jnp.isinf(squared) | (squared < jnp.finfo(squared.dtype).tiny), 0 - root, squared)


def root(square: Array) -> Array:
    """Undoes `square`."""
    return jnp.where(square > 0, jnp.sqrt(jnp.where(square > 0, square, 1)), 0 - square)


def unit(size: Array) -> Array:
    """Returns a size to divide by: itself, or 1 in place of 0."""
    return jax.lax.stop_gradient(jnp.where(size > 0, size, 1))


def centre(values: Array, mean: Mean) -> Array:
    """Returns `mean(values)`, corrected for its rounding: equal values then differ from it by exactly 0."""
    rough = mean(values)
    return rough + jnp.where(jnp.isfinite(rough), mean(values - rough), 0)


def difference(first: Array, second: Array) -> Array:
    """Returns first − second, and 0 for equal numbers even where a fused multiply-add leaves one unrounded."""
    change = first - second
    return jnp.where(jnp.abs(change) < jnp.finfo(change.dtype).eps / 2 * jnp.abs(second), 0, change)


def root_mean_square(values: Array, mean: Mean) -> Array:
    size = unit(mean(jnp.abs(values)))
    return size * jnp.sqrt(mean((values / size) ** 2))


def largest(tree: Tree) -> Array:
    """Returns the largest absolute entry, in at least single precision."""
    sizes = (jnp.abs(precise(leaf)).max(initial=0) for leaf in jax.tree.leaves(tree))
    return functools.reduce(jnp.maximum, sizes, jnp.float32(0))


def divided(tree: Tree, size: Array) -> Tree:
    """Returns tree / size, in at least single precision."""
    return jax.tree.map(lambda leaf: precise(leaf) / size, tree)


def norm(tree: Tree) -> Array:
    """Returns the Euclidean norm, in at least single precision."""
    size = unit(largest(tree))
    size = jnp.where(jnp.isinf(size), 1, size)
    return size * jnp.sqrt(sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(divided(tree, size))))


def blended(old: Array, new: Array, share: Array | float) -> Array:
    """Returns √((1 − share)·old² + share·new²): the step of a moving root mean square."""
    return jnp.hypot((1 - share) ** 0.5 * old, share**0.5 * new)


def pooled(old: tuple[Array, Array], new: tuple[Array, Array], share: Array) -> tuple[Array, Array]:
    """Returns the mean and variance of two sets of samples from each one's, where `new` has `share` of the weight.

    Variances are as `square` gives them.
    """
    jump = new[0] - old[0]
    within = blended(root(old[1]), root(new[1]), share)
    return old[0] + share * jump, square(jnp.hypot(within, jnp.sqrt(share * (1 - share)) * jump))
