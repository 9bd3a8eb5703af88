"""`proximal` around everything that optax exports, and around optimizers that it has never seen."""

import functools
import inspect
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from hypothesis import given
from hypothesis import strategies as st
from optax import contrib

import regrew as rg
from regrew import prox
from regrew.proximal import dual_averaging, fista, proximal

slow = pytest.mark.slow

CURVATURE, CENTER = np.float32([1, 3, 0.5, 2]), np.float32([1.5, -1, 0.4, 0.1])
START = np.float32([-0.5, 0.5, 1, -1])
L1, LASSO = prox.l1(0.5), np.array([1, -5 / 6, 0, 0])
# Each optimum solves h(x − t) + ∂G ∋ 0 by hand. The ball takes no metric.
CASES = {
    "lasso": (L1, LASSO),
    "simplex": (prox.simplex(total=1.65), np.array([1.4, 0, 0.2, 0.05])),
    "ball": (prox.l1_ball(11 / 6), LASSO),
}


def loss(params):
    return sum(jnp.sum(CURVATURE * (x.astype(float) - CENTER) ** 2) / 2 for x in jax.tree.leaves(params))


def descend(method, steps, start=START, disturb=lambda gradient, step: gradient, **extra):
    """Returns the solution after each step."""

    def step(carry, count):
        params, state = carry
        value, gradient = jax.value_and_grad(loss)(params)
        gradient = jax.tree.map(lambda g: disturb(g, count), gradient)
        updates, state = method.update(gradient, state, params, value=value, **extra)
        params = optax.apply_updates(params, updates)
        return (params, state), rg.solution(params, state)

    return jax.jit(lambda start: jax.lax.scan(step, (start, method.init(start)), jnp.arange(steps))[1])(start)


def assert_optimal(path, optimum, tolerance=2e-3):
    np.testing.assert_allclose(path[-1].astype(float), optimum, atol=tolerance, rtol=0)
    np.testing.assert_array_equal(path[-1] == 0, np.asarray(optimum) == 0)


def before(transform, optimizer=optax.adam):
    return lambda rate: optax.chain(transform, optimizer(rate))


def around(wrapper, *arguments, optimizer=optax.adam):
    return lambda rate: wrapper(optimizer(rate), *arguments)


def once(value):
    return lambda gradient, step: jnp.where(step == 20, value, gradient)


def may_build_a_transform(value):
    if not inspect.isfunction(getattr(value, "func", value)):
        return inspect.isclass(value) and all(inspect.isfunction(getattr(value, f, None)) for f in ("init", "update"))
    returns = inspect.signature(value).return_annotation
    return returns is inspect.Signature.empty or "Transformation" in str(returns)


NOT_TRANSFORMS = {
    "WrappedSchedule",
    "hutchinson_estimator_diag_hessian",
    "matrix_inverse_pth_root",
    "measure_with_ema",
    "schedule_free_eval_params",
    "update_infinity_moment",
    "update_moment",
    "update_moment_per_elem_norm",
}
EXPORTS = {
    name: value
    for name, value in (vars(optax) | vars(contrib)).items()
    if not name.startswith("_") and name not in NOT_TRANSFORMS and may_build_a_transform(value)
}
STEPS = 4000
MATRICES = dict.fromkeys(["lasso", "simplex"], contrib.MuonDimensionNumbers())
LABELS = {"lasso": "fast", "simplex": "slow"}

# How to use the exports that need more than a rate. Each takes the export and the rate.
RECIPES = {
    "MultiSteps": lambda f, rate: f(optax.adam(rate), 2),
    "adaptive_grad_clip": lambda f, rate: before(f(0.1))(rate),
    "add_noise": lambda f, rate: before(f(1e-2, 1.5, key=0))(rate),
    "apply_every": lambda f, rate: optax.chain(optax.adam(rate), f(2)),
    "apply_if_finite": lambda f, rate: f(optax.adam(rate), 5),
    "chain": lambda f, rate: f(optax.adam(rate)),
    "clip": lambda f, rate: before(f(0.1))(rate),
    "clip_by_block_rms": lambda f, rate: before(f(0.1))(rate),
    "clip_by_global_norm": lambda f, rate: before(f(0.1))(rate),
    "conditionally_mask": lambda f, rate: f(optax.adam(rate), lambda step: step % 3 > 0),
    "conditionally_transform": lambda f, rate: before(f(optax.clip(0.1), lambda step: step % 3 > 0))(rate),
    "differentially_private_aggregate": lambda f, rate: before(f(1.0, 0.1, key=0))(rate),
    "dpsgd": lambda f, rate: f(rate, 1.0, 0.1, seed=0),
    "ema": lambda f, rate: before(f(0.5))(rate),
    "flatten": lambda f, rate: f(optax.adam(rate)),
    "freeze": lambda f, rate: before(f(False))(rate),
    "inject_hyperparams": lambda f, rate: f(optax.adam)(rate),
    "inject_stateful_hyperparams": lambda f, rate: f(optax.adam)(rate),
    "keep_params_nonnegative": lambda f, rate: optax.chain(
        optax.adam(rate), optax.masked(f(), {"lasso": False, "simplex": True})
    ),
    "lookahead": lambda f, rate: f(optax.adam(rate), 5, 0.5),
    "masked": lambda f, rate: before(f(optax.scale(3.0), {"lasso": True, "simplex": False}))(rate),
    "mechanize": lambda f, rate: f(optax.adam(rate)),
    "monitor": lambda f, rate: before(f({}))(rate),
    "multi_transform": lambda f, rate: f({"fast": optax.adam(rate), "slow": optax.sgd(rate)}, LABELS),
    "named_chain": lambda f, rate: f(("clip", optax.clip(0.1)), ("adam", optax.adam(rate))),
    "noisy_sgd": lambda f, rate: f(rate, gamma=1.5, key=0),
    "partition": lambda f, rate: f({"fast": optax.adam(rate), "slow": optax.adam(lambda t: rate(t) / 5)}, LABELS),
    "reduce_on_plateau": lambda f, rate: optax.chain(optax.adam(rate), f(0.5, patience=500)),
    "sam": lambda f, rate: f(optax.adam(rate), optax.sgd(0.01)),
    "scale": lambda f, rate: before(f(100.0))(rate),
    "scale_by_backtracking_linesearch": lambda f, rate: optax.chain(optax.sgd(rate), f(10)),
    "scale_by_learning_rate": lambda f, rate: f(rate),
    "scale_by_muon": lambda f, rate: before(f(weight_dimension_numbers=MATRICES), optax.sgd)(rate),
    "scale_by_rprop": lambda f, rate: optax.chain(f(0.01), optax.scale(-1.0)),
    "scale_by_schedule": lambda f, rate: optax.chain(optax.sgd(rate), f(lambda step: 5 / (1 + step / 1000))),
    "scale_by_zoom_linesearch": lambda f, rate: optax.chain(optax.sgd(rate), f(10)),
    "schedule_free": lambda f, rate: f(optax.sgd(rate), rate),
    "selective_transform": lambda f, rate: f(optax.adam(rate), freeze_mask=False),
    "set_to_zero": lambda f, rate: before(optax.masked(f(), False))(rate),
    "snapshot": lambda f, rate: before(f("norm", optax.tree.norm))(rate),
    "split_real_and_imaginary": lambda f, rate: f(optax.adam(rate)),
    "stateless": lambda f, rate: before(f(lambda g, _: jax.tree.map(jnp.tanh, g)))(rate),
    "stateless_with_tree_map": lambda f, rate: before(f(lambda g, _: jnp.tanh(g)), optax.sgd)(rate),
    "trace": lambda f, rate: before(f(0.9), optax.sgd)(rate),
    "with_extra_args_support": lambda f, rate: f(optax.adam(rate)),
}
# Rates for those that take no schedule, or that work on another scale.
DECAYING = functools.partial(optax.cosine_decay_schedule, decay_steps=STEPS)
RATES = {"optimistic_adam": 0.003, "polyak_sgd": 1.0, "rprop": 0.01, "sm3": 0.3, "lars": DECAYING(1.0)}
RATES |= dict.fromkeys(
    ["adadelta", "scale_by_adadelta", "dog", "dowg", "scale_by_distance_over_gradients"], DECAYING(1.0)
)
RATES |= dict.fromkeys(["adagrad", "scale_by_rss", "scale_by_sm3"], 0.5)
RATES |= dict.fromkeys(["ademamix", "scale_by_ademamix"], DECAYING(0.3))
REFUSED = {
    *("cocob", "differentially_private_aggregate", "dpsgd", "lbfgs", "lookahead", "madgrad", "mechanize", "momo"),
    *("momo_adam", "polyak_sgd", "sam", "scale_by_backtracking_linesearch", "scale_by_cocob", "scale_by_lbfgs"),
    *("scale_by_madgrad", "scale_by_polyak", "scale_by_zoom_linesearch", "schedule_free", "schedule_free_adamw"),
    "schedule_free_sgd",
}


def exported(name):
    """Returns an export as a function of the rate. One with no recipe is an optimizer, or goes before SGD."""
    export = EXPORTS[name]
    if name in RECIPES:
        return functools.partial(RECIPES[name], export)
    if "learning_rate" in inspect.signature(export).parameters or name == "polyak_sgd":
        return export
    return before(export(), optax.sgd)


def regularizer_of(names):
    return sum(CASES[name][0].on(name) for name in names)


@slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", sorted(EXPORTS.keys() - REFUSED))
def test_every_export_reaches_the_optimum(name):
    start = dict.fromkeys(LABELS, START[None] if "muon" in name else START)
    method = proximal(regularizer_of(start), RATES.get(name, DECAYING(0.03)), exported(name))
    path = descend(method, STEPS, start, obj_fn=loss)
    assert_optimal(path["lasso"].reshape(STEPS, 4), LASSO)
    np.testing.assert_allclose(path["simplex"][-1].ravel(), CASES["simplex"][1], atol=2e-3)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", sorted(REFUSED & EXPORTS.keys()))
def test_the_other_exports_are_refused_by_name(name):
    with pytest.raises(ValueError, match=rf"cannot reach the optimum.*\b{re.escape(name)}\b"):
        jax.eval_shape(proximal(L1, 0.1, exported(name)).init, START)


def test_an_optimizer_that_takes_no_regularizer_still_runs_alone():
    jax.eval_shape(proximal(None, 0.1, contrib.schedule_free_sgd).init, START)


def averaged_iterates(rate):
    """Steps from its own copy of the parameters."""

    def update(gradient, point, params):
        point = point - rate * gradient
        return 0.1 * (point - params), point

    return optax.GradientTransformation(jnp.array, update)


def scaled_by_loss(rate):
    def update(gradient, state, params, *, value, **_):
        return -rate * value * gradient, state

    return optax.GradientTransformationExtraArgs(optax.init_empty_state, update)


@pytest.mark.parametrize("optimizer, reason", [(averaged_iterates, "own copy"), (scaled_by_loss, "loss's value")])
def test_an_unknown_optimizer_is_refused_for_what_it_does(optimizer, reason):
    with pytest.raises(ValueError, match=reason):
        jax.eval_shape(proximal(L1, 0.1, optimizer).init, START)


def preconditioned(matrix):
    return before(optax.stateless(lambda g, _: np.float32(matrix) @ g), lambda rate: optax.scale(-rate))


def with_own_argument(rate):
    def update(gradient, state, params, *, factor, **_):
        return -rate * factor * gradient, state

    return optax.GradientTransformationExtraArgs(optax.init_empty_state, update)


def with_average_for_evaluation(rate):
    def update(gradient, average, params):
        return -rate * gradient, 0.9 * average + 0.1 * params

    return optax.GradientTransformation(jnp.array, update)


UNKNOWN = {
    "a copy that it does not step from": with_average_for_evaluation,
    "dense preconditioner": preconditioned(np.eye(4) + 0.5),
    "diagonal preconditioner": before(optax.stateless(lambda g, _: g * np.float32([1, 2, 3, 0.5])), optax.sgd),
    "own argument": with_own_argument,
    "own rate": lambda rate: optax.adam(rate / 10),
    "no first moment": lambda rate: optax.adam(rate / 10, b1=0.0),
    "momentum after adam": lambda rate: optax.chain(optax.adam(rate / 20), optax.trace(0.5)),
}


@slow
@pytest.mark.parametrize("optimizer", UNKNOWN.values(), ids=UNKNOWN)
def test_an_unknown_optimizer_reaches_the_optimum(optimizer):
    assert_optimal(descend(proximal(L1, 0.1, optimizer), 1500, factor=0.5), LASSO)


def test_the_metric_can_be_declined():
    method = proximal(L1, 0.01, optax.adam, metric=False)
    assert jax.eval_shape(method.init, START).subgradient
    assert_optimal(descend(method, 1500), LASSO)


@pytest.mark.parametrize("b1, b2, eps", [(0.9, 0.999, 1e-8), pytest.param(0.5, 0.9, 0.1, marks=slow)])
def test_adam_steps_in_its_own_metric(b1, b2, eps):
    x, mean, square = START.astype(float), 0, 0
    for t in range(1, 61):
        gradient = CURVATURE * (x - CENTER)
        mean, square = b1 * mean + (1 - b1) * gradient, b2 * square + (1 - b2) * gradient**2
        scale = np.sqrt(square / (1 - b2**t)) + eps
        scale = np.maximum(scale, np.minimum(np.abs(x) / 0.05, 0.5))  # G moves an entry by at most the rate.
        x = x - 0.05 * mean / (1 - b1**t) / scale
        x = np.sign(x) * np.maximum(np.abs(x) - 0.5 * 0.05 / scale, 0)
    method = proximal(L1, 0.05, lambda rate: optax.adam(rate, b1, b2, eps))
    np.testing.assert_allclose(descend(method, 60)[-1], x, atol=2e-5)


@pytest.mark.parametrize("optimizer", [optax.sgd, optax.adam, optax.adamw])
def test_an_optimizer_with_a_metric_adds_only_a_count_to_the_state(optimizer):
    states = [jax.eval_shape(method.init, START) for method in (proximal(L1, 0.1, optimizer), optimizer(0.1))]
    assert jax.tree.leaves(states[0])[1:] == jax.tree.leaves(states[1])


def each_case(*quick):
    return pytest.mark.parametrize("case", [n if n in quick else pytest.param(n, marks=slow) for n in CASES])


@each_case("lasso")
def test_clipping_that_never_acts_leaves_adams_iterates(case):
    paths = [
        descend(proximal(CASES[case][0], 0.02, optimizer), 200)
        for optimizer in (optax.adam, before(optax.clip_by_global_norm(1e6)))
    ]
    np.testing.assert_allclose(*paths, atol=1e-5)


@each_case("lasso")
def test_clipping_below_the_optimal_gradient_survives_an_outlier(case):
    method = proximal(CASES[case][0], 0.02, before(optax.clip_by_global_norm(0.01)))
    assert_optimal(descend(method, 1000, disturb=once(1e8)), CASES[case][1])


@jax.jit
def clipped_lasso(center, strength, threshold):
    method = proximal(prox.l1(strength), DECAYING(0.05), before(optax.clip_by_global_norm(threshold)))
    return descend(method, STEPS, disturb=lambda gradient, _: gradient + CURVATURE * (CENTER - center))[-1]


@slow
@given(st.integers(0, 2**31), st.floats(0.01, 3), st.floats(-4, 1))
def test_no_clipping_threshold_moves_the_optimum(seed, strength, exponent):
    center = np.random.default_rng(seed).normal(size=4)
    expected = np.sign(center) * np.maximum(np.abs(center) - strength / CURVATURE, 0)
    np.testing.assert_allclose(clipped_lasso(center, strength, 10**exponent), expected, atol=1e-3)


GUARDS = {
    "apply_if_finite": (around(optax.apply_if_finite, 3), jnp.nan),
    "zero_nans": (before(optax.zero_nans()), jnp.nan),
    "clip": (before(optax.clip(1.0)), jnp.inf),
    "clipped momentum": (before(optax.clip_by_global_norm(0.1), functools.partial(optax.sgd, momentum=0.9)), 1e8),
}


@pytest.mark.parametrize(
    "case, guard",
    [
        pytest.param(case, guard, marks=() if (case, guard) == ("lasso", "apply_if_finite") else slow)
        for case in ("lasso", "ball")
        for guard in GUARDS
    ],
)
def test_one_bad_gradient_is_forgotten(case, guard):
    optimizer, value = GUARDS[guard]
    assert_optimal(descend(proximal(CASES[case][0], 0.02, optimizer), 1500, disturb=once(value)), CASES[case][1])


@pytest.mark.parametrize(
    "make",
    [
        lambda rate: proximal(L1, rate, around(optax.MultiSteps, 4)),
        pytest.param(
            lambda rate: proximal(L1, rate, lambda r: optax.MultiSteps(optax.sgd(r), 4).gradient_transformation()),
            marks=slow,
        ),
        pytest.param(lambda rate: optax.MultiSteps(proximal(L1, rate, optax.adam), 4), marks=slow),
    ],
    ids=["class", "transform", "outside"],
)
def test_accumulation_moves_only_on_every_fourth_step_and_follows_the_optimizers_schedule(make):
    path = descend(make(optax.cosine_decay_schedule(0.1, 500)), 2000)
    assert_optimal(path, LASSO)
    np.testing.assert_array_equal(path[2::4], np.vstack([START, path[3:-1:4]]))


@pytest.mark.parametrize("optimizer", [optax.sgd, *(pytest.param(o, marks=slow) for o in (optax.adam, optax.nadam))])
def test_partitions_have_their_own_rates_and_a_frozen_one_stays(optimizer):
    def partitioned(rate):
        parts = {"fast": optimizer(rate), "slow": optimizer(rate / 5), "frozen": optax.set_to_zero()}
        return optax.partition(parts, {name: name for name in parts})

    # The loss is the same on both trained leaves, so they share a ball of twice the radius equally.
    regularizer = prox.l1_ball(11 / 3).on("fast|slow") + L1.on("frozen")
    path = descend(proximal(regularizer, 0.05, partitioned), 3000, dict.fromkeys(["fast", "slow", "frozen"], START))
    assert_optimal(path["fast"], LASSO)
    assert_optimal(path["slow"], LASSO)
    np.testing.assert_array_equal(path["frozen"][-1], START)


@pytest.mark.parametrize("clip", [optax.identity(), pytest.param(optax.clip_by_global_norm(0.1), marks=slow)])
def test_a_penalty_leaves_frozen_weights_alone_under_adam(clip):
    frozen = functools.partial(optax.selective_transform, freeze_mask={"a": False, "b": True})
    path = descend(proximal(L1, 0.02, before(clip, around(frozen))), 1000, {"a": START, "b": START})
    assert_optimal(path["a"], LASSO)
    np.testing.assert_array_equal(path["b"][-1], START)


@slow
def test_a_frozen_entry_keeps_its_share_of_a_simplex():
    mask = optax.stateless(lambda update, _: update * np.float32([1, 1, 1, 0]))
    method = proximal(prox.simplex(total=2.1), 0.02, lambda rate: optax.chain(optax.adam(rate), mask))
    assert_optimal(descend(method, 1000, np.float32([0.6, 0.5, 0.5, 0.5])), [1.4, 0, 0.2, 0.5])


@slow
@pytest.mark.parametrize("optimizer", [optax.sgd, optax.adam, optax.rmsprop, before(optax.clip(0.1))])
def test_explicitly_sharded_parameters_take_the_same_steps(optimizer):
    method = proximal(L1, 0.05, optimizer)
    expected = descend(method, 20)
    with jax.set_mesh(jax.make_mesh((2,), ("x",), axis_types=(jax.sharding.AxisType.Explicit,))):
        np.testing.assert_allclose(descend(method, 20, jax.device_put(START, jax.P("x"))), expected, atol=1e-5)


def test_a_map_that_couples_frozen_and_trained_leaves_is_refused():
    method = proximal(prox.l2_ball(1.0), 0.1, before(optax.freeze({"a": False, "b": True})))
    with pytest.raises(ValueError, match="freezes b"):
        jax.eval_shape(method.init, {"a": START, "b": START})


@slow
def test_partition_around_proximal():
    parts = {"lasso": proximal(L1, 0.02, optax.adam), "simplex": dual_averaging(CASES["simplex"][0], 0.2, decay=0)}
    path = descend(optax.partition(parts, {name: name for name in parts}), 1000, dict.fromkeys(parts, START))
    for name in parts:
        assert_optimal(path[name], CASES[name][1])


@slow
@pytest.mark.parametrize("unit", [1e-15, 1e15])
def test_the_units_of_the_loss_do_not_matter_to_a_measured_step(unit):
    method = proximal(unit * L1, DECAYING(0.01), optax.signum)
    path = descend(method, STEPS, disturb=lambda gradient, _: unit * gradient)
    assert_optimal(path, LASSO)
    assert np.abs(path[0] - START).max() < 0.02


@slow
@pytest.mark.parametrize("optimizer", [optax.rmsprop, optax.lion, before(optax.clip_by_global_norm(0.3))])
def test_noise_leaves_the_optimum_and_its_zeros(optimizer):
    def run(key):
        def noisy(gradient, step):
            return gradient + 0.5 * jax.random.normal(jax.random.fold_in(key, step), gradient.shape)

        return descend(proximal(L1, DECAYING(0.01), optimizer), STEPS, disturb=noisy)[-1]

    results = jax.vmap(run)(jax.random.split(jax.random.key(0), 50))
    assert np.all(np.abs(results.mean(0) - LASSO)[:2] < 4 * results.std(0)[:2] / np.sqrt(50))
    assert np.mean(results[:, 2:] == 0) > 0.85


def test_clipping_before_an_empty_regularizer_is_accepted():
    problem = rg.Problem(lambda x, key: x + jax.random.normal(key), lambda x, z: -((z - x) ** 2) / 2, score=jnp.sum)
    method = optax.chain(rg.score_function(problem, 4), optax.clip(1e-3), proximal(None, 1.0))
    assert abs(rg.step(method, 0.0, method.init(0.0), jax.random.key(0))[0]) == pytest.approx(1e-3)


HALF = {
    "adam": (lambda: proximal(L1, 1e-3, optax.adam), LASSO),
    "fista": (lambda: fista(L1, 1e-3), LASSO),
    "sgd": (lambda: proximal(CASES["simplex"][0], 4e-3), CASES["simplex"][1]),
    "rmsprop": (lambda: proximal(CASES["ball"][0], DECAYING(3e-3), optax.rmsprop), LASSO),
    "no regularizer": (lambda: proximal(None, 1e-3, optax.adam), CENTER),
    "dual averaging": (lambda: dual_averaging(L1, 0.3, decay=0), LASSO),
}


@pytest.mark.parametrize(
    "name, dtype",
    [
        pytest.param(name, dtype, marks=() if (name, dtype) in (("adam", "bfloat16"), ("fista", "float16")) else slow)
        for name in HALF
        for dtype in ("bfloat16", "float16")
    ],
)
def test_half_precision_trains_to_the_optimum(name, dtype):
    make, optimum = HALF[name]
    path = descend(make(), 10_000, jnp.asarray(START, dtype))
    assert path.dtype == dtype
    assert_optimal(path, optimum, 2 * float(jnp.finfo(dtype).eps))


def test_float16_keeps_its_subnormal_and_infinite_values():
    params = {"tiny": jnp.float16([3e-6, 5e-5]), "logits": jnp.float16([-np.inf, 1])}
    method = proximal(prox.l1(1e-5).on("tiny"), 1.0)
    updates, state = jax.jit(method.update)(optax.tree.zeros_like(params), method.init(params), params)
    moved = optax.apply_updates(params, updates)
    np.testing.assert_allclose(moved["tiny"], [0, 4e-5], rtol=3e-3)
    np.testing.assert_array_equal(moved["logits"], params["logits"])
    chex.assert_tree_all_finite(state)


@pytest.mark.parametrize(
    "method",
    [
        proximal(L1, 0.1, optax.rmsprop),
        proximal(prox.l2_ball(1.0), 0.1, before(optax.clip(1.0))),
        dual_averaging(L1, 0.1),
    ],
    ids=["rmsprop", "clipped adam", "dual averaging"],
)
def test_flax_serializes_the_state(method):
    shapes = jax.eval_shape(method.init, {"w": START, "b": jnp.ones(2, jnp.bfloat16)})
    random = np.random.default_rng(0)
    state = jax.tree.map(lambda leaf: random.uniform(1, 9, leaf.shape).astype(leaf.dtype), shapes)
    restored = serialization.from_bytes(jax.tree.map(np.zeros_like, state), serialization.to_bytes(state))
    chex.assert_trees_all_equal(restored, state)


def test_dual_averaging_refuses_a_rate_that_would_lead_back_to_the_start():
    with pytest.raises(ValueError, match="starting point"):
        dual_averaging(L1, optax.cosine_decay_schedule(1.0, 1000))
    dual_averaging(L1, optax.warmup_constant_schedule(0.0, 1.0, 100))


@pytest.mark.parametrize(
    "call",
    [
        lambda: prox.l1(1j),
        lambda: prox.box(0, np.array([1 + 0j])),
        lambda: prox.affine([[1j, 1]], [0]),
        lambda: L1.shift({"w": jnp.ones(2, jnp.complex64)}),
        lambda: L1.prox(1.0, 1j),
        lambda: jax.eval_shape(prox.l1, 1j),
        lambda: proximal(L1, 1j),
    ],
)
def test_complex_settings_are_refused(call):
    with pytest.raises(TypeError, match="must be real"):
        call()


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adam,
        pytest.param(lambda rate, b1: before(optax.clip(0.3), functools.partial(optax.adam, b1=b1))(rate), marks=slow),
    ],
)
def test_adam_with_a_traced_b1_of_zero_reaches_the_optimum(optimizer):
    def path(b1):
        return descend(proximal(L1, optax.cosine_decay_schedule(0.1, 1000), lambda rate: optimizer(rate, b1)), 1000)

    for found in jax.vmap(path)(jnp.array([0.0, 0.9])):
        assert_optimal(found, LASSO)


def after_an_estimator(links, steps):
    """Returns the last solution, as a path of one point."""
    method = optax.chain(rg.score_function(rg.finite_sum(lambda x, _: loss(x), [0.0]), 1), *links)
    return rg.train(method, START, jax.random.key(0), steps, progress=False).params[None]


@pytest.mark.parametrize(
    "links",
    [
        [optax.zero_nans(), proximal(L1, 0.3)],
        [optax.MultiSteps(proximal(L1, 0.3), 4)],
        [optax.zero_nans(), optax.MultiSteps(optax.chain(optax.zero_nans(), fista(L1, 0.3)), 2)],
        [optax.apply_if_finite(proximal(L1, 0.3), 3)],
    ],
    ids=["zero_nans", "MultiSteps", "both", "apply_if_finite"],
)
def test_what_keeps_the_gradients_scale_may_follow_an_estimator(links):
    assert_optimal(after_an_estimator(links, 400), LASSO)


@pytest.mark.parametrize(
    "links",
    [
        [optax.zero_nans(), optax.scale(2.0), proximal(L1, 0.3)],
        [optax.clip_by_global_norm(1.0), optax.MultiSteps(proximal(L1, 0.3), 4)],
        [optax.MultiSteps(optax.chain(optax.clip(1.0), proximal(L1, 0.3)), 4)],
        [optax.MultiSteps(proximal(L1, 0.3), 4, use_grad_mean=False)],
        [optax.MultiSteps(optax.identity(), 4), proximal(L1, 0.3)],
        [optax.trace(0.9), proximal(L1, 0.3)],
    ],
    ids=["scaled", "clipped outside", "clipped inside", "summed", "G at every step", "momentum"],
)
def test_what_changes_that_scale_is_still_refused(links):
    with pytest.raises(ValueError, match="Put it inside"):
        after_an_estimator(links, 1)


@slow
def test_reuse_accepts_and_refuses_the_same_links():
    def trained(link):
        method = rg.reuse(rg.finite_sum(lambda x, _: loss(x), [0.0]), 1, optax.chain(link, proximal(L1, 0.3)), steps=2)
        return rg.train(method, START, jax.random.key(0), 100, progress=False).params[None]

    assert_optimal(trained(optax.zero_nans()), LASSO)
    with pytest.raises(ValueError, match="Put it inside"):
        trained(optax.clip(1.0))


def test_adam_with_an_injected_b1_of_zero_steps_in_its_metric():
    method = proximal(L1, 0.05, lambda rate: optax.inject_hyperparams(optax.adam)(rate, b1=0.0))
    gradient = CURVATURE * (START - CENTER)
    moved, shrink = START - 0.05 * np.sign(gradient), np.minimum(0.5 * 0.05 / np.abs(gradient), 0.05)
    np.testing.assert_allclose(descend(method, 1)[0][:2], (moved - np.sign(moved) * shrink)[:2], rtol=1e-5)


@slow
def test_a_score_may_call_proximal_itself_before_multi_steps():
    def score(x, _):
        inner = proximal(L1, 1.0)
        return loss(x) + 0 * inner.update(2 * START, inner.init(START), START)[0].sum()

    method = optax.chain(rg.score_function(rg.finite_sum(score, [0.0]), 1), optax.MultiSteps(proximal(L1, 0.3), 2))
    assert_optimal(rg.train(method, START, jax.random.key(0), 200, progress=False).params[None], LASSO)
