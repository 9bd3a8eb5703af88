import logging
import os
import signal

import cases
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from cases import KEY

import regrew as rg

PROBLEM = cases.distance().problem


def method(rate=0.1, strength=0.5, problem=PROBLEM):
    return optax.chain(rg.score_function(problem, 16), rg.proximal(rg.prox.l1(strength), rate, optax.adam))


METHOD, START = method(), np.zeros(3, np.float32)
WALK = optax.stateless(lambda updates, params: jnp.ones_like(params))  # θ = 1, 2, 3, ...


def test_train_is_step_repeated():
    traces = []

    @jax.jit
    def step(params, state, key):
        traces.append(1)
        return rg.step(METHOD, params, state, key)

    params, state, rewards = START, METHOD.init(START), []
    for t in range(5):
        params, state, metrics = step(params, state, jax.random.fold_in(KEY, t))
        rewards.append(metrics["reward"])
    run = rg.train(METHOD, START, KEY, 5)
    np.testing.assert_allclose(run.params, params, rtol=1e-5)
    np.testing.assert_allclose(run.history["reward"], rewards, rtol=1e-5)
    assert run.history["samples"].tolist() == [16, 32, 48, 64, 80]
    assert (metrics["samples"], metrics["env_steps"], run.steps, run.status, len(traces)) == (
        80,
        0,
        5,
        rg.Status.OK,
        1,
    )


@pytest.mark.parametrize("output", ["last", "average", "random"])
def test_a_run_continues_to_the_same_bits(output):
    whole = rg.train(METHOD, START, KEY, 20, output=output)
    halves = rg.train(METHOD, rg.train(METHOD, START, KEY, 10, output=output), KEY, 10, output=output)
    jax.tree.map(np.testing.assert_array_equal, whole, halves)


def test_a_run_does_not_continue_under_another_method():
    with pytest.raises(ValueError, match="another method"):
        rg.train(WALK, rg.train(METHOD, START, KEY, 1), KEY, 1)


def test_average_and_random_outputs():
    assert rg.train(WALK, 0.0, KEY, 9, output="average").params == 5
    drawn = jax.vmap(lambda key: rg.train(WALK, 0.0, key, 4, output="random").params)(jax.random.split(KEY, 4000))
    assert cases.standard_errors(np.equal.outer(drawn, [1, 2, 3, 4]), 0.25) < 4.5


def test_until_and_monitor():
    options = {"monitor": lambda theta, key: {"theta": theta}, "every": 3, "until": lambda m: m["theta"] > 4}
    run = rg.train(WALK, 0.0, KEY, 10**9, **options)
    assert (run.steps, run.status, run.params) == (6, rg.Status.STOPPED, 6)
    np.testing.assert_array_equal(run.history["theta"], [np.nan, np.nan, 3, np.nan, np.nan, 6])

    runs = jax.vmap(lambda start: rg.train(WALK, start, KEY, 8, **options))(jnp.array([0.0, 2.0, -20.0]))
    assert runs.steps.tolist() == [6, 3, 8]
    assert runs.params.tolist() == [6, 5, -12]
    assert runs.history["theta"][1, 2:].tolist() == [5] * 6


@pytest.mark.parametrize("start", [[0, 0, 0], np.zeros(3, int), np.zeros(3), jnp.zeros(3, int)])
def test_params_as_people_give_them(start):
    np.testing.assert_array_equal(
        rg.train(METHOD, start, jax.random.PRNGKey(0), 3.0).params, rg.train(METHOD, START, KEY, 3).params
    )


def test_no_steps():
    run = rg.train(METHOD, START, KEY, 0)
    assert run.history["reward"].shape == (0,)
    np.testing.assert_array_equal(run.params, START)


def test_a_nan_names_its_step_and_keeps_the_last_good_parameters():
    problem = cases.gaussian(lambda theta, x: jnp.sqrt(3.5 - theta))
    walk = optax.chain(rg.score_function(problem, 4), WALK)
    with pytest.raises(rg.TrainingError, match=r"step 5: .*NaN") as caught:
        rg.train(walk, 0.0, KEY, 100)
    run = caught.value.run
    assert (run.params, run.steps, len(run.history["reward"])) == (4, 4, 4)

    inside = jax.jit(lambda: rg.train(walk, 0.0, KEY, 10))()
    assert (inside.params, inside.steps, inside.status) == (4, 4, rg.Status.NOT_FINITE)
    assert np.isfinite(inside.history["reward"]).all()


def test_an_overflow_in_the_optimizer_is_trouble_too():
    with pytest.raises(rg.TrainingError) as caught:
        rg.train(optax.stateless(lambda updates, params: 1e10 * params), 1.0, KEY, 100)
    assert np.isfinite(caught.value.run.params)


@pytest.mark.slow
@pytest.mark.parametrize("generator", ["threefry2x32", "rbg"])
def test_each_step_has_its_own_numbers(generator):
    key, rows = jax.random.key(3, impl=generator), np.arange(50.0)
    problem = rg.conditional(
        rows,
        lambda mean, key, row: mean + jax.random.normal(key),
        lambda mean, x, row: -((x - mean) ** 2) / 2,
        score=jnp.multiply,
    )
    made = optax.chain(rg.score_function(problem, 4), optax.sgd(1e-3))
    run = rg.train(made, rg.train(made, 0.0, key, 50), key, 90)
    params, state, rewards = 0.0, made.init(0.0), []
    take = jax.jit(lambda *args: rg.step(made, *args))
    for step in range(140):
        params, state, metrics = take(params, state, jax.random.fold_in(key, step))
        rewards.append(metrics["reward"])
    np.testing.assert_allclose(run.history["reward"], rewards, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_rates_and_strengths_can_be_mapped_and_differentiated():
    def final(rate, strength):
        return rg.train(method(rate, strength), START, KEY, 5).params

    mapped = jax.vmap(final)(jnp.array([0.1, 0.02]), jnp.array([0.5, 0.1]))
    np.testing.assert_allclose(mapped, [final(0.1, 0.5), final(0.02, 0.1)], atol=1e-5)

    def first(rate):
        return rg.train(optax.chain(rg.score_function(PROBLEM, 16), optax.sgd(rate)), START, KEY, 5).params[0]

    assert jax.grad(first)(0.1) == pytest.approx(float(first(0.101) - first(0.099)) / 0.002, rel=0.01)


def test_another_key_rate_or_length_compiles_nothing(caplog):
    first, other_key = rg.train(method(0.1), START, KEY, 5), jax.random.key(1)
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        second = rg.train(method(0.03, 0.2), START, other_key, 77)
    assert "XLA compilation" not in caplog.text
    np.testing.assert_allclose(
        second.params, jax.jit(lambda: rg.train(method(0.03, 0.2), START, other_key, 77).params)(), atol=1e-4
    )
    assert not np.allclose(first.params, second.params)


def test_programs_that_call_different_python_are_not_shared():
    def reward(value):
        problem = cases.gaussian(score=rg.host(lambda x: np.full(len(x), value)))
        return rg.train(method(problem=problem), START, KEY, 1).history["reward"][0]

    assert (reward(1), reward(2)) == (1, 2)


@pytest.mark.slow
def test_float32_parameters_stay_so_under_x64(float64):
    chain = optax.chain(
        rg.page(PROBLEM, 100), rg.proximal(rg.prox.l1(0.1), optax.linear_schedule(0.1, 0, 9), optax.adam)
    )
    run = rg.train(chain, START, KEY, 3, output="average")
    assert run.params.dtype == np.float32
    assert jax.tree.map(jnp.result_type, run.state) == jax.tree.map(jnp.result_type, chain.init(START))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_parameters_take_steps_below_their_last_digit(dtype):
    problem = rg.finite_sum(lambda x, row: ((x - row) ** 2).sum() / 2, [1.5])
    run = rg.train(optax.chain(rg.score_function(problem, 1), optax.sgd(1e-3)), jnp.ones(200, dtype), KEY, 1000)
    assert run.params.dtype == dtype
    assert cases.standard_errors(run.params.astype(float)[:, None], 1.5 - 0.5 * 0.999**1000) < 4.5


def test_counts_pass_two_to_the_31_exactly():
    from regrew.core.reports import Count, Report

    def update(updates, state, params=None, **_):
        return updates, Report(counts={"env_steps": Count.of(65_536 * 500 + 1)}).after(state)

    counter = optax.GradientTransformationExtraArgs(lambda _: Report(counts={"env_steps": Count.of()}), update)
    assert rg.train(counter, 0.0, KEY, 300).history["env_steps"].tolist() == [32_768_001 * t for t in range(1, 301)]


@pytest.mark.slow
def test_progress_shows_the_reward_and_one_bar_under_vmap(capsys):
    rg.train(METHOD, START, KEY, 100, progress=True)
    assert "reward=" in capsys.readouterr().err

    def finals(progress):
        return jax.vmap(lambda key: rg.train(METHOD, START, key, 100, progress=progress).params)(
            jax.random.split(KEY, 4)
        )

    quiet = finals(None)
    assert capsys.readouterr().err == ""
    np.testing.assert_array_equal(finals(True), quiet)
    jax.effects_barrier()
    assert " 100/100 " in capsys.readouterr().err.split("\r")[-1]


def test_history_summary_and_callback():
    seen = []
    run = rg.train(METHOD, START, KEY, 50, callback=lambda step, metrics: seen.append((step, metrics["reward"])))
    frame = pd.DataFrame(run.history)
    assert seen == list(zip(frame.index + 1, frame["reward"], strict=True))
    assert repr(run).startswith("Run(steps=50, status=OK, reward=")


@pytest.mark.parametrize("where", ["callback", "score"])
def test_ctrl_c_returns_the_run_so_far(where, request):
    ignored_in_the_background = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, ignored_in_the_background))
    calls = []

    def score(x):
        calls.append(1)
        if where == "score" and len(calls) == 8:
            raise KeyboardInterrupt
        return x[:, 0]

    def callback(step, metrics):
        if where == "callback":
            os.kill(os.getpid(), signal.SIGINT)

    hosted = method(problem=cases.gaussian(score=rg.host(score)))
    run = rg.train(hosted, START, KEY, 10**6, callback=callback)
    assert run.status == rg.Status.INTERRUPTED
    assert run.steps == len(run.history["reward"]) == (7 if where == "score" else 1)
    np.testing.assert_array_equal(rg.train(hosted, START, KEY, run.steps).params, run.params)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rg.train(METHOD, START, None, 1), "key must be a PRNG key"),
        (lambda: rg.train(METHOD, START, 0, 1), "key must be a PRNG key"),
        (lambda: rg.train(METHOD, START, jax.random.split(KEY), 1), "single key"),
        (lambda: rg.train(METHOD, START, KEY, -1), "steps must be at least 0"),
        (lambda: rg.train(PROBLEM, START, KEY, 1), "method must be an optax transform"),
        (lambda: rg.train(METHOD, START, KEY, 1, output="worst"), "output must be one of"),
        (lambda: rg.train(METHOD, START, KEY, 1, monitor=lambda p, k: 1.0), "monitor must return a dict"),
        (
            lambda: rg.train(METHOD, START, KEY, 1, monitor=lambda p, k: {"reward": 1}),
            "may not use the names",
        ),
        (lambda: rg.train(optax.MultiSteps(METHOD, 2), START, KEY, 1), "optax.MultiSteps discards"),
        (lambda: jax.jit(lambda: rg.train(METHOD, START, KEY, 1, checkpoint="x"))(), "called eagerly"),
        (
            lambda: rg.train(METHOD, START, KEY, 10**9, monitor=lambda p, k: {"big": jnp.zeros(10**4)}),
            r"history .* GiB",
        ),
        (
            lambda: rg.train(rg.score_function(PROBLEM, 2**30), np.zeros((1000, 3)), KEY, 1),
            "GiB.*smaller batch",
        ),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError, MemoryError), match=message):
        call()
