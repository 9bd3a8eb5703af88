"""A user's functions of a pytree, checked and turned into closure-free functions of one flat vector."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from regrew.constraints.nonsmooth import Nonsmooth, nonsmooth_of
from regrew.constraints.tracing import hoisted, ravel
from regrew.core import checks
from regrew.core.closures import Closure
from regrew.core.devices import full_precision
from regrew.core.params import as_params
from regrew.core.parts import Part, static
from regrew.core.types import Array, Params, Scalar, Tree

Function = Callable[[Params], Any]


class Layout(NamedTuple):
    """The shapes and dtypes of the point and the constraints."""

    point: Tree
    inequality: Tree
    equality: Tree


class Program(Part):
    """Minimize f(x) + G(x) over a vector x, subject to c(x): first the inequalities, then the equalities."""

    layout: Layout = static()
    functions: Closure  # f, the inequalities and the equalities, of the pytree
    nonsmooth: Nonsmooth | None

    @property
    def regularized(self) -> bool:
        return self.nonsmooth is not None

    @property
    def is_inequality(self) -> np.ndarray:
        return np.repeat([True, False], [_size(self.layout.inequality), _size(self.layout.equality)])

    @property
    def epsilon(self) -> float:
        """The relative rounding error of the coarsest variable."""
        return max(float(jnp.finfo(leaf.dtype).eps) for leaf in jax.tree.leaves(self.layout.point))

    def evaluate(self, x: Array) -> tuple[Array, Array]:
        """Returns f(x) and c(x)."""
        value, below, level = self.functions(self.point(x))
        below, level = (ravel(part).astype(x.dtype) for part in (below, level))
        # An infinite limit always holds, and would make 0 × ∞ of its term in the Lagrangian.
        return value.astype(x.dtype), jnp.concatenate([jnp.where(below == -jnp.inf, -1, below), level])

    @full_precision()
    def prox(self, x: Array, step: Scalar) -> Array:
        """The step may have an entry for each variable, if it has been through `tie`."""
        if self.nonsmooth is None:
            return x
        steps = jnp.broadcast_to(jnp.asarray(step, x.dtype), x.shape)
        return ravel(self.nonsmooth.prox(self.point(x), self.point(steps))).astype(x.dtype)

    @full_precision()
    def regularization(self, x: Array) -> Array:
        return jnp.asarray(0 if self.nonsmooth is None else self.nonsmooth.value(self.point(x)), x.dtype)

    def tie(self, values: Array) -> Array:
        return values if self.nonsmooth is None else self.nonsmooth.tie(values)

    def lagrangian(self, x: Array, multipliers: Array) -> Array:
        """Returns f + y·c, without G."""
        value, constraints = self.evaluate(x)
        return value + jnp.sum(multipliers * constraints)

    def clip(self, values: Array) -> Array:
        """Zeroes the inequalities' negative entries: constraints become violations, multipliers valid."""
        return jnp.where(self.is_inequality, jnp.maximum(values, 0), values)

    def point(self, x: Array) -> Params:
        return _unflatten(self.layout.point, x)

    def split(self, multipliers: Array) -> tuple[Tree, Tree]:
        """Returns the inequalities' and the equalities' multipliers, shaped like their constraints."""
        return _unflatten((self.layout.inequality, self.layout.equality), multipliers)

    def join(self, inequality_multipliers: Tree, equality_multipliers: Tree) -> Array:
        """Undoes `split` for a user's multipliers. None stands for zeros."""
        parts = []
        for name, given, shapes in [
            ("inequality", inequality_multipliers, self.layout.inequality),
            ("equality", equality_multipliers, self.layout.equality),
        ]:
            part = jnp.zeros(_size(shapes)) if given is None else ravel(as_params(given))
            if part.size != _size(shapes):
                raise ValueError(
                    f"{name}_multipliers must have one entry for each of the {_size(shapes)} {name} "
                    f"constraints; got {part.size}"
                )
            parts.append(part)
        return jnp.concatenate(parts).astype(_dtype(self.layout.point))


def program_of(
    f: Function, x: Params, inequality: Function | None, equality: Function | None, regularizer: Any
) -> Program:
    """Traces the functions as they are now, at points shaped like `x`.

    An eager call pays for every operation that is traced here, so all else is left to `Program`'s methods.
    """
    point = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), x)
    _check(point, f, inequality, equality)

    def evaluate(x: Params) -> tuple[Array, Tree, Tree]:
        return (
            checks.scalar("f", f(x)),
            _constraints("inequality", inequality, x),
            _constraints("equality", equality, x),
        )

    functions, dtype = hoisted(evaluate, point), _dtype(point)
    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, dtype), functions.trace.shapes[1:])
    return Program(Layout(point, *shapes), functions, None if regularizer is None else nonsmooth_of(regularizer, point))


def _check(point: Tree, f: Any, inequality: Any, equality: Any) -> None:
    if _size(point) == 0:
        raise ValueError("the point must hold at least one number; got none")
    for leaf in jax.tree.leaves(point):
        if leaf.dtype not in (jnp.float32, jnp.float64):
            raise TypeError(f"the point must be float32 or float64; got {leaf.dtype}")
    for name, function in {"f": f, "inequality": inequality, "equality": equality}.items():
        if not callable(function) and (function is not None or name == "f"):
            raise TypeError(f"{name} must be one function of the point; got {type(function).__name__}")


def _constraints(name: str, function: Function | None, x: Params) -> Tree:
    values = jnp.zeros(0) if function is None else function(x)
    if values is None:
        raise TypeError(f"{name} must return its constraints' values; got None")
    if any(jnp.result_type(leaf) == jnp.bool for leaf in jax.tree.leaves(values)):
        raise TypeError(f"{name} must return numbers to compare with 0, such as x - 1; got booleans")
    if isinstance(values, list) and all(jnp.isscalar(value) for value in values):
        values = jnp.asarray(values)
    return jax.tree.map(checks.floating, values)


def _size(shapes: Tree) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(shapes))


def _dtype(shapes: Tree) -> np.dtype:
    return jnp.result_type(*(leaf.dtype for leaf in jax.tree.leaves(shapes)))


def _unflatten(shapes: Tree, vector: Array) -> Tree:
    leaves, structure = jax.tree.flatten(shapes)
    pieces = jnp.split(vector, np.cumsum([leaf.size for leaf in leaves[:-1]], dtype=int))
    return structure.unflatten(
        piece.reshape(leaf.shape).astype(leaf.dtype) for piece, leaf in zip(pieces, leaves, strict=False)
    )
