"""Maps on a matrix's singular values or eigenvalues. Each leaf is a matrix, or a stack of them.

JAX's derivatives of these decompositions are NaN where values coincide, as at the identity or at low rank.
The maps themselves are smooth there, so they are differentiated by divided differences instead.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from regrew.core import checks
from regrew.core.devices import full_precision
from regrew.core.types import Array, Scalar
from regrew.prox import arguments, solvers
from regrew.prox.regularizer import Regularizer, leafwise
from regrew.prox.terms import Rule
from regrew.prox.thresholds import project_l1_ball

MATRIX = (-2, -1)

# From the values and a setting to the new values, and the slope of each new value in the old one.
_Filter = Callable[[Array, Array], tuple[Array, Array]]


def require_square(name: str, x: Array) -> None:
    if x.shape[-1] != x.shape[-2]:
        raise ValueError(f"{name} acts on square matrices; got shape {x.shape}. Pick leaves with .on")


def _compose(left: Array, values: Array, right: Array) -> Array:
    return (left * values[..., None, :]) @ right


def _quotients(old: Array, new: Array, slopes: Array, sign: int) -> Array:
    """Returns (newᵢ ± newⱼ) / (oldᵢ ± oldⱼ), and the slope where the denominator is rounding."""
    above, below = (values[..., :, None] + sign * values[..., None, :] for values in (new, old))
    rounding = 30 * jnp.finfo(old.dtype).eps * jnp.abs(old).max(-1)[..., None, None]
    return solvers.divide(above, jnp.where(jnp.abs(below) > rounding, below, 0), slopes[..., :, None])


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _filter_singular_values(function: _Filter, x: Array, setting: Array) -> Array:
    if x.shape[-2] > x.shape[-1]:  # LAPACK reads by columns, so the wide case is its quick, tall one.
        return _filter_singular_values(function, x.mT, setting).mT  # pyright: ignore
    right, values, left = jnp.linalg.svd(x.mT, full_matrices=False)
    return _compose(left.mT, function(values, setting)[0], right.mT)


@_filter_singular_values.defjvp
@full_precision()
def _(function: _Filter, primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    (x, setting), (change, setting_change) = primals, tangents
    left, old, right = jnp.linalg.svd(x, full_matrices=False)
    inner = left.mT @ change @ right.mT
    diagonal = jnp.diagonal(inner, axis1=-2, axis2=-1)
    new, new_change, slopes = jax.jvp(function, (old, setting), (diagonal, setting_change), has_aux=True)
    sums = _quotients(old, new, slopes, 1)
    mixed = _quotients(old, new, slopes, -1) * (inner + inner.mT) / 2 + sums * (inner - inner.mT) / 2
    mixed = jnp.where(jnp.eye(old.shape[-1], dtype=bool), new_change[..., None], mixed)
    # What a rectangular matrix's change has outside its singular vectors is scaled by new / old.
    ratios = jnp.diagonal(sums, axis1=-2, axis2=-1)
    outside = _compose(change @ right.mT - left @ inner, ratios, right)
    outside += _compose(left, ratios, left.mT @ change - inner @ right)
    return _compose(left, new, right), left @ mixed @ right + outside


def _shrink(values: Array, threshold: Array) -> tuple[Array, Array]:
    return jax.nn.relu(values - threshold), (values >= threshold).astype(values.dtype)


def _cap(values: Array, radius: Array) -> tuple[Array, Array]:
    return jnp.where(values > radius, radius, values), (values < radius).astype(values.dtype)


def _share(values: Array, radius: Array) -> tuple[Array, Array]:
    new = project_l1_ball(values, radius)
    return new, ((new > 0) | (values.sum(-1, keepdims=True) < radius)).astype(values.dtype)


def _truncate(values: Array, rank: Array) -> tuple[Array, Array]:
    kept = jnp.broadcast_to(jnp.arange(values.shape[-1]) < rank, values.shape).astype(values.dtype)
    return values * kept, kept


def _level(values: Array, size: Array) -> tuple[Array, Array]:
    return jnp.full_like(values, size), jnp.zeros_like(values)


def _set(name: str, function: _Filter, convex: bool = True) -> Rule:
    return Rule(name, lambda x, setting: _filter_singular_values(function, x, setting), convex=convex)


_NUCLEAR_NORM = Rule(
    "nuclear_norm",
    lambda x, step, strength: _filter_singular_values(_shrink, x, step * strength),
    lambda x, strength: strength * jnp.linalg.svdvals(x),
)
_SPECTRAL_BALL = _set("spectral_ball", _cap)
_NUCLEAR_BALL = _set("nuclear_ball", _share)
_LOW_RANK = _set("low_rank", _truncate, convex=False)
_ORTHOGONAL = _set("orthogonal", _level, convex=False)


def nuclear_norm(strength: Scalar) -> Regularizer:
    """Returns λ times the sum of each matrix's singular values, which lowers its rank.

    Args:
        strength: λ, a number of at least 0.

    Returns:
        A `Regularizer`.

    >>> import regrew as rg
    >>> rg.prox.nuclear_norm(1.0).prox([[3.0, 0.0], [0.0, 0.5]], 1.0).round(3)
    Array([[2., 0.],
           [0., 0.]], dtype=float32)
    """
    return leafwise(_NUCLEAR_NORM, MATRIX, strength=arguments.number("strength", strength))


def spectral_ball(radius: Scalar) -> Regularizer:
    """Returns the set of matrices whose largest singular value is at most `radius`.

    Args:
        radius: At least 0.

    Returns:
        A `Regularizer`.

    >>> import regrew as rg
    >>> rg.prox.spectral_ball(1.0).prox([[3.0, 0.0], [0.0, 0.5]]).round(3)
    Array([[1. , 0. ],
           [0. , 0.5]], dtype=float32)
    """
    return leafwise(_SPECTRAL_BALL, MATRIX, setting=arguments.radius(radius))


def nuclear_ball(radius: Scalar) -> Regularizer:
    """Returns the set of matrices whose singular values sum to at most `radius`.

    Args:
        radius: At least 0.

    Returns:
        A `Regularizer`.

    >>> import regrew as rg
    >>> rg.prox.nuclear_ball(2.0).prox([[3.0, 0.0], [0.0, 1.0]]).round(3)
    Array([[2., 0.],
           [0., 0.]], dtype=float32)
    """
    return leafwise(_NUCLEAR_BALL, MATRIX, setting=arguments.radius(radius))


def low_rank(rank: int) -> Regularizer:
    """Returns the set of matrices of at most this rank. It is not convex.

    Args:
        rank: The most singular values that are not zero, in each leaf.

    Returns:
        A `Regularizer`.

    >>> import regrew as rg
    >>> rg.prox.low_rank(1).prox([[3.0, 1.0], [1.0, 3.0]]).round()
    Array([[2., 2.],
           [2., 2.]], dtype=float32)
    """
    return leafwise(_LOW_RANK, MATRIX, setting=float(checks.count("rank", rank, least=0)))


def orthogonal() -> Regularizer:
    """Returns the set of matrices with orthonormal columns, or rows if those are fewer. It is not convex.

    Returns:
        A `Regularizer`.

    >>> import regrew as rg
    >>> rg.prox.orthogonal().prox([[3.0, 0.0], [0.0, 0.5]]).round(3)
    Array([[1., 0.],
           [0., 1.]], dtype=float32)
    """
    return leafwise(_ORTHOGONAL, MATRIX, setting=1.0)


@jax.custom_jvp
def _project_psd(x: Array) -> Array:
    require_square("psd_cone", x)
    values, vectors = jnp.linalg.eigh(x)
    return _symmetric(_compose(vectors, jax.nn.relu(values), vectors.mT))


@_project_psd.defjvp
@full_precision()
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    old, vectors = jnp.linalg.eigh(primals[0])
    new, slopes = _shrink(old, jnp.zeros((), old.dtype))
    mixed = _quotients(old, new, slopes, -1) * (vectors.mT @ _symmetric(tangents[0]) @ vectors)
    return _symmetric(_compose(vectors, new, vectors.mT)), vectors @ mixed @ vectors.mT


def _symmetric(x: Array) -> Array:
    return (x + x.mT) / 2


_PSD_CONE = Rule("psd_cone", _project_psd)


def psd_cone() -> Regularizer:
    """Returns the set of symmetric matrices with no negative eigenvalue.

    Returns:
        A `Regularizer`.

    >>> import regrew as rg
    >>> rg.prox.psd_cone().prox([[2.0, 0.0], [0.0, -1.0]]).round(3)
    Array([[2., 0.],
           [0., 0.]], dtype=float32)
    """
    return leafwise(_PSD_CONE, MATRIX)
