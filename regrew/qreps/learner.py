"""The loss of one sampled round.

Q is written as V(x) + log(π_θ(a|x) / π₀(a|x)) / α, with a critic for V. Any Q has that form, its logistic
value is then the critic itself, and the new policy π₀ exp(α(Q − V)) is π_θ: no earlier round is kept.

With weights w on the transitions and z ∝ w exp(ηΔ), the gradient of the logistic Bellman error is

    Σ (z − w) ∇Δ̂ + Σ w ∇KL(π₀‖π_θ) / α.

The terms in w are its start term, (1 − γ) E V(x̄), rewritten by the flow equation that p₀ obeys. So most of
the noise in z cancels, and an action is not dropped merely for not having been drawn. Δ̂ enters linearly, so
only z needs the expectation over next states.

The absorbing state is one more row of z. Q ignores a constant, which is chosen to make V and Δ zero there.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from regrew.core.types import Array, Scalar, Tree
from regrew.qreps.targets import Target
from regrew.qreps.transitions import Transitions

# A chosen η treats the errors as spread by at least this share of the rewards, so it stays finite at the end.
_LEAST_SPREAD = 0.3
_RARE = 0.1  # of a uniform policy's probability


class Weights(NamedTuple):
    """What a round trains. `tilt` is None unless the expectation is fitted."""

    policy: Tree
    critic: Tree
    tilt: Tree


class Outputs(NamedTuple):
    """The networks' outputs for each row."""

    arrival: Array  # r + γV(x′), as the target has it
    value: Array  # V(x)
    log_ratio: Array  # log(π_θ / π₀) of the action taken
    divergence: Array  # KL(π₀‖π_θ), plus a penalty on actions below the target's floor
    fitted: Array | None  # the model of ηΔ(x, a)


@dataclasses.dataclass(frozen=True)
class Learner:
    """One round's data and loss.

    Attributes:
        log_policy, value, fitted: Map weights and rows of observations to (rows, A), (rows,) and (rows, A).
        log_prior: (rows, A): log π₀.
        absorbed: The absorbing state's weight in p₀.
        eta, alpha: None for `trust` over the spread of the Bellman errors.
        pairs: The number of (state, action) pairs, if Δ is the mean over the visits to each.
    """

    log_policy: Callable[[Tree, Tree], Array]
    value: Callable[[Tree, Tree], Array]
    fitted: Callable[[Tree, Tree], Array]
    data: Transitions
    log_prior: Array
    target: Target
    absorbed: Scalar
    eta: Scalar | None
    alpha: Scalar | None
    trust: Scalar
    pairs: int | None

    def terms(self, weights: Weights, rows: Array | None = None) -> Outputs:
        """Evaluates the networks on some rows, or on all."""
        data, log_prior = self.data, self.log_prior
        if rows is not None:
            data, log_prior = jax.tree.map(lambda leaf: leaf[rows], (data, log_prior))
        taken = jax.nn.one_hot(data.action, log_prior.shape[1], dtype=log_prior.dtype)
        log_ratios = self.log_policy(weights.policy, data.obs) - log_prior
        rare = _RARE / log_prior.shape[1]
        shortfall = jnp.sum(jax.nn.relu(jnp.log(rare) - (log_prior + log_ratios)) ** 2, axis=1)
        return Outputs(
            data.reward
            + data.tail
            + self.target.discount * data.continuing * self.value(weights.critic, data.next_obs),
            self.value(weights.critic, data.obs),
            jnp.sum(taken * log_ratios, axis=1),
            self.target.floor * rare * shortfall / 2 - jnp.sum(jnp.exp(log_prior) * log_ratios, axis=1),
            None if weights.tilt is None else jnp.sum(taken * self.fitted(weights.tilt, data.obs), axis=1),
        )

    def rates(self, terms: Outputs, w: Array) -> tuple[Scalar, Scalar]:
        """Returns η and α."""
        if self.eta is not None and self.alpha is not None:
            return self.eta, self.alpha
        errors = jax.lax.stop_gradient(terms.arrival - terms.value)
        variance = jnp.sum(w * (errors - jnp.sum(w * errors)) ** 2)
        variance += (_LEAST_SPREAD * jnp.sum(self.data.weight * jnp.abs(self.data.reward))) ** 2
        rate = self.trust * jax.lax.rsqrt(jnp.where(variance > 0, variance, 1))
        return rate, rate

    def tilt(self, terms: Outputs, eta: Scalar, alpha: Scalar) -> Array:
        """Returns ηΔ, which is log(z / w) up to a constant. Averaging over visits needs all the rows."""
        terms = jax.lax.stop_gradient(terms)
        if terms.fitted is not None:
            return terms.fitted
        tilt = _sampled_tilt(terms, eta, alpha)
        if self.pairs is None:
            return tilt
        # States may be numbered from anywhere.
        pair = (self.data.obs * self.log_prior.shape[1] + self.data.action) % self.pairs
        sums, visits = (jax.ops.segment_sum(self.data.weight * x, pair, self.pairs) for x in (tilt, 1))
        return (sums / jnp.where(visits > 0, visits, 1))[pair]

    def sampler(self, tilt: Array, w: Array) -> Array:
        """Returns z, scaled so that with the absorbing state's share it has the same total as w."""
        return jax.nn.softmax(jnp.append(jnp.log(w) + tilt, jnp.log(self.absorbed)))[:-1] * (w.sum() + self.absorbed)

    def surrogate(self, terms: Outputs, z: Array, w: Array, eta: Scalar, alpha: Scalar) -> Array:
        """Returns a number whose gradient is η times the error's, plus that of the fit's regression."""
        leaving, regression = z - w, 0
        if terms.fitted is not None:
            miss = _sampled_tilt(jax.lax.stop_gradient(terms), eta, alpha) - terms.fitted
            regression = jnp.sum(w * miss**2) / 2
            # Where the fit is right this adds nothing on average; where it lags, it mends z to first order.
            leaving += w * jax.lax.stop_gradient(miss)
        q = terms.value + terms.log_ratio / alpha
        flow = self.target.lookahead * (z - w) * terms.arrival - leaving * q
        return eta * jnp.sum(flow + w * terms.divergence / alpha) + regression


def _sampled_tilt(terms: Outputs, eta: Scalar, alpha: Scalar) -> Array:
    return eta * (terms.arrival - terms.value - terms.log_ratio / alpha)
