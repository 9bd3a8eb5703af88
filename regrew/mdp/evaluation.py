"""What a given policy earns, and where it goes. All of it is differentiable, to any order."""

from typing import Any

import jax
import jax.numpy as jnp

from regrew.core.types import Array
from regrew.mdp.iteration import MAX_ITERATIONS, Discounted, iterate
from regrew.mdp.tabular import Tabular, as_table, distributions, require_shape, require_tabular

_MAX_SWEEPS = 64 * MAX_ITERATIONS


def value(mdp: Tabular, policy: Any) -> Array:
    """Returns the expected discounted return E Σ γᵗ rₜ of action probabilities `policy` (S, A).

    >>> mdp = Tabular([[[1.0], [1.0]]], [[0.0, 1.0]], discount=0.9)
    >>> print(f"{value(mdp, [[0.5, 0.5]]):.4f}")
    5.0000
    """
    return _value(mdp, as_policy(mdp, policy))


def state_values(mdp: Tabular, policy: Any) -> Array:
    """Returns the return of `policy` from each state: V = (I − γP_π)⁻¹ r_π, of shape (S,)."""
    return _state_values(mdp, as_policy(mdp, policy))


def occupancy(mdp: Tabular, policy: Any) -> Array:
    """Returns (1 − γ) Σ γᵗ Pr(sₜ = s, aₜ = a) under `policy`, of shape (S, A). It sums to 1."""
    return _occupancy(mdp, as_policy(mdp, policy))


def as_policy(mdp: Tabular, policy: Any) -> Array:
    """Returns checked action probabilities in the model's dtype."""
    require_tabular(mdp)
    policy = as_table("policy", policy)
    require_shape("policy", policy, mdp.rewards.shape, "action probabilities (S, A)")
    return jnp.asarray(distributions("policy", policy), mdp.rewards.dtype)


@jax.jit
def _value(mdp: Tabular, policy: Array) -> Array:
    return jnp.sum(mdp.initial * _state_values(mdp, policy))


@jax.jit
def _state_values(mdp: Tabular, policy: Array) -> Array:
    chain = Discounted(mdp.kernel.following(policy), mdp.discount, mdp.stopping)
    return jax.lax.custom_linear_solve(
        lambda values: values - chain.discount * chain.kernel.expect(values),
        jnp.sum(policy * mdp.rewards, axis=1),
        lambda _, rewards: _accumulate(chain, rewards),
        lambda _, source: _spread(chain, source),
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
    end = iterate(chain, rewards, lambda residual: residual, lambda *_: chain.kernel)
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
        lambda carry: (jnp.sum(jnp.abs(carry[1])) > goal) & (carry[2] < _MAX_SWEEPS),
        add_term,
        (source + first, first, jnp.int32(0)),
    )
    return jnp.where(sweeps < _MAX_SWEEPS, total / chain.stopping, jnp.nan)


def _with_total(mass: Array, total: Array | int) -> Array:
    """Returns `mass` with each entry moved in proportion to its size, so that they sum to `total`."""
    size = jnp.maximum(jnp.sum(jnp.abs(mass)), jnp.finfo(mass.dtype).tiny)
    return mass + jnp.abs(mass) * ((total - jnp.sum(mass)) / size)
