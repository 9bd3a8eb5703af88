"""The problem on a vocabulary small enough to enumerate."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.special
import tiny_models as tiny
from cases import KEY, flat, standard_errors

import regrew as rg
from regrew import lm
from regrew.core import devices
from regrew.distributions import CausalModel
from regrew.lm import decoder, likelihood
from regrew.problems.lanes import Lanes
from regrew.problems.surrogate import EXACT, FRESH, Weighting

PROMPTS, LENGTH, BETA = ["a", "bba"], 3, 0.5
EVERY = tiny.every_answer(3, LENGTH)
SCORES, LENGTHS = (EVERY == 1).sum(1), np.minimum((EVERY != 0).sum(1) + 1, LENGTH)


class Bigram(CausalModel):
    """A user's own model, whose cache is the number of tokens read."""

    table: jax.Array  # (position, token, next token)

    def prefill(self, tokens, mask, room):
        return mask.sum(dtype=jnp.int32)

    def extend(self, cache, tokens):
        return self.table[cache + jnp.arange(len(tokens)), tokens], cache + len(tokens)


def bigram_problem(score=tiny.count_a, **options):
    model = lm.Model(Bigram(np.random.default_rng(0).normal(size=(5, 3, 3)).astype("f")), tiny.tokenizer(3))
    return lm.problem(model, ["a", "bbb"], score, **{"length": LENGTH, "lora": None} | options)


class Attending(CausalModel):
    """A user's flax model, with flax's own cache of keys and values."""

    weights: dict

    class Layers(nn.Module):
        decode: bool

        @nn.compact
        def __call__(self, tokens, mask):
            x = nn.Embed(3, 4)(tokens)
            return nn.Dense(3)(x + nn.MultiHeadDotProductAttention(1, decode=self.decode)(x, mask=mask))

    def prefill(self, tokens, mask, room):
        seen = jnp.pad(mask, (0, room), constant_values=True)
        empty = self.Layers(True).init(KEY, jnp.zeros(len(seen), int), None)["cache"]
        return self.extend((empty, seen), tokens)[1]

    def extend(self, cache, tokens):
        def read(entries, token):
            variables = {"params": self.weights, "cache": entries}
            logits, new = self.Layers(True).apply(variables, token[None], cache[1][None, None], mutable="cache")
            return new["cache"], logits[0]

        entries, logits = jax.lax.scan(read, cache[0], tokens)
        return logits, (entries, cache[1])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("tiny"))


def enumerated(problem, params):
    """Returns log π of every answer, (prompts, answers), from unpadded prompts and with no packing."""
    prompts, every = problem.prompts.table.prompts, tiny.every_answer(3, problem.length)
    return jnp.stack([jax.vmap(problem.distribution(params, prompt).log_prob)(every) for prompt in prompts])


def exact(problem, params):
    """Returns the mean reward, KL and length."""
    log_probs = enumerated(problem, params)
    ratios = log_probs - enumerated(problem, problem.init(KEY))
    outcomes = SCORES - problem.kl * ratios, ratios, LENGTHS
    return jnp.stack([(jnp.exp(log_probs) * outcome).sum(1).mean() for outcome in outcomes])


def moved(problem, size, seed=1):
    random = np.random.default_rng(seed)
    return {name: x + size * random.standard_normal(x.shape, np.float32) for name, x in problem.init(KEY).items()}


def trained(problem, steps, regularizer=None, limit=None):
    return rg.train(rg.auto(problem, regularizer, limit=limit), problem.init(KEY), KEY, steps)


def test_the_reward_and_the_costs_and_their_gradients_are_unbiased_where_drawn_and_elsewhere():
    problem = bigram_problem(kl=BETA, cost=["kl", "length"], samples_per_input=2, temperature=0.7)
    here = moved(problem, 0.5)
    there = optax.tree.add(here, moved(problem, 0.2, seed=2))

    def with_slopes(function, params):
        values, pull = jax.vjp(function, params)
        return jnp.concatenate([values, pull(jnp.array([1.0, 0.7, -0.4]))[0]["table"].ravel()])

    def estimate(key):
        batch = problem.draw(here, (), key, Lanes(2))[0]
        fresh = with_slopes(lambda params: problem.surrogate(params, batch, FRESH).values.sum(0), here)
        return fresh, with_slopes(lambda params: problem.surrogate(params, batch, EXACT).values.sum(0), there)

    right = jax.jit(functools.partial(with_slopes, functools.partial(exact, problem)))
    for found, params in zip(jax.jit(jax.vmap(estimate))(jax.random.split(KEY, 3000)), (here, there), strict=True):
        assert standard_errors(found, right(params)) < 4.5


@pytest.mark.slow
def test_a_flax_model_with_a_cache_plugs_in():
    whole = Attending.Layers(False)
    weights = jax.jit(whole.init)(KEY, jnp.zeros(1, int), None)["params"]
    model = lm.Model(Attending(weights), tiny.tokenizer(3))
    problem = lm.problem(model, PROMPTS, tiny.count_a, length=LENGTH, lora=None, samples_per_input=4, cost="kl")
    params = moved(problem, 0.3)
    drawn = rg.draw(problem, params, KEY, 2)

    def uncached(weights, prompt, answers):
        def logits(tokens):
            return whole.apply({"params": weights}, tokens, jnp.tri(len(tokens))[None])

        return jax.vmap(rg.distributions.Sequences(logits, prompt, LENGTH, tiny.END).log_prob)(answers)

    @jax.jit
    def both(weights):
        return jnp.stack([uncached(weights, *pair) for pair in zip([[1], [2, 2, 1]], drawn.x.tokens, strict=True)])

    tuned = jax.tree.map(np.add, weights, jax.tree.structure(weights).unflatten(jax.tree.leaves(params)))
    np.testing.assert_allclose(drawn.log_prob, both(tuned), atol=1e-4)
    np.testing.assert_allclose(drawn.cost, both(tuned) - both(weights), atol=1e-4)


@pytest.mark.slow
def test_packed_rows_give_the_gradient_of_one_answer_at_a_time(folder, monkeypatch):
    monkeypatch.setattr(likelihood, "_CPU_WIDTH", 6)
    problem = lm.problem(lm.load(folder), PROMPTS, tiny.count_a, length=LENGTH, lora=2)
    monkeypatch.setattr(devices, "available_memory", lambda: 2**10)  # so that each layer is recomputed whole
    tokens = jnp.array([[[1, 0, 0], [2, 2, 1], [0, 0, 0], [1, 2, 0], [2, 0, 0]]] * 2)
    texts = likelihood.Texts(
        problem.prompts.tokens, problem.prompts.mask, tokens, jnp.array([[0] * 5, [2, 3, 1, 3, 0]])
    )

    def packed(params):
        return likelihood.tuned_log_probs(1.0, problem.model.network, params, texts).sum((0, 2)) @ jnp.arange(1.0, 6)

    def alone(params):
        return jax.vmap(problem.distribution(params, "bba").log_prob)(tokens[1, :4]) @ jnp.arange(1.0, 5)

    ours, theirs = (flat(jax.jit(jax.value_and_grad(f))(moved(problem, 0.2))) for f in (packed, alone))
    np.testing.assert_allclose(ours, theirs, atol=1e-3)


def test_a_clip_and_a_divergence_are_for_each_token():
    problem = bigram_problem(samples_per_input=4)
    start, params = problem.init(KEY), moved(problem, 0.5)

    @jax.jit
    def run():
        batch = problem.draw(start, (), KEY, Lanes(2))[0]
        prompts = [problem.distribution(params, prompt) for prompt in ("a", "bbb")]
        new = jnp.stack([jax.vmap(prompt.log_probs)(x) for prompt, x in zip(prompts, batch.texts.tokens, strict=True)])
        return batch, new, problem.surrogate(params, batch, Weighting(local=True, clip=0.2))

    batch, new, terms = jax.device_get(run())
    ratios = np.exp(new - batch.log_probs)
    ppo = np.minimum(ratios * batch.advantages, np.clip(ratios, 0.8, 1.2) * batch.advantages) - batch.advantages
    assert terms.values.sum() == pytest.approx(batch.values.mean() + ppo.sum(2).mean(), abs=1e-5)
    assert terms.divergence.sum() == pytest.approx((ratios - 1 - np.log(ratios)).sum() / batch.texts.lengths.sum())


def test_none_skips_a_function_and_all_none_leaves_an_answer_out():
    seen = []

    async def short(completions, **_):
        return [None if "b" in text else len(text) for text in completions]

    def starts(completions, **_):
        return [None if text.startswith("b") else 10 for text in completions]

    problem = bigram_problem([short, starts], weights=[1, 0.5], callback=lambda **texts: seen.append(texts))
    batch, _, report = jax.device_get(jax.jit(lambda: problem.draw(problem.init(KEY), (), KEY, Lanes(2)))())
    ((texts, scores),) = [(call["completions"], call["scores"]) for call in seen]
    assert scores == [None if text.startswith("b") else 5 + len(text) * ("b" not in text) for text in texts]
    scores = np.array(scores, float).reshape(2, 8)
    others = (np.nansum(scores, 1, keepdims=True) - scores) / (np.isfinite(scores).sum(1, keepdims=True) - 1)
    np.testing.assert_allclose(batch.advantages[..., 0], np.nan_to_num(scores - others), atol=1e-5)
    ids = seen[0]["completion_ids"]
    expected = {"score": np.nanmean(scores), "reward": np.nanmean(scores), "unscored": np.isnan(scores).mean()}
    expected |= {"length": np.mean([*map(len, ids)]), "cut_off": np.mean([0 not in row for row in ids]), "kl": 0}
    expected |= {"tied": np.mean(np.nanstd(scores, 1) == 0), "score/starts": 10}
    assert {name: report.metrics[name] for name in expected} == pytest.approx(expected, abs=1e-5)
    assert 0 < expected["unscored"] < 1


@pytest.mark.slow
def test_a_batch_with_no_scores_moves_nothing_and_a_failure_keeps_the_run():
    results = iter([None, [1.0] * 8, [np.nan] * 8])
    problem = bigram_problem(lambda **_: next(results), kl=None)
    with pytest.raises(rg.TrainingError, match="use None to skip") as caught:
        rg.train(optax.chain(rg.score_function(problem, 1), optax.adam(1.0)), problem.init(KEY), KEY, 5)
    run = caught.value.run
    assert run.history["unscored"].tolist() == [1, 0] and run.history["tied"][1] == 1 and "kl" not in run.history
    assert not flat(run.params).any()


@pytest.mark.slow
def test_sampling_in_parts_gives_the_same_answers(monkeypatch):
    problem = bigram_problem()
    whole = problem.generate(problem.init(KEY), ["a", "bb", "ab"] * 3 + ["b"] * 2, KEY)
    monkeypatch.setattr(devices, "available_memory", lambda: 2**10)
    monkeypatch.setattr(devices, "require_memory", lambda *_: None)
    assert problem.generate(problem.init(KEY), ["a", "bb", "ab"] * 3 + ["b"] * 2, KEY) == whole
    assert len(set(whole)) > 2


def test_the_gradients_memory_does_not_follow_the_batch():
    size, length = 200, 64
    model = lm.Model(Bigram(np.zeros((2, size, size), "f")), tiny.tokenizer(3))
    problem = lm.problem(model, ["a"], tiny.count_a, length=length, lora=None, kl=None)
    params = jax.eval_shape(problem.init, KEY)
    batch = jax.eval_shape(lambda params: problem.draw(params, (), KEY, Lanes(100))[0], params)
    program = jax.jit(lambda *args: rg.extend.gradient(problem, *args)[0]).lower(params, batch).compile()
    assert program.memory_analysis().temp_size_in_bytes < 4 * 100 * 8 * length * size / 10  # a tenth of the logits


def test_held_out_prompts_take_one_call():
    problem = bigram_problem(kl=BETA, samples_per_input=32)
    params, held_out = moved(problem, 0.5), ["b", "ab"]
    found = problem.evaluate(params, held_out * 50, KEY)
    reward, kl, _ = jax.jit(lambda: exact(problem.on(held_out), params))()
    assert abs(found["score"] - (reward + BETA * kl)) < 4 * found["stderr"] < 0.2
    assert found["kl"] == pytest.approx(float(kl), abs=0.06)


@pytest.mark.slow
def test_auto_reaches_the_tilted_reference_and_a_checkpoint_holds_no_frozen_weight(folder, tmp_path):
    # The optimum must be within the model's reach, and it cannot tell "a" from "aa": rotations only weigh tokens.
    problem = lm.problem(lm.load(folder), ["a<end>", "bb<end>"], tiny.count_a, length=2, kl=1.0, lora=3)
    train = functools.partial(rg.train, rg.auto(problem), problem.init(KEY), KEY)
    first, steps = train(5, checkpoint=tmp_path), []
    run = train(1000, checkpoint=tmp_path, callback=lambda step, _: steps.append(step))
    assert steps[0] == 6
    stored = rg.load_run(tmp_path).state.arrays.values()
    assert {array.shape for array in stored}.isdisjoint(w.shape for w in problem.model.network.weights.values())
    assert first.history["kl"][0] == 0 < run.history["kl"][-1]

    chances = jax.jit(lambda params: jnp.exp(enumerated(problem, params)))
    start = np.asarray(chances(problem.init(KEY)))
    tilt = np.exp((tiny.every_answer(3, 2) == 1).sum(1))
    best = start * tilt / (start @ tilt)[:, None]
    before, after = (np.abs(found - best).sum(1) / 2 for found in (start, chances(run.params)))
    assert before.min() > 0.2 and after.max() < 0.02


@pytest.mark.slow
@pytest.mark.parametrize(("cost", "limit"), [("kl", 0.3), ("length", 2.5)])
def test_a_limit_is_met_and_spent(cost, limit):
    problem = bigram_problem(cost=cost)
    run, start = trained(problem, 1500, limit=limit), np.asarray(jax.jit(enumerated)(problem, problem.init(KEY)))
    reward, kl, length = jax.jit(exact)(problem, run.params).tolist()
    assert (kl if cost == "kl" else length) == pytest.approx(limit, abs=0.06)
    if cost == "kl":  # the best score within a budget is that of a tilted reference
        tilted = scipy.special.softmax(start + np.linspace(0, 3, 99)[:, None, None] * SCORES, -1)
        spent = (tilted * (np.log(tilted) - start)).sum(2).mean(1)
        assert reward > np.interp(kl, spent, (tilted @ SCORES).mean(1)) - 0.05
    else:  # the best certain answers, "aaa" to one prompt and "a" to the other, get 2; a mixture gets 2.25
        assert reward > 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["page", "hessian_aided", "reuse on four devices"])
def test_other_methods_reach_the_optimum(name):
    problem, rate = bigram_problem(kl=BETA), optax.cosine_decay_schedule(0.03, 600)
    if name.startswith("reuse"):
        split = rg.shard(problem, jax.make_mesh((4,), ("x",)))
        method = rg.reuse(split, 3, optax.adam(rate), steps=2, minibatches=2, clip=0.2, radius=0.1)
    else:
        method = optax.chain(getattr(rg, name)(problem, 4, 2), optax.adam(rate))
    params = rg.train(method, problem.init(KEY), KEY, 600).params
    best = BETA * scipy.special.logsumexp(jax.jit(enumerated)(problem, problem.init(KEY)) + SCORES / BETA, 1).mean()
    assert jax.jit(exact)(problem, params)[0] > best - 0.03


@pytest.mark.slow
def test_l1_changes_few_weights_and_they_are_saved_small(folder, tmp_path):
    problem = lm.problem(lm.load(folder), PROMPTS, tiny.count_a, length=LENGTH, lora=None, kl=None)
    run = trained(problem, 300, rg.prox.l1(0.15))
    assert np.mean(flat(run.params) != 0) < 0.05 and run.history["score"][-20:].mean() > 2.5
    problem.export(run.params, tmp_path, merge=False)
    assert (tmp_path / "difference.safetensors").stat().st_size < (folder / "model.safetensors").stat().st_size / 3
    np.testing.assert_array_equal(flat(problem.restore(tmp_path)), flat(run.params))


@pytest.mark.slow
def test_parameters_on_four_devices_give_the_run_of_one(tmp_path):
    folder = tiny.write(tmp_path, tiny.config(hidden_size=96, intermediate_size=64))

    def run(mesh):
        problem = lm.problem(lm.load(folder, mesh=mesh), PROMPTS, tiny.count_a, length=LENGTH, kl=None, lora=None)
        method = optax.chain(rg.score_function(problem, 2), optax.sgd(0.003, momentum=0.5))
        return rg.train(method, problem.init(KEY), KEY, 3)

    one, four = run(None), run(jax.make_mesh((4,), ("model",)))
    np.testing.assert_allclose(flat(four.params), flat(one.params), atol=1e-5)
    np.testing.assert_allclose(four.history["reward"], one.history["reward"], atol=1e-4)
    for leaf in (four.params["layers.mlp.up_proj.weight"], four.state[1][0].trace["layers.mlp.up_proj.weight"]):
        assert leaf.addressable_shards[0].data.shape == (2, 16, 96)


@pytest.mark.slow
def test_bfloat16_products_give_nearly_the_same_gradient(folder, monkeypatch):
    def slopes(products):
        monkeypatch.setattr(decoder, "_has_bfloat16", lambda: products)
        problem = lm.problem(lm.load(folder, dtype="bfloat16"), ["bba"], tiny.count_a, length=LENGTH, lora=2)
        answers = jnp.array(EVERY[None, -3:]), jnp.array(LENGTHS[None, -3:])
        texts = likelihood.Texts(problem.prompts.tokens, problem.prompts.mask, *answers)
        total = jax.grad(lambda params: likelihood.tuned_log_probs(1.0, problem.model.network, params, texts).sum())
        return flat(jax.jit(total)(moved(problem, 0.1)))

    widened, half = slopes(False), slopes(True)
    assert 0 < np.linalg.norm(widened - half) < 0.05 * np.linalg.norm(widened)


@pytest.mark.slow
def test_a_sweep_over_the_penalty():
    def method(kl):
        return optax.chain(rg.score_function(bigram_problem(kl=kl), 2), optax.adam(0.05))

    history = rg.sweep(method, bigram_problem().init(KEY), KEY, 200, grid={"kl": [0.1, 3.0]}).runs.history
    loose, tight = history["kl"].reshape(2, -1)[:, -50:].mean(1)
    assert loose > 1 > 0.2 > tight > 0
