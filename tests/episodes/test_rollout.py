import cases
import flax.linen as nn
import gymnax
import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import optax
import PIL.Image
import pytest
from cases import KEY

import regrew as rg
from regrew.episodes import live
from regrew.episodes.clock import Clock
from regrew.problems.lanes import Lanes


def counter(actions=None, horizon=6, ends_at=None):
    """Observes the time, pays the action's sum, and may terminate."""

    def step(time, action, key):
        return time + 1, jnp.array([time + 1.0]), jnp.sum(action), time + 1 == ends_at

    return rg.Env(lambda key: (0, jnp.zeros(1)), step, actions or rg.spaces.Discrete(2), horizon)


@pytest.mark.slow
def test_episodes_replay_in_gymnax():
    env, settings = gymnax.make("CartPole-v1")
    problem = rg.episodes((env, settings), discount=0.9)
    drawn = jax.device_get(rg.draw(problem, problem.init(KEY), KEY, 5))
    np.testing.assert_allclose(drawn.reward, (1 - 0.9**drawn.x.length) / 0.1, rtol=1e-5)
    np.testing.assert_allclose(drawn.log_prob, np.log(0.5) * drawn.x.length, rtol=0.01)
    np.testing.assert_array_equal(drawn.undiscounted, drawn.x.length)
    for observations, actions, length in zip(drawn.x.observation, drawn.x.action, drawn.x.length, strict=True):
        state = type(env.reset(KEY, settings)[1])(0, *observations[0])
        for t in range(length):
            observation, state, _, terminated, *_ = env.step(KEY, state, actions[t], settings)
            assert terminated == (t == length - 1)
            assert terminated or np.allclose(observation, observations[t + 1], atol=1e-5)
        assert not observations[length:].any()


@pytest.mark.slow
def test_gymnax_keeps_its_own_time_limit():
    env, settings = gymnax.make("CartPole-v1")
    problem = rg.episodes((env, settings.replace(max_steps_in_episode=5)))
    run = rg.train(rg.score_function(problem, 3), problem.init(KEY), KEY, 2)
    assert (run.history["reward"].tolist(), run.history["env_steps"].tolist()) == ([5, 5], [15, 30])


@jax.default_matmul_precision("highest")
def test_the_tuned_gradient_is_the_textbook_one(monkeypatch):
    monkeypatch.setattr(live, "chunk_size", lambda *_: 400)
    network = cases.mlp(2)
    problem = rg.episodes("CartPole-v1", network, discount=0.95, horizon=100)
    params, estimator = problem.init(KEY), rg.score_function(problem, 70, baseline=False)
    x = rg.draw(problem, params, KEY, 70).x
    assert x.length.sum() > 2 * 400

    def textbook(weights):
        log_probs = jnp.take_along_axis(
            jax.nn.log_softmax(network.apply({"params": weights}, x.observation)), x.action[..., None], -1
        )
        to_go = jnp.cumsum((x.reward * 0.95 ** jnp.arange(x.reward.shape[1]))[:, ::-1], 1)[:, ::-1]
        return -(log_probs[..., 0] * to_go * x.mask).sum(1).mean()

    found = jax.jit(lambda: estimator.update(None, estimator.init(params), params, key=KEY)[0])()
    np.testing.assert_allclose(
        cases.flat(found), cases.flat(jax.jit(jax.grad(textbook))(params.weights)), rtol=1e-3, atol=1e-4
    )


@jax.jit
def live_and_dense(scale, data, alive):
    def tuned(scale):
        return (live.map_steps(lambda x: jnp.sin(scale * x), data, alive) * data).sum()

    def dense(scale):
        return jnp.where(alive, jnp.sin(scale * data) * data, 0).sum()

    return [[f(scale), jax.grad(f)(scale), jax.hessian(f)(scale)] for f in (tuned, dense)]


@hypothesis.given(st.lists(st.integers(1, 50), min_size=40, max_size=40))
@hypothesis.example([50] * 40)
def test_live_steps_give_the_dense_result_for_any_lengths(lengths):
    data = np.random.default_rng(0).normal(size=(50, 40)).astype(np.float32)
    np.testing.assert_allclose(*live_and_dense(0.7, data, np.arange(50)[:, None] < np.array(lengths)), rtol=1e-4)


@pytest.mark.parametrize("discount", [0.0, 0.3, 0.99])
def test_a_random_horizon_weighs_each_step_by_its_discount(discount):
    clock = Clock(None, discount)
    limits = np.asarray(jax.vmap(clock.limit)(jax.random.split(KEY, 20_000)))
    totals = np.cumsum(clock.weight(np.arange(clock.longest)))[limits - 1]
    assert cases.standard_errors(totals, 1 / (1 - discount)) < 4.5


def test_costs_are_discounted_like_rewards():
    problem = rg.episodes(counter(ends_at=3), discount=0.5, cost=lambda obs, action, after: jnp.array([1, after[0]]))
    found = rg.evaluate(problem, problem.init(KEY), KEY, 4)
    assert found.cost.tolist() == [1.75, 1 + 2 / 2 + 3 / 4]


def test_a_state_that_starts_as_an_integer_may_become_a_float():
    env = rg.Env(lambda key: (0, 0), lambda s, a, key: (s + 0.5, s + 0.5, s, False), rg.spaces.Discrete(2), 4)
    problem = rg.episodes(env)
    assert rg.evaluate(problem, problem.init(KEY), KEY, 2).mean == 3


@pytest.mark.slow
def test_nan_after_an_episode_ends_harms_nothing():
    def step(x, action, key):
        return x - action, jnp.sqrt(x - action)[None], jnp.log(x), x - action <= 0

    problem = rg.episodes(rg.Env(lambda key: (3.0, jnp.ones(1)), step, rg.spaces.Discrete(2), 30))
    assert (
        rg.train(optax.chain(rg.page(problem, 8, 4), optax.sgd(0.1)), problem.init(KEY), KEY, 3).status == rg.Status.OK
    )


def test_only_a_truncated_state_keeps_its_value():
    from regrew.episodes.advantages import differences

    found = differences(jnp.ones(2), jnp.zeros(2), jnp.full(2, 10.0), 0.9, jnp.array([False, True]))
    assert found.tolist() == [10, 1]
    problem = rg.segments(rg.episodes(counter(horizon=3)), 7)
    cursor = problem.start(problem.init(KEY), Lanes(1)).lanes.rows[0]
    steps = problem.runner.segment(problem.init(KEY), cursor, KEY[None], 7)[1]
    assert steps.next_observation.ravel().tolist() == [1, 2, 3, 1, 2, 3, 1]  # never the reset observation
    assert not steps.terminated.any()


@pytest.mark.slow
def test_segments_report_whole_episodes():
    problem = rg.segments(rg.episodes(counter(rg.spaces.Discrete(1, start=2), horizon=10), discount=0.5), 4)
    history = rg.train(rg.score_function(problem, 3), problem.init(KEY), KEY, 8).history
    assert history["samples"].tolist() == [0, 0, 3, 3, 6, 6, 6, 9]
    np.testing.assert_allclose(history["reward"], [4 * (1 - 0.5**n) for n in (4, 8, *[10] * 6)])
    assert history["env_steps"][-1] == 96


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: rg.episodes("CartPole-v1", nn.Dense(3)), r"Discrete\(n=2.* need 2 logits.*\(3,\)"),
        (lambda: rg.episodes("Pendulum-v1", nn.Dense(2)), "need 1 means"),
        (lambda: rg.episodes("Hoper-v5"), "neither gymnax nor Gymnasium.*Hopper"),
        (lambda: rg.episodes(counter(horizon=None)), "discount must be a fixed number below 1"),
        (lambda: rg.episodes(counter(), discount=1.5), "discount must be between 0 and 1"),
        (lambda: rg.episodes(counter(), horizon=0), "horizon must be at least 1"),
        (lambda: rg.episodes(counter(), jnp.tanh), "network must be a flax"),
        (lambda: rg.episodes(3), "env must be"),
        (lambda: rg.spaces.Box(1, 0, ()), "low <= high"),
        (lambda: rg.score_function(rg.episodes(counter()), 10**9), "limit of 2³¹ steps"),
        (lambda: rg.evaluate(rg.episodes(counter()), {"w": 0.0}, KEY, 1), "problem.init"),
        (
            lambda: rg.page(p := rg.segments(rg.episodes(counter()), 4), 8).init(p.init(KEY)),
            "cannot use segments",
        ),
    ],
)
def test_bad_input_is_named(build, message):
    with pytest.raises((ValueError, TypeError, MemoryError), match=message):
        build()


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda s, a, key: (s, s, jnp.ones(2), False), r"reward must return a scalar; got shape \(2,\)"),
        (lambda s, a, key: (s, s, 1.0, False, {}), "got 5 values"),
        (lambda s, a, key: (jnp.ones(2), s, 1.0, False), "must keep the shapes"),
    ],
)
def test_a_bad_simulator_is_named(step, message):
    problem = rg.episodes(rg.Env(lambda key: (0.0, 0.0), step, rg.spaces.Discrete(2), 3))
    with pytest.raises((ValueError, TypeError), match=message):
        rg.evaluate(problem, problem.init(KEY), KEY, 2)


@pytest.mark.slow
def test_an_env_reports_a_truncation_costs_and_metrics():
    def step(time, action, key):
        return time + 1, jnp.zeros(1), 1.0, False, time == 2, {"wear": time, "speed": 2.0}

    env = rg.Env(lambda key: (0, jnp.zeros(1)), step, rg.spaces.Discrete(2), 50)
    metrics = {"speed": "speed", "time": lambda obs, action, after, state: state}
    problem = rg.episodes(env, discount=0.5, cost=["wear", "speed"], metrics=metrics)
    found = rg.evaluate(problem, problem.init(KEY), KEY, 2)
    assert (found.mean, found.cost.tolist(), found.metrics) == (1.75, [1, 3.5], {"speed": 6, "time": 6})
    for drawn in problem, rg.segments(problem, 3):
        history = rg.train(rg.score_function(drawn, 2), problem.init(KEY), KEY, 1).history
        assert [history[name].tolist() for name in ("cost", "speed", "time")] == [[[1, 3.5]], [6], [6]]


@pytest.mark.slow
def test_evaluate_sees_the_episodes_of_draw_or_the_mode_and_keeps_no_steps():
    problem = rg.episodes(counter(rg.spaces.Box(1, 3, (1,)), horizon=45), discount=0.9)
    params = problem.init(KEY)
    assert rg.evaluate(problem, params, KEY, 5).mean == pytest.approx(rg.draw(problem, params, KEY, 5).reward.mean())
    assert rg.evaluate(problem, params, KEY, 2, greedy=True).undiscounted == pytest.approx(90, abs=0.5)
    long = rg.episodes(counter(horizon=10**6, ends_at=50))
    usage = jax.jit(lambda: rg.evaluate(long, long.init(KEY), KEY, 16)).lower().compile().memory_analysis()
    assert usage.temp_size_in_bytes < 10**6


@pytest.mark.slow
def test_a_film_is_the_episode_of_draw(tmp_path):
    def step(total, action, key):
        return total + action, jnp.zeros(1), action, False

    env = rg.Env(
        lambda key: (0, jnp.zeros(1)), step, rg.spaces.Discrete(3, 1), 25, render=lambda x: np.full((4, 4, 3), x, "u1")
    )
    problem = rg.episodes(env)
    film, actions = rg.render(problem, problem.init(KEY), KEY), rg.draw(problem, problem.init(KEY), KEY, 1).x.action[0]
    np.testing.assert_array_equal(np.diff(film.frames[:, 0, 0, 0]), actions)
    film.save(tmp_path / "episode.gif")
    assert (PIL.Image.open(tmp_path / "episode.gif").n_frames, film.reward) == (26, actions.sum())


@pytest.mark.parametrize("length", [7, pytest.param(1500, marks=pytest.mark.slow)])
def test_a_long_time_limit_changes_no_gradient_whether_or_not_episodes_outgrow_the_first_room(length):
    def step(time, action, key):
        return time + 1, jnp.ones(1), 1.0 * action, time + 1 == length

    def gradient(limit):
        problem = rg.episodes(rg.Env(lambda key: (0, jnp.ones(1)), step, rg.spaces.Discrete(2), limit), nn.Dense(2))
        return rg.train(optax.chain(rg.score_function(problem, 4), optax.sgd(1.0)), problem.init(KEY), KEY, 1)

    short, long = gradient(2000), gradient(3000)
    assert long.history["env_steps"][0] == 4 * length
    np.testing.assert_allclose(long.params.weights["bias"], short.params.weights["bias"], rtol=1e-4)


def test_a_segment_gives_back_the_types_that_it_took_so_it_compiles_once():
    env = rg.Env(lambda key: (0.0, 0.0), lambda state, action, key: (1.0, 0.0, 1.0, False), rg.spaces.Discrete(2), 9)
    runner, keys = rg.episodes(env).runner, jax.random.split(KEY, 2)

    def cursors():
        first = runner.idle(params := runner.policy.init(KEY), 2)[0]
        return first, runner.segment(params, first, keys, 3)[0]

    first, second = jax.eval_shape(cursors)
    assert first == second


def test_integers_become_floats_however_many_steps_that_takes():
    def step(pipeline, action, key):
        stock = pipeline[0] + pipeline[1]
        return (stock, pipeline[2], 0.25), stock, stock, False

    problem = rg.episodes(rg.Env(lambda key: ((0, 0, 0), 0), step, rg.spaces.Discrete(2), 6))
    assert rg.evaluate(problem, problem.init(KEY), KEY, 1).mean == 0.25 + 0.5 + 0.75 + 1
