"""How far ahead replay's critic looks: about 100 steps, and further once the return has all but stopped rising.

A short view learns fastest. But a swimmer that sees 100 steps ahead never finds a stroke that keeps it going. Where
episodes can end early the view stays short, since a flat return there usually means that the task is solved. So it does
for choices, whose differences in value drown in a longer view's noise.
"""

from typing import NamedTuple

import jax.numpy as jnp

from regrew.core import windows
from regrew.core.types import Array
from regrew.episodes.tally import Tally

FIRST_DECAY = 0.99
SHORTEST_HORIZON = 500  # below it, the view is already a good part of an episode
_FURTHEST = 1000  # steps ahead
_FIRST_WINDOW, _DOUBLING = 32_000, 10_000  # environment steps
_GAIN, _PATIENCE = 0.1, 3  # a share of all the progress, and windows in a row that gain less


class Foresight(NamedTuple):
    decay: Array  # the critic's discount
    progress: windows.RewardWindows
    ended_early: Array  # whether any episode has


def start() -> Foresight:
    return Foresight(jnp.array(FIRST_DECAY, float), windows.first_window(_FIRST_WINDOW), jnp.array(False))


def updated(foresight: Foresight, tally: Tally, episodes: Array, horizon: int, taken: Array, steps: int) -> Foresight:
    """Takes in a batch of so many `steps`, in which some `episodes` ended. With it, `taken` steps have been taken."""
    progress, ended_early = foresight.progress, foresight.ended_early | tally.ends_before(horizon)
    first = (progress.samples == 0) & (progress.best == -jnp.inf)
    progress = windows.followed(progress, tally.returns[0], episodes, taken, first=first, gain=_GAIN)
    begun = (progress.stalled >= _PATIENCE) | (foresight.decay > FIRST_DECAY)
    further = 1 - jnp.maximum((1 - foresight.decay) * 0.5 ** (steps / _DOUBLING), 1 / min(horizon, _FURTHEST))
    return Foresight(jnp.where(begun & ~ended_early, further, foresight.decay), progress, ended_early)
