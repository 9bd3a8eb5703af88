"""The latest steps of each lane, and targets of several steps drawn from them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from regrew.core.types import Array, Key, Scalar, Tree


class Ring(NamedTuple):
    """A ring of steps, (lanes, rows, ...). A step's successor is in the next row, if that has the next `time`."""

    observation: Tree
    action: Array
    rewards: Array  # the reward, then each cost
    time: Array
    last: Array  # whether nothing more is earned after the step


class Sample(NamedTuple):
    """Steps with what followed them: Q(s, a) should be `rewards` + `discount` · V(the later state)."""

    observation: Tree
    action: Array
    time: Array
    rewards: Array
    discount: Array
    later_observation: Tree
    later_time: Array
    known: Array  # false for a step that was truncated, whose successor was not kept


def empty(step: Ring, rows: int) -> Ring:
    """Returns a ring, from the shapes of one step of each lane."""
    return jax.tree.map(lambda leaf: jnp.zeros((len(leaf), rows, *leaf.shape[1:]), leaf.dtype), step)


def written(ring: Ring, new: Ring, segments: Array) -> Ring:
    """Adds a (time, lanes) segment after the `segments` earlier ones, over the oldest."""
    length, rows = len(new.time), ring.time.shape[1]
    first = segments % (rows // length) * length
    put = jax.lax.dynamic_update_slice_in_dim
    return jax.tree.map(lambda old, new: put(old, new.swapaxes(0, 1).astype(old.dtype), first, 1), ring, new)


def positions(ring: Ring, segments: Array, length: int, keys: Key, shape: tuple[int, ...], reach: int) -> Array:
    """Draws rows, (*shape, lanes), that have `reach` later ones. Each lane draws its own, so any split agrees.

    Half are from the newest quarter: those show where the policy goes now, and their later actions are like its own.
    """
    rows = ring.time.shape[1]
    kept, end = jnp.minimum(segments, rows // length) * length, segments % (rows // length) * length
    shares = jax.vmap(lambda key: jax.random.uniform(key, shape), out_axes=-1)(keys) ** 2
    ages = jnp.minimum(reach + 1 + ((kept - reach) * shares).astype(jnp.int32), kept)
    return (end - ages) % rows


def sample(ring: Ring, position: Array, reach: int, discount: Scalar) -> Sample:
    """Returns the steps at (count, lanes) positions, each with the rewards of up to `reach` steps."""
    lane, rows = jnp.arange(position.shape[-1]), ring.time.shape[1]

    def at(tree: Tree, position: Array) -> Tree:
        return jax.tree.map(lambda leaf: leaf.at[lane, position % rows].get(mode="promise_in_bounds"), tree)

    ahead = jnp.arange(reach + 1)[:, None, None]
    rewards, time, last = at((ring.rewards, ring.time, ring.last), position + ahead)
    reached = jnp.cumsum(time != time[0] + ahead, 0) == 0  # the rows that belong to the step's own episode
    counted = reached[:-1] & (reached[1:] | last[:-1])
    taken, over = counted.sum(0), (counted & last[:-1]).any(0)
    total = jnp.where(counted[..., None], (discount ** ahead[:-1])[..., None] * rewards[:-1], 0).sum(0)
    (observation, action), later = at((ring.observation, ring.action), position), at(ring.observation, position + taken)
    weight = jnp.where(over, 0, discount**taken)
    return Sample(observation, action, time[0], total, weight, later, time[0] + taken, taken > 0)
