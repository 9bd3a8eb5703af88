import itertools

import cases
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import KEY
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats

import regrew as rg
from regrew.problems import risk


def worst_mean(values, chances, share):
    """Fills the share with the lowest values, one after another."""
    order = np.argsort(values)
    return np.diff(np.minimum(np.cumsum(chances[order]), share), prepend=0) @ values[order] / share


def four_step_returns(theta):
    """Every path's return and chance."""
    policy = np.asarray(1 / (1 + np.exp(np.multiply.outer(theta, [1, -1]))))
    states, actions = (np.array(list(itertools.product(range(n), repeat=k))) for n, k in ((3, 3), (2, 4)))
    states = np.pad(states, ((0, 0), (1, 0)))[:, None]
    moves = cases.TRANSITIONS[states[..., :-1], actions[:, :-1], states[..., 1:]].prod(-1)
    return (cases.REWARDS[states, actions] @ 0.9 ** np.arange(4)).ravel(), (
        policy[states, actions].prod(-1) * moves
    ).ravel()


@given(st.lists(st.integers(-3, 3), min_size=20, max_size=20), st.integers(1, 19))
def test_a_tail_is_the_mean_of_the_sorted_values_and_its_slopes_sum_to_one(values, count):
    values, tail = jnp.array(values, float), risk.Tail(1, count / 20, False)
    mean, slopes = jax.value_and_grad(lambda values: tail.applied(values, tail.anchor(values)).mean())(values)
    assert mean == pytest.approx(np.sort(values)[:count].mean(), abs=1e-5)
    assert slopes.sum() == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("critic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_gradient_on_episodes_is_that_of_the_enumerated_worst_share(critic):
    case, theta = cases.four_steps(), np.array([0, 0.5, -0.5])
    exact = optimize.approx_fprime(theta, lambda theta: worst_mean(*four_step_returns(theta), 0.2), 1e-6)
    problem = rg.with_critic(case.problem) if critic else case.problem
    draws = cases.ascents(rg.score_function(problem, 4000, bottom=0.2), case.params, repeats=40)
    assert cases.standard_errors(draws, exact) < 4 < 20 < cases.standard_errors(draws, case.gradient)


@pytest.mark.slow
def test_bottom_is_the_mirror_of_top():
    def moved(sign, **options):
        method = optax.chain(
            rg.score_function(cases.gaussian(score=lambda x: sign * x**3), 50, **options), optax.sgd(1)
        )
        return rg.train(method, 0.0, KEY, 1).params

    assert moved(1, bottom=0.3) == -moved(-1, top=0.3) != 0


RETURNS = np.random.default_rng(0).standard_t(4, (400, 4)) * [1, 2, 3, 1.5] + [0.1, 0.5, 1.5, 0.3]


@pytest.mark.slow
def test_auto_finds_the_portfolio_of_the_linear_program():
    rows, share = len(RETURNS), 0.1
    prices = np.r_[np.zeros(4), -1, np.full(rows, 1 / (share * rows))]  # of the weights, q and each row's shortfall
    shortfalls = np.c_[-RETURNS, np.ones(rows), -np.eye(rows)]
    bounds = [(0, None)] * 4 + [(None, None)] + [(0, None)] * rows
    best = optimize.linprog(prices, shortfalls, np.zeros(rows), [np.r_[np.ones(4), np.zeros(rows + 1)]], [1], bounds)
    problem = rg.finite_sum(lambda weights, row: -weights @ row, RETURNS)
    run = rg.train(rg.auto(problem, rg.prox.simplex(), bottom=share), np.full(4, 0.25), KEY, 500)
    np.testing.assert_allclose(run.params, best.x[:4], atol=0.01)
    assert run.history["bottom"][-1] == pytest.approx(-best.fun, rel=0.005)


def gamble(periods=3):
    """Each period pays 1, or at a gamble 3 with the chance 0.7 and else −2. A gamble that fails costs 1."""

    def step(time, action, key):
        lost = (action == 1) & jax.random.bernoulli(key, 0.3)
        return time + 1, jnp.array([1.0 * lost]), jnp.where(action == 0, 1, jnp.where(lost, -2, 3)), False

    env = rg.Env(lambda key: (0, jnp.zeros(1)), step, rg.spaces.Discrete(2), periods)
    return rg.episodes(env, Coin(), cost=lambda obs, action, after: after[0])


class Coin(cases.nn.Module):
    @cases.nn.compact
    def __call__(self, observation):
        return jnp.array([0, 1]) * self.param("theta", cases.nn.initializers.zeros, ())


def gambling(params):
    return float(jax.nn.sigmoid(params.weights["theta"]))


@pytest.mark.slow
def test_auto_shuns_the_gamble_that_has_the_better_mean():
    problem = gamble()
    neutral, averse = (rg.train(rg.auto(problem, bottom=share), problem.init(KEY), KEY, 200) for share in (1, 0.2))
    assert gambling(averse.params) < 0.02 < 0.98 < gambling(neutral.params)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("limit", "bound", "measure"),
    [
        (rg.constraints.chance(1, 0.05), 0.05, lambda losses: losses.sf(1)),
        (rg.constraints.cvar(1.3, 0.2), 1.3, lambda losses: -worst_mean(-np.arange(4), losses.pmf(range(4)), 0.2)),
    ],
)
def test_a_limit_on_risk_is_met_with_equality(limit, bound, measure):
    problem, best = gamble(), optimize.brentq(lambda chance: measure(stats.binom(3, 0.3 * chance)) - bound, 0, 1)
    run = rg.train(rg.auto(problem, limit=limit), problem.init(KEY), KEY, 1500)
    assert gambling(run.params) == pytest.approx(best, abs=0.03)
    assert run.history["cost"][-200:].mean() == pytest.approx(bound, rel=0.05)


@pytest.mark.slow
def test_a_chance_moves_parameters_that_the_cost_itself_reads():
    draws = stats.norm.ppf((np.arange(2000) + 0.5) / 2000)
    problem = rg.finite_sum(lambda order, demand: order, draws, cost=lambda order, demand: demand - order)
    run = rg.train(rg.auto(problem, limit=rg.constraints.chance(0, 0.1)), 0.0, KEY, 2000)
    assert run.params == pytest.approx(stats.norm.ppf(0.9), abs=0.03)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: rg.score_function(gamble(), 8, top=0.5, bottom=0.5), "not both"),
        (lambda: rg.auto(gamble(), bottom=0), "bottom must be above 0"),
        (lambda: rg.score_function(rg.segments(gamble(), 2), 8, bottom=0.5), "whole episodes"),
        (lambda: rg.auto(rg.episodes(cases.three_states()), bottom=0.5), "horizon="),
        (lambda: rg.auto(rg.Problem(lambda x, key: x, None, score=abs), bottom=0.5), "log_prob"),
        (lambda: rg.auto(rg.black_box(abs, 0.0), bottom=0.5), "rg.Problem"),
        (lambda: rg.auto(gamble(), limit=[rg.constraints.cvar(1, 0.5), 2]).init(gamble().init(KEY)), "each of 1 costs"),
        (lambda: rg.constraints.chance(0, 5), "probability"),
    ],
)
def test_what_has_no_measure_of_risk_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()
