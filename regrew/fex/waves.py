"""Where a sine should start. A fit only finds a frequency from within a fraction of a turn of it."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from regrew.fex.operators import IDENTITY, POWER
from regrew.fex.trees import Node

_MOST_VARIABLES = 6  # that are tried together
_MOST_TURNS = 24  # over the data, along anything but one coordinate
_ROWS = 512  # for those


class Periodogram:
    """Looks for oscillations along each coordinate, along pairs of them, and along their simple products."""

    def __init__(self, points: np.ndarray, units: np.ndarray | None) -> None:
        """`units` has 0 for a coordinate that no power may use, and is None if none may."""
        self.points, dimension = points, points.shape[1]
        varying = np.flatnonzero(np.ptp(points, axis=0))
        self.pairs = list(itertools.combinations(varying, 2)) if len(varying) <= _MOST_VARIABLES else []
        self.directions = [(_linear(np.eye(dimension)[i]), points[:, i]) for i in varying]
        if units is not None:
            positive, divisors = np.flatnonzero(units), np.where(units, units, 1)
            for exponents in _exponents(positive, dimension):
                leaf = Node(POWER, (), 1.0, 0.0, tuple(exponents.tolist()), tuple(divisors.tolist()))
                self.directions.append((leaf, np.prod((points[:_ROWS] / divisors) ** exponents, 1)))

    def __call__(self, values: np.ndarray, count: int) -> list[Node]:
        """Returns the leaves g for which sin(g) correlates best with the values, the best first."""
        values, peaks = values - values.mean(), []
        for leaf, z in self.directions:
            alone = np.count_nonzero(leaf.weights) == 1
            turns = len(np.unique(z)) // 2 if alone else _MOST_TURNS
            strength, (frequency,), phase = _peak(z[:, None], values, turns)
            peaks.append((strength, leaf._replace(scale=float(frequency), shift=phase)))
        for pair in self.pairs:
            strength, frequencies, phase = _peak(self.points[:_ROWS, pair], values, _MOST_TURNS // 2)
            peaks.append((strength, _linear(frequencies @ np.eye(self.points.shape[1])[pair, :])._replace(shift=phase)))
        return [leaf for _, leaf in sorted(peaks, key=lambda peak: -peak[0])[:count]]


def _linear(weights: np.ndarray) -> Node:
    return Node(IDENTITY, (), 1, 0.0, tuple(float(w) or 0 for w in weights), (1.0,) * len(weights))


def _exponents(columns: np.ndarray, dimension: int) -> Iterator[np.ndarray]:
    """Yields squares and inverses, and the products and ratios of two or three coordinates."""
    for count in (1, 2, 3) if len(columns) <= _MOST_VARIABLES else (1,):
        for chosen in itertools.combinations(columns, count):
            for signs in [(2,), (-1,)] if count == 1 else itertools.product((1, -1), repeat=count):
                if count == 1 or max(signs) > 0:
                    yield signs @ np.eye(dimension)[chosen, :]


def _peak(z: np.ndarray, values: np.ndarray, turns: int) -> tuple[float, np.ndarray, float]:
    """Returns the strength, the angular frequencies and the phase of the best sine of (rows, axes) positions."""
    values, axes, low, span = values[: len(z)], z.shape[1], z.min(0), np.ptp(z, axis=0)
    if not (np.isfinite(span).all() and span.all()):
        return 0.0, np.zeros(axes), 0.0
    bins = 2 ** int(np.ceil(np.log2(max(turns, 2) * (8 if axes == 1 else 2.5))))
    shape = (bins * (4 if axes == 1 else 2),) * axes  # the padding puts several frequencies in each turn
    cells = np.ravel_multi_index(tuple(np.rint((z - low) / span * bins).astype(int).T), shape)
    spectrum = np.abs(np.fft.rfftn(np.bincount(cells, values, math.prod(shape)).reshape(shape)))
    grids = [np.fft.fftfreq(shape[0])] * (axes - 1) + [np.fft.rfftfreq(shape[0])]
    cycles = np.stack(np.meshgrid(*grids, indexing="ij"), -1) * bins
    most = np.abs(cycles).max(-1)
    frequencies = 2 * np.pi * cycles.reshape(-1, axes)[(spectrum * ((most > 0) & (most <= turns))).argmax()] / span
    coefficient = values @ np.exp(-1j * (z @ frequencies)) / len(z)
    return float(abs(coefficient)), frequencies, float(np.angle(coefficient) + np.pi / 2)
