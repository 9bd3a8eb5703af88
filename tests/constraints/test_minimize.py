import functools

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from hypothesis import assume, given
from hypothesis import strategies as st

from regrew import prox
from regrew.constraints import Status, kkt, minimize

ROOT3, ROOT7 = 3**0.5, 7**0.5

# Hock-Schittkowski problems: f, the start, the constraints, then x*, f*, λ and ν.
HS = {
    6: (
        lambda x: (1 - x[0]) ** 2,
        [-1.2, 1],
        {"equality": lambda x: 10 * (x[1] - x[0] ** 2)},
        [1, 1],
        0,
        [],
        0,
    ),
    7: (
        lambda x: jnp.log1p(x[0] ** 2) - x[1],
        [2, 2],
        {"equality": lambda x: (1 + x[0] ** 2) ** 2 + x[1] ** 2 - 4},
        *([0, ROOT3], -ROOT3, [], 1 / (2 * ROOT3)),
    ),
    14: (
        lambda x: (x[0] - 2) ** 2 + (x[1] - 1) ** 2,
        [2, 2],
        {"inequality": lambda x: x[0] ** 2 / 4 + x[1] ** 2 - 1, "equality": lambda x: x[0] - 2 * x[1] + 1},
        *([(ROOT7 - 1) / 2, (ROOT7 + 1) / 4], 1.39346498, 1.84659144, 1.59449112),
    ),
    21: (
        lambda x: x[0] ** 2 / 100 + x[1] ** 2 - 100,
        [-1, -1],
        {"inequality": lambda x: [10 - 10 * x[0] + x[1], 2 - x[0], x[0] - 50, -50 - x[1], x[1] - 50]},
        *([2, 0], -99.96, [0, 0.04, 0, 0, 0], []),
    ),
    35: (
        lambda x: 9 - x @ np.array([8, 6, 4]) + x @ np.array([[2, 1, 1], [1, 2, 0], [1, 0, 1]]) @ x,
        [0.5, 0.5, 0.5],
        {"inequality": lambda x: x[0] + x[1] + 2 * x[2] - 3, "regularizer": prox.box(0, None)},
        *([4 / 3, 7 / 9, 4 / 9], 1 / 9, 2 / 9, []),
    ),
    39: (
        lambda x: -x[0],
        [2, 2, 2, 2],
        {"equality": lambda x: [x[1] - x[0] ** 3 - x[2] ** 2, x[0] ** 2 - x[1] - x[3] ** 2]},
        *([1, 1, 0, 0], -1, [], [-1, -1]),
    ),
    43: (
        lambda x: x @ x + x[2] ** 2 + x @ np.array([-5, -5, -21, 7]),
        [0, 0, 0, 0],
        {
            "inequality": lambda x: (
                np.array([[1, 1, 1, 1], [1, 2, 1, 2], [2, 1, 1, 0]]) @ x**2
                + np.array([[1, -1, 1, -1], [-1, 0, 0, -1], [2, -1, 0, -1]]) @ x
                - np.array([8, 10, 5])
            )
        },
        *([0, 1, 2, -1], -44, [1, 0, 2], []),
    ),
    71: (
        lambda x: x[0] * x[3] * x[:3].sum() + x[2],
        [1, 5, 5, 1],
        {"inequality": lambda x: jnp.r_[25 - x.prod(), 1 - x, x - 5], "equality": lambda x: x @ x - 40},
        *(
            [1, 4.74299964, 3.82114998, 1.37940829],
            17.01401729,
            [0.55229366, 1.08787123, *[0] * 7],
            0.16146857,
        ),
    ),
}


def check_known_answer(number, tolerance):
    f, start, constraints, *answer = HS[number]
    found = minimize(f, start, **constraints)
    assert found.success, found.message
    results = found.x, found.value, found.inequality_multipliers, found.equality_multipliers
    for result, expected in zip(results, answer, strict=True):
        np.testing.assert_allclose(result, expected, rtol=tolerance, atol=tolerance)
    assert all(residual <= bound for residual, bound in zip(found.kkt, found.tolerance, strict=True))


@pytest.mark.parametrize("number", [pytest.param(n, marks=[pytest.mark.slow] * (n not in (7, 71))) for n in HS])
def test_known_points_values_and_multipliers(number):
    check_known_answer(number, 3e-4)


@pytest.mark.slow
def test_float64_gives_eight_digits(float64):
    check_known_answer(71, 3e-8)


@pytest.mark.slow
def test_a_minimum_without_multipliers_is_approached():
    f, g = lambda x: (x[0] - 2) ** 2 + x[1] ** 2, lambda x: x[1] - (1 - x[0]) ** 3
    found = minimize(f, [-2, -2], inequality=g, regularizer=prox.box(0, None))
    np.testing.assert_allclose(found.x, [1, 0], atol=0.03)  # a violation δ admits 1 + ∛δ


@pytest.mark.slow
def test_units_do_not_change_the_solution():
    f, start, _, expected, *_ = HS[71]

    def solve(of_f, of_g, of_x):
        return minimize(
            lambda x: of_f * f(x / of_x),
            of_x * jnp.array(start),
            inequality=lambda x: of_g * (25 - (x / of_x).prod()),
            equality=lambda x: x @ x / of_x**2 - 40,
            regularizer=prox.box(of_x, 5 * of_x),
        )

    units = [grid.ravel() for grid in np.meshgrid([1e-6, 1, 1e6], [1e-6, 1, 1e6], [1e-4, 1, 1e4])]
    found = jax.vmap(solve)(*units)
    assert found.success.all()
    np.testing.assert_allclose(found.x / units[2][:, None], np.tile(expected, (27, 1)), atol=1e-3)


@jax.jit
def quadratic(objective, first, second, start):
    """One variable, and three quadratics given by their coefficients."""
    f, g, h = (functools.partial(jnp.polyval, jnp.array(part)) for part in (objective, first, second))
    return minimize(f, start, inequality=lambda x: [g(x), h(x)])


SLACK = (0.0, 0.0, -1.0)


@pytest.mark.parametrize(
    ("program", "status", "point"),
    [
        (((1.0, -6.0, 9.0), (0.0, -1.0, 1.0), (0.0, 1.0, 1.0), 3.0), Status.INFEASIBLE, 0),
        (((1.0, -6.0, 9.0), (1.0, 0.0, 1.0), SLACK, 3.0), Status.INFEASIBLE, 0),
        (((0.0, -1.0, 0.0), (0.0, -1.0, 0.0), SLACK, 0.0), Status.UNBOUNDED, None),
        (((-1.0, 0.0, 0.0), (0.0, 1.0, -1.0), SLACK, -1.0), Status.UNBOUNDED, None),
        (((1.0, np.nan, 0.0), SLACK, SLACK, 1.0), Status.NOT_FINITE, None),
        (((1.0, 0.0, 0.0), SLACK, (0.0, np.nan, 0.0), 1.0), Status.NOT_FINITE, None),
        (((1.0, 0.0, 0.0), (0.0, 1.0, -1.0), SLACK, 2.0), Status.SUCCESS, 0),
        (((1.0, 0.0, 0.0), (0.0, -1.0, 1e6), SLACK, 0.0), Status.SUCCESS, 1e6),
        (((1.0, 0.0, 0.0), (-1.0, 0.0, 4.0), SLACK, 0.0), Status.SUCCESS, 2),
        (((1.0, -6.0, 9.0), (0.0, 1.0, -np.inf), SLACK, 0.0), Status.SUCCESS, 3),
    ],
    ids=["disjoint", "empty", "line", "concave", "NaN f", "NaN g", "slack", "far", "flat start", "no limit"],
)
def test_each_ending_has_its_status(program, status, point):
    found = quadratic(*program)
    assert (found.status, found.success, found.message) == (status, status == Status.SUCCESS, status.message)
    if point is not None:
        assert abs(found.x) == pytest.approx(point, rel=1e-4, abs=1e-3)


@pytest.mark.slow
def test_a_start_where_a_norm_has_no_derivative():
    found = minimize(lambda x: -x @ jnp.array([3, 4]), [0, 0], inequality=lambda x: jnp.linalg.norm(x) - 1)
    np.testing.assert_allclose([*found.x, found.inequality_multipliers], [0.6, 0.8, 5], rtol=1e-4)


def test_a_fading_slope_is_not_a_minimum_and_a_limit_is_not_success():
    def f(x):
        return -jnp.log(x)

    assert minimize(f, 1.0).status == Status.UNBOUNDED
    stopped = minimize(f, 1.0, max_iterations=3)
    assert (stopped.status, stopped.success, stopped.iterations) == (Status.ITERATION_LIMIT, False, 3)


@functools.partial(jax.jit, static_argnames="kind")
def convex(kind, a, q, g, b, e, d):
    regularizer = {"smooth": None, "l1": prox.l1(0.5), "simplex": prox.simplex()}[kind]
    return minimize(
        lambda x: jnp.sum((a @ x) ** 2) / 2 + q @ x,
        jnp.zeros(len(q)),
        inequality=lambda x: {"linear": g @ x - b, "ball": x @ x - 2},
        equality=lambda x: e @ x - d,
        regularizer=regularizer,
    )


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "size"), [("smooth", 40), ("l1", 8), ("simplex", 8)])
@given(seed=st.integers(0, 2**32 - 1))
def test_random_convex_programs_agree_with_cvxpy(kind, size, seed):
    rng = np.random.default_rng(seed)
    a, q, g, e = (rng.normal(size=shape) for shape in [(size + 4, size), size, (size, size), (2, size)])
    a, inside = a / size**0.5, rng.dirichlet(np.ones(size))
    b, d = g @ inside + rng.uniform(0.05, 1, size), e @ inside
    found = convex(kind, a, q, g, b, e, d)

    x = cp.Variable(size)
    limits = [g @ x <= b, cp.sum_squares(x) <= 2, e @ x == d, *[x >= 0, cp.sum(x) == 1] * (kind == "simplex")]
    objective = cp.sum_squares(a @ x) / 2 + q @ x + (0.5 * cp.norm1(x) if kind == "l1" else 0)
    value = cp.Problem(cp.Minimize(objective), limits).solve(cp.CLARABEL, tol_gap_abs=1e-9, tol_gap_rel=1e-9)

    assert found.success
    assert found.value == pytest.approx(value, abs=3e-4)
    np.testing.assert_allclose(found.x, x.value, atol=1e-3)
    # Multipliers jump where the active set changes, so they cannot be compared within tolerance of that.
    margins = np.abs(np.r_[x.value, g @ x.value - b, x.value @ x.value - 2])
    assume(not np.any((margins > 1e-7) & (margins < 1e-4)))
    ours = (
        found.inequality_multipliers["linear"],
        found.inequality_multipliers["ball"],
        found.equality_multipliers,
    )
    for multipliers, limit in zip(ours, limits, strict=False):
        np.testing.assert_allclose(multipliers, limit.dual_value, atol=3e-3, rtol=3e-3)


@pytest.mark.slow
def test_a_large_program_needs_no_matrix():
    size = 50_000
    target = np.random.default_rng(0).normal(size=size).astype(np.float32)

    def project(target):
        return minimize(lambda x: jnp.sum((x - target) ** 2) / 2, target * 0, inequality=lambda x: x @ x - 100)

    compiled = jax.jit(project).lower(target).compile()
    found, norm = compiled(target), np.linalg.norm(target)
    assert found.success
    np.testing.assert_allclose(found.x, 10 * target / norm, atol=1e-4)
    assert found.inequality_multipliers == pytest.approx((norm / 10 - 1) / 2, rel=1e-3)
    assert compiled.memory_analysis().temp_size_in_bytes < 100 * target.nbytes


@pytest.mark.slow
def test_pytrees_of_any_numbers_keep_their_shape():
    def f(point):
        return jnp.sum((point["w"] - 2) ** 2) + point["b"] ** 2

    constraints = {"equality": lambda point: point["w"].sum() + point["b"] - 1}
    starts = [
        {"w": [0, 1], "b": 0},
        {"w": np.array([0.0, 1.0]), "b": np.float64(0)},
        {"w": jnp.arange(2), "b": 0.0},
    ]
    first, *others = (minimize(f, start, **constraints) for start in starts)
    np.testing.assert_allclose([*first.x["w"], first.x["b"], first.equality_multipliers], [1, 1, -1, 2], atol=1e-4)
    assert all(jax.tree.all(jax.tree.map(np.array_equal, first, other)) for other in others)
    report = kkt(f, first.x, equality_multipliers=first.equality_multipliers, **constraints)
    assert report.residual < 1e-4


@pytest.mark.slow
def test_float32_stays_float32_under_x64(float64):
    found = minimize(
        lambda x: jnp.sum((x - np.array([1.0, 3.0])) ** 2),
        jnp.zeros(2, jnp.float32),
        inequality=lambda x: x - 2,
    )
    assert found.success
    assert {leaf.dtype for leaf in (found.x, found.value, found.inequality_multipliers)} == {np.dtype("float32")}


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"f": lambda x: x}, ValueError, "f must return a scalar"),
        ({"inequality": [lambda x: x]}, TypeError, "inequality must be one function"),
        ({"inequality": lambda x: x <= 1}, TypeError, "booleans"),
        ({"equality": lambda x: None}, TypeError, "got None"),
        ({"regularizer": 0.1}, TypeError, "regularizer must"),
        ({"x0": jnp.zeros(0)}, ValueError, "at least one"),
        ({"x0": jnp.zeros(2, jnp.bfloat16)}, TypeError, "float32 or float64"),
        ({"tolerance": 0}, ValueError, "tolerance"),
        ({"max_iterations": 1.5}, TypeError, "max_iterations"),
    ],
)
def test_bad_input_is_named(changes, error, words):
    with pytest.raises(error, match=words):
        minimize(**{"f": lambda x: x @ x, "x0": [1.0, 2.0]} | changes)


@pytest.mark.slow
def test_a_long_chain_of_constraints_gives_the_isotonic_regression(float64):
    y = np.linspace(0, 3, 300) + np.random.default_rng(0).normal(size=300)
    found = minimize(lambda x: jnp.sum((x - y) ** 2), np.zeros(300), inequality=lambda x: x[:-1] - x[1:])
    assert found.success and found.iterations < 250
    np.testing.assert_allclose(found.x, scipy.optimize.isotonic_regression(y).x, atol=1e-6)


@pytest.mark.slow
def test_a_large_linear_program_agrees_with_highs(float64):
    rng = np.random.default_rng(3)
    matrix = np.abs(rng.normal(size=(150, 200)) * 10 ** rng.uniform(-1, 1, 200))[:40]
    options = {"inequality": lambda x: matrix @ x - 1, "regularizer": prox.non_negative()}
    found = minimize(lambda x: -x.sum(), np.zeros(200), **options)
    assert found.success and found.iterations < 250
    assert found.value == pytest.approx(scipy.optimize.linprog(-np.ones(200), matrix, np.ones(40)).fun, rel=1e-7)
