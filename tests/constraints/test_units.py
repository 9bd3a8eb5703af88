"""The answer does not depend on the units or the origins of the variables, the objective and the constraints."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from regrew import prox
from regrew.constraints import minimize

TIMES, BUMP = np.linspace(0, 1, 80), np.array([1, 0.45, 0.12])
TARGET = np.linspace(-2, 3, 40)


def bump(p):
    return p[0] * jnp.exp(-(((TIMES - p[1]) / p[2]) ** 2) / 2)


# The objective, the start, the solution, and any constraints, bounds and l1 strength.
PROGRAMS = {
    "bump": (lambda x: jnp.sum((bump(x) - bump(BUMP)) ** 2), [1.3, 0.6, 0.2], BUMP, {}),
    "Rosenbrock from 0": (lambda x: 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2, [0, 0], [1, 1], {}),
    "HS71": (
        lambda x: x[0] * x[3] * x[:3].sum() + x[2],
        [1, 5, 5, 1],
        [1, 4.74299964, 3.82114998, 1.37940829],
        {"inequality": lambda x: 25 - x.prod(), "equality": lambda x: x @ x - 40, "bounds": (1, 5)},
    ),
    "linear from 0": (
        lambda x: -3 * x[0] - 5 * x[1],
        [0, 0],
        [2, 6],
        {"inequality": lambda x: jnp.array([x[0] - 4, 3 * x[0] + 2 * x[1] - 18]), "bounds": (0, 6)},
    ),
    "ball from its centre": (lambda x: -3 * x[0] - 4 * x[1], [0, 0], [0.6, 0.8], {"inequality": lambda x: x @ x - 1}),
    "large lasso from 0": (
        lambda x: jnp.sum((x - TARGET) ** 2) / 2,
        [0] * 40,
        np.clip(TARGET - np.clip(TARGET, -0.5, 0.5), -1, 2),
        {"bounds": (-1, 2), "strength": 0.5},
    ),
}


@functools.partial(jax.jit, static_argnames="name")
def solve(name, lengths, origins, worth, sizes):
    """Solves for (x + origins)·lengths, and returns x."""
    f, start, _, extras = PROGRAMS[name]

    def scaled(function, factor):
        return lambda point: factor * function(point / lengths - origins)

    options = {
        kind: scaled(extras[kind], sizes[i]) for i, kind in enumerate(["inequality", "equality"]) if kind in extras
    }
    if "bounds" in extras:
        options["regularizer"] = prox.box(*((bound + origins) * lengths for bound in extras["bounds"]))
    if "strength" in extras:
        options["regularizer"] += prox.l1(extras["strength"] * worth / lengths).shift(origins * lengths)
    found = minimize(scaled(f, worth), (jnp.array(start) + origins) * lengths, **options)
    return found._replace(x=found.x / lengths - origins)


@pytest.mark.parametrize("height", [1.0, 3e-4, 1e-12, 1e9])
def test_a_bump_is_fitted_at_any_height(height, float64):
    found = solve("bump", np.array([height, 1, 1]), np.zeros(3), np.float64(height**2), np.ones(2))
    assert found.success
    np.testing.assert_allclose(np.abs(found.x), BUMP, rtol=1e-8)


# Beyond 1e±9, a float32 objective in one unit may have derivatives that overflow in another.
@pytest.mark.parametrize(("dtype", "powers", "digits"), [("float64", 20, 11), ("float32", 9, 3)])
@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
@settings(max_examples=60)
@given(seed=st.integers(0, 2**32 - 1), shifted=st.booleans())
def test_units_and_origins_do_not_change_the_solution(name, dtype, powers, digits, seed, shifted):
    rng, expected = np.random.default_rng(seed), PROGRAMS[name][2]
    lengths, worth, sizes = (10 ** rng.uniform(-powers, powers, shape) for shape in (len(expected), (), 2))
    origins = shifted * rng.choice([-1, 0, 1], len(expected)) * 10 ** rng.uniform(0, digits, len(expected))
    with jax.enable_x64(dtype == "float64"):
        found = jax.device_get(solve(name, *(np.asarray(part, dtype) for part in (lengths, origins, worth, sizes))))
    assert found.success, found.message
    resolution = np.finfo(dtype).eps * np.abs(origins).max()
    x = np.abs(found.x) if name == "bump" else found.x  # its width has either sign
    np.testing.assert_allclose(x, expected, atol=100 * resolution + (1e-7 if dtype == "float64" else 1e-3))
