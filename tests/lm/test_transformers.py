"""Log-probabilities and gradients beside `transformers` and PEFT, which need PyTorch."""

import jax
import numpy as np
import pytest
import tiny_models as tiny
from cases import KEY

import regrew as rg
from regrew import lm
from regrew.lm import exporting, likelihood

pytestmark = pytest.mark.slow
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
FAMILIES = {
    "llama3": ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 100.0} | LLAMA3, "head_dim": 16}),
    "biased": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "rope_parameters": {"rope_type": "linear", "factor": 2.0}},
    ),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 8}),
}


def torch_model(folder):
    import torch
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def written_by_transformers(folder, name):
    import torch
    import transformers

    torch.manual_seed(0)
    family, options = FAMILIES[name]
    peer = transformers.AutoModelForCausalLM.from_config(tiny.config(family, 12, **options))
    for parameter in peer.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    peer.save_pretrained(folder, max_shard_size="8KB")
    tiny.tokenizer(12).save_pretrained(folder)
    assert len(list(folder.glob("*.safetensors"))) > 1
    return peer.eval()


def theirs(peer, problem, x):
    """Each answer's log-probability, alone after its unpadded prompt."""
    import torch

    found = []
    for row, tokens, length in zip(x.row.ravel(), x.tokens.reshape(x.row.size, -1), x.length.ravel(), strict=True):
        prompt, answer = problem.prompts.tokens[row][problem.prompts.mask[row]].tolist(), tokens[:length].tolist()
        logits = peer(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1] / problem.temperature
        found.append(logits.log_softmax(-1)[range(len(answer)), answer].sum())
    return torch.stack(found).reshape(x.row.shape)


def moved(problem, size):
    params = problem.init(KEY)
    random = np.random.default_rng(1)
    return {name: leaf + size * random.standard_normal(leaf.shape, np.float32) for name, leaf in params.items()}


def assert_agrees(peer, problem, drawn):
    np.testing.assert_allclose(drawn.log_prob, theirs(peer, problem, drawn.x).detach(), atol=1e-3)


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_agrees_through_the_cache_and_after_export(name, tmp_path, monkeypatch):
    peer, lora = written_by_transformers(tmp_path / "base", name), None if name in ("biased", "qwen2") else 2
    options = {"samples_per_input": 3, "length": 6, "temperature": 0.8, "lora": lora, "cost": "kl"}
    problem = lm.problem(lm.load(tmp_path / "base"), ["a", "bcdefghijk", "kcab"], tiny.count_a, **options)
    params = moved(problem, 0.1)
    drawn = rg.draw(problem, params, KEY, 3)
    # The reference is read in packed rows, and the sampler through its cache.
    np.testing.assert_allclose(drawn.log_prob - drawn.cost, theirs(peer, problem, drawn.x).detach(), atol=1e-3)
    assert np.abs(drawn.cost).max() > 0.1
    monkeypatch.setattr(exporting, "_SHARD_BYTES", 8000)
    problem.export(params, tmp_path / "merged")
    assert_agrees(torch_model(tmp_path / "merged"), problem, drawn)


def test_an_adapter_and_its_gradient_agree_with_peft(tmp_path, monkeypatch):
    import datasets
    import peft

    monkeypatch.setattr(likelihood, "_CPU_WIDTH", 12)  # several rows for each prompt
    written_by_transformers(tmp_path / "base", "qwen3")
    prompts = datasets.Dataset.from_dict({"prompt": ["a", "bcdefgh"], "level": [1, 2]})
    problem = lm.problem(lm.load(tmp_path / "base"), prompts, tiny.count_a, length=6, lora=2, kl=0.3)
    assert problem.prompts.table.columns == {"level": [1, 2]}
    params = moved(problem, 0.1)
    problem.export(params, tmp_path / "adapter", merge=False)
    peer = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", is_trainable=True)
    drawn = rg.draw(problem, params, KEY, 2)
    assert_agrees(peer, problem, drawn)
    assert_agrees(torch_model(tmp_path / "adapter"), problem, drawn)

    advantages = np.array(drawn.reward - drawn.reward.mean(1, keepdims=True)) * 8 / 7
    theirs(peer, problem, drawn.x).backward(peer.lm_head.weight.new_tensor(-advantages / 16))
    slopes = {name.replace(".default", ""): p.grad for name, p in peer.named_parameters() if p.requires_grad}
    method = rg.score_function(problem, 2)
    ours, _ = method.update(None, method.init(params), params, key=KEY)
    for name, leaf in ours.items():
        layers = [slopes["base_model.model.model." + name.replace("layers", f"layers.{i}")] for i in range(2)]
        np.testing.assert_allclose(leaf, np.stack(layers), atol=1e-4)
        assert np.abs(leaf).max() > 1e-3


def test_smollm2_agrees_in_float32_and_nearly_in_bfloat16(tmp_path):
    chats = [[{"role": "user", "content": "What is 2 + 3?"}], "The capital of France is"]
    options = {"samples_per_input": 2, "length": 4, "cost": "kl"}
    problem = lm.problem(lm.load(SMOL, dtype="float32"), chats, lambda prompts, **_: [0] * len(prompts), **options)
    params = moved(problem, 3e-3)
    drawn = jax.device_get(rg.draw(problem, params, KEY, 2))
    frozen = theirs(torch_model(SMOL), problem, drawn.x).detach()
    np.testing.assert_allclose(drawn.log_prob - drawn.cost, frozen, atol=1e-3)
    problem.export(params, tmp_path)
    assert_agrees(torch_model(tmp_path), problem, drawn)

    half = lm.problem(lm.load(SMOL), chats, tiny.count_a, **options)
    found = jax.jit(lambda half, params: half.distribution(params, chats[1]).log_prob(drawn.x.tokens[1, 0]))
    assert abs(found(half, params) - drawn.log_prob[1, 0]) < 0.2
