"""Compiled programs whose data and rates are arguments, so that they compile once and hold no copy."""

import collections
import dataclasses
import functools
import hashlib
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

from regrew.core import checks, devices, host
from regrew.core.control import hoist
from regrew.core.types import Tree

_HURRIED = {"xla_backend_optimization_level": 1, "xla_llvm_disable_expensive_passes": True}
with jax.ensure_compile_time_eval():
    _UNTRACED = get_opaque_trace_state()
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
    options = _HURRIED if hurried and devices.on_cpu() else None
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
    devices.require_memory("one call", working, "a smaller batch")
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
    """Returns `function(*args)`, compiled once for each owner and settings. Inside `jit` it is inlined.

    The settings "init" mark a function that runs once a run.
    """
    transformed = checks.is_traced(args)

    def make() -> Callable[..., Tree] | None:
        pure, constants = hoist(function, *args)
        if checks.is_traced(constants):
            return None
        if transformed:  # by an eager `vmap` or `grad`, which would otherwise go operation by operation
            return functools.partial(jax.jit(pure), jax.device_put(constants))
        program = build(pure, constants, *args, hurried=settings == "init")
        return functools.partial(host.raising, program) if program.calls_host else program

    compiled = None if tracing(()) else remembered(owner, (settings, transformed), args, make)
    return (compiled or function)(*args)


def once(function: Callable[..., Tree], *args: Tree) -> Tree:
    """Like `call` for a function that is new each time: it is traced again, and compiled only if it differs."""
    return call(lambda: None, None, function, *args)


def forget() -> None:
    """Drops every compiled program, as `jax.clear_caches` does JAX's own."""
    _shared.clear()
    _by_owner.clear()


def tracing(args: Tree) -> bool:
    """Says whether we are inside `jit`, or `args` is being mapped or differentiated."""
    return get_opaque_trace_state() != _UNTRACED and checks.is_traced((args, jax.device_put(0)))
