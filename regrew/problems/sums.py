"""Problems whose samples are the rows of a data set: finite sums, and feedback logged under another policy."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from regrew.core import checks, moments, programs
from regrew.core.control import map_in_parts
from regrew.core.parts import static
from regrew.core.reports import Report
from regrew.core.types import Array, Key, Params, Scalar, Tree
from regrew.problems import base, off_policy, reward_models, surrogate
from regrew.problems.data import Rows, aligned, as_column, with_entry
from regrew.problems.lanes import Lanes
from regrew.problems.sampled import Batch, Function, Problem


class FiniteSum(Problem):
    """The sample is the row, whose distribution does not move with θ, so there is no score term to miss."""

    data: Rows  # pyright: ignore

    @property
    def traits(self) -> base.Traits:
        return base.Traits(rows=self.data.size, only_rows=True, risk=any(self._measures))

    def lanes(self, size: int) -> Lanes:
        return Lanes(min(size, self.data.size))

    def _scored(self, params: Params, key: Key, lanes: Lanes) -> tuple[tuple[Tree, ...], Tree, Array]:
        x = jax.tree.map(lambda column: column[:, None], self.data.take(key, lanes))
        return (), x, jnp.zeros((lanes.local, 1), jnp.float32)


def finite_sum(
    loss: Callable[[Params, Tree], Scalar],
    data: Any,
    *,
    cost: Function | None = None,
    metrics: Function | None = None,
) -> FiniteSum:
    """Minimize the mean of `loss(params, row)` over the rows of `data`: R = −loss.

    A batch holds distinct rows, and at most all of them, which gives the exact gradient.

    Args:
        loss: `(params, row) -> scalar`.
        data: An array, a frame, or a tuple or dict of columns with one entry for each row.
        cost: `(params, row) ->` a number or a vector, for `limit=` to bound.
        metrics: Another, which gives a dict of numbers whose means go in the history.

    Returns:
        A problem.

    >>> import jax, regrew as rg
    >>> problem = rg.finite_sum(lambda centre, row: (centre - row) ** 2, [1, 2, 6])
    >>> round(float(rg.evaluate(problem, 3.0, jax.random.key(0), samples=3).mean), 3)
    -4.667
    """
    if not callable(loss):
        raise TypeError(f"loss must be a function of (params, row); got {loss!r}")

    def reward(params: Params, row: Tree) -> Array:
        return -checks.scalar("loss", loss(params, row))

    return FiniteSum(_no_sampler, None, reward, cost=cost, metrics=metrics, data=Rows.of(data))


def _no_sampler(*_args: Any) -> None:
    """The rows are the samples."""


class Logged(FiniteSum):
    """The finite sum of each row's reweighted reward.

    Rows are dicts of "x", "logged_log_prob" and "rewards"; with a reward model, "predictions" too.
    """

    _: dataclasses.KW_ONLY
    policy_log_prob: Function = static()
    clip: Scalar | None
    normalize: bool = static()
    plain: bool = static()
    summary: off_policy.Summary
    action: Any = static(default=None)  # its place in x, with a reward model
    imitation: Callable[[Array], Scalar] | None = static(default=None)  # the schedule of `auto`'s warm start

    def __post_init__(self) -> None:
        if any(self._measures):
            raise ValueError("top and bottom would rank a log's weighted rewards, whose tails are not the policy's")

    @property
    def traits(self) -> base.Traits:
        return dataclasses.replace(super().traits, logged=True)

    def start(self, params: Params, lanes: Lanes) -> Tree:
        return () if self.imitation is None else jnp.int32(0)

    def draw(self, params: Params, memory: Tree, key: Key, lanes: Lanes) -> tuple[Batch, Tree, Report]:
        batch, _, report = super().draw(params, (), key, lanes)
        rows = _first(batch.x)
        log_probs = self._log_probs(params, rows)
        size = off_policy.effective_size(log_probs - rows["logged_log_prob"], lanes)
        reward = lanes.mean(self._values(params, rows, log_probs, lanes))
        if self.imitation is not None:
            merits = self.summary.merits(batch.x["rewards"], batch.x["logged_log_prob"], self.data.size)
            batch, memory = batch._replace(x=batch.x | {"imitation": self.imitation(memory) * merits}), memory + 1
        return batch, memory, report.with_metrics(reward=reward, effective_sample_size=size)

    def surrogate(self, params: Params, batch: Batch, weighting: surrogate.Weighting) -> surrogate.Terms:
        rows = _first(batch.x)
        log_probs = self._log_probs(params, rows)
        values = self._values(params, rows, log_probs, batch.lanes)
        if "imitation" in rows:  # of value 0, so that only the gradient leans
            values += rows["imitation"] * surrogate.zero_with_slope(jnp.where(jnp.isfinite(log_probs), log_probs, 0))
        return surrogate.terms(batch.lanes, values[:, None])

    def samples(self, params: Params, key: Key, lanes: Lanes) -> base.Samples:
        rows = self.data.take(key, lanes)
        log_probs = self._log_probs(params, rows)
        samples = base.Samples(rows["x"], log_probs, self._values(params, rows, log_probs, lanes))
        if self.plain or self.normalize:
            return samples
        weights = surrogate.weight(log_probs - rows["logged_log_prob"])
        value, stderr = off_policy.estimate(*map(lanes.gathered, (weights, *self._outcomes(params, rows))))
        stderr = jnp.where(jnp.isinf(stderr), stderr, self.summary.span * stderr)
        estimate = jnp.stack([self.summary.restored(value), stderr])
        return samples._replace(estimate=jnp.broadcast_to(estimate, (lanes.local, 2)))

    def _log_probs(self, params: Params, rows: Tree) -> Array:
        return map_in_parts(lambda x: self._log_prob_of(params, x), rows["x"])

    def _log_prob_of(self, params: Params, x: Tree) -> Array:
        return checks.precise(checks.scalar("log_prob", self.policy_log_prob(params, x)))

    def _values(self, params: Params, rows: Tree, log_probs: Array, lanes: Lanes) -> Array:
        log_weights, rewards = log_probs - rows["logged_log_prob"], rows["rewards"]
        clipped = log_weights if self.clip is None else jnp.minimum(log_weights, jnp.log(self.clip))
        if self.normalize:
            weights = off_policy.normalized(clipped, lanes)
            value = moments.centre(rewards, lambda values: lanes.mean(weights * values))
            return value + weights * (rewards - value)  # the same mean, and the delta method's spread
        if self.plain:
            return surrogate.weight(clipped) * rewards
        rewards, predicted, expected = self._outcomes(params, rows)
        weights = surrogate.weight(log_weights)
        trusted = jnp.minimum(surrogate.weight(clipped), off_policy.trusted_weight(self.data.size))
        values = expected + trusted * (rewards - predicted) - self.summary.caution * (weights - trusted)
        return self.summary.restored(values)

    def _outcomes(self, params: Params, rows: Tree) -> tuple[Array, Array, Array]:
        """Returns each row's reward, the prediction of it, and the prediction's mean under π_θ, all from 0 to 1."""
        rewards = self.summary.standardized(rows["rewards"])
        if self.action is None:
            return rewards, *[jnp.full_like(rewards, self.summary.mean)] * 2  # pyright: ignore

        def outcome(x: Tree, predictions: Array) -> tuple[Array, Array]:
            def chance(action: Array) -> Array:
                return jnp.exp(self._log_prob_of(params, with_entry(x, self.action, action)))

            actions = jnp.arange(len(predictions), dtype=x[self.action].dtype)
            return predictions[x[self.action]], jax.vmap(chance)(actions) @ predictions

        return rewards, *map_in_parts(outcome, rows["x"], self.summary.standardized(rows["predictions"]))


def _first(columns: Tree) -> Tree:
    return jax.tree.map(lambda column: column[:, 0], columns)


def logged(
    log_prob: Callable[[Params, Tree], Scalar],
    x: Any,
    logged_log_prob: Any,
    rewards: Any,
    *,
    reward_model: Any = None,
    action: Any = None,
    plain: bool = False,
    clip: Scalar | None = None,
    self_normalize: bool = False,
    metrics: Function | None = None,
) -> Logged:
    """Learn from samples that another policy drew, by their weights w = π_θ(x) / π_logged(x).

    J is the mean of b + w·(reward − b), where b is the log's mean reward, so neither the rewards' zero nor their scale
    matters. A weight counts up to max(20, rows / 20), and beyond that is slightly penalized, so that a few lucky rows
    cannot lead the policy away. `rg.evaluate` estimates the policy's value without that caution; its standard error is
    infinite where the log overlaps too little with the policy to give one.

    Args:
        log_prob: `(params, x) -> scalar` for one row of `x`, such as a context and the action taken.
        x: A pytree of rows.
        logged_log_prob: The log-probability with which each row was drawn.
        rewards: The reward of each row.
        reward_model: Makes the estimate doubly robust. Either a model with scikit-learn's `fit` and `predict`, which is
            cross-fitted for each action on the rest of `x`, or predictions of shape (rows, actions), each made
            without its own row.
        action: With a reward model, the key or position in `x` of the actions, which are numbered from 0.
        plain: J is the inverse-propensity estimate, the mean of w·reward: unbiased, but tied to the rewards' zero.
        clip: The largest weight. Less variance, some bias.
        self_normalize: J is Σ w·reward / Σ w over the batch, which needs the weights only up to a factor.
        metrics: `(params, x) -> dict`, averaged over the batch's rows without weights.

    Returns:
        A problem. Its history reports each batch's "effective_sample_size", (Σw)² / Σw².

    >>> import jax, numpy as np, regrew as rg
    >>> log_prob = lambda logits, arm: jax.nn.log_softmax(logits)[arm]
    >>> log = rg.logged(log_prob, [0, 1, 0, 1], np.log([0.5] * 4), [10, 11, 10, 11])
    >>> round(float(rg.evaluate(log, np.log([0.25, 0.75]), jax.random.key(0), 4).mean), 2)
    10.75
    """
    if clip is not None:
        checks.positive("clip", clip)
    if plain + self_normalize + (reward_model is not None) > 1:
        raise ValueError("plain, self_normalize and reward_model are three different estimates; choose one")
    if (reward_model is None) != (action is None):
        raise ValueError("reward_model and action go together: action is the key or position of the actions in x")
    given = {"logged_log_prob": logged_log_prob, "rewards": rewards}
    if reward_model is not None and not hasattr(reward_model, "fit"):
        given["reward_model"] = reward_model
    x, logged_log_prob, rewards, *predictions = aligned(x=x, **given)
    columns = {"x": Rows.of(x, "x").columns}
    for name, given in {"logged_log_prob": logged_log_prob, "rewards": rewards}.items():
        values = as_column(name, given, floats=True)
        if values.size != len(values):
            raise ValueError(f"{name} must have one number for each row; got shape {values.shape}")
        columns[name] = checks.precise(values.reshape(-1))
        if not checks.is_traced(values) and not (finite := np.isfinite(columns[name])).all():
            cause = ": a sample of probability zero cannot have been drawn" if name != "rewards" else ""
            raise ValueError(f"{name} is {columns[name][finite.argmin()]} in row {finite.argmin()}{cause}")
    rows = Rows.of(columns, "the log")
    if reward_model is not None:
        model = predictions[0] if predictions else reward_model
        table = reward_models.predictions(model, columns["x"], action, columns["rewards"])
        rows = Rows(rows.columns | {"predictions": table}, rows.size)
    summary = programs.call(off_policy.Summary.of, columns["rewards"], columns["logged_log_prob"])
    options = {"policy_log_prob": log_prob, "clip": clip, "normalize": self_normalize, "plain": plain, "action": action}
    row_metrics = metrics and (lambda params, row: metrics(params, row["x"]))
    return Logged(_no_sampler, None, metrics=row_metrics, data=rows, summary=summary, **options)
