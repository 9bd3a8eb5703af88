"""Decisions that shift their own data: minimize E_{z~D(θ)} ℓ(θ, z) + G(θ).

The methods here ignore how D moves, and find the *stable point*, which is best for the data that it causes.
The library's estimators account for it, and find the *optimum*, which can be better.
"""

from regrew.performative.diagnostics import contraction_rate, instability, risk
from regrew.performative.fitting import fit_shift
from regrew.performative.gradient_methods import (
    accelerated_gradient,
    clipped_gradient,
    dual_averaging,
    proximal_gradient,
)
from regrew.performative.retraining import proximal_point, repeated_risk_minimization
from regrew.performative.shifts import location_scale, problem, reweighted, strategic

__all__ = [
    "accelerated_gradient",
    "clipped_gradient",
    "contraction_rate",
    "dual_averaging",
    "fit_shift",
    "instability",
    "location_scale",
    "problem",
    "proximal_gradient",
    "proximal_point",
    "repeated_risk_minimization",
    "reweighted",
    "risk",
    "strategic",
]
