"""The public functions through each way of calling them, and at ten times the size. A method runs through `train`."""

import functools

import harness
import jax
import public_calls

BUDGET = 0.03


def vectors(size):
    return jax.random.normal(public_calls.KEY, (8, size))


def named(group, size):
    return list(group(size).items())[: harness.sized(smoke=1, cpu=None)]


def interfaces():
    """A small input eagerly, under `jit`, and 8 at once under `vmap`. The ratio is the second over the first."""
    x = vectors(12)
    for group in public_calls.GROUPS[:-1]:
        for name, call in named(group, 12):
            ways = (call, x[0]), (jax.jit(call), x[0]), (jax.jit(jax.vmap(call)), x)
            eager, jitted, mapped = harness.side_by_side(*(functools.partial(*way) for way in ways), budget=BUDGET)
            yield harness.row(name, "under jit", eager, jitted, **{"each under vmap": mapped.warm / 8})


def growth():
    """An eager call, against one of a tenth of the size: a ratio of 0.1 is linear. Memory is the same under `jit`."""
    sizes = harness.sized(smoke=(12, 24), cpu=(1200, 12_000))
    small, large = (vectors(size)[0] for size in sizes)
    for group in public_calls.GROUPS:
        for (name, tenth), (_, call) in zip(*(named(group, size) for size in sizes), strict=True):
            costs = harness.side_by_side(functools.partial(call, large), functools.partial(tenth, small), budget=BUDGET)
            memory = {} if group is public_calls.eager_only else {"MB": harness.working_memory(call, large) / 1e6}
            yield harness.row(name, "a tenth of the size", *costs, **memory)


if __name__ == "__main__":
    harness.run(interfaces, growth)
