import cvxpy
import jax
import numpy as np
import pytest
from mdp import models
from scipy.special import softmax

import regrew as rg
from regrew import mdp, qreps

FEATURES = np.array([[[1, state, state * action] for action in range(2)] for state in range(3)])


def rounds(method, logits, count=1):
    """Returns the policy and the metrics after each round."""
    state, history = method.init(logits), []
    for _ in range(count):
        change, state = method.update(None, state, logits)
        logits = logits + np.asarray(change)
        history.append(jax.device_get(state.report.metrics) | {"policy": softmax(logits, axis=1)})
    return history


@pytest.mark.parametrize(
    ("features", "minimum", "chances"),
    [
        (None, 0.25631984, [0.509810, 0.541352, 0.579470]),
        (np.eye(6).reshape(3, 2, 6), 0.25631984, [0.509810, 0.541352, 0.579470]),
        (FEATURES, 0.26377627, [0.5, 0.536463, 0.572540]),
        (FEATURES + 2**20, 0.26377627, [0.5, 0.536463, 0.572540]),
        (FEATURES * [0, 1e4, 1e-4], 0.26377627, [0.5, 0.536463, 0.572540]),
    ],
)
def test_one_round(features, minimum, chances):
    method = qreps.exact(models.three_states(), 2, 0.5, features, reference=np.full((3, 2), 1 / 6))
    (result,) = rounds(method, np.zeros((3, 2)))
    assert result["bellman_error"] == pytest.approx(minimum, abs=2e-6)
    np.testing.assert_allclose(result["policy"][:, 1], chances, atol=1e-5)


@pytest.mark.parametrize("linear", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_the_minimum_is_the_primal_optimum_from_cvxpy(seed, linear):
    transitions, rewards = models.random_tables(seed)
    rng = np.random.default_rng([seed, 1])
    features = rng.normal(size=(3, 2, 3)) if linear else np.eye(6).reshape(3, 2, 6)
    prior, (eta, alpha) = rng.dirichlet([3, 3], 3), rng.uniform(0.5, 5, 2)
    reference = models.occupancy_of(transitions, np.full(3, 1 / 3), prior, 0.9)

    p, d = cvxpy.Variable((3, 2)), cvxpy.Variable((3, 2))
    visits = cvxpy.sum(d, axis=1, keepdims=True)
    objective = (
        cvxpy.multiply(p, rewards)
        - cvxpy.rel_entr(p, reference) / eta
        - cvxpy.rel_entr(d, cvxpy.multiply(visits, prior)) / alpha
    )
    constraints = [
        visits[:, 0] == 0.9 * p.flatten("C") @ transitions.reshape(6, 3) + 0.1 / 3,
        (p - d).flatten("C") @ features.reshape(6, -1) == 0,
        cvxpy.sum(p) == 1,
    ]
    optimum = cvxpy.Problem(cvxpy.Maximize(cvxpy.sum(objective)), constraints).solve("CLARABEL")

    method = qreps.exact(mdp.Tabular(transitions, rewards, 0.9), eta, alpha, features if linear else None)
    (result,) = rounds(method, np.log(prior))
    assert result["bellman_error"] == pytest.approx(optimum, abs=1e-5)
    np.testing.assert_allclose(result["policy"], d.value / visits.value, atol=1e-3)


def test_mirror_descent_learns_to_play_safe():
    method = qreps.exact(models.gamble(), 1, 1)
    run = rg.train(
        method,
        np.zeros((2, 2)),
        jax.random.key(0),
        101,
        monitor=lambda logits, _: {"gamble": jax.nn.softmax(logits)[0, 1]},
    )
    assert run.history["bellman_error"][0] == pytest.approx(0.83031985, abs=1e-5)
    np.testing.assert_allclose(run.history["gamble"][[0, 9]], [0.456743, 0.148375], atol=1e-4)
    assert run.history["reward"][-1] == pytest.approx(10, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("eta", [10, 100])
def test_taxi_with_its_unreachable_states_and_large_steps(eta):
    history = rounds(qreps.exact(mdp.from_gymnasium("Taxi-v4", 0.99), eta, eta), np.zeros((501, 6)), 7)
    assert max(result["imbalance"] for result in history) < 1e-3
    assert history[-1]["reward"] == pytest.approx(6.32746431, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("features", [None, np.eye(6).reshape(3, 2, 6)])
def test_an_unavailable_action_is_like_a_forbidden_one(features):
    forbidden = np.array([[0, 0], [0, 0], [0, -np.inf]])
    expected = rounds(qreps.exact(models.three_states(), 2, 0.5), forbidden, 3)
    found = rounds(qreps.exact(models.restricted()[0], 2, 0.5, features), np.zeros((3, 2)), 3)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-5), found, expected)
    assert found[0]["policy"][2, 1] == 0


@pytest.mark.parametrize("features", [None, FEATURES])
@pytest.mark.parametrize(("scale", "shift"), [(2.0**-66, 0), (2.0**66, 0), (1, 2**18), (2.0**66, -(2**18))])
def test_the_rewards_units_do_not_matter(scale, shift, features):
    def policy(scale, shift):
        model = mdp.Tabular(models.M_TRANSITIONS, scale * (np.round(8 * models.M_REWARDS) / 8 + shift), 0.9)
        return rounds(qreps.exact(model, 2 / scale, 0.5 / scale, features), np.zeros((3, 2)), 3)[-1]["policy"]

    np.testing.assert_allclose(policy(scale, shift), policy(1, 0), atol=1e-5)


def test_a_forbidden_action_stays_forbidden():
    logits = np.array([[0, 0], [0, -np.inf], [0, 0]])
    result = rounds(qreps.exact(models.three_states(), 10, 10), logits, 50)[-1]
    assert result["policy"][1, 1] == 0
    best = max(models.values_of(models.M_TRANSITIONS, models.M_REWARDS, np.eye(2)[[a, 0, 0]], 0.9)[0] for a in (0, 1))
    assert result["reward"] == pytest.approx(best, rel=1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"eta": 0}, "eta must be positive"),
        ({"features": np.ones((6, 3))}, r"features must be \(S, A, D\)"),
        ({"reference": np.ones((3, 2))}, "reference must sum to 1"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        qreps.exact(models.three_states(), **{"eta": 1, "alpha": 1} | arguments)
