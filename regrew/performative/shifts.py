"""Performative problems: from a sampler, or from a data set and the way that it responds."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from regrew.core import checks, labels, reading
from regrew.core.types import Array, Key, Params, Scalar, Tree
from regrew.problems.base import Traits
from regrew.problems.data import Rows, aligned, as_column, entries, with_entry
from regrew.problems.sampled import Function, Problem, conditional

Loss = Callable[[Params, Tree], Scalar]


def problem(sample: Function, loss: Loss, log_prob: Function | None = None) -> Problem:
    """Returns the `Problem` with z = `sample(params, key)` and the reward −`loss(params, z)`.

    `log_prob(params, z)` is needed only to find the optimum by `score_function` or `page`.

    Args:
        sample: `(params, key) -> z`.
        loss: `(params, z) -> scalar`.
        log_prob: `(params, z) -> scalar`, or None.

    Returns:
        A problem.

    >>> import jax, regrew as rg
    >>> prices = rg.performative.problem(lambda t, key: 1 + t / 4, lambda t, z: t**2 / 2 - t * z)
    >>> method = rg.performative.repeated_risk_minimization(prices, batch_size=1)
    >>> print(f"{rg.train(method, 0.0, jax.random.key(0), 20).params:.3f}")
    1.333
    """
    return Problem(sample, log_prob, _reward(loss))


def strategic(
    loss: Loss,
    data: Any,
    utility: Callable[[Params, Array], Scalar],
    sensitivity: Any,
    *,
    column: Any = 0,
    iterations: int = 20,
) -> Problem:
    """Each row's features x move to their best response, argmax utility(θ, x′) − Σ (x′ − x)² / 2ε.

    Args:
        loss: `(params, row) -> scalar`.
        data: A tuple or dict of columns.
        utility: What a person gains by showing those features, such as the classifier's score.
        sensitivity: ε, or one for each feature; 0 for a feature that cannot be changed. A series is matched with the
            columns of a frame of features.
        column: Where the features are in `data`.
        iterations: Of x′ ← x + ε∇utility(x′), which converges if ε times the utility's curvature is below 1. One is
            exact for a linear utility.

    Returns:
        A problem.

    >>> import jax, jax.numpy as jnp, regrew as rg
    >>> data = jnp.array([[0.5, 1.0], [-1.0, 0.0]]), jnp.array([1.0, -1.0])
    >>> loss = lambda w, row: jax.nn.softplus(-row[1] * (w @ row[0]))
    >>> problem = rg.performative.strategic(loss, data, lambda w, x: w @ x, sensitivity=[0.5, 0.0])
    """
    (data,) = aligned(data=data)
    if labels.is_pandas(sensitivity):
        features = entries(data).get(column)
        if features is not None and labels.is_pandas(features) and features.ndim == 2:
            sensitivity = labels.in_order_of("sensitivity", sensitivity, "the features' columns", features.columns)
        sensitivity = reading.numbers("sensitivity", sensitivity)
    checks.non_negative("sensitivity", sensitivity)
    sensitivity, iterations = checks.floating(sensitivity), checks.count("iterations", iterations)

    def respond(params: Params, x: Array) -> Array:
        slope = jax.grad(lambda x: checks.scalar("utility", utility(params, x)))
        moved = x
        for _ in range(iterations):  # written out, so that a linear utility's repeats compile to one
            moved = x + sensitivity * slope(moved)
        return moved

    return _shifted(loss, data, column, respond)


def location_scale(
    loss: Loss,
    data: Any,
    location: Callable[[Params], Any] | None = None,
    scale: Callable[[Params], Any] | None = None,
    *,
    column: Any = 0,
) -> Problem:
    """Each row's `column`, x, becomes location(θ) + scale(θ)·x, entry by entry.

    Args:
        loss: `(params, row) -> scalar`.
        data: A tuple or dict of columns.
        location: `(params) ->` the shift, or None for 0.
        scale: `(params) ->` the factor, or None for 1.
        column: The key or the position of the column that moves.

    Returns:
        A problem.

    >>> import jax.numpy as jnp, regrew as rg
    >>> demand = (jnp.array([9.0, 10.0, 11.0]),)
    >>> problem = rg.performative.location_scale(lambda price, row: -price * row[0], demand, lambda price: -2 * price)
    """

    def shift(params: Params, x: Array) -> Array:
        x = x if scale is None else checks.floating(scale(params), "the result of scale") * x
        return x if location is None else checks.floating(location(params), "the result of location") + x

    return _shifted(loss, data, column, shift)


def reweighted(loss: Loss, data: Any, groups: Any, log_weights: Callable[[Params], Array]) -> Problem:
    """Groups come and go: a row of group g is drawn with probability proportional to exp(log_weights(θ)[g]).

    `groups` numbers each row's group from 0. This shift has a log-probability, so every estimator applies.

    Args:
        loss: `(params, row) -> scalar`.
        data: A tuple or dict of columns.
        groups: Each row's group, counted from 0.
        log_weights: `(params) ->` one number for each group.

    Returns:
        A problem.

    >>> import jax.numpy as jnp, regrew as rg
    >>> tastes = jnp.array([-1.0, 1.0])  # people leave when the product is far from their taste
    >>> staying = lambda t: -((t - tastes) ** 2)
    >>> problem = rg.performative.reweighted(lambda t, row: (t - row[0]) ** 2, (tastes,), [0, 1], staying)
    """
    data, groups = aligned(data=data, groups=groups)
    rows, groups = Rows.of(data), np.asarray(as_column("groups", groups))
    if groups.shape != (rows.size,):
        raise ValueError(f"groups must have one entry for each of the {rows.size} rows; got shape {groups.shape}")
    checks.require("groups", groups, lambda g: (g >= 0) & (g % 1 == 0), "whole numbers from 0")
    sizes, order = np.bincount(groups.astype(int)), jnp.asarray(np.argsort(groups, kind="stable"))
    ends, sizes = jnp.asarray(np.cumsum(sizes)), jnp.asarray(sizes)

    def shares(params: Params) -> Array:
        weights = checks.floating(log_weights(params), "the result of log_weights")
        if weights.shape != sizes.shape:
            raise ValueError(f"log_weights must return one for each of {len(sizes)} groups; got shape {weights.shape}")
        return jax.nn.log_softmax(weights + jnp.log(sizes))

    def sample(params: Params, key: Key) -> tuple[Array, Tree]:
        group_key, row_key = jax.random.split(key)
        group = jax.random.categorical(group_key, shares(params))
        index = order[jax.random.randint(row_key, (), ends[group] - sizes[group], ends[group])]
        return group, jax.tree.map(lambda column: column[index], rows.columns)

    def log_prob(params: Params, z: tuple[Array, Tree]) -> Array:
        return shares(params)[z[0]] - jnp.log(sizes[z[0]])

    return _ByGroup(sample, log_prob, _reward(lambda params, z: loss(params, z[1])))


class _ByGroup(Problem):
    @property
    def traits(self) -> Traits:
        return dataclasses.replace(super().traits, differentiable=False)  # a group is drawn whole or not at all


def _reward(loss: Loss) -> Function:
    if not callable(loss):
        raise TypeError(f"loss must be a function of (params, z); got {loss!r}")
    return lambda params, z, *_row: -checks.scalar("loss", loss(params, z))


def _shifted(loss: Loss, data: Any, column: Any, shift: Callable[[Params, Array], Array]) -> Problem:
    def changed(row: Any, change: Callable[[Array], Array]) -> Tree:
        if not isinstance(row, dict | tuple | list):
            return change(row)
        checks.one_of("column", column, list(entries(row)))
        return with_entry(row, column, change(row[column]))

    def sample(params: Params, _key: Key, row: Any) -> Tree:
        return changed(row, lambda x: shift(params, x))

    # Features that move are floats, and integers must survive becoming those.
    data = changed(Rows.of(data).columns, lambda x: as_column(f"data[{column!r}]", x, floats=True))
    return conditional(data, sample, None, _reward(loss)).replace(only_rows=True)
