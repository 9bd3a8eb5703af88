"""Episodes learned from by replay: a critic of actions is fitted to stored steps, and the policy climbs it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from regrew.core import checks, keys, moments
from regrew.core.arrays import bytes_of
from regrew.core.control import Scratch, select, zeros_of
from regrew.core.parts import static
from regrew.core.reports import Report
from regrew.core.types import Array, Key, Params, Scalar, Tree
from regrew.episodes import action_values, buffer, exploration, foresight, offsets
from regrew.episodes import tally as tallies
from regrew.episodes.action_values import OfAmounts, OfChoices, Situation
from regrew.episodes.problem import Episodes, Returns, episodes_in
from regrew.episodes.rollout import Steps
from regrew.problems import base, surrogate
from regrew.problems.lanes import Lanes

_REACH = 4  # steps of real rewards in a target
_FOLLOWING = 0.1  # how fast the target critic follows the critic, for each update
_SETTLING = 100_000  # steps, after which the rates fall
_UPDATES, _MINIBATCH = 32, 256  # for a batch of up to that many steps
_IMAGE_UPDATES, _IMAGE_MINIBATCH = 4, 128  # since each costs several times as much
_RECENCY = 3  # of observations in their statistics. A first policy may visit states far larger than any later one
_UNPRICED = 0.01  # the weight, in the critic's loss, of a cost that is free
_MOST_STEPS = 2**19  # that are kept. With half as many, a hopper forgot how it falls


class CriticState(NamedTuple):
    """Each is one vector, so that an update is a few kernels, and not a few for each array."""

    weights: Array
    target: Array
    optimizer: Tree


class Lane(NamedTuple):
    cursor: Tree
    totals: Tree  # of its episode so far
    stored: Scratch  # its ring of steps


class Memory(NamedTuple):
    lanes: base.PerLane  # of a `Lane`
    tally: tallies.Tally
    critic: CriticState
    observations: Tree  # the statistics that standardize what the critic sees
    offset: offsets.Offset
    size: Array  # the root mean square of each channel's rewards, which is the critic's unit
    log_weight: Array  # of the bonus for exploring
    segments: Array
    informed: Array  # the steps taken since rewards first differed
    foresight: foresight.Foresight | None  # None where the decay is fixed


class Visits(NamedTuple):
    """Stored states on which to improve the policy, (count, lanes, ...)."""

    observation: Tree
    time: Array
    noise: Any  # for continuous actions
    options: Any  # for choices: what each adds to Q


class Batch(NamedTuple):
    lanes: Lanes
    visits: Visits
    critic: Tree
    observations: Tree
    scale: Array  # (channels,) from the critic's mean value to J
    bonus: Array
    decay: Scalar
    returns: Array


class Replay(Returns):
    """See `replay` for the fields."""

    critic: OfAmounts | OfChoices
    decay: Scalar | None
    length: int = static()
    updates: int = static()
    minibatch: int | None = static()
    memory: int = static()
    prices: Array | None = None

    @property
    def traits(self) -> dict[str, Any]:
        return {"critic": True, "segmented": True, "rooms": (), "replays": self.updates}

    def lanes(self, problem: Episodes, size: int) -> Lanes:
        return tallies.endless_lanes(problem, size)

    def at_prices(self, prices: Array) -> Self:
        return dataclasses.replace(self, prices=prices)

    def start(self, problem: Episodes, params: Params, lanes: Lanes) -> Memory:
        cursor, step = problem.runner.idle(params, lanes.local)
        tally, so_far = tallies.start(problem, step)
        row, view = self._rows(problem, step, problem.rewards(step)), problem.runner.policy.critic_view
        segments = min(self.memory * lanes.local // bytes_of(row), _MOST_STEPS) // (lanes.size * self.length)
        if segments < 1:
            needed = bytes_of(row) // lanes.local * lanes.size * self.length
            raise ValueError(f"one batch takes {needed:,} bytes, and memory is {self.memory:,}; raise it")
        channels = row.rewards.shape[-1]
        weights = ravel_pytree(self._first_critic(problem, channels))[0]
        critic = CriticState(weights, weights.copy(), optax.scale_by_adam().init(weights))
        own = base.PerLane(Lane(cursor, so_far, Scratch(buffer.empty(row, segments * self.length))))
        offset, size = offsets.Offset(jnp.zeros(channels)), jnp.zeros(channels)
        log_weight = exploration.first_log_weight()
        long = (problem.clock.horizon or 0) >= foresight.SHORTEST_HORIZON
        lengthens = long and self.decay is None and isinstance(self.critic, OfAmounts)
        counts, ahead = (jnp.int32(0), jnp.zeros(())), foresight.start() if lengthens else None
        return Memory(own, tally, critic, view.first_statistics(), offset, size, log_weight, *counts, ahead)

    def draw(
        self, problem: Episodes, params: Params, memory: Memory, key: Key, lanes: Lanes
    ) -> tuple[Batch, Memory, Report]:
        params, unit = jax.lax.stop_gradient(params), self.critic.unit
        memory, report = self._collected(problem, params, memory, key, lanes)
        unravel = ravel_pytree(zeros_of(lambda: self._first_critic(problem, len(memory.size))))[1]
        critic, visits = self._fitted(problem, params, memory, unravel, jax.random.fold_in(key, keys.CRITIC), lanes)

        first = jax.tree.map(lambda leaf: leaf[: len(leaf) // self.updates], visits.observation)
        shortfall = _each(lambda x: exploration.shortfall(_policy(problem, params, x), unit, memory.informed))(first)
        log_weight, bonus = exploration.steered(memory.log_weight, lanes.mean(shortfall.mean(0)))

        # J's gradient is the sum over an episode's steps of the critic's. It is 0 until the critic is ready.
        steps = jnp.minimum(memory.tally.length, 1 / (1 - problem.clock.discount + 1e-9))
        patience = exploration.patience(exploration.gentleness(unit, memory.tally.ends_before(problem.clock.certain)))
        ready = memory.size.any() & (memory.segments > patience / (lanes.size * self.length))
        scale = steps * moments.unit(memory.size) * ready
        weights = unravel(critic.weights)
        decay, returns = self._decay(problem, memory), memory.tally.returns[: len(scale)]
        batch = Batch(lanes, visits, weights, memory.observations, scale, bonus, decay, returns)
        return batch, memory._replace(critic=critic, log_weight=log_weight), report

    def surrogate(
        self, problem: Episodes, params: Params, batch: Batch, weighting: surrogate.Weighting
    ) -> surrogate.Terms:
        """Its slope is the critic's at `params`, and its value is the mean of the latest episodes."""
        visits, critic = _rows(batch.visits), self.critic
        distribution = jax.vmap(functools.partial(_policy, problem, params))(visits.observation)
        if isinstance(critic, OfAmounts):
            state = _situation(problem, params, batch.observations, batch.decay, visits.observation, visits.time)
            slopes = batch.scale * critic.climbed(batch.critic, state, distribution, visits.noise, batch.bonus)
        else:  # the softmax is of the reward less the charges for costs, so all of the slope is the reward's
            worth = _worth(weighting.prices, batch.scale)
            options = (visits.options * worth).sum(-1)
            valued, shape = (
                jax.vmap(problem.runner.policy.choices)(visits.observation, options),
                batch.visits.time.shape,
            )
            slope = critic.matched(
                distribution, valued, batch.bonus, lambda x: batch.lanes.mean(x.reshape(shape).mean(0))
            )
            slopes = jnp.zeros((len(slope), len(worth))).at[:, 0].set(batch.scale[0] * slope)
        slopes = slopes.reshape(*batch.visits.time.shape, -1).mean(0)
        return surrogate.terms(batch.lanes, batch.returns + surrogate.zero_with_slope(slopes))

    def slice(self, problem: Episodes, batch: Batch, index: Array, parts: int) -> Batch:
        if (count := len(batch.visits.time)) % parts:
            raise ValueError(f"minibatches must divide the {count} states that each lane replays; got {parts}")
        visits = jax.tree.map(lambda leaf: leaf.reshape(parts, -1, *leaf.shape[1:])[index], batch.visits)
        return batch._replace(visits=visits)

    def _collected(
        self, problem: Episodes, params: Params, memory: Memory, key: Key, lanes: Lanes
    ) -> tuple[Memory, Report]:
        """Takes a segment's steps, and stores them."""
        (cursor, totals, ring), horizon = memory.lanes.rows, problem.clock.horizon
        informed = memory.informed + (memory.segments == 0)  # until a batch shows that rewards do not differ
        hold_key, ends_early = jax.random.fold_in(key, keys.HOLD), memory.tally.ends_before(problem.clock.certain)
        noise = exploration.noise_filter(hold_key, lanes, self.critic.unit, ends_early, informed, self.length)
        cursor, steps = problem.runner.segment(params, cursor, lanes.keys(key), self.length, noise)
        tally, totals, report = tallies.updated(problem, params, memory.tally, totals, cursor, steps, lanes, _RECENCY)

        rewards, offset = problem.rewards(steps), memory.offset
        if horizon is not None:
            offset = select(memory.segments == 0, offsets.common_offset(rewards, steps, horizon, lanes), offset)
            rewards = offsets.removed(offset, rewards, steps, horizon - 1 - steps.time, self._decay(problem, memory))
        size = moments.root_mean_square(rewards, lambda values: lanes.mean(values.mean(0)))
        size = moments.blended(memory.size, size, 1 / (memory.segments + 1.0))

        view = problem.runner.policy.critic_view
        observations = memory.observations
        if view.states is None:
            seen = _each(functools.partial(problem.runner.policy.for_critic, params))(steps.observation)
            observations = view.updated(observations, seen, steps.alive, lanes, _RECENCY)
        ring = Scratch(buffer.written(ring.held, self._rows(problem, steps, rewards), memory.segments))
        changes = {"tally": tally, "observations": observations, "offset": offset, "size": size}
        changes["informed"] = memory.informed + (size[0] > 0) * float(lanes.size * self.length)
        if memory.foresight is not None:
            episodes, batch = report.counts["samples"].approximate(), lanes.size * self.length
            taken = (memory.segments + 1.0) * batch
            changes["foresight"] = foresight.updated(
                memory.foresight, tally, episodes, problem.clock.certain, taken, batch
            )
        own = base.PerLane(Lane(cursor, totals, ring))
        return memory._replace(lanes=own, segments=memory.segments + 1, **changes), report

    def _fitted(
        self,
        problem: Episodes,
        params: Params,
        memory: Memory,
        unravel: Callable[[Array], Tree],
        key: Key,
        lanes: Lanes,
    ) -> tuple[CriticState, Visits]:
        """Takes the critic's steps toward the policy's values, and returns the states that it drew."""
        ring, critic, reach = memory.lanes.rows.stored.held, self.critic, min(_REACH, self.length - 1)
        usual = _IMAGE_MINIBATCH if problem.runner.policy.critic_view.has_images else _MINIBATCH
        count = -(-(self.minibatch or usual * max(lanes.size * self.length, _MINIBATCH) // _MINIBATCH) // lanes.size)
        position_keys, noise_keys = jax.vmap(jax.random.split, out_axes=1)(lanes.keys(key))
        positions = buffer.positions(ring, memory.segments, self.length, position_keys, (self.updates, count), reach)
        noise = jax.vmap(lambda key: critic.noise(key, (self.updates, count)), out_axes=2)(noise_keys)
        decay = self._decay(problem, memory)
        situation = functools.partial(_situation, problem, params, memory.observations, decay)
        rate = learning_rate(self.updates, memory.informed)
        # The channels share features, so each draws on them as far as the policy heeds it. Adam takes the head of
        # each as far whatever its weight, so a cost's values are ready when its price rises.
        heed = jnp.clip(jnp.abs(_worth(self.prices, moments.unit(memory.size))), _UNPRICED, 1)

        def update(learned: CriticState, draws: tuple[Array, Array | None]) -> tuple[CriticState, Visits]:
            position, noise = draws
            drawn = buffer.sample(ring, position, reach, decay)
            shares, steps = lanes.shares(drawn.known.T.astype(float)).T.ravel() / count, _rows(drawn)
            later = jax.vmap(functools.partial(_policy, problem, params))(steps.later_observation)
            state = situation(steps.later_observation, steps.later_time)
            ahead = steps.discount[:, None] * critic.of_policy(unravel(learned.target), state, later, _rows(noise))
            targets = steps.rewards / moments.unit(memory.size) + jnp.where(steps.discount[:, None] > 0, ahead, 0)

            def loss(weights: Tree) -> tuple[Array, Array | None]:
                values, options = critic.of_actions(weights, situation(steps.observation, steps.time), steps.action)
                return jnp.sum(shares[:, None] * heed * (values - targets) ** 2), options

            gradient, options = jax.grad(loss, has_aux=True)(unravel(learned.weights))
            gradient = lanes.combine(ravel_pytree(gradient)[0])
            direction, optimizer = optax.scale_by_adam().update(gradient, learned.optimizer)
            weights = learned.weights - rate * direction  # pyright: ignore
            options = None if options is None else options.reshape(*position.shape, *options.shape[1:])
            target = learned.target + _FOLLOWING * (weights - learned.target)
            return CriticState(weights, target, optimizer), Visits(drawn.observation, drawn.time, noise, options)

        learned, visits = jax.lax.scan(update, memory.critic, (positions, noise))
        return learned, _rows(visits)

    def _first_critic(self, problem: Episodes, channels: int) -> Tree:
        view = problem.runner.policy.critic_view
        return self.critic.init(jax.random.key(0), view.encode(view.blank()), channels)

    def _decay(self, problem: Episodes, memory: Memory) -> Array:
        """Returns the critic's discount."""
        decay = foresight.FIRST_DECAY if self.decay is None else self.decay
        decay = decay if memory.foresight is None else memory.foresight.decay
        return jnp.minimum(checks.floating(problem.clock.discount), decay)

    def _rows(self, problem: Episodes, steps: Steps, rewards: Array) -> buffer.Ring:
        """The stated return ends at the time limit, so the critic, which knows the time left, counts nothing later."""
        last = steps.terminated | (steps.time + 1 == (problem.clock.horizon or 0))
        return buffer.Ring(steps.observation, steps.action, rewards, steps.time, last)


def learning_rate(updates: int, steps: Any) -> Any:
    """Returns the critic's and the policy's rate after so many steps. Fewer updates for each batch take longer ones."""
    return 1e-3 * (_UPDATES / updates) ** (1 / 3) * (1 + steps / _SETTLING) ** -0.5


def _worth(prices: Array | None, units: Array) -> Array:
    """Returns what a unit of each channel adds to the reward less the charges, in units of reward."""
    prices = jnp.zeros(len(units) - 1) if prices is None else jnp.ravel(prices)
    return jax.lax.stop_gradient(jnp.append(1, -prices) * units / moments.unit(units[0]))


def _situation(
    problem: Episodes, params: Params, statistics: Tree, decay: Scalar, observation: Tree, time: Array
) -> Situation:
    horizon, policy = problem.clock.horizon, problem.runner.policy
    seen = jax.vmap(lambda x: policy.critic_view.standard(statistics, policy.for_critic(params, x)))(observation)
    return Situation(seen, jnp.zeros(time.shape) if horizon is None else jnp.power(decay, horizon - time))


def _policy(problem: Episodes, params: Params, observation: Tree) -> Any:
    return problem.runner.policy(params, None, observation)[1]


def _each(function: Any) -> Any:
    return jax.vmap(jax.vmap(function))


def _rows(tree: Tree) -> Tree:
    """Joins the first two axes."""
    return jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), tree)


def replay(
    problem: base.BaseProblem,
    length: int = 32,
    *,
    updates: int | None = None,
    minibatch: int | None = None,
    memory: int = 2**28,
    decay: Scalar | None = None,
    critic: Any = None,
) -> Any:
    """Returns the same episodes, learned from by replay: a batch size now counts lanes.

    A draw takes `length` steps in each lane and stores them. It then fits a critic of actions, Q(s, a), to 4-step
    targets on stored steps, the recent ones more often. The gradient is that of the policy's mean Q on those states,
    on J's scale, with a fading bonus for entropy. It is biased by the critic's error, by `decay` and by the bonus;
    `auto` removes all three by ending on whole episodes. The history's "reward" is the mean return of the episodes
    that ended last.

    Args:
        problem: Made by `episodes`, with a network that has no memory and returns logits or a mean.
        length: Steps of each lane in a batch.
        updates: The critic's Adam steps for each batch: by default 32, or 4 if observations are images. `reuse`
            can take as many steps of the policy, each on one of those `minibatches`.
        minibatch: Stored steps in each update; by default as many as a batch takes, and at least 256. For images
            it is half of that.
        memory: The most bytes of stored steps. At most 2¹⁹ steps are kept.
        decay: The critic's discount, if the problem's own is not lower. By default it is 0.99. With continuous actions
            and episodes of 500 steps or more, of which none ends early, it rises to at most 0.999 once the return has
            all but stopped rising.
        critic: A linen or nnx module that gives features of `(observation, action)`, or for choices of the
            observation alone. Both are standardized, and regrew adds the last, linear layer.

    Returns:
        A problem for `score_function`, `reuse` or `auto`.

    >>> import optax, regrew as rg
    >>> problem = rg.replay(rg.episodes("Pendulum-v1"), memory=2**20)
    >>> method = rg.reuse(problem, 8, optax.adam(1e-3), steps=16, minibatches=32)
    """
    own = episodes_in(problem, "replay")
    if not own.traits.replayable:
        raise ValueError(
            "replay needs a network with no memory that returns logits or a mean, and a problem without entropy=; "
            "use rg.segments or rg.with_critic"
        )
    if decay is not None:
        checks.fraction("decay", decay)
    if updates is None:
        updates = _IMAGE_UPDATES if own.runner.policy.critic_view.has_images else _UPDATES
    minibatch = None if minibatch is None else checks.count("minibatch", minibatch)
    sizes = checks.count("length", length, least=2), checks.count("updates", updates), minibatch
    values = action_values.for_policy(own.runner.policy, critic)
    return problem.replace(credit=Replay(values, decay, *sizes, checks.count("memory", memory)))
