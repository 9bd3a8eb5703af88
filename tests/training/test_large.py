"""Large models: donated state, batches in parts, and sharded parameters."""

import contextlib
import os
import signal

import cases
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import KEY
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import regrew as rg
from regrew.core import devices
from regrew.training import checkpoint, loop

slow = pytest.mark.slow
ROWS = np.random.default_rng(0).normal(size=(64, 8)).astype(np.float32)
WALK = optax.stateless(lambda updates, params: jnp.ones_like(params))


def assert_close(first, second):
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, rtol=2e-4, atol=1e-5), first, second)


@pytest.fixture
def donating(monkeypatch):
    monkeypatch.setattr(loop, "LARGE_BYTES", 0)


def test_the_callers_arrays_survive(donating):
    method, start = optax.chain(rg.score_function(cases.distance().problem, 4), optax.adam(0.1)), jnp.zeros(3)
    half = rg.train(method, start, KEY, 10)
    both = [rg.train(method, half, KEY, 10) for _ in range(2)]
    jax.tree.map(np.testing.assert_array_equal, *both, rg.train(method, start, KEY, 20))
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves((start, half.params, half.state)))


@pytest.mark.parametrize("saving", [False, pytest.param(True, marks=slow)])
def test_trouble_still_leaves_the_last_good_step(donating, saving, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "SECONDS", 0)
    method = optax.chain(rg.score_function(cases.gaussian(lambda theta, x: jnp.sqrt(40.5 - theta)), 4), WALK)
    with pytest.raises(rg.TrainingError, match="step 42") as caught:
        rg.train(method, 0.0, KEY, 100, checkpoint=tmp_path if saving else None)
    run = caught.value.run
    assert (run.params, run.steps, len(run.history["reward"]), run.history["samples"][-1]) == (41, 41, 41, 164)


def test_ctrl_c_during_a_call_loses_nothing(donating, request):
    ignored_in_the_background = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, ignored_in_the_background))
    problem = cases.gaussian(score=rg.host(lambda x: os.kill(os.getpid(), signal.SIGINT) or x))
    run = rg.train(optax.chain(rg.score_function(problem, 4), WALK), 0.0, KEY, 100)
    assert (run.status, run.params, run.steps) == (rg.Status.INTERRUPTED, 1, 1)


@slow
@pytest.mark.parametrize("limit", [None, 1.0])
def test_autos_state_can_be_donated(limit):
    method = rg.auto(cases.gaussian(score=jnp.sum, cost=lambda theta, x: x.sum()), limit=limit)
    step = jax.jit(lambda *args: rg.step(method, *args)[:2], donate_argnums=(0, 1))
    params, state = jnp.zeros(3), method.init(jnp.zeros(3))
    for number in range(2):
        params, state = step(params, state, jax.random.fold_in(KEY, number))
    assert_close(params, rg.train(method, jnp.zeros(3), KEY, 2).params)


def wide(theta, row):
    return jnp.sort(jnp.tanh(jnp.outer(jnp.linspace(0, 1, 512), row * theta)) @ ROWS[:8], axis=0)[100].sum()


WIDE = {
    "finite sum": lambda: rg.finite_sum(wide, ROWS),
    "logged": lambda: rg.logged(wide, ROWS, ROWS[:, 0] / 9, ROWS[:, 1], self_normalize=True),
    "sampler": lambda: cases.gaussian(wide),
}


@pytest.mark.parametrize("name", ["finite sum", *(pytest.param(name, marks=slow) for name in list(WIDE)[1:])])
def test_a_batch_that_does_not_fit_is_summed_in_parts(name, monkeypatch):
    def gradient_and_memory():
        estimator = rg.score_function(WIDE[name](), 61)
        compiled = jax.jit(lambda x: estimator.update(None, estimator.init(x), x, key=KEY)[0]).lower(ROWS[0]).compile()
        return compiled(ROWS[0]), compiled.memory_analysis().temp_size_in_bytes

    whole, needed = gradient_and_memory()
    monkeypatch.setattr(devices, "available_memory", lambda: needed // 2)
    in_parts, used = gradient_and_memory()
    assert_close(in_parts, whole)
    assert used < needed / 4


def network(params, row):
    return jnp.sum(jnp.tanh(row @ params["in"]) @ params["out"] - row) ** 2


@pytest.mark.skipif(jax.device_count() < 4, reason="needs simulated devices")
@pytest.mark.parametrize(
    ("kind", "as_context", "split"),
    [
        (AxisType.Explicit, False, True),
        pytest.param(AxisType.Explicit, True, True, marks=slow),
        pytest.param(AxisType.Explicit, True, False, marks=slow),
        pytest.param(AxisType.Explicit, False, False, marks=slow),
        pytest.param(AxisType.Auto, False, False, marks=slow),
        pytest.param(AxisType.Auto, True, True, marks=slow),
    ],
)
def test_sharded_parameters_stay_so(kind, as_context, split, tmp_path, donating):
    mesh, specs = jax.make_mesh((4,), ("model",), (kind,)), {"in": P(None, "model"), "out": P("model")}
    start = {"in": ROWS[:8] / 4, "out": ROWS[8:16] / 4}
    problem = rg.finite_sum(network, ROWS)

    def method(problem):
        return optax.chain(rg.score_function(problem, 10), rg.proximal(rg.prox.l1(0.1), 0.01, optax.adam))

    def assert_sharded(params, state):
        for tree in (params, optax.tree.get(state, "mu"), optax.tree.get(state, "nu")):
            assert all(tree[name].sharding.is_equivalent_to(placed[name].sharding, 2) for name in specs)

    alone = rg.train(method(problem), start, KEY, 4)
    with jax.set_mesh(mesh) if as_context else contextlib.nullcontext():
        placed = {name: jax.device_put(start[name], NamedSharding(mesh, spec)) for name, spec in specs.items()}
        made = method(rg.shard(problem, mesh) if split else problem)
        assert_sharded(*rg.step(made, placed, made.init(placed), KEY)[:2])
        rg.train(made, placed, KEY, 2, checkpoint=tmp_path)
        run = rg.train(made, placed, KEY, 4, checkpoint=tmp_path)
        assert_sharded(run.params, run.state)
        assert_sharded(rg.load(tmp_path, like=placed), run.state)
        assert_close(jax.jit(lambda params: rg.train(made, params, KEY, 4).params)(placed), alone.params)
    assert_close(run.params, alone.params)
    assert_close(rg.load(tmp_path), alone.params)


@slow
@pytest.mark.parametrize("setting", [lambda: jax.debug_nans(True), lambda: jax.numpy_rank_promotion("raise")])
def test_jaxs_debugging_settings_change_nothing(setting):
    problem = rg.episodes("CartPole-v1", cost=lambda obs, action, after: obs[0])

    def run():
        monitor = lambda params, key: {"test": rg.evaluate(problem, params, key, 2).mean}  # noqa: E731
        return rg.train(rg.auto(problem, limit=0.0), problem.init(KEY), KEY, 2, monitor=monitor, every=2)

    expected = run()
    with setting():
        assert_close(run().history, expected.history)
