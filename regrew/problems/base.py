"""What estimators ask of any kind of problem."""

import abc
import copy
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax.numpy as jnp

from regrew.core import checks
from regrew.core.reports import Count, Report
from regrew.core.types import Array, Key, Params, Scalar, Tree
from regrew.problems.lanes import Lanes
from regrew.problems.surrogate import Terms, Weighting, divergence


class Samples(NamedTuple):
    """A batch as users see it. Every array has one row for each sample."""

    x: Tree
    log_prob: Array | None
    reward: Array
    cost: Array | None = None
    undiscounted: Array | None = None


class PerLane(NamedTuple):
    """Marks the part of a problem's memory that has one row for each lane, and is split with them."""

    rows: Tree


class BaseProblem(abc.ABC):
    """A way to draw batches, and a surrogate of J on them.

    Attributes:
        baseline: Whether advantages have a baseline subtracted.
        has_score_term: Whether the surrogate knows how the samples' distribution moves with θ.
        differentiable: Whether derivatives flow through `draw`.
        shardable: Whether its lanes can be split over devices.
    """

    baseline = True
    has_score_term = True
    differentiable = True
    shardable = True

    def lanes(self, size: int) -> Lanes:
        """Returns the lanes of a batch of `size` samples."""
        return Lanes(size)

    def start(self, params: Params, lanes: Lanes) -> Tree:
        """Returns the memory that `draw` carries from batch to batch, in the estimator's state."""
        return ()

    @abc.abstractmethod
    def draw(self, params: Params, memory: Tree, key: Key, lanes: Lanes) -> tuple[Any, Tree, Report]:
        """Returns a batch with its scores and baselines frozen, the new memory, and this draw's report."""

    @abc.abstractmethod
    def surrogate(self, params: Params, batch: Any, weighting: Weighting) -> Terms:
        """Returns the estimate of the reward and the costs at `params`, from `batch`."""

    @abc.abstractmethod
    def samples(self, params: Params, key: Key, lanes: Lanes) -> Samples:
        """Draws for a user to look at, with no memory and no baseline."""

    def minibatch(self, batch: Any, index: Array, parts: int) -> Any:
        """Returns one of `parts` parts of a batch. By default a batch does not divide, and this is all of it."""
        return batch

    def risk_seeking(self, top: Scalar) -> "BaseProblem":
        """Returns the problem of maximizing the mean of the best share `top` of the rewards."""
        raise ValueError("top ranks samples that have one reward each, so it needs rg.Problem or rg.conditional")

    def rebuilt(self, change: Callable[[Any], "BaseProblem"]) -> "BaseProblem":
        """Returns `change(self)`. A wrapper that must stay outermost, as sharding must, applies it beneath."""
        return change(self)

    def replace(self, **attributes: Any) -> Self:
        """Returns a copy with other attributes."""
        other = copy.copy(self)
        vars(other).update(attributes)
        return other


class Wrapper(BaseProblem):
    """A problem that is another one, but for what it overrides."""

    def __init__(self, problem: BaseProblem) -> None:
        self.problem, self.shardable = problem, problem.shardable

    def lanes(self, size: int) -> Lanes:
        return self.problem.lanes(size)

    def start(self, params: Params, lanes: Lanes) -> Tree:
        return self.problem.start(params, lanes)

    def samples(self, params: Params, key: Key, lanes: Lanes) -> Samples:
        return self.problem.samples(params, key, lanes)


def checked(problem: Any, name: str, size: Any) -> Lanes:
    """Checks the two arguments that everything built on a problem takes, and returns the lanes."""
    if not isinstance(problem, BaseProblem):
        raise TypeError(f"problem must be made by rg.Problem, rg.episodes or the like; got {problem!r}")
    return problem.lanes(checks.count(name, size))


def channels(reward: Array, cost: Array | None) -> Array:
    """Joins rewards and their scalar or vector costs along a last axis."""
    reward = reward[..., None]
    return reward if cost is None else jnp.concatenate([reward, cost.reshape(*reward.shape[:-1], -1)], -1)


def as_cost(value: Any) -> Array:
    cost = checks.floating(value)
    if cost.ndim > 1:
        raise ValueError(f"cost must return a scalar or a vector; got shape {cost.shape}")
    return cost


def terms(lanes: Lanes, values: Array, ratios: Array, decisions: Any = 1) -> Terms:
    """Packs each lane's surrogate and (time, lanes) log-ratios; `decisions` is their mean number a lane."""
    log_weight = jnp.where(lanes.real(), ratios.sum(0), -jnp.inf)
    return Terms(lanes.shares(values), lanes.shares(divergence(ratios).sum(0)) / decisions, log_weight)


def unweighted(lanes: Lanes, values: Array) -> Terms:
    """Packs a surrogate that weighs no decision."""
    return terms(lanes, values, jnp.zeros((1, len(values))))


def drawn(reward: Array, cost: Array | None, samples: Any, env_steps: Any = 0) -> Report:
    """Returns the report of one draw, from its mean reward and cost."""
    metrics = {"reward": reward} if cost is None else {"reward": reward, "cost": cost}
    return Report(metrics, {"samples": Count.of(samples), "env_steps": Count.of(env_steps)})
