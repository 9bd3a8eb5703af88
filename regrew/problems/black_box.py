"""The problem of maximizing a function that can only be called, over a Gaussian search distribution."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from regrew.core import checks, moments
from regrew.core.control import map_in_parts
from regrew.core.params import PolicyParams
from regrew.core.parts import static
from regrew.core.reports import Report
from regrew.core.types import Array, Key, Params, Tree
from regrew.problems import base, surrogate
from regrew.problems.host import HostScore
from regrew.problems.lanes import Lanes
from regrew.problems.variables import Variables

_MOST_CORRELATED = 100  # variables; the covariance of more is diagonal


class Gaussian(NamedTuple):
    """x = mean + std · (factor @ z), z ~ N(0, I). The factor is lower triangular with unit rows, or None for I."""

    mean: Array
    std: Array
    factor: Array | None

    @staticmethod
    def of(params: Params, variables: Variables) -> Gaussian:
        if not isinstance(params, PolicyParams):
            raise TypeError("the parameters of a black box are a search distribution; start from problem.init(key)")
        mean, log_std = variables.vector(params.weights), variables.vector(params.log_std)
        return Gaussian(mean, jnp.exp(log_std), params.statistics.get("factor"))

    def coloured(self, z: Array) -> Array:
        """Returns x for each row of z."""
        return self.mean + self.std * (z if self.factor is None else z @ self.factor.T)

    def whitened(self, x: Array) -> Array:
        """Returns z for each row of x."""
        y = (x - self.mean) / self.std
        return y if self.factor is None else solve_triangular(self.factor, y.T, lower=True).T

    def log_prob(self, x: Array) -> Array:
        scales = self.std if self.factor is None else self.std * jnp.diagonal(self.factor)
        return -(self.whitened(x) ** 2 / 2 + jnp.log(scales) + math.log(2 * math.pi) / 2).sum(-1)


class Batch(NamedTuple):
    lanes: Lanes
    coordinates: Array  # as drawn, before bounds and rounding
    log_prob: Array
    outcomes: Array  # (lanes, 2 + costs): the score, what rounding took from it (NaN if Python raised), the costs


class Proposals(NamedTuple):
    """A memory that makes `draw` score these coordinates, a row for each sample, in place of random ones."""

    coordinates: Array


class BlackBox(base.BaseProblem):
    """Its parameters hold the mean as `weights`, the spreads as `log_std`, and the correlations among `statistics`."""

    variables: Variables
    score: Callable[..., Any] | None = static()
    cost: Callable[..., Any] | None = static()

    @property
    def traits(self) -> base.Traits:
        return base.Traits(differentiable=False, python_score=isinstance(self.score, HostScore), search=True)

    def init(self, key: Key) -> PolicyParams:
        """Returns the first search distribution, with a seed for the first points that `evolution` takes from it."""
        own, statistics = self.variables, {"seed": jax.random.bits(checks.key(key), dtype=jnp.uint32)}
        if own.start.size <= _MOST_CORRELATED:
            statistics["factor"] = jnp.eye(own.start.size, dtype=own.start.dtype)
        return PolicyParams(own.tree(own.start), own.tree(jnp.log(own.spread)), statistics)

    def point(self, params: Params) -> Tree:
        """Returns the distribution's centre, as the score takes it: in bounds, with whole numbers rounded."""
        return self.variables.point(Gaussian.of(params, self.variables).mean)

    def start(self, params: Params, lanes: Lanes) -> Variables:
        """The memory is where `evolution` finds the variables, through any wrappers."""
        return self.variables

    def draw(self, params: Params, memory: Tree, key: Key, lanes: Lanes) -> tuple[Batch, Tree, Report]:
        batch = self._scored(params, memory, key, lanes)
        good = jnp.isfinite(batch.outcomes).all(1)
        means = lanes.sum(jnp.where(good[:, None], batch.outcomes, 0)) / lanes.sum(good)
        cost = None if self.cost is None else _as_given(means[2:])
        report = base.draw_report(means[0], cost, lanes.size)
        return batch, memory, report.with_metrics(failed=1 - lanes.mean(good.astype(means.dtype)))

    def surrogate(self, params: Params, batch: Batch, weighting: surrogate.Weighting) -> surrogate.Terms:
        lanes, values = batch.lanes, jnp.delete(batch.outcomes, 1, 1)
        good, signs = jnp.isfinite(values).all(1, keepdims=True), jnp.ones(values.shape[1], values.dtype).at[0].set(-1)
        values = jnp.where(good, values, signs * lanes.gathered(jnp.where(good, signs * values, -jnp.inf)).max(0))
        advantages = (values - moments.centre(values, lanes.mean)) * (lanes.size / max(lanes.size - 1, 1))
        log_prob = Gaussian.of(params, self.variables).log_prob(batch.coordinates)
        ratios = surrogate.log_ratio(log_prob, batch.log_prob, weighting)[None]
        return surrogate.terms(lanes, values + surrogate.gain(ratios, advantages[None], None, weighting), ratios)

    def samples(self, params: Params, key: Key, lanes: Lanes) -> base.Samples:
        _, coordinates, log_prob, outcomes = self._scored(params, (), key, lanes)
        cost = None if self.cost is None else _as_given(outcomes[:, 2:])
        return base.Samples(jax.vmap(self.variables.point)(coordinates), log_prob, outcomes[:, 0], cost)

    def _scored(self, params: Params, memory: Tree, key: Key, lanes: Lanes) -> Batch:
        if self.score is None:
            raise ValueError("this black box has no score; give it one, or tell the scores to an rg.Study")
        gaussian, dtype = Gaussian.of(params, self.variables), self.variables.start.dtype
        if isinstance(memory, Proposals):
            coordinates = memory.coordinates[lanes.index()]
        else:
            z = jax.vmap(lambda key: jax.random.normal(key, gaussian.mean.shape, dtype))(lanes.keys(key))
            coordinates = jax.lax.stop_gradient(gaussian.coloured(z))
        x, real = jax.vmap(self.variables.point)(coordinates), lanes.real() if lanes.padded else None
        scores, (costs, raised) = _scores(self.score, x, real, dtype), _costs(self.cost, x, real, dtype)
        outcomes = jnp.column_stack([jnp.where(raised, jnp.nan, scores), costs])
        return Batch(lanes, coordinates, gaussian.log_prob(coordinates), outcomes)


def _scores(score: Callable[..., Any], x: Tree, real: Array | None, dtype: Any) -> Array:
    if isinstance(score, HostScore):
        return score.in_two_parts((x,), real, dtype)
    values = map_in_parts(lambda x: checks.precise(checks.scalar("score", score(x))), x)
    return jnp.column_stack([values, jnp.nan_to_num(values - values.astype(dtype))]).astype(dtype)


def _costs(cost: Callable[..., Any] | None, x: Tree, real: Array | None, dtype: Any) -> tuple[Array, Array | bool]:
    """Returns a row of costs for each point, and whether Python raised."""
    size = len(jax.tree.leaves(x)[0])
    if cost is None:
        return jnp.zeros((size, 0), dtype), False
    if isinstance(cost, HostScore):
        parts = cost.in_two_parts((x,), real, dtype)
        return parts[:, :1], jnp.isnan(parts[:, 1:])
    return map_in_parts(lambda x: base.as_cost(cost(x)), x).reshape(size, -1).astype(dtype), False


def _as_given(costs: Array) -> Array:
    return costs[..., 0] if costs.shape[-1] == 1 else costs


def black_box(
    score: Callable[..., Any] | None,
    start: Tree,
    *,
    low: Tree = None,
    high: Tree = None,
    spread: Tree = None,
    integer: Tree = None,
    cost: Callable[..., Any] | None = None,
) -> BlackBox:
    """Maximize `score(x)` over a pytree like `start`, from its values alone.

    Each of `low`, `high`, `spread` and `integer` is one value for all variables or a tree like `start`, in which a dict
    may leave out keys. No point outside the bounds is ever scored.

    Args:
        score: `(x) -> scalar`, or `rg.host` of a function of a batch, or None for an `rg.Study`. A score that is NaN or
            infinite marks a failed evaluation.
        start: The first point. A leaf `rg.spaces.Discrete(n)` is a choice among n options that have no order.
        low: Lower bounds.
        high: Upper bounds.
        spread: The first standard deviation. By default a fifth of the range, or else the start's size, or 1 for 0.
        integer: True for the leaves that are whole numbers.
        cost: `(x) -> scalar or vector`, or `rg.host` of a function of a batch, for `limit=`.

    Returns:
        A problem whose parameters, from `.init(key)`, are a search distribution; `.point(params)` is its centre. Under
        `rg.auto` or `rg.evolution`, a run's `params` are centred on its best point.

    >>> import jax, regrew as rg
    >>> problem = rg.black_box(lambda x: -abs(x["size"] - 3), {"size": 5}, low=0, high=9, integer=True)
    >>> int(problem.point(problem.init(jax.random.key(0)))["size"])
    5
    """
    for name, function in {"score": score, "cost": cost}.items():
        if function is not None and not callable(function):
            raise TypeError(f"{name} must be a function of x; got {function!r}")
    return BlackBox(Variables.of(start, low, high, spread, integer), score, cost)
