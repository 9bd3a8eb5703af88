"""Endless lanes, and the totals of their episodes, which span many batches."""

from typing import NamedTuple

import jax.numpy as jnp

from regrew.core.reports import Report
from regrew.core.types import Array, Params
from regrew.episodes.problem import Earnings, Episodes
from regrew.episodes.rollout import Cursor, Steps
from regrew.problems.lanes import Lanes


class Tally(NamedTuple):
    """The mean totals and length of the episodes that ended last; until one has, of those begun."""

    returns: Array  # the reward, each cost, and then each metric
    length: Array
    settled: Array

    def ends_before(self, steps: int) -> Array:
        """Says whether any of the episodes that ended last was shorter than this."""
        return self.settled & (self.length < steps)


def endless_lanes(problem: Episodes, size: int) -> Lanes:
    if size > (problem.env.capacity or size):
        raise ValueError(f"one environment gives one segment at a time, not {size}; pass a function that makes it")
    if size < (problem.env.capacity or size):
        raise ValueError(f"a vector of {problem.env.capacity} environments gives as many segments, not {size}")
    return Lanes(size)


def start(problem: Episodes, step: Steps) -> tuple[Tally, Array]:
    """Returns the first tally and each lane's totals so far, from the shapes of one step."""
    so_far = jnp.zeros(_earned(problem, step).shape)
    return Tally(so_far[0], jnp.zeros(()), jnp.array(False)), so_far


def updated(
    problem: Episodes,
    params: Params,
    tally: Tally,
    so_far: Array,
    cursor: Cursor,
    steps: Steps,
    lanes: Lanes,
    recency: int = 0,
) -> tuple[Tally, Array, Report]:
    """Returns the tally after a segment, each lane's totals so far, and the segment's report."""
    earned, rows = _earned(problem, steps), jnp.arange(len(steps.alive))[:, None]
    so_far = jnp.where(steps.time[0, :, None] > 0, so_far, 0)
    last_end = jnp.where(steps.ended, rows, -1).max(0)
    ongoing = (rows > last_end)[..., None]
    closed = jnp.where(last_end[:, None] >= 0, so_far, 0) + jnp.where(ongoing, 0, earned).sum(0)
    so_far = jnp.where(last_end[:, None] >= 0, 0, so_far) + jnp.where(ongoing, earned, 0).sum(0)
    finished = lanes.sum(steps.ended.sum(0))

    def latest(total: Array, begun: Array, earlier: Array) -> Array:
        otherwise = jnp.where(tally.settled, earlier, lanes.mean(begun))
        return jnp.where(finished > 0, lanes.sum(total) / jnp.maximum(finished, 1), otherwise)

    length = latest((steps.ended * (steps.time + 1)).sum(0), cursor.time, tally.length)
    tally = Tally(latest(closed, so_far, tally.returns), length, tally.settled | (finished > 0))
    channels = len(tally.returns) - len(steps.metrics)
    cost = None if steps.cost is None else tally.returns[1:channels].reshape(steps.cost.shape[2:])
    metrics = dict(zip(sorted(steps.metrics), tally.returns[channels:], strict=True))
    statistics = problem.runner.policy.statistics(params, steps.observation, steps.alive, lanes, recency)
    report = problem.report(Earnings(tally.returns[0], cost), metrics, finished, lanes.size * len(rows), statistics)
    return tally, so_far, report


def _earned(problem: Episodes, steps: Steps) -> Array:
    discounted = problem.clock.weight(steps.time)[..., None] * problem.rewards(steps)
    return jnp.concatenate([discounted, *(steps.metrics[name][..., None] for name in sorted(steps.metrics))], -1)
