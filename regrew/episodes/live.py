"""Mapping a function over the steps that were really taken, at a cost and memory that follow their number."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from regrew.core import devices
from regrew.core.control import any_across_vmap
from regrew.core.types import Array, Tree

_DENSE = 4096  # steps that are all alive, and too few to be worth packing


def chunk_size(steps: int, width: int) -> int:
    """Returns how many of at most `steps`, of `width` numbers each, to handle at once.

    Few enough for short episodes, and for a CPU's cache or an accelerator's memory.
    """
    least, most = (256, 4096) if devices.on_cpu() else (2**15, 2**28 // max(width, 512))
    return max(1, min(max(steps // 16, least), most, steps))


def map_steps(function: Callable[[Tree], Array], data: Tree, alive: Array | None) -> Array:
    """Returns `function` of each entry of `data` (time, lanes, ...), and 0 where not `alive`.

    A lane's live steps come first. They are packed end to end and visited in chunks; chunks past the last
    are skipped, and derivatives of any order recompute a chunk instead of keeping its activations.
    """
    time, lanes = jax.tree.leaves(data)[0].shape[:2]
    size = chunk_size(time * lanes, sum(math.prod(leaf.shape[2:]) for leaf in jax.tree.leaves(data)))
    if alive is None and time * lanes <= _DENSE:
        return jax.vmap(jax.vmap(function))(data)
    lengths = jnp.full(lanes, time) if alive is None else alive.sum(0)
    ends = jnp.cumsum(lengths)
    starts = ends - lengths

    def chunk(first: Array) -> Array:
        position = jnp.minimum(first + jnp.arange(size), ends[-1] - 1)  # the spare places repeat a real step
        lane = jnp.searchsorted(ends, position, side="right", method="compare_all" if lanes <= 32 else "scan_unrolled")
        step = position - starts[lane]
        return jax.checkpoint(jax.vmap(function), prevent_cse=False)(
            jax.tree.map(lambda leaf: leaf.at[step, lane].get(mode="promise_in_bounds"), data)
        )

    packed = _map_while(chunk, jnp.arange(0, time * lanes, size), ends[-1])
    packed = jax.lax.collapse(packed, 0, 2)
    rows = jax.vmap(lambda start: jax.lax.dynamic_slice_in_dim(packed, start, time), out_axes=1)(starts)
    return rows if alive is None else jnp.where(jnp.expand_dims(alive, range(2, rows.ndim)), rows, 0)


def map_sequences(function: Callable[[Tree, Tree], tuple[Tree, Array]], carry: Tree, data: Tree, alive: Array) -> Array:
    """Like `map_steps` for `function(carry, entry) -> (carry, scalar)`, run along each lane from `carry`."""

    def run(carry: Tree, entry: Tree) -> tuple[Tree, Array]:
        carry, value = jax.vmap(function)(carry, entry)
        return carry, value.astype(float)

    @jax.checkpoint  # pyright: ignore
    def step(carry: Tree, inputs: tuple[Tree, Array]) -> tuple[Tree, Array]:
        entry, alive = inputs
        return jax.lax.cond(
            any_across_vmap(alive.any()), run, lambda carry, _: (carry, jnp.zeros(alive.shape)), carry, entry
        )

    carry = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (alive.shape[1], *jnp.shape(leaf))), carry)
    return jnp.where(alive, jax.lax.scan(step, carry, (data, alive))[1], 0)


def _map_while(function: Callable[[Array], Array], firsts: Array, total: Array) -> Array:
    """Stacks `function(first)` where first < total, and zeros elsewhere."""
    function = jax.jit(function, inline=True)  # traced once, for its shape and its work
    shape = jax.eval_shape(function, firsts[0])

    def maybe(first: Array) -> Array:
        return jax.lax.cond(
            any_across_vmap(first < total), function, lambda _: jnp.zeros(shape.shape, shape.dtype), first
        )

    return jax.lax.map(jax.checkpoint(maybe, prevent_cse=False), firsts)  # pyright: ignore
