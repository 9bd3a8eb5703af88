"""Small MDPs with known answers, and plain NumPy to solve others."""

import itertools

import numpy as np

from regrew import mdp

M_TRANSITIONS = np.array(
    [[[0.9, 0.1, 0], [0.2, 0.8, 0]], [[0.7, 0.3, 0], [0, 0.4, 0.6]], [[0, 0.5, 0.5], [0.3, 0, 0.7]]]
)
M_REWARDS = np.array([[0.3, 0], [0.5, 0], [0.2, 1]])


def three_states():
    return mdp.Tabular(M_TRANSITIONS, M_REWARDS, 0.9, [1, 0, 0])


def restricted():
    """Returns `three_states` without its best action, whose row is empty, and its rewards."""
    rewards = np.where(M_REWARDS == 1, -np.inf, M_REWARDS)
    return mdp.Tabular(M_TRANSITIONS * (rewards > -np.inf)[..., None], rewards, 0.9, [1, 0, 0]), rewards


def gamble():
    """In state 0, action 0 is safe and returns 10; always gambling on action 1 returns 720/109."""
    return mdp.Tabular([[[1, 0], [0.9, 0.1]], [[1, 0], [1, 0]]], [[1, 0], [8, 8]], 0.9, [1, 0])


def random_tables(seed, states=3, actions=2):
    rng = np.random.default_rng(seed)
    return rng.dirichlet(np.full(states, 0.3), (states, actions)), rng.normal(size=(states, actions))


def tables(model):
    """Returns a model's dense transitions and rewards in float64."""
    probabilities, next_states = (table if table is None else np.asarray(table) for table in model.kernel)
    transitions = probabilities.astype(float)
    if next_states is not None:
        transitions = np.zeros((*model.rewards.shape, model.n_states))
        np.add.at(transitions, (*np.indices(next_states.shape)[:2], next_states), probabilities)
    return transitions / transitions.sum(-1, keepdims=True), np.asarray(model.rewards, float)


def resolvent(transitions, policy, discount):
    return np.linalg.inv(np.eye(len(policy)) - discount * np.einsum("sa,sat->st", policy, transitions))


def values_of(transitions, rewards, policy, discount):
    return resolvent(transitions, policy, discount) @ (policy * rewards).sum(1)


def occupancy_of(transitions, initial, policy, discount):
    return (1 - discount) * (np.asarray(initial) @ resolvent(transitions, policy, discount))[:, None] * policy


def by_enumeration(transitions, rewards, discount):
    states, actions = rewards.shape
    choices = itertools.product(range(actions), repeat=states)
    return np.max([values_of(transitions, rewards, np.eye(actions)[list(c)], discount) for c in choices], 0)


def by_policy_iteration(transitions, rewards, discount):
    values, last = np.zeros(len(rewards)), np.inf
    while np.abs(values - last).max() > 1e-8:
        greedy = np.eye(rewards.shape[1])[(rewards + discount * transitions @ values).argmax(1)]
        values, last = values_of(transitions, rewards, greedy, discount), values
    return values
