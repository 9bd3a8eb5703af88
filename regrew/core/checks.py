"""Checks that turn bad input into an error naming the argument, before anything compiles."""

import importlib
import operator
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from regrew.core import labels, reading, rounding
from regrew.core.types import Key, Tree


def is_traced(tree: Tree) -> bool:
    """Says whether any leaf is being traced by `jit`, `vmap` or `grad`."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))  # pyright: ignore


def require(name: str, value: Any, holds: Callable[[np.ndarray], Any], expected: str) -> None:
    """Raises unless every entry is real and `holds` is true of it. A traced value cannot be read, and passes."""
    leaves = jax.tree.leaves(value)
    if any(map(np.iscomplexobj, leaves)):
        raise TypeError(f"{name} must be real, and {expected}; got complex numbers")
    if is_traced(leaves):
        return
    no_numbers = np.asarray(value).dtype.kind in "OUS" and not labels.is_pandas(value)
    if no_numbers or not np.all(holds(real(name, value))):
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
    if not isinstance(value, jax.Array | np.ndarray | np.generic | float | int | complex):
        raise TypeError(f"{name} must return a scalar; got {type(value).__name__}")
    if np.size(value) != 1:
        raise ValueError(f"{name} must return a scalar; got shape {np.shape(value)}")
    return floating(value, f"the result of {name}").reshape(())


def real(name: str, value: Any) -> np.ndarray:
    """Returns real numbers whose entries count by position, so that labels could only be ignored and are refused."""
    labels.require_unlabelled(name, value)
    return reading.numbers(name, value)


def array(name: str, value: Any) -> jax.Array:
    """Returns a JAX array of real numbers, in which integers stay integers."""
    if isinstance(value, jax.Array) or is_traced(value):
        value = jnp.asarray(value)
        reading.require_real(name, value.dtype)
        return value
    entries = real(name, value)
    dtype = jax.dtypes.canonicalize_dtype(entries.dtype)
    rounding.require_fits(name, entries, dtype)
    return jnp.asarray(value if type(value) in (int, float) else np.array(entries, dtype))  # a number's type is weak


def floating(value: Any, name: str = "the input") -> jax.Array:
    """Returns an array of real numbers that keeps a floating dtype, and has the default one otherwise."""
    if isinstance(value, jax.Array) and value.dtype in (np.float32, np.float64) and not value.weak_type:
        return value
    if type(value) is float:
        return jnp.asarray(value, float)
    if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)):
        entries = array(name, jnp.asarray(value))
        return entries.astype(entries.dtype if jnp.issubdtype(entries.dtype, jnp.floating) else float)
    # Converted by NumPy: JAX would wrap large integers first, and may share an array's memory.
    entries = real(name, value)
    return jnp.asarray(np.array(entries, entries.dtype if jnp.issubdtype(entries.dtype, jnp.floating) else float))


def precise(value: Any) -> jax.Array:
    """Returns an array in at least single precision: half is too coarse for a sum, a threshold or a ratio."""
    entries = floating(value)
    return entries.astype(jnp.promote_types(entries.dtype, jnp.float32))


def optional(module: str, extra: str) -> ModuleType:
    """Imports an optional dependency, or names the extra that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error.name} is not installed. It comes with regrew's extra {extra!r}: "
            f'run pip install ".[{extra}]" in a clone'
        ) from error
