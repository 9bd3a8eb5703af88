"""The eager loop: call a compiled chunk for a moment at a time, and between calls do what needs Python."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils

from regrew.core import devices, programs
from regrew.core.arrays import bytes_of, frozen
from regrew.core.closures import Closure
from regrew.core.control import Scratch
from regrew.core.reports import Count, Status, replaced
from regrew.core.types import Key, Metrics
from regrew.training import history, loop
from regrew.training import progress as bars
from regrew.training.budget import Budget, short_of
from regrew.training.checkpoint import Checkpoint
from regrew.training.run import Position, Run, TrainingError


class CompiledStage(NamedTuple):
    """`step(position, key) -> (position, row)` for one stage of a method, and the `program` that repeats it."""

    program: programs.Executable
    step: Closure


def compiled_stage(step: Closure, owner: object) -> CompiledStage:
    """A large position is donated, so that it is updated in place and held once. `owner` is for `programs.program`."""
    # Another rate then compiles nothing. A large step needs its numbers folded, or XLA keeps more copies.
    folded = bytes_of(replaced(Scratch, lambda _: None, step.trace.shapes[0])) > loop.LARGE_BYTES
    cpu = programs.IN_PLACE if folded else programs.options_for(step, once=False)
    cpu, donated = (cpu or programs.IN_PLACE, (1,)) if loop.is_large(step) else (cpu, ())
    step = frozen(step if folded else step.with_floats_as_constants())
    return CompiledStage(programs.program(loop.chunk, step, owner, cpu, donate_argnums=donated), step)


class Driver:
    """Runs a compiled step.

    Args:
        stages: One for each stage of the method.
        key: The run's key.
        begin: Makes the first position, in arrays that are the loop's own.
        goal: The count of environment steps at which to end, or None.
    """

    def __init__(
        self, stages: list[CompiledStage], key: Key, begin: Callable[[], Position], goal: Count | None
    ) -> None:
        self.stages, self.key, self.begin, self.goal, step = stages, key, begin, goal, stages[0].step
        self.donates, self.capacity = loop.is_large(step), loop.capacity(step)
        self.calls_host, self.row_bytes = step.trace.calls_host, loop.row_bytes(step)

    def advance(self, position: Position, steps: int) -> tuple[Position, Metrics]:
        """Takes up to `steps` steps, and returns the rows of the good ones."""
        first, (program, step) = int(position.steps), self._stage(position)
        with jax.debug_nans(False):  # the loop finds them itself, and a monitor's gaps are NaN on purpose
            position, rows = program(step, position, self.key, np.int32(min(steps, self.capacity)), self.goal)
        return position, history.first_rows(rows, int(position.steps) - first - self._spoiled(position))

    def run(
        self,
        position: Position,
        earlier: Metrics,
        bar: bars.Meter,
        budget: Budget,
        last: int,
        folder: Checkpoint | None,
        callback: Callable[[int, Metrics], None] | None,
        errors: list[BaseException],
    ) -> Run:
        done, size, pieces, spent = int(position.steps), 1, [earlier], False
        with jax.debug_nans(False):
            program, step = self._stage(position)
            program.require_memory(step, position, self.key, np.int32(0), self.goal)
        with deferred(signal.SIGTERM, folder is not None) as terminated:
            try:
                while (
                    int(position.status) == Status.OK and not errors and ((done < last and not spent) or not pieces[-1])
                ):
                    began, first = time.perf_counter(), done
                    with deferred(signal.SIGINT, self.donates):
                        following, rows = self.advance(position, min(size, last - done))
                        size = self._next_size(size, time.perf_counter() - began, budget.seconds_left())
                        if self._spoiled(following):
                            status, good, following = following.status, int(following.steps) - 1, None
                            following = self._repeated(position, good, folder)._replace(status=status)
                        reached = first + history.length(rows)
                        # One statement with no call in it, so that Ctrl-C cannot part the position from its history.
                        position, pieces, done = following, [*pieces, rows], reached
                    bar.show(rows)
                    for index in range(0 if callback is None else done - first):
                        callback(first + index + 1, {name: column[index] for name, column in rows.items()})  # pyright: ignore
                    due, spent = folder is not None and folder.is_due(position), self._spent(position, rows, budget)
                    size, due, stop, spent = _agreed(size, due, bool(terminated), spent)
                    if stop:
                        raise KeyboardInterrupt
                    if due and folder is not None:
                        folder.save(position, pieces)
            except (KeyboardInterrupt, Exception) as error:
                errors.append(error)
            if _was_donated(position):  # the call itself failed, with the position in its hands
                position = self._repeated(position, 0 if self.calls_host else done, folder)
            rows = history.joined(pieces)
            rows = {name: column[: len(column) - done + int(position.steps)] for name, column in rows.items()}
            try:
                if folder is not None:
                    folder.save(position, [rows])
                    folder.folder.close()
            except OSError as error:
                errors.append(error)
        return _ended(position, rows, errors[0] if errors else None)

    def _stage(self, position: Position) -> CompiledStage:
        return self.stages[int(loop.stage_of(position)) % len(self.stages)]

    def _spent(self, position: Position, rows: Metrics, budget: Budget) -> bool:
        if self.goal is not None and history.length(rows) and not rows["env_steps"][-1]:
            raise ValueError("env_steps= needs a method that takes steps in an environment; give steps instead")
        return budget.seconds_left() <= 0 or not short_of(self.goal, position.state)

    def _spoiled(self, position: Position) -> bool:
        """Only a step that calls Python discards its own trouble, since that costs a pass over the state."""
        return int(position.status) >= Status.NOT_FINITE and not self.calls_host

    def _repeated(self, position: Position, steps: int, folder: Checkpoint | None) -> Position:
        """Runs again up to a step: from `position`, or if that was donated, from the latest save or the start."""
        if _was_donated(position):
            saved = folder and folder.resume(position, self.begin, self.advance)
            position = saved[0] if saved else self.begin()
        while (
            int(position.steps) < steps
            and int(position.status) != Status.STOPPED
            and short_of(self.goal, position.state)
        ):
            following, _ = self.advance(position, steps - int(position.steps))
            if self._spoiled(following):  # an accelerator's sums are not repeatable, so trouble may come sooner
                return self._repeated(position, int(following.steps) - 1, folder)
            position = following
        return position

    def _next_size(self, size: int, took: float, left: float) -> int:
        """Short calls keep the bar lively. But a CPU call maps its memory anew, at about a second a gigabyte."""
        mapping = max(program.working_bytes or 0 for program, _ in self.stages) / 1e9 if devices.on_cpu() else 0
        return int(np.clip(size * min(np.clip(100 * mapping, 0.2, 10), left) / took, 1, self.capacity))


@contextlib.contextmanager
def deferred(number: signal.Signals, wanted: bool) -> Iterator[list[int]]:
    """Holds a signal back until the block ends. The list says whether it has come."""
    received: list[int] = []
    previous = signal.getsignal(number)
    if not wanted or previous in (None, signal.SIG_IGN) or threading.current_thread() is not threading.main_thread():
        yield received
        return
    signal.signal(number, lambda number, _frame: received.append(number))
    try:
        yield received
    finally:
        signal.signal(number, previous)
        if received:
            signal.raise_signal(number)


def _was_donated(position: Position) -> bool:
    """An array that the host has read may be spared, so one leaf does not speak for all."""
    return any(leaf.is_deleted() for leaf in jax.tree.leaves(position))


def _agreed(*values: int) -> list[int]:
    """Processes must step, save and stop together, though their clocks and signals differ."""
    if jax.process_count() == 1:
        return list(values)
    return multihost_utils.process_allgather(np.array(values, np.int32)).max(0).tolist()


def _ended(position: Position, rows: Metrics, error: BaseException | None) -> Run:
    steps, status = int(position.steps), Status(int(position.status))
    if error is not None:
        status = Status.INTERRUPTED if isinstance(error, KeyboardInterrupt) else Status.HOST_ERROR
    run = loop.finished(position._replace(steps=steps, status=status), rows)  # pyright: ignore
    if status < Status.NOT_FINITE:
        return run
    cause = status.message if error is None else f"{type(error).__name__}: {error}"
    message = f"training failed at step {steps + 1}: {cause}. This error's .run holds the {steps} good steps"
    raise TrainingError(message, run) from error
