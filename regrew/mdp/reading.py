"""A model's transitions and rewards, from the layouts that people hold them in."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy

from regrew.core import checks
from regrew.mdp import matrices
from regrew.mdp.kernel import AnyKernel, Kernel, Ragged, blocks, row_sums
from regrew.mdp.tables import as_table, place, require_each, require_sums


class Rewards(NamedTuple):
    """Rewards as they were given.

    Attributes:
        tables: One (S, A) table, or the rewards of transitions, laid out like `blocks(kernel)`.
        marked: (S, A): where some next state has a reward of −inf. None for an (S, A) table.
    """

    tables: list[Any]
    marked: Any = None


def read_transitions(transitions: Any) -> AnyKernel:
    """Returns the unchecked kernel of a dense table, or of sparse matrices."""
    if matrices.holds_sparse(transitions):
        return matrices.to_kernel(matrices.stack("transitions", transitions))
    table = as_table("transitions", transitions)
    if table.ndim != 3 or table.shape[0] != table.shape[2]:
        raise ValueError(
            "transitions must have the layout (S, A, S): state, action, next state; got shape "
            f"{table.shape}. A table laid out as (A, S, S) needs np.stack(transitions, axis=1)"
        )
    _refuse_square_list("transitions", transitions, table)
    return Kernel(table, None)


def read_rewards(rewards: Any, kernel: AnyKernel, by_action: bool = False) -> Rewards:
    """Reads R(s, a) or R(s, a, s′). `by_action` says that the transitions came as one matrix for each action."""
    states, actions, _ = kernel.probabilities.shape
    if scipy.sparse.issparse(rewards) and rewards.shape == (states, actions):
        rewards = rewards.toarray()
    if matrices.holds_sparse(rewards) or (by_action and matrices.is_list_of_matrices(rewards)):
        return _from_matrix(matrices.stack("rewards", rewards), kernel)
    table = as_table("rewards", rewards)
    if table.shape == (states, actions):
        return Rewards([table])
    if table.shape != (states, actions, states):
        raise ValueError(
            f"rewards must be (S, A) or (S, A, S), with S = {states} and A = {actions}; got shape {table.shape}"
        )
    _refuse_square_list("rewards", rewards, table)
    if by_action and states == actions > 1:
        raise ValueError(
            f"rewards of shape {table.shape} are ambiguous beside one transition matrix for each action: they "
            "could be (S, A, S) or (A, S, S). Pass a list with one (S, S) matrix for each action"
        )
    flat = _numpy_for(table, kernel).asarray(table).reshape(-1, states)
    tables = [flat[block.rows[..., None], block.next_states] for block in blocks(kernel)]
    return Rewards(tables, (table == -np.inf).any(axis=-1))


def by_successor(rewards: Any) -> Rewards:
    """Reads rewards that are laid out like the successors, (S, A, K)."""
    return Rewards([rewards], (rewards == -np.inf).any(axis=-1))


def normalize(name: str, kernel: AnyKernel, rewards: Rewards) -> tuple[AnyKernel, Any, list[Any] | None]:
    """Checks a model, and returns its kernel, its mean rewards (S, A) and any rewards of transitions.

    Whatever row an unavailable action came with, it stays in place, so that every row is a distribution.
    """
    xp, parts = _numpy_for(kernel, rewards), blocks(kernel)
    sums = row_sums(kernel, [block.probabilities for block in parts])
    empty = ~(sums > 0)
    if rewards.marked is None:
        paid, unavailable = None, rewards.tables[0] == -np.inf
    else:
        paid = [xp.where(block.probabilities > 0, table, 0) for block, table in zip(parts, rewards.tables, strict=True)]
        unavailable = (row_sums(kernel, [table == -np.inf for table in paid]) > 0) | (empty & rewards.marked)
    # The kernel must not depend on traced rewards, or mapping over them would copy it.
    ignored = empty if checks.is_traced(unavailable) else unavailable
    kernel = _distributions(name, kernel, sums, ignored)
    if paid is None:
        means = rewards.tables[0]
    else:
        paid = [xp.where(table == -np.inf, 0, table) for table in paid]
        means = row_sums(kernel, [block.probabilities * x for block, x in zip(blocks(kernel), paid, strict=True)])
    means = xp.where(unavailable, -np.inf, xp.where(empty, np.nan, means))
    require_each("rewards", np.where(unavailable, 0, means) if xp is np else means, np.isfinite, "finite")
    if xp is np and (stuck := unavailable.all(axis=1)).any():
        raise ValueError(
            f"rewards leave no action available in state {stuck.argmax()}. If episodes end there, give it an "
            "action that stays in place and pays 0"
        )
    return kernel, means, paid


def _distributions(name: str, kernel: AnyKernel, sums: Any, ignored: Any) -> AnyKernel:
    """Returns the kernel with its rows checked and scaled to sum to 1. The `ignored` ones stay in place."""
    xp, parts = _numpy_for(kernel, ignored), blocks(kernel)
    tables = [xp.where(ignored.ravel()[block.rows, None], 0.0, block.probabilities) for block in parts]
    if xp is np:
        for block, table in zip(parts, tables, strict=True):
            if not (right := table >= 0).all():
                index = tuple(np.argwhere(~right)[0])
                pair = np.unravel_index(block.rows[index[:-1]], sums.shape)
                raise ValueError(f"{name} must be non-negative probabilities; got {table[index]!s}{place(pair)}")
        sums = np.where(ignored, 1, sums)
        require_sums(name, sums, "" if sums.all() else ". Only an action with a reward of −inf may have an empty row")
        tables = [table / sums.ravel()[block.rows, None] for block, table in zip(parts, tables, strict=True)]

    states, slots = np.arange(len(sums), dtype=np.int32)[:, None, None], np.arange(tables[0].shape[-1])
    if kernel.next_states is None:
        return Kernel(xp.where(ignored[..., None], slots == states, tables[0]), None)
    probabilities = xp.where(ignored[..., None], slots == 0, tables[0])
    next_states = xp.where(ignored[..., None], states, kernel.next_states)
    long_rows = tuple(block._replace(probabilities=table) for block, table in zip(parts[1:], tables[1:], strict=True))
    return Ragged(probabilities, next_states, long_rows) if long_rows else Kernel(probabilities, next_states)


def _from_matrix(matrix: Any, kernel: AnyKernel) -> Rewards:
    states, actions, _ = kernel.probabilities.shape
    if matrix.shape != (states * actions, states):
        raise ValueError(
            f"rewards must hold {actions} matrices of shape {(states, states)}, one for each action; got "
            f"{matrix.shape[0] // matrix.shape[1]} of shape {(matrix.shape[1],) * 2}"
        )
    matrix.sum_duplicates()
    places = [np.broadcast_arrays(block.rows[..., None], block.next_states) for block in blocks(kernel)]
    tables = [matrix[rows.ravel(), columns.ravel()].reshape(rows.shape) for rows, columns in places]
    marked = np.bincount(matrices.entry_rows(matrix), matrix.data == -np.inf, states * actions) > 0
    return Rewards(tables, marked.reshape(states, actions))


def _refuse_square_list(name: str, value: Any, table: Any) -> None:
    if matrices.is_list_of_matrices(value) and table.shape[0] == table.shape[1] > 1:
        raise ValueError(
            f"{name} as a list of {len(table)} square matrices is ambiguous. Pass np.stack({name}, axis=1) if "
            f"there is one for each action, or np.stack({name}) if there is one for each state"
        )


def _numpy_for(*trees: Any) -> Any:
    return jnp if checks.is_traced(trees) else np
