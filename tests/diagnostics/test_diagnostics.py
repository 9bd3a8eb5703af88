import cases
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import KEY

import regrew as rg


@pytest.mark.parametrize(
    ("regularizer", "params", "step", "true"),
    [
        (None, [1.2, 0.6, -0.3], 0.1, 0),
        (rg.prox.l1(0.5), [0.7, 0.1, 0], 0.1, 0),
        (rg.prox.l1(0.5), [0, 0, 0], 0.1, np.hypot(0.7, 0.1)),
        (rg.prox.box(0, 1), [0.9, 0.6, 0], 1.0, 0.1),
        (rg.prox.box(0, 1), [0.9, 0.6, 0], None, 0.3),
    ],
)
def test_the_interval_covers(regularizer, params, step, true):
    problem = cases.distance().problem
    found = jax.jit(jax.vmap(lambda key: rg.stationarity(problem, regularizer, params, key, 2048, step)))(
        jax.random.split(KEY, 400)
    )
    assert np.mean((found.low <= true + 1e-6) & (true <= found.high)) >= 0.95
    assert np.mean(found.high - found.low) < 0.6


def test_the_interval_covers_in_one_dimension_where_it_is_tight():
    problem = cases.moving_target().problem
    found = jax.jit(jax.vmap(lambda key: rg.stationarity(problem, None, 0.5, key, 1024, 0.1)))(
        jax.random.split(KEY, 2000)
    )
    assert 0.95 <= np.mean((found.low <= 2) & (found.high >= 2)) < 0.995


def test_noise_does_not_inflate_the_estimate():
    problem = cases.gaussian(score=lambda x: x[0] + 3 * jnp.sin(40 * x[1]))  # ‖∇J‖ = 1, and the noise's is about 1
    found = jax.jit(jax.vmap(lambda key: rg.stationarity(problem, None, jnp.zeros(200), key, 1024, 1.0)))(
        jax.random.split(KEY, 200)
    )
    assert cases.standard_errors(found.mean**2, 1) < 4.5


@pytest.mark.slow
def test_stationarity_as_a_stopping_rule():
    case, l1 = cases.distance(), rg.prox.l1(0.5)
    method = optax.chain(rg.score_function(case.problem, 1000), rg.proximal(l1, 0.05))
    run = rg.train(
        method, case.params, KEY, 1000, every=10, until=lambda metrics: metrics["high"] < 0.1,
        monitor=lambda params, key: rg.stationarity(case.problem, l1, params, key, 50_000, 0.05)._asdict(),
    )  # fmt: skip
    assert run.status == rg.Status.STOPPED
    assert np.linalg.norm(run.params - np.array([0.7, 0.1, 0])) < 0.1
    assert rg.stationarity(case.problem, l1, case.params, KEY, 10_000, 0.05).low > 0.5


def normal(t, key):
    return t + jax.random.normal(key)


def uniform(t, key):
    return t * jax.random.uniform(key)


MISTAKES = {
    "wrong scale": ("mismatch", normal, lambda t, x: -((x - t) ** 2), None),
    "wrong sign": ("mismatch", normal, lambda t, x: (x - t) ** 2 / 2, None),
    "no normalizer": ("mismatch", lambda t, key: t * jax.random.normal(key), lambda t, x: -((x / t) ** 2) / 2, None),
    "edge left out": ("mismatch", uniform, lambda t, x: -jnp.log(t), None),
    "moving edge": ("moving_support", uniform, lambda t, x: jax.scipy.stats.uniform.logpdf(x, 0, t), None),
    "sliding support": ("moving_support", lambda t, key: t + jax.random.uniform(key), lambda t, x: 0.0, None),
    "NaN gradient": ("not_finite", normal, lambda t, x: -((x - t) ** 2) / 2, lambda t, x: jnp.sqrt(t - 1)),
    "NaN reward": ("not_finite", normal, lambda t, x: -((x - t) ** 2) / 2, lambda t, x: jnp.log(x)),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_the_checker_flags(name):
    kind, sample, log_prob, reward = MISTAKES[name]
    problem = rg.Problem(sample, log_prob, reward or (lambda t, x: x))
    assert [finding.kind for finding in rg.check(problem, 1.0, KEY)] == [kind]


@pytest.mark.slow
@pytest.mark.parametrize("make", cases.ALL)
def test_the_checker_passes(make):
    assert rg.check(*make()[:2], KEY) == []


@pytest.mark.slow
def test_compare_measures_variance_for_each_sample():
    problem = cases.gaussian(score=lambda x: x**2)  # at 0: Var x³ = 15, and Var 2x = 4
    estimators = {"plain": rg.score_function(problem, 50, baseline=False), "pathwise": rg.pathwise(problem, 10)}
    table = rg.compare(estimators, 0.0, KEY, 4000)
    assert table["samples"].tolist() == pytest.approx([50, 10])
    np.testing.assert_allclose(table["variance_per_sample"], [15, 4], rtol=0.15)
    assert (table["variance_per_second"] > 0).all()
    standing = rg.compare({"page": rg.page(problem, 50, 5, 0.0)}, 0.0, KEY, previous=0.0)
    assert (standing["samples"], standing["variance"]) == (5, pytest.approx(0, abs=1e-9))
