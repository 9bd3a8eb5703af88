import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest
from hypothesis.extra.numpy import arrays
from mdp import models

from regrew import mdp, qreps

UNIFORM = np.full((3, 2), 1 / 6)
TABLES = arrays(np.float32, (3, 2), elements=st.floats(-30, 30, width=32))


@jax.jit
@jax.value_and_grad
def error(q):
    return qreps.logistic_bellman_error(models.three_states(), q, 2, 0.5, reference=UNIFORM)


def test_the_error_at_zero():
    assert error(np.zeros((3, 2), np.float32))[0] == pytest.approx(0.47199450, rel=1e-6)


@hypothesis.given(TABLES, TABLES)
def test_the_error_is_convex_with_a_bounded_gradient_and_ignores_a_constant(q, other):
    value, gradient = jax.device_get(error(q))
    assert error(other)[0] >= value + np.sum(gradient * (other - q)) - 1e-4
    assert np.abs(gradient).sum() <= 2 + 1e-5
    assert error(q + 7)[0] == pytest.approx(value, abs=1e-4)


@jax.jit
def primal(p):
    return qreps.primal_objective(models.three_states(), p, 2, 0.5, reference=UNIFORM)


@hypothesis.given(TABLES, arrays(float, 3, elements=st.floats(0, 1)))
def test_no_policy_earns_more_than_the_dual(q, chances):
    policy = np.stack([chances, 1 - chances], axis=1)
    assert primal(np.abs(models.occupancy_of(models.M_TRANSITIONS, [1, 0, 0], policy, 0.9))) <= error(q / 30)[0]


def test_the_gap_closes_at_the_minimum():
    model, logits = models.three_states(), np.zeros((3, 2))
    method = qreps.exact(model, 2, 0.5, reference=UNIFORM)
    q = method.update(None, method.init(logits), logits)[1].q

    @jax.jit
    def solution(q):
        return qreps.optimal_occupancy(model, q, 2, 0.5, reference=UNIFORM), qreps.optimal_policy(q, 0.5)

    p, policy = jax.device_get(solution(q))
    assert primal(p) == pytest.approx(float(error(q)[0]), abs=1e-5)
    np.testing.assert_allclose(p, models.occupancy_of(models.M_TRANSITIONS, [1, 0, 0], policy, 0.9), atol=1e-5)


def test_a_forbidden_action_has_no_value():
    assert qreps.logistic_value([1000, 3], 2, policy=[0, 1]) == 3


@pytest.mark.slow
def test_the_gap_closes_without_an_unavailable_action():
    (model, rewards), logits = models.restricted(), np.zeros((3, 2))
    method = qreps.exact(model, 2, 0.5)
    q = method.update(None, method.init(logits), logits)[1].q
    p = mdp.occupancy(model, qreps.optimal_policy(q, 0.5))
    dual, slope = jax.value_and_grad(qreps.logistic_bellman_error, 1)(
        model, np.where(rewards > -np.inf, q, rewards), 2, 0.5
    )
    assert qreps.primal_objective(model, p, 2, 0.5) == pytest.approx(float(dual), abs=1e-5)
    np.testing.assert_allclose(slope, 0, atol=1e-5)
    np.testing.assert_allclose(qreps.optimal_occupancy(model, q, 2, 0.5), p, atol=1e-5)
    with pytest.raises(ValueError, match="p must be 0 for unavailable actions"):
        qreps.primal_objective(model, UNIFORM, 2, 0.5)
