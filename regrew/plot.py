"""Pictures of runs. Each function draws on `ax`, or on a new figure, and returns the axes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from regrew.core import checks
from regrew.core.types import Params
from regrew.prox.leaves import flatten, matching, pick
from regrew.training.run import Run
from regrew.training.sweep_result import Sweep

Runs = Run | Sweep | Sequence[Run]


def curves(runs: Runs | Mapping[str, Runs], y: str = "reward", x: str = "steps", ax: Any = None) -> Any:
    """Draws a metric of some runs: the median over seeds, and their middle half.

    Args:
        runs: A run (a vmapped one too), a list of runs, or a sweep, which gives one curve for each combination. A dict
            of those by name compares methods.
        y: A name in the history.
        x: "steps", or a name in the history such as "samples" or "env_steps".
        ax: Matplotlib axes, or None for a new figure.

    Returns:
        The axes.

    >>> import jax, optax, regrew as rg
    >>> problem = rg.finite_sum(lambda x, row: (x - row) ** 2, [1.0, 3.0])
    >>> run = rg.train(optax.chain(rg.score_function(problem, 2), optax.sgd(0.1)), 0.0, jax.random.key(0), 20)
    >>> ax = rg.plot.curves(run, x="samples")
    """
    ax = _axes(ax)
    for name, group in runs.items() if isinstance(runs, Mapping) else [("", runs)]:
        for label, members in _groups(group).items():
            lines = [line for run in members if len((line := _line(run, x, y))[0])]
            if not lines:
                continue
            grid = np.unique(np.concatenate([line[0] for line in lines]))
            grid = grid[:: 1 + len(grid) // 2000]
            low, middle, high = np.percentile([np.interp(grid, *line) for line in lines], [25, 50, 75], axis=0)
            (drawn,) = ax.plot(grid, middle, label=" ".join(filter(None, (name, label))) or None)
            if len(lines) > 1:
                ax.fill_between(grid, low, high, color=drawn.get_color(), alpha=0.2, linewidth=0)
    ax.set(xlabel=x.replace("_", " "), ylabel=y.replace("_", " "))
    if ax.get_legend_handles_labels()[0]:
        ax.legend()
    return ax


def sparsity(params: Params, ax: Any = None) -> Any:
    """Draws each weight array's share of exact zeros.

    Args:
        params: The parameters θ.
        ax: Matplotlib axes, or None for a new figure.

    Returns:
        The axes.

    >>> import jax.numpy as jnp, regrew as rg
    >>> ax = rg.plot.sparsity({"kernel": jnp.eye(3), "bias": jnp.zeros(3)})
    """
    ax, leaves = _axes(ax), _weights(params)
    ax.barh(list(leaves), [np.mean(np.asarray(leaf) == 0) for leaf in leaves.values()])
    ax.set(xlabel="share of exact zeros", xlim=(0, 1), ylim=(len(leaves) - 0.5, -0.5))
    return ax


def path(sweep: Sweep, name: str, ax: Any = None, *, most: int = 50) -> Any:
    """Draws the regularization path: the `most` largest weights against the hyperparameter `name`, for seed 0.

    Args:
        sweep: From `rg.sweep`.
        name: One of its grid's names. The others stay at their first value.
        ax: Matplotlib axes, or None for a new figure.
        most: How many weights to draw.

    Returns:
        The axes.

    >>> import jax, optax, regrew as rg
    >>> estimator = rg.score_function(rg.finite_sum(lambda x, row: (x - row) ** 2, [1.0, 3.0]), 2)
    >>> method = lambda strength: optax.chain(estimator, rg.proximal(rg.prox.l1(strength), 0.1))
    >>> ax = rg.plot.path(rg.sweep(method, 0.0, jax.random.key(0), 20, grid={"strength": [1, 2, 4]}), "strength")
    """
    checks.one_of("name", name, list(sweep.labels))
    members = sweep.select(**{other: values[0] for other, values in sweep.labels.items() if other != name})
    order = np.argsort(members.labels[name])
    weights = np.stack([np.concatenate([np.ravel(x) for x in _weights(members[i].params).values()]) for i in order])
    ax, values = _axes(ax), members.labels[name][order]
    ax.plot(values, weights[:, np.argsort(-np.abs(weights).max(0), kind="stable")[:most]], marker=".")
    ax.set(xlabel=name.replace("_", " "), ylabel="weight", xscale="log" if values[0] > 0 else "linear")
    return ax


def front(result: Any, ax: Any = None) -> Any:
    """Draws the held-out loss against the size of the formulas on a search's front.

    Args:
        result: From `rg.fex.search`. A star marks its own formula.
        ax: Matplotlib axes, or None for a new figure.

    Returns:
        The axes.

    >>> import jax, numpy as np, regrew as rg
    >>> x = np.random.default_rng(0).uniform(1, 5, (100, 2))
    >>> ax = rg.plot.front(rg.fex.search(rg.fex.regression(x, x[:, 0] / x[:, 1]), 2, jax.random.key(0)))
    """
    ax, sizes, losses = _axes(ax), [one.size for one in result.front], [one.loss for one in result.front]
    ax.step(sizes, losses, where="post", marker="o")
    ax.plot(result.size, result.loss, "*", markersize=14, label=f"${result.latex}$" if result.size < 40 else "result")
    ax.set(xlabel="size", ylabel="held-out loss", yscale="log" if min(losses) > 0 else "linear")
    ax.legend()
    return ax


def _axes(ax: Any) -> Any:
    return checks.optional("matplotlib.pyplot", "plot").subplots(layout="constrained")[1] if ax is None else ax


def _weights(params: Params) -> Mapping[str, Any]:
    return pick(flatten(params), matching(params, ()))


def _groups(runs: Runs) -> dict[str, list[Run]]:
    if isinstance(runs, Run):
        if np.ndim(runs.steps) == 0:
            return {"": [runs]}
        runs = Sweep(jax.device_get(runs), {"seed": np.arange(len(runs.steps))})
    if not isinstance(runs, Sweep):
        return {"": list(runs)}
    groups: dict[str, list[Run]] = {}
    for member in range(len(runs)):
        label = ", ".join(f"{name}={values[member]:g}" for name, values in runs.labels.items() if name != "seed")
        groups.setdefault(label, []).append(runs[member])
    return groups


def _line(run: Run, x: str, y: str) -> tuple[np.ndarray, np.ndarray]:
    checks.one_of("y", y, [name for name, rows in run.history.items() if np.ndim(rows) == 1])
    checks.one_of("x", x, ["steps", *run.history])
    values = np.asarray(run.history[y], float)
    positions = np.arange(1, len(values) + 1) if x == "steps" else np.asarray(run.history[x])
    return positions[np.isfinite(values)], values[np.isfinite(values)]
