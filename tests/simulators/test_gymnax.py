import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import KEY
from gymnax.environments.classic_control import CartPole
from gymnax.wrappers import purerl

import regrew as rg
from regrew.core.keys import RESET


def assert_replays(env, settings, length=40):
    """Steps the bare environment with the recorded actions and keys, across its own resets and time limits."""
    problem = rg.episodes((env, settings))
    params, runner = problem.init(KEY), problem.runner

    @jax.jit
    def both(key):
        cursor = runner.idle(params, 1)[0]._replace(spare=None)
        steps = jax.tree.map(lambda leaf: leaf[:, 0], runner.segment(params, cursor, key[None], length)[1])

        def bare(carry, inputs):
            (observation, state, done), (action, key) = carry, inputs
            fresh = env.reset_env(jax.random.fold_in(key, RESET), settings)
            pick = lambda new, old: jnp.where(done, new, old).astype(old.dtype)  # noqa: E731
            observation, state = jax.tree.map(pick, fresh, (observation, state))
            after, state, reward, terminated, _ = env.step_env(key, state, action, settings)
            done = terminated | env.is_truncated(state, settings)
            return (after, state, done), (observation, after, reward, terminated, done)

        keys = runner.draws(params, cursor, key[None], 0, length)[1][:, 0]
        start = *jax.tree.map(lambda leaf: leaf[0], (cursor.observation, cursor.state)), True
        ours = steps.observation, steps.next_observation, steps.reward, steps.terminated, steps.ended
        return ours, jax.lax.scan(bare, start, (steps.action, keys))[1]

    ours, theirs = both(KEY)
    assert ours[-1].sum() > 1
    for found, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(np.float32(found), np.reshape(expected, found.shape), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "name",
    [
        name if name == "Catch-bsuite" else pytest.param(name, marks=pytest.mark.slow)
        for name in gymnax.registered_envs
        if "MNIST" not in name  # which needs a download
    ],
)
def test_every_environment_replays(name):
    env, settings = gymnax.make(name)
    assert_replays(env, settings.replace(max_steps_in_episode=min(settings.max_steps_in_episode, 12)))


def lengths(env, **options):
    problem = rg.episodes(env, **options)
    return rg.draw(problem, problem.init(KEY), KEY, 3).x.length


@pytest.mark.slow
def test_a_traced_limit_holds_and_one_past_the_horizon_is_no_number():
    env, settings = gymnax.make("MountainCar-v0")

    def mean(limit, **options):
        problem = rg.episodes((env, settings.replace(max_steps_in_episode=limit)), **options)
        return rg.evaluate(problem, problem.init(KEY), KEY, 2).mean

    np.testing.assert_array_equal(jax.jit(jax.vmap(mean))(jnp.array([10, 200, 201])), [-10, -200, np.nan])
    assert jax.jit(lambda limit: mean(limit, horizon=300))(250) == -250


@pytest.mark.slow
@pytest.mark.parametrize("limit", [3, 7])
def test_an_environments_own_truncation_holds_before_or_after_the_usual_limit(limit):
    class Own(CartPole):
        def is_truncated(self, state, params):
            return state.time >= limit

    assert lengths((Own(), Own().default_params.replace(max_steps_in_episode=5))).tolist() == [limit] * 3


@pytest.mark.slow
def test_wrappers_act_and_a_cost_sees_the_last_state():
    env, settings = gymnax.make("Catch-bsuite")
    wrapped = purerl.LogWrapper(purerl.FlattenObservationWrapper(purerl.StickyActionWrapper(env, 1.0)))

    def cost(obs, action, after, state):
        return jnp.array([after[-5:].sum(), state.env_state.env_state.paddle_x])

    problem = rg.episodes((wrapped, settings), cost=cost, metrics=["returned_episode_lengths"])
    drawn = rg.draw(problem, problem.init(KEY), KEY, 8)
    assert drawn.x.observation.shape[2:] == (50,)
    assert drawn.cost[:, 1].tolist() == [1] * 8  # the first action, to the left, always sticks
    np.testing.assert_array_equal(drawn.cost[:, 0], 8 + np.where(drawn.reward > 0, 1, 2))  # the ball's last row
    assert drawn.x.metrics["returned_episode_lengths"].sum(1).tolist() == [9] * 8


def test_numbered_states_are_one_hot():
    assert rg.episodes("FrozenLake-misc").init(KEY).weights["kernel"].shape == (16, 4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["CartPole-v1", "Catch-bsuite"])
def test_an_episode_is_drawn(name, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setenv("MPLBACKEND", "agg")
    problem = rg.episodes(name, horizon=3)
    frames = rg.render(problem, problem.init(KEY), KEY).frames
    assert len(frames) == 4
    assert (frames[0, 100:] != frames[-1, 100:]).any()  # below the title
