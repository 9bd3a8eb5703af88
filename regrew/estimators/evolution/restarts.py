"""When a search has stalled, and where it starts again."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from regrew.core.types import Array, Key
from regrew.estimators.evolution.adaptation import Paths
from regrew.estimators.evolution.objective import Prices, Scored
from regrew.problems.black_box import Gaussian
from regrew.problems.variables import Variables

_HOPELESS = 0.01  # differences of this share of the gap to an earlier course's best will not close it
_FLAT_GENERATIONS = 5


class Course(NamedTuple):
    """The search since its last restart."""

    paths: Paths
    prices: Prices
    best: Scored
    age: Array  # in generations
    stale: Array  # generations since its best point
    flat: Array  # generations in a row with nothing left to gain

    @staticmethod
    def fresh(like: Array, costs: int) -> Course:
        zeros, ones, zero = jnp.zeros_like(like), jnp.ones(costs, like.dtype), jnp.int32(0)
        prices = Prices(0 * ones, ones, jnp.ones((), like.dtype))
        return Course(Paths(zeros, zeros), prices, Scored.none((), like, costs), zero, zero, zero)

    def aged(self, merits: Array, record: Scored) -> Course:
        """Takes in a generation's merits, and the best point of all courses."""
        gap = jnp.where((self.best.excess <= 0).all(), jnp.nan_to_num(record.above(self.best)), 0)
        flat = jnp.nan_to_num(jnp.nanmax(merits) - jnp.nanmin(merits)) <= _HOPELESS * gap
        flat = jnp.where(flat, self.flat + 1, jnp.where(jnp.isfinite(merits).any(), 0, self.flat))
        return self._replace(age=self.age + 1, stale=self.stale + 1, flat=flat)

    def stalled(self, variables: Variables, gaussian: Gaussian, size: Array) -> Array:
        """Says whether the scores are flat, the best is old, or every real variable's spread is lost in rounding."""
        eps, real = jnp.finfo(gaussian.mean.dtype).eps, variables.least_spread == 0
        tiny = gaussian.std <= jnp.maximum(2 * eps * jnp.abs(gaussian.mean), 1e-12 * variables.spread)
        patience = 20 + 30 * len(real) / size + self.age / 4
        if gaussian.factor is None or self.best.excess.size:  # a lucky point, or one at a limit, stands for long
            patience *= 2
        return (self.flat >= _FLAT_GENERATIONS) | (self.stale > patience) | (real.any() & (tiny | ~real).all())


def degenerate(gaussian: Gaussian) -> Array | bool:
    """Says whether the correlations are too strong for the precision."""
    factor = gaussian.factor
    return factor is not None and ~(jnp.diagonal(factor) > 4 * jnp.finfo(factor.dtype).eps).all()


def retreated(gaussian: Gaussian, record: Array) -> Gaussian:
    """Failures alone give no direction, so the search draws back to its best point."""
    return gaussian._replace(mean=record + (gaussian.mean - record) / 4, std=gaussian.std / 2)


def restarted(variables: Variables, gaussian: Gaussian, restarts: Array, key: Key) -> Gaussian:
    """Starts anywhere in the middle of a variable's range, or if that is vast, at several distances from its start."""
    start, width = variables.start, variables.high - variables.low
    share, bounded = jax.random.uniform(key, start.shape, start.dtype, 0.1, 0.9), width < 1e3 * variables.spread
    spread = variables.spread * jnp.where(bounded, 1, 2 ** (restarts % 6)).astype(start.dtype)
    mean = jnp.where(bounded, variables.low + share * width, variables.clipped(start + 4 * (share - 0.5) * spread))
    return Gaussian(mean, spread, None if gaussian.factor is None else jnp.eye(len(mean), dtype=mean.dtype))
