"""Limits on expected costs: the Lagrangian's gradient as an estimator, and whether the limits are met."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from regrew.constraints.gauge import Gauge, Window
from regrew.constraints.multipliers import Rule, Signal, scale_free
from regrew.constraints.pool import PooledMoments
from regrew.constraints.priced import Priced, collected, paired, unpaired
from regrew.constraints.risk_limits import with_risk_measures
from regrew.core import checks, programs
from regrew.core.params import as_params
from regrew.core.reports import Report, find
from regrew.core.settings import recorded
from regrew.core.types import Array, Method, Params, Tree
from regrew.estimators.base import first_report
from regrew.estimators.score_function import score_function
from regrew.problems.base import BaseProblem, traits_of

# How much of its weight a sample keeps from step to step: for the price, the verdict and the scales.
_MEMORIES = (0.6, 0.9, 1.0)
# A batch of segments brings one measurement, of episodes that began long ago. So memories are longer, and λ slower.
_STRETCH, _PACE = 12, 0.27


class Feasibility(NamedTuple):
    """Whether each limit is met, judged from the samples of about the last 20 steps.

    Attributes:
        met: The cost is at most 3 standard errors, plus a thousandth of its spread, above its limit.
        cost: The mean cost.
        stderr: Its standard error.
        violation: max(0, cost − limit).
        multiplier: The estimate of λ*: the reward that one more unit of the limit would buy.

    >>> import jax, optax, regrew as rg
    >>> problem = rg.finite_sum(lambda x, row: (x - row) ** 2, [2.0, 4.0], cost=lambda x, row: x)
    >>> limited = rg.constraints.lagrangian(problem, 1.0, 2, update=rg.constraints.pi(0.5, 1))
    >>> method = optax.chain(limited, optax.sgd(0.1))
    >>> run = rg.train(method, 0.0, jax.random.key(0), 200)
    >>> bool(rg.constraints.feasibility(run).met)
    True
    """

    met: Array
    cost: Array
    stderr: Array
    violation: Array
    multiplier: Array


class State(NamedTuple):
    estimator: Tree
    report: Report
    feasibility: Feasibility
    price: Array
    gauge: Gauge
    moments: PooledMoments  # a row for each of the memories


@recorded
def lagrangian(
    problem: BaseProblem,
    limit: Any,
    batch_size: int,
    *,
    estimator: Callable[[BaseProblem, int], Method] = score_function,
    update: Rule | None = None,
) -> Method:
    """An estimator for maximizing E[R] subject to E[cost] ≤ limit. Follow it with any optimizer.

    It emits −∇E[R − λ·cost], from one draw and one backward pass, then moves λ by the same samples.

    The history gains "cost", "multiplier" (exactly 0 until the limit is exceeded), "price" (the multiplier
    with its damping term, which the next gradient uses) and "feasible". `feasibility(run)` sums up the end.

    Args:
        problem: Any problem with a `cost`.
        limit: A number, or one for each cost. It may be traced. `cvar` and `chance` limit a cost's risk instead.
        batch_size: Passed on to the estimator.
        estimator: Called as `estimator(problem, batch_size)`, such as `rg.page`. With `functools.partial(rg.reuse,
            optimizer=...)` the result is a whole method, which nothing follows.
        update: How λ moves: `scale_free()` by default, or `plain`, `pi` or `augmented`.

    Returns:
        An optax transform.

    >>> import jax, optax, regrew as rg
    >>> problem = rg.finite_sum(lambda x, row: (x - row) ** 2, [2.0, 4.0], cost=lambda x, row: x)
    >>> limited = rg.constraints.lagrangian(problem, 1.0, 2, update=rg.constraints.pi(0.5, 1))
    >>> method = optax.chain(limited, optax.sgd(0.1))
    >>> run = rg.train(method, 0.0, jax.random.key(0), 200)
    >>> print(f"{run.params:.1f}")
    1.0
    """
    traits_of(problem)
    problem, limit = with_risk_measures(problem, limit)
    checks.require("limit", limit, lambda x: x > -np.inf, "a number, or one for each cost")
    if update is not None and not callable(update):
        raise TypeError(f"update must be a rule such as rg.constraints.pi(0.01, 1.0); got {update!r}")
    if not callable(estimator):
        raise TypeError("estimator must be a function of (problem, batch_size), such as rg.page, not its result")
    # An infinite limit is kept finite, so that a gain of 0 times its violation is 0.
    limit = jnp.minimum(jnp.asarray(limit, float), 1e30)
    limit = limit.reshape(()) if limit.size == 1 else limit
    rule, inner = update or scale_free(), estimator(problem.wrap(Priced), batch_size)

    def init(params: Params) -> State:
        lanes = problem.lanes(1)
        report = first_report(problem, params, problem.start(params, lanes), lanes)
        zeros = jnp.zeros(_cost_shape(report, limit), float)
        feasibility = Feasibility(zeros > 0, zeros, zeros + jnp.inf, zeros, zeros)
        none = jax.vmap(lambda: PooledMoments.none(1 + zeros.size), axis_size=len(_MEMORIES))()
        report = _report(feasibility, zeros)
        return State(inner.init(paired(params, zeros)), report, feasibility, zeros, Gauge.start(zeros), none)

    def advance(updates: Tree, state: State, params: Params = None, **extra: Any) -> tuple[Params, State]:
        shape = state.price.shape

        def window(moments: PooledMoments) -> Window:
            mean, spread, stderr = (part[1:].reshape(shape) for part in (moments.mean, moments.spread, moments.stderr))
            return Window(mean - limit, spread, stderr)

        updates, params = (
            None if tree is None else paired(as_params(tree), prices)
            for tree, prices in ((updates, 0 * state.price), (params, state.price))
        )
        updates, inner_state = inner.update(updates, state.estimator, params, **extra)
        drawn, inner_state = collected(inner_state)
        memories = jnp.array(_MEMORIES) ** jnp.where(lone := drawn.effective <= 1, 1 / _STRETCH, 1)
        moments = jax.vmap(PooledMoments.pooled, (0, None, 0))(state.moments, drawn, memories)
        now, smoothed, recent, whole = map(window, [drawn, *map(PooledMoments._make, zip(*moments, strict=True))])
        gauge = state.gauge.updated(now, smoothed, recent, whole, state.price)
        signal = Signal(
            now.violation, smoothed.violation, gauge.scale, _reward_scale(moments), jnp.where(lone, _PACE, 1)
        )
        multiplier, price = rule(state.feasibility.multiplier, signal)

        margin = jnp.where(jnp.isfinite(recent.stderr), 3 * recent.stderr, 0) + 1e-3 * gauge.scale
        cost, violation = moments.mean[1, 1:].reshape(shape), jnp.maximum(recent.violation, 0)
        feasibility = Feasibility(violation <= margin, cost, recent.stderr, violation, multiplier)
        state = State(inner_state, _report(feasibility, price), feasibility, price, gauge, moments)  # pyright: ignore
        return unpaired(updates)[0], state

    return Method(lambda params: programs.call(init, as_params(params)), advance)  # pyright: ignore


def feasibility(run: Any) -> Feasibility:
    """Says whether a run's limits are met, with standard errors. It takes a run or a method's state.

    To judge the final parameters alone, from fresh samples, use `rg.evaluate`.

    Args:
        run: A run under a limit, or its method's state.

    Returns:
        A `Feasibility`.

    >>> import jax, optax, regrew as rg
    >>> problem = rg.finite_sum(lambda x, row: (x - row) ** 2, [2.0, 4.0], cost=lambda x, row: x)
    >>> limited = rg.constraints.lagrangian(problem, 1.0, 2, update=rg.constraints.pi(0.5, 1))
    >>> method = optax.chain(limited, optax.sgd(0.1))
    >>> run = rg.train(method, 0.0, jax.random.key(0), 200)
    >>> print(f"{rg.constraints.feasibility(run).multiplier:.1f}")
    4.0
    """
    found = find(Feasibility, getattr(run, "state", run))
    if len(found) != 1:
        raise ValueError(f"feasibility needs a method with one lagrangian in it; this has {len(found)}")
    return found[0]


def _reward_scale(moments: PooledMoments) -> Array:
    """Returns the reward's spread over the run. Until it has varied that is 1, or its size if it is in small units."""
    spread, size = moments.spread[-1, 0], jnp.abs(moments.mean[-1, 0])
    return jnp.where(spread > 0, spread, jnp.where((size > 0) & (size < 1e-3), size, 1))


def _report(feasibility: Feasibility, price: Array) -> Report:
    return Report({"multiplier": feasibility.multiplier, "price": price, "feasible": feasibility.met})


def _cost_shape(report: Report, limit: Array) -> tuple[int, ...]:
    if "cost" not in report.metrics:
        raise ValueError("a limit needs a cost: give the problem cost=...")
    shape = report.metrics["cost"].shape
    if limit.shape not in {(), shape}:
        raise ValueError(f"limit must be a number or have the cost's shape, {shape}; got shape {limit.shape}")
    return shape
