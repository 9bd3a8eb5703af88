"""Compiled programs whose data and rates are arguments, so that they compile once and hold no copy."""

import collections
import dataclasses
import hashlib
import os
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from regrew.core import checks, host
from regrew.core.control import hoist
from regrew.core.types import Tree

_HURRIED = {"xla_backend_optimization_level": 1, "xla_llvm_disable_expensive_passes": True}
_MOST_SHARED = 32
_shared: collections.OrderedDict[Hashable, "Program"] = collections.OrderedDict()
_by_owner: weakref.WeakKeyDictionary[Any, dict[Hashable, Any]] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class Program:
    """`function(constants, *args)`, jitted. Programs that differ only in their constants share it."""

    function: Callable[..., Tree]
    constants: list[Any]
    digest: str
    calls_host: bool
    working_bytes: int

    def __call__(self, *args: Tree) -> Tree:
        return self.function(self.constants, *args)


def build(pure: Callable[..., Tree], constants: list[Any], *args: Tree, hurried: bool = False) -> Program:
    """Compiles `pure(constants, *args)`, unless the same program has been compiled before.

    On a CPU, `hurried` compiles about a third sooner, and makes large kernels about a tenth slower.
    """
    constants = jax.device_put(constants)
    options = _HURRIED if hurried and jax.default_backend() == "cpu" else None
    function = jax.jit(pure, keep_unused=True, compiler_options=options)
    lowered = function.lower(constants, *args)
    text = lowered.as_text()
    digest = hashlib.sha256(text.encode()).hexdigest()
    # The text does not say which Python function a callback runs, so such programs are never shared.
    calls_host = "_callback" in text
    identity = (digest, lowered.in_tree, lowered.out_tree, str(jax.tree.leaves(lowered.out_info)))
    if not calls_host and identity in _shared:
        _shared.move_to_end(identity)
        return dataclasses.replace(_shared[identity], constants=constants)
    usage = lowered.compile().memory_analysis()
    working = 0 if usage is None else usage.temp_size_in_bytes + usage.output_size_in_bytes
    require_memory("one call", working, "a smaller batch")
    program = Program(function, constants, digest, calls_host, working)
    if not calls_host:
        _shared[identity] = dataclasses.replace(program, constants=[])
        if len(_shared) > _MOST_SHARED:
            _shared.popitem(last=False)
    return program


def remembered(owner: Any, settings: Hashable, args: Tree, make: Callable[[], Any]) -> Any:
    """Returns `make()`, kept while `owner` lives for arguments of these shapes. None is not kept."""
    leaves, structure = jax.tree.flatten(args)
    types = tuple((np.shape(leaf), getattr(leaf, "dtype", type(leaf))) for leaf in leaves)
    entry = (settings, structure, types, jax.config.jax_enable_x64)  # pyright: ignore
    known = _by_owner.setdefault(owner, {})
    if known.get(entry) is None:
        known[entry] = make()
        if len(known) > _MOST_SHARED:
            del known[next(iter(known))]
    return known[entry]


def call(owner: Any, settings: Hashable, function: Callable[..., Tree], *args: Tree) -> Tree:
    """Returns `function(*args)`, compiled once for each owner and settings. Under a trace it is inlined.

    The settings "init" mark a function that runs once a run.
    """

    def make() -> Program | None:
        pure, constants = hoist(function, *args)
        return None if checks.is_traced(constants) else build(pure, constants, *args, hurried=settings == "init")

    program = None if tracing(args) else remembered(owner, settings, args, make)
    if program is None:
        return function(*args)
    if not program.calls_host:
        return program(*args)
    with host.catching() as errors:
        result = jax.block_until_ready(program(*args))
    if errors:
        raise errors[0]
    return result


def forget() -> None:
    """Drops every compiled program, as `jax.clear_caches` does JAX's own."""
    _shared.clear()
    _by_owner.clear()


def tracing(args: Tree) -> bool:
    """Says whether we are inside `jit`, or `args` is being mapped or differentiated."""
    return checks.is_traced((args, jax.device_put(0)))


def available_memory() -> int:
    """Returns the bytes of the first device, or of the machine where the device does not say."""
    stats = jax.local_devices()[0].memory_stats()
    if stats and "bytes_limit" in stats:
        return stats["bytes_limit"]
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 2**62


def require_memory(what: str, size: int, remedy: str) -> None:
    if size > (limit := available_memory()):
        raise MemoryError(f"{what} needs {size / 2**30:,.1f} GiB and the device has {limit / 2**30:,.1f}; use {remedy}")
