"""Formulas from data as scientists bring it, with every default. The tables have one shape, and share a program."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import sympy
from sklearn.utils.estimator_checks import check_estimator
from sympy import cos, exp, pi, sin, sqrt

import regrew as rg

KEY = jax.random.key(0)
X = np.random.default_rng(0).uniform(1, 5, (300, 3))
NOISE = np.random.default_rng(1).normal(size=300)
SYMBOLS = a, b, c = sympy.symbols("x:3")


def values(formula, x=X):
    return sympy.lambdify(SYMBOLS, formula)(*x.T)


def found(y, x=X, weights=None, **options):
    return rg.fex.search(rg.fex.regression(x, y, weights), x.shape[1], KEY, **options)


@pytest.mark.parametrize(
    "formula",
    [
        a * b * c,
        a / b,
        2 * pi * sqrt(a**3) / sqrt(b),
        *(
            pytest.param(formula, marks=pytest.mark.slow)
            for formula in (a / sqrt(1 - b**2 / (36 * c**2)), (a + b) / (1 + a * b / c**2), exp(-b) * cos(40 * a))
        ),
        pytest.param(sin(13 * a - 7 * b), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_law_is_found_and_holds_beyond_its_data(formula):
    result = found(values(formula))
    assert result.exact
    assert not result.expression.atoms(sympy.Float)
    np.testing.assert_allclose(values(result.expression, 2 * X), values(formula, 2 * X), rtol=1e-9)


@pytest.mark.parametrize("unit", [1.6e-19, 6.6e-27, 6e23, 1e-60])
def test_the_targets_unit_does_not_matter(unit):
    result = found(unit * values(2 * a**2 + b**2))
    assert result.exact
    assert sympy.Poly(result.expression, a, b).as_dict() == pytest.approx({(2, 0): 2 * unit, (0, 2): unit}, abs=0)


@pytest.mark.slow
def test_the_inputs_units_do_not_matter_even_in_float32():
    x, formula = X * [1.6e-25, 1e-22, -3e20], 9e9 * a**2 / b**2 * exp(c / 1e21)
    result = found(values(formula, x), x)
    assert result.exact
    np.testing.assert_allclose(values(result.expression, 2 * x), values(formula, 2 * x), rtol=1e-9)
    np.testing.assert_allclose(jax.jit(result.function)(jnp.asarray(x)), values(formula, x), rtol=1e-5)
    np.testing.assert_allclose(jax.grad(result.function)(jnp.asarray(x[0]))[0], values(formula.diff(a), x[0]), 1e-5)


def test_exact_means_the_datas_own_rounding():
    y = values(pi * a / b)
    single = found(y.astype(np.float32).tolist(), depths=[1, 3], rounds=1)
    assert single.exact and single.expression == pi * a / b
    assert not found(y * (1 + 1e-8 * NOISE), rounds=1).exact


def test_timestamps_keep_their_digits():
    x = np.column_stack([1_700_000_000 + 3600 * np.arange(300), X[:, 1:]])
    result = found(np.arange(300) + 2 * X[:, 1], x, rounds=1)
    np.testing.assert_allclose(result.function(x), np.arange(300) + 2 * X[:, 1], atol=1e-5)


def test_weights_discount_bad_rows():
    errors = np.where(np.arange(300) % 3, 1e-3, 30)
    assert found(values(a * b / 2) + errors * NOISE, weights=errors**-2, rounds=1).expression == a * b / 2
    with pytest.raises(ValueError, match="weights is negative in row 1"):
        rg.fex.regression(X, NOISE, [1, -1] * 150)


@pytest.mark.slow
def test_noise_that_grows_with_the_target_adds_no_terms():
    formula = a**3 * b / (4 * pi * c**2)
    result = found(values(formula) * (1 + 0.01 * NOISE), rounds=30)
    assert (result.expression / formula).is_number
    assert not result.exact


@pytest.mark.slow
def test_three_of_thirty_variables():
    x = np.random.default_rng(0).uniform(1, 5, (1000, 30))
    first, second, third = sympy.symbols("x3 x17 x22")
    assert found(x[:, 3] * np.exp(-x[:, 17] / x[:, 22]), x).expression == first * exp(-second / third)


def test_the_front_trades_size_for_error():
    y = values(5 * a + 2 * b + c / 2)
    result = found(y)
    table = result.table()
    assert [one.expression.free_symbols for one in result.front] == [set(), {a}, {a, b}, {a, b, c}]
    assert table["size"].is_monotonic_increasing and table["loss"].is_monotonic_decreasing
    assert table["loss"][1] == pytest.approx(np.var(y - 5 * X[:, 0]), rel=0.4)  # on 60 rows
    assert table["latex"].iloc[-1] == result.latex == r"5 x_{0} + 2 x_{1} + \frac{x_{2}}{2}"
    axes = rg.plot.front(result)
    axes.figure.canvas.draw()
    assert axes.lines[0].get_xdata().tolist() == table["size"].tolist()


def test_the_regressor_matches_columns_and_rows_by_name():
    frame = pd.DataFrame(X, columns=["m", "g", "z"])
    y = frame["m"] * frame["g"] / frame["z"]
    model = pickle.loads(pickle.dumps(rg.fex.Regressor().fit(frame, y[::-1])))
    assert str(model.result_.expression) == "g*m/z"
    np.testing.assert_allclose(model.predict(frame[["z", "m", "g"]]), y)
    with pytest.raises(ValueError, match="feature names should match"):
        model.predict(frame.rename(columns={"z": "h"}))


@pytest.mark.slow
@pytest.mark.parametrize("depths", [(1,), pytest.param((1, 2, 3), marks=pytest.mark.thorough)])
def test_the_regressor_passes_scikit_learns_checks(depths):
    check_estimator(rg.fex.Regressor(depths=depths, rounds=2))
