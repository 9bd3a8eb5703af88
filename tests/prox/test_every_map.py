"""The checks that every map passes."""

import functools
import itertools

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from prox.catalogue import NOT_CONVEX, PENALTIES, SETS, reference

from regrew import prox

CASES = PENALTIES | SETS | NOT_CONVEX
CONVEX = PENALTIES | SETS
PROJECTIONS = [*SETS, "top_k", "low_rank", "sphere", "orthogonal"]
SIZE, STEP = 0.7, 0.8

_random = np.random.default_rng(1)
GENERIC = _random.normal(size=(3, 4, 4)) * np.array([1, 2, 0.3])[:, None, None]
AWKWARD = np.stack([np.zeros((4, 4)), np.ones((4, 4)), 2 * np.eye(4), _random.integers(-2, 3, (4, 4))])
POINTS = np.concatenate([GENERIC, AWKWARD])
DIRECTION, COTANGENT = _random.normal(size=(2, 4, 4))

pytestmark = pytest.mark.usefixtures("float64")


@functools.cache
def compiled(name):
    """One compiled function serves all of a map's float64 checks: its prox, value and derivatives."""

    def everything(x, size, step):
        result, pull_back = jax.vjp(lambda x, size: CASES[name].make(size).prox(x, step), x, size)
        return result, CASES[name].make(size).value(x), pull_back(jnp.asarray(COTANGENT))

    function = jax.jit(jax.vmap(everything, (0, None, None)))
    return lambda x, size=SIZE, step=STEP: jax.tree.map(np.asarray, function(x, size, step))


def test_the_catalogue_holds_every_map():
    others = {"Regularizer", "gradient_mapping", "subdifferential_distance"}
    assert set(prox.__all__) - others <= set(CASES)


@pytest.mark.parametrize("name", CONVEX)
def test_agrees_with_cvxpy(name):
    results = compiled(name)(POINTS)[0]
    for x, result in zip(POINTS[[0, 1, 3, 6]], results[[0, 1, 3, 6]], strict=True):
        np.testing.assert_allclose(result, reference(lambda u: CASES[name].model(u, SIZE), x, STEP), atol=1e-6)


@pytest.mark.parametrize("name", PENALTIES)
def test_value_agrees_with_cvxpy(name):
    points = compiled(name)(POINTS)[0]
    expected = [CASES[name].model(cp.Constant(point), SIZE).value for point in points]
    np.testing.assert_allclose(compiled(name)(points)[1], expected, atol=1e-9)


@pytest.mark.parametrize("name", NOT_CONVEX)
def test_agrees_with_enumeration_or_a_closed_form(name):
    # The longer steps make the subproblems of MCP and SCAD concave.
    for step in (STEP, 2.0, 3.5, 8.0):
        expected = [CASES[name].model(x, SIZE, step) for x in 1.7 * GENERIC]
        np.testing.assert_allclose(compiled(name)(1.7 * POINTS, step=step)[0][:3], expected, atol=1e-6)


@pytest.mark.parametrize("name", CASES)
def test_says_whether_it_is_convex(name):
    assert CASES[name].make(SIZE).convex == (name in CONVEX)


@pytest.mark.parametrize("name", CONVEX)
def test_is_firmly_non_expansive(name):
    pairs = zip(POINTS, compiled(name)(POINTS)[0], strict=True)
    for (x, p), (y, q) in itertools.combinations(pairs, 2):
        assert np.vdot(p - q, p - q) <= np.vdot(p - q, x - y) + 1e-9


@pytest.mark.parametrize("name", PROJECTIONS)
def test_projection_is_idempotent_and_feasible(name):
    once, before, _ = compiled(name)(POINTS)
    twice, after, _ = compiled(name)(once)
    np.testing.assert_allclose(twice, once, atol=1e-10)
    np.testing.assert_array_equal(after, 0)
    np.testing.assert_array_equal(before, np.where(np.abs(once - POINTS).max((1, 2)) > 1e-9, np.inf, 0))


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_derivatives_agree_with_finite_differences(name):
    function, h = compiled(name), 1e-5
    by_point, by_size = function(POINTS)[2]
    assert np.isfinite(by_point).all() and np.isfinite(by_size).all()
    for derivative, dx, ds in [((by_point * DIRECTION).sum((1, 2)), h * DIRECTION, 0), (by_size, 0, h)]:
        change = function(POINTS + dx, SIZE + ds)[0] - function(POINTS - dx, SIZE - ds)[0]
        np.testing.assert_allclose(derivative[:3], (change * COTANGENT).sum((1, 2))[:3] / (2 * h), atol=2e-5)


@pytest.mark.parametrize("name", [name for name in PENALTIES if name not in ("negative_entropy", "log_barrier")])
def test_a_step_of_zero_changes_nothing(name):
    np.testing.assert_allclose(compiled(name)(POINTS, step=0.0)[0], POINTS, atol=1e-12)


@pytest.mark.parametrize("name", CASES)
def test_float32_is_kept_and_right_even_for_huge_values(name):
    regularizer = CASES[name].make(SIZE)
    for scale in (1, 1e20):
        for x, expected in zip(scale * GENERIC, compiled(name)(scale * POINTS)[0], strict=False):
            result = regularizer.prox(x.astype(np.float32), STEP)
            assert result.dtype == np.float32
            np.testing.assert_allclose(result, expected, atol=2e-5 * max(np.abs(expected).max(), 0.1))


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_keeps_bfloat16_and_empty_leaves(name):
    params = {"empty": jnp.zeros((0, 4), jnp.bfloat16), "w": jnp.zeros((4, 4), jnp.bfloat16)}
    if name == "scaled and shifted":  # Its centre is 4×4.
        del params["empty"]
    result = jax.eval_shape(CASES[name].make(SIZE).prox, params)
    assert jax.tree.all(jax.tree.map(lambda a, b: (a.shape, a.dtype) == (b.shape, b.dtype), result, params))


@pytest.mark.parametrize(
    "function, dual",
    [
        (prox.l1(0.7), prox.linf_ball(0.7)),
        (prox.l2_norm(0.7), prox.l2_ball(0.7)),
        (prox.linf_norm(0.7), prox.l1_ball(0.7)),
        (prox.group_lasso(1.5, 1), prox.l2_ball(1.5, 1)),
        (prox.nuclear_norm(1.5), prox.spectral_ball(1.5)),
        (prox.squared_l2(4), prox.squared_l2(0.25)),
        (prox.huber(1, 0.5), prox.squared_l2(1) + prox.linf_ball(0.5)),
        (prox.hinge(2, 0.5), prox.linear(0.5) + prox.box(-2, 0)),
        (prox.non_negative(), prox.box(None, 0)),
    ],
    ids=repr,
)
def test_moreaus_identity(function, dual):
    @jax.jit
    @jax.vmap
    def sides(x):
        inside, conjugate = dual.prox(x, STEP), prox.conjugate(function)
        points = jnp.stack([inside, 3 * x])
        ours = function.prox(x, STEP) + STEP * dual.prox(x / STEP, 1 / STEP), conjugate.prox(x, STEP)
        return (*ours, jax.vmap(conjugate.value)(points)), (x, inside, jax.vmap(dual.value)(points))

    for ours, expected in zip(*sides(GENERIC), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-8)


def test_the_packages_own_maps_are_compiled_once():
    terms = [term for case in CASES.values() for term in case.make(SIZE).terms]
    assert [term.traits.name for term in terms if term.traits.foreign] == ["custom"]
