"""FISTA: proximal gradient with Nesterov's extrapolation."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax

from regrew.core.reports import Report
from regrew.core.settings import recorded
from regrew.core.types import Array, Method, Params, Tree
from regrew.prox.leaves import each, flatten, replace, same_step
from regrew.prox.regularizer import Regularizer
from regrew.prox.sums import Sum
from regrew.proximal import updates as shared
from regrew.proximal.updates import Rate, Stored


class FistaState(NamedTuple):
    """The state of `fista`.

    Attributes:
        taken: Steps taken.
        inertia: The sequence t.
        report: Its solution is the iterate x.
        remainder: What rounding took from y, if the parameters are in half precision.
        solution_remainder: The same for x.
    """

    taken: Array
    inertia: Array
    report: Report
    remainder: Stored = ()
    solution_remainder: Stored = ()


@recorded
def fista(
    regularizer: Regularizer | None, learning_rate: Rate, *, restart: bool = True, momentum: Rate | None = None
) -> Method:
    """Returns Beck and Teboulle's accelerated proximal gradient method, for exact or low-noise gradients.

        x⁺ = prox_ηG(y − ηg),   t⁺ = (1 + √(1 + 4t²)) / 2,   y⁺ = x⁺ + (t − 1)/t⁺ · (x⁺ − x)

    The parameters are y, where gradients are taken; they may lie outside a constraint. The answer is x, which
    `rg.solution(params, state)` returns.

    >>> import regrew as rg
    >>> method = fista(rg.prox.l1(2.0), 0.5)
    >>> params = jnp.array([3.0, 0.5])
    >>> updates, state = method.update(jnp.array([1.0, 0.0]), method.init(params), params)
    >>> rg.solution(optax.apply_updates(params, updates), state)
    Array([1.5, 0. ], dtype=float32)

    Args:
        regularizer: G, or None.
        learning_rate: η, at most 1/L for a loss whose gradient is L-Lipschitz.
        restart: Whether to reset t to 1 when the step opposes the momentum, ⟨y − x⁺, x⁺ − x⟩ > 0. That gives
            linear convergence on a strongly convex problem.
        momentum: A number or a schedule, to use in place of (t − 1)/t⁺.

    Returns:
        An optax transform.
    """
    regularizer, learning_rate = shared.checked_arguments(regularizer, learning_rate)

    def init(params: Params) -> FistaState:
        params, _ = shared.start(regularizer, params)
        remainder = shared.remainder_of(flatten(shared.widened(params)), params)
        report = Report(solution=shared.copy(params))
        return FistaState(jnp.zeros((), jnp.int32), jnp.ones((), float), report, remainder, shared.copy(remainder))

    def update(updates: Tree, state: FistaState, params: Params = None, **extra: Any) -> tuple[Tree, FistaState]:
        gradient, params = shared.inputs("fista", regularizer, updates, params, extra)
        ahead = flatten(shared.widened(params, state.remainder))
        old = flatten(shared.widened(state.report.solution, state.solution_remainder))
        steps = same_step(shared.rate_at(learning_rate, state.taken), ahead)
        moved = each(lambda y, g, step: y - step * g, ahead, flatten(gradient), steps)
        new = regularizer.bind(params).prox(moved, steps)
        velocity, inertia = optax.tree.sub(new, old), state.inertia
        if restart:
            inertia = jnp.where(jnp.greater(optax.tree.vdot(optax.tree.sub(ahead, new), velocity), 0), 1, inertia)
        following = (1 + jnp.sqrt(1 + 4 * inertia**2)) / 2
        beta = (inertia - 1) / following if momentum is None else shared.rate_at(momentum, state.taken)
        targets = each(lambda x, v: (x + beta * v).astype(x.dtype), new, velocity)
        updates = shared.updates_to(targets, params, Sum((), ()), gradient)  # y is free of G's bounds
        solution = replace(params, each(lambda x, leaf: shared.rounded(x, leaf.dtype), new, flatten(params)))
        remainders = shared.remainder_of(targets, params, updates), shared.remainder_of(new, solution)
        new_state = FistaState(optax.safe_increment(state.taken), following, Report(solution=solution), *remainders)
        return updates, shared.like(state, new_state)

    return Method(init, update)  # pyright: ignore
