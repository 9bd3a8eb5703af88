"""Adam for gradients and variables in any units."""

import jax
import jax.numpy as jnp
import optax

from regrew.core import moments
from regrew.core.types import Array, Params, Scalar, Tree

_MOMENTUM, _EPSILON = 0.9, 1e-8


def adam(rate: Scalar, decay: float, lengths: Tree = None) -> optax.GradientTransformation:
    """Returns `optax.adam(rate, b2=decay)`, but for three things that free it of units.

    It never squares a gradient, its ε is relative to the largest gradient, and it measures the step of each entry
    in that entry's `lengths`, a tree like the parameters or a function that gives one from such a tree.
    """

    def update(gradient: Tree, state: optax.ScaleByAdamState, params: Params = None) -> tuple[Tree, Tree]:
        def mean_square(old: Array, new: Array) -> Array:
            return moments.square(moments.blended(moments.root(old), new, 1 - decay))

        count, mean = optax.safe_increment(state.count), optax.tree.update_moment(gradient, state.mu, _MOMENTUM, 1)
        state = optax.ScaleByAdamState(count, mean, jax.tree.map(mean_square, state.nu, gradient))
        units = jax.tree.map(lambda _: 1.0, mean) if lengths is None else lengths
        units = units(mean) if callable(units) and jax.tree_util.all_leaves([units]) else units
        sizes = jax.tree.map(lambda square: moments.root(square) / jnp.sqrt(1 - decay**count), state.nu)
        epsilon = _EPSILON * moments.unit(moments.largest(optax.tree.mul(sizes, units)))

        def move(mean: Array, size: Array, length: Array) -> Array:
            size = jnp.maximum(size + epsilon / length, jnp.finfo(size.dtype).tiny)
            return mean / size * (-rate * length / (1 - _MOMENTUM**count))

        return jax.tree.map(move, mean, sizes, units), state

    return optax.GradientTransformation(optax.scale_by_adam().init, update)  # pyright: ignore
