import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from prox.catalogue import C, W, flat, l1, reference, rows, variation

from regrew import prox
from regrew.prox.leaves import flatten

pytestmark = pytest.mark.usefixtures("float64")

X = 2 * np.random.default_rng(2).normal(size=(4, 4))

# A sum, whether it has a closed form, and CVXPY's penalty and constraints.
SUMS = [
    (prox.box(-1, 0.5) + prox.l1(W), True, lambda u: (l1(cp.multiply(W, u)), [u >= -1, u <= 0.5])),
    (prox.box(-1, 1) + prox.box(0, 2).shift(-0.5), True, lambda u: [u >= -0.5, u <= 1]),
    (
        prox.l1(0.2) + prox.l2_ball(2) + prox.group_lasso(1, 1),
        True,
        lambda u: (0.2 * l1(u) + rows(u), [cp.norm(u, "fro") <= 2]),
    ),
    (
        prox.l1_ball(3) + prox.non_negative() + prox.l1(0.3),
        True,
        lambda u: (0.3 * l1(u), [u >= 0, l1(u) <= 3]),
    ),
    (prox.linf_norm(2) + prox.l1(0.3), True, lambda u: 0.3 * l1(u) + 2 * cp.max(cp.abs(u))),
    (
        prox.box(-1, 1) + prox.fused_lasso(0.2, 0.5),
        True,
        lambda u: (0.2 * l1(u) + 0.5 * variation(u), [cp.abs(u) <= 1]),
    ),
    (prox.non_negative() + prox.monotone(), True, lambda u: [u >= 0, cp.diff(u, axis=1) >= 0]),
    (
        prox.nuclear_norm(1) + prox.squared_l2(2).shift(C) + prox.linear(W),
        True,
        lambda u: cp.normNuc(u) + cp.sum_squares(u - C) + W.ravel() @ flat(u),
    ),
    (
        prox.simplex() + prox.squared_l2(2 * W),
        True,
        lambda u: (W.ravel() @ flat(u) ** 2, [u >= 0, cp.sum(u, 1) == 1]),
    ),
    (prox.group_lasso(2, 1) + prox.squared_l2(2 * W), True, lambda u: 2 * rows(u) + W.ravel() @ flat(u) ** 2),
    (prox.l1(W) + prox.total_variation(0.5), False, lambda u: l1(cp.multiply(W, u)) + 0.5 * variation(u)),
    (prox.l1(0.3) + prox.l1(0.5).shift(C), False, lambda u: 0.3 * l1(u) + 0.5 * l1(u - C)),
    (prox.group_lasso(1, 0) + prox.group_lasso(1, 1), False, lambda u: rows(u) + rows(u.T)),
    (prox.l2_ball(2) + prox.box(-0.2, 1), False, lambda u: [cp.norm(u, "fro") <= 2, u >= -0.2, u <= 1]),
    (
        prox.simplex() + prox.negative_entropy(1) + prox.box(None, 0.5),
        False,
        lambda u: (-cp.sum(cp.entr(u)), [cp.sum(u, 1) == 1, u <= 0.5]),
    ),
]


@pytest.mark.parametrize("regularizer, closed, model", SUMS, ids=[repr(case[0]) for case in SUMS])
def test_sum_agrees_with_cvxpy(regularizer, closed, model):
    np.testing.assert_allclose(regularizer.prox(X, 0.8), reference(model, X, 0.8), atol=1e-6)
    assert all(block.exact for block in regularizer.bind(X).blocks) == closed


def test_an_iterated_sum_keeps_zeros_and_bounds_exact_in_float32():
    regularizer = prox.l1(1) + prox.hyperplane(1, 2) + prox.box(-0.3, 1)
    expected = reference(lambda u: (l1(u), [cp.sum(u) == 2, u >= -0.3, u <= 1]), X)
    result = regularizer.prox(X.astype(np.float32))
    np.testing.assert_allclose(result, expected, atol=1e-5)
    np.testing.assert_array_equal(result == 0, np.abs(expected) < 1e-7)
    assert (result == 0).any() and result.min() >= np.float32(-0.3)


@pytest.mark.parametrize(
    "term, model",
    [(prox.squared_l2(2), cp.sum_squares), (prox.l2_norm(1), lambda u: cp.norm(u, "fro")), (prox.l1(1), l1)],
    ids=lambda value: getattr(value, "__name__", None) or repr(value),
)
def test_a_term_on_part_of_what_another_couples(term, model):
    result = (term.on("a") + prox.l2_ball(2)).prox({"a": X[:2], "b": X[2:]})
    expected = reference(lambda u: (model(u[:2]), [cp.norm(u, "fro") <= 2]), X)
    np.testing.assert_allclose(np.vstack([result["a"], result["b"]]), expected, atol=1e-6)


@pytest.mark.parametrize(
    "regularizer",
    [
        prox.l1(W) + prox.group_lasso(1, 1),
        prox.simplex(0),
        prox.group_lasso(1, groups=np.arange(4) // 2),
        prox.huber(1) + prox.box(-1, 1),
    ],
    ids=lambda value: getattr(value, "__name__", None) or repr(value),
)
def test_a_prox_in_a_diagonal_metric_is_optimal(regularizer):
    """The metric's optimum u has (x − u)/S in ∂G(u), which the Euclidean prox can confirm."""
    steps = W**3
    result = jax.jit(lambda x: regularizer.bind(x).prox(flatten(x), flatten(jnp.asarray(steps)))[""])(X)
    np.testing.assert_allclose(regularizer.prox(result + (X - result) / steps), result, atol=1e-9)


@pytest.mark.parametrize(
    "regularizer",
    [
        prox.box(0, 1) + prox.box(2, 3),
        prox.l2_ball(1) + prox.box(2, 3),
        prox.capped_simplex(0.1),
        prox.box_budget(0, 1, -1, at_most=True),
        prox.polyhedron([[1, 1, 0], [-1, -1, 0]], [-1, -1]),
    ],
    ids=lambda value: getattr(value, "__name__", None) or repr(value),
)
def test_an_empty_set_is_an_error_or_under_jit_nan(regularizer):
    with pytest.raises(ValueError, match="empty"):
        regularizer.prox([0.3, 0.2, 5.0])
    assert np.isnan(jax.jit(regularizer.prox)(jnp.array([0.3, 0.2, 5.0]))).all()


def test_a_sum_that_is_not_convex_is_exact_or_refused():
    np.testing.assert_array_equal((prox.top_k(1) + prox.non_negative()).prox([-5, 1, 2]), [0, 0, 2])
    with pytest.raises(ValueError, match=r"l0 \+ simplex.*not convex"):
        (prox.l0(1) + prox.simplex()).prox([1.0, 2.0])


def test_values_add_and_sum_starts_from_nothing():
    assert sum([prox.l1(1), 2 * prox.squared_l2(1), np.float32(3) * prox.box(-5, 5)]).value([1, -2]) == 8


def wedge(angle):
    """Returns the half-spaces |y| ≤ angle·x. All of the negative x axis projects onto their corner, 0."""
    return prox.halfspace(jnp.stack([-angle, 1]), 0.0) + prox.halfspace(jnp.stack([-angle, -1]), 0.0)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_sets_at_a_narrow_angle_give_the_projection_or_nan(dtype):
    angles, x = dtype(10.0 ** -np.arange(0, 6.1, 0.5)), dtype([-1, 0.3])
    found = jax.lax.map(lambda angle: wedge(angle).prox(x), angles)
    solved = np.isfinite(found).all(axis=1)
    assert solved[angles >= 0.03].all()
    np.testing.assert_allclose(found[solved], 0, atol=2e-3 if dtype is np.float32 else 2e-6)


def test_sets_at_too_narrow_an_angle_are_refused_with_the_remedy():
    with pytest.raises(ValueError, match="polyhedron"):
        wedge(np.float32(1e-5)).prox(np.float32([-1, 0.3]))


@pytest.mark.slow
def test_overlapping_groups_that_end_at_zero_are_not_taken_for_a_narrow_angle():
    xs = np.random.default_rng(0).normal(size=(200, 4, 6)) * np.linspace(0.25, 0.6, 200)[:, None, None]
    regularizer = prox.group_lasso(0.5, 0) + prox.group_lasso(0.5, 1)
    single, double = (jax.lax.map(regularizer.prox, xs.astype(dtype)) for dtype in (np.float32, np.float64))
    solved = np.isfinite(double).all(axis=(1, 2))  # just where the answer becomes 0, the sweeps run out
    assert solved.mean() > 0.98
    np.testing.assert_allclose(single[solved], double[solved], atol=1e-4)
