"""A folder that a sweep saves its finished members to."""

import hashlib
import pathlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from regrew.core import checks
from regrew.core.control import Pure
from regrew.core.types import Key, Metrics, Tree
from regrew.training import storage
from regrew.training.history import OPENING, open_alike
from regrew.training.run import Run
from regrew.training.storage import CheckpointError


class SweepFolder:
    """Holds `runs_<first member>` for each chunk. Chunks may differ in size from one call to the next."""

    def __init__(
        self, folder: storage.Path, member: Pure, constants: list[Any], key: Key, example: Tree, labels: Tree
    ) -> None:
        checks.optional("orbax.checkpoint", "checkpoint")
        self.folder, self.shapes, self.calls_host = pathlib.Path(folder), member.shapes, member.calls_host
        self.folder.mkdir(parents=True, exist_ok=True)
        text = jax.jit(lambda *args: member(*args)).lower(constants, key, example).as_text()
        self.identity = {
            "key": storage.digest(key),
            "grid or seeds": ",".join(labels) + storage.digest(*labels.values()),
            "method, start or steps": hashlib.sha256(text.encode()).hexdigest() + storage.digest(*constants),
        }

    def pieces(self, opening: Callable[[int], Metrics]) -> list[Run]:
        """Returns the saved chunks, up to the first that is missing.

        A program's text changes with the libraries' versions. Then `opening(member)`, the history of a member's
        first steps, stands in for it.
        """
        pieces, done = [], 0
        while self._path(done).exists():
            try:
                arrays, details = storage.read(self._path(done))
            except CheckpointError as error:
                raise CheckpointError(f"{error}. Remove it and those after it to run them again") from error
            other = [name for name, digest in self.identity.items() if details["identity"][name] != digest]
            upgraded = other == ["method, start or steps"] and details["versions"] != storage.versions()
            if other and not (upgraded and self._opens_as(arrays, done, opening)):
                raise CheckpointError(f"{self.folder} holds a different sweep: its {' and '.join(other)} differ")
            pieces.append(jax.tree.structure(self.shapes).unflatten(arrays))
            done += len(arrays[0])
        return pieces

    def add(self, first: int, piece: Run) -> None:
        if jax.process_index() == 0:
            details = {"identity": self.identity, "versions": storage.versions()}
            storage.write(self._path(first), list(map(np.asarray, jax.tree.leaves(piece))), details)

    def _path(self, first: int) -> pathlib.Path:
        return self.folder / f"runs_{first:010d}"

    def _opens_as(self, arrays: list[np.ndarray], first: int, opening: Callable[[int], Metrics]) -> bool:
        """Rounding may tip a rare discrete sample, so one member in ten may differ."""
        if [array.shape[1:] for array in arrays] != [leaf.shape for leaf in jax.tree.leaves(self.shapes)]:
            return False
        if self.calls_host:  # Python code may be noisy, so its first steps need not repeat
            return True
        history = jax.tree.structure(self.shapes).unflatten(arrays).history
        saved = [{name: rows[i, :OPENING] for name, rows in history.items()} for i in range(len(arrays[0]))]
        return bool(np.mean([open_alike(rows, opening(first + i)) for i, rows in enumerate(saved)]) >= 0.9)
