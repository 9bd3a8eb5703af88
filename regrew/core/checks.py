"""Checks that turn bad input into an error naming the argument, before anything compiles."""

import importlib
import operator
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from regrew.core.types import Key, Tree


def is_traced(tree: Tree) -> bool:
    """Says whether any leaf is being traced by `jit`, `vmap` or `grad`."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))  # pyright: ignore


def require(name: str, value: Any, holds: Callable[[np.ndarray], Any], expected: str) -> None:
    """Raises unless `holds` is true of every entry. A traced value cannot be read, and passes."""
    if is_traced(value):
        return
    entries = np.asarray(value)
    if entries.dtype.kind in "OUS" or not np.all(holds(entries)):
        raise ValueError(f"{name} must be {expected}; got {value!r}")


def positive(name: str, value: Any) -> None:
    require(name, value, lambda x: (x > 0) & np.isfinite(x), "positive and finite")


def non_negative(name: str, value: Any) -> None:
    require(name, value, lambda x: x >= 0, "non-negative")


def fraction(name: str, value: Any) -> None:
    require(name, value, lambda x: (x >= 0) & (x <= 1), "between 0 and 1")


def count(name: str, value: Any, least: int = 1) -> int:
    """Returns a size as an int. Whole floats such as 1e5 are sizes too."""
    if is_traced(value):
        raise TypeError(f"{name} fixes the shape of arrays, so it cannot be traced; pass a Python int")
    try:
        size = int(value) if isinstance(value, float) and value.is_integer() else operator.index(value)  # pyright: ignore
    except TypeError:
        raise TypeError(f"{name} must be a whole number; got {value!r}") from None
    if size < least:
        raise ValueError(f"{name} must be at least {least}; got {size}")
    return size


def one_of(name: str, value: Any, choices: Any) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")


def key(value: Any) -> Key:
    """Returns one typed PRNG key, from `jax.random.key` or `jax.random.PRNGKey`."""
    if getattr(value, "dtype", None) == np.uint32 and value.ndim:
        value = jax.random.wrap_key_data(value)
    if not (isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)):
        raise TypeError(f"key must be a PRNG key, such as jax.random.key(0); got {value!r}")
    if value.shape:
        raise ValueError(f"key must be a single key; got shape {value.shape}. Use jax.vmap for several")
    return value


def scalar(name: str, value: Any) -> jax.Array:
    """Returns what a user's function gave as a floating scalar. One number in any shape is a scalar."""
    if not isinstance(value, jax.Array | np.ndarray | np.generic | float | int):
        raise TypeError(f"{name} must return a scalar; got {type(value).__name__}")
    if np.size(value) != 1:
        raise ValueError(f"{name} must return a scalar; got shape {np.shape(value)}")
    return floating(value).reshape(())


def floating(value: Any) -> jax.Array:
    """Returns an array that keeps a floating dtype, and has the default one otherwise."""
    if isinstance(value, jax.Array) and value.dtype in (np.float32, np.float64) and not value.weak_type:
        return value
    array = jnp.asarray(np.array(value) if type(value) is np.ndarray else value)  # or JAX may share its memory
    return array.astype(array.dtype if jnp.issubdtype(array.dtype, jnp.inexact) else float)


def precise(value: Any) -> jax.Array:
    """Returns an array in at least single precision: half is too coarse for a sum, a threshold or a ratio."""
    array = floating(value)
    return array.astype(jnp.promote_types(array.dtype, jnp.float32))


def optional(module: str, extra: str) -> ModuleType:
    """Imports an optional dependency, or names the extra that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error.name} is not installed. It comes with regrew's extra {extra!r}: "
            f'run pip install ".[{extra}]" in a clone'
        ) from error
