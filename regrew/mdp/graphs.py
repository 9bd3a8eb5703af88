"""Where a model can go: questions that depend only on which transitions are possible.

`matrix` is a SciPy (S·A, S) matrix with no stored zeros, and `allowed` (S, A) says which actions may be used. A chain
is a model with one action.
"""

from typing import Any

import numpy as np
import scipy

from regrew.mdp.matrices import entry_rows

NO_ACTION = -1


def closed_classes(chain: Any) -> np.ndarray:
    """Returns a number for each state's recurrent class, or −1 for a transient state."""
    _, labels = scipy.sparse.csgraph.connected_components(chain, connection="strong")
    sources = labels[entry_rows(chain)]
    return np.where(np.isin(labels, sources[sources != labels[chain.indices]]), -1, labels)


def paths(matrix: Any, allowed: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Returns the first action of each state's likeliest path to a target; NO_ACTION at a target or with no path."""
    states, actions = allowed.shape
    if not targets.any():
        return np.full(states, NO_ACTION)
    # The nodes are the states and then the pairs. Edges run backwards: next state → pair → its state.
    rows, pairs = entry_rows(matrix), np.flatnonzero(allowed)
    heads, tails = np.append(matrix.indices, states + pairs), np.append(states + rows, pairs // actions)
    lengths = np.append(np.maximum(-np.log(matrix.data), 0), np.zeros(len(pairs))) + 1e-3
    graph = scipy.sparse.csr_array(
        (lengths, (heads.astype(np.int32), tails.astype(np.int32))), (states + allowed.size,) * 2
    )
    before = scipy.sparse.csgraph.dijkstra(
        graph, indices=np.flatnonzero(targets), min_only=True, return_predecessors=True
    )[1]
    return np.where(before[:states] < 0, NO_ACTION, (before[:states] - states) % actions)


def reaches(chain: Any, targets: np.ndarray) -> np.ndarray:
    """Says which states of a chain have a path to a target."""
    return targets | (paths(chain, np.ones((len(targets), 1), bool), targets) != NO_ACTION)


def sure_paths(matrix: Any, allowed: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the actions (S, A) after which a target can be reached with probability 1, and a policy that does."""
    while True:
        actions = paths(matrix, allowed, targets)
        kept = _without_dead_ends(matrix, allowed & (targets | (actions != NO_ACTION))[:, None], targets)
        if (kept == allowed).all():
            return allowed, actions
        allowed = kept


def end_components(matrix: Any, allowed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the actions (S, A) that some policy repeats for ever, and a number for each state's component.

    An end component is a set of states with actions that never leave it, and that connect all of it.
    """
    states, actions = allowed.shape
    rows = entry_rows(matrix)
    loops = _loops(matrix, allowed.shape)
    while True:
        used = allowed.ravel()[rows]
        edges = (rows[used] // actions).astype(np.int32), matrix.indices[used].astype(np.int32)
        graph = scipy.sparse.csr_array((np.ones(used.sum()), edges), (states, states))
        _, labels = scipy.sparse.csgraph.connected_components(graph, connection="strong")
        leaving = _any_in_row(rows, labels[rows // actions] != labels[matrix.indices], allowed.shape)
        if not (allowed & leaving).any():
            return allowed, labels
        allowed = _without_dead_ends(matrix, allowed & ~leaving, np.zeros(states, bool)) | (allowed & loops)


def _without_dead_ends(matrix: Any, allowed: np.ndarray, exempt: np.ndarray) -> np.ndarray:
    """Drops each action that may lead to a state with no way out, until none is left. Exempt states need no way out."""
    into, loops = matrix.T.tocsr(), _loops(matrix, allowed.shape)
    moves, live = allowed & ~loops, np.ones(len(allowed), bool)
    suspects = np.arange(len(allowed))
    while len(dead := suspects[live[suspects] & ~exempt[suspects] & ~moves[suspects].any(axis=1)]):
        live[dead] = False
        states, actions = np.divmod(into[dead].indices, allowed.shape[1])
        moves[states, actions] = False
        suspects = np.unique(states)
    return moves | (allowed & loops & live[:, None])


def _loops(matrix: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Says which actions stay in place for certain."""
    rows = entry_rows(matrix)
    return ~_any_in_row(rows, rows // shape[1] != matrix.indices, shape)


def _any_in_row(rows: np.ndarray, flags: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return np.bincount(rows[flags], minlength=shape[0] * shape[1]).reshape(shape) > 0
