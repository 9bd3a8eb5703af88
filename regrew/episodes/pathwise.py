"""Episodes whose gradient flows through the simulator."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from regrew import spaces
from regrew.core import keys
from regrew.core.control import select
from regrew.core.reports import Report
from regrew.core.types import Array, Key, Params, Tree
from regrew.episodes.problem import Episodes, Returns, Totals
from regrew.episodes.rollout import Runner, Steps
from regrew.problems import base, surrogate
from regrew.problems.lanes import Lanes


class _Seen(NamedTuple):
    """The totals, and one block of each lane's observations, in which each of its steps is equally likely to be."""

    totals: Totals
    observation: Tree
    alive: Array


class Pathwise(Returns):
    """A batch is only its keys, and the surrogate runs its episodes again."""

    @property
    def traits(self) -> dict[str, Any]:
        return {"rooms": ()}

    def lanes(self, problem: Episodes, size: int) -> Lanes:
        _differentiable(problem)
        return super().lanes(problem, size)

    def draw(self, problem: Episodes, params: Params, memory: Tree, key: Key, lanes: Lanes) -> tuple[Any, Tree, Report]:
        own_keys, length = lanes.keys(key), problem.runner.blocks[1]

        def start(step: Steps) -> _Seen:
            block = jax.tree.map(lambda leaf: jnp.zeros((length, *leaf.shape), leaf.dtype), step)
            return _Seen(problem.no_totals(step), block.observation, block.alive)

        def update(seen: _Seen, steps: Steps, index: Array) -> _Seen:
            totals = problem.added(seen.totals, steps, index)
            stream = jax.vmap(lambda key: jax.random.fold_in(jax.random.fold_in(key, keys.CRITIC), index))(own_keys)
            chosen = jax.vmap(jax.random.uniform)(stream) * totals.length < steps.alive.sum(0)
            return _Seen(totals, *select(chosen, (steps.observation, steps.alive), (seen.observation, seen.alive)))

        totals, observations, alive = problem.runner.fold(params, own_keys, start, update)
        returns, metrics = jax.tree.map(lambda leaf: lanes.mean(leaf[0]), (totals.returns, totals.metrics))
        weights = alive * totals.length / alive.sum(0)
        statistics = problem.runner.policy.statistics(params, observations, weights, lanes)
        report = problem.report(returns, metrics, lanes.size, lanes.sum(totals.length[0]), statistics)
        return (lanes, own_keys), memory, report

    def surrogate(self, problem: Episodes, params: Params, batch: Any, weighting: Any) -> surrogate.Terms:
        lanes, own_keys = batch
        totals = _differentiable(problem).differentiable_fold(params, own_keys, problem.no_totals, problem.added)
        return surrogate.terms(lanes, base.channels(*totals.returns)[0])

    def slice(self, problem: Episodes, batch: Any, index: Array, parts: int) -> Any:
        return base.BaseProblem.slice(problem, batch, index, parts)


def _differentiable(problem: Episodes) -> Runner:
    if not isinstance(actions := problem.env.actions, spaces.Box) or actions.integer:
        raise ValueError(f"pathwise cannot differentiate through the whole numbers of {actions}; use score_function")
    return dataclasses.replace(problem.runner, env=problem.env.differentiable())
