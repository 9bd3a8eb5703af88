"""The proximal map of a sum: in closed form where a theorem gives one, and otherwise by iteration."""

import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from regrew.core import checks
from regrew.core.devices import broadcasting
from regrew.core.types import Array
from regrew.prox import solvers
from regrew.prox.leaves import Leaves, each, pick
from regrew.prox.terms import Scope, Term, jit_of_terms

Reaches = tuple[tuple[str, ...], ...]

_BOXES = ("box", "non_negative")
_KEEP_SIGNS = ("group_lasso", "l2_norm", "l2_ball", "l1_ball", "linf_norm")
_KEEP_ORDER = ("l1", *_BOXES)


class Summand(NamedTuple):
    """A term and the paths that it acts on."""

    term: Term
    paths: tuple[str, ...]

    def prox(self, leaves: Leaves, steps: Leaves) -> Leaves:
        return leaves | self.term.prox(pick(leaves, self.paths), pick(steps, self.paths))


class LeafGroup(NamedTuple):
    """Leaves that are solved for together, and a plan.

    Attributes:
        parabolas: Parts that only move the point and shorten the step.
        others: The rest, in the order in which they are applied.
        exact: Whether applying them once each is the prox of their sum.
    """

    paths: tuple[str, ...]
    parabolas: list[Summand]
    others: list[Summand]
    exact: bool

    @property
    def metric(self) -> bool:
        return all(part.term.traits.metric for part in self.others)

    @property
    def boxes(self) -> list[Summand]:
        return [part for part in self.others if part.term.traits.name in _BOXES]

    def prox(self, leaves: Leaves, steps: Leaves) -> Leaves:
        for part in self.parabolas:
            leaves, steps = _absorb(part, leaves, steps)
        if not self.exact:
            return _dykstra(self.others, leaves, steps)
        leaves = functools.reduce(lambda point, part: part.prox(point, steps), self.others, leaves)
        # Clipping twice would hide that two boxes do not meet.
        for box in self.boxes[:-1]:
            inside = box.term.clip(pick(leaves, box.paths))
            leaves = leaves | each(lambda clipped, x: jnp.where(clipped == x, x, jnp.nan), inside, leaves)
        return leaves


class Sum:
    """Terms that are bound to paths, split into independent blocks."""

    def __init__(self, terms: tuple[Term, ...], reaches: Reaches) -> None:
        self.terms, self.reaches = terms, reaches
        self.parts = [Summand(term, paths) for term, paths in zip(terms, reaches, strict=True) if paths]
        self.paths = tuple(dict.fromkeys(itertools.chain(*reaches)))

    @functools.cached_property
    def blocks(self) -> list[LeafGroup]:
        groups = [{path} for path in self.paths]
        for part in self.parts:
            if part.term.traits.scope is Scope.TREE:
                linked = [group for group in groups if not group.isdisjoint(part.paths)]
                groups = [group for group in groups if group not in linked] + [set().union(*linked)]
        return [_plan(tuple(filter(group.__contains__, self.paths)), self.parts) for group in groups]

    @property
    def can_fail(self) -> bool:
        in_sum = any(not block.exact or len(block.boxes) > 1 for block in self.blocks)
        return in_sum or any(part.term.traits.can_fail for part in self.parts)

    @property
    def convex(self) -> bool:
        return all(part.term.traits.convex for part in self.parts)

    @property
    def constraint(self) -> bool:
        """Whether every term is a set."""
        return all(part.term.traits.constraint for part in self.parts)

    @property
    def metric(self) -> bool:
        """Whether every entry may have its own step."""
        return all(block.metric for block in self.blocks)

    def value(self, leaves: Leaves) -> Array:
        values = [part.term.value(pick(leaves, part.paths)) for part in self.parts]
        return functools.reduce(jnp.add, values) if values else jnp.zeros(())

    @broadcasting
    def prox(self, leaves: Leaves, steps: Leaves) -> Leaves:
        if self.parts and not checks.is_traced((self.terms, leaves, steps)):
            # Run op by op, each loop inside would be compiled anew at every call.
            return _compiled_prox(self.terms, self.reaches, leaves, steps)
        return self._by_block(leaves, steps)

    def _by_block(self, leaves: Leaves, steps: Leaves) -> Leaves:
        result = Leaves(leaves)
        for block in self.blocks:
            result |= block.prox(pick(leaves, block.paths), pick(steps, block.paths))
        return result

    def clip(self, leaves: Leaves) -> Leaves:
        return _clip(self.parts, leaves)


@functools.partial(jit_of_terms, static_argnums=1)
def _compiled_prox(terms: tuple[Term, ...], reaches: Reaches, leaves: Leaves, steps: Leaves) -> Leaves:
    return Sum(terms, reaches)._by_block(leaves, steps)


def _clip(parts: list[Summand], leaves: Leaves) -> Leaves:
    for part in parts:
        leaves = leaves | part.term.clip(pick(leaves, part.paths))
    return leaves


def _plan(paths: tuple[str, ...], parts: list[Summand]) -> LeafGroup:
    parts = [Summand(term, tuple(filter(paths.__contains__, reach))) for term, reach in parts]
    parts = [part for part in parts if part.paths]
    metric = all(part.term.traits.metric for part in parts)

    def absorbable(part: Summand) -> bool:
        name = part.term.traits.name
        same_everywhere = part.term.uniform and len(part.paths) == len(paths)
        return name == "linear" or (name == "squared_l2" and (metric or same_everywhere))

    parabolas = [part for part in parts if absorbable(part)]
    others = [part for part in parts if not absorbable(part)]
    ordered = sorted(others, key=lambda part: sum(_composes(other, part) - _composes(part, other) for other in others))
    if all(itertools.starmap(_composes, itertools.combinations(ordered, 2))):
        return LeafGroup(paths, parabolas, ordered, exact=True)
    if not all(part.term.traits.convex for part in others):
        raise ValueError(
            f"{' + '.join(part.term.traits.name for part in others)} on {', '.join(paths) or 'one array'} "
            "is not convex and has no closed form. Give the terms different leaves with .on"
        )
    return LeafGroup(paths, parabolas, sorted(others, key=lambda part: part.term.traits.constraint), exact=False)


def _composes(first: Summand, second: Summand) -> bool:
    """Says whether the prox of the sum is `second`'s after `first`'s.

    It is if `second`'s prox keeps every subgradient of `first`, and for a convex function of one variable on
    an interval.
    """
    before, after = first.term.traits, second.term.traits
    covers = set(first.paths) <= set(second.paths)
    if set(first.paths).isdisjoint(second.paths):
        return True
    if after.name in _BOXES and before.scope is Scope.ENTRY and before.convex:
        return before.name in _BOXES or not before.constraint
    if before.name == "l1":
        return after.name in ("l1", *_KEEP_SIGNS)
    if before.name == "non_negative":
        return after.name in (*_KEEP_SIGNS, "top_k", "l0")
    if before.name in ("total_variation", "monotone"):
        return after.name in _KEEP_ORDER and second.term.uniform and covers
    return before.name == "group_lasso" and after.name == "l2_ball" and after.scope is Scope.TREE and covers


def _absorb(part: Summand, leaves: Leaves, steps: Leaves) -> tuple[Leaves, Leaves]:
    """Folds a parabola into the distance term. Its prox is affine, and the slope shortens the step."""
    moved = part.prox(leaves, steps)
    if part.term.traits.name == "linear":
        return moved, steps
    ones = each(jnp.ones_like, leaves)
    _, slopes = jax.jvp(lambda point: part.prox(point, steps), (leaves,), (ones,))

    def shorten(step: Array, slope: Array) -> Array:
        is_scalar = part.term.uniform and step.ndim == 0
        return step * (slope.ravel()[:1].sum() if is_scalar else slope)

    return moved, each(shorten, steps, slopes)


def _dykstra(parts: list[Summand], leaves: Leaves, steps: Leaves) -> Leaves:
    """Dykstra's algorithm: each term in turn takes back its last correction and makes a new one."""

    def sweep(corrections: list[Leaves]) -> tuple[list[Leaves], list[Leaves]]:
        point = each(lambda x, *taken: x - sum(taken), leaves, *corrections)
        points, new = [], []
        for part, correction in zip(parts, corrections, strict=True):
            restored = each(jnp.add, point, correction)
            point = part.prox(restored, steps)
            points.append(point)
            new.append(each(jnp.subtract, restored, point))
        return new, points

    first, points = sweep([each(jnp.zeros_like, leaves)] * len(parts))
    size = solvers.largest((leaves, points))
    _, points = sweep(solvers.fixed_point(lambda corrections: sweep(corrections)[0], first, size))

    # The terms' points agree within tolerance, so a zero that any of them sets is kept exact.
    def keep_zeros(last: Array, *earlier: Array) -> Array:
        zero = functools.reduce(jnp.logical_or, (point == 0 for point in earlier))
        return jnp.where(zero, 0 * last, last)

    return _clip(parts, each(keep_zeros, points[-1], *points[:-1]))
