"""Learning from a log and judging a policy by one, against enumeration and the formulas written out."""

import functools

import jax
import numpy as np
import optax
import pytest
from cases import KEY
from sklearn import dummy, linear_model

import regrew as rg

MEANS = np.array([[0.2, 0.5, 0.9], [0.7, 0.4, 0.1]])  # of the reward, by context and action
LOGITS = np.array([[0, 0, 2.0], [2.0, 0, 0]], np.float32)
POLICY = np.exp(LOGITS) / np.exp(LOGITS).sum(1, keepdims=True)


def log_prob(logits, x):
    return jax.nn.log_softmax(logits[x[0]])[x[1]]


def drawn(shape, logger=(0.5, 0.3, 0.2), means=MEANS):
    """Returns (contexts, actions), their log-propensities, and rewards of 0 or 1."""
    random = np.random.default_rng(0)
    contexts, actions = random.integers(2, size=shape), random.choice(3, shape, p=logger)
    return (contexts, actions), np.log(logger)[actions], 1.0 * (random.random(shape) < means[contexts, actions])


def value_and_gradient(problem):
    return jax.value_and_grad(rg.expectation(problem, 60))(LOGITS, KEY)


@pytest.mark.parametrize("model", [False, True])
def test_the_objective_is_the_doubly_robust_formula_in_any_units(model):
    x, log_probs, rewards = drawn(60)
    table = MEANS[x[0]] ** 2 if model else np.full((60, 3), rewards.mean())

    def formula(logits):
        chances, taken = jax.nn.softmax(logits)[x[0]], (np.arange(60), x[1])
        return ((chances * table).sum(1) + chances[taken] / np.exp(log_probs) * (rewards - table[taken])).mean()

    @jax.jit
    def found(scale, offset):
        options = {"reward_model": scale * table + offset, "action": 1} if model else {}
        return value_and_gradient(rg.logged(log_prob, x, log_probs, scale * rewards + offset, **options))

    value, gradient = jax.device_get(jax.jit(jax.value_and_grad(formula))(LOGITS))
    for scale, offset in [(1.0, 0.0), (1.0, -1.0), (1.0, 10.0), (1e-20, 0.0), (1e20, -1e20)]:
        ours = jax.device_get(found(scale, offset))
        assert (ours[0] - offset) / scale == pytest.approx(value, abs=1e-5)
        np.testing.assert_allclose(ours[1] / scale, gradient, atol=1e-6)


def test_self_normalizing_ignores_a_constant_in_the_log_weights():
    x, log_probs, rewards = drawn(60)
    found = jax.jit(lambda c: value_and_gradient(rg.logged(log_prob, x, log_probs - c, rewards, self_normalize=True)))
    for constant in (-120.0, 60.0):
        value, gradient = found(constant)
        assert value == pytest.approx(np.average(rewards, weights=POLICY[x] / np.exp(log_probs)), rel=1e-4)
        np.testing.assert_allclose(gradient, found(0.0)[1], atol=1e-5)


@functools.partial(jax.jit, static_argnames="plain")
def evaluations(x, log_probs, rewards, table=None, plain=False):
    def one(x, log_probs, rewards):
        options = {"plain": plain} if table is None else {"reward_model": table[x[0]], "action": 1}
        return rg.evaluate(rg.logged(log_prob, x, log_probs, rewards, **options), LOGITS, KEY, len(rewards))[:2]

    return jax.vmap(one)(x, log_probs, rewards)


@pytest.mark.slow
def test_intervals_cover_and_are_no_wider_than_the_plain_ones():
    """Coverage of 95% in 400 logs has a standard error of 1.1%, and may miss by 3 of those."""
    logs, true = drawn((400, 300)), (POLICY * MEANS).sum(1).mean()
    plain = evaluations(*logs, plain=True)[1]
    for table in (None, MEANS, MEANS**2):
        mean, stderr = jax.device_get(evaluations(*logs, table))
        assert np.mean(np.abs(mean - true) < 1.96 * stderr) > 0.917
        assert np.mean(stderr <= plain) > 0.99
    shifted = jax.device_get(evaluations(*logs[:2], logs[2] + 10))
    np.testing.assert_allclose(shifted - np.array([[10], [0]]), evaluations(*logs), atol=1e-5)

    x, log_probs, rewards = drawn((400, 300), logger=(0.9, 0.098, 0.002))
    mean, stderr = jax.device_get(evaluations(x, log_probs, rewards + 10))
    assert mean.min() >= 10 and mean.max() <= 11 and np.isinf(stderr).mean() > 0.95


@pytest.mark.slow
def test_learning_does_not_chase_one_lucky_row():
    """Action 2 was logged once, and won. The plain estimate stakes everything on it."""
    actions, rewards = np.repeat([0, 0, 1, 2], [60, 40, 100, 1]), np.repeat([1, 0, 0, 1], [60, 40, 100, 1])
    log = (0 * actions, actions), np.log([0.499, 0.499, 0.002])[actions], rewards

    def learned(make, **options):
        run = rg.train(make(rg.logged(log_prob, *log, **options)), np.zeros((1, 3)), KEY, 800)
        return jax.nn.softmax(run.params[0])

    assert learned(lambda log: optax.chain(rg.score_function(log, 201), optax.sgd(1.0)), plain=True)[2] > 0.95
    assert learned(rg.auto)[0] > 0.9


@pytest.mark.parametrize("model", [linear_model.LinearRegression(), linear_model.LogisticRegression(alpha=0.01)])
def test_a_reward_model_is_fitted_for_each_action(model):
    x, log_probs, rewards = drawn(3000)
    table = rg.logged(log_prob, x, log_probs, 5 * rewards - 1, reward_model=model, action=1).data.columns["predictions"]
    stderr = 0.5 / np.sqrt(3000 * 0.8 * 0.5 * 0.2)
    assert np.abs((np.asarray(table) + 1) / 5 - MEANS[x[0]]).max() < 4 * stderr


def test_no_row_is_predicted_from_its_own_reward():
    x, log_probs, rewards = drawn(60)

    def table(rewards):
        log = rg.logged(log_prob, x, log_probs, rewards, reward_model=dummy.DummyRegressor(), action=1)
        return np.asarray(log.data.columns["predictions"])

    changed = (table(rewards) != table(np.r_[1 - rewards[0], rewards[1:]])).any(1)
    assert not changed[0] and changed.sum() == 48


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"plain": True, "self_normalize": True}, "choose one"),
        ({"reward_model": np.zeros((60, 3))}, "go together"),
        ({"reward_model": np.zeros((60, 3)), "action": 2}, "action must be one of 0, 1"),
        ({"reward_model": np.zeros(60), "action": 1}, r"shape \(rows, actions\)"),
        ({"reward_model": np.zeros((60, 2)), "action": 1}, "below 2"),
        ({"reward_model": np.full((60, 3), np.inf), "action": 1}, "finite"),
    ],
)
def test_a_bad_reward_model_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        rg.logged(log_prob, *drawn(60), **options)
