"""Calls from compiled code into plain Python, and the way back for their exceptions."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.custom_batching import custom_vmap

from regrew.core.types import Tree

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


def guarded(function: Callable[..., Tree], shapes: Callable[..., Tree]) -> Callable[..., Tree]:
    """Gives `function` NumPy arguments. Under `catching`, a failure stops the loop with NaN in `shapes(*args)`."""

    def failed(shape: jax.ShapeDtypeStruct) -> np.ndarray:
        return np.full(shape.shape, np.nan if np.dtype(shape.dtype).kind == "f" else 1, shape.dtype)

    @functools.wraps(function)
    def call(*args: Tree) -> Tree:
        try:
            if not (_catchers and _catchers[-1]):
                return function(*jax.tree.map(np.array, args))
        except BaseException as error:
            if not _catchers:
                raise
            _catchers[-1].append(error)
        return jax.tree.map(failed, shapes(*args))

    return call


@custom_vmap
def refuse_vmap(value: Tree) -> Tree:
    """Returns `value`, unless it is mapped."""
    return value


@refuse_vmap.def_vmap
def _(*_args: Any) -> Any:
    raise ValueError("a Gymnasium environment keeps its state outside JAX, so it cannot run under vmap or in a sweep")
