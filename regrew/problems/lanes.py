"""The samples of one batch, on one device or split over several."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp

from regrew.core.control import select
from regrew.core.parts import Part, static
from regrew.core.types import Array, Key, Tree


class Lanes(Part):
    """The places of a batch of `size` samples. A sample's randomness follows from its index, whatever the split.

    Split over `devices` along the mesh axes `axis`, each device holds `local` lanes, and the spare ones repeat a
    sample and count for nothing. A minibatch holds the samples whose index is `part` modulo `parts`.

    A lane is one such place: it holds one sample, or one copy of an environment.

    Args:
        size: The samples of the whole batch.
        devices: How many devices share them.
        axis: The names of the mesh's axes, or None.
        parts: The number of minibatches.
        part: Which of them this is, or None.

    >>> import jax, jax.numpy as jnp, regrew as rg
    >>> lanes = rg.extend.Lanes(4)
    >>> lanes.keys(jax.random.key(0)).shape, float(lanes.mean(jnp.arange(4.0)))
    ((4,), 1.5)
    """

    size: int = static()
    devices: int = static(default=1)
    axis: tuple[str, ...] | None = static(default=None)
    parts: int = static(default=1)
    part: Array | None = None

    @property
    def local(self) -> int:
        return -(-self.size // (self.devices * self.parts))

    @property
    def padded(self) -> bool:
        return self.local * self.devices * self.parts != self.size

    def index(self) -> Array:
        """Returns each lane's sample number."""
        position = self._first() + self._rows()
        return jnp.minimum(position, self.size - 1) if self.padded else position

    def real(self) -> Array:
        """Says which lanes are not spare."""
        return (self._rows() < -(-self.size // self.devices)) & (self._first() + self._rows() < self.size)

    def keys(self, key: Key) -> Key:
        """Returns each lane's own key."""
        return jax.vmap(jax.random.fold_in, (None, 0))(key, self.index())

    def sliced(self, part: Array, parts: int) -> Lanes:
        if parts > self.size:
            raise ValueError(f"minibatches must be at most the batch's size, {self.size}; got {parts}")
        return dataclasses.replace(self, parts=parts, part=jnp.asarray(part))

    def take(self, values: Array, axis: int = 0) -> Array:
        """Picks this minibatch's lanes from an array of the whole batch's."""
        return jnp.take(values, self._rows(), axis, mode="clip")

    def masked(self, values: Array) -> Array:
        """Zeroes the spare lanes of `values`, whose first axis is the lanes."""
        return select(self.real(), values, jnp.zeros_like(values)) if self.padded else values

    def combine(self, partial: Tree) -> Tree:
        """Adds up what each device holds."""
        return partial if self.axis is None else jax.lax.psum(partial, self.axis)

    def gathered(self, values: Array) -> Array:
        """Returns every sample's value, on each device."""
        return values if self.axis is None else jax.lax.all_gather(values, self.axis, tiled=True)[: self.size]

    def sum(self, values: Array) -> Array:
        return self.combine(self.masked(values).sum(0))

    def mean(self, values: Array) -> Array:
        return self.sum(values) / (self.size / self.parts)

    def shares(self, values: Array) -> Array:
        """Returns each lane's part of the mean."""
        return self.masked(values) / (self.size / self.parts)

    def _first(self) -> Array | int:
        return 0 if self.axis is None else -(-self.size // self.devices) * jax.lax.axis_index(self.axis)

    def _rows(self) -> Array:
        rows = jnp.arange(self.local)
        return rows if self.part is None else (self.part - self._first()) % self.parts + self.parts * rows
