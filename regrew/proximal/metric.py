"""The proximal step in an optimizer's own metric S: its update is −S times the gradient, or times its average."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from regrew.core.control import any_across_vmap
from regrew.core.types import Array, Scalar, Tree
from regrew.prox.leaves import Leaves, each, flatten, pick, same_step
from regrew.prox.solvers import divide
from regrew.prox.sums import Sum
from regrew.proximal.optimizers import adam_field, has_fixed_decay

# An optimizer's update, as a function of the gradient and the state.
Update = Callable[[Tree, optax.OptState], tuple[Tree, optax.OptState]]


class Response(NamedTuple):
    """How one step of Adam or its kin responds to its moving average of gradients, by path.

    Attributes:
        decay: The slope of the new average in the old one, β₁.
        slopes: The slope of the update in the old average, or at β₁ = 0 the new. A frozen leaf has no other field.
        taken: Steps taken, t.
    """

    decay: Leaves
    slopes: Leaves
    taken: Leaves

    def steps(self, intake: Leaves) -> Leaves:
        """Returns S, if the average takes in (1 − β₁)·intake of a gradient, and so holds (1 − β₁ᵗ)·intake by now."""
        decay = pick(self.decay, filter(intake.__contains__, self.decay))
        factors = each(lambda b1, t, share: share * divide(b1**t - 1, b1, -1), decay, self.taken, intake)
        return self.slopes | each(jnp.multiply, factors, self.slopes)


def scaled_step(
    regularizer: Sum, point: Leaves, moves: Leaves, update: Update, gradient: Tree, state: optax.OptState
) -> Leaves:
    """Returns prox_SG(θ + d) for an update d = −Sg + b, with one S for each leaf."""
    slopes = flatten(jax.jvp(lambda g: update(g, state)[0], (gradient,), (optax.tree.ones_like(gradient),))[1])
    steps, moves = each(lambda x, slope: -_scalar(slope).astype(x.dtype), point, slopes), Leaves(moves)
    for block in regularizer.blocks:
        own = Leaves((path, steps[path]) for path in block.paths if point[path].size)
        if len(own) > 1:  # Coupled leaves share the shortest of their steps.
            shared = same_step(jnp.min(jnp.array(list(own.values()))), own)
            moves |= each(lambda old, new, move: move * (new / jnp.where(old > 0, old, 1)), own, shared, moves)
            steps |= shared
    return regularizer.prox(each(jnp.add, point, moves), steps)


def response(update: Update, gradient: Tree, state: optax.OptState) -> Response:
    """Differentiates an update with respect to the moving average, in which it is linear."""

    def is_adam(node: Tree) -> bool:
        return isinstance(node, optax.ScaleByAdamState)

    def raised(amount: Scalar) -> tuple[tuple[Leaves, Leaves], Leaves]:
        def add(node: Tree) -> Tree:
            return node._replace(mu=jax.tree.map(lambda mu: mu + amount, node.mu)) if is_adam(node) else node

        moves, new = update(gradient, jax.tree.map(add, state, is_leaf=is_adam))
        return (adam_field(new, "mu"), flatten(moves)), adam_field(new, "count")

    _, (decays, slopes), counts = jax.jvp(raised, (0.0,), (1.0,), has_aux=True)
    decay = each(_scalar, decays)
    if has_fixed_decay(update, gradient, state):
        return Response(decay, slopes, counts)

    def without_memory() -> Leaves:
        """At β₁ = 0 the old average has no effect. But the gradient's sign reaches the update only through the new."""
        nonzero = jax.tree.map(lambda g: jnp.where(g == 0, jnp.finfo(g.dtype).tiny ** 0.5, g), gradient)
        (ahead, new), (behind, _) = update(nonzero, state), update(optax.tree.scale(-1, nonzero), state)

        def secant(b1: Array, slope: Array, ahead: Array, behind: Array, mean: Array) -> Array:
            return jnp.where(b1 == 0, divide(ahead - behind, 2 * mean), slope).astype(slope.dtype)

        return slopes | each(secant, decay, slopes, flatten(ahead), flatten(behind), adam_field(new, "mu"))

    forgets = any_across_vmap(jnp.any(jnp.array(list(decay.values())) == 0))
    return Response(decay, jax.lax.cond(forgets, without_memory, lambda: slopes), counts)


def intake(update: Update, gradient: Tree, state: optax.OptState, decay: Leaves) -> Leaves:
    """Returns the factor by which the gradient is scaled before it reaches the moving average."""
    ones = optax.tree.ones_like(gradient)
    slopes = jax.jvp(lambda g: adam_field(update(g, state)[1], "mu"), (ones,), (ones,))[1]
    return each(lambda b1, slope: _scalar(slope) / (1 - b1), decay, slopes)


def received(gradient: Leaves, old: optax.OptState, new: optax.OptState, decay: Leaves) -> Leaves:
    """Returns what the moving average took in: exactly the gradient, wherever nothing clipped it."""

    def recover(b1: Array, g: Array, before: Array, after: Array) -> Array:
        taken = after - b1 * before
        rounding = 8 * jnp.finfo(g.dtype).eps * (jnp.abs(before) + jnp.abs(g))
        return jnp.where(jnp.isfinite(g) & (jnp.abs(taken - (1 - b1) * g) <= rounding), g, taken / (1 - b1))

    return gradient | each(recover, decay, gradient, adam_field(old, "mu"), adam_field(new, "mu"))


def capped(
    regularizer: Sum, point: Leaves, moves: Leaves, steps: Leaves, rate: Scalar, subgradient: Leaves | None
) -> tuple[Leaves, Leaves]:
    """Shortens moves and steps alike, so that G moves an entry by at most about η.

    Otherwise one batch with no gradient would give a step of η/ε, and an l1 penalty would erase the network.
    """
    slopes = pull(regularizer, point, rate, subgradient)
    if slopes is None:
        return moves, steps
    inverses = each(_inverse, same_step(rate, point))
    shares = each(lambda slope, step, inverse: 1 / jnp.maximum(slope * (step * inverse), 1), slopes, steps, inverses)
    return each(jnp.multiply, shares, moves), each(jnp.multiply, shares, steps)


def pull(regularizer: Sum, point: Leaves, rate: Scalar, subgradient: Leaves | None = None) -> Leaves | None:
    """Returns the size of G's slope over a step of η, less a carried subgradient. A set has none."""
    if regularizer.constraint:
        return None
    steps = same_step(rate, point)
    start = point if subgradient is None else each(lambda x, s, u: x + s * u, point, steps, subgradient)
    pulled = pick(regularizer.prox(start, steps), point)
    return each(lambda x, pulled, step: jnp.abs(x - pulled) * _inverse(step), point, pulled, steps)


def _inverse(step: Array) -> Array:
    return 1 / jnp.where(step > 0, step, jnp.inf)


def _scalar(uniform: Array) -> Array:
    """Returns the value that all entries share. XLA computes only the entry that a slice picks."""
    if not uniform.size:
        return jnp.sum(uniform)
    return jnp.max(uniform) if any(jax.typeof(uniform).sharding.spec) else uniform[(0,) * uniform.ndim]
