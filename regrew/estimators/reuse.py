"""Several optimizer steps on one batch, within a trust region."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from regrew.core import chain, checks
from regrew.core.control import anywhere
from regrew.core.params import as_params
from regrew.core.reports import Report
from regrew.core.types import Array, Method, Params, Scalar, Tree
from regrew.estimators import base
from regrew.problems.base import BaseProblem, checked
from regrew.problems.evaluation import require_score_term
from regrew.problems.surrogate import FRESH, Weighting


class State(NamedTuple):
    memory: Tree
    optimizer: Tree
    report: Report


def reuse(
    problem: BaseProblem,
    batch_size: int,
    optimizer: optax.GradientTransformation,
    *,
    steps: int = 4,
    minibatches: int = 1,
    clip: Scalar | None = None,
    radius: Scalar | Callable[[Params], Scalar] | None = None,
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
        minibatches: The parts that segments are split into, one for each step in turn.
        clip: Give no credit for moving a probability ratio further than this from 1, as PPO does.
        radius: A trust region: the whole move is shortened until its divergence is at most this. It may
            be a function of the parameters.
    """
    lanes = checked(problem, "batch_size", batch_size)
    require_score_term(problem, "reuse")
    steps, minibatches = checks.count("steps", steps), checks.count("minibatches", minibatches)
    for name, value in {"clip": clip, "radius": radius}.items():
        if value is not None and not callable(value):
            checks.positive(name, value)
    inner, weighting = optax.with_extra_args_support(optimizer), Weighting(local=True, clip=clip)

    def init(params: Params) -> State:
        params = as_params(params)
        memory = problem.start(params, lanes)
        report = base.first_report(problem, params, memory, lanes).with_metrics(divergence=jnp.float32(0))
        return State(memory, inner.init(params), report)

    def update(updates: Tree, state: State, params: Params = None, *, key: Any = None, **_: Any) -> tuple[Tree, State]:
        params, key = as_params(params), chain.claim_key(updates, key)[0]
        batch, memory, report = problem.draw(params, state.memory, key, lanes)

        def descend(loop: tuple[Params, Tree], index: Array) -> tuple[tuple[Params, Tree], None]:
            part = batch if minibatches == 1 else problem.minibatch(batch, index % minibatches, minibatches)
            ascent, _ = base.gradient(problem, loop[0], part, FRESH if steps == 1 else weighting)
            moves, optimizer = inner.update(base.loss_gradient(updates, ascent), loop[1], loop[0])
            return (optax.apply_updates(loop[0], moves), optimizer), None

        def divergence(move: Params) -> Array:
            terms = problem.surrogate(optax.apply_updates(params, move), batch, weighting)
            return terms.divergence.sum().astype(jnp.float32)

        target, optimizer = jax.lax.scan(descend, (params, state.optimizer), jnp.arange(steps))[0]
        move = jax.tree.map(_short_of, target, params)
        proposed, scale = _within(
            radius(params) if callable(radius) else radius,
            lambda scale: divergence(_scaled(scale, jax.lax.stop_gradient(move))),
        )
        report = base.checked(report.with_metrics(divergence=proposed), ())
        return _scaled(scale, move), State(memory, optimizer, report.after(state.report))

    return optax.GradientTransformationExtraArgs(init, update)  # pyright: ignore


def _within(radius: Scalar | None, divergence: Any) -> tuple[Array, Array]:
    """Returns the whole move's divergence, and a share of the move whose divergence is within the radius."""
    if radius is None:
        return divergence(1.0), jnp.float32(1)

    def shorten(loop: tuple[Array, ...]) -> tuple[Array, ...]:
        tries, proposed, scale, _ = loop
        found = jax.lax.stop_gradient(divergence(scale))
        factor = jnp.fmax(0.9 * jnp.sqrt(radius / found), 0.1).astype(jnp.float32)  # KL is nearly quadratic
        inside = found <= radius
        return (
            tries + 1,
            jnp.where(tries == 0, found, proposed),
            jnp.where(inside, scale, scale * factor),
            inside,
        )

    start = (jnp.int32(0), jnp.float32(0), jnp.float32(1), jnp.array(False))
    _, proposed, scale, _ = jax.lax.while_loop(lambda loop: anywhere(~loop[3]) & (loop[0] < 30), shorten, start)
    return proposed, scale


def _scaled(scale: Any, move: Params) -> Params:
    return jax.tree.map(lambda leaf: (scale * leaf).astype(leaf.dtype), move)


def _short_of(target: Array, start: Array) -> Array:
    """Returns target − start, less a digit where adding it back would round past a bound at the target."""
    move = jnp.where(target == start, 0, target - start)
    return jnp.where((start + move - target) * jnp.sign(move) > 0, move * (1 - jnp.finfo(move.dtype).eps), move)
