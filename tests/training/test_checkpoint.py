import errno
import json
import os
import pathlib
import subprocess
import sys
import time

import cases
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import KEY

import regrew as rg
from regrew.storage.folder import RUN, Folder

PROBLEM, START = cases.distance().problem, np.zeros(3, np.float32)


def method(rate=0.05, problem=PROBLEM):
    schedule = optax.cosine_decay_schedule(rate, 10**6)
    return optax.chain(rg.page(problem, 32, 4, 0.3), rg.proximal(rg.prox.l1(0.5), schedule, optax.adam))


METHOD = method()


def assert_same(first, second):
    jax.tree.map(np.testing.assert_array_equal, first, second)


def saves(folder):
    return [pathlib.Path(path) for path in Folder(folder).saves(RUN).values()]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_steps_are_the_total_and_may_grow(tmp_path):
    rg.train(METHOD, START, KEY, 10, checkpoint=tmp_path)
    new = []
    resumed = rg.train(METHOD, START, KEY, 20, checkpoint=str(tmp_path), callback=lambda step, _: new.append(step))
    assert new == list(range(11, 21))
    assert_same(resumed, rg.train(METHOD, START, KEY, 20))
    assert_same(resumed, rg.train(METHOD, START, KEY, 20, checkpoint=tmp_path))
    assert_same(rg.load(tmp_path), resumed.params)
    with pytest.raises(rg.CheckpointError, match="holds 20 steps"):
        rg.train(METHOD, START, KEY, 15, checkpoint=tmp_path)


def test_a_stopped_run_stays_stopped(tmp_path):
    def until(metrics):
        return metrics["samples"] > 100

    first = rg.train(METHOD, START, KEY, 1000, until=until, checkpoint=tmp_path)
    assert_same(rg.train(METHOD, START, KEY, 2000, until=until, checkpoint=tmp_path), first)


def test_another_run_is_refused_and_nothing_is_touched(tmp_path):
    rg.train(METHOD, START, KEY, 5, checkpoint=tmp_path)
    before = contents(tmp_path)
    other_problem = cases.gaussian(score=lambda x: -jnp.sum((x - np.ones(3, np.float32)) ** 2) / 2)
    for cause, arguments in [
        ("key", (METHOD, START, jax.random.key(1))),
        ("start", (METHOD, START + 1, KEY)),
        ("method", (method(0.04), START, KEY)),
        ("method", (method(problem=other_problem), START, KEY)),
    ]:
        with pytest.raises(rg.CheckpointError, match=f"different run: its {cause}"):
            rg.train(*arguments, 10, checkpoint=tmp_path)
    assert contents(tmp_path) == before


def test_after_an_upgrade_the_first_steps_tell_runs_apart(tmp_path):
    rg.train(METHOD, START, KEY, 5, checkpoint=tmp_path)
    (path,) = tmp_path.glob("*/details/regrew.json")
    details = json.loads(path.read_text())
    details["method"] |= {"environment": [], "program": "another release's"}
    path.write_text(json.dumps(details))
    shifted = cases.gaussian(score=lambda x: PROBLEM.score(x) + 1)  # the same moves, and other rewards
    for other in (method(0.04), method(problem=shifted)):
        with pytest.raises(rg.CheckpointError, match="different run"):
            rg.train(other, START, KEY, 10, checkpoint=tmp_path)
    assert_same(rg.train(METHOD, START, KEY, 10, checkpoint=tmp_path), rg.train(METHOD, START, KEY, 10))


@pytest.mark.slow
def test_a_run_resumes_once_its_python_score_is_mended(tmp_path):
    def run(score):
        return rg.train(method(problem=cases.gaussian(score=rg.host(score))), START, KEY, 9, checkpoint=tmp_path)

    budget = iter(range(4))
    with pytest.raises(rg.TrainingError, match="step 5"):
        run(lambda x: x.sum(1) + 0 * next(budget))
    calls = []
    assert run(lambda x: calls.append(1) or x.sum(1)).steps == 9
    assert len(calls) == 5


@pytest.mark.slow
@pytest.mark.parametrize("damage", ["manifest", "arrays", "format"])
def test_damage_is_named_and_the_save_before_still_resumes(tmp_path, damage):
    for steps in (5, 10):
        rg.train(METHOD, START, KEY, steps, checkpoint=tmp_path)
    latest = saves(tmp_path)[-1]
    if damage == "arrays":
        for path, data in contents(latest / "arrays").items():
            path.write_bytes(data[: len(data) // 2])
    else:
        (latest / "details/regrew.json").write_text("{" if damage == "manifest" else '{"format": 99}')
    with pytest.raises(rg.CheckpointError, match=r"(damaged|format 99).*step_0000000005"):
        rg.train(METHOD, START, KEY, 20, checkpoint=tmp_path)
    latest.rename(tmp_path / "aside")
    assert_same(rg.train(METHOD, START, KEY, 20, checkpoint=tmp_path), rg.train(METHOD, START, KEY, 20))


def test_a_full_disk_keeps_the_earlier_save_and_the_run(tmp_path, monkeypatch):
    rg.train(METHOD, START, KEY, 5, checkpoint=tmp_path)
    before = contents(tmp_path)

    def full(*args, **keywords):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "rename", full)
    with pytest.raises(rg.TrainingError, match="No space left") as caught:
        rg.train(METHOD, START, KEY, 10, checkpoint=tmp_path)
    assert caught.value.run.steps == 10
    assert before.items() <= contents(tmp_path).items()
    assert rg.load_run(tmp_path).steps == 5


WORKER = """
import sys, test_checkpoint as t
from regrew.training import checkpoint
checkpoint.SECONDS, checkpoint._SHARE = 0, 1
t.rg.train(t.METHOD, t.START, t.KEY, 10**7, checkpoint=sys.argv[1])
"""


@pytest.mark.slow
def test_kill_nine_during_saves(tmp_path):
    """The worker saves without a pause, so each kill lands in or next to a save."""
    here = pathlib.Path(__file__).parent
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (here, here.parent)))}
    for delay in np.random.default_rng(0).uniform(0, 0.3, 4):
        known = saves(tmp_path)
        with subprocess.Popen([sys.executable, "-c", WORKER, tmp_path], env=environment) as worker:
            while saves(tmp_path) == known:
                assert worker.poll() is None
                time.sleep(0.01)
            time.sleep(delay)
            worker.kill()
    steps = int(saves(tmp_path)[-1].name[5:]) + 10
    assert_same(rg.train(METHOD, START, KEY, steps, checkpoint=tmp_path), rg.train(METHOD, START, KEY, steps))
    assert len(list(tmp_path.glob("step_*"))) <= 2


def test_a_saved_policy_is_whole(tmp_path):
    weights = {
        "layers": {0: jnp.ones(2, jnp.bfloat16), 10: jnp.zeros((0, 3))},
        "list": [jnp.float32(2), (jnp.arange(3),)],
    }
    params = rg.PolicyParams(weights, None, {"observations": {"mean": jnp.full(3, jnp.inf)}})
    rg.save(tmp_path / "policy", params)
    loaded = rg.load(tmp_path / "policy")
    assert jax.tree.map(jnp.result_type, loaded) == jax.tree.map(jnp.result_type, params)
    assert_same(loaded, params)
    with pytest.raises(rg.CheckpointError, match="exists already"):
        rg.save(tmp_path / "policy", params)


def test_any_pytree_loads_given_its_form(tmp_path):
    state = optax.adam(0.1).init(jnp.ones(2))
    rg.save(tmp_path, state)
    assert_same(rg.load(tmp_path, like=state), state)
    with pytest.raises(rg.CheckpointError, match="pass like="):
        rg.load(tmp_path)
    with pytest.raises(rg.CheckpointError, match="other shapes"):
        rg.load(tmp_path, like=optax.adam(0.1).init(jnp.ones(3)))
