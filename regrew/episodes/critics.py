"""Critics: learned value functions. Arrays are (time, lanes, ...), and inputs are standardized observations."""

from __future__ import annotations

import abc
import functools
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from regrew.core.devices import contract
from regrew.core.parts import Part, static
from regrew.core.types import Array, Scalar, Tree
from regrew.episodes import networks
from regrew.episodes.advantages import differences, to_go
from regrew.episodes.moments import Moments
from regrew.problems.lanes import Lanes

_RANDOM_FEATURES = 64, 192  # the fewest and the most: between them, one for every two inputs
_MOST_LINEAR = 32  # an input this short is among the features itself
_FORGETTING = 0.95  # for each batch
_RIDGE = 1e-4
_PRIOR = 0.1  # samples' worth of further ridge, which steadies a fit to fewer samples than features
_UPDATES, _MINIBATCHES = 32, 4  # of a network for each batch, each as large as that part of the batch
_RATE, _SETTLING = 1e-3, 1600  # its first rate, and the updates after which that falls as 1/√t
_FOLLOWING = 0.3  # how fast the average of its weights follows them, for each batch
_POOL_STEPS, _POOL_ENTRIES = 2**15, 2**20  # the most that it keeps of earlier batches
_REMEMBERED = 20  # batches, in the moments of its targets


class Stretch(NamedTuple):
    """Consecutive steps of each lane."""

    inputs: Array
    next_inputs: Array
    rewards: Array  # (time, lanes, channels): the reward, then each cost
    terminated: Array
    ended: Array  # terminated or truncated

    def sums(self, terms: Array, factor: Scalar) -> Array:
        """Returns Σ factorᵏ terms_{t+k}, up to the stretch's or the episode's end."""
        return to_go(terms, jnp.where(self.ended, 0, factor)[..., None])


class Critic(Part):
    """A way to learn V. What it has learned is its state, which the estimator keeps.

    >>> import jax.numpy as jnp, regrew as rg
    >>> class Zero(rg.extend.Critic):
    ...     def start(self, inputs, channels):
    ...         return jnp.zeros(channels)
    ...     def value(self, state, inputs):
    ...         return state
    ...     def fit(self, state, inputs, targets, weights, lanes):
    ...         return state
    >>> problem = rg.with_critic(rg.episodes("CartPole-v1"), critic=Zero())
    """

    fitted_steps: ClassVar[int] = 512  # of each batch of whole episodes

    @abc.abstractmethod
    def start(self, inputs: int, channels: int) -> Tree:
        """Returns the state before any data, for inputs of this length and a value for each channel."""

    @abc.abstractmethod
    def value(self, state: Tree, inputs: Array) -> Array:
        """Returns (channels,) values for one input."""

    @abc.abstractmethod
    def fit(self, state: Tree, inputs: Array, targets: Array, weights: Array, lanes: Lanes) -> Tree:
        """Returns the state after regression on weighted targets. Take sums over lanes with `lanes.sum`."""

    def bootstrap(
        self, state: Tree, steps: Stretch, discount: Scalar, gae_lambda: Scalar, lanes: Lanes
    ) -> tuple[Array, Tree]:
        """Returns the advantages Σ (γλ)ᵏ δ_{t+k}, and the state after learning from these steps."""
        value = jax.vmap(jax.vmap(functools.partial(self.value, state)))
        values, ends = value(steps.inputs), steps.terminated[..., None]
        errors = differences(steps.rewards, values, value(steps.next_inputs), discount, ends)
        ahead = steps.sums(errors, discount * gae_lambda)
        return ahead, self.fit(state, steps.inputs, ahead + values, jnp.ones(steps.ended.shape), lanes)


class Equations(NamedTuple):
    system: Array  # (features, features + channels): A beside b
    seen: Array
    weights: Array  # (features, channels)


class Linear(Critic):
    """V(s) = φ(s)·w for random features φ, where A w = b averages the equations of recent batches. It has no rate."""

    def start(self, inputs: int, channels: int) -> Equations:
        size = jax.eval_shape(_features, jnp.zeros(inputs)).size
        return Equations(jnp.zeros((size, size + channels)), jnp.zeros(()), jnp.zeros((size, channels)))

    def value(self, state: Equations, inputs: Array) -> Array:
        return contract(_features(inputs), state.weights)

    def fit(self, state: Equations, inputs: Array, targets: Array, weights: Array, lanes: Lanes) -> Equations:
        features = _features(inputs)
        return _solved(state, features, jnp.concatenate([features, targets], -1), weights, lanes)

    def bootstrap(
        self, state: Equations, steps: Stretch, discount: Scalar, gae_lambda: Scalar, lanes: Lanes
    ) -> tuple[Array, Equations]:
        """LSTD(λ). δ is linear in w, so one pass gives the traces for the fit and for the advantages."""
        features, size = _features(steps.inputs), len(state.weights)
        slopes = -differences(0, features, _features(steps.next_inputs), discount, steps.terminated[..., None])
        traces = steps.sums(jnp.concatenate([slopes, steps.rewards], -1), discount * gae_lambda)
        state = _solved(state, features, traces, jnp.ones(steps.ended.shape), lanes)
        return traces[..., size:] - contract(traces[..., :size], state.weights), state


class Examples(NamedTuple):
    """A row for each step, the newest first."""

    inputs: Array
    targets: Array
    weights: Array


class Fitted(NamedTuple):
    weights: Tree  # the network's, and the last layer's
    average: Tree  # of the latest weights, which gives the values
    optimizer: Tree
    values: Moments  # of the targets. The network learns them standardized
    pool: Examples
    recent: Array  # the rows of the pool that count: a quarter of all the steps seen, or as many as it holds
    batches: Array


class Neural(Critic):
    """V(s) = φ(s)·w for a network's features φ, which take some Adam steps for each batch.

    They are taken on earlier batches too. In a few episodes, luck moves a state and its later rewards together, so a
    network that is fitted to each batch alone learns slopes that are wrong even on average.
    """

    fitted_steps: ClassVar[int] = 1024
    network: networks.Network = static()

    def start(self, inputs: int, channels: int) -> Fitted:
        own, features = networks.first_features(self.network, jax.random.key(0), jnp.zeros(inputs))
        weights, rows = (own, jnp.zeros((features + 1, channels))), min(_POOL_STEPS, _POOL_ENTRIES // inputs)
        pool = Examples(jnp.zeros((rows, inputs)), jnp.zeros((rows, channels)), jnp.zeros(rows))
        average, values = jax.tree.map(jnp.copy, weights), Moments.start((channels,))
        return Fitted(weights, average, _adam().init(weights), values, pool, jnp.int32(0), jnp.int32(0))

    def value(self, state: Fitted, inputs: Array) -> Array:
        return state.values.mean + state.values.spread * self._standard(state.average, inputs)

    def fit(self, state: Fitted, inputs: Array, targets: Array, weights: Array, lanes: Lanes) -> Fitted:
        values = state.values.updated(targets, weights, lanes, _REMEMBERED * lanes.sum(weights.sum(0)))

        def joined(new: Array, old: Array) -> Array:
            return jnp.concatenate([jax.lax.collapse(lanes.gathered(new.swapaxes(0, 1)), 0, 2).astype(old.dtype), old])

        known, fresh = jax.tree.map(joined, Examples(inputs, targets, weights), state.pool), len(inputs) * lanes.size
        key, part = jax.random.fold_in(jax.random.key(0), state.batches), -(-fresh // _MINIBATCHES)

        def loss(weights: Tree, rows: Array) -> Array:
            found = jax.vmap(functools.partial(self._standard, weights))(known.inputs[rows])
            errors = found - (known.targets[rows] - values.mean) / values.spread
            return jnp.average((errors**2).sum(1), weights=known.weights[rows])

        def update(learned: tuple[Tree, Tree], rows: Array) -> tuple[tuple[Tree, Tree], None]:
            weights, optimizer = learned
            moves, optimizer = _adam().update(jax.grad(loss)(weights, rows), optimizer)
            return (optax.apply_updates(weights, moves), optimizer), None

        first, average = (_rescaled(tree, state.values, values) for tree in (state.weights, state.average))
        rows = jax.random.randint(key, (_UPDATES, part), 0, fresh + state.recent)
        (last, optimizer), _ = jax.lax.scan(update, (first, state.optimizer), rows)
        average, size = optax.incremental_update(last, average, _FOLLOWING), len(state.pool.inputs)
        pool, recent = jax.tree.map(lambda leaf: leaf[:size], known), jnp.minimum(state.recent + part, size)
        return Fitted(last, average, optimizer, values, pool, recent, state.batches + 1)

    def _standard(self, weights: Tree, inputs: Array) -> Array:
        own, head = weights
        return contract(self.network.apply(own, {}, inputs).ravel(), head[:-1]) + head[-1]


def as_critic(critic: Any) -> Critic:
    """Returns the critic for what a user gave: None, a `Critic`, or a module of features."""
    if critic is None or isinstance(critic, Critic):
        return critic or Linear()
    try:
        return Neural(networks.pure(critic))
    except TypeError:
        raise TypeError(f"critic must be a flax module or an rg.extend.Critic; got {critic!r}") from None


def _rescaled(weights: Tree, old: Moments, new: Moments) -> Tree:
    """Changes the last layer so that its values stay as the targets' moments move, as in PopArt."""
    own, head = weights
    return own, (head * old.spread).at[-1].add(jnp.where(old.seen > 0, old.mean - new.mean, 0)) / new.spread


def _adam() -> optax.GradientTransformation:
    """At a constant rate the values would keep following the noise of each batch, and the policy would follow them."""
    return optax.adam(lambda count: _RATE / jnp.sqrt(1 + count / _SETTLING))


def _features(inputs: Array) -> Array:
    kernel, bias = _random_layer(inputs.shape[-1])
    constant = jnp.full_like(inputs[..., :1], 10)  # large, so that the ridge spares it
    linear = [inputs] if inputs.shape[-1] <= _MOST_LINEAR else []
    return jnp.concatenate([constant, *linear, jnp.tanh(contract(inputs, kernel) + bias)], -1)


def _solved(state: Equations, features: Array, equations: Array, weights: Array, lanes: Lanes) -> Equations:
    """Asks that Σ φ (e·w − y) = 0 over (time, lanes), where `equations` holds e beside y."""
    weights = lanes.masked(weights.T).T
    features = features * (weights / lanes.combine(weights.sum()))[..., None]
    batch = lanes.combine(contract(features, equations, ((0, 1), (0, 1))))
    count = _FORGETTING * state.seen + 1
    system, size = state.system + (batch - state.system) / count, len(batch)
    ridge = _RIDGE + _PRIOR / (count * len(features) * lanes.size)
    return Equations(system, count, jnp.linalg.solve(system[:, :size] + ridge * jnp.eye(size), system[:, size:]))


@functools.cache
def _random_layer(inputs: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns directions of several steepnesses, and thresholds across the data's range."""
    random, size = np.random.default_rng(0), np.clip(inputs // 2, *_RANDOM_FEATURES)
    kernel = random.normal(0, inputs**-0.5, (inputs, size)) * np.exp(random.uniform(-0.7, 0.7, size))
    return kernel.astype(np.float32), random.uniform(-1.5, 1.5, size).astype(np.float32)
