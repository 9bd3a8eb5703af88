"""The progress bar."""

import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from regrew.core.reports import Count
from regrew.core.types import Array, Metrics, Tree
from regrew.training.budget import Budget, env_steps_of


def bar(progress: bool | None, total: float, initial: float = 0, unit: str = "step") -> Any:
    """Returns a tqdm bar. With None it shows only in a terminal or a notebook."""
    from tqdm.auto import tqdm

    if progress is None:
        progress = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return tqdm(total=total, initial=initial, unit=unit, disable=not progress or jax.process_index() > 0)


class Meter:
    """The bar of an eager run, which counts its budget. The run has taken `steps` of that, and stands at `state`."""

    def __init__(self, progress: bool | None, budget: Budget, goal: Count | None, steps: int, state: Tree) -> None:
        self.budget, self.steps = budget, steps
        self.before = 0 if goal is None else int(goal.exact()) - (budget.env_steps or 0)
        spent, total, unit = budget.shown(steps, 0 if goal is None else int(env_steps_of(state).exact()) - self.before)
        self.bar = bar(progress, total, spent, unit)

    def show(self, rows: Metrics) -> None:
        """Moves the bar past some rows of the history."""
        if not self.bar.disable and (taken := len(rows["samples"])):
            if "reward" in rows:
                self.bar.set_postfix_str(f"reward={np.mean(rows['reward'][-10:]):.4g}", refresh=False)
            self.steps += taken
            self.bar.update(self.budget.shown(self.steps, int(rows["env_steps"][-1]) - self.before)[0] - self.bar.n)


def traced(progress: bool | None, total: int) -> Callable[[Array], None]:
    """Returns what a traced loop calls with its step's number. That is not mapped, so a sweep has one bar."""
    bars = []

    def move(step: Any) -> None:
        if not bars:
            bars.append(bar(True, total))
        bars[0].update(int(step) - bars[0].n)
        if step == total:
            bars.pop().close()

    def on_step(step: Array) -> None:
        due = (step % max(total // 100, 1) == 0) | (step == total)
        jax.lax.cond(due, lambda: jax.debug.callback(move, step), lambda: None)

    return on_step if progress else lambda step: None
