"""The regularized linear program of one Q-REPS round, and its dual.

Given a reference occupancy p₀ and a reference policy π₀, the primal is, over distributions p and d on (s, a),

    maximize    p·r − KL(p‖p₀)/η − Σ d(s, a) log(d(a|s) / π₀(a|s)) / α
    subject to  Σ_a d(s, a) = γ(Pᵀp)(s) + (1 − γ)ν₀(s),   Φᵀd = Φᵀp.

Its dual is to minimize the logistic Bellman error over Q = Φθ. In every function here, `policy` is π₀ and
None is uniform over the available actions; `reference` is p₀ and None is the occupancy of π₀. The discount must be
below 1.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import xlogy

from regrew.core import checks
from regrew.core.types import Array, Scalar
from regrew.mdp import Tabular, occupancy
from regrew.mdp.evaluation import as_policy
from regrew.mdp.tables import as_table, distributions, require_shape
from regrew.mdp.tabular import require_available, require_discounted, require_tabular

# Stands for the logarithm of 0, and keeps the differences between dead actions finite.
LOG_ZERO = -1e4


class Round(NamedTuple):
    """One round's problem. Its weights are logarithms, because mirror descent makes them tiny."""

    mdp: Tabular
    eta: Scalar
    alpha: Scalar
    log_reference: Array
    log_policy: Array

    @property
    def baseline(self) -> Array:
        """What all states' best rewards share. It changes no policy, and would swamp the exponents' digits."""
        best = jax.lax.stop_gradient(jnp.max(self.mdp.rewards, axis=1))
        return jnp.clip(0, jnp.min(best), jnp.max(best))

    @property
    def rewards(self) -> Array:
        """The rewards less the baseline, and 0 where an action is not available."""
        return jnp.where(self.mdp.available, self.mdp.rewards - self.baseline, 0)

    def only_available(self, logits: Array) -> Array:
        return jnp.where(self.mdp.available, logits, -jnp.inf)

    def exponents(self, q: Array) -> tuple[Array, Array]:
        """Returns log p₀ + η(Δ − baseline) with Δ = r + γPV − Q, and V."""
        q = jnp.where(self.mdp.available, q, 0)
        values = soft_maximum(q, self.only_available(self.log_policy), self.alpha)
        errors = self.rewards + self.mdp.discount * self.mdp.kernel.expect(values) - q
        return self.only_available(self.log_reference + self.eta * errors), values

    @jax.jit
    def error(self, q: Array) -> Array:
        exponents, values = self.exponents(q)
        start = self.mdp.stopping * jnp.sum(self.mdp.initial * values)
        return jax.nn.logsumexp(exponents) / self.eta + start + self.baseline

    @jax.jit
    def primal(self, p: Array, d: Array) -> Array:
        visits = d.sum(axis=1)
        conditional = _divergence(d, self.log_policy) - jnp.sum(xlogy(visits, visits))
        reward = jnp.sum(p * jnp.where(self.mdp.available | (p > 0), self.mdp.rewards, 0))
        return reward - _divergence(p, self.log_reference) / self.eta - conditional / self.alpha

    @jax.jit
    def log_occupancy(self, q: Array) -> Array:
        return jax.nn.log_softmax(self.exponents(q)[0], axis=(0, 1))


@jax.jit(inline=True)
def soft_maximum(values: Array, log_weights: Array, sharpness: Scalar) -> Array:
    """Returns (1/sharpness) log Σ weights · exp(sharpness · values) along the last axis."""
    return jax.nn.logsumexp(log_weights + sharpness * values, axis=-1) / sharpness


def logistic_value(q: Any, alpha: Scalar, *, policy: Any = None) -> Array:
    """Returns V = (1/α) log Σ_a π₀(a) exp(αQ(a)). Actions run along the last axis.

    Args:
        q: Action values, with the actions along the last axis.
        alpha: α, positive. The larger it is, the nearer the result is to the greedy one.
        policy: π₀, shaped like `q`; uniform by default.

    Returns:
        V, shaped like `q` without its last axis.

    >>> print(f"{logistic_value([0.0, 1.0], alpha=1.0):.4f}")
    0.6201
    """
    return soft_maximum(*_with_prior(q, alpha, policy), alpha)


def optimal_policy(q: Any, alpha: Scalar, *, policy: Any = None) -> Array:
    """Returns π ∝ π₀ exp(αQ), the policy of the primal's d.

    Args:
        q: Action values, with the actions along the last axis.
        alpha: α, positive. The larger it is, the nearer the result is to the greedy one.
        policy: π₀, shaped like `q`; uniform by default.

    Returns:
        Probabilities, shaped like `q`.

    >>> import regrew as rg
    >>> print(f"{rg.qreps.optimal_policy([0.0, 1.0], alpha=1.0)[1]:.3f}")
    0.731
    """
    q, log_policy = _with_prior(q, alpha, policy)
    return jax.nn.softmax(log_policy + alpha * q)


def logistic_bellman_error(
    mdp: Tabular, q: Any, eta: Scalar, alpha: Scalar, *, reference: Any = None, policy: Any = None
) -> Array:
    """Returns (1/η) log Σ p₀ exp(ηΔ) + (1 − γ) ν₀·V, with Δ = r + γPV − Q, for a table `q` (S, A).

    It is convex in Q, ignores a constant added to Q, and is never below a feasible `primal_objective`.

    Args:
        mdp: The model.
        q: (S, A). The entries of unavailable actions are ignored.
        eta: The step size for the occupancy.
        alpha: The step size for the policy.
        reference: p₀, (S, A).
        policy: π₀, (S, A).

    Returns:
        A scalar.

    >>> mdp = Tabular([[[1], [1]]], [[0, 1]], discount=0.5)
    >>> print(f"{logistic_bellman_error(mdp, [[0, 0]], eta=1, alpha=1):.4f}")
    0.6201
    """
    return _program(mdp, eta, alpha, reference, policy).error(as_pairs(mdp, "q", q))


def optimal_occupancy(
    mdp: Tabular, q: Any, eta: Scalar, alpha: Scalar, *, reference: Any = None, policy: Any = None
) -> Array:
    """Returns p ∝ p₀ exp(ηΔ), which solves the primal when `q` minimizes the logistic Bellman error.

    Args:
        mdp: The model.
        q: (S, A). The entries of unavailable actions are ignored.
        eta: The step size for the occupancy.
        alpha: The step size for the policy.
        reference: p₀, (S, A).
        policy: π₀, (S, A).

    Returns:
        (S, A), which sums to 1.

    >>> mdp = Tabular([[[1], [1]]], [[0, 1]], discount=0.5)
    >>> print(f"{optimal_occupancy(mdp, [[0, 0]], eta=1, alpha=1)[0, 1]:.4f}")
    0.7311
    """
    return jnp.exp(_program(mdp, eta, alpha, reference, policy).log_occupancy(as_pairs(mdp, "q", q)))


def primal_objective(
    mdp: Tabular,
    p: Any,
    eta: Scalar,
    alpha: Scalar,
    *,
    d: Any = None,
    reference: Any = None,
    policy: Any = None,
) -> Array:
    """Returns p·r − KL(p‖p₀)/η − Σ d log(d(a|s) / π₀(a|s)) / α. It does not check the constraints.

    Args:
        mdp: The model.
        p: (S, A): a distribution over states and available actions.
        eta: The step size for the occupancy.
        alpha: The step size for the policy.
        d: Another. None is `p`: any policy's `rg.mdp.occupancy` is then feasible, whatever the features.
        reference: p₀, (S, A).
        policy: π₀, (S, A).

    Returns:
        A scalar.

    >>> mdp = Tabular([[[1], [1]]], [[0, 1]], discount=0.5)
    >>> print(f"{primal_objective(mdp, [[0.5, 0.5]], eta=1, alpha=1):.4f}")
    0.5000
    """
    program = _program(mdp, eta, alpha, reference, policy)
    p = as_occupancy(mdp, "p", p)
    d = p if d is None else as_occupancy(mdp, "d", d)
    return program.primal(p, d)


def as_pairs(mdp: Tabular, name: str, table: Any) -> Array:
    """Returns a checked (S, A) table in the model's dtype."""
    table = as_table(name, table)
    require_shape(name, table, mdp.rewards.shape, "(S, A)")
    return jnp.asarray(table, mdp.rewards.dtype)


def as_occupancy(mdp: Tabular, name: str, table: Any) -> Array:
    """Returns a checked distribution over states and actions."""
    table = as_table(name, table)
    require_shape(name, table, mdp.rewards.shape, "(S, A)")
    checks.non_negative(name, table)
    require_available(mdp, name, table)
    return as_pairs(mdp, name, distributions(name, table.ravel()).reshape(table.shape))


def _program(mdp: Tabular, eta: Scalar, alpha: Scalar, reference: Any, policy: Any) -> Round:
    require_tabular(mdp)
    require_discounted(mdp, "Q-REPS")
    checks.positive("eta", eta)
    checks.positive("alpha", alpha)
    policy = as_policy(mdp, _uniform(mdp) if policy is None else policy)
    reference = occupancy(mdp, policy) if reference is None else as_occupancy(mdp, "reference", reference)
    return Round(mdp, eta, alpha, jnp.log(reference), jnp.log(policy))


@jax.jit
def _uniform(mdp: Tabular) -> Array:
    return mdp.available / jnp.sum(mdp.available, axis=1, keepdims=True, dtype=mdp.rewards.dtype)


def _with_prior(q: Any, alpha: Scalar, policy: Any) -> tuple[Array, Array]:
    checks.positive("alpha", alpha)
    q = checks.floating(as_table("q", q))
    if policy is None:
        return q, jnp.full_like(q, -jnp.log(q.shape[-1]))
    policy = as_table("policy", policy)
    require_shape("policy", policy, q.shape, "like q")
    return q, jnp.log(jnp.asarray(distributions("policy", policy), q.dtype))


def _divergence(mass: Array, log_reference: Array) -> Array:
    return jnp.sum(xlogy(mass, mass) - mass * jnp.where(mass > 0, log_reference, 0))
