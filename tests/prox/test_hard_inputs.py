"""Ties, huge values, infinite bounds, degenerate constraints, and the sizes at which other code paths run."""

import functools

import cvxpy as cp
import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from hypothesis.extra.numpy import arrays
from prox.catalogue import reference

from regrew import prox

INF = np.inf
close = functools.partial(np.testing.assert_allclose, rtol=1e-6, atol=1e-7)
# Few distinct values, so that ties are the rule.
tied = st.integers(-8, 8).map(lambda value: value / 4)


def sample(kind, n):
    random = np.random.default_rng(n)
    return {
        "normal": random.normal(size=n),
        "uniform": random.random(n),
        "tied": random.integers(-3, 4, n),
        "heavy": random.standard_cauchy(n),
        "ramp": np.linspace(1, -1, n),
        "offset": 1000 + random.normal(size=n),
    }[kind].astype(np.float32)


KINDS = ["normal", "uniform", "tied", "heavy", "ramp", "offset"]


def by_bisection(x, low, high, total, weights=1.0):
    def clipped(level):
        return np.clip(x.astype(float) - level * weights, low, high)

    return clipped(
        scipy.optimize.brentq(lambda t: np.sum(weights * clipped(t)) - total, -1e9, 1e9, xtol=1e-14, maxiter=500)
    )


@pytest.mark.parametrize(
    "regularizer, x, expected",
    [
        (prox.l1_ball(0), [1, -2], [0, 0]),
        (prox.l1_ball(INF), [1, -2], [1, -2]),
        (prox.l1_ball(1), [3e20, -4e20], [0, -1]),
        (prox.l2_ball(1), [3e20, 4e20], [0.6, 0.8]),
        (prox.l2_ball(1e-30), [3e-25, 4e-25], [6e-31, 8e-31]),
        (prox.l2_ball(0), [0, 0], [0, 0]),
        (prox.l2_ball(INF), [3, 4], [3, 4]),
        (prox.simplex(), [3e38, 3e38], [0.5, 0.5]),
        (prox.simplex(), [-INF, 0.2], [0, 1]),
        (prox.simplex(total=0), [1, 2], [0, 0]),
        (prox.box(-INF, [0, INF]), [1, 1], [0, 1]),
        (prox.capped_simplex(0.6), [3e20, 4e20], [0.4, 0.6]),
        (prox.capped_simplex(0.5), [9, -3], [0.5, 0.5]),
        (prox.capped_simplex(INF), [0.3, 0.1], [0.6, 0.4]),
        (prox.box_budget(None, None, 1), [3, 1], [1.5, -0.5]),
        (prox.halfspace([3e20, 4e20], 0), [3, 4], [0, 0]),
        (prox.polyhedron([[1, 0], [0, 1], [0, 0]], [0, INF, 1]), [3, 4], [0, 4]),
        (prox.total_variation(1e30), [1, 4], [2.5, 2.5]),
        (prox.total_variation(1), [5], [5]),
        (prox.monotone(increasing=False), [1, 4], [2.5, 2.5]),
        (prox.second_order_cone(), [-5], [0]),
        (prox.top_k(1), [-2, 2], [-2, 0]),
        (prox.log_barrier(1), [-1e20, 1e20], [1e-20, 1e20]),
        (prox.group_lasso(1, 1), [[3, 4], [6, 8]], [[2.4, 3.2], [5.4, 7.2]]),
    ],
    ids=repr,
)
def test_known_answers(regularizer, x, expected):
    np.testing.assert_allclose(regularizer.prox(x, 1), expected, rtol=1e-6, atol=0 if np.any(expected) else 1e-6)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("total", [1.0, 300.0])
def test_long_thresholds_agree_with_bisection(kind, total):
    x, weights = sample(kind, 20_000), np.resize([1.0, -0.5, 0.0, 2.0], 20_000)
    check = functools.partial(np.testing.assert_allclose, atol=2e-4 if kind in ("offset", "heavy") else 3e-6, rtol=1e-6)
    result = prox.simplex(total=total).prox(x)
    check(result, by_bisection(x, 0, INF, total))
    np.testing.assert_allclose(np.sum(result, dtype=float), total, rtol=1e-4)
    check(prox.l1_ball(total).prox(x), np.sign(x) * by_bisection(np.abs(x), 0, INF, total))
    check(prox.capped_simplex(0.1, total=total).prox(x), by_bisection(x, 0, 0.1, total))
    check(prox.box_budget(-1, 2, total, weights).prox(x), by_bisection(x, -1, 2, total, weights))


def test_many_short_rows_agree_with_bisection():
    x = sample("normal", 8192).reshape(512, 16) * np.logspace(-2, 2, 512, dtype=np.float32)[:, None]
    for regularizer, cap in [(prox.simplex(), INF), (prox.capped_simplex(0.3), 0.3)]:
        close(regularizer.prox(x), [by_bisection(row, 0, cap, 1) for row in x], atol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_long_sequences(kind):
    x = sample(kind, 20_000)
    close(prox.monotone().prox(x), scipy.optimize.isotonic_regression(x).x, rtol=1e-5, atol=1e-5)
    for k in (1, 700):
        kept = np.argsort(-np.abs(x), kind="stable")[:k]
        np.testing.assert_array_equal(prox.top_k(k).prox(x), x * np.isin(np.arange(len(x)), kept))


def assert_solves_total_variation(x, strength):
    """The running residual stays within ±λ, meets it at each jump, and ends at 0."""
    result = np.asarray(prox.total_variation(strength).prox(x))
    residual, jumps = np.cumsum(result - x), np.diff(result)
    assert np.abs(residual).max() <= strength + 1e-7 and abs(residual[-1]) <= 1e-7
    close(residual[:-1][np.abs(jumps) > 1e-9], strength * np.sign(jumps[np.abs(jumps) > 1e-9]))


@pytest.mark.parametrize("kind", KINDS)
def test_long_total_variation_is_optimal(kind, float64):
    for strength in (0.01, 30.0):
        x, regularizer = sample(kind, 20_000), prox.total_variation(strength)
        assert_solves_total_variation(x.astype(float), strength)
        close(regularizer.prox(x), regularizer.prox(x.astype(float)), atol=1e-5)


@hypothesis.given(arrays(float, 9, elements=tied), tied.map(abs))
def test_tied_sequences(x, strength):
    with jax.enable_x64():
        assert_solves_total_variation(x, strength)
        close(prox.monotone().prox(x), scipy.optimize.isotonic_regression(x).x)


@hypothesis.given(arrays(float, (4, 9), elements=tied))
def test_tied_budgets(draws):
    x, inside, weights, widths = draws
    low, high, total = inside - np.abs(widths), np.where(widths > 1, INF, inside + 0.25), weights @ inside
    expected = reference(lambda u: [u >= low, u <= np.minimum(high, 1e3), weights @ u == total], x)
    close(prox.box_budget(low, high, total, weights).prox(x), expected, atol=1e-5)


@hypothesis.given(arrays(float, (12, 4), elements=st.integers(-2, 2)), arrays(float, 12, elements=st.integers(0, 1)))
def test_degenerate_polyhedra(matrix, slack):
    x, inside = np.array([3.0, -2.0, 1.0, 5.0]), np.array([0.5, 0.0, -1.0, 0.25])
    limits = matrix @ inside + slack
    close(prox.polyhedron(matrix, limits).prox(x), reference(lambda u: [matrix @ u <= limits], x), atol=2e-5)


def test_a_large_polyhedron_in_float32():
    random = np.random.default_rng(0)
    matrix, x = random.normal(size=(150, 50)), 5 * random.normal(size=50)
    for limits in (random.random(150), np.zeros(150)):  # The second is one point.
        expected = reference(lambda u, limits=limits: [matrix @ u <= limits], x)
        close(prox.polyhedron(matrix, limits).prox(x), expected, atol=2e-5)


@pytest.mark.parametrize("scale", [0.01, 1, 1e6])
def test_large_doubly_stochastic_matrices(scale):
    x = scale * sample("normal", 900).reshape(30, 30)
    if scale > 1:  # The nearest is then the best assignment.
        expected = np.eye(30)[scipy.optimize.linear_sum_assignment(-x)[1]]
    else:
        expected = reference(lambda u: [u >= 0, cp.sum(u, 0) == 1, cp.sum(u, 1) == 1], x)
    close(prox.doubly_stochastic().prox(x), expected, atol=2e-6)


@pytest.mark.parametrize("shape", [(2, 5, 3), (3, 5)])
def test_rectangular_matrices_with_repeated_singular_values(shape, float64):
    random = np.random.default_rng(0)
    left, _, right = np.linalg.svd(random.normal(size=shape), full_matrices=False)
    x, direction = left * [2, 2, 0] @ right, random.normal(size=shape)
    regularizer = prox.nuclear_norm(0.5)
    result, derivative = jax.jvp(regularizer.prox, (x,), (direction,))
    close(result, 0.75 * x)
    close(derivative, (regularizer.prox(x + 1e-6 * direction) - regularizer.prox(x - 1e-6 * direction)) / 2e-6)


def test_entropy_is_accurate_over_many_orders_of_magnitude():
    expected = np.logspace(-30, 30, 61)
    np.testing.assert_allclose(prox.negative_entropy(1).prox(expected + np.log(expected) + 1), expected, rtol=1e-5)


def test_second_derivatives_through_an_iteration(float64):
    def loss(x):
        return jnp.sum(prox.l2_ball(1).prox(x) ** 3 + prox.simplex().prox(x**2) ** 2)

    x, gradient = jnp.array([0.9, -0.7, 0.6]), jax.jit(jax.grad(loss))
    expected = [(gradient(x + 1e-6 * axis) - gradient(x - 1e-6 * axis)) / 2e-6 for axis in np.eye(3)]
    close(jax.jit(jax.hessian(loss))(x), expected, atol=1e-6)


@pytest.mark.parametrize(
    "regularizer",
    [
        prox.l1(1),
        prox.box(0, 1),
        prox.simplex(),
        prox.l1_ball(1),
        prox.capped_simplex(0.5),
        prox.top_k(2),
        prox.total_variation(1),
        prox.monotone(),
    ],
    ids=repr,
)
def test_nan_is_passed_on(regularizer):
    x = sample("normal", 20_000)
    x[7] = np.nan
    assert np.isnan(regularizer.prox(x)).any()


@pytest.mark.parametrize(
    "regularizer", [prox.simplex(), prox.l1_ball(1), prox.capped_simplex(0.5), prox.top_k(9)], ids=repr
)
def test_thresholds_need_no_sort(regularizer):
    assert "stablehlo.sort" not in jax.jit(regularizer.prox).lower(jnp.zeros(20_000)).as_text()


@pytest.mark.parametrize("draw", ["normal", "uniform", "poisson"])
def test_a_long_simplex_is_that_of_sorting(draw):
    x = getattr(np.random.default_rng(0), draw)(size=20_011).astype(np.float32)
    ordered = np.sort(x.astype(float))[::-1]
    threshold = np.max((np.cumsum(ordered) - 3) / np.arange(1, len(x) + 1))
    np.testing.assert_allclose(prox.simplex(total=3).prox(x), np.maximum(x - threshold, 0), atol=2e-6)
