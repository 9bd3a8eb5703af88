"""A problem with costs, seen as an ordinary problem over the pair (θ, λ) with the reward R − λ·cost.

An estimator that revisits an earlier point, as PAGE does, then revisits its prices too.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from regrew.constraints.pool import PooledMoments
from regrew.core import moments
from regrew.core.params import PolicyParams
from regrew.core.reports import Report, find, replaced
from regrew.core.types import Array, Key, Params, Tree
from regrew.problems.base import Samples, Wrapper, channels
from regrew.problems.lanes import Lanes
from regrew.problems.surrogate import FRESH, Terms, Weighting


def paired(params: Params, prices: Array) -> Params:
    """Returns (θ, λ). A policy's parameters stay the outermost node, where estimators look for them."""
    if isinstance(params, PolicyParams):
        return params._replace(weights=(params.weights, prices))
    return params, prices


def unpaired(pair: Params) -> tuple[Params, Array]:
    if isinstance(pair, PolicyParams):
        return pair._replace(weights=pair.weights[0]), pair.weights[1]
    return pair


class Memory(NamedTuple):
    own: Tree  # the wrapped problem's
    drawn: PooledMoments  # of the samples since the prices last moved


def collected(state: Tree) -> tuple[PooledMoments, Tree]:
    """Returns the moments that an estimator's draws have left in its state, and the state without them."""
    if not (memories := find(Memory, state)):
        raise TypeError("estimator must keep the problem's memory in its state, as rg.score_function does")
    drawn = functools.reduce(PooledMoments.pooled, [memory.drawn for memory in memories])

    return drawn, replaced(Memory, lambda memory: memory._replace(drawn=PooledMoments.none(drawn.mean.size)), state)


class Priced(Wrapper):
    """Reports the reward and the costs as they are; only the surrogate and `samples` are priced."""

    stays_outside = True  # so that an estimator's wrapper perturbs θ and never λ

    def separate(self, params: Params) -> tuple[Params, Callable[[Params], Params]]:
        params, prices = unpaired(params)
        return params, lambda moved: paired(moved, prices)

    def start(self, params: Params, lanes: Lanes) -> Memory:
        params, prices = unpaired(params)
        return Memory(self.problem.start(params, lanes), PooledMoments.none(1 + prices.size))

    def draw(self, params: Params, memory: Memory, key: Key, lanes: Lanes) -> tuple[Any, Memory, Report]:
        params, prices = unpaired(params)
        batch, own, report = self.problem.at_prices(jax.lax.stop_gradient(prices)).draw(params, memory.own, key, lanes)
        # At the drawing point the surrogate's values are the samples' own, so this compiles to a look-up.
        values = lanes.size * self.problem.surrogate(params, batch, FRESH).values
        spread = moments.root_mean_square(values - moments.centre(values, lanes.mean), lanes.mean)
        mean = channels(report.metrics["reward"], report.metrics["cost"])
        variance = moments.square(
            jnp.where(spread > 2 * jnp.finfo(spread.dtype).eps * jnp.abs(mean), spread, 0)
        )  # not rounding
        # Segments report one mean for all lanes, so its error shows only from batch to batch.
        independent = 1 if self.traits.segmented else lanes.size
        new = PooledMoments(*(jnp.asarray(part, float) for part in (lanes.size, mean, variance, independent)))
        drawn = memory.drawn.pooled(new)
        cost = drawn.mean[1:].reshape(report.metrics["cost"].shape)
        return batch, Memory(own, drawn), report.with_metrics(cost=cost)

    def surrogate(self, params: Params, batch: Any, weighting: Weighting) -> Terms:
        params, prices = unpaired(params)
        terms = self.problem.surrogate(params, batch, dataclasses.replace(weighting, prices=prices))
        reward, costs = terms.values[:, :1], terms.values[:, 1:]
        # The last term is 0. It cancels the gradient in λ, which would count toward an estimator's measure
        # of its own noise, and leaves the mixed second derivative, which a Hessian correction needs.
        frozen = jax.lax.stop_gradient
        charge = prices * costs - (prices - frozen(prices)) * frozen(costs)
        return terms._replace(values=reward - charge.sum(1, keepdims=True).astype(reward.dtype))

    def samples(self, params: Params, key: Key, lanes: Lanes) -> Samples:
        params, prices = unpaired(params)
        samples = self.problem.samples(params, key, lanes)
        charge = (prices * channels(samples.reward, samples.cost)[..., 1:]).sum(-1)
        return samples._replace(reward=samples.reward - charge, cost=None)
