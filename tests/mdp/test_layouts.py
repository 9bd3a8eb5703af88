"""Models as people hold them: sparse matrices, rewards on transitions, unavailable actions and labels."""

import jax
import numpy as np
import pandas as pd
import pytest
from mdp import models
from mdp.models import M_REWARDS, M_TRANSITIONS
from scipy import sparse

from regrew import mdp

PAID = np.random.default_rng(0).normal(size=(3, 2, 3))
SQUARE = models.random_tables(0, 3, 3)[0]


def by_action(table, kind=sparse.csr_array):
    return [kind(matrix) for matrix in table.transpose(1, 0, 2)]


def objects(matrices):
    array = np.empty(len(matrices), object)
    array[:] = matrices
    return array


LAYOUTS = {
    "dense": np.asarray,
    "csr arrays": by_action,
    "coo matrices": lambda table: tuple(by_action(table, sparse.coo_matrix)),
    "dok matrices": lambda table: by_action(table, sparse.dok_matrix),
    "an array of matrices": lambda table: objects(by_action(table, sparse.csc_matrix)),
    "sparse and dense": lambda table: [sparse.lil_array(table[:, 0]), table[:, 1]],
    "one sparse array": sparse.coo_array,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_model(layout):
    transitions, paid = M_TRANSITIONS.copy(), np.where(M_TRANSITIONS > 0, PAID, -np.inf)
    expected = (M_TRANSITIONS * PAID).sum(-1)
    transitions[0, 1], paid[0, 1], paid[2, 0, 1], expected[[0, 2], [1, 0]] = 0, -np.inf, -np.inf, -np.inf
    for rewards in (expected, sparse.csr_array(expected), paid, by_action(paid), LAYOUTS[layout](paid)):
        found, means = models.tables(mdp.Tabular(LAYOUTS[layout](transitions), rewards, 0.9))
        np.testing.assert_allclose(means, expected, atol=1e-6)
        np.testing.assert_allclose(found[expected > -np.inf], transitions[expected > -np.inf], atol=1e-7)


def test_rewards_may_follow_the_successors():
    model = mdp.Tabular.sparse(
        [[[1, 1, 0]], [[0, 0, 0]]], [[[0.5, 0.25, 0.25]], [[1, 0, 0]]], [[[4, 8, 0]], [[1, 9, 9]]], 0
    )
    np.testing.assert_array_equal(model.rewards, [[4], [1]])


@pytest.mark.parametrize(
    ("transitions", "rewards", "message"),
    [
        (sparse.csr_array(M_TRANSITIONS.reshape(6, 3)), M_REWARDS, "ambiguous: its rows"),
        (list(SQUARE), np.ones((3, 3)), "list of 3 square matrices is ambiguous"),
        (SQUARE, list(SQUARE), "list of 3 square matrices is ambiguous"),
        (by_action(SQUARE), SQUARE, r"ambiguous.*\(S, A, S\) or \(A, S, S\)"),
        ([sparse.csr_array(rows) for rows in M_TRANSITIONS], M_REWARDS, r"one \(S, S\) matrix for each action"),
        (by_action(M_TRANSITIONS), by_action(SQUARE), "must hold 2 matrices"),
        (by_action(M_TRANSITIONS * [[1], [0]]), M_REWARDS, "sum of 0 at state 0, action 1. Only an action with"),
        (by_action(M_TRANSITIONS * [1, -1, 1]), M_REWARDS, "non-negative.*-0.1 at state 0, action 0"),
        (M_TRANSITIONS, M_REWARDS - [[0], [np.inf], [0]], "no action available in state 1"),
        (M_TRANSITIONS, M_REWARDS + np.array([0, np.inf]), "finite; got inf at state 0, action 1"),
        (M_TRANSITIONS, M_REWARDS + 1e9, "lose too many digits in float32"),
        (M_TRANSITIONS, M_REWARDS * 1e-50, "lose too many digits in float32"),
        (M_TRANSITIONS, M_REWARDS * 1e50, "lose too many digits in float32"),
        (M_TRANSITIONS, pd.DataFrame(M_REWARDS, index=[1, 2, 3]), "labelled by the numbers 0 to 2"),
        (M_TRANSITIONS, pd.DataFrame(M_REWARDS, columns=["wait", "cut"]), "labelled by the numbers 0 to 1"),
    ],
)
def test_what_could_be_misread_is_refused(transitions, rewards, message):
    with pytest.raises(ValueError, match=message):
        mdp.Tabular(transitions, rewards, 0.9)


def test_as_many_successors_as_states_make_their_rewards_ambiguous():
    with pytest.raises(ValueError, match="ambiguous, since K = S"):
        mdp.Tabular.sparse(np.broadcast_to([2, 1, 0], (3, 2, 3)), M_TRANSITIONS, PAID, 0.9)


@pytest.mark.parametrize(
    "rewards",
    [
        np.ma.masked_equal(M_REWARDS, 0),
        list(np.ma.masked_equal(M_REWARDS, 0)),
        M_REWARDS.astype(str),
        M_REWARDS.astype("timedelta64[s]"),
        M_REWARDS + 0j,
        by_action(PAID + 0j),
        pd.DataFrame(M_REWARDS).astype(str),
        dict(enumerate(M_REWARDS)),
    ],
)
def test_only_real_numbers_are_read(rewards):
    with pytest.raises(TypeError, match="rewards"):
        mdp.Tabular(M_TRANSITIONS, rewards, 0.9)


def test_pandas_objects_are_matched_by_label():
    def shuffled(table):
        return pd.DataFrame(table).iloc[np.roll(range(len(table)), 1), ::-1]

    start = pd.Series({1: 0, 2: 0, 0: 1}, dtype="Int64")
    model = mdp.Tabular(list(map(shuffled, M_TRANSITIONS)), shuffled(M_REWARDS), 0.9, start)
    jax.tree.map(np.testing.assert_array_equal, model, models.three_states())
    policy = np.array([[0.1, 0.9], [0.6, 0.4], [1, 0]])
    expected = models.values_of(M_TRANSITIONS, M_REWARDS, policy, 0.9)[0]
    assert mdp.value(model, shuffled(policy)) == pytest.approx(expected, rel=1e-5)


def test_no_solver_takes_an_unavailable_action():
    model, rewards = models.restricted()
    expected = models.by_enumeration(M_TRANSITIONS, np.maximum(rewards, -1e6), 0.9)
    solution = mdp.solve(model)
    np.testing.assert_allclose(solution.values, expected, rtol=1e-5)
    assert mdp.value(model, solution.policy) == pytest.approx(expected[0], rel=1e-5)
    soft = mdp.solve(model, temperature=100)
    assert soft.converged
    assert np.asarray(soft.occupancy)[2, 1] == 0
    with pytest.raises(ValueError, match=r"policy must be 0 for unavailable.*state 2, action 1"):
        mdp.value(model, np.full((3, 2), 0.5))


def with_hubs(states):
    """Returns a ring on which action 1 stays, except in three states where it jumps to many others."""
    rng = np.random.default_rng(0)
    jump = sparse.eye_array(states, format="lil")
    for state, reach in [(0, states), (5, states - 1), (7, 20)]:
        jump[state, state] = 0
        jump[state, :reach] = rng.dirichlet(np.ones(reach))
    ring = sparse.eye_array(states, k=1) + sparse.eye_array(states, k=1 - states)
    return [ring, jump]


def test_memory_follows_the_non_zeros():
    matrices = with_hubs(20_000)
    model = mdp.Tabular(matrices, matrices, 0.9)
    assert sum(leaf.size for leaf in jax.tree.leaves(model)) < 10 * sum(matrix.nnz for matrix in matrices)


@pytest.mark.slow
@pytest.mark.parametrize("states", [100, 300])
def test_long_rows_work_throughout(states):
    matrices, rng = with_hubs(states), np.random.default_rng(1)
    transitions = np.stack([matrix.toarray() for matrix in matrices], axis=1)
    paid = rng.normal(size=transitions.shape) - 3 * np.eye(states)[:, None]
    paid[[0, 7], 1] += 3
    model, rewards = mdp.Tabular(matrices, paid, 0.95), (transitions * paid).sum(-1)
    assert len(model.kernel.long_rows) == 2
    np.testing.assert_allclose(model.transitions, transitions, atol=1e-7)
    solution = mdp.solve(model)
    assert np.abs(solution.values - models.by_policy_iteration(transitions, rewards, 0.95)).max() <= solution.error
    policy = rng.dirichlet([1, 1], states)
    expected = models.values_of(transitions, rewards, policy, 0.95)
    np.testing.assert_allclose(mdp.state_values(model, policy), expected, atol=3e-4)
    expected = models.occupancy_of(transitions, model.initial, policy, 0.95)
    np.testing.assert_allclose(mdp.occupancy(model, policy), expected, atol=1e-6)

    draw = jax.jit(jax.vmap(model.sample_transition, (None, None, 0)))
    for state, action in [(5, 1), (7, 1), (7, 0)]:
        following, reward = jax.device_get(draw(state, action, jax.random.split(jax.random.key(0), 4000)))
        np.testing.assert_allclose(reward, paid[state, action, following], rtol=1e-6)
        chances = transitions[state, action]
        assert (
            np.abs(np.bincount(following, minlength=states) - 4000 * chances)
            <= 5 * np.sqrt(4000 * chances) + 2 * (chances > 0)
        ).all()


@pytest.mark.slow
def test_traced_integers_are_probabilities_too():
    model = jax.jit(lambda table: mdp.Tabular(table, [[1], [2]], 0.5))(np.array([[[0, 1]], [[1, 0]]], np.int32))
    assert model.transitions.dtype == np.float32


@pytest.mark.slow
def test_traced_rewards_may_mark_unavailable_actions():
    model, rewards = models.restricted()
    matrices = by_action(M_TRANSITIONS * (rewards > -np.inf)[..., None])
    best = jax.jit(lambda paid: mdp.solve(mdp.Tabular(matrices, paid, 0.9)).values)
    np.testing.assert_allclose(best(np.repeat(rewards[..., None], 3, -1)), mdp.solve(model).values, rtol=1e-5)
    assert np.isnan(best(M_REWARDS)).all()
    slope = jax.jit(jax.value_and_grad(mdp.value, 1))
    assert np.isfinite(slope(model, np.array([[0.5, 0.5], [0.5, 0.5], [1, 0]]))[1]).all()
    assert slope(model, np.full((3, 2), 0.5))[0] == -np.inf
