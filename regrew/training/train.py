"""`train`: the loop that runs any method."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from regrew.core import checks
from regrew.core.types import Key, Method, Metrics, Params
from regrew.training import loop
from regrew.training.budget import Budget
from regrew.training.run import Run
from regrew.training.trainer import Trainer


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
    return Trainer(recipe, key).run(params, budget, checkpoint, progress, callback)
