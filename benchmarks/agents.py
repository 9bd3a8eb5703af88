"""`auto` with every default, against Rejax's PPO at the best of three rates: samples, then time.

A task is solved at the first of three evaluations in a row that pass. Each is 32 episodes of the sampling
policy. Where a task has no usual threshold, it is 75% of the way from the untrained return to PPO's last.
The peer's steps are kept in agents.jsonl among the results; delete it to measure them anew.
"""

import functools
import math
from typing import NamedTuple

import harness
import jax
import ledger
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
    return np.where(held, between * np.arange(1.0, held.shape[1] + 1), np.inf).min(1, initial=np.inf)


def batch_steps(problem, method):
    return int(rg.train(method, problem.init(jax.random.key(0)), jax.random.key(0), 1).history["env_steps"][0])


def our_needs(problem, task, threshold):
    """Returns the environment steps that each seed needs, and those of one step. A run ends once it has solved."""
    method = rg.auto(problem)
    batch = batch_steps(problem, method)
    every = max(round(task.between / batch), 1)
    steps = every * max(task.steps // (every * batch), 3)

    def evaluated(params, key):
        return {"return": rg.evaluate(problem, params, key, 32).mean}

    def needed(key):
        curve = []

        def watch(step, metrics):
            if step % every:
                return
            curve.append(metrics["return"])
            if np.isfinite(steps_to_solve([curve], threshold, 1)[0]):
                raise KeyboardInterrupt  # on which train returns

        rg.train(method, problem.init(key), key, steps, monitor=evaluated, every=every, callback=watch, progress=False)
        return steps_to_solve([curve], threshold, every * batch)[0]

    return [needed(jax.random.key(seed)) for seed in range(task.seeds)], batch


def peer_needs(problem, agent, task):
    """Returns the threshold, the peer's best rate, and the median steps that it needs at that rate."""
    iterations = max(round(task.between / agent.iteration_size), 1)
    between = iterations * agent.iteration_size
    curve = jax.jit(functools.partial(ppo.curve, iterations=iterations, evaluations=max(task.steps // between, 3)))
    keys = [jax.random.key(seed) for seed in range(task.seeds)]
    by_rate = {rate: np.array([curve(ppo.at_rate(agent, rate), key) for key in keys]) for rate in ppo.RATES}
    if (threshold := task.threshold) is None:
        final = max(np.median(curves[:, -3:].mean(1)) for curves in by_rate.values())
        starts = [rg.evaluate(problem, problem.init(key), key, 256).mean for key in jax.random.split(keys[0], 5)]
        threshold = 0.25 * np.median(starts) + 0.75 * final
    needs = {rate: np.median(steps_to_solve(curves, threshold, between)) for rate, curves in by_rate.items()}
    return threshold, min(needs, key=needs.get), min(needs.values())


def compared(task):
    if harness.ARGUMENTS.smoke:
        task = task._replace(steps=0, between=1, seeds=1)
    problem, agent, key = rg.episodes(task.name), ppo.agent(task.name), jax.random.key(0)
    saved = harness.ARGUMENTS.out / "agents.jsonl"
    threshold, rate, their_steps = ledger.kept(saved, task, lambda: peer_needs(problem, agent, task))
    needs, batch = our_needs(problem, task, threshold)
    our_steps = float(np.median(needs))
    details = {"threshold": threshold, "peer's rate": f"{rate}x", "seeds that solve": int(np.isfinite(needs).sum())}
    yield harness.row(task.name, "Rejax PPO", our_steps, their_steps, "steps", **details)

    problem, agent = rg.episodes(task.name), ppo.at_rate(agent, rate)
    method, peer = (
        rg.auto(problem),
        jax.jit(lambda agent, key, n: ppo.trained(agent, agent.init_state(key), n).actor_ts.params),
    )
    our_steps, their_steps = (min(steps, max(task.steps, 1)) for steps in (our_steps, their_steps))
    calls = (
        lambda: rg.train(method, problem.init(key), key, math.ceil(our_steps / batch), progress=False).params,
        lambda: peer(agent, key, math.ceil(their_steps / agent.iteration_size)),
    )
    colds, warms = zip(*[(harness.cold_seconds(call), harness.seconds(call)) for call in calls], strict=True)
    yield harness.row(f"{task.name}, with compilation", "Rejax PPO", *colds)
    yield harness.row(task.name, "Rejax PPO", *warms)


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
    method, evaluations = rg.auto(problem), task.steps // task.between
    every = round(task.between / (batch := batch_steps(problem, method)))

    def evaluated(params, key):
        return {"return": rg.evaluate(problem, params, key, 32).mean}

    runs = rg.sweep(
        method, problem.init, key, every * evaluations, seeds=task.seeds, monitor=evaluated, every=every
    ).runs
    ours, our_between = runs.history["return"][:, every - 1 :: every], every * batch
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
    for agents in harness.sized(smoke=[2], cpu=[1, 64], accelerator=[512]):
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
