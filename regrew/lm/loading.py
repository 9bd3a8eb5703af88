"""Reading a Hugging Face checkpoint."""

from __future__ import annotations

import contextlib
import json
import logging
import math
import os
import pathlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from regrew.core import checks, devices, meshes
from regrew.distributions.sequences import end_tokens
from regrew.lm import architecture
from regrew.lm.architecture import EMBEDDING, HEAD, Architecture
from regrew.lm.decoder import Decoder
from regrew.lm.model import Model, Source
from regrew.lm.network import Weights

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
_FILES = ["model*.safetensors", "*.json", "*.jinja", "*.txt", "tokenizer.model"]


def load(name_or_folder: str | os.PathLike[str], *, dtype: Any = None, mesh: Mesh | None = None) -> Model:
    """Loads a Llama, SmolLM2, Qwen2 or Qwen3 checkpoint and its tokenizer. It reads safetensors, and runs no code.

    Args:
        name_or_folder: A name on the Hugging Face Hub, or a folder.
        dtype: Of the matrices, "bfloat16" or "float32". By default it is bfloat16 if the checkpoint's is, and then
            so are the products, on a device that has them. Sums and activations are always float32.
        mesh: Splits each matrix over these devices, for a model that one cannot hold.

    Returns:
        A `Model`, for `rg.lm.problem`.

    >>> import regrew as rg
    >>> model = rg.lm.load("HuggingFaceTB/SmolLM2-135M-Instruct")  # doctest: +SKIP
    """
    transformers = _transformers()
    if dtype is not None:
        checks.one_of("dtype", dtype := jnp.dtype(dtype).name, ("bfloat16", "float32"))
    if mesh is not None and not isinstance(mesh, Mesh):
        raise TypeError(f'mesh must be a Mesh, such as jax.make_mesh((jax.device_count(),), ("model",)); got {mesh!r}')
    name, folder = _located(name_or_folder)
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    sizes = Architecture.of(config)
    mesh = None if mesh is None else meshes.automatic(mesh)
    network = Decoder.of(_weights(folder, config, dtype, mesh), sizes, mesh)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    generation = _json(path) if (path := folder / "generation_config.json").exists() else {}
    ends = tokenizer.eos_token_id, generation.get("eos_token_id", config.eos_token_id)
    end = [token for token in dict.fromkeys(sum(map(end_tokens, ends), ())) if token < config.vocab_size]
    source = Source(name, folder, config, generation)
    return Model(network, tokenizer, end=end, context=config.max_position_embeddings, source=source)


def _transformers() -> Any:
    """Imports it without its notice that models need PyTorch, which is not true of these."""
    logger = logging.getLogger("transformers")
    logger.addFilter(relevant := lambda record: "PyTorch was not found" not in record.getMessage())
    try:
        return checks.optional("transformers", "lm")
    finally:
        logger.removeFilter(relevant)


def _located(name_or_folder: str | os.PathLike[str]) -> tuple[str, pathlib.Path]:
    """Returns a name that finds the checkpoint again, and its folder. The architecture is checked before a download."""
    folder, name = pathlib.Path(name_or_folder).expanduser(), os.fspath(name_or_folder)
    if folder.is_dir():
        if not (folder / "config.json").exists():
            raise FileNotFoundError(
                f"{folder} has no config.json. If it holds adapters, read them with problem.restore"
            )
        _require_family(name, folder / "config.json")
        return str(folder.resolve()), folder.resolve()
    if not isinstance(name_or_folder, str) or name.startswith((".", "/", "~")):
        raise FileNotFoundError(f"there is no folder {name}")
    hub = checks.optional("huggingface_hub", "lm")
    _require_family(name, pathlib.Path(hub.hf_hub_download(name, "config.json")))
    return name, pathlib.Path(hub.snapshot_download(name, allow_patterns=_FILES))


def _require_family(name: str, config: pathlib.Path) -> None:
    settings = _json(config)
    kind, classes = settings.get("model_type"), settings.get("architectures") or []
    if kind not in architecture.FAMILIES or not all(each.endswith("ForCausalLM") for each in classes):
        raise ValueError(
            f"{name} has the architecture {kind!r} ({', '.join(classes) or 'no class'}), and rg.lm.load reads causal "
            f"models of the types {', '.join(architecture.FAMILIES)}. Give any other model to rg.lm.Model"
        )


def _weights(folder: pathlib.Path, config: Any, dtype: str | None, mesh: Mesh | None) -> Weights:
    """Reads one stack at a time. Sets `tie_word_embeddings` to False if the checkpoint has a head of its own."""
    with contextlib.ExitStack() as stack:
        safetensors = checks.optional("safetensors", "lm")
        opened = [stack.enter_context(safetensors.safe_open(path, "numpy")) for path in _files(folder)]
        files = {name: file for file in opened for name in file.keys() if "rotary_emb" not in name}  # noqa: SIM118

        def read(name: str) -> np.ndarray:
            return files[name].get_tensor(name)

        embedding = f"model.{EMBEDDING}"
        if config.tie_word_embeddings and {HEAD, embedding} <= files.keys():
            config.tie_word_embeddings = np.array_equal(read(HEAD), read(embedding))
            files = {name: file for name, file in files.items() if name != HEAD or not config.tie_word_embeddings}
        shapes, layers = architecture.shapes(config), config.num_hidden_layers
        _require_shapes(folder, {name: tuple(file.get_slice(name).get_shape()) for name, file in files.items()}, config)
        half = dtype == "bfloat16" if dtype else files[embedding].get_slice(embedding).get_dtype() == "BF16"
        size = (2 if half else 4) * sum(map(math.prod, shapes.values())) // (1 if mesh is None else mesh.size)
        devices.require_memory("this model", size, "mesh= to split it, or dtype='bfloat16'")

        def placed(name: str) -> jax.Array:
            kind = jnp.bfloat16 if half and architecture.is_matrix(name) else np.float32
            array = np.stack([read(each).astype(kind, copy=False) for each in architecture.stored_names(name, layers)])
            array = array.reshape(shapes[name]).view(np.uint16 if kind is jnp.bfloat16 else np.float32)
            return jax.device_put(array, None if mesh is None else _sharding(name, array.shape, mesh))

        return {name: placed(name) for name in shapes}


def _files(folder: pathlib.Path) -> list[pathlib.Path]:
    if (folder / WEIGHTS).exists():
        return [folder / WEIGHTS]
    if not (folder / INDEX).exists():
        raise FileNotFoundError(f"{folder} has neither {WEIGHTS} nor {INDEX}; rg.lm reads weights only as safetensors")
    return [folder / name for name in sorted(set(_json(folder / INDEX)["weight_map"].values()))]


def _require_shapes(folder: pathlib.Path, found: dict[str, tuple[int, ...]], config: Any) -> None:
    expected = {
        each: shape[name.startswith(architecture.LAYERS) :]
        for name, shape in architecture.shapes(config).items()
        for each in architecture.stored_names(name, config.num_hidden_layers)
    }
    for name in sorted(expected.keys() | found.keys()):
        if found.get(name) != expected.get(name):
            raise ValueError(
                f"the weights in {folder} do not fit its config.json: {name} is {found.get(name, 'absent')}, "
                f"and should be {expected.get(name, 'absent')}"
            )


def _sharding(name: str, shape: tuple[int, ...], mesh: Mesh) -> NamedSharding:
    """Splits a block's first products by outputs and its last by inputs, so that devices exchange one sum a block."""
    axes: list[Any] = [None] * len(shape)
    if architecture.is_matrix(name):
        preferred = (-1, -2) if name.endswith(("o_proj.weight", "down_proj.weight")) else (-2, -1)
        for axis in [axis for axis in preferred if shape[axis] % mesh.size == 0][:1]:
            axes[axis] = mesh.axis_names
    return NamedSharding(mesh, PartitionSpec(*axes))


def _json(path: pathlib.Path) -> dict[str, Any]:
    return json.loads(path.read_text(encoding="utf-8"))
