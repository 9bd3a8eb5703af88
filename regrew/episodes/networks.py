"""Linen and nnx modules as pure functions of their weights."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from regrew.core.types import Array, Key, Tree


class Network(NamedTuple):
    init: Callable[..., tuple[Tree, Tree]]  # (key, *inputs) -> weights, untrained arrays
    apply: Callable[..., Any]  # (weights, untrained arrays, *inputs) -> output


def pure(module: Any) -> Network:
    from flax import linen

    if isinstance(module, linen.Module):
        return _from_linen(module)
    from flax import nnx

    if not isinstance(module, nnx.Module):
        raise TypeError(f"network must be a flax.linen or flax.nnx module; got {module!r}")
    return _from_nnx(module)


def _from_linen(module: Any) -> Network:
    import flax.errors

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
    graph, weights, streams, untrained, rest = nnx.split(module, nnx.Param, nnx.RngState, floating, ...)
    rest = nnx.merge_state(streams, rest)
    start = nnx.to_pure_dict(weights), nnx.to_pure_dict(untrained)

    def apply(new_weights: Tree, new_untrained: Tree, *inputs: Tree) -> Any:
        def filled(state: Any, values: Tree) -> Any:
            return jax.tree.structure(state).unflatten(jax.tree.leaves(values))

        return nnx.merge(graph, filled(weights, new_weights), filled(untrained, new_untrained), rest, copy=True)(
            *inputs
        )

    return Network(lambda key, *inputs: jax.tree.map(jnp.copy, start), apply)


def with_frozen(network: Network, is_frozen: Callable[[str], Any]) -> Network:
    """Moves the weights whose path `is_frozen` among the untrained arrays, where nothing can change them."""
    from flax import traverse_util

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
