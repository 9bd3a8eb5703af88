"""Many runs in one compiled program."""

import contextlib
import dataclasses
import operator
import signal
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from regrew.core import checks, devices, host, programs, settings
from regrew.core.arrays import bytes_of, digest, frozen, on_host
from regrew.core.closures import Closure, hoist
from regrew.core.labels import is_pandas
from regrew.core.reports import Status
from regrew.core.types import Array, Key, Method, Metrics, Params
from regrew.problems.sharded import SPLIT, WHOLE, over_devices
from regrew.storage.folder import SWEEP, Folder
from regrew.storage.saves import Path
from regrew.training import progress as bars
from regrew.training.checkpoint import saved_members
from regrew.training.driver import deferred
from regrew.training.identity import OPENING, Identity
from regrew.training.run import Run
from regrew.training.train import train

_SAVES = 8
_CPU_CHUNK_BYTES = 2**26  # more members at once than this only cost memory


@dataclasses.dataclass(frozen=True, repr=False)
class Sweep:
    """The runs of a sweep.

    Attributes:
        runs: One `Run` of NumPy arrays, whose first axis is the members.
        labels: Each member's hyperparameters and "seed", by name. Seeds vary fastest.
    """

    runs: Run
    labels: dict[str, np.ndarray]

    def __len__(self) -> int:
        return len(self.labels["seed"])

    def __getitem__(self, member: int) -> Run:
        run = jax.tree.map(lambda leaf: leaf[member], self.runs)
        history = {name: rows[: int(run.steps)] for name, rows in run.history.items()}
        return dataclasses.replace(run, steps=int(run.steps), status=Status(int(run.status)), history=history)

    def select(self, **labels: Any) -> "Sweep":
        """Returns the members that have these labels."""
        chosen = np.ones(len(self), bool)
        for name, value in labels.items():
            checks.one_of("a label", name, list(self.labels))
            checks.one_of(name, value, np.unique(self.labels[name]).tolist())
            chosen &= self.labels[name] == value
        return Sweep(*jax.tree.map(lambda leaf: leaf[chosen], (self.runs, self.labels)))

    def table(self) -> dict[str, np.ndarray]:
        """Returns one row for each member, for `pandas.DataFrame`: labels, steps, status and last metrics."""
        last = {name: rows[:, -1] for name, rows in self.runs.history.items() if rows.ndim == 2}
        statuses = np.array([Status(code).name for code in self.runs.status])
        return self.labels | {"steps": self.runs.steps, "status": statuses} | last

    def __repr__(self) -> str:
        grid = " × ".join(f"{len(np.unique(values))} {name}" for name, values in self.labels.items())
        return f"Sweep({len(self)} runs of {grid}; {np.sum(self.runs.status >= Status.NOT_FINITE)} failed)"


def member_keys(key: Key, seed: Any) -> tuple[Key, Key]:
    """Returns the keys that a sweep's member with this seed gives to `params` and to `train`."""
    first, second = jax.random.split(jax.random.fold_in(key, seed))
    return first, second


def sweep(
    method: Method | Callable[..., Method],
    params: Params | Callable[[Key], Params],
    key: Key,
    steps: int,
    *,
    seeds: int = 1,
    grid: Mapping[str, Sequence[float]] | None = None,
    chunk_size: int | None = None,
    mesh: Mesh | None = None,
    checkpoint: Path | None = None,
    progress: bool | None = None,
    **options: Any,
) -> Sweep:
    """Trains every combination of `grid` with every seed. A member that fails only sets its own status.

    Args:
        method: A method, or a function that makes one from the grid's names as keywords. The values are
            traced, so they can be rates, strengths and limits, but not sizes.
        params: The start, or a function from a key to one, such as `problem.init`.
        key: With a member's seed, it gives that member's keys: see `member_keys`.
        steps: The most steps of each run.
        seeds: How many seeds.
        grid: The values of each hyperparameter.
        chunk_size: The members that run at once; by default as many as suit the device's memory.
        mesh: Devices to split the members over.
        checkpoint: A folder that each finished chunk is saved to, and that the same sweep resumes from.
        progress: Whether to show a bar. Ctrl-C returns the members that have finished.
        **options: `env_steps`, `until`, `monitor`, `every` and `output`, as for `train`.
    """
    labels, key = _labels(grid or {}, checks.count("seeds", seeds)), checks.key(key)
    if grid and not callable(method):
        raise TypeError(f"with a grid, method must be a function of {', '.join(grid)} that returns a method")
    if callable(method):  # with plain numbers, so that the method's own checks can read them
        for name, values in (grid or {}).items():
            for value in (np.min(values), np.max(values)):
                method(**{other: labels[other][0].item() for other in grid or ()} | {name: value.item()})

    def member(key: Key, label: dict[str, Array], steps: int = steps) -> Run:
        init_key, run_key = member_keys(key, label["seed"])
        made = method(**{name: label[name] for name in grid or ()}) if callable(method) else method
        return train(made, params(init_key) if callable(params) else params, run_key, steps, **options)

    def members(first: int, size: int) -> dict[str, np.ndarray]:
        return {name: values[np.minimum(np.arange(first, first + size), total - 1)] for name, values in labels.items()}

    def opening(first: int, size: int) -> Metrics:
        history = jax.vmap(lambda label: member(key, label, min(steps, OPENING)).history)
        return programs.call(history, members(first, size))

    total, pieces = len(labels["seed"]), []
    with contextlib.ExitStack() as stack:
        errors, folder = stack.enter_context(host.catching()), None if checkpoint is None else Folder(checkpoint)
        with settings.recording() as calls:
            run = frozen(hoist(member, key, jax.tree.map(operator.itemgetter(0), labels)))
        size = _chunk_size(run, total, chunk_size, 1 if mesh is None else mesh.size, folder is not None)
        if folder is not None:
            start = [] if callable(params) else jax.tree.leaves(params)
            given = {"key": digest(key), "grid or seeds": ",".join(labels) + digest(*labels.values())}
            identity = Identity(run, calls, given | {"start or steps": digest(steps, *start)})
            stack.enter_context(folder.locked(identity.name))
            pieces = saved_members(folder, identity, run.trace.shapes, opening)
        done = sum(len(piece.steps) for piece in pieces)
        bar = stack.enter_context(bars.bar(progress, total, done, unit="run"))
        terminated = stack.enter_context(deferred(signal.SIGTERM, folder is not None))
        mapped = jax.vmap(run, (None, 0))
        mapped = mapped if mesh is None else over_devices(mesh, mapped, (WHOLE, SPLIT), SPLIT)
        mapped = programs.compiled(mapped, key, members(0, size), owner=getattr(method, "update", method))
        try:
            while done < total and not (terminated and pieces):
                piece = jax.tree.map(
                    lambda leaf, left=total - done: on_host(leaf)[:left], mapped(key, members(done, size))
                )
                if errors:
                    raise errors[0]
                pieces.append(piece)
                if folder is not None:
                    folder.write(SWEEP, done, vars(piece), identity.details)  # pyright: ignore
                    folder.close()
                bar.update(len(piece.steps))
                done += size
        except KeyboardInterrupt:
            if not pieces:
                raise
    runs = jax.tree.map(lambda *leaves: np.concatenate(leaves), *pieces)
    return Sweep(runs, {name: values[: len(runs.steps)] for name, values in labels.items()})


def _labels(grid: Mapping[str, Any], seeds: int) -> dict[str, np.ndarray]:
    grid = {name: np.asarray(values) if is_pandas(values) else values for name, values in grid.items()}
    for name, values in grid.items():
        checks.require(
            f"grid[{name!r}]",
            values,
            lambda x: x.ndim == 1 and len(x) and np.all(x == x),
            "a list of numbers",
        )
    if "seed" in grid:
        raise ValueError('the grid cannot have a "seed"; give their number as seeds=')
    axes = {name: np.asarray(values, float) for name, values in grid.items()} | {"seed": np.arange(seeds)}
    return dict(zip(axes, (values.ravel() for values in np.meshgrid(*axes.values(), indexing="ij")), strict=True))


def _chunk_size(member: Closure, total: int, size: int | None, shards: int, saving: bool) -> int:
    """Judges a member's memory by the largest operation of its traced program, which costs no compilation."""
    if size is None:
        results = bytes_of(member.trace.shapes)
        devices.require_memory(f"keeping {total:,} runs", 2 * results * total, "fewer runs or steps")
        room = _CPU_CHUNK_BYTES if devices.on_cpu() else devices.available_memory() // 2
        size = shards * max(1, room // (results + 4 * max(member.trace.sizes())))
        if saving and devices.on_cpu():  # where small chunks cost little
            size = min(size, max(shards, total // _SAVES))
    chunks = -(-total // checks.count("chunk_size", size))
    return shards * -(-total // (chunks * shards))
