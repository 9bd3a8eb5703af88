"""What the methods for the stable point share: deploy a model, draw its data, and hold that data still."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax

from regrew.core import chain, checks
from regrew.core.control import select
from regrew.core.params import as_params
from regrew.core.reports import Count, Report
from regrew.core.types import Array, Key, Method, Params, Tree
from regrew.estimators import base
from regrew.problems.base import BaseProblem, checked
from regrew.problems.lanes import Lanes
from regrew.problems.sampled import Problem
from regrew.problems.sharded import unsharded
from regrew.problems.surrogate import FRESH

Losses = Callable[[Params], Array]  # each lane's share of the batch's mean loss


class State(NamedTuple):
    taken: Array
    deployed: Params  # None where it is always the parameters
    inner: Tree
    report: Report


def frozen(problem: BaseProblem, name: str, size: int) -> tuple[BaseProblem, Lanes]:
    """Returns the problem without its score term, whose surrogate is then minus the loss on fixed samples."""
    lanes = checked(problem, name, size)
    if not isinstance(unsharded(problem), Problem):
        raise TypeError(f"problem must be made by rg.performative.problem or a shift; got {type(problem).__name__}")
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
    problem, lanes = frozen(problem, "batch_size", batch_size)
    lazy = checks.count("deploy_every", deploy_every) > 1

    def start(params: Params) -> State:
        params = as_params(params)
        report = base.first_report(problem, params, (), lanes)
        report = dataclasses.replace(report, counts=report.counts | {"deployments": Count.of()})
        return State(jnp.int32(0), params if lazy else None, init(params), report)

    def update(updates: Tree, state: State, params: Params = None, *, key: Any = None, **_: Any) -> tuple[Tree, State]:
        params, key = as_params(params), chain.claim_key(updates, key)[0]
        due = state.taken % deploy_every == 0
        deployed = select(due, params, state.deployed) if lazy else params
        losses, report = drawn(problem, lanes, deployed, key)
        updates, inner = respond(losses, state.inner, params)
        report = dataclasses.replace(report, counts=report.counts | {"deployments": Count.of(due)})
        report = base.checked(report, ()).after(state.report)
        return updates, State(state.taken + 1, deployed if lazy else None, inner, report)

    return optax.GradientTransformationExtraArgs(start, update)  # pyright: ignore
