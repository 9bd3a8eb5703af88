"""An accelerator keeps three digits of a product's factors unless told otherwise, which no result on a CPU shows."""

import cases
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import KEY

import regrew as rg
from regrew.core.control import equations
from regrew.fex import fitting, refinement

MATRIX = np.eye(4, dtype=np.float32) + 0.1
MDP = rg.mdp.Tabular(cases.TRANSITIONS, cases.REWARDS, 0.9)


def coarse_products(jaxpr):
    products = [equation for equation in equations(jaxpr) if equation.primitive.name == "dot_general"]
    assert products
    return [equation for equation in products if equation.params["precision"] != (jax.lax.Precision.HIGHEST,) * 2]


def trained(problem, method):
    return rg.train(method, problem.init(KEY), KEY, 1).params


def cartpole():
    import flax.linen as nn

    return rg.episodes("CartPole-v1", nn.Dense(2, precision="highest"), normalize=True)


def derivative(regularizer):
    return jax.grad(lambda x: regularizer.prox(x).sum() + regularizer.value(x))(MATRIX)


WORK = {
    "returns": lambda: rg.evaluate(problem := cartpole(), problem.init(KEY), KEY, 2),
    "segments": lambda: trained(problem := cartpole(), rg.auto(problem)),
    "a critic": lambda: trained(problem := cartpole(), rg.auto(problem, rg.prox.l1(0.1))),
    "exact Q-REPS": lambda: rg.train(rg.qreps.exact(MDP, 1, 1, np.ones((3, 2, 2))), np.zeros((3, 2)), KEY, 1).params,
    "solve": lambda: rg.mdp.solve(MDP),
    "a user's program": lambda: rg.constraints.minimize(lambda x: x @ MATRIX @ x, jnp.ones(4)).x,
    "pruning": lambda: refinement._l1_path(jnp.ones(4), jnp.ones(4, bool), MATRIX),
    "nuclear_norm": lambda: derivative(rg.prox.nuclear_norm(0.1)),
    "psd_cone": lambda: derivative(rg.prox.psd_cone()),
    "doubly_stochastic": lambda: derivative(rg.prox.doubly_stochastic()),
    "polyhedron": lambda: derivative(rg.prox.polyhedron(MATRIX, np.ones(4), axis=-1)),
    "quadratic": lambda: derivative(rg.prox.quadratic(MATRIX, axis=-1)),
}


@pytest.mark.parametrize("name", WORK)
def test_products_keep_every_digit(name):
    assert coarse_products(jax.make_jaxpr(WORK[name])().jaxpr) == []


def test_products_in_a_formulas_loss_keep_every_digit(monkeypatch):
    def build(pure, *_):
        raise StopIteration(coarse_products(pure.jaxpr))

    monkeypatch.setattr(fitting.programs, "build", build)
    with pytest.raises(StopIteration, match=r"^\[\]$"):
        rg.fex.search(rg.fex.least_squares(lambda u, _: MATRIX @ jax.vmap(u)(MATRIX) - 1), 4, KEY)
