"""A stationary point that is not a minimum is left, and a flat minimum is not."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from regrew import prox
from regrew.constraints import Status, minimize

SIZES = [3, pytest.param(60, marks=pytest.mark.slow)]
ALL, NONE, INF = (1.0, 1.0, 1.0), (0.0, 0.0, 0.0), np.inf


@functools.partial(jax.jit, static_argnames="size")
def polynomial(size, start, squares, cross, cubes, quartics, offset, low, high, strength, normal, units):
    """The first three variables have the given terms. The others, which the answer ignores, each add x²."""
    lengths, worth = jnp.resize(units[:3], size), units[3]

    def padded(values, fill):
        return jnp.r_[values, jnp.full(size - 3, fill)]

    def f(x):
        x, rest = jnp.split(x / lengths, [3])
        higher = jnp.sum((jnp.cbrt(cubes) * x) ** 3 + (quartics**0.25 * x) ** 4)  # 0·x⁴ would overflow to NaN
        return worth * (x**2 @ squares + cross * x[0] * x[1] + higher + offset + rest @ rest)

    found = minimize(
        f,
        lengths * padded(start, 0.0),
        inequality=lambda x: (x / lengths)[:3] @ normal,
        regularizer=prox.l1(worth / lengths * padded(strength, 0.0))
        + prox.box(lengths * padded(low, -INF), lengths * padded(high, INF)),
    )
    return found._replace(x=(found.x / lengths)[:3], value=found.value / worth - offset)


def solve(size, units=(1.0, 1.0, 1.0, 1.0), **terms):
    plain = dict.fromkeys(["start", "cubes", "strength", "normal"], NONE) | {"squares": ALL, "quartics": ALL}
    plain |= {"cross": 0, "offset": 0, "low": [-INF] * 3, "high": [INF] * 3, "units": units}
    return polynomial(size, **{name: np.array(value, np.float32) for name, value in (plain | terms).items()})


# Each has the value 0 at 0, and the least value given. −ax² + x⁴ has the minimum −a²/4.
ESCAPES = {
    "saddle": ({"squares": (1, -2, 1)}, -1),
    "maximum": ({"squares": (-2, -2, -2)}, -3),
    "attracted": ({"squares": (1, -2, 1), "start": (1, 0, 2)}, -1),
    "off the axes": ({"cross": 6}, -2),
    "shallow": ({"squares": (1000, -0.2, 1000)}, -0.01),
    "under an offset": ({"squares": (1, -2, 1), "offset": 1000}, -1),
    "attracted to an inflection": ({"squares": (0, 1, 1), "cubes": (-4, 0, 0), "start": (-1, 1, 0)}, -27),
    "lower bound": ({"squares": (1, -2, 1), "low": NONE}, -1),
    "upper bound": ({"squares": (1, -2, 1), "high": NONE}, -1),
    "corner": ({"cross": -6, "low": NONE}, -2),
    "mixed corner": ({"cross": 6, "low": (0, -INF, 0), "high": (INF, 0, INF)}, -2),
    "beside a kink": ({"squares": (-9, -2, 1), "strength": (30, 0, 1)}, -1),
    "weakly active": ({"squares": (1, -2, 1), "normal": (0, 1, 0)}, -1),
    "weakly active, reversed": ({"cross": -6, "normal": (-1, -1, 0)}, -2),
}
MINIMA = {
    "quartic": {"squares": NONE},
    "quartic from afar": {"squares": NONE, "start": (1, -2, 3)},
    "valley": {"cross": 2, "quartics": NONE, "start": (1, 2, 3)},
    "constant": {"squares": NONE, "quartics": NONE, "start": (1, 0, -2)},
    "falls only out of bounds": {"cross": 6, "low": NONE},
    "falls only past a kink": {"squares": (-1, 1, 1), "strength": (1, 0, 0), "quartics": (0, 1, 1)},
}


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("units", [(1, 1, 1, 1), (1e-9, 1e7, 1, 1e-6), (1e8, 1e-5, 1e8, 1e9)], ids=str)
@pytest.mark.parametrize("name", ESCAPES)
def test_it_goes_on_to_a_minimum(name, units, size):
    terms, least = ESCAPES[name]
    found = solve(size, units, **terms)
    assert found.success, found.message
    assert found.value == pytest.approx(least, rel=1e-3)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("sign", [1, -1])
def test_an_inflection_is_left_on_its_falling_side(sign, size):
    found = solve(size, squares=(0, 1, 1), cubes=(4 * sign, 0, 0))
    assert found.success
    assert found.x[0] == pytest.approx(-3 * sign, rel=1e-4)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("name", MINIMA)
def test_a_flat_or_cornered_minimum_succeeds(name, size):
    found = solve(size, **MINIMA[name])
    assert found.success, found.message
    assert found.value == pytest.approx(0, abs=1e-5)
    if "start" not in MINIMA[name]:
        assert not found.x.any() and found.iterations == 0


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("terms", [{"squares": (1, -1, 1)}, {"squares": (0, 1, 1), "cubes": (1, 0, 0)}], ids=str)
def test_a_saddle_with_no_minimum_is_unbounded(terms, size):
    assert solve(size, quartics=NONE, **terms).status == Status.UNBOUNDED


@pytest.mark.slow
@pytest.mark.parametrize(("size", "form"), [(5, "equality"), (50, "equality"), (5, "ball")])
def test_every_eigenvector_leads_to_the_least_eigenvalue(size, form):
    """On the sphere each eigenvector of A is stationary for xᵀAx. The least value's gradient in A is vvᵀ."""
    basis = np.linalg.qr(np.random.default_rng(0).normal(size=(size, size)))[0]
    matrix = basis * -np.linspace(2, 1, size) @ basis.T
    sphere = {"equality": lambda x: x @ x - 1} if form == "equality" else {"regularizer": prox.l2_ball(1.0)}

    def least(matrix, start):
        found = minimize(lambda x: x @ matrix @ x, start, **sphere)
        return found.value, found.success

    starts = np.r_[basis.T[[0, 1, 2, -1]], np.zeros((1, size))]
    (values, successes), gradients = jax.jit(jax.vmap(jax.value_and_grad(least, has_aux=True), (None, 0)))(
        matrix, starts
    )
    assert successes.all()
    np.testing.assert_allclose(values, -2, rtol=1e-4)
    np.testing.assert_allclose(gradients, np.tile(np.outer(basis[:, 0], basis[:, 0]), (5, 1, 1)), atol=3e-3)
