import itertools

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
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


@pytest.mark.slow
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


def summing(tokens):
    """A model for which every earlier token, and its position, matters."""
    table = jnp.asarray(np.random.default_rng(0).normal(size=(4, 4)))
    return jnp.cumsum(table[tokens] / jnp.arange(1, len(tokens) + 1)[:, None], 0)


@pytest.mark.parametrize(
    ("padded", "options"),
    [([3, 3, 1, 3], {"pad": 3}), ([9, 9, 1, 3], {"pad": 9}), ([1, 3, 3, 3], {"prompt_mask": [1, 1, 0, 0]})],
    ids=["a pad that is also in the prompt", "a pad outside the vocabulary", "a mask"],
)
def test_a_padded_prompt_gives_the_unpadded_distribution(padded, options):
    every = np.array([*itertools.product(range(4), repeat=2)])
    found = jax.jit(lambda prompt: jax.vmap(d.Sequences(summing, prompt, 2, **options).log_prob)(every))(
        np.array(padded)
    )
    logits = jax.jit(jax.vmap(summing))(np.concatenate([np.tile([1, 3], (16, 1)), every], 1))[:, 1:3]
    right = np.take_along_axis(scipy.special.log_softmax(logits, -1), every[..., None], -1).sum((1, 2))
    np.testing.assert_allclose(found, right, atol=1e-5)


def test_either_end_token_ends_a_sequence_at_any_temperature(float64):
    sequences = d.Sequences(summing, [1], 2, end=[0, 3], temperature=2.0)
    tokens, log_probs = jax.device_get(jax.jit(jax.vmap(sequences.generate))(KEYS))
    every, first, counts = np.unique(tokens, axis=0, return_index=True, return_counts=True)
    assert every.tolist() == [[0, 0], *([a, b] for a in (1, 2) for b in range(4)), [3, 0]]
    chances = np.exp(log_probs[first].sum(1))
    assert scipy.stats.chisquare(counts, chances * len(KEYS)).pvalue > 1e-4
    np.testing.assert_allclose(np.exp(jax.jit(jax.vmap(sequences.log_prob))(every)), chances)
    assert chances[-1] == pytest.approx(scipy.special.softmax(summing(np.array([1]))[0] / 2)[3])


def test_a_large_vocabulary_is_drawn_from_exactly():
    places, chances = np.array([0, 5, 700, 2049]), np.array([0.1, 0.2, 0.3, 0.4])
    logits = jnp.full(2050, -jnp.inf).at[places].set(np.log(chances))
    sequences = d.Sequences(lambda tokens: jnp.tile(logits, (len(tokens), 1)), [0], 1)
    drawn = np.asarray(jax.jit(jax.vmap(sequences.sample))(KEYS[:2000])) == places
    assert drawn.any(1).all() and standard_errors(drawn, chances) < 4.5


def test_sampling_stops_when_every_sequence_has_ended():
    calls = []

    class Counting(d.CausalModel):
        def prefill(self, tokens, mask, room):
            return ()

        def extend(self, cache, tokens):
            jax.debug.callback(lambda: calls.append(1))
            return jnp.zeros((len(tokens), 2)), cache

    sequences = d.Sequences(Counting(), [1], 100, end=0)
    tokens = np.asarray(jax.jit(jax.vmap(sequences.sample))(KEYS[:8]))
    jax.effects_barrier()
    assert len(calls) == tokens.sum(1).max() + 1 < 20


def test_a_subclass_works_as_its_parent_does():
    class Shifted(d.Normal):
        def from_noise(self, noise):
            return super().from_noise(noise) + 1

    key = jax.random.key(0)
    np.testing.assert_allclose(Shifted([0.0]).sample(key), d.Normal([1.0]).sample(key), rtol=1e-6)
    assert Shifted([0.0]).log_prob(x=[0.0]) == pytest.approx(-np.log(2 * np.pi) / 2)
