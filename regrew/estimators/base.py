"""What every estimator shares: the gradient of the surrogate, and its place in an optax chain."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from regrew.core import chain, programs
from regrew.core.control import everywhere, zeros_of
from regrew.core.params import as_params
from regrew.core.reports import Report, Status
from regrew.core.types import Array, Key, Method, Params, Scalar, Tree
from regrew.problems import risk
from regrew.problems.base import BaseProblem
from regrew.problems.lanes import Lanes
from regrew.problems.surrogate import FRESH, Terms, Weighting


def configured(problem: BaseProblem, baseline: bool, top: Scalar, bottom: Scalar, batches: int = 1) -> BaseProblem:
    """Applies the options that the score-function estimators share. The quantile of `bottom` is of `batches`."""
    if tail := risk.tail_of(top, bottom, batches):
        problem = problem.replace(tail=tail)
    return problem if baseline else problem.replace(baseline=False)


def gradient(problem: BaseProblem, params: Params, batch: Any, weighting: Weighting = FRESH) -> tuple[Params, Terms]:
    """Differentiates a problem's surrogate on a batch.

    Args:
        problem: Any problem.
        params: The parameters θ.
        batch: From `problem.draw`.
        weighting: How to weigh decisions. The default is for `params` at which the batch was drawn.

    Returns:
        ∇Ĵ(params; batch), and the surrogate's `Terms`.

    >>> import jax, regrew as rg
    >>> problem, lanes = rg.finite_sum(lambda x, row: x * row, [1.0, 3.0]), rg.extend.Lanes(2)
    >>> batch, memory, report = problem.draw(0.0, problem.start(0.0, lanes), jax.random.key(0), lanes)
    >>> float(rg.extend.gradient(problem, 0.0, batch)[0])
    -2.0
    """

    def reward(params: Params) -> tuple[Array, Terms]:
        terms = problem.surrogate(params, batch, weighting)
        return terms.values[:, 0].sum(), terms

    return jax.grad(reward, has_aux=True)(params)


def first_report(problem: BaseProblem, params: Params, memory: Tree, lanes: Lanes) -> Report:
    """Returns the report before any draw: zeros in the shapes that a draw will give.

    Args:
        problem: Any problem.
        params: The parameters θ.
        memory: From `problem.start`.
        lanes: The batch's lanes.

    Returns:
        A `Report`.

    >>> import regrew as rg
    >>> problem, lanes = rg.finite_sum(lambda x, row: x * row, [1.0, 3.0]), rg.extend.Lanes(2)
    >>> float(rg.extend.first_report(problem, 0.0, problem.start(0.0, lanes), lanes).metrics["reward"])
    0.0
    """
    report = zeros_of(lambda: problem.draw(params, memory, jax.random.key(0), lanes)[2])
    return report._replace(status=jnp.int32(Status.OK))


def with_status(report: Report, ascent: Params) -> Report:
    """Marks the report if the gradient or the reward is not finite: a prox or a clip could hide that.

    Args:
        report: A draw's report.
        ascent: The gradient.

    Returns:
        The report, with its status.

    >>> import jax.numpy as jnp, regrew as rg
    >>> report = rg.extend.draw_report(jnp.array(1.0), None, 16)
    >>> rg.Status(int(rg.extend.with_status(report, jnp.array(jnp.nan)).status)).name
    'NOT_FINITE'
    """
    finite = everywhere(jnp.isfinite, (ascent, report.metrics["reward"]))
    return report._replace(status=jnp.where(finite, Status.OK, Status.NOT_FINITE).astype(jnp.int32))


def loss_gradient(updates: Tree, ascent: Params) -> Params:
    """Returns updates − ∇J."""
    return jax.tree.map(jnp.negative, ascent) if updates is None else optax.tree.sub(updates, ascent)


def sampling(init: Callable[[Params], Tree], advance: Callable[..., tuple[Tree, Tree]], *, estimates: bool) -> Method:
    """Makes a transform from `advance(updates, state, params, key) -> (updates, state)`.

    It `estimates` if what it gives is a gradient; otherwise it is a whole method, and gives moves.
    """

    def update(updates: Tree, state: Tree, params: Params = None, **extra: Any) -> tuple[Tree, Tree]:
        updates = as_params(updates)
        key, notes = chain.claim_key(updates, extra)
        if params is None:
            raise TypeError("an estimator samples at the parameters: update(updates, state, params, key=key)")
        updates, state = programs.call(advance, updates, state, as_params(params), key, owner=advance)
        notes.emit(updates if estimates else None)
        return updates, state

    return Method(lambda params: programs.call(init, as_params(params)), update)  # pyright: ignore


def estimator(init: Callable[[Params], Tree], estimate: Callable[[Tree, Params, Key], tuple[Params, Tree]]) -> Method:
    """Makes an optax transform that adds −∇J to its incoming updates.

    Args:
        init: `(params) -> state`. A `Report` anywhere in the state reaches the history.
        estimate: `(state, params, key) -> (∇J, state)`.

    Returns:
        The transform, whose `update` takes `key=`.

    >>> import jax, regrew as rg
    >>> exact = rg.extend.estimator(lambda params: (), lambda state, params, key: (2 - params, state))
    >>> float(exact.update(0.0, (), 0.5, key=jax.random.key(0))[0])
    -1.5
    """

    def advance(updates: Tree, state: Tree, params: Params, key: Key) -> tuple[Params, Tree]:
        ascent, state = estimate(state, params, key)
        return loss_gradient(updates, ascent), state

    return sampling(init, advance, estimates=True)
