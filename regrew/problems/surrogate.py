"""The surrogate: an estimate of J at any θ from a batch that was drawn at another.

A sample is a sequence of decisions, often of length one. With w_t the ratio of the probabilities of
decisions 0 to t under θ and under the drawing policy, A_t the reward from t on less a baseline, and Δr_t
the change in reward t since it was drawn,

    Ĵ(θ) = R + Σ_t (w_t − w_{t−1}) A_t + Σ_t w_t Δr_t.

The sum telescopes to Σ_t w_t r_t(θ) less terms of mean zero, so Ĵ is unbiased, as are its derivatives.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from regrew.core.types import Array, Scalar
from regrew.problems.lanes import Lanes


@dataclasses.dataclass(frozen=True)
class Weighting:
    """How the surrogate weighs decisions.

    Attributes:
        fresh: θ is the drawing point and one derivative is wanted, so no ratio need be computed.
        local: Weigh a decision by its own ratio alone: the same gradient at the drawing point, and less variance but
            some bias away from it.
        clip: Give no credit for moving a ratio further than this from 1, as PPO does.
        prices: What each cost is charged, so that the clip acts on the reward less the charges.

    >>> import regrew as rg
    >>> rg.extend.Weighting(local=True, clip=0.2).clip  # as PPO weighs
    0.2
    """

    fresh: bool = False
    local: bool = False
    clip: Scalar | None = None
    prices: Array | None = None


EXACT = Weighting()
FRESH = Weighting(fresh=True)


class Terms(NamedTuple):
    """The surrogate, lane by lane. Summing `values` or `divergence` over lanes gives the estimate.

    Attributes:
        values: (lanes, 1 + costs): the reward, and then each cost.
        divergence: (lanes,) the KL divergence from the drawing policy, for each decision.
        log_weight: (lanes,) the log-ratio of the whole sample; −inf in spare lanes.
        reward: (lanes,) shares of the mean of R itself, where the surrogate evaluates R anew; or None.

    >>> import jax.numpy as jnp, regrew as rg
    >>> rg.extend.terms(rg.extend.Lanes(2), jnp.array([[1.0], [3.0]])).values.sum()
    Array(2., dtype=float32)
    """

    values: Array  # (lanes, 1 + costs): the reward, then each cost
    divergence: Array  # (lanes,) KL from the drawing policy, per decision
    log_weight: Array  # (lanes,) of the whole sample; −inf in spare lanes
    reward: Array | None = None  # (lanes,) shares of the mean of R as it is, where the surrogate evaluates R anew


def log_ratio(log_prob: Array, drawn: Any, weighting: Weighting) -> Array:
    """Returns log π_θ − log π_drawn.

    Args:
        log_prob: log π_θ of some decisions.
        drawn: Their log-probabilities when they were drawn.
        weighting: How to weigh decisions.

    Returns:
        The difference. If the weighting is `fresh` it is 0, with the derivative of `log_prob`.

    >>> import jax.numpy as jnp, regrew as rg
    >>> float(rg.extend.log_ratio(jnp.array(-1.0), -1.5, rg.extend.Weighting()))
    0.5
    """
    return zero_with_slope(log_prob) if weighting.fresh else log_prob - drawn


@jax.custom_jvp
def zero_with_slope(x: Array) -> Array:
    """x − stop_gradient(x), but its value does not depend on x, so the forward pass can be dropped."""
    return jnp.zeros_like(x)


zero_with_slope.defjvp(lambda primals, tangents: (zero_with_slope(*primals), tangents[0]))


def weight(log_weight: Array) -> Array:
    """exp, capped where the square of the result would come near overflow."""
    cap = 0.45 * math.log(jnp.finfo(log_weight.dtype).max)
    return jnp.exp(jnp.where(log_weight > cap, cap, log_weight))


def gain(ratios: Array, advantages: Array, change: Array | None, weighting: Weighting) -> Array:
    """Computes how far the surrogate Ĵ is above the rewards that were drawn. It is 0 at the drawing point.

    Args:
        ratios: Log-ratios of the decisions, (time, lanes); 0 after a sample's end.
        advantages: (time, lanes, channels).
        change: Δr, shaped like the advantages, or None where rewards do not depend on θ.
        weighting: How to weigh.

    Returns:
        Ĵ − R, (lanes, channels).

    >>> import jax.numpy as jnp, regrew as rg
    >>> ratios, advantages = jnp.log(jnp.array([[1.5]])), jnp.array([[[2.0]]])
    >>> rg.extend.gain(ratios, advantages, None, rg.extend.Weighting()).round(3)
    Array([[1.]], dtype=float32)
    """
    ratios = ratios[..., None]
    if weighting.fresh:
        weights, increments = 1, ratios
    elif weighting.local or len(ratios) == 1:
        weights = weight(ratios)
        increments = weights - 1
    else:
        weights = weight(jnp.cumsum(ratios, 0))
        increments = jnp.diff(weights, axis=0, prepend=1)
    if weighting.clip is not None:
        worth = advantages[..., :1]
        if weighting.prices is not None:
            worth = worth - (weighting.prices * advantages[..., 1:]).sum(-1, keepdims=True)
        direction = jnp.sign(jax.lax.stop_gradient(worth)).astype(ratios.dtype)
        increments = jnp.where(increments * direction > weighting.clip, weighting.clip * direction, increments)
    credit = increments * advantages
    return (credit if change is None else credit + weights * change).sum(0)


def terms(lanes: Lanes, values: Array, ratios: Array | None = None, decisions: Any = 1) -> Terms:
    """Packs a surrogate.

    Args:
        lanes: The batch's lanes.
        values: Each lane's surrogate, (lanes, channels).
        ratios: Log-ratios of the decisions, (time, lanes), or None if it weighs none.
        decisions: The mean number of decisions in a lane.

    Returns:
        The `Terms`.

    >>> import jax.numpy as jnp, regrew as rg
    >>> rg.extend.terms(rg.extend.Lanes(2), jnp.array([[1.0], [3.0]])).values
    Array([[0.5],
           [1.5]], dtype=float32)
    """
    ratios = jnp.zeros((1, len(values))) if ratios is None else ratios
    log_weight = jnp.where(lanes.real(), ratios.sum(0), -jnp.inf)
    return Terms(lanes.shares(values), lanes.shares(divergence(ratios).sum(0)) / decisions, log_weight)


def divergence(ratios: Array) -> Array:
    """Returns w − 1 − log w: never negative, and its mean is KL(drawing policy ‖ π_θ)."""
    return weight(ratios) - 1 - ratios


def effective_fraction(log_weights: Array, size: int) -> Array:
    """Returns (Σw)² / (n Σw²): 1 for equal weights, 1/n where one sample has them all."""
    weights = weight(log_weights)
    return weights.sum() ** 2 / jnp.maximum(size * (weights**2).sum(), jnp.finfo(weights.dtype).tiny)
