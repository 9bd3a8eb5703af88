import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import regrew as rg
from regrew import constraints
from regrew.constraints import feasibility, lagrangian
from regrew.constraints.pool import PooledMoments

KEY = jax.random.key(0)


def gaussian(cost, spread=0.5, scale=1.0):
    """x ~ N(θ, spread²) with the reward −‖x − 2‖². Under E x ≤ 1, θ* = 1 and λ* = 2."""
    return rg.Problem(
        lambda mean, key: mean + spread * jax.random.normal(key, mean.shape),
        lambda mean, x: -jnp.sum((x - mean) ** 2) / (2 * spread**2),
        score=lambda x: -scale * jnp.sum((x - 2) ** 2),
        cost=cost,
    )


def arms(rewards, costs):
    return rg.Problem(
        lambda logits, key: jax.random.categorical(key, logits),
        lambda logits, arm: jax.nn.log_softmax(logits)[arm],
        score=lambda arm: jnp.array(rewards)[arm],
        cost=lambda _, arm: jnp.array(costs)[arm],
    )


@pytest.mark.slow
def test_the_default_settles_whatever_the_scales():
    def run(of_cost, of_reward):
        problem = gaussian(lambda _, x: of_cost * x, scale=of_reward)
        method = optax.chain(lagrangian(problem, of_cost, 256), optax.sgd(0.02 / of_reward))
        return rg.train(method, 0.0, KEY, 600)

    of_cost, of_reward = jnp.array([1, 1e-4, 1e4, 1]), jnp.array([1, 1, 1, 1e3])
    runs = jax.jit(jax.vmap(run))(of_cost, of_reward)
    multipliers = runs.history["multiplier"] * (of_cost / of_reward)[:, None]
    np.testing.assert_allclose(multipliers, multipliers[jnp.zeros(4, int)], atol=1e-3)
    # One batch measures the cost to 0.5 / 16; the iterates average several, so that is a generous error.
    np.testing.assert_allclose(runs.params, 1, atol=2 * 0.5 / 16)
    np.testing.assert_allclose(multipliers[:, -200:], 2, rtol=0.1)
    first = np.argmax(runs.history["cost"][0] > 1)
    assert first > 5 and not multipliers[0, :first].any() and multipliers[0, first] > 0
    assert feasibility(runs).met.all()


@pytest.mark.slow
@pytest.mark.parametrize("estimator", [rg.score_function, rg.page])
def test_several_costs_with_a_regularizer(estimator):
    problem = gaussian(lambda _, x: x)
    method = optax.chain(
        lagrangian(problem, [1, 5, np.inf], 256, estimator=estimator), rg.proximal(rg.prox.l1(0.5), 0.02)
    )
    run = rg.train(method, np.zeros(3), KEY, 800)
    np.testing.assert_allclose(run.params, [1, 1.75, 1.75], atol=4 * 0.5 / 16)  # 4 errors of one batch's cost
    report = feasibility(run)
    np.testing.assert_allclose(report.multiplier, [1.5, 0, 0], rtol=0.15)
    assert report.met.all() and np.all(abs(report.cost - jnp.array([1, 1.75, 1.75])) < 0.1)


def test_page_corrects_with_the_previous_price_as_well_as_the_previous_point():
    """With no noise a correction is exact, so the estimate is the Lagrangian's gradient at every step."""
    problem = rg.Problem(lambda *_: 0.0, lambda *_: 0.0, lambda x, _: -(x**2), cost=lambda x, _: (x - 3) ** 2)
    never_refreshing = functools.partial(rg.page, small_batch_size=2, refresh_probability=0.0)
    method = lagrangian(problem, 1.0, 4, estimator=never_refreshing, update=constraints.pi(0.1, 0.2))
    update, state, multiplier, price = jax.jit(method.update), method.init(0.0), 0, 0
    for x in [0.0, 0.5, 2.5, 1.0]:
        gradient, state = update(None, state, x, key=KEY)
        assert gradient == pytest.approx(2 * x + price * 2 * (x - 3), abs=1e-5)
        violation = (x - 3) ** 2 - 1
        multiplier = max(0, multiplier + 0.1 * violation)
        price = max(0, multiplier + 0.2 * violation)


@pytest.mark.parametrize(
    ("update", "settles"),
    [
        (None, True),
        (constraints.pi(0.1, 2.0), True),
        (constraints.augmented(0.1, 2.0), True),
        (constraints.plain(0.1), False),
    ],
)
def test_damped_rules_settle_where_plain_ascent_circles(update, settles):
    """Maximize θ subject to θ ≤ 1, with no noise."""
    problem = rg.Problem(lambda *_: 0.0, lambda *_: 0.0, lambda x, _: x, cost=lambda x, _: x)
    run = rg.train(optax.chain(lagrangian(problem, 1, 2, update=update), optax.sgd(0.05)), 0.0, KEY, 3000)
    errors = np.abs(np.stack([run.history["cost"], run.history["multiplier"]])[:, -300:] - 1)
    assert errors.max() < 1e-3 if settles else errors.max() > 0.5
    assert run.history["feasible"][-300:].all() == settles


def test_a_far_start_is_forgotten():
    """Maximize −(θ − 2)² subject to θ² ≤ 1: θ* = λ* = 1. At the farthest start the cost is 10⁶."""
    problem = rg.Problem(lambda *_: 0.0, lambda *_: 0.0, lambda x, _: -((x - 2) ** 2), cost=lambda x, _: x**2)
    method = optax.chain(lagrangian(problem, 1, 2), optax.sgd(0.01))
    runs = jax.jit(jax.vmap(lambda start: rg.train(method, start, KEY, 3000)))(jnp.array([0, 10, 100, 1e3]))
    np.testing.assert_allclose([runs.params, feasibility(runs).multiplier], 1, atol=0.01)


def test_an_impossible_limit_is_reported():
    run = rg.train(optax.chain(lagrangian(arms([0.0, 1.0], [1.0, 2.0]), 0.5, 32), optax.adam(0.05)), [0, 0], KEY, 5000)
    report = feasibility(run)
    assert np.isfinite(run.params).all() and np.isfinite(report.multiplier)
    assert not report.met and not run.history["feasible"].any() and 0.5 <= report.violation < 0.55


@pytest.mark.slow
def test_the_standard_error_is_the_spread_of_the_reported_cost():
    method = optax.chain(lagrangian(gaussian(lambda _, x: x), 5.0, 8), optax.sgd(0.0))
    reports = jax.jit(jax.vmap(lambda key: feasibility(rg.train(method, 0.0, key, 40))))(jax.random.split(KEY, 800))
    # The spread of 800 scores has a standard error of 1/√1600.
    assert np.std(reports.cost / reports.stderr) == pytest.approx(1, abs=4 / 40)


def test_pooled_moments_are_those_of_all_the_samples():
    parts = np.split(np.random.default_rng(0).normal(3, 2, (30, 2)), [1, 10])
    moments = [PooledMoments(len(part), part.mean(0), part.var(0), len(part)) for part in parts]
    pooled, whole = functools.reduce(PooledMoments.pooled, moments, PooledMoments.none(2)), np.concatenate(parts)
    np.testing.assert_allclose([pooled.mean, pooled.stderr], [whole.mean(0), whole.std(0, ddof=1) / 30**0.5], rtol=1e-5)


@pytest.mark.slow
def test_a_constrained_mdp_ends_at_its_randomized_optimum():
    transitions = [
        [[0.9, 0.1, 0], [0.2, 0.8, 0]],
        [[0.7, 0.3, 0], [0, 0.4, 0.6]],
        [[0, 0.5, 0.5], [0.3, 0, 0.7]],
    ]
    mdp = rg.mdp.Tabular(transitions, [[0.3, 0], [0.5, 0], [0.2, 1]], 0.9, [1, 0, 0])
    problem = rg.episodes(mdp, discount=0.9, cost=lambda obs, action, next_obs: action == 1)
    method = optax.chain(lagrangian(problem, 4, 128), optax.adam(optax.linear_schedule(0.05, 0, 1000)))
    run = rg.train(method, problem.init(KEY), KEY, 1000)
    chances = [np.exp(problem.policy(run.params, state).log_prob(1)) for state in range(3)]
    # The occupancy LP gives (0.0785, 1, 1). The tolerance is about 4 times the spread across seeds.
    assert chances[0] == pytest.approx(0.0785, abs=0.01) and min(chances[1:]) > 0.97
    assert feasibility(run).met


@pytest.mark.slow
def test_a_sharded_problem_gives_the_same_run():
    problem = gaussian(lambda _, x: x)
    plain, sharded = (
        rg.train(optax.chain(lagrangian(each, -1, 10), optax.sgd(0.02)), 0.0, KEY, 5)
        for each in (problem, rg.shard(problem, jax.make_mesh((jax.device_count(),), ("batch",))))
    )
    np.testing.assert_allclose(feasibility(plain)[1:], feasibility(sharded)[1:], rtol=1e-4)


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda problem: lagrangian(problem.replace(cost=None), 1, 8), ValueError, "needs a cost"),
        (lambda problem: lagrangian(problem, [1, 2], 8), ValueError, "cost's shape"),
        (lambda problem: lagrangian(problem, np.nan, 8), ValueError, "limit must be"),
        (lambda problem: lagrangian(problem, 1, 8, update="pi"), TypeError, "update must be a rule"),
        (
            lambda problem: lagrangian(problem, 1, 8, estimator=rg.page(problem, 8)),
            TypeError,
            "estimator must",
        ),
        (
            lambda problem: lagrangian(problem, 1, 8, update=constraints.augmented(0.1, 0)),
            ValueError,
            "penalty",
        ),
        (lambda problem: feasibility(rg.score_function(problem, 8).init(0.0)), ValueError, "one lagrangian"),
    ],
)
def test_bad_input_is_named(make, error, words):
    with pytest.raises(error, match=words):
        make(gaussian(lambda _, x: x)).init(0.0)
