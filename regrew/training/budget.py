"""How long `train` may go on: a number of steps, of environment steps or of seconds, whichever ends first."""

import dataclasses
import time
from typing import Any

import jax.numpy as jnp
import numpy as np

from regrew.core import checks, reports
from regrew.core.reports import Count
from regrew.core.types import Array, Tree

MOST_STEPS = 2**31 - 2**16


@dataclasses.dataclass(frozen=True)
class Budget:
    """Each amount, if it is not None, counts from the run that `train` was given."""

    steps: int | None
    env_steps: int | None
    seconds: float | None
    began: float

    @staticmethod
    def of(steps: Any, env_steps: Any = None, seconds: Any = None) -> Budget:
        if steps is None and env_steps is None and seconds is None:
            raise TypeError("train needs a budget: steps, env_steps= or seconds=")
        if isinstance(env_steps, float | np.floating) and float(env_steps).is_integer():  # such as 1e6
            env_steps = int(env_steps)
        if seconds is not None:
            checks.positive("seconds", seconds)
        steps = None if steps is None else checks.count("steps", steps, least=0)
        env_steps = None if env_steps is None else checks.count("env_steps", env_steps, least=0)
        return Budget(steps, env_steps, None if seconds is None else float(seconds), time.monotonic())

    def goal(self, state: Tree) -> Count | None:
        """Returns the count of environment steps at which a run from `state` ends."""
        return None if self.env_steps is None else env_steps_of(state).plus(Count.of(self.env_steps))

    def seconds_left(self) -> float:
        return np.inf if self.seconds is None else self.seconds - (time.monotonic() - self.began)

    def shown(self, steps: int, env_steps: int) -> tuple[float, float, str]:
        """Returns what a bar counts: the amount spent, the total and their unit."""
        if self.env_steps is not None:
            return min(env_steps, self.env_steps), self.env_steps, " env steps"
        if self.seconds is not None:
            return round(self.seconds - max(self.seconds_left(), 0), 1), self.seconds, "s"
        return steps, self.steps or 0, "step"


def env_steps_of(state: Tree) -> Count:
    return reports.merged(state).counts.get("env_steps", Count.of())


def short_of(goal: Count | None, state: Tree) -> Array | bool:
    """Says whether a method has yet to take the goal's environment steps."""
    if goal is None:
        return True
    taken, wanted = env_steps_of(state).words, goal.words
    return jnp.where(taken[0] == wanted[0], taken[1] < wanted[1], taken[0] < wanted[0])
