"""What estimators ask of any kind of problem, and the one way to wrap a problem in another."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp

from regrew.core import checks
from regrew.core.parts import Part
from regrew.core.reports import Count, Report, find
from regrew.core.types import Array, Key, Params, Tree
from regrew.problems.lanes import Lanes
from regrew.problems.surrogate import Terms, Weighting

_RANKED = "rg.Problem, rg.conditional, rg.finite_sum or rg.episodes"
_OPTIONS = {
    "tail": f"top and bottom rank samples that have one reward each, so they need {_RANKED}",
    "cost_measures": f"a limit on a cost's risk needs {_RANKED}",
    "credit": "a critic needs a problem made by rg.episodes",
    "log_prob": "problem must be made by rg.performative.problem or a shift",
}


class Samples(NamedTuple):
    """A batch as users see it. Every array has one row for each sample.

    A problem that knows better than the rewards' mean and spread, as a log does, repeats in each row of `estimate` the
    value and the standard error that `evaluate` should report.

    Attributes:
        x: The samples.
        log_prob: Their log-probabilities, or None.
        reward: Their rewards.
        cost: Their costs, or None.
        undiscounted: For discounted episodes, the plain sums of their rewards.
        estimate: See above, or None.

    >>> import jax.numpy as jnp, regrew as rg
    >>> rg.extend.Samples(x=jnp.array([0, 1]), log_prob=None, reward=jnp.array([0.0, 2.0])).reward
    Array([0., 2.], dtype=float32)
    """

    x: Tree
    log_prob: Array | None
    reward: Array
    cost: Array | None = None
    undiscounted: Array | None = None
    estimate: Array | None = None


class PerLane(NamedTuple):
    """Marks the part of a problem's memory that has one row for each lane, and is split with them.

    Attributes:
        rows: A tree whose leaves have the lanes as their first axis.

    >>> import jax.numpy as jnp, regrew as rg
    >>> memory = {"visits": rg.extend.PerLane(jnp.zeros(rg.extend.Lanes(4).local)), "draws": 0}
    """

    rows: Tree


@dataclasses.dataclass(frozen=True)
class Traits:
    """What a problem can do. `auto` and the estimators read this, and nothing else about it.

    Attributes:
        score_term: The surrogate knows how the samples' distribution moves with θ.
        differentiable: Derivatives flow through `samples`.
        python_score: Its `score` is plain Python, which may be costly.
        shardable: Its lanes can be split over devices.
        sharded: They are.
        rows: The number of rows of its data set, if it has one.
        samples_per_row: The samples drawn for each row.
        only_rows: Nothing is random but the choice of rows, so a batch of all of them is exact.
        logged: The rows were drawn by another policy, and are reweighted.
        search: Its parameters are a search distribution over the arguments of a black box.
        risk: The reward or a cost counts by a tail or a chance, and not by its mean.
        steps: For episodes, the steps of each that does not terminate; else None.
        time_limited: Episodes end after those steps.
        recurrent: The policy has a memory.
        critic: A learned value function is the baseline.
        segmented: A lane holds a stretch of an episode and goes on in the next batch, so batches are not independent.
        restartable: One lane can start a new episode while the others go on.
        capacity: The most lanes that can run at once, or None.
        replayable: `replay` accepts it.
        replays: The minibatches of stored steps that a batch holds; 0 without replay.
        rooms: Lengths of a batch to try in turn, where episodes may end long before their time limit.
        tokens: For a language model, the most tokens of an answer; else None.
        learning_rate: A first rate for Adam that suits the parameters, if the problem knows one.

    >>> import regrew as rg
    >>> traits = rg.episodes("CartPole-v1").traits
    >>> traits.steps, traits.recurrent
    (500, False)
    """

    score_term: bool = True
    differentiable: bool = True
    python_score: bool = False
    shardable: bool = True
    sharded: bool = False
    rows: int | None = None
    samples_per_row: int = 1
    only_rows: bool = False
    logged: bool = False
    search: bool = False
    risk: bool = False
    steps: int | None = None
    time_limited: bool = False
    recurrent: bool = False
    critic: bool = False
    segmented: bool = False
    restartable: bool = False
    capacity: int | None = None
    replayable: bool = False
    replays: int = 0
    rooms: tuple[int, ...] = ()
    tokens: int | None = None
    learning_rate: float | None = None


class BaseProblem(Part):
    """A way to draw batches, and a surrogate of J on them. A subclass is an immutable pytree of its fields.

    A subclass writes `samples`, `draw` and `surrogate`; CONTRIBUTING.md has a whole one.

    >>> import regrew as rg
    >>> isinstance(rg.episodes("CartPole-v1"), rg.extend.BaseProblem)
    True
    """

    @property
    def traits(self) -> Traits:
        return Traits()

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

    def slice(self, batch: Any, index: Array, parts: int) -> Any:
        """Returns one of `parts` minibatches, whose surrogates average to the batch's.

        As written, it suits a batch that holds its `Lanes`, and arrays that have one row for each lane.
        """
        lanes = find(Lanes, batch)[0].sliced(index, parts)

        def rows(node: Any) -> Any:
            return lanes if isinstance(node, Lanes) else lanes.take(node) if jnp.ndim(node) else node

        return jax.tree.map(rows, batch, is_leaf=lambda node: isinstance(node, Lanes))

    def separate(self, params: Params) -> tuple[Params, Callable[[Params], Params]]:
        """Returns the part of `params` that an optimizer may move, and a function that puts it back."""
        return params, lambda moved: moved

    def at_prices(self, prices: Array) -> Self:
        """Returns the problem as it should draw while each cost is charged so much. Its J is the same."""
        return self

    def replace(self, **options: Any) -> Self:
        """Returns the problem with other values in some fields. A wrapper passes them to the problem inside."""
        for name in options.keys() - {field.name for field in dataclasses.fields(self)}:
            raise ValueError(_OPTIONS.get(name, f"{type(self).__name__} has no option {name!r}"))
        return dataclasses.replace(self, **options)

    def wrap(self, wrapper: Callable[[BaseProblem], BaseProblem]) -> BaseProblem:
        """Returns `wrapper(self)`, beneath any wrappers that must stay outside."""
        return wrapper(self)


class Wrapper(BaseProblem):
    """A problem that is another one, but for what a subclass overrides. Apply it with `problem.wrap`.

    Args:
        problem: The problem inside.

    >>> import dataclasses, regrew as rg
    >>> class Unshardable(rg.extend.Wrapper):
    ...     @property
    ...     def traits(self):
    ...         return dataclasses.replace(self.problem.traits, shardable=False)
    >>> rg.episodes("CartPole-v1").wrap(Unshardable).traits.shardable
    False
    """

    problem: BaseProblem
    stays_outside: ClassVar[bool] = False

    @property
    def traits(self) -> Traits:
        return self.problem.traits

    @property
    def init(self) -> Callable[[Key], Params]:
        return self.problem.init  # pyright: ignore

    @property
    def policy(self) -> Callable[..., Any]:
        return self.problem.policy  # pyright: ignore

    def lanes(self, size: int) -> Lanes:
        return self.problem.lanes(size)

    def start(self, params: Params, lanes: Lanes) -> Tree:
        return self.problem.start(params, lanes)

    def draw(self, params: Params, memory: Tree, key: Key, lanes: Lanes) -> tuple[Any, Tree, Report]:
        return self.problem.draw(params, memory, key, lanes)

    def surrogate(self, params: Params, batch: Any, weighting: Weighting) -> Terms:
        return self.problem.surrogate(params, batch, weighting)

    def samples(self, params: Params, key: Key, lanes: Lanes) -> Samples:
        return self.problem.samples(params, key, lanes)

    def slice(self, batch: Any, index: Array, parts: int) -> Any:
        return self.problem.slice(batch, index, parts)

    def separate(self, params: Params) -> tuple[Params, Callable[[Params], Params]]:
        return self.problem.separate(params)

    def at_prices(self, prices: Array) -> Self:
        return dataclasses.replace(self, problem=self.problem.at_prices(prices))

    def replace(self, **options: Any) -> Self:
        return dataclasses.replace(self, problem=self.problem.replace(**options))

    def wrap(self, wrapper: Callable[[BaseProblem], BaseProblem]) -> BaseProblem:
        return dataclasses.replace(self, problem=self.problem.wrap(wrapper)) if self.stays_outside else wrapper(self)


def traits_of(problem: Any) -> Traits:
    if not isinstance(getattr(problem, "traits", None), Traits):
        raise TypeError(f"problem must be made by rg.Problem, rg.episodes or the like; got {problem!r}")
    return problem.traits


def lanes_of(problem: Any, size: Any, name: str = "batch_size", *, score_term_for: str | None = None) -> Lanes:
    """Checks the arguments that everything built on a problem takes, and returns the lanes of a batch.

    Args:
        problem: What the user gave as a problem.
        size: What the user gave as the batch's size.
        name: That argument's name, for errors.
        score_term_for: The caller's name, if it needs the problem's log-probability.

    Returns:
        The `Lanes`.

    >>> import regrew as rg
    >>> rg.extend.lanes_of(rg.episodes("CartPole-v1"), 16).size
    16
    """
    if not traits_of(problem).score_term and score_term_for:
        raise ValueError(
            f"{score_term_for} needs the problem's log_prob, and it has none. Give one, or use rg.pathwise (for a "
            "differentiable sampler) or rg.zeroth_order"
        )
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


def draw_report(reward: Array, cost: Array | None, samples: Any, env_steps: Any = 0) -> Report:
    """Makes the report of one draw.

    Args:
        reward: The batch's mean reward.
        cost: Its mean cost, or None.
        samples: The samples that it counts.
        env_steps: The environment steps that it took.

    Returns:
        A `Report`.

    >>> import jax.numpy as jnp, regrew as rg
    >>> float(rg.extend.draw_report(jnp.array(1.5), None, 16).metrics["reward"])
    1.5
    """
    metrics = {"reward": reward} if cost is None else {"reward": reward, "cost": cost}
    return Report(metrics, {"samples": Count.of(samples), "env_steps": Count.of(env_steps)})
