"""The method that we recommend, put together from the library's own pieces."""

from __future__ import annotations

from typing import Any

import optax

from regrew.auto.episodes import in_stages, suits_stages
from regrew.auto.language import on_answers
from regrew.auto.samples import on_whole_samples
from regrew.constraints.risk_limits import with_risk_measures
from regrew.core.types import Method, Scalar
from regrew.problems import risk
from regrew.problems.base import BaseProblem, lanes_of
from regrew.prox import Regularizer


class Recommendation(optax.GradientTransformationExtraArgs):
    """A method that prints as what it is made of."""

    choice: str

    def __repr__(self) -> str:
        return f"auto: {self.choice}"


def auto(
    problem: BaseProblem,
    regularizer: Regularizer | None = None,
    *,
    limit: Any = None,
    bottom: Scalar = 1,
    batch_size: int | None = None,
) -> Method:
    """Returns a method with nothing to tune. Print it to see what it chose.

    It is Adam under `proximal`, at a rate that steers itself (the history's "learning_rate"). Long episodes start with
    `replay`, and end on whole episodes, where the stated return is stationary. A regularizer or a limit acts in both
    stages. A measure of risk needs whole episodes throughout.

    The units of rewards and costs do not matter. Nor, outside episodes, do those of the variables: the first step
    measures how far each can move before the problem stops being linear in it, and the rate is in those lengths.

    Args:
        problem: Any problem.
        regularizer: G, or None.
        limit: A bound on the expected cost, or one for each cost. `constraints.cvar` and `chance` bound its risk.
        bottom: Below 1, J is the mean of that worst share of the rewards, or of the episodes' returns.
        batch_size: Samples, rows, episodes or lanes for each step; raise it on an accelerator.

    Returns:
        A whole method, for `train`.

    >>> import regrew as rg
    >>> print(rg.auto(rg.episodes("CartPole-v1")))
    auto: 8 lanes with replay; ...
    """
    lanes_of(problem, 1 if batch_size is None else batch_size)
    if tail := risk.tail_of(1, bottom, risk.POOLED_BATCHES):
        problem = problem.replace(tail=tail)
    problem, limit = with_risk_measures(problem, limit)
    if problem.traits.tokens is not None:
        method, choice = on_answers(problem, regularizer, limit, batch_size)
    elif suits_stages(problem.traits, regularizer is not None or limit is not None):
        method, choice = in_stages(problem, regularizer, limit, batch_size)
    else:
        method, choice = on_whole_samples(problem, regularizer, limit, batch_size)
    method = Recommendation(*method)
    method.choice = choice
    return method
