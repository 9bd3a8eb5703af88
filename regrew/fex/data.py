"""The loss of a formula on a table of data."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from regrew.core import labels
from regrew.core.devices import contract
from regrew.core.types import Array, Key
from regrew.fex import trees
from regrew.fex.losses import Function, LeastSquares
from regrew.fex.trees import Node
from regrew.problems.data import Rows, aligned, as_column

_LONG_FIT = 4096  # rows, at most, until a formula's last fit
_DOUBLE = 1e-13  # what a fit in float64 can tell apart, and a little more than a spreadsheet's 15 digits lose
_RANGE = 1e100  # beyond which squares of the targets would leave float64


class Regression(LeastSquares):
    """Distinct rows in a fixed random order, in blocks. The last fifth is kept fresh. Fits are always in float64."""

    def __init__(self, x: np.ndarray, y: np.ndarray, weights: np.ndarray, columns: list[Any] | None) -> None:
        # A repeated row is one row with more weight, so it is never both fitted and held out.
        table, copies = np.unique(np.column_stack([x, y])[weights > 0], axis=0, return_inverse=True)
        weights = np.bincount(copies.ravel(), weights[weights > 0] / weights.max())
        x, y, shares = table[:, :-1], table[:, -1], weights / weights.sum()
        super().__init__(lambda u, _: np.sqrt(shares * len(y)) * (jax.vmap(u)(jnp.asarray(x)) - y))

        order = np.random.default_rng(0).permutation(len(y))
        fitted, fresh = np.split(order, [len(y) - len(y) // 5]) if len(y) >= 5 else (order, order)
        size = 128 if x.shape[1] <= 12 else 256 * math.ceil(x.shape[1] / 64)
        parts = [_in_blocks(rows, weights[rows], size) for rows in (fitted, fresh)]
        index, factors = map(np.concatenate, zip(*parts, strict=True))
        self.whole, self.fresh = range(len(parts[0][0])), range(len(parts[0][0]), len(index))
        self.fitted = self.whole[: max(_LONG_FIT // size, 4)]
        spare = np.arange(2 ** math.ceil(math.log2(len(index)))) % len(index)  # so that more tables share a program
        self.blocks = x[index[spare]], y[index[spare]], factors[spare]

        seen = fitted[: len(self.fitted) * size]
        self.inputs, self.outputs, self.columns = x[seen], y[seen], columns
        self._weights = weights[seen]
        self.extremes = np.stack([x.min(0), x.max(0)])
        self._rows = round(weights[seen].sum() ** 2 / np.square(weights[seen]).sum())
        self._precision = max(map(_rounding, table.T))

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float64)

    @property
    def precision(self) -> float:
        return self._precision

    def residuals(self, u: Function, key: Key, block: Any) -> Array:
        x, y, factors = (jnp.asarray(column)[block] for column in self.blocks)
        return factors * (jax.vmap(u)(x) - y)

    def observations(self, u: Function, key: Key) -> int:
        return self._rows

    def tails(self, tree: Node) -> float:
        """It is the errors' kurtosis over a normal's. Noise that grows with the target raises it."""
        assert self.inputs is not None
        with np.errstate(all="ignore"):
            squares = self._weights * (trees.values(tree, self.inputs) - self.outputs) ** 2
            kurtosis = np.mean((squares / squares.mean()) ** 2)
        return float(np.fmax(kurtosis * self._rows / len(squares) / 3, 1))

    def model(self, make: Callable[[Array], Function], constants: Array, key: Key, block: Any) -> tuple[Array, ...]:
        """Each residual has a point of its own, so one backward pass gives the whole Jacobian."""
        x, y, factors = (jnp.asarray(column)[block] for column in self.blocks)
        values, slopes = jax.vmap(lambda x: jax.value_and_grad(lambda constants: make(constants)(x))(constants))(x)
        errors, slopes = factors * (values - y), factors[:, None] * slopes
        return jnp.mean(errors**2), contract(errors, slopes) / len(y), contract(slopes.T, slopes) / len(y)


def _in_blocks(rows: np.ndarray, weights: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns (blocks, size) rows, and factors for their residuals. Rows that only fill a block count for nothing."""
    padded = -(-len(rows) // size) * size
    factors = np.sqrt(np.pad(weights, (0, padded - len(rows))) * padded / weights.sum())
    return np.resize(rows, padded).reshape(-1, size), factors.reshape(-1, size)


def _rounding(column: np.ndarray) -> float:
    """Tells by their last bits whether numbers have been through float32, whatever their dtype is now."""
    mantissas = np.frexp(column)[0]
    single = not (mantissas * 2**24 % 1).any() and (mantissas * 2**20 % 1).any()
    counts = not (column % 1).any() and np.abs(column).max() < 2**24
    return float(np.finfo(np.float32).eps) if single and not counts else _DOUBLE


def regression(x: Any, y: Any, weights: Any = None) -> Regression:
    """Returns the mean squared error of u(x) against y. A fifth of the rows is held out, for the reported loss.

    Args:
        x: (rows, dimension), or (rows,) for one coordinate. A frame's or a dict's columns name the coordinates.
        y: (rows,). Series and frames are matched by their index.
        weights: (rows,), such as 1 / σ² for known errors σ. A weight of 2 counts as a repeated row does.

    Returns:
        A loss for `search`, which can also be called as `loss(u, key)`.

    >>> import jax, regrew as rg
    >>> loss = rg.fex.regression([1, 2, 3, 4, 5], [2, 4, 6, 8, 13], weights=[1, 1, 1, 1, 2])
    >>> round(float(loss(lambda x: 2 * x[0], jax.random.key(0))), 3)
    3.0
    """
    names = list(x) if isinstance(x, Mapping) else labels.column_names(x)
    with jax.enable_x64():
        x, *others = aligned(x=x, y=y, **({} if weights is None else {"weights": weights}))
        inputs = Rows.of(x, "x", floats=True).columns
        inputs = np.asarray(inputs if names is None else np.column_stack([inputs[name] for name in names]), float)
        given = zip(("y", "weights"), others, strict=False)
        vectors = {name: np.asarray(as_column(name, column, floats=True), float) for name, column in given}
    inputs = inputs[:, None] if inputs.ndim == 1 else inputs
    for name, vector in vectors.items():
        if inputs.ndim != 2 or vector.shape not in ((len(inputs),), (len(inputs), 1)):
            raise ValueError(f"x must be (rows, dimension) and {name} (rows,); got {inputs.shape} and {vector.shape}")
    for name, values in {"x": inputs, **vectors}.items():
        if len(rows := np.nonzero(np.isinf(values))[0]):
            raise ValueError(f"{name} is infinite in row {rows[0]}")
        if any(size and not 1 / _RANGE < size < _RANGE for size in np.ravel(np.abs(values).max(0))):
            raise ValueError(f"the largest entry in a column of {name} must be between {1 / _RANGE:g} and {_RANGE:g}")
    weights = vectors.get("weights", np.ones(len(inputs))).ravel()
    if len(rows := np.flatnonzero(weights < 0)):
        raise ValueError(f"weights is negative in row {rows[0]}")
    if (count := np.count_nonzero(weights)) < 5:
        raise ValueError(f"regression needs at least 5 rows whose weight is not zero, to hold one out; got {count}")
    return Regression(inputs, vectors["y"].ravel(), weights, names)
