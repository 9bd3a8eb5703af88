"""What the proximal transforms share: their rate, their inputs, and updates that land where they should."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from regrew.core import chain
from regrew.core.checks import precise
from regrew.core.params import as_params, statistics_of, trained, with_statistics
from regrew.core.types import Array, Params, Scalar, Tree
from regrew.prox import arguments
from regrew.prox.leaves import Leaves, each, flatten, pick, replace
from regrew.prox.regularizer import Regularizer, or_zero
from regrew.prox.sums import Sum

Rate = Scalar | optax.Schedule
# Leaves in a state, in the order of their paths: flax serializes a tuple, and not an ordered dict.
Stored = tuple[Array, ...]


def checked_arguments(regularizer: Regularizer | None, learning_rate: Rate) -> tuple[Regularizer, Rate]:
    """Returns a transform's first two arguments. No regularizer is the empty sum."""
    regularizer = or_zero(regularizer)
    rate = learning_rate if callable(learning_rate) else arguments.number("learning_rate", learning_rate)
    return regularizer, rate


def rate_at(learning_rate: Rate, count: Array) -> Any:
    return learning_rate(count) if callable(learning_rate) else learning_rate


def stored(leaves: Leaves) -> Stored:
    return tuple(leaves.values())


def named(arrays: Stored, paths: Iterable[str]) -> Leaves:
    return Leaves(zip(paths, arrays, strict=True))


def half_precision(params: Params) -> Leaves:
    """Returns the leaves that are too coarse to take a small step."""
    return Leaves((path, leaf) for path, leaf in flatten(params).items() if leaf.dtype.itemsize < 4)


def widened(params: Params, remainder: Stored = ()) -> Params:
    """Returns the trained parameters in at least single precision, with what rounding took from them."""
    wide = jax.tree.map(precise, trained(params))
    if not remainder:
        return wide
    return replace(wide, each(jnp.add, named(remainder, half_precision(params)), flatten(wide)))


def remainder_of(exact: Leaves, params: Params, updates: Tree = None) -> Stored:
    """Returns what the half-precision parameters, after any updates, lack of the exact values."""
    coarse = half_precision(params)
    held = each(precise, coarse) if updates is None else each(_landed, coarse, flatten(updates))
    return stored(each(lambda held, x: jnp.where(jnp.isfinite(held), x - held, 0), held, exact))


def start(regularizer: Regularizer, params: Params) -> tuple[Params, Sum]:
    """Returns the first parameters as arrays, and G bound to them. An empty set is an error here."""
    params = as_params(params)
    bound = regularizer.bind(params)
    if bound.can_fail:  # Later, inside a compiled loop, it could only show as NaN.
        regularizer.prox(params)
    return params, bound


def inputs(
    name: str, regularizer: Regularizer, updates: Tree, params: Params, extra: dict[str, Any]
) -> tuple[Tree, Params]:
    """Returns the gradient, in the dtypes of the widened parameters, and the parameters as arrays."""
    if regularizer.terms:
        updates = chain.require_untouched(updates, extra, name)
    if params is None:
        raise ValueError(f"{name} needs the parameters: update(updates, state, params)")
    params = as_params(params)
    return like(widened(params), as_params(trained(updates))), params


def copy(tree: Tree) -> Tree:
    """Returns strongly typed copies, so that a state keeps its types and shares no buffer with θ."""
    return jax.tree.map(lambda leaf: jnp.array(leaf, jnp.result_type(leaf)), tree)


def like(template: Tree, tree: Tree) -> Tree:
    """Returns `tree` in the template's dtypes."""
    return jax.tree.map(lambda old, new: jnp.asarray(new).astype(jnp.result_type(old)), template, tree)


def updates_to(targets: Leaves, params: Params, regularizer: Sum, others: Tree) -> Tree:
    """Returns updates that take the given leaves to `targets`. Other leaves get those in `others`.

    θ + (target − θ) can round to just outside a bound, so such an update is moved inward by its last digit.
    A target of zero is met exactly as it is.
    """
    old = pick(flatten(params), targets)
    updates = each(_difference, old, targets)
    landed = each(_landed, old, updates)
    inside = regularizer.clip(landed)

    def correct(update: Array, landed: Array, inside: Array, x: Array) -> Array:
        if inside is landed:
            return update
        digit = jax.lax.stop_gradient(jnp.abs(update)) * float(jnp.finfo(x.dtype).eps)
        inside = rounded(inside, x.dtype)
        return update + jnp.where(inside > landed, digit, jnp.where(inside < landed, -digit, 0))

    others = like(trained(params), others)
    return as_updates(replace(others, each(correct, updates, landed, inside, old)), params)


def as_updates(moves: Tree, params: Params) -> Tree:
    """Returns the trained parameters' moves, with zeros for a policy's statistics."""
    return with_statistics(moves, optax.tree.zeros_like(statistics_of(params)))


def rounded(x: Array, dtype: Any) -> Array:
    """Returns the nearest values that `dtype` holds. A cast there and back would be optimized away."""
    if x.dtype == dtype:
        return x
    info = jnp.finfo(dtype)
    nearest = jax.lax.reduce_precision(x, info.nexp, info.nmant)
    if info.nexp == jnp.finfo(x.dtype).nexp:
        return nearest
    spacing = float(info.smallest_subnormal)  # reduce_precision flushes subnormal numbers, and float16 needs them.
    return jnp.where(jnp.abs(x) < float(info.tiny), jnp.round(x / spacing) * spacing, nearest)


def _difference(x: Array, target: Array) -> Array:
    if x.dtype == target.dtype:
        return target - x
    # A parameter may be infinite, as a forbidden action's logit is.
    return jnp.where(target == x, 0, rounded(rounded(target, x.dtype) - precise(x), x.dtype))


def _landed(x: Array, update: Array) -> Array:
    return rounded(precise(x) + precise(update), x.dtype)
