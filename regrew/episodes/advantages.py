"""Sums of rewards to come. Arrays are (time, lanes, channels), or broadcast to it."""

from typing import Any

import jax
import jax.numpy as jnp

from regrew.core import devices, moments
from regrew.core.types import Array
from regrew.problems.lanes import Lanes


def to_go(terms: Array, factors: Array) -> Array:
    """Returns S_t = terms_t + factors_t · S_{t+1}."""

    def joined(later: tuple[Array, Array], earlier: tuple[Array, Array]) -> tuple[Array, Array]:
        (term, factor), (later_term, later_factor) = earlier, later
        return term + factor * later_term, factor * later_factor

    def back(later: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        term, factor = step
        total = term + factor * later
        return total, total

    steps = terms, factors.astype(terms.dtype)
    if devices.on_cpu():
        return jax.lax.scan(back, jnp.zeros_like(terms[0]), steps, reverse=True)[1]
    return jax.lax.associative_scan(joined, steps, reverse=True)[0]  # log₂(time) kernels, not one for each step


def differences(rewards: Any, values: Array, next_values: Array, discount: Any, terminated: Array) -> Array:
    """Returns δ = r + γV(s′) − V(s). A terminal state is worth 0; a truncated one keeps its value."""
    return rewards + jnp.where(terminated, 0, discount * next_values) - values


def leave_one_out(returns: Array, alive: Array, lanes: Lanes) -> Array:
    """Subtracts the mean of the other lanes still alive at that time, which knows nothing of this lane's actions."""
    if lanes.padded:
        alive = alive & lanes.real()[:, None]
    count = lanes.combine(alive.sum(1, keepdims=True))

    def mean(values: Array) -> Array:
        return lanes.combine(jnp.where(alive, values, 0).sum(1, keepdims=True)) / jnp.maximum(count, 1)

    centred = (returns - moments.centre(returns, mean)) * count / jnp.maximum(count - 1, 1)
    return jnp.where(alive, jnp.where(count > 1, centred, returns), 0)
