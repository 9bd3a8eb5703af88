import logging

import cases
import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import optax
import pandas as pd
import pytest
from cases import KEY

import regrew as rg
from regrew.storage.folder import Folder
from regrew.training.members import member_keys

matplotlib.use("agg")
PROBLEM, GRID = cases.distance().problem, {"rate": [0.05, 0.1], "strength": [0.1, 0.5, 2]}


def method(rate, strength):
    return optax.chain(rg.page(PROBLEM, 64, 8, 0.3), rg.proximal(rg.prox.l1(strength), rate))


def init(key):
    return jax.random.normal(key, (3,))


@pytest.fixture(scope="module")
def sweep():
    return rg.sweep(method, init, KEY, 40, seeds=3, grid=GRID, chunk_size=4)


def test_a_member_is_the_run_made_alone(sweep):
    init_key, run_key = member_keys(KEY, 2)
    alone, member = (
        rg.train(method(0.1, 0.5), init(init_key), run_key, 40),
        sweep.select(rate=0.1, strength=0.5, seed=2)[0],
    )
    np.testing.assert_allclose(member.params, alone.params, atol=1e-5)
    np.testing.assert_array_equal(member.history["samples"], alone.history["samples"])
    assert pd.DataFrame(sweep.table()).groupby(["rate", "strength"]).size().tolist() == [3] * 6
    assert repr(sweep) == "Sweep(18 runs of 2 rate × 3 strength × 3 seed; 0 failed)"


def test_members_split_over_devices(sweep):
    mesh = jax.make_mesh((jax.device_count(),), ("runs",))
    split = rg.sweep(method, init, KEY, 40, seeds=3, grid=GRID, mesh=mesh)
    np.testing.assert_allclose(split.runs.params, sweep.runs.params, atol=1e-5)


def test_a_member_that_fails_harms_no_other():
    def plain(rate):
        return optax.chain(rg.score_function(PROBLEM, 8), optax.sgd(rate))

    result = rg.sweep(plain, [0, 0, 0], KEY, 50, grid={"rate": [0.1, 1e30]})
    assert result.table()["status"].tolist() == ["OK", "NOT_FINITE"]
    assert np.isfinite(result.runs.params).all()


def test_another_key_or_start_compiles_nothing(caplog):
    made, key = optax.chain(rg.score_function(cases.gaussian(score=jnp.sum), 8), optax.sgd(0.0)), jax.random.key(5)
    rg.sweep(made, [1.0], KEY, 3, seeds=2)
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        other = rg.sweep(made, [2.0], key, 3, seeds=2)
    assert "XLA compilation" not in caplog.text
    np.testing.assert_array_equal(other.runs.params, [[2.0]] * 2)
    alone = rg.train(made, [2.0], member_keys(key, 1)[1], 1)
    assert other[1].history["reward"][0] == pytest.approx(alone.history["reward"][0])


def test_bad_grids_are_named():
    with pytest.raises(ValueError, match="strength"):
        rg.sweep(method, init, KEY, 1, grid={"rate": [0.1], "strength": [1, -1]})
    with pytest.raises(ValueError, match="list of numbers"):
        rg.sweep(method, init, KEY, 1, grid={"rate": [], "strength": [1]})
    with pytest.raises(MemoryError, match="GiB"):
        rg.sweep(method(0.1, 0.1), init, KEY, 10**7, seeds=10**4)


def test_plots_show_the_data(sweep):
    chosen = sweep.select(rate=0.1, strength=0.5)
    axes = rg.plot.curves({"page": chosen, "one": chosen[0]})
    np.testing.assert_allclose(axes.lines[0].get_ydata(), np.median(chosen.runs.history["reward"], 0), rtol=1e-6)
    assert (len(axes.lines), len(axes.collections)) == (2, 1)
    assert rg.plot.curves(chosen[0], x="samples").lines[0].get_xdata()[-1] == chosen[0].history["samples"][-1]
    assert len(rg.plot.curves(sweep).lines) == 6
    assert [bar.get_width() for bar in rg.plot.sparsity({"a": np.array([0.0, 1]), "b": np.zeros(2)}).patches] == [
        0.5,
        1,
    ]
    assert [line.get_ydata()[-1] for line in rg.plot.path(sweep.select(rate=0.1), "strength").lines] == [
        0,
        0,
        0,
    ]


@pytest.mark.slow
def test_an_interrupted_sweep_resumes_and_another_is_refused(sweep, tmp_path, monkeypatch):
    def run(key=KEY, steps=40, **options):
        return rg.sweep(method, init, key, steps, seeds=3, grid=GRID, checkpoint=tmp_path, **options)

    def write(self, kind, first, *args, real=Folder.write):
        real(self, kind, first, *args)
        if first:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Folder, "write", write)
        assert len(run(chunk_size=4)) == 8
    resumed = run(chunk_size=6)
    assert sorted(path.name[-2:] for path in tmp_path.glob("runs_*")) == ["00", "04", "08", "14"]
    np.testing.assert_allclose(resumed.runs.params, sweep.runs.params, atol=1e-5)
    np.testing.assert_array_equal(run().runs.history["reward"], resumed.runs.history["reward"])
    assert len(rg.plot.curves(resumed).lines) == 6
    for other, message in (({"key": jax.random.key(9)}, "its key"), ({"steps": 41}, "steps differ")):
        with pytest.raises(rg.CheckpointError, match=message):
            run(**other)
