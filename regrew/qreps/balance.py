"""The minimum of the logistic Bellman error, found as the point where the primal's constraints balance.

The error's gradient is a difference of two masses, such as what flows into a state and what the dual puts on
it. Solving for the logarithm of their ratio treats a state visited once in 10¹⁵ steps like any other, where a
method that watches the error itself would not see it in float32.
"""

import jax
import jax.numpy as jnp

from regrew.core.devices import contract
from regrew.core.types import Array
from regrew.mdp import Tabular
from regrew.mdp.iteration import Discounted
from regrew.qreps.newton import settle
from regrew.qreps.program import Round

# Every state starts with at least this probability, so that unreachable ones have a finite solution too.
_SEED = 1e-20


def minimize_tabular(program: Round, values: Array) -> tuple[Array, Array]:
    """Returns the best table Q, searching from the state values given, and the imbalance left.

    With one-hot features d = p, and Q is known in closed form from V: one unknown for each state.
    """
    mdp, eta, alpha, log_reference, log_policy = program
    temperature = 1 / eta + 1 / alpha
    log_visits = jax.nn.logsumexp(log_reference, axis=1)
    prior = program.only_available((jax.nn.log_softmax(log_reference) / eta + log_policy / alpha) / temperature)
    model = Discounted(mdp.kernel, mdp.discount, mdp.stopping)

    def primal(values: Array) -> tuple[Array, Array]:
        logits = prior + (program.rewards + model.shaping(values)) / temperature
        best = jax.nn.logsumexp(logits, axis=1)
        return jax.nn.log_softmax(log_visits + eta * temperature * best), logits - best[:, None]

    def imbalance(scaled: Array) -> Array:
        # Adding a constant to V changes nothing else, so the second term pins it.
        return _surplus(mdp, *primal(scaled / eta)) + jnp.mean(scaled)

    scaled, left = settle(imbalance, eta * (values - jnp.mean(values)))
    values = scaled / eta
    return values[:, None] + (primal(values)[1] - log_policy) / alpha, left


def minimize_linear(program: Round, features: Array, weights: Array) -> tuple[Array, Array]:
    """Returns the best θ for Q = Φθ, searching from `weights`, and the imbalance left in Φᵀd = Φᵀp."""
    size = jnp.max(jnp.abs(features), axis=(0, 1))
    size = jnp.where(size > 0, size, 1)
    sharpness = jnp.maximum(program.eta, program.alpha)
    above, below = jnp.maximum(features, 0) / size, jnp.maximum(-features, 0) / size
    idle, log_policy = _idle_directions(features / size), program.only_available(program.log_policy)

    def log_moments(first: Array, second: Array) -> Array:
        moments = contract(first, above, 2) + contract(second, below, 2)
        return jnp.log(moments + _SEED**1.5)

    def imbalance(scaled: Array) -> Array:
        q = contract(features, scaled / (sharpness * size))
        p = jnp.exp(program.log_occupancy(q))
        d = _inflow(program.mdp, p)[:, None] * jax.nn.softmax(log_policy + program.alpha * q)
        # The last term pins what changes nothing else: left free, it grows until rounding swamps Q.
        return log_moments(d, p) - log_moments(p, d) + contract(idle, scaled)

    scaled, left = settle(imbalance, weights * sharpness * size)
    return scaled / (sharpness * size), left


def log_occupancy(mdp: Tabular, log_policy: Array) -> Array:
    """Returns the logarithm of a policy's occupancy, as accurate in rare states as in common ones."""
    uniform = jnp.full(mdp.n_states, -jnp.log(mdp.n_states), log_policy.dtype)
    log_visits, _ = settle(lambda log_visits: -_surplus(mdp, log_visits, log_policy), uniform)
    return jax.nn.log_softmax(log_visits)[:, None] + log_policy


def _idle_directions(features: Array) -> Array:
    """Returns the projection onto the θ that only add a constant to Q."""
    rows = features.reshape(-1, features.shape[-1])
    _, spreads, directions = jnp.linalg.svd(rows - rows[0], full_matrices=False)
    active = directions * (spreads > 32 * jnp.finfo(rows.dtype).eps * spreads[0])[:, None]
    return jnp.eye(rows.shape[1], dtype=rows.dtype) - contract(active.T, active)


def _surplus(mdp: Tabular, log_visits: Array, log_policy: Array) -> Array:
    """Returns log(inflow / visits) for each state."""
    return jnp.log(_inflow(mdp, jnp.exp(log_visits[:, None] + log_policy))) - log_visits


def _inflow(mdp: Tabular, occupancy: Array) -> Array:
    return mdp.stopping * (mdp.initial + _SEED) + mdp.discount * mdp.kernel.push(occupancy)
