"""What `auto` does with a language model."""

import functools
import math
from typing import Any

import optax

from regrew.auto.samples import _DIVERGENCE, _SHORT_MEMORY, _proximal_adam, _radius
from regrew.constraints import lagrangian
from regrew.core.types import Method, Scalar
from regrew.estimators.pacing import paced
from regrew.estimators.reuse import reuse
from regrew.prox import Regularizer

_ANSWERS = 32  # in a batch


def on_answers(problem: Any, regularizer: Regularizer | None, limit: Any, size: int | None) -> tuple[Method, str]:
    """Takes one Adam step on each batch, of an unbiased gradient, so it rests where J − G is stationary."""
    traits = problem.traits
    size = size or max(_ANSWERS // traits.samples_per_row, 1)

    def make(rate: Scalar) -> Method:
        optimizer = _proximal_adam(regularizer, rate, _SHORT_MEMORY)
        build = functools.partial(reuse, optimizer=optimizer, steps=1, radius=_radius(regularizer))
        return build(problem, size) if limit is None else lagrangian(problem, limit, size, estimator=build)

    # θ must not outrun a multiplier: answers that have become certain would no longer respond to it.
    divergence, most = (_DIVERGENCE, math.inf) if limit is None else (_DIVERGENCE / 10, 10 * traits.learning_rate)
    make(traits.learning_rate)  # which checks the arguments now
    return (
        paced(make, traits.learning_rate, divergence=optax.constant_schedule(divergence), most=most),
        f"{size} prompts with {traits.samples_per_row} answers each"
        + (" and a Lagrange multiplier" if limit is not None else "")
        + ", 1 proximal Adam step on each batch, in a trust region for each token",
    )
