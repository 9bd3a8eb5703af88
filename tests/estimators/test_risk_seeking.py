import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import regrew as rg

KEY = jax.random.key(0)
PROBLEM = rg.Problem(
    lambda theta, key: jnp.exp(theta[0]) * jax.random.normal(key),
    lambda theta, x: jax.scipy.stats.norm.logpdf(x, 0, jnp.exp(theta[0])),
    lambda theta, x: theta[1] * x,
)
THETA = jnp.array([0.0, 2.0])


def ascent(estimator, key=KEY):
    return -estimator.update(None, estimator.init(THETA), THETA, key=key)[0]


@pytest.mark.slow
@pytest.mark.parametrize("make", [rg.score_function, rg.page])
def test_the_gradient_is_that_of_the_mean_of_the_best_rewards(make):
    """For R = θ₁x with x ~ N(0, exp 2θ₀), the best fifth has the mean θ₁ exp(θ₀) φ(z) / 0.2, and the whole has 0."""
    tail = stats.norm.pdf(stats.norm.ppf(0.8)) / 0.2
    estimates = jax.vmap(lambda key: ascent(make(PROBLEM, 4000, top=0.2), key))(jax.random.split(KEY, 50))
    assert np.all(np.abs(estimates.mean(0) - np.array([2 * tail, tail])) < 4 * stats.sem(estimates))


def test_devices_share_one_quantile():
    sharded = rg.shard(PROBLEM, jax.make_mesh((jax.device_count(),), ("batch",)))
    np.testing.assert_allclose(*(ascent(rg.score_function(p, 37, top=0.3)) for p in (PROBLEM, sharded)), rtol=1e-4)


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="top must be above 0"):
        rg.score_function(PROBLEM, 8, top=0)
    with pytest.raises(ValueError, match="needs a time limit"):
        rg.score_function(rg.episodes(rg.mdp.random(KEY, 2, 2), nn.Dense(2)), 8, top=0.5)
