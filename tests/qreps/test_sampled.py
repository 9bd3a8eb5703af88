import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from mdp import models
from scipy.special import softmax

import regrew as rg
from regrew import mdp, qreps


def trained(problem, method, rounds, **options):
    return rg.train(method, problem.init(jax.random.key(0)), jax.random.key(1), rounds, **options)


def table(run):
    return softmax(np.asarray(run.params.weights["kernel"]), axis=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "solver", "expected"),
    [("visits", "direct", 0.456743), ("visits", "game", 0.456743), ("empirical", "direct", 0.591282)],
)
def test_one_round_with_much_data_is_the_exact_one(loss, solver, expected):
    # Over seeds the chance has a standard error of 0.002 to 0.003; the two losses are 45 of them apart.
    problem = rg.episodes(models.gamble())
    method = qreps.sampled(problem, 1, 1, loss=loss, solver=solver, batch_size=2000, inner_steps=2000)
    assert table(trained(problem, method, 1))[0, 1] == pytest.approx(expected, abs=4 * 0.003)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [models.gamble, mdp.river_swim, lambda: mdp.from_gymnasium("FrozenLake-v1", 0.99)],
    ids=["gamble", "river", "lake"],
)
def test_the_defaults_come_within_two_percent_of_the_optimum(make):
    model = make()
    problem = rg.episodes(model)
    policy = table(trained(problem, qreps.sampled(problem), 50))
    (transitions, rewards), discount = models.tables(model), float(model.discount)
    best = models.by_policy_iteration(transitions, rewards, discount)
    assert models.values_of(transitions, rewards, policy, discount)[0] >= 0.98 * best[0]


@pytest.mark.slow
def test_an_episodes_end_counts_as_an_absorbing_state():
    lake = mdp.from_gymnasium("FrozenLake-v1", 0.99)

    def step(state, action, key):
        following = lake.sample_next(state, action, key)
        return following, following % 16, lake.rewards[state, action], following == 16

    env = rg.Env(lambda key: (0, 0), step, rg.spaces.Discrete(4), 200, observations=rg.spaces.Discrete(16))
    problem = rg.episodes(env, discount=0.99)
    policy = np.vstack([table(trained(problem, qreps.sampled(problem), 100)), np.full(4, 0.25)])
    assert models.values_of(*models.tables(lake), policy, 0.99)[0] >= 0.98 * 0.54202593


@pytest.mark.slow
def test_a_fitted_expectation_is_not_lured_by_luck_and_respects_termination():
    # One decision, with actions numbered from -1: a sure 1, or 5 once in ten.
    def step(state, action, key):
        return state, jnp.ones(1), jnp.where(action == -1, 1.0, 5.0 * jax.random.bernoulli(key, 0.1)), True

    problem = rg.episodes(rg.Env(lambda key: (0, jnp.ones(1)), step, rg.spaces.Discrete(2, -1), 3), nn.Dense(2))
    run = trained(problem, qreps.sampled(problem, 1, 1, batch_size=256, critic=nn.Dense(1), lookahead=1), 20)
    assert jnp.exp(problem.policy(run.params, jnp.ones(1)).log_prob(-1)) > 0.9
    np.testing.assert_array_equal(run.history["env_steps"], 256 * np.arange(1, 21))


def annuity(horizon, total, numbered):
    """The first action takes 1 at once, or `total` in equal parts over the other steps. The time is not observed."""

    def shown(state):
        return state if numbered else jax.nn.one_hot(state, 3)

    def step(state, action, key):
        following = jnp.where(state == 0, 1 + action, state)
        reward = jnp.where(state == 0, 1.0 - action, (state == 2) * total / (horizon - 1))
        return following, shown(following), reward, False

    states = rg.spaces.Discrete(3) if numbered else None
    return rg.Env(lambda key: (0, shown(0)), step, rg.spaces.Discrete(2), horizon, observations=states), shown(0)


# Planning with 0.99 and no time limit values these annuities at 0.5 and 3.6, and so chooses wrongly in both.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("horizon", "total", "numbered", "rounds"), [(300, 1.5, True, 10), (20, 0.7, True, 10), (20, 0.7, False, 100)]
)
def test_the_defaults_maximize_the_undiscounted_return_up_to_the_time_limit(horizon, total, numbered, rounds):
    env, start = annuity(horizon, total, numbered)
    problem = rg.episodes(env)
    policy = problem.policy(trained(problem, qreps.sampled(problem), rounds).params, start)
    assert jnp.exp(policy.log_prob(int(total > 1))) > 0.95


@pytest.mark.slow
def test_the_defaults_wait_for_a_larger_reward_at_the_end():
    # In each of 100 periods, take 1 now or 1.5 at the end.
    def step(state, action, key):
        time, saved = state[0] + 1, state[1] + action
        return (time, saved), jnp.array([time, saved]) / 100, 1 - action + 1.5 * saved * (time == 100), False

    problem = rg.episodes(rg.Env(lambda key: ((0, 0), jnp.zeros(2)), step, rg.spaces.Discrete(2), 100))
    assert trained(problem, qreps.sampled(problem), 150).history["reward"][-10:].mean() > 0.98 * 150


@pytest.mark.slow
def test_the_defaults_solve_cartpole():
    problem = rg.episodes("CartPole-v1", nn.Sequential([nn.Dense(64), nn.tanh, nn.Dense(64), nn.tanh, nn.Dense(2)]))
    method, keys = qreps.sampled(problem), jax.random.split(jax.random.key(0), 4)
    runs = [rg.train(method, problem.init(key), key, 80, until=lambda m: m["reward"] >= 475) for key in keys]
    assert sum(run.status == rg.Status.STOPPED for run in runs) >= 3


def test_the_state_keeps_its_shapes_so_every_round_costs_the_same(float64):
    problem = rg.episodes("CartPole-v1", nn.Dense(2))
    method = qreps.sampled(problem, solver="game")
    params = jax.eval_shape(problem.init, jax.random.key(0))
    state = jax.eval_shape(method.init, params)
    assert jax.eval_shape(lambda *args: rg.step(method, *args, jax.random.key(0))[:2], params, state) == (
        params,
        state,
    )


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("Pendulum-v1", {}, "must be Discrete, not continuous"),
        ("CartPole-v1", {"loss": "visits"}, "numbered states"),
        ("CartPole-v1", {"alpha": -1}, "alpha must be positive"),
    ],
)
def test_bad_arguments_are_named(env, options, message):
    with pytest.raises(ValueError, match=message):
        qreps.sampled(rg.episodes(env), **options)
