"""Saving parameters, and reading back parameters and runs."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from regrew.core.reports import Status
from regrew.core.types import Params, Tree
from regrew.episodes.offsets import Offset
from regrew.estimators.lengths import Lengths
from regrew.storage import forms
from regrew.storage.folder import RUN, SWEEP, Folder
from regrew.storage.saves import Arrays, CheckpointError, Path, Save, matched, under
from regrew.training.run import Output, Run, StoredState


def save(folder: Path, params: Params) -> None:
    """Saves parameters, with a policy's statistics and design.

    Args:
        folder: A folder that is empty or does not exist yet; any path that orbax takes.
        params: Any pytree of arrays.

    >>> import tempfile, regrew as rg
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     rg.save(folder, {"scale": 2.0})
    ...     print(rg.load(folder)["scale"])
    2.0
    """
    place = Folder(folder)
    if place.path.exists() and (not place.path.is_dir() or any(place.path.iterdir())):
        raise CheckpointError(f"{place.path} exists already; choose another name, or remove it first")
    with place.locked("save"):
        place.write(RUN, 0, {"params": params}, {})


def load(folder: Path, like: Params = None) -> Params:
    """Returns the parameters that `save` wrote, a checkpoint's latest solution, or those of a sweep's members.

    Args:
        folder: Where they were saved.
        like: Needed for pytrees other than dicts, lists, tuples and a policy's params. Arrays are matched to its leaves
            by name, and sharded as they are. For a sweep it is one member's.

    Returns:
        The parameters.

    >>> import tempfile, jax.numpy as jnp, regrew as rg
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     rg.save(folder, {"weights": jnp.ones(2)})
    ...     print(rg.load(folder)["weights"])
    [1. 1.]
    """
    parts = [
        save.params(save.arrays("params", like={"params": like}), like=_members(save, like)) for save in _saves(folder)
    ]
    return parts[0] if len(parts) == 1 else jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)


def load_run(folder: Path, like: Params = None) -> Run:
    """Returns the run in a checkpoint folder of any release, with its history. For a sweep, its members' stacked.

    `rg.train(method, rg.load_run(folder), key, steps)` goes on from it under any method: with its state if that fits
    the method, and otherwise with a fresh one.

    Args:
        folder: What was given to `train` or `sweep` as `checkpoint`.
        like: As for `load`. Without it, parameters of a type of your own come as a dict by path, as the state does.

    Returns:
        A `Run`.

    >>> import tempfile, jax, optax, regrew as rg
    >>> method = optax.chain(rg.score_function(rg.finite_sum(lambda x, row: x * row, [1.0]), 1), optax.sgd(1.0))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = rg.train(method, -1.0, jax.random.key(0), 3, checkpoint=folder)
    ...     print(rg.load_run(folder).history["reward"])
    [1. 2. 3.]
    """
    runs = [
        run_of(save, save.arrays(like={"params": like, "iterate": like}), _members(save, like))
        for save in _saves(folder)
    ]
    return runs[0] if len(runs) == 1 else jax.tree.map(lambda *leaves: np.concatenate(leaves), *runs)


def run_of(save: Save, arrays: Arrays, like: Params) -> Run:
    if "steps" not in arrays:
        raise CheckpointError(f"{save.path.parent} holds parameters and no run; rg.load reads them")

    def params(field: str, like: Params) -> Params:
        unknown = like is None and forms.template(save.details["tree"]) is forms.UNKNOWN
        return under(arrays, field) if unknown else save.params(arrays, field, like)

    outputs, steps, status = {}, arrays["steps"], arrays["status"]
    for name in {name.split("/")[0] for name in under(arrays, "outputs")}:
        wide = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(np.shape(leaf), jnp.promote_types(jnp.result_type(leaf), jnp.float32)),
            like,
        )
        output = Output(params(f"outputs/{name}/point", wide), arrays[f"outputs/{name}/seen"])
        output = output._replace(score=arrays.get(f"outputs/{name}/score"))
        outputs |= dict.fromkeys(("average", "random") if name == "?" else (name,), output)  # format 1 did not say
    steps, status = (steps, status) if steps.ndim else (int(steps), Status(int(status)))
    history = {name.replace("\\/", "/"): rows for name, rows in under(arrays, "history").items()}
    state = StoredState(under(arrays, "state"))
    return Run(params("params", like), state, steps, status, history, params("iterate", like), outputs)


def _saves(path: Path) -> list[Save]:
    folder = Folder(path)
    if not folder.path.exists():
        raise FileNotFoundError(f"there is no folder {folder.path}")
    found = list(folder.saves(RUN).values())[-1:] or folder.saves(SWEEP).values()
    return list(map(Save, found or [folder.path]))  # or one save, by its own name


def _members(save: Save, like: Params) -> Any:
    """Returns `like`, with a first axis of members if the save is a sweep's."""
    size = next((tuple(entry["shape"]) for entry in save.details["arrays"] if entry["name"] == "steps"), ())
    return jax.tree.map(lambda leaf: np.broadcast_to(leaf, size + np.shape(leaf)), like) if size else like


def state_of(like: Tree, arrays: Arrays) -> Tree:
    """Returns the saved state. One from before `auto` measured units gets zeros for them, which change nothing."""
    if len(under(arrays, "state")) == len(jax.tree.leaves(like)):
        return matched(like, arrays, "state")

    def is_unit(node: Tree) -> bool:
        return isinstance(node, Lengths | Offset)

    def filled(node: Tree, saved: Tree) -> Tree:
        return jax.tree.map(jnp.zeros_like, node) if is_unit(node) else saved

    rest = jax.tree.map(lambda node: None if is_unit(node) else node, like, is_leaf=is_unit)
    return jax.tree.map(filled, like, matched(rest, arrays, "state"), is_leaf=is_unit)
