"""Calls from compiled code into plain Python, and the way back for their exceptions."""

import contextlib
import contextvars
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap
from jax.experimental import io_callback

from regrew.core.types import Tree

pure = functools.partial(jax.pure_callback, vmap_method="broadcast_all")  # a mapped batch comes in one call


# Callbacks run on JAX's threads, so a program hands them a ticket, by which they find their own call's exceptions.
_open: dict[int, list[BaseException]] = {}
_ticket: contextvars.ContextVar[Any] = contextvars.ContextVar("ticket", default=-1)


@contextlib.contextmanager
def catching() -> Iterator[list[BaseException]]:
    """Collects the exceptions of the callbacks that are traced and run in here, which JAX would flatten to text."""
    errors: list[BaseException] = []
    number = next(number for number in itertools.count() if _open.setdefault(number, errors) is errors)
    token = _ticket.set(jax.device_put(np.int16(number)))
    try:
        yield errors
    finally:
        _ticket.reset(token)
        del _open[number]


def ticket() -> int:
    """Returns the number by which the callbacks that are traced now will find their `catching`."""
    return int(np.asarray(_ticket.get()))


def is_ticket(array: Any) -> bool:
    return array.shape == () and array.dtype == np.int16


def call(callback: Callable[..., Tree], function: Callable[..., Tree], shapes: Tree, *args: Tree) -> Tree:
    """Runs `function` on NumPy arrays through one of JAX's callbacks, for a result of these `shapes`.

    Under `vmap` the arguments and the result gain leading axes. Under `catching`, a failure stops the loop with NaN.
    64-bit numbers travel as pairs of words, since the callback's thread is outside any `with jax.enable_x64()`.
    """
    dtypes, (results, structure) = tuple(leaf.dtype for leaf in jax.tree.leaves(args)), jax.tree.flatten(shapes)
    packed = jax.eval_shape(lambda results: list(map(_packed, results)), results)
    guarded = _Guarded(function, dtypes, tuple((result.shape, result.dtype) for result in results))
    words = callback(guarded, packed, jnp.asarray(_ticket.get(), jnp.int16), jax.tree.map(_packed, args))
    return structure.unflatten(map(_unpacked, words, (result.dtype for result in results), strict=True))


@dataclasses.dataclass(frozen=True)
class _Guarded:
    """Equal for one function, so that calling it again compiles nothing."""

    function: Callable[..., Tree]
    dtypes: tuple[Any, ...]
    results: tuple[tuple[tuple[int, ...], Any], ...]

    def __call__(self, ticket: Any, words: Tree) -> list[np.ndarray]:
        ticket, (leaves, structure) = np.asarray(ticket), jax.tree.flatten(words)
        errors, results = _open.get(int(ticket.flat[0])), None
        try:
            if not errors:
                args = structure.unflatten(map(_unpacked, map(np.array, leaves), self.dtypes, strict=True))
                results = jax.tree.leaves(self.function(*args))
        except BaseException as error:
            if errors is None:
                raise
            errors.append(error)
        if results is None:
            results = [np.full(ticket.shape + shape, np.nan if kind.kind == "f" else 1) for shape, kind in self.results]
        return [_packed(np.asarray(result, dtype)) for result, (_, dtype) in zip(results, self.results, strict=True)]


def ordered(function: Callable[..., Tree], shapes: Tree, *args: Tree) -> Tree:
    """An ordered `io_callback`. JAX takes about 45 µs to hand over each argument, so they travel as one of bytes."""
    leaves, structure = jax.tree.flatten(args)
    parts = [(leaf.astype(np.uint8) if leaf.dtype == bool else leaf).ravel().view(np.uint8) for leaf in leaves]
    layout = tuple((leaf.shape, leaf.dtype, len(part)) for leaf, part in zip(leaves, parts, strict=True))
    return io_callback(_FromBytes(function, structure, layout), shapes, jnp.concatenate(parts), ordered=True)


@dataclasses.dataclass(frozen=True)
class _FromBytes:
    function: Callable[..., Tree]
    structure: Any
    layout: tuple[tuple[tuple[int, ...], Any, int], ...]  # each argument's shape, dtype and bytes

    def __call__(self, joined: Any) -> Tree:
        rest, leaves = np.asarray(joined), []
        for shape, dtype, size in self.layout:
            leaves.append(np.ndarray(shape, dtype, rest))
            rest = rest[size:]
        return self.function(*self.structure.unflatten(leaves))


def _packed(array: Any) -> Any:
    return array[..., None].copy().view(np.uint32) if array.dtype.itemsize == 8 else array


def _unpacked(words: Any, dtype: Any) -> Any:
    return words.view(dtype)[..., 0] if dtype.itemsize == 8 else words


@custom_vmap
def refuse_vmap(value: Tree) -> Tree:
    """Returns `value`, unless it is mapped."""
    return value


@refuse_vmap.def_vmap
def _(*_args: Any) -> Any:
    raise ValueError("a Gymnasium environment keeps its state outside JAX, so it cannot run under vmap or in a sweep")
