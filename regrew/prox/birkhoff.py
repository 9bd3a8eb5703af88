"""Projection on the doubly stochastic matrices, by a damped Newton method on the dual."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from regrew.core.control import unpacked
from regrew.core.types import Array
from regrew.prox import solvers
from regrew.prox.regularizer import Regularizer, leafwise
from regrew.prox.spectral import MATRIX, require_square
from regrew.prox.terms import Rule

_MAX_ROUNDS = 5_000
_GROWTH = 16


def _sums(x: Array) -> Array:
    return jnp.stack([x.sum(1), x.sum(0)])  # (2, n)


def _outer(prices: Array) -> Array:
    return prices[0][:, None] + prices[1]


def _newton_direction(support: Array, excess: Array, damping: Array) -> Array:
    """Solves the dual's Newton system, with the rows' prices eliminated."""
    rows, columns = _sums(support) + damping
    scaled = support / rows[:, None]
    # Raising all rows' prices and lowering all columns' changes nothing. The constant pins that direction.
    schur = jnp.diag(columns) - support.T @ scaled + 1 / len(support)
    factor = jax.lax.linalg.cholesky(schur, symmetrize_input=False)
    by_column = jax.scipy.linalg.cho_solve((factor, True), excess[1] - excess[0] @ scaled)
    return jnp.stack([(excess[0] - support @ by_column) / rows, by_column])


class _Search(NamedTuple):
    """The matrix x − αᵢ − βⱼ is carried in place of the prices, so its positive entries keep their digits."""

    net: Array
    excess: Array  # (2, n): by how much the positive part's rows and columns exceed 1
    caution: Array  # the damping, for each unit of excess
    rounds: Array


def _excess(net: Array) -> Array:
    return _sums(jax.nn.relu(net)) - 1


def _newton_step(search: _Search) -> _Search:
    net, excess, caution, count = search
    eps, support = float(jnp.finfo(net.dtype).eps), (net > 0).astype(net.dtype)
    damping = jnp.maximum(caution * solvers.largest(excess), 10 * eps * _sums(support).max())
    prices = _newton_direction(support, excess, damping)
    move, slope = _outer(prices), jnp.vdot(excess, prices)

    def attempt(length: Array) -> tuple[Array, Array]:
        return length, _excess(net - length * move)

    # The dual's slope shows an overshoot long after its value has run out of digits.
    length, excess = jax.lax.while_loop(
        lambda tried: (jnp.vdot(tried[1], prices) < -0.1 * slope) & (tried[0] > eps),
        lambda tried: attempt(tried[0] / 2),
        attempt(jnp.ones((), net.dtype)),
    )
    caution = jnp.clip(jnp.where(length == 1, caution / 3, caution * 2), eps, 1)
    return _Search(net - length * move, excess, caution, count + 1)


def _net_of_prices(x: Array) -> Array:
    """Returns x − αᵢ − βⱼ, for the prices at which its positive part sums to 1 along every row and column.

    With large entries the problem is nearly an assignment, on which Newton's method crawls. So x is scaled
    down, and grown back in stages, each of which starts from a rough solution of the last.
    """
    tolerance = 2 * solvers.tolerance(x.dtype)

    def stage(carry: tuple[_Search, Array, Array]) -> tuple[_Search, Array, Array]:
        search, shrunk, growth = carry
        net, shrunk = search.net * growth, shrunk / growth
        goal = jnp.where(shrunk > 1, 0.1, tolerance)
        search = jax.lax.while_loop(
            lambda search: (solvers.largest(search.excess) > goal) & (search.rounds < _MAX_ROUNDS),
            _newton_step,
            _Search(net, _excess(net), jnp.ones((), x.dtype), search.rounds),
        )
        return search, shrunk, jnp.where(shrunk > 1, _GROWTH, 0).astype(x.dtype)

    net = x - x.max(1, keepdims=True)
    net -= net.max(0)
    # A power of 2, so that scaling is exact.
    stages = jnp.clip(jnp.floor(jnp.log(-net.min()) / math.log(_GROWTH)), 0, None)
    shrunk = jnp.ldexp(jnp.ones((), x.dtype), stages.astype(jnp.int32) * int(math.log2(_GROWTH)))
    net, one = net / shrunk + 1 / len(x), jnp.ones((), x.dtype)
    start = (_Search(net, _excess(net), one, jnp.int32(0)), shrunk, one)
    going = unpacked(lambda _, shrunk, growth: (growth > 0) & jnp.isfinite(shrunk))
    search, _, _ = jax.lax.while_loop(going, stage, start)
    return jnp.where(solvers.largest(search.excess) <= tolerance, search.net, jnp.nan)


def _on_support(net: Array, x: Array) -> Array:
    support = (net > 0).astype(x.dtype)
    rows, columns = _sums(support)
    hessian = jnp.block([[jnp.diag(rows), support], [support.T, jnp.diag(columns)]])
    prices = jnp.linalg.pinv(hessian, hermitian=True) @ (_sums(support * x) - 1).ravel()
    return x - _outer(prices.reshape(2, -1))


def _project(x: Array) -> Array:
    require_square("doubly_stochastic", x)
    solve = functools.partial(solvers.implicit, _net_of_prices, _on_support)
    return jax.nn.relu(jnp.vectorize(solve, signature="(n,n)->(n,n)")(x))


_DOUBLY_STOCHASTIC = Rule("doubly_stochastic", _project, can_fail=True)


def doubly_stochastic() -> Regularizer:
    """Returns the set of non-negative square matrices whose rows and columns each sum to 1.

    Returns:
        A `Regularizer`.

    >>> import regrew as rg
    >>> rg.prox.doubly_stochastic().prox([[3.0, 0.0], [0.0, 3.0]]).round(3)
    Array([[1., 0.],
           [0., 1.]], dtype=float32)
    """
    return leafwise(_DOUBLY_STOCHASTIC, MATRIX)
