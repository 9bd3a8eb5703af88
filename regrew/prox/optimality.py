"""How far a point is from stationary."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import optax

from regrew.core import moments
from regrew.core.checks import precise
from regrew.core.params import as_params, statistics_of, trained, with_statistics
from regrew.core.types import Array, Params, Scalar
from regrew.prox import arguments, solvers
from regrew.prox.leaves import Leaves, each, flatten, pick, replace, same_step
from regrew.prox.regularizer import Regularizer, or_zero
from regrew.prox.sums import LeafGroup, Sum
from regrew.prox.terms import jit_of_terms


def gradient_mapping(regularizer: Regularizer | None, params: Params, gradient: Params, step: Scalar) -> Params:
    """Returns (prox(θ + η∇J) − θ) / η, which is zero exactly at stationary points of J − G.

    `gradient` is ∇J, the direction of ascent. A policy's statistics map to zero.

    Args:
        regularizer: G, or None.
        params: The parameters θ.
        gradient: ∇J at θ.
        step: η.

    Returns:
        A tree like the parameters.

    >>> import regrew as rg
    >>> rg.prox.gradient_mapping(rg.prox.l1(1.0), [0.0, 0.0], [0.5, 3.0], 1.0)
    Array([0., 2.], dtype=float32)
    """
    step = arguments.single("step", arguments.positive("step", step))
    return _gradient_mapping(or_zero(regularizer), as_params(params), as_params(trained(gradient)), step)


@jit_of_terms
def _gradient_mapping(regularizer: Regularizer, params: Params, gradient: Params, step: Scalar) -> Params:
    bound = regularizer.bind(params)
    point, ascent = (each(precise, pick(flatten(tree), bound.paths)) for tree in (params, gradient))
    mapping = replace(gradient, _mapping(bound, point, ascent, step))
    return with_statistics(mapping, optax.tree.zeros_like(statistics_of(params)))


def subdifferential_distance(regularizer: Regularizer | None, params: Params, loss_gradient: Params) -> Array:
    """Returns dist(0, g + ∂G(θ)) for a loss's gradient g, at a point θ in G's domain.

    It is exact for sums of `l1`, `squared_l2`, `linear` and boxes. Otherwise it is the gradient mapping's
    norm at a short step, which is good to about half the digits of the dtype.

    Args:
        regularizer: G, or None.
        params: The parameters θ.
        loss_gradient: g, which is −∇J.

    Returns:
        A number, which is 0 exactly at a stationary point.

    >>> import regrew as rg
    >>> rg.prox.subdifferential_distance(rg.prox.l1(1.0), [0.0, 0.0], [0.5, 3.0])
    Array(2., dtype=float32)
    """
    return _distance(or_zero(regularizer), as_params(params), as_params(loss_gradient))


@jit_of_terms
def _distance(regularizer: Regularizer, params: Params, loss_gradient: Params) -> Array:
    point, gradient = each(precise, flatten(params)), each(precise, flatten(loss_gradient))
    residual = Leaves(gradient)
    for block in regularizer.bind(params).blocks:
        residual |= _shortest(block, pick(point, block.paths), pick(gradient, block.paths))
    return moments.norm(residual)


def _mapping(regularizer: LeafGroup | Sum, point: Leaves, ascent: Leaves, step: Scalar) -> Leaves:
    steps = same_step(step, point)
    moved = regularizer.prox(each(lambda x, g, step: x + step * g.astype(x.dtype), point, ascent, steps), steps)
    return each(lambda new, old, step: (new - old) / step, moved, point, steps)


def _shortest(block: LeafGroup, point: Leaves, gradient: Leaves) -> Leaves:
    """Returns the shortest vector in g + ∂G(θ)."""
    parts = block.parabolas + block.others
    slopes = [part.term.slopes(pick(point, part.paths)) for part in parts]
    if all(slopes):
        low, high = (each(lambda *ends: sum(ends), gradient, *side) for side in zip(*slopes, strict=True))
        return each(lambda low, high: jnp.clip(0, low, high), low, high)
    # The step balances rounding in θ against the bend of G's graph.
    size, pull = solvers.largest(point), solvers.largest(gradient)
    step = jnp.finfo(size.dtype).eps ** 0.5 * jnp.where(size > 0, size, 1) / jnp.where(pull > 0, pull, 1)
    return _mapping(block, point, jax.tree.map(jnp.negative, gradient), step)
