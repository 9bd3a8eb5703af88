"""Where saves go, who may write there, and what comes back."""

import os
import pathlib
import signal
import socket
import subprocess
import sys
from typing import NamedTuple

import cases
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import KEY
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import regrew as rg

START = np.zeros(3, np.float32)
METHOD = optax.chain(rg.score_function(cases.distance().problem, 4), optax.adam(0.1))


def assert_same(first, second):
    jax.tree.map(np.testing.assert_array_equal, first, second)


def saves_and_resumes(folder):
    rg.save(f"{folder}/policy", {"a": START})
    assert_same(rg.load(f"{folder}/policy"), {"a": START})
    for steps in (1, 2, 3):
        run = rg.train(METHOD, START, KEY, steps, checkpoint=f"{folder}/run")
    assert_same(run, rg.train(METHOD, START, KEY, 3))
    assert_same(rg.load(f"{folder}/run"), run.params)


@pytest.mark.parametrize("name", ["hidden=[64, 64]", pytest.param("é 100% #1?*", marks=pytest.mark.slow)])
def test_any_name(tmp_path, name):
    saves_and_resumes(tmp_path / name)
    rg.save(tmp_path / "plain", START)
    assert_same(rg.load((tmp_path / "plain").rename(tmp_path / name / "moved")), START)


def test_the_folder_is_the_one_that_was_meant(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path)
    rg.save("~/policy", START)
    rg.train(METHOD, START, KEY, 2, checkpoint="run", callback=lambda *_: os.chdir(tmp_path / "elsewhere"))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["elsewhere", "policy", "run"]
    assert rg.load_run(tmp_path / "run").steps == 2


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """A mock of gs://, kept in a local folder. Nothing can reach the network."""
    pytest.importorskip("orbax.checkpoint", "0.12", "an older orbax reaches a bucket by other functions than these")
    from etils.epath import backend, gpath
    from orbax.checkpoint._src.path import gcs_utils

    def local(path):
        return path.replace("gs://", f"{tmp_path}/") if isinstance(path, str) else path

    class Backend:
        def __getattr__(self, name):
            return lambda *args, **keywords: getattr(backend.os_backend, name)(*map(local, args), **keywords)

    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("a connection was tried"))
    monkeypatch.setitem(gpath._PREFIX_TO_BACKEND, "gs", Backend())
    monkeypatch.setattr(gcs_utils, "is_hierarchical_namespace_enabled", lambda path: False)
    monkeypatch.setattr(gcs_utils, "is_zonal_bucket", lambda name: False)
    monkeypatch.setattr(gcs_utils, "get_kvstore_for_gcs", lambda path: {"driver": "file", "path": local(str(path))})
    monkeypatch.chdir(tmp_path)
    return "gs://bucket"


@pytest.mark.slow
def test_a_remote_path_goes_to_orbax(bucket, tmp_path):
    saves_and_resumes(bucket)
    assert [path.name for path in tmp_path.iterdir()] == ["bucket"]
    assert sorted(path.name[-1] for path in (tmp_path / "bucket/run").iterdir()) == ["2", "3"]


@pytest.mark.parametrize("remote", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_second_run_is_refused_while_the_first_writes(request, tmp_path, remote):
    folder = request.getfixturevalue("bucket") if remote else tmp_path

    def start_another(*_):
        with pytest.raises(rg.CheckpointError, match="another job"):
            rg.train(METHOD, START + 1, KEY, 1, checkpoint=folder)

    run = rg.train(METHOD, START, KEY, 1, checkpoint=folder, callback=start_another)
    assert_same(rg.load(folder), run.params)


@pytest.mark.slow
def test_in_a_bucket_a_restart_takes_over(bucket):
    with pytest.raises(rg.TrainingError, match="taken over"):
        rg.train(
            METHOD,
            START,
            KEY,
            1,
            checkpoint=bucket,
            callback=lambda *_: rg.train(METHOD, START, KEY, 3, checkpoint=bucket),
        )
    assert rg.load_run(bucket).steps == 3


WORKER = """
import sys, test_folders as t
t.rg.training.checkpoint.SECONDS = 1e9
announce = lambda step, _: step == 9 and print(flush=True)
t.rg.train(t.METHOD, t.START, t.KEY, 10**7, checkpoint=sys.argv[1], callback=announce)
"""


@pytest.mark.slow
def test_sigterm_saves_and_then_ends_the_process(tmp_path):
    here = pathlib.Path(__file__).parent
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (here, here.parent)))}
    with subprocess.Popen([sys.executable, "-c", WORKER, tmp_path], env=environment, stdout=subprocess.PIPE) as worker:
        worker.stdout.readline()
        worker.terminate()
    assert worker.returncode == -signal.SIGTERM
    saved = rg.load_run(tmp_path)
    assert saved.steps >= 9
    assert_same(saved.params, rg.train(METHOD, START, KEY, saved.steps).params)


def test_arrays_are_matched_by_name(tmp_path):
    layers = {number: jnp.full(2, float(number)) for number in range(12)}
    rg.save(tmp_path, {"log_std": START, "mean": START + 1, "layers": layers})
    as_text = {str(number): layer for number, layer in layers.items()}
    loaded = rg.load(tmp_path, like={"log_std": START, "mean": START, "layers": optax.tree.zeros_like(as_text)})
    assert_same(loaded["layers"], as_text)
    with pytest.raises(rg.CheckpointError, match=r"only the save has \['log_std'\], and only yours has \['std'\]"):
        rg.load(tmp_path, like={"mean": START, "std": START, "layers": layers})


LEAVES = st.sampled_from([jnp.ones((0, 2)), jnp.array([True, False]), jnp.float16(0.5), np.int64(2**40), KEY, None])
TREES = st.recursive(
    LEAVES,
    lambda trees: (
        st.tuples(trees, trees) | st.lists(trees, max_size=2) | st.dictionaries(st.text("a/0", max_size=2), trees)
    ),
    max_leaves=5,
)


@pytest.mark.slow
@settings(max_examples=25)
@given(TREES)
def test_any_tree_comes_back_whole(tmp_path_factory, tree):
    rg.save(folder := tmp_path_factory.mktemp("tree"), tree)
    assert jax.tree.all(
        jax.tree.map(lambda new, old: new.dtype == old.dtype and (new == old).all(), rg.load(folder), tree)
    )


class Masked(nnx.Module):
    def __init__(self, allowed):
        self.layers = nnx.List([nnx.Linear(3, 3, rngs=nnx.Rngs(number)) for number in range(12)])
        self.allowed = nnx.Variable(jnp.array(allowed))

    def __call__(self, x):
        for layer in self.layers:
            x = layer(x)
        return jnp.where(self.allowed[...], x, -9)


def test_an_nnx_policy_is_saved_with_its_mask_and_read_by_name(tmp_path):
    def problem(allowed):
        env = rg.Env(lambda key: (0, START), lambda *_: (0, START, 0.0, True), rg.spaces.Discrete(3), 1)
        return rg.episodes(env, Masked(allowed))

    saved, other = problem([True, False, True]), problem([True] * 3)
    rg.save(tmp_path, params := saved.init(KEY))
    with_text_keys = rg.PolicyParams(**flax.serialization.to_state_dict(rg.load(tmp_path)))
    assert_same(other.policy(with_text_keys, START + 1).logits, saved.policy(params, START + 1).logits)


def test_a_policy_of_a_later_design_is_refused(tmp_path):
    problem = rg.episodes(cases.three_states())
    rg.save(tmp_path, problem.init(KEY)._replace(statistics={"design 9 1": None}))
    with pytest.raises(ValueError, match="upgrade regrew"):
        problem.policy(rg.load(tmp_path), 0)
    with pytest.raises(rg.CheckpointError, match="network=9"):
        rg.load(tmp_path, like=problem.init(KEY))


def test_a_checkpoint_holds_the_parameters_once(tmp_path):
    params = jax.random.normal(KEY, (250_000,))
    rg.train(optax.identity(), params, KEY, 1, checkpoint=tmp_path)
    assert 0.8e6 < sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()) < 1.1e6


class Pair(NamedTuple):
    mean: jax.Array
    unused: jax.Array


def test_a_loaded_run_goes_on_to_the_same_bits(tmp_path):
    plain = cases.gaussian(score=jnp.sum)
    problem = rg.Problem(
        lambda p, key: plain.sample(p.mean, key), lambda p, x: plain.log_prob(p.mean, x), score=jnp.sum
    )
    method, start = optax.chain(rg.score_function(problem, 4), rg.fista(None, 0.1)), Pair(START, START + 1)
    rg.train(method, start, KEY, 3, output="average", checkpoint=tmp_path)
    assert sorted(rg.load_run(tmp_path).params) == ["mean", "unused"]
    continued = rg.train(method, rg.load_run(tmp_path, like=start), KEY, 2, output="average")
    assert_same(continued, rg.train(method, start, KEY, 5, output="average"))
    assert_same(
        flax.serialization.from_bytes(continued.state, flax.serialization.to_bytes(continued.state)), continued.state
    )


@pytest.mark.slow
def test_a_sweeps_folder_gives_its_members(tmp_path):
    sweep = rg.sweep(METHOD, START, KEY, 2, seeds=4, chunk_size=2, checkpoint=tmp_path)
    assert_same(rg.load(tmp_path), sweep.runs.params)
    assert_same(rg.load_run(tmp_path).history, sweep.runs.history)
    with pytest.raises(rg.CheckpointError, match="holds a sweep"):
        rg.train(METHOD, START, KEY, 2, checkpoint=tmp_path)
