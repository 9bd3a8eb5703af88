"""What episodes ask of a simulator."""

import abc
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from regrew import spaces
from regrew.core import checks
from regrew.core.control import select
from regrew.core.types import Array, Key, Tree


class Outcome(NamedTuple):
    """What a step gives.

    Attributes:
        info: Further values by name, for costs and metrics to read.
        following: What each lane sees next, where a simulator that resets itself makes that differ from `observation`.
    """

    state: Tree
    observation: Tree
    reward: Any
    terminated: Any
    truncated: Any = False
    info: Mapping[str, Any] = {}
    following: Tree = None


class Simulator(abc.ABC):
    """Many episodes at once, one in each lane.

    Attributes:
        actions: The action space.
        horizon: The time limit, or None.
        observations: A `Discrete` space if observations are its members, which networks see one-hot.
        one_hot_since: The first edition of the default networks that sees them so.
        capacity: The most lanes it can run at once, or None.
        restartable: Whether one lane can start anew while the others go on.
        on_host: Whether its state is outside JAX.
        shardable: Whether its lanes can be split over devices.
    """

    actions: Any
    horizon: int | None
    observations: spaces.Discrete | None = None
    one_hot_since = 1
    capacity: int | None = None
    restartable = True
    on_host = False

    @property
    def shardable(self) -> bool:
        return not self.on_host

    @abc.abstractmethod
    def example(self) -> Tree:
        """Returns the shapes of one observation."""

    @abc.abstractmethod
    def reset_lanes(self, keys: Key) -> tuple[Tree, Tree]:
        """Returns the state and the first observations."""

    @abc.abstractmethod
    def step_lanes(self, state: Tree, actions: Array, keys: Key, alive: Array) -> Outcome:
        """Takes a step in each lane. Those that are not `alive` may give anything."""

    @abc.abstractmethod
    def restart_lanes(self, where: Array, state: Tree, observations: Tree, keys: Key) -> tuple[Tree, Tree]:
        """Resets the lanes in `where`."""

    def lost(self, state: Tree) -> Array | None:
        """Says whether a state kept from an earlier call can no longer be continued; None if it always can."""
        return None

    def own_state(self, state: Tree) -> Tree:
        """Returns the state as the environment's own library knows it."""
        return state

    def require_state(self) -> None:  # noqa: B027
        """Raises if a cost cannot read the state."""

    def expose(self, read: Callable[[Mapping[str, Any]], Any], act: Callable[[Tree], Array] | None) -> None:  # noqa: B027
        """Makes sure that steps give the entries of `info` that `read` reads. Under a mask, `act` gives actions."""

    def with_horizon(self, horizon: int) -> Simulator:
        """Returns the simulator for a time limit that the user chose."""
        return self

    def differentiable(self) -> Simulator:
        """Returns the simulator with derivatives that flow through its steps, or raises if there is none."""
        return self

    def for_rendering(self) -> Simulator:
        """Returns a simulator of the same episodes that has `snapshot` and `frames`."""
        return self

    def snapshot(self, state: Tree) -> Any:
        """Returns what `frames` needs of the first lane, as it stands now."""
        return jax.tree.map(lambda leaf: leaf[0] if len(leaf) == 1 else None, jax.device_get(self.own_state(state)))

    @abc.abstractmethod
    def frames(self, snapshots: list[Any], **options: Any) -> tuple[list[np.ndarray], float]:
        """Returns an RGB picture of each snapshot, and the pictures a second."""


class Functional(Simulator):
    """A simulator made of two pure functions of one episode."""

    @abc.abstractmethod
    def reset_one(self, key: Key) -> tuple[Tree, Tree]:
        """Returns the state and the first observation."""

    @abc.abstractmethod
    def step_one(self, state: Tree, action: Array, key: Key) -> Outcome: ...

    def example(self) -> Tree:
        return jax.eval_shape(lambda: _as_observation(self.reset_one(jax.random.key(0))[1]))

    def reset_lanes(self, keys: Key) -> tuple[Tree, Tree]:
        def reset(key: Key) -> tuple[Tree, Tree]:
            state, observation = self.reset_one(key)
            return jax.tree.map(jnp.asarray, state), _as_observation(observation)

        return jax.vmap(reset)(keys)

    def step_lanes(self, state: Tree, actions: Array, keys: Key, alive: Array) -> Outcome:
        def step(state: Tree, action: Array, key: Key) -> Outcome:
            outcome = self.step_one(state, action, key)
            return Outcome(
                jax.tree.map(jnp.asarray, outcome.state),
                _as_observation(outcome.observation),
                checks.scalar("step's reward", outcome.reward),
                checks.scalar("step's `terminated`", outcome.terminated).astype(bool),
                checks.scalar("step's `truncated`", outcome.truncated).astype(bool),
                dict(outcome.info),
            )

        return jax.vmap(step)(state, actions, keys)

    def restart_lanes(self, where: Array, state: Tree, observations: Tree, keys: Key) -> tuple[Tree, Tree]:
        return select_lanes(where, self.reset_lanes(keys), (state, observations))


def select_lanes(where: Array, chosen: Tree, otherwise: Tree) -> Tree:
    """Picks lane by lane. An array that all lanes share, as MuJoCo Warp's list of contacts is, stays as it was."""
    return jax.tree.map(
        lambda new, old: select(where, new, old) if old.shape[:1] == where.shape else old, chosen, otherwise
    )


def _as_observation(observation: Tree) -> Tree:
    return jax.tree.map(lambda leaf: checks.array("the observation", leaf), observation)
