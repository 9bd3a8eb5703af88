"""Long episodes go through both of `auto`'s stages, and end where J − G is best, within a limit."""

import cases
import jax.numpy as jnp
import numpy as np
import pytest
from cases import KEY
from scipy import optimize

import regrew as rg

HORIZON = 70


def tabular():
    """Returns the problem, and its exact return and cost for each θ. The cost counts the second action."""

    def exact(theta):
        policy, shares, totals = 1 / (1 + np.exp(np.multiply.outer(theta, [1, -1]))), np.array([1.0, 0, 0]), np.zeros(2)
        for _ in range(HORIZON):
            visits = shares[:, None] * policy
            totals += (visits * cases.REWARDS).sum(), visits[:, 1].sum()
            shares = np.einsum("sa,sat->t", visits, cases.TRANSITIONS)
        return totals

    options = {"horizon": HORIZON, "discount": 1, "cost": lambda state, action, after: action}
    return rg.episodes(cases.three_states(), cases.Sigmoid(), **options), exact


def regulator():
    """Likewise, from the recursion of the state's variance. The cost is the squared action."""

    def exact(gain):
        variance, totals = 1.0, np.zeros(2)
        for _ in range(HORIZON):
            effort = gain[0] ** 2 * variance + 0.25
            totals += -variance - effort / 2, effort
            variance = (0.9 - 0.5 * gain[0]) ** 2 * variance + 0.25 * 0.25
        return totals

    options = {"horizon": HORIZON, "std": 0.5, "learn_std": False, "cost": lambda state, action, after: action**2}
    return rg.episodes(cases.regulator().problem.env, cases.Gain(), **options), exact


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "strength", "radius", "limit"),
    [
        (regulator, 20, None, None),
        pytest.param(regulator, 0, 0.4, None, marks=pytest.mark.thorough),
        pytest.param(regulator, 0, None, 19, marks=pytest.mark.thorough),
        pytest.param(tabular, 1.5, None, None, marks=pytest.mark.thorough),
        pytest.param(tabular, 0, 1.5, None, marks=pytest.mark.thorough),
        (tabular, 0, None, 35),
    ],
)
def test_the_end_is_the_exact_optimum(make, strength, radius, limit):
    problem, exact = make()
    start = problem.init(KEY)

    def objective(theta):
        return exact(theta)[0] - strength * np.abs(theta).sum()

    def slack(theta):
        return [(radius or 20) ** 2 - theta @ theta, (limit or 1e3) - exact(theta)[1]]

    guess = np.full(start.weights["theta"].size, 0.2)
    best = -optimize.minimize(lambda theta: -objective(theta), guess, constraints={"type": "ineq", "fun": slack}).fun
    regularizer = rg.prox.l1(strength) if strength else radius and rg.prox.l2_ball(radius)
    method = rg.auto(rg.replay(problem, updates=4, minibatch=64), regularizer, limit=limit)
    run = rg.train(method, start, KEY, env_steps=2_000_000)
    found = np.asarray(jnp.ravel(run.params.weights["theta"]), float)
    assert run.history["stage"][-1] == 2
    assert objective(found) == pytest.approx(best, abs=0.02 * abs(best - objective(0 * guess)))
    assert np.linalg.norm(found) <= (radius or np.inf) * (1 + 1e-6)
    assert limit is None or exact(found)[1] == pytest.approx(limit, rel=0.01)
