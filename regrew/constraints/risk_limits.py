"""Limits on the risk of a cost, in place of its mean."""

from __future__ import annotations

from typing import Any

import numpy as np

from regrew.core import checks
from regrew.core.parts import Part
from regrew.core.types import Scalar
from regrew.problems.base import BaseProblem
from regrew.problems.risk import POOLED_BATCHES, Exceeds, Measure, Tail


class RiskLimit(Part):
    """A bound on a measure of one cost."""

    measure: Measure
    bound: Scalar


def cvar(bound: Scalar, share: Scalar) -> RiskLimit:
    """Returns a `limit` on the mean of a cost's highest values, its conditional value at risk.

    The history's "cost" is then that mean. For episodes, a value is a whole episode's cost.

    Args:
        bound: The most that the mean may be.
        share: The share of the values that it is taken over, such as 0.1.

    Returns:
        A limit for `auto` or `lagrangian`. With several costs, put it in a list that has one limit for each.

    >>> import regrew as rg
    >>> problem = rg.episodes("CartPole-v1", cost=lambda obs, action, following: abs(following[0]))
    >>> method = rg.auto(problem, limit=rg.constraints.cvar(50.0, 0.1))
    """
    checks.require("bound", bound, lambda x: (x.ndim == 0) & (x > -np.inf), "a number")
    checks.require("share", share, lambda x: (x.ndim == 0) & (x > 0) & (x <= 1), "above 0 and at most 1")
    return RiskLimit(Tail(POOLED_BATCHES, share, True), bound)


def chance(threshold: Scalar, probability: Scalar) -> RiskLimit:
    """Returns a `limit` on the chance that a cost is above a threshold.

    The history's "cost" is then that chance. For episodes, it is that of a whole episode's cost.

    Args:
        threshold: A cost above this is a violation.
        probability: The most that the chance of one may be.

    Returns:
        A limit for `auto` or `lagrangian`. With several costs, put it in a list that has one limit for each.

    >>> import regrew as rg
    >>> problem = rg.episodes("CartPole-v1", cost=lambda obs, action, following: abs(following[0]) > 1)
    >>> method = rg.auto(problem, limit=rg.constraints.chance(0, 0.05))
    """
    checks.require("threshold", threshold, lambda x: (x.ndim == 0) & np.isfinite(x), "a finite number")
    checks.fraction("probability", probability)
    return RiskLimit(Exceeds(1, threshold), probability)


def with_risk_measures(problem: BaseProblem, limit: Any) -> tuple[BaseProblem, Any]:
    """Returns the problem with its costs measured as `limit` asks, and the bounds as numbers."""
    limits = limit if isinstance(limit, list | tuple) else [limit]
    if not any(isinstance(one, RiskLimit) for one in limits):
        return problem, limit
    measures = tuple(one.measure if isinstance(one, RiskLimit) else None for one in limits)
    return problem.replace(cost_measures=measures), [one.bound if isinstance(one, RiskLimit) else one for one in limits]
