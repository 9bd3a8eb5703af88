"""Formula search by the finite expression method (Liang and Yang, arXiv 2206.10121)."""

from regrew.fex.losses import least_squares, regression
from regrew.fex.operators import BINARY, UNARY, Operator
from regrew.fex.pde import boundary, derivative, interior, laplacian, mean_error
from regrew.fex.results import Result
from regrew.fex.searching import search

__all__ = [
    "BINARY",
    "UNARY",
    "Operator",
    "Result",
    "boundary",
    "derivative",
    "interior",
    "laplacian",
    "least_squares",
    "mean_error",
    "regression",
    "search",
]
