"""A regularizer's prox with a step for each variable, so that variables may differ in their units."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from regrew.constraints.program import Program, program_of, ravel
from regrew.core.types import Array, Params
from regrew.prox import Regularizer, leaves
from regrew.prox.terms import STATIC


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Metric:
    """The prox of G on flat vectors.

    Attributes:
        traced: A program of the point and the steps, whose equality constraints' values are the prox.
        sizes: The size of each leaf of the point.
        shared: The sets of leaves, by position, that G couples and that must share one step.
        penalized: Whether G is more than a set, so that the length of a step matters.
    """

    traced: Program
    sizes: tuple[int, ...] = dataclasses.field(metadata=STATIC)
    shared: tuple[tuple[int, ...], ...] = dataclasses.field(metadata=STATIC)
    penalized: bool = dataclasses.field(metadata=STATIC)

    def prox(self, x: Array, steps: Array) -> Array:
        return self.traced.evaluate(jnp.concatenate([x, steps]))[1]

    def tie(self, values: Array) -> Array:
        """Gives the variables that share a step the largest of their values."""
        if not self.shared:
            return values
        pieces = jnp.split(values, np.cumsum(self.sizes[:-1], dtype=int))
        for group in self.shared:
            common = jnp.concatenate([pieces[leaf] for leaf in group]).max(initial=-jnp.inf)
            for leaf in group:
                pieces[leaf] = jnp.full_like(pieces[leaf], common)
        return jnp.concatenate(pieces)


def metric_of(regularizer: Any, x: Params) -> Metric | None:
    """Traces the regularizer's prox at points shaped like `x`."""
    if regularizer is None:
        return None
    sizes = tuple(leaf.size for leaf in jax.tree.leaves(x))
    if isinstance(regularizer, Regularizer):
        paths = list(leaves.flatten(x))
        shared = tuple(tuple(map(paths.index, block)) for block in _coupled(regularizer, x))
        penalized = not all(term.traits.constraint for term in regularizer.terms)
    else:
        shared, penalized = (tuple(range(len(sizes))),), True
    traced = program_of(lambda _: 0.0, (x, x), None, lambda pair: _prox(regularizer, *pair), None)
    return Metric(traced, sizes, shared, penalized)


def _coupled(regularizer: Regularizer, x: Params) -> list[tuple[str, ...]]:
    """Returns the paths of each block whose prox takes only one step."""
    return [block.paths for block in regularizer.bind(x).blocks if not (block.metric and block.exact)]


def _prox(regularizer: Any, x: Params, steps: Params) -> Array:
    if not isinstance(regularizer, Regularizer):
        return ravel(regularizer.prox(x, ravel(steps)[0]))
    each = leaves.flatten(steps)
    for paths in _coupled(regularizer, x):
        block = leaves.pick(each, paths)
        each |= leaves.same_step(ravel(block).max(initial=0), block)
    return ravel(leaves.replace(x, regularizer.bind(x).prox(leaves.flatten(x), each)))
