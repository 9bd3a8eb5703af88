"""Whether a reward is still rising, judged by its means over windows of environment steps that grow."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from regrew.core.control import select
from regrew.core.types import Array, Scalar

GROWTH = 1.25  # of the steps so far, from the end of one window to the end of the next


class RewardWindows(NamedTuple):
    """Mean rewards over successive windows of steps, each less the `first` reward."""

    first: Array
    total: Array  # over this window's samples
    samples: Array
    end: Array  # of this window
    best: Array
    stalled: Array  # windows in a row that did not beat the best
    worse: Array  # windows in a row that fell below the first reward


def first_window(end: Scalar) -> RewardWindows:
    """Returns windows of which the first ends after `end` steps."""
    zero, none = jnp.zeros(()), jnp.int32(0)
    return jax.tree.map(jnp.copy, RewardWindows(zero, zero, zero, zero + end, zero - jnp.inf, none, none))


def followed(
    windows: RewardWindows, reward: Array, samples: Array, steps: Array, *, first: Array, gain: float
) -> RewardWindows:
    """Adds `samples` of this mean `reward`, maybe the `first`, and judges the window if it has ended at `steps`.

    It has stalled unless it beats the best earlier one by the share `gain` of all the progress made.
    """
    reward = jax.lax.stop_gradient(reward).astype(float)
    start = jnp.where(first, reward, windows.first)
    windows = windows._replace(
        first=start, total=windows.total + samples * (reward - start), samples=windows.samples + samples
    )
    mean = windows.total / jnp.maximum(windows.samples, 1)
    stalled = jnp.where(mean - windows.best > gain * jnp.abs(mean), 0, windows.stalled + 1)
    worse, zero = jnp.where(mean < 0, windows.worse + 1, 0), jnp.zeros(())
    judged = RewardWindows(start, zero, zero, windows.end * GROWTH, jnp.maximum(mean, windows.best), stalled, worse)
    return select((steps >= windows.end) & (windows.samples > 0), judged, windows)
