"""Newton's method, damped so that it converges from afar."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.sparse.linalg import bicgstab

from regrew.core.control import select
from regrew.core.types import Array

_MAX_STEPS = 1000
# Up to this many unknowns the Jacobian is factorized; beyond, it is only multiplied by.
_SMALL = 256
_MAX_PRODUCTS = 200


class _Search(NamedTuple):
    point: Array
    left: Array
    damping: Array
    finished: Array
    steps: Array


def settle(function: Callable[[Array], Array], start: Array) -> tuple[Array, Array]:
    """Returns the point where the flow dx/dt = −F(x) comes to rest, and the largest |F| left there.

    Each step is an implicit Euler step, (F′ + λI)·move = F, which is Newton's at λ = 0. λ falls while the
    linear model predicts F well and rises when it does not. Unlike a line search on ‖F‖, this crosses
    plateaus. F and x must be of order 1.
    """
    eps = jnp.finfo(start.dtype).eps

    def step(at: _Search) -> _Search:
        residual, jacobian = jax.linearize(function, at.point)
        move = _solve(lambda move: jacobian(move) + at.damping * move, residual)
        reached = function(at.point - move)
        surprise = jnp.linalg.norm(reached - at.damping * move) / jnp.linalg.norm(residual)
        before, after = jnp.max(jnp.abs(residual)), jnp.max(jnp.abs(reached))
        accepted = surprise < 1
        damping = at.damping * jnp.select([surprise < 1 / 4, accepted], [1 / 8, 1 / 2], 4).astype(start.dtype)
        point, left = select(accepted, (at.point - move, after), (at.point, before))
        noise = 8 * eps * (64 + jnp.max(jnp.abs(point)))
        finished = (left < 32 * eps) | ((left < noise) & (left > before / 2)) | ~jnp.isfinite(before)
        return _Search(point, left, jnp.maximum(damping, eps), finished, at.steps + 1)

    first = _Search(start, jnp.zeros((), start.dtype), jnp.asarray(1e-4, start.dtype), jnp.bool_(False), jnp.int32(0))
    end = jax.lax.while_loop(lambda at: ~at.finished & (at.steps < _MAX_STEPS), step, first)
    return end.point, end.left


def _solve(linear: Callable[[Array], Array], target: Array) -> Array:
    if len(target) > _SMALL:
        return bicgstab(linear, target, tol=1e-2, maxiter=_MAX_PRODUCTS)[0]
    return jnp.linalg.solve(jax.vmap(linear, out_axes=1)(jnp.eye(len(target), dtype=target.dtype)), target)
