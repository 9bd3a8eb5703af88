"""One step of any method."""

from __future__ import annotations

import itertools

import jax
import jax.numpy as jnp
import optax

from regrew.core import chain, checks, keys, programs, reports
from regrew.core.control import everywhere
from regrew.core.params import as_params, statistics_of, with_statistics
from regrew.core.reports import Count, Report, Status
from regrew.core.types import Array, Key, Method, Metrics, Params, Tree

_DROP_STATE = {
    optax.MultiStepsState: "optax.MultiSteps",
    optax.ApplyIfFiniteState: "optax.apply_if_finite",
    optax.ConditionallyTransformState: "optax.conditionally_transform",
    optax.ConditionallyMaskState: "optax.conditionally_mask",
}


def step(method: Method, params: Params, state: Tree, key: Key) -> tuple[Params, Tree, Metrics]:
    """Takes one step from `state`, which starts as `method.init(params)`. It is pure.

    The metrics hold the method's own, the running totals "samples" and "env_steps", and "status", an
    `rg.Status` as an integer. Called eagerly it traces the method each time, so in a loop, wrap it in `jax.jit`.

    Args:
        method: Any optax transform that begins with an estimator.
        params: The parameters θ.
        state: The method's state.
        key: A PRNG key.

    Returns:
        The new parameters, the new state, and a dict of metrics.

    >>> import jax, optax, regrew as rg
    >>> problem = rg.finite_sum(lambda x, row: (x - row) ** 2, [1.0, 3.0])
    >>> method = optax.chain(rg.score_function(problem, 2), optax.sgd(0.25))
    >>> params, state, metrics = rg.step(method, 0.0, method.init(0.0), jax.random.key(0))
    >>> float(params), float(metrics["reward"])
    (1.0, -5.0)
    """

    def run(params: Params, state: Tree, key: Key) -> tuple[Params, Tree, Metrics]:
        params, state, report = reported_step(method, params, state, key)
        return params, state, report.flat() | {"status": report.status}

    return programs.call(run, as_params(params), state, checks.key(key), owner=method.update)


def reported_step(method: Method, params: Params, state: Tree, key: Key) -> tuple[Params, Tree, Report]:
    for kind, name in _DROP_STATE.items():
        inside = reports.find(Report, [wrapper._asdict() for wrapper in reports.find(kind, state)])
        if any(report.counts or report.solution is None for report in inside):  # fista's holds only its point
            raise ValueError(
                f"{name} discards the state of some steps, and an estimator's state holds its counts and "
                "memory. Wrap only the optimizer, or use a larger batch"
            )
    update = optax.with_extra_args_support(method).update
    zeros, before = optax.tree.zeros_like(params), state
    updates, state = chain.with_notes(lambda notes: update(zeros, before, params, key=key, notes=notes), before)
    report = reports.merged(state)
    statistics = statistics_of(params) if report.statistics is None else report.statistics
    moved = with_statistics(_applied(params, updates, key), statistics)

    # A parameter may be infinite from the start, as a forbidden action's logit is.
    sound = everywhere(lambda new, old: jnp.isfinite(new) | (new == old), moved, params)
    status = jnp.where(sound, Status.OK, Status.NOT_FINITE).astype(jnp.int32)
    status = status if report.status is None else jnp.maximum(status, report.status)
    return (
        moved,
        state,
        Report(report.metrics, {"samples": Count.of(), "env_steps": Count.of()} | report.counts, status),
    )


def _applied(params: Params, updates: Params, key: Key) -> Params:
    """A half-precision parameter ignores an update below its last digit, so that digit moves with the same mean."""
    streams = itertools.count()

    def rounded(x: Array, update: Array, moved: Array) -> Array:
        if x.dtype.itemsize >= 4:
            return moved
        neighbour = jnp.nextafter(jax.lax.stop_gradient(x), jnp.where(update < 0, -jnp.inf, jnp.inf).astype(x.dtype))
        share = jnp.abs(checks.precise(update) / (checks.precise(neighbour) - checks.precise(x)))
        draws = jax.random.uniform(jax.random.fold_in(jax.random.fold_in(key, keys.ROUNDING), next(streams)), x.shape)
        return jnp.where(share <= 0.5, jnp.where(draws < share, neighbour, x), moved)

    return jax.tree.map(rounded, params, updates, optax.apply_updates(params, updates))


def solution(params: Params, state: Tree) -> Params:
    """Finds the point to report, in a loop of your own.

    Some methods sample at an extrapolated point, or report an average.

    Args:
        params: The last iterate.
        state: The method's state.

    Returns:
        That point, which for most methods is `params`.

    >>> import optax, regrew as rg
    >>> rg.solution(2.0, optax.sgd(0.1).init(2.0))
    2.0
    """
    point = reports.merged(state).solution
    return params if point is None else with_statistics(point, statistics_of(params))
