import functools
import itertools
import traceback

import cases
import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from cases import KEY, ascents, standard_errors

import regrew as rg
from regrew.core.closures import hoist
from regrew.problems.data import shuffled


@hypothesis.settings(max_examples=8)
@hypothesis.given(st.integers(1, 2**31 - 1) | st.integers(1, 64), st.integers(0, 99))
def test_a_shuffle_never_repeats(size, seed):
    found = np.asarray(shuffled(jax.random.key(seed), jnp.arange(64) % size, size))
    assert len(set(found)) == min(size, 64)
    assert 0 <= found.min() <= found.max() < size


def test_every_subset_of_rows_is_as_likely():
    problem = rg.finite_sum(lambda p, row: row, np.arange(6))
    batches = np.sort(jax.vmap(lambda key: rg.draw(problem, 0.0, key, 3).x)(jax.random.split(KEY, 40_000)))
    subsets = np.array(list(itertools.combinations(range(6), 3)))
    assert standard_errors((batches[:, None] == subsets).all(-1), 1 / 20) < 4.5


def squared(weight, row):
    return (weight * row["x"] - row["y"]) ** 2


@pytest.mark.parametrize(
    "data",
    [
        {"x": [1, 2, 3], "y": [2, 4, 7]},
        {"x": np.array([1, 2, 3]), "y": np.array([2.0, 4, 7])},
        {"x": jnp.array([1.0, 2, 3]), "y": pd.Series([2, 4, 7], index=[5, 1, 9])},
        pd.DataFrame({"x": [1, 2, 3], "y": pd.array([2, 4, 7], "Int64")}),
    ],
)
def test_data_as_people_hold_it(data):
    estimator = rg.score_function(rg.finite_sum(squared, data), 100)
    gradient, state = estimator.update(None, estimator.init(2), 2, key=KEY)
    assert gradient == pytest.approx(-2)
    assert state.report.counts["samples"].exact() == 3


def test_a_frame_inside_a_pytree_is_a_matrix():
    problem = rg.finite_sum(lambda w, row: row[0] @ w - row[1], (pd.DataFrame({"a": [1, 3], "b": [2.0, 4]}), [1, 1]))
    assert rg.evaluate(problem, [1, 10], KEY, 2).mean == -31


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"x": [1, 2, 3], "y": [1, 2]}, r"data\['x'\] has 3, data\['y'\] has 2"),
        ({"x": [], "y": []}, "empty"),
        ({}, "empty"),
        (pd.DataFrame({"x": [], "y": []}), "empty"),
        ({"x": [1, 2], "y": np.array([[1, 1], [1, np.nan]])}, r"data\['y'\] has NaN in row 1"),
        (pd.DataFrame({"x": [1, None, 3]}), r"data\['x'\] has NaN in row 1"),
        ({"x": [1, None, 3]}, r"data\['x'\] has NaN in row 1"),
        (pd.DataFrame({"x": ["1,5", "2"]}), r"data\['x'\] must be numbers"),
        ({"x": [[1, 2], [3]]}, r"data\['x'\] must be numbers, in rows of one shape"),
        ({"x": 3.0}, "one entry for each row"),
        ({"x": np.array([2**40])}, "int32 cannot hold"),
        ({"x": np.array([1e300])}, "float32 cannot hold"),
    ],
)
def test_bad_data_is_named(data, message):
    with pytest.raises(ValueError, match=message):
        rg.finite_sum(squared, data)


def test_data_is_an_argument_of_the_program():
    data = {"x": jnp.arange(50_000.0), "y": jnp.ones(50_000)}
    method = rg.page(rg.finite_sum(squared, data), 64, 8)
    step = hoist(functools.partial(rg.step, method), 0.0, method.init(0.0), KEY)
    assert any(constant is data["x"] for constant in step.constants)
    assert all(array.size < 100 for array in step.trace.embedded)


def regression(samples_per_input, **options):
    """x ~ N(θ·row, 1) and R = 100·row − (x − 2·row)², so ∇J = 2(2 − θ)·mean(row²)."""
    options = options or {"score": lambda x, row: 100 * row - (x - 2 * row) ** 2}
    return rg.conditional(
        [1.0, 2.0, 3.0],
        lambda theta, key, row: theta * row + jax.random.normal(key),
        lambda theta, x, row: -((x - theta * row) ** 2) / 2,
        samples_per_input=samples_per_input,
        **options,
    )


@pytest.mark.slow
def test_a_row_is_its_own_baseline():
    apart = ascents(rg.score_function(regression(1), 8), jnp.float32(1.5), repeats=3000)
    together = ascents(rg.score_function(regression(4), 2), jnp.float32(1.5), repeats=3000)
    assert standard_errors(apart, 14 / 3) < 4.5
    assert standard_errors(together, 14 / 3) < 4.5
    assert together.var() < apart.var() / 50
    corrected = ascents(rg.page(regression(4), 3, 2, 0.0), jnp.float32(1.4), jnp.float32(1.5), repeats=3000)
    assert standard_errors(corrected, 14 / 3) < 4.5


def test_a_host_score_gets_each_sample_with_its_row_once_a_batch():
    calls = []

    def score(x, rows):
        calls.append((type(x), x.shape, rows.shape))
        return list(100 * rows - (x - 2 * rows) ** 2)

    problems = regression(4), regression(4, score=rg.host(score), metrics=lambda theta, x, row: {"row": row})
    compiled, hosted = (rg.train(optax.chain(rg.score_function(p, 3), optax.sgd(0.01)), 0.0, KEY, 6) for p in problems)
    assert hosted.params == pytest.approx(float(compiled.params), abs=1e-4)
    assert calls == [(np.ndarray, (12,), (12,))] * 6
    assert hosted.history["row"].tolist() == [2] * 6
    assert hosted.history["samples"][-1] == 72


def test_a_host_exception_keeps_its_traceback_and_the_run():
    calls = []

    def fragile_score(x):
        calls.append(1)
        return x / len(calls) if len(calls) < 4 else {}["missing"]

    problem = cases.gaussian(score=rg.host(fragile_score))
    with pytest.raises(rg.TrainingError, match="step 4: KeyError") as caught:
        rg.train(optax.chain(rg.score_function(problem, 4), optax.sgd(0.1)), 0.0, KEY, 10)
    assert "fragile_score" in "".join(traceback.format_exception(caught.value.__cause__))
    assert (caught.value.run.steps, len(calls)) == (3, 4)
    with pytest.raises(KeyError, match="missing"):
        rg.evaluate(problem, 0.0, KEY, 4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reward": lambda theta, x: x}, r"reward must return a scalar; got shape \(3,\)"),
        ({"reward": lambda theta, x: None}, "reward must return a scalar; got NoneType"),
        ({"score": lambda x: x}, "score must return a scalar"),
        ({"score": rg.host(lambda x: x)}, r"each of 4 samples; got shape \(4, 3\)"),
        ({"score": rg.host(lambda x: [0, 0, np.nan, 0])}, "nan for row 2"),
        ({"reward": rg.host(sum)}, "pass it as score="),
        (
            {"score": jnp.sum, "cost": lambda theta, x: jnp.outer(x, x)},
            "cost must return a scalar or a vector",
        ),
        ({}, "nothing to maximize"),
    ],
)
def test_bad_functions_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        rg.evaluate(cases.gaussian(**options), jnp.zeros(3), KEY, 4)


def test_a_column_of_log_probabilities_does_not_broadcast():
    plain = cases.moving_target().problem
    column = rg.Problem(plain.sample, lambda theta, x: plain.log_prob(theta, x)[None], plain.reward)
    first, second = (ascents(rg.score_function(p, 4), jnp.float32(0), repeats=2) for p in (plain, column))
    np.testing.assert_array_equal(first, second)


ARMS, LOGGING, PAID = (
    np.array([0, 0, 0, 1, 2]),
    np.array([0.6, 0.6, 0.6, 0.2, 0.2]),
    np.array([1.0, 0, 1, 2, 0]),
)


def arm_log_prob(logits, arm):
    return jax.nn.log_softmax(logits)[arm]


@pytest.mark.parametrize(
    ("options", "estimate"),
    [
        ({"plain": True}, lambda w: jnp.mean(w * PAID)),
        ({"plain": True, "clip": 1.5}, lambda w: jnp.mean(jnp.minimum(w, 1.5) * PAID)),
        ({"self_normalize": True, "clip": 1.5}, lambda w: jnp.average(PAID, weights=jnp.minimum(w, 1.5))),
    ],
)
def test_logged_estimates_and_their_gradients(options, estimate):
    problem, logits = (
        rg.logged(arm_log_prob, ARMS, np.log(LOGGING), PAID, **options),
        jnp.array([0, 0.5, -0.5]),
    )
    value, gradient = jax.value_and_grad(lambda logits: estimate(jax.nn.softmax(logits)[ARMS] / LOGGING))(logits)
    run = rg.train(optax.chain(rg.score_function(problem, 5), optax.sgd(1.0)), logits, KEY, 1)
    weights = jax.nn.softmax(logits)[ARMS] / LOGGING
    np.testing.assert_allclose(run.params - logits, gradient, atol=1e-6)
    np.testing.assert_allclose([rg.evaluate(problem, logits, KEY, 5).mean, run.history["reward"][0]], value, rtol=1e-5)
    assert run.history["effective_sample_size"][0] == pytest.approx(float(weights.sum() ** 2 / (weights**2).sum()))


@pytest.mark.parametrize(
    ("log_probs", "rewards", "message"),
    [
        ([0, 0, -np.inf, 0, 0], PAID, "logged_log_prob is -inf in row 2: a sample of probability zero"),
        (np.zeros(5), [0, np.nan, 0, 0, 0], "rewards has NaN in row 1"),
        (np.zeros(5), np.zeros((5, 2)), "rewards must have one number for each row"),
        (np.zeros(4), PAID, "logged_log_prob.* has 4"),
    ],
)
def test_a_bad_log_is_named(log_probs, rewards, message):
    with pytest.raises(ValueError, match=message):
        rg.logged(arm_log_prob, ARMS, log_probs, rewards)


def test_a_host_score_keeps_every_digit_in_a_float64_block(float64):
    problem = rg.Problem(lambda theta, key: theta, None, score=rg.host(lambda batch: batch * (1 + 1e-12)))
    evaluate = jax.vmap(lambda theta: rg.evaluate(problem, theta, jax.random.key(0), 2).mean)
    np.testing.assert_allclose(jax.jit(evaluate)(np.array([0.1, 0.3])) / (1 + 1e-12), [0.1, 0.3], rtol=1e-15)
