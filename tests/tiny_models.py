"""Tiny random checkpoints, with a tokenizer of one token for each letter. Nothing is downloaded."""

import itertools
import json

import numpy as np
import safetensors.numpy
import tokenizers
import transformers

from regrew.lm import architecture

END = 0
TEMPLATE = "{% for m in messages %}a{{ m.content }}{% endfor %}{% if add_generation_prompt %}b{% endif %}"


def tokenizer(size):
    vocabulary = {"<end>": END} | {chr(ord("a") + place): place + 1 for place in range(size - 1)}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    core.decoder = tokenizers.decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", chat_template=TEMPLATE)


def config(family="llama", size=3, **options):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"num_hidden_layers": 2, "max_position_embeddings": 64, "bos_token_id": None, "eos_token_id": END}
    return transformers.AutoConfig.for_model(family, vocab_size=size, **sizes | options)


def write(folder, settings=None):
    """Writes a checkpoint without PyTorch."""
    settings, random, tensors = settings or config(), np.random.default_rng(0), {}
    for name, shape in architecture.shapes(settings).items():
        array = random.normal(size=shape) * shape[-1] ** -0.5 + ("norm" in name)
        names = architecture.stored_names(name, settings.num_hidden_layers)
        tensors |= zip(names, np.float32(array if name.startswith("layers") else [array]), strict=True)
    settings.save_pretrained(folder)
    tokenizer(settings.vocab_size).save_pretrained(folder)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return folder


def edit(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


def every_answer(size, length):
    """Returns all answers, padded with the end token."""
    rows = itertools.product(range(size), repeat=length)
    return np.array([row for row in rows if END not in row or not any(row[row.index(END) :])])


def count_a(completions, **_):
    return [text.count("a") for text in completions]
