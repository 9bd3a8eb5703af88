"""What a search ranks its points by: the score, less G, less the augmented Lagrangian's charge for the limits."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from regrew.core import moments
from regrew.core.types import Array
from regrew.problems.variables import Variables
from regrew.prox import Regularizer

_DEAD_ZONE = 2  # standard deviations around 0 in which a sparse regularizer makes an entry exactly 0
_PRICE_RATE = 0.3


class Scored(NamedTuple):
    """Points with what they earned. A value is `score + rest`, kept apart so that small differences survive."""

    points: Array
    score: Array  # NaN where the evaluation failed
    rest: Array  # what rounding took from the score, less G
    excess: Array  # of each cost over its limit

    @staticmethod
    def none(shape: tuple[int, ...], like: Array, costs: int) -> Scored:
        zeros = jnp.zeros(shape, like.dtype)
        return Scored(zeros[..., None] + like, zeros + jnp.nan, zeros, jnp.zeros((*shape, costs), like.dtype))

    @property
    def violation(self) -> Array:
        """The total excess over the limits; infinite where the evaluation failed."""
        return jnp.where(jnp.isnan(self.score), jnp.inf, jnp.maximum(self.excess, 0).sum(-1))

    def above(self, other: Scored) -> Array:
        return (self.score - other.score) + (self.rest - other.rest)

    def row(self, index: Array | int | slice) -> Scored:
        return jax.tree.map(lambda column: column[index], self)


class Prices(NamedTuple):
    """For each limit, its multiplier and the excess at which the quadratic charge is `weight` / 2."""

    multiplier: Array
    unit: Array
    weight: Array

    def charge(self, excess: Array) -> Array:
        linear = self.multiplier * self.unit
        excess = jnp.maximum(excess / self.unit, -linear / self.weight)
        return (linear * excess + self.weight * excess**2 / 2).sum(-1)

    def updated(self, scored: Scored) -> Prices:
        """Takes the scales from the latest points, so that no units matter, and moves λ by their mean excess."""
        excess = jnp.where(jnp.isfinite(scored.score)[:, None], scored.excess, jnp.nan)
        unit, mean = jax.vmap(spread, 1)(excess), jnp.nanmean(excess, 0)
        weight = spread(_relative(scored) - (excess - mean) @ self.multiplier)
        unit, weight = jnp.where(unit > 0, unit, self.unit), jnp.where(weight > 0, weight, self.weight)
        violation = jnp.nan_to_num(jnp.clip(mean / unit, -3, 3))
        return Prices(jnp.maximum(self.multiplier + _PRICE_RATE * weight / unit * violation, 0), unit, weight)


def merits(scored: Scored, prices: Prices) -> Array:
    """Returns each point's worth, up to a constant; NaN for one that failed."""
    return _relative(scored) - prices.charge(scored.excess)


def spread(values: Array) -> Array:
    """Returns the standard deviation of the values that are not NaN, or 0 if all are."""
    return jnp.nan_to_num(moments.root_mean_square(values - moments.centre(values, jnp.nanmean), jnp.nanmean))


def better(first: Scored, second: Scored) -> Array:
    """A point that keeps the limits beats any that does not; of two that do not, the smaller excess wins."""
    mine, theirs = first.violation, second.violation
    return jnp.where(mine == theirs, first.above(second) > 0, mine < theirs)


def best_of(scored: Scored) -> Scored:
    """Returns the row than which none is `better`."""
    violation = scored.violation
    return scored.row(jnp.where(violation == violation.min(), _relative(scored), -jnp.inf).argmax())


def penalty(regularizer: Regularizer | None, variables: Variables, points: Array) -> Array:
    """Returns G at each point."""
    if regularizer is None:
        return jnp.zeros(len(points), points.dtype)
    return jax.vmap(lambda point: regularizer.value(variables.tree(point)))(points).astype(points.dtype)


def feasible(regularizer: Regularizer | None, variables: Variables, points: Array, step: Array | float = 0.0) -> Array:
    """Returns the points after G's proximal map, within bounds. With a step of 0 that is the projection on G's sets."""
    if regularizer is None:
        return variables.clipped(points)

    def mapped(point: Array) -> Array:
        return variables.vector(regularizer.prox(variables.tree(point), step))

    return variables.clipped(jax.vmap(mapped)(variables.clipped(points)))


def sparse(regularizer: Regularizer | None, variables: Variables, points: Array, std: Array) -> Array:
    """Zeroes the entries near 0 that G's proximal map zeroes, since a Gaussian would never hit a kink exactly."""
    if regularizer is None:
        return points
    # G differs between the points by about its slope times their spread, so this step reaches past the dead zone.
    reach = points.shape[1] * _DEAD_ZONE * std.max()
    step = reach * (std.max() / moments.unit(spread(penalty(regularizer, variables, points))))
    zeroed = (feasible(regularizer, variables, points, step) == 0) & (jnp.abs(points) < _DEAD_ZONE * std)
    return feasible(regularizer, variables, jnp.where(zeroed, 0, points))


def _relative(scored: Scored) -> Array:
    return (scored.score - jnp.nanmax(scored.score)) + scored.rest
