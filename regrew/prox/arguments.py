"""The arguments of the maps, converted and checked."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from regrew.core import checks
from regrew.core.types import Tree
from regrew.prox.leaves import setting


def checked(name: str, value: Any, holds: Callable[[np.ndarray], Any], expected: str) -> Tree:
    """Returns a number, an array or a tree of them, of which `holds` is true."""
    value = setting(name, value)
    for leaf in jax.tree.leaves(value):
        checks.require(name, leaf, holds, expected)
    return value


def finite(name: str, value: Any) -> Tree:
    return checked(name, value, np.isfinite, "finite")


def weights(name: str, value: Any) -> Tree:
    """Checks and converts a regularizer's strength, which must be finite and not negative.

    Args:
        name: The argument's name, for errors.
        value: A number, or a tree of numbers or arrays. It may be traced.

    Returns:
        The converted value.

    >>> import regrew as rg
    >>> float(rg.extend.weights("strength", 2))
    2.0
    """
    return checked(name, value, lambda x: (x >= 0) & np.isfinite(x), "non-negative and finite")


def positive(name: str, value: Any) -> Tree:
    return checked(name, value, lambda x: (x > 0) & np.isfinite(x), "positive and finite")


def single(name: str, value: Tree) -> Any:
    """Returns a converted argument that has to be one number."""
    if not jax.tree_util.all_leaves([value]) or np.ndim(value):
        raise ValueError(f"{name} must be a single number; got shape {jax.tree.map(np.shape, value)}")
    return value


def number(name: str, value: Any) -> Any:
    """Returns one non-negative, finite number."""
    return single(name, weights(name, value))


def radius(value: Any) -> Any:
    """Returns one non-negative number, which may be infinite."""
    return single("radius", checked("radius", value, lambda x: x >= 0, "non-negative"))


def bounds(low: Any, high: Any) -> tuple[Tree, Tree]:
    """Returns the bounds of a box that is not empty. None is no bound."""
    low = checked("low", -np.inf if low is None else low, lambda x: x < np.inf, "below ∞, or the set is empty")
    high = checked("high", np.inf if high is None else high, lambda x: x > -np.inf, "above −∞, or the set is empty")

    def compare(lows: Any, highs: Any) -> None:
        if not checks.is_traced((lows, highs)) and np.any(np.asarray(lows) > np.asarray(highs)):
            raise ValueError(f"the bounds cross, so the set is empty: low {lows} is above high {highs}")

    def descend(lows: Tree, highs: Tree) -> None:
        # Either side may be one number for a whole branch of the other.
        if jax.tree_util.all_leaves([lows]):
            jax.tree.map(lambda leaf: compare(lows, leaf), highs)
        elif jax.tree_util.all_leaves([highs]):
            jax.tree.map(lambda leaf: compare(leaf, highs), lows)
        else:
            jax.tree.map(descend, lows, highs)

    descend(low, high)
    return low, high


def axis(value: Any) -> int | tuple[int, ...] | None:
    try:
        if isinstance(value, tuple | list):
            return tuple(map(operator.index, value))
        return None if value is None else operator.index(value)
    except TypeError:
        raise TypeError(f"axis must be an int, a tuple of ints or None; got {value!r}") from None


def array(name: str, value: Tree, ndim: int) -> Any:
    """Returns a converted argument that has to be one vector or matrix."""
    if isinstance(value, list | tuple) and value:
        value = jnp.asarray(value) if checks.is_traced(value) else np.array(value, float)
    if np.ndim(value) != ndim:
        raise ValueError(f"{name} must be a {('vector', 'matrix')[ndim - 1]}; got shape {np.shape(value)}")
    return value
