import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from regrew import prox
from regrew.constraints import Status, dual_function, duality_gap, kkt, minimize

numbers = st.floats(-3, 3, width=32, allow_subnormal=False)

# The minimum is 5, at (1, 2), with λ = 2 and ν = −4.
CONVEX = {"f": lambda x: x @ x, "inequality": lambda x: 1 - x[0], "equality": lambda x: x[1] - 2}
# The minimum is −¼, at ½, with λ = 1. The dual function is min(−λ/2, λ/2 − 1).
CONCAVE = {"f": lambda x: -(x**2), "inequality": lambda x: x - 0.5, "regularizer": prox.box(0, 1)}


@given(numbers, numbers, numbers, numbers)
def test_the_report_matches_its_formulas(a, b, lam, nu):
    report = kkt(x=[a, b], inequality_multipliers=lam, equality_multipliers=nu, **CONVEX)
    expected = (
        max(1 - a, abs(b - 2)),
        max(-lam, 0),
        abs(lam * (1 - a)),
        max(abs(2 * a - lam), abs(2 * b + nu)),
    )
    np.testing.assert_allclose([*report, report.residual], [*expected, max(expected)], atol=1e-5)


def test_stationarity_counts_the_regularizer():
    def stationarity(x):
        return kkt(lambda x: (x - 3) ** 2 / 2, x, regularizer=prox.l1(0.5) + prox.box(0, 10)).stationarity

    assert [stationarity(x) for x in (2.5, 3.0)] == pytest.approx([0, 0.5], abs=1e-6)
    assert stationarity(-1.0) > 1


@pytest.mark.slow
@given(numbers.map(abs), numbers)
def test_the_gap_of_a_convex_program_is_its_closed_form(lam, nu):
    found = duality_gap(x=[1, 2], inequality_multipliers=lam, equality_multipliers=nu, **CONVEX)
    assert found.dual.success and found.primal == 5
    assert found.gap == pytest.approx((lam - 2) ** 2 / 4 + (nu + 4) ** 2 / 4, abs=1e-4)


@pytest.mark.slow
def test_a_concave_program_has_a_gap_that_the_augmented_dual_closes():
    found = minimize(x0=0.9, **CONCAVE)
    assert (found.x, found.value, found.inequality_multipliers) == pytest.approx((0.5, -0.25, 1), abs=1e-4)

    def dual(lam, penalty=None):
        def local(start):
            return dual_function(x0=start, inequality_multipliers=lam, penalty=penalty, **CONCAVE).value

        return jax.vmap(local)(jnp.array([0.0, 0.4, 1.0])).min()

    multipliers = np.linspace(0, 2, 5)
    expected = np.minimum(-multipliers / 2, multipliers / 2 - 1)
    np.testing.assert_allclose(jax.vmap(dual)(multipliers), expected, atol=1e-5)
    assert dual(1.0, penalty=3.0) == pytest.approx(-0.25, abs=1e-5)


def test_an_unbounded_lagrangian_gives_minus_infinity():
    dual = dual_function(lambda x: x, 0.0, inequality=lambda x: -x, inequality_multipliers=0.5)
    assert (dual.value, dual.status) == (-np.inf, Status.UNBOUNDED)


def test_bad_multipliers_are_named():
    with pytest.raises(ValueError, match="inequality_multipliers must be non-negative"):
        dual_function(x0=[0, 0], inequality_multipliers=-1.0, **CONVEX)
    with pytest.raises(ValueError, match="equality_multipliers must have one entry for each of the 1"):
        kkt(x=[0, 0], equality_multipliers=[1, 2], **CONVEX)
