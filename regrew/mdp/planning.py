"""The optimal values and policy of a tabular MDP."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from regrew.core import checks
from regrew.core.control import fold
from regrew.core.types import Array, Scalar
from regrew.mdp.evaluation import occupancy
from regrew.mdp.iteration import MAX_ITERATIONS, Discounted, iterate
from regrew.mdp.tabular import Tabular, require_tabular


@jax.tree_util.register_pytree_node_class
class Solution:
    """What `solve` found.

    Attributes:
        values: (S,): the optimal return from each state.
        policy: (S, A): action probabilities; one-hot without an entropy bonus.
        error: A bound on the largest error in `values`.
        converged: Whether that is within the tolerance.
        iterations: How many times the policy was improved.
    """

    def __init__(
        self,
        values: Array,
        policy: Array,
        error: Array,
        converged: Array,
        iterations: Array,
        occupancy: Callable[[], Array],
    ) -> None:
        self.values, self.policy = values, policy
        self.error, self.converged, self.iterations = error, converged, iterations
        self._occupancy = occupancy

    @property
    def occupancy(self) -> Array:
        """(S, A): the policy's discounted visits, which sum to 1. It is computed when first asked for."""
        return self._occupancy()

    def __repr__(self) -> str:
        return f"Solution(values={self.values!s}, error={self.error!s}, converged={self.converged!s})"

    def tree_flatten(self) -> tuple[tuple[Array, ...], None]:
        return (self.values, self.policy, self.error, self.converged, self.iterations, self.occupancy), None

    @classmethod
    def tree_unflatten(cls, _: None, fields: Any) -> "Solution":
        values, policy, error, converged, iterations, visits = fields
        return cls(values, policy, error, converged, iterations, lambda: visits)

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

    Args:
        temperature: The weight of the entropy bonus. If it is traced it must be positive.
        tolerance: The largest error allowed in any value. None asks for what the dtype can give: 32 ulps of
            the largest value, or 4e-6 of it in float32.
        max_iterations: The most policy improvements to make.

    A run that misses the tolerance has `.converged` false, and warns unless it is traced.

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
    values, policy, error, converged, iterations = _solve(mdp, temperature if soft else None, tolerance, max_iterations)
    if not checks.is_traced(converged) and not converged:
        remedy = "Raise max_iterations" if iterations == max_iterations else "Use float64 or a larger tolerance"
        warnings.warn(
            f"solve did not converge: after {iterations} iterations the values may be off by {error:.3g}. {remedy}",
            RuntimeWarning,
            stacklevel=2,
        )
    visits = functools.cache(lambda: occupancy(mdp, policy))
    return Solution(values, policy, error, converged, iterations, visits)


@jax.jit
def _solve(
    mdp: Tabular, temperature: Scalar | None, tolerance: Scalar | None, max_iterations: int
) -> tuple[Array, Array, Array, Array, Array]:
    model, dtype = Discounted(mdp.kernel, mdp.discount, mdp.stopping), mdp.rewards.dtype
    if temperature is None:
        end = iterate(
            model,
            mdp.rewards,
            lambda advantages: fold(jnp.maximum, advantages),
            # Far from any reward all actions tie. Taking turns lets news of it spread in every direction.
            lambda advantages, iteration: mdp.kernel.choosing(_best_action(advantages, iteration)),
            tolerance,
            max_iterations,
        )
        policy = jax.nn.one_hot(_best_action(end.advantages, 0), mdp.n_actions, dtype=dtype)
    else:
        heat = jnp.asarray(temperature, dtype)
        end = iterate(
            model,
            mdp.rewards,
            lambda advantages: heat * jax.nn.logsumexp(advantages / heat, axis=1),
            lambda advantages, _: mdp.kernel.following(jax.nn.softmax(advantages / heat)),
            tolerance,
            max_iterations,
            grain=heat * float(np.log(mdp.n_actions)),
        )
        policy = jax.nn.softmax(end.advantages / heat)
    error = end.bound + end.rounding
    converged = jnp.isfinite(error) & (error <= (2 * end.rounding if tolerance is None else tolerance))
    return end.values, policy, error, converged, end.iterations


def _best_action(advantages: Array, first: Array | int) -> Array:
    """Returns each state's best action. A tie goes to the next one from `first`, counting round."""
    actions = advantages.shape[1]
    ranks = (jnp.arange(actions, dtype=jnp.int32) - first) % actions
    is_best = advantages == fold(jnp.maximum, advantages)[:, None]
    action = fold(jnp.minimum, jnp.where(is_best, ranks, actions - 1)) + first % actions
    return jnp.where(action < actions, action, action - actions)
