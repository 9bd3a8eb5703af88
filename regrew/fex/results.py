"""A formula as users get it: a function and a SymPy expression."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from regrew.core import checks, labels, reading
from regrew.fex import trees
from regrew.fex.normal_form import balanced
from regrew.fex.operators import sympy
from regrew.fex.trees import Constant, Node


class Progress(NamedTuple):
    """Where a search stopped."""

    depth: int
    trees: tuple[Node, ...]


@dataclasses.dataclass(frozen=True, repr=False)
class Result:
    """What a search found.

    Attributes:
        function: u(x), for one point or for an array of them. A JAX array gives a JAX array, so JAX can differentiate
            it; anything else gives NumPy's float64. A frame, a series or a dict is read by name.
        expression: The same in SymPy.
        symbols: The coordinates' SymPy symbols, in order.
        loss: The loss on points that no fit has seen.
        exact: Whether rounding alone explains that loss.
        runners_up: The next best formulas, as results.
        scored: The number of short fits that the search made.
        front: The formulas whose loss no shorter one reaches, as results, the shortest first.
        cut_short: Whether `seconds` or Ctrl-C ended the search early. `search(..., resume=result)` goes on.
        progress: What `resume` reads.

    >>> import jax, numpy as np, regrew as rg
    >>> x = np.random.default_rng(0).uniform(1, 5, (100, 2))
    >>> result = rg.fex.search(rg.fex.regression(x, x[:, 0] / x[:, 1]), 2, jax.random.key(0), names=["q", "C"])
    >>> print(result.latex, result.function([6, 8]))
    \\frac{q}{C} 0.75
    """

    function: Callable[[Any], Any]
    expression: Any
    symbols: tuple[Any, ...]
    loss: float
    exact: bool
    runners_up: tuple[Result, ...] = ()
    scored: int = 0
    front: tuple[Result, ...] = ()
    cut_short: bool = False
    progress: Progress | None = None

    @property
    def size(self) -> int:
        """The number of operators, variables and numbers in the expression."""
        return sum(1 for _ in sympy().preorder_traversal(self.expression))

    @property
    def latex(self) -> str:
        """The expression in LaTeX."""
        return sympy().latex(self.expression)

    def table(self) -> Any:
        """Returns the front as a pandas frame, with the columns size, loss, exact, expression and latex."""
        columns = "size", "loss", "exact", "expression", "latex"
        rows = [[getattr(result, name) for name in columns] for result in self.front]
        return checks.optional("pandas", "fex").DataFrame(rows, columns=columns)

    def __repr__(self) -> str:
        return (
            f"Result({self.expression}, loss={self.loss:.3g}, exact={self.exact}{', cut_short=True' * self.cut_short})"
        )


@dataclasses.dataclass(frozen=True, eq=False)
class Function:
    """A tree as a function. Labelled points name their coordinates as the data's `columns`, or as the `symbols`."""

    tree: Node
    points: np.ndarray  # typical ones
    symbols: list[str]
    columns: list[Any] | None

    def __call__(self, x: Any) -> Any:
        x = self._coordinates(x)
        in_jax = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(x))
        x = checks.precise(x) if in_jax else np.asarray(checks.real("x", x), float)
        if x.shape[-1:] != (len(self.symbols),):
            raise ValueError(f"a point has {len(self.symbols)} coordinates, along the last axis; got shape {x.shape}")
        if not in_jax:
            return trees.values(self.tree, np.asarray(x))[()]
        value = trees.evaluated(self._balanced, jnp.unstack(x, axis=-1), _python_number)
        return jnp.broadcast_to(jnp.asarray(value, x.dtype), x.shape[:-1])

    @functools.cached_property
    def _balanced(self) -> Node:
        with jax.ensure_compile_time_eval():
            return balanced(self.tree, self.points)

    def _coordinates(self, x: Any) -> Any:
        """Returns points with their coordinates in the formula's order, along the last axis."""
        if (given := labels.entry_names(x)) is None:
            return x
        labels.require_unique("x", given)
        for names in (self.columns, self.symbols):
            if names and set(names) <= set(given):
                parts = labels.aligned({f"x[{name!r}]": x[name] for name in names})
                entries = [v if isinstance(v, jax.Array) else reading.numbers(name, v) for name, v in parts.items()]
                return (jnp if any(isinstance(entry, jax.Array) for entry in entries) else np).stack(entries, -1)
        if self.columns is None and given == list(range(len(given))):
            return reading.numbers("x", x)
        raise ValueError(
            f"x must have the names {self.columns or self.symbols}; got {given}. Rename them, or pass an array"
        )


def _python_number(value: Constant) -> float:
    return int(value) if float(value).is_integer() and abs(value) < 1e6 else float(value)


def expression(tree: Node, symbols: Sequence[Any], digits: int | None = None) -> Any:
    """Returns the formula in SymPy, in the shortest of a few forms; or quickly, with so many digits."""

    def number(value: Constant) -> Any:
        if trees.is_free(value) or isinstance(value, sympy().Float):
            value = _python_number(float(f"{float(value):.{digits or 15}g}"))
        return sympy().sympify(value, strict=True)

    tree = trees.mapped(lambda node: trees.in_units(node, [1.0] * len(symbols)), tree)
    written = trees.evaluated(tree, symbols, number, symbolic=True)
    if digits is not None:
        return written
    forms = [sympy().signsimp(written), written]
    if np.count_nonzero(trees.constants(tree)) <= 24:  # others would only blow up
        forms = [sympy().expand_mul(written), *forms, sympy().factor_terms(written), sympy().together(written)]
    forms = [form.xreplace({value: number(value) for value in form.atoms(sympy().Float)}) for form in forms]
    return min(forms, key=sympy().count_ops)
