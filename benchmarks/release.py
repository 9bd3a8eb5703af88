"""This checkout beside the last release, each in processes of its own that take turns. It needs the git history."""

import compileall
import contextlib
import json
import pathlib
import re
import statistics
import subprocess
import sys
import tempfile
import time

import harness

ROOT, RELEASE = pathlib.Path(__file__).parents[1], "54fddfd"
CALLS = """
import json, statistics, time, flax.linen as nn, jax, jax.numpy as jnp, optax, regrew as rg
key, start = jax.random.key(0), jnp.zeros(8)
network = nn.Sequential([nn.Dense(64), nn.tanh, nn.Dense(64), nn.tanh, nn.Dense(2)])
gaussian = rg.Problem(
    lambda mean, key: mean + jax.random.normal(key, mean.shape),
    lambda mean, x: -jnp.sum((x - mean) ** 2) / 2,
    score=lambda x: -jnp.sum((x - 1) ** 2),
)
method = optax.chain(rg.score_function(gaussian, 8), rg.proximal(rg.prox.l1(0.1), 0.01, optax.adam))
state, cartpole = method.init(start), rg.episodes("CartPole-v1", network)
acrobot = rg.episodes("Acrobot-v1", nn.Sequential([nn.Dense(64), nn.tanh, nn.Dense(64), nn.tanh, nn.Dense(3)]))
params, step = cartpole.init(key), jax.jit(lambda *args: rg.step(method, *args))

def gradient(problem):
    estimator, params = rg.score_function(problem, 256), problem.init(key)
    update = jax.jit(lambda params, state, key: estimator.update(None, state, params, key=key)[0])
    state = estimator.init(params)
    return lambda: update(params, state, key)

calls = {
    "a gradient of 256 CartPole episodes": gradient(cartpole),
    "a gradient of 256 Acrobot episodes": gradient(acrobot),
    "train, 100,000 tiny steps": lambda: rg.train(method, start, key, 100_000).params,
    "train, one tiny step": lambda: rg.train(method, start, key, 1).params,
    "step, eager": lambda: rg.step(method, start, state, key),
    "step, under jit": lambda: step(start, state, key),
    "evaluate on CartPole, eager": lambda: rg.evaluate(cartpole, params, key, 16),
    "policy, eager": lambda: cartpole.policy(params, start[:4]).mode(),
    "minimize, eager": lambda: rg.constraints.minimize(lambda x: x @ x, start, inequality=lambda x: 2 - x.sum()),
}

def seconds(call):
    began = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - began

print(json.dumps({name: statistics.median([seconds(call) for _ in range(6)][1:]) for name, call in calls.items()}))
"""


@contextlib.contextmanager
def checkouts():
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", RELEASE, "regrew"], cwd=ROOT)
        subprocess.run(["tar", "x", "-C", folder], input=archive, check=True)
        for checkout in (ROOT, folder):  # as an install does
            compileall.compile_dir(f"{checkout}/regrew", quiet=1)
        yield ROOT, folder


def python(checkout, code):
    """Returns what the code printed, and the seconds from the process's start to its end."""
    began = time.perf_counter()
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=checkout)
    return printed, time.perf_counter() - began


def readme():
    code = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)[1]
    with checkouts() as both:
        turns = [[python(checkout, code)[1] for checkout in both] for _ in range(harness.sized(smoke=1, cpu=3))]
    yield harness.row("the README's example, start to end", "0.2.0", *map(statistics.median, zip(*turns, strict=True)))


def calls():
    with checkouts() as both:
        turns = [
            [json.loads(python(checkout, CALLS)[0]) for checkout in both] for _ in range(harness.sized(smoke=1, cpu=2))
        ]
    for name in turns[0][0]:
        yield harness.row(name, "0.2.0", *(min(turn[side][name] for turn in turns) for side in (0, 1)))


if __name__ == "__main__":
    harness.run(readme, calls)
