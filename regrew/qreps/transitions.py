"""One round's episodes as weighted transitions: a sample of the reference occupancy p₀."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from regrew import spaces
from regrew.core.control import select
from regrew.core.params import PolicyParams
from regrew.core.reports import Report
from regrew.core.types import Array, Key, Scalar, Tree
from regrew.episodes.problem import Episodes
from regrew.episodes.rollout import Steps
from regrew.problems.lanes import Lanes
from regrew.simulators.base import Simulator


class Transitions(NamedTuple):
    """One row for each transition. Actions count from 0.

    Attributes:
        continuing: 0 where the transition enters the absorbing state, else 1.
        weight: The row's share of the steps before absorption. It is 0 for padding.
    """

    obs: Tree
    action: Array
    reward: Array
    next_obs: Tree
    continuing: Array
    weight: Array

    def absorbed(self, discount: Scalar) -> Array:
        """Returns the absorbing state's weight: each entry into it is followed by γ + γ² + … steps there."""
        return jnp.sum(self.weight * (1 - self.continuing)) * discount / (1 - discount)


def collect(problem: Episodes, params: PolicyParams, key: Key, lanes: Lanes) -> tuple[Transitions, Report]:
    """Runs one episode in each lane."""
    steps = problem.runner.episodes(params, lanes.keys(key), successors=True)
    rewards, weight = problem.rewards(steps), problem.clock.weight(jnp.arange(len(steps.alive)))
    report = problem.report_of(params, steps, lanes)
    return _rows(problem.env, steps, rewards[..., 0], weight[:, None] * steps.alive), report


def _rows(env: Simulator, steps: Steps, rewards: Array, weight: Array) -> Transitions:
    """Flattens (time, lanes) steps. Equal transitions between numbered states merge, if that saves rows."""
    assert isinstance(env.actions, spaces.Discrete)
    rows = Transitions(
        steps.observation,
        steps.action - env.actions.start,
        rewards,
        steps.next_observation,
        1 - steps.terminated.astype(weight.dtype),
        weight / weight.sum(),
    )
    rows = jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), rows)
    # Padding repeats the first row, since a network need not be finite on zeros.
    rows = select(steps.alive.ravel(), rows, jax.tree.map(lambda leaf: leaf[0], rows))._replace(weight=rows.weight)
    if env.observations is None:
        return rows
    states, first = env.observations.n, env.observations.start
    shape = states, env.actions.n, states + 1
    return rows if math.prod(shape) >= len(rows.weight) else _merged(rows, shape, first)


def _merged(rows: Transitions, shape: tuple[int, int, int], first: int) -> Transitions:
    """Returns one row for each (state, action, next state or the end), with the mean reward."""
    end = shape[0]
    index = rows.obs - first, rows.action, jnp.where(rows.continuing, rows.next_obs - first, end)

    def total(column: Array) -> Array:
        return jnp.zeros(shape, column.dtype).at[index].add(column).ravel()

    weight = total(rows.weight)
    reward = total(rows.weight * rows.reward) / jnp.where(weight > 0, weight, 1)
    state, action, following = (axis.ravel() for axis in jnp.indices(shape))
    continuing = (following < end).astype(weight.dtype)
    return Transitions(state + first, action, reward, following % end + first, continuing, weight)
