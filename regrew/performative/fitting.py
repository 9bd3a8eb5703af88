"""A shift fitted to past deployments, with a bootstrap interval for its risk and a test on a held-out deployment."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from regrew.core import checks, labels, programs
from regrew.core.arrays import named_shapes
from regrew.core.params import as_params, trained
from regrew.core.parts import static
from regrew.core.types import Array, Key, Params, Tree
from regrew.performative.shifts import Loss, location_scale
from regrew.problems.base import Wrapper
from regrew.problems.data import Rows, entries, with_entry

_SPARE_ROWS = 10  # beyond the coefficients, below which residuals say too little of the noise
_FALSE_ALARMS = 0.01


class Interval(NamedTuple):
    """The risk under a fitted shift, and the ends of its bootstrap interval."""

    mean: float
    low: float
    high: float


class Verdict(NamedTuple):
    """How a deployment that was not fitted compares with the forecast for it.

    Attributes:
        fits: The p-value is above 0.01.
        p_value: The chance, if the family is right, of as large a difference in the mean loss, or in the mean or the
            spread of any entry of the data.
        predicted: The mean loss that the fitted shift forecast.
        observed: The mean loss on the deployment's data.
    """

    fits: bool
    p_value: float
    predicted: float
    observed: float


class _Fit(NamedTuple):
    """x = basis @ location + exp(basis @ log_scale) · residual, where the basis is 1 and the standardized features."""

    location: np.ndarray
    log_scale: np.ndarray
    residuals: np.ndarray

    def at(self, basis: np.ndarray, rows: Any = slice(None)) -> np.ndarray:
        return basis @ self.location + np.exp(basis @ self.log_scale) * self.residuals[rows]


@dataclasses.dataclass(frozen=True, eq=False)
class _Record:
    """Past deployments, with their rows pooled in order."""

    loss: Loss
    basis: Callable[[Params], Array]
    column: Any
    scale: bool
    design: np.ndarray  # each deployment's basis
    sizes: np.ndarray
    rows: Tree
    names: list[Any]  # of the columns of any frames

    def shifted(self, rows: Tree) -> np.ndarray:
        """Returns the column that moves, as a matrix."""
        x = rows[self.column] if entries(rows) else rows
        return np.asarray(x, float).reshape(len(x), -1)

    def with_shifted(self, x: np.ndarray, index: Any = slice(None)) -> Tree:
        """Returns the rows at `index`, with `x` in place of the column that moves."""
        rows = jax.tree.map(lambda column: column[index], self.rows)
        x = x.reshape(np.shape(rows[self.column] if entries(rows) else rows)).astype(jnp.result_type(float))
        return with_entry(rows, self.column, x) if entries(rows) else x

    def fit(self, x: np.ndarray) -> _Fit:
        """Least squares of the deployments' means, and of the logarithms of their spreads, weighted by their rows."""
        weights = np.sqrt(self.sizes)[:, None]

        def means(values: np.ndarray) -> np.ndarray:
            return np.add.reduceat(values, np.cumsum(self.sizes) - self.sizes) / self.sizes[:, None]

        def regressed(targets: np.ndarray) -> np.ndarray:
            return np.linalg.lstsq(weights * self.design, weights * targets)[0]

        location = regressed(means(x))
        residuals, log_scale = x - self.repeated(self.design @ location), np.zeros_like(location)
        if self.scale:
            squares = means((x - self.repeated(means(x))) ** 2) * (self.sizes / (self.sizes - 1))[:, None]
            log_scale = regressed(np.log(np.where((squares > 0).all(0), squares, 1)) / 2)
            residuals /= np.exp(self.repeated(self.design @ log_scale))
        return _Fit(location, log_scale, residuals)

    def repeated(self, values: np.ndarray) -> np.ndarray:
        return np.repeat(values, self.sizes, 0)

    def forecasts(self, params: Params, random: np.random.Generator, resamples: int) -> Iterator[Tree]:
        """Yields the rows forecast at `params`: by the fit, and then by the fits to resamples of its residuals."""
        fit, size, basis = self.fit(self.shifted(self.rows)), self.sizes.sum(), np.asarray(self.basis(params), float)
        if (spare := size - len(basis)) < _SPARE_ROWS:
            raise ValueError(f"a bootstrap needs at least {len(basis) + _SPARE_ROWS} rows in all; got {size}")
        yield self.with_shifted(fit.at(basis))
        fit = fit._replace(residuals=fit.residuals * np.sqrt(size / spare))  # fitting shrank them
        for _ in range(checks.count("resamples", resamples, least=100)):
            index = random.integers(size, size=size)
            yield self.with_shifted(self.fit(fit.at(self.repeated(self.design), index)).at(basis), index)

    def mean_loss(self, params: Params, like: Tree) -> Callable[[Tree], float]:
        def losses(rows: Tree) -> Array:
            return jax.vmap(lambda row: checks.scalar("loss", self.loss(params, row)))(rows)

        compiled = programs.compiled(losses, like)
        return lambda rows: float(np.mean(np.asarray(compiled(rows)), dtype=float))


class FittedShift(Wrapper):
    """A `location_scale` problem that remembers the deployments that it was fitted to."""

    record: _Record = static()

    def interval(self, params: Params, key: Key, *, level: float = 0.95, resamples: int = 400) -> Interval:
        """Returns the risk at `params`, without G, and an interval for the error from having only these rows.

        It assumes that the family is right, and that rows are independent; `check` tests that.

        Args:
            params: Any model, deployed or not.
            key: For the resamples.
            level: The interval's coverage.
            resamples: How often the shift is fitted again.
        """
        checks.require("level", level, lambda x: (x > 0) & (x < 1), "between 0 and 1")
        forecasts = self.record.forecasts(params := as_params(params), _generator(key), resamples)
        mean_loss = self.record.mean_loss(params, forecast := next(forecasts))
        low, high = np.quantile(list(map(mean_loss, forecasts)), [(1 - level) / 2, (1 + level) / 2])
        return Interval(mean_loss(forecast), float(low), float(high))

    def check(self, params: Params, data: Any, key: Key, *, resamples: int = 400) -> Verdict:
        """Tests the fitted family on a deployment that it was not fitted to.

        Args:
            params: The model that was deployed.
            data: The rows that it drew.
            key: For the resamples.
            resamples: How often the shift is fitted again.
        """
        record, random, params = self.record, _generator(key), as_params(params)
        given = _read("data", data, record.rows, record.names)
        forecasts, size = record.forecasts(params, random, resamples), len(record.shifted(given))
        forecast, pooled = next(forecasts), record.sizes.sum()

        def imagined() -> Tree:
            index = random.integers(pooled, size=size)
            return jax.tree.map(lambda column: column[index], forecast)

        given = jax.tree.map(lambda column, like: column.astype(like.dtype), given, forecast)
        of_forecast, of_deployment = (_statistics(record.mean_loss(params, rows)) for rows in (forecast, given))
        predicted, observed = of_forecast(forecast), of_deployment(given)
        errors = np.array([of_deployment(imagined()) - of_forecast(rows) for rows in forecasts])
        units = np.maximum(errors.std(0), 1e-5 * np.abs(predicted) + np.finfo(float).tiny)  # not below rounding
        with np.errstate(over="ignore"):
            worst, found = np.abs(errors / units).max(1), np.abs((observed - predicted) / units).max()
        p_value = float((1 + (worst >= max(found, 1)).sum()) / (1 + len(worst))) if not found <= 1 else 1.0
        return Verdict(p_value > _FALSE_ALARMS, p_value, float(predicted[0]), float(observed[0]))


def fit_shift(
    loss: Loss,
    deployed: Sequence[Params],
    data: Sequence[Any],
    *,
    column: Any = 0,
    features: Callable[[Params], Tree] | None = None,
    scale: bool = False,
) -> FittedShift:
    """Fits how the data responds to the model, from past deployments: x = a + B·φ(θ) + a residual.

    The residuals are those of the pooled rows, so they may have any distribution, and each keeps the rest of its row.

    Args:
        loss: `(params, row) -> scalar`.
        deployed: The models that were deployed. They must vary in every direction of φ.
        data: The rows that each one drew, in any number: an array, a frame, or a tuple or dict of columns.
        column: Where the part that moves is in a row, unless that is one array.
        features: φ, `(params) -> any pytree`, written in JAX. By default all the parameters.
        scale: Whether the residual is also multiplied by exp(c + D·φ(θ)), entry by entry.

    Returns:
        A problem like `location_scale`'s. `.interval(params, key)` gives its risk with a bootstrap interval, and
        `.check(params, data, key)` tests it on a new deployment.

    >>> import jax, regrew as rg
    >>> loss = lambda price, demand: price**2 / 2 - price * demand
    >>> shift = rg.performative.fit_shift(loss, [0.0, 4.0], [[0.5, 1.5], [1.5, 2.5]])
    >>> round(float(rg.performative.risk(shift, None, 2.0, jax.random.key(0), 4).mean), 3)
    -1.0
    """
    if not all(isinstance(given, Sequence | np.ndarray | jax.Array) for given in (deployed, data)):
        raise TypeError("deployed and data must be lists, with an entry for each deployment")
    if len(deployed) != len(data) or len(data) < 2:
        raise ValueError(
            f"deployed and data must list the same 2 or more deployments; got {len(deployed)} and {len(data)}"
        )

    def vector(params: Params) -> Array:
        leaves = jax.tree.leaves(as_params(trained(params) if features is None else features(params)))
        return jnp.concatenate([checks.precise(leaf).ravel() for leaf in leaves])

    models = list(map(as_params, deployed))
    if any(named_shapes(model) != named_shapes(models[0]) for model in models):
        raise ValueError("every deployed model must have the same shape")
    points = np.array(list(map(vector, models)), float)
    checks.require("every deployed model", np.abs(points).max(), np.isfinite, "finite")
    centre, spread = points.mean(0), np.where(np.ptp(points, axis=0) > 0, points.std(0), 1)
    design = np.c_[np.ones(len(points)), (points - centre) / spread]
    if (rank := np.linalg.matrix_rank(design, rtol=1e-5)) < design.shape[1]:
        raise ValueError(
            f"the {len(points)} deployed models vary in only {rank - 1} of {len(centre)} directions, so the shift "
            "along the others is unknown. Deploy more, with random changes, or give features= that the data responds to"
        )

    def basis(params: Params) -> Array:
        return jnp.append(1, (vector(params) - centre) / spread)

    names, first = _names(data[0]), _read("data[0]", data[0])
    if entries(first):
        checks.one_of("column", column, list(entries(first)))
    tables = [_read(f"data[{number}]", rows, first, names) for number, rows in enumerate(data)]
    sizes = np.array([len(jax.tree.leaves(table)[0]) for table in tables])
    if scale and sizes.min() < 2:
        raise ValueError(f"scale=True needs at least 2 rows of each deployment; data[{sizes.argmin()}] has 1")
    rows = jax.tree.map(lambda *columns: np.concatenate(columns), *tables)
    record = _Record(loss, basis, column, scale, design, sizes, rows, names)
    fit, shape = record.fit(record.shifted(rows)), np.shape(rows[column] if entries(rows) else rows)[1:]
    problem = location_scale(
        loss,
        record.with_shifted(fit.residuals),
        lambda params: (basis(params) @ fit.location).reshape(shape),
        (lambda params: jnp.exp(basis(params) @ fit.log_scale).reshape(shape)) if scale else None,
        column=column,
    )
    return FittedShift(problem, record)


def _names(data: Any) -> list[Any]:
    """A frame inside a tuple or dict is read as a matrix, so the order of its columns matters."""
    return [names for part in entries(data).values() if (names := labels.column_names(part))]


def _read(name: str, data: Any, like: Tree = None, names: Any = None) -> Tree:
    """Returns a deployment's rows as NumPy arrays, with the columns of those in `like`."""
    rows = jax.device_get(Rows.of(data, name).columns)
    rows = tuple(rows) if isinstance(rows, list) else rows
    mine, theirs = (jax.tree.map(lambda column: column.shape[1:], table) for table in (rows, like))
    if like is not None and (mine != theirs or _names(data) != names):
        raise ValueError(f"{name} must have the first deployment's columns, in their order: {names or theirs}")
    return rows


def _statistics(mean_loss: Callable[[Tree], float]) -> Callable[[Tree], np.ndarray]:
    def statistics(rows: Tree) -> np.ndarray:
        table = np.column_stack([column.reshape(len(column), -1) for column in jax.tree.leaves(rows)]).astype(float)
        return np.r_[mean_loss(rows), table.mean(0), table.std(0)]

    return statistics


def _generator(key: Key) -> np.random.Generator:
    return np.random.default_rng(np.asarray(jax.random.key_data(checks.key(key))))
