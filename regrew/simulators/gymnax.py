"""gymnax environments, with their wrappers and settings."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from regrew import spaces
from regrew.core import checks
from regrew.core.parts import Part, static
from regrew.core.types import Array, Key, Tree
from regrew.simulators.base import Functional, Outcome

_FURTHEST = 64  # times `max_steps_in_episode`: how far an environment's own `is_truncated` is searched for a limit


class Gymnax(Functional, Part):
    """`env` is the user's wrappers around a `_WithoutReset`, and `settings` are its EnvParams.

    If a traced time limit may pass the `horizon` without the user having chosen that, `guarded` is set.
    """

    env: Any = static()
    settings: Tree
    actions: Any = static()
    horizon: int | None = static()
    observations: spaces.Discrete | None = static()
    guarded: bool = static()
    one_hot_since = 2

    @staticmethod
    def named(name: str) -> Gymnax:
        with jax.ensure_compile_time_eval():
            return Gymnax.of(*checks.optional("gymnax", "envs").make(name))

    @staticmethod
    def of(env: Any, settings: Any = None) -> Gymnax:
        if not hasattr(env, "is_truncated"):
            raise ImportError("regrew needs gymnax 1.1 or later, which tells a time limit from a termination")
        with jax.ensure_compile_time_eval():
            settings = env.default_params if settings is None else settings
            # Spaces and the horizon fix shapes, so the defaults stand in for settings that are traced.
            known = settings
            if checks.is_traced(settings):
                traced = [name for name, value in vars(settings).items() if checks.is_traced(value)]
                known = settings.replace(**{name: getattr(env.default_params, name) for name in traced})
            actions, states = spaces.convert(env.action_space(known)), _numbered(env, known)
            guarded, horizon = checks.is_traced(settings.max_steps_in_episode), int(known.max_steps_in_episode)
            if own_rule := _has_own_truncation(env):
                horizon = max(horizon, _first_truncation(_core(env), known))
        env = _with_core(env, lambda core: _WithoutReset(core, truncates=own_rule or guarded))
        return Gymnax(env, settings, actions, horizon, states, guarded)

    def reset_one(self, key: Key) -> tuple[Tree, Tree]:
        return self.env.reset(key, self.settings)[::-1]

    def step_one(self, state: Tree, action: Array, key: Key) -> Outcome:
        observation, state, reward, terminated, truncated, info = self.env.step(key, state, action, self.settings)
        if self.guarded:  # episodes would be cut short, and compiled code cannot raise
            reward = jnp.where(self.settings.max_steps_in_episode > self.horizon, jnp.nan, reward)
        return Outcome(state, observation, reward, terminated, truncated, info)

    def with_horizon(self, horizon: int) -> Gymnax:
        return dataclasses.replace(self, horizon=horizon, guarded=False)

    def differentiable(self) -> Gymnax:
        if not self.env.supports_transition_gradients:
            raise ValueError(f"gymnax's {self.env.name} stops the derivatives of its steps; use score_function")

        def with_gradients(core: _WithoutReset) -> _WithoutReset:
            return _WithoutReset(core.core.with_transition_gradients(), core.truncates)

        return dataclasses.replace(self, env=_with_core(self.env, with_gradients))

    def frames(self, snapshots: list[Any], **options: Any) -> tuple[list[np.ndarray], float]:
        checks.optional("gymnasium", "envs")
        visualizer, states = checks.optional("gymnax.visualize", "envs").Visualizer, snapshots
        while hasattr(states[0], "env_state"):  # where gymnax's wrappers keep the state inside
            states = [state.env_state for state in states]
        view, pictures = visualizer(_core(self.env).core, self.settings, jax.tree.map(jnp.asarray, states)), []
        try:
            view.fig.set(**options)
            view.init()
            if not hasattr(view, "im"):
                raise ValueError(f"gymnax has no renderer for {self.env.name}")
            for index in range(len(states)):
                view.update(index)
                view.fig.canvas.draw()
                pictures.append(np.array(view.fig.canvas.buffer_rgba())[..., :3])
        finally:
            checks.optional("matplotlib.pyplot", "plot").close(view.fig)
        return pictures, 1000 / view.interval


class _WithoutReset:
    """Stands where a wrapper expects the environment, but never starts a new episode. The clock counts the time."""

    def __init__(self, core: Any, truncates: bool) -> None:
        self.core, self.truncates = core, truncates

    def __getattr__(self, name: str) -> Any:  # gymnax's wrappers pass every other name inward
        return getattr(object.__getattribute__(self, "core"), name)

    def reset(self, key: Key, params: Any = None) -> tuple[Tree, Tree]:
        return self.core.reset_env(key, params)

    def step(self, key: Key, state: Tree, action: Array, params: Any = None) -> tuple[Any, ...]:
        observation, state, reward, terminated, info = self.core.step_env(key, state, action, params)
        truncated = self.core.is_truncated(state, params) if self.truncates else jnp.array(False)
        ends = {"terminated": terminated, "truncated": truncated, "final_observation": observation}
        return observation, state, reward, terminated, truncated, info | ends


def _inner_name(env: Any) -> str | None:
    """Returns the attribute in which a wrapper keeps what it wraps; None for an environment itself."""
    if isinstance(env, _WithoutReset) or "step_env" in dir(type(env)):
        return None
    return next(name for name, value in vars(env).items() if hasattr(value, "step_env"))


def _core(env: Any) -> Any:
    return env if (name := _inner_name(env)) is None else _core(getattr(env, name))


def _with_core(env: Any, change: Callable[[Any], Any]) -> Any:
    """Returns copies of the wrappers, around `change` of the environment."""
    if (name := _inner_name(env)) is None:
        return change(env)
    wrapper = object.__new__(type(env))
    vars(wrapper).update(vars(env), **{name: _with_core(getattr(env, name), change)})
    return wrapper


def _numbered(env: Any, settings: Any) -> spaces.Discrete | None:
    first = jax.tree.leaves(jax.eval_shape(lambda: env.reset(jax.random.key(0), settings)[0]))
    if len(first) > 1 or first[0].size > 1:  # and some environments' observation_space raises
        return None
    try:
        space = env.observation_space(settings)
    except NotImplementedError:
        return None
    return spaces.Discrete(space.n) if type(space).__name__ == "Discrete" else None


def _has_own_truncation(env: Any) -> bool:
    usual = checks.optional("gymnax.environments.environment", "envs").Environment.is_truncated
    return getattr(_core(env).is_truncated, "__func__", None) is not usual


def _first_truncation(core: Any, settings: Any) -> int:
    """Returns the time at which a first state would be truncated, or 0 if none is found."""
    state, times = core.reset_env(jax.random.key(0), settings)[1], jnp.arange(_FURTHEST * settings.max_steps_in_episode)
    return int(jax.vmap(lambda time: core.is_truncated(state.replace(time=time), settings))(times).argmax())
