"""The sets that actions come from."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from regrew.core import checks

_UNBOUNDED = 1e37


@dataclasses.dataclass(frozen=True)
class Discrete:
    """One of the integers start, ..., start + n − 1.

    Args:
        n: How many there are.
        start: The least.

    >>> import regrew as rg
    >>> rg.spaces.Discrete(3, start=-1)
    Discrete(n=3, start=-1)
    """

    n: int
    start: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "n", checks.count("n", self.n))


class MultiDiscrete:
    """Several choices at once: entry i is one of start[i], ..., start[i] + sizes[i] − 1.

    Args:
        sizes: The number of options of each choice.
        start: The least option of each.

    >>> import regrew as rg
    >>> rg.spaces.MultiDiscrete([2, 5])
    MultiDiscrete([2, 5])
    """

    def __init__(self, sizes: Any, start: Any = 0) -> None:
        checks.require("sizes", sizes, lambda n: (n >= 1) & (n % 1 == 0) & (n.ndim > 0), "a list of counts")
        self.sizes, self.start = np.asarray(sizes, int), checks.real("start", start).astype(int)

    def __repr__(self) -> str:
        return f"MultiDiscrete({self.sizes.tolist()})"


class MultiBinary:
    """An array of bits.

    Args:
        shape: A length, or a shape.

    >>> import regrew as rg
    >>> rg.spaces.MultiBinary(4)
    MultiBinary((4,))
    """

    def __init__(self, shape: Any) -> None:
        self.shape = tuple(checks.count("shape", size) for size in np.atleast_1d(shape))

    def __repr__(self) -> str:
        return f"MultiBinary({self.shape})"


class Box:
    """An array of numbers between bounds.

    Args:
        low, high: The bounds. They may be infinite, as is one that stands for that by being near float32's largest.
        shape: The array's shape, if the bounds do not give it.
        integer: Whether only whole numbers belong.

    >>> Box(0, 1e38, (2,))
    Box(0.0, inf, (2,))
    """

    def __init__(self, low: Any, high: Any, shape: Any = None, *, integer: bool = False) -> None:
        low, high = checks.real("low", low).astype(float), checks.real("high", high).astype(float)
        low, high = np.where(low <= -_UNBOUNDED, -np.inf, low), np.where(high >= _UNBOUNDED, np.inf, high)
        self.integer = integer
        if integer:  # the extremes of a 32-bit or 64-bit type stand for no bound too
            low, high = (
                np.where(low <= 1 - 2**31, -np.inf, np.ceil(low)),
                np.where(high >= 2**31 - 1, np.inf, np.floor(high)),
            )
        self.shape = np.broadcast_shapes(np.shape(low), np.shape(high), () if shape is None else shape)
        self.low, self.high = (np.broadcast_to(np.asarray(x, float), self.shape) for x in (low, high))
        if not np.all(self.low <= self.high):
            raise ValueError(f"a Box needs low <= high; got low {low} and high {high}")

    def __repr__(self) -> str:
        return f"Box({self.low.min()}, {self.high.max()}, {self.shape})"

    @property
    def bounded(self) -> np.ndarray:
        """Says which entries have two finite bounds that differ."""
        return np.isfinite(self.low) & np.isfinite(self.high) & (self.low < self.high)

    @property
    def scale(self) -> np.ndarray:
        """Half the width of each bounded entry, and 1 for any other."""
        return np.subtract(self.high, self.low, out=np.full(self.shape, 2.0), where=self.bounded) / 2

    @property
    def centre(self) -> np.ndarray:
        """The middle of each bounded entry. For any other, the point nearest to 0 that is 1 from its bound."""
        middle = np.add(self.low, self.scale, out=np.zeros(self.shape), where=self.bounded)
        return np.where(self.bounded, middle, np.clip(np.clip(0, self.low + 1, self.high - 1), self.low, self.high))

    def bounds(self, dtype: Any) -> tuple[np.ndarray, np.ndarray]:
        """Returns the bounds in `dtype`, rounded inward unless they would cross."""
        low, high = self.low.astype(dtype), self.high.astype(dtype)
        inner = (
            np.where(low < self.low, np.nextafter(low, high), low),
            np.where(high > self.high, np.nextafter(high, low), high),
        )
        return np.minimum(*inner), np.maximum(*inner)


Space = Discrete | MultiDiscrete | MultiBinary | Box


def convert(space: Any) -> Space:
    """Returns our form of a gymnax or Gymnasium space.

    Args:
        space: A Discrete, MultiDiscrete, MultiBinary or Box space, or a Tuple of Discrete ones.

    Returns:
        One of this module's spaces.

    >>> import gymnasium, regrew as rg
    >>> rg.spaces.convert(gymnasium.spaces.Box(-1, 1, (2,)))
    Box(-1.0, 1.0, (2,))
    """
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
        return Box(space.low, space.high, space.shape, integer=np.dtype(space.dtype).kind in "biu")
    if kind == "Tuple" and all(type(part).__name__ == "Discrete" for part in space.spaces):
        return MultiDiscrete([part.n for part in space.spaces], [getattr(part, "start", 0) for part in space.spaces])
    raise TypeError(
        f"actions must be a Discrete, MultiDiscrete, MultiBinary or Box space, or a Tuple of Discrete; got {space!r}"
    )
