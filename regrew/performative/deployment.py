"""What the methods for the stable point share: deploy a model, draw its data, and hold that data still."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp

from regrew.core import checks
from regrew.core.control import select
from regrew.core.reports import Count, Report
from regrew.core.types import Array, Key, Method, Params, Tree
from regrew.estimators import base
from regrew.problems.base import BaseProblem, lanes_of
from regrew.problems.lanes import Lanes
from regrew.problems.surrogate import FRESH

Losses = Callable[[Params], Array]  # each lane's share of the batch's mean loss


class State(NamedTuple):
    taken: Array
    deployed: Params  # None where it is always the parameters
    inner: Tree
    report: Report


def without_score_term(problem: BaseProblem, name: str, size: int) -> tuple[BaseProblem, Lanes]:
    """Returns the problem without its score term, whose surrogate is then minus the loss on fixed samples."""
    lanes = lanes_of(problem, size, name)
    return problem.replace(log_prob=None, baseline=False), lanes


def drawn(problem: BaseProblem, lanes: Lanes, deployed: Params, key: Key) -> tuple[Losses, Report]:
    batch, _, report = problem.draw(deployed, (), key, lanes)
    return lambda params: -problem.surrogate(params, batch, FRESH).values[:, 0], report


def deploying(
    problem: BaseProblem,
    batch_size: int,
    deploy_every: int,
    init: Callable[[Params], Tree],
    respond: Callable[[Losses, Tree, Params], tuple[Params, Tree]],
) -> Method:
    """Makes a method of `respond(losses, state, params) -> (updates, state)`."""
    problem, lanes = without_score_term(problem, "batch_size", batch_size)
    lazy = checks.count("deploy_every", deploy_every) > 1

    def start(params: Params) -> State:
        report = base.first_report(problem, params, (), lanes)
        report = report._replace(counts=report.counts | {"deployments": Count.of()})
        return State(jnp.int32(0), params if lazy else None, init(params), report)

    def advance(_: Tree, state: State, params: Params, key: Key) -> tuple[Tree, State]:
        due = state.taken % deploy_every == 0
        deployed = select(due, params, state.deployed) if lazy else params
        losses, report = drawn(problem, lanes, deployed, key)
        updates, inner = respond(losses, state.inner, params)
        report = report._replace(counts=report.counts | {"deployments": Count.of(due)})
        report = base.with_status(report, ()).after(state.report)
        return updates, State(state.taken + 1, deployed if lazy else None, inner, report)

    return base.sampling(start, advance, estimates=False)
