"""Maps that linear algebra gives in closed form.

A matrix's columns follow the entries of a row, or those of all leaves in the order of `jax.tree.leaves`.
"""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from regrew.core import checks
from regrew.core.types import Array, Scalar, Tree
from regrew.prox import arguments, solvers
from regrew.prox.regularizer import Regularizer, rowwise
from regrew.prox.terms import Axis, Rule
from regrew.prox.thresholds import row_sum

# A matrix may have been rounded to float32 on its way here.
_ROUNDING = 1e-6


def _project_plane(x: Array, normal: Array, offset: Array, one_sided: bool) -> Array:
    square = row_sum(jnp.broadcast_to(normal**2, (*normal.shape[:-1], x.shape[-1])))
    excess = row_sum(normal * x) - offset
    return x - normal * ((jnp.maximum(excess, 0) if one_sided else excess) / square)


_HYPERPLANE = Rule("hyperplane", functools.partial(_project_plane, one_sided=False))
_HALFSPACE = Rule("halfspace", functools.partial(_project_plane, one_sided=True))


def _plane(rule: Rule, normal: Tree, offset: Scalar, axis: Axis) -> Regularizer:
    normal = arguments.finite("normal", normal)
    offset = arguments.single("offset", arguments.finite("offset", offset))
    # Scaled to entries of at most 1, its square neither overflows nor vanishes.
    if checks.is_traced(normal):
        size = jax.lax.stop_gradient(solvers.largest(normal))
    elif not (size := max(float(np.abs(leaf).max(initial=0)) for leaf in jax.tree.leaves(normal))):
        raise ValueError("normal must not be zero: the set would be empty, or everything")
    return rowwise(rule, axis, {"normal": jax.tree.map(lambda leaf: leaf / size, normal)}, offset=offset / size)


def hyperplane(normal: Tree, offset: Scalar, axis: Axis = None) -> Regularizer:
    """Returns the set ⟨normal, θ⟩ = offset, over the whole tree or along an axis of each leaf.

    Args:
        normal: A tree like the parameters, or a vector as long as the axis.
        offset: A number.
        axis: The axis of each leaf that it acts along, or None for all leaves as one vector.

    Returns:
        A `Regularizer`.

    >>> import regrew as rg
    >>> rg.prox.hyperplane([1.0, 1.0], 1.0).prox([1.0, 1.0])
    Array([0.5, 0.5], dtype=float32)
    """
    return _plane(_HYPERPLANE, normal, offset, axis)


def halfspace(normal: Tree, offset: Scalar, axis: Axis = None) -> Regularizer:
    """Returns the set ⟨normal, θ⟩ ≤ offset, over the whole tree or along an axis of each leaf.

    Args:
        normal: A tree like the parameters, or a vector as long as the axis.
        offset: A number.
        axis: The axis of each leaf that it acts along, or None for all leaves as one vector.

    Returns:
        A `Regularizer`.

    >>> import regrew as rg
    >>> rg.prox.halfspace([1.0, 0.0], 1.0).prox([3.0, 2.0])
    Array([1., 2.], dtype=float32)
    """
    return _plane(_HALFSPACE, normal, offset, axis)


def system(matrix: Any, name: str, vector: Any) -> tuple[Any, Any]:
    """Returns a matrix and the vector that has an entry for each of its rows."""
    matrix = arguments.array("matrix", arguments.finite("matrix", matrix), ndim=2)
    vector = arguments.array(name, vector, ndim=1)
    if len(vector) != len(matrix):
        raise ValueError(f"{name} must have {len(matrix)} entries, one for each row of matrix; got {len(vector)}")
    return matrix, vector


def require_columns(matrix: Array, x: Array) -> None:
    if matrix.shape[1] != x.shape[-1]:
        raise ValueError(f"matrix has {matrix.shape[1]} columns, but acts on {x.shape[-1]} entries")


def _times(matrix: Array, x: Array) -> Array:
    """Multiplies each row of x by the matrix."""
    require_columns(matrix, x)
    return jnp.inner(x, matrix)


def _project_affine(x: Array, matrix: Array, target: Array, inverse: Array | None = None) -> Array:
    return x - (_times(matrix, x) - target) @ (matrix if inverse is None else inverse.T)


_AFFINE = Rule("affine", _project_affine)


def affine(matrix: Any, target: Any, axis: Axis = None) -> Regularizer:
    """Returns the set Aθ = target, over the whole tree or along an axis. Rows of A may be redundant.

    Args:
        matrix: A, with a column for each entry.
        target: One number for each row of A.
        axis: The axis of each leaf that it acts along, or None for all leaves as one vector.

    Returns:
        A `Regularizer`.

    >>> import regrew as rg
    >>> [round(x, 3) for x in rg.prox.affine([[1, 1]], [2]).prox([3.0, 2.0]).tolist()]
    [1.5, 0.5]
    """
    matrix, target = system(matrix, "target", arguments.finite("target", target))
    if checks.is_traced((matrix, target)):
        return rowwise(_AFFINE, axis, matrix=matrix, target=target, inverse=jnp.linalg.pinv(matrix))
    # With orthonormal rows, found once, the projection is two products and loses no digits.
    matrix, target = np.asarray(matrix, float), np.asarray(target, float)
    lengths = np.linalg.norm(matrix, axis=1)
    lengths[lengths == 0] = 1
    left, values, rows = np.linalg.svd(matrix / lengths[:, None], full_matrices=False)
    kept, target = values > _ROUNDING / 10 * values.max(initial=0), target / lengths
    coordinates = target @ left[:, kept]
    if np.linalg.norm(left[:, kept] @ coordinates - target) > _ROUNDING * np.linalg.norm(target):
        raise ValueError("the equations contradict each other, so the set is empty")
    return rowwise(_AFFINE, axis, matrix=rows[kept], target=coordinates / values[kept])


def _quadratic_prox(x: Array, step: Array, matrix: Array, vector: Array, curvatures: Array | None = None) -> Array:
    """Solves (I + step·Q)u = x − step·c. Given `curvatures`, the matrix holds Q's eigenvectors as rows."""
    if curvatures is not None:
        return (_times(matrix, x) - step * vector) / (1 + step * curvatures) @ matrix
    return _times(jnp.linalg.inv(jnp.eye(len(matrix), dtype=x.dtype) + step * matrix), x - step * vector)


def _quadratic_value(x: Array, matrix: Array, vector: Array, curvatures: Array | None = None) -> Array:
    image = _times(matrix, x)
    return x * (image / 2 + vector) if curvatures is None else image * (curvatures * image / 2 + vector)


_QUADRATIC = Rule("quadratic", _quadratic_prox, _quadratic_value)


def quadratic(matrix: Any, vector: Any = None, axis: Axis = None) -> Regularizer:
    """Returns ½θᵀQθ + cᵀθ for a positive semidefinite Q, over the whole tree or along an axis.

    Args:
        matrix: Q, with a row and a column for each entry.
        vector: c, or None for zeros.
        axis: The axis of each leaf that it acts along, or None for all leaves as one vector.

    Returns:
        A `Regularizer`.

    >>> import regrew as rg
    >>> rg.prox.quadratic([[1, 0], [0, 3]]).prox([2.0, 2.0], 1.0).round(3)
    Array([1. , 0.5], dtype=float32)
    """
    vector = np.zeros(np.shape(matrix)[:1]) if vector is None else arguments.finite("vector", vector)
    matrix, vector = system(matrix, "vector", vector)
    if matrix.shape[0] != matrix.shape[1]:
        raise ValueError(f"matrix must be square; got shape {matrix.shape}")
    if checks.is_traced(matrix):
        return rowwise(_QUADRATIC, axis, matrix=(matrix + matrix.T) / 2, vector=vector)
    matrix = np.asarray(matrix, float)
    values, vectors = np.linalg.eigh((matrix + matrix.T) / 2)
    if values[0] < -_ROUNDING * values[-1]:
        raise ValueError(f"matrix must be positive semidefinite; it has the eigenvalue {values[0]:.3g}")
    return rowwise(_QUADRATIC, axis, matrix=vectors.T, vector=vector @ vectors, curvatures=values.clip(0))
