"""The theorems on three arms under a softmax, where J is not concave and every constant is known."""

import cases
import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import KEY

import regrew as rg
from regrew import theory

REWARDS, L1, START = jnp.array([0.0, 1, -1]), rg.prox.l1(0.02), jnp.array([0, -0.5, 0.5])
KNOWN = theory.constants(reward=1, score=2**0.5, score_hessian=0.5)
GAP = 1.5  # F* ≤ 1 and F(θ⁰) ≥ −0.5
PROBLEM = rg.Problem(cases.arms().problem.sample, cases.arms().problem.log_prob, score=lambda arm: REWARDS[arm])


def value(theta):
    return jax.nn.softmax(theta) @ REWARDS


@jax.jit
def moments(theta):
    """‖∇²J‖, the deviation of g, and the correction's mean square for each unit of a short move."""
    chances, each = jax.nn.softmax(theta), jax.jacobian(lambda t: jax.nn.softmax(t) * REWARDS)
    deviation = jnp.sqrt(chances @ ((each(theta) / chances[:, None] - jax.grad(value)(theta)) ** 2).sum(1))
    slopes = jax.jacobian(each)(theta) / chances[:, None, None]
    return jnp.linalg.norm(jax.hessian(value)(theta), 2), deviation, chances @ jnp.linalg.norm(slopes, 2, (1, 2)) ** 2


@hypothesis.given(st.lists(st.floats(-5, 5), min_size=3, max_size=3))
def test_the_constants_bound_what_they_claim_to(theta):
    smoothness, deviation, correction = moments(jnp.array(theta))
    assert smoothness <= KNOWN.smoothness
    assert deviation <= KNOWN.deviation
    assert correction <= KNOWN.smoothness**2


@hypothesis.given(
    st.floats(0.01, 100), st.floats(0, 100), st.floats(0.01, 100), st.floats(1e-3, 10), st.floats(0.01, 1e4)
)
def test_a_schedule_meets_its_bound(smoothness, deviation, gap, epsilon, correction):
    known = theory.Constants(smoothness, deviation)
    assert theory.plain_bound(known, gap, theory.plain_schedule(known, gap, epsilon)) <= epsilon**2 * (1 + 1e-9)
    assert theory.page_bound(known, gap, theory.page_schedule(known, gap, epsilon, correction)) <= epsilon**2 * (
        1 + 1e-9
    )


def test_the_orders_of_the_schedules():
    def order(schedule):
        return np.log10(schedule(1e-4).samples / schedule(1e-3).samples)

    assert order(lambda epsilon: theory.plain_schedule(KNOWN, GAP, epsilon)) == pytest.approx(4, abs=0.01)
    assert order(lambda epsilon: theory.page_schedule(KNOWN, GAP, epsilon, 6.25)) == pytest.approx(3, abs=0.01)
    assert theory.suboptimality(0.1, 0.25) == pytest.approx(0.1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["plain", "page"])
def test_the_guarantee_holds(name):
    def squared_distance(theta):
        return rg.prox.subdifferential_distance(L1, theta, -jax.grad(value)(theta)) ** 2

    epsilon = 0.3
    assert squared_distance(START) > 2 * epsilon**2
    if name == "plain":
        plan = theory.plain_schedule(KNOWN, GAP, epsilon)
        estimator = rg.score_function(PROBLEM, plan.batch_size, baseline=False)
    else:
        plan = theory.page_schedule(KNOWN, GAP, epsilon, KNOWN.smoothness**2)
        estimator = rg.page(PROBLEM, *plan[2:], baseline=False)
    method = optax.chain(estimator, rg.proximal(L1, plan.learning_rate))
    run = rg.train(method, START, KEY, plan.steps, monitor=lambda theta, key: {"squared": squared_distance(theta)})
    assert run.history["squared"].mean() <= epsilon**2  # the mean over iterates is that of a random one
    assert run.history["samples"][-1] == pytest.approx(plan.samples, rel=0.3)


@pytest.mark.slow
@pytest.mark.parametrize("start", [[[1, 0]] * 3, [[0.5, 0.5], [1, 0], [0, 1]]])
def test_a_policy_on_the_simplex_converges_globally(start):
    import flax.linen as nn

    class Direct(nn.Module):
        @nn.compact
        def __call__(self, state):
            return jnp.log(0.95 * state @ self.param("theta", nn.initializers.zeros, (3, 2)) + 0.025)

    mdp = rg.mdp.Tabular(cases.TRANSITIONS, cases.REWARDS, 0.9)
    method = optax.chain(rg.score_function(rg.episodes(mdp, Direct()), 512), rg.proximal(rg.prox.simplex(), 0.05))
    theta = rg.train(method, cases.with_theta(start), KEY, 400).params.weights["theta"]
    np.testing.assert_allclose(theta, rg.mdp.solve(mdp).policy, atol=0.05)
