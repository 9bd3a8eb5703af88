"""How a ranked population moves the Gaussian: the natural-gradient step of CMA-ES (Hansen, arXiv 1604.00772).

Everything is in whitened coordinates z, and the covariance's factor is multiplied by that of its relative change.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from regrew.core import moments
from regrew.core.control import any_across_vmap, small_product
from regrew.core.types import Array
from regrew.problems.black_box import Gaussian

_MOST_PAIRED = 256  # candidates; comparing every pair of a few is faster than sorting them


class Paths(NamedTuple):
    """Moving sums of the mean's steps, which are N(0, I) if selection is random."""

    size: Array  # steers the step size
    shape: Array  # stretches the covariance


class Selection(NamedTuple):
    """Each candidate's weight in the step of the mean, and in that of the covariance."""

    mean: Array
    covariance: Array
    mass: Array  # the effective number of parents


def by_rank(values: Array, size: Array) -> Selection:
    """Weighs the first `size` candidates by the logarithm of their rank; the worse half has negative weights."""
    ranks = _ranks(values)
    raw = jnp.where(ranks <= size, jnp.log((size + 1) / (2 * ranks)), 0).astype(values.dtype)
    better, worse = (part / part.sum() for part in (jnp.maximum(raw, 0), jnp.minimum(raw, 0)))
    return Selection(better, better - worse, 1 / (better**2).sum())


def _ranks(values: Array) -> Array:
    """Returns 1 for the largest value. Of equal ones, the earlier comes first."""
    if len(values) > _MOST_PAIRED:
        return jnp.argsort(jnp.argsort(-values, stable=True)) + 1
    earlier = jnp.tri(len(values), dtype=bool)
    return jnp.where(earlier, values >= values[:, None], values > values[:, None]).sum(1)


def by_value(advantages: Array, size: Array) -> Selection:
    """Weighs by standardized advantages, which gives the natural gradient of the mean score itself."""
    return Selection(advantages / size, advantages / size, size.astype(advantages.dtype))


def adapted(
    gaussian: Gaussian, paths: Paths, z: Array, selection: Selection, rate: Array, ranked: Array, bend: Array | None
) -> tuple[Gaussian, Paths]:
    """Returns the Gaussian and its paths after a generation.

    Args:
        gaussian: The distribution that the candidates came from.
        paths: Its paths.
        z: The candidates, whitened.
        selection: Their weights.
        rate: The share of the usual step to take.
        ranked: Whether the weights come from ranks.
        bend: The logarithm of a further small change of the covariance, or None.
    """
    n, mass, full = z.shape[1], selection.mass, gaussian.factor is not None
    size_rate, shape_rate = (mass + 2) / (n + mass + 3), (4 + mass / n) / (n + 4 + 2 * mass / n)
    faster = 1 if full else (n + 2) / 3  # a diagonal has fewer entries to learn
    rank_one = ranked * faster * 2 / ((n + 1.3) ** 2 + mass)
    rank_many = jnp.minimum(0.9 - rank_one, faster * 2 * (mass - 1.75 + 1 / mass) / ((n + 2) ** 2 + mass))

    step = selection.mean @ z
    direction = step * jnp.sqrt(mass)
    size_path = (1 - size_rate) * paths.size + jnp.sqrt(size_rate * (2 - size_rate)) * direction
    length = jnp.linalg.norm(size_path) / (math.sqrt(n) * (1 - 1 / (4 * n) + 1 / (21 * n**2)))
    # While the step size is far too small, the covariance must not grow in its place.
    steady = length < 1.4 + 2 / (n + 1)
    shape_path = (1 - shape_rate) * paths.shape + steady * jnp.sqrt(shape_rate * (2 - shape_rate)) * direction
    damping = 1 + size_rate + 2 * jnp.maximum(0, jnp.sqrt((mass - 1) / (n + 1)) - 1)
    # Noise alone must not steer the step size, so there it only grows, and the covariance's own gradient shrinks it.
    growth = jnp.exp(rate * jnp.where(ranked | ~steady, jnp.minimum(1, size_rate / damping * (length - 1)), 0))

    # Negative weights are as strong as keeps the covariance's size, and its smallest eigenvalue above 0.
    strength = jnp.minimum(1 + rank_one / rank_many, (1 - rank_one - rank_many) / (rank_many * (n if full else 16)))
    negative = ranked & (selection.covariance < 0)
    weights = selection.covariance * jnp.where(negative, strength * n / moments.unit((z**2).sum(1)), 1)
    shrink = rank_one * steady + rank_many * (selection.covariance * jnp.where(negative, strength, 1)).sum()
    mean, std = gaussian.coloured(rate * step), gaussian.std * growth
    if gaussian.factor is None:
        scales = jnp.exp(rate * jnp.clip(rank_one * shape_path**2 + rank_many * weights @ z**2 - shrink, -1, 1) / 2)
        return Gaussian(mean, std * scales, None), Paths(size_path, shape_path / scales)

    identity = jnp.eye(n, dtype=z.dtype)
    spread = small_product(weights * z.T, z)
    change = rate * (rank_one * jnp.outer(shape_path, shape_path) + rank_many * spread - shrink * identity)
    square = jax.lax.cond(any_across_vmap(~ranked), lambda: jnp.where(ranked, 0, change @ change), lambda: 0 * identity)
    relative = identity + change + square / 2  # which makes it positive definite
    if bend is not None:
        relative = (identity + bend / 2) @ relative @ (identity + bend / 2)
    root = jnp.linalg.cholesky(relative)
    factor = small_product(gaussian.factor, root)
    scales = jnp.linalg.norm(factor, axis=1)
    paths = Paths(size_path, solve_triangular(root, shape_path, lower=True))
    return Gaussian(mean, std * scales, factor / scales[:, None]), paths
