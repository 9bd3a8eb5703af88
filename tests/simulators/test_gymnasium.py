import collections
import functools
import multiprocessing

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import KEY
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers.vector import DictInfoToList

import regrew as rg
from regrew.core.keys import RESET


class Three(gymnasium.Env):
    """Three steps that each pay 1. It can be told to fail at some step of its life."""

    observation_space = spaces.Dict({"time": spaces.Box(0, 3, (1,)), "pair": spaces.Tuple([spaces.Discrete(2)] * 2)})
    action_space = spaces.Discrete(3, start=-1)

    def __init__(self, trouble=None, length=3):
        self.trouble, self.length, self.taken = trouble, length, 0

    def observe(self):
        return {"time": np.array([self.time], np.float32), "pair": (0, 1)}

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        assert self.time < self.length
        self.time, self.taken = self.time + 1, self.taken + 1
        if self.taken == 8 and self.trouble == "raise":
            raise OverflowError("the simulator broke")
        reward = np.nan if self.taken == 8 and self.trouble == "nan" else 1.0
        return self.observe(), reward, self.time == self.length, False, {}


def plain(problem, batch_size):
    return optax.chain(rg.score_function(problem, batch_size), optax.sgd(0.1))


SOURCES = {"instance": Three, "function": lambda: Three} | {
    mode.name: lambda mode=mode: SyncVectorEnv([Three] * 2, autoreset_mode=mode) for mode in AutoresetMode
}


@pytest.mark.slow
@pytest.mark.parametrize("source", SOURCES)
def test_every_episode_has_its_three_steps(source):
    problem = rg.episodes(SOURCES[source](), horizon=10, cost=lambda obs, action, after: after["time"][0])
    history = rg.train(plain(problem, 5), problem.init(KEY), KEY, 2).history
    assert [history[name].tolist() for name in ("reward", "cost", "env_steps")] == [[3, 3], [6, 6], [15, 30]]


@pytest.mark.parametrize("mode", AutoresetMode)
def test_lanes_of_a_vector_end_apart(mode):
    problem = rg.episodes(SyncVectorEnv([lambda: Three(length=1), Three], autoreset_mode=mode), horizon=10)
    assert rg.draw(problem, problem.init(KEY), KEY, 4).reward.tolist() == [1, 3, 1, 3]


def test_a_time_limit_is_found_without_a_spec():
    def limited():
        return gymnasium.wrappers.TimeLimit(Three(), 2)

    assert [rg.episodes(env).clock.horizon for env in (limited, SyncVectorEnv([limited]))] == [2, 2]


@pytest.mark.slow
def test_a_key_gives_the_same_episodes_from_an_instance_and_a_function():
    def lengths(env):
        problem = rg.episodes(env)
        return rg.draw(problem, problem.init(KEY), KEY, 4).x.length.tolist()

    assert lengths(gymnasium.make("CartPole-v1")) == lengths(lambda: gymnasium.make("CartPole-v1"))


@pytest.mark.slow
def test_segments_start_anew_after_their_environments_were_used_for_something_else():
    problem = rg.episodes(Three, horizon=10)
    method = plain(rg.segments(problem, 4), 2)
    run = rg.train(method, problem.init(KEY), KEY, 4, monitor=lambda p, k: {"mean": rg.evaluate(problem, p, k, 2).mean})
    assert run.history["reward"].tolist() == run.history["mean"].tolist() == [3] * 4
    assert rg.train(method, problem.init(KEY), KEY, 3).history["samples"].tolist() == [2, 4, 8]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("trouble", "message"), [("raise", "the simulator broke"), ("nan", "NaN")])
def test_trouble_keeps_the_run_and_leaves_no_worker(trouble, message):
    problem = rg.episodes(AsyncVectorEnv([lambda: Three(trouble)] * 2, context="fork"), horizon=10)
    with pytest.raises(rg.TrainingError, match=f"step 3.*{message}") as caught:
        rg.train(plain(problem, 2), problem.init(KEY), KEY, 10)
    assert caught.value.run.history["reward"].tolist() == [3, 3]
    assert not multiprocessing.active_children()


def test_vmap_and_shard_are_refused_by_name():
    problem = rg.episodes(Three, horizon=10)
    with pytest.raises(ValueError, match="cannot run under vmap"):
        rg.sweep(plain(problem, 2), problem.init, KEY, 1, seeds=2)
    with pytest.raises(ValueError, match=r"rg\.shard cannot split"):
        rg.shard(problem, jax.make_mesh((1,), ("batch",)))


@pytest.mark.slow
def test_auto_solves_cartpole():
    problem = rg.episodes(lambda: gymnasium.make("CartPole-v1"))
    method, keys = rg.auto(problem), jax.random.split(KEY, 3)
    runs = [rg.train(method, problem.init(key), key, 300, until=lambda m: m["reward"] >= 475) for key in keys]
    assert sum(run.status == rg.Status.STOPPED for run in runs) >= 2


@pytest.mark.parametrize(
    "name", ["Taxi-v4", pytest.param("InvertedPendulum-v5", marks=pytest.mark.slow)], ids=["numbered", "mujoco"]
)
def test_an_id_replays_in_the_bare_environment_across_resets_and_limits(name):
    if name != "Taxi-v4":
        pytest.importorskip("mujoco")
    problem, bare = rg.episodes(name, horizon=6), gymnasium.make(name, max_episode_steps=6)
    params, runner = problem.init(KEY), problem.runner
    cursor = runner.idle(params, 2)[0]
    steps = jax.device_get(jax.jit(lambda: runner.segment(params, cursor, jax.random.split(KEY), 20)[1])())
    keys, done = runner.draws(params, cursor, jax.random.split(KEY), 0, 20)[1][:, 1], True
    for time in range(20):
        step = jax.tree.map(lambda leaf: leaf[time, 1], steps)  # noqa: B023
        if done:
            observation, _ = bare.reset(seed=int(jax.random.bits(jax.random.fold_in(keys[time], RESET))))
        np.testing.assert_allclose(step.observation, observation, atol=1e-6)
        observation, reward, terminated, truncated, _ = bare.step(step.action)
        np.testing.assert_allclose(step.next_observation, observation, atol=1e-6)
        done = terminated or truncated
        assert (step.reward, step.terminated, step.ended) == (reward, terminated, done)


@pytest.mark.parametrize("name", ["MountainCar-v0", "CartPole-v1"], ids=["sync", "native"])
def test_a_vectors_own_time_limit_counts(name):
    assert rg.episodes(gymnasium.make_vec(name, 2, max_episode_steps=700)).clock.horizon == 700


class Awkward(gymnasium.Env):
    """Its one legal action changes with each step. It has ordered dicts, a pair of choices or a mask, and an info."""

    observation_space = spaces.Dict({"time": spaces.Box(0, 9, ()), "action_mask": spaces.MultiBinary(3)})
    action_space = spaces.Discrete(3)

    def __init__(self, length):
        self.length = length

    def observe(self):
        mask = (np.arange(3) == self.time % 3).astype(np.int8)
        return collections.OrderedDict(time=np.float32(self.time)[...], action_mask=mask)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.observe(), {"cost": 100.0}

    def step(self, action):
        assert action == self.time % 3
        self.time += 1
        done = self.time == self.length
        return self.observe(), 1.0, done, False, {"cost": 10.0 * self.time} | ({"crashed": True} if done else {})


def awkward_vector(mode, wrapper=lambda vector: vector):
    vector = SyncVectorEnv([lambda: Awkward(2), lambda: Awkward(4)], autoreset_mode=mode)
    SyncVectorEnv([Three])  # which overwrites the mode in the metadata that vectors share
    return wrapper(vector)


@pytest.mark.parametrize(
    "source",
    [
        lambda: awkward_vector(AutoresetMode.SAME_STEP),
        lambda: awkward_vector(AutoresetMode.DISABLED),
        pytest.param(lambda: awkward_vector(AutoresetMode.NEXT_STEP), marks=pytest.mark.slow),
        pytest.param(lambda: awkward_vector(AutoresetMode.SAME_STEP, DictInfoToList), marks=pytest.mark.slow),
        pytest.param(lambda: functools.partial(next, map(Awkward, (2, 4))), marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_costs_and_metrics_read_the_last_observation_and_info(source):
    def cost(obs, action, after, info):
        return jnp.array([after["time"], info["cost"], info.get("crashed", False)])

    problem = rg.episodes(source(), horizon=9, cost=cost, metrics={"paid": "cost"})
    assert rg.draw(problem, problem.init(KEY), KEY, 2).cost.tolist() == [[3, 30, 1], [10, 100, 1]]
    if problem.traits.restartable:
        history = rg.train(plain(rg.segments(problem, 4), 2), problem.init(KEY), KEY, 2).history
        np.testing.assert_allclose(history["paid"], (2 * 30 + 100) / 3)


@pytest.mark.parametrize(
    ("cost", "message"),
    [
        ("price", r"no 'price', only \['cost'\]"),
        (lambda obs, action, after, info: "crashed" in info, "use info.name. or info.get"),
        (lambda obs, action, after, state: state, "state is outside JAX"),
    ],
)
def test_what_a_cost_cannot_read_is_named(cost, message):
    with pytest.raises((ValueError, TypeError), match=message):
        rg.episodes(Awkward(3), horizon=9, cost=cost)


class Echo(gymnasium.Env):
    """Pays the sum of the action that it is given."""

    observation_space = spaces.Box(0, 1, (1,))

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return np.zeros(1, np.float32), float(np.sum(action)), True, False, {}


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(0, 5, (2,), np.int64),
        spaces.Box(-0.1, 0.1, (2,), np.float64),
        spaces.Box(np.finfo(np.float32).min, np.finfo(np.float32).max, (2,)),
        spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3, start=5)]),
    ],
    ids=["integers", "float64", "largest", "tuple"],
)
def test_the_environment_gets_the_recorded_action(space):
    problem = rg.episodes(lambda: Echo(space), horizon=1)
    drawn = rg.draw(problem, problem.init(KEY), KEY, 30)
    np.testing.assert_allclose(drawn.reward, drawn.x.action.sum((1, 2)), atol=1e-6)
    assert 0 < np.abs(drawn.x.action).max() < 8


@pytest.mark.slow
def test_seeds_fit_under_x64(float64):
    problem = rg.episodes(SyncVectorEnv([lambda: Echo(spaces.Discrete(1, start=3))] * 2), horizon=1)
    assert rg.evaluate(problem, problem.init(KEY), KEY, 8).mean == 3
