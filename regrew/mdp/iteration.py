"""Modified policy iteration, carried out on advantages.

The loop never forms r + γPV − V from V. It keeps that table, and moves it by γPδ − δ when V moves by δ. So
rounding is relative to what is left to correct, not to V, and float32 converges at any discount. With the
residual ρ(s) = max_a advantage(s, a), the values are within max|ρ| / (1 − γ) of the optimal ones.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from regrew.core.control import unpacked
from regrew.core.types import Array, Scalar, Tree
from regrew.mdp.kernel import AnyKernel

MAX_ITERATIONS = 100_000
# An evaluation runs in blocks of sweeps, until its change has shrunk by a forcing factor, at most this one.
_BLOCK, _MAX_BLOCKS, _FORCING = 4, 16, 0.15
# A sparse chain of up to this many states is cheap to factorize.
_SMALL = 256
# A model that can be factorized is, if this many iterations of sweeps have not solved it.
_PATIENCE = 8


class Discounted(NamedTuple):
    """A kernel P with its discount γ, and 1 − γ."""

    kernel: AnyKernel
    discount: Array
    stopping: Array

    @property
    def factorizable(self) -> bool:
        return self.kernel.next_states is None or len(self.kernel.next_states) <= _SMALL

    def shaping(self, values: Array) -> Array:
        """Returns γP·values − values."""
        here = jnp.expand_dims(values, range(1, self.kernel.probabilities.ndim - 1))
        return self.discount * self.kernel.drift(values) - self.stopping * here

    def matrix(self) -> Array:
        """Returns I − γP for a chain."""
        identity = jnp.eye(len(self.kernel.probabilities), dtype=self.discount.dtype)
        return self.stopping * identity + self.discount * (identity - self.kernel.dense())


class Iterate(NamedTuple):
    values: Array  # (S,)
    advantages: Array  # (S, A): r + γP·values − values, plus `gain`
    residual: Array  # (S,): the best advantage of each state
    policy: Tree  # one that attains it
    gain: Array  # what all residuals had in common: it is in `values` already
    bound: Array  # on the distance from `values` to the answer, but for rounding
    progress: Array  # the bound, relative to the last iteration's
    size: Array  # of the largest value
    peak: Array  # the largest size since the advantages were last computed afresh
    iterations: Array

    @property
    def rounding(self) -> Array:
        return 16 * jnp.finfo(self.values.dtype).eps * self.size

    @property
    def stale(self) -> Array:
        """Says whether the values carry the rounding of much larger ones, met under an early, bad policy."""
        return self.peak > 2 * self.size


def iterate(
    model: Discounted,
    rewards: Array,
    best: Callable[[Array], Array],
    greedy: Callable[[Array, Array], Tree],
    chain: Callable[[Tree], AnyKernel],
    tolerance: Scalar | None = None,
    max_iterations: int | Array = MAX_ITERATIONS,
    grain: Scalar = 0.0,
) -> Iterate:
    """Solves best(r + γPV − V) = 0 for V.

    Args:
        best: Gives each state's best advantage. Adding a constant to the advantages must add it to this.
        greedy: Gives a policy that attains it, from the advantages and the iteration's number.
        chain: Gives that policy's kernel.
        tolerance: The error to stop at. None is twice the allowance for rounding.
        grain: The size of the terms that `best` adds up where its result is 0.
    """

    def centered(values: Array, advantages: Array, peak: Array, before: Array, iterations: Array) -> Iterate:
        # A constant residual is the slowest to decay, and is solved at once. Taking only the part that all
        # states share, not their midpoint, leaves the zero of an absorbing state exact.
        residual = best(advantages)
        low, high = extremes(residual)
        gain = jnp.clip(0, low, high)
        bound = jnp.maximum(high - gain, gain - low) / model.stopping
        values += gain / model.stopping
        size = jnp.max(jnp.abs(values)) + grain / model.stopping
        # The policy is carried, or XLA would search for it again in each table that it indexes.
        policy, peak = greedy(advantages, iterations), jnp.maximum(peak, size)
        return Iterate(values, advantages, residual - gain, policy, gain, bound, bound / before, size, peak, iterations)

    # What all rewards share is set aside, so that shifting them changes neither the accuracy nor the policy.
    zero = jnp.zeros((), rewards.dtype)
    start = centered(jnp.zeros(len(rewards), rewards.dtype), rewards, zero, zero, jnp.int32(0))
    offset, size = start.gain, zero + grain / model.stopping
    start = start._replace(values=jnp.zeros_like(start.values), progress=zero + 1, size=size, peak=size)

    def with_offset(at: Iterate) -> Iterate:
        level = offset / model.stopping
        return at._replace(values=at.values + level, size=at.size + jnp.abs(level))

    def goal(at: Iterate) -> Array:
        return at.rounding if tolerance is None else jnp.maximum(tolerance - with_offset(at).rounding, at.rounding / 4)

    def run(evaluate: Callable[[Discounted, Array, Array], Array], limit: int | Array, start: Iterate) -> Iterate:
        def unfinished(at: Iterate) -> Array:
            return ((at.bound > goal(at)) | at.stale) & (at.iterations < limit)

        def improve(at: Iterate) -> Iterate:
            # Fast progress means that the policy has settled, so it is worth evaluating closely, but not past the goal.
            forcing = jnp.fmin(jnp.maximum(at.progress**2, goal(at) / at.bound / 2), _FORCING)
            move = evaluate(model._replace(kernel=chain(at.policy)), at.residual, forcing)
            values = at.values + move
            base = jnp.where(at.stale, rewards - offset, at.advantages - at.gain)
            # A `where` would be fused into the lookup of each successor, and double it.
            shift = jax.lax.cond(at.stale, lambda: values, lambda: move)
            return centered(values, base + model.shaping(shift), at.peak * ~at.stale, at.bound, at.iterations + 1)

        return jax.lax.while_loop(unfinished, improve, start)

    if not model.factorizable:
        return with_offset(run(_sweep, max_iterations, start))
    return with_offset(run(_factorize, max_iterations, run(_sweep, jnp.minimum(max_iterations, _PATIENCE), start)))


def extremes(values: Array) -> tuple[Array, Array]:
    return jnp.min(values), jnp.max(values)


def _factorize(chain: Discounted, rewards: Array, _forcing: Array) -> Array:
    return jnp.linalg.solve(chain.matrix(), rewards)


def _sweep(chain: Discounted, rewards: Array, forcing: Array) -> Array:
    """Returns the first terms of Σ (γP)ᵗ·rewards."""

    def span(values: Array) -> Array:
        low, high = extremes(values)
        return high - low

    def backup(values: Array) -> Array:
        return rewards + chain.discount * chain.kernel.expect(values)

    def block(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        values, _, blocks = carry
        before = jax.lax.fori_loop(0, _BLOCK - 1, lambda _, values: backup(values), values)
        values = backup(before)
        return values, span(values - before), blocks + 1

    change = span(rewards)
    return jax.lax.while_loop(
        unpacked(lambda _, last_change, blocks: (last_change > forcing * change) & (blocks < _MAX_BLOCKS)),
        block,
        (rewards, change, jnp.int32(0)),
    )[0]
