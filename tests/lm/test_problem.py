"""The problem on a vocabulary small enough to enumerate."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import tiny_models as tiny
from cases import KEY, flat

import regrew as rg
from regrew import lm
from regrew.auto.language import on_answers
from regrew.core import devices
from regrew.distributions import CausalModel
from regrew.estimators.base import gradient
from regrew.lm import likelihood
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
    model = jax.device_put(model)
    return lm.problem(model, ["a", "bbb"], score, **{"length": LENGTH, "lora": None} | options)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("tiny"))


def enumerated(problem, params):
    """Returns log π of every answer, (prompts, answers), from unpadded prompts and with no packing."""
    prompts = problem.prompts.table.prompts
    return jnp.stack([jax.vmap(problem.distribution(params, prompt).log_prob)(EVERY) for prompt in prompts])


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
    return rg.train(on_answers(problem, regularizer, limit, 4)[0], problem.init(KEY), KEY, steps)


@pytest.mark.parametrize("weighting", [FRESH, EXACT], ids=["where drawn", "elsewhere"])
def test_the_reward_and_the_costs_and_their_gradients_are_unbiased(weighting):
    problem = bigram_problem(kl=BETA, cost=["kl", "length"], samples_per_input=2, temperature=0.7)
    drawn_at = moved(problem, 0.5)
    params = drawn_at if weighting.fresh else optax.tree.add(drawn_at, moved(problem, 0.2, seed=2))

    def both(function):
        return jnp.concatenate([function(params), jax.jacrev(function)(params)["table"].ravel()])

    def estimate(key):
        batch = problem.draw(drawn_at, (), key, Lanes(2))[0]
        return both(lambda params: problem.surrogate(params, batch, weighting).values.sum(0))

    found = np.asarray(jax.jit(jax.vmap(estimate))(jax.random.split(KEY, 3000)))
    error = np.abs(found.mean(0) - jax.jit(lambda: both(functools.partial(exact, problem)))())
    assert (error <= 4.5 * found.std(0) / len(found) ** 0.5 + 1e-6).all()


def test_packed_rows_give_the_gradient_of_one_answer_at_a_time(folder, monkeypatch):
    monkeypatch.setattr(likelihood, "_CPU_WIDTH", 6)
    monkeypatch.setattr(devices, "available_memory", lambda: 2**10)  # so that each layer is recomputed whole
    problem = lm.problem(lm.load(folder), PROMPTS, tiny.count_a, length=LENGTH, lora=2)
    tokens = jnp.array([[[1, 0, 0], [2, 2, 1], [0, 0, 0], [1, 2, 0], [2, 0, 0]]] * 2)
    texts = likelihood.Texts(problem.prompts.tokens, problem.prompts.mask, tokens, jnp.array([[0] * 5, [2, 3, 1, 3, 0]]))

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


def test_a_batch_with_no_scores_moves_nothing_and_a_failure_keeps_the_run():
    results = iter([None, [1.0] * 8, [np.nan] * 8])
    problem = bigram_problem(lambda **_: next(results), kl=None)
    with pytest.raises(rg.TrainingError, match="use None to skip") as caught:
        rg.train(optax.chain(rg.score_function(problem, 1), optax.adam(1.0)), problem.init(KEY), KEY, 5)
    run = caught.value.run
    assert run.history["unscored"].tolist() == [1, 0] and run.history["tied"][1] == 1 and "kl" not in run.history
    assert not flat(run.params).any()


def test_sampling_in_parts_gives_the_same_answers(monkeypatch):
    problem = bigram_problem()
    whole = problem.generate(problem.init(KEY), ["a", "bb", "ab"] * 3 + ["b"] * 2, KEY)
    monkeypatch.setattr(devices, "available_memory", lambda: 2**10)
    monkeypatch.setattr(devices, "require_memory", lambda *_: None)
    assert problem.generate(problem.init(KEY), ["a", "bb", "ab"] * 3 + ["b"] * 2, KEY) == whole
    assert len(set(whole)) > 2


def test_held_out_prompts_take_one_call():
    problem = bigram_problem(kl=BETA, samples_per_input=32)
    params, held_out = moved(problem, 0.5), ["b", "ab"]
    found = problem.evaluate(params, held_out * 50, KEY)
    reward, kl, _ = jax.jit(lambda: exact(problem.on(held_out), params))()
    assert abs(found["score"] - (reward + BETA * kl)) < 4 * found["stderr"] < 0.2
    assert found["kl"] == pytest.approx(kl, abs=0.06)


@pytest.mark.slow
@pytest.mark.parametrize("lora", [4, None])
def test_auto_reaches_the_tilted_reference(folder, lora):
    problem = lm.problem(lm.load(folder), PROMPTS, tiny.count_a, length=LENGTH, kl=BETA, lora=lora)
    chances = jax.jit(lambda params: jnp.exp(enumerated(problem, params)))
    best = chances(problem.init(KEY)) * np.exp(SCORES / BETA)
    distance = np.abs(chances(trained(problem, 600).params) - best / best.sum(1, keepdims=True)).sum(1) / 2
    assert distance.max() < 0.02


@pytest.mark.slow
@pytest.mark.parametrize(("cost", "limit"), [("kl", 0.3), ("length", 2.5)])
def test_a_limit_is_met_and_spent(cost, limit):
    problem = bigram_problem(cost=cost)
    found = jax.jit(functools.partial(exact, problem))(trained(problem, 2000, limit=limit).params)
    assert found[1 if cost == "kl" else 2] == pytest.approx(limit, abs=0.06)
    if cost == "kl":  # the best score within a budget is that of a tilted reference
        tilted = jax.nn.softmax(enumerated(problem, problem.init(KEY)) + np.linspace(0, 3, 99)[:, None, None] * SCORES)
        spent = (tilted * (np.log(tilted) - enumerated(problem, problem.init(KEY)))).sum(2).mean(1)
        assert found[0] > np.interp(found[1], spent, (tilted @ SCORES).mean(1)) - 0.05


@pytest.mark.slow
@pytest.mark.parametrize("name", ["page", "hessian_aided", "reuse", "sharded"])
def test_other_methods_reach_the_optimum(name):
    problem, rate = bigram_problem(kl=BETA), optax.cosine_decay_schedule(0.03, 600)
    if name == "reuse":
        method = rg.reuse(problem, 4, optax.adam(rate), steps=2, minibatches=2, clip=0.2, radius=0.1)
    elif name == "sharded":
        method = optax.chain(rg.score_function(rg.shard(problem, jax.make_mesh((4,), ("x",))), 3), optax.adam(rate))
    else:
        method = optax.chain(getattr(rg, name)(problem, 4, 2), optax.adam(rate))
    params = rg.train(method, problem.init(KEY), KEY, 600).params
    best = BETA * jax.nn.logsumexp(enumerated(problem, problem.init(KEY)) + SCORES / BETA, 1).mean()
    assert jax.jit(functools.partial(exact, problem))(params)[0] > best - 0.03


@pytest.mark.slow
def test_l1_changes_few_weights_and_they_are_saved_small(folder, tmp_path):
    problem = lm.problem(lm.load(folder), PROMPTS, tiny.count_a, length=LENGTH, lora=None)
    run = trained(problem, 300, rg.prox.l1(0.15))
    assert np.mean(flat(run.params) != 0) < 0.05 and run.history["score"][-20:].mean() > 2.5
    problem.export(run.params, tmp_path, merge=False)
    assert (tmp_path / "difference.safetensors").stat().st_size < (folder / "model.safetensors").stat().st_size / 3
    np.testing.assert_array_equal(flat(problem.restore(tmp_path)), flat(run.params))


@pytest.mark.slow
@pytest.mark.parametrize("lora", [2, None])
def test_weights_on_four_devices_give_the_run_of_one(folder, lora):
    def run(mesh):
        problem = lm.problem(lm.load(folder, mesh=mesh), PROMPTS, tiny.count_a, length=LENGTH, kl=BETA, lora=lora)
        method = optax.chain(rg.score_function(problem, 2), optax.sgd(0.02, momentum=0.5))
        return rg.train(method, problem.init(KEY), KEY, 3)

    one, four = run(None), run(jax.make_mesh((4,), ("model",)))
    np.testing.assert_allclose(flat(four.params), flat(one.params), atol=1e-5)
    np.testing.assert_allclose(four.history["reward"], one.history["reward"], atol=1e-4)
    if lora is None:
        for leaf in (four.params["layers.mlp.up_proj.weight"], four.state[1][0].trace["layers.mlp.up_proj.weight"]):
            assert leaf.addressable_shards[0].data.shape == (2, 6, 16)


@pytest.mark.slow
def test_a_checkpoint_resumes_and_holds_no_frozen_weight(folder, tmp_path):
    problem = lm.problem(lm.load(folder, dtype="bfloat16"), PROMPTS, tiny.count_a, length=LENGTH, kl=BETA, lora=1)
    train = functools.partial(rg.train, on_answers(problem, None, None, 2)[0], problem.init(KEY), KEY)
    train(2, checkpoint=tmp_path)
    np.testing.assert_array_equal(flat(train(4, checkpoint=tmp_path).params), flat(train(4).params))
    stored = rg.load_run(tmp_path).state.arrays.values()
    assert {array.shape for array in stored}.isdisjoint(w.shape for w in problem.model.network.weights.values())


@pytest.mark.slow
def test_bfloat16_products_give_nearly_the_same_gradient(folder):
    whole, half = (
        lm.problem(lm.load(folder, dtype=dtype), PROMPTS, tiny.count_a, length=LENGTH, lora=2, kl=None)
        for dtype in ("float32", "bfloat16")
    )
    params = moved(whole, 0.1)
    batch = jax.jit(lambda: whole.draw(params, (), KEY, Lanes(2))[0])()
    first, second = (flat(jax.jit(lambda p: gradient(p, params, batch)[0])(problem)) for problem in (whole, half))
    assert 0 < np.linalg.norm(first - second) < 0.05 * np.linalg.norm(first)


@pytest.mark.slow
def test_a_sweep_over_the_penalty():
    problem = bigram_problem()

    def method(kl):
        return optax.chain(rg.score_function(dataclasses.replace(problem, kl=kl), 2), optax.adam(0.05))

    history = rg.sweep(method, problem.init(KEY), KEY, 200, grid={"kl": [0.1, 3.0]}).runs.history
    loose, tight = history["kl"].reshape(2, -1)[:, -50:].mean(1)
    assert loose > 1 > 0.2 > tight > 0
