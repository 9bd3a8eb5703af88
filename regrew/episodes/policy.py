"""A policy: from an observation, through a network, to a distribution over the action space."""

import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from regrew import distributions, spaces
from regrew.core import checks, labels, reading
from regrew.core.params import PolicyParams, is_number_list, require_known_design
from regrew.core.parts import Part, static
from regrew.core.types import Array, Key, Tree
from regrew.episodes import networks
from regrew.episodes.env import Simulator
from regrew.episodes.moments import Moments
from regrew.problems.lanes import Lanes
from regrew.prox.leaves import matcher


class Policy(Part):
    """See `episodes` for the fields. `states` is the space of observations that are state numbers, or None."""

    actions: spaces.Space = static()
    states: spaces.Discrete | None = static()
    example: Tree = static()  # the shapes of one observation
    network: networks.Network = static()
    normalize: bool = static()
    learn_std: bool = static()
    mask: Callable[[Tree], Array] | None = static()
    carry: Tree
    log_std: Any

    @staticmethod
    def of(
        env: Simulator, network: Any, std: Any, normalize: bool | None, mask: Any, frozen: str | None, **fields: Any
    ) -> "Policy":
        actions, states, example = env.actions, env.observations, env.example()
        normalize = network is None and states is None if normalize is None else normalize
        if network is None:
            if fields["carry"] is not None:
                raise ValueError("carry is the first state of a recurrent network, and no network was given")
            network = networks.default(states is not None, _outputs(actions))
        network = networks.pure(network)
        if frozen is not None:
            network = networks.with_frozen(network, matcher(frozen))
        if mask is None and isinstance(example, dict) and "action_mask" in example:
            mask = operator.itemgetter("action_mask")
        if mask is not None and not isinstance(actions, spaces.Discrete | spaces.MultiDiscrete):
            raise ValueError(f"an action mask needs Discrete or MultiDiscrete actions; got {actions}")
        policy = Policy(
            actions, states, example, network, normalize, mask=mask, log_std=_first_log_std(actions, std), **fields
        )
        jax.eval_shape(lambda: policy(policy.init(jax.random.key(0)), policy.carry, policy._blank())[0])  # does it fit?
        return policy

    def init(self, key: Key) -> PolicyParams:
        encoded = self.encode(self._blank())
        inputs = (encoded,) if self.carry is None else (self.carry, encoded)
        weights, untrained = self.network.init(key, *inputs)
        statistics = {"network": untrained} if jax.tree.leaves(untrained) else {}
        if self.normalize:
            statistics["observations"] = jax.tree.map(lambda leaf: Moments.start(_feature(leaf))._asdict(), encoded)
        log_std = None
        if self.log_std is not None and self.learn_std:
            output = jax.eval_shape(lambda: self._kind(self.network.apply(weights, untrained, *inputs)))
            log_std = None if output is None else jnp.asarray(self.log_std)
        return PolicyParams(weights, log_std, statistics or None)

    def __call__(self, params: PolicyParams, carry: Tree, observation: Tree) -> tuple[Tree, Any]:
        """Returns the next carry and the distribution, for one observation."""
        if not isinstance(params, PolicyParams):
            raise TypeError(f"a policy's params come from problem.init(key); got {type(params).__name__}")
        require_known_design(params)
        statistics, inputs = jax.lax.stop_gradient(params.statistics or {}), self.encode(observation)
        if self.normalize:
            inputs = jax.tree.map(lambda leaf, kept: Moments(**kept).standard(leaf), inputs, statistics["observations"])
        untrained = statistics.get("network", {})
        if self.carry is None:
            output = self.network.apply(params.weights, untrained, inputs)
        else:
            following, output = self.network.apply(params.weights, untrained, carry, inputs)
            carry = jax.tree.map(lambda new, old: new.astype(old.dtype), following, jax.tree.map(jnp.asarray, carry))
        return carry, self._distribution(output, params.log_std, self.mask and self.mask(observation))

    def read(self, obs: Any) -> Tree:
        """Returns a user's observation, or a batch of them, as arrays in the structure of the environment's own."""
        if isinstance(self.example, dict) and (names := labels.entry_names(obs)) is not None:
            labels.require_unique("obs", names)
            obs = {name: obs[name] for name in names if name in self.example}
        given, shapes = _by_path(obs), _by_path(self.example)
        if not given.keys() >= shapes.keys():
            raise ValueError(f"obs must have the shapes {jax.tree.map(np.shape, shapes)}; got the parts {list(given)}")
        parts = {name: given[name] for name in shapes}
        for name, part in parts.items():
            if shapes[name].ndim:  # the environment's own entries have no names to match
                labels.require_unlabelled(name, part, -1)
            if labels.is_pandas(part) and part.ndim <= shapes[name].ndim:  # one observation, with no rows to match
                parts[name] = checks.real(name, part)
        parts = labels.aligned(parts)
        parts = {name: reading.numbers(name, part) if labels.is_pandas(part) else part for name, part in parts.items()}
        return jax.tree.structure(self.example).unflatten(checks.array(name, part) for name, part in parts.items())

    def encode(self, observation: Tree) -> Tree:
        """Returns what the network sees. A state number becomes one-hot, unless it is so already."""
        if self.states is None or jnp.ndim(observation):
            return observation
        return jax.nn.one_hot(observation - self.states.start, self.states.n)

    def statistics(self, params: PolicyParams, observations: Tree, weights: Array, lanes: Lanes) -> Tree:
        """Returns the statistics after seeing (time, lanes) observations, or None if it keeps none."""
        if not self.normalize:
            return None

        def updated(leaf: Array, kept: dict[str, Array]) -> dict[str, Array]:
            values = leaf.astype(float)
            if networks.is_image(leaf[0, 0]):  # one mean for each channel, from a grid of pixels
                values = jnp.moveaxis(values[:, :, ::4, ::4].reshape(*leaf.shape[:2], -1, leaf.shape[-1]), 2, 0)
                spread = jnp.tile(weights, (len(values), 1)) / len(values)
                return Moments(**kept).updated(values.reshape(-1, *values.shape[2:]), spread, lanes)._asdict()
            return Moments(**kept).updated(values, weights, lanes)._asdict()

        encoded = jax.vmap(jax.vmap(self.encode))(observations)
        return params.statistics | {"observations": jax.tree.map(updated, encoded, params.statistics["observations"])}

    def _blank(self) -> Tree:
        return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), self.example)

    def _kind(self, output: Any) -> Array | None:
        """Returns the network's output if it is a bare mean, and None if it brings its own spread."""
        output = output if self.carry is None else output[1]
        return output if isinstance(output, jax.Array) else None

    def _distribution(self, output: Any, log_std: Array | None, mask: Array | None) -> Any:
        space = self.actions
        if hasattr(output, "log_prob"):
            return output
        if isinstance(space, spaces.Box):
            log_std = self.log_std if log_std is None else log_std
            if isinstance(output, tuple | list) and len(output) == 2:
                output, log_std = output[0], self._fitted(output[1], "log-spreads").reshape(space.shape)
            mean, dims = self._fitted(output, "means").reshape(space.shape), len(space.shape)
            if np.isinf(space.low).all() and np.isinf(space.high).all():
                return distributions.Normal(mean, log_std, dims)
            return distributions.ClippedNormal(mean, log_std, space.low, space.high, dims)
        logits = self._fitted(output, "logits")
        if isinstance(space, spaces.MultiBinary):
            return distributions.Bits(logits.reshape(space.shape), len(space.shape))
        if mask is not None:
            logits = jnp.where(self._fitted(mask, "mask entries"), logits, -jnp.inf)
        if isinstance(space, spaces.Discrete):
            return distributions.Categorical(logits, start=space.start or None)
        sizes, column = space.sizes[..., None], np.arange(space.sizes.max())
        index = np.cumsum(sizes).reshape(sizes.shape) - sizes + np.minimum(column, sizes - 1)
        return distributions.Categorical(logits[index], column < sizes, space.start, space.sizes.ndim)

    def _fitted(self, output: Any, name: str) -> Array:
        size = _outputs(self.actions)
        if not isinstance(output, jax.Array | np.ndarray) or output.size != size:
            raise ValueError(
                f"the actions {self.actions} need {size} {name} for one observation; "
                f"the network's output has shape {jax.tree.map(jnp.shape, output)}"
            )
        return jnp.ravel(output)


def _by_path(obs: Tree) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(obs, is_leaf=is_number_list)
    return {"/".join(["obs", *(jax.tree_util.keystr((key,), simple=True) for key in path)]): x for path, x in leaves}


def _feature(leaf: Array) -> tuple[int, ...]:
    return leaf.shape[-1:] if networks.is_image(leaf) else leaf.shape


def _outputs(space: spaces.Space) -> int:
    if isinstance(space, spaces.Discrete):
        return space.n
    return int(space.sizes.sum()) if isinstance(space, spaces.MultiDiscrete) else math.prod(space.shape)


def _first_log_std(space: spaces.Space, std: Any) -> Any:
    """By default half the width of a bounded action, and 1 for any other."""
    if not isinstance(space, spaces.Box):
        if std is not None:
            raise ValueError(f"std is the spread of continuous actions; got it with {space}")
        return None
    if std is None:
        width = space.high - space.low
        return np.log(np.where(np.isfinite(width) & (width > 0), width / 2, 1))
    checks.positive("std", std)
    return jnp.broadcast_to(jnp.log(checks.floating(std)), space.shape)
