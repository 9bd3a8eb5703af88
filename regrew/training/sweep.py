"""Many runs in one compiled program."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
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
from regrew.core.control import Scratch
from regrew.core.reports import find
from regrew.core.types import Key, Method, Metrics, Params
from regrew.problems.sharded import SPLIT, WHOLE, over_devices
from regrew.storage.folder import SWEEP, Folder
from regrew.storage.saves import Path
from regrew.training import progress as bars
from regrew.training.checkpoint import saved_members
from regrew.training.driver import deferred
from regrew.training.identity import OPENING, Identity
from regrew.training.members import Members
from regrew.training.run import Run
from regrew.training.sweep_result import Sweep

_SAVES = 8
_MOST_STORED_BYTES = 2**32
_CPU_CHUNK_BYTES = 2**26  # more members at once than this only cost memory


def sweep(
    method: Method | Callable[..., Method],
    params: Params | Callable[[Key], Params],
    key: Key,
    steps: int,
    *,
    seeds: int = 1,
    grid: Mapping[str, Sequence[float]] | None = None,
    chunk_size: int | None = None,
    keep_state: bool | None = None,
    mesh: Mesh | None = None,
    checkpoint: Path | None = None,
    progress: bool | None = None,
    **options: Any,
) -> Sweep:
    """Trains every combination of `grid` with every seed. A member that fails only sets its own status.

    Args:
        method: A method, or a function that makes one from the grid's names as keywords. The values are traced, so they
            can be rates, strengths and limits, but not sizes.
        params: The start, or a function from a key to one, such as `problem.init`.
        key: With a member's seed, it gives that member's keys: `jax.random.split(jax.random.fold_in(key, seed))`
            are those for `params` and for `train`.
        steps: The most steps of each run.
        seeds: How many seeds.
        grid: The values of each hyperparameter.
        chunk_size: The members that run at once; by default as many as suit the device's memory.
        keep_state: Whether to return each member's `state`, which `train` needs to go on with it. By default yes,
            unless the steps that `replay` stores would take over 4 GiB in all.
        mesh: Devices to split the members over.
        checkpoint: A folder that each finished chunk is saved to, and that the same sweep resumes from.
        progress: Whether to show a bar. Ctrl-C returns the members that have finished.
        **options: `env_steps`, `until`, `monitor`, `every` and `output`, as for `train`.

    Returns:
        A `Sweep`.

    >>> import jax, optax, regrew as rg
    >>> estimator = rg.score_function(rg.finite_sum(lambda x, row: (x - row) ** 2, [1.0, 3.0]), 2)
    >>> method = lambda rate: optax.chain(estimator, optax.sgd(rate))
    >>> rg.sweep(method, 0.0, jax.random.key(0), 1, seeds=2, grid={"rate": [0.25, 0.5]}).runs.params
    array([1., 1., 2., 2.], dtype=float32)
    """
    members, key = Members(method, params, grid or {}, seeds, options), checks.key(key)
    with contextlib.ExitStack() as stack:
        errors, folder = stack.enter_context(host.catching()), None if checkpoint is None else Folder(checkpoint)
        with settings.recording() as calls:
            first = jax.tree.map(operator.itemgetter(0), members.labels)
            run = frozen(hoist(lambda key, label: members.run(key, label, steps), key, first))
        if keep_state is None:
            keep_state = len(members) * bytes_of(find(Scratch, run.trace.shapes)) <= _MOST_STORED_BYTES
        if not keep_state:
            run = hoist(lambda *args, whole=run: dataclasses.replace(whole(*args), state=None), key, first)
        size = _chunk_size(run, len(members), chunk_size, 1 if mesh is None else mesh.size, folder is not None)
        pieces, identity = [], None
        if folder is not None:
            identity = Identity(run, calls, _given(members, key, steps))
            stack.enter_context(folder.locked(identity.name))
            pieces = saved_members(folder, identity, run.trace.shapes, functools.partial(_opening, members, key, steps))
        done = sum(len(piece.steps) for piece in pieces)
        bar = stack.enter_context(bars.bar(progress, len(members), done, unit="run"))
        terminated = stack.enter_context(deferred(signal.SIGTERM, folder is not None))
        run_chunk = _chunk_runner(members, run, key, size, mesh)
        try:
            for first in range(done, len(members), size):
                if terminated and pieces:
                    break
                piece = run_chunk(first)
                if errors:
                    raise errors[0]
                pieces.append(piece)
                if folder is not None and identity is not None:
                    folder.write(SWEEP, first, vars(piece), identity.details)
                    folder.close()
                bar.update(len(piece.steps))
        except KeyboardInterrupt:
            if not pieces:
                raise
    runs = jax.tree.map(lambda *leaves: np.concatenate(leaves), *pieces)
    return Sweep(runs, members.chunk(0, len(runs.steps)))


def _chunk_runner(members: Members, run: Closure, key: Key, size: int, mesh: Mesh | None) -> Callable[[int], Run]:
    """Returns a function that runs `size` members at once, from the one that it is given."""
    mapped = jax.vmap(run, (None, 0))
    mapped = mapped if mesh is None else over_devices(mesh, mapped, (WHOLE, SPLIT), SPLIT)
    mapped = programs.compiled(
        mapped, key, members.chunk(0, size), owner=getattr(members.method, "update", members.method)
    )

    def run_chunk(first: int) -> Run:
        return jax.tree.map(lambda leaf: on_host(leaf)[: len(members) - first], mapped(key, members.chunk(first, size)))

    return run_chunk


def _given(members: Members, key: Key, steps: int) -> dict[str, str]:
    """Returns digests of the arguments, which a folder's earlier sweep must share."""
    start = [] if callable(members.params) else jax.tree.leaves(members.params)
    grid = ",".join(members.labels) + digest(*members.labels.values())
    return {"key": digest(key), "grid or seeds": grid, "start or steps": digest(steps, *start)}


def _opening(members: Members, key: Key, steps: int, first: int, size: int) -> Metrics:
    """Returns the history of some members' first steps, to compare with a saved one."""
    history = jax.vmap(lambda label: members.run(key, label, min(steps, OPENING)).history)
    return programs.call(history, members.chunk(first, size))


def _chunk_size(member: Closure, total: int, size: int | None, shards: int, saving: bool) -> int:
    """Judges a member's memory by the largest operation of its traced program, which costs no compilation."""
    if size is None:
        results = bytes_of(member.trace.shapes)
        devices.require_memory(
            f"keeping {total:,} runs", 2 * results * total, "fewer runs or steps, or keep_state=False"
        )
        room = _CPU_CHUNK_BYTES if devices.on_cpu() else devices.available_memory() // 2
        size = shards * max(1, room // (results + 4 * max(member.trace.sizes())))
        if saving and devices.on_cpu():  # where small chunks cost little
            size = min(size, max(shards, total // _SAVES))
    chunks = -(-total // checks.count("chunk_size", size))
    return shards * -(-total // (chunks * shards))
