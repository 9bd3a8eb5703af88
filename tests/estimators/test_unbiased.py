"""Estimators' means against exact gradients, within 4.5 standard errors."""

import cases
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import KEY, ascents, standard_errors

import regrew as rg


def shifted(params, amount):
    return jax.tree.map(lambda leaf: leaf + amount, params)


LONG = cases.four_steps, cases.regulator


@pytest.mark.parametrize("make", cases.ALL)
def test_value_and_score_function(make):
    case = make()
    value = rg.evaluate(case.problem, case.params, KEY, 40_000)
    assert abs(value.mean - case.value) < 4.5 * value.stderr < 0.1
    draws = ascents(rg.score_function(case.problem, 64), case.params, repeats=2000)
    assert standard_errors(draws, case.gradient) < 4.5
    assert standard_errors(draws, 1.1 * np.array(case.gradient)) > 4.5, "the test could not see a 10% error"


@pytest.mark.parametrize("make", [pytest.param(make, marks=[pytest.mark.slow] * (make in LONG)) for make in cases.ALL])
def test_page_follows_a_path_without_refreshing(make):
    case = make()
    path = [shifted(case.params, amount) for amount in (-0.14, -0.07, 0.0)]
    draws = ascents(rg.page(case.problem, 256, 256, 0.0), *path, repeats=4000)
    assert standard_errors(draws, case.gradient) < 4.5
    assert standard_errors(draws, 1.1 * np.array(case.gradient)) > 4.5


@pytest.mark.parametrize("make", [cases.moving_target, pytest.param(cases.four_steps, marks=pytest.mark.slow)])
@pytest.mark.parametrize("estimator", [rg.svrpg, rg.srvr_pg, rg.storm, rg.hessian_aided])
def test_relatives_follow_a_path(make, estimator):
    case = make()
    path = [shifted(case.params, amount) for amount in (-0.3, -0.15, 0.0)]
    draws = ascents(estimator(case.problem, 256, 64), *path, repeats=2000)
    assert standard_errors(draws, case.gradient) < 4.5
    assert standard_errors(draws, 1.1 * np.array(case.gradient)) > 4.5


def test_the_steered_page_has_no_bias_to_see_on_short_steps():
    case = cases.moving_target()
    path = [shifted(case.params, amount) for amount in np.linspace(-0.2, 0, 12, dtype=np.float32)]
    assert standard_errors(ascents(rg.page(case.problem, 400), *path, repeats=1000), case.gradient) < 4.5


@pytest.mark.parametrize("make", [cases.moving_target, cases.learned_spread, cases.distance])
def test_pathwise(make):
    case = make()
    assert standard_errors(ascents(rg.pathwise(case.problem, 64), case.params), case.gradient) < 4.5


@pytest.mark.parametrize("make", [cases.moving_target, cases.bits, cases.four_steps])
def test_zeroth_order(make):
    case = make()
    assert standard_errors(ascents(rg.zeroth_order(case.problem, 2048), case.params), case.gradient) < 4.5


@pytest.mark.parametrize("smoothing", [0.5, 0.05])
def test_the_bias_of_zeroth_order_is_that_of_smoothing(smoothing):
    case = cases.learned_spread()  # smoothing multiplies E exp(2s) by exp(2σ²)
    draws = ascents(rg.zeroth_order(case.problem, 512, smoothing), case.params)
    assert standard_errors(draws, [2, -2 * np.exp(2 * smoothing**2)]) < 4.5


@pytest.mark.slow
def test_an_endless_discounted_return_is_not_truncated():
    mdp, theta = cases.three_states(), jnp.array([0, 0.5, -0.5])
    value, gradient = jax.value_and_grad(lambda theta: rg.mdp.value(mdp, cases.sigmoid_policy(theta)))(theta)
    problem, params = rg.episodes(mdp, cases.Sigmoid()), cases.with_theta(theta)
    found = rg.evaluate(problem, params, KEY, 20_000)
    assert abs(found.mean - value) < 4.5 * found.stderr < 0.02 * value
    draws = ascents(rg.score_function(problem, 256), params)
    assert standard_errors(draws, gradient) < 4.5 < standard_errors(draws, 1.1 * gradient)


@pytest.mark.slow
def test_a_critic_is_an_unbiased_baseline_that_lowers_the_variance():
    case = cases.regulator()
    learned = ascents(rg.score_function(rg.with_critic(case.problem), 32), *[case.params] * 12, repeats=200)
    assert standard_errors(learned, case.gradient) < 4.5
    assert learned.var() < 0.7 * ascents(rg.score_function(case.problem, 32), case.params).var()


@pytest.mark.slow
def test_the_entropy_bonus_is_part_of_the_objective_away_from_the_drawing_point_too():
    case = cases.four_steps(entropy=0.5)
    gradient = jax.grad(cases.four_steps_value)(case.params.weights["theta"], entropy=0.5)
    draws = ascents(rg.page(case.problem, 64, 64, 0.0), shifted(case.params, 0.8), case.params, repeats=2000)
    assert standard_errors(draws, gradient) < 4.5 < standard_errors(draws, case.gradient)


def test_a_baseline_ignores_an_offset_and_one_sample_still_learns():
    offset = cases.gaussian(score=lambda x: 1000 - x**2)
    assert ascents(rg.score_function(offset, 16), jnp.float32(1)).std() < 2
    alone = ascents(rg.score_function(cases.gaussian(score=lambda x: x), 1), jnp.float32(0), repeats=2000)
    assert standard_errors(alone, 1) < 4.5


def test_derivatives_of_expectation_to_the_third():
    case = cases.moving_target()
    f = rg.expectation(case.problem, 256)
    orders = [f, jax.grad(f), jax.grad(jax.grad(f)), jax.grad(jax.grad(jax.grad(f)))]
    draws = jax.jit(jax.vmap(lambda key: jnp.stack([g(case.params, key) for g in orders])))(jax.random.split(KEY, 4000))
    assert standard_errors(draws, [-2.75, 2, -4, 0]) < 4.5 < standard_errors(draws[:, 2], -3.8)


@pytest.mark.slow
def test_the_hessian_of_episodes():
    case = cases.four_steps()
    f, theta = rg.expectation(case.problem, 1024), case.params.weights["theta"]
    hessian = jax.hessian(lambda theta, key: f(cases.with_theta(theta), key))
    draws = jax.jit(lambda keys: jax.lax.map(lambda key: hessian(theta, key), keys))(jax.random.split(KEY, 200))
    exact = jax.hessian(cases.four_steps_value)(theta)
    assert standard_errors(draws, exact) < 4.5 < standard_errors(draws, 1.2 * exact)


def test_two_estimators_in_a_chain_draw_independently():
    problem = cases.gaussian(score=lambda x: x)
    one = rg.score_function(problem, 8)
    ratio = (
        ascents(optax.chain(one, one), jnp.float32(0), repeats=4000).var()
        / ascents(one, jnp.float32(0), repeats=4000).var()
    )
    assert ratio == pytest.approx(2, abs=0.35)  # the same samples twice would give 4

    apart = optax.chain(one, optax.scale(-1), one)
    moved, _, metrics = rg.step(apart, 0.0, apart.init(0.0), KEY)
    assert moved != 0
    assert metrics["samples"] == 16
