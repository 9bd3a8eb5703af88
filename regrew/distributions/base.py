"""Distributions that are a function of noise, so that a rollout can draw its noise ahead, in bulk."""

import abc
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from regrew.core import checks, labels, reading, rounding
from regrew.core.devices import broadcasting
from regrew.core.params import is_number_list
from regrew.core.types import Array, Key


def jit_method(method: Callable[..., Array]) -> Callable[..., Array]:
    """Spares an eager call its many dispatches. A user's subclass is no pytree, and runs as it is."""
    method = broadcasting(method)
    jitted = jax.jit(method, inline=True)

    @functools.wraps(method)
    def either(self: Any, *args: Any, **keywords: Any) -> Array:
        for arg in (*args, *keywords.values()):
            _require_read_right("x", arg)
        return (method if jax.tree_util.all_leaves([self]) else jitted)(self, *args, **keywords)

    return either


def _require_read_right(name: str, value: Any) -> None:
    """Refuses complex numbers, masks and integers that `jit` would wrap. JAX's placeholders must pass."""
    if isinstance(value, np.ndarray | np.generic | complex) and np.result_type(value).kind in "biufc":
        entries = reading.numbers(name, value)
        rounding.require_fits(name, entries, jax.dtypes.canonicalize_dtype(entries.dtype))
    elif isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jnp.complexfloating):
        reading.require_real(name, value.dtype)


class Distribution(abc.ABC):
    """`event_dims` is the number of last axes of a sample that are one event: `log_prob` sums over them."""

    event_dims: int

    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            _require_read_right(name, value)
            if is_number_list(value) or labels.is_pandas(value):
                object.__setattr__(self, name, checks.array(name, value))

    @abc.abstractmethod
    def noise(self, key: Key, samples: tuple[int, ...] = ()) -> Array:
        """Draws the randomness of that many samples. It depends on the distribution's shape alone."""

    @abc.abstractmethod
    def from_noise(self, noise: Array) -> Array: ...

    @abc.abstractmethod
    def log_prob(self, x: Any) -> Array: ...

    @abc.abstractmethod
    def mode(self) -> Array: ...

    @jit_method
    def sample(self, key: Key) -> Array:
        return self.from_noise(self.noise(key))

    def _summed(self, values: Array) -> Array:
        return values.sum(tuple(range(-min(self.event_dims, values.ndim), 0)))
