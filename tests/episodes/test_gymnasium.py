import multiprocessing

import gymnasium
import jax
import numpy as np
import optax
import pytest
from cases import KEY
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import regrew as rg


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
    problem = rg.episodes(AsyncVectorEnv([lambda: Three(trouble)] * 2), horizon=10)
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
