"""What differs between a CPU and an accelerator: precision, the price of a loop's exit test, and memory."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from regrew.core.types import Array, Tree


def on_cpu() -> bool:
    """Says where new computations run. The answer picks between equal results, never between different ones."""
    device = jax.config.jax_default_device  # pyright: ignore
    return (getattr(device, "platform", device) or jax.default_backend()) == "cpu"


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Products traced in here keep every digit; by default an accelerator keeps three of each factor.

    A custom derivative is traced later than its function, so it needs this too.
    """
    with jax.default_matmul_precision("highest"):
        yield


def broadcasting[F: Callable[..., Any]](function: F) -> F:
    """Lets a function broadcast as NumPy does, even where the user has told JAX to forbid that."""

    @functools.wraps(function)
    def allowed(*args: Any, **keywords: Any) -> Any:
        with jax.numpy_rank_promotion("allow"):
            return function(*args, **keywords)

    return allowed  # pyright: ignore


def contract(first: Any, second: Any, axes: Any = 1) -> Array:
    """`tensordot` in full precision."""
    return jnp.tensordot(first, second, axes, precision="highest")


def converge(moving: Callable[[Tree], Array], advance: Callable[[Tree], Tree], start: Tree) -> Tree:
    """`while_loop` for a cheap step that is harmless to repeat once it has converged.

    An accelerator takes several between exit tests, since each test is a trip to the host.
    """

    def several(carry: Tree) -> Tree:
        return jax.lax.fori_loop(0, 6, lambda _, carry: advance(carry), carry, unroll=True)

    return jax.lax.while_loop(moving, advance if on_cpu() else several, start)


def available_memory() -> int:
    """Returns the bytes of the first device, or of the machine where the device does not say."""
    stats = None if on_cpu() else jax.local_devices()[0].memory_stats()
    if stats and "bytes_limit" in stats:
        return stats["bytes_limit"]
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 2**62


def require_memory(what: str, size: int, remedy: str) -> None:
    if size > (limit := available_memory()):
        raise MemoryError(f"{what} needs {size / 2**30:,.1f} GiB and the device has {limit / 2**30:,.1f}; use {remedy}")
