"""Gymnasium environments, stepped on the host from inside the compiled loop."""

import dataclasses
import functools
import secrets
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from regrew import spaces
from regrew.core import checks, host, reading
from regrew.core.types import Array, Key, Tree
from regrew.simulators import gymnasium_spaces as values
from regrew.simulators.base import Outcome, Simulator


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
        if not hasattr(first, "observation_space"):
            raise TypeError(f"the function given as env must return a Gymnasium environment; got {first!r}")
        self.envs: list[Any] = [first]
        self.vector, self.ticket = hasattr(first, "num_envs"), np.int32(0)
        self.capacity = first.num_envs if self.vector else None if self.make else 1
        # Gymnasium's own two vectors can reset some of their lanes; a wrapper or a native vector may not.
        self.restartable = not self.vector or hasattr(first, "env_fns")
        self.space = first.single_observation_space if self.vector else first.observation_space
        self.action_space = first.single_action_space if self.vector else first.action_space
        self.actions = spaces.convert(self.action_space)
        if type(self.space).__name__ == "Discrete":
            self.observations = spaces.Discrete(self.space.n, int(self.space.start))
        self.horizon, self.autoreset = _time_limit(first), _autoreset(first) if self.vector else None
        self.shapes = values.shapes(self.space)
        self.dtypes = [leaf.dtype for leaf in jax.tree.leaves(self.shapes)]
        self.entries: dict[str, tuple[jax.ShapeDtypeStruct, Any]] = {}  # of `info`: each one's shape and default
        if self.make:
            weakref.finalize(self, _close, self.envs)

    def example(self) -> Tree:
        return self.shapes

    def reset_lanes(self, keys: Key) -> tuple[Tree, Tree]:
        return self.restart_lanes(jnp.ones(len(keys), bool), None, _for_lanes(self.shapes, len(keys), jnp.zeros), keys)

    def restart_lanes(self, where: Array, state: Tree, observations: Tree, keys: Key) -> tuple[Tree, Tree]:
        seeds = jax.vmap(lambda key: jax.random.bits(key, dtype=jnp.uint32))(keys)
        return self._call(self._reset, (jnp.int32(0), observations), where, seeds, observations)

    def step_lanes(self, state: Tree, actions: Array, keys: Key, alive: Array) -> Outcome:
        like = self._step_shapes(len(alive))
        (rewards, terminated, truncated), (observations, info, following) = self._call(self._step, like, actions, alive)
        return Outcome(state, observations, rewards, terminated != 0, truncated != 0, info, following)

    def lost(self, state: Tree) -> Array:
        return state != self._call(self._ticket, state)

    def require_state(self) -> NoReturn:
        raise ValueError("a Gymnasium environment's state is outside JAX; read `info`, which a wrapper can add to")

    def expose(self, read: Callable[[Mapping[str, Any]], Any], act: Callable[[Tree], Array] | None) -> None:
        """Takes one step to learn the shapes of the entries."""
        env, self.ticket = self.envs[0], np.int32(0)
        first, action = env.reset(seed=0)[0], env.action_space.sample()
        if act is not None:
            observations = jax.tree.structure(self.shapes).unflatten(self._narrowed(first))
            action = values.action_of(self.action_space, np.asarray(act(observations)))
        info = env.step(action)[-1]
        sample = _last(values.infos_by_lane(info, env.num_envs)[0]) if self.vector else info
        jax.eval_shape(lambda: read(values.Recording(sample, self.entries)))

    def differentiable(self) -> NoReturn:
        raise ValueError("pathwise cannot differentiate through a Gymnasium environment; use score_function")

    def for_rendering(self) -> Hosted:
        env = self.envs[0]
        if env.render_mode == "rgb_array" and not self.vector:
            return self
        if self.vector or env.spec is None:
            raise ValueError('to draw a Gymnasium environment, give a single one that has render_mode="rgb_array"')
        drawn = Hosted(functools.partial(checks.optional("gymnasium", "envs").make, env.spec, render_mode="rgb_array"))
        drawn.entries = self.entries
        return drawn

    def snapshot(self, state: Tree) -> np.ndarray:
        jax.block_until_ready(state)
        return np.array(self.envs[0].render())

    def frames(self, snapshots: list[Any], **options: Any) -> tuple[list[np.ndarray], float]:
        if options:
            raise TypeError(f"Gymnasium takes {', '.join(options)} when the environment is made, not when it is drawn")
        return snapshots, self.envs[0].metadata.get("render_fps", 30)

    def _call(self, function: Callable[..., Tree], like: Tree, *args: Tree) -> Tree:
        shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), like)
        return host.call(host.ordered, _Closing(self, function), shapes, *args)

    def _step_shapes(self, lanes: int) -> Tree:
        """Returns those of the rewards and ends, and of the observations, `info` and what lanes see next."""
        info = {name: like for name, (like, _) in self.entries.items()}
        following = self.shapes if self.autoreset in ("SAME_STEP", "DISABLED") else None
        rows = _for_lanes((self.shapes, info, following), lanes, jax.ShapeDtypeStruct)
        return jax.ShapeDtypeStruct((3, lanes), jnp.result_type(float)), rows

    def _ticket(self) -> np.int32:
        return self.ticket

    def _reset(self, where: np.ndarray, seeds: np.ndarray, observations: Tree) -> Tree:
        self.ticket = np.int32(secrets.randbits(30) + 2)
        if self.vector:
            if self.make and self.envs[0].closed:
                self.envs[0] = self.make()
            options = None if where.all() else {"reset_mask": where}
            first = self.envs[0].reset(seed=int(seeds[where.argmax()]), options=options)[0]
            return self.ticket, _finite(self._narrowed(first), "reset")
        while self.make and len(self.envs) < len(where):
            self.envs.append(self.make())
        lanes = np.flatnonzero(where)
        first = [self.envs[lane].reset(seed=int(seeds[lane]))[0] for lane in lanes]
        return self.ticket, _finite(self._written(jax.tree.leaves(observations), lanes, first), "reset")

    def _step(self, actions: np.ndarray, alive: np.ndarray) -> Tree:
        if not alive.any():  # as in the rest of a block after the last episode has ended
            return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), self._step_shapes(len(alive)))
        step = self._step_vector if self.vector else self._step_each
        lanes, outcomes, observations, infos, following = step(actions, alive)
        entries = {name: np.zeros((len(alive), *like.shape), like.dtype) for name, (like, _) in self.entries.items()}
        for name, (_, default) in self.entries.items():
            entries[name][lanes] = [values.entry(info, name, default) for info in infos]
        return _finite(outcomes, "step"), _finite(observations, "step"), entries, following

    def _step_each(self, actions: np.ndarray, alive: np.ndarray) -> Tree:
        lanes, outcomes = np.flatnonzero(alive), np.zeros((3, len(alive)))
        empty = [np.zeros((len(alive), *leaf.shape), leaf.dtype) for leaf in jax.tree.leaves(self.shapes)]
        steps = [self.envs[lane].step(values.action_of(self.action_space, actions[lane])) for lane in lanes.tolist()]
        observations, rewards, terminated, truncated, infos = zip(*steps, strict=True)
        rewards = [reward if isinstance(reward, float | int) else _reward(reward).item() for reward in rewards]
        outcomes[:, lanes] = rewards, terminated, truncated
        return lanes, outcomes, self._written(empty, lanes, observations), infos, None

    def _step_vector(self, actions: np.ndarray, alive: np.ndarray) -> Tree:
        """Every lane steps, but one that has ended counts for nothing, so an autoreset's steps are never samples."""
        env, lanes = self.envs[0], np.flatnonzero(alive)
        observations, rewards, terminated, truncated, info = env.step(values.action_of(self.action_space, actions))
        observations, ended, following = self._narrowed(observations), terminated | truncated, None
        infos = values.infos_by_lane(info, len(alive)) if self.entries or ended.any() else [{}] * len(alive)
        if self.autoreset == "SAME_STEP":
            following, last = observations, [infos[lane]["final_obs"] for lane in np.flatnonzero(ended).tolist()]
            observations = self._written(list(map(np.copy, following)), np.flatnonzero(ended), last)
        elif self.autoreset == "DISABLED":
            following = self._narrowed(env.reset(options={"reset_mask": ended})[0]) if ended.any() else observations
        outcomes = np.stack([_reward(rewards), terminated, truncated])
        return lanes, outcomes, observations, [_last(infos[lane]) for lane in lanes.tolist()], following

    def _narrowed(self, observations: Tree) -> list[np.ndarray]:
        """Returns copies of the arrays of a vector's observations."""
        return list(map(values.narrowed, values.columns(self.shapes, observations), self.dtypes, strict=True))

    def _written(self, arrays: list[np.ndarray], lanes: np.ndarray, observations: Any) -> list[np.ndarray]:
        """Puts one observation in each of these lanes."""
        rows = [values.columns(self.shapes, observation) for observation in observations]
        for index, array in enumerate(arrays if rows else ()):
            array[lanes] = values.narrowed([row[index] for row in rows], array.dtype)
        return arrays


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
    """The spec comes last, since that of a vector ignores a limit given to `make_vec`."""
    name, core = "_max_episode_steps", env.unwrapped  # what a TimeLimit wrapper has
    if hasattr(core, "call"):
        return max(core.call(name)) if all(core.call("has_wrapper_attr", name)) else None
    if hasattr(env, "has_wrapper_attr") and env.has_wrapper_attr(name):
        return env.get_wrapper_attr(name)
    return getattr(core, "max_episode_steps", None) or getattr(env.spec, "max_episode_steps", None)


def _autoreset(vector: Any) -> str:
    """A vector's own attribute comes first, since vectors of one class share their `metadata` and overwrite it."""
    mode = getattr(vector.unwrapped, "autoreset_mode", None) or vector.metadata.get("autoreset_mode")
    return getattr(mode, "name", "NEXT_STEP")


def _last(info: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the step's own `info`, which a reset in the same step has moved aside."""
    return info.get("final_info", {}) if "final_obs" in info else info


def _for_lanes(shapes: Tree, lanes: int, make: Callable[..., Any]) -> Tree:
    return jax.tree.map(lambda leaf: make((lanes, *leaf.shape), leaf.dtype), shapes)


def _reward(value: Any) -> np.ndarray:
    return reading.numbers("the environment's reward", value)


def _finite(result: Tree, name: str) -> Tree:
    if not all(leaf.dtype.kind != "f" or np.isfinite(leaf).all() for leaf in jax.tree.leaves(result)):
        raise ValueError(f"the environment's {name} returned a NaN or infinite observation or reward")
    return result


def _close(envs: list[Any]) -> None:
    for env in envs:
        env.close(terminate=True) if hasattr(env.unwrapped, "processes") else env.close()
