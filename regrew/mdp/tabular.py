"""A finite Markov decision process."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from regrew.core import checks
from regrew.core.types import Array, Key
from regrew.mdp import matrices, reading
from regrew.mdp.kernel import AnyKernel, Kernel, blocks, row_entries, row_sums
from regrew.mdp.tables import as_table, distributions, require_each, require_resolved, require_shape

_FIELDS = ("kernel", "rewards", "transition_rewards", "discount", "stopping", "initial")


@jax.tree_util.register_pytree_with_keys_class
class Tabular:
    """An MDP with S states and A actions. It is a pytree, so it passes through `jit` and `vmap`.

    Args:
        transitions: The probability of each next state: an array (S, A, S), or a list of SciPy sparse matrices
            (S, S), one for each action.
        rewards: The mean reward (S, A), or the reward of each transition in either layout of `transitions`.
            −inf marks an action that is not available, whose row of `transitions` is ignored.
        discount: γ, in [0, 1]. At 1 the return is the total reward; that 1 cannot be traced.
        initial: (S,): the distribution of the first state. None is uniform.

    Attributes:
        rewards: (S, A): the mean reward.
        transition_rewards: The reward of each of the kernel's entries, or None if only the means were given.
        kernel: The transitions as a linear map.
        stopping: 1 − γ, taken before γ is rounded: in float32, 1 − 0.9999 has only three right digits.
        undiscounted: Whether γ is 1.

    >>> from scipy import sparse
    >>> stay, leave = sparse.eye_array(2), sparse.csr_array([[0, 1], [0, 0]])
    >>> mdp = Tabular([stay, leave], [[-1, -5], [0, -np.inf]], discount=1)
    >>> print(mdp.available[1], mdp.terminal)
    [ True False] [False  True]
    """

    kernel: AnyKernel
    rewards: Array
    transition_rewards: list[Array] | None
    discount: Array
    stopping: Array
    initial: Array
    undiscounted: bool

    def __init__(self, transitions: Any, rewards: Any, discount: Any, initial: Any = None) -> None:
        kernel = reading.read_transitions(transitions)
        by_action = matrices.is_list_of_matrices(transitions) and matrices.holds_sparse(transitions)
        self._fill("transitions", kernel, reading.read_rewards(rewards, kernel, by_action), discount, initial)

    @classmethod
    def sparse(cls, next_states: Any, probabilities: Any, rewards: Any, discount: Any, initial: Any = None) -> Tabular:
        """Builds an MDP in which each state and action has at most K successors.

        Args:
            next_states: (S, A, K). A successor may repeat.
            probabilities: (S, A, K). Pad with 0.
            rewards: As for `Tabular`, or (S, A, K): one for each successor.
            discount: As for `Tabular`.
            initial: As for `Tabular`.

        Returns:
            The model.

        >>> print(Tabular.sparse([[[1]], [[0]]], [[[1.0]], [[1.0]]], [[0], [1]], 0.9))
        Tabular(sparse, rewards (2, 1), discount 0.9)
        """
        next_states = as_table("next_states", next_states)
        probabilities = as_table("probabilities", probabilities)
        if next_states.ndim != 3 or next_states.shape != probabilities.shape:
            raise ValueError(
                "next_states and probabilities must both have the layout (S, A, K); got shapes "
                f"{next_states.shape} and {probabilities.shape}"
            )
        states, _, width = next_states.shape
        require_each(
            "next_states",
            next_states,
            lambda x: (x >= 0) & (x < states) & (x == np.floor(x)),
            f"whole numbers from 0 to {states - 1}",
        )
        kernel = Kernel(probabilities, next_states.astype(np.int32))
        if not matrices.holds_sparse(rewards) and (table := as_table("rewards", rewards)).shape == next_states.shape:
            if width == states and (checks.is_traced(next_states) or (next_states != np.arange(width)).any()):
                raise ValueError(
                    f"rewards of shape {table.shape} are ambiguous, since K = S. If their last axis follows "
                    "next_states, pad all three tables with a successor of probability 0. If it is the next "
                    "state's number, pad only next_states and probabilities"
                )
            given = reading.by_successor(table)
        else:
            given = reading.read_rewards(rewards, kernel)
        mdp = cls.__new__(cls)
        mdp._fill("probabilities", kernel, given, discount, initial)
        return mdp

    def _fill(self, name: str, kernel: AnyKernel, given: reading.Rewards, discount: Any, initial: Any) -> None:
        if kernel.probabilities.size == 0:
            raise ValueError(
                f"an MDP needs a state, an action and a successor; got {name} {kernel.probabilities.shape}"
            )
        states, discount = len(kernel.probabilities), as_table("discount", discount)
        initial = np.ones(states) / states if initial is None else as_table("initial", initial)
        require_shape("initial", initial, (states,), "(S,)")
        require_shape("discount", discount, (), "a scalar")
        require_each("discount", discount, lambda x: (x >= 0) & (x <= 1), "in [0, 1]")

        # float32 tables stay so under x64; half precision is too little for a discounted sum.
        floats = [x.dtype for x in (kernel.probabilities, given.tables[0]) if jnp.issubdtype(x.dtype, jnp.floating)]
        single = floats and all(dtype.itemsize <= 4 for dtype in floats)
        dtype = jnp.float32 if single else jnp.result_type(float)
        kernel, rewards, paid = reading.normalize(name, kernel, given)
        if given.tables[0].dtype != dtype:
            require_resolved("rewards", rewards, dtype)

        def stored(table: Any) -> Array:
            return jnp.array(table, dtype if jnp.issubdtype(table.dtype, jnp.floating) else jnp.int32)

        self.kernel, self.rewards = jax.tree.map(stored, kernel), jnp.array(rewards, dtype)
        self.transition_rewards = paid and [jnp.array(table, dtype) for table in paid]
        # A fixed discount stays in NumPy, so that it can set an episode's length inside `jit`.
        self.discount, self.stopping = discount.astype(dtype), jnp.asarray(1.0 - discount, dtype)
        self.undiscounted = not checks.is_traced(discount) and bool(discount == 1)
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

    @property
    def available(self) -> Array:
        """(S, A): whether each action can be taken, which is wherever its reward is not −inf."""
        return self.rewards != -np.inf

    @property
    def terminal(self) -> Array:
        """(S,): whether each state ends an episode: every available action stays in it and pays 0."""
        return jnp.asarray(terminal_states(self))

    def sample_start(self, key: Key) -> Array:
        """Draws a first state."""
        return _draw(self.initial, key)

    def sample_next(self, state: Array, action: Array, key: Key) -> Array:
        """Draws the state that follows `action` in `state`."""
        return self.sample_transition(state, action, key)[0]

    def sample_transition(self, state: Array, action: Array, key: Key) -> tuple[Array, Array]:
        """Draws one step.

        Args:
            state: A state's number.
            action: An action that is available in it.
            key: A PRNG key.

        Returns:
            The next state, and the reward: that of the transition if the model has those, else the mean.

        >>> mdp = Tabular([[[0, 1]], [[1, 0]]], [[[0, 3]], [[5, 0]]], 0.9)
        >>> print(*mdp.sample_transition(0, 0, jax.random.key(0)))
        1 3.0
        """
        parts = blocks(self.kernel)
        slot = _draw(row_entries(self.kernel, [block.probabilities for block in parts], state, action), key)
        following = row_entries(self.kernel, [block.next_states for block in parts], state, action)[slot]
        if self.transition_rewards is None:
            return following, jnp.asarray(self.rewards)[state, action]
        return following, row_entries(self.kernel, self.transition_rewards, state, action)[slot]

    def __repr__(self) -> str:
        kind = "dense" if self.kernel.next_states is None else "sparse"
        return f"Tabular({kind}, rewards {np.shape(self.rewards)}, discount {self.discount!s})"

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], bool]:
        return [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in _FIELDS], self.undiscounted

    @classmethod
    def tree_unflatten(cls, undiscounted: bool, fields: Any) -> Tabular:
        mdp = cls.__new__(cls)
        vars(mdp).update(zip(_FIELDS, fields, strict=True), undiscounted=undiscounted)
        return mdp


def terminal_states(mdp: Tabular) -> Any:
    """Returns `mdp.terminal`, in NumPy unless the model is traced."""
    kernel, rewards = (mdp.kernel, mdp.rewards) if checks.is_traced(mdp) else jax.device_get((mdp.kernel, mdp.rewards))
    moves = [
        (block.probabilities > 0) & (block.next_states != block.rows[..., None] // mdp.n_actions)
        for block in blocks(kernel)
    ]
    return ((rewards == -np.inf) | ((row_sums(kernel, moves) == 0) & (rewards == 0))).all(axis=1)


def require_tabular(mdp: Any) -> None:
    """Raises unless `mdp` is one model."""
    if not isinstance(mdp, Tabular):
        raise TypeError(f"mdp must be an rg.mdp.Tabular; got {type(mdp).__name__}")
    if mdp.rewards.ndim != 2:
        raise ValueError(f"mdp is a batch of shape {mdp.rewards.shape[:-2]}; map over it with jax.vmap")


def require_discounted(mdp: Tabular, what: str) -> None:
    if mdp.undiscounted:
        raise ValueError(
            f"{what} needs a discount below 1: the occupancy (1 − γ) Σ γᵗ Pr(sₜ, aₜ) does not exist at a discount of 1"
        )


def require_available(mdp: Tabular, name: str, table: Any) -> None:
    """Raises if probabilities (S, A) give weight to an action that is not available."""
    if not checks.is_traced(mdp.rewards):
        available = np.asarray(mdp.rewards) != -np.inf
        expected = "0 for unavailable actions (multiply by mdp.available, and normalize)"
        require_each(name, table, lambda x: available | (x == 0), expected)


def _draw(probabilities: Array, key: Key) -> Array:
    # One uniform number, where `categorical` would draw one for every state.
    return jax.random.choice(key, len(probabilities), p=probabilities).astype(jnp.int32)
