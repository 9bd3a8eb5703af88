"""Scores written in plain Python."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from regrew.core import labels, reading
from regrew.core.host import call, pure
from regrew.core.types import Array, Tree


@dataclasses.dataclass(frozen=True, eq=False)
class HostScore:
    function: Callable[..., Any]

    def __call__(self, *args: Tree) -> Any:
        return self.function(*args)

    def of_batch(self, args: tuple[Tree, ...], real: Array | None) -> Array:
        """Scores a batch from inside compiled code, all but the samples that are not `real`."""
        shape = jax.ShapeDtypeStruct((len(jax.tree.leaves(args)[0]),), jax.dtypes.canonicalize_dtype(float))
        return _called(self._finite_scores, shape, args, real)

    def in_two_parts(self, args: tuple[Tree, ...], real: Array | None, dtype: Any) -> Array:
        """Returns each score, which may be NaN or infinite, beside the digits that float32 loses of it.

        Those are NaN only if the function raised.
        """
        return _called(self._two_parts, jax.ShapeDtypeStruct((len(jax.tree.leaves(args)[0]), 2), dtype), args, real)

    def _finite_scores(self, args: tuple[Tree, ...], real: np.ndarray) -> np.ndarray:
        scores = self._scores(args, real)
        if not (finite := np.isfinite(scores[real])).all():
            raise ValueError(f"score returned {scores[real][finite.argmin()]} for row {finite.argmin()} of the batch")
        return scores

    def _two_parts(self, args: tuple[Tree, ...], real: np.ndarray) -> np.ndarray:
        scores = self._scores(args, real)
        with np.errstate(all="ignore"):
            rounded = scores.astype(np.float32)
            rounded = np.where(np.isfinite(rounded), rounded, scores)
            return np.stack([rounded, np.nan_to_num(scores - rounded)], -1)

    def _scores(self, args: tuple[Tree, ...], real: np.ndarray) -> np.ndarray:
        """Under vmap the members' batches come together, with more leading axes."""
        scores = np.zeros(real.shape)
        if real.any():
            rows = (lambda leaf: leaf.reshape(real.size, *leaf.shape[real.ndim :])) if real.all() else itemgetter(real)
            scores[real] = self._checked(jax.tree.map(rows, args), real.sum())
        return scores

    def _checked(self, args: tuple[Tree, ...], size: int) -> np.ndarray:
        scores = reading.numbers("the result of score", _in_batch_order(self.function(*args), args)).astype(float)
        if scores.shape not in ((size,), (size, 1)):
            raise ValueError(f"score must return one number for each of {size} samples; got shape {scores.shape}")
        return scores.reshape(size)


def _called(function: Callable[..., np.ndarray], shape: Any, args: tuple[Tree, ...], real: Array | None) -> Array:
    real = jnp.ones(shape.shape[0], bool) if real is None else real
    return call(pure, function, shape, jax.lax.stop_gradient(args), real)


def _in_batch_order(scores: Any, args: tuple[Tree, ...]) -> Any:
    """A series is labelled by its samples' places in the batch, or, as `table.loc[x]` is, by the samples themselves."""
    if not labels.is_pandas(scores):
        return scores
    remedy = "Put the scores in the order of the batch, and return .to_numpy()"
    scores = scores.iloc[:, 0] if scores.shape[1:] == (1,) else scores
    if not any(np.array_equal(scores.index, leaf) for leaf in jax.tree.leaves(args)):
        return labels.by_number("the result of score", scores, remedy)
    if labels.is_numbering(scores.index) and not scores.index.is_monotonic_increasing:
        raise ValueError(f"the labels that score returned could be the samples or their places in the batch. {remedy}")
    return scores


def host(fn: Callable[..., Any]) -> HostScore:
    """Marks a score as plain Python: it may use NumPy, a subprocess or another framework.

    It is called once for each batch, with all the samples as NumPy arrays (in a conditional problem, with
    their rows too), and returns one number for each. No sample is scored twice, but for a black box's best point.
    A pandas series is matched by its labels, which are the samples' places in the batch.

    Args:
        fn: `(samples) -> scores`, or `(samples, rows) -> scores`.

    Returns:
        What to pass as a `score` or a `cost`.

    >>> import jax, regrew as rg
    >>> problem = rg.Problem(
    ...     lambda logits, key: rg.distributions.Bits(logits).sample(key),
    ...     lambda logits, x: rg.distributions.Bits(logits).log_prob(x),
    ...     score=rg.host(lambda batch: [sum(bits) for bits in batch]),
    ... )
    >>> float(rg.evaluate(problem, [20.0, 20.0, -20.0], jax.random.key(0), 8).mean)
    2.0
    """
    if not callable(fn):
        raise TypeError(f"rg.host takes a function; got {fn!r}")
    return HostScore(fn)
