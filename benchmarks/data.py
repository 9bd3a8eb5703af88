"""Problems over data: each example's step against a hand-written one, big data, and sparse logistic regression."""

import functools
import pathlib
import runpy
import time
import warnings

import harness
import jax
import jax.numpy as jnp
import jaxopt
import numpy as np
import optax
from sklearn.linear_model import LogisticRegression

import regrew as rg

KEY = jax.random.key(0)


def example(name):
    return type(name, (), runpy.run_path(str(pathlib.Path(__file__).parents[1] / "examples" / f"{name}.py")))


def by_hand(loss, params, steps):
    """Adam on `loss(params, key) -> (surrogate, reward)`, in one jitted scan."""
    adam = optax.adam(1e-3)

    def step(carry, key):
        gradient, reward = jax.grad(loss, has_aux=True)(carry[0], key)
        updates, state = adam.update(gradient, carry[1])
        return (optax.apply_updates(carry[0], updates), state), reward

    return functools.partial(
        jax.jit(lambda key: jax.lax.scan(step, (params, adam.init(params)), jax.random.split(key, steps))), KEY
    )


def against(work, peer, method, params, steps, theirs):
    ours, theirs, details = harness.beside_train(
        lambda steps: rg.train(method, params, KEY, steps, progress=False).params, steps, theirs
    )
    return harness.row(work, peer, ours, theirs, **details, **{"µs a step": ours.warm / steps * 1e6})


def with_adam(problem, batch_size):
    return optax.chain(rg.score_function(problem, batch_size), optax.adam(1e-3))


def advantages(rewards):
    return (rewards - rewards.mean(-1, keepdims=True)) * (rewards.shape[-1] / (rewards.shape[-1] - 1))


def fine_tune(steps, merged):
    job = example("fine_tune")

    def loss(params, key):
        prompts = jnp.repeat(job.prompts, 32, 0)
        tokens = jax.vmap(lambda prompt, key: job.answers(params, prompt).sample(key))(
            prompts, jax.random.split(key, 96)
        )
        check = lambda *args: np.array(job.checker(*map(np.asarray, args)), np.float32)  # noqa: E731
        scores = jax.pure_callback(check, jnp.zeros(96), tokens, prompts)
        own, first = (
            jax.vmap(lambda t, p, w=w: job.answers(w, p).log_prob(t))(tokens, prompts) for w in (params, job.reference)
        )
        rewards = (
            scores - job.BETA * (own - first)
            if merged
            else scores + jax.vmap(job.penalty, (None, 0, 0))(params, tokens, prompts)
        )
        return -(
            own * jax.lax.stop_gradient(advantages(rewards.reshape(3, 32)).ravel()) + rewards
        ).mean(), rewards.mean()

    return against(
        "fine-tuning",
        "by hand" + ", with one pass for the reward and log π" * merged,
        with_adam(job.problem, 3),
        job.reference,
        steps,
        by_hand(loss, job.reference, steps),
    )


def max_cut(steps, score=None):
    job, start = example("max_cut"), jnp.zeros(100)
    graph = job.random_graph(100)

    def loss(logits, key):
        sides = jax.random.bernoulli(key, jax.nn.sigmoid(logits), (256, 100)).astype(jnp.int32)
        if score is None:
            rewards = ((sides @ graph) * (1 - sides)).sum(1)
        else:
            rewards = jax.pure_callback(lambda sides: score(np.asarray(sides)), jnp.zeros(256), sides)
        log_probs = jnp.where(sides, jax.nn.log_sigmoid(logits), jax.nn.log_sigmoid(-logits)).sum(1)
        return -(log_probs * advantages(rewards)).mean(), rewards.mean()

    problem, names = job.max_cut(graph), ("max-cut", "by hand")
    if score is not None:
        problem, names = (
            rg.Problem(problem.sample, problem.log_prob, score=rg.host(score)),
            ("rg.host", "bare callback"),
        )
    return against(*names, with_adam(problem, 256), start, steps, by_hand(loss, start, steps))


def logistic(steps):
    job = example("sparse_logistic")
    data, start = (
        (jnp.asarray(job.features), jnp.asarray(job.labels)),
        jax.tree.map(jnp.asarray, job.start(job.features)),
    )
    mean = jax.value_and_grad(lambda params, rows: jax.vmap(job.loss, (None, 0))(params, rows).mean())

    def step(carry, key):
        params, before, estimate = carry
        coin, choice = jax.random.split(key)

        def corrected():
            index = jax.random.choice(choice, len(data[1]), (24,), replace=False)
            rows = (data[0][index], data[1][index])
            value, new = mean(params, rows)
            return value, jax.tree.map(lambda g, new, old: g + new - old, estimate, new, mean(before, rows)[1])

        value, estimate = jax.lax.cond(jax.random.uniform(coin) < 24 / 593, lambda: mean(params, data), corrected)
        moved = optax.tree.add_scale(params, -0.5, estimate)
        return (
            moved | {"weights": moved["weights"] - jnp.clip(moved["weights"], -0.005, 0.005)},
            params,
            estimate,
        ), value

    scan = jax.jit(lambda key: jax.lax.scan(step, (start, start, mean(start, data)[1]), jax.random.split(key, steps)))
    return against("sparse logistic", "by hand", job.method(*data, 0.01, 0.5, 24), start, steps, lambda: scan(KEY))


def digits(steps):
    job, start = example("logged_digits"), jnp.zeros((64, 10))
    columns = [
        jnp.asarray(x)[:1200]
        for x in (job.images, job.guesses, job.logging.log_prob(job.guesses), job.guesses == job.labels)
    ]

    def loss(weights, key):
        index = jax.random.choice(key, 1200, (256,), replace=False)
        images, guesses, logged, rewards = (column[index] for column in columns)
        ratios = jnp.exp(jnp.take_along_axis(jax.nn.log_softmax(images @ weights), guesses[:, None], 1)[:, 0] - logged)
        return -(ratios * rewards).mean(), ((ratios * rewards).mean(), ratios.sum() ** 2 / (ratios**2).sum())

    return against(
        "logged digits", "by hand", with_adam(job.log(slice(1200)), 256), start, steps, by_hand(loss, start, steps)
    )


def steps():
    many = harness.sized(smoke=10, cpu=2000)
    yield from (fine_tune(many, False), fine_tune(many, True), max_cut(many))
    yield from (logistic(20 * many), digits(5 * many))
    yield max_cut(many // 2, lambda sides: sides.sum(1, dtype=np.float32))


def big_data():
    """First call and step on 1 GB, beside the same on 1 MB."""
    job, made = example("sparse_logistic"), []
    for rows in harness.sized(smoke=(300, 200), cpu=(1_000_000, 1000)):
        problem = rg.finite_sum(job.loss, (jax.random.uniform(KEY, (1, 250)) * jnp.ones((rows, 1)), jnp.zeros(rows)))
        made.append(functools.partial(rg.train, with_adam(problem, 128), job.start(np.zeros((1, 250))), KEY, 2000))
    rg.train(with_adam(problem, 7), job.start(np.zeros((1, 250))), KEY, 1)  # what any first call compiles
    costs = harness.side_by_side(*(lambda train=train: train().params for train in made))
    held = sum(array.nbytes for array in jax.live_arrays() if array.ndim == 2 and len(array) > 1000)
    yield harness.row("1 GB of data", "1 MB", *costs, **{"GB held": held / 1e9})


def regression():
    """Seconds to come within 1e-6 of the least objective. Each method is told how many steps that takes."""
    job, random, strength = example("sparse_logistic"), np.random.default_rng(0), 1e-3
    rows, columns = harness.sized(smoke=(2000, 20), cpu=(100_000, 1000))
    x = random.standard_normal((rows, columns), np.float32)
    x[:, 1:] += 0.5 * x[:, :-1]
    truth = random.normal(size=columns) * (random.random(columns) < 0.05)
    y = (x @ truth.astype(np.float32) + random.logistic(size=rows) > 0).astype(np.float32)
    data, start = (jnp.asarray(x), jnp.asarray(y)), jax.tree.map(jnp.asarray, job.start(x))

    def objective(params):
        margins = (x @ np.asarray(params["weights"], np.float32)).astype(float) + float(params["bias"])
        return (
            np.logaddexp(0, (1 - 2 * y) * margins).mean()
            + strength * np.abs(np.asarray(params["weights"], float)).sum()
        )

    def saga(epochs):
        fit = LogisticRegression(
            C=1 / (strength * rows), l1_ratio=1, solver="saga", tol=0, max_iter=epochs, random_state=0
        )
        with warnings.catch_warnings(action="ignore"):
            fit.fit(x, y)
        return {"weights": fit.coef_[0], "bias": fit.intercept_[0]}

    def prox(params, _, step):
        return params | {"weights": jaxopt.prox.prox_lasso(params["weights"], strength, step)}

    fista = jaxopt.ProximalGradient(lambda params, data: jax.vmap(job.loss, (None, 0))(params, data).mean(), prox)
    update = jax.jit(lambda params, state, data: fista.update(params, state, None, data))

    def jaxopt_iterates(steps):
        params, state = start, fista.init_state(start, None, data)
        for _ in range(steps):
            params, state = update(params, state, data)
            yield params

    method = job.method(*data, strength, harness.sized(smoke=0.5, cpu=5.0))
    runs = [rg.train(method, start, KEY, 25)]
    for _ in range(30):
        runs.append(rg.train(method, runs[-1], KEY, 25))
    ours, theirs = (
        [objective(run.params) for run in runs],
        list(map(objective, jaxopt_iterates(harness.sized(smoke=300, cpu=60)))),
    )
    goal = min(*ours, *theirs) + harness.sized(smoke=1e-4, cpu=1e-6)
    steps, iterations = (1 + next(i for i, value in enumerate(values) if value <= goal) for values in (ours, theirs))
    for epochs in (round(6 * 1.25**power) for power in range(20)):
        began = time.perf_counter()
        params, seconds = saga(epochs), time.perf_counter() - began
        if objective(params) <= goal:
            break
    costs = harness.side_by_side(
        lambda: rg.train(method, start, KEY, 25 * steps).params, lambda: list(jaxopt_iterates(iterations))
    )
    work, passes = f"{rows} x {columns}", runs[steps - 1].history["samples"][-1] / rows
    yield harness.row(work, "jaxopt", costs[0].warm, costs[1].warm, passes=passes, **{"peer's iterations": iterations})
    yield harness.row(work, "SAGA", costs[0].warm, seconds, passes=passes, **{"peer's iterations": epochs})


if __name__ == "__main__":
    harness.run(steps, big_data, regression)
