"""Ask and tell: a search whose scores come from outside the program, a batch at a time."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from regrew.core import checks
from regrew.core.types import Key, Tree
from regrew.estimators.evolution import evolution
from regrew.estimators.evolution.method import pending
from regrew.problems.black_box import BlackBox
from regrew.problems.host import host
from regrew.prox import Regularizer
from regrew.storage.folder import RUN, Folder
from regrew.storage.saves import CheckpointError, Path
from regrew.training.budget import Budget
from regrew.training.loop import Recipe
from regrew.training.run import Run
from regrew.training.trainer import Trainer


class Study:
    """Runs `rg.evolution` on a black box one step at a time: `ask` for points, score them anywhere, and `tell`.

    Each `tell` is one step of `rg.train`, so the points are those of an ordinary run with the same key. Like a run, it
    reads the problem once, when it starts. A study that is made again with the same arguments, in any process, goes
    on from its checkpoint and asks for the same points.

    Args:
        problem: An `rg.black_box`. Its score is not called, and may be None.
        key: The study's PRNG key.
        regularizer: G, or None.
        limit: A bound on the cost. If the problem has no `cost`, each point's is told with its score.
        batch_size: The points in each `ask`.
        checkpoint: A folder that every `tell` saves to.

    Attributes:
        run: The run so far. `problem.point(study.run.params)` is its best point.

    >>> import jax, regrew as rg
    >>> study = rg.Study(rg.black_box(None, {"dose": 1.0}, low=0, high=5), jax.random.key(0), batch_size=40)
    >>> study.ask()["dose"].shape
    (40,)
    """

    def __init__(
        self,
        problem: BlackBox,
        key: Key,
        regularizer: Regularizer | None = None,
        *,
        limit: Any = None,
        batch_size: int = 1,
        checkpoint: Path | None = None,
    ) -> None:
        if not hasattr(problem, "variables"):
            raise TypeError(f"problem must be made by rg.black_box; got {problem!r}")
        told: dict[str, np.ndarray] = {}
        self._told, self._needs_costs = told, limit is not None and problem.cost is None
        cost = host(lambda _: told["costs"]) if self._needs_costs else problem.cost
        listening = problem.replace(score=host(lambda _: told["scores"]), cost=cost)
        self._variables, self._size = problem.variables, checks.count("batch_size", batch_size)
        method = evolution(listening, regularizer, limit=limit, batch_size=self._size)
        self._trainer, self._start = Trainer(Recipe(method), checks.key(key)), problem.init(key)
        self._folder = None if checkpoint is None else Folder(checkpoint).path
        self.run: Run = self._resumed(self._saved_steps())

    def ask(self) -> Tree:
        """Returns the points to score next, as `rg.host` would get them: NumPy arrays with a row for each point."""
        return jax.device_get(jax.vmap(self._variables.point)(pending(self.run.state, self._size)))

    def tell(self, scores: Any, costs: Any = None) -> None:
        """Takes a step, and saves it.

        Args:
            scores: One for each point of `ask`, in that order; NaN or None for an evaluation that failed.
            costs: Likewise, if the study has a limit and its problem no `cost`.
        """
        if (costs is not None) != self._needs_costs:
            raise ValueError("tell takes costs if, and only if, the study has a limit and its problem has no cost")
        for name, given in ({"scores": scores} | ({"costs": costs} if self._needs_costs else {})).items():
            values = self._told[name] = checks.real(name, given).reshape(-1)
            if len(values) != self._size:
                raise ValueError(f"{name} must have one number for each of {self._size} points; got {len(values)}")
        if self._folder is None:
            self.run = self._trainer.run(self.run, Budget.of(1))
        elif self._saved_steps() != self.run.steps:
            raise CheckpointError(f"another study has written to {self._folder} since; make this one again, and ask")
        else:
            self.run = self._resumed(self.run.steps + 1)

    def _saved_steps(self) -> int:
        return 0 if self._folder is None else max(Folder(self._folder).saves(RUN), default=0)

    def _resumed(self, steps: int) -> Run:
        return self._trainer.run(self._start, Budget.of(steps), self._folder)
