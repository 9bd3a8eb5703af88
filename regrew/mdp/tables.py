"""Arrays, lists and pandas objects, read as checked tables of real numbers."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from regrew.core import checks
from regrew.core.labels import by_number, column_names, is_pandas
from regrew.core.reading import numbers, require_real
from regrew.core.rounding import require_kept

SUM_TOLERANCE = 1e-4


def as_table(name: str, value: Any) -> Any:
    """Returns an array of real numbers: NumPy unless it is traced, so that checking it compiles nothing.

    States and actions are numbers from 0, so a series or a frame is sorted by its labels, which must be those.
    """
    value = _by_label(name, value)
    table = jnp.asarray(value) if checks.is_traced(value) else numbers(name, value)
    require_real(name, table.dtype)
    return table


def require_shape(name: str, table: Any, shape: tuple[int, ...], layout: str) -> None:
    if table.shape != shape:
        raise ValueError(f"{name} must be {layout}, of shape {shape}; got shape {table.shape}")


def require_each(name: str, table: Any, holds: Callable[[Any], Any], expected: str) -> None:
    """Raises unless `holds` is true of every entry, naming the first that fails. A traced table passes."""
    if not checks.is_traced(table) and not (right := holds(table)).all():
        index = tuple(np.argwhere(~right)[0])
        raise ValueError(f"{name} must be {expected}; got {table[index]!s}{place(index)}")


def require_resolved(name: str, table: Any, dtype: Any) -> None:
    """Raises if rounding to `dtype` would move a finite entry by more than a thousandth of their spread."""
    if not checks.is_traced(table):
        require_kept(name, np.ravel(table), dtype, ids=False)


def distributions(name: str, table: Any) -> Any:
    """Checks that the last axis holds probabilities, and returns them scaled to sum to 1."""
    if checks.is_traced(table):
        return table
    require_each(name, table, lambda x: x >= 0, "non-negative probabilities")
    sums = table.sum(axis=-1, dtype=np.float64)
    require_sums(name, sums)
    return np.divide(table, sums[..., None], dtype=np.result_type(table, np.float32))


def require_sums(name: str, sums: np.ndarray, advice: str = "") -> None:
    if (wrong := np.abs(sums - 1) > SUM_TOLERANCE).any():
        index = tuple(np.argwhere(wrong)[0])
        raise ValueError(f"{name} must sum to 1; got a sum of {sums[index]:.6g}{place(index)}{advice}")


def place(index: tuple[Any, ...]) -> str:
    words = ", ".join(f"{axis} {at}" for axis, at in zip(("state", "action"), index, strict=False))
    return f" at {words}" if words else ""


def _by_label(name: str, value: Any) -> Any:
    """Returns `value` with its pandas objects as arrays."""
    if isinstance(value, list | tuple):
        return [part if isinstance(part, float | int) else _by_label(name, part) for part in value]
    if is_pandas(value):
        remedy = "Number the labels, or put every table in one order and call .to_numpy()"
        return numbers(name, by_number(name, value, remedy))
    if column_names(value) is not None:
        raise TypeError(f"{name} must be an array, or a pandas object to match by label; got {type(value).__name__}")
    return value
