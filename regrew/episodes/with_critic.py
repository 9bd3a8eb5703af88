"""Whole episodes whose baseline is a learned value function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from regrew.core import checks, keys
from regrew.core.control import select
from regrew.core.moments import root_mean_square
from regrew.core.params import trained
from regrew.core.parts import static
from regrew.core.reports import Report
from regrew.core.types import Array, Key, Params, Scalar, Tree
from regrew.episodes import advantages, bias, live, observations, offsets
from regrew.episodes.critics import Critic, as_critic
from regrew.episodes.moments import Moments
from regrew.episodes.problem import Batch, Episodes, Returns
from regrew.episodes.rollout import Steps
from regrew.problems.base import BaseProblem, traits_of
from regrew.problems.lanes import Lanes
from regrew.problems.surrogate import FRESH

Schedule = Scalar | Callable[[Array], Scalar]
ENTROPY = 0.01  # the bonus's weight, beside advantages of size 1
_FADING = 100  # batches of whole episodes, after which it falls


class Learned(NamedTuple):
    inputs: Moments  # which standardize what the critic sees
    critic: Tree
    batches: Array
    offset: offsets.Offset | None = None
    evidence: bias.Evidence | None = None


class WithCritic(Returns):
    """Whole episodes, with generalized advantage estimates."""

    critic: Critic
    gae_lambda: Schedule | None  # None where the evidence of a bias sets it
    decay: Schedule
    centre: bool = static()
    explore: bool = static()

    @property
    def traits(self) -> dict[str, Any]:
        return {"critic": True}

    def __post_init__(self) -> None:
        for name in ("gae_lambda", "decay"):
            if callable(value := getattr(self, name)):
                self._set(**{name: jax.tree_util.Partial(value)})  # a function that may stand in a pytree
            elif value is not None:
                checks.fraction(name, value)

    def start(self, problem: Episodes, params: Params, lanes: Lanes) -> Tree:
        example, channels = problem.runner.policy.critic_view.example, 1
        inputs = jax.eval_shape(lambda x: self.inputs(problem, x, 0), example).size
        if problem.runner.signals.cost is not None:
            channels += jax.eval_shape(lambda: problem.samples(params, jax.random.key(0), Lanes(1)).cost).size
        offset = offsets.Offset(jnp.zeros(channels)) if self.centre and problem.clock.horizon else None
        evidence = bias.start(params) if self.gae_lambda is None else None
        return Learned(Moments.start((inputs,)), self.critic.start(inputs, channels), jnp.int32(0), offset, evidence)

    def draw(
        self, problem: Episodes, params: Params, memory: Tree, key: Key, lanes: Lanes
    ) -> tuple[Batch, Tree, Report]:
        batch, memory, report = super().draw(problem, params, memory, key, lanes)
        if memory.evidence is None:
            return batch, memory, report
        own, left_out = jnp.split(batch.advantages, 2, -1)

        def missed(params: Params) -> Array:
            return self.surrogate(problem, params, batch._replace(advantages=left_out), FRESH).values[:, 0].sum()

        difference = lanes.combine(trained(jax.grad(missed)(jax.lax.stop_gradient(params))))
        evidence = bias.weighed(memory.evidence, difference)
        return batch._replace(advantages=own), memory._replace(evidence=evidence), report

    def advantages(
        self, problem: Episodes, params: Params, memory: Learned, steps: Steps, key: Key, lanes: Lanes
    ) -> tuple[Array, Tree]:
        """Returns Σ (γλ)ᵏ δ_{t+k} from the critic as it was, which then learns from this batch.

        Where evidence sets λ, further channels hold what λ = 1 would add.
        """

        def inputs_of(observation: Tree, time: Array) -> Array:
            return self.inputs(problem, problem.runner.policy.for_critic(params, observation), time)

        def value(entry: tuple[Tree, Array]) -> Array:
            return self.critic.value(memory.critic, memory.inputs.standard(inputs_of(*entry)))

        gae_lambda, decay = self.settings(memory)
        seen = (steps.observation, jnp.broadcast_to(steps.time, steps.alive.shape))
        values = live.map_steps(value, seen, steps.alive)
        following = jnp.concatenate([values[1:], jnp.zeros_like(values[:1])])  # 0 after an episode's last step
        discount = decay * problem.clock.continuation(steps.time)[..., None]
        last = steps.alive & ~jnp.concatenate([steps.alive[1:], jnp.zeros_like(steps.alive[:1])])
        rewards, offset = self.centred(problem, memory, steps._replace(terminated=last), lanes)
        errors = rewards + discount * following - values
        ahead = advantages.to_go(errors, discount * gae_lambda)
        # Values spread back from an episode's end only as fast as the targets reach, so those reach further.
        fitted = ahead if memory.evidence is None else advantages.to_go(errors, discount * (3 + gae_lambda) / 4)

        lengths = steps.alive.sum(0)
        times = _spread(
            jax.random.fold_in(key, keys.CRITIC), lengths, lanes, self.critic.fitted_steps, problem.clock.longest
        )
        *seen, targets = jax.tree.map(lambda leaf: leaf[times, jnp.arange(lanes.local)], (*seen, fitted + values))
        inputs = jax.vmap(jax.vmap(inputs_of))(*seen)
        weights = jnp.broadcast_to(lengths / len(times), times.shape)
        moments = memory.inputs.updated(inputs, weights, lanes)
        critic = self.critic.fit(memory.critic, moments.standard(inputs), targets, weights, lanes)
        if memory.evidence is not None:
            ahead = jnp.concatenate([ahead, advantages.to_go(errors, discount) - ahead], -1)
        if self.explore:
            ahead = ahead.at[..., 0].add(_entropy_bonus(ahead[..., 0], steps, memory.batches, lanes))
        return ahead, Learned(moments, critic, memory.batches + 1, offset, memory.evidence)

    def centred(
        self, problem: Episodes, learned: Learned, steps: Steps, lanes: Lanes
    ) -> tuple[Array, offsets.Offset | None]:
        """Returns the rewards that the critic sees, and their offset, which the first batch sets."""
        rewards, horizon = problem.rewards(steps), problem.clock.horizon
        if learned.offset is None or horizon is None:
            return rewards, None
        offset = select(learned.batches == 0, offsets.common_offset(rewards, steps, horizon, lanes), learned.offset)
        discount = self.settings(learned)[1] * problem.clock.discount
        left = horizon - 1 - steps.time
        if problem.traits.segmented:  # whose critic plans past the time limit
            left = jnp.where((left > 0) & (discount < 1), 2**30, left)
        return offsets.removed(offset, rewards, steps, left, discount), offset

    def settings(self, learned: Learned) -> list[Any]:
        """Returns this batch's λ and decay."""
        gae_lambda = self.gae_lambda if learned.evidence is None else bias.gae_lambda(learned.evidence, learned.batches)
        return [value(learned.batches) if callable(value) else value for value in (gae_lambda, self.decay)]

    def inputs(self, problem: Episodes, observation: Tree, time: Any = None) -> Array:
        inputs = observations.flat(problem.runner.policy.critic_view.encode(observation))
        return inputs if problem.traits.segmented or problem.clock.horizon is None else jnp.append(inputs, time)


def _entropy_bonus(ahead: Array, steps: Steps, batches: Array, lanes: Lanes) -> Array:
    """Noise drives a policy to certainty, where it stops learning. This holds it back, and fades as 1/√t."""
    taken = lanes.sum(steps.alive.sum(0))
    size = root_mean_square(jnp.where(steps.alive, ahead, 0), lambda values: lanes.sum(values.sum(0)) / taken)
    return jnp.where(steps.alive, -ENTROPY * size * steps.log_prob, 0) / jnp.sqrt(1 + batches / _FADING)


def _spread(key: Key, lengths: Array, lanes: Lanes, count: int, longest: int) -> Array:
    """Returns (rows, lanes) times, about `count` in all, evenly spaced along each episode."""
    rows = min(-(-count // lanes.size), longest)
    offsets = jax.vmap(jax.random.uniform)(lanes.keys(key))
    return jnp.minimum(((jnp.arange(rows)[:, None] + offsets) * (lengths / rows)).astype(int), lengths - 1)


def with_critic(
    problem: BaseProblem,
    *,
    gae_lambda: Schedule | Literal["auto"] = 1.0,
    decay: Schedule = 1.0,
    critic: Any = None,
    centre: bool = False,
    explore: bool = False,
) -> Any:
    """Returns the same episodes with a learned value function as their baseline.

    The critic has seen earlier batches only, so by default the gradient stays unbiased. Both options trade
    bias for variance, and may be schedules of the number of batches drawn.

    Args:
        problem: Made by `episodes`.
        gae_lambda: λ of generalized advantage estimation: below 1, the critic stands in for distant rewards.
            With "auto" it falls from 1 to 0.6 as the critic learns, and comes four times closer to 1 whenever the
            batches show a bias from it.
        decay: A further discount on the credit that an action gets for each later reward.
        critic: A linen or nnx module that gives features of the standardized observation, as one vector that ends
            with the time; or an `rg.extend.Critic`. By default the features are random, and need no training.
        centre: If the first batch's rewards share a constant that dwarfs their differences, let the critic learn
            only the rest. It adds no bias, and needs a time limit.
        explore: Add a bonus for entropy, of a hundredth of the advantages' size. It fades, and so does its bias.

    Returns:
        A problem for any estimator that uses the score function.

    >>> import flax.linen as nn, regrew as rg
    >>> problem = rg.with_critic(rg.episodes("CartPole-v1"), critic=nn.Sequential([nn.Dense(64), nn.relu]))
    >>> method = rg.score_function(problem, 16)
    """
    traits_of(problem)
    if isinstance(gae_lambda, str):
        checks.one_of("gae_lambda", gae_lambda, ("auto",))
    own = None if isinstance(gae_lambda, str) else gae_lambda
    return problem.replace(credit=WithCritic(as_critic(critic), own, decay, centre, explore))
