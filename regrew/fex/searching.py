"""The search: rounds of the controller at one depth after another, until a formula is exact or the budget ends."""

import dataclasses
import heapq
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from regrew.core import checks
from regrew.core.types import Key, Method
from regrew.estimators.score_function import score_function
from regrew.fex import operators, results
from regrew.fex.controller import Controller
from regrew.fex.fitting import Candidate, Effort, Fitter
from regrew.fex.losses import Loss
from regrew.fex.operators import Operator
from regrew.fex.refinement import Refiner, Standard
from regrew.fex.results import Result
from regrew.fex.trees import Space, one_point
from regrew.problems.sampled import Problem
from regrew.prox import Regularizer
from regrew.proximal import proximal
from regrew.training import progress as bars

_POOL = 10
_MOST_CONSTANTS = 2000
_PROMISING = 1e-6  # a loss this far below the scale is refined at once


def search(
    loss: Callable[..., Any],
    dimension: int,
    key: Key,
    *,
    depths: Sequence[int] = (1, 2, 3),
    rounds: int = 50,
    seconds: float | None = None,
    unary: Sequence[str | Operator] = operators.UNARY,
    binary: Sequence[str | Operator] = operators.BINARY,
    names: Sequence[str] | None = None,
    batch_size: int = 32,
    estimator: Callable[..., Method] = score_function,
    top: float = 0.25,
    learning_rate: float = 0.15,
    regularizer: Regularizer | None = None,
    progress: bool | None = None,
) -> Result:
    """Returns the shortest formula among those of least loss. Ctrl-C returns the best so far.

    Args:
        loss: `(u, key) -> scalar` for `u: (dimension,) -> scalar`; or, much faster, `least_squares(residuals)`
            or `regression(x, y)`.
        dimension: The number of u's coordinates.
        key: The search's PRNG key.
        depths: The depths to search, in turn. A tree of depth n has 2ⁿ⁻¹ leaves.
        rounds: The most batches of trees at each depth.
        seconds: A time after which no round begins, shared among the depths. Refinement comes on top.
        unary: Names and `Operator`s. The identity and zero are always there.
        binary: Likewise. A difference is a sum with a negative scale.
        names: The coordinates' names in the expression; x0, x1, ... by default.
        batch_size: The trees that the controller draws in a round.
        estimator: What trains it, called as `estimator(problem, batch_size, top=top)`.
        top: The share of each batch that it learns from; 1 maximizes the mean score.
        learning_rate: Its Adam rate; 0 gives uniform random search.
        regularizer: G, on its logits.
        progress: Whether to show a bar with the best formula; by default, in a terminal or a notebook.
    """
    loss, key = loss if isinstance(loss, Loss) else Loss(loss), checks.key(key)
    dimension, rounds = checks.count("dimension", dimension), checks.count("rounds", rounds)
    spaces = _spaces(depths, dimension, unary, binary)
    if seconds is not None:
        checks.positive("seconds", seconds)
    deadline = time.perf_counter() + (seconds or math.inf)
    findings = _Findings(_symbols(loss, dimension, names), _standard(loss, dimension, key), loss.columns)

    def method(problem: Problem) -> Method:
        return optax.chain(estimator(problem, batch_size, top=top), proximal(regularizer, learning_rate, optax.adam))

    with bars.bar(progress, rounds * len(spaces), unit="round") as bar:
        for index, space in enumerate(spaces):
            now = time.perf_counter()
            if index and (now > deadline or findings.exact):
                break
            try:
                controller = Controller(Fitter(space, loss, key), findings.standard.score, method)
                end = now + (deadline - now) / (len(spaces) - index)
                _explore(controller, findings, jax.random.fold_in(key, 2**30 + index), rounds, end, bar)
            except KeyboardInterrupt:
                if not findings.found:
                    raise
                break
            bar.update(rounds * (index + 1) - bar.n)
    return findings.result()


def _explore(controller: Controller, findings: "_Findings", key: Key, rounds: int, end: float, bar: Any) -> None:
    refine, worth_refining = Refiner(controller.fit, findings.standard), _PROMISING * findings.standard.scale
    pool: list[Candidate] = []
    try:
        for index in range(rounds):
            going = controller.round(jax.random.fold_in(key, index)) and time.perf_counter() < end
            pool = heapq.nsmallest(_POOL, controller.cache.values(), key=lambda candidate: candidate.loss)
            findings.show(bar, controller.fit.space, pool[0])
            last = not going or index + 1 == rounds
            if last or 0 <= pool[0].loss < worth_refining:
                worth_refining = pool[0].loss / 10
                findings.add(controller.fit, refine(pool))
            if last or findings.exact:
                return
    except KeyboardInterrupt:
        findings.add(controller.fit, controller.fit(pool[:3], Effort(0, 0, controller.fit.loss.fitted)))
        raise
    finally:
        findings.scored += controller.scored


@dataclasses.dataclass
class _Findings:
    """The refined formulas of every depth, each with its loss on fresh points."""

    symbols: tuple[Any, ...]
    standard: Standard
    columns: list[Any] | None
    found: list[tuple[Space, Candidate, float]] = dataclasses.field(default_factory=list)
    scored: int = 0
    shown: float = math.inf

    def add(self, fit: Fitter, candidates: list[Candidate]) -> None:
        for candidate, fresh in zip(candidates, fit(candidates, Effort(0, 0, fit.loss.fresh)), strict=True):
            if max(candidate.loss, fresh.loss) < math.inf:
                self.found.append((fit.space, candidate, fresh.loss))
        if self.found:
            lowest = min((candidate for _, candidate, _ in self.found), key=lambda candidate: candidate.loss)
            self.found.sort(key=lambda entry: self.standard.cost(*entry[:2], lowest))

    @property
    def exact(self) -> bool:
        return bool(self.found) and self._is_exact(*self.found[0][1:])

    def _is_exact(self, candidate: Candidate, fresh: float) -> bool:
        return abs(fresh) <= 2 * self.standard.rounding(candidate)

    def show(self, bar: Any, space: Space, candidate: Candidate) -> None:
        if not bar.disable and candidate.loss < self.shown:
            self.shown, text = candidate.loss, str(results.expression(space, candidate, self.symbols, digits=2))
            bar.set_postfix_str(f"loss={candidate.loss:.2g}, u={text[:80]}{'…' * (len(text) > 80)}", refresh=False)
        bar.update()

    def result(self) -> Result:
        if not self.found:
            raise ValueError("the loss or its derivatives were NaN or infinite for every formula tried")
        distinct: dict[Any, Result] = {}
        for space, candidate, fresh in self.found:
            shape = results.expression(space, candidate, self.symbols, digits=2)
            if shape not in distinct and len(distinct) <= 5:
                function = results.function(space, candidate, self.symbols, self.columns)
                written = results.expression(space, candidate, self.symbols)
                distinct[shape] = Result(function, written, self.symbols, fresh, self._is_exact(candidate, fresh))
        best, *others = distinct.values()
        return dataclasses.replace(best, runners_up=tuple(others), scored=self.scored)


def _spaces(depths: Any, dimension: int, unary: Any, binary: Any) -> list[Space]:
    checks.require("depths", depths, lambda x: x.size and np.isin(x, range(1, 6)), "between 1 and 5")
    choices = operators.unary_operators(unary), operators.binary_operators(binary)
    spaces = [Space(int(depth), dimension, *choices) for depth in np.ravel(depths)]
    if (size := max(space.size for space in spaces)) > _MOST_CONSTANTS:
        raise ValueError(f"a tree has at most {_MOST_CONSTANTS:,} constants; these depths would give it {size:,}")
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


def _standard(loss: Loss, dimension: int, key: Key) -> Standard:
    """Takes the scale from u = 0, or from a slope where the loss of that is zero or undefined."""

    def line(slope: Any) -> Callable[[Any], Any]:
        return lambda x: slope * (1 + one_point(x, dimension).mean())

    sizes = np.abs(jax.jit(jax.vmap(lambda slope: loss.value(line(slope), key, 0)))(np.arange(2.0)))
    scale = next((float(size) for size in sizes if 0 < size < np.inf), 1.0)
    return Standard(scale, loss.observations(line(1.0), key), float(np.finfo(jnp.result_type(float)).eps))
