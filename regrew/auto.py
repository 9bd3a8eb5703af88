"""The method that we recommend, put together from the library's own pieces."""

import functools
import math
from typing import Any

import jax.numpy as jnp
import optax

from regrew.constraints import lagrangian
from regrew.core.types import Method, Scalar
from regrew.episodes.segments import segments
from regrew.episodes.with_critic import with_critic
from regrew.estimators.pacing import paced
from regrew.estimators.page import page
from regrew.estimators.perturbation import zeroth_order
from regrew.estimators.reuse import reuse
from regrew.estimators.score_function import score_function
from regrew.problems.base import BaseProblem, Traits, lanes_of
from regrew.prox import Regularizer
from regrew.proximal import proximal

_SAMPLES = 256  # in a batch; or steps, in a batch of segments
_EPISODE_STEPS = 2048  # in a batch of whole episodes, if they run to their limit
_ALL_ROWS = 4096  # a finite sum no longer than this is one batch
_SHORT = 64  # episodes no longer than this are never cut
_DIVERGENCE = 0.03  # for each decision and batch
_RADIUS = 3 * _DIVERGENCE
_CLIP = 0.2
_ADAM = functools.partial(optax.adam, b2=0.99)  # forgets a poor start soon, but needs a trust region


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

    It is Adam under `proximal`, at a rate that steers itself (the history's "learning_rate"). Long episodes are
    learned from in segments, with a critic. With a regularizer or a limit it uses whole episodes, and
    anneals away whatever biases the gradient, so that a strength means what it says.

    Args:
        problem: Any problem.
        regularizer: G, or None.
        limit: A bound on the expected cost, or one for each cost.
        batch_size: Samples, rows, episodes or lanes of segments for each step; raise it on an accelerator.
    """
    lanes_of(problem, 1 if batch_size is None else batch_size)
    if regularizer is None and limit is None and _suits_segments(problem.traits):
        method, choice = _in_segments(problem, batch_size)
    else:
        method, choice = _on_whole_samples(problem, regularizer, limit, batch_size)
    method = Recommendation(*method)
    method.choice = choice
    return method


def _suits_segments(traits: Traits) -> bool:
    long = traits.time_limited and (traits.steps or 0) > _SHORT
    return long and traits.restartable and not (traits.recurrent or traits.critic)


def _in_segments(problem: Any, size: int | None) -> tuple[Method, str]:
    lanes: int = size or problem.traits.capacity or 8
    length = 2 * max(_SAMPLES // (2 * lanes), 16)
    problem = segments(problem, length, explore=True)

    def fading(first: float) -> optax.Schedule:
        return lambda count: first / (1 + count / 30) ** 0.5

    def make(rate: Scalar) -> Method:
        optimizer = proximal(None, rate, _ADAM)
        return reuse(problem, lanes, optimizer, steps=8, minibatches=2, clip=_CLIP, radius=_RADIUS)

    method = paced(make, 1e-3, divergence=fading(_DIVERGENCE), ceiling=fading(6e-3))
    return (
        method,
        f"{lanes} segments of {length} steps with a critic, 8 clipped Adam steps on each batch, in a trust region",
    )


def _on_whole_samples(
    problem: Any, regularizer: Regularizer | None, limit: Any, size: int | None
) -> tuple[Method, str]:
    traits, steps, noun = problem.traits, 1, "samples"
    estimator = score_function if traits.score_term else _zeroth_order
    if traits.segmented:
        size, steps, noun = size or traits.capacity or 8, 4, "segments"
    elif traits.steps is not None:
        size = size or max(min(_EPISODE_STEPS // traits.steps, _SAMPLES), traits.capacity or 0, 4)
        problem, steps, noun = _with_fading_bias(problem), 4, "whole episodes with a critic"
    elif traits.only_rows and traits.score_term and not traits.logged and not size and traits.rows <= _ALL_ROWS:
        size, noun, estimator = traits.rows, "rows", page  # its refreshes are exact, so its noise fades
    elif traits.rows is not None:
        size, noun = size or max(_SAMPLES // traits.samples_per_row, 1), "rows"
    size = size or _SAMPLES
    batch = f"{problem.lanes(size).size} {noun}"

    if limit is None and traits.score_term and not traits.only_rows:

        def make(rate: Scalar) -> Method:
            optimizer = proximal(regularizer, rate, _ADAM)
            return reuse(problem, size, optimizer, steps=steps, clip=_CLIP, radius=_radius(regularizer))

        method = paced(make, 1e-2 / steps, divergence=optax.constant_schedule(_DIVERGENCE))
        return (
            method,
            f"{batch}, {steps} proximal Adam step{'s' * (steps > 1)} on each batch, in a trust region",
        )

    most = math.inf if limit is None else 0.03  # θ must not outrun the multiplier
    first = estimator(problem, size) if limit is None else lagrangian(problem, limit, size, estimator=estimator)
    method = paced(lambda rate: optax.chain(first, proximal(regularizer, rate, optax.adam)), 1e-2, most=most)
    name = estimator.__name__.strip("_") + (" with a Lagrange multiplier" if limit is not None else "")
    return method, f"{name} on {batch}, then proximal Adam"


def _radius(regularizer: Regularizer | None) -> Any:
    """A shortened step would stay outside a set that it starts outside of, and could leave one that is not convex."""
    if regularizer is None:
        return _RADIUS
    if not regularizer.convex:
        return None
    return lambda params: jnp.where(jnp.isfinite(regularizer.value(params)), _RADIUS, jnp.inf)


def _with_fading_bias(problem: Any) -> BaseProblem:
    """Leans on the critic and on nearby rewards at first, and less and less."""
    if problem.traits.critic:
        return problem
    if problem.traits.steps <= _SHORT or problem.traits.recurrent:  # a critic has no memory
        return with_critic(problem)
    return with_critic(
        problem,
        gae_lambda=lambda count: 1 - 0.1 / (1 + count / 30),
        decay=lambda count: 1 - 0.01 / (1 + count / 100),
    )


def _zeroth_order(problem: BaseProblem, size: int) -> Method:
    return zeroth_order(problem, size, lambda count: 0.3 / (1 + count / 30) ** 0.25)
