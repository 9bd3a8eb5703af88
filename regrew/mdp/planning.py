"""The optimal values and policy of a tabular MDP."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from regrew.core import checks
from regrew.core.control import fold
from regrew.core.types import Array, Scalar
from regrew.mdp import absorbing, total_reward
from regrew.mdp.evaluation import occupancy
from regrew.mdp.iteration import MAX_ITERATIONS, Discounted, extremes, iterate
from regrew.mdp.tabular import Tabular, require_tabular

# The usual allowance for rounding covers gains and losses that cancel up to this many times the largest value.
_COVERED = 4


@jax.tree_util.register_pytree_node_class
class Solution:
    """What `solve` found.

    Attributes:
        values: (S,): the optimal return from each state.
        policy: (S, A): action probabilities; one-hot without an entropy bonus.
        error: A bound on the largest error in `values`.
        converged: Whether that is within the tolerance.
        iterations: How many times the policy was improved.
        occupancy: (S, A): the policy's occupancy measure, which is computed when it is first read.

    >>> solution = solve(Tabular([[[1], [1]]], [[0, 1]], discount=0.5))
    >>> print(solution.values, solution.policy, solution.converged)
    [2.] [[0. 1.]] True
    """

    def __init__(
        self,
        values: Array,
        policy: Array,
        error: Array,
        converged: Array,
        iterations: Array,
        occupancy: Callable[[], Array] | None,
    ) -> None:
        self.values, self.policy = values, policy
        self.error, self.converged, self.iterations = error, converged, iterations
        self._occupancy = occupancy

    @property
    def occupancy(self) -> Array:
        """(S, A): the policy's discounted visits, which sum to 1. It is computed when first asked for."""
        if self._occupancy is None:
            raise ValueError("a solution has an occupancy only at a discount below 1: it is (1 − γ) Σ γᵗ Pr(sₜ, aₜ)")
        return self._occupancy()

    def __repr__(self) -> str:
        return f"Solution(values={self.values!s}, error={self.error!s}, converged={self.converged!s})"

    def tree_flatten(self) -> tuple[tuple[Any, ...], None]:
        visits = None if self._occupancy is None else self._occupancy()
        return (self.values, self.policy, self.error, self.converged, self.iterations, visits), None

    @classmethod
    def tree_unflatten(cls, _: None, fields: Any) -> Solution:
        values, policy, error, converged, iterations, visits = fields
        return cls(values, policy, error, converged, iterations, None if visits is None else lambda: visits)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.tree_unflatten, (None, self.tree_flatten()[0])


def solve(
    mdp: Tabular,
    *,
    temperature: Scalar = 0.0,
    tolerance: Scalar | None = None,
    max_iterations: int = MAX_ITERATIONS,
) -> Solution:
    """Maximizes E Σ γᵗ (rₜ + temperature · entropy of π(·|sₜ)) from every state.

    At a discount of 1 this is the total reward, and the bonus ends at terminal states. A total that is unbounded
    or undefined raises a ValueError; if the model is traced, the values are NaN instead.

    Args:
        mdp: The model.
        temperature: The weight of the entropy bonus.
        tolerance: The largest error allowed in any value. None asks for what the dtype can give: 32 ulps of
            the largest value, or 4e-6 of it in float32, unless large rewards cancel.
        max_iterations: The most policy improvements to make.

    Returns:
        A `Solution`. A run that misses the tolerance has `.converged` false, and warns unless it is traced.

    >>> mdp = Tabular([[[1, 0], [0, 1]], [[0, 1], [1, 0]]], [[0, 0], [1, 0]], discount=0.9)
    >>> print(solve(mdp).values.round(3))
    [ 9. 10.]
    """
    require_tabular(mdp)
    checks.require("temperature", temperature, lambda x: (x >= 0) & np.isfinite(x), "non-negative and finite")
    if tolerance is not None:
        checks.positive("tolerance", tolerance)
    max_iterations = checks.count("max_iterations", max_iterations)
    soft = checks.is_traced(temperature) or float(temperature) > 0
    if mdp.undiscounted:
        found = _solve_total(mdp, temperature, tolerance, max_iterations)
    else:
        found, may_cancel = _solve(mdp, temperature if soft else None, tolerance, max_iterations)
        if checks.is_traced(may_cancel) or may_cancel:
            found = _with_cancellation(mdp, found, tolerance)
    if not checks.is_traced(found) and not found.converged:
        remedy = "Raise max_iterations" if found.iterations == max_iterations else "Use float64 or a larger tolerance"
        warnings.warn(
            f"solve did not converge: after {found.iterations} iterations the values may be off by "
            f"{found.error:.3g}. {remedy}",
            RuntimeWarning,
            stacklevel=2,
        )
    visits = None if mdp.undiscounted else functools.cache(lambda: occupancy(mdp, found.policy))
    return Solution(**found._asdict(), occupancy=visits)


class _Found(NamedTuple):
    values: Any
    policy: Any
    error: Any
    converged: Any
    iterations: Any


@jax.jit
def _solve(
    mdp: Tabular, temperature: Scalar | None, tolerance: Scalar | None, max_iterations: int
) -> tuple[_Found, Array]:
    """Solves a discounted model, and says whether the error may need `_with_cancellation`."""
    model, dtype = Discounted(mdp.kernel, mdp.discount, mdp.stopping), mdp.rewards.dtype
    if temperature is None:
        end = iterate(
            model,
            mdp.rewards,
            lambda advantages: fold(jnp.maximum, advantages),
            # Far from any reward all actions tie. Taking turns lets news of it spread in every direction.
            _best_action,
            mdp.kernel.choosing,
            tolerance,
            max_iterations,
        )
        policy = jax.nn.one_hot(_best_action(end.advantages, 0), mdp.n_actions, dtype=dtype)
    else:
        heat = jnp.maximum(jnp.asarray(temperature, dtype), jnp.finfo(dtype).tiny)  # a traced one may be 0

        def logits(advantages: Array) -> Array:
            return (advantages - jnp.max(advantages, axis=1, keepdims=True)) / heat

        end = iterate(
            model,
            mdp.rewards,
            lambda advantages: jnp.max(advantages, axis=1) + heat * jax.nn.logsumexp(logits(advantages), axis=1),
            lambda advantages, _: jax.nn.softmax(logits(advantages)),
            mdp.kernel.following,
            tolerance,
            max_iterations,
            grain=heat * float(np.log(mdp.n_actions)),
        )
        policy = jax.nn.softmax(logits(end.advantages))
    error = end.bound + end.rounding
    converged = jnp.isfinite(error) & (error <= (2 * end.rounding if tolerance is None else tolerance))
    low, high = extremes(_mean(policy, mdp.rewards))
    may_cancel = jnp.minimum(-low, high) / mdp.stopping > _COVERED * end.size
    return _Found(end.values, policy, error, converged, end.iterations), may_cancel


@jax.jit
def _with_cancellation(mdp: Tabular, found: _Found, tolerance: Scalar | None) -> _Found:
    """Adds to the error the rounding of gains and losses that cancel.

    Rounding the rewards moves the values by an ulp of Σ γᵗ|rₜ|, which is |V| plus twice the smaller of the gains and
    the losses. Sweeps bound that sum from both sides, until it is covered already or known within a factor of 2.
    """
    covered, rewards = _COVERED * jnp.max(jnp.abs(found.values)), _mean(found.policy, mdp.rewards)

    def loose(carry: tuple[Array, Array, Array]) -> Array:
        total, term, sweeps = carry
        low, high = (total + extreme / mdp.stopping for extreme in extremes(term))
        return (high > covered) & (high > 2 * low) & (sweeps < 64 + found.iterations)

    def sweep(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        total, term, sweeps = carry
        return total + jnp.max(term), mdp.discount * _mean(found.policy, mdp.kernel.expect(term)), sweeps + 1

    smaller = jnp.maximum(jnp.where(jnp.max(rewards) < -jnp.min(rewards), rewards, -rewards), 0)
    total, term, _ = jax.lax.while_loop(loose, sweep, (jnp.zeros_like(covered), smaller, jnp.int32(0)))
    excess = jnp.maximum(total + jnp.max(term) / mdp.stopping - covered, 0)
    error = found.error + 2 * jnp.finfo(rewards.dtype).eps * excess
    return found._replace(error=error, converged=found.converged & (tolerance is None or error <= tolerance))


def _mean(policy: Array, table: Array) -> Array:
    return fold(jnp.add, jnp.where(policy > 0, policy * table, 0))


def _solve_total(mdp: Tabular, temperature: Scalar, tolerance: Scalar | None, max_iterations: int) -> _Found:
    """Solves an undiscounted model with SciPy: at once, or through a callback if it is traced."""
    dtype = mdp.rewards.dtype
    scalars = np.array(np.inf, dtype), np.array(False), np.array(0, np.int32)
    failed = _Found(np.full(mdp.n_states, np.nan, dtype), np.full(mdp.rewards.shape, np.nan, dtype), *scalars)

    def run(mdp: Tabular, temperature: Any, tolerance: Any) -> _Found:
        plan = total_reward.maximize(mdp, float(temperature), max_iterations)
        size = np.max(np.abs(plan.values), where=np.isfinite(plan.values), initial=0)
        error = plan.errors.max() + np.finfo(dtype).eps * size
        converged = plan.settled if tolerance is None else error <= tolerance
        return _Found(plan.values, plan.policy, error, converged, plan.iterations)

    def run_or_fail(*args: Any) -> _Found:
        try:
            return run(*args)
        except total_reward.NoTotalError:
            return failed

    if checks.is_traced((mdp, temperature, tolerance)):
        return absorbing.with_numpy(run_or_fail, failed, mdp, temperature, tolerance)
    found = run(mdp, temperature, tolerance)
    return jax.device_put(jax.tree.map(lambda leaf, like: np.asarray(leaf, like.dtype), found, failed))


def _best_action(advantages: Array, first: Array | int) -> Array:
    """Returns each state's best action. A tie goes to the next one from `first`, counting round."""
    actions = advantages.shape[1]
    ranks = (jnp.arange(actions, dtype=jnp.int32) - first) % actions
    is_best = advantages == fold(jnp.maximum, advantages)[:, None]
    action = fold(jnp.minimum, jnp.where(is_best, ranks, actions - 1)) + first % actions
    return jnp.where(action < actions, action, action - actions)
