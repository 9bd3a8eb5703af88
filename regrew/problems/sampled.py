"""Problems given by a sampler and its log-probability, alone or for each row of a data set."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from regrew.core import checks, moments
from regrew.core.control import map_in_parts
from regrew.core.parts import static
from regrew.core.reports import Report
from regrew.core.types import Array, Key, Params, Tree
from regrew.problems import base, risk, surrogate
from regrew.problems.data import Rows
from regrew.problems.host import HostScore
from regrew.problems.lanes import Lanes

Function = Callable[..., Any]
_RESERVED = {"reward", "cost", "samples", "env_steps", "status"}


class Batch(NamedTuple):
    """Arrays are (lanes, samples for each lane, ...)."""

    lanes: Lanes
    rows: tuple[Tree, ...]  # the lanes' rows, if the problem has data
    x: Tree
    log_prob: Array | None
    score: Array
    values: Array  # reward and costs, as drawn
    advantages: Array
    anchors: list[Tree]  # of the measures of risk


class Problem(base.BaseProblem):
    """Maximize E[score(x) + reward(θ, x)] over x ~ π_θ. Every function takes one sample.

    Args:
        sample: `(params, key) -> x`, any pytree.
        log_prob: `(params, x) -> scalar`. None leaves only the estimators that need no score function.
        reward: `(params, x) -> scalar`, the part of R that may depend on θ.
        score: `(x) -> scalar`, the part that does not. It runs once for each sample, and may be `rg.host`.
        cost: `(params, x) -> scalar or vector`, for constraints.
        metrics: `(params, x) -> dict`, averaged over each batch into the history.
        data, samples_per_input, only_rows: Set by `conditional` and its kin.
        baseline, tail, cost_measures: Set by an estimator, from its `baseline`, `top`, `bottom` and `limit`.

    >>> import jax, regrew as rg
    >>> problem = rg.Problem(
    ...     sample=lambda mean, key: mean + jax.random.normal(key),
    ...     log_prob=lambda mean, x: -((x - mean) ** 2) / 2,
    ...     score=lambda x: -((x - 2) ** 2),
    ... )
    >>> round(float(rg.train(rg.auto(problem), 0.0, jax.random.key(0), 500).params), 1)
    2.0
    """

    sample: Function = static()
    log_prob: Function | None = static()
    reward: Function | None = static(default=None)
    _: dataclasses.KW_ONLY
    score: Function | None = static(default=None)
    cost: Function | None = static(default=None)
    metrics: Function | None = static(default=None)
    data: Rows | None = None
    samples_per_input: int = static(default=1)
    only_rows: bool = static(default=False)
    baseline: bool = static(default=True)
    tail: risk.Tail | None = None
    cost_measures: risk.Measures = ()

    def __post_init__(self) -> None:
        for name in ("sample", "log_prob", "reward", "score", "cost", "metrics"):
            function = getattr(self, name)
            if not callable(function) and (function is not None or name == "sample"):
                raise TypeError(f"{name} must be a function; got {function!r}")
            if isinstance(function, HostScore) and name != "score":
                raise TypeError(f"rg.host marks a score, which is free of θ: pass it as score=, not as {name}")
        if self.reward is None and self.score is None:
            raise ValueError("there is nothing to maximize: give reward(params, x), score(x) or both")

    @property
    def traits(self) -> base.Traits:
        return base.Traits(
            score_term=self.log_prob is not None,
            differentiable=not isinstance(self.score, HostScore),
            python_score=isinstance(self.score, HostScore),
            rows=self.data and self.data.size,
            samples_per_row=self.samples_per_input,
            only_rows=self.only_rows,
            risk=any(self._measures),
        )

    @property
    def _measures(self) -> risk.Measures:
        return self.tail, *self.cost_measures

    def start(self, params: Params, lanes: Lanes) -> Tree:
        return risk.start(self._measures, lanes)

    def draw(self, params: Params, memory: Tree, key: Key, lanes: Lanes) -> tuple[Batch, Tree, Report]:
        rows, x, score = self._scored(params, key, lanes)
        reward, cost = self._outcome(params, x, rows, score)
        anchors, memory = risk.anchors(self._measures, outcomes := base.channels(reward, cost), memory, lanes)
        values, log_prob = risk.applied(self._measures, outcomes, anchors), self._log_prob(params, x, rows)
        batch = Batch(lanes, rows, x, log_prob, score, values, self._centred(values, lanes), anchors)

        def mean(values: Array) -> Array:
            return lanes.mean(checks.floating(values).mean(1))

        report = base.draw_report(mean(reward), jax.tree.map(mean, cost), lanes.size * self.samples_per_input)
        report = report.with_metrics(**risk.metrics(self._measures, mean(values), report.metrics.get("cost")))
        return batch, memory, report.with_metrics(**jax.tree.map(mean, self._metrics(params, x, rows)))

    def surrogate(self, params: Params, batch: Batch, weighting: surrogate.Weighting) -> surrogate.Terms:
        reward, cost = self._outcome(params, batch.x, batch.rows, batch.score)
        values = risk.applied(self._measures, base.channels(reward, cost), batch.anchors)
        log_prob, shares = self._log_prob(params, batch.x, batch.rows), batch.lanes.shares(reward.mean(1))
        if log_prob is None:
            return surrogate.terms(batch.lanes, values.mean(1))._replace(reward=shares)
        if weighting.fresh:  # these are the values as drawn, so the draw's own pass through the reward can be dropped
            drawn = jax.lax.stop_gradient(values) + surrogate.zero_with_slope(batch.values)
            batch = batch._replace(values=drawn, advantages=self._centred(drawn, batch.lanes))
        ratios = surrogate.log_ratio(log_prob, batch.log_prob, weighting)

        def gain(ratios: Array, advantages: Array, change: Array) -> Array:
            return surrogate.gain(ratios[None], advantages[None], change[None], weighting)

        gains = jax.vmap(gain)(ratios, batch.advantages, values - batch.values)
        terms = surrogate.terms(batch.lanes, (batch.values + gains).mean(1), ratios.T, self.samples_per_input)
        return terms._replace(reward=shares)

    def samples(self, params: Params, key: Key, lanes: Lanes) -> base.Samples:
        rows, x, score = self._scored(params, key, lanes)
        samples = base.Samples(x, self._log_prob(params, x, rows), *self._outcome(params, x, rows, score))
        return samples if self.samples_per_input > 1 else jax.tree.map(lambda leaf: leaf[:, 0], samples)

    def _scored(self, params: Params, key: Key, lanes: Lanes) -> tuple[tuple[Tree, ...], Tree, Array]:
        rows, repeats = (), self.samples_per_input
        if self.data is not None:
            row_key, key = jax.random.split(key)
            rows = (self.data.take(row_key, lanes),)
        keys = lanes.keys(key)
        keys = keys[:, None] if repeats == 1 else jax.vmap(lambda key: jax.random.split(key, repeats))(keys)
        x = _each(lambda key, *row: self.sample(params, key, *row), keys, rows)
        if isinstance(self.score, HostScore):
            real = jnp.repeat(lanes.real(), repeats) if lanes.padded else None
            return rows, x, self.score.of_batch(_flat(x, rows), real).reshape(keys.shape)
        if self.score is None:
            return rows, x, jnp.zeros(keys.shape, jnp.float32)
        return rows, x, _each(_scalar("score", self.score), x, rows)

    def _log_prob(self, params: Params, x: Tree, rows: tuple[Tree, ...]) -> Array | None:
        return self.log_prob and _each(_scalar("log_prob", self.log_prob, params), x, rows)

    def _outcome(self, params: Params, x: Tree, rows: tuple[Tree, ...], score: Array) -> tuple[Array, Any]:
        reward = score if self.reward is None else score + _each(_scalar("reward", self.reward, params), x, rows)
        cost = self.cost
        return reward, cost and _each(lambda *args: base.as_cost(cost(params, *args)), x, rows)

    def _metrics(self, params: Params, x: Tree, rows: tuple[Tree, ...]) -> dict[str, Array]:
        if (metrics := self.metrics) is None:
            return {}
        values = _each(lambda *args: metrics(params, *args), x, rows)
        if not isinstance(values, dict):
            raise TypeError(f"metrics must return a dict; got {type(values).__name__}")
        if taken := _RESERVED & set(values):
            raise ValueError(f"metrics may not use the names {sorted(taken)}, which the history has already")
        return values

    def _centred(self, values: Array, lanes: Lanes) -> Array:
        """Subtracts from each sample the mean of the others: those of its row, if it has several."""
        repeats = self.samples_per_input
        if not self.baseline or repeats == lanes.size == 1:
            return values
        size, mean = (
            (repeats, lambda values: values.mean(1, keepdims=True)) if repeats > 1 else (lanes.size, lanes.mean)
        )
        return moments.difference(values, moments.centre(values, mean)) * (size / (size - 1))


def _each(function: Function, x: Tree, rows: tuple[Tree, ...]) -> Tree:
    """Maps `function(x, *row)` over lanes and each lane's samples, as one batch: nested maps run far slower."""
    shape = jax.tree.leaves(x)[0].shape[:2]
    results = map_in_parts(function, *_flat(x, rows))
    return jax.tree.map(lambda leaf: leaf.reshape(shape + leaf.shape[1:]), results)


def _flat(x: Tree, rows: tuple[Tree, ...]) -> tuple[Tree, ...]:
    """Returns the samples along one axis, each with its row."""
    repeats = jax.tree.leaves(x)[0].shape[1]
    rows = jax.tree.map(lambda leaf: jnp.repeat(leaf, repeats, 0), rows)
    return jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), x), *rows


def _scalar(name: str, function: Function, *first: Params) -> Function:
    return lambda *args: checks.precise(checks.scalar(name, function(*first, *args)))


def conditional(
    data: Any,
    sample: Function,
    log_prob: Function | None,
    reward: Function | None = None,
    *,
    samples_per_input: int = 1,
    score: Function | None = None,
    cost: Function | None = None,
    metrics: Function | None = None,
) -> Problem:
    """A `Problem` for each row of `data`, averaged: E_row E_{x~π_θ(·|row)} R.

    Each function takes one row as its last argument, and a batch size counts rows. With several samples for
    each input, a sample's baseline is the mean of the others of its row, which removes the rows' differences.

    Args:
        data: An array, a frame, or a tuple or dict of columns with one entry for each row.
        sample: `(params, key, row) -> x`.
        log_prob: `(params, x, row) -> log π_θ(x | row)`, or None if it is unknown.
        reward: `(params, x, row) -> R`, where R depends on θ.
        samples_per_input: The samples drawn for each row.
        score: `(x, row) -> R`, in place of `reward`. It may be an `rg.host`.
        cost: A function with the arguments of the reward, for `limit=` to bound. It gives a number or a vector.
        metrics: Another, which gives a dict of numbers whose means go in the history.

    Returns:
        A problem.

    >>> import jax, regrew as rg
    >>> problem = rg.conditional(
    ...     [1.0, 3.0],
    ...     lambda slope, key, row: slope * row + jax.random.normal(key),
    ...     lambda slope, x, row: -((x - slope * row) ** 2) / 2,
    ...     score=lambda x, row: -((x - 2 * row) ** 2),
    ...     samples_per_input=8,
    ... )
    >>> method = rg.auto(problem)
    """
    problem = Problem(sample, log_prob, reward, score=score, cost=cost, metrics=metrics)
    return problem.replace(data=Rows.of(data), samples_per_input=checks.count("samples_per_input", samples_per_input))
