"""Gymnasium environments, stepped on the host from inside the compiled loop."""

import dataclasses
import functools
import secrets
import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

from regrew import spaces
from regrew.core import host, reading, rounding
from regrew.core.types import Array, Key, Tree
from regrew.episodes.env import Simulator


@jax.tree_util.register_static
class Hosted(Simulator):
    """Runs a Gymnasium environment, a vector of them, or as many as are needed from a function.

    The environments' state is outside JAX. The state that JAX carries is a ticket, new at each reset, by
    which a run that was resumed, or whose environments were used for something else, knows to start anew.
    """

    on_host = True

    def __init__(self, source: Any) -> None:
        self.make: Any = source if callable(source) else None
        first: Any = source if self.make is None else self.make()
        if getattr(first, "step", None) is None:
            raise TypeError(f"the function given as env must return a Gymnasium environment; got {first!r}")
        self.envs: list[Any] = [first]
        self.vector, self.ticket = hasattr(first, "num_envs"), np.int32(0)
        self.capacity = first.num_envs if self.vector else None if self.make else 1
        self.restartable = not self.vector
        self.space = first.single_observation_space if self.vector else first.observation_space
        self.action_space = first.single_action_space if self.vector else first.action_space
        self.actions = spaces.convert(self.action_space)
        if type(self.space).__name__ == "Discrete":
            self.observations = spaces.Discrete(self.space.n, int(self.space.start))
        self.horizon = _time_limit(first)
        self.shapes = _shapes(self.space)
        if self.make:
            weakref.finalize(self, _close, self.envs)

    def example(self) -> Tree:
        return self.shapes

    def reset_lanes(self, keys: Key) -> tuple[Tree, Tree]:
        empty = jax.tree.map(lambda leaf: jnp.zeros((len(keys), *leaf.shape), leaf.dtype), self.shapes)
        return self.restart_lanes(jnp.ones(len(keys), bool), None, empty, keys)

    def restart_lanes(self, where: Array, state: Tree, observations: Tree, keys: Key) -> tuple[Tree, Tree]:
        seeds = jax.vmap(jax.random.bits)(keys)
        return self._call(self._reset, (jnp.int32(0), observations), where, seeds, observations)

    def step_lanes(self, state: Tree, actions: Array, keys: Key, alive: Array) -> tuple[Tree, ...]:
        observations = jax.tree.map(lambda leaf: jnp.zeros((len(alive), *leaf.shape), leaf.dtype), self.shapes)
        like = (observations, jnp.zeros((3, len(alive)), jnp.float32))
        observations, (rewards, terminated, truncated) = self._call(self._step, like, actions, alive)
        return state, observations, rewards, terminated != 0, truncated != 0

    def lost(self, state: Tree) -> Array:
        return state != self._call(self._ticket, state)

    def _call(self, function: Callable[..., Tree], like: Tree, *args: Tree) -> Tree:
        shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), like)
        return host.call(functools.partial(io_callback, ordered=True), _Closing(self, function), shapes, *args)

    def _ticket(self) -> np.int32:
        return self.ticket

    def _reset(self, where: np.ndarray, seeds: np.ndarray, observations: Tree) -> Tree:
        self.ticket = np.int32(secrets.randbits(30) + 2)
        if self.vector:
            if self.make and self.envs[0].closed:
                self.envs[0] = self.make()
            return self.ticket, _finite(self._narrowed(self.envs[0].reset(seed=int(seeds[0]))[0]), "reset")
        while self.make and len(self.envs) < len(where):
            self.envs.append(self.make())
        for lane in np.flatnonzero(where):
            _write(observations, lane, self.envs[lane].reset(seed=int(seeds[lane]))[0])
        return self.ticket, _finite(observations, "reset")

    def _step(self, actions: np.ndarray, alive: np.ndarray) -> Tree:
        actions = actions.astype(self.action_space.dtype)
        if self.vector and alive.any():
            observations, outcomes = self._step_vector(actions)
        else:
            observations = jax.tree.map(lambda leaf: np.zeros((len(alive), *leaf.shape), leaf.dtype), self.shapes)
            outcomes = np.zeros((3, len(alive)))
            for lane in np.flatnonzero(alive):
                observation, reward, *ends, _ = self.envs[lane].step(actions[lane])
                outcomes[:, lane] = reward if isinstance(reward, float | int) else _reward(reward), *ends
                _write(observations, lane, observation)
        return _finite((observations, outcomes), "step")

    def _step_vector(self, actions: np.ndarray) -> Tree:
        """Only a lane's first episode counts, so the steps that an autoreset takes are never samples."""
        env = self.envs[0]
        observations, rewards, terminated, truncated, info = env.step(actions)
        observations, ended = self._narrowed(observations), terminated | truncated
        for lane in np.flatnonzero(ended) if "final_obs" in info else ():
            _write(observations, lane, info["final_obs"][lane])
        if ended.any() and getattr(env.metadata.get("autoreset_mode"), "name", None) == "DISABLED":
            env.reset(options={"reset_mask": ended})
        return observations, np.stack([_reward(rewards), terminated, truncated])

    def _narrowed(self, observations: Tree) -> Tree:
        """Returns a copy of a vector's observations, in the dtypes that JAX holds them in."""
        shapes, structure = jax.tree.flatten(self.shapes)
        parts = zip(structure.flatten_up_to(observations), shapes, strict=True)
        return structure.unflatten(np.array(_fitting(part, like.dtype), like.dtype) for part, like in parts)


@dataclasses.dataclass(frozen=True)
class _Closing:
    """Calls a method. A vector that fails cannot go on, and may have workers, so it is closed."""

    hosted: Hosted
    method: Callable[..., Tree]

    def __call__(self, *args: Tree) -> Tree:
        try:
            return self.method(*args)
        except Exception:
            if self.hosted.vector:
                _close(self.hosted.envs)
            raise


def _time_limit(env: Any) -> int | None:
    if limit := getattr(env.spec, "max_episode_steps", None):
        return limit
    name, core = "_max_episode_steps", env.unwrapped  # what a TimeLimit wrapper has, with or without a spec
    if hasattr(core, "call"):
        return max(core.call(name)) if all(core.call("has_wrapper_attr", name)) else None
    return env.get_wrapper_attr(name) if hasattr(env, "has_wrapper_attr") and env.has_wrapper_attr(name) else None


def _shapes(space: Any) -> Tree:
    parts = getattr(space, "spaces", None)
    if parts is None:
        return jax.ShapeDtypeStruct(space.shape, jax.dtypes.canonicalize_dtype(space.dtype))
    return tuple(map(_shapes, parts)) if isinstance(parts, tuple) else {k: _shapes(v) for k, v in parts.items()}


def _write(batch: Tree, lane: Any, observation: Tree) -> None:
    columns, structure = jax.tree.flatten(batch)
    for column, value in zip(columns, structure.flatten_up_to(observation), strict=True):
        column[lane] = _fitting(value, column.dtype)


def _fitting(value: Any, dtype: Any) -> Any:
    """Returns part of an observation, unless `dtype` would wrap its integers or drop a mask or an imaginary part."""
    if (type(value) is np.ndarray and value.dtype == dtype) or (type(value) is int and 0 <= value < 2**31):
        return value
    value = reading.numbers("the environment's observation", value)
    rounding.require_fits("the environment's observation", value, dtype)
    return value


def _reward(value: Any) -> np.ndarray:
    return reading.numbers("the environment's reward", value)


def _finite(result: Tree, name: str) -> Tree:
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(result)):
        raise ValueError(f"the environment's {name} returned a NaN or infinite observation or reward")
    return result


def _close(envs: list[Any]) -> None:
    for env in envs:
        env.close(terminate=True) if hasattr(env.unwrapped, "processes") else env.close()
