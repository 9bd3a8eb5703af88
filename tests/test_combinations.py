"""Every kind of problem under every method: each combination moves to the known optimum, or is refused by name."""

import functools
import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import regrew as rg

KEY, ROWS = jax.random.key(0), np.linspace(-1, 1, 24, dtype=np.float32)


def sample(theta, key, *_):
    return theta + jax.random.normal(key, theta.shape)


def log_prob(theta, x, *_):
    return -((x - theta) ** 2).sum() / 2


def closeness(x):
    return -((x - 1) ** 2).sum(-1)


def cost(theta, x, *_):
    return x[1] + 1


def episodes():
    """An action is paid for one step later. The observation is 0, so the mean action is the network's bias."""

    def step(state, action, key):
        return action, jnp.zeros(1), closeness(state), False

    env = rg.Env(lambda key: (jnp.ones(2), jnp.zeros(1)), step, rg.spaces.Box(-np.inf, np.inf, (2,)), 6)
    return rg.episodes(env, nn.Dense(2), learn_std=False, cost=lambda obs, action, following: action[1] + 1)


def tabular():
    """Action 1 pays, and the limit allows it a tenth of the time."""
    mdp = rg.mdp.Tabular(np.full((3, 2, 3), 1 / 3), [[0, 1]] * 3, 0.8)
    return rg.episodes(mdp, cost=lambda state, action, following: action - 0.1)


def logged():
    x = np.random.default_rng(0).normal(0.5, 1, (1000, 2))
    return rg.logged(log_prob, x, -((x - 0.5) ** 2).sum(1) / 2, np.exp(closeness(x) / 2))


# The best mean is (1, 1), and with the limit (1, −1).
PROBLEMS = {
    "sampler": lambda: rg.Problem(sample, log_prob, lambda theta, x: closeness(x), cost=cost),
    "host": lambda: rg.Problem(sample, log_prob, score=rg.host(closeness), cost=cost),
    "no_log_prob": lambda: rg.Problem(sample, None, lambda theta, x: closeness(x), cost=cost),
    "conditional": lambda: rg.conditional(
        ROWS, sample, log_prob, score=lambda x, row: closeness(x - row), samples_per_input=2, cost=cost
    ),
    "finite_sum": lambda: rg.finite_sum(lambda theta, row: -closeness(theta - row), ROWS),
    "logged": logged,
    "episodes": episodes,
    "critic": lambda: rg.with_critic(episodes()),
    "segments": lambda: rg.segments(episodes(), 4),
    "tabular": tabular,
}
ESTIMATORS = {
    "score_function": rg.score_function,
    "page": rg.page,
    "svrpg": rg.svrpg,
    "srvr_pg": rg.srvr_pg,
    "storm": rg.storm,
    "hessian_aided": rg.hessian_aided,
    "pathwise": rg.pathwise,
    "zeroth_order": lambda problem, size: rg.zeroth_order(problem, size, 0.1),
}
REUSES = {
    "reuse": functools.partial(rg.reuse, steps=2, minibatches=2, clip=0.2),
    "reuse_page": functools.partial(rg.reuse, steps=2, estimator=rg.page, radius=0.5),
}
QUICK = {("sampler", "reuse")}


def refusal(kind, name, constrained):
    """Returns the words of the error that the combination deserves, if any."""
    if constrained and kind in ("finite_sum", "logged"):
        return "cost"
    if kind == "no_log_prob" and name not in ("pathwise", "zeroth_order", "auto"):
        return "log_prob"
    if name == "pathwise" and kind in ("host", "tabular"):
        return "cannot differentiate"
    if name == "pathwise" and kind in ("critic", "segments"):
        return "needs no critic"
    if kind == "segments" and name not in ("score_function", "zeroth_order", "reuse", "auto"):
        return "segments"
    return None


def method(problem, name, constrained, regularized):
    regularizer, limit, size = rg.prox.l1(0.001) if regularized else None, 0.0 if constrained else None, 22
    if name == "auto":
        return rg.auto(problem, regularizer, limit=limit, batch_size=size)
    optimizer = rg.proximal(regularizer, 0.01, optax.adam)
    make = ESTIMATORS.get(name) or functools.partial(REUSES[name], optimizer=optimizer)
    first = rg.constraints.lagrangian(problem, limit, size, estimator=make) if constrained else make(problem, size)
    return first if name in REUSES else optax.chain(first, optimizer)


def distances(kind, problem, params, constrained):
    """Returns how far each coordinate is from the optimum."""
    if kind == "tabular":
        return np.abs(jnp.exp(problem.policy(params, jnp.arange(3)).log_prob(1)).mean() - (0.1 if constrained else 1))
    return np.abs((params.weights["bias"] if hasattr(problem, "init") else params) - np.array([1, 1 - 2 * constrained]))


def combinations():
    """Pairs each problem with each method. Half of the pairs have all the extras, in a checkerboard."""
    for (row, kind), (column, name) in itertools.product(
        enumerate(PROBLEMS), enumerate([*ESTIMATORS, *REUSES, "auto"])
    ):
        both = name in ("score_function", "reuse") or (name == "auto" and kind in ("sampler", "episodes"))
        for extras in (False, True) if both else [(row + column) % 2 == 0]:
            constrained = extras and (kind not in ("finite_sum", "logged") or name == "score_function")
            marks = () if extras and (kind, name) in QUICK else pytest.mark.slow
            yield pytest.param(kind, name, constrained, extras, id=f"{kind}-{name}{'-all' * extras}", marks=marks)


@pytest.mark.parametrize(("kind", "name", "constrained", "extras"), list(combinations()))
def test_a_combination_nears_the_optimum_or_is_refused_by_name(kind, name, constrained, extras, tmp_path):
    problem = PROBLEMS[kind]()
    start = problem.init(KEY) if hasattr(problem, "init") else jnp.zeros(2)
    sharded = rg.shard(problem, jax.make_mesh((jax.device_count(),), ("batch",)))
    if words := refusal(kind, name, constrained):
        with pytest.raises((ValueError, TypeError), match=words):
            rg.train(method(sharded if extras else problem, name, constrained, extras), start, KEY, 1)
        return
    early = rg.train(made := method(problem, name, constrained, extras), start, KEY, 4)
    run = rg.train(made, early, KEY, 600)
    before, after = (distances(kind, problem, params, constrained) for params in (start, run.params))
    assert np.all(after < before / 2)
    assert not constrained or run.history["multiplier"][-1] > 0
    if extras and name in (
        "score_function",
        "reuse",
    ):  # split over the devices, saved half way and resumed, it is the same run
        made = method(sharded, name, constrained, extras)
        rg.train(made, start, KEY, 2, checkpoint=tmp_path)
        resumed = rg.train(made, start, KEY, 4, checkpoint=tmp_path)
        jax.tree.map(
            lambda *pair: np.testing.assert_allclose(*pair, rtol=5e-3, atol=1e-4), resumed.params, early.params
        )
        np.testing.assert_array_equal(resumed.history["samples"], early.history["samples"])
