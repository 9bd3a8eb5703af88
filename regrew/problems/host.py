"""Scores written in plain Python."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from regrew.core.host import call, pure
from regrew.core.types import Array, Tree


@dataclasses.dataclass(frozen=True)
class HostScore:
    function: Callable[..., Any]

    def __call__(self, *args: Tree) -> Any:
        return self.function(*args)

    def of_batch(self, args: tuple[Tree, ...], real: Array | None) -> Array:
        """Scores a batch from inside compiled code, all but the samples that are not `real`."""
        first = jax.tree.leaves(args)[0]
        sample_dims, dtype = first.ndim - 1, jax.dtypes.canonicalize_dtype(float)

        def shape(args: tuple[Tree, ...], _real: Any) -> jax.ShapeDtypeStruct:
            """Under vmap the members' batches come together, with more leading axes."""
            first = jax.tree.leaves(args)[0]
            return jax.ShapeDtypeStruct(first.shape[: first.ndim - sample_dims], dtype)

        def score(args: tuple[Tree, ...], real: np.ndarray | None) -> np.ndarray:
            scores = np.zeros(shape(args, real).shape, dtype)
            if real is None:
                args = jax.tree.map(lambda leaf: leaf.reshape(scores.size, *leaf.shape[scores.ndim :]), args)
                scores.flat[:] = self._checked(args, scores.size)
            elif real.any():
                scores[real] = self._checked(jax.tree.map(lambda leaf: leaf[real], args), real.sum())
            return scores

        return call(pure, score, shape, jax.lax.stop_gradient(args), real)

    def _checked(self, args: tuple[Tree, ...], size: int) -> np.ndarray:
        scores = np.asarray(self.function(*args), float)
        if scores.shape not in ((size,), (size, 1)):
            raise ValueError(f"score must return one number for each of {size} samples; got shape {scores.shape}")
        if not (finite := np.isfinite(scores)).all():
            raise ValueError(f"score returned {scores.flat[finite.argmin()]} for row {finite.argmin()} of the batch")
        return scores.reshape(size)


def host(fn: Callable[..., Any]) -> HostScore:
    """Marks a score as plain Python: it may use NumPy, a subprocess or another framework.

    It is called once for each batch, with all the samples as NumPy arrays (in a conditional problem, with
    their rows too), and returns one number for each. No sample is scored twice.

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
