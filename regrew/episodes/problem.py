"""The expected return of a policy, as a problem."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from regrew import simulators
from regrew.core import checks, programs
from regrew.core.control import zeros_of
from regrew.core.devices import broadcasting, contract
from regrew.core.params import PolicyParams, as_params
from regrew.core.parts import Part, static
from regrew.core.reports import Report
from regrew.core.types import Array, Key, Metrics, Params, Scalar, Tree
from regrew.episodes import advantages, live
from regrew.episodes.clock import Clock
from regrew.episodes.policy import Policy
from regrew.episodes.rollout import Runner, Steps, log_prob
from regrew.episodes.signals import Signals
from regrew.mdp import Tabular
from regrew.problems import base, risk, surrogate
from regrew.problems.lanes import Lanes
from regrew.simulators.base import Simulator
from regrew.simulators.tabular import available_actions


class Trajectories(NamedTuple):
    """Episodes as `draw` returns them: (samples, time, ...), zero past each one's `length`."""

    observation: Tree
    action: Tree
    reward: Array
    mask: Array
    length: Array
    metrics: Metrics


class Earnings(NamedTuple):
    reward: Array
    cost: Array | None


class Totals(NamedTuple):
    """Sums over an episode, (1, lanes, ...). Only the returns are discounted."""

    returns: Earnings
    undiscounted: Array
    log_prob: Array
    length: Array
    metrics: Metrics


class Batch(NamedTuple):
    """Arrays are (time, lanes, ...), but for `returns`."""

    lanes: Lanes
    observation: Tree
    action: Tree
    log_prob: Array
    alive: Array | None  # None if every step is
    weight: Array  # what each step counts for
    advantages: Array
    returns: Array  # (lanes, channels)
    decisions: Array  # live steps a lane, on average


class Returns(Part):
    """How episodes become a batch. This way runs whole ones, and credits each action with the rewards that follow."""

    @property
    def traits(self) -> dict[str, Any]:
        """How the problem's traits differ with this credit."""
        return {}

    def lanes(self, problem: Episodes, size: int) -> Lanes:
        if size * problem.clock.longest >= 2**31:
            raise MemoryError(
                f"{size:,} episodes of up to {problem.clock.longest:,} steps pass a batch's limit of 2³¹ steps"
            )
        return Lanes(size)

    def start(self, problem: Episodes, params: Params, lanes: Lanes) -> Tree:
        return ()

    def at_prices(self, prices: Array) -> Self:
        return self

    def draw(self, problem: Episodes, params: Params, memory: Tree, key: Key, lanes: Lanes) -> tuple[Any, Tree, Report]:
        steps = problem.runner.episodes(params, lanes.keys(key))
        steps = steps._replace(time=jnp.arange(len(steps.alive))[:, None])
        weight, rewards = problem.clock.weight(steps.time), problem.rewards(steps)
        ahead, memory = self.advantages(problem, params, memory, steps, key, lanes)
        if problem.baseline:
            ahead = advantages.leave_one_out(ahead, steps.alive[..., None], lanes)
        returns, taken = (weight[..., None] * rewards).sum(0), lanes.sum(steps.alive.sum(0))
        decisions = steps.observation, steps.action, steps.log_prob, steps.alive
        batch = Batch(lanes, *decisions, weight, weight[..., None] * ahead, returns, taken / lanes.size)
        return batch, memory, problem.report_of(params, steps, lanes)

    def advantages(
        self, problem: Episodes, params: Params, memory: Tree, steps: Steps, key: Key, lanes: Lanes
    ) -> tuple[Array, Tree]:
        """Returns each step's reward to go, in units of that step's weight, and the new memory."""
        return advantages.to_go(problem.rewards(steps), problem.clock.continuation(steps.time)[..., None]), memory

    def surrogate(
        self, problem: Episodes, params: Params, batch: Any, weighting: surrogate.Weighting
    ) -> surrogate.Terms:
        policy, data = problem.runner.policy, (batch.observation, batch.action)
        weighting = dataclasses.replace(weighting, local=weighting.local or problem.traits.segmented)

        def chance(carry: Tree, entry: tuple[Tree, Tree]) -> tuple[Tree, Array]:
            carry, distribution = policy(params, carry, entry[0])
            return carry, log_prob(distribution, entry[1])

        if policy.carry is None:
            log_probs = live.map_steps(lambda entry: chance(None, entry)[1], data, batch.alive)
        else:
            log_probs = live.map_sequences(chance, policy.carry, data, batch.alive)  # pyright: ignore
        ratios, change = surrogate.log_ratio(log_probs, batch.log_prob, weighting), None
        if problem.entropy is not None and not weighting.fresh:  # at the drawing point, E ∇log π = 0
            change = jnp.zeros_like(batch.advantages).at[..., 0].set(-problem.entropy * batch.weight * ratios)
        values = batch.returns + surrogate.gain(ratios, batch.advantages, change, weighting)
        return surrogate.terms(batch.lanes, values, ratios, batch.decisions)

    def slice(self, problem: Episodes, batch: Any, index: Array, parts: int) -> Any:
        lanes = batch.lanes.sliced(index, parts)
        steps = batch._replace(lanes=None, returns=None, decisions=None)
        steps = jax.tree.map(lambda leaf: lanes.take(leaf, 1), steps)
        return steps._replace(lanes=lanes, returns=lanes.take(batch.returns), decisions=batch.decisions)


class Episodes(base.BaseProblem):
    """Made by `episodes`. Its `env` is the simulator, and its `clock` has the `horizon` and the `discount`."""

    runner: Runner
    entropy: Scalar | None
    credit: Returns = Returns()
    tail: risk.Tail | None = None
    cost_measures: risk.Measures = ()
    baseline: bool = static(default=True)
    trajectories: bool = static(default=True)  # if not, a sample's x is the totals of its metrics

    @property
    def env(self) -> Simulator:
        return self.runner.env

    @property
    def clock(self) -> Clock:
        return self.runner.clock

    @property
    def traits(self) -> base.Traits:
        traits = base.Traits(
            differentiable=False,
            shardable=self.env.shardable,
            steps=self.clock.certain,
            time_limited=self.clock.horizon is not None,
            recurrent=self.runner.policy.carry is not None,
            restartable=self.env.restartable,
            capacity=self.env.capacity,
            replayable=self.runner.policy.ours and self.runner.policy.carry is None and self.entropy is None,
            rooms=self.runner.rooms,
            risk=any(self._measures),
        )
        return dataclasses.replace(traits, **self.credit.traits)

    @property
    def _measures(self) -> risk.Measures:
        return self.tail, *self.cost_measures

    def __post_init__(self) -> None:
        if self.traits.risk and (self.traits.segmented or self.clock.horizon is None or self.entropy is not None):
            raise ValueError(
                "a measure of risk ranks the totals of whole episodes, so it needs a time limit (horizon=), and takes "
                "neither segments, replay nor entropy="
            )
        if self.traits.segmented and self.traits.recurrent:
            raise ValueError("a recurrent policy learns from whole episodes, not segments; use rg.with_critic")
        if self.traits.segmented and not self.traits.restartable:
            raise ValueError(
                "this vector environment restarts only as a whole; for segments, pass a function that makes one"
            )

    def init(self, key: Key) -> PolicyParams:
        """Returns fresh weights for a linen module, or a copy of an nnx module's own."""
        return programs.call(self.runner.policy.init, checks.key(key))

    @broadcasting
    def policy(self, params: PolicyParams, obs: Tree, carry: Tree = None) -> Any:
        """Returns the distribution of the action, for one observation or a batch of them.

        Observations that are dicts may come as a series or a frame, which is read by name.
        A recurrent policy also takes its carry (None at an episode's start), and returns `(carry, distribution)`.
        """
        policy = self.runner.policy.of_design(params)
        view, obs = policy.view, policy.view.read(obs)
        leaf, example = jax.tree.leaves(obs)[0], jax.tree.leaves(view.visible(view.example))[0]
        one_hot = view.states is not None and leaf.ndim and jnp.issubdtype(leaf.dtype, jnp.floating)
        shape = (view.states.n,) if view.states and one_hot else example.shape
        if leaf.shape[max(leaf.ndim - len(shape), 0) :] != shape:
            raise ValueError(f"obs must have shape {shape}, maybe after batch axes; got {leaf.shape}")

        def act(params: PolicyParams, carry: Tree, obs: Tree) -> tuple[Tree, Any]:
            return policy(params, policy.carry if carry is None else carry, obs)

        for _ in range(leaf.ndim - len(shape)):
            act = jax.vmap(act, (None, 0, 0))
        carry, distribution = act(as_params(params), carry, obs)
        return distribution if policy.carry is None else (carry, distribution)

    def lanes(self, size: int) -> Lanes:
        return self.credit.lanes(self, size)

    def start(self, params: Params, lanes: Lanes) -> Tree:
        memory = self.credit.start(self, params, lanes)
        return (memory, risk.start(self._measures, lanes)) if self.traits.risk else memory

    def draw(self, params: Params, memory: Tree, key: Key, lanes: Lanes) -> tuple[Batch, Tree, Report]:
        if not self.traits.risk:
            return self.credit.draw(self, params, memory, key, lanes)
        own, earlier = memory
        batch, own, report = self.credit.draw(self, params, own, key, lanes)
        anchors, earlier = risk.anchors(self._measures, batch.returns[:, None], earlier, lanes)
        values = risk.applied(self._measures, batch.returns[:, None], anchors)[:, 0]
        shown = risk.metrics(self._measures, lanes.mean(values), report.metrics.get("cost"))
        return self._credited_whole(batch, values), (own, earlier), report.with_metrics(**shown)

    def slice(self, batch: Batch, index: Array, parts: int) -> Batch:
        return self.credit.slice(self, batch, index, parts)

    def surrogate(self, params: Params, batch: Batch, weighting: surrogate.Weighting) -> surrogate.Terms:
        return self.credit.surrogate(self, params, batch, weighting)

    def at_prices(self, prices: Array) -> Self:
        return self.replace(credit=self.credit.at_prices(prices))

    def replace(self, **options: Any) -> Self:
        """`greedy` and `room` are the runner's."""
        own = {name: options.pop(name) for name in ("greedy", "room") if name in options}
        return super().replace(runner=dataclasses.replace(self.runner, **own), **options)

    def samples(self, params: Params, key: Key, lanes: Lanes) -> base.Samples:
        if self.trajectories:
            steps = self.runner.episodes(params, lanes.keys(key))
            totals = self._summed(steps, jnp.arange(len(steps.alive)))
            rows = jax.tree.map(lambda leaf: leaf[: self.clock.longest].swapaxes(0, 1), steps)
            x = Trajectories(rows.observation, rows.action, rows.reward, rows.alive, totals.length[0], rows.metrics)
        else:
            totals = self.runner.fold(params, lanes.keys(key), self.no_totals, self.added)
            x = {name: total[0] for name, total in totals.metrics.items()}
        totals = jax.tree.map(lambda leaf: leaf[0], totals)
        return base.Samples(x, totals.log_prob, totals.returns.reward, totals.returns.cost, totals.undiscounted)

    def rewards(self, steps: Steps) -> Array:
        """Returns each step's reward, with the entropy bonus, and costs."""
        return base.channels(*self._earnings(steps))

    def no_totals(self, step: Steps) -> Totals:
        """Returns zeros, from the shapes of one step."""
        return zeros_of(lambda step: self._summed(jax.tree.map(lambda leaf: leaf[None], step), jnp.arange(1)), step)

    def added(self, totals: Totals, steps: Steps, block: Array) -> Totals:
        """Returns the totals after a block of steps."""
        length = len(steps.alive)
        return jax.tree.map(jnp.add, totals, self._summed(steps, block * length + jnp.arange(length)))

    def report(self, returns: Earnings, metrics: Metrics, episodes: Any, steps: Any, statistics: Tree) -> Report:
        """Returns a draw's report, from an episode's mean totals and what the draw counts."""
        return base.draw_report(*returns, episodes, steps).with_metrics(**metrics)._replace(statistics=statistics)

    def report_of(self, params: Params, steps: Steps, lanes: Lanes) -> Report:
        """Returns the report of whole episodes."""
        totals = jax.tree.map(lambda leaf: leaf[0], self._summed(steps, jnp.arange(len(steps.alive))))
        returns, metrics = jax.tree.map(lanes.mean, (totals.returns, totals.metrics))
        statistics = self.runner.policy.statistics(params, steps.observation, steps.alive, lanes)
        return self.report(returns, metrics, lanes.size, lanes.sum(totals.length), statistics)

    def _credited_whole(self, batch: Batch, values: Array) -> Batch:
        """A measure of risk is no sum over steps, so there each action is credited with the episode's value."""
        whole, ahead = values[None], batch.advantages
        if self.baseline:
            whole = advantages.leave_one_out(whole, jnp.ones((*whole.shape[:2], 1), bool), batch.lanes)
        for channel in (channel for channel, measure in enumerate(self._measures) if measure):
            ahead = ahead.at[..., channel].set(whole[..., channel] * (1 if batch.alive is None else batch.alive))
        return batch._replace(advantages=ahead, returns=values)

    def _earnings(self, steps: Steps) -> Earnings:
        return Earnings(steps.reward + (0 if self.entropy is None else -self.entropy * steps.log_prob), steps.cost)

    def _summed(self, steps: Steps, time: Array) -> Totals:
        returns = jax.tree.map(lambda leaf: contract(self.clock.weight(time)[None], leaf), self._earnings(steps))
        plain = steps.reward, steps.log_prob, steps.alive, steps.metrics
        return Totals(returns, *jax.tree.map(lambda leaf: leaf.sum(0, keepdims=True), plain))


@broadcasting
def episodes(
    env: Any,
    network: Any = None,
    *,
    horizon: int | None = None,
    discount: Scalar | None = None,
    cost: Callable[..., Any] | str | Sequence[str] | None = None,
    metrics: Sequence[str] | Mapping[str, Callable[..., Any] | str] | None = None,
    entropy: Scalar | None = None,
    std: Any = None,
    learn_std: bool = True,
    normalize: bool | None = None,
    trunk: Any = None,
    carry: Tree = None,
    mask: Callable[[Tree], Array] | None = None,
    frozen: str | None = None,
    privileged: str | Sequence[str] | None = None,
) -> Episodes:
    """Maximize a policy's expected return, E Σ γᵗ r_t. A sample is an episode.

    Args:
        env: A gymnax or Gymnasium id; a gymnax environment or `(env, env_params)`; a Brax or MuJoCo Playground
            environment; a Gymnasium one (single or vector) or a function that makes it; an `rg.Env`; or an
            `rg.mdp.Tabular`.
        network: A linen or nnx module of one observation. It returns logits, the action's mean, `(mean,
            log_std)`, or any distribution with `sample(key)` and `log_prob(action)`. None picks one.
        horizon: The time limit; the environment's own by default. With none, `discount` must be below 1.
        discount: γ; a Tabular's own by default, else 1.
        cost: `(obs, action, next_obs) -> scalar or vector`, discounted like the reward. If it has a further
            argument `info` or `state`, it gets the step's info or the simulator's new state. It may also be the
            name of an entry of `info`, or a list of names.
        metrics: Entries of `info` whose totals over an episode join the history and `evaluate`'s result; or a
            dict from names to such entries or to functions like `cost`.
        entropy: β, to add −β log π(a|s) to each step's reward.
        std: The first spread of continuous actions: by default half the width of a bounded one, else 1.
        learn_std: Whether that spread is trained.
        normalize: Whether to standardize observations by running statistics, which travel in the params. By
            default only for a network that we pick: it would change what your own weights mean.
        trunk: A module of one observation, whose features `network` and every critic take in its place. Only the
            policy's gradient trains it.
        carry: The first state of a recurrent network, called as `network(carry, obs) -> (carry, output)`.
        mask: `(obs) -> allowed actions`; by default `obs["action_mask"]`, if there is one.
        frozen: A pattern, as for a regularizer's `.on`, for the weights to keep as they are.
        privileged: The entries of a dict observation that only a critic sees; by default those whose name starts
            with "privileged".

    Returns:
        A problem, with `.init(key)` for a policy's parameters and `.policy(params, obs)` for its distribution.

    >>> import jax, regrew as rg
    >>> problem = rg.episodes("CartPole-v1", horizon=5)
    >>> float(rg.evaluate(problem, problem.init(jax.random.key(0)), jax.random.key(1), samples=4).mean)
    5.0
    """
    if discount is None:
        discount = env.discount if isinstance(env, Tabular) else 1.0
    if entropy is not None:
        checks.non_negative("entropy", entropy)
    simulator, mask = simulators.simulator(env), available_actions(env, mask) if isinstance(env, Tabular) else mask
    if horizon is not None:
        simulator = simulator.with_horizon(horizon := checks.count("horizon", horizon))
    clock = Clock(horizon or simulator.horizon, discount)
    options = {"std": std, "normalize": normalize, "mask": mask, "frozen": frozen, "privileged": privileged}
    policy = Policy.of(simulator, network, learn_std=learn_std, trunk=trunk, carry=carry, **options)
    _expose_info(runner := Runner(simulator, policy, clock, Signals.of(cost, metrics)))
    return Episodes(runner, entropy)


def episodes_in(problem: Any, caller: str) -> Episodes:
    """Returns the episodes inside any wrappers."""
    while isinstance(problem, base.Wrapper):
        problem = problem.problem
    if not isinstance(problem, Episodes):
        raise TypeError(f"{caller} needs a problem made by rg.episodes; got {type(problem).__name__}")
    return problem


def _expose_info(runner: Runner) -> None:
    """Tells the simulator which entries of `info` the costs and metrics read."""
    policy = runner.policy

    def read(info: Mapping[str, Any]) -> None:
        key, observation = jax.random.key(0), policy.view.blank()
        action = policy(policy.init(key), policy.carry, observation)[1].sample(key)
        runner.signals.one(observation, action, observation, info=info, state=None)

    def act(observations: Tree) -> Array:
        with jax.ensure_compile_time_eval():
            drawn = Episodes(runner, None).policy(policy.init(key := jax.random.key(0)), observations)
            return (drawn if policy.carry is None else drawn[1]).sample(key)

    if runner.signals.takes("state"):
        runner.env.require_state()
    if runner.signals.takes("info"):
        runner.env.expose(read, policy.mask and act)
