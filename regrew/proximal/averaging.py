"""Regularized dual averaging: each iterate comes from the mean of all gradients so far."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from regrew.core import checks
from regrew.core.settings import recorded
from regrew.core.types import Array, Method, Params, Tree
from regrew.prox.leaves import each, flatten, same_step
from regrew.prox.regularizer import Regularizer
from regrew.proximal import updates as shared
from regrew.proximal.updates import Rate, Stored, named, stored


class DualAveragingState(NamedTuple):
    """The state of `dual_averaging`: steps taken and, for each leaf, the first parameters and the mean gradient."""

    taken: Array
    start: Stored
    mean: Stored


@recorded
def dual_averaging(regularizer: Regularizer | None, learning_rate: Rate, *, decay: float = 0.5) -> Method:
    """Returns Xiao's regularized dual averaging. With ḡ the mean of t gradients,

        θ = prox_sG(θ₀ − s·ḡ),   s = η·t^(1 − decay)

    An l1 penalty's threshold then meets the mean gradient rather than the latest, so zeros survive noise.

    >>> from regrew import prox
    >>> method = dual_averaging(prox.l1(2.0), 0.5)
    >>> params = jnp.array([3.0, 0.5])
    >>> updates, state = method.update(jnp.array([1.0, 0.0]), method.init(params), params)
    >>> optax.apply_updates(params, updates)
    Array([1.5, 0. ], dtype=float32)

    Args:
        regularizer: G, or None.
        learning_rate: η, a number, or a schedule under which s keeps growing.
        decay: ½ suits noisy gradients. 0 is a constant rate, which converges faster on exact ones.

    Returns:
        An optax transform.
    """
    regularizer, learning_rate = shared.checked_arguments(regularizer, learning_rate)
    checks.require("decay", decay, lambda x: (x >= 0) & (x < 1), "at least 0 and below 1")
    if callable(learning_rate):
        _require_growth(learning_rate, decay)

    def init(params: Params) -> DualAveragingState:
        start = shared.copy(stored(flatten(shared.widened(shared.start(regularizer, params)[0]))))
        return DualAveragingState(jnp.zeros((), jnp.int32), start, optax.tree.zeros_like(start))

    def update(
        updates: Tree, state: DualAveragingState, params: Params = None, **extra: Any
    ) -> tuple[Tree, DualAveragingState]:
        gradient, params = shared.inputs("dual_averaging", regularizer, updates, params, extra)
        bound, count = regularizer.bind(params), optax.safe_increment(state.taken)
        latest = flatten(gradient)
        start, mean = named(state.start, latest), named(state.mean, latest)
        mean = each(lambda mean, g: mean + (g - mean) / count.astype(mean.dtype), mean, latest)
        steps = same_step(shared.rate_at(learning_rate, state.taken) * count.astype(float) ** (1 - decay), mean)
        targets = bound.prox(each(lambda x, g, step: x - step * g, start, mean, steps), steps)
        return shared.updates_to(targets, params, bound, gradient), state._replace(taken=count, mean=stored(mean))

    return Method(init, update)  # pyright: ignore


def _require_growth(schedule: optax.Schedule, decay: float) -> None:
    """Raises if s falls far below an earlier value. It scales the whole way from θ₀, not the latest step."""
    counts = 2 ** np.arange(25, dtype=np.int32)
    steps = jax.vmap(schedule)(counts - 1) * counts ** (1 - decay)
    if not checks.is_traced(steps) and np.any(steps < np.maximum.accumulate(steps) / 2):
        raise ValueError(
            "learning_rate falls so fast that dual_averaging would return toward its starting point. "
            "Its steps shrink by themselves, so use a constant rate"
        )
