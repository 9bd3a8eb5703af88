"""Trees of arrays in a folder, on orbax: the format behind `save`, `load` and checkpoints.

A saved tree is a folder with `regrew.json`, which holds the format version, the tree's shape and a SHA-256 of
each array, and `arrays/`, an orbax checkpoint of the leaves by number. Nothing is pickled.
"""

import functools
import hashlib
import importlib.metadata
import json
import os
import pathlib
import shutil
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from regrew.core import checks
from regrew.core.params import PolicyParams
from regrew.core.types import Params, Tree

FORMAT = 1
MANIFEST = "regrew.json"
Path = str | os.PathLike[str]


class CheckpointError(OSError):
    """A folder that cannot be written, or read as what was asked for."""


def host_array(leaf: Any) -> np.ndarray:
    return np.asarray(jax.random.key_data(leaf) if _is_key(leaf) else leaf)


def shaped_like(like: Tree, arrays: list[np.ndarray]) -> Tree:
    """Returns `like` with these leaves, after checking that they fit."""
    leaves, structure = jax.tree.flatten(like)
    expected = [(leaf.shape, leaf.dtype) for leaf in map(host_array, leaves)]
    if expected != [(array.shape, array.dtype) for array in arrays]:
        raise CheckpointError("the saved arrays have other shapes or dtypes than those asked for")
    return structure.unflatten(
        jax.random.wrap_key_data(jnp.asarray(array), impl=jax.random.key_impl(leaf))
        if _is_key(leaf)
        else jnp.asarray(array)
        for leaf, array in zip(leaves, arrays, strict=True)
    )


def digest(*arrays: Any) -> str:
    total = hashlib.sha256()
    for array in map(host_array, arrays):
        total.update(f"{array.shape}{array.dtype}".encode())
        total.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return total.hexdigest()


def versions() -> list[Any]:
    """Returns what a compiled program's text depends on, besides the user's code."""
    libraries = map(importlib.metadata.version, ("jax", "jaxlib", "optax", "flax"))
    return [_own_source(), *libraries, jax.default_backend(), jax.device_count()]


@functools.cache
def _own_source() -> str:
    """Two clones of regrew can differ under one version number."""
    files = sorted(pathlib.Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(map(pathlib.Path.read_bytes, files))).hexdigest()


def write(folder: pathlib.Path, arrays: list[Any], details: dict[str, Any]) -> None:
    """Writes a new folder beside its place, then renames it: it is there whole, or not at all."""
    arrays, partial = list(map(host_array, arrays)), folder.with_name(f".{folder.name}.partial")
    listed = [{"shape": a.shape, "dtype": a.dtype.name, "sha256": digest(a)} for a in arrays]
    try:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        if stored := {str(index): array for index, array in enumerate(arrays) if array.size}:
            _checkpointer().save(partial.absolute() / "arrays", stored)
        manifest = json.dumps({"format": FORMAT, "arrays": listed} | details)
        (partial / MANIFEST).write_text(manifest, encoding="utf-8")
        for path in filter(pathlib.Path.is_file, partial.rglob("*")):
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        partial.rename(folder)
    except (OSError, ValueError) as error:  # tensorstore reports a full disk as a ValueError
        shutil.rmtree(partial, ignore_errors=True)
        raise CheckpointError(f"could not write {folder}; what was saved before is intact. {error}") from error


def manifest(folder: pathlib.Path) -> dict[str, Any]:
    try:
        details = json.loads((folder / MANIFEST).read_text(encoding="utf-8"))
        version = details["format"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise CheckpointError(f"{folder} is damaged, or was not saved by regrew: {error}") from error
    if version != FORMAT:
        raise CheckpointError(f"{folder} has format {version}, and this regrew reads format {FORMAT}; upgrade regrew")
    return details


def read(folder: pathlib.Path) -> tuple[list[np.ndarray], dict[str, Any]]:
    details, checkpointer = manifest(folder), _checkpointer()
    try:
        stored = checkpointer.restore(folder.absolute() / "arrays") if (folder / "arrays").exists() else {}
        arrays = [
            np.asarray(stored[str(index)] if np.prod(entry["shape"]) else [], jnp.dtype(entry["dtype"])).reshape(
                entry["shape"]
            )
            for index, entry in enumerate(details["arrays"])
        ]
        if list(map(digest, arrays)) != [entry["sha256"] for entry in details["arrays"]]:
            raise ValueError("an array does not match its checksum")
    except Exception as error:  # orbax and tensorstore raise all kinds, bare Exception too
        raise CheckpointError(f"{folder} is damaged: {error}") from error
    return arrays, details


def save(folder: Path, params: Params) -> None:
    """Saves parameters, with a policy's statistics, in a folder that does not exist yet."""
    folder = pathlib.Path(folder)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise CheckpointError(f"{folder} exists already; choose another name, or remove it first")
    if jax.process_index() == 0:
        write(folder, jax.tree.leaves(params), {"tree": described(params)})


def load(folder: Path, like: Params = None) -> Params:
    """Returns the parameters that `save` wrote, or the latest solution in a `train` checkpoint.

    Dicts, lists, tuples and a policy's params come back as they were. For any other pytree, pass one of the
    same form as `like`.
    """
    folder = pathlib.Path(folder)
    if not folder.exists():
        raise FileNotFoundError(f"there is no folder {folder}")
    arrays, details = read(max(saves(folder), default=folder))
    if like is not None:
        return shaped_like(like, arrays[: details.get("params", len(arrays))])
    return _rebuilt(details["tree"], iter(arrays))


def saves(folder: pathlib.Path) -> list[pathlib.Path]:
    """Returns a checkpoint folder's saves, oldest first."""
    return sorted(folder.glob("step_" + "[0-9]" * 10))


def described(tree: Tree) -> Any:
    """Returns the form of a tree as JSON, with its children in the order of its leaves."""
    if tree is None or jax.tree_util.all_leaves([tree]):
        return None if tree is None else "array"
    if type(tree) is dict and all(isinstance(name, str | int) for name in tree):
        return {"dict": [[name, described(tree[name])] for name in sorted(tree)]}
    if type(tree) in _SEQUENCES.values():
        return {type(tree).__name__: list(map(described, tree))}
    return {"other": type(tree).__name__}


_SEQUENCES = {"list": list, "tuple": tuple, "PolicyParams": PolicyParams}


def _rebuilt(form: Any, arrays: Any) -> Tree:
    if not isinstance(form, Mapping):
        if form is None:
            return None
        array = next(arrays)
        return jnp.asarray(array) if jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype else array
    ((kind, children),) = form.items()
    if kind == "other":
        raise CheckpointError(f"these parameters hold a {children}; pass like=, a pytree of the same form")
    if kind == "dict":
        return {name: _rebuilt(child, arrays) for name, child in children}
    children = [_rebuilt(child, arrays) for child in children]
    return PolicyParams(*children) if kind == "PolicyParams" else _SEQUENCES[kind](children)


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _checkpointer() -> Any:
    """Every process holds the whole state, so one writes alone and none waits for another."""
    orbax = checks.optional("orbax.checkpoint", "checkpoint")
    me = jax.process_index()
    alone = orbax.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    return orbax.Checkpointer(
        orbax.PyTreeCheckpointHandler(multiprocessing_options=alone), multiprocessing_options=alone
    )
