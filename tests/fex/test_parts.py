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
from regrew.fex import fitting, normal_form, numbers, operators, results, spaces, standards, trees, waves

KEY = jax.random.key(0)
UNARY = operators.unary_operators([*rg.fex.UNARY, "power", "inverse", "sqrt", "log"])
BINARY = operators.binary_operators(["+", "*", "/"])
NAMED = {one.name: one for one in UNARY + BINARY}
POINTS = np.random.default_rng(0).uniform(1, 2, (16, 3))


def leaf(name, *weights, **constants):
    return trees.Node(NAMED[name], weights=weights, units=(1.0,) * len(weights), **constants)


def random_tree(seed, depth):
    """Any tree of the space, with some constants at zero, whose values on POINTS are moderate."""
    random, space = np.random.default_rng(seed), spaces.Space(depth, 3, 3, UNARY, BINARY)

    def number():
        return float(random.uniform(-1, 1.5)) if random.random() < 0.8 else 0

    def grown():
        count = random.choice(3, p=[0.45, 0.25, 0.3])
        group = [one for one in (BINARY if count == 2 else UNARY) if not (count and one.name == "power")]
        own = {} if count else {"weights": tuple(number() for _ in range(3)), "units": tuple(random.uniform(1, 2, 3))}
        operator = group[random.integers(len(group))]
        return trees.Node(operator, tuple(grown() for _ in range(count)), number(), number(), **own)

    while True:
        tree = grown()
        sizes = np.abs([trees.values(node, POINTS) for node in trees.nodes(tree)])
        if tree.children and space.holds(tree) and ((sizes > 0.05) & (sizes < 5)).all():
            return space, tree


@functools.partial(jax.jit, static_argnums=0)
def derivatives(space, layout, constants, x):
    u = spaces.Formula(space, layout, constants)
    return u(x), rg.fex.laplacian(u, [0, 2])(x), rg.fex.laplacian(u.__call__, [0, 2])(x), rg.fex.derivative(u, 0, 1)(x)


@pytest.mark.slow
@given(st.integers(0, 10**6), st.sampled_from([2, 3]))
def test_values_and_derivatives_are_sympys(seed, depth):
    (space, tree), symbols = random_tree(seed, depth), sympy.symbols("a b c")
    u = results.expression(tree, symbols, digits=15)
    laplacian = u.diff(symbols[0], 2) + u.diff(symbols[2], 2)
    expected = sympy.lambdify(symbols, [u, laplacian, laplacian, u.diff(*symbols[:2])])(*POINTS[0])
    np.testing.assert_allclose(derivatives(space, *space.packed(tree)[:2], POINTS[0]), expected, rtol=2e-3, atol=1e-4)


@given(st.integers(0, 10**6))
def test_rewriting_a_tree_keeps_its_values(seed):
    tree, symbols = random_tree(seed, 3)[1], sympy.symbols("a b c")
    expected, normal = trees.values(tree, POINTS), normal_form.in_normal_form(tree, POINTS, True)
    np.testing.assert_allclose(trees.values(normal, POINTS), expected, rtol=1e-9)
    np.testing.assert_allclose(trees.values(normal_form.balanced(normal, POINTS), POINTS), expected, rtol=1e-9)
    np.testing.assert_allclose(sympy.lambdify(symbols, results.expression(normal, symbols))(*POINTS.T), expected, 1e-8)


def test_only_commuting_arguments_change_places():
    first, second = leaf("sin", 1.0), leaf("exp", 1.0)
    for name, same in (("*", True), ("/", False)):
        shapes = [trees.shape(trees.Node(NAMED[name], pair)) for pair in ((first, second), (second, first))]
        assert (shapes[0] == shapes[1]) == same


def test_one_program_fits_any_trees_and_an_overflow_scores_zero():
    x = np.random.default_rng(0).uniform(-1, 1, (50, 2))
    y, space = np.tanh(x).prod(1) + x[:, 0], spaces.Space(2, 2, 2, UNARY, BINARY)
    fit = fitting.Fitter(rg.fex.least_squares(lambda u, _: jax.vmap(u)(x) - y), KEY, space)
    overflowing = trees.Node(NAMED["exp"], (leaf("exp", 50.0, 50.0),))
    linear = trees.Node(NAMED["+"], (leaf("identity", 1.0, 1.0), leaf("sin", 1.0, 1.0)), shift=0.0)
    first, second = fit([overflowing, linear], fitting.SHORT._replace(tolerance=1e-7))
    assert standards.Standard(1.0, 50, 1e-7).score(first.loss) == 0
    least = np.linalg.lstsq(np.column_stack([x, np.sin(x), np.ones(50)]), y)[1][0] / 50
    assert second.loss == pytest.approx(least, rel=1e-3)


@pytest.mark.parametrize(
    ("value", "error", "expected"),
    [
        (1.98, 0.01, 2),
        (-0.4997, 1e-3, -sympy.Rational(1, 2)),
        (0.07958, 5e-5, 1 / (4 * sympy.pi)),
        (0.398942280401, 1e-11, 1 / sympy.sqrt(2 * sympy.pi)),
        (1.98, 1e-3, None),
        (2.7, 1e-9, None),
        (np.e, 1e-9, None),
        (6.674e-11, 1e-14, None),
    ],
)
def test_a_constant_is_a_simple_number_only_within_its_error(value, error, expected):
    assert numbers.simple(value, error) == expected


@given(st.floats(1, 140), st.floats(0, 6))
def test_the_periodogram_finds_any_frequency_up_to_half_a_turn_a_row(turns, phase):
    x = np.linspace(5, 6, 300)[:, None]
    y = np.sin(2 * np.pi * turns * x[:, 0] + phase)
    (found,) = waves.Periodogram(x, None)(y, 1)
    assert np.corrcoef(np.sin(trees.values(found, x)), y)[0, 1] > 0.85


@given(st.integers(5, 1500))
def test_regression_weighs_every_row_once(rows):
    x = np.arange(rows, dtype=float)
    loss = rg.fex.regression(x, np.zeros(rows))
    weights, inputs = np.asarray(loss.blocks[2]) ** 2, np.asarray(loss.blocks[0])[..., 0]
    weights, inputs = weights[: loss.fresh.stop], inputs[: loss.fresh.stop]
    assert sorted(inputs[weights > 0]) == x.tolist()
    for blocks, count in ((loss.whole, rows - rows // 5), (loss.fresh, rows // 5)):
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
