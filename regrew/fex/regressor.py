"""Formula search as a scikit-learn estimator. Importing this imports scikit-learn."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from regrew.core import checks, labels
from regrew.fex.data import regression
from regrew.fex.operators import Operator
from regrew.fex.searching import search
from regrew.problems.data import aligned

_base, _validation = (checks.optional(f"sklearn.{module}", "fex") for module in ("base", "utils.validation"))


class Regressor(_base.RegressorMixin, _base.BaseEstimator):
    """`search` on a `regression`, for pipelines and cross-validation. Frames are matched by their columns' names.

    Args:
        depths: As for `search`.
        rounds: As for `search`.
        seconds: As for `search`.
        unary: As for `search`.
        binary: As for `search`.
        warm_start: Whether `fit` goes on from the last one.
        random_state: A seed, or a NumPy `RandomState`.

    Attributes:
        result_: The search's `Result`.

    >>> import numpy as np, regrew as rg
    >>> x = np.random.default_rng(0).uniform(1, 5, (100, 2))
    >>> rg.fex.Regressor().fit(x, x[:, 0] / x[:, 1]).result_.expression
    x0/x1
    """

    def __init__(
        self,
        *,
        depths: Sequence[int] = (1, 2, 3),
        rounds: int | None = None,
        seconds: float | None = None,
        unary: Sequence[str | Operator] | None = None,
        binary: Sequence[str | Operator] | None = None,
        warm_start: bool = False,
        random_state: Any = 0,
    ) -> None:
        self.depths, self.rounds, self.seconds, self.unary, self.binary = depths, rounds, seconds, unary, binary
        self.warm_start, self.random_state = warm_start, random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Regressor:
        """Searches, and returns the estimator. `sample_weight` is `regression`'s `weights`."""
        resume = getattr(self, "result_", None) if self.warm_start else None
        X = X if resume is None else self._by_name(X)
        if labels.is_pandas(X) and labels.is_pandas(y):
            X, y, sample_weight = aligned(X=X, y=y, sample_weight=sample_weight)
        X, y = _validation.validate_data(self, X, y, reset=resume is None, y_numeric=True, ensure_min_samples=5)
        loss = regression(X, y, _validation._check_sample_weight(sample_weight, X))
        key = jax.random.key(_validation.check_random_state(self.random_state).randint(2**31))
        options = {name: getattr(self, name) for name in ("depths", "rounds", "seconds", "unary", "binary")}
        names = getattr(self, "feature_names_in_", None)
        self.result_ = search(loss, X.shape[1], key, names=names, resume=resume, progress=False, **options)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Returns the formula's value for each row."""
        _validation.check_is_fitted(self)
        return self.result_.function(_validation.validate_data(self, self._by_name(X), reset=False))

    def _by_name(self, X: Any) -> Any:
        """Puts a frame that has the fitted columns in their order."""
        names, given = list(getattr(self, "feature_names_in_", ())), labels.column_names(X) or []
        return X[names] if len(given) == len(names) and names and set(given) == set(names) else X
