"""FISTA: proximal gradient with Nesterov's extrapolation."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax

from regrew.core.reports import Report
from regrew.core.types import Array, Method, Params, Tree
from regrew.prox.leaves import each, flatten, replace, same_step
from regrew.prox.regularizer import Regularizer
from regrew.proximal import updates as shared
from regrew.proximal.updates import Rate, wide_leaves


class FistaState(NamedTuple):
    """The state of `fista`: steps taken, the sequence t, and a report whose solution is the iterate x."""

    taken: Array
    inertia: Array
    report: Report


def fista(
    regularizer: Regularizer | None, learning_rate: Rate, *, restart: bool = True, momentum: Rate | None = None
) -> Method:
    """Returns Beck and Teboulle's accelerated proximal gradient method, for exact or low-noise gradients.

        x⁺ = prox_ηG(y − ηg),   t⁺ = (1 + √(1 + 4t²)) / 2,   y⁺ = x⁺ + (t − 1)/t⁺ · (x⁺ − x)

    The parameters are y, where gradients are taken; they may lie outside a constraint. The answer is x, which
    `rg.solution(params, state)` returns.

    Args:
        regularizer: G, or None.
        learning_rate: η, at most 1/L for a loss whose gradient is L-Lipschitz.
        restart: Whether to reset t to 1 when the step opposes the momentum, ⟨y − x⁺, x⁺ − x⟩ > 0. That gives
            linear convergence on a strongly convex problem.
        momentum: A number or a schedule, to use in place of (t − 1)/t⁺.
    """
    regularizer, learning_rate = shared.checked(regularizer, learning_rate)

    def init(params: Params) -> FistaState:
        params, _ = shared.start(regularizer, params)
        return FistaState(jnp.zeros((), jnp.int32), jnp.ones((), float), Report(solution=shared.copy(params)))

    def update(updates: Tree, state: FistaState, params: Params = None, **extra: Any) -> tuple[Tree, FistaState]:
        gradient, params = shared.inputs("fista", updates, params, extra)
        ahead, old = wide_leaves(params), wide_leaves(state.report.solution)
        steps = same_step(shared.rate_at(learning_rate, state.taken), ahead)
        moved = each(lambda y, g, step: y - step * g, ahead, flatten(gradient), steps)
        new = regularizer.bind(params).prox(moved, steps)
        velocity, inertia = optax.tree.sub(new, old), state.inertia
        if restart:
            inertia = jnp.where(jnp.greater(optax.tree.vdot(optax.tree.sub(ahead, new), velocity), 0), 1, inertia)
        following = (1 + jnp.sqrt(1 + 4 * inertia**2)) / 2
        beta = (inertia - 1) / following if momentum is None else shared.rate_at(momentum, state.taken)
        moves = each(lambda x, v, y: x + beta * v - y, new, velocity, ahead)
        report = Report(solution=replace(params, new))
        state = shared.like(state, FistaState(optax.safe_increment(state.taken), following, report))
        return shared.as_updates(replace(gradient, moves), params), state

    return Method(init, update)  # pyright: ignore
