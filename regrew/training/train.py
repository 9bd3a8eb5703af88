"""`train`: the loop that runs any method."""

import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from regrew.core import checks, devices, host, programs
from regrew.core.control import hoist
from regrew.core.params import as_params
from regrew.core.types import Key, Method, Metrics, Params
from regrew.training import driver, history, loop
from regrew.training import progress as bars
from regrew.training.checkpoint import Checkpoint
from regrew.training.run import Position, Run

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
    start, earlier = _start(recipe, params)
    chunk = None if programs.tracing((start, key)) else driver.compiled(recipe, start, key)
    if chunk is not None:
        if int(start.steps) + steps > _MOST_STEPS:
            raise ValueError(f"a run has at most {_MOST_STEPS:,} steps; got {steps:,}")
        if until is None:
            devices.require_memory(f"a history of {steps:,} steps", 2 * steps * chunk.row_bytes, "fewer steps")
        folder = None if checkpoint is None else Checkpoint(checkpoint, chunk.program, start, key)
        return driver.drive(chunk, start, earlier, key, steps, folder, progress, callback)

    if checkpoint is not None or callback is not None:
        raise ValueError("checkpoint and callback need train to be called eagerly, not inside jit, vmap or grad")

    def scan(start: Position, key: Key) -> tuple[Position, Metrics]:
        advance, constants = hoist(recipe.advance, start, key)
        if advance.holds_host_state:
            key, _ = host.refuse_vmap((key, (start.params, constants)))
        return loop.scan(advance, constants, start, key, steps, bars.traced(progress, steps))

    end, rows = programs.call(method.update, (recipe.settings, steps, progress), scan, start, key)
    return loop.finished(end, history.joined([earlier, rows], jnp))


def _start(recipe: loop.Recipe, params: Params | Run) -> tuple[Position, Metrics]:
    run = params if isinstance(params, Run) else None
    params = as_params(params) if run is None else run.iterate
    state = programs.call(recipe.method.update, "init", recipe.method.init, params)
    zero = jax.device_put(np.int32(0))  # steps, and Status.OK
    if run is None:
        return Position(params, state, zero, zero, recipe.outputs(params, {})), {}
    if jax.tree.map(jnp.shape, state) != jax.tree.map(jnp.shape, run.state):
        raise ValueError("this run's state belongs to another method; pass run.params to start a new run there")
    outputs = recipe.outputs(params, run.outputs)
    return Position(params, run.state, jnp.asarray(run.steps, jnp.int32), zero, outputs), run.history
