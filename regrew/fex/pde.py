"""The parts of a differential equation's residuals: derivatives, and points of a box."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from regrew.core import checks, programs
from regrew.core.devices import broadcasting
from regrew.core.types import Array, Key
from regrew.fex.spaces import Formula

Function = Callable[[Array], Array]


def derivative(u: Function, *coordinates: int) -> Function:
    """Returns the partial derivative along each coordinate in turn: `derivative(u, 0, 0, 1)` is ∂³u/∂x₀²∂x₁.

    Args:
        u: A function from one point to a number.
        *coordinates: Those to differentiate along, counted from 0.

    Returns:
        A function of one point.

    >>> import regrew as rg
    >>> float(rg.fex.derivative(lambda x: x[0] ** 2 * x[1], 0, 1)([3, 5]))
    6.0
    """

    def partial(x: Array) -> Array:
        directions = np.eye(len(x), dtype=x.dtype)[_among(coordinates, len(x))]
        return functools.reduce(_along, directions, u)(x)

    return lambda x: programs.call(partial, checks.floating(x))


def laplacian(u: Function, coordinates: Sequence[int] | None = None) -> Function:
    """Returns x ↦ Σ ∂²u/∂xᵢ² over all coordinates, or the given ones. It forms no Hessian.

    For the u of a search it costs a few evaluations of u, whatever the dimension.

    Args:
        u: A function from one point to a number.
        coordinates: Those to sum over, or None for all.

    Returns:
        A function of one point.

    >>> import regrew as rg
    >>> float(rg.fex.laplacian(lambda x: (x**3).sum())([1, 2]))
    18.0
    """

    def total(x: Array) -> Array:
        among = np.isin(np.arange(len(x)), _among(range(len(x)) if coordinates is None else coordinates, len(x)))
        if isinstance(u, Formula):
            return u.laplacian(x, among)
        directions = np.eye(len(x), dtype=x.dtype)[among]
        return jax.vmap(lambda direction: _along(_along(u, direction), direction)(x))(directions).sum()

    return lambda x: programs.call(total, checks.floating(x))


def _along(u: Function, direction: Any) -> Function:
    return lambda x: jax.jvp(u, (x,), (direction,))[1]


def _among(coordinates: Sequence[int], dimension: int) -> np.ndarray:
    checks.require("coordinates", coordinates, lambda i: (-dimension <= i) & (i < dimension), f"below {dimension}")
    return np.array(coordinates, int) % dimension


@broadcasting
def interior(key: Key, points: int, dimension: int, low: Any = -1.0, high: Any = 1.0) -> Array:
    """Draws points uniformly inside a box.

    Args:
        key: A PRNG key.
        points: How many to draw.
        dimension: The number of coordinates.
        low: The box's lower bound: a number, or one for each coordinate.
        high: Its upper bound, likewise.

    Returns:
        An array of shape (points, dimension).

    >>> import jax, regrew as rg
    >>> rg.fex.interior(jax.random.key(0), 64, 2, low=[0, -1]).shape
    (64, 2)
    """
    low, high = _bounds(dimension, low, high)
    return jax.random.uniform(checks.key(key), (checks.count("points", points), len(low)), float, low, high)


@broadcasting
def boundary(key: Key, points: int, dimension: int, low: Any = -1.0, high: Any = 1.0) -> Array:
    """Draws points uniformly over a box's surface.

    Args:
        key: A PRNG key.
        points: How many to draw.
        dimension: The number of coordinates.
        low: The box's lower bound: a number, or one for each coordinate.
        high: Its upper bound, likewise.

    Returns:
        An array of shape (points, dimension).

    >>> import jax, regrew as rg
    >>> abs(rg.fex.boundary(jax.random.key(0), 3, 2)).max(1)
    Array([1., 1., 1.], dtype=float32)
    """
    (low, high), (face_key, key) = _bounds(dimension, low, high), jax.random.split(checks.key(key))
    x = interior(key, points, dimension, low, high)
    areas = np.repeat(1 / (high - low), 2)
    face = jax.random.choice(face_key, len(areas), (len(x), 1), p=areas / areas.sum())
    return jnp.where(face // 2 == np.arange(len(low)), jnp.where(face % 2, high, low), x)


def _bounds(dimension: int, low: Any, high: Any) -> tuple[np.ndarray, np.ndarray]:
    dimension = checks.count("dimension", dimension)
    for name, bound in (("low", low), ("high", high)):
        checks.require(name, bound, lambda x: x.shape in ((), (dimension,)), f"a number, or {dimension} of them")
    low, high = (np.broadcast_to(np.asarray(bound, float), dimension) for bound in (low, high))
    checks.positive("high − low", high - low)
    return low, high


def mean_error(values: Array, mean: Any) -> Array:
    """Returns how far the mean of `values` is from `mean`, beyond five of its standard errors.

    Use it as the residual of a given integral. The plain difference is not zero at the solution, and its
    Monte Carlo noise would pull the constants away.

    Args:
        values: A function's values at random points.
        mean: What their expectation should be.

    Returns:
        A number, which is 0 within the Monte Carlo error.

    >>> import jax.numpy as jnp, regrew as rg
    >>> float(rg.fex.mean_error(jnp.array([0.9, 1.1, 1.2]), 1.0))
    0.0
    """
    error, noise = values.mean() - mean, jax.lax.stop_gradient(5 * values.std() / values.size**0.5)
    return error - jnp.clip(error, -noise, noise)
