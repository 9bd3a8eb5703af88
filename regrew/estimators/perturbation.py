"""Estimators that need no log-probability: they differentiate the sampler, or perturb θ.

Each is the plain estimator on a problem with another surrogate, so sharding and constraints apply as they are.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from regrew.core import checks, moments
from regrew.core.params import statistics_of, trained, with_statistics
from regrew.core.reports import Count, Report
from regrew.core.settings import recorded
from regrew.core.types import Array, Key, Method, Params, Scalar, Tree
from regrew.episodes.pathwise import Pathwise
from regrew.estimators.score_function import score_function
from regrew.problems import base
from regrew.problems.lanes import Lanes
from regrew.problems.surrogate import Terms, Weighting, terms


class _WithoutLogProb(base.Wrapper):
    @property
    def traits(self) -> base.Traits:
        return dataclasses.replace(self.problem.traits, score_term=True)


def _of_the_mean(problem: base.BaseProblem, name: str) -> base.Traits:
    if base.traits_of(problem).risk:
        raise ValueError(f"{name} cannot estimate a measure of risk; give the problem a log_prob, for score_function")
    return problem.traits


class _Pathwise(_WithoutLogProb):
    def draw(self, params: Params, memory: Tree, key: Key, lanes: Lanes) -> tuple[Any, Tree, Report]:
        return (lanes, key), *self.problem.draw(params, memory, key, lanes)[1:]

    def surrogate(self, params: Params, batch: Any, weighting: Weighting) -> Terms:
        lanes, key = batch
        samples = self.problem.samples(params, key, lanes)
        floats = [jnp.issubdtype(leaf.dtype, jnp.floating) for leaf in jax.tree.leaves(samples.x)]
        if samples.log_prob is not None and not any(floats):
            raise ValueError("pathwise cannot differentiate a sampler of integers; use score_function")
        values = base.channels(samples.reward, samples.cost)
        return terms(lanes, values.mean(1) if values.ndim > 2 else values)


@recorded
def pathwise(problem: base.BaseProblem, batch_size: int) -> Method:
    """Estimates ∇J = E ∇R_θ(sample(θ, key)), by differentiating through the sampler or the simulator.

    It is unbiased where those and the reward are continuous in θ, and usually far less noisy than `score_function`.
    It misses a jump, such as an episode that ends at a threshold; `rg.check` looks for that in episodes. Their
    gradient needs memory for about √horizon states.

    Args:
        problem: A problem with continuous samples, or episodes with continuous actions in a JAX simulator.
        batch_size: Samples for each step.

    Returns:
        An estimator: an optax transform that emits −∇J.

    >>> import jax, optax, regrew as rg
    >>> problem = rg.Problem(lambda mean, key: mean + jax.random.normal(key), None, score=lambda x: 2 * x)
    >>> float(rg.train(optax.chain(rg.pathwise(problem, 4), optax.sgd(1.0)), 0.0, jax.random.key(0), 1).params)
    2.0
    """
    traits = _of_the_mean(problem, "pathwise")
    if traits.critic:
        raise ValueError("pathwise differentiates whole episodes and needs no critic; give it the plain episodes")
    if traits.steps is not None:
        return score_function(problem.replace(credit=Pathwise()), batch_size)
    if not traits.differentiable:
        raise ValueError("pathwise cannot differentiate through a Python score; use score_function or zeroth_order")
    return score_function(problem.wrap(_Pathwise), batch_size)


class _Pairs(NamedTuple):
    lanes: Lanes
    centre: Params
    directions: Params  # u / σ, for each lane
    values: Array  # (lanes, channels)
    slopes: Array


class _Smoothed(_WithoutLogProb):
    """A lane is a pair of samples, at θ ± σu with the same key. The surrogate is the plane through them."""

    smoothing: Any

    def lanes(self, size: int) -> Lanes:
        return Lanes(size)

    def start(self, params: Params, lanes: Lanes) -> Tree:
        return jnp.int32(0)

    def draw(self, params: Params, memory: Tree, key: Key, lanes: Lanes) -> tuple[Any, Tree, Report]:
        smoothing: Any = self.smoothing(memory) if callable(self.smoothing) else self.smoothing
        one, centre = self.problem.lanes(1), trained(params)
        spreads = jax.tree.map(lambda spread, part: jax.tree.map(lambda _: spread, part), smoothing, centre)

        def pair(key: Key) -> tuple[Params, Report]:
            direction_key, sample_key = jax.random.split(key)
            direction = optax.tree.random_like(direction_key, centre)

            def side(sign: Array) -> Report:
                point = jax.tree.map(
                    lambda x, spread, u: (x + sign * spread * u).astype(x.dtype), centre, spreads, direction
                )
                point = with_statistics(point, statistics_of(params))
                return self.problem.draw(point, self.problem.start(point, one), sample_key, one)[2]

            return optax.tree.div(direction, spreads), jax.vmap(side)(jnp.array([1.0, -1.0]))

        directions, reports = jax.vmap(pair)(lanes.keys(key))
        values = base.channels(reports.metrics["reward"], reports.metrics.get("cost"))
        slopes = moments.difference(values[:, 0], values[:, 1]) / 2
        metrics = {name: lanes.mean(value.mean(1)) for name, value in reports.metrics.items()}
        counts = {name: Count.of(lanes.sum(count.words[..., 1].sum(1))) for name, count in reports.counts.items()}
        return _Pairs(lanes, centre, directions, values.mean(1), slopes), memory + 1, Report(metrics, counts)

    def surrogate(self, params: Params, batch: _Pairs, weighting: Weighting) -> Terms:
        along = jax.vmap(optax.tree.vdot, (0, None))(batch.directions, optax.tree.sub(trained(params), batch.centre))
        return terms(batch.lanes, batch.values + jnp.expand_dims(along, 1) * batch.slopes)


@recorded
def zeroth_order(
    problem: base.BaseProblem, batch_size: int, smoothing: Scalar | Callable[[Array], Tree] = 0.1
) -> Method:
    """Estimates ∇J from rewards alone: the mean of u·(R(θ + σu) − R(θ − σu)) / 2σ, with u ~ N(0, I).

    It is unbiased for J smoothed by a Gaussian of spread σ = `smoothing`, and so off by O(σ²); σ may be a
    schedule, which may give a tree like the parameters. `batch_size` counts samples, two for each direction,
    which share their random numbers.

    Args:
        problem: Any problem. It needs no log-probability.
        batch_size: The samples for each step, two for each direction.
        smoothing: σ, or a schedule for it.

    Returns:
        An optax transform that emits −∇J. Follow it with any optimizer.

    >>> import jax, optax, regrew as rg
    >>> problem = rg.Problem(lambda x, key: x, None, score=lambda x: -((x - 2) ** 2))
    >>> method = optax.chain(rg.zeroth_order(problem, 16), optax.sgd(0.1))
    >>> print(f"{rg.train(method, 0.0, jax.random.key(0), 100).params:.2f}")
    2.00
    """
    pairs = -(-checks.count("batch_size", batch_size, least=2) // 2)
    if not callable(smoothing):
        checks.positive("smoothing", smoothing)
    _of_the_mean(problem, "zeroth_order")
    return score_function(problem.wrap(lambda problem: _Smoothed(problem, smoothing)), pairs)
