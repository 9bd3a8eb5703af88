"""What an accelerator does otherwise, checked on any machine."""

import cases
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import KEY

import regrew as rg
from regrew.core import devices
from regrew.core.closures import hoist
from regrew.fex import fitting

MATRIX = np.eye(4, dtype=np.float32) + 0.1
MDP = rg.mdp.Tabular(cases.TRANSITIONS, cases.REWARDS, 0.9)


def coarse_products(function, *args):
    """An accelerator keeps three digits of their factors, which no result on a CPU shows."""
    products = hoist(function, *args).trace.parameter("precision")
    assert products
    return [precision for precision in products if precision != (jax.lax.Precision.HIGHEST,) * 2]


def trained(problem, method):
    return rg.train(method, problem.init(KEY), KEY, 1).params


def cartpole():
    return rg.episodes("CartPole-v1", nn.Dense(2, precision="highest"), normalize=True)


def derivative(regularizer):
    return jax.grad(lambda x: regularizer.prox(x).sum() + regularizer.value(x))(MATRIX)


WORK = {
    "returns": lambda: rg.evaluate(problem := cartpole(), problem.init(KEY), KEY, 2),
    "two stages": lambda: trained(
        problem := cartpole(), rg.auto(rg.replay(problem, critic=nn.Dense(4, precision="highest")))
    ),
    "a critic": lambda: trained(problem := cartpole(), rg.auto(rg.with_critic(problem), rg.prox.l1(0.1))),
    "exact Q-REPS": lambda: rg.train(rg.qreps.exact(MDP, 1, 1, np.ones((3, 2, 2))), np.zeros((3, 2)), KEY, 1).params,
    "solve": lambda: rg.mdp.solve(MDP),
    "a user's program": lambda: rg.constraints.minimize(lambda x: x @ MATRIX @ x, jnp.ones(4)).x,
    "nuclear_norm": lambda: derivative(rg.prox.nuclear_norm(0.1)),
    "psd_cone": lambda: derivative(rg.prox.psd_cone()),
    "doubly_stochastic": lambda: derivative(rg.prox.doubly_stochastic()),
    "polyhedron": lambda: derivative(rg.prox.polyhedron(MATRIX, np.ones(4), axis=-1)),
    "quadratic": lambda: derivative(rg.prox.quadratic(MATRIX, axis=-1)),
}


@pytest.mark.parametrize("name", WORK)
def test_products_keep_every_digit(name):
    assert coarse_products(WORK[name]) == []


def test_products_in_a_formulas_loss_keep_every_digit(monkeypatch):
    def compiled(*args):
        raise StopIteration(coarse_products(*args))

    monkeypatch.setattr(fitting.programs, "compiled", compiled)
    with pytest.raises(StopIteration, match=r"^\[\]$"):
        rg.fex.search(rg.fex.least_squares(lambda u, _: MATRIX @ jax.vmap(u)(MATRIX) - 1), 4, KEY)


def swept_page():
    method = optax.chain(rg.page(cases.distance().problem, 64, 8, 0.3), optax.sgd(0.1))
    return jax.vmap(lambda key: rg.train(method, jnp.zeros(3), key, 10).params)(jax.random.split(KEY, 4))


def segments():
    problem = cartpole()
    return rg.train(
        optax.chain(rg.score_function(rg.segments(problem, 37), 8), optax.sgd(0.01)), problem.init(KEY), KEY, 3
    ).params


def stopped(rate, **options):
    try:
        method = optax.chain(rg.score_function(cases.distance().problem, 4), optax.sgd(rate))
        run = rg.train(method, jnp.zeros(3), KEY, 1000, **options)
    except rg.TrainingError as error:
        run = error.run
    assert 128 < run.steps < 1000
    return run.params, run.history["reward"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "run",
    [
        lambda: stopped(0.01, until=lambda m: m["samples"] > 1330),
        lambda: stopped(lambda t: jnp.where(t < 333, 0.01, jnp.nan)),
    ],
    ids=["until", "trouble"],
)
def test_a_run_ends_at_the_same_step_either_way(run, monkeypatch):
    first = run()
    monkeypatch.setattr(devices, "on_cpu", lambda: False)
    np.testing.assert_allclose(cases.flat(run()), cases.flat(first), rtol=1e-4)


ENTRIES = np.random.default_rng(0).normal(size=20_000).round(2)
EITHER_WAY = {
    "episodes": lambda: trained(problem := cartpole(), rg.score_function(problem, 100)),
    "segments": segments,
    "page in a sweep": swept_page,
    "rows": lambda: rg.draw(rg.finite_sum(jnp.subtract, ENTRIES), 0.0, KEY, 50).x,
    "simplex": lambda: rg.prox.simplex(total=100).prox(ENTRIES),
    "capped_simplex": lambda: rg.prox.capped_simplex(0.3, total=100).prox(ENTRIES),
    "top_k": lambda: rg.prox.top_k(1000).prox(ENTRIES),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", EITHER_WAY)
def test_both_ways_of_computing_agree(name, monkeypatch):
    results = []
    for on_cpu in (True, False):
        monkeypatch.setattr(devices, "on_cpu", lambda on_cpu=on_cpu: on_cpu)
        with jax.default_matmul_precision("highest" if on_cpu else "float32"):  # equal, but traced apart
            results.append(cases.flat(jax.jit(lambda: EITHER_WAY[name]())()))
    np.testing.assert_allclose(*results, rtol=1e-3, atol=1e-4)


def test_an_accelerator_hands_sequential_maps_to_the_host(monkeypatch):
    monkeypatch.setattr(devices, "on_cpu", lambda: False)
    assert hoist(rg.prox.monotone().prox, jnp.zeros((2, 3, 7))).trace.calls_host
