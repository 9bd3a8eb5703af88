"""Formula search on equations: time to the answer, error beside a neural network, and the controller's worth."""

import functools
import pathlib
import sys
import time

import flax.linen as nn
import harness
import jax
import jax.numpy as jnp
import numpy as np
import optax

import regrew as rg

sys.path.insert(0, str(pathlib.Path(__file__).parents[1] / "tests"))
import equations

KEY, D, SEEDS = jax.random.key(0), harness.sized(smoke=2, cpu=10), harness.sized(smoke=1, cpu=5)
BUDGET = harness.sized(smoke={"rounds": 1, "depths": [1]}, cpu={})


def cold_search(equation, seed):
    """Returns the seconds of a search with nothing compiled, and its error."""
    results = []
    seconds = harness.cold_seconds(lambda: results.append(equation.search(seed, **BUDGET)))
    return seconds, equation.error(results[0].function)


def network_error(equation, seconds):
    """Trains a 3 × 64 tanh network on the same residuals for that long, at the best of two rates."""
    network = nn.Sequential([*(layer for _ in range(3) for layer in (nn.Dense(64), nn.tanh)), nn.Dense(1), jnp.squeeze])
    loss, adam, errors = rg.fex.least_squares(equation.residuals), optax.scale_by_adam(), []

    @jax.jit
    def step(params, state, index, rate):
        key = jax.random.fold_in(KEY, index)
        updates, state = adam.update(jax.grad(lambda p: loss(functools.partial(network.apply, p), key))(params), state)
        return optax.tree.add_scale(params, -rate, updates), state

    start = network.init(KEY, jnp.zeros(equation.dimension))
    compiling = harness.seconds(step, start, adam.init(start), 0, 0.0)
    for rate in (1e-2, 2e-3):
        params, state, index, began = start, adam.init(start), 0, time.perf_counter()
        while (spent := (time.perf_counter() - began) / max(seconds - compiling, 0.1)) < 1:
            params, state = jax.block_until_ready(step(params, state, index := index + 1, rate * (1 - spent)))
        errors.append(equation.error(functools.partial(network.apply, params)))
    return min(errors)


def solved(name, equation, seeds):
    seconds, errors = np.array([cold_search(equation, seed) for seed in range(seeds)]).T
    details = {"seconds": float(np.median(seconds)), "longest": float(seconds.max())}
    details["within 1e-6"] = f"{np.sum(errors <= 1e-6)} of {seeds}"
    peer = network_error(equation, details["seconds"])
    return harness.row(name, "a physics-informed network", float(np.median(errors)), peer, "error", **details)


def published():
    for make in (equations.poisson, equations.conservation, equations.schrodinger):
        yield solved(f"{make.__name__}, d = {D}", make(D), SEEDS)
    yield solved(f"poisson, d = {5 * D}", equations.poisson(5 * D), min(SEEDS, 3))


def untried():
    """Equations that played no part in choosing the settings."""
    for make in (equations.burgers, equations.wave, equations.reaction):
        yield solved(f"{make.__name__}, d = {D}", make(D), min(SEEDS, 3))


def learning():
    """Short fits for each planted formula of depth 3 that is found: those of all the searches, over the successes."""
    x = np.random.default_rng(0).uniform(-1.5, 1.5, (160, 4))
    a, b, c, d = x.T
    targets = {
        "sin(a² + b)·exp(cd)": np.sin(a**2 + b) * np.exp(c * d),
        "exp(−a² − b²)·cos(2c + d)": np.exp(-(a**2) - b**2) * np.cos(2 * c + d),
        "(a·sin b + c³)² ": (a * np.sin(b) + c**3) ** 2,
        "cos(ab) + (c + exp d)³": np.cos(a * b) + (c + np.exp(d)) ** 3,
        "exp(a·cos b)·(c² + sin d)": np.exp(a * np.cos(b)) * (c**2 + np.sin(d)),
    }
    options = {"depths": [3], "rounds": harness.sized(smoke=1, cpu=200)}
    totals = np.zeros((2, 2))
    for name, y in list(targets.items())[: harness.sized(smoke=1, cpu=None)]:
        search = functools.partial(rg.fex.search, rg.fex.regression(x, y), 4, **options)
        runs = [
            [search(key, **rate) for key in jax.random.split(KEY, min(SEEDS, 2))] for rate in ({}, {"learning_rate": 0})
        ]
        sums = np.sum([[(run.scored, run.exact) for run in group] for group in runs], 1)
        totals += sums
        yield per_success(name, sums)
    yield per_success("all of them", totals)


def per_success(name, sums):
    counts = (float(fits / found) if found else np.inf for fits, found in sums)
    return harness.row(name, "an untrained controller", *counts, "fits", found=int(sums[0, 1]), peers=int(sums[1, 1]))


if __name__ == "__main__":
    harness.run(published, untried, learning)
