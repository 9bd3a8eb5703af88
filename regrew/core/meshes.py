"""Arrays that are sharded over a mesh of devices, and stay so through a call."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from regrew.core import checks
from regrew.core.types import Tree


def automatic(mesh: Any) -> Any:
    """Returns the mesh with automatic axes, which keep shardings out of the arrays' types."""
    return mesh.update(axis_types=(AxisType.Auto,) * len(mesh.axis_names))


def keeping_shardings(function: Callable[..., Tree], args: Tree) -> Callable[..., Tree]:
    """Returns `function`, with each result sharded as the argument that it resembles, if any is.

    A result resembles an argument of its shape; of several, the one whose path ends most like its own. So Adam's
    moments follow their parameters. Inside, XLA chooses the shardings, even on a mesh with explicit axes.
    """
    leaves = [(path, leaf.shape, found) for path, leaf in jax.tree.leaves_with_path(args) if (found := _sharding(leaf))]
    context = jax.sharding.get_abstract_mesh()
    mesh = next((mesh for mesh in (context, *(s.mesh.abstract_mesh for *_, s in leaves)) if mesh.explicit_axes), None)
    if context.manual_axes or (mesh is None and not any(any(sharding.spec) for *_, sharding in leaves)):
        return function

    def placed(path: Any, leaf: Any) -> Any:
        def shared_ending(candidate: Any) -> int:
            return [*(a == b for a, b in zip(path[::-1], candidate[0][::-1], strict=False)), False].index(False)

        alike = [candidate for candidate in leaves if candidate[1] == jax.numpy.shape(leaf)]
        sharding = max(alike, key=shared_ending)[2] if alike else None
        if mesh is not None:
            return jax.sharding.reshard(leaf, NamedSharding(mesh, sharding.spec if sharding else PartitionSpec()))
        return jax.lax.with_sharding_constraint(leaf, sharding) if sharding else leaf

    def wrapped(*args: Tree) -> Tree:
        with contextlib.nullcontext() if mesh is None else jax.sharding.use_abstract_mesh(automatic(mesh)):
            result = function(*(args if mesh is None else jax.sharding.reshard(args, PartitionSpec())))
        return jax.tree.map_with_path(placed, result)

    return wrapped


def _sharding(leaf: Any) -> NamedSharding | None:
    sharding = jax.typeof(leaf).sharding if checks.is_traced(leaf) else getattr(leaf, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) and not sharding.mesh.empty else None
