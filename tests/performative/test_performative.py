import cases
import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import KEY

import regrew as rg
from regrew import performative as pp


def gaussian(loss, mean):
    return pp.problem(
        lambda t, key: mean(t) + jax.random.normal(key, jnp.shape(t)),
        loss,
        lambda t, z: -jnp.sum((z - mean(t)) ** 2) / 2,
    )


def pricing(t, z):
    return t**2 / 2 - t * z


def squared(t, z):
    return jnp.sum((t - z) ** 2) / 2


COIN = pp.problem(
    lambda t, key: jax.random.bernoulli(key, 0.3 + t / 4),
    lambda t, z: (t - z) ** 2,
    lambda t, z: jnp.log(jnp.where(z, 0.3 + t / 4, 0.7 - t / 4)),
)
PLANE = gaussian(squared, lambda t: jnp.array([1, -1]) + jnp.array([[0.5, 0.4], [0, -0.2]]) @ t)
# problem, regularizer, start, (stable point, its risk), (optimum, its risk), retraining's rate
CASES = {
    "pricing": (gaussian(pricing, lambda t: 1 + t / 4), None, 0.0, (4 / 3, -8 / 9), (2, -1), 0.25),
    "sparse": (gaussian(squared, lambda t: 1 + t / 2), rg.prox.l1(0.7), 2.0, (0.6, 1.165), (0, 1), 0.5),
    "bounded": (
        gaussian(pricing, lambda t: 1 + t / 4),
        rg.prox.box(0, 1.5),
        0.0,
        (4 / 3, -8 / 9),
        (1.5, -0.9375),
        0.25,
    ),
    "coin": (COIN, rg.prox.box(0, 1), 1.0, (0.4, 0.24), (0.35, 0.23875), 0.25),
    "unstable": (gaussian(pricing, lambda t: 1 - 1.5 * t), None, 0.0, (0.4, -0.08), (0.25, -0.125), 1.5),
    "plane": (
        PLANE,
        rg.prox.squared_l2(1),
        [0, 0],
        ([6 / 11, -5 / 11], 1.504132),
        ([98 / 321, -190 / 321], 1.450156),
        0.25,
    ),
}
METHODS = [pp.proximal_gradient, pp.accelerated_gradient, pp.dual_averaging, pp.clipped_gradient, pp.proximal_point]
APPLICABLE = [
    (name, m) for name in CASES for m in METHODS if m is not pp.clipped_gradient or name in ("sparse", "coin", "plane")
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "make"), [pytest.param(*pair, marks=[pytest.mark.slow] * (pair[0] != "sparse")) for pair in APPLICABLE]
)
def test_stable_points(name, make):
    problem, regularizer, start, (stable, _), *_ = CASES[name]
    run = rg.train(make(problem, regularizer, learning_rate=0.1, batch_size=2000), start, KEY, 300)
    np.testing.assert_allclose(run.params, stable, atol=0.03)
    assert run.history["deployments"][-1] == 300


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_optima_and_risks(name):
    problem, regularizer, start, stable, optimum, _ = CASES[name]
    method = optax.chain(rg.score_function(problem, 4000), rg.proximal(regularizer, lambda t: 0.2 / (1 + t / 100)))
    found = rg.train(method, start, KEY, 500).params
    np.testing.assert_allclose(found, optimum[0], atol=0.03)
    assert (found == 0).all() == (name == "sparse")
    for point, expected in (stable, optimum):
        risk = pp.risk(problem, regularizer, point, KEY, 200_000)
        assert abs(risk.mean - expected) < 4.5 * risk.stderr


@pytest.mark.slow
@pytest.mark.parametrize("estimator", [rg.pathwise, rg.zeroth_order, rg.page])
def test_the_optimum_by_other_estimators(estimator):
    known = CASES["pricing"][0]
    problem = known if estimator is rg.page else pp.problem(known.sample, pricing)
    assert rg.train(optax.chain(estimator(problem, 4000), optax.sgd(0.1)), 0.0, KEY, 300).params == pytest.approx(
        2, abs=0.06
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "sparse")) for name in CASES])
def test_retraining_and_its_rate(name):
    problem, regularizer, start, (stable, _), _, rate = CASES[name]
    assert pp.contraction_rate(problem, regularizer, start, KEY, 400_000) == pytest.approx(rate, abs=0.06)
    if rate < 1:
        run = rg.train(pp.repeated_risk_minimization(problem, regularizer, batch_size=20_000), start, KEY, 100)
        np.testing.assert_allclose(run.params, stable, atol=0.03)
        assert name == "plane" or run.history["contraction"][1] == pytest.approx(rate, abs=0.05)  # there, in the limit
        assert pp.instability(problem, regularizer, stable, KEY, 400_000) < 0.01


@pytest.mark.slow
@pytest.mark.parametrize("regularizer", [None, rg.prox.box(-1, 2)])
def test_divergence_and_cycles_are_named(regularizer):
    with pytest.raises(rg.TrainingError, match=r"diverges or cycles.*proximal_gradient") as caught:
        rg.train(pp.repeated_risk_minimization(CASES["unstable"][0], regularizer, batch_size=1000), 0.0, KEY, 100)
    assert caught.value.run.status == rg.Status.DIVERGING
    assert caught.value.run.steps < 30


@pytest.mark.slow
def test_a_noisy_oscillation_that_fades_is_no_cycle():
    problem = gaussian(pricing, lambda t: 1 - 0.9 * t)
    assert rg.train(pp.repeated_risk_minimization(problem, batch_size=50), 5.0, KEY, 3000).status == rg.Status.OK


@pytest.mark.slow
@pytest.mark.parametrize("constrained", [False, True])
@pytest.mark.parametrize("make", [*METHODS, pp.repeated_risk_minimization])
def test_two_steps_against_cvxpy(make, constrained):
    regularizer = rg.prox.l2_ball(0.8) if constrained else rg.prox.l1(0.2)
    options = {pp.accelerated_gradient: {"momentum": 0.5}}.get(make, {})
    options |= {} if make is pp.repeated_risk_minimization else {"learning_rate": (rate := 1.5)}
    method, rate = make(PLANE, regularizer, batch_size=1, **options), 1.5
    x = y = start = np.array([0.5, 0.5])
    found, gradients = rg.train(method, start, KEY, 2, monitor=lambda t, key: {"t": t}).history["t"], []
    for step in range(2):
        z, u = np.asarray(rg.draw(PLANE, y, jax.random.fold_in(KEY, step), 1).x[0]), cp.Variable(2)
        gradients.append(y - z)
        tangent, near = np.sum((y - z) ** 2) / 2 + (y - z) @ (u - y), cp.sum_squares(u - y) / (2 * rate)
        model = {
            pp.repeated_risk_minimization: cp.sum_squares(u - z) / 2,
            pp.proximal_point: cp.sum_squares(u - z) / 2 + near,
            pp.clipped_gradient: cp.pos(tangent) + near,
            pp.dual_averaging: np.mean(gradients, 0) @ u + cp.sum_squares(u - start) / (2 * rate * (step + 1)),
        }.get(make, tangent + near)
        cp.Problem(
            cp.Minimize(model + (0 if constrained else 0.2 * cp.norm1(u))), [cp.norm(u) <= 0.8] * constrained
        ).solve(cp.CLARABEL)
        x, y = u.value, u.value + options.get("momentum", 0) * (u.value - x)
        np.testing.assert_allclose(found[step], x, atol=2e-4)


def test_lazy_deployment_draws_from_the_deployed_model():
    problem = pp.problem(lambda t, key: 1 + t / 4, pricing)
    method = pp.proximal_gradient(problem, learning_rate=1.0, batch_size=1, deploy_every=3)
    history = rg.train(method, 0.0, KEY, 7, monitor=lambda t, key: {"t": t}).history
    assert history["t"].tolist() == [1] * 3 + [1.25] * 3 + [1.3125]
    assert history["deployments"].tolist() == [1, 1, 1, 2, 2, 2, 3]


@pytest.mark.slow
def test_ready_shifts():
    x, y, theta = np.array([[1.0, 2], [3, 4], [5, 6]]), [0, 1, 1], np.array([0.5, -1])

    def loss(theta, row):
        return row["x"] @ theta * row["y"]

    def features(problem):
        return rg.draw(problem, theta, KEY, 3).x["x"]

    data = {"x": x, "y": y}
    np.testing.assert_allclose(features(pp.strategic(loss, data, jnp.dot, [2, 0], column="x")), x + np.array([1, 0]))
    curved = pp.strategic(loss, data, lambda theta, x: -jnp.sum((x - theta) ** 2) / 2, 0.5, column="x")
    np.testing.assert_allclose(features(curved), (x + 0.5 * theta) / 1.5, rtol=1e-5)
    np.testing.assert_allclose(
        features(pp.location_scale(loss, data, lambda t: t, jnp.abs, column="x")), theta + abs(theta) * x
    )

    groups = pp.reweighted(loss, data, [1, 0, 1], lambda theta: theta)
    chances = np.exp(theta)[[1, 0, 1]] / np.exp(theta)[[1, 0, 1]].sum()
    drawn = rg.draw(groups, theta, KEY, 10_000)
    assert cases.standard_errors(drawn.x[1]["x"][:, :1] == x[:, 0], chances) < 4.5
    assert rg.check(groups, theta, KEY) == []


def test_bad_input_is_named():
    problem = CASES["pricing"][0]
    with pytest.raises(rg.TrainingError, match="loss was negative"):
        rg.train(pp.clipped_gradient(problem, learning_rate=0.1, batch_size=8), 1.0, KEY, 5)
    with pytest.raises(ValueError, match="needs the problem's log_prob"):
        rg.page(pp.problem(problem.sample, pricing), 8)
    with pytest.raises(rg.TrainingError, match="no minimum"):
        rg.train(pp.repeated_risk_minimization(pp.problem(problem.sample, jnp.multiply), batch_size=8), 1.0, KEY, 5)
