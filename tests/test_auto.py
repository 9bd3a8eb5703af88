import cases
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import KEY

import regrew as rg


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1, 100])
@pytest.mark.parametrize(
    ("make", "value", "strength", "best"),
    [
        (cases.four_steps, cases.four_steps_value, 0.03, 0.907732),
        (cases.regulator, cases.regulator_value, 1.5, -3.687434),
    ],
)
def test_a_strength_means_what_it_says(make, value, strength, best, scale):
    problem = make(scale).problem
    start, method = problem.init(KEY), rg.auto(problem, rg.prox.l1(scale * strength))
    run = rg.train(method, start, KEY, 10**4, until=lambda metrics: metrics["samples"] >= 250_000)
    first, last = (
        value(p.weights["theta"]) - strength * jnp.abs(p.weights["theta"]).sum() for p in (start, run.params)
    )
    assert (last - first) / (best - first) > 0.98


@pytest.mark.parametrize(
    ("problem", "regularizer", "start", "optimum"),
    [
        (cases.moving_target().problem, None, 0.0, 1),
        (cases.distance().problem, rg.prox.l1(0.5), [0, 0, 0], [0.7, 0.1, 0]),
        (cases.distance().problem, rg.prox.box(0.1, 0.7), [30, 30, 30], [0.7, 0.6, 0.1]),
        (cases.distance().problem, rg.prox.top_k(1), [0.1, 0, 0], [1.2, 0, 0]),
        (cases.gaussian(score=lambda x: -1e-4 * (x - 300) ** 2, std=10), None, 0.0, 300),
        (cases.gaussian(score=lambda x: -1e4 * (x - 0.003) ** 2, std=1e-4), None, 0.0, 0.003),
        (rg.Problem(cases.moving_target().problem.sample, None, cases.moving_target().problem.reward), None, 0.0, 1),
        (rg.finite_sum(lambda x, row: (x - row) ** 2 / 2, np.linspace(20, 40, 999)), rg.prox.l1(2), 0.0, 28),
    ],
)
def test_known_optima_at_any_scale(problem, regularizer, start, optimum):
    params = rg.train(rg.auto(problem, regularizer), start, KEY, 2000).params
    np.testing.assert_allclose(params, optimum, atol=0.03 * np.max(optimum))
    np.testing.assert_array_equal(params == 0, np.equal(optimum, 0))
    assert regularizer is None or np.isfinite(regularizer.value(params))


@pytest.mark.slow
def test_a_limit_gives_the_randomized_optimum():
    problem = rg.episodes(cases.three_states(), cost=lambda state, action, after: action)
    run = rg.train(rg.auto(problem, limit=4), problem.init(KEY), KEY, 3000)
    np.testing.assert_allclose(
        jnp.exp(problem.policy(run.params, jnp.arange(3)).log_prob(1)), [0.0785, 1, 1], atol=0.03
    )
    assert rg.constraints.feasibility(run).met


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "threshold"),
    [("CartPole-v1", 475), pytest.param("Acrobot-v1", -100, marks=pytest.mark.thorough)],
)
def test_most_seeds_solve_classic_control_within_40_000_steps(task, threshold):
    problem = rg.episodes(task)
    method = rg.auto(problem)
    options = {
        "monitor": lambda params, key: {"test": rg.evaluate(problem, params, key, 64).mean},
        "until": lambda metrics: metrics["test"] > threshold,
    }
    runs = [rg.train(method, problem.init(key), key, 156, every=12, **options) for key in jax.random.split(KEY, 4)]
    assert sum(run.status == rg.Status.STOPPED for run in runs) >= 3
    assert max(run.history["env_steps"][-1] for run in runs) < 40_000
    assert str(method).startswith("auto: 8 lanes with replay")


@pytest.mark.slow
def test_a_python_score_runs_only_for_the_samples_that_are_counted():
    scored = []
    problem = cases.gaussian(score=rg.host(lambda x: scored.append(len(x)) or -np.abs(x / 1e6 - 3)), std=1e6)
    run = rg.train(rg.auto(problem), 0.0, KEY, 300)
    assert sum(scored) == run.history["samples"][-1]
    assert run.params == pytest.approx(3e6, rel=0.05)


def test_a_trust_region_holds_and_rests_at_the_regularized_optimum():
    case = cases.distance()
    bold = rg.reuse(case.problem, 4000, optax.sgd(1.0), radius=0.01)
    moved = rg.train(bold, case.params, KEY, 1)
    assert 0.005 < jnp.sum(moved.params**2) / 2 < 0.011 < moved.history["divergence"][0]  # a Gaussian's KL

    method = rg.reuse(
        case.problem, 1000, rg.proximal(rg.prox.l1(0.5), lambda t: 0.1 / (1 + t / 20)), clip=0.2, radius=0.01
    )
    np.testing.assert_allclose(rg.train(method, case.params, KEY, 300).params, [0.7, 0.1, 0], atol=0.02)


def test_reuse_lands_inside_a_box_with_no_tolerance():
    problem = cases.gaussian(score=jnp.sum)
    method = rg.reuse(problem, 64, rg.proximal(rg.prox.box(-0.1, 0.1), 100.0), steps=2)
    start = jax.random.uniform(KEY, (5000,), minval=-0.1, maxval=0.1)
    assert np.abs(rg.train(method, start, KEY, 1).params).max() <= np.float32(0.1)


def test_a_short_finite_sum_is_solved_exactly_by_page():
    rows = np.random.default_rng(0).normal([1, 0.05], 1, (500, 2))
    method = rg.auto(rg.finite_sum(lambda theta, row: ((theta - row) ** 2).sum() / 2, rows), rg.prox.l1(0.2))
    assert "page on 500 rows" in repr(method)
    run = rg.train(method, np.zeros(2), jax.random.key(0), 1000)
    np.testing.assert_allclose(run.params, [rows[:, 0].mean() - 0.2, 0], atol=1e-4)
