"""Calls from compiled code into plain Python, and the way back for their exceptions."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.custom_batching import custom_vmap

from regrew.core.types import Tree

pure = functools.partial(jax.pure_callback, vmap_method="broadcast_all")  # a mapped batch comes in one call

# One list for each open `catching`. Callbacks run on JAX's threads, so this cannot be thread-local.
_catchers: list[list[BaseException]] = []


@contextlib.contextmanager
def catching() -> Iterator[list[BaseException]]:
    """Collects the exceptions of guarded functions, which JAX would flatten to text."""
    caught: list[BaseException] = []
    _catchers.append(caught)
    try:
        yield caught
    finally:
        _catchers[:] = [other for other in _catchers if other is not caught]


def raising(program: Callable[..., Tree], *args: Tree) -> Tree:
    """Runs a compiled program, and raises the first exception of a guarded function in it as it was."""
    with catching() as errors:
        result = jax.block_until_ready(program(*args))
    if errors:
        raise errors[0]
    return result


def call(
    callback: Callable[..., Tree], function: Callable[..., Tree], shapes: Callable[..., Tree], *args: Tree
) -> Tree:
    """Runs `function` on NumPy arrays through one of JAX's callbacks; its result is shaped like `shapes(*args)`.

    Under `catching`, a failure stops the loop with NaN. 64-bit numbers travel as pairs of words, since the
    callback's thread is outside any `with jax.enable_x64()` and would narrow them.
    """
    dtypes, result = jax.tree.map(lambda leaf: leaf.dtype, args), shapes(*args)

    def failed(shape: jax.ShapeDtypeStruct) -> np.ndarray:
        return np.full(shape.shape, np.nan if np.dtype(shape.dtype).kind == "f" else 1, shape.dtype)

    def guarded(*args: Tree) -> Tree:
        try:
            if not (_catchers and _catchers[-1]):
                return function(*args)
        except BaseException as error:
            if not _catchers:
                raise
            _catchers[-1].append(error)
        return jax.tree.map(failed, shapes(*args))

    def on_host(*words: Tree) -> Tree:
        return jax.tree.map(_packed, guarded(*jax.tree.map(_unpacked, jax.tree.map(np.array, words), dtypes)))

    words = callback(
        on_host, jax.eval_shape(lambda tree: jax.tree.map(_packed, tree), result), *jax.tree.map(_packed, args)
    )
    return jax.tree.map(lambda words, like: _unpacked(words, like.dtype), words, result)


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
