"""How a search for a constrained minimum ends."""

from __future__ import annotations

import enum


class Status(enum.IntEnum):
    """Why `minimize` stopped.

    >>> Status.UNBOUNDED.message
    'the objective falls without end along feasible points'
    """

    SUCCESS = 0
    ITERATION_LIMIT = 1
    INFEASIBLE = 2
    UNBOUNDED = 3
    NOT_FINITE = 4

    @property
    def message(self) -> str:
        return _MESSAGES[self]


_MESSAGES = {
    Status.SUCCESS: "the KKT conditions hold within tolerance, and no lower point was found nearby",
    Status.ITERATION_LIMIT: "it reached max_iterations. Raise that, try another start or use float64",
    Status.INFEASIBLE: "the constraints are violated and no nearby point violates them less. If they are "
    "convex no feasible point exists; otherwise try another start",
    Status.UNBOUNDED: "the objective falls without end along feasible points",
    Status.NOT_FINITE: "a function or one of its derivatives is NaN or infinite. Keep x inside the "
    "functions' domain with a regularizer such as rg.prox.box, or use float64 for extreme units",
}
