"""A program to second order around one point: matrices if it is small, products with vectors if not."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from regrew.constraints.linear import Operator, dot
from regrew.constraints.scaled import ScaledProgram
from regrew.core.types import Array

DENSE_UP_TO = 32
SEED = 0x5EED  # not 0, which may have drawn the user's data
_PROBES = 4


class Expansion(NamedTuple):
    """Derivatives at x, with J the constraints' Jacobian and H the Hessian of L = f + y·c.

    A small program has 1-norms. A large one has random estimates, which are nearer to 2-norms.
    """

    x: Array
    value: Array  # f
    regularization: Array  # G
    constraints: Array  # c
    gradient: Array  # ∇f
    jacobian: Operator
    transposed_jacobian: Operator
    hessian: Operator
    column_norms: Operator  # w ↦ the norm of each column of diag(w) J
    derivatives: Array | None  # Jᵀ beside H, if the program is small
    slopes: Array  # the norm of each row of J
    curvatures: Array  # the norm of each row of H
    constraint_reach: Array  # the same for J diag(x): how a relative error in x shows in c
    gradient_reach: Array  # and for H diag(x): how it shows in ∇L

    @property
    def curvature(self) -> Array:
        return jnp.max(self.curvatures)


def expand(program: ScaledProgram, x: Array, multipliers: Array) -> Expansion:
    def first_order(x: Array) -> tuple[tuple[Array, Array], tuple]:
        (value, constraints), pull = jax.vjp(program.evaluate, x)
        one = jnp.ones_like(value)
        gradient = pull((one, jnp.zeros_like(constraints)))[0]
        return (constraints, pull((one, multipliers))[0]), (value, gradient)

    (constraints, _), push, (value, gradient) = jax.linearize(first_order, x, has_aux=True)
    if x.size <= DENSE_UP_TO:
        columns, rows = jax.vmap(push)(jnp.eye(x.size, dtype=x.dtype))  # Jᵀ and H
        products = (lambda v: dot(columns.T, v), lambda y: dot(columns, y), lambda v: dot(rows, v))
        products += (lambda weights: _norms((columns * weights).T), jnp.hstack([columns, rows]))
        samples = columns, rows, columns * x[:, None], rows * x[:, None]
    else:
        pull = jax.linear_transpose(lambda v: push(v)[0], x)
        products = (lambda v: push(v)[0], lambda y: pull(y)[0], lambda v: push(v)[1])
        mixes, probes = _probes(constraints), _probes(x)
        products += (lambda weights: _norms(jax.vmap(pull)(mixes * weights)[0]), None)
        columns, rows = jax.vmap(push)(jnp.concatenate([probes, probes * x]))
        samples = columns[:_PROBES], rows[:_PROBES], columns[_PROBES:], rows[_PROBES:]
    return Expansion(x, value, program.regularization(x), constraints, gradient, *products, *map(_norms, samples))


def _probes(like: Array) -> Array:
    """Returns a few rows whose products with a matrix show the size of each of its rows."""
    if like.size <= _PROBES:
        return jnp.eye(like.size, dtype=like.dtype)
    # Unequal sizes keep xᵢ − xⱼ from measuring 0.
    noise = np.random.default_rng(SEED).normal(size=(_PROBES, like.size))
    return jnp.asarray(noise / np.abs(noise).sum(0), like.dtype)


def _norms(table: Array) -> Array:
    """Returns the 1-norm of each column, which has no squares to overflow."""
    return jnp.abs(table).sum(0)
