"""Sparsity asked for by its size: a share of zeros, or a number of inputs or units."""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from regrew.core import checks
from regrew.core.types import Array
from regrew.prox.leaves import Leaves, each, pick
from regrew.prox.nonconvex import keep_largest
from regrew.prox.norms import norm
from regrew.prox.regularizer import Regularizer
from regrew.prox.terms import Properties, Scope, Term, vector_layout
from regrew.prox.wrappers import Scaled


class Quota(NamedTuple):
    """At most `most` of the groups in these leaves may differ from zero."""

    paths: tuple[str, ...]
    axis: tuple[int, ...] | None  # that a group runs along; with None, each entry is a group
    most: int

    def sizes(self, leaves: Leaves) -> Array:
        """Returns each group's norm, in one vector."""
        own = pick(leaves, self.paths)
        if self.axis is None:
            return jnp.abs(vector_layout(own)[0](own))
        (kernel,) = own.values()
        return norm(jnp.moveaxis(kernel, -2, 0).reshape(kernel.shape[-2], -1))[:, 0]

    def chosen(self, sizes: Array) -> Array:
        """Says which groups are the `most` largest."""
        return keep_largest(sizes + jnp.finfo(sizes.dtype).tiny, self.most) != 0

    def laid_out(self, values: Array, leaves: Leaves) -> Leaves:
        """Returns one value for each group, as arrays that broadcast to the leaves."""
        own = pick(leaves, self.paths)
        return vector_layout(own)[1](values) if self.axis is None else each(lambda _: values[:, None], own)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Size(Term):
    """The set of the parameters that are this sparse. See `sparsity` for the fields."""

    zeros: float | None
    inputs: int | None
    units: int | None
    steps: int

    @property
    def traits(self) -> Properties:
        return Properties("sparsity", Scope.TREE, convex=False, constraint=True)

    def quotas(self, leaves: Leaves) -> list[Quota]:
        if self.zeros is not None:
            entries = sum(leaf.size for leaf in leaves.values())
            return [Quota(tuple(leaves), None, entries - math.ceil(round(self.zeros * entries, 6)))]
        kernels = Leaves((path, leaf) for path, leaf in leaves.items() if leaf.ndim >= 2)
        if not kernels:
            raise ValueError(f"inputs= and units= count the rows of matrices, and there is none among {list(leaves)}")
        first = None if len(kernels) == 1 else _first_layer(kernels)
        if first is None and None not in (self.inputs, self.units):
            raise ValueError("with one layer, give inputs= or units=, not both")
        counts = {
            path: self.inputs if path == first else self.units if first else self.inputs or self.units
            for path in kernels
        }
        return [Quota((path,), (*range(kernels[path].ndim - 2), -1), count) for path, count in counts.items() if count]

    def value(self, leaves: Leaves) -> Array:
        over = [jnp.count_nonzero(quota.sizes(leaves)) > quota.most for quota in self.quotas(leaves)]
        return jnp.where(jnp.array(over).any(), jnp.inf, 0).astype(jnp.result_type(*leaves.values()))

    def prox(self, leaves: Leaves, steps: Leaves) -> Leaves:
        for quota in self.quotas(leaves):
            kept = quota.laid_out(quota.chosen(quota.sizes(leaves)), leaves)
            leaves = leaves | each(lambda kept, x: jnp.where(kept, x, 0), kept, leaves)
        return leaves


def _first_layer(kernels: Leaves) -> str:
    """Finds the layer that reads no other. Where the widths form a ring, it must be first and the narrowest."""
    rows, columns = (each(lambda kernel, axis=axis: kernel.shape[axis], kernels) for axis in (-2, -1))
    found = [path for path in kernels if all(rows[path] != columns[other] for other in kernels if other != path)]
    first, *others = kernels
    if not found and all(rows[first] < rows[other] for other in others):
        return first
    if len(found) != 1:
        raise ValueError(
            f"the shapes do not tell which of {', '.join(kernels)} reads the inputs. Give each layer its own term, as "
            f"in sparsity(inputs=5).on({first!r})"
        )
    return found[0]


def sparsity(
    *, zeros: float | None = None, inputs: int | None = None, units: int | None = None, steps: int = 400
) -> Regularizer:
    """Returns the set of the parameters that are this sparse, for when you know the size and not the strength.

    `proximal` and `auto` do not cut the parameters down at once. They penalize the groups that exceed the size, at a
    strength that rises as a Lagrange multiplier does, for as long as any is left. The groups that stay end up with no
    penalty. The history gains "strength", and "excess", the number of groups that have still to go.

    Args:
        zeros: The least share of the entries that are exactly zero.
        inputs: The most inputs that the first layer reads. An input is a row of its kernel.
        units: The most units that each later layer reads. It may be given with `inputs`.
        steps: About how many steps it takes to reach the size. More give the model longer to adapt.

    Returns:
        A regularizer. Use `.on` to pick the leaves that count.

    >>> sparsity(zeros=0.5).prox([3.0, -0.1, 0.2, -4.0])
    Array([ 3.,  0.,  0., -4.], dtype=float32)
    """
    if (zeros is None) == (inputs is None and units is None):
        raise TypeError("sparsity needs either zeros=, or one or both of inputs= and units=")
    if checks.is_traced(zeros):
        raise TypeError("zeros fixes a count, so it cannot be traced; pass a Python float")
    if zeros is not None:
        checks.require(
            "zeros", zeros, lambda x: (x.ndim == 0) & (x >= 0) & (x < 1), "a share from 0 up to 1, such as 0.9"
        )
    inputs, units = (
        n if n is None else checks.count(name, n) for name, n in {"inputs": inputs, "units": units}.items()
    )
    return Regularizer((Size(zeros and float(zeros), inputs, units, checks.count("steps", steps)),))


def split(regularizer: Regularizer) -> tuple[Regularizer, Regularizer]:
    """Returns the terms that are a `Size`, and the others."""
    sizes, others = Regularizer((), ()), Regularizer((), ())
    for term, patterns in zip(regularizer.terms, regularizer.patterns, strict=True):
        bare = term
        while isinstance(bare, Scaled):  # which changes no set
            bare = bare.term
        if isinstance(bare, Size):
            sizes += Regularizer((bare,), (patterns,))
        else:
            others += Regularizer((term,), (patterns,))
    return sizes, others


def stretched(regularizer: Regularizer, factor: int) -> Regularizer:
    """Returns it for an optimizer that takes `factor` steps in each step of a run."""
    sizes, others = split(regularizer)
    terms = tuple(
        dataclasses.replace(term, steps=term.steps * factor) for term in sizes.terms if isinstance(term, Size)
    )
    return others + Regularizer(terms, sizes.patterns)
