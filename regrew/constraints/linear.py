"""Symmetric linear systems that are given by their products with vectors."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from regrew.core.types import Array, Scalar

Operator = Callable[[Array], Array]

_DENSE_UP_TO = 256


def dot(first: Array, second: Array) -> Array:
    """Returns products summed over the last axis. Unlike `@` this fuses, and keeps its precision on a GPU."""
    return jnp.sum(first * second, axis=-1)


class _Conjugate(NamedTuple):
    solution: Array
    residual: Array
    direction: Array
    norm: Array  # the residual's square, in the preconditioner's metric
    interior: Array
    steps: Array


def truncated_cg(
    matrix: Operator, target: Array, diagonal: Scalar, radius: Array, tolerance: Scalar, max_steps: int
) -> tuple[Array, Array, Array]:
    """Lowers ½wᵀAw − bᵀw within ‖w‖∞ ≤ radius, by conjugate gradients with Steihaug's exits.

    A direction that leaves the region or has no positive curvature is followed to the boundary. Returns w,
    whether it is inside the region, and the number of products taken.
    """
    first = dot(target, target / diagonal)

    def unfinished(state: _Conjugate) -> Array:
        return state.interior & (state.norm > tolerance**2 * first) & (state.steps < max_steps)

    def step(state: _Conjugate) -> _Conjugate:
        solution, residual, direction, norm, _, steps = state
        product = matrix(direction)
        curvature = dot(direction, product)
        room = jnp.min((radius - jnp.sign(direction) * solution) / jnp.abs(direction))
        interior = norm < room * curvature
        size = jnp.where(interior, norm / curvature, room)
        residual = residual - size * product
        next_norm = dot(residual, residual / diagonal)
        turned = residual / diagonal + next_norm / norm * direction
        return _Conjugate(solution + size * direction, residual, turned, next_norm, interior, steps + 1)

    start = _Conjugate(jnp.zeros_like(target), target, target / diagonal, first, jnp.array(True), jnp.int32(0))
    end = jax.lax.while_loop(unfinished, step, start)
    return end.solution, end.interior, end.steps


def solve_symmetric(matrix: Operator, target: Array) -> Array:
    """Solves a consistent system that may be indefinite or singular. Differentiable in both arguments."""
    solve = _pseudo_inverse if target.size <= _DENSE_UP_TO else _minres
    return jax.lax.custom_linear_solve(matrix, target, solve, symmetric=True)


def _pseudo_inverse(matrix: Operator, target: Array) -> Array:
    dense = jax.vmap(matrix)(jnp.eye(target.size, dtype=target.dtype))
    epsilon = jnp.finfo(target.dtype).eps

    # Ruiz's equilibration, so that a variable's units do not decide what counts as singular.
    def balance(_: int, scale: Array) -> Array:
        rows = jnp.max(jnp.abs(dense) * scale, axis=1) * scale
        return scale * jax.lax.rsqrt(jnp.where(rows > 0, rows, 1))

    scale = jax.lax.fori_loop(0, 4, balance, jnp.ones_like(target))
    inverse = jnp.linalg.pinv(scale[:, None] * dense * scale, rtol=8 * epsilon, hermitian=True)
    return scale * dot(inverse, scale * target)


def _minres(matrix: Operator, target: Array) -> Array:
    """Paige and Saunders' method. It gives NaN rather than an answer that has not converged."""
    epsilon = jnp.finfo(target.dtype).eps
    first = jnp.linalg.norm(target)

    def unit(vector: Array, norm: Array) -> Array:
        return vector / jnp.where(norm > 0, norm, 1)

    def unfinished(state: tuple) -> Array:
        _, residual, steps, *_ = state
        return (jnp.abs(residual) > 8 * epsilon * first) & (steps < 10 * target.size)

    def step(state: tuple) -> tuple:
        solution, residual, steps, beta, (old_v, v), (old_w, w), (old_cos, cos), (old_sin, sin) = state
        # One step of Lanczos, then one Givens rotation of the tridiagonal matrix that it builds.
        product = matrix(v) - beta * old_v
        alpha = dot(v, product)
        product = product - alpha * v
        next_beta = jnp.linalg.norm(product)
        delta = cos * alpha - old_cos * sin * beta
        pivot = jnp.hypot(delta, next_beta)
        next_cos, next_sin = delta / pivot, next_beta / pivot
        next_w = (v - old_sin * beta * old_w - (sin * alpha + old_cos * cos * beta) * w) / pivot
        recent = (v, unit(product, next_beta)), (w, next_w), (cos, next_cos), (sin, next_sin)
        return solution + next_cos * residual * next_w, -next_sin * residual, steps + 1, next_beta, *recent

    zeros, zero, one = jnp.zeros_like(target), jnp.zeros_like(first), jnp.ones_like(first)
    start = (zeros, first, 0, zero, (zeros, unit(target, first)), (zeros, zeros), (one, one), (zero, zero))
    solution, residual, *_ = jax.lax.while_loop(unfinished, step, start)
    return jnp.where(jnp.abs(residual) <= jnp.sqrt(epsilon) * first, solution, jnp.nan)
