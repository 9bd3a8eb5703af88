"""Whole episodes whose baseline is a learned value function."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from regrew.core import checks
from regrew.core.types import Array, Key, Params, Scalar, Tree
from regrew.episodes import advantages, live, networks
from regrew.episodes.critic import Critic
from regrew.episodes.problem import Episodes
from regrew.episodes.rollout import Steps
from regrew.problems.base import BaseProblem
from regrew.problems.lanes import Lanes

Schedule = Scalar | Callable[[Array], Scalar]
_FITTED_STEPS = 512  # of each batch
_CRITIC_KEY = 2**30 + 8  # clear of the lanes' indices


class Learned(NamedTuple):
    critic: Critic
    batches: Array


class WithCritic(Episodes):
    """Made by `with_critic`."""

    def __init__(self, problem: Episodes, gae_lambda: Schedule, decay: Schedule) -> None:
        if not isinstance(problem, Episodes):
            raise TypeError(f"a critic needs a problem made by rg.episodes; got {type(problem).__name__}")
        super().__init__(problem.runner, problem.entropy)
        self.schedules = {"gae_lambda": gae_lambda, "decay": decay}
        for name, value in self.schedules.items():
            if not callable(value):
                checks.fraction(name, value)

    def start(self, params: Params, lanes: Lanes) -> Tree:
        inputs, channels = jax.eval_shape(self.inputs, self.env.example(), 0).size, 1
        if self.runner.cost is not None:
            channels += jax.eval_shape(lambda: self.samples(params, jax.random.key(0), Lanes(1)).cost).size
        return Learned(Critic.start(inputs, channels), jnp.int32(0))

    def advantages(self, memory: Learned, steps: Steps, rewards: Array, key: Key, lanes: Lanes) -> tuple[Array, Tree]:
        """Returns Σ (γλ)ᵏ δ_{t+k} from the critic as it was, which then learns from this batch."""
        critic, (gae_lambda, decay) = memory.critic, self.settings(memory)
        seen = (steps.observation, jnp.broadcast_to(steps.time, steps.alive.shape))
        values = live.map_steps(lambda entry: critic.value(self.inputs(*entry)), seen, steps.alive)
        following = jnp.concatenate([values[1:], jnp.zeros_like(values[:1])])  # 0 after an episode's last step
        discount = decay * self.clock.continuation(steps.time)[..., None]
        ahead = advantages.to_go(rewards + discount * following - values, discount * gae_lambda)

        lengths = steps.alive.sum(0)
        times = self._spread(jax.random.fold_in(key, _CRITIC_KEY), lengths, lanes)
        *seen, targets = jax.tree.map(lambda leaf: leaf[times, jnp.arange(lanes.local)], (*seen, ahead + values))
        inputs, weights = (
            jax.vmap(jax.vmap(self.inputs))(*seen),
            jnp.broadcast_to(lengths / len(times), times.shape),
        )
        critic = critic.seeing(inputs, weights, lanes)
        features = critic.features(inputs)
        critic = critic.fitted(features, jnp.concatenate([features, targets], -1), weights, lanes)
        return advantages.less_the_others(ahead, steps.alive[..., None], lanes), Learned(critic, memory.batches + 1)

    def settings(self, learned: Learned) -> list[Any]:
        """Returns this batch's λ and decay."""
        return [value(learned.batches) if callable(value) else value for value in self.schedules.values()]

    def inputs(self, observation: Tree, time: Array | None) -> Array:
        inputs = networks.flat(self.runner.policy.encode(observation))
        return inputs if time is None or self.clock.horizon is None else jnp.append(inputs, time)

    def _spread(self, key: Key, lengths: Array, lanes: Lanes) -> Array:
        """Returns (rows, lanes) times, evenly spaced along each episode."""
        rows = min(-(-_FITTED_STEPS // lanes.size), self.clock.longest)
        offsets = jax.vmap(jax.random.uniform)(lanes.keys(key))
        return jnp.minimum(((jnp.arange(rows)[:, None] + offsets) * (lengths / rows)).astype(int), lengths - 1)


def with_critic(problem: BaseProblem, *, gae_lambda: Schedule = 1.0, decay: Schedule = 1.0) -> Any:
    """Returns the same episodes with a learned value function as their baseline.

    The critic has seen earlier batches only, so by default the gradient stays unbiased. Both options trade
    bias for variance, and may be schedules of the number of batches drawn.

    Args:
        problem: Made by `episodes`.
        gae_lambda: λ of generalized advantage estimation: below 1, the critic stands in for distant rewards.
        decay: A further discount on the credit that an action gets for each later reward.
    """
    return problem.rebuilt(lambda problem: WithCritic(problem, gae_lambda, decay))
