"""Budgets of environment steps and seconds, and the best monitored iterate."""

import time

import cases
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import KEY

import regrew as rg

PROBLEM = rg.episodes(
    rg.Env(
        lambda key: (0, 0.0), lambda state, action, key: (state, 0.0, 1.0 * action, False), rg.spaces.Discrete(2), 5
    ),
    normalize=False,
)


def method():
    return optax.chain(rg.score_function(PROBLEM, 4), optax.sgd(0.1))  # 20 environment steps a step


def test_a_budget_of_environment_steps_counts_from_the_run_given_and_shows_on_the_bar(capsys):
    run = rg.train(method(), PROBLEM.init(KEY), KEY, env_steps=50)
    assert run.history["env_steps"].tolist() == [20, 40, 60]
    assert run.status == rg.Status.OK
    assert rg.train(method(), run, KEY, env_steps=1e3, progress=True).history["env_steps"][-1] == 1060
    assert "1000/1000" in capsys.readouterr().err
    assert rg.train(method(), run, KEY, 2, env_steps=1000).steps == 5


@pytest.mark.slow
def test_a_checkpoint_goes_on_to_a_larger_budget_and_a_sweep_keeps_to_one(tmp_path):
    whole = rg.train(method(), PROBLEM.init(KEY), KEY, 6)
    for budget in (40, 120, 120):
        run = rg.train(method(), PROBLEM.init(KEY), KEY, env_steps=budget, checkpoint=tmp_path)
    np.testing.assert_array_equal(run.history["reward"], whole.history["reward"])
    assert rg.sweep(method(), PROBLEM.init, KEY, 9, seeds=2, env_steps=70).runs.steps.tolist() == [4, 4]


def test_seconds_end_a_run():
    pause, began = lambda step, metrics: time.sleep(0.01), time.monotonic()
    run = rg.train(optax.sgd(0.1), 0.0, KEY, seconds=0.5, callback=pause)
    assert run.steps >= 1
    assert run.status == rg.Status.OK
    assert time.monotonic() - began >= 0.5


def test_best_is_the_iterate_whose_first_monitored_value_was_highest(tmp_path):
    climbing = optax.GradientTransformation(lambda params: (), lambda updates, state, params: (updates + 1, state))
    options = {"monitor": lambda x, key: {"near": -jnp.abs(x - 6.5), "a second": x}, "every": 3, "output": "best"}
    assert rg.train(climbing, 0.0, KEY, 2, **options).params == 2  # nothing was monitored yet
    assert rg.train(climbing, 0.0, KEY, 8, checkpoint=tmp_path, **options).params == 6
    later = rg.train(climbing, rg.load_run(tmp_path), KEY, 8, **options)
    assert (later.params, later.iterate) == (6, 16)


def test_what_is_missing_is_named():
    plain = optax.chain(rg.score_function(cases.gaussian(score=jnp.sum), 4), optax.sgd(0.1))
    with pytest.raises(TypeError, match="needs a budget"):
        rg.train(plain, 0.0, KEY)
    with pytest.raises(ValueError, match="needs a monitor"):
        rg.train(plain, 0.0, KEY, 1, output="best")
    with pytest.raises(rg.TrainingError, match="takes steps in an environment"):
        rg.train(plain, 0.0, KEY, env_steps=10)
    with pytest.raises(ValueError, match="give steps as well"):
        jax.jit(lambda key: rg.train(plain, 0.0, key, env_steps=10).params)(KEY)
