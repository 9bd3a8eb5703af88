"""How a network's output becomes a distribution over the action space."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from regrew import distributions, spaces
from regrew.core import checks
from regrew.core.types import Array

_ORDERED, _SHAPES = 7, 4  # the fewest choices that may lie on a scale, and the smooth functions of that scale


def outputs(space: spaces.Space) -> int:
    """Returns how many numbers a network gives for one observation."""
    if isinstance(space, spaces.Discrete):
        return space.n
    return int(space.sizes.sum()) if isinstance(space, spaces.MultiDiscrete) else math.prod(space.shape)


def choice_sizes(space: spaces.Space) -> tuple[int, ...]:
    """Returns the number of options of each choice that has logits of its own."""
    if isinstance(space, spaces.MultiDiscrete):
        return tuple(space.sizes.ravel().tolist())
    return (space.n,) if isinstance(space, spaces.Discrete) else ()


def smooth_shapes(sizes: tuple[int, ...]) -> np.ndarray:
    """Returns low polynomials of each long choice's index, as rows over all the choices end to end.

    Added to free outputs, they let neighbours learn from each other if the choices are ordered, and do nothing if not.
    """
    rows: list[np.ndarray] = [np.zeros((0, sum(sizes)))]
    for first, size in zip(np.cumsum((0, *sizes)).tolist(), sizes, strict=False):
        if size >= _ORDERED:
            shapes = np.polynomial.legendre.legvander(np.linspace(-1, 1, size), _SHAPES).T[1:]
            rows.append(np.pad(shapes * math.sqrt(size), [(0, 0), (first, sum(sizes) - first - size)]))
    return np.concatenate(rows)


def first_log_std(space: spaces.Space, std: Any) -> Any:
    """By default half the width of a bounded action, and 1 for any other."""
    if not isinstance(space, spaces.Box):
        if std is not None:
            raise ValueError(f"std is the spread of continuous actions; got it with {space}")
        return None
    if std is None:
        return np.log(space.scale)
    checks.positive("std", std)
    return jnp.broadcast_to(jnp.log(checks.floating(std)), space.shape)


def gaussian(space: spaces.Box, output: Any, log_std: Any, *, scaled: bool) -> Any:
    """Returns the distribution for a mean, or a mean and a log-spread. If `scaled`, the box spans −1 to 1."""
    if isinstance(output, tuple | list) and len(output) == 2:
        output, log_std = output[0], _fitted(space, output[1], "log-spreads").reshape(space.shape)
    mean, dims = checks.precise(_fitted(space, output, "means").reshape(space.shape)), len(space.shape)
    if scaled:
        mean = space.centre.astype(mean.dtype) + space.scale.astype(mean.dtype) * mean
    if not space.integer and np.isinf(space.low).all() and np.isinf(space.high).all():
        return distributions.Normal(mean, log_std, dims)
    kind = distributions.RoundedNormal if space.integer else distributions.ClippedNormal
    return kind(mean, log_std, *space.bounds(mean.dtype), dims)


def choices(space: spaces.Space, output: Any, mask: Array | None) -> Any:
    """Returns the distribution for logits."""
    logits = _fitted(space, output, "logits")
    if isinstance(space, spaces.MultiBinary):
        return distributions.Bits(logits.reshape(space.shape), len(space.shape))
    if mask is not None:
        logits = jnp.where(_fitted(space, mask, "mask entries"), logits, -jnp.inf)
    if isinstance(space, spaces.Discrete):
        return distributions.Categorical(logits, start=space.start or None)
    assert isinstance(space, spaces.MultiDiscrete)
    sizes, column = space.sizes[..., None], np.arange(space.sizes.max())
    index = np.cumsum(sizes).reshape(sizes.shape) - sizes + np.minimum(column, sizes - 1)
    start = np.broadcast_to(space.start, space.sizes.shape)  # or a batch of scalars would not line up with the choices
    return distributions.Categorical(logits[index], column < sizes, start, space.sizes.ndim)


def _fitted(space: spaces.Space, output: Any, name: str) -> Array:
    size = outputs(space)
    if not isinstance(output, jax.Array | np.ndarray) or output.size != size:
        raise ValueError(
            f"the actions {space} need {size} {name} for one observation; "
            f"the network's output has shape {jax.tree.map(jnp.shape, output)}"
        )
    return jnp.ravel(output)
