"""Formula search by the finite expression method (Liang and Yang, arXiv 2206.10121)."""

from typing import TYPE_CHECKING, Any

from regrew.fex.data import regression
from regrew.fex.losses import least_squares
from regrew.fex.operators import BINARY, UNARY, Operator
from regrew.fex.pde import boundary, derivative, interior, laplacian, mean_error
from regrew.fex.results import Result
from regrew.fex.searching import search

if TYPE_CHECKING:
    from regrew.fex.regressor import Regressor

__all__ = [
    "BINARY",
    "UNARY",
    "Operator",
    "Regressor",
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


def __getattr__(name: str) -> Any:
    """Imports scikit-learn only for those who ask for the regressor."""
    if name != "Regressor":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from regrew.fex.regressor import Regressor

    return Regressor
