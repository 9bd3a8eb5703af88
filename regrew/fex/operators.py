"""The operators that fill a tree. Each acts on NumPy arrays, JAX arrays and SymPy expressions."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from regrew.core import checks

UNARY = ("square", "cube", "fourth", "exp", "sin", "cos")
BINARY = ("+", "*")
UNARY_FOR_DATA = (*UNARY, "power", "inverse", "sqrt", "log", "tanh", "asin")
BINARY_FOR_DATA = (*BINARY, "/")


@dataclasses.dataclass(frozen=True)
class Operator:
    """An operator of your own, for `search`'s `unary` or `binary`.

    Args:
        function: It acts on each entry of one array, or of two.
        symbolic: The same on SymPy expressions. None where `function` is plain arithmetic and serves for both.
        commutative: Whether two arguments can change places, which spares fitting both orders.

    >>> import jax.numpy as jnp, regrew as rg, sympy
    >>> unary = [*rg.fex.UNARY, rg.fex.Operator(jnp.sinh, sympy.sinh)]
    """

    function: Callable[..., Any]
    symbolic: Callable[..., Any] | None = None
    commutative: bool = False


class Primitive(NamedTuple):
    """An operator as the search holds it. Its name identifies it."""

    name: str
    function: Callable[..., Any]
    symbolic: Callable[..., Any]
    commutative: bool = False
    degree: Fraction | None = None  # p, if f(ky) = kᵖ·f(y) for every k > 0


def sympy() -> Any:
    return checks.optional("sympy", "fex")


def _numeric(name: str, y: Any) -> Any:
    return getattr(jnp if isinstance(y, jax.Array) else np, name)(y)


def _symbolic(name: str, y: Any) -> Any:
    return getattr(sympy(), name)(y)


def _raised(exponent: int, y: Any) -> Any:
    return y**exponent


def _named(name: str, numpy_name: str | None = None, degree: Fraction | None = None) -> Primitive:
    return Primitive(
        name, functools.partial(_numeric, numpy_name or name), functools.partial(_symbolic, name), degree=degree
    )


def _monomial(name: str, exponent: int) -> Primitive:
    function = functools.partial(_raised, exponent)
    return Primitive(name, function, function, degree=Fraction(exponent))


IDENTITY, INVERSE = _monomial("identity", 1), _monomial("inverse", -1)
POWER = _named("log")._replace(name="power")  # only for a leaf, which is then exp(Σ wᵢ log xᵢ)
SINE = _named("sin")
SUM = Primitive("+", operator.add, operator.add, commutative=True)
PRODUCT = Primitive("*", operator.mul, operator.mul, commutative=True)
QUOTIENT = Primitive("/", operator.truediv, operator.truediv)
_UNARY = (
    *(_monomial(name, exponent) for name, exponent in (("square", 2), ("cube", 3), ("fourth", 4))),
    *map(_named, ("exp", "cos", "tanh", "log")),
    _named("sqrt", degree=Fraction(1, 2)),
    _named("asin", "arcsin"),
    *(SINE, INVERSE, POWER),
)


def unary_operators(given: Sequence[str | Operator]) -> tuple[Primitive, ...]:
    """Returns the identity, and then these."""
    return IDENTITY, *_resolved("unary", given, _UNARY, [0.75])


def binary_operators(given: Sequence[str | Operator]) -> tuple[Primitive, ...]:
    if not given:
        raise ValueError("binary must hold at least one operator")
    return _resolved("binary", given, (SUM, PRODUCT, QUOTIENT), [0.75, 1.25])


def _resolved(
    argument: str, given: Sequence[str | Operator], built_in: Sequence[Primitive], point: list[float]
) -> tuple[Primitive, ...]:
    known = {primitive.name: primitive for primitive in built_in}

    def resolved(entry: str | Operator) -> Primitive:
        if not isinstance(entry, Operator):
            checks.one_of(f"an entry of {argument} that is not an rg.fex.Operator", entry, list(known))
            return known[entry]
        value, symbolic = float(entry.function(*map(jnp.asarray, point))), entry.symbolic or entry.function
        try:
            written = complex(symbolic(*map(sympy().Float, point)))
        except TypeError as error:
            raise TypeError(f"{entry} needs a symbolic form that takes SymPy expressions") from error
        if np.isfinite(value) and not np.isclose(value, written, rtol=1e-4):
            raise ValueError(f"{entry} gives {value:g} at {point}, but its symbolic form gives {written.real:g}")
        # JAX would reuse its traces of a user's function, though what that reads may have changed since.
        name = str(symbolic(*sympy().symbols(f"y:{len(point)}")))
        return Primitive(name, functools.partial(entry.function), symbolic, entry.commutative)

    return tuple({primitive.name: primitive for primitive in map(resolved, given)}.values())
