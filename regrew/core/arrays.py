"""Arrays as data: their size, their contents on the host, and copies that nothing else can change."""

import hashlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from regrew.core.types import Tree


def bytes_of(tree: Tree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree) if hasattr(leaf, "dtype"))


def is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def named(tree: Tree, is_leaf: Callable[[Any], bool] | None = None) -> dict[str, Any]:
    """Returns the leaves by their paths, such as "layers/0/kernel". The key 0 and the key "0" have one name."""
    return {
        "/".join(jax.tree_util.keystr((part,), simple=True).replace("/", "\\/") for part in path): leaf
        for path, leaf in jax.tree.leaves_with_path(tree, is_leaf)
    }


def named_shapes(tree: Tree) -> dict[str, tuple[int, ...]]:
    """For comparing trees, whose own `==` may not work: a simulator's state can hold arrays that are not leaves."""
    return {name: np.shape(leaf) for name, leaf in named(tree).items()}


def on_host(leaf: Any) -> np.ndarray:
    """Returns the whole of an array, or a key's words. Every process must ask for one that is split among them."""
    leaf = jax.random.key_data(leaf) if is_key(leaf) else leaf
    whole = not isinstance(leaf, jax.Array) or leaf.is_fully_addressable or leaf.is_fully_replicated
    return np.asarray(leaf if whole else multihost_utils.process_allgather(leaf, tiled=True))


def digest(*arrays: Any) -> str:
    """Returns the SHA-256 of the arrays' shapes, dtypes and contents."""
    total = hashlib.sha256()
    for array in map(on_host, arrays):
        total.update(f"{array.shape}{array.dtype}".encode())
        total.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return total.hexdigest()


def frozen(tree: Tree) -> Tree:
    """Returns JAX arrays, for which NumPy's are copied. Keep these in place of what a trace read.

    JAX may share a NumPy array's memory, and it reuses its conversion of a 64-bit one for as long as that lives.
    """

    def copied(leaf: Any) -> Any:
        return np.array(leaf, jax.dtypes.canonicalize_dtype(leaf.dtype)) if isinstance(leaf, np.ndarray) else leaf

    return jax.device_put(jax.tree.map(copied, tree))
