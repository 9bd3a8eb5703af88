"""Which estimator gives the most accuracy for a sample, and for a second."""

from __future__ import annotations

import time
from collections.abc import Mapping

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

from regrew.core import checks, moments, programs, reports
from regrew.core.params import as_params
from regrew.core.types import Array, Key, Method, Params, Tree


def compare(
    estimators: Mapping[str, Method], params: Params, key: Key, repeats: int = 100, *, previous: Params = None
) -> dict[str, np.ndarray]:
    """Measures each estimator's update at `params`, `repeats` times; `pandas.DataFrame` shows the result.

    The columns are "variance" (summed over the parameters), the "samples" and warm "seconds" of an update, and
    the variance times each: "variance_per_sample" and "variance_per_second", where less is better. With
    `previous`, each estimator has first taken a step there, so a variance-reduced one shows its correction.

    Args:
        estimators: By name.
        params: The parameters θ.
        key: A PRNG key.
        repeats: The updates that each is measured on.
        previous: The parameters of the step before, or None.

    Returns:
        A table of those columns, for `pandas.DataFrame`.

    >>> import jax, jax.numpy as jnp, regrew as rg
    >>> problem = rg.finite_sum(lambda x, row: x * row, jnp.arange(100.0))
    >>> estimators = {"small": rg.score_function(problem, 4), "large": rg.score_function(problem, 64)}
    >>> table = rg.compare(estimators, 0.0, jax.random.key(0))
    """
    params, keys = (
        as_params(params),
        jax.random.split(checks.key(key), checks.count("repeats", repeats, least=2) + 1),
    )
    rows = [_measured(estimator, params, previous, keys) for estimator in estimators.values()]
    variance, samples, seconds = np.array(rows).T
    measured = {
        "estimator": np.array(list(estimators)),
        "variance": variance,
        "samples": samples,
        "seconds": seconds,
    }
    return measured | {"variance_per_sample": variance * samples, "variance_per_second": variance * seconds}


def _measured(estimator: Method, params: Params, previous: Params, keys: Key) -> tuple[float, float, float]:
    def prepare(params: Params, previous: Params, key: Key) -> Tree:
        state = estimator.init(params)
        return state if previous is None else estimator.update(None, state, previous, key=key)[1]  # pyright: ignore

    def samples(state: Tree) -> Array:
        return reports.merged(state).counts["samples"].approximate()

    def repeat(state: Tree, params: Params, keys: Key) -> tuple[Array, Array]:
        def once(key: Key) -> tuple[Array, Array]:
            gradient, after = estimator.update(None, state, params, key=key)  # pyright: ignore
            return ravel_pytree(gradient)[0], samples(after) - samples(state)

        gradients, drawn = jax.lax.map(once, keys)
        return moments.norm(gradients - gradients.mean(0)), drawn.mean()

    state = programs.call(prepare, params, as_params(previous), keys[0], owner=estimator.update)
    repeated = programs.compiled(repeat, state, params, keys[1:])
    for _ in range(2):  # the first call compiles
        began = time.perf_counter()
        scatter, drawn = map(float, repeated(state, params, keys[1:]))
    variance = scatter**2 / (len(keys) - 2)  # pyright: ignore
    return variance, drawn, (time.perf_counter() - began) / (len(keys) - 1)  # pyright: ignore
