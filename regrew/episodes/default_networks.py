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
_PLACED = 4  # channels of a small image whose positions are kept
_FEW = 8  # inputs, for which a small and smooth policy does better
_FIRST_GATE = 0.1


def _dense(width: int, spread: float | None = None, precision: str | None = None) -> nn.Module:
    init = nn.initializers.variance_scaling(1, "fan_in", "normal") if spread is None else nn.initializers.normal(spread)
    return nn.Dense(width, kernel_init=init, precision=precision, param_dtype=jnp.result_type(float))


def _features(observation: Tree) -> tuple[Array, int]:
    """Returns one vector, and the number of dense layers that should follow. Call it in a compact method."""
    parts, layers = [], 2
    convolution = functools.partial(nn.Conv, padding="VALID", param_dtype=jnp.result_type(float))
    for leaf in map(channels_last, jax.tree.leaves(observation)):
        if is_image(leaf.shape, _FRAME):
            leaf = nn.relu(convolution(16, (8, 8), 4)(leaf))
        elif is_image(leaf.shape, SMALL_IMAGE) and not is_image(leaf.shape, LARGE_IMAGE):
            leaf, layers = _patterns_and_places(convolution(32, (3, 3))(leaf)), 1
        while is_image(leaf.shape, LARGE_IMAGE):
            leaf = nn.relu(convolution(32, (4, 4), 2)(leaf))
        parts.append(leaf)
    return flat(parts), layers


def _patterns_and_places(maps: Array) -> Array:
    """Returns whether each pattern is anywhere on a board, and where a few of them are.

    What is learned of the first kind holds in every place, so it takes far fewer steps. The second kind has many more
    entries, and is scaled down so as not to drown it.
    """
    places = nn.relu(maps[..., :_PLACED])
    return flat([nn.relu(maps.max((0, 1))), places / math.sqrt(places.size)])


class PolicyNetwork(nn.Module):
    """Dense layers, after convolutions for images. It starts near uniform, or in the middle of its box."""

    outputs: int
    choices: tuple[int, ...] = ()

    @nn.compact
    def __call__(self, observation: Tree) -> Array:
        hidden, layers = _features(observation)
        width, activation = (64, nn.tanh) if len(hidden) <= _FEW else (128, nn.relu)
        for _ in range(layers):
            hidden = activation(_dense(width)(hidden))
        output, shapes = _dense(self.outputs, 0.001)(hidden), smooth_shapes(self.choices)
        return output + _dense(len(shapes), 0.0)(hidden) @ shapes.astype(output.dtype) if len(shapes) else output


class CriticFeatures(nn.Module):
    """Layer-normalized layers of 128, after convolutions for images. Values need every digit.

    Attributes:
        gated: If there are many inputs, each has a learned factor that starts small. Those that predict the value
            grow first. Otherwise a critic learns stored steps by rote, from their irrelevant inputs.
    """

    gated: bool = False

    @nn.compact
    def __call__(self, observation: Tree, action: Array | None = None) -> Array:
        hidden, layers = _features(observation)
        if self.gated and len(hidden) > _FEW:
            hidden *= self.param("gate", nn.initializers.constant(_FIRST_GATE), hidden.shape, jnp.result_type(float))
        if action is not None:
            hidden, layers = flat([hidden, action]), 2
        for _ in range(layers):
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
