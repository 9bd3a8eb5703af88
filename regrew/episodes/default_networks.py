"""The networks that we pick when none is given. A saved policy keeps the edition that it was trained with."""

import functools
import math

import flax.linen as nn
import jax
import jax.numpy as jnp

from regrew.core.types import Array, Tree
from regrew.episodes.actions import smooth_shapes
from regrew.episodes.observations import LARGE_IMAGE, SMALL_IMAGE, channels_last, flat, is_image

_FRAME = 48  # the least height and width at which the first convolution takes strides of 4
_FEW = 8  # inputs, for which a small and smooth policy does better


def _dense(width: int, spread: float | None = None, precision: str | None = None) -> nn.Module:
    init = nn.initializers.variance_scaling(1, "fan_in", "normal") if spread is None else nn.initializers.normal(spread)
    return nn.Dense(width, kernel_init=init, precision=precision, param_dtype=jnp.result_type(float))


def _features(observation: Tree) -> Array:
    """Returns one vector, after convolutions for each image. Call it in a compact method."""
    parts, convolution = [], functools.partial(nn.Conv, padding="VALID", param_dtype=jnp.result_type(float))
    for leaf in map(channels_last, jax.tree.leaves(observation)):
        if is_image(leaf.shape, _FRAME):
            leaf = nn.relu(convolution(16, (8, 8), 4)(leaf))
        elif is_image(leaf.shape, SMALL_IMAGE) and not is_image(leaf.shape, LARGE_IMAGE):
            leaf = nn.relu(convolution(16, (3, 3))(leaf))
        while is_image(leaf.shape, LARGE_IMAGE):
            leaf = nn.relu(convolution(32, (4, 4), 2)(leaf))
        parts.append(leaf)
    return flat(parts)


class PolicyNetwork(nn.Module):
    """Two hidden layers, after convolutions for images. It starts near uniform, or in the middle of its box."""

    outputs: int
    choices: tuple[int, ...] = ()

    @nn.compact
    def __call__(self, observation: Tree) -> Array:
        hidden = _features(observation)
        width, activation = (64, nn.tanh) if len(hidden) <= _FEW else (128, nn.relu)
        for _ in range(2):
            hidden = activation(_dense(width)(hidden))
        output, shapes = _dense(self.outputs, 0.001)(hidden), smooth_shapes(self.choices)
        return output + _dense(len(shapes), 0.0)(hidden) @ shapes.astype(output.dtype) if len(shapes) else output


class CriticFeatures(nn.Module):
    """Two layer-normalized layers of 128, after convolutions for images. Values need every digit."""

    @nn.compact
    def __call__(self, observation: Tree, action: Array | None = None) -> Array:
        hidden = _features(observation) if action is None else flat([_features(observation), action])
        for _ in range(2):
            hidden = nn.relu(nn.LayerNorm(param_dtype=jnp.result_type(float))(_dense(128, precision="highest")(hidden)))
        return hidden


class FirstEdition(nn.Module):
    """Two tanh layers of 64, after strided convolutions for large images."""

    outputs: int

    @nn.compact
    def __call__(self, observation: Tree) -> Array:
        parts = []
        for leaf in jax.tree.leaves(observation):
            while is_image(leaf.shape, LARGE_IMAGE):
                leaf = nn.relu(nn.Conv(16, (4, 4), strides=2)(leaf))
            parts.append(leaf)
        hidden = flat(parts)
        for _ in range(2):
            hidden = nn.tanh(_dense(64, 1 / math.sqrt(len(hidden)))(hidden))
        return _dense(self.outputs, 0.001)(hidden)


def table(outputs: int) -> nn.Module:
    """One row of outputs for each state, all zero."""
    return nn.Dense(outputs, use_bias=False, kernel_init=nn.initializers.zeros, param_dtype=jnp.result_type(float))
