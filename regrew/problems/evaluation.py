"""Looking at a problem: its samples, its expected reward, and that reward as a function to differentiate."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from regrew.core import checks, programs
from regrew.core.moments import centre, root_mean_square
from regrew.core.params import as_params
from regrew.core.types import Array, Key, Params
from regrew.problems import base
from regrew.problems.surrogate import EXACT


class Evaluation(NamedTuple):
    """The mean of R and its standard error; likewise the cost; for episodes, the undiscounted return and metrics."""

    mean: Array
    stderr: Array
    cost: Array | None = None
    cost_stderr: Array | None = None
    undiscounted: Array | None = None
    metrics: dict[str, Array] | None = None


def draw(problem: base.BaseProblem, params: Params, key: Key, samples: int) -> base.Samples:
    """Draws samples, to look at. `score_function` with the same key and batch size sees these very ones.

    Args:
        problem: Any problem.
        params: The parameters θ.
        key: A PRNG key.
        samples: How many to draw.

    Returns:
        A record of `.x` (the samples or trajectories), `.log_prob`, `.reward` and `.cost`, each with a row for each
        sample.

    >>> import jax, regrew as rg
    >>> problem, key = rg.episodes("CartPole-v1", horizon=5), jax.random.key(0)
    >>> rg.draw(problem, problem.init(key), key, 2).reward
    Array([5., 5.], dtype=float32)
    """
    lanes = base.lanes_of(problem, samples, "samples")
    return programs.call(problem.samples, as_params(params), checks.key(key), lanes, owner=problem)


def evaluate(problem: base.BaseProblem, params: Params, key: Key, samples: int, *, greedy: bool = False) -> Evaluation:
    """Estimates J, without G, from fresh samples. Episodes are not kept, so their length costs no memory.

    Args:
        problem: Any problem.
        params: Where to evaluate it.
        key: A PRNG key.
        samples: How many to draw. One has an infinite standard error.
        greedy: For episodes, whether to take the policy's mode and not sample from it.

    Returns:
        `.mean` and `.stderr`; `.cost` and `.cost_stderr`; and for episodes, `.undiscounted` and `.metrics`.

    >>> import jax, regrew as rg
    >>> problem = rg.Problem(lambda mean, key: mean, None, score=lambda x: x**2)
    >>> float(rg.evaluate(problem, 3.0, jax.random.key(0), 4).mean)
    9.0
    """
    lanes = base.lanes_of(problem, samples, "samples")
    episodic = problem.traits.steps is not None
    if greedy and not episodic:
        raise ValueError("greedy scores a policy's mode, so it needs a problem made by rg.episodes")
    scored = problem.replace(greedy=greedy, trajectories=False) if episodic else problem
    over_samples = functools.partial(jnp.mean, axis=0)

    def run(params: Params, key: Key) -> Evaluation:
        drawn = scored.samples(params, key, lanes)
        metrics = jax.tree.map(over_samples, drawn.x) if episodic else None

        def moments(values: Array | None) -> tuple[Array, Array] | tuple[None, None]:
            if values is None:
                return None, None
            values = values.mean(1) if drawn.reward.ndim > 1 else values  # a row's samples are not independent
            mean = centre(values, over_samples)
            if lanes.size == 1:
                return mean, jnp.full_like(mean, jnp.inf)
            return mean, root_mean_square(values - mean, over_samples) / (lanes.size - 1) ** 0.5

        reward = moments(drawn.reward) if drawn.estimate is None else drawn.estimate[0]
        return Evaluation(*reward, *moments(drawn.cost), moments(drawn.undiscounted)[0], metrics)  # pyright: ignore

    return programs.call(run, as_params(params), checks.key(key), owner=problem)


def expectation(problem: base.BaseProblem, batch_size: int) -> Callable[[Params, Key], Array]:
    """Returns f(params, key), an estimate of J whose derivatives of every order are unbiased for J's.

    Args:
        problem: Any problem.
        batch_size: The samples of each estimate.

    Returns:
        The function f, which `jax.grad` and `jax.hessian` take.

    >>> import jax, regrew as rg
    >>> problem = rg.Problem(
    ...     lambda mean, key: mean + jax.random.normal(key),
    ...     lambda mean, x: -((x - mean) ** 2) / 2,
    ...     score=lambda x: x**2,
    ... )
    >>> second = jax.jit(jax.hessian(rg.expectation(problem, 100_000)))
    >>> round(float(second(1.0, jax.random.key(0))))
    2
    """
    lanes = base.lanes_of(problem, batch_size, score_term_for="expectation")

    def run(params: Params, key: Key) -> Array:
        fixed = jax.lax.stop_gradient(params)
        batch, _, _ = problem.draw(fixed, problem.start(fixed, lanes), key, lanes)
        return problem.surrogate(params, jax.lax.stop_gradient(batch), EXACT).values[:, 0].sum()

    return lambda params, key: programs.call(run, as_params(params), checks.key(key), owner=problem)
