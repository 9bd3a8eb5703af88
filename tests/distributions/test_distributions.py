import itertools

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from cases import KEY, standard_errors

from regrew import distributions as d

KEYS = jax.random.split(KEY, 20_000)


def test_a_forbidden_choice():
    def summary(logits):
        own = d.Categorical(logits)
        return jnp.stack(
            [
                own.entropy(),
                own.kl_divergence(own),
                own.kl_divergence(d.Categorical(jnp.zeros(3))),
                own.log_prob(0),
            ]
        )

    logits = jnp.array([0, 0, -jnp.inf])
    np.testing.assert_allclose(summary(logits), [0.6931, 0, 0.4055, -0.6931], atol=1e-4)
    assert np.isfinite(jax.jacobian(summary)(logits)).all()
    assert d.Categorical([0, 0, 9], [1, 1, 0]).log_prob(jnp.array([2, 3])).tolist() == [-np.inf] * 2


@hypothesis.given(st.lists(st.floats(-3, 3), min_size=4, max_size=4), st.integers(0, 3))
def test_choices_come_as_often_as_their_probability(logits, forbidden):
    choice = d.Categorical(logits, np.arange(4) != forbidden, start=-1)
    chances = np.exp(logits) * (np.arange(4) != forbidden)
    np.testing.assert_allclose(np.exp(choice.log_prob(np.arange(-1, 3))), chances / chances.sum(), rtol=1e-4)
    assert standard_errors(np.equal.outer(jax.vmap(choice.sample)(KEYS), np.arange(-1, 3)), chances / chances.sum()) < 5


def test_bits():
    logits = np.array([-1.0, 0.5, 2])
    bits, reference = d.Bits(logits), scipy.stats.bernoulli(scipy.special.expit(logits))
    assert standard_errors(jax.vmap(bits.sample)(KEYS), reference.mean()) < 4.5
    assert bits.log_prob([1, 0, 1]) == pytest.approx(reference.logpmf([1, 0, 1]).sum())
    assert bits.entropy() == pytest.approx(reference.entropy().sum())
    assert bits.mode().tolist() == [0, 1, 1]


def test_a_batch_of_gaussians():
    normal = d.Normal(jnp.zeros((4, 3)))
    np.testing.assert_allclose(normal.entropy(), [4.2568] * 4, atol=1e-4, strict=False)
    np.testing.assert_allclose(normal.log_prob(jnp.zeros((4, 3))), [-2.7568] * 4, atol=1e-4)
    first, second = d.Normal(0.0, 0.0), d.Normal(1.0, 0.5)
    x = jax.vmap(first.sample)(KEYS)[:, None]
    assert standard_errors(first.log_prob(x) - second.log_prob(x), first.kl_divergence(second)) < 4.5


@hypothesis.given(st.floats(-60, 60), st.floats(-1, 1))
def test_a_bound_has_the_probability_of_its_tail(mean, log_std):
    normal, reference = (
        d.ClippedNormal(mean, log_std, -1, 2, event_dims=0),
        scipy.stats.norm(mean, np.exp(log_std)),
    )
    expected = [reference.logcdf(-1), reference.logpdf(0.5), reference.logsf(2)]
    np.testing.assert_allclose(normal.log_prob(jnp.array([-1, 0.5, 2])), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("make", [lambda p: d.ClippedNormal(p[0], p[1], -1, 1), lambda p: d.SquashedNormal(p[0], p[1])])
@pytest.mark.parametrize("params", [[0.5, 0.0], [3.0, 1.0], [0.0, 10.0]])
def test_bounded_gaussians_have_a_score_of_mean_zero(make, params):
    params = jnp.array(params)
    x = jax.vmap(make(params).sample)(KEYS)
    values, scores = jax.vmap(jax.value_and_grad(lambda p, x: make(p).log_prob(x)), (None, 0))(params, x)
    assert np.isfinite(values).all()
    assert np.abs(x).max() <= 1
    assert standard_errors(scores, 0) < 4.5 or np.abs(scores.mean(0)).max() < 2e-4  # the interior is too rare to see


def test_tanh_far_out():
    assert d.SquashedNormal(0.0).log_density(20.0) == pytest.approx(-162.31, abs=0.01)


def test_sequences_end_pad_and_sum_to_one():
    table = jax.random.normal(KEY, (3, 3))
    sequences = d.Sequences(lambda tokens: jnp.cumsum(table[tokens], 0) / 2, [1, 2], 3, end=0, pad=7)
    every = {
        tuple(t[: t.index(0) + 1] + (7,) * (2 - t.index(0))) if 0 in t else t
        for t in itertools.product(range(3), repeat=3)
    }
    every = np.array(sorted(every))
    chances = np.exp(jax.vmap(sequences.log_prob)(every))
    assert chances.sum() == pytest.approx(1)
    drawn = np.asarray(jax.vmap(sequences.sample)(KEYS))
    assert (drawn[:, None] == every).all(-1).any(1).all()
    assert standard_errors((drawn[:, None] == every).all(-1), chances) < 4.5
    assert sequences.mode()[0] == jnp.argmax(table[1] + table[2])


def test_a_subclass_works_as_its_parent_does():
    class Shifted(d.Normal):
        def from_noise(self, noise):
            return super().from_noise(noise) + 1

    key = jax.random.key(0)
    np.testing.assert_allclose(Shifted([0.0]).sample(key), d.Normal([1.0]).sample(key), rtol=1e-6)
    assert Shifted([0.0]).log_prob(x=[0.0]) == pytest.approx(-np.log(2 * np.pi) / 2)
