"""An environment that the user writes in JAX."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from jax.tree_util import Partial

from regrew import spaces
from regrew.core import checks
from regrew.core.parts import Part, static
from regrew.core.types import Array, Key, Tree
from regrew.simulators.base import Functional, Outcome

_STEP = "(state, observation, reward, terminated), which `truncated` and then `info` may follow"
_PICTURES_A_SECOND = 20.0


class Env(Functional, Part):
    """An environment as two pure functions of one episode.

    Args:
        reset: `(key) -> (state, observation)`.
        step: `(state, action, key) -> (state, observation, reward, terminated)`. It need not count time. As in
            Gymnasium, `truncated` and then a dict `info` may follow; costs and metrics read that.
        actions: An `rg.spaces` space.
        horizon: The most steps of an episode, or None for no limit.
        observations: `rg.spaces.Discrete(n)` if observations are state numbers, to be shown one-hot.
        render: `(state) -> RGB array of bytes`, in plain Python, for `rg.render`.

    >>> import jax, regrew as rg
    >>> def step(position, action, key):
    ...     return position + 1, position + 1, 1.0, False, position == 2, {"distance": 10.0}
    >>> problem = rg.episodes(rg.Env(lambda key: (0, 0), step, rg.spaces.Discrete(2), 100), cost="distance")
    >>> float(rg.evaluate(problem, problem.init(jax.random.key(0)), jax.random.key(1), 1).cost)
    30.0
    """

    reset: Callable[[Key], tuple[Tree, Tree]]
    step: Callable[[Tree, Array, Key], tuple[Any, ...]]
    actions: Any = static()
    horizon: int | None = static()
    _: dataclasses.KW_ONLY
    observations: spaces.Discrete | None = static(default=None)
    render: Callable[..., Any] | None = static(default=None)

    def __post_init__(self) -> None:
        # The arguments of a `Partial`, such as a simulator's settings, are leaves.
        reset, step = (f if isinstance(f, Partial) else Partial(f) for f in (self.reset, self.step))
        horizon = None if self.horizon is None else checks.count("horizon", self.horizon)
        self._set(reset=reset, step=step, actions=spaces.convert(self.actions), horizon=horizon)

    def reset_one(self, key: Key) -> tuple[Tree, Tree]:
        return _returned("reset", self.reset(key), (2,), "(state, observation)")

    def step_one(self, state: Tree, action: Array, key: Key) -> Outcome:
        outcome = Outcome(*_returned("step", self.step(state, action, key), (4, 5, 6), _STEP))
        if isinstance(outcome.truncated, Mapping):
            raise TypeError(f"an Env's step must return {_STEP}; got 5 values, the last a dict")
        if not isinstance(outcome.info, Mapping):
            raise TypeError(f"an Env's step must give `info` as a dict; got {type(outcome.info).__name__}")
        return outcome

    def for_rendering(self) -> Env:
        if self.render is None:
            raise ValueError("this environment cannot be drawn; an rg.Env needs render=, a function of its state")
        return self

    def frames(self, snapshots: list[Any], **options: Any) -> tuple[list[np.ndarray], float]:
        assert self.render is not None
        return [self.render(state, **options) for state in snapshots], _PICTURES_A_SECOND


def _returned(name: str, result: Any, sizes: tuple[int, ...], expected: str) -> Any:
    if not isinstance(result, tuple | list) or len(result) not in sizes:
        got = f"{len(result)} values" if isinstance(result, tuple | list) else type(result).__name__
        raise TypeError(f"an Env's {name} must return {expected}; got {got}")
    return tuple(result)
