"""The guarantees of Liang and Yang (arXiv 2401.12508) as functions.

They bound E dist²(0, −∇J + ∂G) at an iterate drawn uniformly (`train(..., output="random")`), after
`proximal` with SGD and an estimator with `baseline=False`. The constants are our own derivation. They are
worst cases: use them to reason, and `auto` to train.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from regrew.core import checks


class Constants(NamedTuple):
    """What the bounds need to know of a problem.

    Attributes:
        smoothness: L, such that ∇J is L-Lipschitz.
        deviation: σ, such that E‖g − ∇J‖² ≤ σ² for one sample's gradient g.

    >>> import regrew as rg
    >>> rg.theory.Constants(smoothness=2.0, deviation=1.0)
    Constants(smoothness=2.0, deviation=1.0)
    """

    smoothness: float  # L: ∇J is L-Lipschitz
    deviation: float  # σ: E‖g − ∇J‖² ≤ σ² for one sample's gradient g


class Schedule(NamedTuple):
    """The settings of a run.

    Attributes:
        learning_rate: η.
        steps: T.
        batch_size: N, or PAGE's large batch N₁.
        small_batch_size: PAGE's small batch, or None.
        refresh_probability: PAGE's p, or 1.

    >>> import regrew as rg
    >>> rg.theory.Schedule(0.1, steps=11, batch_size=100, small_batch_size=10, refresh_probability=0.1).samples
    290.0
    """

    learning_rate: float
    steps: int
    batch_size: int
    small_batch_size: int | None = None
    refresh_probability: float = 1.0

    @property
    def samples(self) -> float:
        """The expected number of samples."""
        later = self.refresh_probability * self.batch_size + (1 - self.refresh_probability) * (
            self.small_batch_size or 0
        )
        return self.batch_size + (self.steps - 1) * later


def constants(
    reward: float,
    score: float,
    score_hessian: float,
    reward_gradient: float = 0.0,
    reward_hessian: float = 0.0,
) -> Constants:
    """Derives L and σ from bounds that hold for every θ and x.

    Args:
        reward: A bound on |R|.
        score: On ‖∇log π‖.
        score_hessian: On ‖∇²log π‖.
        reward_gradient: On ‖∇R‖, the derivative in θ.
        reward_hessian: On ‖∇²R‖.

    Returns:
        The `Constants`.

    >>> import regrew as rg
    >>> rg.theory.constants(reward=1.0, score=2.0, score_hessian=1.0)
    Constants(smoothness=5.0, deviation=2.0)
    """
    for name, value in list(locals().items()):
        checks.require(name, value, lambda x: (x >= 0) & (x < math.inf), "a finite bound, not negative")
    smoothness = reward * (score**2 + score_hessian) + 2 * score * reward_gradient + reward_hessian
    return Constants(smoothness, reward * score + reward_gradient)


def plain_bound(known: Constants, gap: float, schedule: Schedule) -> float:
    """Bounds the mean squared distance from stationarity for `score_function`, by Aσ²/N + BΔ/T.

    Args:
        known: From `constants`.
        gap: Δ = F* − F(θ⁰), or a bound on it.
        schedule: The run's settings.

    Returns:
        The bound.

    >>> import regrew as rg
    >>> rg.theory.plain_bound(rg.theory.Constants(1.0, 1.0), 1.0, rg.theory.Schedule(0.25, 1000, 100))
    0.22
    """
    noise, descent = _factors(known, schedule.learning_rate)
    return noise * known.deviation**2 / schedule.batch_size + descent * gap / schedule.steps


def page_bound(known: Constants, gap: float, schedule: Schedule) -> float:
    """Returns (2Aσ²/N₁)(1 + 1/(pT)) + (B + 2LA)Δ/T, for `page` with a rate no larger than `page_schedule`'s.

    Args:
        known: From `constants`.
        gap: Δ = F* − F(θ⁰), or a bound on it.
        schedule: The run's settings.

    Returns:
        The bound on the mean squared distance from stationarity.

    >>> import regrew as rg
    >>> known = rg.theory.Constants(1.0, 1.0)
    >>> rg.theory.page_bound(known, 1.0, rg.theory.page_schedule(known, 1.0, 0.1, 1.0)) <= 0.1**2
    True
    """
    noise, descent = _factors(known, schedule.learning_rate)
    refreshes = schedule.refresh_probability * schedule.steps
    variance = 2 * noise * known.deviation**2 / schedule.batch_size * (1 + 1 / refreshes)
    return variance + (descent + 2 * known.smoothness * noise) * gap / schedule.steps


def plain_schedule(known: Constants, gap: float, epsilon: float) -> Schedule:
    """Returns settings whose `plain_bound` is at most ε²: O(ε⁻⁴) samples.

    Args:
        known: From `constants`.
        gap: Δ = F* − F(θ⁰), or a bound on it.
        epsilon: ε, the distance from stationarity to reach.

    Returns:
        A `Schedule`.

    >>> import regrew as rg
    >>> rg.theory.plain_schedule(rg.theory.Constants(1.0, 1.0), gap=1.0, epsilon=0.5).steps
    320
    """
    _require_positive(smoothness=known.smoothness, gap=gap, epsilon=epsilon)
    rate = 1 / (4 * known.smoothness)
    noise, descent = _factors(known, rate)
    return Schedule(rate, math.ceil(2 * descent * gap / epsilon**2), _batch(2 * noise, known, epsilon))


def page_schedule(known: Constants, gap: float, epsilon: float, correction: float) -> Schedule:
    """Returns settings whose `page_bound` is at most ε²: O(ε⁻³) samples.

    Args:
        known: From `constants`.
        gap: Δ = F* − F(θ⁰), or a bound on it.
        epsilon: ε, the distance from stationarity to reach.
        correction: C, with E‖g(x, θ⁺) − w·g(x, θ)‖² ≤ C‖θ⁺ − θ‖².

    Returns:
        A `Schedule`.

    >>> import regrew as rg
    >>> rg.theory.page_schedule(rg.theory.Constants(1.0, 1.0), gap=1.0, epsilon=0.5, correction=1.0).small_batch_size
    24
    """
    _require_positive(smoothness=known.smoothness, gap=gap, epsilon=epsilon, correction=correction)
    smoothness = known.smoothness
    rate = min(smoothness / (2 * correction + 2 * smoothness**2), 1 / (4 * smoothness))
    noise, descent = _factors(known, rate)
    large = _batch(8 * noise, known, epsilon)
    small = math.ceil(math.sqrt(large))
    probability = small / (large + small)
    steps = max(2 * (descent + 2 * smoothness * noise) * gap / epsilon**2, 1 / probability)
    return Schedule(rate, math.ceil(steps), large, small, probability)


def suboptimality(epsilon: float, domination: float) -> float:
    """Returns ε/(2√ω), which bounds E[F* − F] where ‖G_η(θ)‖ ≥ 2√ω (F* − F(θ)) for all θ.

    Args:
        epsilon: ε, a bound on the gradient mapping's norm.
        domination: ω.

    Returns:
        The bound.

    >>> import regrew as rg
    >>> rg.theory.suboptimality(epsilon=0.1, domination=0.25)
    0.1
    """
    _require_positive(epsilon=epsilon, domination=domination)
    return epsilon / (2 * math.sqrt(domination))


def _factors(known: Constants, rate: float) -> tuple[float, float]:
    """Returns A and B."""
    product = rate * known.smoothness
    if not 0 < product < 0.5:
        raise ValueError(
            f"the theorems need a learning rate between 0 and 1/(2L) = {0.5 / known.smoothness}; got {rate}"
        )
    return 2 + 2 / (product * (1 - 2 * product)), 2 / rate + 4 / (rate * (1 - 2 * product))


def _batch(factor: float, known: Constants, epsilon: float) -> int:
    return max(1, math.ceil(factor * known.deviation**2 / epsilon**2))


def _require_positive(**values: float) -> None:
    for name, value in values.items():
        checks.positive(name, value)
