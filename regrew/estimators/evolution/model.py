"""A model of the score from the latest evaluations: a quadratic, plus a smooth Gaussian process for what that misses.

It is fitted in the search's whitened coordinates, to several monotone transformations of the score at once. The one
that would have ranked the latest points best, each from the points before it, is kept.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from regrew.core import moments
from regrew.core.types import Array

_MOST_POINTS = 400
_RECENT = 16  # points on which the forecasts are judged
_LENGTH = 3.0  # of the Matérn kernel, in units of the data's radius
_QUADRATIC, _SPHERE = 0.01, 10.0  # prior variances: beside the Matérn kernel's, and beside the quadratic's
_NEWTON_STEPS = 3
_FARTHEST = 1e4  # in units of the data's radius; a point beyond says nothing, and its fourth power could overflow


def archive_size(variables: int) -> int:
    """Returns how many evaluations to remember: somewhat more than a quadratic has coefficients."""
    return min(math.ceil(1.3 * (variables + 1) * (variables + 2) / 2) + 20, _MOST_POINTS)


class Quadratic(NamedTuple):
    """Predicts a loss: it falls as the score rises."""

    inputs: Array  # (points, variables), divided by the radius
    coefficients: Array
    radius: Array
    best: Array  # the input of the least loss
    agreement: Array  # Kendall's τ between the latest points' scores and their forecasts

    def __call__(self, z: Array) -> Array:
        return _kernel(z / self.radius, self.inputs) @ self.coefficients


def fitted(z: Array, values: Array, known: Array) -> Quadratic:
    """Interpolates `values`, which are finite and have the newest last, at the rows of `z` that are `known`."""
    recent = (jnp.arange(len(z)) >= len(z) - _RECENT) & known
    lengths = jnp.linalg.norm(z, axis=1)
    radius = jnp.maximum(jnp.nanmedian(jnp.where(known, lengths, jnp.nan)), 1e-3)
    known &= lengths < _FARTHEST * radius
    inputs = jnp.where(known[:, None], z / radius, 0)
    kernel = jnp.where(known & known[:, None], _kernel(inputs, inputs), jnp.eye(len(z), dtype=z.dtype))
    jitter = 16 * math.sqrt(len(z)) * jnp.finfo(z.dtype).eps
    root = jnp.linalg.cholesky(kernel + jnp.diag(jitter * jnp.diagonal(kernel)))

    best = jnp.where(known, values, -jnp.inf).argmax()
    losses = jnp.where(known, values[best] - values, 0)
    losses /= moments.unit(jnp.nanmedian(jnp.where(known, losses, jnp.nan)))
    warped = jnp.column_stack([losses, losses**2, jnp.sqrt(losses + 0.01) - 0.1, jnp.log1p(losses)])
    innovations = solve_triangular(root, warped, lower=True)
    forecasts = warped - jnp.diagonal(root)[:, None] * innovations  # of each point from the older ones

    def signs(column: Array) -> Array:
        return jnp.sign(column[-_RECENT:, None] - column[-_RECENT:])

    pairs = recent[-_RECENT:] & recent[-_RECENT:, None]
    agreements = jax.vmap(lambda column: (pairs * signs(column) * signs(losses)).sum(), 1)(forecasts)
    agreements = jnp.nan_to_num(agreements / moments.unit((pairs * signs(losses) ** 2).sum()), nan=-1)
    chosen = agreements.argmax()
    coefficients = solve_triangular(root, innovations[:, chosen], lower=True, trans="T")
    sound = jnp.isfinite(coefficients).all()
    agreement = jnp.where(sound, agreements[chosen], -1)
    return Quadratic(inputs, jnp.where(sound, coefficients, 0), radius, inputs[best], agreement)


def minimum(model: Quadratic, reach: float) -> tuple[Array, Array]:
    """Returns where damped Newton steps of at most `reach` lead from the best point, and the shape there.

    The shape is the logarithm of the Hessian, less its mean eigenvalue: 0 where the level sets are spheres.
    """
    dampings = jnp.array([0, *(4.0**power for power in range(-3, 5))], model.inputs.dtype)[:, None]

    def newton(z: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        gradient, hessian = _derivatives(model, z / model.radius)
        curvatures, axes = jnp.linalg.eigh(hessian)
        slopes = gradient @ axes
        steps = slopes / moments.unit(jnp.abs(curvatures) + dampings * jnp.linalg.norm(slopes)) @ axes.T * model.radius
        steps *= jnp.minimum(1, reach / moments.unit(jnp.linalg.norm(steps, axis=1, keepdims=True)))
        trials = jnp.vstack([z, z - steps])
        return trials[jnp.nanargmin(model(trials))], (curvatures, axes)

    z, (curvatures, axes) = jax.lax.scan(newton, model.best * model.radius, length=_NEWTON_STEPS)
    logs = jnp.log(jnp.maximum(curvatures[-1] / moments.unit(jnp.abs(curvatures[-1]).mean()), 1e-2))
    return z, jnp.nan_to_num((axes[-1] * (logs - logs.mean())) @ axes[-1].T)


def _kernel(first: Array, second: Array) -> Array:
    """Matérn 5/2, plus any quadratic, plus a sphere: the shape that the search expects of the score."""
    products, squares = first @ second.T, ((first**2).sum(1)[:, None], (second**2).sum(1))
    r = jnp.sqrt(5 * jnp.maximum(squares[0] + squares[1] - 2 * products, 0)) / _LENGTH
    sphere = 1 + products + squares[0] * squares[1]
    return (1 + r + r**2 / 3) * jnp.exp(-r) + _QUADRATIC * ((1 + products) ** 2 + _SPHERE * sphere)


def _derivatives(model: Quadratic, point: Array) -> tuple[Array, Array]:
    """Returns the model's gradient and Hessian. Autodiff would divide by the distance, which is 0 at a data point."""
    inputs, weights, offsets = model.inputs, model.coefficients, point - model.inputs
    r, scale = math.sqrt(5) * jnp.linalg.norm(offsets, axis=1) / _LENGTH, 5 / _LENGTH**2
    slopes = -scale / 3 * weights * (1 + r) * jnp.exp(-r)
    sphere = 2 * _QUADRATIC * _SPHERE * weights @ (inputs**2).sum(1)
    gradient = slopes @ offsets + _QUADRATIC * (weights * (2 + 2 * inputs @ point + _SPHERE)) @ inputs + sphere * point
    hessian = (scale**2 / 3 * weights * jnp.exp(-r) * offsets.T) @ offsets
    hessian += 2 * _QUADRATIC * (weights * inputs.T) @ inputs
    return gradient, hessian + (slopes.sum() + sphere) * jnp.eye(len(point), dtype=point.dtype)
