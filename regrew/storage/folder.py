"""A folder of numbered saves under orbax's `CheckpointManager`, with one writer at a time."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from typing import Any

import jax
from jax.experimental import multihost_utils

from regrew.core import checks
from regrew.core.types import Tree
from regrew.storage import saves
from regrew.storage.saves import CheckpointError, orbax

RUN, SWEEP = "step", "runs"  # how the names of their saves begin


class Folder:
    """The place is fixed when this is made, whatever the working directory becomes."""

    def __init__(self, path: saves.Path) -> None:
        self.remote, self.path = "://" in os.fspath(path), checks.optional("etils.epath", "checkpoint").Path(path)
        self.path = self.path if self.remote else self.path.expanduser().resolve()
        self._manager: Any = None
        self._lock, self._token = self.path / ".lock", ""

    def saves(self, kind: str) -> dict[int, Any]:
        """Returns the paths of the whole saves by their numbers, in order."""
        found = _names(kind).find_all(self.path) if self.path.exists() else ()
        return dict(sorted((save.step, save.path) for save in found))

    @contextlib.contextmanager
    def locked(self, writer: str) -> Iterator[None]:
        """Keeps other writers out. `writer` identifies the run."""
        with contextlib.ExitStack() as stack:
            refusal = None
            try:
                if jax.process_index() == 0:
                    self.path.mkdir(parents=True, exist_ok=True)
                    if not self._flocked(stack):
                        stack.enter_context(self._claimed(writer))
            except OSError as error:
                refusal = error
            if multihost_utils.broadcast_one_to_all(refusal is not None) if jax.process_count() > 1 else refusal:
                raise CheckpointError(f"cannot write to {self.path}: {refusal or 'see the first process'}")
            stack.callback(self.close)
            yield

    def write(self, kind: str, number: int, fields: dict[str, Tree], details: dict[str, Any]) -> None:
        """Starts a save in the background. It appears whole or not at all. A run keeps its two latest."""
        with self._writing():
            if self._token and self._token not in self._claim():
                raise OSError("another job has taken over this run")
            if self._manager is None:
                options = {"max_to_keep": 2 if kind == RUN else None, "cleanup_tmp_directories": True}
                options = orbax().CheckpointManagerOptions(step_name_format=_names(kind), **options)
                self._manager = orbax().CheckpointManager(
                    self.path, options=options, item_handlers=saves.handlers(self.path)
                )
            self._manager.save(number, args=saves.items(fields, details), force=True)

    def close(self) -> None:
        """Waits for the last save."""
        manager, self._manager = self._manager, None
        if manager is not None:
            with self._writing():
                manager.close()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # tensorstore reports a full disk as a ValueError
            raise CheckpointError(f"could not write {self.path}; what was saved before is intact. {error}") from error

    def _flocked(self, stack: contextlib.ExitStack) -> bool:
        """Locks a local folder, if the system can. It frees the lock when the process ends, however it ends."""
        if self.remote or os.name != "posix":
            return False
        import fcntl

        stack.callback(os.close, descriptor := os.open(self.path, os.O_RDONLY))
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OSError("another job is writing to it") from None
        except OSError:  # as on NFS
            return False
        stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a forked simulator may still hold the descriptor
        return True

    @contextlib.contextmanager
    def _claimed(self, writer: str) -> Iterator[None]:
        """Where there are no locks, a file keeps other runs out. The same run takes over, as after a preemption."""
        if (claim := self._claim()) and not claim.startswith(writer):
            raise OSError(f"another job is writing to it. If none is, remove {self._lock}")
        self._token = secrets.token_hex()
        self._lock.write_text(writer + self._token)
        try:
            yield
        finally:
            if self._token in self._claim():
                self._lock.unlink()

    def _claim(self) -> str:
        return self._lock.read_text() if self._lock.exists() else ""


def _names(kind: str) -> Any:
    return orbax().step.standard_name_format(step_prefix=kind, step_format_fixed_length=10)
