"""Variance reduction: samples to a goal, with every method given the same grid. Figures are medians of 20 seeds."""

import functools
import pathlib
import sys

import flax.linen as nn
import harness
import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure

import regrew as rg

sys.path.insert(0, str(pathlib.Path(__file__).parents[1] / "tests"))
import cases

KEY, SEEDS = jax.random.key(0), harness.sized(smoke=2, cpu=20)
GRID = {"sizes": [4, 32, 256], "budget": 50_000}
REDUCED = {
    "page": rg.page,
    "svrpg": rg.svrpg,
    "srvr_pg": rg.srvr_pg,
    "storm": rg.storm,
    "hessian_aided": rg.hessian_aided,
}


def fewest_samples(estimator, start, reached, rates, budget, regularizer=None, optimizer=optax.sgd):
    """Returns the median samples until `reached(params, metrics)`, at the best rate; infinity past the budget."""
    budget = harness.sized(smoke=1000, cpu=budget)

    @jax.jit
    def samples(rate, key, budget):
        method = optax.chain(estimator, rg.proximal(regularizer, rate, optimizer))

        def advance(loop):
            params, state, metrics = rg.step(method, *loop[1:3], jax.random.fold_in(key, loop[0]))
            failed = jnp.where(metrics["status"] == rg.Status.OK, 0, jnp.inf)
            return loop[0] + 1, params, state, metrics["samples"] + failed, reached(params, metrics)

        params = start(key) if callable(start) else start
        first = (0, params, method.init(params), 0.0, False)
        *_, used, done = jax.lax.while_loop(lambda loop: ~loop[4] & (loop[3] < budget), advance, first)
        return jnp.where(done, used, jnp.inf)

    best = np.inf
    for rate in rates:
        found = []
        for seed in range(SEEDS):  # a seed past twice the best median, or most seeds past it, cannot change the result
            found.append(float(samples(rate, jax.random.key(seed), min(budget, 2.0 * best))))
            if np.sum(np.array(found) >= best) > SEEDS / 2:
                break
        best = min(best, np.median(found))
    return float(best)


def hills(curvatures, stiffness=0.0):
    """Not concave: x ~ N(θ, I), R = Σ a cos x − stiffness·(θ₀ − θ₁)²/2. Also returns the exact J."""

    def direct(theta):
        return -stiffness * (theta[0] - theta[1]) ** 2 / 2

    problem = cases.gaussian(lambda theta, x: direct(theta), score=lambda x: curvatures @ jnp.cos(x))
    return problem, lambda theta: np.exp(-0.5) * curvatures @ jnp.cos(theta) + direct(theta)


def large_batch():
    """To an exact gradient twice as long as one batch's error at the optimum."""
    families = {
        "curvatures 1 to 1/10": hills(np.geomspace(1, 0.1, 4)),
        "curvatures 1 to 1/100": hills(np.geomspace(1, 0.01, 4)),
        "a stiff direct term": hills(np.ones(4), stiffness=30.0),
    }
    for name, (problem, value) in families.items():
        deviation = np.sqrt(
            rg.compare({"": rg.score_function(problem, 1000)}, jnp.zeros(4), KEY)["variance_per_sample"][0]
        )
        for size in harness.sized(smoke=[64], cpu=[1024, 40_000]):

            def reached(theta, _, value=value, goal=2 * deviation / size**0.5):
                return jnp.linalg.norm(jax.grad(value)(theta)) <= goal

            rates = 2.0 ** np.arange(2, -8, -1)
            counts = (
                fewest_samples(make(problem, size), jnp.full(4, 2.0), reached, rates, 400 * size)
                for make in (rg.page, rg.score_function)
            )
            yield harness.row(f"{name}, batch {size}", "score_function", *counts, "samples")


def slopes():
    """Samples to dist(0, −∇J + ∂G) ≤ ε with batches of 4σ²/ε², and the slope of each against 1/ε."""
    (problem, value), l1 = hills(np.geomspace(1, 0.1, 4), stiffness=10.0), rg.prox.l1(0.02)
    epsilons, counts = np.array(harness.sized(smoke=[0.4, 0.3], cpu=[0.16, 0.08, 0.04, 0.02])), []
    for epsilon in epsilons:
        size = round(6 / epsilon**2)

        def reached(theta, _, epsilon=epsilon):
            return rg.prox.subdifferential_distance(l1, theta, -jax.grad(value)(theta)) <= epsilon

        estimators = rg.page(problem, size, round(size**0.5)), rg.score_function(problem, size)
        counts.append([fewest_samples(e, jnp.full(4, 2.0), reached, [0.04], 5000 * size, l1) for e in estimators])
        yield harness.row(f"ε = {epsilon}", "Algorithm 1", *counts[-1], "samples")
    figure = Figure(layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "ε", "ylabel": "samples"})
    axes.loglog(epsilons, counts, "o-", label=["PAGE", "Algorithm 1"])
    axes.legend()
    figure.savefig(harness.ARGUMENTS.out / "variance-samples.png")
    yield harness.row(
        "slope", "Algorithm 1", *np.polyfit(-np.log(epsilons), np.log(np.minimum(counts, 1e12)), 1)[0], ""
    )


def tuned(name, problem, start, reached, sizes, rates, budget, **options):
    def best(make):
        least = budget
        for size in harness.sized(smoke=sizes[:1], cpu=sizes):
            least = min(
                least, fewest_samples(make(problem, size), start, reached, rates, min(budget, 2 * least), **options)
            )
        return float(least) if least < budget else np.inf

    plain = best(rg.score_function)
    for method, make in REDUCED.items():
        yield harness.row(f"{name}, {method}", "score_function", best(make), plain, "samples")


def control():
    """Until a batch's mean return passes the threshold."""
    for task, actions, threshold in (("CartPole-v1", 2, 190), ("Acrobot-v1", 3, -150)):
        problem = rg.episodes(task, cases.mlp(actions, 16), horizon=200)
        reached = lambda _, metrics, threshold=threshold: metrics["reward"] >= threshold  # noqa: E731
        yield from tuned(task, problem, problem.init, reached, [8, 32], [0.03, 0.1, 0.01], 1000, optimizer=optax.adam)


def closed(value, first, best, share=0.999):
    return lambda params, _: value(params) >= first + share * (best - first)


def exact_goals():
    """Until the exact objective has closed 99.9% of its gap."""
    case = cases.regulator()
    value = lambda params: cases.regulator_value(params.weights["theta"])  # noqa: E731
    start = cases.with_theta(0.0)
    yield from tuned(
        "regulator",
        case.problem,
        start,
        closed(value, value(start), -2.78670385),
        rates=[0.03, 0.1, 0.01, 0.003],
        **GRID,
    )

    mdp = rg.mdp.Tabular(cases.TRANSITIONS, cases.REWARDS, 0.9, [1, 0, 0])
    value, start = (
        lambda params: rg.mdp.value(mdp, cases.sigmoid_policy(params.weights["theta"])),
        cases.with_theta([0, 0, 0]),
    )
    yield from tuned(
        "tabular",
        rg.episodes(mdp, cases.Sigmoid()),
        start,
        closed(value, value(start), 4.35874439),
        rates=[3, 10, 1, 0.3],
        **GRID,
    )


def bandit():
    """Until the exact objective has closed 99% of its gap; no method closes 99.9% within the budget."""
    contexts, l1 = jax.random.normal(KEY, (200, 20)), rg.prox.l1(0.01)
    payoffs = jax.nn.one_hot(contexts[:, :3].argmax(1), 3)
    policy = lambda weights, row: rg.distributions.Categorical(row[0] @ weights)  # noqa: E731
    problem = rg.conditional(
        (contexts, payoffs),
        lambda weights, key, row: policy(weights, row).sample(key),
        lambda weights, arm, row: policy(weights, row).log_prob(arm),
        score=lambda arm, row: row[1][arm],
    )
    smooth, start = lambda weights: (jax.nn.softmax(contexts @ weights) * payoffs).sum(1).mean(), jnp.zeros((20, 3))
    value = lambda weights: smooth(weights) - l1.value(weights)  # noqa: E731
    best = jax.lax.fori_loop(0, 5000, lambda _, weights: l1.prox(weights + jax.grad(smooth)(weights), 1.0), start)
    yield from tuned(
        "sparse bandit",
        problem,
        start,
        closed(value, value(start), value(best), 0.99),
        rates=[1, 3, 0.3, 0.1],
        regularizer=l1,
        **GRID,
    )


def correction():
    """A correction against a plain step of its small batch, alone and in a sweep of 8."""
    cartpole = rg.episodes("CartPole-v1", nn.Sequential([nn.Dense(64), nn.tanh, nn.Dense(64), nn.tanh, nn.Dense(2)]))
    for name, problem, params in (
        ("CartPole-v1", cartpole, cartpole.init(KEY)),
        ("Gaussian", hills(np.ones(32))[0], jnp.ones(32)),
    ):
        for keys in (KEY, jax.random.split(KEY, 8)):

            def call(estimator, params=params, keys=keys):
                run = lambda key: rg.train(optax.chain(estimator, optax.sgd(0.0)), params, key, 50).state  # noqa: E731
                return functools.partial(jax.jit(jax.vmap(run) if keys.ndim else run), keys)

            costs = harness.side_by_side(
                call(rg.page(problem, 32, 32, 0.0)), call(rg.score_function(problem, 32)), budget=0.5
            )
            yield harness.row(f"{name}, {keys.size} at once", "a plain step", *costs)


if __name__ == "__main__":
    harness.run(large_batch, slopes, exact_goals, bandit, control, correction)
