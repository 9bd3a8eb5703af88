"""Data sets: rows as users hold them, checked once, and minibatches that cost what the batch costs."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from regrew.core import checks, devices
from regrew.core.arrays import frozen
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
    def of(data: Any, name: str = "data") -> "Rows":
        """Checks and copies a user's data. A frame becomes a dict of its columns; inside a pytree, a matrix."""
        if hasattr(data, "columns"):
            if len(set(data.columns)) < len(data.columns):
                raise ValueError(f"{name} has several columns of one name: {list(data.columns)}")
            data = {column: data[column] for column in data.columns}
        found, structure = jax.tree.flatten_with_path(data, is_leaf=_is_column)
        columns = {name + jax.tree_util.keystr(path): column for path, column in found}
        columns = {label: _column(label, column) for label, column in columns.items()}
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

    x, _ = jax.lax.scan(swap, x, (pivots[:-1], salts[:-1]), unroll=not devices.on_cpu())
    return partner(pivots[-1], x).astype(jnp.int32)


def _is_column(node: Any) -> bool:
    return is_number_list(node) or (isinstance(node, list) and all(item is None or np.isscalar(item) for item in node))


def _column(label: str, column: Any) -> Array:
    if checks.is_traced(column):
        return jnp.asarray(column)
    try:
        values = np.asarray(column)
        if values.dtype.kind in "US":
            raise ValueError("it holds text")
        values = values.astype(float) if values.dtype == object else values
    except (TypeError, ValueError) as error:
        raise ValueError(f"{label} must be numbers, in rows of one shape: {error}") from None
    if values.ndim == 0:
        raise ValueError(f"{label} must have one entry for each row; got the single value {column!r}")
    if values.dtype.kind in "mM":
        raise ValueError(f"{label} must be numbers; got {values.dtype}")
    if values.size:
        _require_representable(label, values)
    return column if isinstance(column, jax.Array) else frozen(values)


def _require_representable(label: str, values: np.ndarray) -> None:
    extremes = np.array([values.min(), values.max()])  # no temporary as large as the data
    if np.isnan(extremes).any():
        row = np.isnan(values.reshape(len(values), -1)).any(1).argmax()
        raise ValueError(f"{label} has NaN in row {row}")
    dtype = jax.dtypes.canonicalize_dtype(values.dtype)
    with np.errstate(over="ignore"):
        if dtype != values.dtype and not np.allclose(extremes.astype(dtype), extremes, rtol=1e-6):
            raise ValueError(f"{label} spans {extremes}, which {dtype} cannot hold; rescale it or enable x64")
