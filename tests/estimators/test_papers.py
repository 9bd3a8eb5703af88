"""The methods as in the paper, against transcriptions of their formulas, and at known optima."""

import cases
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import KEY

import regrew as rg
from regrew.core import devices


def sample_gradient(x, theta):
    return (-((x - 2) ** 2) - theta * x) * 4 * (x - theta) - x


def shrink(x, amount):
    return np.sign(x) * max(abs(x) - amount, 0)


def test_algorithm_one_step_by_step():
    problem, theta = cases.moving_target().problem, 0.5
    method = optax.chain(rg.score_function(problem, 8, baseline=False), rg.proximal(rg.prox.l1(0.4), 0.05))
    run = rg.train(method, theta, KEY, 10, monitor=lambda theta, key: {"theta": theta})
    for t, found in enumerate(run.history["theta"]):
        x = np.asarray(rg.draw(problem, theta, jax.random.fold_in(KEY, t), 8).x)
        theta = shrink(theta + 0.05 * sample_gradient(x, theta).mean(), 0.05 * 0.4)
        assert found == pytest.approx(theta, abs=1e-5)


def test_page_step_by_step():
    problem, theta, before, g = cases.moving_target().problem, 0.5, None, None
    method = optax.chain(rg.page(problem, 32, 4, 0.3, baseline=False), rg.proximal(rg.prox.l1(0.4), 0.05))
    run = rg.train(method, theta, KEY, 20, monitor=lambda theta, key: {"theta": theta})
    sizes = np.diff(run.history["samples"], prepend=0)
    assert sizes[0] == 32
    assert set(sizes[1:]) == {4, 32}
    for t, size in enumerate(sizes):
        x = np.asarray(rg.draw(problem, theta, jax.random.fold_in(KEY, t), size).x)
        if size == 32:
            g = sample_gradient(x, theta).mean()
        else:
            w = np.exp(2 * (x - theta) ** 2 - 2 * (x - before) ** 2)
            g += (sample_gradient(x, theta) - w * sample_gradient(x, before)).mean()
        before, theta = theta, shrink(theta + 0.05 * g, 0.05 * 0.4)
        assert run.history["theta"][t] == pytest.approx(theta, abs=1e-4)


OPTIMA = {
    "direct term": (cases.moving_target, None, [1.0]),
    "linear penalty": (cases.learned_spread, rg.prox.linear([0, -0.5]), [1, -np.log(2)]),
    "l1": (cases.distance, rg.prox.l1(0.5), [0.7, 0.1, 0]),
    "box": (cases.distance, rg.prox.box(0, 1), [1, 0.6, 0]),
}
ESTIMATORS = {
    "score_function": lambda problem: rg.score_function(problem, 512),
    "printed": lambda problem: rg.page(problem, 2048, 128, 0.2),
    "steered": lambda problem: rg.page(problem, 2048),
}


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("name", OPTIMA)
def test_known_optima(name, estimator):
    make, regularizer, optimum = OPTIMA[name]
    case = make()
    method = optax.chain(ESTIMATORS[estimator](case.problem), rg.proximal(regularizer, lambda t: 0.1 / (1 + t / 30)))
    found = cases.flat(rg.train(method, case.params, KEY, 1500).params)
    np.testing.assert_allclose(found, optimum, atol=0.025)
    np.testing.assert_array_equal(found == 0, np.equal(optimum, 0))


def test_an_entropy_reward_gives_the_softmax():
    case = cases.arms(temperature=0.5)
    run = rg.train(optax.chain(rg.score_function(case.problem, 256), optax.adam(0.03)), case.params, KEY, 1500)
    np.testing.assert_allclose(jax.nn.softmax(run.params), jax.nn.softmax(jnp.array([2.0, 4, 0])), atol=0.015)


@pytest.mark.parametrize("between", [optax.clip_by_global_norm(0.5), optax.sgd(0.1)])
def test_a_transform_before_proximal_is_refused(between):
    case = cases.distance()
    method = optax.chain(rg.score_function(case.problem, 8), between, rg.proximal(rg.prox.l1(0.5), 0.1))
    with pytest.raises(ValueError, match="Put it inside"):
        rg.train(method, case.params, KEY, 1)
    with pytest.raises(ValueError, match="Put it inside"):
        method.update(jnp.zeros(3), method.init(case.params), case.params, key=KEY)


def test_standing_still_page_keeps_its_estimate_and_scores_each_sample_once():
    noise, scored = np.random.default_rng(0), []

    def score(x):
        scored.append(len(x))
        return x + noise.normal(size=len(x))

    method = optax.chain(rg.page(cases.gaussian(score=rg.host(score)), 100, 10, 0.0), optax.sgd(0.0))
    first = rg.train(method, 0.0, KEY, 1)
    last = rg.train(method, first, KEY, 50)
    assert last.state[0].estimate == pytest.approx(float(first.state[0].estimate), abs=1e-5)
    assert scored == [100] + [10] * 50


@pytest.mark.slow
@pytest.mark.parametrize("on_cpu", [True, False])
def test_page_under_vmap_draws_only_the_batch_that_it_uses(on_cpu, monkeypatch):
    monkeypatch.setattr(devices, "on_cpu", lambda: on_cpu)
    scored = []
    problem = cases.gaussian(score=rg.host(lambda x: scored.append(len(x)) or x))
    method = optax.chain(rg.page(problem, 1000, 10, 0.01), optax.sgd(1e-3))
    runs = jax.vmap(lambda key: rg.train(method, 0.0, key, 200))(jax.random.split(KEY, 8))
    assert runs.history["samples"][:, -1].sum() == sum(scored) < 35 * 8 * 200


def test_page_keeps_its_own_copy_of_an_nnx_state():
    from flax import nnx

    model = nnx.Linear(1, 1, use_bias=False, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    problem = rg.finite_sum(lambda state, row: jnp.sum(state["kernel"][...] ** 2) / 2, [0.0, 0.0])
    estimator = rg.page(problem, 2, 1, 0.0)
    _, state = estimator.update(None, estimator.init(nnx.state(model)), nnx.state(model), key=KEY)
    model.kernel[...] = jnp.array([[0.9]])
    gradient, _ = estimator.update(None, state, nnx.state(model), key=KEY)
    assert cases.flat(gradient) == pytest.approx([0.9])


def test_weights_that_would_overflow_stay_finite():
    problem = rg.Problem(lambda t, key: jax.random.normal(key), lambda t, x: -t * x**2, score=lambda x: x)
    assert np.isfinite(cases.ascents(rg.page(problem, 8, 8, 0.0), jnp.float32(0), jnp.float32(500), repeats=8)).all()


@pytest.mark.slow
def test_the_steered_page_corrects_short_steps_and_refreshes_long_ones():
    problem = cases.gaussian(score=lambda x: jnp.sum(jnp.sin(x)))

    def refreshed(rate):
        wander = optax.stateless(lambda updates, params: jnp.full_like(updates, rate))
        return rg.train(optax.chain(rg.page(problem, 1024), wander), jnp.zeros(4), KEY, 300).history["refreshed"].mean()

    assert refreshed(0.003) < 0.1
    assert refreshed(1.0) > 0.8


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda p: rg.score_function(p, 0), "batch_size must be at least 1"),
        (lambda p: rg.score_function(p, 2.5), "batch_size must be a whole number"),
        (lambda p: rg.score_function(None, 4), "problem must be"),
        (lambda p: rg.page(p, 4, 8), "small_batch_size must be at most"),
        (lambda p: rg.page(p, 8, 4, 1.5), "refresh_probability must be between"),
        (lambda p: rg.score_function(p, 4).update(None, None, 0.0), "needs a key"),
        (
            lambda p: rg.score_function(rg.Problem(p.sample, None, p.reward), 4),
            "needs the problem's log_prob",
        ),
        (lambda p: rg.pathwise(cases.gaussian(score=rg.host(abs)), 4), "cannot differentiate"),
        (lambda p: rg.train(rg.pathwise(cases.bits().problem, 4), [0, 0, 0], KEY, 1), "sampler of integers"),
    ],
)
def test_bad_input_is_named(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build(cases.moving_target().problem)
