"""`proximal`: any optax optimizer, followed by a proximal step that keeps the optimum of loss + G."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from regrew.core.params import trained
from regrew.core.types import Array, Method, Params, Tree
from regrew.prox.leaves import Leaves, each, flatten, pick, replace, same_step
from regrew.prox.regularizer import Regularizer
from regrew.prox.sums import Sum
from regrew.proximal import updates as shared
from regrew.proximal.updates import Rate, wide_leaves

Factory = Callable[[Any], optax.GradientTransformation]

# After an optimizer that normalizes, the carried subgradient is an average, so that it holds little noise.
_TRACKING_RATE = 0.03
_EPSILON = 1e-8


class ProximalState(NamedTuple):
    """The state of `proximal`.

    Attributes:
        taken: Steps taken.
        inner: The optimizer's state.
        subgradient: The carried element of ∂G, by path, if the optimizer needs one.
        moment: The mean square of what the optimizer was given, by path, if it normalizes that.
    """

    taken: Array
    inner: optax.OptState
    subgradient: Leaves | None = None
    moment: Leaves | None = None


def proximal(regularizer: Regularizer | None, learning_rate: Rate, optimizer: Factory = optax.sgd) -> Method:
    """Returns a transform that minimizes loss + G, given the loss's gradient g.

    A prox with the plain step η after Adam or momentum would solve another problem. So, with d the
    optimizer's update:

    - After `optax.sgd`, θ⁺ = prox_ηG(θ − ηg).
    - After `optax.adam` or `optax.adamw`, θ⁺ = prox_SG(θ + d) in Adam's own metric, S = η / (√v̂ + ε).
    - After any other optimizer, or if G takes no metric, a subgradient u of G is carried along. The optimizer
      is given g + u, and θ⁺ = prox_SG(θ + d + Su). It rests only where g + u = 0, whatever it does inside.

    `optax.apply_updates` then gives exact zeros, and stays within bounds with no tolerance.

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
    """
    regularizer, learning_rate = shared.checked(regularizer, learning_rate)
    inner = _build(optimizer, learning_rate)
    adam = _adam_options(optimizer)

    def init(params: Params) -> ProximalState:
        params, bound = shared.start(regularizer, params)
        state = ProximalState(jnp.zeros((), jnp.int32), shared.copy(inner.init(trained(params))))
        if not bound.paths or optimizer is optax.sgd or (adam and bound.metric):
            return state

        def zeros() -> Leaves:
            return each(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), pick(wide_leaves(params), bound.paths))

        return state._replace(subgradient=zeros(), moment=zeros() if _memory(state.inner) else None)

    def update(updates: Tree, state: ProximalState, params: Params = None, **extra: Any) -> tuple[Tree, ProximalState]:
        gradient, params = shared.inputs("proximal", updates, params, extra)
        bound = regularizer.bind(params)
        point = pick(wide_leaves(params), bound.paths)
        rate = shared.rate_at(learning_rate, state.taken)
        if state.subgradient is not None:
            gradient = replace(gradient, each(jnp.add, state.subgradient, flatten(gradient)))
        moves, inner_state = inner.update(gradient, state.inner, trained(params), **extra)
        new = state._replace(taken=optax.safe_increment(state.taken), inner=inner_state)
        if state.subgradient is not None:
            targets, new = _carried_step(bound, point, flatten(moves), rate, flatten(gradient), new)
        elif adam and bound.paths:
            targets = _metric_step(bound, point, flatten(moves), rate, _adam_scales(inner_state, **adam))
        else:
            targets = bound.prox(each(_moved, point, flatten(moves)), same_step(rate, point))
        return shared.updates_to(targets, params, bound, moves), shared.like(state, new)

    return Method(init, update)  # pyright: ignore


def _metric_step(regularizer: Sum, point: Leaves, moves: Leaves, rate: Any, scales: Leaves) -> Leaves:
    floored = _floored(regularizer, point, rate, scales)
    inverses = each(lambda scale: 1 / scale, floored)

    def shortened(move: Array, scale: Array, floor: Array, inverse: Array) -> Array:
        return move if floor is scale else move * scale * inverse

    moved = each(_moved, point, each(shortened, pick(moves, point), scales, floored, inverses))
    return regularizer.prox(moved, each(lambda inverse, x: (rate * inverse).astype(x.dtype), inverses, point))


def _carried_step(
    regularizer: Sum, point: Leaves, moves: Leaves, rate: Any, gradient: Leaves, state: ProximalState
) -> tuple[Leaves, ProximalState]:
    subgradient = state.subgradient
    assert subgradient is not None
    steps, tracking = same_step(rate, point), 1.0
    if state.moment is not None and (decay := _memory(state.inner)):
        # The optimizer divides by the gradient's size, so the step for G must too.
        weight = (1 - decay) / (1 - decay ** state.taken.astype(jnp.float32))
        moment = each(lambda old, g: old + weight * (g.astype(old.dtype) ** 2 - old), state.moment, gradient)
        scales = _floored(regularizer, point, rate, each(lambda square: _root(square) + _EPSILON, moment))
        steps = each(jnp.divide, steps, _admissible(regularizer, scales))
        state, tracking = state._replace(moment=moment), _TRACKING_RATE
    moved = each(_moved, point, moves)
    targets = regularizer.prox(each(lambda h, s, u: h + s * u, moved, steps, subgradient), steps)

    def track(u: Array, h: Array, target: Array, step: Array) -> Array:
        # The first step may be the jump from an infeasible start, which says nothing of ∂G.
        informative = (step > 0) & (state.taken > 1)
        return u + jnp.where(informative, tracking * (h - target) / jnp.where(informative, step, 1), 0)

    return targets, state._replace(subgradient=each(track, subgradient, moved, targets, steps))


def _floored(regularizer: Sum, point: Leaves, rate: Any, scales: Leaves) -> Leaves:
    """Raises the scales to G's own slope, so that G moves an entry by at most about η a step.

    Otherwise one batch with no gradient would give a step of η/ε, and an l1 penalty would erase the network.
    """
    if all(part.term.traits.constraint for part in regularizer.parts):
        return pick(scales, point)
    steps = same_step(rate, point)

    def floor(x: Array, pulled: Array, step: Array, scale: Array) -> Array:
        return jnp.maximum(scale, jnp.abs(x - pulled) * (1 / jnp.where(step > 0, step, jnp.inf)))

    return each(floor, point, regularizer.prox(point, steps), steps, scales)


def _admissible(regularizer: Sum, scales: Leaves) -> Leaves:
    """Averages the scales over each block whose prox takes a single step."""
    scales = Leaves(scales)
    for block in regularizer.blocks:
        if not block.metric:
            own = pick(scales, block.paths)
            mean = sum(map(jnp.sum, own.values())) / max(sum(map(jnp.size, own.values())), 1)
            scales |= each(lambda scale, mean=mean: jnp.asarray(mean, scale.dtype), own)
    return scales


def _moved(x: Array, move: Array) -> Array:
    return x + move.astype(x.dtype)


def _root(square: Array) -> Array:
    """Returns the square root, with a finite derivative at 0."""
    return jnp.sqrt(jnp.maximum(square, jnp.finfo(square.dtype).tiny))


def _build(optimizer: Factory, learning_rate: Rate) -> Method:
    if isinstance(optimizer, optax.GradientTransformation) or not callable(optimizer):
        raise TypeError(
            "optimizer must be a function of the rate, such as optax.adam or "
            f"lambda rate: optax.sgd(rate, momentum=0.9); got {type(optimizer).__name__}"
        )
    transform = optimizer(learning_rate)
    if not isinstance(transform, optax.GradientTransformation):
        raise TypeError(f"optimizer must return an optax transform; got {type(transform).__name__}")
    return optax.with_extra_args_support(transform)


def _adam_options(optimizer: Factory) -> dict[str, Any] | None:
    """Returns what fixes Adam's metric, if the factory is Adam with nothing else inside."""
    function = optimizer.func if isinstance(optimizer, functools.partial) else optimizer
    if function not in (optax.adam, optax.adamw):
        return None
    parameters = inspect.signature(optimizer).parameters
    return {name: parameters[name].default for name in ("b2", "eps", "eps_root")}


def _adam_scales(state: Any, b2: float, eps: float, eps_root: float) -> Leaves:
    """Returns √v̂ + ε, written as optax writes it so that XLA computes it once."""
    moments = optax.tree.bias_correction(state[0].nu, b2, state[0].count)
    return each(lambda square: jnp.sqrt(square + eps_root) + eps, flatten(moments))


def _memory(state: optax.OptState) -> float | None:
    """Returns roughly the decay of the moment that an optimizer divides by, or None if it has none."""

    def decay(node: Any) -> float:
        fields = set(getattr(node, "_fields", ()))
        if fields >= {"mu", "nu"} or fields & {"sum_of_squares", "v_row"}:  # Adam's kin, Adagrad, Adafactor
            return 0.999
        return 0.99 if "nu" in fields or isinstance(node, optax.ScaleByLionState) else 0

    return max(map(decay, jax.tree.leaves(state, is_leaf=lambda node: decay(node) > 0)), default=0) or None
