"""Regularized dual averaging: each iterate comes from the mean of all gradients so far."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax

from regrew.core import checks
from regrew.core.types import Array, Method, Params, Tree
from regrew.prox.leaves import Leaves, each, flatten, same_step
from regrew.prox.regularizer import Regularizer
from regrew.proximal import updates as shared
from regrew.proximal.updates import Rate, wide_leaves


class DualAveragingState(NamedTuple):
    """The state of `dual_averaging`: steps taken and, by path, the first parameters and the mean gradient."""

    taken: Array
    start: Leaves
    mean: Leaves


def dual_averaging(regularizer: Regularizer | None, learning_rate: Rate, *, decay: float = 0.5) -> Method:
    """Returns Xiao's regularized dual averaging. With ḡ the mean of t gradients,

        θ = prox_sG(θ₀ − s·ḡ),   s = η·t^(1 − decay)

    An l1 penalty's threshold then meets the mean gradient rather than the latest, so zeros survive noise.

    Args:
        regularizer: G, or None.
        learning_rate: η, a number or a schedule.
        decay: ½ suits noisy gradients. 0 is a constant rate, which converges faster on exact ones.
    """
    regularizer, learning_rate = shared.checked(regularizer, learning_rate)
    checks.require("decay", decay, lambda x: (x >= 0) & (x < 1), "at least 0 and below 1")

    def init(params: Params) -> DualAveragingState:
        start = shared.copy(wide_leaves(shared.start(regularizer, params)[0]))
        return DualAveragingState(jnp.zeros((), jnp.int32), start, each(jnp.zeros_like, start))

    def update(
        updates: Tree, state: DualAveragingState, params: Params = None, **extra: Any
    ) -> tuple[Tree, DualAveragingState]:
        gradient, params = shared.inputs("dual_averaging", updates, params, extra)
        bound, count = regularizer.bind(params), optax.safe_increment(state.taken)
        mean = each(lambda mean, g: mean + (g - mean) / count.astype(mean.dtype), state.mean, flatten(gradient))
        steps = same_step(shared.rate_at(learning_rate, state.taken) * count.astype(float) ** (1 - decay), mean)
        targets = bound.prox(each(lambda x, g, step: x - step * g, state.start, mean, steps), steps)
        return shared.updates_to(targets, params, bound, gradient), state._replace(taken=count, mean=mean)

    return Method(init, update)  # pyright: ignore
