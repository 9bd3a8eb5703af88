"""Public functions through each way of calling them: eagerly, under `jit`, and 8 at once under `vmap`."""

import functools

import harness
import jax
import jax.numpy as jnp
import optax

import regrew as rg

KEY = jax.random.key(0)


def calls(size):
    """Returns each function by name, as one of a vector of that size."""
    problem = rg.Problem(
        lambda mean, key: rg.distributions.Normal(mean).sample(key),
        lambda mean, x: rg.distributions.Normal(mean).log_prob(x),
        lambda mean, x: -((x - 1) ** 2).mean(),
    )
    l1, simplex, mdp = rg.prox.l1(0.1), rg.prox.simplex(), rg.mdp.random(KEY, size // 4, 4)
    method, expectation = optax.chain(rg.page(problem, 64), rg.proximal(l1, 0.01)), rg.expectation(problem, 64)
    state, uniform = method.init(jnp.zeros(size)), jnp.full((size // 4, 4), 0.25)

    def f(x):
        return ((x - 1) ** 2).sum()

    def ball(x):
        return x @ x - 1

    return {
        "draw": lambda x: rg.draw(problem, x, KEY, 64).reward,
        "evaluate": lambda x: rg.evaluate(problem, x, KEY, 64).mean,
        "grad of expectation": lambda x: jax.grad(expectation)(x, KEY),
        "step": lambda x: rg.step(method, x, state, KEY)[0],
        "train, 20 steps": lambda x: rg.train(method, x, KEY, 20, progress=False).params,
        "stationarity": lambda x: rg.stationarity(problem, l1, x, KEY, 256, 0.1).mean,
        "prox.l1": l1.prox,
        "prox.simplex": simplex.prox,
        "constraints.minimize": lambda x: rg.constraints.minimize(f, x, inequality=ball).x,
        "mdp.value": lambda x: rg.mdp.value(mdp, jax.nn.softmax(x.reshape(-1, 4))),
        "qreps.logistic_bellman_error": lambda x: rg.qreps.logistic_bellman_error(
            mdp, x.reshape(-1, 4), 1.0, 1.0, reference=uniform * 4 / size, policy=uniform
        ),
        "fex.laplacian": rg.fex.laplacian(f),
    }


def interfaces():
    """The ratio is the jitted call's time over the eager one's."""
    for size in harness.sized(smoke=[8], cpu=[12, 2000]):
        x = jax.random.normal(KEY, (8, size))
        for name, call in calls(size).items():
            ways = (call, x[0]), (jax.jit(call), x[0]), (jax.jit(jax.vmap(call)), x)
            eager, jitted, mapped = harness.side_by_side(*(functools.partial(*way) for way in ways), budget=0.05)
            yield harness.row(f"{name}, {size}", "under jit", eager, jitted, **{"each under vmap": mapped.warm / 8})


if __name__ == "__main__":
    harness.run(interfaces)
