"""`evolution`: each step scores a few of a generation's candidates."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from regrew.core import checks
from regrew.core.control import select
from regrew.core.params import PolicyParams
from regrew.core.reports import Report, Status
from regrew.core.settings import recorded
from regrew.core.types import Array, Key, Method, Params, Tree
from regrew.estimators import base
from regrew.estimators.evolution import generations, objective
from regrew.estimators.evolution.model import archive_size
from regrew.estimators.evolution.noise import Noise
from regrew.estimators.evolution.objective import Scored
from regrew.estimators.evolution.restarts import Course
from regrew.estimators.evolution.state import State
from regrew.problems.base import BaseProblem, traits_of
from regrew.problems.black_box import Gaussian, Proposals
from regrew.problems.lanes import Lanes
from regrew.prox import Regularizer
from regrew.prox.regularizer import require_regularizer
from regrew.proximal.updates import as_updates

_MOST_ENTRIES = 2**16  # of a population that has grown
_MOST_FAILURES = 1000  # before the first success


@recorded
def evolution(
    problem: BaseProblem,
    regularizer: Regularizer | None = None,
    *,
    limit: Any = None,
    batch_size: int | None = None,
    model: bool = True,
    growth: int = 16,
) -> Method:
    """Maximizes score(x) − G(x) of an `rg.black_box`, subject to cost(x) ≤ limit. It is a whole method.

    It is CMA-ES: a natural-gradient step on a Gaussian, from the ranks of a population. A model of the earlier scores
    proposes a point and ranks the others, so that while it predicts well, few of a population are scored. A search
    that stalls restarts with twice the population. If a point scored again shows noise, the step follows the
    scores in place of their ranks and shrinks, so that it maximizes their mean.

    Args:
        problem: An `rg.black_box`, which may be sharded.
        regularizer: G, or None. Points are projected on its sets, and then clipped and rounded.
        limit: A bound on the cost, or one for each cost.
        batch_size: The points scored in each step: by default 2 to 4, or without a model a whole population.
        model: Whether to fit the model, which takes longer than a cheap score does. It needs at most 100 variables.
        growth: The most that restarts multiply the population by. Every step has room for that, so 1 is the fastest.

    Returns:
        A method whose runs report the distribution centred on the best point that kept the limits, or under noise on
        the average of its recent centres. The history gains "best", "failed", "restarts" and "noisy", and with
        a limit "feasible".

    >>> import jax, regrew as rg
    >>> problem = rg.black_box(lambda x: -((x - 3) ** 2), 0.0)
    >>> run = rg.train(rg.evolution(problem, model=False), problem.init(jax.random.key(0)), jax.random.key(1), 60)
    >>> round(float(problem.point(run.params)), 2)
    3.0
    """
    if not traits_of(problem).search:
        raise TypeError("evolution needs a problem made by rg.black_box")
    regularizer = regularizer and require_regularizer(regularizer)
    batch_size = None if batch_size is None else checks.count("batch_size", batch_size)
    growth = checks.count("growth", growth)
    if limit is not None:
        checks.require("limit", limit, lambda x: x > -np.inf, "a number, or one for each cost")

    def prepared(params: Params) -> tuple[generations.Settings, Gaussian, Lanes]:
        variables = problem.start(params, problem.lanes(1))
        gaussian, n = Gaussian.of(params, variables), variables.start.size
        usual, modelled = 4 + int(3 * math.log(n)), model and gaussian.factor is not None
        batch = batch_size or (max(usual // 4, 2) if modelled else usual)
        first = batch * -(-usual // batch)
        largest = first * max(min(growth * usual + first - 1, _MOST_ENTRIES // n) // first, 1)
        plan = generations.Settings(
            variables, regularizer, batch, first, largest, modelled and 2 * batch <= archive_size(n)
        )
        return plan, gaussian, problem.lanes(batch)

    def init(params: Params) -> State:
        plan, gaussian, lanes = prepared(params)
        report = base.first_report(problem, params, (), lanes)
        like, zero, costs = gaussian.mean, jnp.int32(0), _costs(report, limit)
        z = generations.normal(plan, jax.random.key(params.statistics["seed"])).at[0].set(0)  # the start is scored too
        state = State(
            generations.drawn(plan, gaussian, z, jnp.int32(plan.first), costs),
            Course.fresh(like, costs),
            Noise.none(like),
            Scored.none((archive_size(like.size),), like, costs) if plan.modelled else None,
            zero,
            Scored.none((), like, costs),
            gaussian.std,
            zero,
            zero,
            report,
        )
        return jax.tree.map(jnp.copy, state._replace(report=_report(report, plan, gaussian, state, params)))

    def advance(_: Tree, state: State, params: Params, key: Key) -> tuple[Tree, State]:
        plan, gaussian, lanes = prepared(params)
        points = pending(state, plan.batch)
        batch, _, report = problem.draw(params, Proposals(points), key, lanes)
        outcomes = jax.lax.collapse(batch.outcomes, 0, -1)[: plan.batch]  # shards have an axis of their own
        report = report._replace(status=jnp.isnan(outcomes[:, 1]).any() * jnp.int32(Status.HOST_ERROR))
        rest = outcomes[:, 1] - objective.penalty(regularizer, plan.variables, points)
        good = jnp.isfinite(outcomes).all(1) & jnp.isfinite(rest)
        excess = outcomes[:, :0] if limit is None else outcomes[:, 2:] - jnp.minimum(checks.floating(limit), 1e30)
        excess = jnp.where(good[:, None], excess, 0).astype(points.dtype)
        new = Scored(points, jnp.where(good, outcomes[:, 0], jnp.nan), jnp.where(good, rest, 0), excess)
        state = _told(state, new, gaussian)

        due, same = state.generation.done >= state.generation.due, (gaussian, state)
        moved, state = generations.where(due, lambda: generations.reviewed(plan, *same, key), same)
        state = state._replace(report=_report(report.after(state.report), plan, moved, state, params))
        moves = PolicyParams(*map(plan.variables.tree, (moved.mean - gaussian.mean, jnp.log(moved.std / gaussian.std))))
        return as_updates(moves, params), state

    return base.sampling(init, advance, estimates=False)


def pending(state: State, count: int) -> Array:
    """Returns the coordinates of the points that the next step will score."""
    return jax.lax.dynamic_slice_in_dim(state.generation.scored.points, state.generation.done, count)


def _told(state: State, new: Scored, gaussian: Gaussian) -> State:
    """Files a step's evaluations in the generation and the archive, and keeps the best."""
    now, count, course, noise = state.generation, len(new.score), state.course, state.noise
    repeated = now.audit & (now.done == 0)
    first, best = new.row(0), state.best
    change = jnp.abs(first.above(best) - course.prices.charge(first.excess) + course.prices.charge(best.excess))
    real = repeated & (change > 64 * jnp.finfo(change.dtype).eps * jnp.abs(best.score))  # not the order of a sum
    noise = noise._replace(seen=jnp.where(real, jnp.maximum(noise.seen, change), noise.seen))

    rival = objective.best_of(new._replace(score=jnp.where(repeated & (jnp.arange(count) == 0), jnp.nan, new.score)))
    leader, stale = select(objective.better(rival, course.best), (rival, 0), (course.best, course.stale))
    best, best_std = select(objective.better(leader, best), (leader, gaussian.std), (best, state.best_std))
    scored = jax.tree.map(lambda old, new: jax.lax.dynamic_update_slice_in_dim(old, new, now.done, 0), now.scored, new)
    archive = state.archive and jax.tree.map(lambda old, new: jnp.concatenate([old[count:], new]), state.archive, new)
    return state._replace(
        generation=now._replace(scored=scored, done=now.done + count),
        course=course._replace(best=leader, stale=stale),
        noise=noise,
        archive=archive,
        archived=jnp.minimum(state.archived + count, 2**30),
        best=best,
        best_std=best_std,
    )


def _report(report: Report, plan: generations.Settings, gaussian: Gaussian, state: State, params: Params) -> Report:
    noisy, best, found = state.noise.matters, state.best, jnp.isfinite(state.best.score)
    centre = objective.feasible(plan.regularizer, plan.variables, state.noise.centre[None])[0]
    mean, std = select(noisy, (centre, gaussian.std), (best.points, state.best_std))
    value = jnp.where(noisy, jnp.nan, jnp.where(found, best.score + best.rest, -jnp.inf))
    report = report.with_metrics(best=value, restarts=state.restarts, noisy=noisy)
    if best.excess.size:
        report = report.with_metrics(feasible=found & (best.excess <= 0).all())
    hopeless = ~found & (report.counts["samples"].approximate() >= _MOST_FAILURES)
    return report._replace(
        status=jnp.where(hopeless, jnp.int32(Status.NOT_FINITE), report.status),  # pyright: ignore
        solution=PolicyParams(plan.variables.tree(mean), plan.variables.tree(jnp.log(std))),
        statistics=params.statistics | ({} if gaussian.factor is None else {"factor": gaussian.factor}),
    )


def _costs(report: Report, limit: Any) -> int:
    """Returns the number of limits."""
    if limit is None:
        return 0
    if "cost" not in report.metrics:
        raise ValueError("a limit needs a cost: give the problem cost=...")
    if np.size(limit) != 1 and np.shape(limit) != (shape := report.metrics["cost"].shape):
        raise ValueError(f"limit must be a number or have the cost's shape, {shape}; got shape {np.shape(limit)}")
    return report.metrics["cost"].size
