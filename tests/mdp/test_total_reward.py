"""A discount of 1."""

import itertools

import jax
import numpy as np
import pytest
from mdp import models
from scipy import optimize, sparse
from scipy.special import logsumexp

from regrew import mdp, qreps

NO = -np.inf


def graph(next_states, rewards, start=0):
    """Returns a deterministic model."""
    states = np.eye(len(rewards))
    return mdp.Tabular(states[next_states], rewards, 1, states[start])


def total_by_doubling(transitions, rewards, policy):
    """Returns the expected reward over 2²⁴ steps."""
    chain, total = np.einsum("sa,sat->st", policy, transitions), np.sum(policy * np.where(policy > 0, rewards, 0), 1)
    for _ in range(24):
        chain, total = chain @ chain, total + chain @ total
    return total


@pytest.mark.parametrize(
    ("name", "expected"),
    [("FrozenLake-v1", 14 / 17), ("FrozenLake8x8-v1", 1), ("CliffWalking-v1", -13), ("Taxi-v4", 7.93)],
)
def test_the_policy_really_earns_the_optimal_total(name, expected):
    model = mdp.from_gymnasium(name, 1)
    solution, start = mdp.solve(model), np.asarray(model.initial)
    assert solution.converged
    assert start @ np.asarray(solution.values) == pytest.approx(expected, rel=1e-6)
    earned = total_by_doubling(*models.tables(model), np.asarray(solution.policy, float))
    np.testing.assert_allclose(solution.values, earned, atol=1e-5)


@pytest.mark.parametrize(
    ("model", "values", "actions"),
    [
        pytest.param(graph([[0, 1], [1, 1]], [[0, 1], [0, 0]]), [1, 0], [1], id="waiting is free but earns nothing"),
        pytest.param(graph([[0, 1], [1, 1]], [[0, 0], [0, 0]]), [0, 0], [1], id="a tie goes to ending"),
        pytest.param(graph([[2, 1], [2, 0], [2, 2]], [[-1, 0], [-1, 0], [0, 0]]), [0, 0, 0], [1, 1], id="idling wins"),
        pytest.param(graph([[1, 2], [0, 2], [2, 2]], [[1, 0], [-1, 0], [0, 0]]), [1, 0, 0], [0, 1], id="even cycle"),
        pytest.param(graph([[1, 2], [1, 1], [2, 2]], [[9, 1], [-1, NO], [NO, 0]]), [1, NO, 0], [1, 0, 1], id="a trap"),
    ],
)
def test_cycles(model, values, actions):
    solution = mdp.solve(model)
    np.testing.assert_allclose(solution.values, values)
    np.testing.assert_array_equal(np.argmax(np.asarray(solution.policy), 1)[: len(actions)], actions)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (graph([[1, 2], [0, 2], [2, 2]], [[2, 0], [-1, 0], [0, 0]]), "unbounded: from state 0"),
        (graph([[1], [1]], [[0], [1]]), "unbounded: from state 1"),
        (graph([[1], [1]], [[0], [-1]]), "unbounded below: from state 0"),
        (graph([[1], [0]], [[1], [-1]]), "undefined"),
        (graph([[1, 2], [0, 2], [2, 2]], [[1, -5], [-1, -5], [0, 0]]), "undefined"),
    ],
)
def test_a_total_that_does_not_exist_is_refused(model, reason):
    with pytest.raises(ValueError, match=f"total reward is {reason}"):
        mdp.solve(model)


def test_random_models_match_enumeration():
    outcomes = []
    for seed in range(40):
        rng = np.random.default_rng(seed)
        transitions = np.eye(5)[rng.integers(5, size=(5, 2, 2))].mean(2)
        rewards = rng.normal(size=(5, 2)) * rng.integers(2, size=(5, 2))
        transitions[4], rewards[4] = np.eye(5)[4], 0
        policies = np.eye(2)[[(*actions, 0) for actions in itertools.product(range(2), repeat=4)]]
        best = np.max([total_by_doubling(transitions, rewards, policy) for policy in policies], 0)
        model = mdp.Tabular(transitions, rewards, 1)
        outcomes.append(np.abs(best).max() < 1e3)
        if outcomes[-1]:
            solution = mdp.solve(model)
            np.testing.assert_allclose(solution.values, best, atol=1e-5)
            np.testing.assert_allclose(
                total_by_doubling(transitions, rewards, np.asarray(solution.policy)), best, atol=1e-5
            )
        else:
            with pytest.raises(ValueError, match="unbounded"):
                mdp.solve(model)
    assert 0 < np.mean(outcomes) < 1


def test_an_improper_policy_is_worth_its_limit():
    model = graph([[1, 4], [1, 2], [3, 2], [2, 4], [4, 4]], [[5, 3], [-1, 0], [1, 0], [-2, 1], [0, 0]])
    np.testing.assert_allclose(mdp.state_values(model, np.eye(2)[[1, 0, 0, 0, 0]]), [3, NO, NO, NO, 0])
    np.testing.assert_allclose(mdp.state_values(model, np.eye(2)[[0, 1, 1, 0, 0]]), [5, 0, 0, -2, 0])
    assert mdp.value(model, np.eye(2)[[1, 0, 0, 0, 0]]) == 3
    even = graph([[1, 4], [0, 2], [3, 2], [2, 4], [4, 4]], [[1, 3], [-1, 0], [1, 0], [-2, 1], [0, 0]])
    with pytest.raises(ValueError, match="undefined"):
        mdp.value(even, np.eye(2)[[0, 0, 0, 0, 0]])


def test_the_entropy_bonus_ends_with_the_episode():
    model = mdp.grid_world(3, 3, 1)
    transitions, rewards = models.tables(model)
    values = np.zeros(9)
    for _ in range(500):
        values = np.append(0.5 * logsumexp((rewards + transitions @ values)[:8] / 0.5, axis=1), 0)
    solution = mdp.solve(model, temperature=0.5)
    assert solution.converged
    np.testing.assert_allclose(solution.values, values, rtol=1e-6)
    with pytest.raises(ValueError, match=r"unbounded.*entropy bonus"):
        mdp.solve(model, temperature=1.5)


@pytest.mark.parametrize(
    "call",
    [
        lambda model: mdp.solve(model).occupancy,
        lambda model: mdp.occupancy(model, [[1]]),
        lambda model: qreps.exact(model, 1, 1),
        lambda model: qreps.logistic_bellman_error(model, [[0]], 1, 1, reference=[[1]]),
    ],
)
def test_there_is_no_occupancy(call):
    with pytest.raises(ValueError, match="discount below 1"):
        call(graph([[0]], [[0]]))


def test_terminal_states_stay_in_place_and_pay_nothing():
    model = graph([[0, 1], [1, 1], [0, 2], [3, 3]], [[0, 0], [0, -1], [NO, 0], [0, 0]])
    np.testing.assert_array_equal(model.terminal, [False, False, True, True])


@pytest.mark.slow
def test_totals_can_be_traced_and_differentiated(float64):
    def waiting(cost):
        return mdp.Tabular([[[1, 0], [0, 1]], [[0, 1], [0, 1]]], [[-cost, -3.0], [0.0, 0.0]], 1, [1, 0])

    solutions = jax.jit(jax.vmap(lambda cost: mdp.solve(waiting(cost))))(np.array([1.0, 0, -1]))
    np.testing.assert_array_equal(solutions.values[:, 0], [-3, 0, np.nan])
    np.testing.assert_array_equal(solutions.converged, [True, True, False])

    def total(chance):  # 2 − 2 / chance − 3
        return mdp.value(waiting(2.0), [[1 - chance, chance], [1, 0]])

    derivatives = jax.jit(jax.vmap(lambda x: (total(x), jax.grad(total)(x), jax.hessian(total)(x))))(
        np.array([0.5, 0.1])
    )
    np.testing.assert_allclose(derivatives, [[-5, -21], [8, 200], [-32, -4000]], rtol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["random", "grid"])
def test_large_models_match_a_linear_program(family, float64):
    model = mdp.grid_world(25, 25, 1) if family == "grid" else mdp.random(jax.random.key(0), 625, 3, successors=3)
    transitions, rewards = models.tables(model)
    rewards = -np.abs(rewards)
    transitions[-1], rewards[-1] = np.eye(625)[-1], 0
    bellman = sparse.csr_array((transitions - np.eye(625)[:, None])[:-1, :, :-1].reshape(-1, 624))
    expected = optimize.linprog(np.ones(624), bellman, -rewards[:-1].ravel(), bounds=(None, None)).x
    solution = mdp.solve(mdp.Tabular([sparse.csr_array(m) for m in transitions.transpose(1, 0, 2)], rewards, 1))
    assert solution.error < 1e-8
    np.testing.assert_allclose(solution.values[:-1], expected, rtol=1e-6)
