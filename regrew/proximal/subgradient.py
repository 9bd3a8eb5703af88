"""The proximal step with a carried subgradient u, for an optimizer that is given g + u.

With d its update, θ⁺ = prox_SG(θ + d + Su), and u moves toward the subgradient that this prox finds. Both rest only
where d = 0, so where g + u = 0. That holds for any S > 0, which sets only how fast u follows.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from regrew.core import moments
from regrew.core.types import Array, Scalar
from regrew.prox import solvers
from regrew.prox.leaves import Leaves, each, pick, same_step
from regrew.prox.sums import Sum
from regrew.proximal import metric
from regrew.proximal.updates import Stored, named, stored

SLOW_TRACKING = 0.03  # Where S is no longer than the optimizer's own step, u must average away the noise.
MEMORY = 10  # The steps that a running size averages over.
_STRETCH = 30  # S in units of the optimizer's own step, and so the gradients that u averages over at a kink.
_SQUARE_DECAY, _EPSILON = 0.999, 1e-8
_PROBE = 1e-3


class Sizes(NamedTuple):
    """Running means of |d| and |g + u|. Their ratio is the optimizer's step size, whatever it does inside."""

    move: Stored
    gradient: Stored


def step(
    regularizer: Sum, point: Leaves, moves: Leaves, steps: Leaves, subgradient: Leaves, tracking: Leaves
) -> tuple[Leaves, Leaves]:
    """Returns θ⁺, and u moved by the share `tracking` of the way to the subgradient at θ⁺."""
    moved = each(jnp.add, point, moves)
    targets = regularizer.prox(each(lambda h, s, u: h + s * u, moved, steps, subgradient), steps)

    def track(u: Array, h: Array, target: Array, step: Array, share: Array) -> Array:
        return u + jnp.where(step > 0, share * (h - target) / jnp.where(step > 0, step, 1), 0)

    return targets, each(track, subgradient, moved, targets, steps, tracking)


def first(regularizer: Sum, point: Leaves) -> Leaves:
    """Returns a subgradient near θ, from a prox that moves θ by about a thousandth of its size."""
    if not regularizer.convex or regularizer.constraint:
        return each(jnp.zeros_like, point)
    inside = regularizer.prox(point, same_step(0, point))

    def largest(leaves: Leaves) -> list[Array]:
        return [solvers.largest(pick(leaves, block.paths)) for block in regularizer.blocks]

    goals = [_PROBE * jnp.where(size > 0, size, 1) for size in largest(inside)]

    def pulls(lengths: list[Array]) -> tuple[Leaves, Leaves]:
        steps = Leaves()
        for block, length in zip(regularizer.blocks, lengths, strict=True):
            steps |= same_step(length, pick(inside, block.paths))
        return each(jnp.subtract, inside, regularizer.prox(inside, steps)), steps

    def adjust(_: Array, lengths: list[Array]) -> list[Array]:
        found = largest(pulls(lengths)[0])
        return jax.tree.map(
            lambda s, goal, moved: s * (goal / jnp.maximum(moved, _PROBE * goal)), lengths, goals, found
        )

    # Each round may change a step a thousandfold, so G's units do not matter.
    lengths = jax.lax.fori_loop(0, 8, adjust, list(map(jnp.ones_like, goals)))
    return each(jnp.divide, *pulls(jax.lax.stop_gradient(lengths)))


def measure(sizes: Sizes, moves: Leaves, gradient: Leaves) -> Sizes:
    """Updates the running sizes. A skipped step, or a gradient that is zero or not finite, says nothing."""

    def average(mean: Array, new: Array, g: Array) -> Array:
        return jnp.where((new != 0) & (g != 0) & jnp.isfinite(g), mean + (jnp.abs(new) - mean) / MEMORY, mean)

    given = stored(pick(gradient, moves))
    new = jax.lax.stop_gradient((Sizes(stored(moves), given), Sizes(given, given)))
    return jax.tree.map(average, sizes, *new)


def measured_steps(
    regularizer: Sum, point: Leaves, moves: Leaves, rate: Scalar, subgradient: Leaves, sizes: Sizes
) -> tuple[Leaves, Leaves]:
    """Returns S, which is many of the optimizer's own steps, and the share by which u tracks.

    With a share of 1 the optimizer runs on Robinson's normal map. An entry then leaves a kink only when the mean of
    several gradients says so, which keeps zeros under noise.
    """

    def resolved_move(x: Array, move: Array) -> Array:
        return jnp.where(move > 0, move + jnp.finfo(x.dtype).eps * jnp.abs(x), 0)

    def resolved_gradient(u: Array, g: Array) -> Array:
        return jnp.where(g > 0, g + jnp.finfo(u.dtype).eps ** 0.5 * jnp.abs(u), 0)

    def ratio(move: Array, g: Array, rate: Array) -> Array:
        return jax.lax.stop_gradient(jnp.where(g > 0, _STRETCH * move / jnp.where(g > 0, g, 1), rate))

    # Sizes below the rounding of θ and u would let that rounding drive u.
    move = _pooled(regularizer, each(resolved_move, point, named(sizes.move, point)))
    gradient = _pooled(regularizer, each(resolved_gradient, subgradient, named(sizes.gradient, point)))
    rates = same_step(rate, point)
    steps, tracking = each(ratio, move, gradient, rates), same_step(1, point)
    if not regularizer.convex:
        # A long step would jump to another local minimum, so u takes a part of a short one.
        short = each(lambda step, move, rate: jnp.minimum(step, jnp.maximum(rate, move)), steps, move, rates)
        tracking = each(lambda new, old: jnp.maximum(new / jnp.where(old > 0, old, 1), SLOW_TRACKING), short, steps)
        steps = short
    # G waits while the optimizer skips or accumulates.
    active = jnp.array([jnp.any(move != 0) for move in moves.values()]).any()
    return each(lambda step: jnp.where(active, step, 0), steps), tracking


def mean_square(moment: Leaves, gradient: Leaves, count: Array) -> Leaves:
    """Returns the moving average of squared gradients after `count` steps, with no bias toward its start."""
    weight = jnp.minimum((1 - _SQUARE_DECAY) / (1 - _SQUARE_DECAY ** count.astype(jnp.float32)), 1)
    return each(lambda old, g: moments.square(moments.blended(moments.root(old), g, weight)), moment, gradient)


def normalized_steps(regularizer: Sum, point: Leaves, rate: Scalar, moment: Leaves) -> Leaves:
    """Returns Adam's S = η/√v, capped so that G moves an entry by at most about η, and pooled where G needs that."""
    roots = each(moments.root, moment)
    floor = _EPSILON * moments.unit(moments.largest(roots))
    scales = each(lambda root: root + floor.astype(root.dtype), roots)
    if slopes := metric.pull(regularizer, point, rate):
        scales = each(jnp.maximum, scales, slopes)
    return each(jnp.divide, same_step(rate, point), _pooled(regularizer, scales))


def _pooled(regularizer: Sum, sizes: Leaves) -> Leaves:
    """Averages the sizes over each block whose prox takes a single step."""
    sizes = Leaves(sizes)
    for block in regularizer.blocks:
        if not block.metric:
            own = pick(sizes, block.paths)
            mean = sum(map(jnp.sum, own.values())) / max(sum(map(jnp.size, own.values())), 1)
            sizes |= each(lambda size, mean=mean: jnp.asarray(mean, size.dtype), own)
    return sizes
