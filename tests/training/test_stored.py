"""What an earlier release stored still opens. Each archive is what this script wrote under that release."""

import json
import pathlib
import re
import shutil
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import regrew as rg

pytestmark = pytest.mark.slow
KEY, START = jax.random.key(0), np.full(3, 0.25, np.float32)
ARCHIVES = sorted(pathlib.Path(__file__).parent.glob("stored/*.zip"))
GAUSSIAN = rg.Problem(
    lambda mean, key: mean + jax.random.normal(key, mean.shape),
    lambda mean, x: -jnp.sum((x - mean) ** 2) / 2,
    lambda mean, x: -jnp.sum((x - 1) ** 2) - jnp.sum(mean**2),
    cost=lambda mean, x: x.sum(),
)
CHANGELOG = pathlib.Path(__file__).parents[2] / "CHANGELOG.md"
ROWS = np.sin(np.arange(120, dtype=np.float32)).reshape(40, 3)


def cartpole_problem():
    return rg.episodes("CartPole-v1", nn.Dense(2, precision="highest", kernel_init=nn.initializers.zeros))


def cartpole():
    """The `auto` that stored these runs, as CHANGELOG.md gives it."""
    block = re.findall(r"```python\n(.*?)```", CHANGELOG.read_text(encoding="utf-8"), re.DOTALL)[0]
    exec(block, names := {"rg": rg, "optax": optax, "problem": cartpole_problem()})
    return names["method"], names["problem"].init(KEY)


def retraining():
    problem = rg.performative.location_scale(lambda mean, z: jnp.sum((mean - z) ** 2), ROWS, lambda mean: mean / 2)
    return rg.performative.repeated_risk_minimization(problem, batch_size=16), START


def regression(rows=ROWS, decay_steps=1000, period=7):
    problem = rg.finite_sum(lambda mean, row: jnp.sum((mean - row) ** 2), rows)
    rate = optax.piecewise_constant_schedule(0.01, {decay_steps: 0.1})
    return optax.chain(rg.svrpg(problem, 2, 1, period), optax.adam(rate)), START


RUNS = {
    "page": lambda: (optax.chain(rg.page(GAUSSIAN, 256), rg.proximal(rg.prox.l1(0.1), 0.01, optax.adam)), START),
    "limit": lambda: (rg.auto(GAUSSIAN, limit=0.5), START),
    "cartpole": cartpole,
    "retraining": retraining,
    "lagrangian": lambda: (
        optax.chain(rg.constraints.lagrangian(GAUSSIAN, 0.5, 64, estimator=rg.page), optax.adam(0.01)),
        START,
    ),
    "regression": regression,
}


def pictures():
    def step(state, action, key):
        return state, jax.random.uniform(key, (16, 16, 2)), action * 1.0, False

    return rg.Env(lambda key: (0, jax.random.uniform(key, (16, 16, 2))), step, rg.spaces.Discrete(3), 8)


POLICIES = {"box": lambda: "Pendulum-v1", "image": pictures, "lake": lambda: "FrozenLake-misc"}


def behaviour(problem, params, observations):
    policy = problem.policy(params, observations)
    return np.c_[policy.mode(), policy.log_prob(policy.mode())]


def swept(folder, scale=1):
    def method(rate):
        return optax.chain(rg.page(GAUSSIAN, 256), optax.sgd(scale * rate))

    return rg.sweep(method, START, KEY, 6, seeds=2, grid={"rate": [0.01, 0.03]}, chunk_size=2, checkpoint=folder)


def unpacked(name, folder):
    shutil.unpack_archive(pathlib.Path(__file__).parent / "stored" / f"{name}.zip", folder)
    return folder


@pytest.fixture(params=[path.stem for path in ARCHIVES])
def stored(request, tmp_path):
    return unpacked(request.param, tmp_path)


def assert_same(first, second):
    jax.tree.map(np.testing.assert_array_equal, first, second)


@pytest.mark.parametrize("name", RUNS)
def test_a_checkpoint_resumes_whole(stored, name):
    if not (stored / name).exists():
        pytest.skip("that release did not store it")
    (method, start), opened = RUNS[name](), rg.load_run(stored / name)
    assert_same(opened.params, rg.load(stored / "params" / name))
    assert_same(opened.history["reward"], np.load(stored / f"{name}.npy"))
    longer = rg.train(method, start, KEY, 8, checkpoint=stored / name)
    assert_same(longer.history["reward"][:6], opened.history["reward"])
    assert_same(longer, rg.train(method, opened, KEY, 2))
    assert_same(longer.params, rg.load(stored / name))


def test_a_changed_method_is_told_how_to_go_on(stored):
    other = optax.chain(rg.score_function(GAUSSIAN, 10), optax.sgd(0.0))
    with pytest.raises(rg.CheckpointError, match=r"different run.*rg\.train\(method, rg\.load_run\("):
        rg.train(other, START, KEY, 8, checkpoint=stored / "page")
    opened = rg.load_run(stored / "page")
    run = rg.train(other, opened, KEY, 2)
    assert_same(run.params, opened.params)
    assert (run.history["samples"][5:] - opened.history["samples"][-1]).tolist() == [0, 10, 20]


def test_a_run_of_the_earlier_auto_goes_on_under_this_one(tmp_path):
    folder, problem = unpacked("0.2.0", tmp_path) / "cartpole", cartpole_problem()
    with pytest.raises(rg.CheckpointError, match=r"rg\.train\(method, rg\.load_run\("):
        rg.train(rg.auto(problem), problem.init(KEY), KEY, 8, checkpoint=folder)
    run = rg.train(rg.auto(problem), opened := rg.load_run(folder), KEY, env_steps=500)
    assert_same(run.history["reward"][:6], opened.history["reward"])
    assert run.history["env_steps"].tolist() == list(range(256, 2049, 256))


def test_a_sweep_resumes_and_a_changed_method_is_refused(stored):
    with pytest.raises(rg.CheckpointError, match="different sweep"):
        swept(stored / "sweep", scale=2)
    assert_same(swept(stored / "sweep").runs.params, np.load(stored / "sweep.npy"))
    assert_same(rg.load(stored / "sweep", like=START), np.load(stored / "sweep.npy"))
    assert rg.load_run(stored / "sweep").steps.tolist() == [6] * 4
    shutil.rmtree(stored / "sweep/runs_0000000002")
    assert len(swept(stored / "sweep")) == 4


@pytest.mark.parametrize("name", POLICIES)
def test_a_default_policy_acts_as_it_did(name, tmp_path):
    folder = unpacked("0.2.0", tmp_path) / "policies"
    saved = np.load(folder / f"{name}.npz")
    found = behaviour(rg.episodes(POLICIES[name]()), rg.load(folder / name), saved["observations"])
    np.testing.assert_allclose(found, saved["behaviour"], rtol=1e-4, atol=1e-5)


def test_an_average_and_a_folder_with_brackets_open(tmp_path):
    folder = unpacked("0.2.0", tmp_path) / "sizes=[64, 64]"
    method, start = RUNS["page"]()
    assert_same(rg.load(folder), np.load(tmp_path / "average.npy"))
    resumed = rg.train(method, start, KEY, 8, output="average", checkpoint=folder)
    np.testing.assert_allclose(resumed.params, rg.train(method, start, KEY, 8, output="average").params, rtol=1e-4)


def test_settings_and_data_that_show_late_are_refused_after_an_upgrade(tmp_path):
    """The first two steps see three rows, the first rate and no refresh but the first."""
    folder = unpacked("format-2", tmp_path) / "regression"
    assert json.loads(next(folder.glob("*/details/*.json")).read_text())["format"] == 2
    unseen = ROWS.copy()
    unseen[17, 0] += 1
    for cause, change in {"data": {"rows": unseen}, "numbers": {"decay_steps": 2000}, "period": {"period": 9}}.items():
        with pytest.raises(rg.CheckpointError, match=cause):
            rg.train(*regression(**change), KEY, 8, checkpoint=folder)


if __name__ == "__main__":
    folder = pathlib.Path(sys.argv[1])
    for name, make in RUNS.items():
        run = rg.train(*make(), KEY, 6, checkpoint=folder / name)
        rg.save(folder / "params" / name, run.params)
        np.save(folder / name, run.history["reward"])
    np.save(folder / "sweep", swept(folder / "sweep").runs.params)
    run = rg.train(*RUNS["page"](), KEY, 6, output="average", checkpoint=folder / "sizes=[64, 64]")
    np.save(folder / "average", run.params)
    for name, env in POLICIES.items():
        problem = rg.episodes(env())
        params = rg.train(rg.auto(problem), problem.init(KEY), KEY, 10).params
        observations = rg.draw(problem, params, KEY, 3).x.observation[:, :3]
        observations = observations.reshape(9, *observations.shape[2:])
        rg.save(folder / "policies" / name, params)
        np.savez(
            folder / "policies" / name, observations=observations, behaviour=behaviour(problem, params, observations)
        )
