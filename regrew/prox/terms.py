"""One summand of a regularizer, and how a formula for arrays is laid over the parameters' leaves."""

from __future__ import annotations

import abc
import dataclasses
import enum
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from regrew.core import programs
from regrew.core.checks import precise
from regrew.core.devices import broadcasting, full_precision
from regrew.core.types import Array, Tree
from regrew.prox import solvers
from regrew.prox.leaves import Leaves, describe, each, per_leaf, same_step

Axis = int | tuple[int, ...] | None


class Scope(enum.IntEnum):
    """What a map couples."""

    ENTRY = enum.auto()
    ROW = enum.auto()
    LEAF = enum.auto()
    TREE = enum.auto()


class Properties(NamedTuple):
    """What sums and `proximal` need to know of a term.

    Attributes:
        metric: Whether its prox takes a different step for each entry.
        constraint: Whether it is the indicator of a set.
        can_fail: Whether its prox is NaN when a set proves empty or an iteration stalls.
        foreign: Whether it calls a user's functions, which may read values that change.
    """

    name: str
    scope: Scope
    convex: bool = True
    metric: bool = False
    constraint: bool = False
    can_fail: bool = False
    foreign: bool = False


# Marks a dataclass's field that `jit` compiles in, where the others are traced.
STATIC = {"static": True}


class Term(abc.ABC):
    """A function of some leaves, with its proximal map. Subclasses are pytrees."""

    @property
    @abc.abstractmethod
    def traits(self) -> Properties: ...

    @abc.abstractmethod
    def value(self, leaves: Leaves) -> Array: ...

    @abc.abstractmethod
    def prox(self, leaves: Leaves, steps: Leaves) -> Leaves:
        """Returns the prox. Unless the term takes a metric, the steps of what it couples are one scalar."""

    def clip(self, leaves: Leaves) -> Leaves:
        """Returns the leaves within the bounds on single entries, which must hold with no tolerance."""
        return leaves

    def slopes(self, leaves: Leaves) -> tuple[Leaves, Leaves] | None:
        """Returns the ends of each entry's subdifferential, if they have a formula."""
        return None

    def contains(self, leaves: Leaves) -> Array:
        """Returns a set's value: 0 if the leaves equal their projection up to rounding, and ∞ otherwise."""
        wide = each(precise, leaves)
        nearest = self.prox(wide, same_step(1, wide))
        inside, largest = jnp.array(True), solvers.largest(nearest)
        for path, leaf in leaves.items():
            tolerance = float(jnp.finfo(leaf.dtype).eps) ** (2 / 3)
            size = jnp.abs(nearest[path]) if self.traits.scope is Scope.ENTRY else largest
            inside &= jnp.all(jnp.abs(leaf - nearest[path]) <= tolerance * size)
        return jnp.where(inside, 0, jnp.inf).astype(largest.dtype)

    @property
    def uniform(self) -> bool:
        """Whether it is known to treat all entries alike."""
        return False


def jit_of_terms(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`jax.jit` for a function of a regularizer, or of its terms. With a user's among them it is traced each time."""
    jitted = jax.jit(broadcasting(function), inline=True, **options)

    def either(first: Any, *args: Any) -> Any:
        if any(term.traits.foreign for term in getattr(first, "terms", first) or ()):
            return programs.call(functools.partial(function, first, *args))
        return jitted(first, *args)

    return either


class Rule(NamedTuple):
    """A map's formulas, for one array.

    Attributes:
        name: What errors and printing call it.
        prox: `prox(x, step, **settings)`, or `project(x, **settings)` for a set that takes no metric.
        value: `value(x, **settings)`, whose entries are summed; None for a set.
        convex: Whether the function is convex.
        metric: Whether `step` may be an array, with one step for each entry.
        clip: `clip(x, **settings)`, if there are bounds on single entries.
        slopes: `slopes(x, **settings)`, the ends of the subdifferential of a function of one entry.
        can_fail: Whether the map may give NaN, where a solver inside it does not converge.

    >>> import regrew as rg
    >>> rule = rg.extend.Rule("ridge", prox=lambda x, step: x / (1 + step), value=lambda x: x**2 / 2)
    >>> rg.extend.entrywise(rule).prox([2.0, 4.0], 1.0)
    Array([1., 2.], dtype=float32)
    """

    name: str
    prox: Callable[..., Array]
    value: Callable[..., Array] | None = None
    convex: bool = True
    metric: bool = False
    clip: Callable[..., Array] | None = None
    slopes: Callable[..., tuple[Array, ...]] | None = None
    can_fail: bool = False


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Atom(Term):
    """A rule with its settings. For rows and whole trees, the rule sees vectors along its last axis.

    Attributes:
        entries: Settings with a value for each entry, which are laid out like the parameters.
        settings: Arrays that reach the rule as they are.
        axis: The axes of a row, or those that the rule for a leaf needs it to have.
        options: Static keywords for the rule.
    """

    entries: dict[str, Tree]
    settings: dict[str, Any]
    rule: Rule = dataclasses.field(metadata=STATIC)
    scope: Scope = dataclasses.field(metadata=STATIC)
    axis: Axis = dataclasses.field(default=None, metadata=STATIC)
    options: tuple[tuple[str, Any], ...] = dataclasses.field(default=(), metadata=STATIC)

    @property
    def traits(self) -> Properties:
        rule = self.rule
        metric = rule.metric or self.scope is Scope.ENTRY
        foreign = not str(getattr(getattr(rule.prox, "func", rule.prox), "__module__", None)).startswith("regrew.")
        return Properties(rule.name, self.scope, rule.convex, metric, rule.value is None, rule.can_fail, foreign)

    @property
    def uniform(self) -> bool:
        return all(_is_array(value) and np.ndim(value) == 0 for value in self.entries.values())

    def value(self, leaves: Leaves) -> Array:
        if self.rule.value is None:
            return self.contains(leaves)
        wide = each(precise, leaves)
        with full_precision():
            values = [jnp.sum(self.rule.value(x, **keywords)) for x, _, keywords, _ in self._arrays(wide)]
        return functools.reduce(jnp.add, values, jnp.zeros((), jnp.result_type(*wide.values())))

    def prox(self, leaves: Leaves, steps: Leaves) -> Leaves:
        rule, result = self.rule, Leaves(leaves)
        takes_step = rule.metric or rule.value is not None
        with full_precision():
            for x, step, keywords, restore in self._arrays(leaves, steps):
                result |= restore(rule.prox(x, step, **keywords) if takes_step else rule.prox(x, **keywords))
        return result

    def clip(self, leaves: Leaves) -> Leaves:
        return leaves if self.rule.clip is None else self._map(self.rule.clip, leaves)

    def slopes(self, leaves: Leaves) -> tuple[Leaves, Leaves] | None:
        slopes = self.rule.slopes
        if slopes is None:
            return None
        low = self._map(lambda x, **settings: slopes(x, **settings)[0], leaves)
        return low, self._map(lambda x, **settings: slopes(x, **settings)[1], leaves)

    def _map(self, function: Callable[..., Array], leaves: Leaves) -> Leaves:
        result = Leaves(leaves)
        for x, _, keywords, restore in self._arrays(leaves):
            result |= restore(function(x, **keywords))
        return result

    def _arrays(self, leaves: Leaves, steps: Leaves | None = None) -> Iterator[tuple[Array, Any, Any, Any]]:
        """Yields each array for the rule, with its step, its keywords and the way back to leaves."""
        leaves = Leaves((path, leaf) for path, leaf in leaves.items() if leaf.size)
        entries = {name: per_leaf(name, value, leaves) for name, value in self.entries.items()}
        groups = [leaves] if self.scope is Scope.TREE else [Leaves([item]) for item in leaves.items()]
        for group in filter(None, groups):
            lay_out, restore = self._layout(group)
            x, first = lay_out(group), next(iter(group))
            keywords = dict(self.options) | {name: _like(x, value) for name, value in self.settings.items()}
            for name, values in entries.items():
                shared = values[first].ndim == 0 and (len(group) == 1 or _is_array(self.entries[name]))
                keywords[name] = values[first].astype(x.dtype) if shared else lay_out(values)
            step = None if steps is None else steps[first]
            if steps and self.traits.metric and any(steps[p].ndim or steps[p] is not step for p in group):
                step = lay_out(steps)
            yield x, step, keywords, restore

    def _layout(self, group: Leaves) -> tuple[Callable[[Leaves], Array], Callable[[Array], Leaves]]:
        if self.scope is Scope.TREE:
            return vector_layout(group)
        ((path, leaf),) = group.items()
        owner = f"{describe(path)}. Pick leaves for {self.rule.name} with .on"
        if self.scope is not Scope.ROW:
            axes_of(self.axis, leaf.shape, owner)
            return (lambda values: values[path]), (lambda x: Leaves({path: x}))
        axes = axes_of(self.axis, leaf.shape, owner)
        last = tuple(range(-len(axes), 0))
        moved = jnp.moveaxis(leaf, axes, last).shape
        rows = (*moved[: -len(axes)], -1)
        return (
            lambda values: jnp.moveaxis(jnp.broadcast_to(values[path], leaf.shape), axes, last).reshape(rows),
            lambda x: Leaves({path: jnp.moveaxis(x.reshape(moved), last, axes)}),
        )


def vector_layout(leaves: Leaves) -> tuple[Callable[[Leaves], Array], Callable[[Array], Leaves]]:
    """Returns the maps from leaves to one vector and back."""

    def join(values: Leaves) -> Array:
        return jnp.concatenate([jnp.broadcast_to(values[path], x.shape).ravel() for path, x in leaves.items()])

    def split(vector: Array) -> Leaves:
        pieces = jax.lax.split(vector, [leaf.size for leaf in leaves.values()])
        named = Leaves(zip(leaves, pieces, strict=True))
        return each(lambda piece, leaf: piece.reshape(leaf.shape).astype(leaf.dtype), named, leaves)

    return join, split


def axes_of(axis: Axis, shape: tuple[int, ...], owner: str) -> tuple[int, ...]:
    """Returns the axes counted from 0; None is all of them."""
    axes = range(len(shape)) if axis is None else (axis,) if isinstance(axis, int) else axis
    if any(not -len(shape) <= one < len(shape) for one in axes):
        raise ValueError(f"axis {axis} is out of range for shape {shape} of {owner}")
    return tuple(one % len(shape) for one in axes)


def _is_array(value: Tree) -> bool:
    return jax.tree_util.all_leaves([value])


def _like(x: Array, value: Any) -> Array:
    value = jnp.asarray(value)
    return value.astype(x.dtype) if jnp.issubdtype(value.dtype, jnp.floating) else value
