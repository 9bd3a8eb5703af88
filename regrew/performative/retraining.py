"""Methods for the stable point that minimize the loss on each batch (Perdomo et al., 2020)."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from regrew.constraints import minimize
from regrew.core import moments
from regrew.core.control import any_across_vmap, one_by_one
from regrew.core.reports import Report, Status
from regrew.core.settings import recorded
from regrew.core.types import Array, Method, Params
from regrew.performative.deployment import Losses, deploying
from regrew.problems.base import BaseProblem, traits_of
from regrew.prox import Regularizer
from regrew.prox.leaves import flatten
from regrew.proximal import updates as shared
from regrew.proximal.updates import Rate

_PATIENCE = 10  # rounds without progress before a verdict
_STANDARD_ERRORS = 20  # a slowly fading oscillation amplifies the noise many times
_GROUPS = 16


def retrained(loss: Callable[[Params], Array], regularizer: Regularizer | None, params: Params) -> tuple[Params, Array]:
    """Returns the updates that take `params` to argmin loss + G, and a status."""
    solution = one_by_one(lambda: minimize(loss, params, regularizer=regularizer))  # some need far fewer steps
    bound = shared.checked_arguments(regularizer, 1.0)[0].bind(params)
    updates = shared.updates_to(flatten(solution.x), params, bound, params)
    return updates, ~solution.success * jnp.int32(Status.UNSOLVED)


class _Stepped(NamedTuple):
    taken: Array
    report: Report


@recorded
def proximal_point(
    problem: BaseProblem,
    regularizer: Regularizer | None = None,
    *,
    learning_rate: Rate,
    batch_size: int,
    deploy_every: int = 1,
) -> Method:
    """θ⁺ = argmin ℓ(θ⁺, z) + G(θ⁺) + ‖θ⁺ − θ‖²/2η, with z ~ D(θ).

    Args:
        problem: A performative problem, whose samples z depend on θ and whose reward is −ℓ(θ, z).
        regularizer: G, or None.
        learning_rate: η, a number or a schedule.
        batch_size: The samples for each step.
        deploy_every: The steps taken on fresh data from one deployed model.

    Returns:
        A whole method, for `train`.

    >>> import jax, regrew as rg
    >>> prices = rg.performative.problem(lambda t, key: 1 + t / 4, lambda t, z: t**2 / 2 - t * z)
    >>> method = rg.performative.proximal_point(prices, learning_rate=0.5, batch_size=1)
    >>> print(f"{rg.train(method, 0.0, jax.random.key(0), 50).params:.2f}")
    1.33
    """
    _, learning_rate = shared.checked_arguments(regularizer, learning_rate)

    def respond(losses: Losses, state: _Stepped, params: Params) -> tuple[Params, _Stepped]:
        rate = shared.rate_at(learning_rate, state.taken)

        def loss(point: Params) -> Array:  # multiplied through by η, which a warm-up makes 0
            return rate * losses(point).sum() + optax.tree.norm(optax.tree.sub(point, params), squared=True) / 2

        updates, status = retrained(loss, regularizer and rate * regularizer, params)
        return updates, _Stepped(state.taken + 1, Report(status=status))

    start = _Stepped(jnp.int32(0), Report(status=jnp.int32(Status.OK)))
    return deploying(problem, batch_size, deploy_every, lambda _: start, respond)


class _Watch(NamedTuple):
    move: Params  # the last round's
    shortest: Array
    stalled: Array  # rounds in a row that turned, and were no shorter than the shortest
    growing: Array  # rounds in a row that were longer than the one before
    alarmed: Array  # whether the last suspicion stood out from the noise
    report: Report


@recorded
def repeated_risk_minimization(
    problem: BaseProblem, regularizer: Regularizer | None = None, *, batch_size: int
) -> Method:
    """θ⁺ = argmin E_{z~D(θ)} ℓ(θ⁺, z) + G(θ⁺), on `batch_size` samples. One step is one round.

    The history gains "move", ‖θ⁺ − θ‖, and "contraction", its ratio to the move before. A run whose moves grow,
    or cycle far above the sampling noise, ends with `Status.DIVERGING`.

    Args:
        problem: A performative problem, whose samples z depend on θ and whose reward is −ℓ(θ, z).
        regularizer: G, or None.
        batch_size: The samples of each round.

    Returns:
        A whole method, for `train`.

    >>> import jax, regrew as rg
    >>> prices = rg.performative.problem(lambda t, key: 1 + t / 4, lambda t, z: t**2 / 2 - t * z)
    >>> method = rg.performative.repeated_risk_minimization(prices, batch_size=1)
    >>> print(f"{rg.train(method, 0.0, jax.random.key(0), 50).params:.2f}")
    1.33
    """
    shared.checked_arguments(regularizer, 1.0)
    exact = traits_of(problem).only_rows and batch_size % problem.traits.rows == 0  # pyright: ignore

    def init(params: Params) -> _Watch:
        report = Report({"move": jnp.zeros(()), "contraction": jnp.zeros(())}, status=jnp.int32(Status.OK))
        shortest, zero = jnp.full((), jnp.inf, float), jnp.int32(0)
        return _Watch(optax.tree.zeros_like(params), shortest, zero, zero, jnp.array(False), report)

    def respond(losses: Losses, state: _Watch, params: Params) -> tuple[Params, _Watch]:
        move, status = retrained(lambda point: losses(point).sum(), regularizer, params)
        length, before = moments.norm(move).astype(float), state.report.metrics["move"]
        visible = length > 1e-3 * moments.norm(params)  # above the inner solver's tolerance
        unit = moments.unit(length)
        overlap = optax.tree.vdot(moments.divided(move, unit), moments.divided(state.move, unit))
        turned = overlap < 0.9 * before / unit
        stalled = jnp.where(visible & turned & (length > 0.999 * state.shortest), state.stalled + 1, 0)
        growing = jnp.where(visible & (length > 1.05 * before), state.growing + 1, 0)

        # Noise can stall or grow the moves for a while, but does not grow them for long.
        suspect = (stalled >= _PATIENCE) | (growing >= _PATIENCE)
        cycling, alarmed = suspect, state.alarmed
        if not exact:  # a long run tests so often that one alarm may be chance
            alarm = jax.lax.cond(any_across_vmap(suspect), lambda: _above_noise(losses, params, move), lambda: False)
            cycling, alarmed = suspect & alarm & alarmed, jnp.where(suspect, alarm, alarmed)
        status = jnp.where(cycling | (growing >= 3 * _PATIENCE), Status.DIVERGING, status).astype(jnp.int32)
        report = Report({"move": length, "contraction": length / jnp.where(before > 0, before, jnp.nan)}, status=status)
        shortest = jnp.minimum(state.shortest, length)
        return move, _Watch(move, shortest, jnp.where(suspect, 0, stalled), growing, alarmed, report)

    return deploying(problem, batch_size, 1, init, respond)


def _above_noise(losses: Losses, params: Params, move: Params) -> Array:
    """Says whether the move changes the gradient by far more than the gradient's standard error."""
    shares, before = jax.vjp(losses, params)
    _, after = jax.vjp(losses, optax.tree.add(params, move))
    groups = min(_GROUPS, len(shares))
    members = jnp.arange(len(shares)) % groups == jnp.arange(groups)[:, None]
    parts = jax.lax.map(after, (members / members.mean(1, keepdims=True)).astype(shares.dtype))
    error = moments.norm(jax.tree.map(lambda leaf: leaf - leaf.mean(0), parts)) / (groups * (groups - 1)) ** 0.5
    change = optax.tree.sub(before(jnp.ones_like(shares)), after(jnp.ones_like(shares)))
    return moments.norm(change) > _STANDARD_ERRORS * error
