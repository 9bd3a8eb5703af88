"""The eager loop: call a compiled chunk for a moment at a time, and between calls do what needs Python."""

import contextlib
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils

from regrew.core import checks, devices, host, programs
from regrew.core.control import equations, hoist
from regrew.core.reports import Report, Status
from regrew.core.types import Key, Metrics
from regrew.training import history, loop
from regrew.training import progress as bars
from regrew.training.checkpoint import Checkpoint
from regrew.training.run import Position, Run, TrainingError

_CHUNK_BYTES = 2**18
_LONG_LOOP = 32


class Compiled(NamedTuple):
    program: programs.Program  # (position, key, steps) -> position, rows
    capacity: int  # the most steps of one call
    row_bytes: int

    def __call__(self, position: Position, key: Key, steps: int) -> tuple[Position, Report]:
        """Takes up to `steps` steps, and ends at the last good one."""
        following, rows = self.program(position, key, np.int32(steps))
        if self.program.calls_host or int(following.status) < Status.NOT_FINITE:
            return following, rows
        good, rows = self(position, key, int(following.steps) - int(position.steps) - 1)
        return good._replace(status=following.status), rows


def compiled(recipe: loop.Recipe, start: Position, key: Key) -> Compiled | None:
    """Returns the recipe's loop, or None if the method closes over values that are being traced."""

    def make() -> Compiled | None:
        advance, constants = hoist(recipe.advance, start, key, numbers=True)
        if checks.is_traced(constants):
            return None
        row = jax.tree.leaves(advance.shapes[1])
        row_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in row)
        capacity = max(1, _CHUNK_BYTES // max(row_bytes, 32))

        def chunk(constants: list[Any], *args: Any) -> Any:
            return loop.chunk(advance, constants, capacity, *args)

        # A step that holds a long loop, such as a rollout, spends its time starting kernels, not inside them.
        hurried = any(equation.params.get("length", 0) >= _LONG_LOOP for equation in equations(advance.jaxpr))
        return Compiled(programs.build(chunk, constants, start, key, np.int32(0), hurried=hurried), capacity, row_bytes)

    return programs.remembered(recipe.method.update, recipe.settings, (start, key), make)


def drive(
    chunk: Compiled,
    position: Position,
    earlier: Metrics,
    key: Key,
    steps: int,
    folder: Checkpoint | None,
    progress: bool | None,
    callback: Callable[[int, Metrics], None] | None,
) -> Run:
    last = int(position.steps) + steps
    if folder is not None:
        position, earlier = folder.resume(earlier, last)
    done, status, size, pieces = int(position.steps), Status(int(position.status)), 1, [earlier]
    catching = host.catching() if chunk.program.calls_host else contextlib.nullcontext([])
    with bars.bar(progress, steps, steps - (last - done)) as bar, catching as errors:
        try:
            while status == Status.OK and not errors and (done < last or not pieces[-1]):
                began = time.perf_counter()
                following, rows = chunk(position, key, min(size, last - done))
                reached, code = int(following.steps), int(following.status)
                size = _next_size(chunk, size, time.perf_counter() - began)
                rows = history.first_rows(rows, reached - done)
                # One statement with no call in it, so that Ctrl-C cannot part the position from its history.
                position, pieces, first, done = following, [*pieces, rows], done, reached
                status = Status(code)
                bars.show(bar, rows)
                if callback is not None:
                    for index in range(done - first):
                        callback(first + index + 1, {name: column[index] for name, column in rows.items()})
                if folder is not None:
                    folder.note(position, pieces)
        except (KeyboardInterrupt, Exception) as error:
            errors.append(error)
    try:
        if folder is not None:
            folder.finish(position, pieces)
    except OSError as error:
        errors.append(error)
    return _ended(position, done, status, history.joined(pieces), errors[0] if errors else None)


def _next_size(chunk: Compiled, size: int, took: float) -> int:
    """Short calls keep the bar lively. But on a CPU each call maps its memory anew, at about a second a gigabyte."""
    mapping = chunk.program.working_bytes / 1e9 if devices.on_cpu() else 0
    size = int(np.clip(size * np.clip(50 * mapping, 0.2, 10) / took, 1, chunk.capacity))
    # Processes must take the same steps in each call, though their clocks differ.
    return size if jax.process_count() == 1 else int(multihost_utils.broadcast_one_to_all(np.int32(size)))


def _ended(position: Position, steps: int, status: Status, rows: Metrics, error: BaseException | None) -> Run:
    if error is not None:
        status = Status.INTERRUPTED if isinstance(error, KeyboardInterrupt) else Status.HOST_ERROR
    run = loop.finished(position._replace(steps=steps, status=status), rows)  # pyright: ignore
    if status < Status.NOT_FINITE:
        return run
    cause = status.message if error is None else f"{type(error).__name__}: {error}"
    message = f"training failed at step {steps + 1}: {cause}. This error's .run holds the {steps} good steps"
    raise TrainingError(message, run) from error
