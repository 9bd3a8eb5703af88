"""What `train` adds to a bare `lax.scan` over `rg.step`, with progress and checkpoints on."""

import contextlib
import io
import subprocess
import sys
import tempfile
import tracemalloc

import harness
import jax
import jax.numpy as jnp
import optax

import regrew as rg

KEY = jax.random.key(0)


def method(batch_size, rate=0.01):
    problem = rg.Problem(
        lambda mean, key: mean + jax.random.normal(key, mean.shape),
        lambda mean, x: -jnp.sum((x - mean) ** 2) / 2,
        score=lambda x: -jnp.sum((x - 1) ** 2),
    )
    return optax.chain(rg.score_function(problem, batch_size), rg.proximal(rg.prox.l1(0.1), rate, optax.adam))


def bare(method, steps):
    def run(params, key):
        def step(carry, key):
            params, state, metrics = rg.step(method, *carry, key)
            return (params, state), metrics

        return jax.lax.scan(step, (params, method.init(params)), jax.random.split(key, steps))

    return jax.jit(run)


def full(method, params, steps):
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        return rg.train(method, params, KEY, steps, progress=True, checkpoint=folder).params


def overhead():
    for batch_size, steps in harness.sized(
        smoke=[(4, 10)],
        cpu=[(100, 300_000), (20_000, 5000), (1_000_000, 100)],
        accelerator=[(100, 100_000), (10_000_000, 500)],
    ):
        made, params = method(batch_size), jnp.zeros(8)
        scan = bare(made, steps)
        costs = harness.side_by_side(lambda: full(made, params, steps), lambda: scan(params, KEY))  # noqa: B023
        yield harness.row(f"{steps} steps of {costs[1].warm / steps * 1e6:.0f} µs", "bare scan", *costs)


def growth():
    """Time for each step, beside that of a run a tenth as long; and the first call at another rate."""
    made, params, before = method(100), jnp.zeros(8), None
    for steps in harness.sized(smoke=[10, 20], cpu=[10_000, 100_000]):
        (cost,) = harness.side_by_side(lambda steps=steps: rg.train(made, params, KEY, steps, progress=False).params)
        tracemalloc.start()
        rg.train(made, params, KEY, steps, progress=False)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        again = harness.seconds(
            lambda steps=steps: rg.train(method(100, 1 / steps), params, KEY, 1, progress=False).params
        )
        details = {"host MB": peak / 1e6, "compile": cost.compile, "first call at another rate": again}
        yield harness.row(
            f"{steps} steps", "the size before", cost.warm / steps, before or cost.warm / steps, "s each", **details
        )
        before = cost.warm / steps


LARGE = """
import resource, sys, jax, jax.numpy as jnp, optax, regrew as rg
way, layers, width = sys.argv[1], *map(int, sys.argv[2:])
rows, key, adam = jnp.ones((8, width)), jax.random.key(0), optax.adam(1e-4)

def loss(weights, x):
    for layer in weights:
        x = jnp.tanh(x @ layer)
    return (x**2).mean()

def step(weights, state):
    updates, state = adam.update(jax.grad(loss)(weights, rows), state)
    return optax.apply_updates(weights, updates), state

weights = jax.block_until_ready([jnp.full((width, width), 1 / width, jnp.float32) for _ in range(layers)])
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - layers * width**2 / 256 * (way == "hand")
if way == "hand":  # it donates the caller's copy, which therefore counts
    step, state = jax.jit(step, donate_argnums=(0, 1)), adam.init(weights)
    for _ in range(5):
        weights, state = jax.block_until_ready(step(weights, state))
else:
    optimizer = adam if way == "adam" else rg.proximal(rg.prox.l1(1e-6), 1e-4, optax.adam)
    rg.train(optax.chain(rg.score_function(rg.finite_sum(loss, rows), 8), optimizer), weights, key, 5)
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024)
"""


def memory():
    """The growth of a Linux process's peak memory under Adam, apart from the caller's copy of the parameters."""

    def peak(*arguments):
        return float(subprocess.check_output([sys.executable, "-c", LARGE, *map(str, arguments)]))

    for layers, width in harness.sized(smoke=[(1, 8)], cpu=[(8, 2500), (1, 7072)]):
        by_hand = peak("hand", layers, width)
        for way in ("adam", "proximal adam"):
            work = f"{way}, {layers} layers of {width}"
            yield harness.row(work, "a donated step", peak(way, layers, width), by_hand, "MB")


if __name__ == "__main__":
    harness.run(overhead, growth, memory)
