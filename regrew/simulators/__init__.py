"""Environments of every kind, behind one interface that runs many episodes at once."""

from typing import Any

from regrew.core import checks
from regrew.mdp import Tabular
from regrew.simulators.base import Simulator
from regrew.simulators.gymnasium import Hosted
from regrew.simulators.gymnax import Gymnax
from regrew.simulators.robots import Robot, is_robot
from regrew.simulators.tabular import from_tabular


def simulator(env: Any) -> Simulator:
    """Returns the simulator for anything that `rg.episodes` takes as `env`."""
    if isinstance(env, Simulator):
        return env
    if isinstance(env, str):
        return _named(env)
    if isinstance(env, Tabular):
        return from_tabular(env)
    parts = env if isinstance(env, tuple) else (env,)
    if hasattr(parts[0], "step_env"):
        return Gymnax.of(*parts)
    if is_robot(env):
        return Robot.of(env)
    if hasattr(env, "observation_space") or callable(env):
        return Hosted(env)
    raise TypeError(
        "env must be an id, an rg.Env, a Tabular, or a gymnax, Gymnasium, Brax or MuJoCo Playground environment; "
        f"got {env!r}"
    )


def _named(name: str) -> Simulator:
    """gymnax comes first, since its environments run inside the compiled loop."""
    gymnax = checks.optional("gymnax", "envs")
    if name in gymnax.registered_envs:
        return Gymnax.named(name)
    gymnasium = checks.optional("gymnasium", "envs")
    try:
        return Hosted(lambda: gymnasium.make(name))
    except gymnasium.error.UnregisteredEnv as error:
        raise ValueError(
            f"neither gymnax nor Gymnasium has an environment {name!r}. {error} gymnax has "
            f"{', '.join(gymnax.registered_envs)}. For Brax or MuJoCo Playground, pass the environment itself"
        ) from None
