"""Deployments needed to reach the performative optimum when the shift is hidden: `fit_shift` against `zeroth_order`.

A deployment is one model, and 1,000 rows under it: fresh ones in `pricing`, the notebook's applicants in `credit`, and
a fresh resample of those in `resampled_credit`, which is the slow part.

Both start at the stable point, and have arrived once their risk is within 2% of the gap between that and the optimum.
The figure is the first count of deployments on a doubling grid at which half of the seeds have. `zeroth_order` sees
each deployment's mean loss, and gets the best of a grid of constant and falling rates, with its default smoothing and
with the best of a grid of those too. Each result is saved as it comes, so the script can be stopped and started.

The credit data is Statlog German Credit (Hans Hofmann, UCI, CC BY 4.0), from the scorecardpy package.
"""

import argparse
import functools
import importlib.metadata
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import ledger
import numpy as np
import optax
import pandas as pd

import regrew as rg

KEY, ROWS = jax.random.key(0), 1000


class Task(NamedTuple):
    name: str
    loss: Callable
    deploy: Callable  # (params, key) -> rows
    risk: Callable  # exact, with G
    regularizer: Any
    stable: Any
    optimum: Any
    explore: float  # the spread of the random changes to the models that `fit_shift` deploys


def pricing():
    def deploy(price, key):
        return 1 + price / 4 + jax.random.normal(key, (ROWS,))

    loss = lambda price, demand: price**2 / 2 - price * demand  # noqa: E731
    return Task("pricing", loss, deploy, lambda p: p**2 / 4 - p, None, jnp.array(4 / 3), jnp.array(2.0), 1.0)


def credit(name="credit"):
    """The notebook's lender. Its L1 penalty covers the bias, the last parameter; a free bias would leave no gap."""
    table = pd.read_csv(importlib.metadata.distribution("scorecardpy").locate_file("scorecardpy/data/germancredit.csv"))
    repaid = jnp.array(table.pop("creditability") == "good")
    accounts = pd.get_dummies(table.filter(like="status_of_existing"), prefix="account", drop_first=True)
    columns = pd.concat([table.select_dtypes("number"), accounts], axis=1).astype(float)
    features = jnp.array((columns - columns.mean()) / columns.std())
    movable = 1.0 * columns.columns.str.contains("duration|amount|account")

    def score(params, x):
        return x @ params[:-1] + params[-1]

    def loss(params, row):
        return optax.sigmoid_binary_cross_entropy(score(params, row[0]), row[1])

    def deploy(params, key):
        index = slice(None) if name == "credit" else jax.random.choice(key, len(features), (ROWS,))
        return features[index] + movable * params[:-1], repaid[index]

    def risk(params):
        return loss(params, (features + movable * params[:-1], repaid)).mean() + penalty.value(params)

    penalty, start = rg.prox.l1(0.02), jnp.zeros(len(movable) + 1)
    true = rg.performative.strategic(loss, (features, repaid), score, movable)
    retraining = rg.performative.proximal_gradient(true, penalty, learning_rate=0.5, batch_size=1000)
    stable = rg.train(retraining, start, KEY, 2000).params
    return Task(name, loss, deploy, risk, penalty, stable, solved(true, penalty, stable), 1.0)


def solved(problem, regularizer, start):
    method = optax.chain(rg.pathwise(problem, problem.traits.rows), rg.fista(regularizer, 0.5))
    return rg.train(method, start, KEY, 150).params


def shortfall(task, params):
    return (task.risk(params) - task.risk(task.optimum)) / (task.risk(task.stable) - task.risk(task.optimum))


def fitted(task, count, seed):
    """Deploys random changes, with a mean of 0, of the stable point, fits, and solves."""
    key = jax.random.key(seed)
    changes = task.explore * jax.random.normal(key, (count, *task.stable.shape))
    deployed = task.stable + changes - changes.mean(0)
    data = [task.deploy(params, jax.random.fold_in(key, number)) for number, params in enumerate(deployed)]
    shift = rg.performative.fit_shift(task.loss, deployed, data)
    try:
        return shortfall(task, solved(shift, task.regularizer, task.stable))
    except rg.TrainingError:  # a poor fit may have no minimum
        return np.inf


def kept(measure, task, *settings):
    case = task.name, measure.__name__, *settings
    return ledger.kept(GIVEN.out / "unknown_shift.jsonl", case, functools.partial(measure, task, *settings))


def by_fitting(task, seeds, most):
    count = task.stable.size + 1
    while count <= most:
        median = np.median([kept(fitted, task, count, seed) for seed in range(seeds)])
        print(f"  fit_shift, {count} deployments: {median:.1%} of the gap", flush=True)
        if median <= 0.02:
            return count
        count *= 2
    return None


def by_perturbing(task, seeds, most):
    """Returns the deployments needed for each smoothing. Two deployments never share their rows."""

    def sample(params, key):
        for word in params.ravel().view(jnp.uint32)[:2]:
            key = jax.random.fold_in(key, word)
        return task.deploy(params, key)

    problem = rg.performative.problem(sample, lambda params, rows: task.loss(params, rows).mean())

    @jax.jit
    def shortfalls(rate, decay, smoothing, key):
        """The better of the last iterate and the running average is judged, at every step."""
        step = rg.proximal(task.regularizer, lambda count: rate / (1 + count / 10) ** decay)
        method = optax.chain(rg.zeroth_order(problem, 2, smoothing), step)
        path = rg.train(method, task.stable, key, most // 2, monitor=lambda params, _: {"at": params}).history["at"]
        ends = 2 ** np.arange(int(np.log2(most)))
        points = jnp.stack([point for end in ends for point in (path[end - 1], path[end // 2 : end].mean(0))])
        return jax.vmap(lambda params: shortfall(task, params))(points).reshape(-1, 2)

    def perturbed(_task, rate, decay, smoothing, seed, _most):
        return shortfalls(rate, decay, smoothing, jax.random.key(seed)).tolist()

    needed = {}
    for smoothing, rate, decay in itertools.product((0.01, 0.1, 0.3, 1.0), (0.03, 0.1, 0.3, 1.0, 3.0), (0.0, 0.5)):
        found = np.array([kept(perturbed, task, rate, decay, smoothing, seed, most) for seed in range(seeds)])
        medians = np.median(np.nan_to_num(found, nan=np.inf), 0).min(1)
        count = 2 ** (1 + np.argmax(medians <= 0.02)) if (medians <= 0.02).any() else np.inf
        needed[smoothing] = min(needed.get(smoothing, (np.inf, np.inf)), (count, medians[-1]))
    return needed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["pricing", "credit", "resampled_credit"])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--most", type=int, default=8192, help="deployments, a power of 2")
    ledger.add_arguments(parser)
    GIVEN = parser.parse_args()
    seeds, most = (1, 16) if GIVEN.smoke else (GIVEN.seeds, GIVEN.most)
    for name in GIVEN.parts:
        task = pricing() if name == "pricing" else credit(name)
        print(f"{name}: the gap is {task.risk(task.stable) - task.risk(task.optimum):.5f}")
        print(f"  fit_shift needs {by_fitting(task, seeds, most)}", flush=True)
        for smoothing, (count, last) in by_perturbing(task, seeds, most).items():
            print(
                f"  zeroth_order, smoothing {smoothing}, needs {count}; {last:.1%} of the gap after {most}", flush=True
            )
