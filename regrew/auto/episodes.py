"""What `auto` does with long episodes: a quick start that is biased, and then an end that is not."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax

from regrew.auto.averaging import averaged
from regrew.auto.steps import (
    CENTRED,
    DIVERGENCE,
    SAMPLES,
    SHORT,
    SHORT_MEMORY,
    at_divergence,
    episodes_in_batch,
    falling,
    in_trust_region,
    limited,
    most_rate,
    proximal_adam,
)
from regrew.core import devices, moments
from regrew.core.types import Array, Method, Params, Scalar, Tree
from regrew.episodes.networks import default_critic
from regrew.episodes.replay import learning_rate, replay
from regrew.episodes.segments import segments
from regrew.episodes.with_critic import with_critic
from regrew.estimators.pacing import paced
from regrew.estimators.reuse import reuse
from regrew.estimators.staged import staged
from regrew.problems.base import Traits
from regrew.prox import Regularizer, sizes

_ENDING_RATE, _ENDING_DIVERGENCE = 3e-4, 0.012  # the first of the second stage
_LEAST_CEILING = 2e-3  # of its rate, at first. In noise, a learned ceiling alone falls too soon
_HALVING = 100  # batches after which those two have halved
_LEAST_START, _MOST_START = 100_000, 4_000_000  # environment steps
_ENDING_STEPS = 8  # on each batch of whole episodes
_EASING = 125  # batches over which a penalty comes to its strength


def suits_stages(traits: Traits, regularized: bool) -> bool:
    """Without replay the first stage loses J's scale, and with it the meaning of a strength or a price."""
    long = traits.time_limited and (traits.steps or 0) > SHORT
    plain = not (traits.recurrent or traits.critic or traits.risk)
    return bool(traits.replays) or (long and traits.restartable and plain and (traits.replayable or not regularized))


def in_stages(problem: Any, regularizer: Regularizer | None, limit: Any, size: int | None) -> tuple[Method, str]:
    traits = problem.traits
    lanes: int = size or traits.capacity or (8 if devices.on_cpu() or not traits.shardable else 64)
    after = min(max(4 * traits.steps**2, _LEAST_START), _MOST_START)  # whole episodes are the noisier, the longer

    def stages(problem: Any) -> tuple[tuple[Method, str], ...]:
        first = _by_replay(problem, regularizer, lanes) if traits.replayable else _in_segments(problem, lanes)
        return first, _on_whole_episodes(problem, regularizer, limit, size or episodes_in_batch(traits))

    def both(problem: Any) -> Method:
        return staged(*(method for method, _ in stages(problem)), after=after, trial=_LEAST_START)

    (_, first), (_, second) = stages(problem)
    return averaged(limited(problem, lanes, limit, both), regularizer), (
        f"{first}. Once the return stops rising after {after:,} steps, or is below its start after "
        f"{_LEAST_START:,}: {second}{CENTRED}"
        + ("" if limit is None else "; one Lagrange multiplier serves both stages")
        + ". The result is an average of the latest iterates"
    )


def _by_replay(problem: Any, regularizer: Regularizer | None, lanes: int) -> tuple[Method, str]:
    if not problem.traits.replays:
        problem = replay(problem, max(SAMPLES // lanes, 16))
    steps = max(problem.traits.replays // 2, 1)

    def make(rate: Scalar) -> Method:
        optimizer = functools.partial(proximal_adam, rate=rate, memory=SHORT_MEMORY)
        own = optimizer(None) if regularizer is None else _eased(sizes.stretched(regularizer, steps), steps, optimizer)
        return reuse(problem, lanes, own, steps=steps, minibatches=problem.traits.replays)

    rate = functools.partial(learning_rate, problem.traits.replays)
    return paced(make, rate(0), ceiling=lambda count: rate(count * SAMPLES)), (
        f"{lanes} lanes with replay; for each batch, {problem.traits.replays} updates of a discounted critic of "
        f"actions and {steps} Adam steps up its values, with a fading bonus for entropy and noise that persists"
        + ("" if regularizer is None else f"; penalties come to their strength over {_EASING} batches")
    )


class _Eased(NamedTuple):
    inner: Tree
    informed: Array  # the steps that have had a gradient


def _eased(regularizer: Regularizer, steps: int, make: Callable[[Regularizer], Method]) -> Method:
    """A new critic has no slopes yet, and a penalty that nothing resists would erase the network."""

    def update(updates: Tree, state: _Eased, params: Params = None, **extra: Any) -> tuple[Tree, _Eased]:
        informed = state.informed + (moments.largest(updates) > 0)
        share = jnp.minimum(informed / (_EASING * steps), 1) ** 2
        updates, inner = make(regularizer.scale(share)).update(updates, state.inner, params, **extra)
        return updates, _Eased(inner, informed)

    return Method(lambda params: _Eased(make(regularizer).init(params), jnp.zeros(())), update)  # pyright: ignore


def _in_segments(problem: Any, lanes: int) -> tuple[Method, str]:
    length = 2 * max(SAMPLES // (2 * lanes), 16)
    make = in_trust_region(segments(problem, length, explore=True, centre=True), lanes, None, 8, 2)

    def fading(first: float) -> optax.Schedule:
        return lambda count: first / (1 + count / 30) ** 0.5

    return paced(make, 1e-3, divergence=fading(DIVERGENCE), ceiling=fading(6e-3)), (
        f"{lanes} segments of {length} steps with a discounted critic and bonuses for entropy and novelty, "
        "8 clipped Adam steps on each batch, in a trust region"
    )


def _on_whole_episodes(problem: Any, regularizer: Regularizer | None, limit: Any, episodes: int) -> tuple[Method, str]:
    problem = with_critic(problem, gae_lambda="auto", critic=default_critic(), centre=True, explore=True)
    make = in_trust_region(problem, episodes, regularizer, _ENDING_STEPS, min(episodes, 2))
    pace = {"divergence": falling(_ENDING_DIVERGENCE, _HALVING), "least": falling(_LEAST_CEILING, _HALVING)}
    return at_divergence(problem, make, _ENDING_RATE, most=most_rate(limit, _ENDING_STEPS), **pace), (
        f"{episodes} whole episodes with a critic whose λ rises to 1 wherever it shows a bias, "
        f"a fading bonus for entropy, {_ENDING_STEPS} clipped Adam steps on each batch, in a trust region"
    )
