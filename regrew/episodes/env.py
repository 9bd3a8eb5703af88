"""Environments written in JAX, and how gymnax and tabular models become one."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from regrew import spaces
from regrew.core import checks
from regrew.core.control import select
from regrew.core.parts import Part, static
from regrew.core.types import Array, Key, Tree
from regrew.mdp import Tabular


class Simulator(abc.ABC):
    """Many episodes at once, one in each lane.

    Attributes:
        actions: The action space.
        horizon: The time limit, or None.
        observations: A `Discrete` space if observations are its members, which networks see one-hot.
        capacity: The most lanes it can run at once, or None.
        restartable: Whether one lane can start anew while the others go on.
        on_host: Whether its state is outside JAX.
    """

    actions: Any
    horizon: int | None
    observations: spaces.Discrete | None = None
    capacity: int | None = None
    restartable = True
    on_host = False

    @abc.abstractmethod
    def example(self) -> Tree:
        """Returns the shapes of one observation."""

    @abc.abstractmethod
    def reset_lanes(self, keys: Key) -> tuple[Tree, Tree]:
        """Returns the state and the first observations."""

    @abc.abstractmethod
    def step_lanes(self, state: Tree, actions: Array, keys: Key, alive: Array) -> tuple[Tree, ...]:
        """Returns the state, observations, rewards, terminated and truncated. Dead lanes hold anything."""

    @abc.abstractmethod
    def restart_lanes(self, where: Array, state: Tree, observations: Tree, keys: Key) -> tuple[Tree, Tree]:
        """Resets the lanes in `where`."""

    def lost(self, state: Tree) -> Array | None:
        """Says whether a state kept from an earlier call can no longer be continued; None if it always can."""
        return None


class Env(Simulator, Part):
    """An environment as two pure functions of one episode.

    Args:
        reset: `(key) -> (state, observation)`.
        step: `(state, action, key) -> (state, observation, reward, terminated)`. It need not count time.
        actions: An `rg.spaces` space.
        horizon: The most steps of an episode, or None for no limit.
        observations: `rg.spaces.Discrete(n)` if observations are state numbers, to be shown one-hot.
    """

    reset: Callable[[Key], tuple[Tree, Tree]]
    step: Callable[[Tree, Array, Key], tuple[Tree, Tree, Any, Any]]
    actions: Any = static()
    horizon: int | None = static()
    _: dataclasses.KW_ONLY
    observations: spaces.Discrete | None = static(default=None)

    def __post_init__(self) -> None:
        # The arguments of a `Partial`, such as a simulator's settings, are leaves.
        reset, step = (f if isinstance(f, Partial) else Partial(f) for f in (self.reset, self.step))
        horizon = None if self.horizon is None else checks.count("horizon", self.horizon)
        self._set(reset=reset, step=step, actions=spaces.convert(self.actions), horizon=horizon)

    def example(self) -> Tree:
        return jax.eval_shape(lambda: self._reset(jax.random.key(0))[1])

    def reset_lanes(self, keys: Key) -> tuple[Tree, Tree]:
        return jax.vmap(self._reset)(keys)

    def step_lanes(self, state: Tree, actions: Array, keys: Key, alive: Array) -> tuple[Tree, ...]:
        return *jax.vmap(self._step)(state, actions, keys), jnp.zeros_like(alive)

    def restart_lanes(self, where: Array, state: Tree, observations: Tree, keys: Key) -> tuple[Tree, Tree]:
        return select(where, self.reset_lanes(keys), (state, observations))

    def _reset(self, key: Key) -> tuple[Tree, Tree]:
        return _arrays(*_returned("reset", self.reset(key), "state, observation"))

    def _step(self, state: Tree, action: Array, key: Key) -> tuple[Tree, ...]:
        result = _returned("step", self.step(state, action, key), "state, observation, reward, terminated")
        state, observation, reward, terminated = result
        terminated = checks.scalar("step's `terminated`", terminated).astype(bool)
        return *_arrays(state, observation), checks.scalar("step's reward", reward), terminated


def _arrays(state: Tree, observation: Tree) -> tuple[Tree, Tree]:
    observation = jax.tree.map(lambda leaf: checks.array("the observation", leaf), observation)
    return jax.tree.map(jnp.asarray, state), observation


def _returned(name: str, result: Any, names: str) -> tuple[Any, ...]:
    if not isinstance(result, tuple | list) or len(result) != names.count(",") + 1:
        got = f"{len(result)} values" if isinstance(result, tuple | list) else type(result).__name__
        raise TypeError(f"an Env's {name} must return ({names}); got {got}")
    return tuple(result)


def from_gymnax(env: Any, params: Any = None) -> Env:
    """Uses `step_env`, which neither resets nor counts time."""
    if not hasattr(env, "is_truncated"):
        raise ImportError("regrew needs gymnax 1.1 or later, which tells a time limit from a termination")
    if "step_env" not in dir(type(env)):
        raise TypeError(
            f"the gymnax wrapper {type(env).__name__} changes `step`, which also resets. Pass the environment "
            "itself, or write the wrapper as an rg.Env around its reset_env and step_env"
        )
    params = env.default_params if params is None else params

    def reset(params: Tree, key: Key) -> tuple[Tree, Tree]:
        observation, state = env.reset_env(key, params)
        return state, observation

    def step(params: Tree, state: Tree, action: Array, key: Key) -> tuple[Tree, Tree, Array, Array]:
        observation, state, reward, terminated, _ = env.step_env(key, state, action, params)
        return state, observation, reward, terminated

    with jax.ensure_compile_time_eval():
        actions = env.action_space(params)
    limit = params.max_steps_in_episode
    return Env(Partial(reset, params), Partial(step, params), actions, None if checks.is_traced(limit) else limit)


def from_name(name: str) -> Env:
    gymnax = checks.optional("gymnax", "envs")
    if name not in gymnax.registered_envs:
        raise ValueError(
            f"gymnax has no environment {name!r}; it has {', '.join(gymnax.registered_envs)}. "
            f"For Gymnasium's, pass lambda: gymnasium.make({name!r})"
        )
    with jax.ensure_compile_time_eval():
        return from_gymnax(*gymnax.make(name))


def from_tabular(mdp: Tabular) -> Env:
    def reset(mdp: Tabular, key: Key) -> tuple[Array, Array]:
        state = mdp.sample_start(key)
        return state, state

    def step(mdp: Tabular, terminal: Array, state: Array, action: Array, key: Key) -> tuple[Array, ...]:
        following, reward = mdp.sample_transition(state, action, key)
        return following, following, reward, terminal[following]

    # With a discount, costs and entropy go on in a terminal state, as they do for `mdp.solve`.
    terminal = mdp.terminal if mdp.undiscounted else jnp.zeros(mdp.n_states, bool)
    actions, states = spaces.Discrete(mdp.n_actions), spaces.Discrete(mdp.n_states)
    return Env(Partial(reset, mdp), Partial(step, mdp, terminal), actions, None, observations=states)


def available_actions(mdp: Tabular, mask: Callable[[Array], Array] | None) -> Callable[[Array], Array] | None:
    """Returns the user's mask, less the actions that the model does not offer."""
    if not checks.is_traced(mdp.rewards) and np.isfinite(np.asarray(mdp.rewards)).all():
        return mask

    def allowed(state: Array) -> Array:
        offered = mdp.available[state.argmax() if state.ndim else state]  # a state may come one-hot
        return offered if mask is None else offered & jnp.asarray(mask(state), bool)

    return allowed
