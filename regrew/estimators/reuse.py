"""Several optimizer steps on one batch, within a trust region."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from regrew.core import chain, checks, keys
from regrew.core.control import any_across_vmap
from regrew.core.reports import Report
from regrew.core.settings import recorded
from regrew.core.types import Array, Key, Method, Params, Scalar, Tree
from regrew.estimators import base
from regrew.estimators.rooms import in_rooms
from regrew.problems.base import BaseProblem, lanes_of
from regrew.problems.surrogate import FRESH, Weighting


class State(NamedTuple):
    memory: Tree
    optimizer: Tree
    report: Report
    estimator: Tree = None


@recorded
@functools.partial(in_rooms, estimates=False)
def reuse(
    problem: BaseProblem,
    batch_size: int,
    optimizer: optax.GradientTransformation,
    *,
    steps: int = 4,
    minibatches: int = 1,
    clip: Scalar | None = None,
    radius: Scalar | Callable[[Params], Scalar] | None = None,
    estimator: Callable[[BaseProblem, int], Method] | None = None,
) -> Method:
    """Draws one batch and takes `steps` steps of `optimizer` on its surrogate: a whole method.

    Each decision is weighted by its own probability ratio. Neither that, the clip nor the radius changes the
    gradient at the drawing point, so with `proximal` as the optimizer, the resting points are those of J − G.
    The history gains "divergence": the KL divergence for each decision that the steps proposed.

    Args:
        problem: Any problem with a log-probability.
        batch_size: Samples, or lanes of segments.
        optimizer: A transform that needs only gradients, such as `rg.proximal(...)` or `optax.adam(...)`.
        steps: Steps for each batch.
        minibatches: The parts that a batch is split into, one for each step in turn.
        clip: Give no credit for moving a probability ratio further than this from 1, as PPO does.
        radius: A trust region: the whole move is shortened until its divergence is at most this. It may be a function
            of the parameters.
        estimator: Such as `rg.page`. `estimator(problem, batch_size)` then gives the gradient at the drawing point, and
            the batch, now of only √batch_size samples for each minibatch, how it changes along the steps.

    Returns:
        A whole method, for `train`.

    >>> import optax, regrew as rg
    >>> problem = rg.with_critic(rg.episodes("CartPole-v1"))
    >>> ppo = rg.reuse(problem, 16, optax.adam(3e-4), steps=8, minibatches=2, clip=0.2)
    """
    lanes = lanes_of(problem, batch_size, score_term_for="reuse")
    steps, minibatches = checks.count("steps", steps), checks.count("minibatches", minibatches)
    for name, value in {"clip": clip, "radius": radius}.items():
        if value is not None and not callable(value):
            checks.positive(name, value)
    inner, weighting = optax.with_extra_args_support(optimizer), Weighting(local=True, clip=clip)
    anchor = estimator and estimator(problem, batch_size)
    if anchor is not None:
        lanes = problem.lanes(min(max(math.ceil(math.sqrt(lanes.size)), 2) * minibatches, lanes.size))

    def own(report: Report) -> Report:
        """The rewards of several reports add, so with an estimator, only its own is kept."""
        return report if anchor is None else report._replace(metrics={"divergence": report.metrics["divergence"]})

    def init(params: Params) -> State:
        memory = problem.start(params, lanes)
        report = base.first_report(problem, params, memory, lanes).with_metrics(divergence=jnp.float32(0))
        return State(memory, inner.init(problem.separate(params)[0]), own(report), anchor and anchor.init(params))

    def advance(updates: Tree, state: State, params: Params, key: Key) -> tuple[Tree, State]:
        if anchor is not None:
            updates, estimated = anchor.update(updates, state.estimator, params, key=key, notes=chain.Notes())  # pyright: ignore
            state, key = state._replace(estimator=estimated), jax.random.fold_in(key, keys.REUSE)
        batch, memory, report = problem.draw(params, state.memory, key, lanes)
        start, whole = problem.separate(params)

        def descend(loop: tuple[Params, Tree], index: Array) -> tuple[tuple[Params, Tree], Array]:
            point, optimizer = loop
            part = batch if minibatches == 1 else problem.slice(batch, index % minibatches, minibatches)
            ascent, _ = base.gradient(problem, whole(point), part, FRESH if steps == minibatches == 1 else weighting)
            if anchor is not None:
                ascent = optax.tree.sub(ascent, base.gradient(problem, params, part, weighting)[0])
            descent = problem.separate(base.loss_gradient(updates, ascent))[0]
            moves, after = chain.with_notes(
                lambda notes: inner.update(notes.emit(descent), optimizer, point, notes=notes), optimizer, drawn=1
            )
            return (optax.apply_updates(point, moves), after), base.with_status(report, ascent).status  # pyright: ignore

        def divergence(scale: Array) -> Array:
            point = optax.apply_updates(start, _scaled(scale, jax.lax.stop_gradient(move)))
            return problem.surrogate(whole(point), batch, weighting).divergence.sum().astype(jnp.float32)

        (target, optimizer), statuses = jax.lax.scan(descend, (start, state.optimizer), jnp.arange(steps))
        move = jax.tree.map(_short_of, target, start)
        proposed, scale = _within(radius(start) if callable(radius) else radius, divergence)
        report = own(report.with_metrics(divergence=proposed)._replace(status=statuses.max())).after(state.report)
        return whole(_scaled(scale, move)), State(memory, optimizer, report, state.estimator)

    return base.sampling(init, advance, estimates=False)


class _Search(NamedTuple):
    tries: Array
    proposed: Array
    scale: Array
    inside: Array


def _within(radius: Scalar | None, divergence: Any) -> tuple[Array, Array]:
    """Returns the whole move's divergence, and a share of the move whose divergence is within the radius."""
    if radius is None:
        return divergence(1.0), jnp.float32(1)

    def shorten(last: _Search) -> _Search:
        found = jax.lax.stop_gradient(divergence(last.scale))
        factor = jnp.fmax(0.9 * jnp.sqrt(radius / found), 0.1).astype(jnp.float32)  # KL is nearly quadratic
        scale = jnp.where(found <= radius, last.scale, last.scale * factor)
        return _Search(last.tries + 1, jnp.where(last.tries == 0, found, last.proposed), scale, found <= radius)

    start = _Search(jnp.int32(0), jnp.float32(0), jnp.float32(1), jnp.array(False))
    end = jax.lax.while_loop(lambda last: any_across_vmap(~last.inside) & (last.tries < 30), shorten, start)
    return end.proposed, end.scale


def _scaled(scale: Any, move: Params) -> Params:
    return jax.tree.map(lambda leaf: (scale * leaf).astype(leaf.dtype), move)


def _short_of(target: Array, start: Array) -> Array:
    """Returns target − start, less a digit where adding it back would round past a bound at the target."""
    move = jnp.where(target == start, 0, target - start)
    return jnp.where((start + move - target) * jnp.sign(move) > 0, move * (1 - jnp.finfo(move.dtype).eps), move)
