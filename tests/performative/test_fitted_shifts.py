"""A shift fitted to deployments, against the hidden one: demand is 1 + price / 4, plus skewed noise."""

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from cases import KEY

import regrew as rg

PRICES = [0.0, 1.0, 3.0]


def loss(price, demand):
    return price**2 / 2 - price * demand


def demand(price, random, size=200, bend=0.0, widening=0.0):
    return 1 + price / 4 + bend * price**2 + np.exp(widening * price) * (random.exponential(size=size) - 1)


def fit(random, size=200, **hidden):
    return rg.performative.fit_shift(loss, PRICES, [demand(price, random, size, **hidden) for price in PRICES])


@pytest.mark.slow
def test_the_methods_find_the_optimum_and_the_stable_point_of_the_least_squares_line():
    random = np.random.default_rng(0)
    data = [demand(price, random, size) for price, size in zip(PRICES, (50, 100, 150), strict=True)]
    shift, (slope, level) = (
        rg.performative.fit_shift(loss, PRICES, data),
        np.polyfit(np.repeat(PRICES, (50, 100, 150)), np.concatenate(data), 1),
    )
    optimum = rg.train(optax.chain(rg.pathwise(shift, 300), optax.sgd(0.5)), 0.0, KEY, 200).params
    method = rg.performative.proximal_gradient(shift, None, learning_rate=0.5, batch_size=300)
    assert optimum == pytest.approx(level / (1 - 2 * slope), rel=1e-4)
    assert rg.train(method, 0.0, KEY, 200).params == pytest.approx(level / (1 - slope), rel=1e-4)


def test_the_interval_is_that_of_least_squares():
    """The risk is linear in the fitted mean. 1,000 resamples give a width to 3%, and it may miss by 4 of those."""
    random = np.random.default_rng(0)
    data = [demand(price, random) for price in PRICES]
    line, covariance = np.polyfit(np.repeat(PRICES, 200), np.concatenate(data), 1, cov=True)
    found = rg.performative.fit_shift(loss, PRICES, data).interval(4.0, KEY, resamples=1000)
    assert found.low < found.mean == pytest.approx(loss(4, line @ [4, 1]), abs=1e-5)
    assert found.high - found.low == pytest.approx(2 * 1.96 * 4 * np.sqrt([4, 1] @ covariance @ [4, 1]), rel=0.12)


@pytest.mark.parametrize(
    ("hidden", "options"),
    [({"bend": 0.1}, {"features": lambda price: (price, price**2)}), ({"widening": 0.2}, {"scale": True})],
)
def test_a_held_out_deployment_shows_a_wrong_family(hidden, options):
    random = np.random.default_rng(0)
    *data, held_out = (demand(price, random, 1000, **hidden) for price in (*PRICES, 5.0))
    assert not rg.performative.fit_shift(loss, PRICES, data).check(5.0, held_out, KEY).fits
    verdict = rg.performative.fit_shift(loss, PRICES, data, **options).check(5.0, held_out, KEY)
    assert verdict.fits and verdict.observed == pytest.approx(loss(5, held_out.mean()), abs=1e-4)


@pytest.mark.slow
def test_a_right_family_has_uniform_p_values():
    """The mean of 40 has a standard error of 0.046, and may miss 0.5 by 3 of those."""
    random = np.random.default_rng(0)
    checked = (fit(random, 50).check(2.0, demand(2.0, random, 50), KEY, resamples=100) for _ in range(40))
    assert np.mean([verdict.p_value for verdict in checked]) == pytest.approx(0.5, abs=0.137)


def test_rows_keep_their_other_columns_and_frames_are_read_by_name():
    base, models = np.array([1.0, 2, 6]), [{"w": [0.0, 0.0]}, {"w": [1.0, 0.0]}, {"w": [0.0, 2.0]}]
    data = [pd.DataFrame({"x": base + np.dot(model["w"], [2, -1]), "y": [0, 0, 1]}) for model in models]
    data[1] = data[1][["y", "x"]]
    shift = rg.performative.fit_shift(lambda _, row: row["x"] * row["y"], models, data, column="x")
    rows = jax.device_get(rg.draw(shift, {"w": [3.0, 1.0]}, KEY, 9).x)
    np.testing.assert_allclose(np.sort(rows["x"].ravel()), np.repeat(base + 5, 3), atol=1e-5)
    np.testing.assert_array_equal(rows["y"], rows["x"] > 10)


@pytest.mark.parametrize(
    ("deployed", "data", "message"),
    [
        ([0.0, 1.0], [[1.0]], "the same 2 or more deployments"),
        ([[0.0, 0.0], [1.0, 1.0], [2.0, 2.0]], [[1.0]] * 3, "only 1 of 2 directions"),
        ([0.0, [1.0, 2.0]], [[1.0]] * 2, "the same shape"),
        ([0.0, np.nan], [[1.0]] * 2, "finite"),
        ([0.0, 1.0], [np.ones((2, 2)), np.ones((2, 3))], r"data\[1\] must have the first deployment's columns"),
    ],
)
def test_bad_deployments_are_named(deployed, data, message):
    with pytest.raises(ValueError, match=message):
        rg.performative.fit_shift(loss, deployed, data)
