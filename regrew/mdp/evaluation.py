"""What a given policy earns, and where it goes. All of it is differentiable, to any order."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from regrew.core import checks
from regrew.core.control import unpacked
from regrew.core.types import Array
from regrew.mdp import absorbing
from regrew.mdp.iteration import MAX_ITERATIONS, Discounted, iterate
from regrew.mdp.kernel import AnyKernel
from regrew.mdp.matrices import to_matrix
from regrew.mdp.tables import as_table, distributions, require_shape
from regrew.mdp.tabular import Tabular, require_available, require_discounted, require_tabular

_MAX_SWEEPS = 64 * MAX_ITERATIONS


def value(mdp: Tabular, policy: Any) -> Array:
    """Computes a policy's expected return, E Σ γᵗ rₜ.

    Args:
        mdp: The model.
        policy: (S, A): action probabilities, with 0 for unavailable actions.

    Returns:
        A scalar. At a discount of 1 it is −inf or inf if the policy may lose or gain for ever.

    >>> mdp = Tabular([[[1.0], [1.0]]], [[0.0, 1.0]], discount=0.9)
    >>> print(f"{value(mdp, [[0.5, 0.5]]):.4f}")
    5.0000
    """
    return _defined(mdp, _value(mdp, as_policy(mdp, policy)))


def state_values(mdp: Tabular, policy: Any) -> Array:
    """Computes a policy's return from each state, V = (I − γP_π)⁻¹ r_π.

    Args:
        mdp: The model.
        policy: (S, A): action probabilities, with 0 for unavailable actions.

    Returns:
        (S,). At a discount of 1 it is −inf or inf where the policy may lose or gain for ever.

    >>> mdp = Tabular([[[0.5, 0.5]], [[0, 1]]], [[-1], [0]], discount=1)
    >>> print(state_values(mdp, [[1], [1]]))
    [-2.  0.]
    """
    return _defined(mdp, _state_values(mdp, as_policy(mdp, policy)))


def occupancy(mdp: Tabular, policy: Any) -> Array:
    """Computes a policy's discounted visits, (1 − γ) Σ γᵗ Pr(sₜ = s, aₜ = a).

    Args:
        mdp: A model with a discount below 1.
        policy: (S, A): action probabilities, with 0 for unavailable actions.

    Returns:
        (S, A), which sums to 1.

    >>> mdp = Tabular([[[0, 1]], [[0, 1]]], [[1], [0]], discount=0.75, initial=[1, 0])
    >>> print(occupancy(mdp, [[1], [1]]).ravel())
    [0.25 0.75]
    """
    policy = as_policy(mdp, policy)
    require_discounted(mdp, "occupancy")
    return _occupancy(mdp, policy)


def as_policy(mdp: Tabular, policy: Any) -> Array:
    """Returns checked action probabilities in the model's dtype."""
    require_tabular(mdp)
    policy = as_table("policy", policy)
    require_shape("policy", policy, mdp.rewards.shape, "action probabilities (S, A)")
    policy = distributions("policy", policy)
    require_available(mdp, "policy", policy)
    return jnp.asarray(policy, mdp.rewards.dtype)


def _defined(mdp: Tabular, values: Array) -> Array:
    if mdp.undiscounted and not checks.is_traced(values) and np.isnan(np.asarray(values)).any():
        raise ValueError(
            "at a discount of 1 the policy's total reward is undefined: it may go on for ever with both gains and "
            "losses, whose sum has no limit. Use a discount below 1"
        )
    return values


@jax.jit
def _value(mdp: Tabular, policy: Array) -> Array:
    values = _state_values(mdp, policy)
    return jnp.sum(mdp.initial * jnp.where((mdp.initial > 0) | jnp.isfinite(values), values, 0))


@jax.jit
def _state_values(mdp: Tabular, policy: Array) -> Array:
    kernel, pay = mdp.kernel.following(policy), policy * jnp.where(mdp.available, mdp.rewards, 0)
    if mdp.undiscounted:
        values = _total(kernel, pay)
    else:
        chain = Discounted(kernel, mdp.discount, mdp.stopping)
        values = jax.lax.custom_linear_solve(
            lambda values: values - chain.discount * chain.kernel.expect(values),
            jnp.sum(pay, axis=1),
            lambda _, rewards: _accumulate(chain, rewards),
            lambda _, source: _spread(chain, source),
        )
    # A traced policy could not be refused for taking an unavailable action.
    return jnp.where(jnp.any((policy > 0) & ~mdp.available), -jnp.inf, values)


def _total(kernel: AnyKernel, pay: Array) -> Array:
    """Returns the total reward from each state of a chain, in which each action contributes `pay` (S, A)."""
    rewards, resolution = jnp.sum(pay, axis=1), 8 * float(jnp.finfo(pay.dtype).eps)

    def classify(kernel: AnyKernel, pay: Any) -> tuple[Any, Any]:
        gains, losses = np.maximum(pay, 0).sum(axis=1), np.maximum(-pay, 0).sum(axis=1)
        return absorbing.limits(to_matrix(kernel), gains, losses, resolution)

    limits, moving = absorbing.with_numpy(classify, (rewards, rewards > 0), kernel, pay)

    def solve(target: Array, transpose: bool) -> Array:
        def with_scipy(kernel: AnyKernel, moving: Any, target: Any) -> Any:
            return absorbing.solver(to_matrix(kernel), moving, transpose)(target)

        return absorbing.with_numpy(with_scipy, target, kernel, moving, target)

    return limits + jax.lax.custom_linear_solve(
        lambda values: values - moving * kernel.expect(values),
        moving * rewards,
        lambda _, target: solve(target, False),
        lambda _, target: solve(target, True),
    )


@jax.jit
def _occupancy(mdp: Tabular, policy: Array) -> Array:
    chain = Discounted(mdp.kernel.following(policy), mdp.discount, mdp.stopping)
    visits = jax.lax.custom_linear_solve(
        lambda mass: mass - chain.discount * chain.kernel.push(mass),
        mdp.stopping * mdp.initial,
        lambda _, source: _spread(chain, source),
        lambda _, rewards: _accumulate(chain, rewards),
    )
    # Rounding can leave an unreachable state just below 0, which has no logarithm.
    visits -= jax.lax.stop_gradient(jnp.minimum(visits, 0))
    return visits[:, None] * policy


def _accumulate(chain: Discounted, rewards: Array) -> Array:
    """Solves V = rewards + γPV. It gives NaN, not a wrong answer, if the sweeps run out."""
    end = iterate(chain, rewards, lambda residual: residual, lambda *_: None, lambda _: chain.kernel)
    return jnp.where(end.iterations < MAX_ITERATIONS, end.values, jnp.nan)


def _spread(chain: Discounted, source: Array) -> Array:
    """Solves d = source + γPᵀd."""
    mass = jnp.linalg.solve(chain.matrix().T, source) if chain.factorizable else _series(chain, source)
    # The total is known, and is where rounding is magnified by 1 / (1 − γ).
    return _with_total(mass, jnp.sum(source) / chain.stopping)


def _series(chain: Discounted, source: Array) -> Array:
    """Sums (1 − γ)d = m₀ + Σ γᵗ(mₜ − mₜ₋₁), mₜ = (Pᵀ)ᵗ·source, which ends as soon as the chain has mixed."""

    def add_term(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        total, term, sweeps = carry
        # Each term sums to 0. What rounding adds to that sum would only decay at the rate γ.
        term = _with_total(chain.discount * chain.kernel.push(term), 0)
        return total + term, term, sweeps + 1

    goal = 16 * jnp.finfo(source.dtype).eps * chain.stopping * jnp.sum(jnp.abs(source))
    first = chain.discount * (chain.kernel.push(source) - source)
    total, _, sweeps = jax.lax.while_loop(
        unpacked(lambda _, term, sweeps: (jnp.sum(jnp.abs(term)) > goal) & (sweeps < _MAX_SWEEPS)),
        add_term,
        (source + first, first, jnp.int32(0)),
    )
    return jnp.where(sweeps < _MAX_SWEEPS, total / chain.stopping, jnp.nan)


def _with_total(mass: Array, total: Array | int) -> Array:
    """Returns `mass` with each entry moved in proportion to its size, so that they sum to `total`."""
    size = jnp.maximum(jnp.sum(jnp.abs(mass)), jnp.finfo(mass.dtype).tiny)
    return mass + jnp.abs(mass) * ((total - jnp.sum(mass)) / size)
