"""First states that are made ahead of need, so that a costly reset runs about once for each episode."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from regrew.core import devices
from regrew.core.closures import hoist
from regrew.core.control import any_across_vmap, select
from regrew.core.types import Array, Key, Tree
from regrew.simulators.base import Simulator, select_lanes

_CHEAP_OPERATIONS, _CHEAP_BYTES = 1000, 2**18  # of one lane's reset
_GROUPS = 16  # of lanes that a CPU resets together. An accelerator resets all in the time of one


class Spares(NamedTuple):
    """The start of each lane's next episode. It follows from `seeds`, whenever it is computed."""

    start: Tree  # the state and the observation
    ready: Array
    seeds: Array  # key data; 0 before a lane's first episode


def wanted(env: Simulator) -> bool:
    """Says whether a reset costs too much to run in every lane each time that one lane needs it."""
    if env.on_host:
        return False
    trace = hoist(env.reset_lanes, jax.random.key(0)[None]).trace
    sizes, repeats = trace.sizes(), trace.operations & {"while", "scan"}
    return bool(repeats) or trace.calls_host or len(sizes) > _CHEAP_OPERATIONS or sum(sizes) > _CHEAP_BYTES


def none(start: Tree, keys: Key) -> Spares:
    """Returns spares in the shapes of `start`, none of them ready."""
    return Spares(start, jnp.zeros(len(keys), bool), jnp.zeros_like(jax.random.key_data(keys)))


def taken(env: Simulator, spares: Spares, where: Array, current: Tree, keys: Key) -> tuple[Tree, Spares]:
    """Returns `current` with a new start in the lanes in `where`, whose next ones will follow from `keys`."""
    size, kind = -(-len(where) // _GROUPS) if devices.on_cpu() else len(where), jax.random.key_impl(keys)
    first, later = jax.random.key_data(jax.vmap(jax.random.split, out_axes=1)(keys))
    spares = spares._replace(seeds=select(where & ~spares.seeds.any(-1), first, spares.seeds))

    def refilled(spares: Spares) -> Spares:
        """Resets a group of lanes: first those that need it now, then others that will."""
        lacking = ~spares.ready & spares.seeds.any(-1)
        lanes = jax.lax.top_k(lacking * (1 + where), size)[1]
        new = env.reset_lanes(jax.random.wrap_key_data(spares.seeds[lanes], impl=kind))

        def put(old: Array, new: Array) -> Array:
            shared = old.shape[:1] != where.shape or new.shape[:1] != lanes.shape
            return old if shared else old.at[lanes].set(new.astype(old.dtype), unique_indices=True)

        ready = spares.ready.at[lanes].set(spares.seeds[lanes].any(-1))
        return spares._replace(start=jax.tree.map(put, spares.start, new), ready=ready)

    spares = jax.lax.while_loop(lambda spares: any_across_vmap((where & ~spares.ready).any()), refilled, spares)
    used = Spares(spares.start, spares.ready & ~where, select(where, later, spares.seeds))
    return select_lanes(where, spares.start, current), used
