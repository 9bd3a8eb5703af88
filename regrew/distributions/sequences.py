"""Token sequences from an autoregressive model."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from regrew.core import checks, programs
from regrew.core.control import any_across_vmap
from regrew.core.parts import Part, static
from regrew.core.types import Array, Key, Scalar, Tree
from regrew.distributions.discrete import Categorical

_LARGE_VOCABULARY, _BLOCK = 2048, 256


class CausalModel(Part):
    """A model of one sequence that keeps a cache, so that it reads each token once.

    Declare the weights as fields, as in a dataclass, and write two methods. `Sequences` and `rg.lm.Model` take it.

    >>> class Bigram(CausalModel):
    ...     table: jax.Array
    ...
    ...     def prefill(self, tokens, mask, room):
    ...         return ()
    ...
    ...     def extend(self, cache, tokens):
    ...         return self.table[tokens], cache
    >>> Sequences(Bigram(jnp.roll(jnp.eye(3), 1, 1)), [0], 4).mode().tolist()
    [1, 2, 0, 1]
    """

    @abc.abstractmethod
    def prefill(self, tokens: Array, mask: Array, room: int) -> Tree:
        """Reads the start of a sequence.

        Args:
            tokens: (time,), padded on the left. It may be empty.
            mask: (time,), False at the padding.
            room: The most tokens that `extend` will add in all.

        Returns:
            The cache: any pytree of arrays.
        """

    @abc.abstractmethod
    def extend(self, cache: Tree, tokens: Array) -> tuple[Array, Tree]:
        """Reads further tokens.

        Args:
            cache: From `prefill` or `extend`.
            tokens: (time,).

        Returns:
            Logits (time, vocabulary), whose row t predicts the token after token t, and a cache of the same shapes.
        """


class _Uncached(CausalModel):
    """A function of the whole sequence. Its padding moves to the end, which a causal model does not look at."""

    function: Callable[[Array], Array] = static()

    def prefill(self, tokens: Array, mask: Array, room: int) -> tuple[Array, Array]:
        filled = mask.sum(dtype=jnp.int32)
        return jnp.pad(jnp.roll(tokens, filled) if len(tokens) else tokens, (0, room)), filled

    def extend(self, cache: tuple[Array, Array], tokens: Array) -> tuple[Array, Tree]:
        inputs = jax.lax.dynamic_update_slice_in_dim(cache[0], tokens, cache[1], 0)
        logits = _checked(self.function(inputs), inputs)
        return jax.lax.dynamic_slice_in_dim(logits, cache[1], len(tokens)), (inputs, cache[1] + len(tokens))


class _Progress(NamedTuple):
    position: Array
    ended: Array
    last: Array
    cache: Tree
    tokens: Array
    log_probs: Array


class Sequences:
    """Up to `length` tokens after a prompt. A sequence keeps its end token, and is padded after it.

    Sampling stops at the end token. Under `vmap` it stops when every sequence has ended, and a prompt that is not
    mapped is read once.

    Args:
        model: A `CausalModel`. Or a function from tokens (time,) to logits (time, vocabulary), where row t predicts
            token t + 1 and sees no later token; it has no cache, so sampling runs it anew for each token.
        prompt: At least one token, such as a start token. Pad prompts of different lengths on the left.
        length: The most tokens to generate.
        end: The token that ends a sequence, several such tokens, or None if they all run to `length`.
        pad: What follows the end token; the first of `end` by default. If given, it is also the prompt's padding,
            up to the first other token.
        prompt_mask: False at the prompt's padding, on either side. Give it if a prompt may begin with `pad`.
        temperature: Divides the logits, for samples and log-probabilities alike.

    >>> uniform = lambda tokens: jnp.zeros((len(tokens), 2))
    >>> round(float(jnp.exp(Sequences(uniform, [1], 3, end=0).log_prob([1, 0, 0]))), 2)
    0.25
    """

    def __init__(
        self,
        model: CausalModel | Callable[[Array], Array],
        prompt: Any,
        length: int,
        end: int | Sequence[int] | None = None,
        pad: int | None = None,
        *,
        prompt_mask: Any = None,
        temperature: Scalar = 1.0,
    ) -> None:
        self.model = model if isinstance(model, CausalModel) else _Uncached(model)
        self.prompt, self.prompt_mask = _padded_on_the_left(prompt, prompt_mask, pad)
        self.length, self.end = checks.count("length", length), end_tokens(end)
        self.pad = next(iter(self.end), 0) if pad is None else pad
        checks.positive("temperature", temperature)
        self.temperature = temperature

    def sample(self, key: Key) -> Array:
        return self.generate(key)[0]

    def mode(self) -> Array:
        """Returns the greedy sequence."""
        return self.generate(None)[0]

    def generate(self, key: Key | None) -> tuple[Array, Array]:
        """Returns a sample, or with no key the greedy sequence, and `log_probs` of it, which have no derivative."""
        return programs.call(self._generate, None if key is None else jax.random.split(key, self.length))

    def mask(self, tokens: Any) -> Array:
        """Says which tokens were generated: those up to and with the first end token."""
        ends = self._is_end(jnp.asarray(tokens))
        return jnp.cumsum(ends, -1) - ends == 0

    def log_probs(self, tokens: Any) -> Array:
        """Returns each token's log-probability given those before it, and 0 after the end."""
        tokens = checks.array("tokens", tokens).astype(jnp.int32)
        # A padding token may lie outside the model's vocabulary, and nothing after the end matters.
        inputs = jnp.concatenate([self.prompt[-1:], jnp.where(self.mask(tokens), tokens, 0)[:-1]])
        logits, _ = self._extend(self._prefill(len(tokens)), inputs)
        return jnp.where(self.mask(tokens), token_log_probs(logits, tokens), 0)

    def log_prob(self, tokens: Any) -> Array:
        return self.log_probs(tokens).sum()

    def _is_end(self, tokens: Array) -> Array:
        return jnp.isin(tokens, np.array(self.end, np.int32))

    def _prefill(self, room: int) -> Tree:
        """Leaves the prompt's last token to `extend`, so that logits are computed only where a token is drawn."""
        return self.model.prefill(self.prompt[:-1], self.prompt_mask[:-1], room)

    def _extend(self, cache: Tree, tokens: Array) -> tuple[Array, Tree]:
        logits, cache = self.model.extend(cache, tokens)
        size = _checked(logits, tokens).shape[1]
        if not all(0 <= token < size for token in self.end):
            raise ValueError(f"end must be among the model's {size} tokens; got {list(self.end)}")
        return checks.precise(logits) / self.temperature, cache

    def _generate(self, keys: Key | None) -> tuple[Array, Array]:
        def unfinished(now: _Progress) -> Array:
            return any_across_vmap(~now.ended) & (now.position < self.length)

        def advance(now: _Progress) -> _Progress:
            (logits,), cache = jax.lax.stop_gradient(self._extend(now.cache, now.last[None]))
            token = Categorical(logits).mode() if keys is None else _draw(keys[now.position], logits)
            here = (jnp.arange(self.length) == now.position) & ~now.ended
            tokens = jnp.where(here, token, now.tokens)
            log_probs = jnp.where(here, token_log_probs(logits, token).astype(float), now.log_probs)
            return _Progress(now.position + 1, now.ended | self._is_end(token), token, cache, tokens, log_probs)

        cache, padding = jax.lax.stop_gradient(self._prefill(self.length)), jnp.full(self.length, self.pad, jnp.int32)
        start = _Progress(jnp.int32(0), jnp.array(False), self.prompt[-1], cache, padding, jnp.zeros(self.length))
        last = jax.lax.while_loop(unfinished, advance, start)
        return last.tokens, last.log_probs


def end_tokens(end: Any) -> tuple[int, ...]:
    """Returns None, a token or several tokens as a tuple."""
    tokens = () if end is None else np.ravel(list(end) if isinstance(end, set | frozenset) else end).tolist()
    return tuple(checks.count("end", token, least=0) for token in tokens)


def token_log_probs(logits: Array, tokens: Array) -> Array:
    """Returns log-softmax of `logits` (..., vocabulary) at `tokens` (...), and −inf outside the vocabulary."""
    chosen = jnp.take_along_axis(logits, tokens[..., None], -1, mode="clip")[..., 0]
    return jnp.where((tokens >= 0) & (tokens < logits.shape[-1]), chosen - jax.nn.logsumexp(logits, -1), -jnp.inf)


def _draw(key: Key, logits: Array) -> Array:
    """In a large vocabulary it draws a block and then a token in it, which takes far fewer random numbers."""
    if len(logits) < _LARGE_VOCABULARY:
        return Categorical(logits).sample(key)
    blocks = jnp.pad(logits, (0, -len(logits) % _BLOCK), constant_values=-jnp.inf).reshape(-1, _BLOCK)
    outer, inner = jax.random.split(key)
    block = Categorical(jax.nn.logsumexp(blocks, 1)).sample(outer)
    return block * _BLOCK + Categorical(blocks[block]).sample(inner)


def _checked(logits: Array, tokens: Array) -> Array:
    if logits.ndim != 2 or len(logits) != len(tokens):
        raise ValueError(f"model must return logits ({len(tokens)}, vocabulary); got shape {logits.shape}")
    return logits


def _padded_on_the_left(prompt: Any, mask: Any, pad: int | None) -> tuple[Array, Array]:
    """Returns the prompt with its padding first and set to token 0, and its mask."""
    prompt = jnp.atleast_1d(checks.array("prompt", prompt).astype(jnp.int32))
    if prompt.ndim != 1 or not prompt.size:
        raise ValueError(f"prompt must be a vector of at least one token; got shape {prompt.shape}")
    if mask is None:
        mask = jnp.ones(len(prompt), bool) if pad is None else (jnp.cumsum(prompt != pad) > 0).at[-1].set(True)
    else:
        checks.require("prompt_mask", mask, np.any, "true at one token or more")
        mask = checks.array("prompt_mask", mask).astype(bool)
        if mask.shape != prompt.shape:
            raise ValueError(f"prompt_mask must have the prompt's shape, {prompt.shape}; got shape {mask.shape}")
        order = jnp.argsort(mask, stable=True)
        prompt, mask = prompt[order], mask[order]
    return jnp.where(mask, prompt, 0), mask
