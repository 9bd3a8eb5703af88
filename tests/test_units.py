"""Units and offsets change no answer. Each problem is compiled once, with its units as arguments."""

import functools
from typing import NamedTuple

import flax.linen as nn
import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import KEY

import regrew as rg

slow = pytest.mark.slow
TARGET = np.array([1.2, 0.6, -0.3], np.float32)
RANDOM = np.random.default_rng(0)
FEATURES = np.c_[RANDOM.normal(size=(5000, 2)), np.ones(5000)].astype(np.float32)
LABELS = (FEATURES @ TARGET + RANDOM.normal(0, 0.5, 5000)).astype(np.float32)


class Units(NamedTuple):
    reward: float = 1.0
    cost: float = 1.0
    variables: tuple[float, ...] = (1.0, 1.0, 1.0)
    offset: float = 0.0  # of the reward, in its units
    origin: float = 0.0  # of the variables, in theirs
    signal: float = 1.0  # 0 leaves only the offset

    def paid(self, reward):
        return self.reward * (self.signal * reward + self.offset)

    def plain(self, theta):
        return theta / jnp.array(self.variables) - self.origin

    def start(self):
        return self.origin * jnp.array(self.variables)

    def l1(self, strength):
        """Has its kink at the origin only where that is 0."""
        return rg.prox.l1(strength * self.reward / jnp.array(self.variables))


def gaussian(units, log_prob=True, **options):
    def density(theta, x):
        return -jnp.sum(((x - theta) / jnp.array(units.variables)) ** 2) / 2

    return rg.Problem(
        lambda theta, key: theta + jnp.array(units.variables) * jax.random.normal(key, (3,)),
        density if log_prob else None,
        score=lambda x: units.paid(-jnp.sum(jnp.sqrt(1 + (units.plain(x) - TARGET) ** 2))),
        **options,
    )


def regression(units, rows):
    def loss(theta, row):
        return -units.paid(-((row[0] @ (theta - units.start()) - row[1]) ** 2) / 2)

    return rg.finite_sum(loss, (FEATURES[:rows] / jnp.array(units.variables), LABELS[:rows]))


def least_squares(rows):
    return np.linalg.lstsq(FEATURES[:rows], LABELS[:rows])[0]


def log(units):
    """Every pattern of three bits, drawn uniformly. J = Σ sigmoid θᵢ·(1, 1, −1), and G holds θ back."""
    bits = (np.arange(8)[:, None] >> np.arange(3) & 1).astype(np.float32)
    rewards = units.reward * (bits @ np.sign(TARGET))

    def log_prob(theta, x):
        return rg.distributions.Bits(units.plain(theta)).log_prob(x)

    return rg.logged(log_prob, bits, np.full(8, -np.log(8)), rewards)


def limited(units):
    """The score and the limit are symmetric about the target, so each entry gives up the same."""
    problem = gaussian(units, cost=lambda _, x: units.cost * units.plain(x).sum())
    return rg.auto(problem, limit=units.cost * (TARGET.sum() - 1.5))


def lasso(units, regularizer):
    def loss(theta, row):
        return units.reward * jnp.sum((units.plain(theta) - row) ** 2) / 2

    return rg.auto(rg.finite_sum(loss, TARGET + np.array([[1.0], [-1.0]], np.float32)), regularizer)


SLOPE = float(jax.nn.sigmoid(1.0) * jax.nn.sigmoid(-1.0))
# Each has its method, its optimum and the tolerance.
PROBLEMS = {
    "sampler": (lambda units: rg.auto(gaussian(units)), TARGET, 0.08),
    "no log_prob": (lambda units: rg.auto(gaussian(units, log_prob=False)), TARGET, 0.08),
    "short sum": (lambda units: rg.auto(regression(units, 200)), least_squares(200), 0.005),
    "long sum": (lambda units: rg.auto(regression(units, 5000)), least_squares(5000), 0.03),
    "limit": (limited, TARGET - 0.5, 0.1),
    "lasso": (lambda units: lasso(units, units.l1(0.5)), [0.7, 0.1, 0], 0.005),
    "log": (lambda units: rg.auto(log(units), units.l1(SLOPE)), np.sign(TARGET), 0.02),
}
REGULARIZED = {"lasso", "log"}


@functools.cache
def solver(name):
    return jax.jit(lambda units: units.plain(rg.train(PROBLEMS[name][0](units), units.start(), KEY, 1000).params))


def assert_solved(name, units, rounding=0.0):
    _, optimum, tolerance = PROBLEMS[name]
    np.testing.assert_allclose(solver(name)(units), optimum, atol=tolerance + rounding, err_msg=str(units))


def powers(most=20):
    return (st.sampled_from([-most, most]) | st.floats(-most, most)).map(lambda exponent: 10.0**exponent)


def marked(names):
    return [name if name in ("sampler", "long sum") else pytest.param(name, marks=slow) for name in names]


few = hypothesis.settings(max_examples=12, phases=[hypothesis.Phase.explicit, hypothesis.Phase.generate])


@pytest.mark.parametrize("name", marked(PROBLEMS))
@few
@hypothesis.given(reward=powers(), cost=powers())
def test_the_units_of_rewards_and_costs_do_not_matter(name, reward, cost):
    hypothesis.assume(1e-30 < reward / cost < 1e30)  # the multiplier
    assert_solved(name, Units(reward, cost))


@pytest.mark.parametrize("name", marked(PROBLEMS))
@few
@hypothesis.given(data=st.data())
def test_each_variable_may_have_its_own_units(name, data):
    unit = powers(15 if name in REGULARIZED else 20)  # a proximal step is in the variable's units, squared
    assert_solved(name, Units(variables=data.draw(st.tuples(unit, unit, unit))))


@pytest.mark.parametrize("name", marked(sorted(PROBLEMS.keys() - REGULARIZED)))
@few
@hypothesis.given(offset=st.floats(-1e6, 1e6), origin=st.floats(-1e5, 1e5), reward=powers(10), unit=powers(10))
def test_offsets_do_not_matter(name, offset, origin, reward, unit):
    assert_solved(name, Units(reward, 1.0, (unit,) * 3, offset, origin), rounding=1e-6 * abs(origin))


@pytest.mark.parametrize("name", marked(["sampler", "no log_prob"]))
@pytest.mark.parametrize("reward", [0.1, 3e-21, 7e19])
def test_equal_rewards_move_nothing(name, reward):
    np.testing.assert_array_equal(solver(name)(Units(reward, offset=0.7, signal=0.0)), 0)


@slow
def test_a_regularizer_with_no_metric_takes_any_units():
    @jax.jit
    def solved(reward, unit):
        method = lasso(Units(reward, variables=(unit,) * 3), rg.prox.l2_norm(0.5 * reward / unit))
        return rg.train(method, jnp.zeros(3), KEY, 1000).params / unit

    for reward, unit in [(1e20, 1.0), (1e-20, 1.0), (1.0, 1e15), (1.0, 1e-15)]:
        np.testing.assert_allclose(solved(reward, unit), TARGET * (1 - 0.5 / np.linalg.norm(TARGET)), atol=0.01)


class Linear(nn.Module):
    @nn.compact
    def __call__(self, observation):
        return nn.Dense(2, kernel_init=nn.initializers.zeros)(observation)


@functools.cache
def matching(horizon):
    """Returns the chance of the better action after training: it pays 1 more, and the observation tells which."""

    def chance(units):
        def observed(key):
            bit = jax.random.bernoulli(key)
            return bit, units.variables[0] * (bit[None] + units.origin)

        def step(bit, action, key):
            return *observed(key), units.paid(action == bit), False

        problem = rg.episodes(rg.Env(observed, step, rg.spaces.Discrete(2), horizon), Linear(), normalize=True)
        params = rg.train(rg.auto(problem, batch_size=32), problem.init(KEY), KEY, 200).params
        policy = problem.policy(params, units.variables[0] * (jnp.array([[0.0], [1.0]]) + units.origin))
        return jnp.exp(policy.log_prob(jnp.arange(2)))

    return jax.jit(chance)


@slow
@few
@hypothesis.given(reward=powers(), unit=powers(), offset=st.floats(-1e6, 1e6), origin=st.floats(-1e4, 1e4))
def test_episodes_are_learned_in_any_units(reward, unit, offset, origin):
    assert matching(10)(Units(reward, 1.0, (unit,), offset, origin)).min() > 0.9


@slow
def test_long_episodes_are_learned_in_any_units():
    for reward, unit, offset, origin in [(1e-20, 1e20, 1e6, 1e4), (1e20, 1e-20, 0.0, 0.0)]:
        assert matching(100)(Units(reward, 1.0, (unit,), offset, origin)).min() > 0.9


@slow
def test_equal_rewards_move_no_policy():
    np.testing.assert_allclose(matching(10)(Units(variables=(1.0,), offset=0.1, signal=0.0)), 0.5, atol=1e-7)


@slow
@pytest.mark.parametrize(("name", "dtype"), [("sampler", "float16"), ("short sum", "float16"), ("limit", "bfloat16")])
def test_half_precision_parameters_reach_the_optimum(name, dtype):
    make, optimum, tolerance = PROBLEMS[name]
    params = rg.train(make(Units()), jnp.zeros(3, dtype), KEY, 1000).params
    assert params.dtype == dtype
    np.testing.assert_allclose(params.astype(float), optimum, atol=tolerance + 0.01)


@jax.jit
def diagnosed(units):
    problem, start = gaussian(units, cost=lambda _, x: units.cost * x[0]), jnp.zeros(3)
    found = rg.evaluate(problem, start, KEY, 100)
    distance = rg.stationarity(problem, None, start, KEY, 320, step=1 / units.reward)
    return jnp.array([found.mean, found.stderr, *distance]) / units.reward, found.cost_stderr / units.cost


@pytest.mark.parametrize("unit", [1e-20, 1e20])
def test_standard_errors_scale_with_the_reward(unit):
    for found, plain in zip(diagnosed(Units(unit, 1 / unit)), diagnosed(Units()), strict=True):
        np.testing.assert_allclose(found, plain, rtol=1e-4)


@slow
def test_page_steers_alike_in_any_units():
    @jax.jit
    def samples(units):
        method = optax.chain(rg.page(gaussian(units), 1024), optax.sgd(0.02 * units.variables[0] ** 2 / units.reward))
        return rg.train(method, jnp.zeros(3), KEY, 100).history["samples"][-1]

    plain = samples(Units())
    assert plain < 50 * 1024
    for reward, unit in [(1e20, 1.0), (1e-20, 1.0), (1.0, 1e-15), (1e10, 1e19)]:
        np.testing.assert_allclose(samples(Units(reward, variables=(unit,) * 3)), plain, rtol=0.1)


@slow
@pytest.mark.parametrize("unit", [1e-20, 1e20])
def test_check_judges_a_sampler_in_any_units(unit):
    right = gaussian(Units(unit, variables=(unit, unit, unit)))
    assert rg.check(right, jnp.zeros(3), KEY) == []
    wrong = right.replace(log_prob=lambda theta, x: 2 * right.log_prob(theta, x))
    assert [finding.kind for finding in rg.check(wrong, jnp.zeros(3), KEY)] == ["mismatch"]
