"""Reaching a `prox.sparsity` by degrees, with a penalty whose strength is a Lagrange multiplier.

At most k groups differ from zero exactly when the norms of all but the k largest sum to 0. So that sum, the trimmed
lasso (Gotoh, Takeda and Tono, 2018), is an exact penalty. At first the largest are penalized too, as in the lasso,
so that groups stay for their use and not for the luck of their start.
"""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from regrew import prox
from regrew.core import moments
from regrew.core.params import as_params
from regrew.core.reports import Report
from regrew.core.types import Array, Method, Params, Tree
from regrew.prox.leaves import Leaves, flatten, pick
from regrew.prox.regularizer import Regularizer
from regrew.prox.sizes import Quota
from regrew.proximal.updates import widened

_FIRST, _ENOUGH, _MOST = 0.003, 1.0, 1e3  # strengths, in units of a group's usual gradient
_HOLDING = 10.0  # the first strength for parameters that have their size already
_SHUT = 1e6  # times the strength, once that is enough and the size is met, so that no outlier revives a group
_MEMORY = 0.99  # of the usual gradient, and of an excess


class Multiplier(NamedTuple):
    relative: Array  # the strength over `gradient`; 0 before the first step
    gradient: Array  # the running root mean square of the groups' gradients
    pressure: Array  # 1 while there is an excess, after which it fades


class State(NamedTuple):
    inner: Tree
    multipliers: list[Multiplier]
    report: Report


def pruning(sizes: Regularizer, make: Callable[[Regularizer], Method]) -> Method:
    """Runs `make(penalty)`, with the penalty that now stands for `sizes`."""

    def quotas_of(params: Params) -> tuple[Leaves, list[tuple[Quota, int]]]:
        leaves, parts = flatten(widened(params)), sizes.bind(params).parts
        return leaves, [(quota, term.steps) for term, paths in parts for quota in term.quotas(pick(leaves, paths))]  # pyright: ignore

    def init(params: Params) -> State:
        leaves, quotas = quotas_of(params := as_params(params))
        penalty = sum((_penalty(quota, quota.sizes(leaves), leaves) for quota, _ in quotas), Regularizer((), ()))
        multipliers = [Multiplier(*(jnp.zeros(()) for _ in Multiplier._fields)) for _ in quotas]
        return State(
            make(penalty).init(params), multipliers, Report({"strength": jnp.zeros(()), "excess": jnp.int32(0)})
        )

    def update(updates: Tree, state: State, params: Params = None, **extra: Any) -> tuple[Tree, State]:
        if params is None:
            raise TypeError("proximal needs the parameters: update(updates, state, params)")
        leaves, quotas = quotas_of(jax.lax.stop_gradient(as_params(params)))
        gradient, penalty = flatten(widened(jax.lax.stop_gradient(as_params(updates)))), Regularizer((), ())
        multipliers, excess = [], jnp.int32(0)
        for (quota, steps), multiplier in zip(quotas, state.multipliers, strict=True):
            norms = quota.sizes(leaves)
            chosen = quota.chosen(norms)
            outside = jnp.where(norms.any(), norms.sum(where=~chosen) / moments.unit(norms.sum()), 1)
            multipliers.append(new := _moved(multiplier, outside, quota.sizes(gradient), steps))
            others = jnp.where((outside == 0) & (new.relative >= _ENOUGH), _SHUT, 1)
            strengths = new.relative * new.gradient * jnp.where(chosen, jnp.minimum(2 * outside, 1), others)
            penalty += _penalty(quota, strengths, leaves)
            excess += jnp.sum((norms > 0) & ~chosen, dtype=jnp.int32)
        updates, inner = make(penalty).update(updates, state.inner, params, **extra)
        strength = jnp.stack([multiplier.relative * multiplier.gradient for multiplier in multipliers]).max()
        return updates, State(inner, multipliers, Report({"strength": strength, "excess": excess}))

    return Method(init, update)  # pyright: ignore


def _moved(old: Multiplier, outside: Array, gradients: Array, steps: int) -> Multiplier:
    """`outside` is the share of the norms' sum that exceeds the size."""
    now = moments.root_mean_square(gradients, jnp.mean)
    gradient = jnp.where(old.gradient > 0, moments.blended(old.gradient, now, 1 - _MEMORY), now)
    pressure = jnp.maximum(_MEMORY * old.pressure, outside > 0)
    relative = jnp.where(old.relative > 0, old.relative, jnp.where(outside < _FIRST, _HOLDING, _FIRST))
    relative *= jnp.exp(pressure * (now > 0) * math.log(_ENOUGH / _FIRST) / steps)
    new = Multiplier(jnp.minimum(relative, _MOST), gradient, pressure)
    return jax.tree.map(lambda new, old: jnp.where(jnp.isfinite(now), new, old).astype(old.dtype), new, old)


def _penalty(quota: Quota, strengths: Array, leaves: Leaves) -> Regularizer:
    """Returns the lasso, or the group lasso, with a strength for each group."""
    own = dict(quota.laid_out(strengths, leaves))
    penalty = prox.l1(own) if quota.axis is None else prox.group_lasso(own, quota.axis)
    return penalty.on("|".join(f"^{re.escape(path)}$" for path in quota.paths))
