"""A formula as users get it: a JAX function and a SymPy expression."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from regrew.core import checks, labels, reading
from regrew.core.types import Array
from regrew.fex.fitting import Candidate
from regrew.fex.operators import sympy
from regrew.fex.trees import Formula, Space


@dataclasses.dataclass(frozen=True, repr=False)
class Result:
    """What a search found.

    Attributes:
        function: u(x), for one point or for an array of them. JAX can differentiate it. A frame, a series or a dict
            is read by name.
        expression: The same in SymPy.
        symbols: The coordinates' SymPy symbols, in order.
        loss: The loss on points that no fit has seen.
        exact: Whether rounding alone explains that loss.
        runners_up: The next best formulas, as results.
        scored: The number of short fits that the search made.
    """

    function: Callable[[Any], Array]
    expression: Any
    symbols: tuple[Any, ...]
    loss: float
    exact: bool
    runners_up: tuple["Result", ...] = ()
    scored: int = 0

    def __repr__(self) -> str:
        return f"Result({self.expression}, loss={self.loss:.3g}, exact={self.exact})"


def function(
    space: Space, candidate: Candidate, symbols: Sequence[Any] = (), columns: list[Any] | None = None
) -> Callable[[Any], Array]:
    """Returns the formula in JAX. Labelled points name their coordinates as the data's `columns` or the `symbols`."""
    constants = np.array([float(str(constant)) for constant in candidate.constants])  # as the expression has them

    @jax.jit
    def mapped(x: Array) -> Array:
        formula = Formula(space, np.array(candidate.tree), jnp.asarray(constants, x.dtype))
        return jnp.vectorize(formula, signature="(d)->()")(x)

    def u(x: Any) -> Array:
        x = checks.precise(_coordinates(x, [symbol.name for symbol in symbols], columns))
        if x.shape[-1:] != (space.dimension,):
            raise ValueError(f"a point has {space.dimension} coordinates, along the last axis; got shape {x.shape}")
        return mapped(x)

    return u


def _coordinates(x: Any, symbols: list[str], columns: list[Any] | None) -> Any:
    """Returns points with their coordinates in the formula's order, along the last axis."""
    if (given := labels.entry_names(x)) is None:
        return x
    labels.require_unique("x", given)
    for names in (columns, symbols):
        if names and set(names) <= set(given):
            parts = labels.aligned({f"x[{name!r}]": x[name] for name in names})
            entries = [part if checks.is_traced(part) else reading.numbers(name, part) for name, part in parts.items()]
            return jnp.stack(list(map(checks.floating, entries)), -1)
    if columns is None and given == list(range(len(given))):
        return reading.numbers("x", x)
    raise ValueError(f"x must have the names {columns or symbols}; got {given}. Rename them, or pass an array")


def expression(space: Space, candidate: Candidate, symbols: Sequence[Any], digits: int | None = None) -> Any:
    """Returns the formula in SymPy, multiplied out if that is shorter."""

    def number(constant: Any) -> Any:
        value = float(f"{constant:.{digits}g}" if digits else str(candidate.constants.dtype.type(constant)))
        return sympy().Integer(value) if value.is_integer() and abs(value) < 1e6 else sympy().Float(value)

    tree = candidate.tree
    inner, rows = ([list(map(number, row)) for row in part] for part in space.split(candidate.constants))
    leaves = [
        sympy().Add(*(w * space.unary[index].written(x) for w, x in zip(row, symbols, strict=False) if w), row[-1])
        for index, row in zip(tree[space.inner :], rows, strict=False)
    ]
    written = space.upward(
        tree, inner, leaves, lambda i, y: space.unary[i].written(y), lambda i, a, b: space.binary[i].written(a, b)
    )[0]
    if digits is not None:
        return written
    forms = [sympy().signsimp(written), written]
    if np.count_nonzero(candidate.constants) <= 12:  # others would only blow up
        forms.insert(0, sympy().expand_mul(written))
    forms = [form.xreplace({factor: number(factor) for factor in form.atoms(sympy().Float)}) for form in forms]
    return min(forms, key=sympy().count_ops)
