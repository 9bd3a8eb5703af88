import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from prox.catalogue import PENALTIES, SETS, reference

import regrew as rg
from regrew import prox
from regrew.proximal import dual_averaging, fista, proximal


def clipped(optimizer):
    return lambda rate: optax.chain(optax.clip_by_global_norm(0.5), optimizer(rate))


OPTIMIZERS = {
    "sgd": optax.sgd,
    "momentum": functools.partial(optax.sgd, momentum=0.9),
    "nesterov": functools.partial(optax.sgd, momentum=0.9, nesterov=True),
    "adam": optax.adam,
    "rmsprop": optax.rmsprop,
    "lion": functools.partial(optax.lion, weight_decay=0),
    "clipped sgd": clipped(optax.sgd),
    "clipped adam": clipped(optax.adam),
}
each_optimizer = pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)

# A least-squares problem with a condition number of 3.4e4, and its optima from CVXPY.
A = np.array(
    [
        [20, -3, -2, -0.2],
        [-20, 2, 3, 0.1],
        [-30, -3, -1, 0],
        [10, 0, -2, -0.2],
        [10, 2, -3, -0.3],
        [0, -1, 3, 0],
    ]
)
B = np.array([-1, -1, 2, 1, -4, 3])
ILL_CONDITIONED = {
    "lasso": (prox.l1(2), [-0.01534558, -0.61049869, 0.43948673, 0]),
    "groups": (prox.group_lasso(12, groups=[0, 0, 1, 1]), [-0.04477314, -0.15010756, 0, 0]),
    "simplex": (prox.simplex(), [0, 0, 0.40646364, 0.59353636]),
}
ALL_THREE = sum(regularizer.on(name) for name, (regularizer, _) in ILL_CONDITIONED.items())
OPTIMA = {name: np.array(optimum) for name, (_, optimum) in ILL_CONDITIONED.items()}
START = {name: np.full(4, 0.25) for name in OPTIMA}
CENTER = np.array([1.2, 0.6, -0.3])


def least_squares(params, _):
    return jax.tree.map(lambda x: A.T @ (A @ x - B), params)


def noisy(x, key):
    return x - CENTER + 0.5 * jax.random.normal(key, x.shape)


def descend(method, gradient, start, steps):
    """Plain training, with no estimator. Returns the solution."""

    def step(carry, key):
        params, state = carry
        updates, state = method.update(gradient(params, key), state, params)
        return (optax.apply_updates(params, updates), state), None

    def run(start):
        return jax.lax.scan(step, (start, method.init(start)), jax.random.split(jax.random.key(0), steps))[0]

    return rg.solution(*jax.jit(run)(start))


def assert_optimal(result, optima, tolerance):
    chex.assert_trees_all_close(result, optima, atol=tolerance, rtol=0)
    chex.assert_trees_all_equal(*(jax.tree.map(lambda x: np.asarray(x) == 0, tree) for tree in (result, optima)))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_reaches_ill_conditioned_optima_with_exact_zeros(name, float64):
    rate = optax.cosine_decay_schedule(1e-2 if "adam" in name or name in ("rmsprop", "lion") else 5e-4, 40_000)
    assert_optimal(descend(proximal(ALL_THREE, rate, OPTIMIZERS[name]), least_squares, START, 40_000), OPTIMA, 1e-5)


def test_adam_needs_no_decay_on_exact_gradients(float64):
    assert_optimal(descend(proximal(ALL_THREE, 1e-2, optax.adam), least_squares, START, 10_000), OPTIMA, 1e-6)


@pytest.mark.parametrize("name", ["momentum", "adam", "lion"])
def test_reaches_the_optimum_with_maps_that_take_no_metric(name, float64):
    random = np.random.default_rng(0)
    center, curvature = random.normal(size=(4, 4)), random.uniform(0.2, 5, (4, 4))
    cases = {
        key: (PENALTIES | SETS)[key] for key in ("nuclear_norm", "fused_lasso", "l1_ball", "halfspace", "log_barrier")
    }
    regularizer = sum(case.make(0.7).on(key) for key, case in cases.items())
    method = proximal(regularizer, optax.cosine_decay_schedule(0.02, 4000), OPTIMIZERS[name])
    start = {key: np.ones((4, 4)) for key in cases}
    result = descend(method, lambda x, _: jax.tree.map(lambda x: curvature * (x - center), x), start, 4000)
    for key, case in cases.items():
        expected = reference(lambda u, case=case: case.model(u, 0.7), center, 1 / curvature)
        np.testing.assert_allclose(result[key], expected, atol=1e-3, err_msg=key)


@pytest.mark.parametrize("name", ["momentum", "adam"])
def test_a_constant_rate_finds_the_optimum_that_a_plain_step_misses(name):
    method = proximal(prox.l1(np.array([0.5, 2, 2])), 0.1, OPTIMIZERS[name])
    result = descend(method, lambda x, _: x - np.array([3, 30, 30]), np.array([0.0, 0, 30]), 3000)
    np.testing.assert_allclose(result, [2.5, 28, 28], atol=1e-3)


def test_sgd_is_the_proximal_gradient_method():
    x = np.array([1.0, -1.0, 0.2])
    for _ in range(5):
        x = x - 0.3 * (x - CENTER)
        x = np.sign(x) * np.maximum(np.abs(x) - 0.3 * 0.5, 0)
    result = descend(proximal(prox.l1(0.5), 0.3), lambda x, _: x - CENTER, np.array([1, -1, 0.2]), 5)
    np.testing.assert_allclose(result, x, atol=1e-6)


@pytest.mark.parametrize(
    "method",
    [
        proximal(prox.l1(0.5), 1e-2, optax.adam),
        proximal(prox.l1(0.5), 1e-2, optax.adam, metric=False),
        dual_averaging(prox.l1(0.5), 1.0),
    ],
    ids=["metric", "carried", "dual averaging"],
)
def test_zeros_survive_noise(method):
    """Each row is a run."""
    result = descend(method, noisy, np.zeros((400, 3)), 2000)
    np.testing.assert_allclose(result.mean(0), [0.7, 0.1, 0], atol=0.015)
    assert np.mean(result[:, 2] == 0) > 0.8


@each_optimizer
def test_warm_up_from_a_rate_of_zero_and_an_infeasible_start(optimizer):
    regularizer = prox.l1(0.5).on("free") + prox.box(0, 1).on("boxed") + prox.simplex().on("shares")
    method = proximal(regularizer, optax.warmup_cosine_decay_schedule(0, 0.03, 20, 3000, 1e-5), optimizer)
    start = {"free": np.ones(3), "boxed": np.full(3, 30.0), "shares": np.full(3, 30.0)}
    result = descend(method, lambda x, _: jax.tree.map(lambda x: x - CENTER, x), start, 3000)
    optima = {"free": [0.7, 0.1, 0], "boxed": [1, 0.6, 0], "shares": [0.8, 0.2, 0]}
    assert_optimal(result, {name: np.array(optimum) for name, optimum in optima.items()}, 1e-3)


def test_decoupled_decay_keeps_zeros_and_bounds():
    method = proximal(prox.l1(0.5) + prox.box(0.0, 0.3), 1e-2, functools.partial(optax.adamw, weight_decay=0.1))
    result = descend(method, lambda x, _: x - CENTER, np.ones(3), 500)
    assert result[0] == np.float32(0.3) and result[2] == 0


def test_a_batch_with_no_gradient_does_not_erase_the_weights():
    for optimizer in (optax.adam, clipped(optax.adam)):
        result = descend(proximal(prox.l1(0.3), 1e-2, optimizer), lambda x, _: 0 * x, np.ones(3), 1)
        np.testing.assert_allclose(result, 0.99, rtol=1e-4)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("make", [proximal, dual_averaging])
def test_updates_land_inside_a_box_with_no_tolerance(dtype, make):
    params, gradient = jnp.asarray(np.random.default_rng(0).normal(size=(2, 10_000)), dtype)
    params = params.at[::2].multiply(0.03)  # Half of them start inside.
    result = descend(make(prox.box(-0.1, 0.1), 0.3), lambda *_: gradient, params, 1)
    assert result.dtype == dtype and jnp.all(jnp.abs(result) <= 0.1)
    expected = np.clip(params.astype(float) - 0.3 * gradient.astype(float), -0.1, 0.1)
    np.testing.assert_allclose(result.astype(float), expected, atol=8 * float(jnp.finfo(dtype).eps))


METHODS = {name: functools.partial(proximal, optimizer=optimizer) for name, optimizer in OPTIMIZERS.items()}
METHODS |= {"fista": fista, "dual averaging": dual_averaging}


@pytest.mark.parametrize("make", METHODS.values(), ids=METHODS)
@pytest.mark.parametrize("regularizer", [None, prox.l1(np.float64(1)), prox.l2_ball(1)], ids=repr)
def test_state_and_parameters_keep_their_types(make, regularizer, float64):
    weights = {"low": jnp.ones(2, jnp.bfloat16), "single": jnp.ones(2, jnp.float32), "weak": jnp.asarray(1.0)}
    params = rg.PolicyParams(weights, jnp.ones(1), {"count": jnp.int32(1)})
    method = make(regularizer, lambda count: 0.1 / jnp.sqrt(1.0 + count))
    state = jax.eval_shape(method.init, params)
    updates, new = jax.eval_shape(functools.partial(method.update, key=None, value=1.0), params, state, params)
    assert jax.tree.structure(new) == jax.tree.structure(state)
    assert [(x.shape, x.dtype, x.weak_type) for x in jax.tree.leaves(new)] == [
        (x.shape, x.dtype, x.weak_type) for x in jax.tree.leaves(state)
    ]
    chex.assert_trees_all_equal_shapes_and_dtypes(updates, params)


@pytest.mark.parametrize(
    "make",
    [
        functools.partial(proximal, optimizer=functools.partial(optax.adamw, weight_decay=1)),
        fista,
        dual_averaging,
    ],
)
def test_statistics_are_never_touched(make):
    params = rg.PolicyParams(jnp.ones(2), jnp.ones(2), jnp.ones(2))
    result = descend(make(prox.box(0, 0), 0.1), lambda params, _: params, params, 3)
    assert not result.weights.any() and np.all((result.log_std > 0) & (result.log_std < 1))
    np.testing.assert_array_equal(result.statistics, 1)


def test_frozen_layers_stay_bit_identical():
    rngs = nnx.Rngs(0)
    params = nnx.state(nnx.Sequential(nnx.Linear(2, 2, rngs=rngs), nnx.Linear(2, 2, rngs=rngs)))
    labels = jax.tree.map_with_path(lambda path, _: path[1].key, params)

    def optimizer(rate):
        return optax.multi_transform({0: optax.set_to_zero(), 1: optax.adamw(rate, weight_decay=0.1)}, lambda _: labels)

    result = descend(proximal(prox.l1(0.1).on("layers/1"), 0.01, optimizer), lambda x, _: x, params, 10)
    chex.assert_trees_all_equal(result["layers"][0], params["layers"][0])
    assert np.all(result["layers"][1]["kernel"][...] != params["layers"][1]["kernel"][...])


def test_eager_steps_compile_their_loops_once(caplog):
    looping = prox.custom(jnp.sum, lambda x, step: jax.lax.fori_loop(0, 2, lambda _, x: x - step / 2, x))
    method, params = proximal(looping, 0.1), jnp.ones(3)
    _, state = method.update(params, method.init(params), params)
    with jax.log_compiles(), caplog.at_level("WARNING"):
        updates, _ = method.update(params, state, params)
    np.testing.assert_allclose(updates, -0.2, rtol=1e-5)
    assert "XLA compilation" not in caplog.text


def test_no_regularizer_is_the_optimizer_alone():
    results = [descend(method, noisy, np.ones(3), 5) for method in (proximal(None, 0.1, optax.adam), optax.adam(0.1))]
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("name", ["sgd", "adam", "clipped adam"])
def test_strengths_and_rates_may_be_swept_and_differentiated(name):
    def solve(strength, rate):
        return descend(proximal(prox.l1(strength), rate, OPTIMIZERS[name]), lambda x, _: x - 1, np.zeros(()), 150)

    results, slopes = jax.jit(jax.vmap(jax.value_and_grad(solve)))(jnp.array([0.2, 0.5, 2.0]), jnp.full(3, 0.1))
    np.testing.assert_allclose(results, [0.8, 0.5, 0], atol=0.02)
    np.testing.assert_allclose(slopes, [-1, -1, 0], atol=0.2)


@pytest.mark.parametrize("between", [optax.clip_by_global_norm(0.5), optax.sgd(0.1)])
@pytest.mark.parametrize("make", [proximal, fista, dual_averaging])
def test_a_transform_after_the_estimator_is_refused(between, make):
    problem = rg.Problem(
        lambda x, key: x + jax.random.normal(key, x.shape),
        lambda x, z: -jnp.sum((z - x) ** 2) / 2,
        score=jnp.sum,
    )
    method = optax.chain(rg.score_function(problem, 4), between, make(prox.l1(0.5), 0.1))
    with pytest.raises(ValueError, match="Put it inside"):
        jax.eval_shape(lambda x: rg.step(method, x, method.init(x), jax.random.key(0)), jnp.zeros(3))


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: proximal(prox.l1(1), 0.1, optax.adam(0.1)), "function of the rate"),
        (lambda: proximal(0.1, prox.l1(1)), "must be a Regularizer"),
        (lambda: proximal(prox.l1(1), -0.1), "learning_rate must be non-negative"),
        (lambda: proximal(prox.l1(1).on("kernel"), 0.1).init({"w": 1.0}), "matches no leaf"),
        (lambda: proximal(prox.capped_simplex(0.1), 0.1).init([1.0, 2.0]), "empty"),
        (lambda: proximal(None, 0.1).update(1.0, proximal(None, 0.1).init(1.0)), "needs the parameters"),
        (lambda: dual_averaging(None, 0.1, decay=1), "decay"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_fista_follows_its_formula():
    x = y = np.array([3.0, -1.0, 2.0])
    t = 1
    for _ in range(6):
        moved = y - 0.1 * (y - CENTER)
        new, following = np.sign(moved) * np.maximum(np.abs(moved) - 0.05, 0), (1 + np.sqrt(1 + 4 * t**2)) / 2
        x, y, t = new, new + (t - 1) / following * (new - x), following
    method = fista(prox.l1(0.5), 0.1, restart=False)
    np.testing.assert_allclose(descend(method, lambda x, _: x - CENTER, np.array([3.0, -1, 2]), 6), x, atol=1e-6)


@pytest.mark.parametrize("name", ILL_CONDITIONED)
def test_restarts_make_fista_converge_linearly(name, float64):
    (regularizer, optimum), rate = ILL_CONDITIONED[name], 1 / np.linalg.norm(A, 2) ** 2
    results = [descend(fista(regularizer, rate, restart=on), least_squares, START[name], 400) for on in (True, False)]
    assert_optimal(results[0], np.array(optimum), 1e-7)
    assert np.abs(results[1] - np.array(optimum)).max() > 1e-6


def test_dual_averaging_follows_its_formula():
    start = x = np.array([3.0, -1.0, 2.0])
    total = 0
    for t in range(1, 7):
        total += x - CENTER
        moved = start - 0.4 * total / np.sqrt(t)
        x = np.sign(moved) * np.maximum(np.abs(moved) - 0.4 * np.sqrt(t) * 0.5, 0)
    np.testing.assert_allclose(
        descend(dual_averaging(prox.l1(0.5), 0.4), lambda x, _: x - CENTER, start, 6), x, atol=1e-6
    )
