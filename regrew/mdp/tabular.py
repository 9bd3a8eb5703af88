"""A finite Markov decision process, and the checks on its tables."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from regrew.core import checks
from regrew.core.types import Array, Key
from regrew.mdp.kernel import Kernel

_SUM_TOLERANCE = 1e-4
_FIELDS = ("kernel", "rewards", "discount", "stopping", "initial")


@jax.tree_util.register_pytree_with_keys_class
class Tabular:
    """A discounted MDP with S states and A actions. It is a pytree, so it passes through `jit` and `vmap`.

    Args:
        transitions: (S, A, S): the probability of each next state, given the state and the action.
        rewards: (S, A): the mean reward.
        discount: γ, in [0, 1).
        initial: (S,): the distribution of the first state. None is uniform.

    Attributes:
        kernel: The transitions as a linear map.
        stopping: 1 − γ, taken before γ is rounded: in float32, 1 − 0.9999 has only three right digits.

    >>> mdp = Tabular([[[1, 0], [0, 1]], [[0, 1], [1, 0]]], [[0, 0], [1, 0]], discount=0.9)
    >>> mdp.n_states, mdp.n_actions
    (2, 2)
    """

    kernel: Kernel
    rewards: Array
    discount: Array
    stopping: Array
    initial: Array

    def __init__(self, transitions: Any, rewards: Any, discount: Any, initial: Any = None) -> None:
        transitions = as_table("transitions", transitions)
        if transitions.ndim != 3 or transitions.shape[0] != transitions.shape[2]:
            raise ValueError(
                "transitions must have the layout (S, A, S): state, action, next state; got shape "
                f"{transitions.shape}. A table laid out as (A, S, S) needs .transpose(1, 0, 2)"
            )
        self._fill("transitions", transitions, None, rewards, discount, initial)

    @classmethod
    def sparse(
        cls, next_states: Any, probabilities: Any, rewards: Any, discount: Any, initial: Any = None
    ) -> "Tabular":
        """Returns an MDP in which each state and action has at most K successors.

        `next_states` and `probabilities` are (S, A, K). A successor may repeat; pad with probability 0.
        """
        next_states = as_table("next_states", next_states)
        probabilities = as_table("probabilities", probabilities)
        if next_states.ndim != 3 or next_states.shape != probabilities.shape:
            raise ValueError(
                "next_states and probabilities must both have the layout (S, A, K); got shapes "
                f"{next_states.shape} and {probabilities.shape}"
            )
        _require_each(
            "next_states",
            next_states,
            lambda states: (states >= 0) & (states < len(states)) & (states == np.floor(states)),
            f"whole numbers from 0 to {len(next_states) - 1}",
        )
        mdp = cls.__new__(cls)
        successors = jnp.asarray(next_states, jnp.int32)
        mdp._fill("probabilities", probabilities, successors, rewards, discount, initial)
        return mdp

    def _fill(
        self, name: str, table: Any, next_states: Array | None, rewards: Any, discount: Any, initial: Any
    ) -> None:
        states, actions, _ = table.shape
        rewards, discount = as_table("rewards", rewards), as_table("discount", discount)
        initial = np.ones(states) / max(states, 1) if initial is None else as_table("initial", initial)
        if table.size == 0:
            raise ValueError(f"an MDP needs a state, an action and a successor; got {name} {table.shape}")
        require_shape("rewards", rewards, (states, actions), "(S, A)")
        require_shape("initial", initial, (states,), "(S,)")
        require_shape("discount", discount, (), "a scalar")
        _require_each("rewards", rewards, np.isfinite, "finite")
        _require_each("discount", discount, lambda x: (x >= 0) & (x < 1), "in [0, 1)")

        # float32 tables stay so under x64; half precision is too little for a discounted sum.
        floats = [x.dtype for x in (table, rewards) if jnp.issubdtype(x.dtype, jnp.floating)]
        single = floats and all(dtype.itemsize <= 4 for dtype in floats)
        dtype = jnp.float32 if single else jnp.result_type(float)
        self.kernel = Kernel(jnp.asarray(distributions(name, table), dtype), next_states)
        self.rewards = jnp.asarray(rewards, dtype)
        # A fixed discount stays in NumPy, so that it can set an episode's length inside `jit`.
        self.discount, self.stopping = discount.astype(dtype), jnp.asarray(1.0 - discount, dtype)
        self.initial = jnp.asarray(distributions("initial", initial), dtype)

    @property
    def n_states(self) -> int:
        return self.rewards.shape[-2]

    @property
    def n_actions(self) -> int:
        return self.rewards.shape[-1]

    @property
    def transitions(self) -> Array:
        """The (S, A, S) table. A sparse model builds it on request, in memory quadratic in S."""
        return self.kernel.dense()

    def sample_start(self, key: Key) -> Array:
        """Draws a first state."""
        return _draw(self.initial, key)

    def sample_next(self, state: Array, action: Array, key: Key) -> Array:
        """Draws the state that follows `action` in `state`."""
        probabilities, next_states = self.kernel
        slot = _draw(probabilities[state, action], key)
        return slot if next_states is None else next_states[state, action, slot]

    def __repr__(self) -> str:
        kind = "dense" if self.kernel.next_states is None else "sparse"
        return f"Tabular({kind}, rewards {np.shape(self.rewards)}, discount {self.discount!s})"

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], None]:
        return [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in _FIELDS], None

    @classmethod
    def tree_unflatten(cls, _: None, fields: Any) -> "Tabular":
        mdp = cls.__new__(cls)
        vars(mdp).update(zip(_FIELDS, fields, strict=True))
        return mdp


def require_tabular(mdp: Any) -> None:
    """Raises unless `mdp` is one model."""
    if not isinstance(mdp, Tabular):
        raise TypeError(f"mdp must be an rg.mdp.Tabular; got {type(mdp).__name__}")
    if mdp.rewards.ndim != 2:
        raise ValueError(f"mdp is a batch of shape {mdp.rewards.shape[:-2]}; map over it with jax.vmap")


def as_table(name: str, value: Any) -> Any:
    """Returns an array of real numbers: NumPy unless it is traced, so that checking it compiles nothing."""
    if checks.is_traced(value):
        return jnp.asarray(value)
    try:
        table = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be a rectangular array: {error}") from None
    if table.dtype.kind in "OUSc":
        raise TypeError(f"{name} must be an array of real numbers; got {type(value).__name__}")
    return table


def require_shape(name: str, table: Any, shape: tuple[int, ...], layout: str) -> None:
    if table.shape != shape:
        raise ValueError(f"{name} must be {layout}, of shape {shape}; got shape {table.shape}")


def distributions(name: str, table: Any) -> Any:
    """Checks that the last axis holds probabilities, and returns them scaled to sum to 1."""
    if checks.is_traced(table):
        return table
    _require_each(name, table, lambda x: x >= 0, "non-negative probabilities")
    sums = table.sum(axis=-1, dtype=np.float64)
    if (wrong := np.abs(sums - 1) > _SUM_TOLERANCE).any():
        index = tuple(np.argwhere(wrong)[0])
        raise ValueError(f"{name} must sum to 1; got a sum of {sums[index]:.6g}{_place(index)}")
    return np.divide(table, sums[..., None], dtype=np.result_type(table, np.float32))


def _require_each(name: str, table: Any, holds: Any, expected: str) -> None:
    if not checks.is_traced(table) and not (right := holds(table)).all():
        index = tuple(np.argwhere(~right)[0])
        raise ValueError(f"{name} must be {expected}; got {table[index]!s}{_place(index)}")


def _place(index: tuple[int, ...]) -> str:
    place = ", ".join(f"{axis} {at}" for axis, at in zip(("state", "action"), index, strict=False))
    return f" at {place}" if place else ""


def _draw(probabilities: Array, key: Key) -> Array:
    # One uniform number, where `categorical` would draw one for every state.
    return jax.random.choice(key, len(probabilities), p=probabilities).astype(jnp.int32)
