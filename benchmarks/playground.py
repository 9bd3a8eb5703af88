"""`auto` with every default on MuJoCo Playground: seconds to a return, with compilation.

On an accelerator the peer runs too: Brax's PPO with Playground's settings. Both sides use MJX, and are scored on 128
episodes of the sampling policy, with the clock stopped. Each run is saved as it ends, and is not repeated.
"""

import argparse
import contextlib
import functools
import time

import jax
import ledger
import numpy as np
from brax.training.agents.ppo import train as ppo
from mujoco_playground import registry, wrapper
from mujoco_playground.config import dm_control_suite_params

import regrew as rg

TARGETS = {"CartpoleSwingup": 800, "CheetahRun": 600}


def load(name):
    return registry.load(name, config_overrides={"impl": "jax"})


def ours(name, seed, seconds):
    """It is scored when the episodes of training reach the target, and after each further tenth of its steps."""
    began, ends, key = time.perf_counter(), [], jax.random.key(seed)
    problem, least, found = rg.episodes(load(name)), 0, {}
    method, run = rg.auto(problem), problem.init(key)

    def watch(step, metrics):
        ends.append(time.perf_counter() - began)
        if (metrics["reward"] >= TARGETS[name] and step >= least) or ends[-1] > seconds:
            raise KeyboardInterrupt  # on which train returns

    while not found or (found["return"] < TARGETS[name] and found["seconds"] < seconds):
        run = rg.train(method, run, key, 10**6, callback=watch)
        found = {"seconds": time.perf_counter() - began, "first step": ends[0], "steps": run.history["env_steps"][-1]}
        found["return"] = float(rg.evaluate(problem, run.params, jax.random.key(10**6), 128).mean)
        print(name, "regrew", found, flush=True)
        began, least = time.perf_counter() - found["seconds"], 1.1 * run.steps
    return found


def replicated(tree, devices):
    """What Brax 0.14 calls as `jax.device_put_replicated`, which JAX no longer has."""
    sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(devices), "copies"), jax.P("copies"))
    return jax.tree.map(lambda leaf: jax.device_put(jax.numpy.stack([leaf] * len(devices)), sharding), tree)


def theirs(name, seed, seconds, **changes):
    """Playground's settings reset every million steps. So do these, and they score after every second reset."""
    began, scoring, found = time.perf_counter(), [], {}
    jax.device_put_replicated = replicated
    settings = dict(dm_control_suite_params.brax_ppo_config(name)) | {"num_evals": 46, "num_resets_per_eval": 2}

    def watch(steps, metrics):
        scoring.append(metrics["eval/epoch_eval_time"])
        found.update(seconds=time.perf_counter() - began - sum(scoring), steps=steps)
        found["return"] = metrics["eval/episode_reward"]
        print(name, "PPO", found, flush=True)
        if steps and (found["return"] >= TARGETS[name] or found["seconds"] > seconds):
            raise StopIteration

    with contextlib.suppress(StopIteration):
        ppo.train(
            load(name), **settings | changes, seed=seed, wrap_env_fn=wrapper.wrap_for_brax_training, progress_fn=watch
        )
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TARGETS), help=", ".join(TARGETS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--seconds", type=float, default=900)
    parser.add_argument("--side", choices=["regrew", "PPO"])
    ledger.add_arguments(parser)
    arguments = parser.parse_args()
    sides, device = {"regrew": ours, "PPO": theirs}, jax.devices()[0].device_kind
    if arguments.smoke:
        arguments.tasks, arguments.seeds, arguments.seconds = list(TARGETS)[:1], [0], 0
        sides["PPO"] = functools.partial(theirs, num_envs=4, batch_size=4, num_minibatches=1, num_timesteps=100)
    for name in arguments.tasks:
        for side in [arguments.side] if arguments.side else ["regrew"] if device == "cpu" else sides:
            for seed in arguments.seeds:
                jax.clear_caches()
                case = [name, side, device, seed, arguments.seconds]
                measure = functools.partial(sides[side], name, seed, arguments.seconds)
                print(*case[:-1], ledger.kept(arguments.out / "playground.jsonl", case, measure), flush=True)
