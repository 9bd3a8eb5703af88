"""Running a policy in a simulator: whole episodes that stop with the last of them, or endless lanes."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from regrew.core import devices
from regrew.core.arrays import named_shapes
from regrew.core.checks import precise
from regrew.core.control import any_across_vmap, select, zeros_of
from regrew.core.host import refuse_vmap
from regrew.core.keys import RESET, TIME_LIMIT
from regrew.core.params import PolicyParams
from regrew.core.parts import Part, static
from regrew.core.types import Array, Key, Tree
from regrew.distributions.base import Distribution
from regrew.episodes.clock import Clock
from regrew.episodes.policy import Policy
from regrew.episodes.signals import Signals
from regrew.simulators import spares
from regrew.simulators.base import Simulator, select_lanes

_BLOCK = 20  # steps between tests of the loop's exit, each of which is a trip to the host on an accelerator


class Cursor(NamedTuple):
    """Where each lane stands."""

    state: Tree
    observation: Tree
    carry: Tree
    time: Array
    limit: Array
    alive: Array
    spare: spares.Spares | None = None


class Steps(NamedTuple):
    """Transitions, (time, lanes, ...). Where `alive` is false, all is zero."""

    observation: Tree
    action: Tree
    log_prob: Array
    reward: Array
    cost: Array | None
    metrics: dict[str, Array]
    alive: Array
    next_observation: Tree = None
    terminated: Any = None
    ended: Any = None  # terminated or truncated
    time: Any = None

    def without_successors(self) -> Steps:
        return self._replace(next_observation=None, terminated=None, ended=None, time=None)


Update = Callable[[Tree, Steps, Array], Tree]  # (what was gathered so far, a block of steps, its number) -> gathered


class Runner(Part):
    """If `greedy`, it takes the policy's mode. With a `room`, an episode much longer than that earns NaN."""

    env: Simulator
    policy: Policy
    clock: Clock
    signals: Signals = static()
    greedy: bool = static(default=False)
    room: int | None = static(default=None)

    def begin(self, params: PolicyParams, keys: Key) -> tuple[Cursor, Steps]:
        """Starts an episode in each lane. Also returns the shapes of one step."""
        limit = jax.vmap(self.clock.limit)(_folded(keys, TIME_LIMIT))
        carry = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (len(keys), *jnp.shape(leaf))), self.policy.carry)
        cursor = Cursor(*self.env.reset_lanes(_folded(keys, RESET)), carry, jnp.zeros_like(limit), limit, limit > 0)

        def first_step(cursor: Cursor) -> tuple[Cursor, Steps]:
            draws = jax.tree.map(lambda leaf: leaf[0], self.draws(params, cursor, keys, 0, 1))
            return self.advance(params, cursor, *draws)

        # Simulators often start a float as the integer 0, so the dtypes that count are those that steps settle on.
        for _ in jax.tree.leaves(cursor):
            following, step = jax.eval_shape(first_step, cursor)
            before, after = (named_shapes((point.state, point.observation)) for point in (cursor, following))
            if before != after:
                raise ValueError(f"step must keep the shapes of reset's (state, observation), {before}; got {after}")
            settled, cursor = _dtypes(cursor.state) == _dtypes(following.state), _cast(cursor, following)
            if settled:
                return cursor, step._replace(observation=following.observation)
        raise TypeError("step must keep the dtypes of the state; they change again with every step")

    def idle(self, params: PolicyParams, lanes: int) -> tuple[Cursor, Steps]:
        """Returns a cursor for `segment` in which no lane is alive, so that each restarts; and one step of zeros."""
        keys = jax.random.split(jax.random.key(0), lanes)
        cursor, step = zeros_of(self.begin, params, keys)
        if spares.wanted(self.env):
            cursor = cursor._replace(
                spare=spares.none(jax.tree.map(jnp.copy, (cursor.state, cursor.observation)), keys)
            )
        return cursor, step

    def episodes(self, params: PolicyParams, keys: Key, *, successors: bool = False) -> Steps:
        """Runs one episode in each lane. The fields from `next_observation` on need `successors`."""
        blocks, length = self.blocks

        def kept(steps: Steps) -> Steps:
            return steps if successors else steps.without_successors()

        def empty(step: Steps) -> Steps:
            return jax.tree.map(lambda leaf: jnp.zeros((blocks * length, *leaf.shape), leaf.dtype), kept(step))

        def written(steps: Steps, new: Steps, index: Array) -> Steps:
            put = jax.lax.dynamic_update_slice_in_dim
            if blocks * length < self.clock.longest:
                outgrown = (index == blocks - 1) & new.alive[-1] & ~new.ended[-1]
                new = new._replace(reward=jnp.where(outgrown, jnp.nan, new.reward))
            return jax.tree.map(lambda old, new: put(old, new, index * length, 0), steps, kept(new))

        return self.fold(params, keys, empty, written)

    def fold(self, params: PolicyParams, keys: Key, start: Callable[[Steps], Tree], update: Update) -> Tree:
        """Runs one episode in each lane, and keeps only what `update` gathers, from `start` of one step's shapes.

        The lanes are the second axis of every array that it gathers.
        """
        params = jax.lax.stop_gradient(params)

        def run(keys: Key, wanted: Array | None) -> Tree:
            def running(loop: tuple[Array, Cursor, Tree]) -> Array:
                index, cursor, _ = loop
                return any_across_vmap(cursor.alive.any()) & (index < self.blocks[0])

            def block(loop: tuple[Array, Cursor, Tree]) -> tuple[Array, Cursor, Tree]:
                index, cursor, gathered = loop
                cursor, steps = self._block(params, cursor, keys, index, self.advance)
                return index + 1, cursor, update(gathered, steps, index)

            cursor, shapes = self.begin(params, keys)
            cursor = cursor if wanted is None else cursor._replace(alive=wanted)
            return jax.lax.stop_gradient(jax.lax.while_loop(running, block, (jnp.int32(0), cursor, start(shapes)))[2])

        if self.env.on_host:
            keys, _ = refuse_vmap((keys, params))
        if (capacity := self.env.capacity) is None:
            return run(keys, None)
        index = jnp.arange(-(-len(keys) // capacity) * capacity).reshape(-1, capacity)
        turns = jax.lax.map(lambda rows: run(keys[rows], rows < len(keys)), index)
        return jax.tree.map(lambda leaf: jax.lax.collapse(leaf.swapaxes(0, 1), 1, 3)[:, : len(keys)], turns)

    def differentiable_fold(
        self, params: PolicyParams, keys: Key, start: Callable[[Steps], Tree], update: Update
    ) -> Tree:
        """`fold` with derivatives. They keep about √horizon states, and compute the others again."""
        groups = math.isqrt(self.blocks[0] - 1) + 1

        def unless_ended(run: Callable[..., Tree]) -> Callable[..., Tree]:
            def maybe(loop: tuple[Cursor, Tree], index: Array) -> tuple[Tree, None]:
                cursor, _ = loop
                return jax.lax.cond(any_across_vmap(cursor.alive.any()), run, lambda loop, _: loop, loop, index), None

            return jax.checkpoint(maybe, prevent_cse=False)  # pyright: ignore

        def block(loop: tuple[Cursor, Tree], index: Array) -> tuple[Cursor, Tree]:
            cursor, gathered = loop
            cursor, steps = self._block(params, cursor, keys, index, self._advance_live)
            return cursor, update(gathered, steps, index)

        def group(loop: tuple[Cursor, Tree], indices: Array) -> tuple[Cursor, Tree]:
            return jax.lax.scan(unless_ended(block), loop, indices)[0]

        cursor, shapes = self.begin(params, keys)
        indices = jnp.arange(-(-self.blocks[0] // groups) * groups, dtype=jnp.int32).reshape(-1, groups)
        return jax.lax.scan(unless_ended(group), (cursor, start(shapes)), indices)[0][1]

    def segment(
        self,
        params: PolicyParams,
        cursor: Cursor,
        keys: Key,
        length: int,
        filtered: Callable[[Array], Array] | None = None,
    ) -> tuple[Cursor, Steps]:
        """Takes `length` steps in each lane, starting a new episode wherever one ends.

        The noise of the actions, (time, lanes, ...), may be `filtered` first.
        """
        params = jax.lax.stop_gradient(params)
        if (lost := self.env.lost(cursor.state)) is not None:
            cursor = cursor._replace(alive=cursor.alive & ~lost)

        def advance(cursor: Cursor, draws: tuple[Tree, Key]) -> tuple[Cursor, Steps]:
            return self.advance(params, self._restarted(cursor, draws[1]), *draws)

        noise, keys = self.draws(params, cursor, keys, 0, length)
        noise = noise if filtered is None else filtered(noise)
        cursor, steps = jax.lax.scan(advance, cursor, (noise, keys))
        # A weak type in the simulator's state would make the next call compile again.
        return jax.tree.map(lambda leaf: leaf.astype(leaf.dtype) if jax.typeof(leaf).weak_type else leaf, cursor), steps

    @property
    def rooms(self) -> tuple[int, ...]:
        """Rooms that grow tenfold up to the time limit. Python's own steps cost more than any unused room."""
        short = [room for room in (10**power for power in range(3, 9)) if 3 * room <= self.clock.longest]
        return (*short, self.clock.longest) if short and self.room is None and not self.env.on_host else ()

    @property
    def blocks(self) -> tuple[int, int]:
        """The most blocks of an episode, and the steps of each."""
        longest = self.clock.longest
        length = -(-longest // -(-longest // _BLOCK))
        return -(-min(longest, self.room or longest) // length), length

    def draws(self, params: PolicyParams, cursor: Cursor, keys: Key, block: Any, length: int) -> tuple[Tree, Key]:
        """Returns the policy's noise and the simulator's keys for `length` steps, made in bulk."""
        first = jax.tree.map(lambda leaf: leaf[0], (cursor.carry, cursor.observation))
        _, distribution = self.policy(params, *first)  # for its shape alone

        def draws(key: Key) -> tuple[Tree, Key]:
            policy_key, env_key = jax.vmap(jax.random.fold_in, (None, 0))(key, 2 * block + jnp.arange(2))
            own = isinstance(distribution, Distribution)
            noise = distribution.noise(policy_key, (length,)) if own else jax.random.split(policy_key, length)
            return noise, jax.random.split(env_key, length)

        return jax.vmap(draws, out_axes=1)(keys)

    def _block(
        self, params: PolicyParams, cursor: Cursor, keys: Key, index: Array, advance: Any
    ) -> tuple[Cursor, Steps]:
        def step(cursor: Cursor, draws: tuple[Tree, Key]) -> tuple[Cursor, Steps]:
            cursor, step = advance(params, cursor, *draws)
            return cursor, select(step.alive, step, jax.tree.map(jnp.zeros_like, step))

        return jax.lax.scan(step, cursor, self.draws(params, cursor, keys, index, self.blocks[1]))

    def _advance_live(self, params: PolicyParams, cursor: Cursor, noise: Tree, keys: Key) -> tuple[Cursor, Steps]:
        """A lane that ends stays in its last live state, since a NaN past the end would reach the derivative."""

        def advance(params: PolicyParams, cursor: Cursor) -> tuple[Cursor, Steps]:
            following, step = self.advance(params, cursor, noise, keys)
            return select_lanes(following.alive, following, cursor)._replace(alive=following.alive), step

        return jax.checkpoint(advance, prevent_cse=False)(params, cursor)  # pyright: ignore

    def advance(self, params: PolicyParams, cursor: Cursor, noise: Tree, keys: Key) -> tuple[Cursor, Steps]:
        """Takes one step in each lane."""

        def act(carry: Tree, observation: Tree, noise: Tree) -> tuple[Tree, Tree, Array]:
            carry, distribution = self.policy(params, carry, observation)
            if self.greedy and not hasattr(distribution, "mode"):
                raise TypeError(f"greedy needs a distribution with mode(); {type(distribution).__name__} has none")
            own = isinstance(distribution, Distribution)
            action = distribution.from_noise(noise) if own else distribution.sample(noise)
            action = distribution.mode() if self.greedy else action
            return carry, action, log_prob(distribution, action)

        carry, action, chance = jax.vmap(act)(cursor.carry, cursor.observation, noise)
        outcome = self.env.step_lanes(cursor.state, action, keys, cursor.alive)
        ended = outcome.terminated | outcome.truncated | (cursor.time + 1 >= cursor.limit)
        step = Steps(
            cursor.observation, action, chance, precise(outcome.reward),
            *self.signals.read(self.env, cursor.observation, action, outcome), cursor.alive,
            outcome.observation, outcome.terminated, ended, cursor.time,
        )  # fmt: skip
        observation = outcome.observation if outcome.following is None else outcome.following
        moved = {"state": outcome.state, "observation": observation, "carry": carry, "time": cursor.time + 1}
        return cursor._replace(**moved, alive=cursor.alive & ~ended), step

    def _restarted(self, cursor: Cursor, keys: Key) -> Cursor:
        def restart(cursor: Cursor) -> Cursor:
            dead, start, spare = ~cursor.alive, (cursor.state, cursor.observation), None
            if cursor.spare is None:
                start = self.env.restart_lanes(dead, *start, _folded(keys, RESET))
            else:
                start, spare = spares.taken(self.env, cursor.spare, dead, start, _folded(keys, RESET))
            limit = jnp.where(dead, jax.vmap(self.clock.limit)(_folded(keys, TIME_LIMIT)), cursor.limit)
            (state, observation), time = start, cursor.time * cursor.alive
            return _cast(Cursor(state, observation, cursor.carry, time, limit, limit > 0, spare), cursor)

        if not (devices.on_cpu() or self.env.on_host or cursor.spare):  # a cheap reset costs less there than a branch
            return restart(cursor)
        return jax.lax.cond(any_across_vmap(~cursor.alive.all()), restart, lambda cursor: cursor, cursor)


def log_prob(distribution: Any, action: Tree) -> Array:
    """A user's distribution may give one term for each dimension of the action."""
    return precise(distribution.log_prob(action)).sum()


def _folded(keys: Key, data: Any) -> Key:
    return jax.vmap(jax.random.fold_in, (0, None))(keys, data)


def _dtypes(tree: Tree) -> list[Any]:
    return [leaf.dtype for leaf in jax.tree.leaves(tree)]


def _cast(tree: Tree, like: Tree) -> Tree:
    return jax.tree.map(lambda leaf, like: leaf if leaf.dtype == like.dtype else leaf.astype(like.dtype), tree, like)
