"""Differential equations with known solutions, for the formula search's tests and benchmark."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import regrew as rg
from regrew.fex import boundary, derivative, interior, laplacian, mean_error

POINTS = 128


class Equation(NamedTuple):
    residuals: Callable
    solution: Callable
    dimension: int
    low: object = -1.0
    options: object = None

    def error(self, u):
        """The relative L2 error on fresh points, against the solution in float64."""
        x = np.random.default_rng(0).uniform(self.low, 1, (2000, self.dimension)).astype(np.float32)
        found = np.asarray(jax.vmap(u)(x), float)
        with jax.enable_x64():
            true = np.asarray(jax.vmap(self.solution)(x.astype(float)))
        return float(np.linalg.norm(found - true) / np.linalg.norm(true))

    def search(self, seed, **options):
        options |= self.options or {}
        return rg.fex.search(rg.fex.least_squares(self.residuals), self.dimension, jax.random.key(seed), **options)


def dirichlet(equation, solution, d):
    def residuals(u, key):
        inside, edge = jax.random.split(key)
        x, y = interior(inside, POINTS, d), boundary(edge, POINTS, d)
        return jax.vmap(lambda x: equation(u, x))(x), 10 * jax.vmap(lambda y: u(y) - solution(y))(y)

    return Equation(residuals, solution, d)


def evolution(equation, solution, d):
    """Time is coordinate 0, and u is given at t = 0."""
    low = np.array([0] + [-1] * d)

    def residuals(u, key):
        x, y = (interior(key, POINTS, d + 1, low) for key in jax.random.split(key))
        return jax.vmap(lambda x: equation(u, x))(x), 10 * jax.vmap(lambda y: u(y) - solution(y))(y.at[:, 0].set(0))

    return Equation(residuals, solution, d + 1, low)


def poisson(d, laplacian=laplacian):
    return dirichlet(lambda u, x: d - laplacian(u)(x), lambda x: x @ x / 2, d)


def conservation(d):
    def equation(u, x):
        slopes = jax.grad(u)(x)
        return np.pi * d / 4 * slopes[0] - slopes[1:].sum()

    return evolution(equation, lambda x: jnp.sin(x[0] + np.pi / 4 * x[1:].sum()), d)


def schrodinger(d, laplacian=laplacian):
    nodes, weights = np.polynomial.legendre.leggauss(40)
    mean = float((weights @ np.exp(np.cos(nodes) / d) / 2) ** d / 3)

    def residuals(u, key):
        x = interior(key, POINTS, d)
        potential = -jnp.exp(2 * jnp.cos(x).mean(1)) / 9 + (jnp.sin(x) ** 2 / d**2 - jnp.cos(x) / d).sum(1)
        values = jax.vmap(u)(x)
        return values**3 + potential * values - jax.vmap(laplacian(u))(x), 10 * mean_error(values, mean)

    return Equation(residuals, lambda x: jnp.exp(jnp.cos(x).mean()) / 3, d)


def helmholtz(d):
    k = np.linspace(0.2, 1, d) * (-1) ** np.arange(d)
    return dirichlet(lambda u, x: laplacian(u)(x) + k @ k * u(x), lambda x: 2 * jnp.cos(k @ x + 0.5), d)


def heat(d):
    def equation(u, x):
        return derivative(u, 0)(x) - laplacian(u, range(1, d + 1))(x)

    return evolution(equation, lambda x: jnp.exp(-x[0]) * jnp.sin(x[1:]).sum(), d)


def gaussian_well(d):
    def equation(u, x):
        return laplacian(u)(x) - (4 * (x @ x) / d**2 - 2) * u(x)

    return dirichlet(equation, lambda x: jnp.exp(-(x @ x) / d), d)


def burgers(d):
    """A front that travels along the diagonal of u_t + u Σ u_i / d = Δu / d; it needs the operator tanh."""

    def equation(u, x):
        slopes = jax.grad(u)(x)
        return slopes[0] + u(x) * slopes[1:].mean() - laplacian(u, range(1, d + 1))(x) / d

    return evolution(equation, lambda x: 1 - jnp.tanh((x[1:].sum() - x[0]) / 2), d)._replace(
        options={"unary": (*rg.fex.UNARY, "tanh")}
    )


def wave(d):
    """A standing wave, with time as coordinate 0 and u given on the whole surface."""

    def equation(u, x):
        return derivative(u, 0, 0)(x) - laplacian(u, range(1, d + 1))(x)

    return dirichlet(equation, lambda x: jnp.cos(x[0]) * (np.arange(1, d + 1) / d @ jnp.sin(x[1:])), d + 1)


def reaction(d):
    """Δu = u² + f, for a quartic solution."""

    def solution(x):
        return (1 + x @ x / d) ** 2

    def equation(u, x):
        return laplacian(u)(x) - u(x) ** 2 - (4 + (4 / d + 8 / d**2) * (x @ x) - solution(x) ** 2)

    return dirichlet(equation, solution, d)
