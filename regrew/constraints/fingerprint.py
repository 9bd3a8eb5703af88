"""A key for a function together with the values it reads, so that a trace is reused only while it is true.

`jax.jit` keys on a function's identity. It would miss `limit` changing between two calls with the same
`lambda x: x - limit`, and would trace a fresh but equal lambda again.
"""

import enum
import functools
import hashlib
import types
from collections.abc import Hashable, Iterator
from typing import Any

import jax
import numpy as np

_LIBRARIES = frozenset({"jax", "numpy", "optax", "regrew"})
_BY_VALUE = (type(None), int, float, str, bytes, np.generic, enum.Enum)
_BY_IDENTITY = (types.CodeType, types.ModuleType, type, np.dtype, np.ufunc, types.BuiltinFunctionType)
_MOST_OBJECTS = 2000  # beyond this, tracing is no slower than looking


class _Opaque(Exception):
    """Something was met whose changes cannot be seen."""


class _Same:
    """Stands for an object by identity, and keeps it alive so that the identity is not reused."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


def fingerprint(value: Any) -> Hashable | None:
    """Returns a key that changes with anything `value` holds or reads, or None if that cannot be told."""
    try:
        return _describe(value, {})
    except (_Opaque, RecursionError):
        return None


def _describe(value: Any, seen: dict[int, tuple[int, Any]]) -> Hashable:
    if isinstance(value, _BY_VALUE):
        return type(value), value
    if isinstance(value, _BY_IDENTITY):
        return _Same(value)
    if isinstance(value, jax.core.Tracer) or len(seen) > _MOST_OBJECTS:  # pyright: ignore
        raise _Opaque
    if isinstance(value, jax.Array):
        if value.size > 1024 or jax.numpy.issubdtype(value.dtype, jax.dtypes.prng_key):
            return _Same(value)
        return value.aval, np.asarray(value).tobytes()  # pyright: ignore
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return value.shape, value.dtype, hashlib.sha256(value.tobytes()).digest()
    if _is_library_function(value):
        return _Same(value)
    if id(value) in seen:
        return seen[id(value)][0]
    seen[id(value)] = len(seen), value  # kept, so that its id is not reused
    return type(value), *[_describe(part, seen) for part in _parts(value)]


def _parts(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple | list | set | frozenset):
        yield from value
    elif isinstance(value, dict):
        yield from (*value, *value.values())
    elif isinstance(value, slice | range):
        yield from (value.start, value.stop, value.step)
    elif isinstance(value, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, types.MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, types.FunctionType):
        yield from _read_by(value)
    elif hasattr(value, "__dict__"):
        yield vars(value)
        yield [method for method in vars(type(value)).values() if _is_users_function(method)]
    else:
        raise _Opaque


def _read_by(function: types.FunctionType) -> Iterator[Any]:
    yield from (function.__code__, function.__defaults__, function.__kwdefaults__)
    try:
        yield [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:  # a variable that is not assigned yet
        raise _Opaque from None
    if _is_users_function(function):
        scope, names = function.__globals__, _names(function.__code__)
        for value in (scope[name] for name in names if name in scope):
            yield value
            if isinstance(value, types.ModuleType | type) and not _in_library(value):
                yield [vars(value)[name] for name in names if name in vars(value)]


@functools.lru_cache(maxsize=1024)
def _names(code: types.CodeType) -> tuple[str, ...]:
    nested = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return sum(map(_names, nested), code.co_names)


def _in_library(value: Any) -> bool:
    module = value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", None)
    return str(module).partition(".")[0] in _LIBRARIES


def _is_users_function(value: Any) -> bool:
    return isinstance(value, types.FunctionType) and not _in_library(value)


def _is_library_function(value: Any) -> bool:
    """Says whether `value` is one such as `jnp.sum`, as opposed to a closure or an object with settings."""
    return (
        callable(value)
        and "<" not in getattr(value, "__qualname__", "<")
        and _in_library(value)
        and (not isinstance(value, types.MethodType))
    )
