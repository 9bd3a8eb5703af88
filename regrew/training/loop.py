"""The compiled part of `train`: one step with its monitor, stopping rule and output, and two ways to repeat it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from regrew.core import checks, devices, keys
from regrew.core.arrays import bytes_of
from regrew.core.closures import Closure, hoist
from regrew.core.control import Stage, any_across_vmap, kept, select
from regrew.core.params import statistics_of, with_statistics
from regrew.core.reports import Count, Report, Status, find, replaced
from regrew.core.types import Array, Key, Method, Metrics, Params
from regrew.training.budget import short_of
from regrew.training.run import Output, Position, Run
from regrew.training.step import reported_step, solution

LARGE_BYTES = 2**24
_CHUNK_BYTES = 2**18  # of history
_BLOCK = 64  # steps between exit tests on an accelerator


class _Loop(NamedTuple):
    taken: Array
    position: Position
    rows: Any


@dataclasses.dataclass(frozen=True)
class Recipe:
    """What happens at each step."""

    method: Method
    until: Callable[[Metrics], Any] | None = None
    monitor: Callable[[Params, Key], Metrics] | None = None
    every: int = 1
    output: str = "last"

    def advance(self, position: Position, key: Key) -> tuple[Position, Report]:
        """Takes a step, whatever comes of it. The position's status says whether it may be kept."""
        params, state, report = reported_step(self.method, position.params, position.state, key)
        steps, point, status = position.steps + 1, solution(params, state), jnp.asarray(report.status)
        score = None
        if self.monitor is not None:
            values, score = self._monitored(point, key, steps, report)
            report = report.with_metrics(**values)
        if self.until is not None:
            met = self.until(report.flat())
            status = jnp.maximum(status, checks.scalar("until", met).astype(bool) * jnp.int32(Status.STOPPED))
        outputs = {name: _gathered(name, output, point, key, score) for name, output in position.outputs.items()}
        return Position(params, state, steps, status, outputs), Report(report.metrics, report.counts)

    def by_stage(self, position: Position) -> list[Callable[[Position, Key], tuple[Position, Report]]]:
        """Returns `advance` for each stage of the method, so that a run compiles only those that it reaches."""

        def advance(second: bool, position: Position, key: Key) -> tuple[Position, Report]:
            state = replaced(Stage, lambda _: Stage(np.bool_(second)), position.state)
            return self.advance(position._replace(state=state), key)

        staged = len(find(Stage, position.state)) == 1
        return [functools.partial(advance, second) for second in (False, True)] if staged else [self.advance]

    def outputs(self, params: Params, earlier: dict[str, Output]) -> dict[str, Output]:
        if self.output == "last":
            return {}
        point = jax.tree.map(lambda leaf: leaf.astype(jnp.promote_types(leaf.dtype, jnp.float32)), params)
        score = jnp.array(-jnp.inf, float) if self.output == "best" else None
        return {self.output: earlier.get(self.output, Output(point, jnp.int32(0), score))}

    def _monitored(self, point: Params, key: Key, steps: Array, report: Report) -> tuple[Metrics, Array | None]:
        """Returns the monitor's values, and the first of them if that picks the output."""

        def look(point: Params, key: Key) -> tuple[Metrics, Array | None]:
            values = self.monitor(point, jax.random.fold_in(key, keys.MONITOR))  # pyright: ignore
            if not isinstance(values, dict):
                raise TypeError(f"monitor must return a dict; got {type(values).__name__}")
            if taken := set(values) & {*report.metrics, *report.counts}:
                raise ValueError(f"monitor may not use the names {sorted(taken)}, which the history has already")
            values = {name: checks.floating(value) for name, value in values.items()}
            if self.output != "best":
                return values, None
            return values, checks.scalar(
                'monitor\'s first value, which output="best" maximizes,', [*values.values(), ()][0]
            )

        if self.every == 1:
            return look(point, key)
        due, traced = steps % self.every == 0, hoist(look, point, key)
        missing = jax.tree.map(lambda value: jnp.full(value.shape, jnp.nan, value.dtype), traced.trace.shapes)
        return select(due, jax.lax.cond(any_across_vmap(due), lambda: traced(point, key), lambda: missing), missing)


def _gathered(name: str, output: Output, point: Params, key: Key, score: Any) -> Output:
    count = output.seen + 1
    if name == "best":  # until a score has come, that is the latest
        assert output.score is not None
        best = jnp.fmax(output.score, score).astype(float)
        return Output(select((best > output.score) | (best == -jnp.inf), point, output.point), count, best)
    if name == "random":
        chosen = jax.random.randint(jax.random.fold_in(key, keys.OUTPUT), (), 0, count) == 0
        return Output(select(chosen, point, output.point), count)

    def averaged(mean: Array, new: Array) -> Array:
        return jnp.where((count == 1) | (new == mean), new, mean + (new - mean) / count.astype(mean.dtype))

    return Output(jax.tree.map(averaged, output.point, point), count)


def reported_point(position: Position) -> Params:
    """Returns the parameters that `output` asked for."""
    last = solution(position.params, position.state)
    for name, output in position.outputs.items():
        point = jax.tree.map(lambda leaf, like: leaf.astype(like.dtype), output.point, last)
        return with_statistics(point, statistics_of(last)) if name == "average" else point
    return last


def finished(position: Position, history: Metrics) -> Run:
    params, state, steps, status, outputs = position
    return Run(reported_point(position), state, steps, status, history, params, outputs)


def stage_of(position: Position) -> Any:
    """Returns the index in `Recipe.by_stage` of the next step."""
    stages = find(Stage, position.state)
    return stages[0].second if len(stages) == 1 else False


def row_bytes(step: Closure) -> int:
    """Returns the bytes that a step adds to the history."""
    _, row = step.trace.shapes
    return bytes_of(row)


def capacity(step: Closure) -> int:
    """Returns the most steps of one chunk."""
    return max(1, _CHUNK_BYTES // max(row_bytes(step), 32))


def is_large(step: Closure) -> bool:
    """Says whether a second copy of the position would matter."""
    return bytes_of(step.trace.shapes[0]) > LARGE_BYTES


def chunk(step: Closure, position: Position, key: Key, steps: Array, goal: Count | None) -> tuple[Position, Report]:
    """Takes up to `steps` steps, until the `goal` of environment steps, and returns their rows.

    One program serves any number up to the capacity. It ends with a stage, and after a step that meets trouble.
    Only where that calls Python, and cannot be repeated, is it discarded.
    """
    rows = jax.tree.map(lambda row: _zeros(row, capacity(step)), step.trace.shapes[1])
    put = functools.partial(jax.lax.dynamic_update_index_in_dim, axis=0, allow_negative_indices=False)

    def running(loop: _Loop, ahead: int = 1) -> Array:
        same = stage_of(loop.position) == stage_of(position)
        return (loop.taken + ahead <= steps) & _goes_on(loop.position, goal) & same

    def body(loop: _Loop) -> _Loop:
        new, row = step(loop.position, jax.random.fold_in(key, loop.position.steps))
        if step.trace.calls_host:
            new = kept(new.status < Status.NOT_FINITE, new, loop.position)._replace(status=new.status)
        return _Loop(loop.taken + 1, new, jax.tree.map(lambda rows, row: put(rows, row, loop.taken), loop.rows, row))

    def blind(_: Array, loop: _Loop) -> _Loop:
        new = body(loop)
        return select(running(loop), new._replace(rows=None), loop._replace(rows=None))._replace(rows=new.rows)

    loop = _Loop(jnp.int32(0), position, rows)
    if not (devices.on_cpu() or step.trace.calls_host or step.trace.operations & {"cond", "while"} or is_large(step)):
        # An exit test is a trip to the host, so a whole block is run without any, and stands still after a stop.
        block = functools.partial(jax.lax.fori_loop, 0, _BLOCK, blind)
        loop = jax.lax.while_loop(functools.partial(running, ahead=_BLOCK), block, loop)
    loop = jax.lax.while_loop(running, body, loop)
    return loop.position, loop.rows


def scan(
    step: Closure, position: Position, key: Key, steps: int, goal: Count | None, on_step: Callable[[Array], None]
) -> tuple[Position, Metrics]:
    """Takes `steps` steps under any transformation. After a stop, rows repeat the last and cost nothing."""

    def attempt(position: Position, row: Report, key: Key) -> tuple[Position, Report]:
        new, new_row = step(position, key)
        running = _goes_on(position, goal)  # in a sweep, other members may be the ones still running
        good = running & (new.status < Status.NOT_FINITE)
        status = jnp.where(running, new.status, position.status)
        return kept(good, new, position)._replace(status=status), select(good, new_row, row)

    def body(loop: tuple[Position, Report], inputs: tuple[Array, Key]) -> tuple[tuple[Position, Report], Metrics]:
        (position, row), (index, key) = loop, inputs
        running = any_across_vmap(_goes_on(position, goal))
        position, row = jax.lax.cond(running, attempt, lambda position, row, _: (position, row), position, row, key)
        on_step(index + 1)
        return (position, row), row.flat()

    # A step's key follows from its number, so a run does not depend on how it was cut into pieces.
    inputs = jnp.arange(steps), jax.vmap(jax.random.fold_in, (None, 0))(key, position.steps + jnp.arange(steps))
    blank = jax.tree.map(_zeros, step.trace.shapes[1])
    (position, _), history = jax.lax.scan(body, (position, blank), inputs)
    return position, history


def _goes_on(position: Position, goal: Count | None) -> Array:
    return (position.status == Status.OK) & short_of(goal, position.state)


def _zeros(row: jax.ShapeDtypeStruct, *leading: int) -> Array:
    """On a mesh with explicit axes, the sharding is part of a row's type."""
    zeros, sharding = jnp.zeros((*leading, *row.shape), row.dtype), row.sharding
    if sharding is None or not sharding.mesh.explicit_axes:
        return zeros
    return jax.sharding.reshard(zeros, jax.NamedSharding(sharding.mesh, jax.P(*[None] * len(leading), *sharding.spec)))
