"""Compiled calls. Each traces its function anew, and reuses a compilation only if the two traces are equal."""

import collections
import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from regrew.core import checks, devices, host, meshes
from regrew.core.arrays import bytes_of, frozen
from regrew.core.closures import Closure, hoist, outermost, simplified_constants
from regrew.core.reports import find
from regrew.core.types import Tree

# Options for XLA on a CPU. The first proves more copies needless. The others cut compilation by a half and two thirds.
IN_PLACE = (("xla_cpu_copy_insertion_use_region_analysis", True),)
_FEW_PASSES = (*IN_PLACE, ("xla_backend_optimization_level", 1), ("xla_llvm_disable_expensive_passes", True))
NO_PASSES = (("xla_backend_optimization_level", 0), ("xla_llvm_disable_expensive_passes", True))
_MOST_PROGRAMS, _MOST_EMBEDDED_BYTES = 32, 2**16
_LITTLE_WORK, _LONG_LOOP = 2**21, 32  # bytes that a program computes, and steps
_Cache = collections.OrderedDict[Hashable, "Executable"]
_shared: _Cache = collections.OrderedDict()
_by_owner: weakref.WeakKeyDictionary[Any, _Cache] = weakref.WeakKeyDictionary()


class Executable:
    """A jitted function that refuses, before it first runs, to need more memory than the device has."""

    def __init__(self, function: Callable[..., Tree], **options: Any) -> None:
        self.function, self.options, self._jitted = devices.broadcasting(function), options, {}
        self.working_bytes: int | None = None

    def __call__(self, *args: Tree) -> Tree:
        self.require_memory(*args)
        return self.bound(*args)()

    def bound(self, *args: Tree) -> functools.partial[Tree]:
        """Gives JAX only the leaves, since its global caches would keep a closure's trace, and all in it, alive."""
        (leaves, forms), function = zip(*map(jax.tree.flatten, args), strict=True), self.function
        # An argument that is not read may be what names the devices. Only then is it kept, since with `keep_unused`
        # JAX never frees a program, and some dozens of large ones use up the memory maps that Linux allows.
        placed = any(map(_is_placed, jax.tree.leaves(leaves)))
        if (forms, placed) not in self._jitted:
            flat = lambda *leaves: function(*map(jax.tree.unflatten, forms, leaves, strict=True))  # noqa: E731
            self._jitted[forms, placed] = jax.jit(flat, keep_unused=placed, **self.options)
        return functools.partial(self._jitted[forms, placed], *leaves)

    def require_memory(self, *args: Tree) -> None:
        if self.working_bytes is None and not tracing(args):
            call = self.bound(*args)
            usage = call.func.lower(*call.args).compile().memory_analysis()  # pyright: ignore
            size = usage.temp_size_in_bytes + usage.output_size_in_bytes if usage else 0
            devices.require_memory("one call", size, "a smaller batch")
            self.working_bytes = size - (usage.alias_size_in_bytes if usage else 0)


def _is_placed(leaf: Any) -> bool:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf.sharding is not None
    return isinstance(leaf, jax.Array) and not checks.is_traced(leaf) and leaf.committed


def program(
    function: Callable[..., Tree], closures: Tree, owner: Any = None, cpu: tuple[Any, ...] = (), **options: Any
) -> Executable:
    """Returns `function` jitted for these closures.

    Args:
        function: One of the package's own, which reads nothing but its arguments.
        closures: A pytree that holds the closures among those arguments.
        owner: A program that holds on to a user's functions or data is kept only while this lives.
        cpu: Options for XLA on a CPU.
        **options: For `jax.jit`.
    """
    traces = tuple(closure.trace for closure in find(Closure, closures))
    embedded, cache = [array for trace in traces for array in trace.embedded], _shared
    if simplified_constants() and any(isinstance(array, np.ndarray) for array in embedded):
        cache = _Cache()  # while it is kept, JAX reuses its conversion of a NumPy array that may have changed
    elif bytes_of(embedded) > _MOST_EMBEDDED_BYTES or any(trace.calls_host for trace in traces):
        cache = _Cache() if owner is None else _by_owner.setdefault(owner, _Cache())
    key = function, traces, cpu, devices.on_cpu(), *options.items()
    options["compiler_options"] = dict(cpu) if cpu and devices.on_cpu() else None
    found = cache[key] = cache.pop(key, None) or Executable(function, **options)
    if len(cache) > _MOST_PROGRAMS:
        cache.popitem(last=False)
    return found


def options_for(closure: Closure, *, once: bool) -> tuple[Any, ...]:
    """Returns the options that leave out optimizations where they would cost more time than they save."""
    lengths, operations = closure.trace.parameter("length"), closure.trace.operations
    if once and not lengths and "while" not in operations and sum(closure.trace.sizes()) < _LITTLE_WORK:
        return NO_PASSES
    # A long loop, such as a rollout, spends its time starting kernels, not inside them.
    return _FEW_PASSES if max(lengths, default=0) >= (2 if "while" in operations and once else _LONG_LOOP) else ()


def jit(function: Callable[..., Tree]) -> Callable[..., Tree]:
    """`jax.jit` for a function of the package whose arguments hold closures."""
    return functools.wraps(function)(lambda *args: program(function, args).bound(*args)())


@devices.broadcasting
def call(function: Callable[..., Tree], *args: Tree, owner: Any = None) -> Tree:
    """Returns `function(*args)`, as one compiled program unless JAX is transforming it. See `program`."""
    function = meshes.keeping_shardings(function, args)
    if tracing(args) or jax.config.jax_disable_jit:  # pyright: ignore
        return function(*args)
    with host.catching() as errors:
        closure = hoist(function, *args)
        if checks.is_traced(closure):
            return closure(*args)
        closure = frozen(closure)
        result = program(Closure.__call__, closure, owner, options_for(closure, once=True))(closure, *args)
        if closure.trace.calls_host:
            jax.block_until_ready(result)
    if errors:
        raise errors[0]
    return result


def compiled(
    function: Callable[..., Tree], *args: Tree, owner: Any = None, cpu: tuple[Any, ...] = ()
) -> Callable[..., Tree]:
    """Returns `function` as it is now, for many calls on arguments like these. See `program`."""
    closure = frozen(hoist(function, *args))
    return functools.partial(program(Closure.__call__, closure, owner, cpu), closure)


def forget() -> None:
    """Drops every compiled program, as `jax.clear_caches` does JAX's own."""
    _shared.clear()
    _by_owner.clear()


def tracing(args: Tree) -> bool:
    """Says whether we are inside `jit`, or `args` is being mapped or differentiated."""
    return not outermost() and checks.is_traced((args, jax.device_put(0)))
