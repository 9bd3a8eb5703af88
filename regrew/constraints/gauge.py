"""The scale that a cost's violations are measured against.

It starts as the cost's spread over the run. That is too large after a far start and too small for a cost with
little noise, so it shrinks while a violation stalls and grows while it swings by more than its noise.
"""

from typing import NamedTuple

import jax.numpy as jnp

from regrew.core import moments
from regrew.core.types import Array


class Window(NamedTuple):
    """The costs over some steps."""

    violation: Array  # their mean less the limit
    spread: Array
    stderr: Array


class Gauge(NamedTuple):
    scale: Array
    worst: Array  # the largest violation: a spread for a cost that does not vary from sample to sample
    noise: Array  # the usual variance of one step's mean, as `moments.square` gives it
    correction: Array

    @staticmethod
    def start(zeros: Array) -> Gauge:
        return Gauge(zeros + 1, zeros, zeros, zeros + 1)

    def updated(self, now: Window, smoothed: Window, recent: Window, whole: Window, price: Array) -> Gauge:
        binding, size = (recent.violation > 0) | (price > 0), jnp.abs(recent.violation)
        stalled = (jnp.abs(smoothed.violation - recent.violation) < 0.02 * size) & (size > 3 * recent.stderr)
        noise = moments.blended(moments.root(self.noise), now.stderr, 0.1)
        crossed = jnp.sign(now.violation) != jnp.sign(smoothed.violation)
        swinging = crossed & (jnp.abs(now.violation - smoothed.violation) > 2 * noise + 1e-5 * self.scale)
        # Noise alone swings now and then, so a correction above 1 fades.
        factor = jnp.where(stalled, 0.95, jnp.where(swinging, 1.05, 1))
        correction = self.correction * jnp.where(binding, factor, 1) * jnp.where(self.correction > 1, 0.999, 1)
        correction = jnp.clip(correction, 1e-9, 30)

        worst = jnp.maximum(self.worst, now.violation)
        overall, local = jnp.hypot(whole.spread, worst / 3), jnp.hypot(recent.spread, size / 3)
        overall = jnp.where(overall > 0, overall, 1)  # until anything has varied
        scale = jnp.maximum(correction * overall, jnp.minimum(local, overall))
        return Gauge(scale, worst, moments.square(noise), correction)
