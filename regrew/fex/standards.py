"""How formulas compare: by their loss, and by what their length costs."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from regrew.core.types import Key
from regrew.fex import numbers, trees
from regrew.fex.fitting import Candidate
from regrew.fex.losses import Loss
from regrew.fex.operators import IDENTITY, sympy
from regrew.fex.spaces import one_point
from regrew.fex.trees import Constant, Node

_OPERATOR, _VARIABLE, _DIGITS = 0.4, 0.5, 0.18  # what each costs, where a fitted constant costs 1


@dataclasses.dataclass(frozen=True)
class Standard:
    """What is known of a loss.

    Attributes:
        scale: The size of the loss of a formula that explains nothing.
        observations: How many numbers a long fit rests on.
        precision: The relative error that rounding alone explains.
    """

    scale: float
    observations: int
    precision: float

    @staticmethod
    def of(loss: Loss, dimension: int, key: Key) -> Standard:
        """Takes the scale from u = 0, or from a slope where the loss of that is zero or undefined."""

        def line(slope: Any) -> Callable[[Any], Any]:
            return lambda x: slope * (1 + one_point(x, dimension).mean())

        if loss.outputs is None:
            sizes = np.abs(jax.jit(jax.vmap(lambda slope: loss.value(line(slope), key, 0)))(np.arange(2.0)))
        else:
            sizes = [np.mean(loss.outputs**2)]
        scale = next((float(size) for size in sizes if 0 < size < np.inf), 1.0)
        return Standard(scale, loss.observations(line(1.0), key), loss.precision)

    def score(self, loss: float) -> float:
        """Returns log(1 + scale / loss), which is 0 for an overflow. It goes on rising below 0."""
        floor = self.precision**2 * self.scale
        return math.log1p(self.scale / max(loss, floor)) + math.log1p(max(-loss, 0) / self.scale)

    def rounding(self, candidate: Candidate) -> float:
        """Returns the loss that rounding explains. Constants that cancel each other earn only so much allowance."""
        with np.errstate(all="ignore"):
            sensitivity = np.diag(candidate.curvature) @ np.array(trees.constants(candidate.tree), float) ** 2
        return 4 * self.precision**2 * (self.scale + float(np.fmin(sensitivity, 1e4 * self.scale)))

    def noise(self, candidate: Candidate) -> float:
        """Returns what the loss rises by when a constant moves by its standard error."""
        spare = max(self.observations - free_constants(candidate.tree), 1)
        return abs(candidate.loss) / max(spare / candidate.tails, 1) + self.rounding(candidate) / (4 * self._strictness)

    def price(self, lowest: Candidate) -> float:
        """Returns the loss that a constant must save: the Bayesian information criterion's, near `lowest`."""
        return self._strictness * self.noise(lowest)

    @property
    def _strictness(self) -> float:
        return 1.5 * math.log(self.observations + 1)


def free_constants(tree: Node) -> int:
    return sum(map(trees.is_free, trees.constants(tree)))


def description(tree: Node) -> float:
    """Returns how much it takes to write a tree down, in fitted constants."""

    def of_number(value: Constant) -> float:
        if trees.is_free(value) or isinstance(value, sympy().Float):
            return 1
        return 0 if value == 0 else min(_DIGITS * numbers.complexity(float(value)), 0.9)

    total = sum(map(of_number, trees.constants(tree)))
    for node in trees.nodes(tree):
        plain = node.operator.name == IDENTITY.name or node.is_power
        total += _OPERATOR * (not plain) + _VARIABLE * (sum(map(bool, node.weights)) + bool(node.shift))
    return total
