"""The log-probabilities of given answers, and their gradient, a part at a time.

A prompt is read once. Its answers, without their padding, are laid end to end in rows of a fixed width, and only the
rows that hold any are computed. The gradient is summed row by row, so memory holds one prompt and one row.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from regrew.core import checks, devices
from regrew.core.types import Array, Tree
from regrew.distributions.sequences import token_log_probs
from regrew.lm.network import TunableModel, Weights, is_floating

_CPU_WIDTH, _ACCELERATOR_WIDTH = 128, 1024  # tokens that make a product worth reading the weights for


class Texts(NamedTuple):
    """Prompts and their answers. An answer of length 0 is skipped."""

    prompt: Array  # (prompts, time)
    mask: Array
    tokens: Array  # (prompts, answers, length)
    lengths: Array  # (prompts, answers)


class _Packed(NamedTuple):
    """One prompt's answers."""

    inputs: Array  # (rows, width)
    positions: Array
    targets: Array
    places: Array  # (answers, length): each token's index in the flattened rows; past their end for padding
    rows: Array  # how many hold tokens

    def laid_out(self, values: Array) -> Array:
        return _laid_out(values, self.places, self.inputs.shape)


def _packed(texts: Texts, packs: bool) -> _Packed:
    answers, length = texts.tokens.shape
    wanted = _CPU_WIDTH if devices.on_cpu() else _ACCELERATOR_WIDTH
    together = min(max(wanted // length, 1), answers) if packs else 1
    width, positions = together * length, jnp.broadcast_to(jnp.arange(length), (answers, length))

    def place(end: Array, size: Array) -> tuple[Array, Array]:
        start = jnp.where(end % width + size > width, end + -end % width, end)
        return start + size, start

    sizes = texts.lengths if packs else jnp.where(texts.lengths > 0, length, 0)
    end, starts = jax.lax.scan(place, jnp.int32(0), sizes.astype(jnp.int32))
    shape = -(-answers // together), width
    places = jnp.where(positions < texts.lengths[:, None], starts[:, None] + positions, shape[0] * width)
    inputs = jnp.roll(texts.tokens, 1, 1).at[:, 0].set(texts.prompt[-1])
    inputs, positions, targets = (_laid_out(x, places, shape) for x in (inputs, positions, texts.tokens))
    return _Packed(inputs, positions, targets, places, -(-end // width))


def _laid_out(values: Array, places: Array, shape: tuple[int, ...]) -> Array:
    return jnp.zeros(shape, values.dtype).ravel().at[places].set(values, mode="drop").reshape(shape)


def _prefill(network: TunableModel, texts: Texts) -> Tree:
    return network.prefill(texts.prompt[:-1], texts.mask[:-1], 0 if network.packs else texts.tokens.shape[1])


def _row(temperature: float, network: TunableModel, cache: Tree, packed: _Packed, row: Array) -> Array:
    logits = network.logits(cache, packed.inputs[row], packed.positions[row])
    return token_log_probs(checks.precise(logits) / temperature, packed.targets[row]).astype(float)


def _over_prompts(visit: Callable[[Array, Texts, Any], Any], texts: Texts, start: Any) -> Any:
    """Folds `visit(index, one prompt's texts, carry)` over the prompts that have an answer."""
    wanted = texts.lengths.any(1)
    order = jnp.argsort(~wanted, stable=True)

    def body(turn: Array, carry: Any) -> Any:
        return visit(order[turn], jax.tree.map(lambda leaf: leaf[order[turn]], texts), carry)

    return jax.lax.fori_loop(0, wanted.sum(), body, start)


def log_probs(temperature: float, network: TunableModel, texts: Texts) -> Array:
    """Returns each token's log-probability, (prompts, answers, length), and 0 after an answer's end."""

    def visit(index: Array, texts: Texts, found: Array) -> Array:
        cache, packed = _prefill(network, texts), _packed(texts, network.packs)

        def add_row(row: Array, rows: Array) -> Array:
            return rows.at[row].set(_row(temperature, network, cache, packed, row))

        rows = jax.lax.fori_loop(0, packed.rows, add_row, jnp.zeros(packed.inputs.shape))
        return found.at[index].set(rows.ravel().at[packed.places].get(mode="fill", fill_value=0))

    return _over_prompts(visit, texts, jnp.zeros(texts.tokens.shape))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def tuned_log_probs(temperature: float, network: TunableModel, params: Weights, texts: Texts) -> Array:
    """`log_probs` with a gradient in `params`. That makes its own forward pass, so an unused value costs nothing."""
    return log_probs(temperature, network.tuned(params), texts)


def _forward(temperature: float, network: TunableModel, params: Weights, texts: Texts) -> tuple[Array, Any]:
    return log_probs(temperature, network.tuned(params), texts), (network, params, texts)


def _backward(
    temperature: float, kept: tuple[TunableModel, Weights, Texts], slopes: Array
) -> tuple[None, Weights, None]:
    network, params, texts = kept[0].for_gradient(), *kept[1:]

    def visit(index: Array, texts: Texts, total: Weights) -> Weights:
        def read_prompt(params: Weights) -> tuple[list[Array], Tree]:
            cache = _prefill(network.tuned(params), texts)
            return list(filter(is_floating, jax.tree.leaves(cache))), cache

        floats, through_prompt, cache = jax.vjp(read_prompt, params, has_aux=True)
        packed = _packed(texts, network.packs)
        row_slopes = packed.laid_out(slopes[index])

        def add_row(row: Array, sums: tuple[Weights, list[Array]]) -> tuple[Weights, list[Array]]:
            def read_row(params: Weights, floats: list[Array]) -> Array:
                return _row(temperature, network.tuned(params), _with_floats(cache, floats), packed, row)

            return optax.tree.add(sums, jax.vjp(read_row, params, floats)[1](row_slopes[row]))  # pyright: ignore

        total, cache_slopes = jax.lax.fori_loop(0, packed.rows, add_row, (total, optax.tree.zeros_like(floats)))
        return optax.tree.add(total, through_prompt(cache_slopes)[0])  # pyright: ignore

    return None, _over_prompts(visit, texts, optax.tree.zeros_like(params)), None


def _with_floats(tree: Tree, floats: list[Array]) -> Tree:
    remaining = iter(floats)
    return jax.tree.map(lambda leaf: next(remaining) if is_floating(leaf) else leaf, tree)


tuned_log_probs.defvjp(_forward, _backward)
