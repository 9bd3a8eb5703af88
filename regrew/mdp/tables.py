"""Arrays, lists and pandas objects, read as checked tables of real numbers."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from regrew.core import checks

SUM_TOLERANCE = 1e-4


def as_table(name: str, value: Any) -> Any:
    """Returns an array of real numbers: NumPy unless it is traced, so that checking it compiles nothing.

    States and actions are numbers from 0, so a series or a frame is sorted by its labels, which must be those.
    """
    value = _by_label(name, value)
    try:
        table = jnp.asarray(value) if checks.is_traced(value) else np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be a rectangular array: {error}") from None
    require_real(name, table.dtype)
    return table


def is_pandas(value: Any) -> bool:
    return hasattr(value, "iloc")


def pandas_values(name: str, value: Any) -> np.ndarray:
    """Returns the numbers in a series or a frame, in its own order. A missing one is NaN."""
    for dtype in value.dtypes if value.ndim == 2 else [value.dtype]:
        if dtype.kind not in "biuf":
            raise TypeError(f"{name} must be an array of real numbers; got a column of dtype {dtype}")
    table = value.to_numpy()
    return value.to_numpy(float, na_value=np.nan) if table.dtype == object else table


def require_real(name: str, dtype: Any) -> None:
    if np.dtype(dtype).kind not in "biu" and not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"{name} must be an array of real numbers; got dtype {dtype}")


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
    if checks.is_traced(table) or table.dtype == dtype:
        return
    exact = table[np.isfinite(table)].astype(np.float64)
    if not exact.any():
        return
    with np.errstate(over="ignore"):
        rounded = exact.astype(dtype)
    # XLA reads subnormal numbers as 0.
    error = np.abs(np.where(np.abs(rounded) < np.finfo(dtype).tiny, 0, rounded) - exact).max()
    size, spread = np.abs(exact).max(), np.ptp(exact)
    constant = spread <= 16 * np.finfo(np.float64).eps * size
    if error > 1e-3 * (size if constant else spread):
        raise ValueError(
            f"{name} would lose too many digits in {np.dtype(dtype)}: values from {exact.min()} to {exact.max()} "
            f"would move by up to {error:.3g}. Shift or rescale them, or use float64 with jax.enable_x64()"
        )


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
    """Returns `value` with its pandas objects as arrays. It refuses whatever else NumPy would misread."""
    if isinstance(value, list | tuple):
        return [part if isinstance(part, float | int) else _by_label(name, part) for part in value]
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array. Say what its hidden entries stand for, with .filled(value)")
    if is_pandas(value):
        for labels in value.axes:
            if set(labels) != set(range(len(labels))):
                raise ValueError(
                    f"{name} must be labelled by the numbers 0 to {len(labels) - 1}, in any order; got labels "
                    f"{labels[:5].tolist()}. Number the labels, or put every table in one order and call .to_numpy()"
                )
        return pandas_values(name, value)[np.ix_(*(np.argsort(labels.tolist()) for labels in value.axes))]
    if any(hasattr(type(value), labels) for labels in ("columns", "dims", "keys")):
        raise TypeError(f"{name} must be an array, or a pandas object to match by label; got {type(value).__name__}")
    return value
