"""Long episodes, learned from in segments of a fixed length."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from regrew.core import checks
from regrew.core.moments import centre, root_mean_square, unit
from regrew.core.parts import static
from regrew.core.reports import Report
from regrew.core.types import Array, Key, Params
from regrew.episodes import tally as tallies
from regrew.episodes.critics import Stretch, as_critic
from regrew.episodes.problem import Batch, Episodes
from regrew.episodes.rollout import Steps
from regrew.episodes.with_critic import ENTROPY, Learned, Schedule, WithCritic
from regrew.problems import base
from regrew.problems.lanes import Lanes

_NOVELTY = 0.001  # of the constant reward, so that the critic soon forgets it
_LEAST_REWARD = 1e-25  # stands for a constant of 0, which says nothing of the units


class Memory(NamedTuple):
    learned: Learned
    lanes: base.PerLane  # each lane's cursor, and its episode's return so far
    tally: tallies.Tally
    constant: Array  # the one reward ever seen, or infinity once anything has told two steps apart


class Segments(WithCritic):
    """Stretches of `length` steps, whose lanes go on from batch to batch."""

    length: int = static()

    @property
    def traits(self) -> dict[str, Any]:
        return {"critic": True, "segmented": True, "rooms": ()}

    def lanes(self, problem: Episodes, size: int) -> Lanes:
        return tallies.endless_lanes(problem, size)

    def start(self, problem: Episodes, params: Params, lanes: Lanes) -> Memory:
        cursor, step = problem.runner.idle(params, lanes.local)
        tally, so_far = tallies.start(problem, step)
        return Memory(super().start(problem, params, lanes), base.PerLane((cursor, so_far)), tally, jnp.zeros(()))

    def draw(
        self, problem: Episodes, params: Params, memory: Memory, key: Key, lanes: Lanes
    ) -> tuple[Batch, Memory, Report]:
        cursor, so_far = memory.lanes.rows
        cursor, steps = jax.lax.stop_gradient(problem.runner.segment(params, cursor, lanes.keys(key), self.length))
        tally, so_far, report = tallies.updated(problem, params, memory.tally, so_far, cursor, steps, lanes)
        constant = _constant(memory, steps, lanes) if self.explore else memory.constant
        ahead, learned = self._bootstrapped(problem, params, memory.learned, steps, constant, lanes)

        # A segment stands for this much of an episode, which puts the gradient on J's scale.
        weight = problem.clock.weight(steps.time) * ((1 if self.explore else tally.length) / self.length)
        returns = jnp.broadcast_to(tally.returns[: ahead.shape[-1]], ahead.shape[1:])
        decisions = steps.observation, steps.action, steps.log_prob
        batch = Batch(lanes, *decisions, None, weight, weight[..., None] * ahead, returns, jnp.float32(self.length))
        return batch, Memory(learned, base.PerLane((cursor, so_far)), tally, constant), report

    def slice(self, problem: Episodes, batch: Batch, index: Array, parts: int) -> Batch:
        if self.length % parts:
            raise ValueError(f"minibatches must divide the segments' length, {self.length}; got {parts}")
        steps = batch._replace(returns=None, decisions=None)
        part = jax.tree.map(lambda leaf: leaf.reshape(-1, parts, *leaf.shape[1:])[:, index], steps)
        part = part._replace(weight=part.weight * parts, advantages=part.advantages * parts)
        return part._replace(returns=batch.returns, decisions=batch.decisions / parts)

    def _bootstrapped(
        self, problem: Episodes, params: Params, learned: Learned, steps: Steps, constant: Array, lanes: Lanes
    ) -> tuple[Array, Learned]:
        """Fits the critic, and returns Σ (γλ)ᵏ δ_{t+k} up to the segment's or the episode's end."""
        (gae_lambda, decay), (rewards, offset) = self.settings(learned), self.centred(problem, learned, steps, lanes)
        flat = jax.vmap(jax.vmap(lambda x: self.inputs(problem, problem.runner.policy.for_critic(params, x))))
        inputs, following = flat(steps.observation), flat(steps.next_observation)
        moments = learned.inputs.updated(inputs, steps.alive, lanes)
        inputs, following = moments.standard(inputs), moments.standard(following)
        if self.explore:
            size = jnp.maximum(jnp.abs(constant - (0 if offset is None else offset.values[0])), _LEAST_REWARD)
            novelty = _NOVELTY * size * (following**2).mean(-1, keepdims=True)
            rewards = rewards + jnp.where(jnp.isfinite(constant) & ~steps.terminated[..., None], novelty, 0)
        stretch = Stretch(inputs, following, rewards, steps.terminated, steps.ended)
        ahead, critic = self.critic.bootstrap(
            learned.critic, stretch, decay * problem.clock.discount, gae_lambda, lanes
        )
        ahead = _centred(ahead, lanes)
        if self.explore:
            ahead = ahead / unit(root_mean_square(ahead[..., 0], lambda values: lanes.mean(values.mean(0))))
            ahead = ahead.at[..., 0].add(-ENTROPY * _centred(steps.log_prob, lanes))
        return ahead, Learned(moments, critic, learned.batches + 1, offset)


def _centred(values: Array, lanes: Lanes) -> Array:
    return values - centre(values, lambda values: lanes.mean(values.mean(0)))


def _constant(memory: Memory, steps: Steps, lanes: Lanes) -> Array:
    first = lanes.combine(jnp.where(lanes.real() & (lanes.index() == 0), steps.reward[0], 0).sum())
    constant = jnp.where(memory.learned.batches == 0, first, memory.constant)
    told_apart = (steps.reward != constant) | (steps.terminated & (constant != 0))
    return jnp.where(lanes.sum(told_apart.sum(0)) > 0, jnp.inf, constant)


def segments(
    problem: base.BaseProblem,
    length: int,
    *,
    gae_lambda: Schedule = 0.9,
    decay: Schedule = 0.99,
    explore: bool = False,
    critic: Any = None,
    centre: bool = False,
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
        critic: As for `with_critic`.
        centre: As for `with_critic`.

    Returns:
        A problem for `score_function`, `reuse` or `auto`.

    >>> import optax, regrew as rg
    >>> method = rg.reuse(rg.segments(rg.episodes("CartPole-v1"), 32), 8, optax.adam(1e-3), clip=0.2)
    """
    base.traits_of(problem)
    checks.fraction("gae_lambda", 0 if callable(gae_lambda) else gae_lambda)
    return problem.replace(
        credit=Segments(as_critic(critic), gae_lambda, decay, centre, explore, checks.count("length", length))
    )
