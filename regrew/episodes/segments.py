"""Long episodes, learned from in segments of a fixed length."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from regrew.core import checks
from regrew.core.control import zeros_of
from regrew.core.devices import contract
from regrew.core.reports import Report
from regrew.core.types import Array, Key, Params, Tree
from regrew.episodes import advantages
from regrew.episodes.problem import Batch, Episodes
from regrew.episodes.rollout import Cursor, Steps
from regrew.episodes.with_critic import Learned, Schedule, WithCritic
from regrew.problems import base, surrogate
from regrew.problems.lanes import Lanes

_NOVELTY = 0.001  # small beside a real reward, so that the critic soon forgets it
_ENTROPY = 0.01  # beside advantages of size 1


class Tally(NamedTuple):
    """The mean return and length of the episodes that ended last; until one has, of those begun."""

    returns: Array
    length: Array
    settled: Array


class Memory(NamedTuple):
    learned: Learned
    lanes: base.PerLane  # each lane's cursor, and its episode's return so far
    tally: Tally
    constant: Array  # the one reward ever seen, or infinity once anything has told two steps apart


class Segments(WithCritic):
    """Made by `segments`."""

    def __init__(self, problem: Episodes, length: int, gae_lambda: Schedule, decay: Schedule, explore: bool) -> None:
        super().__init__(problem, gae_lambda, decay)
        if self.runner.policy.carry is not None:
            raise ValueError("a recurrent policy learns from whole episodes, not segments; use rg.with_critic")
        if not self.env.restartable:
            raise ValueError(
                "a vector environment restarts only as a whole; for segments, pass a function that makes one"
            )
        self.length, self.explore = checks.count("length", length), explore

    def lanes(self, size: int) -> Lanes:
        if size > (self.env.capacity or size):
            raise ValueError(f"one environment gives one segment at a time, not {size}; pass a function that makes it")
        return Lanes(size)

    def inputs(self, observation: Tree, time: Array | None = None) -> Array:
        return super().inputs(observation, None)

    def start(self, params: Params, lanes: Lanes) -> Memory:
        learned, keys = super().start(params, lanes), jax.random.split(jax.random.key(0), lanes.local)
        cursor = zeros_of(lambda: self.runner.begin(params, keys)[0])  # no lane is alive, so each restarts
        returns = jnp.zeros_like(learned.critic.weights[0])
        tally = Tally(returns, jnp.zeros(()), jnp.array(False))
        return Memory(learned, base.PerLane((cursor, jnp.tile(returns, (lanes.local, 1)))), tally, jnp.zeros(()))

    def draw(self, params: Params, memory: Memory, key: Key, lanes: Lanes) -> tuple[Batch, Memory, Report]:
        cursor, so_far = memory.lanes.rows
        cursor, steps = jax.lax.stop_gradient(self.runner.segment(params, cursor, lanes.keys(key), self.length))
        rewards, weight = self.rewards(steps), self.clock.weight(steps.time)
        tally, so_far, finished = _tallied(memory.tally, so_far, cursor, steps, weight[..., None] * rewards, lanes)
        constant = _constant(memory, steps, lanes) if self.explore else memory.constant
        ahead, learned = self._bootstrapped(memory.learned, steps, rewards, jnp.isfinite(constant), lanes)

        # A segment stands for this much of an episode, which puts the gradient on J's scale.
        weight = weight * ((1 if self.explore else tally.length) / self.length)
        returns = jnp.broadcast_to(tally.returns, so_far.shape)
        batch = Batch(lanes, *steps[:3], None, weight, weight[..., None] * ahead, returns, jnp.float32(self.length))
        report = self.report(params, steps, lanes, tally.returns, finished, lanes.size * self.length)
        return batch, Memory(learned, base.PerLane((cursor, so_far)), tally, constant), report

    def surrogate(self, params: Params, batch: Batch, weighting: surrogate.Weighting) -> surrogate.Terms:
        return super().surrogate(params, batch, dataclasses.replace(weighting, local=True))

    def minibatch(self, batch: Batch, index: Array, parts: int) -> Batch:
        if self.length % parts:
            raise ValueError(f"minibatches must divide the segments' length, {self.length}; got {parts}")
        steps = batch._replace(returns=None, decisions=None)
        part = jax.tree.map(lambda leaf: leaf.reshape(-1, parts, *leaf.shape[1:])[:, index], steps)
        part = part._replace(weight=part.weight * parts, advantages=part.advantages * parts)
        return part._replace(returns=batch.returns, decisions=batch.decisions / parts)

    def _bootstrapped(
        self, learned: Learned, steps: Steps, rewards: Array, blind: Array, lanes: Lanes
    ) -> tuple[Array, Learned]:
        """Fits the critic by LSTD(λ), and returns Σ (γλ)ᵏ δ_{t+k} up to the segment's or the episode's end."""
        gae_lambda, decay = self.settings(learned)
        inputs, following = (jax.vmap(jax.vmap(self.inputs))(x) for x in (steps.observation, steps.next_observation))
        critic = learned.critic.seeing(inputs, steps.alive, lanes)
        if self.explore:
            novelty = (critic.inputs.standard(following) ** 2).mean(-1, keepdims=True)
            rewards = rewards + jnp.where(blind & ~steps.terminated[..., None], _NOVELTY * novelty, 0)

        # δ is linear in the critic's weights, so one pass gives the traces for the fit and for the advantages.
        discount, features = decay * self.clock.discount, critic.features(inputs)
        slopes = -advantages.differences(0, features, critic.features(following), discount, steps.terminated[..., None])
        factors = jnp.where(steps.ended, 0, discount * gae_lambda)[..., None]
        traces = advantages.to_go(jnp.concatenate([slopes, rewards], -1), factors)
        critic, size = critic.fitted(features, traces, steps.alive, lanes), features.shape[-1]
        ahead = _centred(traces[..., size:] - contract(traces[..., :size], critic.weights), lanes)
        if self.explore:
            ahead = ahead * jax.lax.rsqrt(lanes.mean((ahead[..., 0] ** 2).mean(0)) + 1e-30)
            ahead = ahead.at[..., 0].add(-_ENTROPY * _centred(steps.log_prob, lanes))
        return ahead, Learned(critic, learned.batches + 1)


def _centred(values: Array, lanes: Lanes) -> Array:
    return values - lanes.mean(values.mean(0))


def _constant(memory: Memory, steps: Steps, lanes: Lanes) -> Array:
    first = lanes.combine(jnp.where(lanes.real() & (lanes.index() == 0), steps.reward[0], 0).sum())
    constant = jnp.where(memory.learned.batches == 0, first, memory.constant)
    told_apart = (steps.reward != constant) | (steps.terminated & (constant != 0))
    return jnp.where(lanes.sum(told_apart.sum(0)) > 0, jnp.inf, constant)


def _tallied(
    tally: Tally, so_far: Array, cursor: Cursor, steps: Steps, earned: Array, lanes: Lanes
) -> tuple[Tally, Array, Array]:
    """Returns the new tally, each lane's return so far, and the number of episodes that ended."""
    so_far = jnp.where(steps.time[0, :, None] > 0, so_far, 0)
    last_end = jnp.where(steps.ended, jnp.arange(len(earned))[:, None], -1).max(0)
    ongoing = (jnp.arange(len(earned))[:, None] > last_end)[..., None]
    closed = jnp.where(last_end[:, None] >= 0, so_far, 0) + jnp.where(ongoing, 0, earned).sum(0)
    so_far = jnp.where(last_end[:, None] >= 0, 0, so_far) + jnp.where(ongoing, earned, 0).sum(0)
    finished = lanes.sum(steps.ended.sum(0))

    def latest(total: Array, begun: Array, earlier: Array) -> Array:
        otherwise = jnp.where(tally.settled, earlier, lanes.mean(begun))
        return jnp.where(finished > 0, lanes.sum(total) / jnp.maximum(finished, 1), otherwise)

    length = latest((steps.ended * (steps.time + 1)).sum(0), cursor.time, tally.length)
    return (
        Tally(latest(closed, so_far, tally.returns), length, tally.settled | (finished > 0)),
        so_far,
        finished,
    )


def segments(
    problem: base.BaseProblem,
    length: int,
    *,
    gae_lambda: Schedule = 0.9,
    decay: Schedule = 0.99,
    explore: bool = False,
) -> Any:
    """Returns the same episodes, drawn `length` steps at a time: a batch size now counts lanes.

    Each lane goes on from batch to batch. A learned critic values the state where a segment or a time limit
    cuts an episode short, so the gradient is biased by the critic's error. The history's "reward" is the mean
    return of the episodes that ended last, and "samples" counts episodes.

    Args:
        problem: Made by `episodes`.
        length: Steps of each lane in a batch.
        gae_lambda: As for `with_critic`.
        decay: As for `with_critic`.
        explore: Scale advantages to size 1 and add a slight pull toward entropy; and for as long as every step
            has paid the same, reward unfamiliar observations. The gradient then loses J's scale, so a
            penalty's strength loses its meaning.
    """
    return problem.rebuilt(lambda problem: Segments(problem, length, gae_lambda, decay, explore))
