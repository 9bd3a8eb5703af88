import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import optimize
from scipy.special import logsumexp, softmax

from regrew import qreps

RNG = np.random.default_rng(0)
BATCH = qreps.Batch(
    RNG.integers(3, size=7), RNG.integers(2, size=7), RNG.normal(size=7), RNG.integers(3, size=7), [0, 2]
)
Q, PRIOR = RNG.normal(size=(3, 2)), RNG.dirichlet([1, 1], 3)
VALUES = logsumexp(0.5 * Q, b=PRIOR, axis=1) / 0.5
ERRORS = BATCH.reward + 0.9 * VALUES[BATCH.next_obs] - Q[BATCH.obs, BATCH.action]


def test_sample_weights_do_not_overflow():
    np.testing.assert_allclose(qreps.sample_weights([1000, 1001], 1), [0.26894142, 0.73105858], rtol=1e-6)


def test_the_value_of_the_game_is_the_empirical_error():
    expected = np.log(np.mean(np.exp(2 * ERRORS))) / 2 + 0.1 * VALUES[[0, 2]].mean()

    @jax.jit
    def play(others):
        payoff = jax.vmap(lambda z: qreps.game(Q, z, BATCH, 0.9, 2, 0.5, policy=PRIOR))
        best = qreps.sample_weights(ERRORS, 2)
        error = qreps.empirical_bellman_error(lambda obs: jnp.asarray(Q)[obs], BATCH, 0.9, 2, 0.5, policy=PRIOR)
        return error, payoff(best[None])[0], payoff(0.9 * best + 0.1 * others).max()

    error, best, others = play(np.eye(7))
    np.testing.assert_allclose([error, best], expected, rtol=1e-5)
    assert others < best


def test_the_learners_gradient_is_unbiased():
    z = np.arange(1, 8) / 28

    @jax.jit
    def gradients(q, keys):
        drawn = jax.vmap(lambda key: jax.grad(qreps.learner_loss)(q, z, BATCH, key, 0.9, 2.0, policy=PRIOR))
        return drawn(keys), jax.grad(qreps.game)(q, z, BATCH, 0.9, 2, 2.0, policy=PRIOR)

    draws, exact = jax.device_get(gradients(Q, jax.random.split(jax.random.key(0), 20_000)))
    assert (np.abs(draws.mean(0) - exact) <= 4 * draws.std(0) / np.sqrt(len(draws))).all()


def test_a_column_of_rewards_is_not_broadcast():
    with pytest.raises(ValueError, match="one action, reward and next_obs for each obs"):
        qreps.empirical_bellman_error(Q, BATCH._replace(reward=BATCH.reward[:, None]), 0.9, 2, 0.5)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"obs": pd.Series(BATCH.obs), "reward": pd.Series(BATCH.reward)[::-1]}, "reward and obs must have the same"),
        ({"obs": pd.DataFrame({"x": BATCH.obs}), "start_obs": pd.DataFrame({"y": [0]})}, "start_obs and obs must"),
        ({"reward": np.ma.masked_less(BATCH.reward, 0)}, "batch.reward is a masked array"),
        ({"reward": BATCH.reward + 1j}, "batch.reward must be an array of real numbers"),
        ({"reward": BATCH.reward + 1e9}, "batch.reward would lose too many digits"),
        ({"obs": BATCH.obs + 2**32}, "batch.obs spans .* int32 cannot hold"),
    ],
)
def test_columns_that_would_be_misread_are_refused(columns, message):
    with pytest.raises((TypeError, ValueError), match=message):
        qreps.empirical_bellman_error(Q, BATCH._replace(**columns), 0.9, 2, 0.5)


@pytest.mark.parametrize(("eta", "minimum", "chance"), [(1, 1.72930627, 0.591282), (0.1, 0.88019629, 0.493015)])
def test_with_infinite_data_the_empirical_error_overvalues_a_gamble(eta, minimum, chance, float64):
    # The uniform policy's occupancy is 200 : 9 between the states, and a gamble wins once in ten.
    rows = np.repeat([[0, 0, 1, 0], [0, 1, 0, 0], [0, 1, 0, 1], [1, 0, 8, 0], [1, 1, 8, 0]], [200, 180, 20, 9, 9], 0)
    loss = jax.jit(
        jax.value_and_grad(
            lambda q: qreps.empirical_bellman_error(q.reshape(2, 2), qreps.Batch(*rows.T, [0]), 0.9, eta, eta)
        )
    )
    result = optimize.minimize(loss, np.zeros(4), jac=True, tol=1e-10)
    assert result.fun == pytest.approx(minimum, abs=1e-7)
    assert softmax(eta * result.x[:2])[1] == pytest.approx(chance, abs=1e-5)
