"""The members of a sweep: their hyperparameters and seeds, and the run of each."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from regrew.core import checks
from regrew.core.labels import is_pandas
from regrew.core.types import Array, Key
from regrew.training.run import Run
from regrew.training.train import train


class Members:
    """Every combination of a grid with every seed. See `sweep` for the arguments.

    Attributes:
        labels: Each member's hyperparameters and "seed", by name.
    """

    def __init__(self, method: Any, params: Any, grid: Mapping[str, Any], seeds: int, options: dict[str, Any]) -> None:
        self.method, self.params, self.names, self.options = method, params, list(grid), options
        self.labels = _labels(grid, checks.count("seeds", seeds))
        if grid and not callable(method):
            raise TypeError(f"with a grid, method must be a function of {', '.join(grid)} that returns a method")
        first = {name: self.labels[name][0].item() for name in grid}
        for name, values in grid.items():  # with plain numbers, so that the method's own checks can read them
            for value in (np.min(values), np.max(values)):
                method(**first | {name: value.item()})

    def __len__(self) -> int:
        return len(self.labels["seed"])

    def run(self, key: Key, label: dict[str, Array], steps: int) -> Run:
        """Trains the member with this label."""
        init_key, run_key = member_keys(key, label["seed"])
        settings = {name: label[name] for name in self.names}
        method: Any = self.method(**settings) if callable(self.method) else self.method
        params = self.params(init_key) if callable(self.params) else self.params
        return train(method, params, run_key, steps, **self.options)

    def chunk(self, first: int, size: int) -> dict[str, np.ndarray]:
        """Returns the labels of `size` members. Past the end, the last one repeats."""
        index = np.minimum(np.arange(first, first + size), len(self) - 1)
        return {name: values[index] for name, values in self.labels.items()}


def member_keys(key: Key, seed: Any) -> tuple[Key, Key]:
    """Returns the keys that a sweep's member with this seed gives to `params` and to `train`."""
    first, second = jax.random.split(jax.random.fold_in(key, seed))
    return first, second


def _labels(grid: Mapping[str, Any], seeds: int) -> dict[str, np.ndarray]:
    grid = {name: np.asarray(values) if is_pandas(values) else values for name, values in grid.items()}
    for name, values in grid.items():
        checks.require(
            f"grid[{name!r}]",
            values,
            lambda x: x.ndim == 1 and len(x) and np.all(x == x),
            "a list of numbers",
        )
    if "seed" in grid:
        raise ValueError('the grid cannot have a "seed"; give their number as seeds=')
    axes = {name: np.asarray(values, float) for name, values in grid.items()} | {"seed": np.arange(seeds)}
    return dict(zip(axes, (values.ravel() for values in np.meshgrid(*axes.values(), indexing="ij")), strict=True))
