"""One method after another: a quick one that may be biased, and then one that is not."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from regrew.core import chain, checks, reports, windows
from regrew.core.control import Stage, any_across_vmap, branch, kept, select
from regrew.core.reports import Report
from regrew.core.settings import recorded
from regrew.core.types import Array, Key, Method, Params, Scalar, Tree
from regrew.estimators import base

_GAIN, _PATIENCE = 0.03, 2  # a share of all the progress, and windows in a row that gain less


class Muted(NamedTuple):
    """A stage's `Report`, under another type, so that the loop reads only the one that speaks for both."""

    metrics: Any
    counts: Any
    status: Any
    solution: Any
    statistics: Any


class State(NamedTuple):
    stages: tuple[Tree, Tree]
    stage: Stage
    progress: windows.RewardWindows
    report: Report


@recorded
def staged(first: Method, second: Method, *, after: Scalar, trial: Scalar | None = None) -> Method:
    """Runs `first` until the reward stops rising, and `second` from then on: a whole method.

    Rewards are averaged over windows that each add a quarter to the environment steps taken. The reward has stopped
    rising when two windows in a row fail to beat the best one by 3% of all the progress made. The history has the
    metrics that both methods have, and "stage", which is 1 or 2.

    Args:
        first: A whole method on episodes, such as `reuse` on `replay`.
        second: Another, whose resting points are the ones wanted.
        after: The fewest environment steps for `first`.
        trial: From this many steps on, `first` also ends if two windows in a row are worse than its start.

    Returns:
        A method, which nothing need follow in a chain.

    >>> import jax, optax, regrew as rg
    >>> problem, key = rg.episodes("Pendulum-v1", horizon=4), jax.random.key(0)
    >>> quick, exact = (rg.reuse(p, 8, optax.sgd(1e-3)) for p in (rg.segments(problem, 2), problem))
    >>> method = rg.staged(quick, exact, after=10_000)
    """
    trial = after if trial is None else trial
    checks.positive("after", after)
    checks.positive("trial", trial)
    methods = [optax.with_extra_args_support(method) for method in (first, second)]

    def init(params: Params) -> State:
        stages = tuple(method.init(params) for method in methods)
        if not all({"samples", "env_steps"} <= reports.merged(stage).counts.keys() for stage in stages):
            raise TypeError("staged takes two whole methods, each with an estimator in it")
        progress = windows.first_window(jnp.minimum(after, trial).astype(float) / windows.GROWTH**_PATIENCE)
        report = jax.tree.map(jnp.copy, _report(stages, jnp.array(False)))  # to be donated
        return State(_retyped(stages, Report, Muted), Stage(jnp.array(False)), progress, report)

    def advance(updates: Tree, state: State, params: Params, key: Key) -> tuple[Tree, State]:
        def run(method: Any, active: Array, stage: Tree) -> tuple[Tree, Tree]:
            def step(stage: Tree) -> tuple[Tree, Tree]:
                moves, stage = method.update(updates, stage, params, key=key, notes=chain.Notes())
                return optax.tree.cast_like(moves, params), stage

            def idle(stage: Tree) -> tuple[Tree, Tree]:
                return optax.tree.zeros_like(params), stage

            if not checks.is_traced(active):
                return (step if active else idle)(stage)
            moves, new = branch(any_across_vmap(active), step, idle, stage)
            return moves, kept(active, new, stage)

        before, switched = _retyped(state.stages, Muted, Report), state.stage.second
        moves, stages = zip(*map(run, methods, (~switched, switched), before, strict=True), strict=True)
        old, new = _report(before, switched), _report(stages, switched)
        added = {name: count.minus(old.counts[name]) for name, count in new.counts.items()}
        steps, none_yet = new.counts["env_steps"].approximate(), old.counts["samples"].approximate() == 0
        samples = added["samples"].approximate()
        progress = windows.followed(state.progress, new.metrics["reward"], samples, steps, first=none_yet, gain=_GAIN)
        ended = (progress.stalled >= _PATIENCE) & (steps >= after) | (progress.worse >= _PATIENCE) & (steps >= trial)
        report = new._replace(counts=added).after(state.report)
        state = State(_retyped(stages, Report, Muted), Stage(switched | ended), progress, report)
        return select(switched, moves[1], moves[0]), state

    return base.sampling(init, advance, estimates=False)


def _report(stages: tuple[Tree, ...], switched: Array) -> Report:
    """Returns the running stage's report, with the counts of both."""
    first, second = map(reports.merged, stages)
    shared = first.metrics.keys() & second.metrics.keys()

    def comparable(report: Report) -> Report:
        return report._replace(metrics={name: report.metrics[name] for name in shared}, counts={})

    report = select(switched, comparable(second), comparable(first))
    return report._replace(counts=second.after(first).counts).with_metrics(stage=1 + jnp.asarray(switched, jnp.int32))


def _retyped(tree: Tree, old: Any, new: Any) -> Tree:
    return reports.replaced(old, lambda node: new(*node), tree)
