"""Terms made from another term."""

import dataclasses

import jax
import jax.numpy as jnp

from regrew.core.types import Array, Scalar, Tree
from regrew.prox.leaves import Leaves, each, per_leaf
from regrew.prox.terms import Properties, Term


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Scaled(Term):
    """factor·G, whose prox is G's with the step scaled."""

    term: Term
    factor: Scalar

    @property
    def traits(self) -> Properties:
        return self.term.traits

    @property
    def uniform(self) -> bool:
        return self.term.uniform

    def value(self, leaves: Leaves) -> Array:
        value = self.term.value(leaves)
        # A factor of 0 keeps G's domain, as its prox does.
        finite = jnp.where(jnp.isinf(value), 0, value)
        return jnp.where(jnp.isinf(value), value, jnp.asarray(self.factor, value.dtype) * finite)

    def prox(self, leaves: Leaves, steps: Leaves) -> Leaves:
        return self.term.prox(leaves, each(lambda step: step * jnp.asarray(self.factor, step.dtype), steps))

    def clip(self, leaves: Leaves) -> Leaves:
        return self.term.clip(leaves)

    def slopes(self, leaves: Leaves) -> tuple[Leaves, Leaves] | None:
        slopes = self.term.slopes(leaves)
        return jax.tree.map(lambda slope: jnp.where(jnp.isinf(slope), slope, self.factor * slope), slopes)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Shifted(Term):
    """G(θ − c), whose prox is c + prox(θ − c)."""

    term: Term
    center: Tree

    @property
    def traits(self) -> Properties:
        traits = self.term.traits
        # A shifted box is a box and a shifted parabola a parabola; other maps lose their rules for sums.
        keeps_form = traits.name in ("box", "squared_l2", "linear")
        return traits if keeps_form else traits._replace(name=f"shifted {traits.name}")

    @property
    def uniform(self) -> bool:
        # A parabola's curvature, which is all that sums ask of it, does not depend on its centre.
        return self.term.uniform and self.traits.name in ("squared_l2", "linear")

    def value(self, leaves: Leaves) -> Array:
        if self.traits.constraint:  # Rounding is relative to the point, not to its distance from the centre.
            return self.contains(leaves)
        return self.term.value(each(jnp.subtract, leaves, per_leaf("center", self.center, leaves)))

    def prox(self, leaves: Leaves, steps: Leaves) -> Leaves:
        center = per_leaf("center", self.center, leaves)
        return each(jnp.add, self.term.prox(each(jnp.subtract, leaves, center), steps), center)

    def clip(self, leaves: Leaves) -> Leaves:
        center = per_leaf("center", self.center, leaves)
        offset = each(jnp.subtract, leaves, center)
        clipped = self.term.clip(offset)
        return each(lambda x, old, new, c: jnp.where(old == new, x, new + c), leaves, offset, clipped, center)

    def slopes(self, leaves: Leaves) -> tuple[Leaves, Leaves] | None:
        if self.traits.constraint:  # A point on a shifted bound need not subtract back to the bound.
            return None
        return self.term.slopes(each(jnp.subtract, leaves, per_leaf("center", self.center, leaves)))
