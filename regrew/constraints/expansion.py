"""A program to second order around one point: matrices if it is small, products with vectors if not."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from regrew.constraints.linear import Operator, dot
from regrew.constraints.program import Program
from regrew.core.types import Array

DENSE_UP_TO = 32
_PROBES = 4


class Expansion(NamedTuple):
    """Derivatives at x, with J the constraints' Jacobian and H the Hessian of L = f + y·c."""

    x: Array
    value: Array  # f
    constraints: Array  # c
    gradient: Array  # ∇f
    jacobian: Operator
    transposed_jacobian: Operator
    hessian: Operator
    slopes: Array  # the 2-norm of each row of J
    curvature: Array  # the largest 2-norm of a row of H


def probes_like(x: Array) -> Array:
    """Returns rows u with Σ uuᵀ = I: exactly for a small x, on average for a large one."""
    if x.size <= DENSE_UP_TO:
        return jnp.eye(x.size, dtype=x.dtype)
    # Sizes near 1 measure a bound's slope well; unequal ones keep xᵢ − xⱼ from measuring 0.
    noise = jax.random.uniform(jax.random.key(0), (_PROBES, x.size), x.dtype, -0.8, 0.8)
    return (noise + jnp.copysign(0.6, noise)) / _PROBES**0.5


def expand(program: Program, x: Array, multipliers: Array, probes: Array) -> Expansion:
    def first_order(x: Array) -> tuple[tuple[Array, Array], tuple]:
        (value, constraints), pull = jax.vjp(program.evaluate, x)
        one = jnp.ones_like(value)
        gradient = pull((one, jnp.zeros_like(constraints)))[0]
        return (constraints, pull((one, multipliers))[0]), (value, gradient)

    (constraints, _), push, (value, gradient) = jax.linearize(first_order, x, has_aux=True)
    columns, rows = jax.vmap(push)(probes)  # (probes, constraints), (probes, variables)
    if x.size <= DENSE_UP_TO:
        products = (lambda v: dot(columns.T, v), lambda y: dot(columns, y), lambda v: dot(rows, v))
    else:
        pull = jax.linear_transpose(lambda v: push(v)[0], x)
        products = (lambda v: push(v)[0], lambda y: pull(y)[0], lambda v: push(v)[1])
    slopes, curvature = jnp.linalg.norm(columns, axis=0), jnp.max(jnp.linalg.norm(rows, axis=0))
    return Expansion(x, value, constraints, gradient, *products, slopes, curvature)
