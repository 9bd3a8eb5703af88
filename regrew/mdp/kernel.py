"""Transition probabilities, dense or sparse, as a linear map."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from regrew.core import checks
from regrew.core.devices import broadcasting, contract
from regrew.core.types import Array

_UNROLLED = 16


def take(table: Array, indices: Array) -> Array:
    """Returns `table[indices]` for indices known to be in range."""
    return table.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


class RowBlock(NamedTuple):
    """Some rows of a kernel, padded to one width. The row of a state and an action is state·A + action."""

    rows: Any  # (R,), ascending
    probabilities: Any  # (R, K)
    next_states: Any  # (R, K)


class Kernel(NamedTuple):
    """Distributions over next states: one for each (state, action), or under a policy for each state.

    Attributes:
        probabilities: (S, A, K), or (S, K) under a policy.
        next_states: Shaped alike. None in a dense kernel, where K = S and entry k leads to state k.
    """

    probabilities: Array
    next_states: Array | None

    @property
    def long_rows(self) -> tuple[RowBlock, ...]:
        return ()

    def expect(self, values: Array) -> Array:
        """Returns P·values, the mean value of the next state."""
        if self.next_states is None:
            return contract(self.probabilities, values)
        return self._mean(values, 0)

    def drift(self, values: Array) -> Array:
        """Returns P·values − values. It subtracts first, so large values that differ little lose nothing."""
        return self._mean(values, jnp.expand_dims(values, range(1, self.probabilities.ndim - 1)))

    def push(self, mass: Array) -> Array:
        """Returns Pᵀ·mass: where the mass on each row is one step later."""
        if self.next_states is None:
            return contract(mass, self.probabilities, mass.ndim)
        arrivals = jnp.zeros(len(mass), mass.dtype).at[self.next_states]
        flow = mass[..., None] * self.probabilities
        return arrivals.add(flow, mode="promise_in_bounds", wrap_negative_indices=False)

    def choosing(self, actions: Array) -> Kernel:
        """Returns the chain of states under one action for each state."""
        states, n_actions, width = self.probabilities.shape
        rows = jnp.arange(states, dtype=actions.dtype) * n_actions + actions
        return jax.tree.map(lambda table: take(table.reshape(-1, width), rows), self)

    def following(self, policy: Array) -> Kernel:
        """Returns the chain of states under action probabilities (S, A)."""
        joint = policy[..., None] * self.probabilities
        if self.next_states is None:
            return Kernel(joint.sum(axis=1), None)
        return Kernel(joint.reshape(len(policy), -1), self.next_states.reshape(len(policy), -1))

    def dense(self) -> Array:
        """Returns the probabilities with one entry for every next state."""
        if self.next_states is None:
            return self.probabilities
        *rows, _ = jnp.indices(self.next_states.shape, sparse=True)
        shape = (*self.next_states.shape[:-1], len(self.next_states))
        return jnp.zeros(shape, self.probabilities.dtype).at[*rows, self.next_states].add(self.probabilities)

    @broadcasting
    def _mean(self, values: Array, origin: Array | int) -> Array:
        """Returns the mean of values[next state] − origin."""
        probabilities, states = self
        if probabilities.shape[-1] > _UNROLLED * (2 if states is None else 1):
            there = values if states is None else take(values, states)
            return jnp.sum(probabilities * (there - jnp.expand_dims(origin, -1)), axis=-1)

        # Term by term: XLA sums a short axis slowly, and for a single gather copies all the indices in every sweep.
        def term(k: int) -> Array:
            return probabilities[..., k] * ((values[k] if states is None else take(values, states[..., k])) - origin)

        return functools.reduce(jnp.add, map(term, range(probabilities.shape[-1])))


class Ragged(NamedTuple):
    """A sparse kernel whose longest rows are kept apart, so that the others need not be padded to their length.

    Attributes:
        probabilities: As in `Kernel`, with zeros in the long rows.
        next_states: As in `Kernel`.
        long_rows: The long rows, grouped by length.
    """

    probabilities: Array
    next_states: Array
    long_rows: tuple[RowBlock, ...]

    @property
    def short(self) -> Kernel:
        return Kernel(self.probabilities, self.next_states)

    def expect(self, values: Array) -> Array:
        return self._plus_long(self.short.expect(values), lambda block: values[block.next_states])

    def drift(self, values: Array) -> Array:
        return self._plus_long(
            self.short.drift(values), lambda block: values[block.next_states] - values[self._states(block), None]
        )

    def push(self, mass: Array) -> Array:
        arrivals = self.short.push(mass)
        for block in self.long_rows:
            arrivals = arrivals.at[block.next_states].add(mass.ravel()[block.rows, None] * block.probabilities)
        return arrivals

    def choosing(self, actions: Array) -> Ragged:
        chosen = jax.nn.one_hot(actions, self.probabilities.shape[1], dtype=self.probabilities.dtype)
        return self._chain(self.short.choosing(actions), chosen)

    def following(self, policy: Array) -> Ragged:
        return self._chain(self.short.following(policy), policy)

    def dense(self) -> Array:
        table = self.short.dense()
        flat = table.reshape(-1, len(table))
        for block in self.long_rows:
            flat = flat.at[block.rows[:, None], block.next_states].add(block.probabilities)
        return flat.reshape(table.shape)

    def _states(self, block: RowBlock) -> Array:
        return block.rows // math.prod(self.probabilities.shape[1:-1])

    def _plus_long(self, means: Array, outcomes: Callable[[RowBlock], Array]) -> Array:
        flat = means.ravel()
        for block in self.long_rows:
            flat = flat.at[block.rows].add(jnp.sum(block.probabilities * outcomes(block), axis=-1))
        return flat.reshape(means.shape)

    def _chain(self, short: Kernel, policy: Array) -> Ragged:
        assert short.next_states is not None
        long_rows = tuple(
            RowBlock(self._states(block), policy.ravel()[block.rows, None] * block.probabilities, block.next_states)
            for block in self.long_rows
        )
        return Ragged(short.probabilities, short.next_states, long_rows)


AnyKernel = Kernel | Ragged


def blocks(kernel: AnyKernel) -> list[RowBlock]:
    """Returns all of a kernel's entries: first its main table, whose rows keep their shape, then its long rows."""
    *shape, width = kernel.probabilities.shape
    next_states = np.arange(width, dtype=np.int32) if kernel.next_states is None else kernel.next_states
    rows = np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
    return [RowBlock(rows, kernel.probabilities, next_states), *kernel.long_rows]


def row_sums(kernel: AnyKernel, tables: Sequence[Any]) -> Any:
    """Adds up each row of `tables`, which are laid out like `blocks(kernel)`. Unless traced, it uses float64."""
    traced = checks.is_traced((kernel, tables))
    main, *long = (jnp.sum(table, -1) if traced else np.asarray(table).sum(-1, np.float64) for table in tables)
    sums: Any = main.ravel()
    for block, part in zip(kernel.long_rows, long, strict=True):
        sums = sums.at[block.rows].add(part) if traced else sums + np.bincount(block.rows, part, len(sums))
    return sums.reshape(main.shape)


def row_entries(kernel: AnyKernel, tables: Sequence[Any], state: Array, action: Array) -> Array:
    """Returns one row of `tables`, which are laid out like `blocks(kernel)`, padded with zeros."""
    row = state * kernel.probabilities.shape[1] + action
    pieces = [jnp.asarray(tables[0])[state, action] if np.ndim(tables[0]) > 1 else tables[0]]
    for block, table in zip(kernel.long_rows, tables[1:], strict=True):
        at = jnp.minimum(jnp.searchsorted(block.rows, row), len(block.rows) - 1)
        pieces.append(jnp.where(block.rows[at] == row, table[at], 0))
    return jnp.concatenate(pieces)
