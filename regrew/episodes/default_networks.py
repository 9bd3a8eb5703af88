"""The networks that we pick when none is given."""

import functools
import math

import flax.linen as nn
import jax
import jax.numpy as jnp

from regrew.core.types import Array, Tree
from regrew.episodes.networks import flat, is_image


class Default(nn.Module):
    """Two tanh layers of 64, after strided convolutions for large images. It starts near uniform."""

    outputs: int

    @nn.compact
    def __call__(self, observation: Tree) -> Array:
        parts = []
        for leaf in jax.tree.leaves(observation):
            while is_image(leaf):
                leaf = nn.relu(nn.Conv(16, (4, 4), strides=2)(leaf))
            parts.append(leaf)
        dense = functools.partial(nn.Dense, param_dtype=jnp.result_type(float))
        hidden = flat(parts)
        for _ in range(2):
            hidden = nn.tanh(dense(64, kernel_init=nn.initializers.normal(1 / math.sqrt(len(hidden))))(hidden))
        return dense(self.outputs, kernel_init=nn.initializers.normal(0.001))(hidden)


def table(outputs: int) -> nn.Module:
    """One row of outputs for each state, all zero."""
    return nn.Dense(outputs, use_bias=False, kernel_init=nn.initializers.zeros, param_dtype=jnp.result_type(float))
