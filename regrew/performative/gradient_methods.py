"""Methods for the stable point that take one gradient of each batch (Drusvyatskiy and Xiao, 2023).

Each takes a `learning_rate` η, a number or a schedule, and `deploy_every`: the steps taken on fresh data from
one deployed model. The history's "deployments" counts those models.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from regrew.core.control import any_across_vmap
from regrew.core.reports import Report, Status
from regrew.core.settings import recorded
from regrew.core.types import Array, Method, Params, Tree
from regrew.performative.deployment import Losses, deploying
from regrew.problems.base import BaseProblem
from regrew.prox import Regularizer
from regrew.proximal import averaging, fista, proximal
from regrew.proximal.updates import Rate


@recorded
def proximal_gradient(
    problem: BaseProblem,
    regularizer: Regularizer | None = None,
    *,
    learning_rate: Rate,
    batch_size: int,
    deploy_every: int = 1,
) -> Method:
    """θ⁺ = prox_ηG(θ − η∇ℓ(θ, z)), z ~ D(θ). With a small η it converges where retraining does not.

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
    >>> method = rg.performative.proximal_gradient(prices, learning_rate=0.5, batch_size=1)
    >>> print(f"{rg.train(method, 0.0, jax.random.key(0), 50).params:.2f}")
    1.33
    """
    return _following(problem, batch_size, deploy_every, proximal(regularizer, learning_rate))


@recorded
def accelerated_gradient(
    problem: BaseProblem,
    regularizer: Regularizer | None = None,
    *,
    learning_rate: Rate,
    batch_size: int,
    deploy_every: int = 1,
    momentum: Rate | None = None,
) -> Method:
    """x⁺ = prox_ηG(y − η∇ℓ(y, z)) with z ~ D(y), and y⁺ = x⁺ + β(x⁺ − x). It deploys y, and reports x.

    β is `momentum`; by default FISTA's sequence, restarted whenever the step opposes it.

    Args:
        problem: A performative problem, whose samples z depend on θ and whose reward is −ℓ(θ, z).
        regularizer: G, or None.
        learning_rate: η, a number or a schedule.
        batch_size: The samples for each step.
        deploy_every: The steps taken on fresh data from one deployed model.
        momentum: β, a number or a schedule; or None.

    Returns:
        A whole method, for `train`.

    >>> import jax, regrew as rg
    >>> prices = rg.performative.problem(lambda t, key: 1 + t / 4, lambda t, z: t**2 / 2 - t * z)
    >>> method = rg.performative.accelerated_gradient(prices, learning_rate=0.5, batch_size=1)
    >>> print(f"{rg.train(method, 0.0, jax.random.key(0), 50).params:.2f}")
    1.33
    """
    return _following(problem, batch_size, deploy_every, fista(regularizer, learning_rate, momentum=momentum))


@recorded
def dual_averaging(
    problem: BaseProblem,
    regularizer: Regularizer | None = None,
    *,
    learning_rate: Rate,
    batch_size: int,
    deploy_every: int = 1,
) -> Method:
    """θ = argmin ⟨ḡ, θ⟩ + G(θ) + ‖θ − θ₀‖²/(2ηt), where ḡ is the mean of all t gradients so far.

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
    >>> method = rg.performative.dual_averaging(prices, learning_rate=0.5, batch_size=1)
    >>> print(f"{rg.train(method, 0.0, jax.random.key(0), 50).params:.2f}")
    1.33
    """
    return _following(problem, batch_size, deploy_every, averaging.dual_averaging(regularizer, learning_rate, decay=0))


class _Clipped(NamedTuple):
    inner: Tree
    report: Report


@recorded
def clipped_gradient(
    problem: BaseProblem,
    regularizer: Regularizer | None = None,
    *,
    learning_rate: Rate,
    batch_size: int,
    deploy_every: int = 1,
) -> Method:
    """θ⁺ = argmin (ℓ + ⟨∇ℓ, θ⁺ − θ⟩)⁺ + G(θ⁺) + ‖θ⁺ − θ‖²/2η, for a loss that is never negative.

    It never steps past where the loss's tangent reaches 0, which makes a rate that is too large harmless.

    Args:
        problem: A performative problem, whose samples z depend on θ and whose reward is −ℓ(θ, z).
        regularizer: G, or None.
        learning_rate: η, a number or a schedule.
        batch_size: The samples for each step.
        deploy_every: The steps taken on fresh data from one deployed model.

    Returns:
        A whole method, for `train`.

    >>> import jax, regrew as rg
    >>> drifting = rg.performative.problem(lambda t, key: 1 + t / 4, lambda t, z: (t - z) ** 2)
    >>> method = rg.performative.clipped_gradient(drifting, learning_rate=100.0, batch_size=1)
    >>> print(f"{rg.train(method, 0.0, jax.random.key(0), 50).params:.2f}")
    1.33
    """
    step = proximal(regularizer, learning_rate)

    def respond(losses: Losses, state: _Clipped, params: Params) -> tuple[Params, _Clipped]:
        shares, pull_back = jax.vjp(losses, params)
        loss, (gradient,) = shares.sum(), pull_back(jnp.ones_like(shares))

        def moved(share: Array) -> tuple[Params, Tree]:
            return step.update(optax.tree.scale(share, gradient), state.inner, params)

        # The answer is a proximal step along a share of the gradient: all of it, or what brings the tangent to 0.
        def overshoots(share: Array) -> Array:
            return loss + optax.tree.vdot(gradient, moved(share)[0]) < 0

        def halve(power: Array, low: Array) -> Array:
            middle = low + 0.5 ** (power + 1).astype(low.dtype)
            return jnp.where(overshoots(middle), low, middle)

        def bisected() -> Array:
            return jax.lax.fori_loop(0, 2 * jnp.finfo(loss.dtype).nmant, halve, 0 * whole)

        whole = jnp.ones_like(loss)
        too_far = overshoots(whole)
        updates, inner = moved(
            jnp.where(too_far, jax.lax.cond(any_across_vmap(too_far), bisected, lambda: whole), whole)
        )
        return updates, _Clipped(inner, Report(status=(shares < 0).any() * jnp.int32(Status.NEGATIVE_LOSS)))

    def init(params: Params) -> _Clipped:
        return _Clipped(step.init(params), Report(status=jnp.int32(Status.OK)))

    return deploying(problem, batch_size, deploy_every, init, respond)


def _following(problem: BaseProblem, batch_size: int, deploy_every: int, transform: Method) -> Method:
    def respond(losses: Losses, state: Tree, params: Params) -> tuple[Params, Tree]:
        return transform.update(jax.grad(lambda params: losses(params).sum())(params), state, params)

    return deploying(problem, batch_size, deploy_every, transform.init, respond)
