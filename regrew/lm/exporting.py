"""Writing a tuned model: merged, as a PEFT adapter, or as the weights that changed; and reading the last two back."""

import copy
import json
import os
import pathlib
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from regrew.core import checks
from regrew.core.arrays import on_host
from regrew.lm.architecture import stored_names
from regrew.lm.decoder import Decoder
from regrew.lm.loading import INDEX, WEIGHTS
from regrew.lm.model import Model, Source
from regrew.lm.network import Weights

_ADAPTER, _ADAPTER_CONFIG, _DIFFERENCE = "adapter_model.safetensors", "adapter_config.json", "difference.safetensors"
_PEFT = "base_model.model."
_SHARD_BYTES = 2**32
Folder = str | os.PathLike[str]


def write_merged(model: Model, params: Weights, folder: Folder, dtype: Any) -> None:
    """Writes a checkpoint, holding one shard of it at a time."""
    (network, source), dtype = _loaded(model), jnp.dtype(dtype)
    checks.one_of("dtype", dtype.name, ("bfloat16", "float32"))
    shards, size = [[]], 0
    for name, weight in network.weights.items():
        if shards[-1] and size + weight.size * dtype.itemsize > _SHARD_BYTES:
            shards, size = [*shards, []], 0
        shards[-1].append(name)
        size += weight.size * dtype.itemsize
    count = len(shards)
    files = [WEIGHTS] if count == 1 else [f"model-{i + 1:05}-of-{count:05}.safetensors" for i in range(count)]
    folder, places = _claimed(model, folder, files if count == 1 else [*files, INDEX]), {}
    for file, names in zip(files, shards, strict=True):
        tensors = _unstacked(network, ((name, network.tuned(params).merged(name).astype(dtype)) for name in names))
        _write(folder / file, tensors)
        places |= dict.fromkeys(tensors, file)
    if count > 1:
        total = sum(weight.size for weight in network.weights.values()) * dtype.itemsize
        _write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": places})
    config = copy.deepcopy(source.config)
    config.dtype = dtype.name
    config.save_pretrained(folder)
    _write_json(folder / "generation_config.json", source.generation | {"eos_token_id": list(model.end) or None})
    model.tokenizer.save_pretrained(folder)


def write_adapter(model: Model, params: Weights, folder: Folder, rank: int) -> None:
    network, source = _loaded(model)
    folder = _claimed(model, folder, [_ADAPTER, _ADAPTER_CONFIG])
    _write(folder / _ADAPTER, {_PEFT + name: array for name, array in _unstacked(network, params.items()).items()})
    settings = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": source.name}
    modules = sorted({name.split(".")[-3] for name in params})
    _write_json(folder / _ADAPTER_CONFIG, settings | {"r": rank, "lora_alpha": rank, "target_modules": modules})
    model.tokenizer.save_pretrained(folder)


def write_difference(model: Model, params: Weights, folder: Folder) -> None:
    """Writes the flat indices and the values of each array's nonzero entries, or all of it if that is smaller."""
    folder, tensors = _claimed(model, folder, [_DIFFERENCE]), {}
    for name, difference in params.items():
        difference = on_host(difference)
        indices = np.flatnonzero(difference).astype(np.uint32 if difference.size < 2**32 else np.uint64)
        sparse = {f"{name}.indices": indices, f"{name}.values": difference.ravel()[indices]}
        tensors |= sparse if 2 * len(indices) < difference.size else {name: difference}
    _write(folder / _DIFFERENCE, tensors, shapes=json.dumps({name: array.shape for name, array in params.items()}))


def read_adapter(model: Model, like: Weights, folder: Folder) -> Weights:
    folder, layers = pathlib.Path(folder).expanduser(), _loaded(model)[0].architecture.layers
    tensors, _ = _read(folder / _ADAPTER)
    names = {name: [_PEFT + each for each in stored_names(name, layers)] for name in like}
    settings = json.loads((folder / _ADAPTER_CONFIG).read_text(encoding="utf-8"))
    plain = settings["lora_alpha"] == settings["r"] and not (
        settings.get("use_rslora") or settings.get("alpha_pattern")
    )
    if not plain or tensors.keys() != {each for stack in names.values() for each in stack}:
        raise ValueError(f"{folder} must hold adapters on all of this model's linear layers, with lora_alpha = r")
    found = {name: np.stack([tensors[each] for each in stack]) for name, stack in names.items()}
    _require_shapes(folder, {name: array.shape for name, array in found.items()}, like)
    return {name: jnp.asarray(array, jnp.float32) for name, array in found.items()}


def read_difference(like: Weights, folder: Folder) -> Weights:
    tensors, metadata = _read(pathlib.Path(folder).expanduser() / _DIFFERENCE)
    _require_shapes(folder, {name: tuple(shape) for name, shape in json.loads(metadata["shapes"]).items()}, like)

    def dense(name: str) -> np.ndarray:
        array = np.zeros(like[name].shape, like[name].dtype)
        array.flat[tensors[f"{name}.indices"]] = tensors[f"{name}.values"]
        return array

    return {
        name: jax.device_put(tensors[name] if name in tensors else dense(name), like[name].sharding) for name in like
    }


def _loaded(model: Model) -> tuple[Decoder, Source]:
    if model.source is None or not isinstance(model.network, Decoder):
        raise ValueError("only a model from rg.lm.load has a form that transformers reads; pass merge=False")
    return model.network, model.source


def _claimed(model: Model, folder: Folder, files: list[str]) -> pathlib.Path:
    """Makes the folder. Weights that an export would leave beside its own could be loaded in their place."""
    folder = pathlib.Path(folder).expanduser()
    if model.source is not None and folder.resolve() == model.source.folder.resolve():
        raise FileExistsError(f"{folder} holds the frozen model itself; export to another folder")
    present = {path.name for pattern in ("*.safetensors", INDEX, _ADAPTER_CONFIG) for path in folder.glob(pattern)}
    if others := sorted(present - set(files)):
        raise FileExistsError(f"{folder} holds weights of another kind ({others[0]}); export to another folder")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _unstacked(network: Decoder, weights: Iterable[tuple[str, Any]]) -> dict[str, np.ndarray]:
    tensors = {}
    for name, weight in weights:
        names = stored_names(name, network.architecture.layers)
        tensors |= dict(zip(names, on_host(weight) if name.startswith("layers.") else [on_host(weight)], strict=True))
    return tensors


def _require_shapes(folder: Folder, shapes: dict[str, tuple[int, ...]], like: Weights) -> None:
    if shapes != {name: array.shape for name, array in like.items()}:
        raise ValueError(f"the parameters in {folder} belong to another model, or to adapters of another rank")


def _write(path: pathlib.Path, tensors: dict[str, np.ndarray], **metadata: str) -> None:
    tensors = {name: np.ascontiguousarray(array) for name, array in tensors.items()}
    checks.optional("safetensors.numpy", "lm").save_file(tensors, path, {"format": "pt"} | metadata)


def _read(path: pathlib.Path) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    if not path.exists():
        raise FileNotFoundError(f"there is no {path}; export(..., merge=False) writes it, given the same lora")
    with checks.optional("safetensors", "lm").safe_open(path, "numpy") as file:
        return {name: file.get_tensor(name) for name in file.keys()}, file.metadata()  # noqa: SIM118


def _write_json(path: pathlib.Path, settings: dict[str, Any]) -> None:
    path.write_text(json.dumps(settings, indent=2), encoding="utf-8")
