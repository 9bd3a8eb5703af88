"""`train`: the loop that runs any method."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from regrew.core import checks, devices, host, meshes, programs, reports, settings
from regrew.core.arrays import digest, frozen, named_shapes
from regrew.core.closures import Closure, hoist
from regrew.core.params import as_params
from regrew.core.reports import Status
from regrew.core.types import Array, Key, Method, Metrics, Params, Tree
from regrew.storage.saves import CheckpointError
from regrew.training import history, loading, loop
from regrew.training import progress as bars
from regrew.training.budget import MOST_STEPS, Budget
from regrew.training.checkpoint import Checkpoint
from regrew.training.driver import Driver
from regrew.training.identity import Identity
from regrew.training.run import Position, Run, StoredState


def train(
    method: Method,
    params: Params | Run,
    key: Key,
    steps: int | None = None,
    *,
    env_steps: int | None = None,
    seconds: float | None = None,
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
        params: Where to start, or a run to go on with for a further budget. Your arrays are never invalidated.
        key: The run's PRNG key.
        steps: The most steps to take. Give this, `env_steps` or `seconds`; the first to run out ends the run.
        env_steps: End after the step that reaches this many steps of the environment.
        seconds: End once the call has taken this long, compilation included.
        until: `(metrics) -> bool`, compiled into the loop: stop after the first step where it holds.
        monitor: `(params, key) -> dict`, compiled into the loop; it joins the metrics of every `every`-th
            step, and is NaN in the others.
        every: See `monitor`.
        output: Which iterate `.params` is: the "last", one drawn at "random", their "average", or the "best" by
            the monitor's first value.
        checkpoint: A folder to save to every few seconds, and to resume from if it holds this run.
        progress: Whether to show a bar; by default, in a terminal or a notebook.
        callback: `(step, metrics) -> None`, plain Python, given each row of the history as the run goes.

    Returns:
        A `Run`, with `.params`, `.history` and `.status`.

    >>> import jax, optax, regrew as rg
    >>> problem, key = rg.episodes("CartPole-v1", horizon=5), jax.random.key(0)
    >>> method = optax.chain(rg.score_function(problem, 4), optax.adam(1e-2))
    >>> rg.train(method, problem.init(key), key, env_steps=50).history["env_steps"]
    array([20, 40, 60])
    """
    if not (hasattr(method, "init") and hasattr(method, "update")):
        raise TypeError(f"method must be an optax transform, such as rg.auto(problem); got {method!r}")
    key, budget = checks.key(key), Budget.of(steps, env_steps, seconds)
    checks.one_of("output", output, ("last", "random", "average", "best"))
    if output == "best" and monitor is None:
        raise ValueError('output="best" needs a monitor, such as lambda params, key: {"test": rg.evaluate(...).mean}')
    recipe = loop.Recipe(method, until, monitor, checks.count("every", every), output)
    origin = _origin(method, params)
    begin, earlier = functools.partial(_first_position, recipe, origin), origin.history
    start = begin()
    goal = budget.goal(start.state)

    def traced(advance: Callable[[Position, Key], Any]) -> Closure:
        return hoist(meshes.keeping_shardings(advance, (start, key)), start, key)

    with contextlib.ExitStack() as stack:
        errors = None if programs.tracing((start, key)) else stack.enter_context(host.catching())
        with contextlib.nullcontext([]) if errors is None else settings.recording() as calls:
            stages = list(map(traced, [recipe.advance] if errors is None else recipe.by_stage(start)))

        def whole() -> Closure:
            return stages[0] if len(stages) == 1 else traced(recipe.advance)

        if errors is None or checks.is_traced(stages):
            if checkpoint is not None or callback is not None or seconds is not None:
                raise ValueError(
                    "checkpoint, callback and seconds need train to be called eagerly, not inside jit, vmap or grad"
                )
            if (steps := budget.steps) is None:
                raise ValueError("inside jit, vmap or grad the history has a fixed length, so give steps as well")
            if True in (step := whole()).trace.parameter("ordered") and "io_callback" in step.trace.operations:
                key, _ = host.refuse_vmap((key, (start.params, step.constants)))
            end, rows = loop.scan(step, start, key, steps, goal, bars.traced(progress, steps))
            return loop.finished(end, history.joined([earlier, rows], jnp))

        stages = frozen(stages if stages[0].trace.calls_host == stages[-1].trace.calls_host else [whole()])
        driver, first, folder = Driver(stages, key, begin, method.update, goal), int(start.steps), None
        steps = MOST_STEPS - first if budget.steps is None else budget.steps
        if first + steps > MOST_STEPS:
            raise ValueError(f"a run has at most {MOST_STEPS:,} steps; got {steps:,}")
        if until is None and env_steps is None and seconds is None:
            devices.require_memory(f"a history of {steps:,} steps", 2 * steps * driver.row_bytes, "fewer steps")
        if checkpoint is not None:
            given = {"key": digest(key), "start": digest(start.steps, *jax.tree.leaves(start.params))}
            folder = Checkpoint(checkpoint, Identity(whole(), calls, given), origin.iterate, first)
            stack.enter_context(folder.folder.locked(folder.identity.name))
            start, earlier = folder.resume(start, begin, driver.advance) or (start, earlier)
            if (saved := int(start.steps)) > first + steps:
                raise CheckpointError(
                    f"{checkpoint} holds {saved} steps of this run, more than the {first + steps} asked for"
                )
        meter = bars.Meter(progress, budget, goal, int(start.steps) - first, start.state)
        stack.enter_context(meter.bar)
        return driver.run(start, earlier, meter, budget, first + steps, folder, callback, errors)


def _origin(method: Method, run: Params | Run) -> Run:
    """Returns the run to go on with. Its state is None where the method is to make a fresh one."""
    if not isinstance(run, Run):
        return Run(None, None, 0, Status.OK, {}, as_params(run), {})
    if np.ndim(run.steps):
        raise ValueError("this is a sweep's stack of runs; pick one with jax.tree.map(lambda leaf: leaf[i], runs)")
    shapes = hoist(meshes.keeping_shardings(method.init, (run.iterate,)), run.iterate).trace.shapes
    if isinstance(run.state, StoredState):
        try:
            arrays = {f"state/{name}": array for name, array in run.state.arrays.items()}
            return dataclasses.replace(run, state=loading.state_of(shapes, arrays))
        except CheckpointError:
            return dataclasses.replace(run, state=None, iterate=run.params)
    if named_shapes(shapes) != named_shapes(run.state):
        if run.state is None:
            raise ValueError("this run has no state; pass run.params to start anew, or sweep with keep_state=True")
        raise ValueError("this run's state belongs to another method; pass run.params to start a new run there")
    return run


def _first_position(recipe: loop.Recipe, run: Run) -> Position:
    """Returns new arrays, which the loop may donate."""

    def position(params: Params, state: Tree, steps: Array, outputs: Tree) -> Position:
        state = reports.counting_from(run.history, recipe.method.init(params)) if state is None else state
        steps, status = jnp.asarray(steps, jnp.int32), jnp.int32(Status.OK)
        return Position(params, state, steps, status, recipe.outputs(params, outputs))

    return programs.call(position, run.iterate, run.state, run.steps, run.outputs)
