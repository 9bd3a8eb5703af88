"""What `train` does with its arguments: it traces the step, finds where the run stands, and picks a loop."""

import contextlib
import dataclasses
import functools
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
from regrew.core.types import Array, Key, Metrics, Params, Tree
from regrew.storage.saves import CheckpointError, Path
from regrew.training import history, loading, loop
from regrew.training import progress as bars
from regrew.training.budget import MOST_STEPS, Budget
from regrew.training.checkpoint import Checkpoint
from regrew.training.driver import CompiledStage, Driver, compiled_stage
from regrew.training.identity import Identity
from regrew.training.run import Position, Run, StoredState


@dataclasses.dataclass
class _Traced:
    """A recipe's step, and what has been derived from it so far."""

    stages: list[Closure]
    settings: settings.Calls
    compiled: list[CompiledStage] | None = None
    identity: Identity | None = None


class Trainer:
    """Runs a recipe. It traces the step once, so all its calls must be for one run."""

    def __init__(self, recipe: loop.Recipe, key: Key) -> None:
        self.recipe, self.key = recipe, key
        self._by_ticket: dict[int, _Traced] = {}  # a trace holds the ticket of `host.catching`
        self._state_shapes: Tree = None

    def run(
        self,
        params: Params | Run,
        budget: Budget,
        checkpoint: Path | None = None,
        progress: bool | None = False,
        callback: Callable[[int, Metrics], None] | None = None,
    ) -> Run:
        """Takes the arguments of `train`."""
        origin = self._origin(params)
        begin, earlier = functools.partial(_first_position, self.recipe, origin), origin.history
        start = begin()

        def scanned(step: Closure) -> Run:
            if checkpoint is not None or callback is not None or budget.seconds is not None:
                raise ValueError(
                    "checkpoint, callback and seconds need train to be called eagerly, not inside jit, vmap or grad"
                )
            return self._scanned(step, start, earlier, budget, progress)

        if programs.tracing((start, self.key)):
            return scanned(self._hoisted(self.recipe.advance, start))
        with contextlib.ExitStack() as stack:
            errors, traced = stack.enter_context(host.catching()), self._traced(start)
            if checks.is_traced(traced.stages):
                return scanned(self._whole(traced, start))
            driver = Driver(self._compiled(traced, start), self.key, begin, budget.goal(start.state))
            first, folder = int(start.steps), None
            steps = self._most_steps(budget, first, driver.row_bytes)
            if checkpoint is not None:
                folder = Checkpoint(checkpoint, self._identity(traced, start), origin.iterate, first)
                stack.enter_context(folder.folder.locked(folder.identity.name))
                start, earlier = folder.resume(start, begin, driver.advance) or (start, earlier)
                if (saved := int(start.steps)) > first + steps:
                    raise CheckpointError(
                        f"{checkpoint} holds {saved} steps of this run, more than the {first + steps} asked for"
                    )
            meter = bars.Meter(progress, budget, driver.goal, int(start.steps) - first, start.state)
            stack.enter_context(meter.bar)
            return driver.run(start, earlier, meter, budget, first + steps, folder, callback, errors)

    def _origin(self, run: Params | Run) -> Run:
        """Returns the run to go on with. Its state is None where the method is to make a fresh one."""
        if not isinstance(run, Run):
            return Run(None, None, 0, Status.OK, {}, as_params(run), {})
        if np.ndim(run.steps):
            raise ValueError("this is a sweep's stack of runs; pick one with jax.tree.map(lambda leaf: leaf[i], runs)")
        if self._state_shapes is None:
            init = meshes.keeping_shardings(self.recipe.method.init, (run.iterate,))
            self._state_shapes = hoist(init, run.iterate).trace.shapes
        shapes = self._state_shapes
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

    def _scanned(self, step: Closure, start: Position, earlier: Metrics, budget: Budget, progress: bool | None) -> Run:
        """The run inside `jit`, `vmap` or `grad`."""
        if (steps := budget.steps) is None:
            raise ValueError("inside jit, vmap or grad the history has a fixed length, so give steps as well")
        key = self.key
        if True in step.trace.parameter("ordered") and "io_callback" in step.trace.operations:
            key, _ = host.refuse_vmap((key, (start.params, step.constants)))
        end, rows = loop.scan(step, start, key, steps, budget.goal(start.state), bars.traced(progress, steps))
        return loop.finished(end, history.joined([earlier, rows], jnp))

    def _hoisted(self, advance: Callable[[Position, Key], Any], start: Position) -> Closure:
        return hoist(meshes.keeping_shardings(advance, (start, self.key)), start, self.key)

    def _traced(self, start: Position) -> _Traced:
        if (ticket := host.ticket()) not in self._by_ticket:
            with settings.recording() as calls:
                stages = [self._hoisted(advance, start) for advance in self.recipe.by_stage(start)]
            self._by_ticket[ticket] = _Traced(stages, calls)
        return self._by_ticket[ticket]

    def _whole(self, traced: _Traced, start: Position) -> Closure:
        """Returns one step for all the stages."""
        return traced.stages[0] if len(traced.stages) == 1 else self._hoisted(self.recipe.advance, start)

    def _compiled(self, traced: _Traced, start: Position) -> list[CompiledStage]:
        if traced.compiled is None:
            alike = traced.stages[0].trace.calls_host == traced.stages[-1].trace.calls_host
            traced.stages = frozen(traced.stages if alike else [self._whole(traced, start)])
            traced.compiled = [compiled_stage(stage, self.recipe.method.update) for stage in traced.stages]
        return traced.compiled

    def _identity(self, traced: _Traced, start: Position) -> Identity:
        if traced.identity is None:
            given = {"key": digest(self.key), "start": digest(start.steps, *jax.tree.leaves(start.params))}
            traced.identity = Identity(self._whole(traced, start), traced.settings, given)
        return traced.identity

    def _most_steps(self, budget: Budget, first: int, row_bytes: int) -> int:
        """Returns the most steps that this call may take, or refuses a budget that is too large."""
        steps = MOST_STEPS - first if budget.steps is None else budget.steps
        if first + steps > MOST_STEPS:
            raise ValueError(f"a run has at most {MOST_STEPS:,} steps; got {steps:,}")
        if self.recipe.until is None and budget.env_steps is None and budget.seconds is None:
            devices.require_memory(f"a history of {steps:,} steps", 2 * steps * row_bytes, "fewer steps")
        return steps


def _first_position(recipe: loop.Recipe, run: Run) -> Position:
    """Returns new arrays, which the loop may donate."""

    def position(params: Params, state: Tree, steps: Array, outputs: Tree) -> Position:
        state = reports.counting_from(run.history, recipe.method.init(params)) if state is None else state
        steps, status = jnp.asarray(steps, jnp.int32), jnp.int32(Status.OK)
        return Position(params, state, steps, status, recipe.outputs(params, outputs))

    return programs.call(position, run.iterate, run.state, run.steps, run.outputs)
