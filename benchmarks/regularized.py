"""`auto` under a regularizer or a limit, against `auto` without, and against what people use today.

    python benchmarks/regularized.py speed_limit noisy_inputs --seeds 3

Each run is saved as it ends, and is not repeated. Delete regularized.jsonl from the results to measure anew.
"""

import argparse
import functools
import pathlib
import sys
import tempfile
import time

import flax.linen as nn
import gymnasium
import jax
import jax.numpy as jnp
import lagrangian_ppo
import ledger
import numpy as np
import onnxruntime
import optax

import regrew as rg

sys.path.append(str(pathlib.Path(__file__).parents[1] / "tests"))
import operations

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*")
parser.add_argument("--seeds", type=int, default=3)
parser.add_argument("--steps", type=int, default=300_000)
ledger.add_arguments(parser)
ARGUMENTS = parser.parse_args()
SPEED, LIMIT, NOISE, FILL_RATE = 0.7402, 25, 100, 0.95
TRIAL = jax.random.key(10**6)


def measured(name, problem, method, *, steps=None, episodes=32, more=lambda run: {}):
    """Returns a result for each seed, and prints their scores."""
    steps = 512 if ARGUMENTS.smoke else steps or ARGUMENTS.steps

    def measure(seed):
        key = jax.random.key(seed)
        run = rg.train(method, problem.init(key), key, env_steps=steps)
        found = rg.evaluate(problem, run.params, TRIAL, 2 if ARGUMENTS.smoke else episodes)._asdict()
        result = {
            name: float(found[name]) for name in ("mean", "stderr", "cost", "cost_stderr") if found[name] is not None
        }
        result["zeros"] = np.mean(np.concatenate([np.ravel(leaf == 0) for leaf in jax.tree.leaves(run.params.weights)]))
        curves = {name: rows.tolist() for name, rows in run.history.items() if rows.ndim == 1}
        return result | more(run) | {"history": curves}

    path, seeds = ARGUMENTS.out / "regularized.jsonl", range(1 if ARGUMENTS.smoke else ARGUMENTS.seeds)
    results = [ledger.kept(path, [name, steps, seed], functools.partial(measure, seed)) for seed in seeds]
    for field in [field for field in results[0] if field != "history"]:
        print(f"{name}: {field}", *(f"{result[field]:.4g}" for result in results), flush=True)
    return results


def smoothed(result, window=20):
    return np.convolve(result["history"]["reward"], np.ones(window) / window)[window - 1 : -window + 1]


def steps_to(level, results):
    """The median steps after which the return in training, over 20 batches, first reaches the level."""
    firsts = [np.flatnonzero(smoothed(result) >= level)[:1] + 19 for result in results]
    return np.median(
        [r["history"]["env_steps"][i[0]] if len(i) else np.inf for r, i in zip(results, firsts, strict=True)]
    )


def slowdown():
    """Steps to 90% of the way from the first return to the last one that `auto` has with no regularizer or limit."""
    tasks = {"Pendulum-v1": (1.5, 60_000), "Hopper-v5": (1.0, None), "Breakout-MinAtar": (1e-4, None)}
    for task, (strength, steps) in list(tasks.items())[: 1 if ARGUMENTS.smoke else None]:
        plain, costly = rg.episodes(task), rg.episodes(task, cost=lambda obs, action, after: jnp.abs(action).mean())
        free = measured(task, plain, rg.auto(plain), steps=steps)
        first, last = (np.median([np.mean(r["history"]["reward"][part]) for r in free]) for part in np.s_[5:10, -100:])
        level = first + 0.9 * (last - first)
        others = {
            f"l1({strength})": (plain, rg.auto(plain, rg.prox.l1(strength))),
            "a slack limit": (costly, rg.auto(costly, limit=1e4)),
        }
        for name, (problem, method) in others.items():
            needed = steps_to(level, measured(f"{task}, {name}", problem, method, steps=steps))
            print(f"{task}, {name}: {needed:,.0f} steps to {level:.4g}, against {steps_to(level, free):,.0f}")


def exported(problem, run):
    """The file's size, and its time for one observation."""
    with tempfile.TemporaryDirectory() as folder:
        file, options = rg.export(problem, run.params, f"{folder}/policy.onnx", samples=0), onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(file.path, options)
    inputs, times = {"observation": np.ones((1, *session.get_inputs()[0].shape[1:]), np.float32)}, []
    for _ in range(2000):
        began = time.perf_counter()
        session.run(None, inputs)
        times.append(time.perf_counter() - began)
    return {"bytes": file.size, "microseconds": 1e6 * np.median(times)}


def magnitude_pruning(method, zeros, first, last):
    """Zhu and Gupta's schedule: the smallest weights are masked for good, in a share that rises as a cubic."""

    def update(updates, state, params, **extra):
        (inner, count, mask), weights = state, params.weights
        share = zeros * (1 - jnp.clip((last - count) / (last - first), 0, 1) ** 3)

        def pruned():
            least = jnp.quantile(jnp.abs(jax.flatten_util.ravel_pytree(weights)[0]), share)
            return jax.tree.map(lambda leaf: jnp.abs(leaf) > least, weights)

        mask = jax.lax.cond((count > first) & (count <= last) & (count % 10 == 0), pruned, lambda: mask)
        updates, inner = method.update(updates, inner, params, **extra)
        moves = jax.tree.map(lambda kept, move, leaf: jnp.where(kept, move, -leaf), mask, updates.weights, weights)
        average = rg.solution(params, inner)
        average = average._replace(weights=optax.tree.mul(mask, average.weights), statistics=None)
        return updates._replace(weights=moves), (
            inner._replace(report=rg.extend.Report(solution=average)),
            count + 1,
            mask,
        )

    def init(params):
        return method.init(params), jnp.int32(0), jax.tree.map(lambda leaf: jnp.ones(leaf.shape, bool), params.weights)

    return optax.GradientTransformationExtraArgs(init, update)


def wide_policy():
    """Pruning runs from a fifth to four fifths of the run."""
    network = nn.Sequential([nn.Dense(256), nn.relu, nn.Dense(256), nn.relu, nn.Dense(3)])
    problem, batches = rg.episodes("Hopper-v5", network, normalize=True), ARGUMENTS.steps // 2560 * 10
    methods = {"95% zeros": rg.auto(problem, rg.prox.sparsity(zeros=0.95)), "dense": rg.auto(problem)}
    for zeros in (0.9, 0.95, 0.98):
        methods[f"pruned to {zeros}"] = magnitude_pruning(
            rg.auto(problem), zeros, batches // 50 * 10, batches // 50 * 40
        )
    for name, method in methods.items():
        measured(f"256 × 256, {name}", problem, method, more=functools.partial(exported, problem))


class Noisy(gymnasium.ObservationWrapper):
    def __init__(self):
        super().__init__(gymnasium.make("Hopper-v5"))
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (11 + NOISE,), np.float64)

    def observation(self, observation):
        return np.concatenate([observation, self.np_random.normal(size=NOISE)])


def noisy_inputs():
    problem = rg.episodes(Noisy)

    def more(run):
        return {"noise off": int((~run.params.weights["Dense_0"]["kernel"][11:].any(1)).sum())} | exported(problem, run)

    measured(
        "noise, 14 inputs and 32 units", problem, rg.auto(problem, rg.prox.sparsity(inputs=14, units=32)), more=more
    )
    measured("noise, dense", problem, rg.auto(problem), more=more)
    measured("Hopper-v5", clean := rg.episodes("Hopper-v5"), rg.auto(clean))


def speed_limit():
    problem = rg.episodes("Hopper-v5", cost=lambda obs, action, after, info: info["x_velocity"] > SPEED)

    def excess(run):
        """As for the peer: the mean, over stretches of 20,000 steps, of what their episodes cost beyond the limit."""
        episodes, stretch = np.diff(run.history["samples"], prepend=0), run.history["env_steps"] // 20_001
        costs = np.bincount(stretch, episodes * run.history["cost"]) / np.maximum(np.bincount(stretch, episodes), 1)
        return {"excess in training": np.maximum(costs - LIMIT, 0).mean()}

    measured("speed limit", problem, rg.auto(problem, limit=LIMIT), episodes=200, more=excess)


def speed_limit_peer():
    """Its multiplier's rate is chosen on the first seed: the best return that holds the limit, or the least cost."""

    def run(rate, seed):
        settings = rate, 1 if ARGUMENTS.smoke else 10**6, seed, 2 if ARGUMENTS.smoke else 200
        measure = functools.partial(
            lagrangian_ppo.trained, "Hopper-v5", lambda info: info["x_velocity"] > SPEED, LIMIT, *settings
        )
        found = ledger.kept(ARGUMENTS.out / "regularized.jsonl", ["Lagrangian PPO", *settings], measure)
        print("Lagrangian PPO", rate, seed, {name: round(x, 1) for name, x in found.items() if name != "history"})
        return -max(found["cost"] - 3 * found["cost_stderr"], LIMIT), found["mean"]

    rate = max((0.035, 0.01, 0.1), key=lambda rate: run(rate, 0))
    for seed in range(1, ARGUMENTS.seeds):
        run(rate, seed)


def fill_rate():
    """The rule orders up to a level, counting what is on its way."""
    env, limit = operations.lost_sales(0), (1 - FILL_RATE) * 5 * 200
    problem = rg.episodes(env, cost="lost")
    measured("fill rate", problem, rg.auto(problem, limit=limit), steps=2_000_000, episodes=2000)
    for level in range(24, 34):
        wanted = lambda obs, level=level: -1e3 * jnp.abs(jnp.arange(16) - level + obs.sum())  # noqa: E731
        rule = rg.episodes(env, nn.Sequential([wanted]), cost="lost")
        if (found := rg.evaluate(rule, rule.init(TRIAL), TRIAL, 2000)).cost <= limit:
            return print(f"base stock {level}: mean {found.mean:.4g}, cost {found.cost:.4g}")


if __name__ == "__main__":
    parts = slowdown, wide_policy, noisy_inputs, speed_limit, speed_limit_peer, fill_rate
    parts = {part.__name__: part for part in parts}
    for name in ARGUMENTS.parts or (["slowdown"] if ARGUMENTS.smoke else parts):
        parts[name]()
