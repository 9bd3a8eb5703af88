"""Reporting a recent average of a policy's iterates, which wander far more than it does."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from regrew.auto.inside import sets_of
from regrew.auto.steps import immediate
from regrew.core.checks import precise
from regrew.core.params import as_params, trained
from regrew.core.reports import Report, merged
from regrew.core.types import Array, Method, Params, Tree
from regrew.prox import Regularizer

_POWER = 15  # the environment's step t counts t¹⁵, so the average lags by about a seventeenth of the run


class State(NamedTuple):
    inner: Tree
    mean: Params  # in at least single precision
    report: Report


def averaged(method: Method, regularizer: Regularizer | None) -> Method:
    """Runs a whole method, and reports the average as its solution, with the iterate's zeros and in G's sets."""
    sets = sets_of(immediate(regularizer))

    def init(params: Params) -> State:
        point = trained(as_params(params))
        mean, solution = jax.tree.map(jnp.copy, (jax.tree.map(precise, point), point))  # to be donated
        return State(method.init(params), mean, Report(solution=solution))

    def update(updates: Tree, state: State, params: Params = None, **extra: Any) -> tuple[Tree, State]:
        updates, inner = method.update(updates, state.inner, params, **extra)
        before, after = (merged(one).counts["env_steps"] for one in (state.inner, inner))
        share = 1 - (1 - after.minus(before).approximate() / after.approximate()) ** (_POWER + 1)

        def mixed(mean: Array, new: Array) -> Array:
            mean = jnp.where(new == mean, mean, mean + share * (new - mean)).astype(mean.dtype)
            return mean if regularizer is None else jnp.where(new == 0, 0, mean)

        point = optax.apply_updates(trained(as_params(params)), trained(updates))
        mean = jax.tree.map(mixed, state.mean, point)
        solution = optax.tree.cast_like(mean, point)
        return updates, State(inner, mean, Report(solution=sets.prox(solution) if sets else solution))

    return Method(init, update)  # pyright: ignore
