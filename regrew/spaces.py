"""The sets that actions come from."""

import dataclasses
from typing import Any

import numpy as np

from regrew.core import checks


@dataclasses.dataclass(frozen=True)
class Discrete:
    """One of the integers start, ..., start + n − 1."""

    n: int
    start: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "n", checks.count("n", self.n))


class MultiDiscrete:
    """Several choices at once: entry i is one of start[i], ..., start[i] + sizes[i] − 1."""

    def __init__(self, sizes: Any, start: Any = 0) -> None:
        checks.require("sizes", sizes, lambda n: (n >= 1) & (n % 1 == 0) & (n.ndim > 0), "a list of counts")
        self.sizes, self.start = np.asarray(sizes, int), checks.real("start", start).astype(int)

    def __repr__(self) -> str:
        return f"MultiDiscrete({self.sizes.tolist()})"


class MultiBinary:
    """An array of bits."""

    def __init__(self, shape: Any) -> None:
        self.shape = tuple(checks.count("shape", size) for size in np.atleast_1d(shape))

    def __repr__(self) -> str:
        return f"MultiBinary({self.shape})"


class Box:
    """An array of reals between bounds, which may be infinite."""

    def __init__(self, low: Any, high: Any, shape: Any = None) -> None:
        low, high = checks.real("low", low), checks.real("high", high)
        self.shape = np.broadcast_shapes(np.shape(low), np.shape(high), () if shape is None else shape)
        self.low, self.high = (np.broadcast_to(np.asarray(x, float), self.shape) for x in (low, high))
        if not np.all(self.low <= self.high):
            raise ValueError(f"a Box needs low <= high; got low {low} and high {high}")

    def __repr__(self) -> str:
        return f"Box({self.low.min()}, {self.high.max()}, {self.shape})"


Space = Discrete | MultiDiscrete | MultiBinary | Box


def convert(space: Any) -> Space:
    """Returns our form of a gymnax or Gymnasium space."""
    kind = type(space).__name__
    if isinstance(space, Space):
        return space
    if kind == "Discrete":
        return Discrete(space.n, int(getattr(space, "start", 0)))
    if kind == "MultiDiscrete":
        return MultiDiscrete(space.nvec, space.start)
    if kind == "MultiBinary":
        return MultiBinary(space.shape)
    if kind == "Box":
        return Box(space.low, space.high, space.shape)
    raise TypeError(f"actions must be a Discrete, MultiDiscrete, MultiBinary or Box space; got {space!r}")
