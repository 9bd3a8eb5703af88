"""How a network is shown an observation."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from regrew import spaces
from regrew.core import checks, labels, reading
from regrew.core.arrays import named
from regrew.core.params import is_number_list
from regrew.core.types import Array, Tree
from regrew.episodes.moments import Moments
from regrew.problems.lanes import Lanes

LARGE_IMAGE, SMALL_IMAGE = 16, 5  # the least height and width
_GREY_IMAGE = 32  # likewise, for an array with no axis of channels


@dataclasses.dataclass(frozen=True, eq=False)
class View:
    """What a network sees.

    Attributes:
        example: The shapes of one observation.
        states: The space of observations that are state numbers, which it sees one-hot; or None.
        hidden: The entries of a dict that it never sees.
        arranged: Whether every image comes as (height, width, channels), small ones included.
    """

    example: Tree
    states: spaces.Discrete | None
    hidden: tuple[str, ...] = ()
    arranged: bool = False

    @property
    def has_images(self) -> bool:
        return any(self._is_image(leaf.shape) for leaf in jax.tree.leaves(jax.eval_shape(self.encode, self.example)))

    def blank(self) -> Tree:
        return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), self.example)

    def whole(self, states: spaces.Discrete | None) -> View:
        """Returns the view that hides nothing."""
        return dataclasses.replace(self, states=states, hidden=())

    def visible(self, observation: Tree) -> Tree:
        if not self.hidden:
            return observation
        return {name: part for name, part in observation.items() if name not in self.hidden}

    def encode(self, observation: Tree) -> Tree:
        """Returns what the network sees of one observation. A state number becomes one-hot, unless it is so already."""
        if self.states is not None and not jnp.ndim(observation):
            return jax.nn.one_hot(observation - self.states.start, self.states.n)
        return jax.tree.map(channels_last, self.visible(observation)) if self.arranged else self.visible(observation)

    def read(self, obs: Any) -> Tree:
        """Returns the visible part of a user's observation, or of a batch of them, as arrays."""
        example = self.visible(self.example)
        if isinstance(example, dict) and (names := labels.entry_names(obs)) is not None:
            labels.require_unique("obs", names)
            obs = {name: obs[name] for name in names if name in example}
        given, shapes = (named({"obs": tree}, is_number_list) for tree in (obs, example))
        if not given.keys() >= shapes.keys():
            raise ValueError(f"obs must have the shapes {jax.tree.map(np.shape, shapes)}; got the parts {list(given)}")
        parts = {name: given[name] for name in shapes}
        for name, part in parts.items():
            if shapes[name].ndim:  # the environment's own entries have no names to match
                labels.require_unlabelled(name, part, -1)
            if labels.is_pandas(part) and part.ndim <= shapes[name].ndim:  # one observation, with no rows to match
                parts[name] = checks.real(name, part)
        parts = labels.aligned(parts)
        parts = {name: reading.numbers(name, part) if labels.is_pandas(part) else part for name, part in parts.items()}
        return jax.tree.structure(example).unflatten(checks.array(name, part) for name, part in parts.items())

    def first_statistics(self) -> Tree:
        """Returns a mean and a variance for each entry, or for each channel of an image."""

        def start(leaf: Array) -> dict[str, Array]:
            return Moments.start(leaf.shape[-1:] if self._is_image(leaf.shape) else leaf.shape)._asdict()

        return jax.tree.map(start, jax.eval_shape(self.encode, self.example))

    def standard(self, statistics: Tree, observation: Tree) -> Tree:
        return jax.tree.map(lambda leaf, kept: Moments(**kept).standard(leaf), self.encode(observation), statistics)

    def updated(self, statistics: Tree, observations: Tree, weights: Array, lanes: Lanes, recency: int) -> Tree:
        """Returns the statistics after seeing (time, lanes) observations. See `Moments.updated`."""

        def updated(leaf: Array, kept: dict[str, Array]) -> dict[str, Array]:
            if not self._is_image(leaf.shape[2:]):
                return Moments(**kept).updated(leaf.astype(float), weights, lanes, recency=recency)._asdict()
            gap = max(min(leaf.shape[2:4]) // LARGE_IMAGE, 1) if self.arranged else 4  # between the pixels that count
            values = leaf[:, :, ::gap, ::gap].astype(float)
            values = jnp.moveaxis(values.reshape(*leaf.shape[:2], -1, leaf.shape[-1]), 2, 0)
            spread = jnp.tile(weights, (len(values), 1)) / len(values)
            return Moments(**kept).updated(jax.lax.collapse(values, 0, 2), spread, lanes, recency=recency)._asdict()

        return jax.tree.map(updated, jax.vmap(jax.vmap(self.encode))(observations), statistics)

    def _is_image(self, shape: tuple[int, ...]) -> bool:
        return is_image(shape, SMALL_IMAGE if self.arranged else LARGE_IMAGE)


def privileged_names(example: Tree, names: Any) -> tuple[str, ...]:
    """Returns the entries to hide from a policy: those given, or by default those named "privileged..."."""
    entries = list(example) if isinstance(example, dict) else []
    if names is None:
        return tuple(name for name in entries if str(name).startswith("privileged"))
    names = (names,) if isinstance(names, str) else tuple(names)
    if missing := [name for name in names if name not in entries]:
        raise ValueError(f"privileged names entries of a dict observation; it has {entries}, and not {missing}")
    return names


def is_image(shape: tuple[int, ...], least: int) -> bool:
    return len(shape) == 3 and min(shape[:2]) >= least


def channels_last(leaf: Array) -> Array:
    """Returns an image, or a stack of frames, as (height, width, channels). Anything else stays as it is."""
    if leaf.ndim == 2 and min(leaf.shape) >= _GREY_IMAGE:
        return leaf[..., None]
    if leaf.ndim == 4 and is_image(leaf.shape[1:], SMALL_IMAGE):
        return jnp.moveaxis(leaf, 0, 2).reshape(*leaf.shape[1:3], -1)
    if leaf.ndim == 3 and min(leaf.shape[1:]) >= SMALL_IMAGE and leaf.shape[0] != leaf.shape[1]:
        first = leaf.shape[1] == leaf.shape[2] or leaf.shape[0] < min(leaf.shape[1:])
        return jnp.moveaxis(leaf, 0, 2) if first else leaf
    return leaf


def flat(observation: Tree) -> Array:
    """Returns one observation as a floating vector."""
    return jnp.concatenate([jnp.ravel(leaf).astype(float) for leaf in jax.tree.leaves(observation)])
