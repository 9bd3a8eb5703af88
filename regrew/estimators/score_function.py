"""The plain estimator."""

from __future__ import annotations

from typing import NamedTuple

from regrew.core.reports import Report
from regrew.core.settings import recorded
from regrew.core.types import Key, Method, Params, Scalar, Tree
from regrew.estimators import base
from regrew.estimators.rooms import in_rooms
from regrew.problems.base import BaseProblem, lanes_of


class State(NamedTuple):
    memory: Tree
    report: Report


@recorded
@in_rooms
def score_function(
    problem: BaseProblem, batch_size: int, *, baseline: bool = True, top: Scalar = 1, bottom: Scalar = 1
) -> Method:
    """Estimates ∇J = E[R ∇log π + ∇R] without bias, from `batch_size` fresh samples a step.

    Followed by `proximal` with SGD, this is Algorithm 1 of Liang and Yang (arXiv 2401.12508).

    Args:
        problem: Any problem with a log-probability.
        batch_size: Samples, rows, episodes or lanes for each step.
        baseline: Whether to subtract from R the mean of the batch's other samples.
        top: Below 1, it seeks risk: J is the mean of that best share of the rewards. The batch's own quantile
            stands for the true one, a bias that vanishes as the batch grows.
        bottom: Below 1, it shuns risk: J is likewise the mean of that worst share, the conditional value at risk.

    Returns:
        An optax transform that emits −∇J. Follow it with any optimizer.

    >>> import optax, regrew as rg
    >>> method = optax.chain(rg.score_function(rg.episodes("CartPole-v1"), 64, bottom=0.25), optax.adam(1e-2))
    """
    lanes = lanes_of(problem, batch_size, score_term_for="score_function")
    problem = base.configured(problem, baseline, top, bottom)

    def init(params: Params) -> State:
        memory = problem.start(params, lanes)
        return State(memory, base.first_report(problem, params, memory, lanes))

    def estimate(state: State, params: Params, key: Key) -> tuple[Params, State]:
        batch, memory, report = problem.draw(params, state.memory, key, lanes)
        ascent, terms = base.gradient(problem, params, batch)
        if terms.reward is not None:
            report = report.with_metrics(reward=terms.reward.sum())
        return ascent, State(memory, base.with_status(report, ascent).after(state.report))

    return base.estimator(init, estimate)
