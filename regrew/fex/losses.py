"""What a formula is judged by. A loss is a mean over numbered blocks of points."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from regrew.core import checks, labels
from regrew.core.closures import hoist
from regrew.core.devices import contract, full_precision
from regrew.core.types import Array, Key
from regrew.problems.data import Rows, aligned, as_column

Function = Callable[[Array], Array]
_BLOCK = 256  # rows of a regression
_CHUNK = 2**21  # entries of the largest array of tangents


class Loss:
    """Any `loss(u, key) -> scalar`.

    Attributes:
        fitted: The blocks that a long fit uses. A short one uses the first.
        fresh: The blocks that no fit sees.
        inputs: Typical points, (rows, dimension), where they are known.
        outputs: The mean and the spread of u's typical values.
        columns: The labels of the coordinates' columns, where they have some.
    """

    fitted, fresh = range(4), range(4, 12)
    inputs: np.ndarray | None = None
    outputs = (0.0, 1.0)
    columns: list[Any] | None = None

    def __init__(self, function: Callable[[Function, Key], Any]) -> None:
        if not callable(function):
            raise TypeError(f"the loss must be a function of (u, key); got {function!r}")
        self.function = function

    @full_precision()
    def __call__(self, u: Function, key: Key) -> Array:
        return checks.scalar("loss", self.function(u, key))

    def value(self, u: Function, key: Key, block: Any) -> Array:
        return self(u, jax.random.fold_in(key, block))

    def observations(self, u: Function, key: Key) -> int:
        """Returns how many numbers a long fit rests on, which sets the price of a constant."""
        return 10**7  # a bare loss may hold any offset, so its size says nothing of its noise

    def model(self, make: Callable[[Array], Function], constants: Array, key: Key, block: Any) -> tuple[Array, ...]:
        """Returns the loss of `make(constants)`, half its gradient, and half its Hessian or a stand-in."""
        both = jax.value_and_grad(lambda constants: self.value(make(constants), key, block))
        gradient, hessian, value = _linearized(lambda constants: both(constants)[::-1], constants)
        return value, gradient / 2, hessian / 2

    def positive(self, curvature: Array) -> Array:
        """Turns the directions of negative curvature around, so that a step goes downhill along them."""
        unit = jnp.sqrt(jnp.abs(jnp.diag(curvature)))
        unit = jnp.where(unit > 0, unit, 1)
        values, vectors = jnp.linalg.eigh(jnp.nan_to_num(curvature / unit / unit[:, None], posinf=0, neginf=0))
        vectors *= unit[:, None]
        return contract(vectors * jnp.abs(values), vectors.T)


class LeastSquares(Loss):
    """The mean square of residuals, whose Jacobian gives the Gauss-Newton curvature."""

    @full_precision()
    def __call__(self, u: Function, key: Key) -> Array:
        return jnp.mean(_vector(self.function(u, key)) ** 2)

    def residuals(self, u: Function, key: Key, block: Any) -> Array:
        return _vector(self.function(u, jax.random.fold_in(key, block)))

    def value(self, u: Function, key: Key, block: Any) -> Array:
        return jnp.mean(self.residuals(u, key, block) ** 2)

    def observations(self, u: Function, key: Key) -> int:
        first, second = jax.jit(jax.vmap(lambda block: self.residuals(u, key, block)))(np.arange(2))
        return first.size * (1 if np.array_equal(first, second, equal_nan=True) else len(self.fitted))

    def model(self, make: Callable[[Array], Function], constants: Array, key: Key, block: Any) -> tuple[Array, ...]:
        errors, rows, _ = _linearized(lambda constants: (self.residuals(make(constants), key, block), ()), constants)
        return jnp.mean(errors**2), contract(rows, errors) / errors.size, contract(rows, rows.T) / errors.size

    def positive(self, curvature: Array) -> Array:
        return curvature


def least_squares(residuals: Callable[[Function, Key], Any]) -> LeastSquares:
    """Returns the loss mean(r²) for `residuals(u, key) -> r`: a vector, or a tuple of vectors and scalars."""
    return LeastSquares(residuals)


def _vector(residuals: Any) -> Array:
    parts = [checks.floating(part, "the result of residuals") for part in jax.tree.leaves(residuals)]
    if not sum(part.size for part in parts):
        raise ValueError(f"residuals must return a vector with at least one entry; got {residuals!r}")
    for part in parts:
        if part.ndim > 1 and part.size != max(part.shape):
            raise ValueError(
                f"residuals must return vectors; got shape {part.shape}. Subtracting a column from a vector gives "
                "such a matrix; if it is meant, ravel it"
            )
    return jnp.concatenate([part.ravel() for part in parts])


def _linearized(function: Callable[[Array], tuple[Array, Any]], point: Array) -> tuple[Array, Array, Any]:
    """Returns a value, its transposed Jacobian and the extras. Large tangents go a few at a time."""
    value, along, extras = jax.linearize(function, point, has_aux=True)
    largest = max([point.itemsize, *hoist(along, point).trace.sizes()]) // point.itemsize
    chunks = min(-(-point.size * largest // _CHUNK), point.size)
    basis = jnp.eye(chunks * -(-point.size // chunks), point.size, dtype=point.dtype)
    if chunks == 1:
        return value, jax.vmap(along)(basis), extras
    rows = jax.lax.map(jax.vmap(along), basis.reshape(chunks, -1, point.size))
    return value, jax.lax.collapse(rows, 0, 2)[: point.size], extras


class Regression(LeastSquares):
    """Rows in a fixed random order, in blocks. The last fifth is kept fresh."""

    def __init__(self, x: np.ndarray, y: np.ndarray) -> None:
        super().__init__(lambda u, _: jax.vmap(u)(jnp.asarray(x)) - y)
        order = np.random.default_rng(0).permutation(len(y))
        parts = np.split(order, [len(y) - len(y) // 5])
        self.rows = len(parts[0])
        size = -(-self.rows // -(-self.rows // _BLOCK))
        counts = [-(-len(part) // size) for part in parts]
        self.fitted, self.fresh = range(counts[0]), range(counts[0], sum(counts))
        index = np.concatenate([np.resize(part, count * size) for part, count in zip(parts, counts, strict=True)])
        weights = [  # rows that only fill a block count for nothing
            (np.arange(count * size) < len(part)) * np.sqrt(count * size / len(part))
            for part, count in zip(parts, counts, strict=True)
        ]
        columns = x[index], y[index], np.concatenate(weights)
        self.blocks = [jnp.asarray(column.reshape(-1, size, *column.shape[1:]), float) for column in columns]
        self.inputs, self.outputs = x[parts[0][:size]], (float(y.mean()), float(y.std()))

    def residuals(self, u: Function, key: Key, block: Any) -> Array:
        x, y, weights = (column[block] for column in self.blocks)
        return weights * (jax.vmap(u)(jnp.asarray(x)) - y)

    def observations(self, u: Function, key: Key) -> int:
        return self.rows


def regression(x: Any, y: Any) -> LeastSquares:
    """Returns the mean squared error of u(x) against y. A fifth of the rows is held out, for the reported loss.

    Args:
        x: (rows, dimension), or (rows,) for one coordinate. A frame's or a dict's columns name the coordinates.
        y: (rows,). Series and frames are matched by their index.
    """
    names = list(x) if isinstance(x, Mapping) else labels.column_names(x)
    x, y = aligned(x=x, y=y)
    inputs, outputs = Rows.of(x, "x", floats=True).columns, as_column("y", y, floats=True)
    inputs = np.asarray(inputs if names is None else np.column_stack([inputs[name] for name in names]), float)
    inputs, outputs = inputs[:, None] if inputs.ndim == 1 else inputs, np.asarray(outputs, float)
    if inputs.ndim != 2 or outputs.shape not in ((len(inputs),), (len(inputs), 1)):
        raise ValueError(f"x must be (rows, dimension) and y (rows,); got {inputs.shape} and {outputs.shape}")
    if len(inputs) < 5:
        raise ValueError(f"regression needs at least 5 rows, to hold one out; got {len(inputs)}")
    for name, values in (("x", inputs), ("y", outputs)):
        if len(rows := np.nonzero(np.isinf(values))[0]):
            raise ValueError(f"{name} is infinite in row {rows[0]}")
    loss = Regression(inputs, outputs.ravel())
    loss.columns = names
    return loss
