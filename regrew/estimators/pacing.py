"""A learning rate that sets itself."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from regrew.core import moments, reports
from regrew.core.control import select
from regrew.core.params import as_params, trained
from regrew.core.reports import Report
from regrew.core.settings import recorded
from regrew.core.types import Array, Method, Params, Scalar, Tree

_MOMENTUM_STEPS = 2.5  # an optimizer's momentum alone makes windows of n steps agree by about this over n


class MoveWindow(NamedTuple):
    """A stretch of steps."""

    first: Array
    start: Params
    previous: Params  # the move over the window before


class State(NamedTuple):
    inner: Tree
    taken: Array
    rate: Array
    window: MoveWindow | None
    ceiling: Array
    report: Report


@recorded
def paced(
    make: Callable[[Scalar], Method],
    rate: float,
    *,
    divergence: optax.Schedule | None = None,
    ceiling: optax.Schedule | None = None,
    least: optax.Schedule | None = None,
    most: float = math.inf,
    lengths: Tree = None,
    watched: Callable[[Params], Params] = lambda params: params,
) -> Method:
    """Runs `make(rate)`, steering the rate by rules that need neither the reward's scale nor the run's length.

    With `divergence`, the rate follows whatever holds the method's "divergence" metric at that schedule. It stays
    under a ceiling, which is the given schedule or else is learned by comparing θ's moves over successive windows
    of steps: it rises while they agree, up to `most`, and falls about as 1/t once they undo each other. Moves are
    compared in `lengths`, a tree like the parameters, where the variables differ in their units. Only the part
    `watched(params)` is compared.

    Args:
        make: `(rate) ->` a whole method. The rate is traced.
        rate: The first rate.
        divergence: The KL divergence to hold each step at, as a schedule; or None.
        ceiling: The highest rate, as a schedule; or None to learn it.
        least: A schedule that a learned ceiling stays above; or None.
        most: A bound above a learned ceiling.
        lengths: Each variable's unit, or None if they share one.
        watched: Picks the part of the parameters whose moves are compared.

    Returns:
        A whole method. The history gains "learning_rate".

    >>> import jax, optax, regrew as rg
    >>> problem = rg.finite_sum(lambda x, row: (x - row) ** 2, [1.0, 3.0])
    >>> method = rg.paced(lambda rate: optax.chain(rg.score_function(problem, 2), optax.sgd(rate)), 1e-3)
    >>> print(f"{rg.train(method, 0.0, jax.random.key(0), 500).params:.2f}")
    2.00
    """

    def init(params: Params) -> State:
        point, first = trained(watched(as_params(params))), jnp.float32(rate)
        window = (
            None if ceiling else MoveWindow(jnp.int32(0), jax.tree.map(jnp.copy, point), optax.tree.zeros_like(point))
        )
        report = Report({"learning_rate": first.copy()})  # each array its own, so that the state can be donated
        return State(make(rate).init(params), jnp.int32(0), first, window, first.copy(), report)

    def update(updates: Tree, state: State, params: Params = None, **extra: Any) -> tuple[Tree, State]:
        updates, inner = make(state.rate).update(updates, state.inner, params, **extra)
        report = Report({"learning_rate": state.rate})
        if ceiling is None:
            state = _compared(state, jax.lax.stop_gradient(trained(watched(as_params(params)))), lengths)
            if least is not None:
                state = state._replace(ceiling=jnp.maximum(state.ceiling, jnp.float32(least(state.taken))))
        else:
            state = state._replace(ceiling=jnp.float32(ceiling(state.taken)))
        following = jnp.minimum(state.ceiling, most)
        state = state._replace(ceiling=following)
        if divergence is not None:
            found = jax.lax.stop_gradient(reports.merged(inner).metrics["divergence"])
            factor = jnp.fmax(jnp.minimum((divergence(state.taken) / jnp.abs(found)) ** 0.25, 1.2), 0.5)
            following = jnp.minimum(state.rate * factor, following).astype(jnp.float32)
        return updates, state._replace(inner=inner, taken=state.taken + 1, rate=following, report=report)

    return optax.GradientTransformationExtraArgs(init, update)  # pyright: ignore


def _compared(state: State, point: Params, lengths: Tree) -> State:
    """Where a window ends, sets the ceiling by how its move agrees with the last one's."""
    assert state.window is not None
    first, start, previous = state.window
    length, move = 10 + first // 8, optax.tree.sub(point, start)
    moves = (tree if lengths is None else optax.tree.div(tree, lengths) for tree in (move, previous))
    # Unrelated moves make the rate fall as 1/√t.
    agreement = _cosine(*moves) - 1 / 6 - _MOMENTUM_STEPS / length
    factor = ((first + length) / jnp.maximum(first, length)) ** (3 * agreement)
    ceiling = (jnp.minimum(state.ceiling, 2 * state.rate) * factor).astype(jnp.float32)
    ended = MoveWindow(state.taken, point, move), ceiling
    window, ceiling = select(state.taken == first + length, ended, (state.window, state.ceiling))
    return state._replace(window=window, ceiling=ceiling)


def _cosine(first: Params, second: Params) -> Array:
    """Is 0 where θ stands still, so that the rate does not grow then."""
    first, second = (jax.tree.map(lambda leaf: jnp.nan_to_num(leaf.astype(jnp.float32)), x) for x in (first, second))
    first, second = (moments.divided(x, moments.unit(moments.norm(x))) for x in (first, second))
    return jnp.asarray(optax.tree.vdot(first, second))
