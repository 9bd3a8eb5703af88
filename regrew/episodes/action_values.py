"""A learned critic of actions, Q(s, a), and the way in which it would have a policy move."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from regrew import distributions, spaces
from regrew.core.devices import contract
from regrew.core.parts import Part, static
from regrew.core.types import Array, Key, Tree
from regrew.episodes import actions, exploration, networks
from regrew.episodes.policy import Policy

_INERTIA = 1.0  # τ, over the spread of Q among the actions that the policy takes


class Weights(NamedTuple):
    network: Tree
    head: Array  # (features + 1, 2, terms, channels)


class Situation(NamedTuple):
    """What a critic knows of a batch of states."""

    observation: Tree  # standardized
    ending: Array  # γ to the power of the steps left, so 0 while the time limit is far


class ActionValues(Part):
    """A network's features, under a linear head that is also linear in `ending`.

    Values are (samples, channels), for the reward and then each cost. Distributions are batches.
    """

    network: networks.Network = static()
    space: Any = static()
    unit: Array | None  # of continuous actions

    @abc.abstractmethod
    def init(self, key: Key, observation: Tree, channels: int) -> Tree:
        """The head starts at zero, so that nothing is preferred before any reward has come."""

    @abc.abstractmethod
    def noise(self, key: Key, shape: tuple[int, ...]) -> Array | None:
        """Returns what `of_policy` needs for this many states."""

    @abc.abstractmethod
    def of_actions(self, weights: Tree, state: Situation, action: Array) -> tuple[Array, Array | None]:
        """Returns Q, maybe after an axis of critics; and what each option adds to it, (samples, options, channels)."""

    @abc.abstractmethod
    def of_policy(self, weights: Tree, state: Situation, distribution: Any, noise: Any) -> Array:
        """Returns an estimate of the mean of Q over the policy's actions."""

    def _first(self, key: Key, inputs: tuple[Tree, ...], terms: int, channels: int) -> Weights:
        weights, features = networks.first_features(self.network, key, *inputs)
        return Weights(weights, jnp.zeros((features + 1, 2, terms, channels)))

    def _terms(self, weights: Weights, state: Situation, *action: Array) -> Array:
        features = jax.vmap(lambda *inputs: self.network.apply(weights.network, {}, *inputs).ravel())
        both = contract(features(state.observation, *action), weights.head[:-1]) + weights.head[-1]
        return both[:, 0] + state.ending[:, None, None] * both[:, 1]


class OfAmounts(ActionValues):
    """For continuous actions, which the network takes. The policy climbs its derivative.

    A climber seeks out a critic's errors. So there are two critics, and their targets take the lesser reward and
    the mean costs. The policy climbs their mean, since the worse would keep it from all that it has not tried.
    """

    def init(self, key: Key, observation: Tree, channels: int) -> list[Weights]:
        inputs = observation, jnp.zeros(actions.outputs(self.space))
        return [self._first(key, inputs, 1, channels) for key in jax.random.split(key)]

    def noise(self, key: Key, shape: tuple[int, ...]) -> Array:
        return jax.random.normal(key, (*shape, *self.space.shape))

    def of_actions(self, weights: list[Weights], state: Situation, action: Array) -> tuple[Array, None]:
        standard = ((action - self.space.centre) / self.unit).reshape(len(action), -1).astype(float)
        # One at a time, since XLA's batched products are the slower on a CPU.
        return jnp.stack([self._terms(own, state, standard)[:, 0] for own in weights]), None

    def of_policy(self, weights: list[Weights], state: Situation, distribution: Any, noise: Array) -> Array:
        """Costs are averaged: overstating them too can make ending an episode seem better than any step."""
        values = self._of_sample(weights, state, distribution, noise)
        return values.mean(0).at[:, 0].set(values.min(0)[:, 0])

    def climbed(self, weights: list[Weights], state: Situation, distribution: Any, noise: Array, bonus: Array) -> Array:
        """Returns the policy's values, with a `bonus` for its spread."""
        assert self.unit is not None
        spread = jax.vmap(exploration.spread_bonus, (0, None))(distribution, self.unit)
        return self._of_sample(weights, state, distribution, noise).mean(0).at[:, 0].add(bonus * spread)

    def _of_sample(self, weights: list[Weights], state: Situation, distribution: Any, noise: Array) -> Array:
        rounded = isinstance(distribution, distributions.RoundedNormal)  # whose rounding has no derivative
        kind = distributions.ClippedNormal if rounded else type(distribution)
        return self.of_actions(weights, state, kind.from_noise(distribution, noise))[0]


class OfChoices(ActionValues):
    """For discrete actions: the head has a term for the state, and terms for the options that are taken."""

    def init(self, key: Key, observation: Tree, channels: int) -> Weights:
        return self._first(key, (observation,), len(self._basis()) + 1, channels)

    def noise(self, key: Key, shape: tuple[int, ...]) -> None:
        return None

    def of_actions(self, weights: Weights, state: Situation, action: Array) -> tuple[Array, Array]:
        if not isinstance(self.space, spaces.MultiBinary):
            action = self._end_to_end(jax.nn.one_hot(action - self.space.start, max(actions.choice_sizes(self.space))))
        return self._weighed(weights, state, action.reshape(len(action), -1).astype(float))

    def of_policy(self, weights: Weights, state: Situation, distribution: Any, noise: None) -> Array:
        if isinstance(distribution, distributions.Bits):
            return self._weighed(weights, state, jax.nn.sigmoid(distribution.logits).reshape(len(state.ending), -1))[0]
        return self._weighed(weights, state, self._end_to_end(jnp.exp(distribution.log_probs)))[0]

    def matched(self, policy: Any, valued: Any, bonus: Array, mean: Callable[[Array], Array]) -> Array:
        """Returns the policy's cross-entropy with a step of mirror descent from it, negated and in Q's unit.

        The step is to π^τ·exp(Q), to the power 1 / (τ + bonus). It rests at softmax(Q / bonus), which maximizes Q
        with a `bonus` for entropy. Steps add up, so the critic's noise averages out; and unlike the gradient of the
        mean of Q, one keeps its slope where the policy has all but given up an action.

        Args:
            policy: Its distributions.
            valued: The same kind of distributions, with Q for logits.
            bonus: See above.
            mean: Averages one value for each state over the whole batch.
        """
        bits, held = isinstance(policy, distributions.Bits), jax.lax.stop_gradient(policy)

        def log_probs(distribution: Any) -> Array:
            """(samples, choices, options)"""
            table = (
                jax.nn.log_sigmoid(distribution.logits[..., None] * np.array([-1, 1]))
                if bits
                else distribution.log_probs
            )
            return table.reshape(len(table), -1, table.shape[-1])

        allowed = jnp.isfinite(log_probs(held))
        old, values = (jnp.where(allowed, log_probs(one), 0) for one in (held, valued))
        chances = jnp.exp(old) * allowed
        centred = values - (chances * values).sum(-1, keepdims=True)
        step = _INERTIA * jnp.sqrt(mean((chances * centred**2).sum(-1).mean(1)))
        target = jax.nn.softmax((values + step * old) / (step + bonus), where=allowed)
        return (step + bonus) * (target * jnp.where(allowed, log_probs(policy), 0)).sum((1, 2))

    def _weighed(self, weights: Weights, state: Situation, shares: Array) -> tuple[Array, Array]:
        terms = self._terms(weights, state)
        options = jnp.einsum("stc,to->soc", terms[:, 1:], self._basis(), precision="highest")
        return terms[:, 0] + (shares[..., None] * options).sum(1), options

    def _basis(self) -> np.ndarray:
        """Returns (terms, options): each option alone, and then the smooth shapes of long choices."""
        options, sizes = actions.outputs(self.space), actions.choice_sizes(self.space)
        shapes = actions.smooth_shapes(sizes) if sizes else np.zeros((0, options))
        shapes = shapes / np.maximum(np.abs(shapes).max(1, keepdims=True), 1)
        return np.concatenate([np.eye(options), shapes], dtype=np.float32)

    def _end_to_end(self, table: Array) -> Array:
        """Drops the padding of the shorter choices."""
        sizes, table = np.array(actions.choice_sizes(self.space)), table.reshape(len(table), -1)
        return table if len(set(sizes)) == 1 else table[:, np.flatnonzero(np.arange(sizes.max()) < sizes[:, None])]


def for_policy(policy: Policy, module: Any) -> OfAmounts | OfChoices:
    """Returns the critic with these features, or with ours if `module` is None."""
    gated = policy.critic_view.states is None and not policy.critic_view.has_images
    network, space = networks.pure(module or networks.default_critic(gated)), policy.actions
    if not isinstance(space, spaces.Box):
        return OfChoices(network, space, None)
    return OfAmounts(
        network, space, jnp.where(np.isfinite(space.high - space.low), space.scale, jnp.exp(policy.log_std))
    )
