"""`auto` with every default on robots, games and operations problems. Run one process to a core.

    python benchmarks/real_tasks.py Hopper-v5 pricing --seeds 3

Each run is saved as it ends, with its curve against steps and CPU seconds, and is not repeated. A score is the return
of the policy on fresh episodes: of its mode on MinAtar, where the peer is greedy, and otherwise of its samples.
`--peer-seeds` also runs the peers. SBX_PYTHON names a Python that has `sbx-rl`, if this one does not.
"""

import argparse
import functools
import json
import os
import pathlib
import subprocess
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
import pqn
from matplotlib.figure import Figure

import regrew as rg

sys.path.append(str(pathlib.Path(__file__).parents[1] / "tests"))
import operations


class Task(NamedTuple):
    make: Callable
    steps: int
    episodes: int  # of the evaluation
    score: Callable = lambda rewards: rewards.sum(1).mean()
    greedy: bool = False
    earlier: tuple[int, ...] = ()  # steps at which it is scored too
    seconds: float = np.inf  # and a CPU time


def steady_cost(rewards):
    return -rewards[:, 20:].mean()


MUJOCO = "HalfCheetah-v5", "Walker2d-v5", "Hopper-v5", "Humanoid-v5"
GAMES = "Breakout-MinAtar", "Asterix-MinAtar", "Freeway-MinAtar"
TASKS = {
    **{name: Task(lambda name=name: name, 500_000, 16, earlier=(200_000,), seconds=180) for name in MUJOCO},
    **{name: Task(lambda name=name: name, 1_500_000, 64, greedy=True, earlier=(750_000,)) for name in GAMES},
    "Swimmer-v5": Task(lambda: "Swimmer-v5", 200_000, 16),
    "saving-100": Task(lambda: operations.saving(100), 2_000_000, 1000),
    "saving-250": Task(lambda: operations.saving(250), 2_000_000, 1000),
    "pricing": Task(operations.pricing, 2_000_000, 10_000),
    "lost-sales-9": Task(lambda: operations.lost_sales(9), 2_000_000, 5000, steady_cost),
    "lost-sales-19": Task(lambda: operations.lost_sales(19), 2_000_000, 5000, steady_cost),
    "hedge": Task(operations.hedge, 2_000_000, 10_000, lambda rewards: np.sqrt(-rewards.sum(1).mean())),
    "offset": Task(operations.offset, 2_000_000, 1000, lambda rewards: (rewards - 1e4).mean()),
    # No setting was chosen on these.
    "Pusher-v5": Task(lambda: "Pusher-v5", 200_000, 64),
    **{name: Task(lambda name=name: name, 200_000, 16) for name in ("Ant-v5", "InvertedDoublePendulum-v5")},
    "SpaceInvaders-MinAtar": Task(lambda: "SpaceInvaders-MinAtar", 500_000, 64),
    "maintenance": Task(operations.maintenance, 2_000_000, 10_000),
}


def trained(problem, task, seed):
    """The clock counts compilation, and stands still while the policy is scored."""
    method, key, seconds, scores = rg.auto(problem), jax.random.key(seed), [], {}
    began, run, taken, due = time.process_time(), problem.init(key), 0, task.seconds
    scored = problem.replace(greedy=task.greedy)

    def clock(step, metrics):
        seconds.append(time.process_time() - began)
        if seconds[-1] >= due:
            raise KeyboardInterrupt  # on which train returns

    for goal in [*(steps for steps in task.earlier if steps < task.steps), task.steps]:
        while taken < goal:
            run = rg.train(method, run, key, env_steps=goal - taken, callback=clock)
            seconds += seconds[-1:] * (run.steps - len(seconds))
            taken, paused = int(run.history["env_steps"][-1]), time.process_time()
            rewards = np.asarray(rg.draw(scored, run.params, jax.random.key(10**6), task.episodes).x.reward, float)
            reached = [f"{goal:,} steps"] * (taken >= goal) + [f"{due} s"] * (seconds[-1] >= due)
            scores |= dict.fromkeys(reached, float(task.score(rewards)))
            began, due = began + time.process_time() - paused, due if seconds[-1] < due else np.inf
    curve = {"steps": run.history["env_steps"].tolist(), "seconds": seconds, "return": run.history["reward"].tolist()}
    return curve | {"scores": scores}


def peers(name, task):
    """Returns a function of the seed for each peer."""

    def of_sbx(algorithm, seed):
        script = pathlib.Path(__file__).with_name("sbx_agents.py")
        command = [
            os.environ.get("SBX_PYTHON", sys.executable),
            script,
            algorithm,
            name,
            task.seconds,
            seed,
            task.episodes,
        ]
        run = json.loads(subprocess.check_output(list(map(str, command)), text=True).splitlines()[-1])
        return run | {"scores": {f"{task.seconds} s": run.pop("score")}}

    def of_pqn(seed):
        run = pqn.trained(name, 2 * task.steps, seed, task.episodes)
        return run | {"scores": {f"{2 * task.steps:,} steps": run.pop("score")}}

    if name in MUJOCO:
        return {algorithm: functools.partial(of_sbx, algorithm) for algorithm in ("PPO", "SAC")}
    return {"PQN": of_pqn} if name.endswith("MinAtar") else {}


def kept(path, measure, seed):
    if not path.exists():
        path.write_text(json.dumps(measure(seed)))
    return json.loads(path.read_text())


def plot(name, sides, path):
    figure = Figure(figsize=(9, 3), layout="constrained")
    for axes, x in zip(figure.subplots(1, 2), ("steps", "seconds"), strict=True):
        for colour, (side, runs) in enumerate(sides.items()):
            for run in runs:
                axes.plot(run[x], run["return"], f"C{colour}", linewidth=0.6, label=side if run is runs[0] else None)
        axes.set(xlabel=x, ylabel="return in training", title=name)
    axes.legend()
    figure.savefig(path)


def compared(name, task, seeds, peer_seeds, folder):
    ours, sides = functools.partial(trained, rg.episodes(task.make()), task), {}
    for side, measure in ({"regrew": ours} | peers(name, task)).items():
        stem, count = f"real_tasks-{name}-{task.steps}-{side}", seeds if measure is ours else peer_seeds
        if runs := [kept(folder / f"{stem}-{seed}.json", measure, seed) for seed in range(count)]:
            sides[side], steps = runs, runs[0]["steps"][-1]
            print(f"{name}, {side}: {steps:,} steps in {np.median([run['seconds'][-1] for run in runs]):.0f} s")
            for mark in runs[0]["scores"]:
                print(f"    after {mark}:", *(f"{run['scores'].get(mark, np.nan):.4g}" for run in runs), flush=True)
    plot(name, sides, folder / f"real_tasks-{name}-{task.steps}.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), help=", ".join(TASKS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--peer-seeds", type=int, default=0)
    parser.add_argument("--steps", type=int, help="in place of each task's own budget")
    parser.add_argument("--smoke", action="store_true", help="tiny sizes, to check that the script runs")
    parser.add_argument("--out", type=pathlib.Path, default=pathlib.Path(__file__).parent / "results")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    if arguments.smoke:
        arguments.tasks, arguments.seeds, arguments.steps = ["pricing"], 1, 500
    for name in arguments.tasks:
        task = TASKS[name]._replace(steps=arguments.steps or TASKS[name].steps)
        compared(name, task, arguments.seeds, arguments.peer_seeds, arguments.out)
