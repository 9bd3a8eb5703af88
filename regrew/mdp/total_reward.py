"""The largest total reward, with no discount: a stochastic shortest path problem, solved by policy iteration.

A policy is proper if it stops earning with probability 1: it reaches a terminal state, or a cycle that pays
nothing. The search starts from a proper policy, and changes an action only for one that is strictly better. So it
stays proper, unless it finds a cycle that pays on average, and then the total is unbounded.
"""

from typing import Any, NamedTuple

import numpy as np
import scipy

from regrew.mdp import absorbing, graphs
from regrew.mdp.graphs import NO_ACTION
from regrew.mdp.matrices import to_matrix
from regrew.mdp.tabular import Tabular, terminal_states

_EPS = np.finfo(np.float64).eps
# Each round makes this many more sweeps of value iteration than the last. One carries news of a reward one step.
_SWEEPS = 16
# Relative to the largest value. Rounding reaches it when episodes last about 10¹⁰ steps.
_WORST_ERROR = 4e-6
_UNBOUNDED = "is unbounded: from state {} a policy can gain for ever"
_UNDEFINED = "is undefined: state {} is on a cycle whose gains and losses cancel, so their sum has no limit"


class NoTotalError(ValueError):
    """The best total reward is unbounded or undefined."""


class Plan(NamedTuple):
    values: np.ndarray  # (S,)
    policy: np.ndarray  # (S, A); a row of zeros stops there
    errors: np.ndarray  # (S,)
    iterations: int = 0
    settled: bool = False  # no action is better, and the linear system was well enough conditioned to tell


class _Model(NamedTuple):
    matrix: Any  # (S·A, S)
    rewards: np.ndarray  # (S, A)
    resolution: float  # the relative rounding of the rewards

    def only(self, allowed: np.ndarray) -> _Model:
        return self._replace(rewards=np.where(allowed, self.rewards, -np.inf))

    def expect(self, values: np.ndarray) -> np.ndarray:
        return (self.matrix @ values).reshape(self.rewards.shape)

    def chain(self, policy: np.ndarray) -> Any:
        pairs = np.flatnonzero(policy)
        weights = policy.ravel()[pairs], (pairs // policy.shape[1], pairs)
        return scipy.sparse.csr_array(weights, self.matrix.shape[::-1]) @ self.matrix

    def margins(self, errors: np.ndarray) -> np.ndarray:
        """Returns how large an advantage (S, A) rounding can account for, given the errors in the values."""
        return self.resolution * np.abs(np.nan_to_num(self.rewards, neginf=0)) + self.expect(errors) + errors[:, None]


def maximize(mdp: Tabular, temperature: float, max_iterations: int) -> Plan:
    """Returns the best plan. States that cannot avoid losing for ever, and are never a start, are worth −inf."""
    model = _Model(to_matrix(mdp.kernel), np.asarray(mdp.rewards, float), float(np.finfo(mdp.rewards.dtype).eps))
    available = model.rewards > -np.inf
    ending, actions = graphs.sure_paths(model.matrix, available, terminal_states(mdp))
    if temperature > 0:
        _refuse(~ending.any(axis=1), "is unbounded or undefined: with a temperature, state {} must be able to end")
        return _maximize_soft(model, actions, temperature, max_iterations)

    idle, components = graphs.end_components(model.matrix, model.rewards == 0)
    can_stop = idle.sum(axis=1) > 0
    safe, fallback = graphs.sure_paths(model.matrix, available, can_stop)
    if (doomed := safe.sum(axis=1) == 0).any():
        free = _improve(model, np.full(len(doomed), NO_ACTION), np.ones_like(doomed), max_iterations)
        _refuse(doomed & _on_even_cycles(model, free), _UNDEFINED)
        _refuse(doomed & (np.asarray(mdp.initial) > 0), "is unbounded below: from state {} no policy surely ends")

    # Ending is tried first, so that a policy idles for ever only where that is strictly better.
    model, actions = model.only(safe), np.where(ending.any(axis=1), actions, fallback)
    plan = _improve(model, actions, actions == NO_ACTION, max_iterations)
    if (can_stop & (plan.values < -plan.errors)).any():
        actions = np.where(plan.policy.any(axis=1), plan.policy.argmax(axis=1), NO_ACTION)
        plan = _improve(model, actions, can_stop, max_iterations, plan.iterations)
    if plan.settled:
        # Going round a cycle that breaks even, the sum so far would pass a negative value again and again.
        _refuse((plan.values < -plan.errors) & _on_even_cycles(model, plan), _UNDEFINED)

    idling = can_stop & np.isin(components, components[can_stop & ~plan.policy.any(axis=1)])
    actions = np.select([doomed, idling], [available.argmax(axis=1), idle.argmax(axis=1)], plan.policy.argmax(axis=1))
    return plan._replace(values=np.where(doomed, -np.inf, plan.values), policy=_one_hot(actions, model))


def _refuse(states: Any, reason: str) -> None:
    if states.any():
        raise NoTotalError(f"at a discount of 1 the total reward {reason.format(states.argmax())}. Use one below 1")


def _one_hot(actions: np.ndarray, model: _Model) -> np.ndarray:
    return (actions[:, None] == np.arange(model.rewards.shape[1])).astype(float)


def _evaluate(model: _Model, policy: np.ndarray, temperature: float = 0) -> tuple[Plan, Any]:
    """Returns a proper policy's values with their rounding errors, and the solver of its chain."""
    chain, moving = model.chain(policy), policy.sum(axis=1) > 0
    _refuse(moving & (graphs.closed_classes(chain) >= 0), _UNBOUNDED)
    solve = absorbing.solver(chain, moving)
    rewards = np.sum(policy * np.where(policy > 0, model.rewards, 0) + temperature * scipy.special.entr(policy), axis=1)
    values = solve(rewards)
    noise = 2 * _EPS * np.abs(values)
    errors = np.abs(solve(np.abs(rewards + chain @ values - values) + noise)) + noise
    return Plan(values, policy, errors), solve


def _improve(model: _Model, actions: np.ndarray, can_stop: np.ndarray, limit: int, iterations: int = 0) -> Plan:
    """Runs policy iteration from proper `actions`. NO_ACTION stops for a total of 0, which `can_stop` allows."""
    while True:
        plan, solve = _evaluate(model, _one_hot(actions, model))
        rewards = model.rewards - model.margins(plan.errors)
        stops = np.where(can_stop, -plan.errors, -np.inf)
        values, better = plan.values, actions
        for _ in range(_SWEEPS * (1 + iterations)):
            q = np.column_stack([stops, rewards + model.expect(values)])
            choices = q.argmax(axis=1)
            best = q[np.arange(len(q)), choices]
            if not (best > values).any():
                break
            values, better = np.maximum(values, best), np.where(best > values, choices + NO_ACTION, better)
        if (settled := (better == actions).all()) or iterations >= limit:
            best = np.max(model.rewards + model.expect(plan.values), axis=1)
            return _with_errors(model, plan, solve, best, iterations, settled)
        actions, iterations = better, iterations + 1


def _maximize_soft(model: _Model, actions: np.ndarray, temperature: float, limit: int) -> Plan:
    """Runs policy iteration with an entropy bonus, which ends at the terminal states, where `actions` has none."""
    moving, available = actions != NO_ACTION, model.rewards > -np.inf
    cycles, _ = graphs.end_components(model.matrix, available & moving[:, None])
    cycling = cycles.sum(axis=1) > 0
    policy, iterations = _one_hot(actions, model), 0
    while True:
        plan, solve = _evaluate(model, policy, temperature)
        logits = (model.rewards + model.expect(plan.values) - plan.values[:, None]) / temperature
        # A policy that is best among those that never end must lose on average, bonus included.
        endless = scipy.special.softmax(np.where(cycles | ~cycling[:, None], logits, -np.inf), axis=1) * cycles
        pay = np.sum(endless * np.where(cycles, model.rewards, 0) + temperature * scipy.special.entr(endless), axis=1)
        limits, _ = absorbing.limits(model.chain(endless), np.maximum(pay, 0), np.maximum(-pay, 0), model.resolution)
        _refuse(cycling & (limits != -np.inf), _UNBOUNDED + ", counting the entropy bonus")

        gaps = moving * temperature * scipy.special.logsumexp(logits, axis=1)
        policy = scipy.special.softmax(logits, axis=1)
        settled = (gaps <= model.expect(plan.errors).max(axis=1) + plan.errors + 8 * _EPS * temperature).all()
        if settled or iterations >= limit:
            return _with_errors(model, plan, solve, plan.values + gaps, iterations, settled)._replace(policy=policy)
        policy, iterations = policy * moving[:, None], iterations + 1


def _with_errors(model: _Model, plan: Plan, solve: Any, best: np.ndarray, iterations: int, settled: Any) -> Plan:
    """Adds to the errors what is left to gain in each state, and the rewards' rounding, summed along the policy."""
    rounding = model.resolution * np.sum(plan.policy * np.abs(np.where(plan.policy > 0, model.rewards, 0)), axis=1)
    errors = plan.errors + np.abs(solve(np.maximum(best - plan.values, 0) + rounding))
    accurate = plan.errors.max() <= _WORST_ERROR * np.abs(np.append(plan.values, best)).max()
    return Plan(plan.values, plan.policy, errors, iterations, bool(settled and accurate))


def _on_even_cycles(model: _Model, plan: Plan) -> np.ndarray:
    """Says which states are on a cycle that pays something, and breaks even. Its actions are all optimal."""
    advantages = model.rewards + model.expect(plan.values) - plan.values[:, None]
    cycles, components = graphs.end_components(model.matrix, advantages >= -2 * model.margins(plan.errors))
    return np.isin(components, components[(cycles & (model.rewards > 0)).any(axis=1)])
