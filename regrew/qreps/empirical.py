"""The logistic Bellman error from sampled transitions, and the game whose value it is.

In every function here, `q` and `policy` (π₀; None is uniform) each map one observation to a number for each
action. Where observations are state numbers, each may be a table (S, A) instead.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import xlogy

from regrew.core import checks
from regrew.core.labels import is_pandas
from regrew.core.reading import numbers
from regrew.core.rounding import require_kept
from regrew.core.types import Array, Key, Scalar
from regrew.mdp.tables import (
    as_table,
    distributions,
    require_shape,
)
from regrew.qreps.program import logistic_value, optimal_policy, soft_maximum


class Batch(NamedTuple):
    """N transitions drawn from p₀, and any number of first observations drawn from ν₀.

    An episode's end must lead to an absorbing state that has transitions of its own in the batch. Series and
    frames must have the same labels, in the same order.

    Attributes:
        obs: (N, ...) observations.
        action: (N,) the actions taken.
        reward: (N,) their rewards.
        next_obs: (N, ...) the observations that followed.
        start_obs: First observations of episodes.

    >>> Batch(obs=[0, 0], action=[0, 1], reward=[0.0, 1.0], next_obs=[0, 0], start_obs=[0]).reward
    [0.0, 1.0]
    """

    obs: Any
    action: Any
    reward: Any
    next_obs: Any
    start_obs: Any


def sample_weights(errors: Any, eta: Scalar) -> Array:
    """Returns z ∝ exp(ηΔ̂), the sampler's best reply to the Bellman errors Δ̂.

    Args:
        errors: (N,): Δ̂.
        eta: The step size for the occupancy.

    Returns:
        (N,): weights that sum to 1, in the order of `errors`.

    >>> print(f"{sample_weights([1000, 1001], eta=1)[1]:.3f}")
    0.731
    """
    checks.positive("eta", eta)
    errors = checks.floating(_column("errors", errors))
    return jax.nn.softmax(eta * (errors - jnp.max(errors)))


def empirical_bellman_error(
    q: Any, batch: Batch, discount: Scalar, eta: Scalar, alpha: Scalar, *, policy: Any = None
) -> Array:
    """Returns (1/η) log mean exp(ηΔ̂) + (1 − γ) mean V(x̄), with Δ̂ = r + γV(x′) − Q(x, a).

    Where transitions are random it overvalues the lucky ones, however large the batch.

    Args:
        q: The Q-function.
        batch: The transitions.
        discount: γ, below 1.
        eta: The step size for the occupancy.
        alpha: The step size for the policy.
        policy: π₀.

    Returns:
        A scalar.

    >>> batch = Batch(obs=[0, 0], action=[0, 1], reward=[0.0, 1.0], next_obs=[0, 0], start_obs=[0])
    >>> print(f"{empirical_bellman_error([[0, 0]], batch, 0.5, eta=1, alpha=1):.4f}")
    0.6201
    """
    checks.positive("eta", eta)
    errors, start = _terms(q, policy, _checked(batch, discount, alpha), discount, alpha)
    return soft_maximum(errors, -jnp.log(len(errors)), eta) + start


def game(q: Any, z: Any, batch: Batch, discount: Scalar, eta: Scalar, alpha: Scalar, *, policy: Any = None) -> Array:
    """Returns S(Q, z) = Σ zₙ (Δ̂ₙ − log(N zₙ)/η) + (1 − γ) mean V(x̄), for a distribution z on the transitions.

    Its maximum over z, at `sample_weights`, is `empirical_bellman_error`.

    Args:
        q: The Q-function.
        z: (N,): a distribution on the transitions.
        batch: The transitions.
        discount: γ, below 1.
        eta: The step size for the occupancy.
        alpha: The step size for the policy.
        policy: π₀.

    Returns:
        A scalar.

    >>> batch = Batch(obs=[0, 0], action=[0, 1], reward=[0.0, 1.0], next_obs=[0, 0], start_obs=[0])
    >>> print(f"{game([[0, 0]], [0.5, 0.5], batch, 0.5, eta=1, alpha=1):.4f}")
    0.5000
    """
    checks.positive("eta", eta)
    errors, start = _terms(q, policy, _checked(batch, discount, alpha, z), discount, alpha)
    z = _as_weights(z, len(errors))
    return jnp.sum(z * errors - xlogy(z, len(z) * z) / eta) + start


def learner_loss(
    q: Any, z: Any, batch: Batch, key: Key, discount: Scalar, alpha: Scalar, *, policy: Any = None
) -> Array:
    """Returns γQ(x′, a′) − Q(x, a) + (1 − γ)Q(x̄, ā) for one draw. Its gradient estimates ∂S/∂θ without bias.

    The transition is drawn from z, x̄ from the starts, and a′ and ā from π ∝ π₀ exp(αQ).

    Args:
        q: The Q-function.
        z: (N,): a distribution on the transitions.
        batch: The transitions.
        key: A PRNG key.
        discount: γ, below 1.
        alpha: The step size for the policy.
        policy: π₀.

    Returns:
        A scalar.

    >>> batch = Batch(obs=[0, 0], action=[0, 1], reward=[0.0, 1.0], next_obs=[0, 0], start_obs=[0])
    >>> print(learner_loss([[2, 0]], [0, 1], batch, jax.random.key(0), 0.5, alpha=1, policy=[[1, 0]]))
    2.0
    """
    batch = _checked(batch, discount, alpha, z)
    return _drawn_loss(q, policy, _as_weights(z, len(batch.reward)), batch, checks.key(key), discount, alpha)


def _compiled_for_tables(function: Callable[..., Any]) -> Callable[..., Any]:
    """A user's function would compile anew at each call, so `function(q, policy, ...)` is then left as it is."""
    compiled = jax.jit(function, inline=True)

    def either(q: Any, policy: Any, *args: Any) -> Any:
        given = [
            part if part is None or callable(part) else checks.floating(as_table(name, part))
            for name, part in (("q", q), ("policy", policy))
        ]
        return (function if any(map(callable, given)) else compiled)(*given, *args)

    return either


@_compiled_for_tables
def _drawn_loss(q: Any, policy: Any, z: Array, batch: Batch, key: Key, discount: Scalar, alpha: Scalar) -> Array:
    transition, start, *action_keys = jax.random.split(key, 4)
    n = jax.random.choice(transition, len(z), p=z)

    def drawn_q(obs: Array, key: Key) -> Array:
        values = _at(q, obs)
        probabilities = optimal_policy(values, alpha, policy=_at(policy, obs))
        return jax.random.choice(key, values, p=jax.lax.stop_gradient(probabilities))

    return (
        discount * drawn_q(batch.next_obs[n], action_keys[0])
        - _at(q, batch.obs[n])[batch.action[n]]
        + (1 - discount) * drawn_q(jax.random.choice(start, batch.start_obs), action_keys[1])
    )


@_compiled_for_tables
def _terms(q: Any, policy: Any, batch: Batch, discount: Scalar, alpha: Scalar) -> tuple[Array, Array]:
    """Returns each transition's Δ̂, and (1 − γ) mean V(x̄)."""
    values = jax.vmap(lambda obs: logistic_value(_at(q, obs), alpha, policy=_at(policy, obs)))
    taken = jax.vmap(lambda obs, action: _at(q, obs)[action])(batch.obs, batch.action)
    errors = batch.reward + discount * values(batch.next_obs) - taken
    return errors, (1 - discount) * jnp.mean(values(batch.start_obs))


def _at(function: Any, obs: Array) -> Any:
    if function is None:
        return None
    return function(obs) if callable(function) else function.at[obs].get(mode="fill")


def _checked(batch: Batch, discount: Scalar, alpha: Scalar, z: Any = None) -> Batch:
    checks.positive("alpha", alpha)
    checks.require("discount", discount, lambda x: (x >= 0) & (x < 1), "in [0, 1), for the occupancy to exist")
    columns = Batch(*batch)._asdict()
    _require_same_labels({name: part for name, part in columns.items() if name != "start_obs"} | {"z": z}, axis=0)
    _require_same_labels({name: columns[name] for name in ("obs", "next_obs", "start_obs")}, axis=1)
    batch = Batch(*(_column(f"batch.{name}", part) for name, part in columns.items()))
    rows = batch.obs.shape[:1]
    if not (batch.action.shape == batch.reward.shape == rows and batch.next_obs.shape == batch.obs.shape):
        shapes = {name: part.shape for name, part in batch._asdict().items()}
        raise ValueError(f"batch must have one action, reward and next_obs for each obs; got shapes {shapes}")
    return batch


def _require_same_labels(columns: dict[str, Any], axis: int) -> None:
    labelled = [(name, part.axes[axis]) for name, part in columns.items() if is_pandas(part) and axis < part.ndim]
    for name, labels in labelled[1:]:
        if not labels.equals(labelled[0][1]):
            raise ValueError(f"{name} and {labelled[0][0]} must have the same labels in the same order; use .reindex")


def _column(name: str, column: Any) -> Array:
    """Returns a column's rows in their own order, unless JAX's dtypes would lose what tells them apart."""
    table = numbers(name, column) if is_pandas(column) else as_table(name, column)
    if not checks.is_traced(table):
        require_kept(name, table, jax.dtypes.canonicalize_dtype(table.dtype))
    return jnp.asarray(table)


def _as_weights(z: Any, size: int) -> Array:
    z = numbers("z", z) if is_pandas(z) else as_table("z", z)
    require_shape("z", z, (size,), "one weight for each transition")
    return checks.floating(distributions("z", z))
