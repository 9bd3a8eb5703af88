"""A problem whose batches are split over devices."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh, PartitionSpec

from regrew.core import meshes
from regrew.core.control import zeros_of
from regrew.core.parts import static
from regrew.core.reports import Report
from regrew.core.types import Array, Key, Params, Tree
from regrew.problems import base
from regrew.problems.lanes import Lanes
from regrew.problems.surrogate import Terms, Weighting

SPLIT, WHOLE = True, False  # whether an argument's or a result's first axis is split over the devices


def over_devices(mesh: Mesh, function: Callable[..., Tree], inputs: Tree, outputs: Tree) -> Callable[..., Tree]:
    """Runs `function` on every device of `mesh`. `inputs` and `outputs` are trees of SPLIT and WHOLE."""
    if not isinstance(mesh, Mesh):
        raise TypeError(f'mesh must be a Mesh, such as jax.make_mesh((jax.device_count(),), ("batch",)); got {mesh!r}')
    ins, outs = jax.tree.map(lambda split: PartitionSpec(*[mesh.axis_names] * split), (inputs, outputs))
    # Unchecked, the gradient is summed once, at the boundary, and never inside a loop whose length
    # differs between devices.
    return jax.shard_map(function, mesh=meshes.automatic(mesh), in_specs=ins, out_specs=outs, check_vma=False)


class Sharded(base.Wrapper):
    """Runs each of a problem's methods under `shard_map`. A batch's arrays gain a first axis of devices."""

    mesh: Mesh = static()
    stays_outside = True

    @property
    def traits(self) -> base.Traits:
        return dataclasses.replace(self.problem.traits, sharded=True)

    def lanes(self, size: int) -> Lanes:
        return Lanes(self.problem.lanes(size).size, self.mesh.size, tuple(self.mesh.axis_names))

    def start(self, params: Params, lanes: Lanes) -> Tree:
        layout = _layout(zeros_of(self.problem.start, params, Lanes(lanes.local)))
        return over_devices(self.mesh, lambda params: self.problem.start(params, lanes), WHOLE, layout)(params)

    def draw(self, params: Params, memory: Tree, key: Key, lanes: Lanes) -> tuple[Any, Tree, Report]:
        def draw(params: Params, memory: Tree, key: Key) -> tuple[Any, Tree, Report]:
            batch, memory, report = self.problem.draw(params, memory, key, lanes)
            return _stacked(batch), memory, report

        layout = _layout(memory)
        return over_devices(self.mesh, draw, (WHOLE, layout, WHOLE), (SPLIT, layout, WHOLE))(params, memory, key)

    def surrogate(self, params: Params, batch: Any, weighting: Weighting) -> Terms:
        def surrogate(params: Params, batch: Any) -> Terms:
            return self.problem.surrogate(params, _own(batch), weighting)

        return over_devices(self.mesh, surrogate, (WHOLE, SPLIT), SPLIT)(params, batch)

    def slice(self, batch: Any, index: Array, parts: int) -> Any:
        def minibatch(batch: Any, index: Array) -> Any:
            return _stacked(self.problem.slice(_own(batch), index, parts))

        return over_devices(self.mesh, minibatch, (SPLIT, WHOLE), SPLIT)(batch, index)

    def samples(self, params: Params, key: Key, lanes: Lanes) -> base.Samples:
        draw = over_devices(self.mesh, lambda params, key: self.problem.samples(params, key, lanes), WHOLE, SPLIT)
        return jax.tree.map(lambda leaf: leaf[: lanes.size], draw(params, key))


def _layout(memory: Tree) -> Tree:
    def per_lane(node: Any) -> bool:
        return isinstance(node, base.PerLane)

    return jax.tree.map(per_lane, memory, is_leaf=per_lane)


def _stacked(batch: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[None], batch)


def _own(batch: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[0], batch)


def shard(problem: base.BaseProblem, mesh: Mesh) -> Sharded:
    """Returns the same problem with its batches split over every device of `mesh`.

    For one key the samples are those of one device, whether or not the batch divides evenly. Each device sees all
    the parameters and data, and the devices exchange only sums (and the outcomes, to find a quantile).

    Args:
        problem: Any problem.
        mesh: A `jax.sharding.Mesh`.

    Returns:
        A problem.

    >>> import jax, regrew as rg
    >>> mesh = jax.sharding.Mesh(jax.devices(), ["batch"])
    >>> method = rg.auto(rg.shard(rg.episodes("CartPole-v1"), mesh))
    """
    if base.traits_of(problem).sharded:
        raise ValueError("this problem is sharded already; shard its .problem to use another mesh")
    if not problem.traits.shardable:
        raise ValueError("a Gymnasium environment keeps its state outside JAX, so rg.shard cannot split it")
    over_devices(mesh, id, WHOLE, WHOLE)  # checks the mesh now
    return Sharded(problem, mesh)
