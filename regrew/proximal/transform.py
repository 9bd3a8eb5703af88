"""`proximal`: an optax optimizer, followed by a proximal step that keeps the optimum of loss + G."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax

from regrew.core.reports import find
from regrew.core.settings import recorded
from regrew.core.types import Array, Method, Params, Scalar, Tree
from regrew.prox.leaves import Leaves, each, flatten, pick, replace, same_step
from regrew.prox.regularizer import Regularizer
from regrew.prox.sizes import split
from regrew.prox.sums import Sum
from regrew.proximal import metric as metrics
from regrew.proximal import optimizers
from regrew.proximal import subgradient as carried
from regrew.proximal import updates as shared
from regrew.proximal.optimizers import Factory, Form
from regrew.proximal.pruning import pruning
from regrew.proximal.updates import Rate, Stored, named, stored


class ProximalState(NamedTuple):
    """The state of `proximal`. A field that the optimizer and G do not need is empty.

    Attributes:
        taken: Steps taken.
        inner: The optimizer's state.
        subgradient: The carried subgradient u.
        moment: The mean square of g + u, after Adam if G takes no metric.
        passed: The running share of g + u that clipping lets through to Adam.
        sizes: The running sizes from which the step of an optimizer with no metric is measured.
        remainder: What rounding took from half-precision parameters.
    """

    taken: Array
    inner: optax.OptState
    subgradient: Stored = ()
    moment: Stored = ()
    passed: Stored = ()
    sizes: carried.Sizes | None = None
    remainder: Stored = ()


class _Step(NamedTuple):
    """One step of the optimizer: θ, d and η on G's leaves, and the call that gave d."""

    regularizer: Sum
    point: Leaves
    moves: Leaves
    rate: Scalar
    update: metrics.Update
    gradient: Tree
    before: optax.OptState


@recorded
def proximal(
    regularizer: Regularizer | None, learning_rate: Rate, optimizer: Factory = optax.sgd, *, metric: bool = True
) -> Method:
    """Returns a transform that minimizes loss + G, given the loss's gradient g.

    A prox with the plain step η after Adam or momentum would solve another problem. So, with d the
    optimizer's update:

    - If d is −S times the gradient or its moving average, θ⁺ = prox_SG(θ + d). The metric S is the slope of d:
      η for SGD, and η / (√v̂ + ε) for Adam.
    - Otherwise a subgradient u of G is carried along. The optimizer is given g + u, and θ⁺ = prox_SG(θ + d + Su).
      It rests only where g + u = 0.
    - Adam after clipping keeps its metric. Its u starts at 0 and moves only in steps that are clipped.

    `optax.apply_updates` then gives exact zeros, and stays within bounds with no tolerance. Half-precision
    parameters keep their dtype, and the state holds what rounding takes from them.

    >>> from regrew import prox
    >>> method = proximal(prox.l1(2.0), 0.5)
    >>> params = jnp.array([3.0, 0.5])
    >>> updates, state = method.update(jnp.array([1.0, 0.0]), method.init(params), params)
    >>> optax.apply_updates(params, updates)
    Array([1.5, 0. ], dtype=float32)

    Args:
        regularizer: G, or None for the optimizer alone.
        learning_rate: η, a number or a schedule.
        optimizer: A function from the rate to a transform. Clipping and weight decay belong inside it.
        metric: Whether to use the optimizer's metric where it has one. False always carries a subgradient.

    Returns:
        An optax transform, which passes extra arguments on to the optimizer. Its `init` raises a `ValueError` for
        an optimizer that cannot take a regularizer, such as one that reads the loss's value or keeps its own copy
        of the parameters.
    """
    regularizer, learning_rate = shared.checked_arguments(regularizer, learning_rate)
    sizes, others = split(regularizer)
    if sizes.terms:
        return pruning(sizes, lambda penalty: _proximal(others + penalty, learning_rate, optimizer, metric))
    return _proximal(regularizer, learning_rate, optimizer, metric)


def _proximal(regularizer: Regularizer, learning_rate: Rate, optimizer: Factory, metric: bool) -> Method:
    inner = optimizers.build(optimizer, learning_rate)

    def init(params: Params) -> ProximalState:
        params, bound = shared.start(regularizer, params)
        wide = shared.widened(params)
        remainder = shared.remainder_of(flatten(wide), params)
        state = ProximalState(jnp.zeros((), jnp.int32), shared.copy(inner.init(wide)), remainder=remainder)
        if not bound.paths:
            return state
        form = optimizers.examine(inner, state.inner, wide, bound)
        return _started(state, form if metric else Form.GENERAL, bound, pick(flatten(wide), bound.paths))

    def update(updates: Tree, state: ProximalState, params: Params = None, **extra: Any) -> tuple[Tree, ProximalState]:
        gradient, params = shared.inputs("proximal", regularizer, updates, params, extra)
        bound, wide = regularizer.bind(params), shared.widened(params, state.remainder)
        if state.subgradient:
            gradient = replace(gradient, each(jnp.add, named(state.subgradient, bound.paths), flatten(gradient)))

        def optimize(gradient: Tree, before: optax.OptState) -> tuple[Tree, optax.OptState]:
            moves, after = inner.update(gradient, before, wide, **extra)
            return shared.like(wide, moves), after

        moves, after = optimize(gradient, state.inner)
        new = state._replace(taken=optax.safe_increment(state.taken), inner=after)
        targets = each(jnp.add, pick(flatten(wide), shared.half_precision(params)), flatten(moves))
        if bound.paths:
            point, own = (pick(flatten(tree), bound.paths) for tree in (wide, moves))
            step = _Step(bound, point, own, shared.rate_at(learning_rate, state.taken), optimize, gradient, state.inner)
            regularized, new = _regularized(step, new)
            targets |= regularized
        updates = shared.updates_to(targets, params, bound, moves)
        return updates, shared.like(state, new._replace(remainder=shared.remainder_of(targets, params, updates)))

    return Method(init, update)  # pyright: ignore


def _started(state: ProximalState, form: Form, regularizer: Sum, point: Leaves) -> ProximalState:
    """Returns the state with the fields that the optimizer's form needs."""

    def full(value: float) -> Stored:
        return stored(each(lambda x: jnp.full_like(x, value, x.dtype), point))

    if form is Form.SCALED:
        return state
    adams = find(optax.ScaleByAdamState, state.inner)
    one_adam = len(adams) == 1 and set(point) <= set(flatten(adams[0].mu))
    if form is Form.GENERAL or not (regularizer.metric or one_adam):
        subgradient = shared.like(full(0), stored(carried.first(regularizer, point)))
        return state._replace(subgradient=subgradient, sizes=carried.Sizes(full(0), full(0)))
    if form is Form.CLIPPED:
        state = state._replace(subgradient=full(0), passed=full(1))
    return state if regularizer.metric else state._replace(subgradient=full(0), moment=full(0))


def _regularized(step: _Step, state: ProximalState) -> tuple[Leaves, ProximalState]:
    """Returns θ⁺ on G's leaves, by the method that the state was started for."""
    regularizer, point, moves = step.regularizer, step.point, step.moves
    if not state.subgradient:
        return _metric_step(step), state
    subgradient, gradient = named(state.subgradient, point), pick(flatten(step.gradient), point)
    if state.sizes:
        sizes = carried.measure(state.sizes, moves, gradient)
        steps, tracking = carried.measured_steps(regularizer, point, moves, step.rate, subgradient, sizes)
        state = state._replace(sizes=sizes)
    else:
        moves, steps, tracking, state = _adam_steps(step, gradient, subgradient, state)
    # The first step may be the jump from an infeasible start, which says nothing of ∂G.
    tracking = each(lambda share: jnp.where(state.taken > 1, share, 0), tracking)
    targets, subgradient = carried.step(regularizer, point, moves, steps, subgradient, tracking)
    return targets, state._replace(subgradient=stored(subgradient))


def _metric_step(step: _Step) -> Leaves:
    regularizer, point, call = step.regularizer, step.point, (step.update, step.gradient, step.before)
    if not optimizers.adam_field(step.before, "mu"):
        return metrics.scaled_step(regularizer, point, step.moves, *call)
    response = metrics.response(*call)
    steps = pick(response.steps(metrics.intake(*call, response.decay)), point)
    moves, steps = metrics.capped(regularizer, point, step.moves, steps, step.rate, None)
    return regularizer.prox(each(jnp.add, point, moves), steps)


def _adam_steps(
    step: _Step, gradient: Leaves, subgradient: Leaves, state: ProximalState
) -> tuple[Leaves, Leaves, Leaves, ProximalState]:
    """Returns d, S and the share by which u tracks, for Adam after clipping or with a G that takes no metric."""
    regularizer, point = step.regularizer, step.point

    def share(old: Array, taken: Array, g: Array) -> Array:
        usable = jnp.isfinite(g) & (g != 0)
        return old + jnp.where(usable, jnp.abs(taken / jnp.where(usable, g, 1)) - old, 0) / carried.MEMORY

    if state.passed:
        response = metrics.response(step.update, step.gradient, step.before)
        received = metrics.received(flatten(step.gradient), step.before, state.inner, response.decay)
        passed = each(share, named(state.passed, point), received, gradient)
        state = state._replace(passed=stored(passed))
        if not state.moment:
            steps = pick(response.steps(passed), point)
            tracking = each(lambda g, taken: jnp.where(taken == g, 0, carried.SLOW_TRACKING), gradient, received)
            return *metrics.capped(regularizer, point, step.moves, steps, step.rate, subgradient), tracking, state
        # The gradient in its own units, without the outliers that clipping removed.
        gradient = each(lambda share, taken: taken / jnp.where(share > 0, share, 1), passed, received)
    moment = carried.mean_square(named(state.moment, point), gradient, state.taken)
    steps = carried.normalized_steps(regularizer, point, step.rate, moment)
    return step.moves, steps, same_step(carried.SLOW_TRACKING, point), state._replace(moment=stored(moment))
