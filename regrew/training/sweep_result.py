"""What a sweep returns."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import numpy as np

from regrew.core import checks
from regrew.core.reports import Status
from regrew.training.run import Run


@dataclasses.dataclass(frozen=True, repr=False)
class Sweep:
    """The runs of a sweep.

    Attributes:
        runs: One `Run` of NumPy arrays, whose first axis is the members.
        labels: Each member's hyperparameters and "seed", by name. Seeds vary fastest.

    >>> import jax, optax, regrew as rg
    >>> estimator = rg.score_function(rg.finite_sum(lambda x, row: (x - row) ** 2, [1.0, 3.0]), 2)
    >>> method = lambda rate: optax.chain(estimator, optax.sgd(rate))
    >>> found = rg.sweep(method, 0.0, jax.random.key(0), 1, grid={"rate": [0.25, 0.5]})
    >>> found.runs.params, found.select(rate=0.5).runs.params
    (array([1., 2.], dtype=float32), array([2.], dtype=float32))
    """

    runs: Run
    labels: dict[str, np.ndarray]

    def __len__(self) -> int:
        return len(self.labels["seed"])

    def __getitem__(self, member: int) -> Run:
        run = jax.tree.map(lambda leaf: leaf[member], self.runs)
        history = {name: rows[: int(run.steps)] for name, rows in run.history.items()}
        return dataclasses.replace(run, steps=int(run.steps), status=Status(int(run.status)), history=history)

    def select(self, **labels: Any) -> Sweep:
        """Returns the members that have these labels."""
        chosen = np.ones(len(self), bool)
        for name, value in labels.items():
            checks.one_of("a label", name, list(self.labels))
            checks.one_of(name, value, np.unique(self.labels[name]).tolist())
            chosen &= self.labels[name] == value
        return Sweep(*jax.tree.map(lambda leaf: leaf[chosen], (self.runs, self.labels)))

    def table(self) -> dict[str, np.ndarray]:
        """Returns one row for each member, for `pandas.DataFrame`: labels, steps, status and last metrics."""
        last = {name: rows[:, -1] for name, rows in self.runs.history.items() if rows.ndim == 2}
        statuses = np.array([Status(code).name for code in self.runs.status])
        return self.labels | {"steps": self.runs.steps, "status": statuses} | last

    def __repr__(self) -> str:
        grid = " × ".join(f"{len(np.unique(values))} {name}" for name, values in self.labels.items())
        return f"Sweep({len(self)} runs of {grid}; {np.sum(self.runs.status >= Status.NOT_FINITE)} failed)"
