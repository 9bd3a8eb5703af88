"""Answers to a batch of prompts, for as many prompts at a time as fit the memory."""

import jax
import jax.numpy as jnp

from regrew.core import devices
from regrew.core.arrays import bytes_of
from regrew.core.closures import hoist
from regrew.core.types import Array, Key
from regrew.distributions.sequences import Sequences
from regrew.lm.likelihood import Texts
from regrew.lm.network import TunableModel


def answers(
    network: TunableModel,
    prompts: Array,
    masks: Array,
    keys: Key,
    length: int,
    end: tuple[int, ...],
    temperature: float,
    greedy: bool,
) -> tuple[Texts, Array]:
    """Returns an answer for each of `keys` (prompts, answers), and the log-probabilities of its tokens."""
    network = network.for_sampling()

    def answer_prompt(prompt: Array, mask: Array, keys: Key) -> tuple[Array, Array, Array]:
        sequences = Sequences(network, prompt, length, end, prompt_mask=mask, temperature=temperature)
        tokens, log_probs = jax.vmap(lambda key: sequences.generate(None if greedy else key))(keys)
        return tokens, sequences.mask(tokens).sum(1, dtype=jnp.int32), log_probs

    def state() -> tuple[Array, object]:
        return network.extend(network.prefill(prompts[0, :-1], masks[0, :-1], length), prompts[0, -1:])

    size, each = len(prompts), 2 * keys.shape[1] * bytes_of(hoist(state).trace.shapes)
    parts = -(-size // max(devices.available_memory() // 8 // each, 1))
    # The last part repeats a prompt where it is short, so that every part runs the same compiled code.
    index = jnp.minimum(jnp.arange(parts * -(-size // parts)), size - 1).reshape(parts, -1)
    found = jax.lax.map(lambda index: jax.vmap(answer_prompt)(prompts[index], masks[index], keys[index]), index)
    tokens, lengths, log_probs = (jax.lax.collapse(leaf, 0, 2)[:size] for leaf in found)
    return Texts(prompts, masks, tokens, lengths), log_probs
