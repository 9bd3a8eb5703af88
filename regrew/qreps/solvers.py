"""Two ways to minimize a sampled round's loss. Each takes one step of the optimizer for each key."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from regrew.core.types import Array, Key, Tree
from regrew.qreps.learner import Learner, Weights

Optimizer = optax.GradientTransformation

_MINIBATCH = 128
# The sampler's step size times 1/η. At 1 it would play its best reply at once.
_SAMPLER_RATE = 0.5


def direct(learner: Learner, weights: Weights, optimizer: Optimizer, keys: Key) -> Weights:
    """Descends the loss itself: on all the rows where visits are averaged, else on minibatches."""
    cumulative = jnp.cumsum(learner.data.weight)

    def loss(weights: Weights, _: None, key: Key) -> tuple[Array, None]:
        rows, w = (None, learner.data.weight) if learner.pairs else (_draw(cumulative, key), _even())
        terms = learner.terms(weights, rows)
        eta, alpha = learner.rates(terms, w)
        z = learner.sampler(learner.tilt(terms, eta, alpha), w)
        return learner.surrogate(terms, z, w, eta, alpha), None

    return _descend(loss, weights, None, optimizer, keys)


def game(learner: Learner, weights: Weights, optimizer: Optimizer, keys: Key) -> Weights:
    """The sampler moves z by exponentiated gradient; the learner steps along rows drawn from z."""
    w = learner.data.weight
    cumulative = jnp.cumsum(w)

    def loss(weights: Weights, tilt: Array, key: Key) -> tuple[Array, Array]:
        terms = learner.terms(jax.lax.stop_gradient(weights))
        eta, alpha = learner.rates(terms, w)
        tilt += _SAMPLER_RATE * (learner.tilt(terms, eta, alpha) - tilt)
        z = learner.sampler(tilt, w)
        # One key for both draws: where z is close to w they pick the same rows, and their noise cancels.
        rows = jnp.concatenate([_draw(jnp.cumsum(z), key), _draw(cumulative, key)])
        from_z, from_w = jnp.pad(_even(), (0, _MINIBATCH)), jnp.pad(_even(), (_MINIBATCH, 0))
        return learner.surrogate(learner.terms(weights, rows), z.sum() * from_z, from_w, eta, alpha), tilt

    return _descend(loss, weights, jnp.zeros_like(w, float), optimizer, keys)


def _descend(
    loss: Callable[..., tuple[Array, Tree]], weights: Weights, memory: Tree, optimizer: Optimizer, keys: Key
) -> Weights:
    def step(carry: tuple[Tree, ...], key: Key) -> tuple[tuple[Tree, ...], None]:
        weights, state, memory = carry
        gradient, memory = jax.grad(loss, has_aux=True)(weights, memory, key)
        updates, state = optimizer.update(gradient, state, weights)
        return (optax.apply_updates(weights, updates), state, memory), None

    return jax.lax.scan(step, (weights, optimizer.init(weights), memory), keys)[0][0]


def _draw(cumulative: Array, key: Key) -> Array:
    """Returns rows in proportion to their weights, one from each of a minibatch's equal strata."""
    ranks = jnp.arange(1, _MINIBATCH + 1) - jax.random.uniform(key, (_MINIBATCH,))
    return jnp.searchsorted(cumulative, cumulative[-1] * ranks / _MINIBATCH)


def _even() -> Array:
    return jnp.full(_MINIBATCH, 1 / _MINIBATCH)
