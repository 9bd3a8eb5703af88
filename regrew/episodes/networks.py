"""Linen and nnx modules as pure functions of their weights, and the networks that we pick."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.errors
import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util

from regrew.core.types import Array, Key, Tree


class Network(NamedTuple):
    init: Callable[..., tuple[Tree, Tree]]  # (key, *inputs) -> weights, untrained arrays
    apply: Callable[..., Any]  # (weights, untrained arrays, *inputs) -> output


def pure(module: Any) -> Network:
    if isinstance(module, nn.Module):
        return _from_linen(module)
    from flax import nnx

    if not isinstance(module, nnx.Module):
        raise TypeError(f"network must be a flax.linen or flax.nnx module; got {module!r}")
    return _from_nnx(module)


def _from_linen(module: nn.Module) -> Network:
    def init(key: Key, *inputs: Tree) -> tuple[Tree, Tree]:
        variables = dict(module.init(key, *inputs))
        return variables.pop("params", {}), variables

    def apply(weights: Tree, untrained: Tree, *inputs: Tree) -> Any:
        try:
            return module.apply({"params": weights, **untrained}, *inputs)
        except (flax.errors.InvalidRngError, flax.errors.ModifyScopeVariableError) as error:
            raise ValueError(
                "a policy must give one observation one distribution, but this network uses dropout or batch "
                "norm in training mode. Build it with deterministic=True and use_running_average=True"
            ) from error

    return Network(init, apply)


def _from_nnx(module: Any) -> Network:
    from flax import nnx

    def floating(_path: Any, variable: Any) -> bool:
        return jnp.issubdtype(jnp.result_type(variable[...]), jnp.floating)

    module = nnx.clone(module)
    module.eval()
    graph, weights, _, untrained, rest = nnx.split(module, nnx.Param, nnx.RngState, floating, ...)
    rest = nnx.merge_state(_, rest)
    start = nnx.to_pure_dict(weights), nnx.to_pure_dict(untrained)

    def apply(new_weights: Tree, new_untrained: Tree, *inputs: Tree) -> Any:
        def filled(state: Any, values: Tree) -> Any:
            return jax.tree.structure(state).unflatten(jax.tree.leaves(values))

        return nnx.merge(
            graph, filled(weights, new_weights), filled(untrained, new_untrained), rest, copy=True
        )(*inputs)

    return Network(lambda key, *inputs: jax.tree.map(jnp.copy, start), apply)


def with_frozen(network: Network, is_frozen: Callable[[str], bool]) -> Network:
    """Moves the weights whose path `is_frozen` among the untrained arrays, where nothing can change them."""

    def init(key: Key, *inputs: Tree) -> tuple[Tree, Tree]:
        weights, untrained = network.init(key, *inputs)
        flat = traverse_util.flatten_dict(weights)
        names = {path: "/".join(map(str, path)) for path in flat}
        frozen = {path: flat.pop(path) for path, name in names.items() if is_frozen(name)}
        if not frozen:
            raise ValueError(f"frozen matches none of the network's weights: {', '.join(names.values())}")
        return traverse_util.unflatten_dict(flat), {
            "frozen": traverse_util.unflatten_dict(frozen),
            "rest": untrained,
        }

    def apply(weights: Tree, untrained: Tree, *inputs: Tree) -> Any:
        flat = traverse_util.flatten_dict(weights) | traverse_util.flatten_dict(untrained["frozen"])
        return network.apply(traverse_util.unflatten_dict(flat), untrained["rest"], *inputs)

    return Network(init, apply)


def flat(observation: Tree) -> Array:
    """Returns one observation as a floating vector."""
    return jnp.concatenate([jnp.ravel(leaf).astype(float) for leaf in jax.tree.leaves(observation)])


def is_image(leaf: Any) -> bool:
    return len(leaf.shape) == 3 and min(leaf.shape[:2]) >= 16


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
            hidden = nn.tanh(
                dense(64, kernel_init=nn.initializers.normal(1 / math.sqrt(len(hidden))))(hidden)
            )
        return dense(self.outputs, kernel_init=nn.initializers.normal(0.001))(hidden)


def table(outputs: int) -> nn.Module:
    """One row of outputs for each state, all zero."""
    return nn.Dense(
        outputs, use_bias=False, kernel_init=nn.initializers.zeros, param_dtype=jnp.result_type(float)
    )
