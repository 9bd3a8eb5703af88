"""Importance weights on a log: taming them for learning, and the estimate and standard error that they give."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from regrew.core import moments
from regrew.core.types import Array
from regrew.problems.lanes import Lanes
from regrew.problems.surrogate import weight

_WITNESSES = 20  # rows that an action needs in the log before the policy may stake everything on it
_CAUTION = 0.2  # what weight beyond the trusted is charged, in standard deviations of the reward
_STANDARD_ERRORS = 4  # by which the mean weight may miss 1


def trusted_weight(rows: int) -> float:
    """Returns the largest weight that counts in full: a twentieth of the whole log's, and at least 20."""
    return max(rows / _WITNESSES, _WITNESSES)


class Summary(NamedTuple):
    """What learning needs to know of the whole log, whichever rows are in a batch."""

    worst: Array  # reward
    span: Array  # from that to the best
    mean: Array  # as a share of the span
    caution: Array  # likewise
    log_rarity: Array  # of the mean inverse propensity

    @staticmethod
    def of(rewards: Array, log_probs: Array) -> Summary:
        worst, span = rewards.min(), jnp.ptp(rewards)
        shares, log_rarity = (rewards - worst) / moments.unit(span), jax.nn.logmeanexp(-log_probs)
        return Summary(worst, span, shares.mean(), _CAUTION * shares.std(), log_rarity)

    def standardized(self, rewards: Array) -> Array:
        return (rewards - self.worst) / moments.unit(self.span)

    def restored(self, shares: Array) -> Array:
        return self.worst + self.span * shares

    def merits(self, rewards: Array, log_probs: Array, rows: int) -> Array:
        """Returns weights for imitating rows: what each earned above the mean, times its inverse propensity."""
        rarity = jnp.minimum(weight(-log_probs - self.log_rarity), trusted_weight(rows) / 4)
        return self.span * jax.nn.relu(self.standardized(rewards) - self.mean) * rarity


def normalized(log_weights: Array, lanes: Lanes) -> Array:
    """Returns the weights divided by their mean, which a constant in the logarithms does not change."""
    largest = lanes.gathered(jax.lax.stop_gradient(log_weights)).max()
    weights = jnp.exp(log_weights - jnp.where(jnp.isfinite(largest), largest, 0))
    return weights / lanes.mean(weights)


def effective_size(log_weights: Array, lanes: Lanes) -> Array:
    """Returns (Σw)² / Σw², or 0 if every weight is."""
    return jnp.nan_to_num(lanes.size / lanes.mean(normalized(log_weights, lanes) ** 2))


def estimate(weights: Array, rewards: Array, predicted: Array, expected: Array) -> tuple[Array, Array]:
    """Returns a policy's value and its standard error, from rewards between 0 and 1.

    The doubly robust terms get w − 1, whose mean is 0, as a control variate with the coefficient of least variance.

    Args:
        weights: Each row's importance weight.
        rewards: Its reward.
        predicted: A prediction of that, which may be a constant.
        expected: The mean of the predictions for the row's context, under the policy.
    """
    size, terms, control = len(weights), expected + weights * (rewards - predicted), weights - 1

    def stderr(values: Array) -> Array:
        return values.std() / math.sqrt(max(size - 1, 1))

    slope = ((terms - terms.mean()) * (control - control.mean())).mean() / moments.unit(control.var())
    terms -= jnp.clip(slope, -predicted.mean(), 1 - predicted.mean()) * control  # the baseline stays a possible reward
    # A surprise in a row of the largest weight is often missing from the log, so allow for one, as far as the plain
    # estimate's error does.
    error = jnp.hypot(stderr(terms), jnp.abs(control).max() / size)
    error = jnp.minimum(error, jnp.maximum(stderr(terms), stderr(weights * rewards)))
    # Weights that do not average 1 show that the policy does what the log seldom or never did.
    unseen = jnp.abs(control.mean()) > jnp.maximum(_STANDARD_ERRORS * stderr(control), jnp.maximum(error, 1e-4))
    few = weights.max() > trusted_weight(size)
    return jnp.clip(terms.mean(), 0, 1), jnp.where(unseen | few | (size == 1), jnp.inf, error)
