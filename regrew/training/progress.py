"""The progress bar."""

import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from regrew.core.types import Array, Metrics


def bar(progress: bool | None, total: int, initial: int = 0, unit: str = "step") -> Any:
    """Returns a tqdm bar. With None it shows only in a terminal or a notebook."""
    from tqdm.auto import tqdm

    if progress is None:
        progress = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return tqdm(total=total, initial=initial, unit=unit, disable=not progress or jax.process_index() > 0)


def show(bar: Any, rows: Metrics) -> None:
    """Moves the bar past some rows of the history."""
    if not bar.disable and (taken := len(rows["samples"])):
        if "reward" in rows:
            bar.set_postfix_str(f"reward={np.mean(rows['reward'][-10:]):.4g}", refresh=False)
        bar.update(taken)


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
