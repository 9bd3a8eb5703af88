"""Data sets: rows as users hold them, checked once, and minibatches that cost what the batch costs."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from regrew.core import checks, devices, labels, reading, rounding
from regrew.core.params import is_number_list
from regrew.core.parts import Part, static
from regrew.core.types import Array, Key, Tree
from regrew.problems.lanes import Lanes

_SHUFFLE_ROUNDS = 24


class Rows(Part):
    """A pytree of `columns` that each have `size` rows."""

    columns: Tree
    size: int = static()

    @staticmethod
    def of(data: Any, name: str = "data", *, floats: bool = False) -> Rows:
        """Checks and copies a user's data. A frame becomes a dict of its columns; inside a pytree, a matrix."""
        if (names := labels.column_names(data)) is not None:
            labels.require_unique(name, names)
            data = {column: data[column] for column in names}
        columns, structure = _flatten(name, data)
        columns = {label: as_column(label, part, floats=floats) for label, part in labels.aligned(columns).items()}
        lengths = {label: len(column) for label, column in columns.items()}
        if len(set(lengths.values())) > 1:
            listed = ", ".join(f"{label} has {length}" for label, length in lengths.items())
            raise ValueError(f"every column must have the same number of rows; {listed}")
        if not any(lengths.values()):
            raise ValueError(f"{next(iter(lengths), name)} is empty: it has no rows")
        return Rows(structure.unflatten(columns.values()), max(lengths.values()))

    def take(self, key: Key, lanes: Lanes) -> Tree:
        """Returns a row for each lane. No row comes twice before every row has come once."""
        if lanes.size == self.size and lanes.axis is None:
            return self.columns
        index = lanes.index() % self.size
        if lanes.size % self.size:
            index = shuffled(key, index, self.size)
        return jax.tree.map(lambda column: column.at[index].get(mode="promise_in_bounds"), self.columns)


def shuffled(key: Key, index: Array, size: int) -> Array:
    """Applies a random permutation of range(size) to `index`, without building it.

    This is the swap-or-not shuffle of Hoang, Morris and Rogaway. Each round pairs x with pivot − x and swaps
    a random half of the pairs. The last pivot is a rotation, which makes every row equally likely.
    """
    pivots, salts = jax.random.bits(key, (2, _SHUFFLE_ROUNDS + 1), jnp.uint32)
    pivots, x, n = pivots % np.uint32(size), index.astype(jnp.uint32), np.uint32(size)

    def partner(pivot: Array, x: Array) -> Array:
        return jnp.where(pivot >= x, pivot - x, pivot + n - x)

    def swap(x: Array, draws: tuple[Array, Array]) -> tuple[Array, None]:
        other = partner(draws[0], x)
        mixed = (jnp.maximum(x, other) ^ draws[1]) * np.uint32(0x9E3779B1)
        mixed = (mixed ^ (mixed >> 15)) * np.uint32(0x85EBCA6B)
        return jnp.where(mixed >> 31, other, x), None

    # Each kernel costs an accelerator a start, but LLVM's time is exponential in the rounds that one holds.
    x, _ = jax.lax.scan(swap, x, (pivots[:-1], salts[:-1]), unroll=1 if devices.on_cpu() else 6)
    return partner(pivots[-1], x).astype(jnp.int32)


def aligned(**arguments: Tree) -> list[Tree]:
    """Returns arguments that describe the same rows, with their series and frames in one order."""
    flat = [_flatten(name, data) for name, data in arguments.items()]
    ordered = labels.aligned({label: column for columns, _ in flat for label, column in columns.items()})
    return [structure.unflatten(ordered[label] for label in columns) for columns, structure in flat]


def as_column(name: str, column: Any, *, floats: bool = False) -> Array:
    """Checks and copies a vector, a matrix or a frame, with an entry for each row. Integers stay so unless `floats`."""
    if checks.is_traced(column):
        return checks.floating(column, name) if floats else checks.array(name, column)
    try:
        mixed = reading.mixed_columns(name, column)
        parts = mixed or {name: reading.numbers(name, column)}
    except TypeError as error:
        raise ValueError(str(error)) from None
    dtype = np.result_type(*{part.dtype for part in parts.values()})
    dtype = jax.dtypes.canonicalize_dtype(float if floats and dtype.kind in "biu" else dtype)
    names = None if mixed else labels.column_names(column)
    for label, part in parts.items():
        if part.ndim == 0:
            raise ValueError(f"{label} must have one entry for each row; got the single value {column!r}")
        _require_present(label, part, names)
        rounding.require_kept(label, part, dtype, names)
    if isinstance(column, jax.Array):
        return column if column.dtype == dtype else column.astype(dtype)
    # Always a copy: on a CPU, JAX may share an array's memory and see later writes.
    return jax.device_put(np.array(list(parts.values()), dtype).T if mixed else np.array(parts[name], dtype))


def entries(row: Any) -> dict[Any, Any]:
    """Returns the parts of a dict, tuple or list by key or position, and none of anything else."""
    return row if isinstance(row, dict) else dict(enumerate(row)) if isinstance(row, tuple | list) else {}


def with_entry(row: Any, place: Any, value: Tree) -> Tree:
    """Returns a dict, tuple or list with another value at one key or position."""
    changed = entries(row) | {place: value}
    return changed if isinstance(row, dict) else getattr(row, "_make", tuple)(changed.values())


def _flatten(name: str, data: Any) -> tuple[dict[str, Any], Any]:
    found, structure = jax.tree.flatten_with_path(data, is_leaf=_is_column)
    return {name + jax.tree_util.keystr(path): column for path, column in found}, structure


def _is_column(node: Any) -> bool:
    return is_number_list(node) or (isinstance(node, list) and all(item is None or np.isscalar(item) for item in node))


def _require_present(name: str, values: np.ndarray, columns: list[Any] | None) -> None:
    if values.size and values.dtype.kind not in "biu" and np.isnan(values.min()):
        row, *place = np.unravel_index(np.isnan(values).argmax(), values.shape)
        label = f"{name}[{columns[place[0]]!r}]" if columns else name
        raise ValueError(f"{label} has NaN in row {row}")
