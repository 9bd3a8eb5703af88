"""How a method tells the loop what happened: a `Report` anywhere in its state."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from regrew.core.types import Array, Metrics, Params, Tree


class Status(enum.IntEnum):
    """Why a run ended. From `NOT_FINITE` on it is trouble, and the step that met it is discarded.

    Its `message` says what happened in a sentence.

    >>> import regrew as rg
    >>> rg.Status(3).name
    'NOT_FINITE'
    """

    OK = 0
    STOPPED = 1
    INTERRUPTED = 2
    NOT_FINITE = 3
    HOST_ERROR = 4
    UNSOLVED = 5
    DIVERGING = 6
    NEGATIVE_LOSS = 7

    @property
    def message(self) -> str:
        return _MESSAGES[self]


_MESSAGES = {
    Status.OK: "it took every step",
    Status.STOPPED: "`until` was met",
    Status.INTERRUPTED: "it was interrupted",
    Status.NOT_FINITE: "the reward, the gradient or the parameters became NaN or infinite. "
    "Lower the learning rate, or check the reward and the log-probability",
    Status.HOST_ERROR: "a Python function called from the loop failed",
    Status.UNSOLVED: "the loss on a batch has no minimum that Newton's method could find. It must be smooth and "
    "bounded below; otherwise use rg.performative.proximal_gradient",
    Status.DIVERGING: "repeated risk minimization diverges or cycles, since the data responds too strongly. "
    "rg.performative.proximal_gradient with a small learning rate can still reach the stable point",
    Status.NEGATIVE_LOSS: "a sample's loss was negative, and clipped_gradient needs one that never is. Subtract "
    "a lower bound from the loss, or use rg.performative.proximal_gradient",
}


class Count(NamedTuple):
    """A running total, exact up to 2⁶⁴ without x64: two 32-bit words.

    Attributes:
        words: The two words.

    >>> import regrew as rg
    >>> int(rg.extend.Count.of(2**31 - 1).plus(rg.extend.Count.of(2**31 - 1)).exact())
    4294967294
    """

    words: Array  # (2,) uint32: high, low

    @staticmethod
    def of(amount: Any = 0) -> Count:
        """Returns the count of a Python int, or of an integer array below 2³²."""
        if isinstance(amount, int):
            return Count(jnp.where(jnp.arange(2) == 0, *map(np.uint32, divmod(amount, 2**32))))
        return Count(jnp.asarray(amount).astype(jnp.uint32) * jnp.arange(2, dtype=jnp.uint32))

    def plus(self, other: Count) -> Count:
        words = self.words + other.words
        carry = (words[1] < self.words[1]).astype(jnp.uint32)
        return Count(words + carry * (jnp.arange(2) == 0))

    def minus(self, other: Count) -> Count:
        borrow = (self.words[1] < other.words[1]).astype(jnp.uint32)
        return Count(self.words - other.words - borrow * (jnp.arange(2) == 0))

    def approximate(self) -> Array:
        words = self.words.astype(float)
        return words[..., 0] * 2.0**32 + words[..., 1]

    def exact(self) -> np.ndarray:
        words = np.asarray(self.words, np.int64)
        return (words[..., 0] << 32) + words[..., 1]


class Report(NamedTuple):
    """What a method says about its last update. Like all state, it keeps its shapes from `init` on.

    Attributes:
        metrics: Values of this step, for the history.
        counts: Running totals, such as "samples". Those of several reports add.
        status: A `Status` as an int32 array, or None from a method that meets no trouble of its own.
        solution: The point to report, where that is not the parameters.
        statistics: New values for `PolicyParams.statistics`.

    >>> import regrew as rg
    >>> rg.extend.Report().with_metrics(entropy=0.5).metrics
    {'entropy': 0.5}
    """

    metrics: Metrics = {}  # noqa: RUF012
    counts: dict[str, Count] = {}  # noqa: RUF012
    status: Array | None = None
    solution: Params = None
    statistics: Tree = None

    def after(self, earlier: Report) -> Report:
        """Returns this report with the earlier one's counts added in."""
        counts = dict(earlier.counts)
        for name, count in self.counts.items():
            counts[name] = counts[name].plus(count) if name in counts else count
        return self._replace(counts=counts)

    def flat(self) -> Metrics:
        """Returns the metrics, with the counts as floats."""
        return self.metrics | {name: count.approximate() for name, count in self.counts.items()}

    def with_metrics(self, **metrics: Array) -> Report:
        return self._replace(metrics=self.metrics | metrics)


def find(kind: Any, state: Tree) -> list[Any]:
    """Returns the outermost nodes of a type in a state, in the chain's order."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def replaced(kind: Any, change: Callable[[Any], Any], state: Tree) -> Tree:
    """Returns a state with `change` of each outermost node of a type."""

    def is_kind(node: Any) -> bool:
        return isinstance(node, kind)

    return jax.tree.map(lambda node: change(node) if is_kind(node) else node, state, is_leaf=is_kind)


def counting_from(history: Metrics, state: Tree) -> Tree:
    """Returns a fresh state whose running totals go on from a history's."""
    totals = {name: rows[-1] for name, rows in history.items() if len(rows)}

    def continued(node: Report) -> Report:
        names = totals.keys() & node.counts.keys()
        return node.after(Report(counts={name: Count.of(int(totals.pop(name))) for name in names})) if names else node

    return replaced(Report, continued, state)


def merged(state: Tree) -> Report:
    """Merges a state's reports. Counts add, as do rewards; any other repeated metric gets a number."""
    total = Report()
    for position, report in enumerate(find(Report, state), 1):
        metrics = dict(total.metrics)
        for name, value in report.metrics.items():
            if name == "reward" and name in metrics:
                metrics[name] = metrics[name] + value
            else:
                metrics[f"{name}_{position}" if name in metrics else name] = value
        statuses = [status for status in (total.status, report.status) if status is not None]
        total = Report(
            metrics,
            report.after(total).counts,
            jnp.max(jnp.stack(statuses)) if statuses else None,
            total.solution if report.solution is None else report.solution,
            total.statistics if report.statistics is None else report.statistics,
        )
    return total
