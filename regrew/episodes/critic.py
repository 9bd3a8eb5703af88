"""A value function that is linear in random features, and so is fitted by one small solve, with no rate to tune."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from regrew.core.devices import contract
from regrew.core.types import Array
from regrew.episodes.moments import Moments
from regrew.problems.lanes import Lanes

_RANDOM_FEATURES = 64, 192  # the fewest and the most: between them, one for every two inputs
_MOST_LINEAR = 32  # an input this short is among the features itself
_FORGETTING = 0.95  # for each batch
_RIDGE = 1e-4
_PRIOR = 0.1  # samples' worth of further ridge, which steadies a fit to fewer samples than features


class Critic(NamedTuple):
    """V(s) = φ(s)·w, where A w = b averages the equations of recent batches."""

    inputs: Moments
    equations: Array  # (features, features + channels): A beside b
    seen: Array
    weights: Array  # (features, channels)

    @staticmethod
    def start(inputs: int, channels: int) -> "Critic":
        size = 1 + len(_random_layer(inputs)[1]) + (inputs if inputs <= _MOST_LINEAR else 0)
        equations, weights = jnp.zeros((size, size + channels)), jnp.zeros((size, channels))
        return Critic(Moments.start((inputs,)), equations, jnp.zeros(()), weights)

    def features(self, inputs: Array) -> Array:
        standard = self.inputs.standard(inputs)
        kernel, bias = _random_layer(inputs.shape[-1])
        constant = jnp.full_like(standard[..., :1], 10)  # large, so that the ridge spares it
        linear = [standard] if inputs.shape[-1] <= _MOST_LINEAR else []
        return jnp.concatenate([constant, *linear, jnp.tanh(contract(standard, kernel) + bias)], -1)

    def value(self, inputs: Array) -> Array:
        return contract(self.features(inputs), self.weights)

    def seeing(self, inputs: Array, weights: Array, lanes: Lanes) -> "Critic":
        return self._replace(inputs=self.inputs.updated(inputs, weights, lanes))

    def fitted(self, features: Array, equations: Array, weights: Array, lanes: Lanes) -> "Critic":
        """Asks that Σ φ (e·w − y) = 0 over (time, lanes), where `equations` holds e beside y.

        With e = φ this is regression on y. With e and y the traces of φ − γφ′ and of r, it is LSTD(λ).
        """
        weights = lanes.masked(weights.T).T
        features = features * (weights / lanes.combine(weights.sum()))[..., None]
        batch = lanes.combine(contract(features, equations, ((0, 1), (0, 1))))
        count = _FORGETTING * self.seen + 1
        equations, size = self.equations + (batch - self.equations) / count, len(batch)
        ridge = _RIDGE + _PRIOR / (count * len(features) * lanes.size)
        solution = jnp.linalg.solve(equations[:, :size] + ridge * jnp.eye(size), equations[:, size:])
        return Critic(self.inputs, equations, count, solution)


@functools.cache
def _random_layer(inputs: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns directions of several steepnesses, and thresholds across the data's range."""
    random, size = np.random.default_rng(0), np.clip(inputs // 2, *_RANDOM_FEATURES)
    kernel = random.normal(0, inputs**-0.5, (inputs, size)) * np.exp(random.uniform(-0.7, 0.7, size))
    return kernel.astype(np.float32), random.uniform(-1.5, 1.5, size).astype(np.float32)
