"""Constraints by Lagrange duality: expected costs for policies, and a solver for smooth programs."""

from regrew.constraints.duality import Dual, Gap, dual_function, duality_gap
from regrew.constraints.expected_cost import Feasibility, feasibility, lagrangian
from regrew.constraints.minimization import Solution, minimize
from regrew.constraints.multipliers import augmented, pi, plain, scale_free
from regrew.constraints.optimality import KKT, kkt
from regrew.constraints.risk_limits import chance, cvar
from regrew.constraints.status import Status

__all__ = [
    "KKT",
    "Dual",
    "Feasibility",
    "Gap",
    "Solution",
    "Status",
    "augmented",
    "chance",
    "cvar",
    "dual_function",
    "duality_gap",
    "feasibility",
    "kkt",
    "lagrangian",
    "minimize",
    "pi",
    "plain",
    "scale_free",
]
