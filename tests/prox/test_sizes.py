import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import KEY, mlp
from hypothesis import given, settings
from hypothesis import strategies as st

import regrew as rg
from regrew.prox import sparsity

RANDOM = np.random.default_rng(0)


def layers(**shapes):
    return {name: {"kernel": RANDOM.normal(size=shape), "bias": np.ones(shape[-1])} for name, shape in shapes.items()}


def rows_read(params):
    return {name: int(np.any(layer["kernel"], 1).sum()) for name, layer in params.items()}


@settings(max_examples=8)
@given(st.integers(0, 19))
def test_the_projection_keeps_the_largest_entries_of_all_leaves(count):
    values, regularizer = RANDOM.normal(size=20).astype(np.float32), sparsity(zeros=count / 20)
    kept = regularizer.prox(params := (values[:5], values[5:].reshape(3, 5)))
    expected = np.where(np.argsort(np.argsort(np.abs(values))) >= count, values, 0)
    np.testing.assert_array_equal(np.r_[kept[0], kept[1].ravel()], expected)
    assert (regularizer.value(kept), regularizer.value(params)) == (0, np.inf if count else 0)


def test_the_first_layer_is_found_by_its_shape_and_not_its_name():
    backward, ring = layers(a=(8, 2), b=(8, 8), c=(5, 8)), layers(a=(3, 8), b=(8, 3))
    assert rows_read(sparsity(inputs=2, units=3).prox(backward)) == {"a": 3, "b": 3, "c": 2}
    assert rows_read(sparsity(units=4).prox(ring)) == {"a": 3, "b": 4}
    with pytest.raises(ValueError, match="do not tell"):
        sparsity(inputs=2).prox(square := layers(a=(8, 8), b=(8, 8)))
    assert rows_read(sparsity(inputs=2).on("b").prox(square)) == {"a": 8, "b": 2}


@pytest.mark.parametrize("options", [{}, {"zeros": 95}, {"zeros": 0.5, "inputs": 2}, {"units": 0}, {"inputs": 1.5}])
def test_a_size_that_makes_no_sense_is_refused(options):
    with pytest.raises((TypeError, ValueError), match=r"zeros|units|inputs"):
        sparsity(**options)


@pytest.mark.parametrize(
    ("method", "scale"),
    [
        (lambda problem, size: optax.chain(rg.score_function(problem, 60), rg.proximal(size, 0.1)), 1),
        pytest.param(rg.auto, 1e6, marks=pytest.mark.slow),
    ],
)
def test_a_regression_ends_at_the_best_subset_with_no_shrinkage(method, scale):
    random = np.random.default_rng(1)
    x = random.normal(size=(60, 8)) + 0.5 * random.normal(size=(60, 1))
    y = x @ [0, 0, 2, 0, 0.2, -1, 0, 0.7] + 0.3 * random.normal(size=60)
    fits = {subset: np.linalg.lstsq(x[:, subset], y) for subset in itertools.combinations(range(8), 3)}
    subset, best = min(fits, key=lambda subset: fits[subset][1][0]), np.zeros(8)
    best[list(subset)] = fits[subset][0]
    problem = rg.finite_sum(lambda weights, row: scale * (row[0] @ weights - row[1]) ** 2 / 2, (x, y))
    run = rg.train(method(problem, sparsity(zeros=5 / 8)), np.zeros(8), KEY, 1000)
    np.testing.assert_array_equal(run.params == 0, best == 0)
    np.testing.assert_allclose(run.params, best, atol=5e-3)
    assert run.history["excess"][10] > 0 == run.history["excess"][-1]


def test_an_outlier_revives_no_weight_once_the_size_is_met():
    def loss(weights, row):
        return jnp.sum((weights - jnp.arange(1.0, 5)) ** 2) / 2 + row * weights[0]

    method = rg.proximal(sparsity(zeros=0.5, steps=50), 0.1)

    def step(carry, row):
        moves, state = method.update(jax.grad(loss)(carry[0], row), carry[1], carry[0])
        return (carry[0] + moves, state), carry[0] + moves

    rows = jnp.zeros(300).at[-1].set(1e3)
    path = jax.lax.scan(step, (jnp.ones(4), method.init(jnp.ones(4))), rows)[1]
    np.testing.assert_allclose(path[-1], [0, 0, 3, 4], atol=1e-4)


@pytest.mark.slow
def test_a_policy_keeps_the_inputs_that_matter_through_both_stages():
    """The best action is the sum of the fourth and the ninth of twelve inputs."""

    def step(seen, action, key):
        return (new := jax.random.normal(key, (12,))), new, -((action[0] - seen[3] - seen[8]) ** 2), False

    env = rg.Env(lambda key: (jax.random.normal(key, (12,)),) * 2, step, rg.spaces.Box(-5, 5, (1,)), 70)
    problem = rg.episodes(env, mlp(1, 16))
    method = rg.auto(rg.replay(problem, updates=8), sparsity(inputs=2, units=6, steps=200))
    run = rg.train(method, problem.init(KEY), KEY, env_steps=400_000)
    assert run.history["stage"][-1] == 2
    assert np.flatnonzero(run.params.weights["layers_0"]["kernel"].any(1)).tolist() == [3, 8]
    assert rows_read(run.params.weights)["layers_2"] <= 6
    assert not run.history["excess"][run.history["stage"] == 2].any()
    assert rg.evaluate(problem, run.params, KEY, 64, greedy=True).mean > -0.02 * 70 * jnp.float32(2)
