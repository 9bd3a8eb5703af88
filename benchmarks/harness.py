"""What every benchmark shares: sizes for the device, timing, and a report as a table, JSON and a plot.

Every script takes `--smoke`, which shrinks it to a check that it runs, and the names of the parts to run.
"""

import argparse
import dataclasses
import importlib.metadata
import json
import math
import os
import pathlib
import platform
import statistics
import time

import filelock
import jax

from regrew.core import programs

_parser = argparse.ArgumentParser()
_parser.add_argument("parts", nargs="*", help="the parts to run; all by default")
_parser.add_argument("--smoke", action="store_true", help="tiny sizes, to check that the script runs")
_parser.add_argument("--out", type=pathlib.Path, default=pathlib.Path(__file__).parent / "results")
ARGUMENTS = _parser.parse_args()


def sized(*, smoke, cpu, accelerator=None):
    """Picks a size, or a list of sizes, for where the script is running."""
    if ARGUMENTS.smoke:
        return smoke
    return cpu if accelerator is None or jax.default_backend() == "cpu" else accelerator


@dataclasses.dataclass
class Cost:
    """Seconds of a warm call, seconds to trace and compile, and bytes of working memory."""

    warm: float
    compile: float | None = None
    memory: int | None = None


def seconds(function, *args):
    """Times one call, to the end of its work on the device."""
    start = time.perf_counter()
    jax.block_until_ready(function(*args))
    return time.perf_counter() - start


def cold_seconds(function):
    """Times one call with nothing traced or compiled."""
    jax.clear_caches()
    programs.forget()
    return seconds(function)


def side_by_side(*calls, budget=1.0):
    """Returns a Cost for each call. They take turns, so that drift in the machine hits all alike.

    Warm time is the median over about `budget` seconds a call; compile time is what the first call took more.
    """
    firsts = [seconds(call) for call in calls]
    times = [[] for _ in calls]
    turns = sized(smoke=1, cpu=5)
    with filelock.FileLock(ARGUMENTS.out / "timing.lock"):  # scripts may compile at once, but are timed one at a time
        for turn in range(turns):
            for call, taken in zip(calls, times, strict=True):
                if turn and sum(taken) > 10 * budget:
                    continue
                deadline = time.perf_counter() + sized(smoke=0, cpu=budget / turns)
                taken.append(seconds(call))
                while time.perf_counter() < deadline:
                    taken.append(seconds(call))
    warms = map(statistics.median, times)
    return [Cost(warm, max(first - warm, 0.0)) for warm, first in zip(warms, firsts, strict=True)]


def beside_train(train, steps, peer, budget=1.0):
    """Returns the Costs of the steps of `train(steps)` and of `peer()`, and details for `row`.

    Each eager call of `train` traces its step. That time, which a call for no steps takes too, is reported apart.
    """
    ours, tracing, theirs = side_by_side(lambda: train(steps), lambda: train(0), peer, budget=budget)
    details = {"tracing": tracing.warm, "ratio with it": theirs.warm / ours.warm}
    return dataclasses.replace(ours, warm=max(ours.warm - tracing.warm, 0.0)), theirs, details


def working_memory(function, *args):
    """Returns the bytes of temporary buffers in the compiled function."""
    return jax.jit(function).lower(*args).compile().memory_analysis().temp_size_in_bytes


def row(work, peer, ours, theirs, unit="s", **details):
    """Returns one comparison, in a unit where less is better. A Cost also reports its compile time."""
    if isinstance(ours, Cost):
        details = {"compile": ours.compile, "peer compile": theirs.compile} | details
        ours, theirs = ours.warm, theirs.warm
    result = {"work": work, "peer": peer, "unit": unit, "regrew": ours, "theirs": theirs}
    result |= {"ratio": theirs / ours if ours else math.inf} | details
    print(", ".join(f"{name}: {_cell(value)}" for name, value in result.items()), flush=True)
    return result


def run(*parts):
    """Runs the parts asked for. Each yields rows, and gets a Markdown table, a JSON file and a plot."""
    known = {part.__name__: part for part in parts}
    if unknown := set(ARGUMENTS.parts) - set(known):
        _parser.error(f"no part called {', '.join(unknown)}; there are {', '.join(known)}")
    machine = _machine()
    print(f"{machine['device']}, jax {machine['versions']['jax']}")
    ARGUMENTS.out.mkdir(parents=True, exist_ok=True)
    for name in ARGUMENTS.parts or known:
        rows = list(known[name]())
        path = ARGUMENTS.out / f"{pathlib.Path(_parser.prog).stem}-{name}"
        path.with_suffix(".json").write_text(json.dumps(machine | {"rows": rows}, indent=1, default=float))
        path.with_suffix(".md").write_text(_table(rows), encoding="utf-8")
        _plot(rows, f"{name} on {machine['device']}", path.with_suffix(".png"))


def _machine():
    device = f"{jax.device_count()} x {jax.devices()[0].device_kind}"
    if jax.default_backend() == "cpu":
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        device = f"{cores} {platform.machine()} CPU cores"
    versions = {package.name: package.version for package in importlib.metadata.distributions()}
    return {"device": device, "python": platform.python_version(), "versions": dict(sorted(versions.items()))}


def _cell(value):
    return f"{value:.3g}" if isinstance(value, float) else "" if value is None else str(value)


def _table(rows):
    columns = list(dict.fromkeys(name for entry in rows for name in entry))
    lines = [columns, ["-"] * len(columns), *([_cell(entry.get(name)) for name in columns] for entry in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _plot(rows, title, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 1.2 + 0.25 * len(rows)), layout="constrained")
    axes = figure.subplots()
    axes.plot([entry["ratio"] for entry in rows], range(len(rows)), "o")
    axes.set_yticks(range(len(rows)), [f"{entry['work']} ({entry['peer']})" for entry in rows], fontsize=7)
    axes.axvline(1, color="grey")
    axes.set(xscale="log", xlabel="peer / regrew", title=title, ylim=(len(rows), -1))
    figure.savefig(path)
