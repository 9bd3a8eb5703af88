"""`auto` with every default, against Rejax's PPO at the best of three rates: samples, then time.

A task is solved at the first of three evaluations in a row that pass. Each is 32 episodes of the sampling
policy. Where a task has no usual threshold, it is 75% of the way from the untrained return to PPO's last.
"""

import functools
import math
from typing import NamedTuple

import harness
import jax
import numpy as np
import ppo

import regrew as rg


class Task(NamedTuple):
    name: str
    threshold: float | None
    steps: int
    between: int  # steps between evaluations
    seeds: int


def steps_to_solve(curves, threshold, between):
    passing = np.asarray(curves) >= threshold
    held = passing[:, :-2] & passing[:, 1:-1] & passing[:, 2:]
    return np.where(held.any(1), (held.argmax(1) + 1) * between, np.inf)


def our_curves(problem, task):
    """Returns the evaluations of each seed, the steps between them, and the environment steps of one step."""
    method = rg.auto(problem)
    batch = int(rg.train(method, problem.init(jax.random.key(0)), jax.random.key(0), 1).history["env_steps"][0])
    every, curves = max(round(task.between / batch), 1), []

    def evaluated(params, key):
        return {"return": rg.evaluate(problem, params, key, 32).mean}

    for key in map(jax.random.key, range(task.seeds)):
        steps = every * max(task.steps // (every * batch), 3)
        run = rg.train(method, problem.init(key), key, steps, monitor=evaluated, every=every, progress=False)
        curves.append(run.history["return"][every - 1 :: every])
    return np.array(curves), every * batch, batch


def peer_curves(agent, task):
    iterations = max(round(task.between / agent.iteration_size), 1)
    between = iterations * agent.iteration_size
    curve = jax.jit(functools.partial(ppo.curve, iterations=iterations, evaluations=max(task.steps // between, 3)))
    keys = [jax.random.key(seed) for seed in range(task.seeds)]
    return {rate: np.array([curve(ppo.at_rate(agent, rate), key) for key in keys]) for rate in ppo.RATES}, between


def compared(task):
    if harness.ARGUMENTS.smoke:
        task = task._replace(steps=0, between=1, seeds=1)
    problem, agent, key = rg.episodes(task.name), ppo.agent(task.name), jax.random.key(0)
    (ours, our_between, batch), (by_rate, between) = our_curves(problem, task), peer_curves(agent, task)
    final, threshold = max(np.median(curves[:, -3:].mean(1)) for curves in by_rate.values()), task.threshold
    if threshold is None:
        untrained = np.median(
            [rg.evaluate(problem, problem.init(key), key, 256).mean for key in jax.random.split(key, 5)]
        )
        threshold = float(0.25 * untrained + 0.75 * final)
    needs = {rate: np.median(steps_to_solve(curves, threshold, between)) for rate, curves in by_rate.items()}
    rate, our_steps = min(needs, key=needs.get), np.median(steps_to_solve(ours, threshold, our_between))
    details = {"threshold": threshold, "peer's rate": f"{rate}x", "seeds": task.seeds}
    details |= {"passing at the end": int((ours[:, -1] >= threshold).sum())}
    details |= {"final": float(np.median(ours[:, -3:].mean(1))), "peer's final": float(final)}
    yield harness.row(task.name, "Rejax PPO", float(our_steps), float(needs[rate]), "steps", **details)

    problem, agent = rg.episodes(task.name), ppo.at_rate(agent, rate)
    method, peer = (
        rg.auto(problem),
        jax.jit(lambda agent, key, n: ppo.trained(agent, agent.init_state(key), n).actor_ts.params),
    )
    our_steps, their_steps = (min(steps, max(task.steps, 1)) for steps in (our_steps, needs[rate]))
    calls = (
        lambda: rg.train(method, problem.init(key), key, math.ceil(our_steps / batch), progress=False).params,
        lambda: peer(agent, key, math.ceil(their_steps / agent.iteration_size)),
    )
    firsts = np.median([list(map(harness.cold_seconds, calls)) for _ in range(harness.sized(smoke=1, cpu=3))], 0)
    yield harness.row(f"{task.name}, with compilation", "Rejax PPO", *map(float, firsts))
    yield harness.row(task.name, "Rejax PPO", *(cost.warm for cost in harness.side_by_side(*calls)))


def cartpole():
    yield from compared(Task("CartPole-v1", 475, 100_000, 2500, 10))


def acrobot():
    yield from compared(Task("Acrobot-v1", -100, 100_000, 2500, 10))


def pendulum():
    yield from compared(Task("Pendulum-v1", None, 500_000, 10_000, 10))


def reacher():
    yield from compared(Task("Reacher-misc", None, 150_000, 5000, 10))


def four_rooms():
    yield from compared(Task("FourRooms-misc", None, 100_000, 2500, 10))


def breakout():
    yield from compared(Task("Breakout-MinAtar", None, 300_000, 10_000, 10))


def rare_rewards():
    """Tasks whose rewards are rare."""
    for name in ("MountainCar-v0", "MountainCarContinuous-v0", "PointRobot-misc"):
        yield from compared(Task(name, None, 100_000, 5000, 10))


def sweep():
    """Many CartPole agents in one program, each for as long as nine agents in ten need to solve the task."""
    problem, agent, key = rg.episodes("CartPole-v1"), ppo.agent("CartPole-v1"), jax.random.key(0)
    task = Task("CartPole-v1", 475, *harness.sized(smoke=(7500, 2500, 2), cpu=(100_000, 2500, 20)))
    method, evaluations, batch, every = rg.auto(problem), task.steps // task.between, 256, 10

    def evaluated(params, key):
        return {"return": rg.evaluate(problem, params, key, 32).mean}

    runs = rg.sweep(
        method, problem.init, key, every * evaluations, seeds=task.seeds, monitor=evaluated, every=every
    ).runs
    ours, our_between = runs.history["return"][:, every - 1 :: every], every * batch
    assert runs.history["env_steps"][0, 0] == batch
    between, keys = task.between, jax.random.split(key, task.seeds)
    curve = functools.partial(ppo.curve, iterations=between // agent.iteration_size, evaluations=evaluations)
    curves = jax.jit(jax.vmap(curve, (None, 0)))
    by_rate = {rate: curves(ppo.at_rate(agent, rate), keys) for rate in ppo.RATES}

    def most(curves, between):
        """The steps by which nine agents in ten have solved it."""
        return min(np.quantile(steps_to_solve(curves, 475, between), 0.9, method="higher"), max(task.steps, 1))

    rate = min(by_rate, key=lambda rate: most(by_rate[rate], between))
    steps, iterations = (
        math.ceil(most(ours, our_between) / batch),
        math.ceil(most(by_rate[rate], between) / agent.iteration_size),
    )
    agent = ppo.at_rate(agent, rate)
    mapped = jax.jit(jax.vmap(lambda key: rg.train(method, problem.init(key), key, steps).params))
    peer = jax.jit(jax.vmap(lambda key: ppo.trained(agent, agent.init_state(key), iterations).actor_ts.params))
    for agents in harness.sized(smoke=[2], cpu=[1, 64], accelerator=[1, 64, 2048]):
        keys = jax.random.split(key, agents)
        calls = {"vmap of train": functools.partial(mapped, keys)}
        if agents >= 64:
            calls["sweep"] = lambda agents=agents: rg.sweep(method, problem.init, key, steps, seeds=agents).runs.params
        *costs, theirs = harness.side_by_side(*calls.values(), functools.partial(peer, keys))
        for name, cost in zip(calls, costs, strict=True):
            details = {"steps each": steps * batch, "peer's steps": iterations * agent.iteration_size}
            details["steps per second"] = agents * steps * batch / cost.warm
            yield harness.row(f"{agents} agents, {name}", "vmap of Rejax PPO", cost, theirs, **details)


if __name__ == "__main__":
    harness.run(cartpole, acrobot, pendulum, reacher, four_rooms, breakout, rare_rewards, sweep)
