"""Linen and nnx modules as pure functions of their weights."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from regrew import spaces
from regrew.core import checks
from regrew.core.arrays import is_key, named
from regrew.core.types import Array, Key, Tree
from regrew.episodes import actions, convolution
from regrew.episodes.observations import View


class Network(NamedTuple):
    init: Callable[..., tuple[Tree, Tree]]  # (key, *inputs) -> weights, untrained arrays
    apply: Callable[..., Any]  # (weights, untrained arrays, *inputs) -> output
    trunk: Callable[[Tree, Tree, Tree], Array] | None = None  # likewise, for the features that critics share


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
    from flax import linen

    def init(key: Key, *inputs: Tree) -> tuple[Tree, Tree]:
        variables = dict(module.init(key, *inputs))
        return variables.pop("params", {}), variables

    def apply(weights: Tree, untrained: Tree, *inputs: Tree) -> Any:
        try:
            with linen.intercept_methods(convolution.intercept):
                return module.apply({"params": weights, **untrained}, *inputs)
        except (flax.errors.InvalidRngError, flax.errors.ModifyScopeVariableError) as error:
            raise ValueError(
                "a policy must give one observation one distribution, but this network uses dropout or batch "
                "norm in training mode. Build it with deterministic=True and use_running_average=True"
            ) from error

    return Network(init, apply)


def _from_nnx(module: Any) -> Network:
    from flax import nnx

    def numeric(_path: Any, variable: Any) -> bool:
        return isinstance(variable.get_value(), jax.Array | np.ndarray | float) and not is_key(variable.get_value())

    module = nnx.clone(module)
    module.eval()
    for _, part in nnx.iter_graph(module):
        if isinstance(part, nnx.Conv) and part.conv_general_dilated is jax.lax.conv_general_dilated:
            part.conv_general_dilated = convolution.convolve
    graph, weights, streams, untrained, rest = nnx.split(module, nnx.Param, nnx.RngState, numeric, ...)
    rest = nnx.merge_state(streams, rest)
    # Masks and counters travel as floats, since JAX and optax differentiate and average whole trees.
    start = jax.tree.map(_as_float, (nnx.to_pure_dict(weights), nnx.to_pure_dict(untrained)))

    def apply(new_weights: Tree, new_untrained: Tree, *inputs: Tree) -> Any:
        given = named(nnx.to_pure_dict(untrained)) | named(new_untrained) | named(new_weights)
        if (names := named(new_weights).keys()) != named(start[0]).keys():
            raise ValueError(f"the network's weights are {', '.join(named(start[0]))}; got {', '.join(names)}")

        def filled(state: Any) -> Any:
            own = named(nnx.to_pure_dict(state))
            values = (given[name] if _is_float(leaf) else given[name].astype(leaf.dtype) for name, leaf in own.items())
            return jax.tree.structure(state).unflatten(values)

        return nnx.merge(graph, filled(weights), filled(untrained), rest, copy=True)(*inputs)

    return Network(lambda key, *inputs: jax.tree.map(jnp.copy, start), apply)


def _is_float(leaf: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(leaf), jnp.floating)


def _as_float(leaf: Any) -> Array:
    if not checks.is_traced(leaf) and np.asarray(leaf).dtype.kind in "iu" and np.any(np.abs(leaf) > 2**24):
        raise ValueError("an nnx variable holds integers above 2²⁴, which a policy's statistics cannot hold exactly")
    return checks.floating(leaf)


def default(numbered: bool, outputs: int) -> Any:
    """Returns a table for observations that are state numbers, and otherwise a small network."""
    from regrew.episodes.default_networks import FirstEdition, table  # imports flax

    return (table if numbered else FirstEdition)(outputs)


def default_policy(edition: int, view: View, space: spaces.Space) -> Any:
    """Returns the policy's network that we pick."""
    from regrew.episodes.default_networks import PolicyNetwork

    if edition == 1 or view.states is not None:
        return default(view.states is not None, actions.outputs(space))
    return PolicyNetwork(actions.outputs(space), actions.choice_sizes(space))


def default_critic(gated: bool = False) -> Any:
    from regrew.episodes.default_networks import CriticFeatures

    return CriticFeatures(gated)


def first_features(network: Network, key: Key, *inputs: Tree) -> tuple[Tree, int]:
    """Returns the first weights of a critic's network, and the number of its features."""
    weights, untrained = network.init(key, *inputs)
    if jax.tree.leaves(untrained):
        raise ValueError("a critic's network may have only trained weights; use layer norm for batch norm")
    return weights, jax.eval_shape(lambda: network.apply(weights, {}, *inputs)).size


def on_trunk(trunk: Network, head: Network) -> Network:
    """Returns the network whose last input passes through `trunk`. Its arrays are under "trunk" and "head"."""

    def init(key: Key, *inputs: Tree) -> tuple[Tree, Tree]:
        first, second = jax.random.split(key)
        below = trunk.init(first, inputs[-1])
        above = head.init(second, *inputs[:-1], trunk.apply(*below, inputs[-1]))
        weights, untrained = ({"trunk": lower, "head": upper} for lower, upper in zip(below, above, strict=True))
        return weights, untrained

    def features(weights: Tree, untrained: Tree, observation: Tree) -> Array:
        return trunk.apply(weights.get("trunk", {}), untrained.get("trunk", {}), observation)

    def apply(weights: Tree, untrained: Tree, *inputs: Tree) -> Any:
        shared = features(weights, untrained, inputs[-1])
        return head.apply(weights.get("head", {}), untrained.get("head", {}), *inputs[:-1], shared)

    return Network(init, apply, features)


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

    def thawed(function: Callable[..., Any], weights: Tree, untrained: Tree, *inputs: Tree) -> Any:
        flat = traverse_util.flatten_dict(weights) | traverse_util.flatten_dict(untrained["frozen"])
        return function(traverse_util.unflatten_dict(flat), untrained["rest"], *inputs)

    trunk = network.trunk and functools.partial(thawed, network.trunk)
    return Network(init, functools.partial(thawed, network.apply), trunk)
