"""A folder that a run saves itself to, and resumes from."""

import concurrent.futures
import pathlib
import shutil
import time
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from regrew.core import checks
from regrew.core.programs import Program
from regrew.core.reports import Status
from regrew.core.types import Key, Metrics
from regrew.training import storage
from regrew.training.history import OPENING, first_rows, joined, length, open_alike
from regrew.training.loop import reported_point
from regrew.training.run import Position
from regrew.training.storage import CheckpointError

SECONDS = 5.0  # between saves, at least
_SHARE = 0.02  # of the run's time that saving may take


class Checkpoint:
    """Holds the two latest saves, `step_<number>`, each the solution, the loop's position and the history.

    A run is known by its key and start, and by its compiled program with the constants in it. A program's
    text changes with the versions of the libraries, so across versions, its first steps stand in for it.
    """

    def __init__(self, folder: storage.Path, program: Program, start: Position, key: Key) -> None:
        checks.optional("orbax.checkpoint", "checkpoint")
        self.folder, self.start, self.first = pathlib.Path(folder), start, None
        self.program, self.key = program, key
        self.identity = {
            "key": storage.digest(key),
            "start": storage.digest(start.steps, *jax.tree.leaves(start.params)),
            "method or its settings": program.digest + storage.digest(*program.constants),
        }
        self.versions = storage.versions()
        self.writer = concurrent.futures.ThreadPoolExecutor(1)
        self.writing, self.saved, self.next = None, -1, time.monotonic() + SECONDS

    def resume(self, history: Metrics, last: int) -> tuple[Position, Metrics]:
        """Returns where the folder's run stands; the start and `history` if it has none."""
        self.folder.mkdir(parents=True, exist_ok=True)
        if not (saves := storage.saves(self.folder)):
            return self.start, history
        try:
            arrays, details = storage.read(saves[-1])
        except CheckpointError as error:
            remedy = f"resume from {saves[-2].name}" if len(saves) > 1 else "start again"
            raise CheckpointError(f"{error}. Remove it to {remedy}") from error
        arrays, names = arrays[details["params"] :], details["history"]
        saved = dict(zip(names, arrays[-len(names) :], strict=True))
        self._require_same(details, saved)
        position = storage.shaped_like(self.start, arrays[: -len(names)])
        self.saved, self.first = int(position.steps), details["first step"]
        if self.saved > last:
            raise CheckpointError(f"{self.folder} holds {self.saved} steps of this run, more than the {last} asked for")
        if position.status != Status.STOPPED:  # trouble with the host may have passed
            position = position._replace(status=self.start.status)
        return position, saved

    def note(self, position: Position, pieces: list[Metrics]) -> None:
        """Takes the run as it stands between chunks, and starts a save in the background if one is due."""
        if self.first is None and int(position.steps) == int(self.start.steps) + 1:
            self.first = _summary(self.start, position)
        if time.monotonic() >= self.next and (self.writing is None or self.writing.done()):
            self._begin(position, pieces)

    def finish(self, position: Position, pieces: list[Metrics]) -> None:
        try:
            with self.writer:
                self._begin(position, pieces)
                self._wait()
        finally:
            if jax.process_count() > 1:  # or another process could resume from the save before
                multihost_utils.sync_global_devices("regrew checkpoint")

    def _begin(self, position: Position, pieces: list[Metrics]) -> None:
        self._wait()
        if jax.process_index() == 0 and int(position.steps) > max(self.saved, int(self.start.steps)):
            params, position = jax.device_get((reported_point(position), position))
            self.writing = self.writer.submit(self._write, params, position, pieces)

    def _wait(self) -> None:
        writing, self.writing = self.writing, None
        if writing is not None:
            writing.result()

    def _write(self, params: Any, position: Position, pieces: list[Metrics]) -> None:
        began, history = time.monotonic(), joined(pieces)
        details = {
            "tree": storage.described(params),
            "params": len(jax.tree.leaves(params)),
            "history": list(history),
        }
        details |= {"identity": self.identity, "versions": self.versions, "first step": self.first}
        arrays = [*jax.tree.leaves((params, position)), *history.values()]
        storage.write(self.folder / f"step_{int(position.steps):010d}", arrays, details)
        for old in storage.saves(self.folder)[:-2] + list(self.folder.glob(".step_*.partial")):
            shutil.rmtree(old)
        self.saved, self.next = int(position.steps), began + max(SECONDS, (time.monotonic() - began) / _SHARE)

    def _require_same(self, details: dict[str, Any], saved: Metrics) -> None:
        other = [name for name, digest in self.identity.items() if details["identity"][name] != digest]
        upgraded = other == ["method or its settings"] and details["versions"] != self.versions
        # Python code may be noisy, so its first steps need not repeat.
        if upgraded and (self.program.calls_host or self._opens_as(details["first step"], saved)):
            return
        if other:
            raise CheckpointError(
                f"{self.folder} holds a different run: its {' and '.join(other)} differ. Choose another "
                "folder; rg.load reads that run's parameters"
            )

    def _opens_as(self, move: list[float], saved: Metrics) -> bool:
        opening = {name: rows[int(self.start.steps) :][:OPENING] for name, rows in saved.items()}
        first, _ = self.program(self.start, self.key, np.int32(1))
        _, rows = self.program(self.start, self.key, np.int32(length(opening)))
        again = first_rows(rows, length(opening))
        return np.allclose(_summary(self.start, first), move, 1e-3, 1e-9) and open_alike(opening, again)


def _summary(start: Position, first: Position) -> list[float]:
    """Returns how far the first step moved each parameter."""
    pairs = zip(*jax.device_get((jax.tree.leaves(start.params), jax.tree.leaves(first.params))), strict=True)
    return [
        float(np.linalg.norm(np.subtract(new, old, where=new != old, out=np.zeros(np.shape(old)))))
        for old, new in pairs
    ]
