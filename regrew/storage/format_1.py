"""The migration from format 1, which kept arrays in order and not by name."""

from collections.abc import Iterable
from typing import Any

from regrew.core.arrays import named
from regrew.storage import forms


def is_numbered(names: Any) -> bool:
    """Says whether a field's arrays have only their order, as "#0", "#1", ..., where format 1 left no names."""
    return bool(names) and all(name.startswith("#") for name in names)


def unmerged(folder: Any, places: Iterable[str]) -> dict[str, Any] | None:
    """Reads the arrays of a save under a name such as `sizes=[64]`, whose files orbax could not find to merge."""
    if not (folder / "ocdbt.process_0").exists() or (folder / "manifest.ocdbt").exists():
        return None
    import tensorstore

    store = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{folder}/ocdbt.process_0/"}}
    arrays = {place: tensorstore.open({"driver": "zarr", "kvstore": store | {"path": place}}) for place in places}
    return {place: array.result().read().result() for place, array in arrays.items()}


def migrated(details: dict[str, Any]) -> dict[str, Any]:
    """Returns a manifest with each array's name and place."""
    types = [(entry["shape"], entry["dtype"]) for entry in details["arrays"]]
    if "identity" not in details:
        names = _params("params", details, len(types))
    else:
        names = _run(details, types) if "history" in details else _sweep(types)
    arrays = enumerate(zip(names, details["arrays"], strict=True))
    return (
        {"tree": forms.UNRECORDED}
        | details
        | {"arrays": [entry | {"name": name, "place": str(place)} for place, (name, entry) in arrays]}
    )


def _run(details: dict[str, Any], types: list[Any]) -> list[str]:
    """The order: solution, iterate, state, steps, status, maybe an output and its count, and the history."""
    count, history = details["params"], [f"history/{name}" for name in details["history"]]
    end = len(types) - len(history)
    output = [] if types[end - 2] == ([], "int32") else [*_params("outputs/?/point", details, count), "outputs/?/seen"]
    state = _numbered("state", end - len(output) - 2 - 2 * count)
    return [
        *_params("params", details, count),
        *_params("iterate", details, count),
        *state,
        "steps",
        "status",
        *output,
        *history,
    ]


def _sweep(types: list[Any]) -> list[str]:
    """The order: solution, state, steps, status, history, iterate, and maybe an output and its count."""
    counter = types[0][0][:1], "int32"
    status = max(place for place in range(1, len(types)) if types[place - 1] == types[place] == counter)
    copies, end = (2, len(types) - 1) if types[-1] == counter else (1, len(types))
    shapes = [shape for shape, _ in types]
    count = max(
        n
        for n in range(1, status)
        if copies * n < end - status and shapes[end - copies * n : end] == shapes[:n] * copies
    )
    output = [*_numbered("outputs/?/point", count), "outputs/?/seen"] * (copies - 1)
    history = _numbered("history", end - copies * count - status - 1)
    state = _numbered("state", status - 1 - count)
    return [*_numbered("params", count), *state, "steps", "status", *history, *_numbered("iterate", count), *output]


def _params(field: str, details: dict[str, Any], count: int) -> list[str]:
    template = forms.template(details["tree"])
    return (
        _numbered(field, count)
        if template is forms.UNKNOWN
        else [f"{field}/{name}".rstrip("/") for name in named(template)]
    )


def _numbered(field: str, count: int) -> list[str]:
    return [f"{field}/#{number}" for number in range(count)]
