"""The solver's view of a regularizer: its prox has a step for each variable, so that their units may differ."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from regrew.constraints.tracing import hoisted, ravel
from regrew.core.parts import Part, static
from regrew.core.types import Array, Params
from regrew.prox import Regularizer, leaves


class Nonsmooth(Part):
    """G and its prox, as functions of pytrees that read nothing but their own leaves.

    Attributes:
        prox: Takes the point, and steps shaped like it.
        sizes: The size of each leaf of the point.
        shared: The sets of leaves, by position, that G couples and that must share one step.
        is_set: Whether G is only a set, so that the length of a step does not matter.
    """

    value: Callable[[Params], Array]
    prox: Callable[[Params, Params], Params]
    sizes: tuple[int, ...] = static()
    shared: tuple[tuple[int, ...], ...] = static()
    is_set: bool = static()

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


def nonsmooth_of(regularizer: Any, x: Params) -> Nonsmooth:
    """Returns the regularizer at points shaped like `x`. Only one that runs a user's code is traced here."""
    if not (hasattr(regularizer, "prox") and hasattr(regularizer, "value")):
        raise TypeError(f"regularizer must have .value and .prox, as rg.prox.l1(0.1) does; got {regularizer!r}")
    if not getattr(regularizer, "convex", True):
        raise ValueError(f"regularizer must be convex; got {regularizer}. State such a set as a constraint")
    sizes = tuple(leaf.size for leaf in jax.tree.leaves(x))
    if not isinstance(regularizer, Regularizer):
        prox = hoisted(lambda x, steps: regularizer.prox(x, ravel(steps)[0]), x, x)
        return Nonsmooth(hoisted(regularizer.value, x), prox, sizes, (tuple(range(len(sizes))),), is_set=False)
    value, prox = Partial(Regularizer.value, regularizer), Partial(_prox, regularizer)
    if any(term.traits.foreign for term in regularizer.terms):
        value, prox = hoisted(value, x), hoisted(prox, x, x)
    paths = list(leaves.flatten(x))
    shared = tuple(tuple(map(paths.index, block)) for block in _coupled(regularizer, x))
    return Nonsmooth(value, prox, sizes, shared, all(term.traits.constraint for term in regularizer.terms))


def _coupled(regularizer: Regularizer, x: Params) -> list[tuple[str, ...]]:
    """Returns the paths of each block whose prox takes only one step."""
    return [block.paths for block in regularizer.bind(x).blocks if not (block.metric and block.exact)]


def _prox(regularizer: Regularizer, x: Params, steps: Params) -> Params:
    each = leaves.flatten(steps)
    for paths in _coupled(regularizer, x):
        block = leaves.pick(each, paths)
        each |= leaves.same_step(ravel(block).max(initial=0), block)
    return leaves.replace(x, regularizer.bind(x).prox(leaves.flatten(x), each))
