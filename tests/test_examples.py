"""The examples, against answers reached another way."""

import itertools
import pathlib
import runpy

import jax
import numpy as np
import pytest
from cases import KEY, flat
from sklearn.linear_model import LogisticRegression

import regrew as rg

EXAMPLES = pathlib.Path(__file__).parents[1] / "examples"


def example(name):
    return type(name, (), runpy.run_path(str(EXAMPLES / f"{name}.py")))


@pytest.mark.slow
def test_a_sparse_cartpole_policy(capsys):
    job, passed = example("sparse_cartpole"), 0
    assert "200/200" in capsys.readouterr().err
    for start, key in jax.random.split(KEY, (6, 2)):
        params = rg.train(job.method, job.problem.init(start), key, 200).params
        passed += rg.evaluate(job.problem, params, key, 100).mean > 475 and np.mean(flat(params) == 0) > 0.3
    assert passed >= 4


@pytest.mark.slow
def test_fine_tuning_reaches_the_tilted_reference():
    job = example("fine_tune")
    params = rg.train(job.method, job.reference, KEY, 1500).params
    every = np.array([t for t in itertools.product(range(4), repeat=3) if 0 not in t or not any(t[t.index(0) :])])

    @jax.jit
    def chances(params):
        return jax.vmap(lambda prompt: jax.numpy.exp(jax.vmap(job.answers(params, prompt).log_prob)(every)))(
            job.prompts
        )

    best = chances(job.reference) * np.exp((every.sum(1) == 2 * job.prompts) / job.BETA)
    assert np.abs(chances(params) - best / best.sum(1, keepdims=True)).sum(1).max() / 2 < 0.02


@pytest.mark.slow
def test_the_language_model_example_is_short_and_holds_prompts_out():
    job = example("language_model")
    assert len((EXAMPLES / "language_model.py").read_text(encoding="utf-8").splitlines()) < 25
    assert job.problem.traits.rows == 81 - len(job.held_out) == 69
    chats = [[{"content": text}] for text in ("It is 7.", "It is 17", "7 is it")]
    assert job.ends_with_total(chats, [7] * 3) == [True, False, False]


@pytest.mark.slow
def test_max_cut_finds_the_enumerated_optimum():
    job = example("max_cut")
    graph, sides = job.random_graph(16), np.arange(2**16)[:, None] >> np.arange(16) & 1
    best, problem = ((sides @ graph) * (1 - sides)).sum(1).max(), job.max_cut(graph)
    found = rg.sweep(rg.auto(problem), np.zeros(16), KEY, 1000, seeds=8).runs.history["reward"][:, -1]
    assert np.median(found) > best - 0.5
    assert job.solve(graph)[1] >= best - 1


@pytest.mark.filterwarnings("ignore")
def test_sparse_logistic_regression_matches_scikit_learn():
    job = example("sparse_logistic")
    x, y = job.features, job.labels

    def objective(weights, bias):
        weights = np.asarray(weights, float)
        return np.logaddexp(0, (1 - 2 * y) * (x @ weights + float(bias))).mean() + 0.01 * np.abs(weights).sum()

    peer = LogisticRegression(alpha=0.01 * len(y), l1_ratio=1, solver="saga", tol=1e-9, max_iter=10**5).fit(x, y)
    params = rg.train(job.method(x, y, 0.01, 0.5, 24), job.start(x), KEY, 30_000).params
    assert objective(**params) == pytest.approx(objective(peer.coef_[0], peer.intercept_[0]), abs=1e-6)
    np.testing.assert_array_equal(params["weights"] == 0, peer.coef_[0] == 0)


@pytest.mark.slow
def test_a_policy_from_a_log_beats_the_logger_and_knows_its_value():
    job, held_out = example("logged_digits"), slice(1200, None)
    weights = job.learn()
    true = np.exp(job.policy(weights, job.images).log_prob(job.labels))[held_out].mean()
    estimate = rg.evaluate(job.log(held_out), weights, KEY, 597)
    assert true > np.exp(job.logging.log_prob(job.labels))[held_out].mean() + 0.3
    assert abs(estimate.mean - true) < 3 * estimate.stderr < 0.3
