"""New regularizers: from another one, or from a user's two functions."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
import optax

from regrew.core import checks
from regrew.core.checks import precise
from regrew.core.control import unpacked
from regrew.core.types import Array, Scalar
from regrew.prox import arguments, solvers
from regrew.prox.leaves import Leaves, each, same_step
from regrew.prox.regularizer import Regularizer, require_regularizer
from regrew.prox.sums import Sum
from regrew.prox.terms import Atom, Properties, Rule, Scope, Term


@dataclasses.dataclass(frozen=True)
class _OfSum(Term):
    """A term made from a convex sum G."""

    terms: tuple[Term, ...]

    @property
    def traits(self) -> Properties:
        inner = [term.traits for term in self.terms]
        return Properties(
            f"{type(self).__name__.strip('_').lower()}({' + '.join(traits.name for traits in inner)})",
            max(traits.scope for traits in inner),
            metric=all(traits.metric for traits in inner),
            can_fail=len(inner) > 1 or inner[0].can_fail,
            foreign=any(traits.foreign for traits in inner),
        )

    def inner(self, leaves: Leaves) -> Sum:
        return Sum(self.terms, (tuple(leaves),) * len(self.terms))

    def value_at_prox(self, leaves: Leaves) -> Array:
        """Returns G at a point that its prox gave, which lies in every set whatever the rounding."""
        penalties = tuple(term for term in self.terms if not term.traits.constraint)
        return Sum(penalties, (tuple(leaves),) * len(penalties)).value(leaves)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Conjugate(_OfSum):
    def prox(self, leaves: Leaves, steps: Leaves) -> Leaves:
        steps = each(lambda step: jnp.where(step > 0, step, jnp.finfo(step.dtype).eps), steps)
        scaled = each(jnp.divide, leaves, steps)
        dual = self.inner(leaves).prox(scaled, each(jnp.reciprocal, steps))
        # Moreau's identity, in the form that is exactly 0 where G's prox moves nothing.
        return each(lambda x, y, step: step * (x - y), scaled, dual, steps)

    def value(self, leaves: Leaves) -> Array:
        """Finds the supremum by proximal steps of growing length. If they never settle, it is infinite."""
        tolerance = max(float(jnp.finfo(leaf.dtype).eps) for leaf in leaves.values()) ** (3 / 4)
        slope = each(precise, leaves)
        fixed, this = jax.lax.stop_gradient((slope, self))

        def advance(carry: tuple[Leaves, Array, Array]) -> tuple[Leaves, Array, Array]:
            point, step, _ = carry
            steps = same_step(step, point)
            new = this.inner(point).prox(each(lambda x, y, s: x + s * y, point, fixed, steps), steps)
            size = step * solvers.largest(fixed) + solvers.largest(new)
            return new, 4 * step, solvers.largest(optax.tree.sub(new, point)) > tolerance * size

        start = (each(jnp.zeros_like, fixed), jnp.float32(1), jnp.array(True))
        point, _, moving = jax.lax.while_loop(unpacked(lambda _, step, moving: moving & (step < 1e18)), advance, start)
        return jnp.where(moving, jnp.inf, optax.tree.vdot(slope, point) - self.value_at_prox(point))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Envelope(_OfSum):
    smoothing: Scalar

    def prox(self, leaves: Leaves, steps: Leaves) -> Leaves:
        longer = each(lambda step: step + jnp.asarray(self.smoothing, step.dtype), steps)
        nearest = self.inner(leaves).prox(leaves, longer)
        return each(lambda x, y, step, total: x + step / total * (y - x), leaves, nearest, steps, longer)

    def value(self, leaves: Leaves) -> Array:
        leaves = each(precise, leaves)
        nearest = self.inner(leaves).prox(leaves, same_step(self.smoothing, leaves))
        distance = optax.tree.norm(optax.tree.sub(leaves, nearest), squared=True)
        return self.value_at_prox(nearest) + distance / (2 * self.smoothing)


def _of(name: str, regularizer: Regularizer, make: Callable[[tuple[Term, ...]], Term]) -> Regularizer:
    if not require_regularizer(regularizer).convex:
        raise ValueError(f"{name} needs a convex regularizer; got {regularizer}")
    if len(set(regularizer.patterns)) > 1:
        raise ValueError(f"{name} needs terms on the same leaves; got {regularizer}. Apply it to each part")
    return Regularizer((make(regularizer.terms),), regularizer.patterns[:1])


def conjugate(regularizer: Regularizer) -> Regularizer:
    """Returns G*(θ) = sup_u ⟨θ, u⟩ − G(u), for a convex G. Of a set, that is its support function.

    Args:
        regularizer: A convex G.

    Returns:
        A `Regularizer`.

    >>> import regrew as rg
    >>> rg.prox.conjugate(rg.prox.l1(1.0)).prox([3.0, 0.5])  # the set |θᵢ| ≤ 1
    Array([1. , 0.5], dtype=float32)
    """
    return _of("conjugate", regularizer, _Conjugate)


def moreau_envelope(regularizer: Regularizer, smoothing: Scalar) -> Regularizer:
    """Returns min_u G(u) + ‖u − θ‖²/(2·smoothing), a smooth G with the same minimizers, for a convex G.

    Args:
        regularizer: A convex G.
        smoothing: Positive. The larger it is, the smoother the result.

    Returns:
        A `Regularizer`.

    >>> import regrew as rg
    >>> rg.prox.moreau_envelope(rg.prox.l1(1.0), 1.0).value([0.5, 3.0])  # Huber's function
    Array(2.625, dtype=float32)
    """
    smoothing = arguments.single("smoothing", arguments.positive("smoothing", smoothing))
    return _of("moreau_envelope", regularizer, lambda terms: _Envelope(terms, smoothing))


def custom(
    value: Callable[[Array], Array],
    prox: Callable[[Array, Array], Array],
    *,
    acts_on: Literal["entry", "leaf", "tree"] = "leaf",
    convex: bool = True,
) -> Regularizer:
    """Returns your own regularizer, from `value(x)` and `prox(x, step)` for one array.

    Args:
        value: Gives a scalar, or an array whose entries are summed.
        prox: Gives argmin_u value(u) + ‖u − x‖² / (2·step).
        acts_on: With "leaf", x is each leaf in turn; with "tree", all leaves as one vector. "entry" is "leaf" for
            functions that act entry by entry, and whose step may then be an array.
        convex: Whether the function is convex.

    Returns:
        A `Regularizer`.

    >>> import regrew as rg
    >>> ridge = rg.prox.custom(lambda x: x**2 / 2, lambda x, step: x / (1 + step), acts_on="entry")
    >>> ridge.prox([2.0, 4.0], 1.0)
    Array([1., 2.], dtype=float32)
    """
    checks.one_of("acts_on", acts_on, ("entry", "leaf", "tree"))
    if not (callable(value) and callable(prox)):
        raise TypeError(f"value and prox must be functions; got {value!r} and {prox!r}")

    def checked_prox(x: Array, step: Array) -> Array:
        result = jnp.asarray(prox(x, step), x.dtype)
        if result.shape != x.shape:
            raise ValueError(f"prox must return its input's shape, {x.shape}; got {result.shape}")
        return result

    checked_prox.__module__ = None  # pyright: ignore  # it is not the package's own: see `Properties.foreign`
    return Regularizer((Atom({}, {}, Rule("custom", checked_prox, value, convex), Scope[acts_on.upper()]),))
