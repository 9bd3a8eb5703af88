"""The guarantees of Liang and Yang (arXiv 2401.12508) as functions.

They bound E dist²(0, −∇J + ∂G) at an iterate drawn uniformly (`train(..., output="random")`), after
`proximal` with SGD and an estimator with `baseline=False`. The constants are our own derivation. They are
worst cases: use them to reason, and `auto` to train.
"""

import math
from typing import NamedTuple

from regrew.core import checks


class Constants(NamedTuple):
    smoothness: float  # L: ∇J is L-Lipschitz
    deviation: float  # σ: E‖g − ∇J‖² ≤ σ² for one sample's gradient g


class Schedule(NamedTuple):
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
    """Returns L and σ from bounds on |R|, ‖∇log π‖, ‖∇²log π‖, ‖∇R‖ and ‖∇²R‖."""
    for name, value in list(locals().items()):
        checks.require(name, value, lambda x: (x >= 0) & (x < math.inf), "a finite bound, not negative")
    smoothness = reward * (score**2 + score_hessian) + 2 * score * reward_gradient + reward_hessian
    return Constants(smoothness, reward * score + reward_gradient)


def plain_bound(known: Constants, gap: float, schedule: Schedule) -> float:
    """Returns Aσ²/N + BΔ/T, for `score_function`. `gap` is Δ = F* − F(θ⁰)."""
    noise, descent = _factors(known, schedule.learning_rate)
    return noise * known.deviation**2 / schedule.batch_size + descent * gap / schedule.steps


def page_bound(known: Constants, gap: float, schedule: Schedule) -> float:
    """Returns (2Aσ²/N₁)(1 + 1/(pT)) + (B + 2LA)Δ/T, for `page` with a rate no larger than `page_schedule`'s."""
    noise, descent = _factors(known, schedule.learning_rate)
    refreshes = schedule.refresh_probability * schedule.steps
    variance = 2 * noise * known.deviation**2 / schedule.batch_size * (1 + 1 / refreshes)
    return variance + (descent + 2 * known.smoothness * noise) * gap / schedule.steps


def plain_schedule(known: Constants, gap: float, epsilon: float) -> Schedule:
    """Returns settings whose `plain_bound` is at most ε²: O(ε⁻⁴) samples."""
    _require_positive(smoothness=known.smoothness, gap=gap, epsilon=epsilon)
    rate = 1 / (4 * known.smoothness)
    noise, descent = _factors(known, rate)
    return Schedule(rate, math.ceil(2 * descent * gap / epsilon**2), _batch(2 * noise, known, epsilon))


def page_schedule(known: Constants, gap: float, epsilon: float, correction: float) -> Schedule:
    """Returns settings whose `page_bound` is at most ε²: O(ε⁻³) samples.

    `correction` is C, with E‖g(x, θ⁺) − w·g(x, θ)‖² ≤ C‖θ⁺ − θ‖².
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
    """Returns ε/(2√ω), which bounds E[F* − F] where ‖G_η(θ)‖ ≥ 2√ω (F* − F(θ)) for all θ."""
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
