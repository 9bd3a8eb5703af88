"""What `auto` does with a language model."""

from typing import Any

import optax

from regrew.auto.steps import DIVERGENCE, SHORT_MEMORY, falling, limited, proximal_adam, trust_radius
from regrew.core.types import Method, Scalar
from regrew.estimators.pacing import paced
from regrew.estimators.reuse import reuse
from regrew.prox import Regularizer

_ANSWERS = 32  # in a batch
_FALL = 100  # after t steps, the rate's ceiling is about this over t, times the model's usual rate
_HASTE = 3  # times the usual rate at first, while the gradient is far above its noise


def on_answers(problem: Any, regularizer: Regularizer | None, limit: Any, size: int | None) -> tuple[Method, str]:
    """Takes one Adam step on each batch, of an unbiased gradient, so it rests where J − G is stationary.

    The rate's ceiling is a schedule. One learned from θ's moves stays high while adapters drift in directions that
    change nothing, and it would hold two more copies of the parameters.
    """
    traits = problem.traits
    prompts, usual = size or max(_ANSWERS // int(traits.samples_per_row), 1), traits.learning_rate

    def make(rate: Scalar) -> Method:
        optimizer = proximal_adam(regularizer, rate, SHORT_MEMORY)
        options = {"steps": 1, "radius": trust_radius(regularizer)}
        return limited(problem, prompts, limit, lambda problem: reuse(problem, prompts, optimizer, **options))

    make(usual)  # which checks the arguments now
    # θ must not outrun a multiplier: answers that have become certain would no longer respond to it.
    haste, divergence = (_HASTE, DIVERGENCE) if limit is None else (1, DIVERGENCE / 10)
    most = usual if regularizer is None else 30 * usual  # where few weights move, each must move further
    ceiling = falling(haste * most, _FALL / haste)
    return (
        paced(make, haste * usual, divergence=optax.constant_schedule(divergence), ceiling=ceiling),
        f"{prompts} prompts with {traits.samples_per_row} answers each"
        + (" and a Lagrange multiplier" if limit is not None else "")
        + ", 1 proximal Adam step on each batch, in a trust region for each token, at a rate that falls as 1/t",
    )
