"""Q-REPS from sampled episodes."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from regrew import spaces
from regrew.core import checks
from regrew.core.control import zeros_of
from regrew.core.params import PolicyParams
from regrew.core.reports import Report
from regrew.core.settings import recorded
from regrew.core.types import Array, Key, Method, Params, Scalar, Tree
from regrew.episodes import networks
from regrew.episodes.moments import Moments
from regrew.episodes.problem import Episodes
from regrew.estimators.base import sampling
from regrew.problems.base import traits_of
from regrew.problems.lanes import Lanes
from regrew.qreps import solvers, targets
from regrew.qreps.learner import Learner, Weights
from regrew.qreps.program import LOG_ZERO
from regrew.qreps.transitions import collect

_SOLVERS = {"direct": solvers.direct, "game": solvers.game}


class SampledState(NamedTuple):
    """What one round hands to the next, besides the policy.

    Attributes:
        critic: The weights of V.
        moments: Statistics that standardize the critic's observations; None for numbered states.
        largest_reward: The largest |r| so far, or less if such rewards are rare. It sets the critic's unit.
    """

    critic: Tree
    moments: Tree
    largest_reward: Array
    report: Report


@recorded
def sampled(
    problem: Episodes,
    eta: Scalar | None = None,
    alpha: Scalar | None = None,
    *,
    loss: str | None = None,
    solver: str = "direct",
    batch_size: int | None = None,
    inner_steps: int | None = None,
    critic: Any = None,
    learning_rate: Scalar | None = None,
    lookahead: Scalar | None = None,
) -> Method:
    """Returns Q-REPS from samples, as a method over `problem.init`'s params. One step is one round.

    A round draws episodes, and minimizes their logistic Bellman error over Q = V + log(π_θ / π₀) / α, where
    V is a critic and π₀ the policy that drew them. It ignores incoming updates.

    By default it ends where the problem's own return is stationary, at any discount. A critic cannot see the time
    left, so under a time limit the episode's later rewards stand in for V(x′). Where states are not numbered, they
    take over from a quicker, short-sighted critic between about rounds 20 and 60.

    Args:
        problem: From `rg.episodes`, with discrete actions.
        eta, alpha: The step sizes for the occupancy and the policy, in units of 1 / reward. One stands for
            both; with neither, they follow the spread of the Bellman errors.
        loss: What goes in the exponent. "visits" averages Δ̂ over the visits to each state and action, the
            default for numbered states; "fitted", the default otherwise, regresses it on them. "empirical"
            takes Δ̂ itself, as in the paper, and can learn the wrong policy where transitions are random.
        solver: "direct" descends the loss; "game" plays the sampler against the learner.
        batch_size: Episodes a round: 1,024 for numbered states, else 8.
        inner_steps: Adam steps a round: 200 for numbered states, else 100.
        critic: A flax module from an observation to one number. None is a table or a small network.
        learning_rate: Adam's first rate on the policy: 0.05 for a table or one layer, else 0.002.
        lookahead: If given, every round uses the critic for V(x′), and this is the weight, from 0 to 1, of the
            gradient through it. At 1 a round minimizes the error as in the paper.

    Returns:
        A method for `rg.train`.

    >>> import regrew as rg
    >>> method = sampled(rg.episodes(rg.mdp.river_swim()), batch_size=256)
    """
    if traits_of(problem).steps is None or problem.traits.sharded:
        raise TypeError(f"problem must be made by rg.episodes, and not be sharded; got {problem!r}")
    if not isinstance(problem.env.actions, spaces.Discrete):
        raise ValueError(
            "Q-REPS sums over actions, so they must be Discrete, not continuous or composite; "
            f"got {problem.env.actions}"
        )
    if problem.traits.recurrent:
        raise ValueError("Q-REPS needs a policy of the current observation alone; got a recurrent network")
    numbered = problem.env.observations is not None
    loss = ("visits" if numbered else "fitted") if loss is None else loss
    checks.one_of("loss", loss, ("visits", "fitted", "empirical"))
    checks.one_of("solver", solver, _SOLVERS)
    if loss == "visits" and not numbered:
        raise ValueError('loss="visits" needs numbered states, which can be visited twice; use "fitted"')
    for name, rate in {"eta": eta, "alpha": alpha, "learning_rate": learning_rate}.items():
        if rate is not None:
            checks.positive(name, rate)
    if lookahead is not None:
        checks.fraction("lookahead", lookahead)
    episodes, steps = (1024, 200) if numbered else (8, 100)  # with fewer, rare states commit too soon

    rounds = _Rounds(
        problem,
        problem.lanes(checks.count("batch_size", episodes if batch_size is None else batch_size)),
        alpha if eta is None else eta,
        eta if alpha is None else alpha,
        loss,
        _SOLVERS[solver],
        checks.count("inner_steps", steps if inner_steps is None else inner_steps),
        networks.pure(networks.default(numbered, 1) if critic is None else critic),
        learning_rate,
        lookahead,
    )
    return sampling(rounds.start, rounds.advance, estimates=False)


@dataclasses.dataclass(frozen=True, eq=False)
class _Rounds:
    problem: Episodes
    lanes: Lanes
    eta: Scalar | None
    alpha: Scalar | None
    loss: str
    solver: Callable[..., Weights]
    inner_steps: int
    critic: networks.Network
    learning_rate: Scalar | None
    lookahead: Scalar | None

    def start(self, params: PolicyParams) -> SampledState:
        key = jax.random.key(0)  # `init` is given none
        data, report = zeros_of(
            lambda: collect(self.problem, params, key, self.lanes, lambda _: jnp.zeros(()), targets.RETURNS)
        )
        obs = jax.tree.map(lambda leaf: leaf[0], data.obs)
        numbered = self.problem.env.observations is not None
        moments = None if numbered else jax.tree.map(lambda leaf: Moments.start(leaf.shape), obs)
        critic = self.critic.init(key, self._features(moments, obs))
        return SampledState(critic, moments, data.reward[0], report)

    def advance(self, _: Tree, state: SampledState, params: PolicyParams, key: Key) -> tuple[Params, SampledState]:
        problem, (draw_key, fit_key, steps_key) = self.problem, jax.random.split(key, 3)
        states, actions = problem.env.observations, problem.env.actions
        assert isinstance(actions, spaces.Discrete)
        critic, untrained = state.critic
        duration = jnp.minimum(1 / (1 - jnp.asarray(problem.clock.discount, float)), problem.clock.longest)

        def value(moments: Tree, largest: Array) -> Callable[[Tree, Tree], Array]:
            # Between one reward and a whole return: Adam's steps must reach the second and resolve the first.
            unit = largest * jnp.sqrt(duration)

            def of_one(weights: Tree, obs: Tree) -> Array:
                return unit * checks.scalar(
                    "critic", self.critic.apply(weights, untrained, self._features(moments, obs))
                )

            return self._by_row(of_one)

        moments, target = state.moments, self._target(state.report)
        before = functools.partial(value(moments, state.largest_reward), critic)
        data, report = collect(problem, params, draw_key, self.lanes, before, target)
        if states is None:
            moments = jax.tree.map(
                lambda leaf, kept: kept.updated(leaf[:, None], data.weight[:, None], Lanes(1)),
                data.obs,
                moments,
            )
        # A rare reward is not summed many times, so the unit need not exceed it, or what an episode collects.
        peak, length = jnp.max(jnp.abs(data.reward)), report.counts["env_steps"].approximate() / self.lanes.size
        collected = jnp.maximum(length * jnp.sum(data.weight * jnp.abs(data.reward)), peak)
        largest = jnp.maximum(state.largest_reward, jnp.minimum(peak, collected / jnp.sqrt(duration)))
        # The new policy is fitted under the new observation statistics, or their change would move it too.
        following = params if report.statistics is None else params._replace(statistics=report.statistics)
        model = networks.pure(networks.default(states is not None, actions.n))

        def log_policy(params: PolicyParams, obs: Tree) -> Array:
            _, distribution = problem.runner.policy(params, None, obs)
            return jnp.maximum(jax.vmap(distribution.log_prob)(actions.start + jnp.arange(actions.n)), LOG_ZERO)

        learner = Learner(
            log_policy=self._by_row(lambda weights, obs: log_policy(following._replace(weights=weights), obs)),
            value=value(moments, largest),
            fitted=self._by_row(lambda weights, obs: model.apply(weights, {}, self._features(moments, obs))),
            data=data,
            log_prior=self._by_row(log_policy)(params, data.obs),
            target=target,
            # Each entry into the absorbing state is followed by γ + γ² + … steps there.
            absorbed=jnp.sum(data.weight * (1 - data.continuing)) * problem.clock.discount * duration,
            eta=self.eta,
            alpha=self.alpha,
            # A network also moves where it has no data. The spread of returns is mostly noise, which averages out.
            trust=0.3 + 1.2 * target.trace**4 if states is None else 1.5,
            pairs=states.n * actions.n if states is not None and self.loss == "visits" else None,
        )
        # Δ changes with π₀, so its model starts from 0 in every round.
        example = self._features(moments, jax.tree.map(lambda leaf: leaf[0], data.obs))
        start = Weights(params.weights, critic, model.init(fit_key, example)[0] if self.loss == "fitted" else None)
        end = self.solver(learner, start, self._optimizer(start), jax.random.split(steps_key, self.inner_steps))
        updates = optax.tree.zeros_like(params)._replace(weights=optax.tree.sub(end.policy, params.weights))
        return updates, SampledState((end.critic, untrained), moments, largest, report.after(state.report))

    def _target(self, report: Report) -> targets.Target:
        clock = self.problem.clock
        if self.lookahead is not None:
            return targets.Target(clock.discount, lookahead=self.lookahead)
        if self.loss == "fitted":
            return targets.fading(clock.discount, report.counts["samples"].approximate() / self.lanes.size)
        limited = self.loss == "visits" and clock.horizon is not None
        return targets.RETURNS if limited else targets.Target(clock.discount)

    def _features(self, moments: Tree, obs: Tree) -> Tree:
        if moments is None:
            return self.problem.runner.policy.view.whole(self.problem.env.observations).encode(obs)
        return jax.tree.map(lambda leaf, kept: kept.standard(leaf), obs, moments)

    def _by_row(self, function: Callable[[Tree, Tree], Array]) -> Callable[[Tree, Tree], Array]:
        """Maps `function` over observations. It runs once for each state, where there are fewer of them."""
        states, mapped = self.problem.env.observations, jax.vmap(function, (None, 0))

        def by_row(weights: Tree, obs: Tree) -> Array:
            if states is None or states.n >= len(obs):
                return mapped(weights, obs)
            return mapped(weights, states.start + jnp.arange(states.n))[obs - states.start]

        return by_row

    def _optimizer(self, weights: Weights) -> optax.GradientTransformation:
        def adam(tree: Tree, shallow: Scalar, deep: Scalar) -> optax.GradientTransformation:
            rate = shallow if len(jax.tree.leaves(tree)) <= 2 else deep
            # With the usual eps, Adam blows rounding up into steps along the constant that Q ignores.
            return optax.adam(optax.cosine_decay_schedule(rate, self.inner_steps), eps=1e-5)  # pyright: ignore

        rates = (0.05, 2e-3) if self.learning_rate is None else (self.learning_rate, self.learning_rate)
        parts = Weights(adam(weights.policy, *rates), adam(weights.critic, 0.01, 3e-3), adam(weights.tilt, 0.05, 1e-3))
        return optax.partition(parts._asdict(), Weights(*Weights._fields))  # pyright: ignore
