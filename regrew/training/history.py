"""Histories: a dict of arrays with one row for each step."""

from typing import Any

import jax
import numpy as np

from regrew.core.reports import Report
from regrew.core.types import Metrics


def first_rows(rows: Report, taken: int) -> Metrics:
    """Returns the rows that a chunk filled, as NumPy arrays with exact counts."""
    rows = jax.tree.map(lambda leaf: np.array(np.asarray(leaf)[:taken]), rows)
    return rows.metrics | {name: count.exact() for name, count in rows.counts.items()}


def length(history: Metrics) -> int:
    return len(history["samples"])


def joined(pieces: list[Metrics], numpy: Any = np) -> Metrics:
    """Joins histories. A metric that one of them lacks is NaN there."""
    pieces = [piece for piece in pieces if piece]
    examples = {name: column for piece in pieces for name, column in piece.items()}

    def column(piece: Metrics, name: str) -> Any:
        return piece[name] if name in piece else numpy.full((length(piece), *examples[name].shape[1:]), np.nan)

    return {name: numpy.concatenate([column(piece, name) for piece in pieces]) for name in examples}
