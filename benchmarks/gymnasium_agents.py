"""`auto` against Stable-Baselines3's PPO on Gymnasium: wall time to a return, compilation included.

Each trains until the mean return of its last 10 training episodes reaches the threshold, or the budget is spent.
The peer has RL Baselines3 Zoo's settings for CartPole-v1, and its own defaults with normalization for MuJoCo.
"""

import collections
import time

import gymnasium
import harness
import jax
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import regrew as rg

ZOO_CARTPOLE = {"n_steps": 32, "batch_size": 256, "gae_lambda": 0.8, "gamma": 0.98, "n_epochs": 20}
ZOO_CARTPOLE |= {"learning_rate": lambda left: 1e-3 * left, "clip_range": lambda left: 0.2 * left}
torch.set_num_threads(1)  # faster than two, for networks this small


def ours(task, threshold, budget, seed):
    jax.clear_caches()
    rg.core.programs.forget()
    began, recent, before = time.perf_counter(), collections.deque(maxlen=10), [0]
    reached = []

    def watch(step, metrics):
        recent.extend([metrics["reward"]] * (metrics["samples"] - before[0]))
        before[0] = metrics["samples"]
        if len(recent) == 10 and np.mean(recent) >= threshold:
            reached.append(metrics["env_steps"])
            raise KeyboardInterrupt

    problem, key = rg.episodes(lambda: gymnasium.make(task)), jax.random.key(seed)
    rg.train(rg.auto(problem), problem.init(key), key, budget // 256, callback=watch, progress=False)
    return time.perf_counter() - began, reached[0] if reached else np.inf


def theirs(task, threshold, budget, seed):
    began = time.perf_counter()
    if task == "CartPole-v1":
        model = PPO("MlpPolicy", make_vec_env(task, 8, seed), seed=seed, device="cpu", **ZOO_CARTPOLE)
    else:
        model = PPO("MlpPolicy", VecNormalize(make_vec_env(task, 1, seed)), seed=seed, device="cpu")

    def unsolved(*_):
        recent = [episode["r"] for episode in list(model.ep_info_buffer)[-10:]]
        return len(recent) < 10 or np.mean(recent) < threshold

    model.learn(budget, unsolved)
    return time.perf_counter() - began, np.inf if unsolved() else model.num_timesteps


def compared(task, threshold, budget):
    budget, seeds = harness.sized(smoke=(512, 1), cpu=(budget, 3))
    results = np.median(
        [[method(task, threshold, budget, seed) for method in (ours, theirs)] for seed in range(seeds)], 0
    )
    details = {"steps": results[0, 1], "peer's steps": results[1, 1], "seeds": seeds}
    yield harness.row(task, "Stable-Baselines3 PPO", results[0, 0], results[1, 0], **details)


def cartpole():
    yield from compared("CartPole-v1", 475, 100_000)


def inverted_pendulum():
    yield from compared("InvertedPendulum-v5", 950, 100_000)


def hopper():
    yield from compared("Hopper-v5", 1000, 300_000)


if __name__ == "__main__":
    harness.run(cartpole, inverted_pendulum, hopper)
