"""A user's functions of a pytree, checked and turned into closure-free functions of one flat vector."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from regrew.core import checks, programs
from regrew.core.arrays import digest, frozen
from regrew.core.closures import Closure, hoist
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
    functions: Closure  # f and c
    proximal_map: Closure | None = None
    penalty: Closure | None = None

    @property
    def regularized(self) -> bool:
        return self.proximal_map is not None

    @property
    def is_inequality(self) -> np.ndarray:
        return np.repeat([True, False], [_size(self.layout.inequality), _size(self.layout.equality)])

    @property
    def epsilon(self) -> float:
        """The relative rounding error of the coarsest variable."""
        return max(float(jnp.finfo(leaf.dtype).eps) for leaf in jax.tree.leaves(self.layout.point))

    def evaluate(self, x: Array) -> tuple[Array, Array]:
        """Returns f(x) and c(x)."""
        return self.functions(x)

    def prox(self, x: Array, step: Scalar) -> Array:
        return x if self.proximal_map is None else self.proximal_map(x, jnp.asarray(step, x.dtype))

    def regularization(self, x: Array) -> Array:
        return jnp.zeros((), x.dtype) if self.penalty is None else self.penalty(x)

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


def ravel(tree: Tree) -> Array:
    return ravel_pytree(tree)[0]


def program_of(
    f: Function, x: Params, inequality: Function | None, equality: Function | None, regularizer: Any
) -> Program:
    """Traces the functions as they are now, at points shaped like `x`."""
    with full_precision():
        point = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), x)
        return _trace(point, f, inequality, equality, regularizer)


def _trace(
    point: Tree, f: Function, inequality: Function | None, equality: Function | None, regularizer: Any
) -> Program:
    _check(point, f, inequality, equality, regularizer)
    dtype = _dtype(point)
    vector, step = jax.ShapeDtypeStruct((_size(point),), dtype), jax.ShapeDtypeStruct((), dtype)
    shapes = {}

    def constraints(name: str, function: Function | None, x: Params) -> Array:
        values = jnp.zeros(0) if function is None else _as_constraints(name, function(x))
        shapes[name] = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, dtype), values)
        return ravel(values).astype(dtype)

    def evaluate(vector: Array) -> tuple[Array, Array]:
        x = _unflatten(point, vector)
        below, level = constraints("inequality", inequality, x), constraints("equality", equality, x)
        # An infinite limit always holds, and would make 0 × ∞ of its term in the Lagrangian.
        below = jnp.where(below == -jnp.inf, -1, below)
        return checks.scalar("f", f(x)).astype(dtype), jnp.concatenate([below, level])

    def prox(vector: Array, step: Array) -> Array:
        return ravel(regularizer.prox(_unflatten(point, vector), step)).astype(dtype)

    def regularization(vector: Array) -> Array:
        return jnp.asarray(regularizer.value(_unflatten(point, vector)), dtype)

    closures = [_closure(evaluate, vector)]
    if regularizer is not None:
        closures += _closure(prox, vector, step), _closure(regularization, vector)
    return Program(Layout(point, **shapes), *closures)


def _closure(function: Callable[..., Tree], *args: Any) -> Closure:
    """The solver differentiates twice, so functions with custom derivatives are alike only if those are too."""
    closure = frozen(hoist(function, *args))
    if not closure.trace.has_custom_rules:
        return closure
    if programs.tracing(closure):
        return Closure(dataclasses.replace(closure.trace, tag=object()), closure.constants)

    def first(closure: Closure, *args: Array) -> Tree:
        if "custom_vjp_call" not in closure.trace.operations:
            return jax.jvp(closure, args, args)
        results, pull_back = jax.vjp(closure, *args)
        return pull_back(results)

    second = hoist(lambda closure, *args: jax.jvp(functools.partial(first, closure), args, args), closure, *args)
    trace = dataclasses.replace(closure.trace, tag=(second.trace.signature, digest(*second.constants)))
    return Closure(trace, closure.constants)


def _check(point: Tree, f: Any, inequality: Any, equality: Any, regularizer: Any) -> None:
    if _size(point) == 0:
        raise ValueError("the point must hold at least one number; got none")
    for leaf in jax.tree.leaves(point):
        if leaf.dtype not in (jnp.float32, jnp.float64):
            raise TypeError(f"the point must be float32 or float64; got {leaf.dtype}")
    for name, function in {"f": f, "inequality": inequality, "equality": equality}.items():
        if not callable(function) and (function is not None or name == "f"):
            raise TypeError(f"{name} must be one function of the point; got {type(function).__name__}")
    if regularizer is not None and not (hasattr(regularizer, "prox") and hasattr(regularizer, "value")):
        raise TypeError(f"regularizer must have .value and .prox, as rg.prox.l1(0.1) does; got {regularizer!r}")
    if not getattr(regularizer, "convex", True):
        raise ValueError(f"regularizer must be convex; got {regularizer}. State such a set as a constraint")


def _as_constraints(name: str, values: Any) -> Tree:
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
