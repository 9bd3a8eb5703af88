"""Token sequences from an autoregressive model."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from regrew.core import checks, programs
from regrew.core.types import Array, Key
from regrew.distributions.discrete import Categorical


class Sequences:
    """Up to `length` tokens after a prompt. A sequence keeps its end token, and is padded after it.

    Args:
        model: Takes tokens (time,) and returns logits (time, vocabulary), where row t predicts token t + 1
            and sees no later token; for flax, `lambda tokens: network.apply(params, tokens)`.
        prompt: At least one token, such as a start token. Pad prompts of different lengths on the left.
        length: The most tokens to generate.
        end: The token that ends a sequence, or None if they all run to `length`.
        pad: What follows the end token; the end token itself by default.

    Sampling runs the model once for each token, and `log_prob` runs it once.
    """

    def __init__(
        self,
        model: Callable[[Array], Array],
        prompt: Any,
        length: int,
        end: int | None = None,
        pad: int | None = None,
    ) -> None:
        self.model, self.prompt = model, jnp.atleast_1d(checks.array("prompt", prompt).astype(jnp.int32))
        if self.prompt.ndim != 1 or not self.prompt.size:
            raise ValueError(f"prompt must be a vector of at least one token; got shape {self.prompt.shape}")
        self.length, self.end, self.pad = checks.count("length", length), end, end if pad is None else pad

    def sample(self, key: Key) -> Array:
        return programs.call(self._generate, jax.random.split(key, self.length))

    def mode(self) -> Array:
        """Returns the greedy sequence."""
        return programs.call(self._generate, None)

    def mask(self, tokens: Array) -> Array:
        """Says which tokens were generated: those up to and with the first end token."""
        ends = jnp.asarray(tokens) == (-1 if self.end is None else self.end)
        return jnp.cumsum(ends) - ends == 0

    def log_prob(self, tokens: Any) -> Array:
        tokens = checks.array("tokens", tokens).astype(jnp.int32)
        return jnp.where(self.mask(tokens), Categorical(self._logits(tokens)).log_prob(tokens), 0).sum()

    def _logits(self, tokens: Array) -> Array:
        # A padding token may lie outside the model's vocabulary, and nothing after the end matters.
        inputs = jnp.concatenate([self.prompt, jnp.where(self.mask(tokens), tokens, 0)[:-1]])
        logits = self.model(inputs)
        if logits.ndim != 2 or len(logits) != len(inputs):
            raise ValueError(f"model must return logits ({len(inputs)}, vocabulary); got shape {logits.shape}")
        if self.end is not None and not 0 <= self.end < logits.shape[1]:
            raise ValueError(f"end must be one of the model's {logits.shape[1]} tokens; got {self.end}")
        return logits[len(self.prompt) - 1 :]

    def _generate(self, keys: Key | None) -> Array:
        def extend(position: Array, tokens: Array) -> Array:
            choice = Categorical(self._logits(tokens)[position])
            return tokens.at[position].set(choice.mode() if keys is None else choice.sample(keys[position]))

        tokens = jax.lax.fori_loop(0, self.length, extend, jnp.zeros(self.length, jnp.int32))
        return tokens if self.pad is None else jnp.where(self.mask(tokens), tokens, self.pad)
