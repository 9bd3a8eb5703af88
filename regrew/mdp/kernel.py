"""Transition probabilities, dense or sparse, as a linear map."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from regrew.core.devices import contract
from regrew.core.types import Array

_UNROLLED = 16


def take(table: Array, indices: Array) -> Array:
    """Returns `table[indices]` for indices known to be in range."""
    return table.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


class Kernel(NamedTuple):
    """Distributions over next states: one for each (state, action), or under a policy for each state.

    Attributes:
        probabilities: (S, A, K), or (S, K) under a policy.
        next_states: Shaped alike. None in a dense kernel, where K = S and entry k leads to state k.
    """

    probabilities: Array
    next_states: Array | None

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

    def choosing(self, actions: Array) -> "Kernel":
        """Returns the chain of states under one action for each state."""
        states, n_actions, width = self.probabilities.shape
        rows = jnp.arange(states, dtype=actions.dtype) * n_actions + actions
        return jax.tree.map(lambda table: take(table.reshape(-1, width), rows), self)

    def following(self, policy: Array) -> "Kernel":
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
