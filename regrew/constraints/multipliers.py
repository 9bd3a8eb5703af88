"""Rules that move a multiplier in answer to the violation of its limit.

A rule returns two numbers for each cost. The *multiplier* is its estimate of λ*. The *price* is what the next
gradient charges for the cost: the multiplier, plus a term in the present violation that damps oscillation.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp

from regrew.core import checks
from regrew.core.types import Array, Scalar


class Signal(NamedTuple):
    """What a rule sees. Each array has one entry for each cost."""

    violation: Array  # this step's mean cost less its limit
    smoothed: Array  # the same, over the last few steps
    cost_scale: Array  # how much costs have varied in the run
    reward_scale: Array  # a scalar, likewise
    pace: Scalar = 1.0  # below 1 where the cost answers a price only many steps later


Rule = Callable[[Array, Signal], tuple[Array, Array]]

_LARGEST = 1e4  # in natural units; an infeasible limit would otherwise overflow the multiplier


def plain(rate: Scalar) -> Rule:
    """Dual ascent, λ ← max(0, λ + rate·violation). Where the objective is linear it circles for ever.

    Args:
        rate: How fast λ follows the violation, which is the mean cost less its limit.

    Returns:
        A rule for `lagrangian`'s `update`.

    >>> import regrew as rg
    >>> rule = rg.constraints.plain(rate=0.05)
    """
    return pi(rate, 0.0)


def pi(rate: Scalar, gain: Scalar) -> Rule:
    """Proportional-integral control: λ as in `plain`, and the price max(0, λ + gain·violation).

    Args:
        rate: How fast λ follows the violation, which is the mean cost less its limit.
        gain: How much of the violation is added to the price, which damps its swings.

    Returns:
        A rule for `lagrangian`'s `update`.

    >>> import regrew as rg
    >>> rule = rg.constraints.pi(rate=0.05, gain=1.0)
    """
    checks.positive("rate", rate)
    checks.non_negative("gain", gain)
    return lambda multiplier, signal: _control(multiplier, rate * signal.violation, gain * signal.violation)


def augmented(rate: Scalar, penalty: Scalar) -> Rule:
    """Ascent on the augmented Lagrangian, whose term is (max(0, λ + ρ·violation)² − λ²) / 2ρ.

    λ ← λ + rate·max(violation, −λ/ρ), and the price is max(0, λ + ρ·violation), with ρ the `penalty`.

    Args:
        rate: How fast λ follows the violation, which is the mean cost less its limit.
        penalty: ρ, positive.

    Returns:
        A rule for `lagrangian`'s `update`.

    >>> import regrew as rg
    >>> rule = rg.constraints.augmented(rate=0.05, penalty=1.0)
    """
    checks.positive("rate", rate)
    checks.positive("penalty", penalty)

    def rule(multiplier: Array, signal: Signal) -> tuple[Array, Array]:
        ascent = jnp.maximum(signal.violation, -multiplier / penalty)
        return _control(multiplier, rate * ascent, penalty * signal.violation)

    return rule


def scale_free(rate: Scalar = 0.015, gain: Scalar = 1.5) -> Rule:
    """`pi` in natural units, so that rescaling a cost or the reward rescales λ and changes nothing else.

    Violations are measured against the cost's spread, and λ against the reward's spread over the cost's, or
    against itself once it is larger. The price follows the violation of the last few steps.

    Args:
        rate: As for `pi`, in those units.
        gain: Likewise.

    Returns:
        A rule for `lagrangian`'s `update`.

    >>> import regrew as rg
    >>> rule = rg.constraints.scale_free(rate=0.005)
    """
    checks.positive("rate", rate)
    checks.non_negative("gain", gain)

    def rule(multiplier: Array, signal: Signal) -> tuple[Array, Array]:
        natural = signal.reward_scale / signal.cost_scale
        multiplier = jnp.minimum(multiplier, _LARGEST * natural)

        def push(violation: Array) -> Array:
            return signal.pace * jnp.maximum(natural, multiplier) * jnp.clip(violation / signal.cost_scale, -3, 3)

        return _control(multiplier, rate * push(signal.violation), gain * push(signal.smoothed))

    return rule


def _control(multiplier: Array, integral: Array, proportional: Array) -> tuple[Array, Array]:
    multiplier = jnp.maximum(multiplier + integral, 0)
    return multiplier, jnp.maximum(multiplier + proportional, 0)
