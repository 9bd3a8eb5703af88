"""Gymnasium's toy-text environments as tabular models."""

from __future__ import annotations

from typing import Any

import numpy as np

from regrew.core import checks
from regrew.core.types import Scalar
from regrew.mdp.tabular import Tabular


def from_gymnasium(env: Any, discount: Scalar) -> Tabular:
    """Returns the model of an environment, or of its id, that lists its transitions in `unwrapped.P`.

    The states keep their numbers, and one is added at the end: an absorbing state with no reward, to which
    every terminating transition leads. Gymnasium's own tables let play go on after the end. Wrappers, and so
    the time limit, are no part of the model.

    Args:
        env: A Gymnasium environment, or its id.
        discount: γ, in [0, 1].

    Returns:
        A sparse model, with the reward of each transition.

    >>> from_gymnasium("FrozenLake-v1", 0.99).n_states
    17
    """
    if isinstance(env, str):
        env = checks.optional("gymnasium", "envs").make(env)
    env = getattr(env, "unwrapped", env)
    if not hasattr(env, "P"):
        raise TypeError(f"env must list its transitions in env.unwrapped.P, as FrozenLake and Taxi do; {env} does not")
    if getattr(env, "fickle_passenger", False):
        raise ValueError("Taxi's fickle passenger acts outside env.unwrapped.P, so the table is not its model")

    end, actions = len(env.P), len(env.P[0])
    width = max(len(env.P[state][action]) for state, action in np.ndindex(end, actions))
    width += width == end + 1  # with as many successors as states, the rewards' layout would be ambiguous
    next_states = np.full((end + 1, actions, width), end)
    probabilities, rewards = np.zeros(next_states.shape), np.zeros(next_states.shape)
    probabilities[end, :, 0] = 1
    for state, action in np.ndindex(end, actions):
        for slot, (probability, next_state, reward, terminated) in enumerate(env.P[state][action]):
            next_states[state, action, slot] = end if terminated else next_state
            probabilities[state, action, slot] = probability
            rewards[state, action, slot] = reward
    initial = getattr(env, "initial_state_distrib", np.full(end, 1 / end))
    return Tabular.sparse(next_states, probabilities, rewards, discount, np.append(initial, 0))
