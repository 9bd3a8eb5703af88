"""The expected return of a policy, as a problem."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from regrew.core import checks, programs
from regrew.core.devices import broadcasting, contract
from regrew.core.params import PolicyParams, as_params
from regrew.core.parts import Part, static
from regrew.core.reports import Report
from regrew.core.types import Array, Key, Params, Scalar, Tree
from regrew.episodes import advantages, live
from regrew.episodes import env as envs
from regrew.episodes.clock import Clock
from regrew.episodes.gymnasium import Hosted
from regrew.episodes.policy import Policy
from regrew.episodes.rollout import Runner, Steps, log_prob
from regrew.mdp import Tabular
from regrew.problems import base, surrogate
from regrew.problems.lanes import Lanes


class Trajectories(NamedTuple):
    """Episodes as `draw` returns them: (samples, time, ...), zero past each one's `length`."""

    observation: Tree
    action: Tree
    reward: Array
    mask: Array
    length: Array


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

    traits: ClassVar[dict[str, bool]] = {}

    def lanes(self, problem: "Episodes", size: int) -> Lanes:
        if size * problem.clock.longest >= 2**31:
            raise MemoryError(
                f"{size:,} episodes of up to {problem.clock.longest:,} steps pass a batch's limit of 2³¹ steps"
            )
        return Lanes(size)

    def start(self, problem: "Episodes", params: Params, lanes: Lanes) -> Tree:
        return ()

    def draw(
        self, problem: "Episodes", params: Params, memory: Tree, key: Key, lanes: Lanes
    ) -> tuple[Batch, Tree, Report]:
        steps = problem.runner.episodes(params, lanes.keys(key))
        steps = steps._replace(time=jnp.arange(len(steps.alive))[:, None])
        weight, rewards = problem.clock.weight(steps.time), problem.rewards(steps)
        ahead, memory = self.advantages(problem, memory, steps, key, lanes)
        if problem.baseline:
            ahead = advantages.leave_one_out(ahead, steps.alive[..., None], lanes)
        returns, taken = (weight[..., None] * rewards).sum(0), lanes.sum(steps.alive.sum(0))
        decisions = steps.observation, steps.action, steps.log_prob, steps.alive
        batch = Batch(lanes, *decisions, weight, weight[..., None] * ahead, returns, taken / lanes.size)
        return batch, memory, problem.report(params, steps, lanes, lanes.mean(returns), lanes.size, taken)

    def advantages(self, problem: "Episodes", memory: Tree, steps: Steps, key: Key, lanes: Lanes) -> tuple[Array, Tree]:
        """Returns each step's reward to go, in units of that step's weight, and the new memory."""
        return advantages.to_go(problem.rewards(steps), problem.clock.continuation(steps.time)[..., None]), memory

    def slice(self, batch: Batch, index: Array, parts: int) -> Batch:
        lanes = batch.lanes.sliced(index, parts)
        steps = batch._replace(lanes=None, returns=None, decisions=None)
        steps = jax.tree.map(lambda leaf: lanes.take(leaf, 1), steps)
        return steps._replace(lanes=lanes, returns=lanes.take(batch.returns), decisions=batch.decisions)


class Episodes(base.BaseProblem):
    """Made by `episodes`. Its `env` is the simulator, and its `clock` has the `horizon` and the `discount`."""

    runner: Runner
    entropy: Scalar | None
    credit: Returns = Returns()
    baseline: bool = static(default=True)

    @property
    def env(self) -> envs.Simulator:
        return self.runner.env

    @property
    def clock(self) -> Clock:
        return self.runner.clock

    @property
    def traits(self) -> base.Traits:
        traits = base.Traits(
            differentiable=False,
            shardable=not self.env.on_host,
            steps=self.clock.certain,
            time_limited=self.clock.horizon is not None,
            recurrent=self.runner.policy.carry is not None,
            restartable=self.env.restartable,
            capacity=self.env.capacity,
        )
        return dataclasses.replace(traits, **self.credit.traits)

    def __post_init__(self) -> None:
        if self.traits.segmented and self.traits.recurrent:
            raise ValueError("a recurrent policy learns from whole episodes, not segments; use rg.with_critic")
        if self.traits.segmented and not self.traits.restartable:
            raise ValueError(
                "a vector environment restarts only as a whole; for segments, pass a function that makes one"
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
        policy = self.runner.policy
        obs = policy.read(obs)
        leaf, example = jax.tree.leaves(obs)[0], jax.tree.leaves(policy.example)[0]
        one_hot = policy.states is not None and leaf.ndim and jnp.issubdtype(leaf.dtype, jnp.floating)
        shape = (policy.states.n,) if policy.states and one_hot else example.shape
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
        return self.credit.start(self, params, lanes)

    def draw(self, params: Params, memory: Tree, key: Key, lanes: Lanes) -> tuple[Batch, Tree, Report]:
        return self.credit.draw(self, params, memory, key, lanes)

    def slice(self, batch: Batch, index: Array, parts: int) -> Batch:
        return self.credit.slice(batch, index, parts)

    def surrogate(self, params: Params, batch: Batch, weighting: surrogate.Weighting) -> surrogate.Terms:
        policy, data = self.runner.policy, (batch.observation, batch.action)
        weighting = dataclasses.replace(weighting, local=weighting.local or self.traits.segmented)

        def chance(carry: Tree, entry: tuple[Tree, Tree]) -> tuple[Tree, Array]:
            carry, distribution = policy(params, carry, entry[0])
            return carry, log_prob(distribution, entry[1])

        if policy.carry is None:
            log_probs = live.map_steps(lambda entry: chance(None, entry)[1], data, batch.alive)
        else:
            log_probs = live.map_sequences(chance, policy.carry, data, batch.alive)  # pyright: ignore
        ratios, change = surrogate.log_ratio(log_probs, batch.log_prob, weighting), None
        if self.entropy is not None and not weighting.fresh:  # at the drawing point, E ∇log π = 0
            change = jnp.zeros_like(batch.advantages).at[..., 0].set(-self.entropy * batch.weight * ratios)
        values = batch.returns + surrogate.gain(ratios, batch.advantages, change, weighting)
        return surrogate.terms(batch.lanes, values, ratios, batch.decisions)

    def samples(self, params: Params, key: Key, lanes: Lanes) -> base.Samples:
        steps = self.runner.episodes(params, lanes.keys(key))
        returns = contract(self.clock.weight(jnp.arange(len(steps.alive))), self.rewards(steps))
        rows = jax.tree.map(lambda leaf: leaf[: self.clock.longest].swapaxes(0, 1), steps)
        x = Trajectories(rows.observation, rows.action, rows.reward, rows.alive, steps.alive.sum(0))
        cost = None if steps.cost is None else returns[:, 1:].reshape(steps.cost.shape[1:])
        return base.Samples(x, steps.log_prob.sum(0), returns[:, 0], cost, steps.reward.sum(0))

    def rewards(self, steps: Steps) -> Array:
        """Returns each step's reward, with the entropy bonus, and costs."""
        bonus = 0 if self.entropy is None else -self.entropy * steps.log_prob
        return base.channels(steps.reward + bonus, steps.cost)

    def report(self, params: Params, steps: Steps, lanes: Lanes, returns: Array, episodes: Any, taken: Any) -> Report:
        cost = None if steps.cost is None else returns[1:].reshape(steps.cost.shape[2:])
        statistics = self.runner.policy.statistics(params, steps.observation, steps.alive, lanes)
        return base.draw_report(returns[0], cost, episodes, taken)._replace(statistics=statistics)


@broadcasting
def episodes(
    env: Any,
    network: Any = None,
    *,
    horizon: int | None = None,
    discount: Scalar | None = None,
    cost: Callable[[Tree, Tree, Tree], Any] | None = None,
    entropy: Scalar | None = None,
    std: Any = None,
    learn_std: bool = True,
    normalize: bool | None = None,
    carry: Tree = None,
    mask: Callable[[Tree], Array] | None = None,
    frozen: str | None = None,
) -> Episodes:
    """Maximize a policy's expected return, E Σ γᵗ r_t. A sample is an episode.

    Args:
        env: A gymnax id, a gymnax environment or `(env, env_params)`, an `rg.Env`, an `rg.mdp.Tabular`, a
            Gymnasium environment (single or vector) or a function that makes one.
        network: A linen or nnx module of one observation. It returns logits, the action's mean, `(mean,
            log_std)`, or any distribution with `sample(key)` and `log_prob(action)`. None picks one.
        horizon: The time limit; the environment's own by default. With none, `discount` must be below 1.
        discount: γ; a Tabular's own by default, else 1.
        cost: `(obs, action, next_obs) -> scalar or vector`, discounted like the reward.
        entropy: β, to add −β log π(a|s) to each step's reward.
        std: The first spread of continuous actions: by default half the width of a bounded one, else 1.
        learn_std: Whether that spread is trained.
        normalize: Whether to standardize observations by running statistics, which travel in the params. By
            default only for a network that we pick: it would change what your own weights mean.
        carry: The first state of a recurrent network, called as `network(carry, obs) -> (carry, output)`.
        mask: `(obs) -> allowed actions`; by default `obs["action_mask"]`, if there is one.
        frozen: A pattern, as for a regularizer's `.on`, for the weights to keep as they are.

    >>> import jax, regrew as rg
    >>> problem = rg.episodes("CartPole-v1", horizon=5)
    >>> float(rg.evaluate(problem, problem.init(jax.random.key(0)), jax.random.key(1), samples=4).mean)
    5.0
    """
    if discount is None:
        discount = env.discount if isinstance(env, Tabular) else 1.0
    if entropy is not None:
        checks.non_negative("entropy", entropy)
    simulator, mask = _simulator(env), envs.available_actions(env, mask) if isinstance(env, Tabular) else mask
    clock = Clock(simulator.horizon if horizon is None else checks.count("horizon", horizon), discount)
    policy = Policy.of(simulator, network, std, normalize, mask, frozen, learn_std=learn_std, carry=carry)
    return Episodes(Runner(simulator, policy, clock, cost), entropy)


def _simulator(env: Any) -> envs.Simulator:
    if isinstance(env, envs.Simulator):
        return env
    if isinstance(env, str):
        return envs.from_name(env)
    if isinstance(env, Tabular):
        return envs.from_tabular(env)
    parts = env if isinstance(env, tuple) else (env,)
    if hasattr(parts[0], "step_env"):
        return envs.from_gymnax(*parts)
    if hasattr(env, "observation_space") or callable(env):
        return Hosted(env)
    raise TypeError(
        f"env must be a gymnax id or environment, an rg.Env, a Tabular or a Gymnasium environment; got {env!r}"
    )
