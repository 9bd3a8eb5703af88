"""Variance reduction: keep an estimate, and correct it for each move of θ from a small batch.

Every method here is one recursion. It either refreshes, g⁺ = mean g(x, θ⁺), or draws a small batch at θ⁺ and
sets g⁺ = g + mean[g(x, θ⁺) − w·g(x, θ)] with w = π_θ(x) / π_θ⁺(x). They differ in when they refresh and in
which earlier point θ is.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from regrew.core import checks, keys
from regrew.core.control import branch, one_by_one, select
from regrew.core.reports import Report
from regrew.core.settings import recorded
from regrew.core.types import Array, Key, Method, Params, Scalar, Tree
from regrew.estimators import base
from regrew.estimators.rooms import in_rooms
from regrew.problems.base import BaseProblem, lanes_of
from regrew.problems.lanes import Lanes
from regrew.problems.surrogate import EXACT, effective_fraction


class State(NamedTuple):
    taken: Array
    point: Params  # where the estimate holds
    estimate: Params
    memory: Tree
    report: Report
    plan: Tree = None


@dataclasses.dataclass(frozen=True)
class Recursion:
    """The two moves, on batches of two sizes."""

    problem: BaseProblem
    large: Lanes
    small: Lanes

    @staticmethod
    def of(
        name: str,
        problem: BaseProblem,
        batch_size: int,
        small_batch_size: int | None,
        baseline: bool,
        top: Scalar,
        bottom: Scalar,
    ) -> Recursion:
        large = lanes_of(problem, batch_size, score_term_for=name)
        if problem.traits.segmented:
            raise ValueError("a correction weighs whole samples, so it cannot use segments; use score_function")
        small_batch_size = math.ceil(math.sqrt(large.size)) if small_batch_size is None else small_batch_size
        small = lanes_of(problem, small_batch_size, "small_batch_size")
        if small.size > large.size:
            raise ValueError(f"small_batch_size must be at most batch_size, {large.size}; got {small.size}")
        # A small batch has no quantile to speak of, so it borrows the outcomes of a large one.
        return Recursion(base.configured(problem, baseline, top, bottom, batches=2), large, small)

    def init(self, params: Params) -> State:
        memory = self.problem.start(params, self.large)
        report = _health(base.first_report(self.problem, params, memory, self.large), False, 1.0)
        return State(jnp.int32(0), params, optax.tree.zeros_like(params), memory, report)

    def refreshed(self, state: State, params: Params, key: Key) -> State:
        batch, memory, report = self.problem.draw(params, state.memory, key, self.large)
        estimate, _ = base.gradient(self.problem, params, batch)
        return _after(state, memory, _health(report, True, 1.0))._replace(estimate=estimate)

    def gradients(self, state: State, params: Params, key: Key) -> tuple[Params, Params, State]:
        """Returns mean g(x, θ⁺) and mean w·g(x, θ), on one small batch drawn at θ⁺."""
        batch, memory, report = self.problem.draw(params, state.memory, key, self.small)
        new, _ = base.gradient(self.problem, params, batch)
        old, terms = base.gradient(self.problem, state.point, batch, EXACT)
        report = _health(report, False, effective_fraction(terms.log_weight, self.small.size))
        return new, old, _after(state, memory, report)

    def corrected(self, state: State, params: Params, key: Key) -> State:
        new, old, state = self.gradients(state, params, key)
        return state._replace(estimate=optax.tree.add(state.estimate, optax.tree.sub(new, old)))

    def corrected_by_hessian(self, state: State, params: Params, key: Key) -> State:
        """∇J(θ⁺) − ∇J(θ) is the mean of ∇²J·(θ⁺ − θ) along the way, so sample at a random point of it."""
        move = optax.tree.sub(params, state.point)
        point = optax.tree.add_scale(state.point, jax.random.uniform(jax.random.fold_in(key, keys.CORRECTION)), move)
        point = optax.tree.cast_like(point, params)
        batch, memory, report = self.problem.draw(point, state.memory, key, self.small)
        _, change = jax.jvp(lambda point: base.gradient(self.problem, point, batch, EXACT)[0], (point,), (move,))
        return _after(state, memory, _health(report, False, 1.0))._replace(
            estimate=optax.tree.add(state.estimate, change)
        )


def recursive(init: Callable[[Params], State], advance: Callable[[State, Params, Key], State]) -> Method:
    """Makes an estimator of `advance`, whose branches stay branches in a sweep."""

    def estimate(state: State, params: Params, key: Key) -> tuple[Params, State]:
        state = one_by_one(lambda: advance(state, params, key))
        report = base.with_status(state.report, state.estimate)
        return state.estimate, state._replace(taken=state.taken + 1, point=params, report=report)

    return base.estimator(init, estimate)


def refreshing(recursion: Recursion, due: Callable[[State, Key], Array], correct: Callable[..., State]) -> Method:
    """Makes an estimator that refreshes when that is `due`, and otherwise corrects."""

    def advance(state: State, params: Params, key: Key) -> State:
        return branch(due(state, key), recursion.refreshed, correct, state, params, key)

    return recursive(recursion.init, advance)


def by_coin(recursion: Recursion, probability: Scalar | None, correct: Callable[..., State]) -> Method:
    if probability is None:
        probability = recursion.small.size / (recursion.large.size + recursion.small.size)
    checks.fraction("refresh_probability", probability)

    def due(state: State, key: Key) -> Array:
        return (state.taken == 0) | (jax.random.uniform(jax.random.fold_in(key, keys.REFRESH)) < probability)

    return refreshing(recursion, due, correct)


@recorded
@in_rooms
def hessian_aided(
    problem: BaseProblem,
    batch_size: int,
    small_batch_size: int | None = None,
    refresh_probability: Scalar | None = None,
    *,
    baseline: bool = True,
    top: Scalar = 1,
    bottom: Scalar = 1,
) -> Method:
    """PAGE with a Hessian-vector product as its correction, so that it needs no importance weights.

    Args:
        problem: Any problem with a log-probability.
        batch_size: The samples of a refresh.
        small_batch_size: The samples of a correction; √batch_size by default.
        refresh_probability: The chance that a step is a refresh; small / (large + small) by default.
        baseline: As for `score_function`.
        top: As for `score_function`.
        bottom: As for `score_function`.

    Returns:
        An optax transform that emits −∇J. Follow it with any optimizer.

    >>> import optax, regrew as rg
    >>> method = optax.chain(rg.hessian_aided(rg.episodes("CartPole-v1"), 100), optax.sgd(1e-2))
    """
    recursion = Recursion.of("hessian_aided", problem, batch_size, small_batch_size, baseline, top, bottom)
    return by_coin(recursion, refresh_probability, recursion.corrected_by_hessian)


@recorded
@in_rooms
def srvr_pg(
    problem: BaseProblem,
    batch_size: int,
    small_batch_size: int | None = None,
    period: int | None = None,
    *,
    baseline: bool = True,
    top: Scalar = 1,
    bottom: Scalar = 1,
) -> Method:
    """SRVR-PG: refresh every `period` steps (batch_size / small_batch_size by default), and correct between.

    Args:
        problem: Any problem with a log-probability.
        batch_size: The samples of a refresh.
        small_batch_size: The samples of a correction.
        period: The steps from one refresh to the next.
        baseline: As for `score_function`.
        top: As for `score_function`.
        bottom: As for `score_function`.

    Returns:
        An optax transform that emits −∇J. Follow it with any optimizer.

    >>> import optax, regrew as rg
    >>> method = optax.chain(rg.srvr_pg(rg.episodes("CartPole-v1"), 100, 10), optax.sgd(1e-2))
    """
    recursion = Recursion.of("srvr_pg", problem, batch_size, small_batch_size, baseline, top, bottom)
    due = _every(recursion, period)
    return refreshing(recursion, lambda state, key: due(state), recursion.corrected)


@recorded
@in_rooms
def svrpg(
    problem: BaseProblem,
    batch_size: int,
    small_batch_size: int | None = None,
    period: int | None = None,
    *,
    baseline: bool = True,
    top: Scalar = 1,
    bottom: Scalar = 1,
) -> Method:
    """SVRPG: like `srvr_pg`, but every correction starts from the last refresh, not from the last step.

    Args:
        problem: Any problem with a log-probability.
        batch_size: The samples of a refresh.
        small_batch_size: The samples of a correction.
        period: The steps from one refresh to the next.
        baseline: As for `score_function`.
        top: As for `score_function`.
        bottom: As for `score_function`.

    Returns:
        An optax transform that emits −∇J. Follow it with any optimizer.

    >>> import optax, regrew as rg
    >>> method = optax.chain(rg.svrpg(rg.episodes("CartPole-v1"), 100, 10), optax.sgd(1e-2))
    """
    recursion = Recursion.of("svrpg", problem, batch_size, small_batch_size, baseline, top, bottom)
    due = _every(recursion, period)

    def init(params: Params) -> State:
        state = recursion.init(params)
        return state._replace(plan=(state.point, state.estimate))

    def advance(state: State, params: Params, key: Key) -> State:
        state = state._replace(point=state.plan[0], estimate=state.plan[1])
        state = branch(due(state), recursion.refreshed, recursion.corrected, state, params, key)
        return state._replace(plan=select(due(state), (params, state.estimate), state.plan))

    return recursive(init, advance)


@recorded
@in_rooms
def storm(
    problem: BaseProblem,
    batch_size: int,
    small_batch_size: int | None = None,
    forgetting: Scalar | None = None,
    *,
    baseline: bool = True,
    top: Scalar = 1,
    bottom: Scalar = 1,
) -> Method:
    """STORM: after one refresh, g⁺ = mean g(x, θ⁺) + (1 − a)(g − mean w·g(x, θ)).

    a is `forgetting`, small_batch_size / batch_size by default.

    Args:
        problem: Any problem with a log-probability.
        batch_size: The samples of the first step.
        small_batch_size: Those of each later one.
        forgetting: a, between 0 and 1.
        baseline: As for `score_function`.
        top: As for `score_function`.
        bottom: As for `score_function`.

    Returns:
        An optax transform that emits −∇J. Follow it with any optimizer.

    >>> import optax, regrew as rg
    >>> method = optax.chain(rg.storm(rg.episodes("CartPole-v1"), 100, 10), optax.sgd(1e-2))
    """
    recursion = Recursion.of("storm", problem, batch_size, small_batch_size, baseline, top, bottom)
    forgetting = recursion.small.size / recursion.large.size if forgetting is None else forgetting
    checks.fraction("forgetting", forgetting)

    def corrected(state: State, params: Params, key: Key) -> State:
        new, old, state = recursion.gradients(state, params, key)
        estimate = optax.tree.add_scale(new, 1 - forgetting, optax.tree.sub(state.estimate, old))
        return state._replace(estimate=optax.tree.cast_like(estimate, new))

    return refreshing(recursion, lambda state, key: state.taken == 0, corrected)


def _every(recursion: Recursion, period: int | None) -> Callable[[State], Array]:
    steps = recursion.large.size // recursion.small.size if period is None else checks.count("period", period)
    return lambda state: state.taken % steps == 0


def _health(report: Report, refreshed: bool, effective: Any) -> Report:
    return report.with_metrics(refreshed=jnp.float32(refreshed), effective_fraction=jnp.float32(effective))


def _after(state: State, memory: Tree, report: Report) -> State:
    return state._replace(memory=memory, report=report.after(state.report)._replace(status=state.report.status))
