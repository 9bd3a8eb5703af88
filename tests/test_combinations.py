"""Every kind of problem under every estimator: each combination learns the same thing, or is refused by name."""

import itertools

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


def cost(theta, x, *_):
    return (x**2).sum()


def env():
    def step(state, action, key):
        return (state + action / 4, state + action / 4, -((state - 1) ** 2).sum(), False)

    return rg.Env(lambda key: (jnp.zeros(1),) * 2, step, rg.spaces.Box(-1, 1, (1,)), 6)


def episodes():
    import flax.linen as nn

    return rg.episodes(env(), nn.Dense(1), cost=lambda obs, action, next_obs: (action**2).sum())


PROBLEMS = {
    "sampler": lambda: rg.Problem(sample, log_prob, lambda theta, x: -((x - 1) ** 2).sum(), cost=cost),
    "host": lambda: rg.Problem(sample, log_prob, score=rg.host(lambda x: -np.abs(x - 1).sum(1)), cost=cost),
    "no_log_prob": lambda: rg.Problem(sample, None, lambda theta, x: -((x - 1) ** 2).sum(), cost=cost),
    "conditional": lambda: rg.conditional(
        ROWS, sample, log_prob, score=lambda x, row: -((x - row - 1) ** 2).sum(), samples_per_input=2, cost=cost
    ),
    "finite_sum": lambda: rg.finite_sum(lambda theta, row: ((theta - row - 1) ** 2).sum(), ROWS),
    "logged": lambda: rg.logged(log_prob, ROWS[:, None] * np.ones(2), -(ROWS**2), ROWS),
    "episodes": episodes,
    "critic": lambda: rg.with_critic(episodes()),
    "segments": lambda: rg.segments(episodes(), 4),
    "tabular": lambda: rg.episodes(rg.mdp.random(KEY, 3, 2, 0.8), cost=lambda state, action, following: action),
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


QUICK = {("host", "page"), ("segments", "score_function"), ("no_log_prob", "pathwise")}


def refusal(kind, estimator, constrained):
    """Returns the words of the error that the combination deserves, if any."""
    if constrained and kind in ("finite_sum", "logged"):
        return "cost"
    if kind == "no_log_prob" and estimator not in ("pathwise", "zeroth_order"):
        return "log_prob"
    if estimator == "pathwise" and kind in ("host", "episodes", "critic", "segments", "tabular"):
        return "cannot differentiate"
    if kind == "segments" and estimator not in ("score_function", "zeroth_order"):
        return "segments"
    return None


def trained(kind, estimator, constrained, regularized, sharded=False, steps=4, **options):
    problem, make = PROBLEMS[kind](), ESTIMATORS[estimator]
    start = problem.init(KEY) if hasattr(problem, "init") else jnp.full(2, 0.25)
    problem = rg.shard(problem, jax.make_mesh((jax.device_count(),), ("batch",))) if sharded else problem
    first = rg.constraints.lagrangian(problem, 0.1, 10, estimator=make) if constrained else make(problem, 10)
    method = optax.chain(first, rg.proximal(rg.prox.l1(0.01) if regularized else None, 0.01))
    return start, rg.train(method, start, KEY, steps, **options), method


def combinations():
    """Pairs each problem with each estimator, with all the extras and with none."""
    for kind, estimator in itertools.product(PROBLEMS, ESTIMATORS):
        for extras in (False, True):
            quick = extras and (kind, estimator) in QUICK
            constrained = extras and (kind not in ("finite_sum", "logged") or estimator == "score_function")
            name = f"{kind}-{estimator}{'-all' * extras}"
            yield pytest.param(kind, estimator, constrained, extras, id=name, marks=() if quick else pytest.mark.slow)


@pytest.mark.parametrize(("kind", "estimator", "constrained", "extras"), list(combinations()))
def test_a_combination_works_or_is_refused_by_name(kind, estimator, constrained, extras, tmp_path):
    settings = kind, estimator, constrained, extras
    if words := refusal(*settings[:3]):
        with pytest.raises((ValueError, TypeError), match=words):
            trained(*settings, sharded=extras)
        return
    start, run, _ = trained(*settings)
    moves = np.concatenate(jax.tree.leaves(jax.tree.map(lambda new, old: np.ravel(new - old), run.params, start)))
    assert run.status == rg.Status.OK
    assert 0 < np.abs(moves).max() < np.inf
    if constrained:
        assert run.history["multiplier"][-1] > 0
    if extras:  # split over the devices, saved half way and resumed, it is the same run
        _, _, method = trained(*settings, sharded=True, steps=2, checkpoint=tmp_path)
        resumed = rg.train(method, start, KEY, 4, checkpoint=tmp_path)
        jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, rtol=5e-3, atol=1e-4), resumed.params, run.params)
        np.testing.assert_array_equal(resumed.history["samples"], run.history["samples"])
