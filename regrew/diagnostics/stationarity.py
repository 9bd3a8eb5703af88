"""How far a point is from stationary, with an interval."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from regrew.core import checks, moments, programs
from regrew.core.params import as_params
from regrew.core.types import Array, Key, Params, Scalar
from regrew.estimators.base import gradient
from regrew.problems import base
from regrew.prox import Regularizer
from regrew.prox.optimality import gradient_mapping, subdifferential_distance

_GROUPS = 32


class Stationarity(NamedTuple):
    """An estimate, and an interval that holds the true value at least 95% of the time."""

    mean: Array
    low: Array
    high: Array


def stationarity(
    problem: base.BaseProblem,
    regularizer: Regularizer | None,
    params: Params,
    key: Key,
    samples: int,
    step: Scalar | None,
) -> Stationarity:
    """Estimates ‖G_η(θ)‖ = ‖prox(θ + η∇J) − θ‖ / η for η = `step`; with None, dist(0, −∇J + ∂G).

    Noise inflates a norm, so the estimate's square is corrected by the jackknife over 32 groups of samples.
    For a convex G, either quantity moves no further than ∇J does. The interval is therefore the plain estimate
    give or take a bound on the gradient's error, which holds at a kink or a stationary point too.

    To stop on it: `train(..., monitor=lambda p, k: stationarity(...)._asdict(), until=lambda m: m["high"] < ε)`.

    Args:
        problem: Any problem.
        regularizer: G, or None.
        params: The parameters θ.
        key: A PRNG key.
        samples: How many to draw.
        step: η, or None.

    Returns:
        The estimate, and the `low` and `high` ends of its interval.

    >>> import jax, jax.numpy as jnp, regrew as rg
    >>> problem = rg.finite_sum(lambda x, row: (x - row) ** 2, jnp.ones(64))
    >>> print(f"{rg.stationarity(problem, rg.prox.l1(0.5), 0.0, jax.random.key(0), 64, None).high:.2f}")
    1.50
    """
    groups = min(_GROUPS, checks.count("samples", samples, least=2))
    lanes = base.lanes_of(problem, -(-checks.count("samples", samples) // groups), score_term_for="stationarity")

    def gradients(params: Params, key: Key) -> Params:
        def one(key: Key) -> Params:
            return gradient(problem, params, problem.draw(params, problem.start(params, lanes), key, lanes)[0])[0]

        return jax.lax.map(one, jax.random.split(key, groups))

    def summary(params: Params, parts: Params, step: Scalar | None) -> Stationarity:
        def norm(ascent: Params) -> Array:
            if step is None:
                return subdifferential_distance(regularizer, params, optax.tree.scale(-1, ascent))
            return moments.norm(gradient_mapping(regularizer, params, ascent, step))

        mean = jax.tree.map(lambda leaf: leaf.mean(0), parts)
        deviations = optax.tree.sub(parts, mean)
        plain, others = norm(mean), jax.vmap(norm)(optax.tree.add_scale(mean, -1 / (groups - 1), deviations))
        unit = moments.unit(others.max())
        bias = (groups - 1) * jnp.mean((others / unit) ** 2 - (plain / unit) ** 2)
        corrected = unit * jnp.sqrt(jnp.maximum((plain / unit) ** 2 - bias, 0))
        radius = _quantile(groups - 1) * moments.norm(deviations) / (groups * (groups - 1)) ** 0.5
        low, high = jnp.maximum(plain - radius, 0), plain + radius
        return Stationarity(jnp.clip(corrected, low, high), low, high)

    if step is not None:
        checks.positive("step", step)
    params = as_params(params)
    parts = programs.call(gradients, params, checks.key(key), owner=problem)
    return programs.call(summary, params, parts, step)


def _quantile(freedom: int) -> float:
    """Returns a little more than Student's two-sided 97% point, which leaves a margin for skewed gradients.

    In several dimensions the error's norm is only more concentrated than in one.
    """
    return 2.17 * (1 + 1.43 / freedom + 4 / freedom**2 + 5.7 / freedom**4)
