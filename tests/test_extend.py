"""Problems are immutable pytrees of parts, and new parts need nothing but `rg.extend`."""

import ast
import dataclasses
import pathlib
import re

import cases
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import KEY

import regrew as rg
from regrew.problems.surrogate import EXACT, Weighting

RECIPES = "\n".join(
    re.findall(r"```python\n(.*?)```", (pathlib.Path(__file__).parents[1] / "CONTRIBUTING.md").read_text("utf-8"), re.S)
)
ROWS = np.linspace(-1, 1, 10, dtype=np.float32)


def mesh():
    return jax.make_mesh((jax.device_count(),), ("batch",))


def test_the_recipes_import_nothing_else():
    modules = {node.module for node in ast.walk(ast.parse(RECIPES)) if isinstance(node, ast.ImportFrom)}
    assert modules == {"regrew"}
    assert set(re.findall(r"\bextend\.(\w+)", RECIPES)) <= set(rg.extend.__all__)
    assert set(re.findall(r"\brg\.(\w+)", RECIPES)) <= set(rg.__all__)


@pytest.mark.slow
def test_parts_from_outside_work_with_the_rest():
    exec(RECIPES, made := {"__name__": __name__})

    # J = 4σ(θ), so J − G is stationary where 4σ(1 − σ) = 0.36.
    coin, optimizer = rg.shard(made["Coin"](4.0), mesh()), rg.proximal(made["overshoot"](0.36), 0.05)
    for method in (optax.chain(made["twice"](coin, 501), optimizer), rg.reuse(coin, 1001, optimizer, minibatches=2)):
        assert jax.nn.sigmoid(rg.train(method, 0.0, KEY, 1000).params) == pytest.approx(0.9, abs=0.01)

    case = cases.four_steps()
    with_critic = rg.score_function(rg.with_critic(case.problem, critic=made["Average"](0.5)), 64)
    draws = cases.ascents(with_critic, case.params, case.params)
    assert (
        cases.standard_errors(draws, case.gradient) < 4.5 < cases.standard_errors(draws, 1.2 * np.array(case.gradient))
    )
    segments = rg.segments(case.problem, 8, critic=made["Average"](0.5))
    run = rg.train(optax.chain(rg.score_function(segments, 16), optax.adam(0.1)), case.params, KEY, 50)
    assert cases.four_steps_value(run.params.weights["theta"]) > case.value + 0.1


def test_a_problems_arrays_are_its_leaves_and_it_cannot_change():
    problem = rg.finite_sum(lambda x, row: x * row, ROWS + 2)
    doubled = jax.tree.map(lambda leaf: jnp.stack([leaf, 2 * leaf]), problem)
    means = jax.jit(jax.vmap(lambda problem: rg.evaluate(problem, 1.0, KEY, 10).mean))(doubled)
    np.testing.assert_allclose(means, [-2, -4], rtol=1e-6)
    with pytest.raises(dataclasses.FrozenInstanceError):
        problem.baseline = False


@pytest.mark.slow
def test_a_simulators_settings_are_leaves():
    problem = rg.with_critic(rg.episodes("CartPole-v1", horizon=30), decay=lambda count: 1.0)
    weightless = jax.tree.map(lambda leaf: 0.0 if leaf in (9.8, 10.0) else leaf, problem)  # gravity and the push
    mean = jax.jit(lambda problem: rg.evaluate(problem, problem.init(KEY), KEY, 16).mean)
    assert mean(problem) < mean(weightless) == 30


def test_wrappers_commute():
    problem = rg.episodes(cases.three_states())
    first, second = rg.with_critic(rg.shard(problem, mesh())), rg.shard(rg.with_critic(problem), mesh())
    assert jax.tree.structure(first) == jax.tree.structure(second)
    assert first.traits == dataclasses.replace(problem.traits, critic=True, sharded=True)


@pytest.mark.parametrize(
    "make",
    [
        lambda: (cases.gaussian(score=jnp.sin), jnp.float32(0)),
        pytest.param(lambda: (rg.shard(rg.finite_sum(jnp.multiply, ROWS**3 + 1), mesh()), 1.0), marks=pytest.mark.slow),
        pytest.param(lambda: cases.four_steps()[:2], marks=pytest.mark.slow),
    ],
)
def test_minibatches_average_to_the_batch(make):
    problem, params = make()

    @jax.jit
    def gradients():
        batch = problem.draw(params, (), KEY, problem.lanes(10))[0]
        parts = jax.lax.map(
            lambda part: rg.extend.gradient(problem, params, problem.slice(batch, part, 4), EXACT)[0], jnp.arange(4)
        )
        return rg.extend.gradient(problem, params, batch)[0], parts

    whole, parts = (jax.tree.leaves(tree)[0] for tree in gradients())
    np.testing.assert_allclose(parts.mean(0), whole, rtol=1e-4, atol=1e-6)
    assert not np.allclose(parts[0], whole)


def test_a_clip_acts_on_the_reward_less_its_charges():
    ratios, advantages = jnp.log(jnp.array([[2.0, 0.5]])), jnp.array([[[1.0, 1.0], [1.0, 1.0]]])
    gain = rg.extend.gain(ratios, advantages, None, Weighting(clip=0.2, prices=jnp.array([3.0])))
    np.testing.assert_allclose(gain @ jnp.array([1.0, -3.0]), [-2, 0.4], rtol=1e-6)  # PPO's, for an advantage of −2


def test_rescaling_before_proximal_is_refused_inside_reuse_too():
    problem, l1 = cases.distance().problem, rg.proximal(rg.prox.l1(0.5), 0.1)
    for method in (rg.reuse(problem, 8, optax.chain(optax.clip(0.1), l1)), optax.chain(rg.reuse(problem, 8, l1), l1)):
        with pytest.raises(ValueError, match="Put it inside"):
            rg.train(method, jnp.zeros(3), KEY, 1)


def test_a_partition_around_proximal_is_no_rescaling():
    problem = rg.finite_sum(lambda p, row: ((p["a"] - 1) ** 2 + (p["b"] - 1) ** 2) / 2, [0.0])
    parts = optax.partition(
        {"a": rg.proximal(rg.prox.l1(0.25), 1.0), "b": rg.proximal(rg.prox.l1(2.0), 1.0)}, {"a": "a", "b": "b"}
    )
    assert rg.train(optax.chain(rg.score_function(problem, 1), parts), {"a": 0.0, "b": 0.0}, KEY, 2).params == {
        "a": 0.75,
        "b": 0,
    }
