"""The optimizer and the trust region that `auto`'s recipes share."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from regrew.constraints import lagrangian
from regrew.core import moments
from regrew.core.types import Method, Scalar, Tree
from regrew.estimators.adam import adam
from regrew.estimators.pacing import paced
from regrew.estimators.reuse import reuse
from regrew.problems.base import Traits
from regrew.prox import Regularizer, sizes
from regrew.prox.leaves import flatten, pick
from regrew.prox.regularizer import or_zero
from regrew.proximal import proximal

SAMPLES = 256  # in a batch; or steps, in a batch of segments
_EPISODE_STEPS = 2048  # in a batch of whole episodes, if they run to their limit
SHORT = 64  # episodes no longer than this are never cut
DIVERGENCE = 0.03  # for each decision and batch
RADIUS = 3 * DIVERGENCE
CLIP = 0.2
CENTRED = "; a constant that dwarfs the differences between rewards is kept out of the critic"
LONG_MEMORY = 0.999  # Adam's β₂
SHORT_MEMORY = 0.99  # forgets a poor start soon, but needs a trust region
_SPREAD_RATE = 20.0  # times that of the weights


def proximal_adam(regularizer: Regularizer | None, rate: Scalar, memory: float, lengths: Tree = None) -> Method:
    """`proximal` lets G move an entry by about its rate, so that is given in the longest length that G covers."""
    longest = 1.0
    if regularizer is not None and lengths is not None:
        longest = moments.unit(moments.largest(pick(flatten(lengths), regularizer.bind(lengths).paths)))
    return proximal(regularizer, rate * longest, lambda _: adam(rate, memory, lengths))


def policy_adam(regularizer: Regularizer | None, rate: Scalar) -> Method:
    """For a policy in a trust region. Its many weights move the mean together, so the spread needs a higher rate."""

    def lengths(tree: Any) -> Tree:
        ones = jax.tree.map(lambda _: 1.0, tree)
        return ones._replace(log_std=jax.tree.map(lambda _: _SPREAD_RATE, tree.log_std))

    return proximal(regularizer, rate, lambda _: adam(rate, SHORT_MEMORY, lengths))


def trust_radius(regularizer: Regularizer | None) -> Any:
    """A shortened step would stay outside a set that it starts outside of, and could leave one that is not convex."""
    if not (own := immediate(regularizer)).terms:
        return RADIUS
    if not own.convex:
        return None
    return lambda params: jnp.where(jnp.isfinite(own.value(params)), RADIUS, jnp.inf)


def immediate(regularizer: Regularizer | None) -> Regularizer:
    """Returns the terms that hold from the first step on, which a `sparsity` does not."""
    return sizes.split(or_zero(regularizer))[1]


def limited(problem: Any, size: int, limit: Any, method: Callable[[Any], Method]) -> Method:
    """Returns `method(problem)`, a whole method, under a Lagrange multiplier if there is a limit."""
    return method(problem) if limit is None else lagrangian(problem, limit, size, estimator=lambda own, _: method(own))


def in_trust_region(
    problem: Any, size: int, regularizer: Regularizer | None, steps: int, minibatches: int = 1
) -> Callable[[Scalar], Method]:
    """Returns, for a rate, clipped steps of a policy on each batch."""
    regularizer = regularizer and sizes.stretched(regularizer, steps)
    options = {"steps": steps, "minibatches": minibatches, "clip": CLIP, "radius": trust_radius(regularizer)}
    return lambda rate: reuse(problem, size, policy_adam(regularizer, rate), **options)


def at_divergence(problem: Any, make: Callable[[Scalar], Method], rate: float, **options: Any) -> Method:
    """Steers the rate by the divergence, and by the moves of θ, though not those of a multiplier. See `paced`."""
    options["watched"] = lambda params: problem.separate(params)[0]
    options.setdefault("divergence", optax.constant_schedule(DIVERGENCE))
    return paced(make, rate, **options)


def falling(first: float, halving: float) -> optax.Schedule:
    """Returns a schedule that is half of `first` after `halving` steps, and falls as 1/t."""
    return lambda count: first / (1 + count / halving)


def most_rate(limit: Any, steps: int = 1) -> float:
    """θ must not outrun a multiplier, or the cost would swing about its limit."""
    return math.inf if limit is None else 0.03 / steps


def episodes_in_batch(traits: Traits) -> int:
    return max(min(_EPISODE_STEPS // (traits.steps or 1), SAMPLES), traits.capacity or 0, 4)
