import functools

import equations
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sympy
from hypothesis import given
from hypothesis import strategies as st

import regrew as rg
from regrew.fex import controller, fitting, operators, refinement, results, trees

KEY = jax.random.key(0)
SPACE = trees.Space(3, 3, operators.unary_operators(rg.fex.UNARY), operators.binary_operators(rg.fex.BINARY))
TREES = st.tuples(*(st.integers(0, int(options) - 1) for options in SPACE.options))


@jax.jit
def derivatives(tree, constants, x):
    u = trees.Formula(SPACE, tree, constants)
    return u(x), rg.fex.laplacian(u, [0, 2])(x), rg.fex.laplacian(u.__call__, [0, 2])(x), rg.fex.derivative(u, 0, 1)(x)


@pytest.mark.slow
@given(TREES, st.integers(0, 1000))
def test_values_and_derivatives_are_sympys(tree, seed):
    random, symbols = np.random.default_rng(seed), sympy.symbols("a b c")
    constants, x = random.uniform(-0.7, 0.7, SPACE.size), random.uniform(-1, 1, 3)
    u = results.expression(SPACE, fitting.Candidate(tree, constants, None), symbols, digits=15)
    laplacian = u.diff(symbols[0], 2) + u.diff(symbols[2], 2)
    expected = sympy.lambdify(symbols, [u, laplacian, laplacian, u.diff(*symbols[:2])])(*x)
    np.testing.assert_allclose(derivatives(np.array(tree), constants, x), expected, rtol=1e-3, atol=1e-5)


@given(TREES)
def test_mirrored_trees_share_a_cache_entry(tree):
    mirrored = np.array(tree)[[0, 2, 1, 6, 5, 4, 3, 7, 9, 8]]
    assert SPACE.canonical(mirrored) == SPACE.canonical(tree) == SPACE.canonical(SPACE.canonical(tree))


def test_arguments_of_a_quotient_keep_their_order():
    space = trees.Space(2, 1, SPACE.unary, operators.binary_operators(["/"]))
    assert space.canonical((1, 2, 3, 0)) != space.canonical((1, 3, 2, 0))


def test_one_program_fits_any_trees_and_an_overflow_scores_zero():
    x = np.random.default_rng(0).uniform(-1, 1, (50, 2))
    y, space = np.tanh(x).prod(1) + x[:, 0], trees.Space(2, 2, SPACE.unary, SPACE.binary)
    fit = fitting.Fitter(space, rg.fex.least_squares(lambda u, _: jax.vmap(u)(x) - y), KEY)
    overflowing = fit.start((5, 5, 5, 1))._replace(constants=np.full(space.size, 50.0))
    first, second = fit([overflowing, fit.start((1, 1, 6, 0))], controller.SHORT._replace(tolerance=1e-7))
    assert refinement.Standard(1.0, 50, 1e-7).score(first.loss) == 0
    least = np.linalg.lstsq(np.column_stack([x, np.sin(x), np.ones(50)]), y)[1][0] / 50
    assert second.loss == pytest.approx(least, rel=1e-3)


@given(st.integers(5, 1500))
def test_regression_weighs_every_row_once(rows):
    x = np.arange(rows, dtype=float)
    loss = rg.fex.regression(x, np.zeros(rows))
    weights, inputs = np.asarray(loss.blocks[2]) ** 2, np.asarray(loss.blocks[0])[..., 0]
    assert sorted(inputs[weights > 0]) == x.tolist()
    for blocks, count in ((loss.fitted, rows - rows // 5), (loss.fresh, rows // 5)):
        assert np.count_nonzero(weights[blocks]) == count
        assert weights[blocks].mean() == pytest.approx(1, rel=1e-4)


def test_boundary_points_follow_the_faces_areas():
    x = np.asarray(rg.fex.boundary(KEY, 40_000, 2, [0, 0], [1, 3]))
    shares = [np.mean(x[:, axis] == end) for axis, end in ((0, 0), (0, 1), (1, 0), (1, 3))]
    np.testing.assert_allclose(shares, [3 / 8, 3 / 8, 1 / 8, 1 / 8], atol=4 * 0.5 / 200)  # four standard errors


def test_an_integrals_residual_ignores_only_its_noise():
    values = jax.random.normal(KEY, (10_000,))
    assert rg.fex.mean_error(values, 0) == 0
    assert rg.fex.mean_error(values, 1) == pytest.approx(-0.95, abs=0.04)


@pytest.mark.parametrize(
    "name",
    ["poisson", "conservation", "schrodinger", "helmholtz", "heat", "gaussian_well", "burgers", "wave", "reaction"],
)
def test_each_equation_holds_for_its_solution(name):
    equation = getattr(equations, name)(3)
    assert jax.jit(functools.partial(rg.fex.least_squares(equation.residuals), equation.solution))(KEY) < 1e-10


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rg.fex.interior(KEY, 4, 2, 1, 0), "high − low must be positive"),
        (lambda: rg.fex.boundary(KEY, 4, 2, [0, 0, 0]), "low must be a number, or 2 of them"),
        (lambda: rg.fex.derivative(jnp.sum, 2)([1, 2]), "coordinates must be below 2"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
