"""Checks that numbers keep their meaning in a narrower dtype. They read a table a block of rows at a time."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

_BLOCK = 2**16  # entries, few enough to stay in the cache
_WIDER = "set JAX_ENABLE_X64=1 or use jax.enable_x64()"


def require_fits(name: str, array: np.ndarray, dtype: Any) -> None:
    """Raises if an integer would wrap around in `dtype`."""
    if np.dtype(dtype).kind in "iu" and array.size and not np.can_cast(array.dtype, dtype):
        low, high, limits = array.min(), array.max(), np.iinfo(dtype)
        if low < limits.min or high > limits.max:
            raise ValueError(
                f"{name} spans {low} to {high}, which {np.dtype(dtype)} cannot hold. Number ids from 0, as "
                f"pandas.factorize does, and make quantities floats; or {_WIDER}"
            )


def require_kept(
    name: str, table: np.ndarray, dtype: Any, columns: Sequence[Any] | None = None, *, ids: bool = True
) -> None:
    """Raises if a column would not survive in `dtype`. Each position after the first axis is a column.

    Rounding may move a finite entry by a thousandth of its column's spread, or of its size in a constant column.

    Args:
        name: What errors call the table.
        table: Real numbers.
        dtype: What they are about to become.
        columns: What errors call its columns.
        ids: Whether a column of whole numbers may be ids, which must stay distinct.
    """
    if not table.size or table.dtype == dtype or table.dtype == bool:
        return

    def column(index: Any) -> tuple[str, np.ndarray]:
        at = np.unravel_index(index, table.shape[1:]) if table.ndim > 1 else ()
        place = f"[{columns[index]!r}]" if columns else f"[:, {', '.join(map(str, at))}]" if at else ""
        return name + place, table[(slice(None), *at)]

    low, high = _extremes(table)
    size = np.maximum(-low, high)
    if np.dtype(dtype).kind in "iu":
        for index in np.flatnonzero(size > np.iinfo(dtype).max):
            require_fits(*column(index), dtype)
        return
    with np.errstate(over="ignore"):
        limits, spread = np.finfo(dtype), high - low
    allowed = 1e-3 * np.where(spread <= 16 * np.finfo(float).eps * size, size, spread)
    # The extremes bound the error, so that only the rare column near the limit is read again.
    bound = (size * limits.eps / 2).clip(size.clip(max=limits.tiny))
    bound[size > limits.max] = np.inf
    for index in np.flatnonzero(bound > allowed):
        label, entries = column(index)
        if (error := max(_error(block, dtype) for block in _blocks(entries))) > allowed[index]:
            raise ValueError(
                f"{label} would lose too many digits in {np.dtype(dtype)}: it spans {low[index]} to {high[index]}, "
                f"which {np.dtype(dtype)} cannot hold to better than {error:.3g}. Subtract an offset or rescale it; "
                f"or {_WIDER}"
            )
    large = size >= 2.0 ** (limits.nmant + 1)
    if table.dtype.kind == "f":  # beyond 2⁵³ every float is whole, whatever it measures
        large &= (size <= 2.0**53) & (low % 1 == 0) & (high % 1 == 0)
    for index in np.flatnonzero(large) if ids else ():
        _require_distinct(*column(index), dtype)


def _blocks(table: np.ndarray) -> Iterator[np.ndarray]:
    rows = max(1, _BLOCK * len(table) // table.size)
    return (table[start : start + rows] for start in range(0, len(table), rows))


def _extremes(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each column's least and greatest finite entry, or zeros if it has none."""
    width = table.size // len(table)
    low, high = np.full(width, np.inf), np.full(width, -np.inf)
    for part in _blocks(table):
        least, greatest = _finite_extremes(part.reshape(-1, width))
        low.clip(max=least, out=low)
        high.clip(min=greatest, out=high)
    empty = low > high
    low[empty] = high[empty] = 0
    return low, high


def _finite_extremes(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    rows = np.asarray(rows, float, order="F" if rows.shape[1] < 32 else "K")  # NumPy is slow along short rows
    least, greatest = rows.min(0), rows.max(0)
    if np.isfinite(least).all() and np.isfinite(greatest).all():
        return least, greatest
    finite = np.isfinite(rows)
    return rows.min(0, initial=np.inf, where=finite), rows.max(0, initial=-np.inf, where=finite)


def _error(entries: np.ndarray, dtype: Any) -> float:
    exact = entries[np.isfinite(entries)].astype(float)
    with np.errstate(over="ignore"):
        rounded = exact.astype(dtype)
    rounded[np.abs(rounded) < np.finfo(dtype).tiny] = 0  # XLA reads subnormal numbers as 0
    return np.abs(rounded - exact).max(initial=0)


def _require_distinct(name: str, column: np.ndarray, dtype: Any) -> None:
    """Raises if the column is of whole numbers, and two of them would round to one."""
    floats = column.dtype.kind == "f"
    if floats and any((np.floor(block) != block).any() for block in _blocks(column)):
        return
    if floats and all((block.astype(dtype) == block).all() for block in _blocks(column)):
        return
    seen, start = column[:0], 0
    while start < len(column):
        stop = start + max(_BLOCK, len(seen))  # growing steps, or merging would take quadratic time
        seen, start = np.union1d(seen, column[start:stop]), stop
        rounded = seen.astype(dtype)
        if len(merged := np.flatnonzero(rounded[1:] == rounded[:-1])):
            raise ValueError(
                f"{name} holds the integers {int(seen[merged[0]])} and {int(seen[merged[0] + 1])}, which are equal "
                f"in {np.dtype(dtype)}. Pass ids as a column of their own with an integer dtype, and round "
                f"quantities with .astype('{np.dtype(dtype)}'); or {_WIDER}"
            )
