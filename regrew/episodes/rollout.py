"""Running a policy in a simulator: whole episodes that stop with the last of them, or endless lanes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from regrew.core import devices
from regrew.core.checks import precise
from regrew.core.control import anywhere, select
from regrew.core.host import refuse_vmap
from regrew.core.keys import RESET, TIME_LIMIT
from regrew.core.params import PolicyParams
from regrew.core.parts import Part, static
from regrew.core.types import Array, Key, Tree
from regrew.distributions.base import Distribution
from regrew.episodes.clock import Clock
from regrew.episodes.env import Simulator
from regrew.episodes.policy import Policy
from regrew.problems.base import as_cost

_BLOCK = 20  # steps between tests of the loop's exit, each of which is a trip to the host on an accelerator


class Cursor(NamedTuple):
    """Where each lane stands."""

    state: Tree
    observation: Tree
    carry: Tree
    time: Array
    limit: Array
    alive: Array


class Steps(NamedTuple):
    """Transitions, (time, lanes, ...). Where `alive` is false, all is zero."""

    observation: Tree
    action: Tree
    log_prob: Array
    reward: Array
    cost: Array | None
    alive: Array
    next_observation: Tree = None
    terminated: Any = None
    ended: Any = None  # terminated or truncated
    time: Any = None

    def without_successors(self) -> "Steps":
        return self._replace(next_observation=None, terminated=None, ended=None, time=None)


class Runner(Part):
    env: Simulator
    policy: Policy
    clock: Clock
    cost: Callable[..., Any] | None = static()

    def begin(self, params: PolicyParams, keys: Key) -> tuple[Cursor, Steps]:
        """Starts an episode in each lane. Also returns the shapes of one step."""
        limit = jax.vmap(self.clock.limit)(_folded(keys, TIME_LIMIT))
        carry = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (len(keys), *jnp.shape(leaf))), self.policy.carry)
        cursor = Cursor(*self.env.reset_lanes(_folded(keys, RESET)), carry, jnp.zeros_like(limit), limit, limit > 0)

        def first_step() -> tuple[Cursor, Steps]:
            draws = jax.tree.map(lambda leaf: leaf[0], self._draws(params, cursor, keys, 0, 1))
            return self._advance(params, cursor, *draws)

        following, step = jax.eval_shape(first_step)
        before, after = (jax.tree.map(jnp.shape, (point.state, point.observation)) for point in (cursor, following))
        if before != after:
            raise ValueError(f"step must keep the shapes of reset's (state, observation), {before}; got {after}")
        # Simulators often start a float as the integer 0, so the dtypes that count are a step's.
        return _cast(cursor, following), step._replace(observation=following.observation)

    def episodes(self, params: PolicyParams, keys: Key, *, successors: bool = False) -> Steps:
        """Runs one episode in each lane. The fields from `next_observation` on need `successors`."""
        if self.env.on_host:
            keys, _ = refuse_vmap((keys, jax.lax.stop_gradient(params)))
        capacity = self.env.capacity
        if capacity is None:
            return self._episodes(params, keys, None, successors)
        index = jnp.arange(-(-len(keys) // capacity) * capacity).reshape(-1, capacity)
        steps = jax.lax.map(lambda rows: self._episodes(params, keys[rows], rows < len(keys), successors), index)
        return jax.tree.map(lambda leaf: jax.lax.collapse(leaf.swapaxes(0, 1), 1, 3)[:, : len(keys)], steps)

    def segment(self, params: PolicyParams, cursor: Cursor, keys: Key, length: int) -> tuple[Cursor, Steps]:
        """Takes `length` steps in each lane, starting a new episode wherever one ends."""
        params = jax.lax.stop_gradient(params)
        if (lost := self.env.lost(cursor.state)) is not None:
            cursor = cursor._replace(alive=cursor.alive & ~lost)

        def advance(cursor: Cursor, draws: tuple[Tree, Key]) -> tuple[Cursor, Steps]:
            return self._advance(params, self._restarted(cursor, draws[1]), *draws)

        return jax.lax.scan(advance, cursor, self._draws(params, cursor, keys, 0, length))

    def _episodes(self, params: PolicyParams, keys: Key, wanted: Array | None, successors: bool) -> Steps:
        params, longest = jax.lax.stop_gradient(params), self.clock.longest
        blocks = -(-longest // _BLOCK)
        length = -(-longest // blocks)

        def advance(cursor: Cursor, draws: tuple[Tree, Key]) -> tuple[Cursor, Steps]:
            cursor, step = self._advance(params, cursor, *draws)
            step = select(step.alive, step, jax.tree.map(jnp.zeros_like, step))
            return cursor, step if successors else step.without_successors()

        def block(loop: tuple[Array, Cursor, Steps]) -> tuple[Array, Cursor, Steps]:
            index, cursor, steps = loop
            cursor, new = jax.lax.scan(advance, cursor, self._draws(params, cursor, keys, index, length))
            return index + 1, cursor, jax.tree.map(lambda old, new: old.at[index].set(new), steps, new)

        cursor, shapes = self.begin(params, keys)
        cursor = cursor if wanted is None else cursor._replace(alive=wanted)
        shapes = shapes if successors else shapes.without_successors()
        empty = jax.tree.map(lambda leaf: jnp.zeros((blocks, length, *leaf.shape), leaf.dtype), shapes)
        *_, steps = jax.lax.while_loop(lambda loop: anywhere(loop[1].alive.any()), block, (jnp.int32(0), cursor, empty))
        return jax.tree.map(lambda leaf: jax.lax.stop_gradient(jax.lax.collapse(leaf, 0, 2)), steps)

    def _draws(self, params: PolicyParams, cursor: Cursor, keys: Key, block: Any, length: int) -> tuple[Tree, Key]:
        """Returns the policy's noise and the simulator's keys for `length` steps, made in bulk."""
        first = jax.tree.map(lambda leaf: leaf[0], (cursor.carry, cursor.observation))
        _, distribution = self.policy(params, *first)  # for its shape alone

        def draws(key: Key) -> tuple[Tree, Key]:
            policy_key, env_key = jax.vmap(jax.random.fold_in, (None, 0))(key, 2 * block + jnp.arange(2))
            own = isinstance(distribution, Distribution)
            noise = distribution.noise(policy_key, (length,)) if own else jax.random.split(policy_key, length)
            return noise, jax.random.split(env_key, length)

        return jax.vmap(draws, out_axes=1)(keys)

    def _advance(self, params: PolicyParams, cursor: Cursor, noise: Tree, keys: Key) -> tuple[Cursor, Steps]:
        def act(carry: Tree, observation: Tree, noise: Tree) -> tuple[Tree, Tree, Array]:
            carry, distribution = self.policy(params, carry, observation)
            own = isinstance(distribution, Distribution)
            action = distribution.from_noise(noise) if own else distribution.sample(noise)
            return carry, action, log_prob(distribution, action)

        carry, action, chance = jax.vmap(act)(cursor.carry, cursor.observation, noise)
        state, observation, reward, terminated, truncated = self.env.step_lanes(
            cursor.state, action, keys, cursor.alive
        )
        cost = self.cost and jax.vmap(lambda *args: as_cost(self.cost(*args)))(cursor.observation, action, observation)  # pyright: ignore
        ended = terminated | truncated | (cursor.time + 1 >= cursor.limit)
        step = Steps(
            cursor.observation, action, chance, precise(reward), cost, cursor.alive,
            observation, terminated, ended, cursor.time,
        )  # fmt: skip
        return Cursor(state, observation, carry, cursor.time + 1, cursor.limit, cursor.alive & ~ended), step

    def _restarted(self, cursor: Cursor, keys: Key) -> Cursor:
        def restart(cursor: Cursor) -> Cursor:
            dead = ~cursor.alive
            state, observation = self.env.restart_lanes(dead, cursor.state, cursor.observation, _folded(keys, RESET))
            limit = jnp.where(dead, jax.vmap(self.clock.limit)(_folded(keys, TIME_LIMIT)), cursor.limit)
            following = Cursor(state, observation, cursor.carry, cursor.time * cursor.alive, limit, limit > 0)
            return _cast(following, cursor)

        if not (devices.on_cpu() or self.env.on_host):  # a reset costs less there than asking whether one is due
            return restart(cursor)
        return jax.lax.cond(anywhere(~cursor.alive.all()), restart, lambda cursor: cursor, cursor)


def log_prob(distribution: Any, action: Tree) -> Array:
    """A user's distribution may give one term for each dimension of the action."""
    return precise(distribution.log_prob(action)).sum()


def _folded(keys: Key, data: Any) -> Key:
    return jax.vmap(jax.random.fold_in, (0, None))(keys, data)


def _cast(tree: Tree, like: Tree) -> Tree:
    return jax.tree.map(lambda leaf, like: leaf if leaf.dtype == like.dtype else leaf.astype(like.dtype), tree, like)
