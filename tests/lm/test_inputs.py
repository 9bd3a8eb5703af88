"""Checkpoints, prompts and scores in the forms that users have them, and those that are refused."""

import shutil

import jax
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import tiny_models as tiny
from cases import KEY, flat

import regrew as rg
from regrew.lm.prompts import Table
from regrew.lm.scoring import Scorer, _Call

CHAT = [{"role": "user", "content": "bb"}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return rg.lm.load(tiny.write(tmp_path_factory.mktemp("tiny")))


@pytest.fixture
def folder(model, tmp_path):
    return shutil.copytree(model.source.folder, tmp_path / "copy")


def problem(model, prompts=("a",), score=tiny.count_a, **options):
    return rg.lm.problem(model, prompts, score, **{"length": 3, "lora": 2} | options)


def scored(function, rows, ids):
    """Runs the host's side of scoring, with one answer to each row."""
    return _Call(Scorer.of(function, None, None, tiny.tokenizer(3)), Table(rows))._scores(list(range(len(ids))), ids)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "'gpt2'.*GPT2LMHeadModel"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "rope_type='dynamic'"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantized"),
        ({"intermediate_size": 32}, r"down_proj.weight is \(16, 24\), and should be \(16, 32\)"),
    ],
)
def test_another_architecture_is_refused_by_name(folder, changes, message):
    with pytest.raises(ValueError, match=message):
        rg.lm.load(tiny.edit(folder, **changes))


def test_only_safetensors_are_read_and_no_code_is_run(folder):
    (folder / "custom.py").write_text("raise SystemExit('the code was run')")
    tiny.edit(folder, auto_map={"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"})
    assert rg.lm.load(folder).context == 64
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="only as safetensors"):
        rg.lm.load(folder)
    with pytest.raises(FileNotFoundError, match="no folder"):
        rg.lm.load(folder / "absent")


def test_every_end_token_of_a_checkpoint_counts(folder):
    (folder / "generation_config.json").write_text('{"eos_token_id": [2, 0]}')
    assert rg.lm.load(folder).end == (0, 2)


def test_prompts_in_every_form(model):
    rows = [{"prompt": "a", "answer": 1}, {"prompt": CHAT, "answer": 2}]
    columns = {"prompt": ["a", CHAT], "answer": [1, 2]}
    for form in (rows, columns, pd.DataFrame(columns, index=[7, 3])):
        prompts = problem(model, form).prompts
        assert prompts.tokens.tolist() == [[0, 0, 0, 1], [1, 2, 2, 2]]  # the template puts "a" and "b" around a chat
        assert prompts.mask.sum(1).tolist() == [1, 4] and prompts.table.columns == {"answer": [1, 2]}
    assert problem(model, pd.Series(["ab", "b"])).prompts.tokens.tolist() == [[1, 2], [0, 2]]


def test_a_score_gets_what_trl_gives():
    def score(**given):
        assert given == {
            "prompts": ["a", CHAT],
            "completions": ["ab", [{"role": "assistant", "content": "b"}]],
            "completion_ids": [[1, 2], [2, 0]],
            "answer": [{"x": 1}, None],
        }
        given["prompts"][1].append("a function may change its arguments")
        return [True, np.float32(0.5)]

    rows = [{"prompt": "a", "answer": {"x": 1}}, {"prompt": CHAT}]
    assert scored([score, score], rows, [[1, 2], [2, 0]]).tolist() == [[1, 1], [0.5, 0.5]]


@pytest.mark.parametrize("result", [1.0, [1.0], ["1", "2"], [[1, 2], [3, 4]], [1, np.inf], "ab"], ids=str)
def test_a_bad_score_is_named(result):
    def checker(**_):
        return result

    with pytest.raises((TypeError, ValueError), match="score checker"):
        scored(checker, ["a", "b"], [[1], [2]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompts": ["a", "b" * 62]}, "prompt 1 has 62 tokens.*context of 64"),
        ({"prompts": ["a", ""]}, "prompt 1 has no tokens"),
        ({"prompts": []}, "empty"),
        ({"prompts": "ab"}, "list of strings"),
        ({"prompts": ["a", None]}, "prompt 1 must be a string"),
        ({"prompts": [{"question": "a"}]}, 'column "prompt"'),
        ({"prompts": [{"prompt": "a", "completions": 1}]}, "'completions'"),
        ({"score": "length"}, "score must be a function"),
        ({"weights": [1, 2]}, "weights must be 1"),
        ({"kl": -1}, "kl"),
        ({"lora": 0}, "lora"),
        ({"temperature": 0}, "temperature"),
        ({"cost": "tokens"}, "cost"),
        ({"cost": "kl", "kl": None}, "kl=0.0"),
    ],
)
def test_a_bad_argument_is_named(model, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        problem(model, **options)


def test_an_export_reads_back_and_overwrites_nothing_else(model, tmp_path):
    task, random = problem(model), np.random.default_rng(0)
    params = {name: random.standard_normal(x.shape, np.float32) for name, x in jax.eval_shape(task.init, KEY).items()}
    task.export(params, tmp_path / "adapter", merge=False)
    np.testing.assert_array_equal(flat(task.restore(tmp_path / "adapter")), flat(params))
    with pytest.raises(ValueError, match="another rank"):
        problem(model, lora=1).restore(tmp_path / "adapter")
    with pytest.raises(ValueError, match="lora=1"):
        problem(model, lora=1).export(params, tmp_path / "other")
    for taken in (tmp_path / "adapter", model.source.folder):
        with pytest.raises(FileExistsError, match="another folder"):
            task.export(params, taken)

    task.export(params, tmp_path / "merged")
    frozen = safetensors.numpy.load_file(model.source.folder / "model.safetensors")["model.layers.1.mlp.up_proj.weight"]
    added = params["layers.mlp.up_proj.lora_B.weight"][1] @ params["layers.mlp.up_proj.lora_A.weight"][1]
    merged = rg.lm.load(tmp_path / "merged").network.weights["layers.mlp.up_proj.weight"][1]
    np.testing.assert_allclose(merged, frozen + added, atol=1e-5)
