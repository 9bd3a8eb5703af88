"""Gaussians, free or kept between bounds."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.special import erfc

from regrew.core.checks import precise
from regrew.core.parts import static
from regrew.core.types import Array, Key
from regrew.distributions.base import Distribution, jit_method

_LOG_ROOT_TAU = math.log(math.tau) / 2
_WIDE = math.log(100)  # a spread beside which a step of 1 is fine


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Normal(Distribution):
    """Independent Gaussians along the last axis.

    Args:
        mean: The Gaussian's mean.
        log_std: The logarithm of its standard deviation.
        event_dims: How many last axes of a sample are one event, which `log_prob` sums over.

    >>> import regrew as rg
    >>> print(f"{rg.distributions.Normal([0.0, 0.0]).log_prob([0.0, 0.0]):.3f}")  # −log 2π
    -1.838
    """

    mean: Any
    log_std: Any = 0.0
    event_dims: int = static(default=1)

    def noise(self, key: Key, samples: tuple[int, ...] = ()) -> Array:
        shape = jnp.broadcast_shapes(jnp.shape(self.mean), jnp.shape(self.log_std))
        return jax.random.normal(key, samples + shape, precise(self.mean).dtype)

    def from_noise(self, noise: Any) -> Array:
        return precise(self.mean) + jnp.exp(self.log_std) * noise

    @jit_method
    def log_prob(self, x: Any) -> Array:
        return self._summed(self._log_density(x))

    @jit_method
    def mode(self) -> Array:
        return self.from_noise(0)

    def entropy(self) -> Array:
        return self._summed(jnp.zeros_like(precise(self.mean)) + self.log_std + 0.5 + _LOG_ROOT_TAU)

    def kl_divergence(self, other: Normal) -> Array:
        log_ratio = self.log_std - other.log_std
        return self._summed((jnp.expm1(2 * log_ratio) + other._standard(self.mean) ** 2) / 2 - log_ratio)

    def _standard(self, x: Any) -> Array:
        return (jnp.asarray(x) - precise(self.mean)) * jnp.exp(-self.log_std)

    def _log_density(self, x: Any) -> Array:
        return -(self._standard(x) ** 2) / 2 - self.log_std - _LOG_ROOT_TAU

    def _log_tail(self, x: Array, upper: Array) -> Array:
        """Returns the log of the mass above x where `upper`, and below it elsewhere."""
        z = jnp.where(upper, 1, -1) * self._standard(x)
        near, far = jnp.minimum(z, 10), jnp.maximum(z, 10)  # erfc underflows; Mills' ratio takes over
        series = jnp.log((1 - far**-2 + 3 * far**-4 - 15 * far**-6) / far) - far**2 / 2 - _LOG_ROOT_TAU
        return jnp.where(z < 10, jnp.log(erfc(near / math.sqrt(2)) / 2), series)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ClippedNormal(Distribution):
    """A Gaussian clipped to [low, high]. A bound's probability is that of the tail beyond it.

    Args:
        mean: The Gaussian's mean.
        log_std: The logarithm of its standard deviation.
        low: The lower bound.
        high: The upper bound.
        event_dims: How many last axes of a sample are one event, which `log_prob` sums over.

    >>> import jax.numpy as jnp, regrew as rg
    >>> print(f"{jnp.exp(rg.distributions.ClippedNormal(0.0, 0.0, 0, 1).log_prob(0.0)):.2f}")
    0.50
    """

    mean: Any
    log_std: Any
    low: Any
    high: Any
    event_dims: int = static(default=1)

    @property
    def _normal(self) -> Normal:
        return Normal(self.mean, self.log_std)

    def noise(self, key: Key, samples: tuple[int, ...] = ()) -> Array:
        return self._normal.noise(key, samples)

    def from_noise(self, noise: Any) -> Array:
        return jnp.clip(self._normal.from_noise(noise), self.low, self.high)

    @jit_method
    def log_prob(self, x: Any) -> Array:
        x, normal = jnp.asarray(x), self._normal
        at_bound = (x <= self.low) | (x >= self.high)
        tail = jnp.where(self.low < self.high, normal._log_tail(x, x >= self.high), 0)
        return self._summed(jnp.where(at_bound, tail, normal._log_density(x)))

    @jit_method
    def mode(self) -> Array:
        return self.from_noise(0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RoundedNormal(ClippedNormal):
    """A Gaussian rounded to the nearest integer in [low, high].

    Args:
        mean: The Gaussian's mean.
        log_std: The logarithm of its standard deviation.
        low: The lower bound.
        high: The upper bound.
        event_dims: How many last axes of a sample are one event, which `log_prob` sums over.

    >>> round(float(jnp.exp(RoundedNormal(0.5, 0.0, 0, 1).log_prob(1))), 4)
    0.5
    """

    def from_noise(self, noise: Any) -> Array:
        return jnp.round(super().from_noise(noise)).astype(jnp.int32)

    @jit_method
    def log_prob(self, x: Any) -> Array:
        x, normal = precise(x), self._normal
        # The mass is a difference of two tails, on the side where they are small.
        upper = (x >= self.high) | ((x > self.mean) & (x > self.low))
        half, last = jnp.where(upper, 0.5, -0.5), (x >= self.high) | (x <= self.low)
        near, far = normal._log_tail(x - half, upper), normal._log_tail(x + half, upper)
        between = jnp.log(-jnp.expm1(jnp.where(last, -1, jnp.minimum(far - near, -1e-7))))
        # Where the tails nearly cancel, the density at x is the more exact.
        inner = jnp.where(jnp.asarray(self.log_std) > _WIDE, normal._log_density(x), near + between)
        return self._summed(jnp.where(self.low < self.high, jnp.where(last, near, inner), 0))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SquashedNormal(Distribution):
    """tanh of a Gaussian, in [−1, 1].

    Beyond ±4, floating-point tanh cannot be inverted well, so those tails are sent to ±1 and have their whole
    probability there. `log_prob` is then exact for every sample.

    Args:
        mean: The Gaussian's mean.
        log_std: The logarithm of its standard deviation.
        event_dims: How many last axes of a sample are one event, which `log_prob` sums over.

    >>> import regrew as rg
    >>> print(f"{rg.distributions.SquashedNormal(1.0).mode():.3f}")
    0.762
    """

    mean: Any
    log_std: Any = 0.0
    event_dims: int = static(default=1)

    def noise(self, key: Key, samples: tuple[int, ...] = ()) -> Array:
        return Normal(self.mean, self.log_std).noise(key, samples)

    def from_noise(self, noise: Any) -> Array:
        raw = Normal(self.mean, self.log_std).from_noise(noise)
        return jnp.where(jnp.abs(raw) < 4, jnp.tanh(raw), jnp.sign(raw))

    @jit_method
    def log_prob(self, x: Any) -> Array:
        x = precise(x)
        inside = jnp.abs(x) < 1
        tail = Normal(self.mean, self.log_std)._log_tail(4 * x, x > 0)
        return self._summed(jnp.where(inside, self.log_density(jnp.arctanh(jnp.where(inside, x, 0))), tail))

    def log_density(self, raw: Any) -> Array:
        """Returns the log-density of tanh(raw), entry by entry, without overflow."""
        log_slope = 2 * (math.log(2) - raw - jax.nn.softplus(-2 * raw))
        return Normal(self.mean, self.log_std)._log_density(raw) - log_slope

    @jit_method
    def mode(self) -> Array:
        return self.from_noise(0)
