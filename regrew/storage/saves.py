"""One save: arrays by name, and a manifest with the format, each array's SHA-256 and the parameters' form."""

from __future__ import annotations

import glob
import json
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from regrew.core import checks
from regrew.core.arrays import digest, is_key, named
from regrew.core.params import Design, PolicyParams, design_of
from regrew.core.types import Params, Tree
from regrew.storage import format_1, forms

FORMAT, MANIFEST = 2, "regrew.json"
Path = str | os.PathLike[str]
Arrays = dict[str, Any]


class CheckpointError(OSError):
    """A folder that cannot be written, or read as what was asked for.

    >>> import tempfile, regrew as rg
    >>> with tempfile.TemporaryDirectory() as empty:
    ...     try:
    ...         rg.load(empty)
    ...     except rg.CheckpointError:
    ...         print("nothing is saved there")
    nothing is saved there
    """


def orbax() -> Any:
    return checks.optional("orbax.checkpoint", "checkpoint")


def handlers(folder: Path) -> dict[str, Any]:
    """OCDBT, orbax's default layout, finds its own files by a glob, which misreads a name such as `sizes=[64]`."""
    arrays = orbax().PyTreeCheckpointHandler(use_ocdbt=glob.escape(path := os.fspath(folder)) == path)
    return {"arrays": arrays, "details": orbax().JsonCheckpointHandler(MANIFEST)}


def items(fields: dict[str, Tree], details: dict[str, Any]) -> Any:
    """Returns what orbax is to save of `fields`, among which are the "params". Equal arrays are stored once."""
    listed, stored, places = [], {}, {}
    for name, leaf in named(fields).items():
        array = jax.random.key_data(leaf) if is_key(leaf) else leaf
        array = array if isinstance(array, jax.Array) and not array.is_fully_replicated else np.asarray(array)
        if array.dtype.kind in "OUS":
            raise TypeError(f"only arrays can be saved; {name} is {leaf!r}")
        place = places.setdefault(checksum := digest(array), str(len(places)))
        stored |= {place: array} if array.size else {}
        entry = {"name": name, "place": place, "shape": array.shape, "dtype": array.dtype.name, "sha256": checksum}
        listed.append(entry | ({"key": str(jax.random.key_impl(leaf))} if is_key(leaf) else {}))
    details = details | {"format": FORMAT, "arrays": listed, "tree": forms.form_of(fields["params"])}
    if isinstance(fields["params"], PolicyParams):
        details["design"] = design_of(fields["params"])._asdict()
    args = orbax().args
    return args.Composite(details=args.JsonSave(details), **({"arrays": args.PyTreeSave(stored)} if stored else {}))


class Save:
    """A save of any format, read as the latest."""

    def __init__(self, path: Any) -> None:
        self.path = path
        try:
            manifest = path / MANIFEST if (path / MANIFEST).exists() else path / "details" / MANIFEST
            details = json.loads(manifest.read_text(encoding="utf-8"))
            version = details["format"]
            self.details = format_1.migrated(details) if version == 1 else details
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise CheckpointError(f"{path} is damaged, or was not saved by regrew: {error}") from error
        if version not in (1, FORMAT):
            raise CheckpointError(f"{path} has format {version}, and this regrew reads up to {FORMAT}; upgrade regrew")

    def arrays(self, *fields: str, like: Tree = None) -> Arrays:
        """Returns the arrays of some fields, or of all. One that is sharded in `like` is read shard by shard."""
        entries = [entry for entry in self.details["arrays"] if not fields or entry["name"].split("/")[0] in fields]
        sharded = {name: leaf for name, leaf in named(like).items() if not getattr(leaf, "is_fully_replicated", True)}
        wanted = {entry["place"]: orbax().RestoreArgs(np.ndarray) for entry in entries if np.prod(entry["shape"])}
        for entry in entries:
            if (leaf := sharded.get(entry["name"])) is not None and list(leaf.shape) == entry["shape"]:
                wanted[entry["place"]] = orbax().ArrayRestoreArgs(sharding=leaf.sharding)
        try:
            args = orbax().args.PyTreeRestore(dict.fromkeys(wanted, 0), wanted, partial_restore=True)
            stored = format_1.unmerged(self.path / "arrays", wanted)
            stored = stored or (wanted and orbax().PyTreeCheckpointer().restore(self.path / "arrays", args))
            return {entry["name"]: _verified(entry, stored.get(entry["place"], [])) for entry in entries}
        except Exception as error:  # orbax and tensorstore raise all kinds, bare Exception too
            raise CheckpointError(f"{self.path} is damaged: {error}") from error

    def params(self, arrays: Arrays, field: str = "params", like: Params = None) -> Params:
        """Returns a field that has the parameters' form, which is that of `like` if that is given."""
        if like is None:
            if (template := forms.template(self.details["tree"])) is forms.UNKNOWN:
                raise CheckpointError(
                    f"{self.path} holds a pytree that we cannot rebuild; pass like=, one of the same form"
                )
            return jax.tree.structure(template).unflatten(map(_placed, _by_name(template, arrays, field)))
        saved = Design(**self.details.get("design", {}))
        if isinstance(like, PolicyParams) and design_of(like) != saved:
            raise CheckpointError(
                f"{self.path} holds a policy of {saved}, not {design_of(like)}; load it without like="
            )
        if format_1.is_numbered(under(arrays, field)) and self.details["tree"] not in (
            forms.UNRECORDED,
            forms.form_of(like),
        ):
            raise CheckpointError(f"{self.path} holds a tree of another form than like's: {self.details['tree']}")
        return matched(like, arrays, field)


def under(arrays: Arrays, field: str) -> Arrays:
    """Returns the arrays of one field, by their names within it."""
    return {name[len(field) + 1 :]: array for name, array in arrays.items() if f"{name}/".startswith(f"{field}/")}


def matched(like: Tree, arrays: Arrays, field: str) -> Tree:
    """Returns `like` with the field's arrays of the same names, shapes and dtypes, sharded as it is."""
    leaves = []
    for (name, leaf), array in zip(named(like).items(), _by_name(like, arrays, field), strict=True):
        if is_key(leaf) and not is_key(array):  # format 1 kept only a key's words
            array = jax.random.wrap_key_data(array, impl=jax.random.key_impl(leaf))
        found, expected = (jax.eval_shape(jnp.asarray, part) for part in (array, leaf))
        if (found.shape, found.dtype) != (expected.shape, expected.dtype):
            raise CheckpointError(
                f"the saved arrays have other shapes or dtypes than those asked for: {field}/{name} is "
                f"{found.dtype}{list(found.shape)}, not {expected.dtype}{list(expected.shape)}"
            )
        spread = len(getattr(getattr(leaf, "sharding", None), "device_set", ())) > 1
        leaves.append(jax.device_put(array, leaf.sharding if spread else None))
    return jax.tree.structure(like).unflatten(leaves)


def _by_name(like: Tree, arrays: Arrays, field: str) -> list[Any]:
    own, names = under(arrays, field), named(like)
    if format_1.is_numbered(own) and len(own) == len(names):
        return list(own.values())
    if own.keys() != names.keys():
        saved, asked = (sorted(first.keys() - second.keys()) for first, second in ((own, names), (names, own)))
        raise CheckpointError(f"the {field} differ by name: only the save has {saved}, and only yours has {asked}")
    return [own[name] for name in names]


def _verified(entry: dict[str, Any], array: Any) -> Any:
    if not isinstance(array, jax.Array):
        array = np.asarray(array, jnp.dtype(entry["dtype"])).reshape(entry["shape"])
    if digest(array) != entry["sha256"]:
        raise ValueError(f"{entry['name']} does not match its checksum")
    return jax.random.wrap_key_data(array, impl=entry["key"]) if "key" in entry else array


def _placed(array: Any) -> Any:
    """A 64-bit array stays with NumPy where JAX would narrow it."""
    return array if is_key(array) or jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype else jnp.asarray(array)
