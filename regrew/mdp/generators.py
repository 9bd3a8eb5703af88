"""Standard MDPs of any size. All are sparse."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from regrew.core import checks
from regrew.core.types import Key, Scalar
from regrew.mdp.tabular import Tabular


def chain(n_states: int = 5, discount: Scalar = 0.95, *, slip: float = 0.2) -> Tabular:
    """Returns a chain that starts at its left end.

    Action 0 goes back to the start and pays 2. Action 1 moves right, and pays 10 for staying at the far end.
    With probability `slip` an action has the other one's effect.

    Args:
        n_states: The number of states.
        discount: The discount γ.
        slip: The chance that an action has the other one's effect.

    Returns:
        A `Tabular`.

    >>> import regrew as rg
    >>> rg.mdp.chain().rewards.shape
    (5, 2)
    """
    states = np.arange(checks.count("n_states", n_states, 2))
    checks.fraction("slip", slip)
    effects = np.array([[1 - slip, slip], [slip, 1 - slip]])
    targets = np.stack([np.zeros_like(states), np.minimum(states + 1, states[-1])], axis=1)
    pay = np.stack([np.full(len(states), 2), 10 * (states == states[-1])], axis=1)
    return _sparse(targets[:, None], effects, pay @ effects, discount, states == 0)


def river_swim(n_states: int = 6, discount: Scalar = 0.95) -> Tabular:
    """Returns a river that starts at its left bank, where a small reward hides a large one.

    Action 0 drifts left, and pays 0.005 at the left bank. Action 1 swims right, and pays 1 at the right
    bank: it moves left, stays and moves right with probabilities 0.05, 0.6 and 0.35, and at either bank it
    goes left or stays with 0.4 and 0.6.

    Args:
        n_states: The number of states.
        discount: The discount γ.

    Returns:
        A `Tabular`.

    >>> import regrew as rg
    >>> rg.mdp.river_swim().rewards.shape
    (6, 2)
    """
    states = np.arange(checks.count("n_states", n_states, 2))
    targets = np.clip(states[:, None] + [-1, 0, 1], 0, states[-1])
    probabilities = np.tile([[1, 0, 0], [0.05, 0.6, 0.35]], (len(states), 1, 1))
    probabilities[[0, -1], 1] = 0.4, 0, 0.6
    rewards = np.stack([0.005 * (states == 0), states == states[-1]], axis=1)
    return _sparse(targets[:, None], probabilities, rewards, discount, states == 0)


def grid_world(
    height: int,
    width: int,
    discount: Scalar = 0.99,
    *,
    slip: float = 0.2,
    walls: Sequence[tuple[int, int]] = (),
) -> Tabular:
    """Returns a grid to cross from the top left cell to the bottom right one, at a reward of −1 a step.

    State `row * width + column` is a cell, and the actions move up, right, down and left. With probability
    `slip` a move turns to one side or the other. A move off the grid or into one of the cells `walls` stays
    in place. The goal absorbs, and so does a wall, which is never entered.

    Args:
        height: The number of rows.
        width: The number of columns.
        discount: The discount γ.
        slip: The chance that a move turns aside.
        walls: Cells, as (row, column).

    Returns:
        A `Tabular`.

    >>> import regrew as rg
    >>> rg.mdp.grid_world(3, 4, walls=[(1, 1)]).rewards.shape
    (12, 4)
    """
    height, width = checks.count("height", height), checks.count("width", width)
    checks.fraction("slip", slip)
    cells = np.arange(height * width)
    corners = {(0, 0), (height - 1, width - 1)}
    blocked = np.zeros((height, width), bool)
    for row, column in walls:
        if not (0 <= row < height and 0 <= column < width) or (row, column) in corners:
            raise ValueError(f"walls must be cells other than the start and the goal; got {(row, column)}")
        blocked[row, column] = True

    rows, columns = np.divmod(cells[:, None], width)
    rows, columns = (
        np.clip(rows + np.array([-1, 0, 1, 0]), 0, height - 1),
        np.clip(columns + np.array([0, 1, 0, -1]), 0, width - 1),
    )
    absorbing = blocked.ravel() | (cells == cells[-1])
    moves = np.where(blocked[rows, columns] | absorbing[:, None], cells[:, None], rows * width + columns)
    turns = (np.arange(4)[:, None] + [0, -1, 1]) % 4
    rewards = np.where(absorbing[:, None], 0.0, np.full(4, -1.0))
    return _sparse(moves[:, turns], [1 - slip, slip / 2, slip / 2], rewards, discount, cells == 0)


def random(key: Key, n_states: int, n_actions: int, discount: Scalar = 0.95, *, successors: int = 5) -> Tabular:
    """Returns an MDP with rewards uniform on [0, 1] and a uniform start.

    Each state and action has `successors` next states, drawn with replacement, whose probabilities are
    uniform on the simplex. `jax.vmap` over keys gives a batch.

    Args:
        key: A PRNG key.
        n_states: The number of states.
        n_actions: The number of actions.
        discount: The discount γ.
        successors: The next states of each state and action.

    Returns:
        A `Tabular`.

    >>> import jax, regrew as rg
    >>> rg.mdp.random(jax.random.key(0), 10, 3).rewards.shape
    (10, 3)
    """
    sizes = {"n_states": n_states, "n_actions": n_actions, "successors": successors}
    shape = tuple(checks.count(name, size) for name, size in sizes.items())
    next_states, probabilities, rewards = _random_tables(checks.key(key), shape)
    return Tabular.sparse(next_states, probabilities, rewards, discount)


@jax.jit(static_argnames="shape")
def _random_tables(key: Key, shape: tuple[int, ...]) -> tuple[jax.Array, jax.Array, jax.Array]:
    keys = jax.random.split(key, 3)
    weights = jax.random.exponential(keys[1], shape) + 1e-30  # a draw can be exactly 0
    return (
        jax.random.randint(keys[0], shape, 0, shape[0], jnp.int32),
        weights / weights.sum(axis=-1, keepdims=True),
        jax.random.uniform(keys[2], shape[:2]),
    )


def _sparse(next_states: Any, probabilities: Any, rewards: Any, discount: Scalar, start: Any) -> Tabular:
    next_states, probabilities = np.broadcast_arrays(next_states, probabilities)
    return Tabular.sparse(next_states, probabilities, rewards, discount, start)
