"""Choices and bits."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from regrew.core.checks import precise
from regrew.core.control import fold
from regrew.core.parts import static
from regrew.core.types import Array, Key
from regrew.distributions.base import Distribution, jit_method


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Categorical(Distribution):
    """A choice along the last axis of `logits`, counted from `start`, among those where `mask` is true.

    Args:
        logits: Log-probabilities, up to a constant.
        mask: Which options are allowed, or None for all.
        start: The number of the first option, or None for 0.
        event_dims: How many last axes of a sample are one event, which `log_prob` sums over.

    >>> import regrew as rg
    >>> round(float(rg.distributions.Categorical([0, 0, 0], mask=[True, True, False]).entropy()), 4)
    0.6931
    """

    logits: Any
    mask: Any = None
    start: Any = None
    event_dims: int = static(default=0)

    @property
    def log_probs(self) -> Array:
        """NaN if the mask allows nothing."""
        logits = self._masked()
        shifted = logits - jax.lax.stop_gradient(fold(jnp.maximum, logits))[..., None]
        return shifted - jnp.log(fold(jnp.add, jnp.exp(shifted)))[..., None]

    def noise(self, key: Key, samples: tuple[int, ...] = ()) -> Array:
        logits = self._masked()
        return jax.random.gumbel(key, samples + logits.shape, logits.dtype)

    def from_noise(self, noise: Any) -> Array:
        choice = jnp.argmax(self._masked() + noise, -1).astype(jnp.int32)
        return choice if self.start is None else choice + jnp.asarray(self.start, jnp.int32)

    @jit_method
    def log_prob(self, x: Any) -> Array:
        index = jnp.asarray(x) if self.start is None else jnp.asarray(x) - self.start
        log_probs = self.log_probs
        chosen = index[..., None] == jnp.arange(log_probs.shape[-1])
        known = (index >= 0) & (index < log_probs.shape[-1])
        return self._summed(jnp.where(known, fold(jnp.add, jnp.where(chosen, log_probs, 0)), -jnp.inf))

    @jit_method
    def mode(self) -> Array:
        return self.from_noise(0)

    def entropy(self) -> Array:
        return -self._expected(self.log_probs)

    def kl_divergence(self, other: Categorical) -> Array:
        return self._expected(self.log_probs) - self._expected(other.log_probs)

    def _masked(self) -> Array:
        logits = precise(self.logits)
        return logits if self.mask is None else jnp.where(jnp.asarray(self.mask, bool), logits, -jnp.inf)

    def _expected(self, values: Array) -> Array:
        log_probs = self.log_probs
        return self._summed((jnp.exp(log_probs) * jnp.where(jnp.isneginf(log_probs), 0, values)).sum(-1))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Bits(Distribution):
    """Independent zeros and ones along the last axis, each one with probability sigmoid(logit).

    Args:
        logits: The log-odds of each 1.
        event_dims: How many last axes of a sample are one event, which `log_prob` sums over.

    >>> import regrew as rg
    >>> rg.distributions.Bits([2.0, -1.0]).mode().tolist()
    [1, 0]
    """

    logits: Any
    event_dims: int = static(default=1)

    def noise(self, key: Key, samples: tuple[int, ...] = ()) -> Array:
        return jax.random.uniform(key, samples + jnp.shape(self.logits), precise(self.logits).dtype)

    def from_noise(self, noise: Any) -> Array:
        return (noise < jax.nn.sigmoid(precise(self.logits))).astype(jnp.int32)

    @jit_method
    def log_prob(self, x: Any) -> Array:
        logits, x = precise(self.logits), jnp.asarray(x)
        # Two functions of the logits serve a whole batch of samples.
        return self._summed(jnp.where(x, jax.nn.log_sigmoid(logits), jax.nn.log_sigmoid(-logits)))

    @jit_method
    def mode(self) -> Array:
        return self.from_noise(0.5)

    def entropy(self) -> Array:
        logits = precise(self.logits)
        sides = jnp.stack([jax.nn.log_sigmoid(logits), jax.nn.log_sigmoid(-logits)], -1)
        return Categorical(sides, event_dims=self.event_dims).entropy()
