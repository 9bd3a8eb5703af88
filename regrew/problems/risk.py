"""Measures of risk: the mean of a tail of the outcomes, or the chance of passing a threshold.

Each is the mean of a function of one outcome, once an *anchor* such as the tail's quantile is held fixed. So a problem
maps its outcomes through that function, and every estimator then works as it does for a mean.
"""

import abc
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from regrew.core import checks, moments
from regrew.core.parts import Part, static
from regrew.core.types import Array, Scalar, Tree
from regrew.problems.lanes import Lanes
from regrew.problems.surrogate import zero_with_slope

POOLED_BATCHES = 8
_BANDWIDTH = 0.1  # of the outcomes' spread


class Measure(Part):
    """Its anchor comes from the outcomes of the last `batches` batches."""

    batches: int = static()

    @abc.abstractmethod
    def anchor(self, outcomes: Array) -> Tree:
        """Reduces the last axis to length 1. NaN stands for no outcome."""

    @abc.abstractmethod
    def applied(self, outcomes: Array, anchor: Tree) -> Array:
        """Returns values whose mean is the measure."""


class Quantile(NamedTuple):
    value: Array
    tied: Array  # the weight of an outcome that equals it


class Tail(Measure):
    """The mean of the highest, or lowest, `share` of the outcomes: their conditional value at risk.

    The former is the least of q + E(x − q)₊ / share, at the quantile (Rockafellar and Uryasev, 2000).
    """

    share: Scalar
    highest: bool = static()

    def anchor(self, outcomes: Array) -> Quantile:
        outcomes = self._signed(outcomes)
        quantile = jnp.nanquantile(outcomes, 1 - self.share, axis=-1, keepdims=True)
        counted = {"axis": -1, "keepdims": True, "where": ~jnp.isnan(outcomes)}
        above, tied = jnp.mean(outcomes > quantile, **counted), jnp.mean(outcomes == quantile, **counted)
        return Quantile(quantile, jax.nn.relu(1 - above / self.share) / moments.unit(tied))

    def applied(self, outcomes: Array, anchor: Quantile) -> Array:
        outcomes, (quantile, tied) = self._signed(outcomes), jax.lax.stop_gradient(anchor)
        slope = jnp.where(outcomes == quantile, tied, 0).astype(outcomes.dtype) * zero_with_slope(outcomes)
        return self._signed(quantile + jax.nn.relu(outcomes - quantile) / self.share + slope)

    def _signed(self, outcomes: Array) -> Array:
        return outcomes if self.highest else -outcomes


class Exceeds(Measure):
    """The chance that an outcome is above `threshold`.

    Where an outcome itself moves with θ, the step has no slope, so that of a narrow sigmoid stands in.
    """

    threshold: Scalar

    def anchor(self, outcomes: Array) -> Array:
        def mean(values: Array) -> Array:
            return jnp.nanmean(values, -1, keepdims=True)

        return moments.unit(_BANDWIDTH * moments.root_mean_square(outcomes - self.threshold, mean))

    def applied(self, outcomes: Array, anchor: Array) -> Array:
        smooth = jax.nn.sigmoid((outcomes - self.threshold) / jax.lax.stop_gradient(anchor))
        return jnp.where(jnp.isnan(outcomes), jnp.nan, outcomes > self.threshold) + zero_with_slope(smooth)


Measures = tuple[Measure | None, ...]  # for the reward and then each cost; None, or no entry, is the mean


def tail_of(top: Scalar, bottom: Scalar, batches: int = 1) -> Tail | None:
    """Returns the measure of the reward that these options ask for, or None for its mean."""
    for name, share in {"top": top, "bottom": bottom}.items():
        checks.require(name, share, lambda x: (x > 0) & (x <= 1), "above 0 and at most 1")
    highest, lowest = (checks.is_traced(share) or share < 1 for share in (top, bottom))
    if highest and lowest:
        raise ValueError(f"give top or bottom, not both; got {top} and {bottom}")
    return Tail(1, top, True) if highest else Tail(batches, bottom, False) if lowest else None


def start(measures: Measures, lanes: Lanes) -> tuple[Array, ...]:
    """Returns room for earlier batches' outcomes: one array for each measure that pools them."""
    return tuple(jnp.full((m.batches - 1) * lanes.size, jnp.nan) for m in measures if m and m.batches > 1)


def anchors(
    measures: Measures, outcomes: Array, earlier: tuple[Array, ...], lanes: Lanes
) -> tuple[list[Tree], tuple[Array, ...]]:
    """Returns each measure's anchor, and the outcomes to keep.

    `outcomes` are (lanes, samples for each lane, channels). A lane that has several gets an anchor of its own.
    """
    if len(measures) not in (1, outcomes.shape[-1]):
        raise ValueError(
            f"limit must have one entry for each of {outcomes.shape[-1] - 1} costs; got {len(measures) - 1}"
        )
    found, kept, outcomes = [], [], jax.lax.stop_gradient(outcomes)
    for channel, measure in enumerate(measures):
        own = outcomes[..., channel]
        if measure and own.shape[1] == 1:
            own = lanes.gathered(own).ravel()
        if measure and measure.batches > 1:
            kept.append(old := earlier[len(kept)])
            if own.ndim == 1:
                own = jnp.concatenate([own, old.astype(own.dtype)])
                kept[-1] = own[: len(old)].astype(old.dtype)
        found.append(measure and measure.anchor(own))
    return found, tuple(kept)


def applied(measures: Measures, outcomes: Array, found: list[Tree]) -> Array:
    """Returns (lanes, samples for each lane, channels) values whose means are the measures."""
    for channel, (measure, anchor) in enumerate(zip(measures, found, strict=True)):
        if measure:
            outcomes = outcomes.at[..., channel].set(measure.applied(outcomes[..., channel], anchor))
    return outcomes


def metrics(measures: Measures, means: Array, cost: Array | None) -> dict[str, Any]:
    """Returns what the history shows of the values' `means`: "bottom", and "cost" as a limit measures it."""
    shown = {"bottom": means[0]} if isinstance(measures[0], Tail) and not measures[0].highest else {}
    return shown | ({"cost": means[1:].reshape(cost.shape)} if cost is not None and any(measures[1:]) else {})
