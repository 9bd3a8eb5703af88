"""What a formula is judged by. A loss is a mean over numbered blocks of points."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from regrew.core import checks
from regrew.core.closures import hoist
from regrew.core.devices import contract, full_precision
from regrew.core.types import Array, Key
from regrew.fex.trees import Node

Function = Callable[[Array], Array]
_CHUNK = 2**21  # entries of the largest array of tangents


class Loss:
    """Any `loss(u, key) -> scalar`.

    Attributes:
        fitted: The blocks that a long fit uses. A short one uses the first.
        whole: Those that the last fit of a result uses.
        fresh: The blocks that no fit sees.
        inputs: Typical points, (rows, dimension), where they are known.
        extremes: The least and the greatest of each coordinate over all points, likewise.
        outputs: The values that u should have at `inputs`.
        columns: The labels of the coordinates' columns, where they have some.
    """

    fitted, whole, fresh = range(4), range(4), range(4, 12)
    inputs: np.ndarray | None = None
    extremes: np.ndarray | None = None
    outputs: np.ndarray | None = None
    columns: list[Any] | None = None

    def __init__(self, function: Callable[[Function, Key], Any]) -> None:
        if not callable(function):
            raise TypeError(f"the loss must be a function of (u, key); got {function!r}")
        self.function = function

    @property
    def dtype(self) -> np.dtype:
        """That of the fits."""
        return np.dtype(jnp.result_type(float))

    @property
    def precision(self) -> float:
        """The relative error that rounding alone explains."""
        return float(np.finfo(self.dtype).eps)

    @full_precision()
    def __call__(self, u: Function, key: Key) -> Array:
        return checks.scalar("loss", self.function(u, key))

    def value(self, u: Function, key: Key, block: Any) -> Array:
        return self(u, jax.random.fold_in(key, block))

    def observations(self, u: Function, key: Key) -> int:
        """Returns how many numbers a long fit rests on, which sets the price of a constant."""
        return 10**7  # a bare loss may hold any offset, so its size says nothing of its noise

    def tails(self, tree: Node) -> float:
        """Returns how many times fewer observations a formula's loss really rests on, since a few errors are large."""
        return 1.0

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
    """Returns the loss mean(r²), which `search` fits by Gauss-Newton steps: far faster than any other loss.

    Args:
        residuals: `(u, key) -> r`, a vector or a tuple of vectors and scalars. Draw its points from `key`.

    Returns:
        A loss for `search`, which can also be called as `loss(u, key)`.

    >>> import jax, regrew as rg
    >>> loss = rg.fex.least_squares(lambda u, key: jax.vmap(u)(rg.fex.interior(key, 64, 2)) - 3)
    >>> float(loss(lambda x: 1.0, jax.random.key(0)))
    4.0
    """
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
