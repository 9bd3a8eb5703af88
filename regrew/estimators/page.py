"""PAGE, as in the paper or steering itself."""

from __future__ import annotations

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from regrew.core import keys, moments
from regrew.core.control import branch, select
from regrew.core.settings import recorded
from regrew.core.types import Array, Key, Method, Params, Scalar
from regrew.estimators.recursive import Recursion, State, by_coin, recursive
from regrew.estimators.rooms import in_rooms
from regrew.problems.base import BaseProblem, lanes_of

_MOST_PARTS = 8


@recorded
@in_rooms
def page(
    problem: BaseProblem,
    batch_size: int,
    small_batch_size: int | None = None,
    refresh_probability: Scalar | None = None,
    *,
    baseline: bool = True,
    top: Scalar = 1,
    bottom: Scalar = 1,
) -> Method:
    """PAGE: a large batch now and then, and between them cheap corrections for the move of θ.

    With probability p it refreshes its estimate from `batch_size` samples. Otherwise it draws a small batch at
    the new point and sets g⁺ = g + mean[g(x, θ⁺) − w·g(x, θ)], with w = π_θ(x) / π_θ⁺(x).

    Given either optional number, this is the method of Liang and Yang (arXiv 2401.12508), and the
    other takes the theory's value: √batch_size, or p = small / (large + small). Given neither, it sizes its
    corrections and times its refreshes from the variance that it measures, so as to stay about as accurate as
    one large batch, or within the gradient mapping's length if that is looser. It also mixes in each small batch's
    own estimate, at the share with the least variance. Where steps are too long for that to save samples, it
    refreshes every time.

    The history gains "refreshed" and "effective_fraction", the weights' effective sample size over their number.

    Args:
        problem: Any problem with a log-probability.
        batch_size: The samples of a refresh.
        small_batch_size: The samples of a correction.
        refresh_probability: p, the chance that a step draws a large batch.
        baseline: As for `score_function`.
        top: As for `score_function`.
        bottom: As for `score_function`.

    Returns:
        An optax transform that emits −∇J. Follow it with any optimizer.

    >>> import optax, regrew as rg
    >>> method = optax.chain(rg.page(rg.episodes("CartPole-v1"), 100), rg.proximal(rg.prox.l1(0.1), 1e-2, optax.adam))
    """
    if small_batch_size is None and refresh_probability is None:
        size = lanes_of(problem, batch_size).size
        part = min(size, max(2, math.ceil(math.sqrt(size) / 2), size // 128))
        return _steered(Recursion.of("page", problem, batch_size, part, baseline, top, bottom))
    recursion = Recursion.of("page", problem, batch_size, small_batch_size, baseline, top, bottom)
    return by_coin(recursion, refresh_probability, recursion.corrected)


class Steering(NamedTuple):
    """Roughness, noise and gearing have units, and are kept as `moments.square` gives them."""

    roughness: Array  # a correction's variance over a plain sample's, for each unit of ‖θ⁺ − θ‖²
    error: Array  # the variance that corrections have added since the refresh, over the refresh's own
    spent: Array  # their samples
    noise: Array  # a refresh's variance; 0 until it has been measured
    gearing: Array  # the least ‖∇J‖² / ‖θ⁺ − θ‖² so far, which is 1/η² for SGD


def _steered(recursion: Recursion) -> Method:
    """A correction comes in parts, whose scatter measures its variance at no cost in samples.

    Let ρ be a correction sample's variance over a plain sample's, and N the large batch. Corrections of n
    samples double the estimate's variance in n / (ρN) steps, so refreshing then costs n + ρN²/n a step,
    which is least at n = N√ρ.
    """
    large, part = recursion.large.size, recursion.small.size
    exact = recursion.problem.lanes(large + 1).size == large  # a refresh sees all of a finite sum
    floor, budget = (0, large) if exact else (1, 4 * large)  # a refresh's own error, and the samples between two

    def init(params: Params) -> State:
        return recursion.init(params)._replace(plan=Steering(*jnp.array([0, 0, 0, 0, -1e38], jnp.float32)))

    def correct(state: State, params: Params, key: Key, parts: Array, length: Array) -> State:
        def add_part(loop: tuple[State, Params, Array], index: Array) -> tuple[State, Params, Array]:
            state, sums, squares = loop
            new, old, state = recursion.gradients(state, params, jax.random.fold_in(stream, index))
            both = (new, optax.tree.sub(new, old))
            return state, optax.tree.add(sums, both), squares + squared(both)

        def maybe_add(loop: tuple[State, Params, Array], index: Array) -> tuple[tuple[State, Params, Array], None]:
            return jax.lax.cond(index < parts, add_part, lambda loop, _: loop, loop, index), None

        def squared(trees: tuple[Params, Params]) -> Array:
            norms = [optax.tree.norm(moments.divided(tree, unit), squared=True) for tree in trees]
            return jnp.stack(norms).astype(jnp.float32)

        unit = moments.unit(jnp.maximum(_norm(state.estimate), moments.root(state.plan.noise)))
        stream = jax.random.fold_in(key, keys.CORRECTION)
        start = (state, optax.tree.zeros_like((params, params)), jnp.zeros(2, jnp.float32))
        (state, sums, squares), _ = jax.lax.scan(maybe_add, start, jnp.arange(_MOST_PARTS))
        plain, correction = jnp.maximum(squares - squared(sums) / parts, 0)
        ratio = jnp.nan_to_num(jnp.minimum(correction / (plain + 1e-30), 1), nan=1)
        roughness, error, spent, noise, gearing = state.plan
        measured = unit * jnp.sqrt(plain * part / ((parts - 1) * large))
        noise = moments.square(jnp.where(noise != 0, moments.blended(moments.root(noise), measured, 0.3), measured))
        # The parts also give a fresh, coarse estimate. It gets the share that is best by what was known before them.
        coarseness = large / (parts * part)
        share = 1 - 1 / (1 + (floor + error) / coarseness + _added(roughness, length))
        blended = moments.blended(moments.root(roughness), jnp.sqrt(ratio) / moments.unit(length), 0.3)
        roughness = jax.lax.stop_gradient(jnp.where(length > 0, moments.square(blended), roughness))
        error = floor + error + _added(roughness, length) * coarseness
        error = (1 - share) ** 2 * error + share**2 * coarseness - floor
        plan = Steering(roughness, error, spent + parts * part, noise, gearing)
        corrected = optax.tree.add_scale(state.estimate, 1 / parts, sums[1])
        estimate = optax.tree.add_scale(optax.tree.scale(1 - share, corrected), share / parts, sums[0])
        estimate = optax.tree.cast_like(estimate, params)
        return state._replace(estimate=estimate, plan=jax.lax.stop_gradient(plan))

    def advance(state: State, params: Params, key: Key) -> State:
        length = _norm(optax.tree.sub(params, state.point))
        gearing = moments.square(jnp.fmin(moments.root(state.plan.gearing), _norm(state.estimate) / length))
        state = state._replace(plan=state.plan._replace(gearing=gearing))
        allowed = _allowance(state.plan, length)
        ratio = _added(state.plan.roughness, length) / allowed
        parts = jnp.clip(jnp.ceil(large * jnp.sqrt(ratio) / part), 2, _MOST_PARTS)
        affordable = (state.plan.error / allowed + ratio * large / (parts * part) <= 1) & (3 * parts * part <= large)
        attempt = (state.taken > 0) & affordable & (state.plan.spent < budget)
        state = branch(attempt, correct, lambda state, *_: state, state, params, key, parts, length)
        refresh = ~attempt | (state.plan.error > 2 * _allowance(state.plan, length))
        # Decay the variance estimate while only refreshing, so that corrections are tried again.
        roughness, zero = (
            moments.root(state.plan.roughness) * jnp.where(state.plan.spent > 0, 1, 0.9**0.5),
            jnp.float32(0),
        )
        fresh = Steering(moments.square(roughness), zero, zero, state.plan.noise, gearing)
        state = branch(refresh, recursion.refreshed, lambda state, *_: state, state, params, key)
        return state._replace(plan=select(refresh, fresh, state.plan))

    return recursive(init, advance)


def _allowance(plan: Steering, length: Array) -> Array:
    """Returns the variance that corrections may add, over a refresh's: 1, or more far from a stationary point.

    The distance is judged by θ's move, since with a regularizer ∇J stays long at the optimum.
    """
    noise = jnp.where(plan.noise != 0, moments.root(plan.noise), jnp.inf)
    signal = (moments.root(plan.gearing) * length / noise) ** 2 - 1 - plan.error
    return jnp.clip(jnp.nan_to_num(signal), 1, 1e30)


def _added(roughness: Array, length: Array) -> Array:
    """Returns a correction's variance over a plain sample's, for a move of this length."""
    return (moments.root(roughness) * length) ** 2


def _norm(tree: Params) -> Array:
    return moments.norm(jax.lax.stop_gradient(tree)).astype(jnp.float32)
