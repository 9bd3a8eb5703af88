"""Q-REPS with a known model."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from regrew.core import checks
from regrew.core.devices import contract
from regrew.core.reports import Count, Report
from regrew.core.settings import recorded
from regrew.core.types import Array, Method, Params, Scalar
from regrew.mdp import Tabular, value
from regrew.mdp.tables import as_table, require_resolved
from regrew.mdp.tabular import require_discounted, require_tabular
from regrew.qreps import balance
from regrew.qreps.program import LOG_ZERO, Round, as_occupancy, as_pairs, soft_maximum


class ExactState(NamedTuple):
    """What one round hands to the next.

    Attributes:
        log_occupancy: (S, A): the last round's log p, which is the next one's log p₀.
        q: (S, A): the last round's Q, up to a constant. It is far below V where an action is not available.
        dual: Where the next search starts: V with one-hot features, else θ.
    """

    log_occupancy: Array
    q: Array
    dual: Array
    report: Report


@recorded
def exact(mdp: Tabular, eta: Scalar, alpha: Scalar, features: Any = None, *, reference: Any = None) -> Method:
    """Returns mirror descent on the linear program of `mdp`, as a method over policy logits (S, A).

    One step minimizes the logistic Bellman error, with the last step's occupancy and policy as p₀ and π₀, and
    adds α(Q − V) to the logits. It draws nothing, and ignores incoming updates.

    Args:
        mdp: A model with a discount below 1. The logits of its unavailable actions are ignored, and pushed far down.
        eta: The step size for the occupancy, in units of 1 / reward.
        alpha: The step size for the policy, likewise.
        features: (S, A, D), for Q = features·θ. None is one-hot.
        reference: (S, A): the first p₀. None is the starting policy's occupancy.

    Returns:
        A method. Its metrics are "reward", the exact return of the policy that the round started from;
        "bellman_error", the round's minimum; and "imbalance", the largest relative error left in the constraints.

    >>> method = exact(Tabular([[[1], [1]]], [[0, 1]], discount=0.5), eta=1, alpha=1)
    >>> logits = np.zeros((1, 2))
    >>> change, _ = method.update(None, method.init(logits), logits)
    >>> print(f"{jax.nn.softmax(logits + change)[0, 1]:.4f}")
    0.6225
    """
    require_tabular(mdp)
    require_discounted(mdp, "Q-REPS")
    checks.positive("eta", eta)
    checks.positive("alpha", alpha)
    dtype = mdp.rewards.dtype
    if features is not None:
        features = as_table("features", features)
        if features.ndim != 3 or features.shape[:2] != mdp.rewards.shape or not features.size:
            raise ValueError(
                f"features must be (S, A, D) with (S, A) = {mdp.rewards.shape}; got shape {features.shape}"
            )
        checks.require("features", features, np.isfinite, "finite")
        for column in () if checks.is_traced(features) else range(features.shape[-1]):
            require_resolved(f"features[..., {column}]", features[..., column], dtype)
        features = _essential(mdp, jnp.array(features, dtype))
    if reference is not None:
        reference = as_occupancy(mdp, "reference", reference)
    rates = jnp.asarray(eta, dtype), jnp.asarray(alpha, dtype)

    def init(params: Params) -> ExactState:
        return _start(mdp, features, reference, as_pairs(mdp, "params, the policy's logits,", params))

    def update(updates: Any, state: ExactState, params: Params = None, **extra: Any) -> tuple[Array, ExactState]:
        if params is None:
            raise TypeError("Q-REPS needs the current logits: update(updates, state, params)")
        logits = checks.floating(params)
        change, state = _round(mdp, *rates, features, state, jnp.asarray(logits, dtype))
        return change.astype(logits.dtype), state

    return Method(init, update)  # pyright: ignore[reportArgumentType]


@jax.jit
def _essential(mdp: Tabular, features: Array) -> Array:
    """Returns the features without what cannot change a policy: their offsets, and unavailable actions' rows."""
    features = jnp.where(mdp.available[..., None], features, features[0, jnp.argmax(mdp.available[0])])
    return features - jnp.clip(0, features.min(axis=(0, 1)), features.max(axis=(0, 1)))


@jax.jit
def _start(mdp: Tabular, features: Array | None, reference: Array | None, logits: Array) -> ExactState:
    log_policy = _log_policy(mdp, logits)
    log_occupancy = balance.log_occupancy(mdp, log_policy) if reference is None else jnp.log(reference)
    dual = jnp.zeros(mdp.n_states if features is None else features.shape[-1], logits.dtype)
    zero = jnp.zeros((), logits.dtype)
    return ExactState(jnp.maximum(log_occupancy, LOG_ZERO), jnp.zeros_like(logits), dual, _report(zero, zero, zero))


@jax.jit
def _round(
    mdp: Tabular, eta: Array, alpha: Array, features: Array | None, state: ExactState, logits: Array
) -> tuple[Array, ExactState]:
    program = Round(mdp, eta, alpha, state.log_occupancy, _log_policy(mdp, logits))
    if features is None:
        q, imbalance = balance.minimize_tabular(program, state.dual)
        values = dual = soft_maximum(program.only_available(q), program.log_policy, alpha)
    else:
        dual, imbalance = balance.minimize_linear(program, features, state.dual)
        q = contract(features, dual)
        values = soft_maximum(program.only_available(q), program.log_policy, alpha)
    report = _report(value(mdp, jax.nn.softmax(program.only_available(logits))), program.error(q), imbalance)
    # Finite, since training takes an infinite parameter for a failure; but its exponential is exactly 0.
    q = jnp.where(mdp.available, q, values[:, None] + LOG_ZERO / alpha)
    return alpha * (q - values[:, None]), ExactState(jnp.maximum(program.log_occupancy(q), LOG_ZERO), q, dual, report)


def _log_policy(mdp: Tabular, logits: Array) -> Array:
    return jnp.maximum(jax.nn.log_softmax(jnp.where(mdp.available, logits, -jnp.inf)), LOG_ZERO)


def _report(reward: Array, error: Array, imbalance: Array) -> Report:
    metrics = {"reward": reward, "bellman_error": error, "imbalance": imbalance}
    return Report(metrics, {"samples": Count.of(), "env_steps": Count.of()})
