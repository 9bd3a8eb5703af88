"""Strategic logistic regression: retraining against scikit-learn, and the stochastic methods against NumPy."""

import functools
import warnings

import harness
import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

import regrew as rg

KEY, FEATURES, RIDGE, DISTANCE = jax.random.key(0), 10, 0.01, 1e-3
MOVABLE = np.arange(FEATURES) < 3


def data(rows):
    random = np.random.default_rng(0)
    x = random.standard_normal((rows, FEATURES), np.float32)
    return x, (x @ random.normal(0, 0.5, FEATURES) + random.logistic(size=rows) > 0).astype(np.float32)


def loss(theta, row):
    return optax.sigmoid_binary_cross_entropy(row[0] @ theta, row[1])


def problem(rows, sensitivity):
    return rg.performative.strategic(loss, rows, jnp.dot, sensitivity * MOVABLE)


def refitted(x, y, sensitivity, rounds, solver="lbfgs", tol=1e-4):
    model = LogisticRegression(alpha=RIDGE * len(y), fit_intercept=False, warm_start=True, solver=solver, tol=tol)
    theta = np.zeros(FEATURES, x.dtype)
    for _ in range(rounds):
        theta = model.fit(x + (sensitivity * MOVABLE * theta).astype(x.dtype), y).coef_[0]
    return theta


def rounds_needed(x, y, sensitivity):
    """Returns the stable point, and the rounds after which exact retraining is within DISTANCE / 2 of it."""
    exact = functools.partial(refitted, x.astype(float), y, sensitivity, solver="newton-cholesky", tol=1e-10)
    stable = exact(30)
    return stable, next(rounds for rounds in range(1, 30) if np.linalg.norm(exact(rounds) - stable) < DISTANCE / 2)


def against_scikit_learn(work, ours, theirs, stable):
    solvers = ("lbfgs", "newton-cholesky")
    calls = [ours, *(functools.partial(theirs, solver) for solver in solvers)]
    costs, errors = harness.side_by_side(*calls), [np.linalg.norm(call() - stable, axis=-1).max() for call in calls]
    best = min((1, 2), key=lambda index: costs[index].warm)
    details = {"distance": float(errors[0]), "peer's distance": float(errors[best])}
    return harness.row(work, f"scikit-learn {solvers[best - 1]}", costs[0], costs[best], **details)


def retrain(rows, sensitivity):
    return rg.performative.repeated_risk_minimization(
        problem(rows, sensitivity), rg.prox.squared_l2(RIDGE), batch_size=len(rows[1])
    )


def one_size(size):
    x, y = data(size)
    (stable, rounds), method = rounds_needed(x, y, 1.0), retrain((x, y), 1.0)
    theirs = functools.partial(refitted, x, y, 1.0, rounds)

    def eager():
        return rg.train(method, np.zeros(FEATURES), KEY, rounds).params

    for name, ours in {"under jit": jax.jit(eager), "eagerly": eager}.items():
        yield against_scikit_learn(f"{size} rows, {rounds} rounds, {name}", ours, theirs, stable)


def retraining():
    for size in harness.sized(smoke=[200], cpu=[1000, 100_000]):
        yield from one_size(size)
    (x, y), grid = data(1000), np.linspace(0.01, 1, harness.sized(smoke=3, cpu=100))
    stable, rounds = zip(*(rounds_needed(x, y, sensitivity) for sensitivity in grid), strict=True)

    def member(sensitivity):
        return rg.train(
            retrain((x, y), sensitivity), np.zeros(FEATURES), KEY, 30, until=lambda m: m["move"] < DISTANCE
        ).params

    def theirs(solver):
        return np.array([refitted(x, y, *pair, solver) for pair in zip(grid, rounds, strict=True)])

    ours = functools.partial(jax.jit(jax.vmap(member)), grid)
    yield against_scikit_learn(f"{len(grid)} sensitivities", ours, theirs, np.array(stable))


def in_numpy(name, x, y, batch_size, steps, rate=0.01):
    random, theta = np.random.default_rng(0), np.zeros(FEATURES, np.float32)
    before, total, movable = theta, theta, MOVABLE.astype(np.float32)
    for _ in range(steps):
        index = random.choice(len(y), batch_size, replace=False)
        shifted, labels = x[index] + movable * theta, y[index]
        margins = shifted @ theta
        gradient = (expit(margins) - labels) @ shifted / batch_size
        if name == "clipped_gradient":
            gradient *= min(1, np.mean(np.logaddexp(0, margins) - labels * margins) / (rate * gradient @ gradient))
        total = total + gradient
        point = -rate * total if name == "dual_averaging" else theta - rate * gradient
        theta, before = point + 0.5 * (point - before) if name == "accelerated_gradient" else point, point
    return before


def stochastic():
    x, y = data(100_000)
    for batch_size, steps in harness.sized(smoke=[(4, 10)], cpu=[(8, 20_000), (10_000, 200)]):
        for name in ("proximal_gradient", "accelerated_gradient", "clipped_gradient", "dual_averaging"):
            options = {"momentum": 0.5} if name == "accelerated_gradient" else {}
            method = getattr(rg.performative, name)(
                problem((x, y), 1.0), learning_rate=0.01, batch_size=batch_size, **options
            )
            train = functools.partial(rg.train, method, np.zeros(FEATURES), KEY, progress=False)
            peer = functools.partial(in_numpy, name, x, y, batch_size, steps)
            ours, theirs, details = harness.beside_train(train, steps, peer, budget=0.5)
            details["µs a step"] = ours.warm / steps * 1e6
            yield harness.row(f"{name}, batch {batch_size}", "NumPy", ours, theirs, **details)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", module="sklearn")  # it warns when a warm start is already the answer
    harness.run(retraining, stochastic)
