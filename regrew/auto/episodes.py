"""What `auto` does with long episodes: a quick start that is biased, and then an end that is not."""

from collections.abc import Callable
from typing import Any

import optax

from regrew.auto.steps import (
    CENTRED,
    CLIP,
    DIVERGENCE,
    EPISODE_STEPS,
    RADIUS,
    SAMPLES,
    SHORT,
    SHORT_MEMORY,
    policy_adam,
    proximal_adam,
)
from regrew.core import devices
from regrew.core.types import Method, Scalar
from regrew.episodes.replay import replay, settling
from regrew.episodes.segments import segments
from regrew.episodes.with_critic import with_critic
from regrew.estimators.pacing import paced
from regrew.estimators.reuse import reuse
from regrew.estimators.staged import staged
from regrew.problems.base import Traits

_REPLAY_RATE, _ENDING_RATE = 1e-3, 1e-4  # the first rates of the two stages
_LEAST_START, _MOST_START = 100_000, 4_000_000  # environment steps


def suits_stages(traits: Traits) -> bool:
    long = traits.time_limited and (traits.steps or 0) > SHORT
    return bool(traits.replays) or (long and traits.restartable and not (traits.recurrent or traits.critic))


def in_stages(problem: Any, size: int | None) -> tuple[Method, str]:
    traits = problem.traits
    lanes: int = size or traits.capacity or (8 if devices.on_cpu() or not traits.shardable else 64)
    first, quick = (_by_replay if traits.replayable else _in_segments)(problem, lanes)
    second, exact = _on_whole_episodes(problem, size)
    after = min(max(4 * traits.steps**2, _LEAST_START), _MOST_START)  # whole episodes are the noisier, the longer
    return (
        staged(first, second, after=after, trial=_LEAST_START),
        f"{quick}. Once the return stops rising after {after:,} steps, or is below its start after "
        f"{_LEAST_START:,}: {exact}{CENTRED}",
    )


def _by_replay(problem: Any, lanes: int) -> tuple[Method, str]:
    if not problem.traits.replays:
        problem = replay(problem, max(SAMPLES // lanes, 16))
    steps = max(problem.traits.replays // 2, 1)

    def make(rate: Scalar) -> Method:
        optimizer = proximal_adam(None, rate, SHORT_MEMORY)
        return reuse(problem, lanes, optimizer, steps=steps, minibatches=problem.traits.replays)

    return paced(make, _REPLAY_RATE, ceiling=lambda count: _REPLAY_RATE * settling(count * SAMPLES)), (
        f"{lanes} lanes with replay; for each batch, {problem.traits.replays} updates of a discounted critic of "
        f"actions and {steps} Adam steps up its values, with a fading bonus for entropy and noise that persists"
    )


def _in_segments(problem: Any, lanes: int) -> tuple[Method, str]:
    length = 2 * max(SAMPLES // (2 * lanes), 16)
    problem = segments(problem, length, explore=True, centre=True)

    def fading(first: float) -> optax.Schedule:
        return lambda count: first / (1 + count / 30) ** 0.5

    return paced(_clipped(problem, lanes, 8, 2), 1e-3, divergence=fading(DIVERGENCE), ceiling=fading(6e-3)), (
        f"{lanes} segments of {length} steps with a discounted critic and bonuses for entropy and novelty, "
        "8 clipped Adam steps on each batch, in a trust region"
    )


def _on_whole_episodes(problem: Any, size: int | None) -> tuple[Method, str]:
    episodes: int = size or max(EPISODE_STEPS // problem.traits.steps, problem.traits.capacity or 0, 4)
    make = _clipped(with_critic(problem, gae_lambda="auto", centre=True), episodes, 4, 1)
    return paced(make, _ENDING_RATE, divergence=optax.constant_schedule(DIVERGENCE)), (
        f"{episodes} whole episodes with a critic whose λ rises to 1 wherever it shows a bias, "
        "4 clipped Adam steps on each batch, in a trust region"
    )


def _clipped(problem: Any, size: int, steps: int, minibatches: int) -> Callable[[Scalar], Method]:
    def make(rate: Scalar) -> Method:
        optimizer = policy_adam(None, rate)
        return reuse(problem, size, optimizer, steps=steps, minibatches=minibatches, clip=CLIP, radius=RADIUS)

    return make
