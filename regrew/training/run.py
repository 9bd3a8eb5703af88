"""What `train` carries from step to step, and what it returns."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from regrew.core import checks
from regrew.core.reports import Status
from regrew.core.types import Array, Params, Tree


class Output(NamedTuple):
    """The average of the iterates `seen`, one of them drawn uniformly, or the one with the best monitored `score`."""

    point: Params
    seen: Array
    score: Array | None = None


class StoredState(NamedTuple):
    """A method's state as `load_run` gives it, since only the method knows its types: its `arrays` by path."""

    arrays: dict[str, Any]


class Position(NamedTuple):
    """All that the loop needs to go on."""

    params: Params
    state: Tree
    steps: Array
    status: Array
    outputs: dict[str, Output]  # by the name of `output`; empty for "last"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Run:
    """The result of `train`. Pass it as `params` to go on.

    Attributes:
        params: The solution.
        state: The method's state.
        steps: The steps taken.
        status: Why it ended, an `rg.Status`.
        history: One row for each step, by name; `pandas.DataFrame(run.history)` takes scalar metrics as they are.
        iterate: The last iterate, at which the method would sample next.
        outputs: What "average", "random" and "best" have gathered.

    >>> import jax, optax, regrew as rg
    >>> problem = rg.finite_sum(lambda x, row: (x - row) ** 2, [1.0, 3.0])
    >>> run = rg.train(optax.chain(rg.score_function(problem, 2), optax.sgd(0.1)), 0.0, jax.random.key(0), 20)
    >>> run.steps, run.status.name, run.history["reward"].shape
    (20, 'OK', (20,))
    """

    params: Params
    state: Tree
    steps: Any
    status: Any
    history: dict[str, Any]
    iterate: Params
    outputs: dict[str, Output]

    def __repr__(self) -> str:
        if checks.is_traced(self) or not isinstance(self.steps, int | np.ndarray | jax.Array) or np.ndim(self.steps):
            return f"Run(steps={self.steps}, status={self.status}, history={list(self.history)})"
        last = {name: rows[-1] for name, rows in self.history.items() if len(rows) and np.ndim(rows) == 1}
        shown = [
            f"{name}={value:,}" if value.dtype.kind == "i" else f"{name}={value:.4g}" for name, value in last.items()
        ]
        return f"Run({', '.join([f'steps={self.steps:,}', f'status={Status(int(self.status)).name}', *shown])})"


class TrainingError(RuntimeError):
    """Trouble in the loop, such as a gradient that is not finite.

    Args:
        message: What went wrong, and at which step.
        run: The run up to the last good step, which the error keeps as `run`.

    >>> import jax, jax.numpy as jnp, optax, regrew as rg
    >>> method = optax.chain(rg.score_function(rg.finite_sum(lambda x, row: jnp.sqrt(x), [0.0]), 1), optax.sgd(1.0))
    >>> try:
    ...     rg.train(method, 1.0, jax.random.key(0), 10)
    ... except rg.TrainingError as error:
    ...     print(error.run.status.name, error.run.steps)
    NOT_FINITE 2
    """

    def __init__(self, message: str, run: Run) -> None:
        super().__init__(message)
        self.run = run

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.run)
