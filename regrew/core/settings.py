"""The arguments that a method was made with, by name, which identify a stored run in any later release."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from regrew.core import checks
from regrew.core.arrays import digest
from regrew.core.types import Method

Calls = list[tuple[str, dict[str, Any]]]
_calls: contextvars.ContextVar[Calls | None] = contextvars.ContextVar("calls", default=None)


def recorded[**P](factory: Callable[P, Method]) -> Callable[P, Method]:
    """Makes a factory's arguments part of a checkpoint's identity, so that a run is not resumed under other settings.

    Args:
        factory: A function that returns a method.

    Returns:
        The same function, recording.

    >>> import optax, regrew as rg
    >>> @rg.extend.recorded
    ... def descent(problem, batch_size, rate):
    ...     return optax.chain(rg.score_function(problem, batch_size), optax.sgd(rate))
    """

    @functools.wraps(factory)
    def make(*args: P.args, **keywords: P.kwargs) -> Method:
        method, given = factory(*args, **keywords), inspect.signature(factory).bind(*args, **keywords)
        given.apply_defaults()

        def update(*args: Any, **extra: Any) -> Any:
            if (calls := _calls.get()) is not None:
                calls.append((factory.__name__, given.arguments))
            return method.update(*args, **extra)

        return Method(method.init, update)  # pyright: ignore

    return make


@contextlib.contextmanager
def recording() -> Iterator[Calls]:
    """Collects the name and the arguments of each method whose update is traced in here."""
    token = _calls.set(calls := [])
    try:
        yield calls
    finally:
        _calls.reset(token)


def described(calls: Calls) -> dict[str, str]:
    """Returns each setting as text, under a name such as "page.batch_size". Functions have no description."""
    found, names = {}, [name for name, _ in calls]
    for place, (name, arguments) in enumerate(calls):
        found.update(_described(name + "′" * names[:place].count(name), arguments))
    return {"the methods": ", ".join(names)} | found


def _described(name: str, value: Any) -> Iterator[tuple[str, str]]:
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, dict | tuple | list):
        for part, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _described(f"{name}.{part}", child)
    elif value is None or isinstance(value, str):
        yield name, str(value)
    elif isinstance(value, int | float | np.generic | np.ndarray | jax.Array) and not checks.is_traced(value):
        yield name, digest(value) if np.ndim(value) else f"{np.asarray(value).item():.7g}"
    elif callable(value):
        yield name, "a function"
