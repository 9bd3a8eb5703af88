"""Whether a score is noisy, and if so, how the search slows down to average the noise out."""

import math
from typing import NamedTuple

import jax.numpy as jnp

from regrew.core import moments
from regrew.core.types import Array

_AUDIBLE = 0.05  # noise matters from this share of the differences between candidates


class Noise(NamedTuple):
    seen: Array  # the largest difference between two scores of one point
    matters: Array
    scale: Array  # of the scores in a generation, on average
    turns: Array  # counts the generations in which the noise hid the way
    centre: Array  # the average of the recent means

    @staticmethod
    def none(mean: Array) -> Noise:
        zero = jnp.zeros((), mean.dtype)
        return Noise(zero, jnp.array(False), zero, zero, mean)

    @property
    def rate(self) -> Array:
        """The share of the usual step to take."""
        return (1 + self.turns / 4) ** -0.5

    def given(self, spread: Array) -> Noise:
        """Takes in a generation's spread. The scale follows ever more slowly, so jackpots count in full."""
        scale = jnp.where(self.matters, moments.blended(self.scale, spread, self.rate**2 / 2), spread)
        return self._replace(matters=self.matters | (self.seen > _AUDIBLE * spread), scale=scale)

    def steered(self, path: Array, mean: Array) -> Noise:
        """Kesten's rule: the step falls while the mean wanders, and recovers when its `path` has a direction."""
        directed = (path**2).sum() > len(path) + 3 * math.sqrt(2 * len(path))
        hidden = jnp.minimum(self.seen / moments.unit(2 * self.scale), 1) ** 2
        turns = jnp.where(self.matters, jnp.maximum(self.turns + jnp.where(directed, -4, hidden), 0), 0)
        return self._replace(turns=turns, centre=self.centre + (mean - self.centre) * 3 / (3 + turns))
