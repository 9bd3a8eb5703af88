"""Problems whose samples are the rows of a data set: finite sums, and feedback logged under another policy."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from regrew.core import checks
from regrew.core.control import map_in_parts
from regrew.core.parts import static
from regrew.core.reports import Report
from regrew.core.types import Array, Key, Params, Scalar, Tree
from regrew.problems import base, surrogate
from regrew.problems.data import Rows, aligned, as_column
from regrew.problems.lanes import Lanes
from regrew.problems.sampled import Batch, Function, Problem


class FiniteSum(Problem):
    """The sample is the row, whose distribution does not move with θ, so there is no score term to miss."""

    data: Rows  # pyright: ignore

    @property
    def traits(self) -> base.Traits:
        return base.Traits(rows=self.data.size, only_rows=True)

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
    """The finite sum of w·reward. Rows are dicts of "x", "logged_log_prob" and "rewards"."""

    _: dataclasses.KW_ONLY
    policy_log_prob: Function = static()
    clip: Scalar | None
    normalize: bool = static()

    def __post_init__(self) -> None:
        if self.top is not None:
            raise ValueError("top would rank a log's weighted rewards, whose best share is not the policy's")

    @property
    def traits(self) -> base.Traits:
        return dataclasses.replace(super().traits, logged=True)

    def draw(self, params: Params, memory: Tree, key: Key, lanes: Lanes) -> tuple[Batch, Tree, Report]:
        batch, memory, report = super().draw(params, memory, key, lanes)
        rows = jax.tree.map(lambda column: column[:, 0], batch.x)
        weights = surrogate.weight(self._log_ratios(params, rows))
        size = lanes.sum(weights) ** 2 / jnp.maximum(lanes.sum(weights**2), jnp.finfo(weights.dtype).tiny)
        reward = lanes.mean(self._values(params, rows, lanes))
        return batch, memory, report.with_metrics(reward=reward, effective_sample_size=size)

    def surrogate(self, params: Params, batch: Batch, weighting: surrogate.Weighting) -> surrogate.Terms:
        values = self._values(params, jax.tree.map(lambda column: column[:, 0], batch.x), batch.lanes)
        return surrogate.terms(batch.lanes, values[:, None])

    def samples(self, params: Params, key: Key, lanes: Lanes) -> base.Samples:
        rows = self.data.take(key, lanes)
        log_prob = self._log_ratios(params, rows) + rows["logged_log_prob"]
        return base.Samples(rows["x"], log_prob, self._values(params, rows, lanes))

    def _log_ratios(self, params: Params, rows: Tree) -> Array:
        log_probs = map_in_parts(lambda x: checks.scalar("log_prob", self.policy_log_prob(params, x)), rows["x"])
        return log_probs - rows["logged_log_prob"]

    def _values(self, params: Params, rows: Tree, lanes: Lanes) -> Array:
        weights, rewards = surrogate.weight(self._log_ratios(params, rows)), rows["rewards"]
        weights = weights if self.clip is None else jnp.minimum(weights, self.clip)
        if not self.normalize:
            return weights * rewards
        weights = weights / lanes.mean(weights)
        value = lanes.mean(weights * rewards)
        return value + weights * (rewards - value)  # the same mean, and the delta method's spread


def logged(
    log_prob: Callable[[Params, Tree], Scalar],
    x: Any,
    logged_log_prob: Any,
    rewards: Any,
    *,
    clip: Scalar | None = None,
    self_normalize: bool = False,
    metrics: Function | None = None,
) -> Logged:
    """Learn from samples that another policy drew: J = mean of w·reward, w = π_θ(x) / π_logged(x).

    This is the inverse-propensity estimate, unbiased where the log's policy could draw whatever π_θ can. The
    history reports each batch's "effective_sample_size", (Σw)² / Σw².

    Args:
        log_prob: `(params, x) -> scalar` for one row of `x`, such as a context and the action taken.
        x: A pytree of rows.
        logged_log_prob: The log-probability with which each row was drawn.
        rewards: The reward of each row.
        clip: The largest weight. Less variance, some bias.
        self_normalize: Divide by the batch's mean weight. Less variance, some bias.
        metrics: `(params, x) -> dict`, averaged over the batch's rows without weights.
    """
    if clip is not None:
        checks.positive("clip", clip)
    x, logged_log_prob, rewards = aligned(x=x, logged_log_prob=logged_log_prob, rewards=rewards)
    columns = {"x": Rows.of(x, "x").columns}
    for name, given in {"logged_log_prob": logged_log_prob, "rewards": rewards}.items():
        values = as_column(name, given, floats=True)
        if values.size != len(values):
            raise ValueError(f"{name} must have one number for each row; got shape {values.shape}")
        columns[name] = values.reshape(-1)
        if not checks.is_traced(values) and not (finite := np.isfinite(columns[name])).all():
            cause = ": a sample of probability zero cannot have been drawn" if name != "rewards" else ""
            raise ValueError(f"{name} is {columns[name][finite.argmin()]} in row {finite.argmin()}{cause}")
    options = {"policy_log_prob": log_prob, "clip": clip, "normalize": self_normalize}
    row_metrics = metrics and (lambda params, row: metrics(params, row["x"]))
    return Logged(_no_sampler, None, metrics=row_metrics, data=Rows.of(columns, "the log"), **options)
