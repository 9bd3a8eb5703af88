"""SciPy's sparse matrices, to and from kernels. A matrix has the row state·A + action, and a column for each state."""

from typing import Any

import numpy as np
import scipy

from regrew.mdp.kernel import AnyKernel, Kernel, Ragged, RowBlock, blocks
from regrew.mdp.tables import as_table, require_real

# Padding makes a kernel's main table, and each group of its long rows, at most this many times their entries.
_PADDING = 3


def holds_sparse(value: Any) -> bool:
    """Says whether `value` is a SciPy sparse matrix, or a list with one in it."""
    return scipy.sparse.issparse(value) or (_is_list(value) and any(map(scipy.sparse.issparse, value)))


def is_list_of_matrices(value: Any) -> bool:
    return _is_list(value) and len(value) > 0 and all(getattr(part, "ndim", None) == 2 for part in value)


def stack(name: str, value: Any) -> Any:
    """Returns the (S·A, S) matrix of a list of (S, S) matrices, one for each action, or of a sparse (S, A, S) array."""
    if scipy.sparse.issparse(value):
        if value.ndim != 3 or value.shape[0] != value.shape[2]:
            raise ValueError(
                f"{name} as one sparse matrix of shape {value.shape} is ambiguous: its rows could run through the "
                "states or the actions first. Pass a list of (S, S) matrices, one for each action: "
                "[matrix[a::A] for a in range(A)] if the row is state·A + action"
            )
        require_real(name, value.dtype)
        return scipy.sparse.csr_array(value.reshape((-1, value.shape[2])), dtype=_floating(value.dtype), copy=True)
    parts = [part if scipy.sparse.issparse(part) else as_table(name, part) for part in value]
    states = parts[0].shape[-1] if parts[0].ndim else 0
    if any(part.shape != (states, states) for part in parts) or not states:
        shapes = list(dict.fromkeys(part.shape for part in parts))
        raise ValueError(f"{name} must hold one (S, S) matrix for each action; got shapes {shapes}")
    for part in parts:
        require_real(name, part.dtype)
    by_action: Any = scipy.sparse.vstack(
        [scipy.sparse.csr_array(part, dtype=_floating(part.dtype)) for part in parts], "csr"
    )
    return by_action[np.arange(by_action.shape[0]).reshape(-1, states).T.ravel()]


def to_kernel(matrix: Any) -> AnyKernel:
    """Returns a kernel of NumPy arrays, whose size is proportional to the matrix's non-zeros and rows."""
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    lengths, states = np.diff(matrix.indptr), matrix.shape[1]

    def padded(rows: np.ndarray, counts: np.ndarray) -> RowBlock:
        filled = np.arange(max(counts.max(), 1)) < counts[:, None]
        entries = (matrix.indptr[rows, None] + np.arange(filled.shape[1]))[filled]
        block = RowBlock(rows.astype(np.int32), np.zeros(filled.shape, matrix.dtype), np.zeros(filled.shape, np.int32))
        block.probabilities[filled], block.next_states[filled] = matrix.data[entries], matrix.indices[entries]
        return block

    longest_short = _PADDING * max(lengths.mean(), 1)
    groups = np.ceil(np.log(np.maximum(lengths / longest_short, 1)) / np.log(_PADDING))
    main = padded(np.arange(len(lengths)), np.where(groups == 0, lengths, 0))
    tables = [table.reshape(states, len(lengths) // states, -1) for table in (main.probabilities, main.next_states)]
    members = [np.flatnonzero(groups == group) for group in np.unique(groups[groups > 0])]
    long_rows = tuple(padded(rows, lengths[rows]) for rows in members)
    return Ragged(tables[0], tables[1], long_rows) if long_rows else Kernel(*tables)


def to_matrix(kernel: AnyKernel) -> Any:
    """Returns a kernel as a float64 matrix with no stored zeros, whose rows sum to 1."""
    entries = []
    for block in blocks(kernel):
        table = np.broadcast_arrays(np.asarray(block.rows)[..., None], block.next_states, block.probabilities)
        entries.append([column[table[2] > 0] for column in table])
    rows, next_states, probabilities = map(np.concatenate, zip(*entries, strict=True))
    *shape, _ = kernel.probabilities.shape
    probabilities = probabilities / np.bincount(rows, probabilities)[rows]
    return scipy.sparse.csr_array((probabilities, (rows, next_states)), (np.prod(shape), shape[0]))


def entry_rows(matrix: Any) -> np.ndarray:
    """Returns the row of each stored entry."""
    return np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or (
        isinstance(value, np.ndarray) and value.dtype == object and value.ndim == 1
    )


def _floating(dtype: Any) -> Any:
    return np.float32 if dtype.kind not in "biu" and dtype.itemsize <= 4 else np.float64
