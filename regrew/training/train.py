"""`train`: the loop that runs any method."""

import contextlib
import functools
import os
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from regrew.core import checks, host, programs
from regrew.core.control import hoist
from regrew.core.params import as_params
from regrew.core.reports import Status
from regrew.core.types import Key, Method, Metrics, Params
from regrew.training import loop
from regrew.training import progress as bars
from regrew.training.checkpoint import Checkpoint
from regrew.training.run import Position, Run, TrainingError

_CHUNK_SECONDS = 0.2
_CHUNK_BYTES = 2**17
_MOST_STEPS = 2**31 - 2**16


def train(
    method: Method,
    params: Params | Run,
    key: Key,
    steps: int,
    *,
    until: Callable[[Metrics], Any] | None = None,
    monitor: Callable[[Params, Key], Metrics] | None = None,
    every: int = 1,
    output: str = "last",
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
    callback: Callable[[int, Metrics], None] | None = None,
) -> Run:
    """Runs `method` from `params`. Step t is `rg.step` with the key `jax.random.fold_in(key, t)`.

    Called eagerly, it raises trouble as a `TrainingError` that carries the run so far, and Ctrl-C returns
    that run. It also works inside `jit`, `vmap` and `grad`: there rows after a stop repeat the last one, and
    trouble only sets `.status`.

    Args:
        method: Any optax transform; usually an estimator chained with `proximal`, or `auto`.
        params: Where to start, or a finished run to go on with for `steps` more.
        key: The run's PRNG key.
        steps: The most steps to take.
        until: `(metrics) -> bool`, compiled into the loop: stop after the first step where it holds.
        monitor: `(params, key) -> dict`, compiled into the loop; it joins the metrics of every `every`-th
            step, and is NaN in the others.
        every: See `monitor`.
        output: Which iterate `.params` is: the "last", one drawn at "random", or their "average".
        checkpoint: A folder to save to every few seconds, and to resume from if it holds this run.
        progress: Whether to show a bar; by default, in a terminal or a notebook.
        callback: `(step, metrics) -> None`, plain Python, given each row of the history as the run goes.
    """
    if not (hasattr(method, "init") and hasattr(method, "update")):
        raise TypeError(f"method must be an optax transform, such as rg.auto(problem); got {method!r}")
    key, steps = checks.key(key), checks.count("steps", steps, least=0)
    checks.one_of("output", output, ("last", "random", "average"))
    recipe = loop.Recipe(method, until, monitor, checks.count("every", every), output)
    start, history = _start(recipe, params)
    program = None if programs.tracing((start, key)) else _compiled(recipe, start, key)
    if program is not None:
        if int(start.steps) + steps > _MOST_STEPS:
            raise ValueError(f"a run has at most {_MOST_STEPS:,} steps; got {steps:,}")
        folder = None if checkpoint is None else Checkpoint(checkpoint, program[0], start, key)
        return _drive(*program, start, history, key, steps, until is None, folder, progress, callback)

    if checkpoint is not None or callback is not None:
        raise ValueError(
            "checkpoint and callback need train to be called eagerly, not inside jit, vmap or grad"
        )
    advance, constants = hoist(recipe.advance, start, key)
    end, rows = loop.scan(
        functools.partial(advance, constants), start, key, steps, bars.traced(progress, steps)
    )
    return _run(end, end.steps, end.status, _joined([history, rows], jnp))


def _start(recipe: loop.Recipe, params: Params | Run) -> tuple[Position, Metrics]:
    if isinstance(params, Run):
        run, params = params, params.iterate
        expected = jax.eval_shape(recipe.method.init, params)
        if jax.tree.map(jnp.shape, jax.tree.leaves(expected)) != jax.tree.map(
            jnp.shape, jax.tree.leaves(run.state)
        ):
            raise ValueError(
                "this run's state belongs to another method; pass run.params to start a new run there"
            )
        state, steps, outputs, history = run.state, run.steps, run.outputs, run.history
    else:
        params = as_params(params)
        state = programs.call(recipe.method.update, "init", recipe.method.init, params)
        steps, outputs, history = 0, {}, {}
    return Position(
        params, state, jnp.int32(steps), jnp.int32(Status.OK), recipe.outputs(params, outputs)
    ), history


def _compiled(recipe: loop.Recipe, start: Position, key: Key) -> tuple[programs.Program, int, int] | None:
    """Returns the program of one chunk, its most steps and the bytes of a row; None if the method is traced."""

    def make() -> tuple[programs.Program, int, int] | None:
        advance, constants = hoist(recipe.advance, start, key, numbers=True)
        if checks.is_traced(constants):
            return None
        row = jax.tree.leaves(jax.eval_shape(advance, constants, start, key)[1])
        row_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in row)
        capacity = max(1, _CHUNK_BYTES // max(row_bytes, 32))

        def chunk(constants: list[Any], *args: Any) -> Any:
            return loop.chunk(functools.partial(advance, constants), capacity, *args)

        return programs.build(chunk, constants, start, key, np.int32(0)), capacity, row_bytes

    settings = (recipe.until, recipe.monitor, recipe.every, recipe.output)
    return programs.remembered(recipe.method.update, settings, (start, key), make)


def _drive(
    program: programs.Program,
    capacity: int,
    row_bytes: int,
    position: Position,
    history: Metrics,
    key: Key,
    steps: int,
    runs_to_the_end: bool,
    folder: Checkpoint | None,
    progress: bool | None,
    callback: Callable[[int, Metrics], None] | None,
) -> Run:
    """Calls the program for a fraction of a second at a time, and between calls does what needs Python."""
    if runs_to_the_end:
        programs.require_memory(f"a history of {steps:,} steps", 2 * steps * row_bytes, "fewer steps")
    first = int(position.steps)
    last, pieces = first + steps, [history]
    if folder is not None:
        position, pieces = folder.resume(position, pieces, last)
    done, status, size = int(position.steps), Status(int(position.status)), 1
    catching = host.catching() if program.calls_host else contextlib.nullcontext([])
    with bars.bar(progress, steps, done - first) as bar, catching as errors:
        try:
            while status == Status.OK and (done < last or not pieces[-1]):
                began = time.perf_counter()
                following, rows = program(position, key, np.int32(min(size, last - done)))
                reached, code = map(int, jax.device_get((following.steps, following.status)))
                size = int(np.clip(size * _CHUNK_SECONDS / (time.perf_counter() - began), 1, capacity))
                rows = loop.history_of(rows, reached - done)
                # One assignment, so that Ctrl-C cannot part the position from its history.
                position, pieces[len(pieces) :], done, status = following, [rows], reached, Status(code)
                bars.show(bar, rows)
                for index in range(taken := len(rows["samples"])) if callback else ():
                    callback(done - taken + index + 1, {name: column[index] for name, column in rows.items()})  # pyright: ignore
                if folder is not None and folder.due():
                    folder.save(position, pieces)
                status = Status.HOST_ERROR if errors else status
        except KeyboardInterrupt:
            status = Status.INTERRUPTED
        except Exception as error:
            errors.append(error)
            status = Status.HOST_ERROR
    if errors and isinstance(errors[0], KeyboardInterrupt):
        status = Status.INTERRUPTED
    run = _run(position, done, status, _joined(pieces, np))
    try:
        if folder is not None:
            folder.save(position, pieces)
    except OSError as error:
        errors.append(error)
        status = Status.HOST_ERROR
    if status >= Status.NOT_FINITE:
        cause = f"{type(errors[0]).__name__}: {errors[0]}" if errors else status.message
        message = (
            f"training failed at step {done + 1}: {cause}. This error's .run holds the {done} good steps"
        )
        raise TrainingError(message, run) from (errors[0] if errors else None)
    return run


def _run(position: Position, steps: Any, status: Any, history: Metrics) -> Run:
    return Run(
        loop.reported_point(position),
        position.state,
        steps,
        status,
        history,
        position.params,
        position.outputs,
    )


def _joined(pieces: list[Metrics], numpy: Any) -> Metrics:
    """Joins histories. A metric that one of them lacks is NaN there."""
    pieces = [piece for piece in pieces if piece]
    examples = {name: column for piece in pieces for name, column in piece.items()}

    def column(piece: Metrics, name: str) -> Any:
        return (
            piece[name]
            if name in piece
            else numpy.full((len(piece["samples"]), *examples[name].shape[1:]), np.nan)
        )

    return {name: numpy.concatenate([column(piece, name) for piece in pieces]) for name in examples}
