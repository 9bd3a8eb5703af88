"""Sums of rewards to come. Arrays are (time, lanes, channels), or broadcast to it."""

from typing import Any

import jax
import jax.numpy as jnp

from regrew.core.types import Array
from regrew.problems.lanes import Lanes


def to_go(terms: Array, factors: Array) -> Array:
    """Returns S_t = terms_t + factors_t · S_{t+1}."""

    def back(later: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        total = inputs[0] + inputs[1] * later
        return total, total

    return jax.lax.scan(back, jnp.zeros_like(terms[0]), (terms, factors.astype(terms.dtype)), reverse=True)[1]


def differences(rewards: Any, values: Array, next_values: Array, discount: Any, terminated: Array) -> Array:
    """Returns δ = r + γV(s′) − V(s). A terminal state is worth 0; a truncated one keeps its value."""
    return rewards + jnp.where(terminated, 0, discount * next_values) - values


def less_the_others(returns: Array, alive: Array, lanes: Lanes) -> Array:
    """Subtracts the mean of the other lanes still alive at that time, which knows nothing of this lane's actions."""
    if lanes.padded:
        alive = alive & lanes.real()[:, None]
    total, count = lanes.combine((jnp.where(alive, returns, 0).sum(1, keepdims=True), alive.sum(1, keepdims=True)))
    return jnp.where(alive, returns - (total - returns) / jnp.maximum(count - 1, 1), 0)
