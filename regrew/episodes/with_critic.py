"""Whole episodes whose baseline is a learned value function."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from regrew.core import checks, keys
from regrew.core.control import select
from regrew.core.parts import static
from regrew.core.types import Array, Key, Params, Scalar, Tree
from regrew.episodes import advantages, live, networks, offsets
from regrew.episodes.critics import Critic, Linear
from regrew.episodes.moments import Moments
from regrew.episodes.problem import Episodes, Returns
from regrew.episodes.rollout import Steps
from regrew.problems.base import BaseProblem, traits_of
from regrew.problems.lanes import Lanes

Schedule = Scalar | Callable[[Array], Scalar]
_FITTED_STEPS = 512  # of each batch


class Learned(NamedTuple):
    inputs: Moments  # which standardize what the critic sees
    critic: Tree
    batches: Array
    offset: offsets.Offset | None = None


class WithCritic(Returns):
    """Whole episodes, with generalized advantage estimates."""

    critic: Critic
    gae_lambda: Schedule
    decay: Schedule
    centre: bool = static()
    traits: ClassVar = {"critic": True}

    def __post_init__(self) -> None:
        if not isinstance(self.critic, Critic):
            raise TypeError(f"critic must be an rg.extend.Critic; got {self.critic!r}")
        for name in ("gae_lambda", "decay"):
            if callable(value := getattr(self, name)):
                self._set(**{name: jax.tree_util.Partial(value)})  # a function that may stand in a pytree
            else:
                checks.fraction(name, value)

    def start(self, problem: Episodes, params: Params, lanes: Lanes) -> Tree:
        inputs, channels = jax.eval_shape(lambda x: self.inputs(problem, x, 0), problem.env.example()).size, 1
        if problem.runner.cost is not None:
            channels += jax.eval_shape(lambda: problem.samples(params, jax.random.key(0), Lanes(1)).cost).size
        offset = offsets.Offset(jnp.zeros(channels)) if self.centre and problem.clock.horizon else None
        return Learned(Moments.start((inputs,)), self.critic.start(inputs, channels), jnp.int32(0), offset)

    def advantages(
        self, problem: Episodes, memory: Learned, steps: Steps, key: Key, lanes: Lanes
    ) -> tuple[Array, Tree]:
        """Returns Σ (γλ)ᵏ δ_{t+k} from the critic as it was, which then learns from this batch."""

        def value(entry: tuple[Tree, Array]) -> Array:
            return self.critic.value(memory.critic, memory.inputs.standard(self.inputs(problem, *entry)))

        gae_lambda, decay = self.settings(memory)
        seen = (steps.observation, jnp.broadcast_to(steps.time, steps.alive.shape))
        values = live.map_steps(value, seen, steps.alive)
        following = jnp.concatenate([values[1:], jnp.zeros_like(values[:1])])  # 0 after an episode's last step
        discount = decay * problem.clock.continuation(steps.time)[..., None]
        last = steps.alive & ~jnp.concatenate([steps.alive[1:], jnp.zeros_like(steps.alive[:1])])
        rewards, offset = self.centred(problem, memory, steps._replace(terminated=last), lanes)
        ahead = advantages.to_go(rewards + discount * following - values, discount * gae_lambda)

        lengths = steps.alive.sum(0)
        times = _spread(jax.random.fold_in(key, keys.CRITIC), lengths, lanes, problem.clock.longest)
        *seen, targets = jax.tree.map(lambda leaf: leaf[times, jnp.arange(lanes.local)], (*seen, ahead + values))
        inputs = jax.vmap(jax.vmap(lambda *entry: self.inputs(problem, *entry)))(*seen)
        weights = jnp.broadcast_to(lengths / len(times), times.shape)
        moments = memory.inputs.updated(inputs, weights, lanes)
        critic = self.critic.fit(memory.critic, moments.standard(inputs), targets, weights, lanes)
        return ahead, Learned(moments, critic, memory.batches + 1, offset)

    def centred(
        self, problem: Episodes, learned: Learned, steps: Steps, lanes: Lanes
    ) -> tuple[Array, offsets.Offset | None]:
        """Returns the rewards that the critic sees, and their offset, which the first batch sets."""
        rewards, horizon = problem.rewards(steps), problem.clock.horizon
        if learned.offset is None or horizon is None:
            return rewards, None
        offset = select(learned.batches == 0, offsets.measured(rewards, steps, horizon, lanes), learned.offset)
        discount = self.settings(learned)[1] * problem.clock.discount
        left = horizon - 1 - steps.time
        if problem.traits.segmented:  # whose critic plans past the time limit
            left = jnp.where((left > 0) & (discount < 1), 2**30, left)
        return offsets.removed(offset, rewards, steps, left, discount), offset

    def settings(self, learned: Learned) -> list[Any]:
        """Returns this batch's λ and decay."""
        return [value(learned.batches) if callable(value) else value for value in (self.gae_lambda, self.decay)]

    def inputs(self, problem: Episodes, observation: Tree, time: Any = None) -> Array:
        inputs = networks.flat(problem.runner.policy.encode(observation))
        return inputs if problem.traits.segmented or problem.clock.horizon is None else jnp.append(inputs, time)


def _spread(key: Key, lengths: Array, lanes: Lanes, longest: int) -> Array:
    """Returns (rows, lanes) times, evenly spaced along each episode."""
    rows = min(-(-_FITTED_STEPS // lanes.size), longest)
    offsets = jax.vmap(jax.random.uniform)(lanes.keys(key))
    return jnp.minimum(((jnp.arange(rows)[:, None] + offsets) * (lengths / rows)).astype(int), lengths - 1)


def with_critic(
    problem: BaseProblem,
    *,
    gae_lambda: Schedule = 1.0,
    decay: Schedule = 1.0,
    critic: Critic | None = None,
    centre: bool = False,
) -> Any:
    """Returns the same episodes with a learned value function as their baseline.

    The critic has seen earlier batches only, so by default the gradient stays unbiased. Both options trade
    bias for variance, and may be schedules of the number of batches drawn.

    Args:
        problem: Made by `episodes`.
        gae_lambda: λ of generalized advantage estimation: below 1, the critic stands in for distant rewards.
        decay: A further discount on the credit that an action gets for each later reward.
        critic: An `rg.extend.Critic`; by default one that is linear in random features.
        centre: If the first batch's rewards share a constant that dwarfs their differences, let the critic learn
            only the rest. It adds no bias, and needs a time limit.
    """
    traits_of(problem)
    return problem.replace(credit=WithCritic(critic or Linear(), gae_lambda, decay, centre))
