"""What a search finds, against known optima. Compiling one takes seconds, so most tests share a program."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import KEY
from scipy import optimize, stats

import regrew as rg

pytestmark = pytest.mark.slow
TARGET = np.array([1.2, 0.6, -0.3, 2.0])
ROTATION = stats.ortho_group.rvs(4, random_state=0)


def sphere(x):
    return -((x - TARGET) ** 2).sum(-1)


@functools.cache
def searcher():
    scores = []

    @jax.jit
    def run(start, low, high, key):
        problem = rg.black_box(rg.host(lambda batch: scores[-1](batch)), start, low=low, high=high)
        run = rg.train(rg.auto(problem), problem.init(key), key, 1000)
        return problem.point(run.params), run.history, run.status

    return scores, run


def search(score, start=0.0, low=-5.0, high=5.0, key=KEY, ends=rg.Status.OK):
    """Returns the reported point, the history, and the 2,000 points that were scored."""
    (scores, run), seen = searcher(), []
    scores.append(lambda batch: seen.append(batch.astype(float)) or score(seen[-1]))
    point, history, status = jax.device_get(run(*(np.full(4, x, np.float32) for x in (start, low, high)), key))
    assert status == ends
    return point.astype(float), history, np.concatenate(seen)


@pytest.mark.parametrize(
    ("score", "most"),
    [
        (sphere, 80),
        (lambda x: -(((x - TARGET) @ ROTATION * np.logspace(0, 2, 4)) ** 2).sum(-1), 250),
        (lambda x: -optimize.rosen(x.T), 450),
    ],
    ids=["sphere", "ellipsoid", "rosenbrock"],
)
def test_few_evaluations_reach_the_optimum_and_the_best_point_is_reported(score, most):
    point, history, seen = search(score)
    assert score(seen[:most]).max() > -1e-4
    np.testing.assert_array_equal(point, seen[score(seen).argmax()])
    assert history["samples"][-1] == len(seen) and not history["noisy"].any()
    np.testing.assert_allclose(history["best"], np.maximum.accumulate(score(seen))[1::2], rtol=1e-6)


def test_bounds_hold_for_every_point_scored():
    point, _, seen = search(sphere, start=0.5, low=0.0, high=1.0)
    assert seen.min() >= 0 and seen.max() <= 1
    np.testing.assert_allclose(point, TARGET.clip(0, 1), atol=1e-4)


@pytest.mark.parametrize(("scale", "offset"), [(1e-15, 0), (1e20, 0), (1, 1e6)])
def test_units_and_a_constant_do_not_matter(scale, offset):
    units = np.array([1e-9, 1, 1e4, 1e12])
    point, _, _ = search(lambda x: scale * sphere(x / units) + offset, start=-units, low=-np.inf, high=np.inf)
    np.testing.assert_allclose(point / units, TARGET, atol=1e-3)


@pytest.mark.parametrize("failure", [np.nan, np.inf])
def test_a_failed_evaluation_ranks_last(failure):
    point, history, seen = search(lambda x: np.where(x[:, 0] > 1, failure, sphere(x)), start=1.5)
    np.testing.assert_allclose(point, [1, *TARGET[1:]], atol=0.01)
    assert history["failed"].mean() == pytest.approx(np.mean(seen[:, 0] > 1))


def test_a_search_finds_its_way_back_when_nearly_everything_fails():
    """The score is finite only within a hundredth of the first spread of the start."""
    problem = rg.black_box(lambda x: jnp.where((abs(x) < 0.01).all(), -((x - 0.005) ** 2).sum(), jnp.nan), [0.0] * 3)
    run = rg.train(rg.auto(problem), problem.init(KEY), KEY, 200)
    np.testing.assert_allclose(problem.point(run.params), 0.005, atol=1e-4)


def test_a_score_that_always_fails_ends_the_run():
    assert len(search(lambda x: np.nan * x[:, 0], ends=rg.Status.NOT_FINITE)[2]) == 1000


def test_a_noisy_score_is_maximized_in_the_mean():
    """Rare jackpots move the mean's optimum to TARGET + 1, and leave the median's at TARGET."""
    random = np.random.default_rng(0)

    def score(x):
        jackpots = (random.random(len(x)) < 0.2) * 5 * (sphere(x - 2) + 30)
        return sphere(x) + jackpots + random.normal(0, 1, len(x))

    found = [search(score, key=key) for key in jax.random.split(KEY, 3)]
    assert all(history["noisy"][-1] for _, history, _ in found)
    assert np.mean([point - TARGET for point, _, _ in found]) == pytest.approx(1, abs=0.35)


def test_a_restart_leaves_a_local_optimum():
    point, history, seen = search(lambda x: np.maximum(sphere(x), -10 - ((x + 4) ** 2).sum(-1)), start=-4.0)
    np.testing.assert_allclose(point, TARGET, atol=1e-3)
    assert history["restarts"][-1] > 0 and (seen[0] == -4).all()


def test_integers_choices_a_regularizer_and_a_limit_together():
    """With l1(0.5) and x₀ + x₁ ≤ 0.9, the multiplier is 0.2, and x is the target less 0.35, or 0."""
    seen, target = [], np.array([1.0, 0.6, 0.1])

    def score(batch):
        seen.append(batch)
        bonus = np.array([0, 0.5, 1, 0.2])[batch["kind"] - 1]
        return bonus - ((batch["x"] - target) ** 2).sum(-1) - (batch["count"] - 6.8) ** 2 / 4

    problem = rg.black_box(
        rg.host(score),
        {"x": [0.0, 0.0, 1.0], "count": 2, "kind": rg.spaces.Discrete(4, start=1)},
        low={"count": 0},
        high={"count": 20},
        integer={"count": True},
        cost=lambda point: point["x"][:2].sum(),
    )
    run = rg.train(rg.auto(problem, rg.prox.l1(0.5).on("x"), limit=0.9), problem.init(KEY), KEY, 1500)
    point = problem.point(run.params)
    assert (point["count"], point["kind"], point["x"][2]) == (7, 3, 0)
    np.testing.assert_allclose(point["x"], [0.65, 0.25, 0], atol=0.02)
    assert point["x"][:2].sum() <= 0.9 and run.history["feasible"][-1]
    counts = np.concatenate([batch["count"] for batch in seen])
    assert counts.dtype.kind == "i" and counts.min() >= 0 and counts.max() <= 20


def test_many_variables_get_a_diagonal_covariance_under_vmap():
    weights = jnp.logspace(0, 2, 120)

    def solve(centre):
        problem = rg.black_box(lambda x: -((weights * (x - centre)) ** 2).sum(), jnp.zeros(120))
        start = problem.init(KEY)
        assert "factor" not in start.statistics
        return problem.point(rg.train(rg.evolution(problem, growth=1), start, KEY, 1500).params) - centre

    assert np.abs(jax.jit(jax.vmap(solve))(jnp.array([0.5, -2.0]))).max() < 1e-3


def test_an_exception_in_a_sharded_score_ends_the_run_at_its_last_good_step():
    seen = []

    def score(batch):
        if len(seen) >= 70:
            raise OSError("the instrument is off")
        seen.extend(batch)
        return sphere(batch)

    problem = rg.black_box(rg.host(score), np.zeros(4))
    sharded = rg.shard(problem, jax.make_mesh((jax.device_count(),), ("batch",)))
    with pytest.raises(rg.TrainingError, match="instrument is off") as caught:
        rg.train(rg.evolution(sharded, batch_size=10, model=False), problem.init(KEY), KEY, 100)
    assert caught.value.run.steps == 7 and len(seen) == 70
    np.testing.assert_array_equal(problem.point(caught.value.run.params), max(seen, key=sphere))


def test_a_study_goes_on_from_its_checkpoint(tmp_path):
    def study():
        return rg.Study(problem, KEY, limit=1.0, batch_size=20, checkpoint=tmp_path)

    problem = rg.black_box(None, 0.0, low=-5, high=5)
    first = study()
    with pytest.raises(ValueError, match="costs"):
        first.tell(np.zeros(20))
    with pytest.raises(ValueError, match="each of 20 points; got 3"):
        first.tell(np.zeros(3), np.zeros(3))
    before = first.ask()
    first.tell([None if x < -1 else x for x in before], costs=before)
    assert problem.point(first.run.params) == before[before <= 1].max()
    assert first.run.history["failed"][0] == pytest.approx(np.mean(before < -1))

    second = study()
    np.testing.assert_array_equal(after := second.ask(), first.ask())
    assert not np.array_equal(before, after)
    second.tell(after, costs=after)
    assert problem.point(second.run.params) == max(x for x in (*before, *after) if x <= 1)
    with pytest.raises(rg.CheckpointError, match="another study"):
        first.tell(after, costs=after)


@pytest.mark.slow
def test_a_study_traces_once_and_scores_the_points_of_an_ordinary_run():
    traces, scored = [], []

    def cost(point):
        traces.append(point)
        return point.sum()

    def score(batch):
        scored.append(batch)
        return sphere(batch)

    problem = rg.black_box(rg.host(score), np.ones(4), cost=cost)
    run = rg.train(rg.evolution(problem, limit=1.0, batch_size=6), problem.init(KEY), KEY, 8)
    study, traced_so_far = rg.Study(problem, KEY, limit=1.0, batch_size=6), []
    for batch in scored:
        np.testing.assert_allclose(study.ask(), batch, atol=1e-5)
        study.tell(sphere(batch))
        traced_so_far.append(len(traces))
    assert traced_so_far == traced_so_far[:1] * 8
    np.testing.assert_allclose(problem.point(study.run.params), problem.point(run.params), atol=1e-5)


@pytest.mark.slow
def test_a_failure_of_a_studys_cost_is_its_own_even_inside_another_run():
    def cost(batch):
        if broken:
            raise OSError("the meter is off")
        return batch

    def tell(*_):
        with pytest.raises(rg.TrainingError) as caught:
            study.tell(np.arange(4))
        causes.append(type(caught.value.__cause__))

    broken, causes = True, []
    study = rg.Study(rg.black_box(None, 0.0, cost=rg.host(cost)), KEY, limit=1.0, batch_size=4)
    tell()
    outer = rg.score_function(rg.finite_sum(lambda x, row: x * row, [1.0]), 1)
    assert rg.train(outer, 0.0, KEY, 1, callback=tell).status == rg.Status.OK
    assert causes == [OSError, OSError] and study.run.steps == 0
    broken = False
    study.tell(np.arange(4))
    assert study.run.steps == 1
