"""The operators that fill a tree, chosen by an index that may be traced."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from regrew.core import checks
from regrew.core.types import Array

UNARY = ("square", "cube", "fourth", "exp", "sin", "cos")
BINARY = ("+", "*")
ZERO, IDENTITY = 0, 1  # every search has these two, which let a tree stand for any smaller one


@dataclasses.dataclass(frozen=True)
class Operator:
    """An operator of your own, such as `Operator(jnp.sinh, sympy.sinh)`.

    Attributes:
        function: It acts on each entry of one array, or of two.
        symbolic: The same on SymPy expressions. None where `function` is plain arithmetic and serves for both.
        commutative: Whether two arguments can change places, which spares fitting both orders.
    """

    function: Callable[..., Any]
    symbolic: Callable[..., Any] | None = None
    commutative: bool = False

    def written(self, *args: Any) -> Any:
        return (self.symbolic or self.function)(*args)


def sympy() -> Any:
    return checks.optional("sympy", "fex")


def _shared(name: str) -> Operator:
    return Operator(getattr(jnp, name), lambda y: getattr(sympy(), name)(y))


_UNARY = {name: _shared(name) for name in ("exp", "sin", "cos", "tanh", "log", "sqrt")} | {
    "square": Operator(lambda y: y**2),
    "cube": Operator(lambda y: y**3),
    "fourth": Operator(lambda y: y**4),
    "inverse": Operator(lambda y: 1 / y),
}
_BINARY = {
    "+": Operator(lambda a, b: a + b, commutative=True),
    "*": Operator(lambda a, b: a * b, commutative=True),
    "/": Operator(lambda a, b: a / b),
}
_ALWAYS = (Operator(jnp.zeros_like, lambda y: 0), Operator(lambda y: y))


def unary_operators(given: Sequence[str | Operator]) -> tuple[Operator, ...]:
    return _ALWAYS + _resolved("unary", given, _UNARY, [0.75])


def binary_operators(given: Sequence[str | Operator]) -> tuple[Operator, ...]:
    if not given:
        raise ValueError("binary must hold at least one operator")
    return _resolved("binary", given, _BINARY, [0.75, 1.25])


def _resolved(
    name: str, given: Sequence[str | Operator], known: dict[str, Operator], point: list[float]
) -> tuple[Operator, ...]:
    for entry in given:
        if not isinstance(entry, Operator):
            checks.one_of(f"an entry of {name} that is not an rg.fex.Operator", entry, list(known))
            continue
        value = float(entry.function(*map(jnp.asarray, point)))
        try:
            written = complex(entry.written(*map(sympy().Float, point)))
        except TypeError as error:
            raise TypeError(f"{entry} needs a symbolic form that takes SymPy expressions") from error
        if np.isfinite(value) and not np.isclose(value, written, rtol=1e-4):
            raise ValueError(f"{entry} gives {value:g} at {point}, but its symbolic form gives {written.real:g}")
    # JAX would reuse its traces of a user's function, though what that reads may have changed since the last search.
    return tuple(
        dataclasses.replace(entry, function=functools.partial(entry.function))
        if isinstance(entry, Operator)
        else known[entry]
        for entry in given
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def unary(operators: tuple[Operator, ...], order: int, index: Array, y: Array) -> Array:
    """Returns a derivative of the chosen operator at y.

    Differentiating it only raises `order`, so no tangent passes through the choice. That keeps the program
    small, and keeps out the infinities of the operators that were not chosen.
    """
    return _chosen(operators, order, index, y)


@unary.defjvp
def _(operators: tuple[Operator, ...], order: int, primals: Any, tangents: Any) -> tuple[Array, Array]:
    return unary(operators, order, *primals), unary(operators, order + 1, *primals) * tangents[1]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _chosen(operators: tuple[Operator, ...], order: int, index: Array, y: Array) -> Array:
    def differentiated(function: Callable[[Array], Array], order: int, y: Array) -> Array:
        if order == 0:
            return function(y).astype(y.dtype)
        return jax.jvp(functools.partial(differentiated, function, order - 1), (y,), (jnp.ones_like(y),))[1]

    return jax.lax.switch(index, [functools.partial(differentiated, op.function, order) for op in operators], y)


def binary(operators: tuple[Operator, ...], index: Array, a: Array, b: Array) -> Array:
    """Returns the chosen operator's value. The others are given ones, so that their gradients stay finite."""

    def term(operator: Operator, chosen: Array) -> Array:
        return jnp.where(chosen, operator.function(jnp.where(chosen, a, 1), jnp.where(chosen, b, 1)), 0)

    return functools.reduce(jnp.add, (term(operator, index == place) for place, operator in enumerate(operators)))
