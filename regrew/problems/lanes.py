"""The samples of one batch, on one device or split over several."""

import dataclasses

import jax
import jax.numpy as jnp

from regrew.core.control import select
from regrew.core.types import Array, Key, Tree


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Lanes:
    """A batch of `size` samples. A sample's randomness follows from its index alone, whatever the split.

    Split over `devices` along the mesh axes `axis`, each device holds `local` lanes, and the spare ones
    repeat the last sample and count for nothing.
    """

    size: int
    devices: int = 1
    axis: tuple[str, ...] | None = None

    @property
    def local(self) -> int:
        return -(-self.size // self.devices)

    @property
    def padded(self) -> bool:
        return self.local * self.devices != self.size

    def _position(self) -> Array:
        return jnp.arange(self.local) + (0 if self.axis is None else self.local * jax.lax.axis_index(self.axis))

    def index(self) -> Array:
        return jnp.minimum(self._position(), self.size - 1) if self.padded else self._position()

    def real(self) -> Array:
        return self._position() < self.size

    def keys(self, key: Key) -> Key:
        return jax.vmap(jax.random.fold_in, (None, 0))(key, self.index())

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
        return self.sum(values) / self.size

    def shares(self, values: Array) -> Array:
        """Returns each lane's part of the mean."""
        return self.masked(values) / self.size
