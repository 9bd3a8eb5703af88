"""The compiled part of `train`: one step with its monitor, stopping rule and output, and two ways to repeat it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from regrew.core import checks, devices
from regrew.core.control import Pure, anywhere, select, zeros_of
from regrew.core.params import statistics_of, with_statistics
from regrew.core.reports import Report, Status
from regrew.core.types import Array, Key, Method, Metrics, Params
from regrew.training import lookahead
from regrew.training.run import Output, Position, Run
from regrew.training.step import reported_step, solution

_Loop = tuple[Array, Position, Report]  # the steps taken in this call, the position, and their rows
_BLOCK = 64  # steps whose random numbers are drawn together
_MONITOR, _OUTPUT = 2**30 + 16, 2**30 + 17  # folded into a step's key, clear of the samples' indices


@dataclasses.dataclass(frozen=True)
class Recipe:
    """What happens at each step."""

    method: Method
    until: Callable[[Metrics], Any] | None
    monitor: Callable[[Params, Key], Metrics] | None
    every: int
    output: str

    @property
    def settings(self) -> tuple[Any, ...]:
        """What a compiled loop depends on, besides the method."""
        return self.until, self.monitor, self.every, self.output

    def advance(self, position: Position, key: Key) -> tuple[Position, Report]:
        """Takes a step, whatever comes of it. The position's status says whether it may be kept."""
        params, state, report = reported_step(self.method, position.params, position.state, key)
        steps, point, status = position.steps + 1, solution(params, state), jnp.asarray(report.status)
        if self.monitor is not None:
            report = report.with_metrics(**self._monitored(point, key, steps, report))
        if self.until is not None:
            met = self.until(report.flat())
            status = jnp.maximum(status, checks.scalar("until", met).astype(bool) * jnp.int32(Status.STOPPED))
        outputs = {name: _gathered(name, output, point, key) for name, output in position.outputs.items()}
        return Position(params, state, steps, status, outputs), Report(report.metrics, report.counts)

    def outputs(self, params: Params, earlier: dict[str, Output]) -> dict[str, Output]:
        if self.output == "last":
            return {}
        point = jax.tree.map(lambda leaf: leaf.astype(jnp.promote_types(leaf.dtype, jnp.float32)), params)
        return {self.output: earlier.get(self.output, Output(point, jnp.int32(0)))}

    def _monitored(self, point: Params, key: Key, steps: Array, report: Report) -> Metrics:
        @jax.jit(inline=True)
        def look(point: Params, key: Key) -> Metrics:
            values = self.monitor(point, jax.random.fold_in(key, _MONITOR))  # pyright: ignore
            if not isinstance(values, dict):
                raise TypeError(f"monitor must return a dict; got {type(values).__name__}")
            if taken := set(values) & {*report.metrics, *report.counts}:
                raise ValueError(f"monitor may not use the names {sorted(taken)}, which the history has already")
            return {name: checks.floating(value) for name, value in values.items()}

        if self.every == 1:
            return look(point, key)
        due = steps % self.every == 0
        missing = jax.tree.map(lambda zeros: zeros + jnp.nan, zeros_of(look, point, key))
        return select(due, jax.lax.cond(anywhere(due), look, lambda *_: missing, point, key), missing)


def _gathered(name: str, output: Output, point: Params, key: Key) -> Output:
    count = output.seen + 1
    if name == "random":
        chosen = jax.random.randint(jax.random.fold_in(key, _OUTPUT), (), 0, count) == 0
        return Output(select(chosen, point, output.point), count)

    def averaged(mean: Array, new: Array) -> Array:
        return jnp.where((count == 1) | (new == mean), new, mean + (new - mean) / count.astype(mean.dtype))

    return Output(jax.tree.map(averaged, output.point, point), count)


def reported_point(position: Position) -> Params:
    """Returns the parameters that `output` asked for."""
    last = solution(position.params, position.state)
    for name, output in position.outputs.items():
        point = jax.tree.map(lambda leaf, like: leaf.astype(like.dtype), output.point, last)
        return point if name == "random" else with_statistics(point, statistics_of(last))
    return last


def finished(position: Position, history: Metrics) -> Run:
    params, state, steps, status, outputs = position
    return Run(reported_point(position), state, steps, status, history, params, outputs)


def chunk(
    advance: Pure, constants: list[Any], capacity: int, position: Position, key: Key, steps: Array
) -> tuple[Position, Report]:
    """Takes up to `steps` ≤ `capacity` steps, and returns their rows. One program serves any number.

    Discarding a step that meets trouble costs a pass over the state at every step, so it is done only where the
    program calls Python. Any other can be run again, up to the step before.
    """
    draw, rest = lookahead.split(advance, len(constants))
    rows = jax.tree.map(lambda row: jnp.zeros((capacity, *row.shape), row.dtype), advance.shapes[1])
    at = functools.partial(jax.lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
    put = functools.partial(jax.lax.dynamic_update_index_in_dim, allow_negative_indices=False)
    first = position.steps

    def before(end: Array) -> Callable[[_Loop], Array]:
        return lambda loop: (loop[0] < end) & (loop[1].status == Status.OK)

    def block(loop: _Loop) -> _Loop:
        start = loop[0] - (first + loop[0]) % _BLOCK  # blocks are aligned, so that a resumed run has the same bits
        drawn = jax.vmap(draw, (None, 0))(constants, _keys(key, first + start, _BLOCK))

        def body(loop: _Loop) -> _Loop:
            index, position, rows = loop
            new, row = rest(constants, position, [at(column, index - start) for column in drawn])
            if advance.calls_host:
                new = select(new.status < Status.NOT_FINITE, new, position)._replace(status=new.status)
            return index + 1, new, jax.tree.map(lambda rows, row: put(rows, row, index, 0), rows, row)

        def stepwise(loop: _Loop) -> _Loop:
            return jax.lax.while_loop(before(jnp.minimum(start + _BLOCK, steps)), body, loop)

        def blind(_: Array, loop: _Loop) -> _Loop:
            *moved, rows = body(loop)
            return *select(loop[1].status == Status.OK, tuple(moved), loop[:2]), rows

        if devices.on_cpu() or advance.calls_host or advance.branches:
            return stepwise(loop)
        # An exit test is a trip to the host, so a whole block is run without any, and stands still after a stop.
        whole = (loop[0] == start) & (start + _BLOCK <= steps)
        return jax.lax.cond(whole, functools.partial(jax.lax.fori_loop, 0, _BLOCK, blind), stepwise, loop)

    return jax.lax.while_loop(before(steps), block, (jnp.int32(0), position, rows))[1:]


def scan(
    advance: Pure, constants: list[Any], position: Position, key: Key, steps: int, on_step: Callable[[Array], None]
) -> tuple[Position, Metrics]:
    """Takes `steps` steps under any transformation. After a stop, rows repeat the last and cost nothing."""

    def attempt(position: Position, row: Report, key: Key) -> tuple[Position, Report]:
        new, new_row = advance(constants, position, key)
        running = position.status == Status.OK  # in a sweep, other members may be the ones still running
        good = running & (new.status < Status.NOT_FINITE)
        status = jnp.where(running, new.status, position.status)
        return select(good, new, position)._replace(status=status), select(good, new_row, row)

    def body(loop: tuple[Position, Report], inputs: tuple[Array, Key]) -> tuple[tuple[Position, Report], Metrics]:
        running = anywhere(loop[0].status == Status.OK)
        position, row = jax.lax.cond(running, attempt, lambda *loop: loop[:2], *loop, inputs[1])
        on_step(inputs[0] + 1)
        return (position, row), row.flat()

    inputs = (jnp.arange(steps), _keys(key, position.steps, steps))
    blank = jax.tree.map(lambda row: jnp.zeros(row.shape, row.dtype), advance.shapes[1])
    (position, _), history = jax.lax.scan(body, (position, blank), inputs)
    return position, history


def _keys(key: Key, first: Array, steps: int) -> Key:
    """A step's key follows from its number, so a run does not depend on how it was cut into pieces."""
    return jax.vmap(jax.random.fold_in, (None, 0))(key, first + jnp.arange(steps))
