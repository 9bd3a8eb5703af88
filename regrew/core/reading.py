"""Lists, arrays, series and frames as NumPy arrays of real numbers. What NumPy would misread is refused."""

from numbers import Integral
from typing import Any

import jax.numpy as jnp
import numpy as np

from regrew.core.labels import column_names, is_pandas, require_unique


def numbers(name: str, value: Any) -> np.ndarray:
    """Returns the numbers in `value`, in its own order, and not always a copy. A missing one is NaN."""
    if value is None:
        raise TypeError(f"{name} must be numbers; got None")
    _require_visible(name, value)
    if (columns := mixed_columns(name, value)) is not None:
        return np.stack(list(columns.values()), -1)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be numbers, in rows of one shape: {error}") from None
    if array.dtype.kind in "OUST":
        array = _from_objects(name, np.where(value.isna(), np.nan, array) if hasattr(value, "isna") else array)
    require_real(name, array.dtype)
    return array


def mixed_columns(name: str, frame: Any) -> dict[str, np.ndarray] | None:
    """Returns a frame's columns, each in its own dtype. None if it is no frame, or one matrix of numbers already."""
    if not (names := column_names(frame)):
        return None
    dtype, *others = set(frame.dtypes) if is_pandas(frame) else [None]
    if not others and isinstance(dtype, np.dtype) and dtype.kind in "biuf":
        return None
    require_unique(name, names)
    return {(label := f"{name}[{column!r}]"): numbers(label, frame[column]) for column in names}


def require_real(name: str, dtype: Any) -> None:
    if np.dtype(dtype).kind not in "biuf" and not jnp.issubdtype(dtype, jnp.floating):
        advice = ". Hold the real and imaginary parts apart" if np.dtype(dtype).kind == "c" else ""
        raise TypeError(f"{name} must be an array of real numbers; got dtype {dtype}{advice}")


def _require_visible(name: str, value: Any) -> None:
    """Raises if `np.asarray` would drop a mask, or labels that regrew cannot match."""
    if isinstance(value, list | tuple):
        for part in value:
            if not isinstance(part, float | int):
                _require_visible(name, part)
    elif isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array. Say what its hidden entries stand for, with .filled(value)")
    elif not is_pandas(value) and (hasattr(type(value), "dims") or hasattr(type(value), "keys")):
        raise TypeError(f"{name} must be an array, or a pandas object to match by label; got {type(value).__name__}")


def _from_objects(name: str, array: np.ndarray) -> np.ndarray:
    """Looks at the entries' types first: `astype(float)` would parse text, and round large integers."""
    kinds = set(map(type, array.flat))
    if any(issubclass(kind, str | bytes) for kind in kinds):
        text = next(entry for entry in array.flat if isinstance(entry, str | bytes))
        raise TypeError(
            f"{name} must be numbers; it holds text, such as {str(text)!r}. Convert quantities with "
            "pandas.to_numeric, and categories with pandas.factorize or pandas.get_dummies"
        )
    for family, dtype in ((complex | np.complexfloating, complex), (np.datetime64 | np.timedelta64, "M8")):
        if any(issubclass(kind, family) for kind in kinds):
            require_real(name, np.dtype(dtype))
    try:
        if kinds <= {bool, np.bool_}:
            return array.astype(bool)
        return array.astype(np.int64 if all(issubclass(kind, Integral) for kind in kinds) else float)
    except (TypeError, ValueError, OverflowError) as error:
        raise TypeError(f"{name} must be numbers, in rows of one shape: {error}") from None
