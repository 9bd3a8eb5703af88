"""The search: rounds of the controller at one depth after another, until a formula is exact or the budget ends."""

from __future__ import annotations

import dataclasses
import math
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import optax

from regrew.core import checks
from regrew.core.types import Key, Method
from regrew.estimators.score_function import score_function
from regrew.fex import operators, results, trees
from regrew.fex.controller import Controller
from regrew.fex.edits import Editor
from regrew.fex.findings import Findings
from regrew.fex.fitting import Effort, Fitter
from regrew.fex.losses import Loss
from regrew.fex.operators import Operator
from regrew.fex.pool import KEPT, Pool
from regrew.fex.refinement import Refiner
from regrew.fex.results import Progress, Result
from regrew.fex.spaces import Space
from regrew.fex.standards import Standard
from regrew.fex.starts import Starts
from regrew.problems.sampled import Problem
from regrew.prox import Regularizer
from regrew.proximal import proximal
from regrew.training import progress as bars

_MOST_CONSTANTS, _ROOMY = 2000, 70  # constants
_LONG, _SHORTENING = 4, 40  # the length of an exact formula that earns so many more rounds
_NARROW = 10  # columns of a tree, where few of many matter
_ROUNDS, _LAST_ROUNDS_FOR_DATA = 50, 500
_PROMISING = math.log(1e6)  # a score from which each tenfold gain is refined at once
_BETWEEN_REFINEMENTS, _PATIENCE = 50, 150  # rounds


def search(
    loss: Callable[..., Any],
    dimension: int,
    key: Key,
    *,
    depths: Sequence[int] = (1, 2, 3),
    rounds: int | None = None,
    seconds: float | None = None,
    resume: Result | None = None,
    unary: Sequence[str | Operator] | None = None,
    binary: Sequence[str | Operator] | None = None,
    names: Sequence[str] | None = None,
    batch_size: int = 32,
    estimator: Callable[..., Method] = score_function,
    top: float = 0.25,
    learning_rate: float = 0.05,
    regularizer: Regularizer | None = None,
    progress: bool | None = None,
) -> Result:
    """Finds a formula that minimizes a loss. It stops at the first exact one, and Ctrl-C returns the best so far.

    Args:
        loss: `(u, key) -> scalar` for `u: (dimension,) -> scalar`; or, much faster, `least_squares(residuals)`
            or `regression(x, y)`.
        dimension: The number of u's coordinates.
        key: The search's PRNG key.
        depths: The depths to search, in turn. A tree of depth n has up to 2ⁿ⁻¹ leaves.
        rounds: The most batches of trees at each depth: by default 50, and 500 at the last depth of a `regression`.
        seconds: A time after which no round begins, shared among the depths. The last refinement comes on top.
        resume: The result of an earlier search with the same operators, to go on from its trees and its depth.
        unary: Names and `Operator`s, beside the identity: by default `UNARY`, or for a `regression` every name.
        binary: Likewise, by default `BINARY` or every name. A difference is a sum with a negative scale.
        names: The coordinates' names in the expression; a frame's columns, or x0, x1, ... by default.
        batch_size: The edits that the controller draws in a round.
        estimator: What trains it, called as `estimator(problem, batch_size, top=top)`.
        top: The share of each batch that it learns from; 1 maximizes the mean score.
        learning_rate: Its Adam rate; at 0 it keeps its first odds.
        regularizer: G, on its logits.
        progress: Whether to show a bar with the best formula; by default, in a terminal or a notebook.

    Returns:
        The shortest formula among those of least loss, by the Bayesian information criterion.

    >>> import jax, numpy as np, regrew as rg
    >>> m, v = np.random.default_rng(0).uniform(1, 5, (2, 100))
    >>> rg.fex.search(rg.fex.regression({"m": m, "v": v}, m * v**2 / 2), 2, jax.random.key(0)).expression
    m*v**2/2
    """
    loss, key = loss if isinstance(loss, Loss) else Loss(loss), checks.key(key)
    dimension, on_data = checks.count("dimension", dimension), loss.inputs is not None
    if unary is None:
        unary = operators.UNARY_FOR_DATA if on_data else operators.UNARY
    if binary is None:
        binary = operators.BINARY_FOR_DATA if on_data else operators.BINARY
    spaces = _remaining(_spaces(depths, dimension, unary, binary), resume)
    budgets = [_ROUNDS if rounds is None else checks.count("rounds", rounds)] * len(spaces)
    if rounds is None and on_data:
        budgets[-1] = _LAST_ROUNDS_FOR_DATA
    if seconds is not None:
        checks.positive("seconds", seconds)
    deadline = time.perf_counter() + (seconds or math.inf)

    def method(problem: Problem) -> Method:
        return optax.chain(estimator(problem, batch_size, top=top), proximal(regularizer, learning_rate, optax.adam))

    state = _Search(loss, spaces, key, _symbols(loss, dimension, names), method, resume)
    with bars.bar(progress, sum(budgets), unit="round") as bar:
        try:
            for index, (space, budget) in enumerate(zip(spaces, budgets, strict=True)):
                if state.findings.exact or (index and state.is_late(deadline)):
                    break
                now = time.perf_counter()
                state.explore(space, budget, now + (deadline - now) / (len(spaces) - index), bar)
                bar.update(sum(budgets[: index + 1]) - bar.n)
        except KeyboardInterrupt:
            if not state.pool.members:
                raise
            state.findings.update(thorough=False)
            return state.result(cut_short=True)
    if (result := state.result(state.late)).cut_short:
        warnings.warn(f"the search ran out of its {seconds:g} seconds; pass resume=result to go on", stacklevel=2)
    return result


class _Search:
    def __init__(
        self,
        loss: Loss,
        spaces: list[Space],
        key: Key,
        symbols: tuple[Any, ...],
        method: Callable[[Problem], Method],
        resume: Result | None,
    ) -> None:
        space = spaces[0]
        self.spaces, self.earlier, self.late, self.depth = spaces, resume, False, space.depth
        self.key = jax.random.fold_in(key, 2**30 + (resume.scored if resume else 0))
        standard = Standard.of(loss, space.dimension, key)
        self.fit = Fitter(loss, key, self._roomiest(space, loss))
        random = np.random.default_rng(np.asarray(jax.random.key_data(self.key)))
        self.starts = Starts(loss, space.dimension, space.unary, random)
        self.editor, self.pool = Editor(self.starts, space.unary), Pool(self.fit, standard)
        self.findings = Findings(self.pool, Refiner(self.fit, standard, self.starts.points), symbols)
        self.controller = Controller(self.pool, self.editor, space.unary, space.binary, method)
        self._worth_refining, self._shown = _PROMISING, -math.inf

    def explore(self, space: Space, rounds: int, end: float, bar: Any) -> None:
        if space.depth > self.fit.space.depth:
            few = self.fit.loss.inputs is not None and len(self.findings.coordinates()) <= _NARROW - 4
            narrow = dataclasses.replace(space, width=_NARROW) if few and space.width > _NARROW + 2 else space
            self.fit.compile(self._roomiest(narrow, self.fit.loss))
        space = dataclasses.replace(self.fit.space, depth=space.depth)
        self.starts.width = space.width
        self.depth, idle, changed = space.depth, 0, 0
        if not self.pool.members:
            self._start(space.dimension)
        for index in range(rounds if space.branches and self.pool.members else 0):
            self._refine_if_promising()
            settled = index - changed >= _PATIENCE and self.findings.is_unrivalled
            if self.findings.exact or settled or idle == 5 or (index and self.is_late(end)):
                break
            self.starts.relevant = self.findings.coordinates()
            share = self.controller.round(jax.random.fold_in(jax.random.fold_in(self.key, space.depth), index), space)
            idle = 0 if share else idle + 1
            if (index + 1) % _BETWEEN_REFINEMENTS == 0:
                before = self.findings.found[:1]
                self.findings.update(thorough=True)
                changed = index if self.findings.has_gained_on(before) else changed
            self._show(bar)
        if not self.findings.exact:
            self.findings.update(thorough=True)
        if self.findings.exact and trees.symbol_count(self.findings.found[0].tree) >= _LONG:
            self._shorten(space, end)

    def _shorten(self, space: Space, end: float) -> None:
        """A long formula that is exact is often a short one in disguise."""
        for index in range(_SHORTENING):
            if time.perf_counter() < end:
                self.controller.round(jax.random.fold_in(jax.random.fold_in(self.key, 0), index), space)
        self.findings.update(thorough=True)

    def is_late(self, end: float) -> bool:
        """Says whether the time is up, and remembers it."""
        late = time.perf_counter() > end
        self.late |= late
        return late

    def result(self, cut_short: bool) -> Result:
        if not self.findings.found:
            raise ValueError("the loss or its derivatives were NaN or infinite for every formula tried")
        result, kept = self.findings.result(), [member.candidate for member in self.pool.leaders(KEPT)]
        return dataclasses.replace(
            result,
            scored=self.pool.scored + (self.earlier.scored if self.earlier else 0),
            cut_short=cut_short and not result.exact,
            progress=Progress(self.depth, tuple(one.tree for one in (self.findings.found[0], *kept))),
        )

    def _roomiest(self, space: Space, loss: Loss) -> Space:
        """On data, compiling again takes longer than a program with room for later depths loses on small trees."""
        later = [dataclasses.replace(space, depth=other.depth) for other in self.spaces if other.depth > space.depth]
        return [space, *(other for other in later if loss.inputs is not None and other.size <= _ROOMY)][-1]

    def _start(self, dimension: int) -> None:
        """Fits a constant, every kind of leaf, and the trees of an earlier search."""
        earlier = self.earlier.progress.trees if self.earlier and self.earlier.progress else ()
        earlier = [self.starts.loosened(tree, False) for tree in earlier]
        for candidate in self.fit([trees.constant(1.0, dimension), *earlier], Effort(10, 1e-5, self.fit.loss.fitted)):
            self.findings.add(self.findings.refine(candidate))
        if not self.findings.exact:
            self.pool.offer(
                [self.editor.first(leaf, shifted) for leaf in self.starts.leaves for shifted in (True, False)]
            )
            self._refine_if_promising()

    def _refine_if_promising(self) -> None:
        best = max((member.score for member in self.pool.leaders(1)), default=0)
        if best > self._worth_refining:
            self._worth_refining = best + math.log(10)
            self.findings.update(thorough=False)

    def _show(self, bar: Any) -> None:
        best = max(self.pool.leaders(1), key=lambda member: member.score)
        if not bar.disable and best.score > self._shown:
            self._shown, text = best.score, str(results.expression(best.candidate.tree, self.findings.symbols, 2))
            bar.set_postfix_str(f"loss={best.candidate.loss:.2g}, u={text[:80]}{'…' * (len(text) > 80)}", refresh=False)
        bar.update()


def _spaces(depths: Any, dimension: int, unary: Any, binary: Any) -> list[Space]:
    checks.require("depths", depths, lambda x: x.size and np.isin(x, range(1, 6)), "between 1 and 5")
    choices = operators.unary_operators(unary), operators.binary_operators(binary)
    spaces = [Space(int(depth), dimension, dimension, *choices) for depth in np.unique(depths)]
    if (size := max(space.size for space in spaces)) > _MOST_CONSTANTS:
        raise ValueError(f"a tree has at most {_MOST_CONSTANTS:,} constants; these depths would give it {size:,}")
    return spaces


def _remaining(spaces: list[Space], resume: Result | None) -> list[Space]:
    """Returns the spaces from the depth at which an earlier search stopped."""
    if resume is None:
        return spaces
    if not isinstance(resume, Result) or resume.progress is None:
        raise TypeError(f"resume must be what rg.fex.search returned; got {resume!r}")
    depth, dimension = resume.progress.depth, len(resume.symbols)
    spaces = [space for space in spaces if space.depth >= depth]
    if not (spaces and dimension == spaces[0].dimension and all(map(spaces[0].holds, resume.progress.trees))):
        raise ValueError(f"resume needs its search's operators, dimension {dimension} and a depth of at least {depth}")
    return spaces


def _symbols(loss: Loss, dimension: int, names: Sequence[str] | None) -> tuple[Any, ...]:
    if loss.inputs is not None and loss.inputs.shape[1] != dimension:
        raise ValueError(f"dimension is {dimension}, but x has {loss.inputs.shape[1]} columns")
    columns = loss.columns or []
    named = columns and all(isinstance(column, str) for column in columns)
    names = (columns if named else [f"x{index}" for index in range(dimension)]) if names is None else list(names)
    if any(name != column and name in columns for name, column in zip(names, columns, strict=False)):
        raise ValueError(f"names {names} would call one of x's columns {columns} by another's name; reorder x instead")
    if len(names) != dimension or len(set(names)) != dimension:
        raise ValueError(f"names must be {dimension} different names; got {names}")
    return tuple(operators.sympy().Symbol(name) for name in names)
