"""A problem whose batches are split over devices."""

from collections.abc import Callable
from typing import Any, Self

import jax
from jax.sharding import AxisType, Mesh, PartitionSpec

from regrew.core.reports import Report
from regrew.core.types import Array, Key, Params, Tree
from regrew.problems import base
from regrew.problems.lanes import Lanes
from regrew.problems.surrogate import Terms, Weighting


class Split:
    """A first axis split over every device of a mesh."""

    def __init__(self, mesh: Mesh) -> None:
        if not isinstance(mesh, Mesh):
            raise TypeError(
                f'mesh must be a Mesh, such as jax.make_mesh((jax.device_count(),), ("batch",)); got {mesh!r}'
            )
        self.axes = tuple(mesh.axis_names)
        # Automatic axes keep the split out of the arrays' types, so the estimators need not know of it.
        self.mesh = Mesh(mesh.devices, self.axes, axis_types=(AxisType.Auto,) * len(self.axes))
        self.lanes, self.whole = PartitionSpec(self.axes), PartitionSpec()

    def map(self, function: Callable[..., Tree], inputs: Any, outputs: Any) -> Callable[..., Tree]:
        # Unchecked, the gradient is summed once, at the boundary, and never inside a loop whose length
        # differs between devices.
        return jax.shard_map(function, mesh=self.mesh, in_specs=inputs, out_specs=outputs, check_vma=False)

    def layout(self, memory: Tree) -> Tree:
        def per_lane(node: Any) -> bool:
            return isinstance(node, base.PerLane)

        return jax.tree.map(lambda node: self.lanes if per_lane(node) else self.whole, memory, is_leaf=per_lane)


class Sharded(base.BaseProblem):
    """Runs each of a problem's methods under `shard_map`. A batch's arrays gain a first axis of devices."""

    def __init__(self, problem: base.BaseProblem, mesh: Mesh) -> None:
        self.problem, self.split = problem, Split(mesh)
        self.has_score_term, self.differentiable = problem.has_score_term, problem.differentiable
        if not problem.shardable:
            raise ValueError("a Gymnasium environment keeps its state outside JAX, so rg.shard cannot split it")

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "problem"), name)

    def rebuilt(self, change: Callable[[Any], base.BaseProblem]) -> Self:
        return type(self)(self.problem.rebuilt(change), self.split.mesh)

    def replace(self, **attributes: Any) -> Self:
        return self.rebuilt(lambda problem: problem.replace(**attributes))

    def lanes(self, size: int) -> Lanes:
        return Lanes(self.problem.lanes(size).size, self.split.mesh.size, self.split.axes)

    def start(self, params: Params, lanes: Lanes) -> Tree:
        layout = self.split.layout(jax.eval_shape(lambda: self.problem.start(params, Lanes(lanes.local))))
        return self.split.map(lambda params: self.problem.start(params, lanes), self.split.whole, layout)(params)

    def draw(self, params: Params, memory: Tree, key: Key, lanes: Lanes) -> tuple[Any, Tree, Report]:
        def draw(params: Params, memory: Tree, key: Key) -> tuple[Any, Tree, Report]:
            batch, memory, report = self.problem.draw(params, memory, key, lanes)
            return _stacked(batch), memory, report

        split, layout = self.split, self.split.layout(memory)
        return split.map(draw, (split.whole, layout, split.whole), (split.lanes, layout, split.whole))(
            params, memory, key
        )

    def surrogate(self, params: Params, batch: Any, weighting: Weighting) -> Terms:
        def surrogate(params: Params, batch: Any) -> Terms:
            return self.problem.surrogate(params, _own(batch), weighting)

        return self.split.map(surrogate, (self.split.whole, self.split.lanes), self.split.lanes)(params, batch)

    def minibatch(self, batch: Any, index: Array, parts: int) -> Any:
        def minibatch(batch: Any, index: Array) -> Any:
            return _stacked(self.problem.minibatch(_own(batch), index, parts))

        return self.split.map(minibatch, (self.split.lanes, self.split.whole), self.split.lanes)(batch, index)

    def samples(self, params: Params, key: Key, lanes: Lanes) -> base.Samples:
        draw = self.split.map(
            lambda params, key: self.problem.samples(params, key, lanes), self.split.whole, self.split.lanes
        )
        return jax.tree.map(lambda leaf: leaf[: lanes.size], draw(params, key))


def _stacked(batch: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[None], batch)


def _own(batch: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[0], batch)


def shard(problem: base.BaseProblem, mesh: Mesh) -> Sharded:
    """Returns the same problem with its batches split over every device of `mesh`.

    For one key the samples are those of one device, whether or not the batch divides evenly. Parameters and
    data are replicated, and the devices exchange only sums (and the rewards, for an estimator's `top`).
    """
    base.checked(problem, "size", 1)
    return Sharded(unsharded(problem), mesh)


def unsharded(problem: base.BaseProblem) -> base.BaseProblem:
    return problem.problem if isinstance(problem, Sharded) else problem
