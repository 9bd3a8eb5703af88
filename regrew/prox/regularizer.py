"""The regularizer G: a sum of terms, each on the leaves that its patterns pick."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from regrew.core import checks
from regrew.core.checks import precise
from regrew.core.params import as_params
from regrew.core.types import Array, Params, Scalar
from regrew.prox import arguments, leaves
from regrew.prox.sums import Sum
from regrew.prox.terms import STATIC, Atom, Axis, Rule, Scope, Term, jit_of_terms
from regrew.prox.wrappers import Scaled, Shifted


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Regularizer:
    """A function G of the parameters, with its proximal map. A set is the function that is 0 on it, else ∞.

    It is a pytree whose leaves are its strengths and bounds, so it can be an argument of `jit` or `vmap`.

    Attributes:
        terms: Its summands. Build them with the functions of `rg.prox`, and join them with `+`.
        patterns: The names of the leaves that it acts on, as `on` sets them.

    >>> from regrew import prox
    >>> regularizer = prox.l1(0.5).on("w") + prox.box(0, 1)
    >>> regularizer.prox({"w": [0.75, 0.25], "b": 3.0}, 1.0)
    {'b': Array(1., dtype=float32), 'w': Array([0.25, 0.  ], dtype=float32)}
    """

    terms: tuple[Term, ...]
    patterns: tuple[tuple[str, ...], ...] = dataclasses.field(default=((),), metadata=STATIC)

    # Makes `array * regularizer` call __rmul__ rather than broadcast.
    __array_ufunc__ = None

    @property
    def convex(self) -> bool:
        return all(term.traits.convex for term in self.terms)

    def value(self, params: Params) -> Array:
        """Returns G(params). A point counts as inside a set if it is so up to rounding."""
        return _value(self, _arrays(params))

    def prox(self, params: Params, step: Scalar = 1.0) -> Params:
        """Returns argmin_u G(u) + ‖u − params‖² / (2·step), shaped and typed like `params`.

        Raises:
            ValueError: If an iterative map does not reach its tolerance. Under `jit` the result is NaN.
        """
        if not (type(step) is float and 0 <= step < np.inf):
            step = arguments.number("step", step)
        params = _arrays(params)
        result, failed = _prox(self, params, step)
        if failed is not None and not checks.is_traced(failed) and failed:
            raise ValueError(
                f"the proximal map of {self} has no solution within tolerance: "
                "the set is empty, or too ill-conditioned for this precision. Write half-spaces that are nearly "
                "parallel as one polyhedron"
            )
        return result

    def on(self, pattern: str) -> Regularizer:
        """Returns G on the leaves whose path matches `pattern`, such as "kernel" or "Dense_0/kernel".

        The pattern is a regular expression for whole parts of the path; a lone `*` stands for any text.
        """
        leaves.matcher(pattern)
        return Regularizer(self.terms, tuple((*patterns, pattern) for patterns in self.patterns))

    def scale(self, factor: Scalar) -> Regularizer:
        """Returns factor·G, also written `factor * G`. Sets stay as they are."""
        factor = arguments.number("factor", factor)
        return self._wrap(lambda term: Scaled(term, factor))

    def shift(self, center: Params) -> Regularizer:
        """Returns θ ↦ G(θ − center), which pulls toward `center`: an array, or a tree like the parameters."""
        center = arguments.finite("center", center)
        return self._wrap(lambda term: Shifted(term, center))

    def bind(self, params: Params) -> Sum:
        """Returns the terms, each with the paths that it picks in `params`."""
        return Sum(self.terms, tuple(tuple(leaves.matching(params, patterns)) for patterns in self.patterns))

    def _wrap(self, wrapper: Callable[[Term], Term]) -> Regularizer:
        return Regularizer(tuple(map(wrapper, self.terms)), self.patterns)

    def __add__(self, other: Any) -> Regularizer:
        if isinstance(other, int) and other == 0:  # what `sum` starts from
            return self
        if not isinstance(other, Regularizer):
            return NotImplemented
        return Regularizer(self.terms + other.terms, self.patterns + other.patterns)

    __radd__ = __add__
    __mul__ = __rmul__ = scale

    def __repr__(self) -> str:
        return " + ".join(
            term.traits.name + "".join(f".on({pattern!r})" for pattern in patterns)
            for term, patterns in zip(self.terms, self.patterns, strict=True)
        )


def require_regularizer(value: Any) -> Regularizer:
    if not isinstance(value, Regularizer):
        raise TypeError(f"regularizer must be a Regularizer, such as rg.prox.l1(0.1); got {value!r}")
    return value


def or_zero(value: Any) -> Regularizer:
    """Returns a regularizer as it is, and for None the empty sum."""
    return Regularizer((), ()) if value is None else require_regularizer(value)


def entrywise(rule: Rule, **entries: Any) -> Regularizer:
    """Makes a regularizer that applies a rule to each entry.

    Args:
        rule: The formulas.
        **entries: The rule's settings, by name: numbers, or trees like the parameters.

    Returns:
        A `Regularizer`.

    >>> import regrew as rg
    >>> rule = rg.extend.Rule("tilt", prox=lambda x, step, slope: x - step * slope, value=lambda x, slope: slope * x)
    >>> rg.extend.entrywise(rule, slope=2.0).prox([0.0, 1.0], 0.5)
    Array([-1.,  0.], dtype=float32)
    """
    return Regularizer((Atom(entries, {}, rule, Scope.ENTRY),))


def rowwise(rule: Rule, axis: Axis, entries: Any = None, options: Any = None, **settings: Any) -> Regularizer:
    """Makes a regularizer that applies a rule to vectors, which run along the last axis of what the rule is given.

    Args:
        rule: The formulas.
        axis: The axis of each leaf to act along, or None for all leaves as one vector.
        entries: A dict of the rule's settings that may have a value for each entry.
        options: A dict of those that are never traced, such as a size.
        **settings: The others, by name.

    Returns:
        A `Regularizer`.

    >>> import regrew as rg
    >>> zero_sum = rg.extend.Rule("zero sum", prox=lambda x: x - x.mean(-1, keepdims=True))
    >>> rg.extend.rowwise(zero_sum, axis=-1).prox([[1.0, 3.0], [5.0, 5.0]])
    Array([[-1.,  1.],
           [ 0.,  0.]], dtype=float32)
    """
    scope, options = Scope.TREE if axis is None else Scope.ROW, tuple((options or {}).items())
    return Regularizer((Atom(entries or {}, settings, rule, scope, arguments.axis(axis), options),))


def leafwise(rule: Rule, axis: Axis, entries: Any = None, options: Any = None, **settings: Any) -> Regularizer:
    """Returns a rule applied to each leaf as it is, which must have the given axes."""
    options = tuple((options or {}).items())
    return Regularizer((Atom(entries or {}, settings, rule, Scope.LEAF, axis, options),))


def _arrays(params: Params) -> Params:
    # Trees of arrays go straight to the compiled call, which converts integers at no cost.
    ready = all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(params))
    return params if ready else as_params(params)


@jit_of_terms
def _value(regularizer: Regularizer, params: Params) -> Array:
    params = as_params(params)
    return regularizer.bind(params).value(leaves.flatten(params))


@jit_of_terms
def _prox(regularizer: Regularizer, params: Params, step: Scalar) -> tuple[Params, Array | None]:
    params = as_params(params)
    bound = regularizer.bind(params)
    before = leaves.each(precise, leaves.pick(leaves.flatten(params), bound.paths))
    after = bound.prox(before, leaves.same_step(step, before))
    failed = _finite(before) & ~_finite(after) if bound.can_fail else None
    return leaves.replace(params, after), failed


def _finite(arrays: leaves.Leaves) -> Array:
    return jnp.array([jnp.isfinite(leaf).all() for leaf in arrays.values()]).all()
