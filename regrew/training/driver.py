"""The eager loop: call a compiled chunk for a moment at a time, and between calls do what needs Python."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from regrew.core import devices, programs
from regrew.core.arrays import bytes_of, frozen
from regrew.core.closures import Closure
from regrew.core.reports import Status
from regrew.core.types import Key, Metrics
from regrew.training import history, loop
from regrew.training import progress as bars
from regrew.training.checkpoint import Checkpoint
from regrew.training.run import Position, Run, TrainingError


class Driver:
    """Runs a traced step. A large position is donated, so that it is updated in place and held once.

    Args:
        step: `(position, key) -> (position, row)`.
        key: The run's key.
        begin: Makes the first position, in arrays that are the loop's own.
        owner: See `programs.program`.
    """

    def __init__(self, step: Closure, key: Key, begin: Callable[[], Position], owner: object) -> None:
        self.donates, self.capacity = loop.is_large(step), loop.capacity(step)
        # Another rate then compiles nothing. A large step needs its numbers folded, or XLA keeps more copies.
        self.step, self.key, self.begin = frozen(step if self.donates else step.with_floats_as_constants()), key, begin
        cpu, donated = (programs.IN_PLACE, (1,)) if self.donates else (programs.options_for(step, once=False), ())
        self.program = programs.program(loop.chunk, self.step, owner, cpu, donate_argnums=donated)
        self.row_bytes = bytes_of(step.trace.shapes[1])

    def advance(self, position: Position, steps: int) -> tuple[Position, Metrics]:
        """Takes up to `steps` steps, and returns the rows of the good ones."""
        first = int(position.steps)
        with jax.debug_nans(False):  # the loop finds them itself, and a monitor's gaps are NaN on purpose
            position, rows = self.program(self.step, position, self.key, np.int32(min(steps, self.capacity)))
        return position, history.first_rows(rows, int(position.steps) - first - self._spoiled(position))

    def run(
        self,
        position: Position,
        earlier: Metrics,
        bar: Any,
        last: int,
        folder: Checkpoint | None,
        callback: Callable[[int, Metrics], None] | None,
        errors: list[BaseException],
    ) -> Run:
        done, size, pieces = int(position.steps), 1, [earlier]
        with jax.debug_nans(False):
            self.program.require_memory(self.step, position, self.key, np.int32(0))
        with deferred(signal.SIGTERM, folder is not None) as terminated:
            try:
                while int(position.status) == Status.OK and not errors and (done < last or not pieces[-1]):
                    began, first = time.perf_counter(), done
                    with deferred(signal.SIGINT, self.donates):
                        following, rows = self.advance(position, min(size, last - done))
                        size = self._next_size(size, time.perf_counter() - began)
                        if self._spoiled(following):
                            status, good, following = following.status, int(following.steps) - 1, None
                            following = self._repeated(position, good, folder)._replace(status=status)
                        reached = first + history.length(rows)
                        # One statement with no call in it, so that Ctrl-C cannot part the position from its history.
                        position, pieces, done = following, [*pieces, rows], reached
                    bars.show(bar, rows)
                    for index in range(0 if callback is None else done - first):
                        callback(first + index + 1, {name: column[index] for name, column in rows.items()})  # pyright: ignore
                    size, due, stop = _agreed(size, folder is not None and folder.is_due(position), bool(terminated))
                    if stop:
                        raise KeyboardInterrupt
                    if due and folder is not None:
                        folder.save(position, pieces)
            except (KeyboardInterrupt, Exception) as error:
                errors.append(error)
            if _was_donated(position):  # the call itself failed, with the position in its hands
                position = self._repeated(position, 0 if self.step.trace.calls_host else done, folder)
            rows = history.joined(pieces)
            rows = {name: column[: len(column) - done + int(position.steps)] for name, column in rows.items()}
            try:
                if folder is not None:
                    folder.save(position, [rows])
                    folder.folder.close()
            except OSError as error:
                errors.append(error)
        return _ended(position, rows, errors[0] if errors else None)

    def _spoiled(self, position: Position) -> bool:
        """Only a step that calls Python discards its own trouble, since that costs a pass over the state."""
        return int(position.status) >= Status.NOT_FINITE and not self.step.trace.calls_host

    def _repeated(self, position: Position, steps: int, folder: Checkpoint | None) -> Position:
        """Runs again up to a step: from `position`, or if that was donated, from the latest save or the start."""
        if _was_donated(position):
            saved = folder and folder.resume(position, self.begin, self.advance)
            position = saved[0] if saved else self.begin()
        while int(position.steps) < steps and int(position.status) != Status.STOPPED:
            following, _ = self.advance(position, steps - int(position.steps))
            if self._spoiled(following):  # an accelerator's sums are not repeatable, so trouble may come sooner
                return self._repeated(position, int(following.steps) - 1, folder)
            position = following
        return position

    def _next_size(self, size: int, took: float) -> int:
        """Short calls keep the bar lively. But a CPU call maps its memory anew, at about a second a gigabyte."""
        mapping = (self.program.working_bytes or 0) / 1e9 if devices.on_cpu() else 0
        return int(np.clip(size * np.clip(100 * mapping, 0.2, 10) / took, 1, self.capacity))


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
