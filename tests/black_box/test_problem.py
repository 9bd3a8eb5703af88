"""A black box's variables, its gradient as an ordinary problem, and what it refuses."""

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import KEY, standard_errors
from hypothesis import strategies as st
from scipy import stats

import regrew as rg
from regrew.estimators.evolution import adaptation


@hypothesis.given(st.floats(-1e6, 1e6), st.floats(1e-3, 10), st.sampled_from([-1e9, 1e9]))
def test_a_bound_that_float32_cannot_hold_is_rounded_inward(low, share, far):
    high = low + share * (abs(low) + 1)
    hypothesis.assume(low == 0 or abs(low) > 1e-30)
    problem = rg.black_box(abs, low, low=low, high=high)
    assert low <= float(problem.point(problem.init(KEY)._replace(weights=jnp.float32(far)))) <= high


@pytest.mark.parametrize("size", [7, 300])
def test_weights_follow_the_ranks_whether_paired_or_sorted(size):
    values = np.random.default_rng(0).integers(0, size // 2, size).astype(np.float32)
    raw = np.log((size + 1) / 2 / stats.rankdata(-values, "ordinal")).clip(0)
    np.testing.assert_allclose(jax.jit(adaptation.by_rank)(values, size).mean, raw / raw.sum(), atol=1e-6)


def test_the_score_function_is_unbiased_on_a_correlated_gaussian():
    """J = E x₀x₁ = μ₀μ₁ + 0.6·σ₀σ₁."""
    problem = rg.black_box(jnp.prod, [1.0, -2.0], spread=[0.5, 2.0])
    params = problem.init(KEY)._replace(statistics={"factor": jnp.array([[1, 0], [0.6, 0.8]])})

    def ascent(key):
        gradient = jax.grad(rg.expectation(problem, 4))(params, key)
        return jnp.r_[gradient.weights, gradient.log_std]

    assert standard_errors(jax.jit(jax.vmap(ascent))(jax.random.split(KEY, 4000)), [-2, 1, 0.6, 0.6]) < 4


@pytest.mark.parametrize(
    ("start", "options", "message"),
    [
        (2.0, {"high": 1}, "start must be between low and high"),
        (0.0, {"low": 1, "high": -1}, "high − low must be at least 0"),
        (np.nan, {}, "start must be finite"),
        ([0.0, 1.0], {"low": [0, 0, 0]}, r"low has shape \(3,\), and start \(2,\)"),
        ({"a": 0.0}, {"low": {"b": 0}}, "low must be one value for all variables, or a tree like start"),
        ({"a": 0.5}, {"integer": True}, r"start\['a'\] must be whole"),
        ([0, 1], {"integer": [True, False]}, "a leaf of their own"),
        (0.0, {"spread": 0}, "spread must be positive"),
        ({}, {}, "nothing to search"),
    ],
)
def test_bad_variables_are_named(start, options, message):
    with pytest.raises(ValueError, match=message):
        rg.black_box(abs, start, **options)


def test_misuse_is_named():
    problem = rg.black_box(abs, 0.0)
    with pytest.raises(TypeError, match=r"problem\.init"):
        rg.train(rg.auto(problem), 0.0, KEY, 1)
    with pytest.raises(ValueError, match="a limit needs a cost"):
        rg.train(rg.auto(problem, limit=1), problem.init(KEY), KEY, 1)
    with pytest.raises(ValueError, match="no score"):
        rg.evaluate(rg.black_box(None, 0.0), problem.init(KEY), KEY, 1)
    with pytest.raises(TypeError, match="black_box"):
        rg.evolution(rg.finite_sum(jnp.add, [1.0]))


@pytest.mark.slow
def test_auto_without_a_log_prob_never_scores_outside_a_box():
    seen = []

    def score(batch):
        seen.append(batch)
        return -((batch - [1.5, 0.9, 0.3, -1]) ** 2).sum(-1)

    problem = rg.Problem(lambda theta, key: theta, None, score=rg.host(score))
    run = rg.train(rg.auto(problem, rg.prox.box(0, 1)), np.full(4, 0.5), KEY, 300)
    assert np.min(seen) >= 0 and np.max(seen) <= 1
    np.testing.assert_allclose(run.params, [1, 0.9, 0.3, 0], atol=0.02)
