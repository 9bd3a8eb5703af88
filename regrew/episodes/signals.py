"""Costs and metrics: what is read off each step besides its reward."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from regrew.core import checks
from regrew.core.types import Array, Tree
from regrew.problems.base import as_cost
from regrew.simulators.base import Outcome, Simulator

_TAKEN = {"reward", "cost", "samples", "env_steps", "status", "learning_rate", "divergence"}


@dataclasses.dataclass(frozen=True, eq=False)
class Signals:
    """Each is a function `(obs, action, next_obs)`, which may also take `state` or `info` by name."""

    cost: Callable[..., Any] | None
    metrics: dict[str, Callable[..., Any]]

    @staticmethod
    def of(cost: Any, metrics: Any) -> Signals:
        if not isinstance(metrics, Mapping):
            metrics = {name: name for name in ([metrics] if isinstance(metrics, str) else metrics or ())}
        if taken := sorted(_TAKEN & set(metrics)):
            raise ValueError(f"the history has {taken} already; rename them, as in metrics={{'my_name': {taken[0]!r}}}")
        functions = {name: _function("metrics", metrics[name]) for name in sorted(metrics)}
        return Signals(None if cost is None else _function("cost", cost), functions)

    def takes(self, name: str) -> bool:
        return any(name in _parameters(function) for function in [self.cost, *self.metrics.values()] if function)

    def one(self, *transition: Tree, **more: Any) -> tuple[Array | None, dict[str, Array]]:
        """Returns the cost and the metrics of one step."""

        def value(function: Callable[..., Any]) -> Any:
            return function(*transition, **{name: more[name] for name in _parameters(function)})

        metrics = {name: checks.scalar(f"the metric {name!r}", value(f)) for name, f in self.metrics.items()}
        return None if self.cost is None else as_cost(value(self.cost)), metrics

    def read(self, env: Simulator, observation: Tree, action: Tree, outcome: Outcome) -> tuple[Any, dict[str, Array]]:
        """Returns those of each lane."""
        if self.cost is None and not self.metrics:
            return None, {}
        state = env.own_state(outcome.state) if self.takes("state") else None
        one = jax.vmap(lambda state, info, *transition: self.one(*transition, state=state, info=info))
        return one(state, outcome.info, observation, action, outcome.observation)


def _function(name: str, given: Any) -> Callable[..., Any]:
    if callable(given):
        return given
    if not all(isinstance(entry, str) for entry in (given if isinstance(given, list | tuple) else [given])):
        raise TypeError(f"{name} must be a function (obs, action, next_obs), or name entries of info; got {given!r}")
    return functools.partial(_entries, given)


def _entries(names: Any, *_transition: Tree, info: Mapping[str, Any]) -> Any:
    if not isinstance(names, str):
        return jnp.stack([checks.floating(_entries(name, info=info)) for name in names])
    try:
        return info[names]
    except KeyError:
        raise ValueError(f"a step's info has no {names!r}, only {list(info)}") from None


def _parameters(function: Callable[..., Any]) -> set[str]:
    """Returns which of `state` and `info` it takes, after the three arguments that may have any name."""
    signature = inspect.signature(function)
    return {"state", "info"} & signature.parameters.keys() - signature.bind_partial(0, 0, 0).arguments.keys()
