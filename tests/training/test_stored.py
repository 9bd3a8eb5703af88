"""What an earlier release stored still opens. Each archive is what this script wrote under that release."""

import pathlib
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
ROWS = np.sin(np.arange(120, dtype=np.float32)).reshape(40, 3)


def cartpole():
    problem = rg.episodes("CartPole-v1", nn.Dense(2, precision="highest", kernel_init=nn.initializers.zeros))
    return rg.auto(problem), problem.init(KEY)


def retraining():
    problem = rg.performative.location_scale(lambda mean, z: jnp.sum((mean - z) ** 2), ROWS, lambda mean: mean / 2)
    return rg.performative.repeated_risk_minimization(problem, batch_size=16), START


RUNS = {
    "page": lambda: (optax.chain(rg.page(GAUSSIAN, 256), rg.proximal(rg.prox.l1(0.1), 0.01, optax.adam)), START),
    "limit": lambda: (rg.auto(GAUSSIAN, limit=0.5), START),
    "cartpole": cartpole,
    "retraining": retraining,
}


def swept(folder, scale=1):
    def method(rate):
        return optax.chain(rg.page(GAUSSIAN, 256), optax.sgd(scale * rate))

    return rg.sweep(method, START, KEY, 6, seeds=2, grid={"rate": [0.01, 0.03]}, chunk_size=2, checkpoint=folder)


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.stem)
def stored(request, tmp_path):
    shutil.unpack_archive(request.param, tmp_path)
    return tmp_path


@pytest.mark.parametrize("name", RUNS)
def test_a_checkpoint_resumes_whole(stored, name):
    method, start = RUNS[name]()
    opened = rg.train(method, start, KEY, 6, checkpoint=stored / name)
    jax.tree.map(np.testing.assert_array_equal, opened.params, rg.load(stored / "params" / name))
    longer = rg.train(method, start, KEY, 8, checkpoint=stored / name)
    np.testing.assert_array_equal(longer.history["reward"][:6], np.load(stored / f"{name}.npy"))
    assert longer.steps == 8


def test_a_sweep_resumes_and_a_changed_method_is_refused(stored):
    with pytest.raises(rg.CheckpointError, match="different sweep"):
        swept(stored / "sweep", scale=2)
    np.testing.assert_array_equal(swept(stored / "sweep").runs.params, np.load(stored / "sweep.npy"))
    shutil.rmtree(stored / "sweep/runs_0000000002")
    assert len(swept(stored / "sweep")) == 4


if __name__ == "__main__":
    folder = pathlib.Path(sys.argv[1])
    for name, make in RUNS.items():
        run = rg.train(*make(), KEY, 6, checkpoint=folder / name)
        rg.save(folder / "params" / name, run.params)
        np.save(folder / name, run.history["reward"])
    np.save(folder / "sweep", swept(folder / "sweep").runs.params)
