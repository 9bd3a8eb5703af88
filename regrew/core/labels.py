"""Series and frames: their labels are matched with others, or refused. pandas itself is never imported."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np


def is_pandas(value: Any) -> bool:
    return hasattr(type(value), "iloc")


def column_names(value: Any) -> list[Any] | None:
    """Returns the names of a frame's columns, or of a record array's fields. Anything else has none."""
    if isinstance(value, np.ndarray):
        return list(value.dtype.names) if value.dtype.names else None
    return list(value.columns) if hasattr(type(value), "columns") else None


def entry_names(value: Any) -> list[Any] | None:
    """Returns what `value[name]` takes, for a frame, a series or a dict. Anything else has none."""
    if isinstance(value, Mapping) or (is_pandas(value) and value.ndim == 1):
        return list(value.keys())
    return column_names(value)


def require_unique(name: str, names: Sequence[Any]) -> None:
    if len(set(names)) < len(names):
        raise ValueError(f"{name} has several columns of one name: {names}")


def require_unlabelled(name: str, value: Any, axis: int | None = None) -> None:
    """Raises if `value` has labels other than its positions, on one axis or on any, where nothing can match them."""
    if isinstance(value, list | tuple):
        for part in value:
            if not isinstance(part, float | int):
                require_unlabelled(name, part)
        return
    axes = value.axes if is_pandas(value) else [column_names(value) or ()]
    for labels in axes if axis is None else [axes[axis]]:
        if len(labels) > 1 and list(labels) != list(range(len(labels))):
            raise ValueError(
                f"{name} has the labels {_some(labels)}, but its entries count by position. Put it in the order "
                "that you mean and drop the labels, as in series[names].to_numpy()"
            )


def by_number(name: str, value: Any, remedy: str) -> Any:
    """Returns a series or a frame sorted by its labels, which must be the numbers from 0."""
    for axis, labels in enumerate(value.axes):
        if not is_numbering(labels):
            raise ValueError(
                f"{name} must be labelled by the numbers 0 to {len(labels) - 1}, in any order; got labels "
                f"{_some(labels)}. {remedy}"
            )
        value = value.take(np.argsort(labels.tolist()), axis=axis)
    return value


def is_numbering(labels: Any) -> bool:
    return set(labels) == set(range(len(labels)))


def in_order_of(name: str, value: Any, owner: str, labels: Any) -> Any:
    """Returns a series or a frame with its rows in the order of `labels`, a pandas index that `owner` has."""
    own = value.index
    if own.equals(labels):
        return value
    if not (own.is_unique and labels.is_unique):
        cause = "repeat labels, and not in one order"
    elif len(own) != len(labels) or (order := own.get_indexer(labels)).min() < 0:
        cause = "have different labels"
    else:
        return value.take(order)
    raise ValueError(
        f"{name} and {owner} {cause}: {len(own)} labels {_some(own)} and {len(labels)} labels {_some(labels)}. "
        "Give them one index, or call .to_numpy() to pair them by position"
    )


def aligned(parts: dict[str, Any]) -> dict[str, Any]:
    """Returns the parts of one data set with their rows in one order, that of the first series or frame.

    Frames that have the same columns get those in one order too.
    """
    parts, labelled = dict(parts), [name for name, part in parts.items() if is_pandas(part)]
    plain = [name for name in parts if name not in labelled]
    for name in labelled[1:]:
        ordered = in_order_of(name, parts[name], labelled[0], parts[labelled[0]].index)
        if plain and ordered is not parts[name]:
            raise ValueError(
                f"{name} and {labelled[0]} have their labels in different orders, and {plain[0]} has no labels to "
                "say which it follows. Make it a series too, or put the others in its order with .reindex"
            )
        parts[name] = ordered
    orders: dict[frozenset[Any], list[Any]] = {}
    for name, part in parts.items():
        if (names := column_names(part)) and (first := orders.setdefault(frozenset(names), names)) != names:
            require_unique(name, max(first, names, key=len))
            parts[name] = part[first]
    return parts


def _some(labels: Any) -> str:
    return f"[{', '.join(map(repr, labels[:5]))}{', ...' * (len(labels) > 5)}]"
