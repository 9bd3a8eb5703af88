"""Between Gymnasium's values and JAX's arrays: observations, actions and the entries of `info`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from regrew.core import reading, rounding
from regrew.core.types import Tree

REQUIRED = object()  # in place of the default of an entry of `info`


def shapes(space: Any) -> Tree:
    """Returns the shapes and dtypes in which JAX holds one member of a space."""
    parts = getattr(space, "spaces", None)
    if parts is None:
        return jax.ShapeDtypeStruct(space.shape, jax.dtypes.canonicalize_dtype(space.dtype))
    return tuple(map(shapes, parts)) if isinstance(parts, tuple) else {k: shapes(v) for k, v in parts.items()}


def columns(like: Tree, observation: Any) -> list[Any]:
    """Returns an observation's arrays in the order of the leaves of `like`, whatever kinds of container it has."""
    if isinstance(like, dict):
        return [leaf for name in sorted(like) for leaf in columns(like[name], observation[name])]
    if isinstance(like, tuple):
        return [leaf for part, value in zip(like, observation, strict=True) for leaf in columns(part, value)]
    return [observation]


def narrowed(values: Any, dtype: Any) -> np.ndarray:
    """Returns a copy in `dtype`, unless that would wrap integers or drop a mask or an imaginary part."""
    parts = values if isinstance(values, list) else [values]
    if not all(type(part) is np.ndarray and (part.dtype == dtype or part.dtype.kind == "f") for part in parts):
        parts = [reading.numbers("the environment's observation", part) for part in parts]
        rounding.require_fits("the environment's observation", np.array(parts), dtype)
    return np.array(values, dtype)


def action_of(space: Any, action: np.ndarray) -> Any:
    """Returns one action, or a batch of them, as a member of `space`."""
    if hasattr(space, "spaces"):  # a tuple of choices
        return tuple(np.moveaxis(action.astype(np.int64), -1, 0))
    return action.astype(space.dtype)


def infos_by_lane(info: Any, lanes: int) -> Sequence[Mapping[str, Any]]:
    """Returns a vector's `info` as one dict for each lane. A key with a leading underscore says which lanes have it."""
    if isinstance(info, list):
        return info
    entries = {
        name: (infos_by_lane(values, lanes) if isinstance(values, dict) else values, info.get(f"_{name}"))
        for name, values in info.items()
        if not (str(name).startswith("_") and name[1:] in info)
    }
    return [
        {name: values[lane] for name, (values, has) in entries.items() if has is None or has[lane]}
        for lane in range(lanes)
    ]


def entry(info: Mapping[str, Any], name: str, default: Any) -> Any:
    if name not in info and default is REQUIRED:
        raise ValueError(f"a step's info has no {name!r}, only {list(info)}. If it may lack it, read it with info.get")
    return reading.numbers(f"info[{name!r}]", info.get(name, default))


class Recording(Mapping[str, Any]):
    """Stands for a step's `info`, and notes in `read` the shape and the default of each entry that is asked for."""

    def __init__(self, sample: Mapping[str, Any], read: dict[str, tuple[jax.ShapeDtypeStruct, Any]]) -> None:
        self.sample, self.read = sample, read

    def get(self, name: str, default: Any = None) -> Any:  # pyright: ignore
        value = entry(self.sample, name, default)
        like = jax.ShapeDtypeStruct(value.shape, bool if value.dtype == bool else jnp.result_type(float))
        self.read[name] = like, default
        return jnp.zeros_like(like)

    def __getitem__(self, name: str) -> Any:
        return self.get(name, REQUIRED)

    def __iter__(self) -> Iterator[str]:
        raise TypeError("compiled code cannot ask what a Gymnasium step's info holds; use info[name] or info.get")

    def __contains__(self, name: object) -> bool:
        return name in list(self)

    def __len__(self) -> int:
        return len(list(self))
