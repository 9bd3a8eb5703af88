"""What `auto` does with long episodes."""

from typing import Any

import optax

from regrew.auto.samples import _CENTRED, _CLIP, _DIVERGENCE, _RADIUS, _SAMPLES, _SHORT, _SHORT_MEMORY, _proximal_adam
from regrew.core.types import Method, Scalar
from regrew.episodes.segments import segments
from regrew.estimators.pacing import paced
from regrew.estimators.reuse import reuse
from regrew.problems.base import Traits


def suits_segments(traits: Traits) -> bool:
    long = traits.time_limited and (traits.steps or 0) > _SHORT
    return long and traits.restartable and not (traits.recurrent or traits.critic)


def in_segments(problem: Any, size: int | None) -> tuple[Method, str]:
    lanes: int = size or problem.traits.capacity or 8
    length = 2 * max(_SAMPLES // (2 * lanes), 16)
    problem = segments(problem, length, explore=True, centre=True)

    def fading(first: float) -> optax.Schedule:
        return lambda count: first / (1 + count / 30) ** 0.5

    def make(rate: Scalar) -> Method:
        optimizer = _proximal_adam(None, rate, _SHORT_MEMORY)
        return reuse(problem, lanes, optimizer, steps=8, minibatches=2, clip=_CLIP, radius=_RADIUS)

    method = paced(make, 1e-3, divergence=fading(_DIVERGENCE), ceiling=fading(6e-3))
    return (
        method,
        f"{lanes} segments of {length} steps with a critic, 8 clipped Adam steps on each batch, in a trust region"
        + _CENTRED,
    )
