"""Control flow that keeps its savings under `vmap`, and maps that fit the memory."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap, sequential_vmap

from regrew.core import devices
from regrew.core.closures import hoist
from regrew.core.types import Array, Tree

_SMALL_LEAF, _LARGE_LEAF = 2**12, 2**20  # entries
_NARROW = 8  # columns


class Scratch(NamedTuple):
    """Marks a large part of a state that a discarded step may leave changed, since the next step overwrites that."""

    held: Tree


class Stage(NamedTuple):
    """Marks the flag in a state that picks one of two programs. Given it as a constant, a method traces only one."""

    second: Any


@custom_vmap
def any_across_vmap(flag: Array) -> Array:
    """Returns `flag`; under `vmap`, one answer for all members: whether it holds in any of them.

    A `cond` or `while_loop` on it stays a real branch in a sweep, where a per-member test would run both
    sides and select. The branch must be harmless for the members that did not ask for it.
    """
    return flag


@any_across_vmap.def_vmap
def _(_size: int, _batched: Any, flags: Array) -> tuple[Array, bool]:
    return any_across_vmap(jnp.any(flags, axis=0)), False


def one_by_one(function: Callable[[], Tree]) -> Tree:
    """Returns `function()`. Under `vmap` a CPU runs it member by member, so the `cond`s in it stay branches.

    An accelerator loses less by running every branch for all members at once, unless one calls Python.
    """
    closure = hoist(function)
    trace = closure.trace
    if trace.has_effects or not (devices.on_cpu() or trace.calls_host):  # side effects cannot be mapped in any case
        return closure()

    # sequential_vmap cannot be transposed, so derivatives go through the plain function.
    run = jax.custom_jvp(sequential_vmap(lambda closure: closure()))
    run.defjvp(lambda primals, tangents: jax.jvp(lambda closure: closure(), primals, tangents))
    return run(closure)


def map_in_parts(function: Callable[..., Tree], *batch: Tree) -> Tree:
    """Returns `jax.vmap(function)(*batch)`, a part at a time if the whole would strain the memory.

    A derivative then recomputes each part instead of keeping its activations, and sums over the parts.
    """
    whole, room = hoist(jax.vmap(function), *batch), devices.available_memory() // 8
    if (needed := sum(whole.trace.sizes())) <= room:
        return whole(*batch)
    size = len(jax.tree.leaves(batch)[0])
    fixed = sum(hoist(function, *jax.tree.map(lambda leaf: leaf[0], batch)).trace.sizes())
    if needed <= 2 * fixed:  # it is the model that is large, not the batch
        return whole(*batch)
    part = max(size * max(room // 16, fixed) // (needed - fixed), 1)
    return jax.lax.map(jax.checkpoint(lambda row: function(*row), prevent_cse=False), batch, batch_size=part)  # pyright: ignore


def branch(flag: Array, chosen: Callable[..., Tree], otherwise: Callable[..., Tree], *args: Tree) -> Tree:
    """`jax.lax.cond` for functions that outlive the call, whose earlier traces JAX would reuse."""
    return jax.lax.cond(flag, lambda *args: chosen(*args), lambda *args: otherwise(*args), *args)


def select(flag: Array, chosen: Tree, otherwise: Tree) -> Tree:
    """Picks between two trees. `flag` is a scalar, or has one entry for each row of every leaf."""

    def pick(first: Array, second: Array) -> Array:
        return jnp.where(jnp.reshape(flag, jnp.shape(flag) + (1,) * (jnp.ndim(first) - jnp.ndim(flag))), first, second)

    return jax.tree.map(pick, chosen, otherwise)


def kept(flag: Array, new: Tree, old: Tree) -> Tree:
    """`select` between the states after and before a step, with no pass over their `Scratch`."""

    def is_scratch(node: Tree) -> bool:
        return isinstance(node, Scratch)

    return jax.tree.map(
        lambda new, old: new if is_scratch(new) else select(flag, new, old), new, old, is_leaf=is_scratch
    )


def everywhere(test: Callable[..., Array], *trees: Tree) -> Array:
    """Says whether a `test` for NaN and infinity holds at every entry of the trees.

    Small leaves are joined, to compile one kernel. A large leaf's sum stands for it, which takes no memory.
    """
    groups = list(zip(*map(jax.tree.leaves, trees), strict=True))
    small = [group for group in groups if jnp.size(group[0]) <= _SMALL_LEAF]
    tested = [[jnp.concatenate(list(map(jnp.ravel, column))) for column in zip(*small, strict=True)]] if small else []
    for group in (group for group in groups if jnp.size(group[0]) > _SMALL_LEAF):
        summed = group[0].size > _LARGE_LEAF and group[0].dtype != jnp.float16  # whose sums overflow
        tested.append([leaf.sum() if summed else leaf for leaf in group])
    return functools.reduce(jnp.logical_and, (test(*group).all() for group in tested), jnp.array(True))


def fold(combine: Any, table: Array) -> Array:
    """Reduces the last axis. A short one is unrolled, so that XLA vectorizes across rows, in one pass."""
    if table.shape[-1] > 16:
        return combine.reduce(table, axis=-1)
    return functools.reduce(combine, jnp.unstack(table, axis=-1))


def small_product(left: Array, right: Array) -> Array:
    """Returns `left @ right`. Under `vmap` a CPU's product costs 0.6 µs a member, more than small sums do."""
    if right.shape[1] > _NARROW or len(right) > 2 * _NARROW or not devices.on_cpu():
        return left @ right
    return functools.reduce(jnp.add, (left[..., index, None] * row for index, row in enumerate(right)))


def zeros_of(function: Callable[..., Tree], *args: Tree) -> Tree:
    """Returns zeros shaped like `function(*args)`, without running it."""
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), hoist(function, *args).trace.shapes)


def unpacked(function: Callable[..., Any]) -> Callable[[Any], Any]:
    """Lets a loop's test name the parts of its carry, as arguments."""
    return lambda carry: function(*carry)
