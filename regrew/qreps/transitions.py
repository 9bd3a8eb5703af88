"""One round's episodes as weighted transitions: a sample of the reference occupancy p₀."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from regrew import spaces
from regrew.core.control import select
from regrew.core.params import PolicyParams
from regrew.core.reports import Report
from regrew.core.types import Array, Key, Tree
from regrew.episodes.problem import Episodes
from regrew.episodes.rollout import Steps
from regrew.problems.lanes import Lanes
from regrew.qreps.targets import RETURNS, Target
from regrew.simulators.base import Simulator


class Transitions(NamedTuple):
    """One row for each transition. Actions count from 0.

    Attributes:
        tail: What the episode's own later rewards add to the value of the next state, discount included.
        continuing: 0 where the transition enters the absorbing state, else 1.
        weight: The row's share of the steps before absorption. It is 0 for padding.
    """

    obs: Tree
    action: Array
    reward: Array
    tail: Array
    next_obs: Tree
    continuing: Array
    weight: Array


def collect(
    problem: Episodes, params: PolicyParams, key: Key, lanes: Lanes, value: Callable[[Tree], Array], target: Target
) -> tuple[Transitions, Report]:
    """Runs one episode in each lane. The tails read `value`, the critic before the round, on rows of observations."""
    clock, steps = problem.clock, problem.runner.episodes(params, lanes.keys(key), successors=True)
    rewards, times = problem.rewards(steps), jnp.arange(len(steps.alive))
    weight = clock.weight(times)
    report = problem.report_of(params, steps, lanes)
    # A time limit ends the sum of rewards. Without one, an episode is cut short only at random.
    ended = steps.terminated if clock.horizon is None or target.past_limit else steps.ended
    rows = _rows(problem.env, steps, rewards[..., 0], ended, weight[:, None] * steps.alive)

    def earlier(later: Array, step: tuple[Array, ...]) -> tuple[Array, Array]:
        arrival, alive, continuation = step
        tail = target.trace * continuation * later
        return jnp.where(alive, arrival + tail, 0), tail

    arrivals = rows.reward + target.discount * rows.continuing * value(rows.next_obs)
    columns = arrivals.reshape(steps.alive.shape), steps.alive, clock.continuation(times)
    tails = jax.lax.scan(earlier, jnp.zeros_like(columns[0][0]), columns, reverse=True)[1]
    if target is RETURNS:  # The critic cannot see the time, so the others' returns from then on are a baseline too.
        later, others = jnp.where(steps.alive, columns[0] + tails, 0), steps.alive.sum(1, keepdims=True) - 1
        tails -= (later.sum(1, keepdims=True) - later) / jnp.maximum(others, 1)
    rows, states = rows._replace(tail=tails.ravel()), problem.env.observations
    if states is None:
        return rows, report
    assert isinstance(problem.env.actions, spaces.Discrete)
    shape = states.n, problem.env.actions.n, states.n + 1
    return rows if math.prod(shape) >= len(rows.weight) else _merged(rows, shape, states.start), report


def _rows(env: Simulator, steps: Steps, rewards: Array, ended: Array, weight: Array) -> Transitions:
    """Flattens (time, lanes) steps, with no tails yet."""
    assert isinstance(env.actions, spaces.Discrete)
    rows = Transitions(
        steps.observation,
        steps.action - env.actions.start,
        rewards,
        jnp.zeros_like(rewards),
        steps.next_observation,
        1 - ended.astype(weight.dtype),
        weight / weight.sum(),
    )
    rows = jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), rows)
    # Padding repeats the first row, since a network need not be finite on zeros.
    return select(steps.alive.ravel(), rows, jax.tree.map(lambda leaf: leaf[0], rows))._replace(weight=rows.weight)


def _merged(rows: Transitions, shape: tuple[int, int, int], first: int) -> Transitions:
    """Returns one row for each (state, action, next state or the end), with the mean reward and tail."""
    end = shape[0]
    index = rows.obs - first, rows.action, jnp.where(rows.continuing, rows.next_obs - first, end)

    def total(column: Array) -> Array:
        return jnp.zeros(shape, column.dtype).at[index].add(column).ravel()

    weight = total(rows.weight)
    reward, tail = (total(rows.weight * x) / jnp.where(weight > 0, weight, 1) for x in (rows.reward, rows.tail))
    state, action, following = (axis.ravel() for axis in jnp.indices(shape))
    continuing = (following < end).astype(weight.dtype)
    return Transitions(state + first, action, reward, tail, following % end + first, continuing, weight)
