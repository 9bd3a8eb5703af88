"""Many runs in one compiled program."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from regrew.core import checks, devices, programs
from regrew.core.control import Pure, bytes_of, equations, hoist
from regrew.core.reports import Status
from regrew.core.types import Array, Key, Method, Params
from regrew.problems.sharded import Split
from regrew.training import progress as bars
from regrew.training import storage
from regrew.training.history import OPENING
from regrew.training.run import Run
from regrew.training.sweep_folder import SweepFolder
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
    checkpoint: storage.Path | None = None,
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
        **options: `until`, `monitor`, `every` and `output`, as for `train`.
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

    example = {name: values[0] for name, values in labels.items()}
    # A ready method is traced once, as by `train`. A function may make another method at each call.
    owner = getattr(method, "update", member)
    start = params if callable(params) else (jax.tree.structure(params), storage.digest(*jax.tree.leaves(params)))
    settings = "sweep", start, steps, tuple(options.items())
    pure, constants = programs.remembered(owner, settings, key, lambda: hoist(member, key, example))
    folder = None if checkpoint is None else SweepFolder(checkpoint, pure, constants, key, example, labels)
    total, shards = len(labels["seed"]), 1 if mesh is None else mesh.size
    if chunk_size is None:
        chunk_size = shards * _members_that_fit(pure, total)
        if folder is not None and devices.on_cpu():  # where small chunks cost little
            chunk_size = min(chunk_size, max(shards, total // _SAVES))
    chunks = -(-total // checks.count("chunk_size", chunk_size))
    size = shards * -(-total // (chunks * shards))

    members = jax.vmap(pure, (None, None, 0))
    if mesh is not None:
        split = Split(mesh)
        members = split.map(members, (split.whole, split.whole, split.lanes), split.lanes)

    def chunk(first: int) -> dict[str, np.ndarray]:
        return {name: values[np.minimum(np.arange(first, first + size), total - 1)] for name, values in labels.items()}

    build = functools.partial(programs.build, members, constants, key, chunk(0))
    opening = jax.jit(lambda label: member(key, label, min(steps, OPENING)).history)
    pieces = [] if folder is None else folder.pieces(lambda i: opening({name: labels[name][i] for name in labels}))
    done = sum(len(piece.steps) for piece in pieces)
    with bars.bar(progress, total, done, unit="run") as bar:
        try:
            while done < total:
                program = programs.remembered(owner, (settings, size, mesh), key, build)
                piece = multihost_utils.process_allgather(program(key, chunk(done)), tiled=True)
                pieces.append(jax.tree.map(operator.itemgetter(slice(total - done)), piece))
                if folder is not None:
                    folder.add(done, pieces[-1])
                bar.update(len(pieces[-1].steps))
                done += size
        except KeyboardInterrupt:
            if not pieces:
                raise
    runs = jax.tree.map(lambda *leaves: np.concatenate(leaves), *pieces)
    return Sweep(runs, {name: values[: len(runs.steps)] for name, values in labels.items()})


def _labels(grid: Mapping[str, Sequence[float]], seeds: int) -> dict[str, np.ndarray]:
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


def _members_that_fit(member: Pure, total: int) -> int:
    """Judges a member's memory by the largest operation of its traced program, which costs no compilation."""
    results = bytes_of(member.jaxpr.outvars)
    devices.require_memory(f"keeping {total:,} runs", 2 * results * total, "fewer runs or steps")
    room = _CPU_CHUNK_BYTES if devices.on_cpu() else devices.available_memory() // 2
    return max(1, room // (results + 4 * max(bytes_of(equation.outvars) for equation in equations(member.jaxpr))))
