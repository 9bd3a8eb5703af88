import gymnasium
import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest
from mdp import models
from scipy.special import logsumexp, softmax

from regrew import mdp


def test_three_states():
    solution = mdp.solve(models.three_states())
    np.testing.assert_allclose(solution.values, [4.35874439, 4.96412556, 5.88340807], rtol=4e-6)
    np.testing.assert_array_equal(solution.policy, [[0, 1]] * 3)
    expected = models.occupancy_of(models.M_TRANSITIONS, [1, 0, 0], np.asarray(solution.policy), 0.9)
    np.testing.assert_allclose(solution.occupancy, expected, atol=1e-6)


def test_forest_gets_true_values_not_only_the_right_policy():
    transitions = [[np.eye(3)[0] * 0.1 + np.eye(3)[min(s + 1, 2)] * 0.9, [1, 0, 0]] for s in range(3)]
    solution = mdp.solve(mdp.Tabular(transitions, [[0, 0], [0, 1], [4, 2]], 0.9))
    np.testing.assert_allclose(solution.values, [26.244, 29.484, 33.484], rtol=4e-6)


@pytest.mark.parametrize(
    ("name", "discount", "expected"),
    [
        ("FrozenLake-v1", 0.99, 0.54202593),
        pytest.param("FrozenLake8x8-v1", 0.99, 0.41464036, marks=pytest.mark.slow),
        ("CliffWalking-v1", 0.99, -12.24789770),
        ("CliffWalking-v1", 0.9, -(1 - 0.9**13) / 0.1),
        pytest.param("Taxi-v4", 0.99, 6.32746431, marks=pytest.mark.slow),
    ],
)
def test_gymnasium_episodes_end(name, discount, expected):
    model = mdp.from_gymnasium(gymnasium.make(name), discount)
    assert np.asarray(model.initial) @ np.asarray(mdp.solve(model).values) == pytest.approx(expected, rel=1e-5)


@hypothesis.given(st.integers(0, 10**6), st.sampled_from([0, 0.5, 0.99, 0.9999]), st.sampled_from([1e-8, 1, 1e8]))
def test_the_error_bound_holds_at_any_discount_and_scale(seed, discount, scale):
    transitions, rewards = models.random_tables(seed)
    solution = mdp.solve(mdp.Tabular(transitions, scale * rewards, discount))
    expected = models.by_enumeration(transitions, scale * rewards, discount)
    assert solution.converged
    assert np.abs(np.asarray(solution.values) - expected).max() <= solution.error <= 4e-6 * np.abs(expected).max()


@hypothesis.settings(max_examples=60)
@hypothesis.given(
    st.integers(0, 10**6),
    st.sampled_from([0.5, 0.99, 0.9999]),
    st.sampled_from([1e-20, 1e-7, 1, 1e20]),
    st.sampled_from([0, -(2**20), 2**12, 2**20]),
)
def test_the_policy_does_not_depend_on_the_rewards_units(seed, discount, scale, shift):
    transitions, rewards = models.random_tables(seed)
    # Eighths, and a scale that is a power of 2, are exact in float32 at any of the shifts.
    rewards, scale = np.round(8 * rewards.clip(-4, 4)) / 8, 2.0 ** np.round(np.log2(scale))
    solution = mdp.solve(mdp.Tabular(transitions, scale * (rewards + shift), discount))
    q = rewards + discount * transitions @ models.by_enumeration(transitions, rewards, discount)
    assert solution.converged
    np.testing.assert_array_equal(np.asarray(solution.policy).argmax(1), q.argmax(1))


@hypothesis.given(st.floats(-20, 20))
def test_the_undiscounted_policy_does_not_depend_on_the_rewards_scale(exponent):
    transitions, rewards = models.random_tables(1, 6, 3)
    transitions[0], rewards = np.eye(6)[0], -np.abs(rewards) * (np.arange(6) > 0)[:, None]
    plain, scaled = (mdp.solve(mdp.Tabular(transitions, scale * rewards, 1)) for scale in (1, 10**exponent))
    np.testing.assert_array_equal(scaled.policy, plain.policy)


def test_the_error_covers_large_rewards_that_cancel():
    transitions, rewards = np.eye(3)[[[1, 1], [0, 0], [0, 0]]], np.array([[1e4] * 2, [-1e4 + 4e-4] * 2, [0, 0]])
    solution = mdp.solve(mdp.Tabular(transitions, rewards, 0.9999))
    off = np.abs(np.asarray(solution.values) - models.by_enumeration(transitions, rewards, 0.9999)).max()
    assert 0.1 < off <= solution.error < 30  # 32 ulps of the values are 0.02


@pytest.mark.slow
def test_a_traced_temperature_may_be_zero():
    values = jax.jit(lambda heat: mdp.solve(models.three_states(), temperature=heat).values)(0.0)
    np.testing.assert_allclose(values, models.by_enumeration(models.M_TRANSITIONS, models.M_REWARDS, 0.9), rtol=1e-5)


@pytest.mark.parametrize(("discount", "tolerance"), [(0.99, 0.1), (0.99, None), (0.9999, None)])
def test_a_grid_too_large_to_factorize(discount, tolerance):
    grid = mdp.grid_world(17, 17, discount, walls=[(8, column) for column in range(14)])
    solution = mdp.solve(grid, tolerance=tolerance)
    expected = models.by_policy_iteration(*models.tables(grid), discount)
    assert np.abs(np.asarray(solution.values) - expected).max() <= solution.error <= (tolerance or 2e-4)


def test_news_of_the_goal_crosses_many_cells_in_one_iteration():
    assert mdp.solve(mdp.grid_world(17, 17)).iterations < 17


def test_entropy_regularized_values_solve_the_soft_bellman_equation():
    values = np.zeros(3)
    for _ in range(300):
        q = models.M_REWARDS + 0.9 * models.M_TRANSITIONS @ values
        values = 0.5 * logsumexp(q / 0.5, axis=1)
    solution = mdp.solve(models.three_states(), temperature=0.5)
    np.testing.assert_allclose(solution.values, values, rtol=1e-5)
    np.testing.assert_allclose(solution.policy, softmax(q / 0.5, axis=1), atol=1e-5)


@pytest.mark.parametrize(
    ("options", "remedy"), [({"max_iterations": 1}, "max_iterations"), ({"tolerance": 1e-9}, "float64")]
)
def test_a_missed_tolerance_is_reported(options, remedy):
    with pytest.warns(RuntimeWarning, match=f"did not converge.*{remedy}"):
        assert not mdp.solve(models.three_states(), **options).converged


def test_float64(float64):
    expected = models.by_enumeration(models.M_TRANSITIONS, models.M_REWARDS, 0.9)
    np.testing.assert_allclose(mdp.solve(models.three_states()).values, expected, rtol=1e-13)


@pytest.mark.slow
def test_vmap_solves_each_model():
    batch = jax.jit(jax.vmap(lambda key: mdp.random(key, 3, 2, successors=2)))(jax.random.split(jax.random.key(0), 8))
    values = jax.jit(jax.vmap(lambda model: mdp.solve(model).values))(batch)
    for i, found in enumerate(np.asarray(values)):
        model = jax.tree.map(lambda leaf, i=i: np.asarray(leaf)[i], batch)
        np.testing.assert_allclose(found, models.by_enumeration(*models.tables(model), 0.95), rtol=4e-6)


@pytest.mark.slow
def test_memory_is_linear_in_the_transitions():
    model = jax.eval_shape(lambda: mdp.random(jax.random.key(0), 10**6, 4))
    memory = jax.jit(mdp.solve).lower(model).compile().memory_analysis().temp_size_in_bytes
    assert memory < 24 * model.kernel.probabilities.size
