"""A folder that a run saves itself to, and resumes from."""

import time
from collections.abc import Callable
from operator import itemgetter

import jax
import numpy as np

from regrew.core.arrays import on_host
from regrew.core.reports import Status
from regrew.core.types import Metrics, Params
from regrew.storage.folder import RUN, SWEEP, Folder
from regrew.storage.saves import Arrays, CheckpointError, Path, Save, matched
from regrew.training import history, loading, loop
from regrew.training.identity import OPENING, Identity, open_alike
from regrew.training.run import Position, Run

SECONDS = 5.0  # between saves, at least
_SHARE = 0.02  # of the run's time that saving may take


class Checkpoint:
    """The saves of one run, which starts from `params` after `first` steps."""

    def __init__(self, path: Path, identity: Identity, params: Params, first: int) -> None:
        self.folder, self.identity, self.params, self.first = Folder(path), identity, params, first
        self.saved, self.first_move, self.next = first, None, time.monotonic() + SECONDS

    def resume(
        self, start: Position, begin: Callable[[], Position], advance: Callable[..., tuple[Position, Metrics]]
    ) -> tuple[Position, Metrics] | None:
        """Returns where the folder's run stands, if it has one, laid out as `start` is.

        `advance(begin(), steps)` repeats its first steps.
        """
        self.folder.close()
        if self.folder.saves(SWEEP):
            raise CheckpointError(f"{self.folder.path} holds a sweep; choose another folder")
        if not (paths := list(self.folder.saves(RUN).values())):
            return None
        try:
            save = Save(paths[-1])
            arrays = save.arrays(like={"params": self.params, "iterate": self.params, "state": start.state})
        except CheckpointError as error:
            remedy = f"resume from {paths[-2].name}" if len(paths) > 1 else "start again"
            raise CheckpointError(f"{error}. Remove it to {remedy}") from error

        def opens_alike() -> bool:
            rows = loading.run_of(save, arrays, None).history
            saved = {name: column[self.first :][:OPENING] for name, column in rows.items()}
            position, again = advance(begin(), 1)
            if not np.allclose(self._moves(position), save.details["first step"], 1e-3, 1e-9):
                return False
            again = history.joined([again, advance(position, history.length(saved) - 1)[1]])
            return history.length(again) == history.length(saved) and open_alike(saved, again)

        try:
            if difference := self.identity.difference(save.details, opens_alike):
                raise CheckpointError(difference)
            run, state = loading.run_of(save, arrays, self.params), loading.state_of(start.state, arrays)
        except CheckpointError as error:
            raise CheckpointError(
                f"{self.folder.path} holds a different run: {error}. Choose another folder. To go on from its "
                f"parameters and history, call rg.train(method, rg.load_run({str(self.folder.path)!r}), key, steps)"
            ) from None
        self.saved, self.first_move = run.steps, save.details["first step"]
        status = Status.STOPPED if run.status == Status.STOPPED else Status.OK  # trouble with the host may have passed
        outputs = {name: run.outputs.get(name, output) for name, output in start.outputs.items()}
        steps, code = jax.device_put((np.int32(run.steps), np.int32(status)))
        return Position(run.iterate, state, steps, code, outputs), run.history

    def is_due(self, position: Position) -> bool:
        """Takes the run as it stands between chunks, and says whether it is time to save."""
        if self.first_move is None and int(position.steps) == self.first + 1:
            self.first_move = self._moves(position)
        return time.monotonic() >= self.next

    def save(self, position: Position, pieces: list[Metrics]) -> None:
        if (steps := int(position.steps)) > self.saved:
            began, details = time.monotonic(), self.identity.details | {"first step": self.first_move}
            self.folder.write(RUN, steps, vars(loop.finished(position, history.joined(pieces))), details)
            self.saved, self.next = steps, began + max(SECONDS, (time.monotonic() - began) / _SHARE)

    def _moves(self, position: Position) -> list[float]:
        """Returns how far each parameter has moved from the start."""
        pairs = zip(
            map(on_host, jax.tree.leaves(self.params)), map(on_host, jax.tree.leaves(position.params)), strict=True
        )
        return [
            float(np.linalg.norm(np.subtract(new, old, where=new != old, out=np.zeros(old.shape))))
            for old, new in pairs
        ]


def saved_members(folder: Folder, identity: Identity, shapes: Run, opening: Callable[[int, int], Metrics]) -> list[Run]:
    """Returns a sweep's saved chunks, which may differ in size. `opening(first, size)` repeats their first steps."""
    if folder.saves(RUN):
        raise CheckpointError(f"{folder.path} holds a run; choose another folder")
    pieces, done = [], 0
    for first, path in folder.saves(SWEEP).items():
        try:
            if first != done:
                raise CheckpointError(f"{path} follows a chunk that is missing")
            arrays = (save := Save(path)).arrays()
        except CheckpointError as error:
            raise CheckpointError(f"{error}. Remove it and those after it to run them again") from error
        size = len(arrays["steps"])
        like = jax.tree.map(lambda leaf, size=size: jax.ShapeDtypeStruct((size, *leaf.shape), leaf.dtype), shapes)
        arrays = {
            name.replace("outputs/?/point/", "outputs/").replace("?/seen", "#"): array for name, array in arrays.items()
        }

        def piece(like: Run = like, arrays: Arrays = arrays) -> Run:
            return jax.device_get(Run(**{name: matched(part, arrays, name) for name, part in vars(like).items()}))

        def opens_alike(first: int = first, size: int = size) -> bool:
            """Rounding may tip a rare discrete sample, so one member in ten may differ."""
            both = jax.tree.map(lambda rows: np.asarray(rows[:, :OPENING]), (piece().history, opening(first, size)))
            return bool(np.mean([open_alike(*jax.tree.map(itemgetter(i), both)) for i in range(size)]) >= 0.9)

        try:
            if difference := identity.difference(save.details, opens_alike):
                raise CheckpointError(difference)
            pieces.append(piece())
        except CheckpointError as error:
            raise CheckpointError(
                f"{folder.path} holds a different sweep: {error}. Choose another folder; rg.load_run reads its members"
            ) from None
        done += size
    return pieces
