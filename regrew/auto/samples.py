"""What `auto` does with whole samples."""

import functools
import math
from typing import Any

import jax
import optax

from regrew.auto import inside
from regrew.auto.steps import (
    CENTRED,
    CLIP,
    LONG_MEMORY,
    SAMPLES,
    SHORT,
    SHORT_MEMORY,
    at_divergence,
    episodes_in_batch,
    immediate,
    in_trust_region,
    limited,
    most_rate,
    proximal_adam,
    trust_radius,
)
from regrew.constraints import lagrangian
from regrew.core.types import Method, Scalar, Tree
from regrew.episodes.with_critic import with_critic
from regrew.estimators.evolution import evolution
from regrew.estimators.lengths import SAMPLES as MEASURED
from regrew.estimators.lengths import measuring
from regrew.estimators.pacing import paced
from regrew.estimators.page import page
from regrew.estimators.perturbation import zeroth_order
from regrew.estimators.reuse import reuse
from regrew.estimators.score_function import score_function
from regrew.problems import risk
from regrew.problems.base import BaseProblem
from regrew.prox import Regularizer

_RANKED_EPISODES = 64  # in a batch, at least, where only a few count
_ALL_ROWS = 4096  # a finite sum no longer than this is one batch
_LOGGED_ROWS = 1024  # in a batch of a log, where rare rows matter
_LOGGED_RATE = 0.1  # a faster policy saturates, and then one rare row throws it far
_IMITATION = 300  # steps for which a policy also imitates a log's better rows


def on_whole_samples(problem: Any, regularizer: Regularizer | None, limit: Any, size: int | None) -> tuple[Method, str]:
    if problem.traits.search:
        choice = "CMA-ES with restarts, which scores only the points that a model of earlier scores cannot rank"
        return evolution(problem, regularizer, limit=limit, batch_size=size), choice
    traits, steps, noun = problem.traits, 1, "samples"
    estimator = score_function if traits.score_term else zeroth_order
    if traits.segmented:
        size, steps, noun = size or traits.capacity or 8, 4, "segments"
    elif traits.steps is not None:
        size = size or max(episodes_in_batch(traits), _RANKED_EPISODES * traits.risk)
        problem, steps, noun = _with_fading_bias(problem), 4, "whole episodes with a critic"
    elif traits.only_rows and traits.score_term and not traits.logged and not size and traits.rows <= _ALL_ROWS:
        size, noun = traits.rows, "rows"
        estimator = score_function if traits.risk else page  # whose refreshes are exact, so its noise fades
    elif traits.logged:
        size, noun = size or min(traits.rows, _LOGGED_ROWS), f"rows (imitating the better ones for {_IMITATION} steps)"
        problem = problem.replace(imitation=_fading_imitation)
    elif traits.rows is not None:
        size, noun = size or max(SAMPLES // traits.samples_per_row, 1), "rows"
    size = size or SAMPLES
    if (sets := None if traits.score_term else inside.sets_of(immediate(regularizer))) is not None:
        problem = inside.projected(problem, sets)
    batch = f"{problem.lanes(size).size} {noun}"

    def of_policy(_lengths: None) -> Method:
        def method(problem: Any) -> Method:
            return at_divergence(
                problem, in_trust_region(problem, size, regularizer, steps), 1e-2 / steps, most=most_rate(limit, steps)
            )

        return limited(problem, size, limit, method)

    def trusted(lengths: Tree) -> Method:
        def make(rate: Scalar) -> Method:
            optimizer = proximal_adam(regularizer, rate, SHORT_MEMORY, lengths)
            return reuse(problem, size, optimizer, steps=1, clip=CLIP, radius=trust_radius(regularizer))

        return at_divergence(problem, make, 1e-2, lengths=lengths)

    def chained(lengths: Tree) -> Method:
        def estimating(smoothing: Any) -> Method:
            build = estimator if traits.score_term else functools.partial(zeroth_order, smoothing=smoothing)
            return build(problem, size) if limit is None else lagrangian(problem, limit, size, estimator=build)

        smoothing = functools.partial(_smoothing, lengths)
        first = estimating(smoothing) if sets is None else inside.narrowing(sets, smoothing, estimating)

        def make(rate: Scalar) -> Method:
            return optax.chain(first, proximal_adam(regularizer, rate, LONG_MEMORY, lengths))

        most = min(most_rate(limit), _LOGGED_RATE if traits.logged else math.inf)
        return paced(make, 1e-2, most=most, lengths=lengths)

    priced = "" if limit is None else " with a Lagrange multiplier"
    if traits.steps is not None:
        make, choice = of_policy, f"{batch}, {steps} proximal Adam steps on each batch{priced}, in a trust region"
    elif limit is None and traits.score_term and not traits.only_rows:
        make, choice = trusted, f"{batch}, 1 proximal Adam step on each batch, in a trust region"
    else:
        make, choice = chained, f"{estimator.__name__}{priced} on {batch}, then proximal Adam"
    if traits.risk:
        choice += f"; a quantile is that of the last {risk.POOLED_BATCHES} batches"
    method = make(None)  # which checks the arguments now
    if traits.steps is not None:
        return method, choice + ("" if traits.critic else CENTRED)
    if not (traits.score_term or traits.differentiable):  # a search would call a Python score often, and far away
        return method, choice
    size_measured = problem.lanes(min(size, MEASURED)).size
    choice += f"; the first step measures the variables' units on {size_measured} more {noun}"
    return measuring(problem, size_measured, make), choice


def _with_fading_bias(problem: Any) -> BaseProblem:
    """Leans on the critic and on nearby rewards at first, and less and less."""
    if problem.traits.critic:
        return problem
    if problem.traits.steps <= SHORT or problem.traits.recurrent:  # a critic has no memory
        return with_critic(problem, centre=True)
    return with_critic(
        problem,
        gae_lambda=lambda count: 1 - 0.1 / (1 + count / 30),
        decay=lambda count: 1 - 0.01 / (1 + count / 100),
        centre=True,
    )


def _fading_imitation(count: Scalar) -> Scalar:
    """An action that the policy has dropped gets no gradient from J, but does from the log-likelihood."""
    return 10 * jax.nn.relu(1 - count / _IMITATION) ** 2


def _smoothing(lengths: Tree, count: Scalar) -> Tree:
    spread = 0.3 / (1 + count / 30) ** 0.25
    return spread if lengths is None else jax.tree.map(lambda length: spread * length, lengths)
