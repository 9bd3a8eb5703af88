import equations
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import sympy

import regrew as rg
from regrew.fex import controller

KEY = jax.random.key(0)
X = np.random.default_rng(0).uniform(-2, 2, (300, 2))
A, B = X.T
x0, x1 = sympy.symbols("x0 x1")


def regress(y, x=X, **options):
    return rg.fex.search(rg.fex.regression(x, y), np.shape(x)[1], KEY, **options)


def assert_consistent(result, x=X):
    written = sympy.lambdify(result.symbols, result.expression)(*x.T)
    np.testing.assert_allclose(result.function(x), written, rtol=1e-4, atol=1e-4 * np.abs(written).max())


@pytest.mark.slow
@pytest.mark.parametrize(
    "formula", [2 * x0**2 - 3 * sympy.sin(x1) + 1, x0 * sympy.exp(x1), 10000 * sympy.sin(2 * x0 - x1)], ids=str
)
def test_a_planted_formula_is_recovered_from_exact_and_from_noisy_data(formula):
    y = sympy.lambdify([x0, x1], formula)(A, B)
    exact = regress(y)
    assert exact.exact
    assert sympy.simplify(exact.expression - formula) == 0

    noisy = regress(y + 0.01 * y.std() * np.random.default_rng(1).normal(size=len(y)), rounds=30)
    assert not noisy.exact
    assert {type(part) for part in noisy.expression.atoms(sympy.Function)} == set(
        map(type, formula.atoms(sympy.Function))
    )
    assert np.std(noisy.function(X) - y) < 0.003 * y.std()  # 240 rows leave 0.01·√(3/240) ≈ 0.001
    assert 0.5 < noisy.loss / (0.01 * y.std()) ** 2 < 2
    for result in (exact, noisy, *noisy.runners_up):
        assert_consistent(result)


@pytest.mark.parametrize(
    "equation",
    [
        pytest.param(equations.poisson(10), id="poisson"),
        *(
            pytest.param(make(10), id=make.__name__, marks=pytest.mark.slow)
            for make in (equations.conservation, equations.schrodinger, equations.heat)
        ),
    ],
)
def test_an_equation_is_solved_to_six_digits(equation):
    result = equation.search(0)
    assert result.exact
    assert equation.error(result.function) < 1e-6


@pytest.mark.slow
def test_a_scalar_loss_may_be_negative():
    """The Ritz energy of −u″ = 2.1 with u(±1) = 0 is least at 1.05(1 − x²), where it is −1.47."""
    nodes, weights = np.polynomial.legendre.leggauss(20)

    def energy(u, _):
        values, slopes = jax.vmap(jax.value_and_grad(u))(nodes[:, None])
        return weights @ (slopes[:, 0] ** 2 / 2 - 2.1 * values) + 1e3 * (u(jnp.ones(1)) ** 2 + u(-jnp.ones(1)) ** 2)

    result = rg.fex.search(energy, 1, KEY, depths=[1])
    assert not result.exact
    assert result.loss == pytest.approx(-1.47, abs=3e-3)
    np.testing.assert_allclose(result.function(nodes[:, None]), 1.05 * (1 - nodes**2), atol=3e-3)


def test_a_target_outside_the_space_gets_its_best_approximation_and_true_loss():
    def residuals(u, key):
        x = rg.fex.interior(key, 512, 1)
        return jax.vmap(u)(x) - jnp.abs(x[:, 0])

    result = rg.fex.search(rg.fex.least_squares(residuals), 1, KEY, depths=[1], unary=["square", "cube"])
    assert not result.exact
    assert result.loss == pytest.approx(1 / 192, rel=0.08)  # of 3/16 + 15x²/16; 4,096 points leave 2%
    np.testing.assert_allclose(result.function([[0], [1]]), [3 / 16, 18 / 16], atol=0.015)


@pytest.mark.slow
def test_overflow_harms_nothing_else():
    x = np.column_stack([A, 500 * B])
    result = regress(np.exp(A), x, depths=[1])
    assert result.expression == sympy.exp(x0)
    np.testing.assert_allclose(jax.grad(result.function)(jnp.array([0.0, 1e4])), [1, 0])
    with pytest.raises(ValueError, match="NaN or infinite for every formula"):
        rg.fex.search(lambda u, _: u(jnp.ones(1)) * jnp.nan, 1, KEY, depths=[1])


@pytest.mark.slow
def test_own_operators_and_a_frames_names_reach_the_expression():
    frame = pd.DataFrame({"t": np.arange(1, 61), "__import__('os')": np.arange(60) % 7 - 3})
    unary = ["log", rg.fex.Operator(jnp.sinh, sympy.sinh)]
    result = regress((np.log(frame["t"]) * np.sinh(frame.iloc[:, 1])).tolist(), frame, unary=unary)
    t, other = map(sympy.Symbol, frame.columns)
    assert result.expression == sympy.log(t) * sympy.sinh(other)


@pytest.mark.slow
def test_any_estimator_and_a_regularizer_train_the_controller():
    result = regress(A * np.cos(B), estimator=rg.page, regularizer=rg.prox.box(-2, 2))
    assert result.expression == x0 * sympy.cos(x1)


@pytest.mark.slow
def test_budgets_and_the_cache_bound_the_fits():
    y = np.random.default_rng(2).normal(size=len(X))
    leaves = regress(y, rounds=10**6, depths=[1]).scored
    assert leaves <= 2 * 13  # two starts for each operator
    assert regress(y, rounds=2, batch_size=8).scored <= leaves + 2 * 2 * 8


@pytest.mark.slow
def test_a_search_that_ran_out_of_time_says_so_and_goes_on():
    with pytest.warns(UserWarning, match="ran out of its 0.001 seconds"):
        early = regress(A * np.exp(B), seconds=1e-3)
    assert early.cut_short and not early.exact and "cut_short" in repr(early)
    later = regress(A * np.exp(B), resume=early)
    assert later.expression == x0 * sympy.exp(x1) and not later.cut_short
    again = regress(3 * A * np.exp(B), resume=later)  # its trees are fitted anew, and nothing else is needed
    assert (again.expression, again.scored) == (3 * x0 * sympy.exp(x1), later.scored)
    with pytest.raises(ValueError, match="needs its search's operators"):
        regress(A, resume=later, unary=["sin"])


@pytest.mark.slow
def test_progress_shows_the_formula_and_ctrl_c_returns_it(monkeypatch, capsys):
    real, calls = controller.Controller.round, []

    def interrupted(self, *args):
        if calls:
            raise KeyboardInterrupt
        calls.append(args)
        return real(self, *args)

    monkeypatch.setattr(controller.Controller, "round", interrupted)
    result = regress(np.arctan(A), progress=True)
    assert result.cut_short
    assert "u=" in capsys.readouterr().err
    assert result.loss < 0.1 * np.arctan(A).var()


@pytest.mark.slow
def test_float64_gives_more_digits(float64):
    loss = rg.fex.least_squares(lambda u, _: jax.vmap(u)(X) - np.e * np.sin(A))
    result = rg.fex.search(loss, 2, KEY, depths=[1])
    assert result.exact
    np.testing.assert_allclose(result.function(X), np.e * np.sin(A), atol=1e-14)


def fit(u, _):
    return u(jnp.ones(2)) ** 2


@pytest.mark.parametrize(
    ("loss", "options", "message"),
    [
        (lambda u, _: jax.vmap(u)(X), {}, r"loss must return a scalar; got shape \(300,\)"),
        (lambda u, _: u(X).sum(), {}, r"one point of shape \(2,\); got shape \(300, 2\)"),
        (rg.fex.least_squares(lambda u, _: jax.vmap(u)(X) - X[:, :1]), {}, r"vectors; got shape \(300, 300\)"),
        (rg.fex.least_squares(lambda u, _: None), {}, "at least one entry"),
        (rg.fex.regression(A, B), {}, "dimension is 2, but x has 1 columns"),
        (fit, {"depths": [9]}, "depths must be between"),
        (fit, {"unary": ["sinh"]}, "one of .*got 'sinh'"),
        (fit, {"unary": [rg.fex.Operator(jnp.sinh)]}, "needs a symbolic form"),
        (fit, {"unary": [rg.fex.Operator(jnp.sinh, sympy.cosh)]}, "its symbolic form gives"),
        (fit, {"names": ["a", "a"]}, "2 different names"),
        (fit, {"seconds": 0}, "seconds must be positive"),
    ],
)
def test_bad_input_is_named(loss, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        rg.fex.search(loss, 2, KEY, **options)


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (X, A[1:], r"got \(300, 2\) and \(299,\)"),
        (X, np.where(np.arange(300) == 7, np.nan, A), "y has NaN in row 7"),
        (np.where(np.arange(300) == 7, np.inf, A), B, "x is infinite in row 7"),
        (A, 1e-170 * B, "column of y must be between"),
        (A[:3], B[:3], "at least 5 rows"),
    ],
)
def test_bad_data_is_named(x, y, message):
    with pytest.raises(ValueError, match=message):
        rg.fex.regression(x, y)
