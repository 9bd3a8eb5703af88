"""`auto` with every default on robots, games and operations problems. Run one process to a core.

    python benchmarks/real_tasks.py Hopper-v5 pricing --seeds 3

Each run is saved as it ends, with its curve against steps and CPU seconds, and is not repeated. The figure is the
return of the final, sampling policy on fresh episodes.
"""

import argparse
import json
import pathlib
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from matplotlib.figure import Figure

import regrew as rg

sys.path.append(str(pathlib.Path(__file__).parents[1] / "tests"))
import operations


class Task(NamedTuple):
    make: Callable
    steps: int
    episodes: int  # of the evaluation
    score: Callable = lambda rewards: rewards.sum(1).mean()


def playground(name):
    from mujoco_playground import registry

    return registry.load(name, config_overrides={"impl": "jax"})


def steady_cost(rewards):
    return -rewards[:, 20:].mean()


MUJOCO = "HalfCheetah-v5", "Walker2d-v5", "Hopper-v5", "Humanoid-v5"
GAMES = "Breakout-MinAtar", "Asterix-MinAtar", "Freeway-MinAtar"
TASKS = {
    **{name: Task(lambda name=name: name, 200_000, 16) for name in MUJOCO},
    **{name: Task(lambda name=name: name, 1_500_000, 64) for name in GAMES},
    **{name: Task(lambda name=name: playground(name), 200_000, 8) for name in ("CheetahRun", "CartpoleSwingup")},
    "saving-100": Task(lambda: operations.saving(100), 2_000_000, 1000),
    "saving-250": Task(lambda: operations.saving(250), 2_000_000, 1000),
    "pricing": Task(operations.pricing, 2_000_000, 10_000),
    "lost-sales-9": Task(lambda: operations.lost_sales(9), 2_000_000, 5000, steady_cost),
    "lost-sales-19": Task(lambda: operations.lost_sales(19), 2_000_000, 5000, steady_cost),
    "hedge": Task(operations.hedge, 2_000_000, 10_000, lambda rewards: np.sqrt(-rewards.sum(1).mean())),
    "offset": Task(operations.offset, 2_000_000, 1000, lambda rewards: (rewards - 1e4).mean()),
    # No setting was chosen on these three.
    "Pusher-v5": Task(lambda: "Pusher-v5", 200_000, 64),
    "SpaceInvaders-MinAtar": Task(lambda: "SpaceInvaders-MinAtar", 500_000, 64),
    "maintenance": Task(operations.maintenance, 2_000_000, 10_000),
}


def trained(problem, task, seed):
    began, seconds, key = time.process_time(), [], jax.random.key(seed)

    def clock(step, metrics):
        seconds.append(time.process_time() - began)

    run = rg.train(rg.auto(problem), problem.init(key), key, env_steps=task.steps, callback=clock)
    rewards = np.asarray(rg.draw(problem, run.params, jax.random.key(10**6), task.episodes).x.reward, float)
    curve = {"steps": run.history["env_steps"].tolist(), "seconds": seconds, "return": run.history["reward"].tolist()}
    return curve | {"score": float(task.score(rewards))}


def plot(name, runs, path):
    figure = Figure(figsize=(9, 3), layout="constrained")
    for axes, x in zip(figure.subplots(1, 2), ("steps", "seconds"), strict=True):
        for run in runs:
            axes.plot(run[x], run["return"], linewidth=0.6)
        axes.set(xlabel=x, ylabel="return in training", title=name)
    figure.savefig(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), help=", ".join(TASKS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, help="in place of each task's own budget")
    parser.add_argument("--smoke", action="store_true", help="tiny sizes, to check that the script runs")
    parser.add_argument("--out", type=pathlib.Path, default=pathlib.Path(__file__).parent / "results")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    if arguments.smoke:
        arguments.tasks, arguments.seeds, arguments.steps = ["pricing"], 1, 500
    for name in arguments.tasks:
        task = TASKS[name]._replace(steps=arguments.steps or TASKS[name].steps)
        problem, stem, runs = rg.episodes(task.make()), f"real_tasks-{name}-{task.steps}", []
        for seed in range(arguments.seeds):
            if not (path := arguments.out / f"{stem}-{seed}.json").exists():
                path.write_text(json.dumps(trained(problem, task, seed)))
            runs.append(json.loads(path.read_text()))
        plot(name, runs, arguments.out / f"{stem}.png")
        scores, seconds = (
            " ".join(f"{run['score']:.4g}" for run in runs),
            np.median([run["seconds"][-1] for run in runs]),
        )
        print(f"{name}, {task.steps:,} steps in {seconds:.0f} s: {scores}", flush=True)
