"""The method that we recommend, put together from the library's own pieces."""

from typing import Any

import optax

from regrew.auto.episodes import in_stages, suits_stages
from regrew.auto.language import on_answers
from regrew.auto.samples import on_whole_samples
from regrew.core.types import Method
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
    batch_size: int | None = None,
) -> Method:
    """Returns a method with nothing to tune. Print it to see what it chose.

    It is Adam under `proximal`, at a rate that steers itself (the history's "learning_rate"). Long episodes start with
    `replay`, and end on whole episodes, where the stated return is stationary. With a regularizer or a limit it uses
    whole episodes throughout, and anneals away whatever biases the gradient, so that a strength means what it says.

    The units of rewards and costs do not matter. Nor, outside episodes, do those of the variables: the first step
    measures how far each can move before the problem stops being linear in it, and the rate is in those lengths.

    Args:
        problem: Any problem.
        regularizer: G, or None.
        limit: A bound on the expected cost, or one for each cost.
        batch_size: Samples, rows, episodes or lanes for each step; raise it on an accelerator.

    Returns:
        A whole method, for `train`.

    >>> import regrew as rg
    >>> print(rg.auto(rg.episodes("CartPole-v1")))
    auto: 8 lanes with replay; ...
    """
    lanes_of(problem, 1 if batch_size is None else batch_size)
    if problem.traits.tokens is not None:
        method, choice = on_answers(problem, regularizer, limit, batch_size)
    elif regularizer is None and limit is None and suits_stages(problem.traits):
        method, choice = in_stages(problem, batch_size)
    else:
        method, choice = on_whole_samples(problem, regularizer, limit, batch_size)
    method = Recommendation(*method)
    method.choice = choice
    return method
