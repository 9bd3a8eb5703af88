"""Brax and MuJoCo Playground, beside the same environments stepped bare."""

import functools
import importlib.util
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import KEY

import regrew as rg
from regrew.core.keys import RESET

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.skipif(not importlib.util.find_spec("mujoco_playground"), reason="needs the extra 'robots'"),
]


def playground(name, **settings):
    from mujoco_playground import registry

    return registry.load(name, config_overrides=settings)


def assert_replays(problem, bare, limit, repeat=1, lanes=3):
    drawn = jax.device_get(rg.draw(problem, problem.init(KEY), KEY, lanes))
    keys = jax.vmap(lambda lane: jax.random.key_data(jax.random.fold_in(jax.random.fold_in(KEY, lane), RESET)))
    state, step = jax.jit(jax.vmap(bare.reset))(keys(jnp.arange(lanes))), jax.jit(jax.vmap(bare.step))
    alive, close = np.ones(lanes, bool), functools.partial(np.testing.assert_allclose, rtol=2e-3, atol=2e-3)
    assert drawn.x.mask.shape == (lanes, limit)
    for time in range(limit):
        np.testing.assert_array_equal(drawn.x.mask[:, time], alive)
        close(drawn.x.observation[alive, time], state.obs[alive])
        reward = 0
        for _ in range(repeat):
            state = step(state, drawn.x.action[:, time])
            reward += state.reward
        close(drawn.x.reward[alive, time], reward[alive])
        alive &= state.done == 0
    return drawn, state


def test_brax_replays_through_its_training_wrappers():
    from brax import envs

    options = {"env_name": "inverted_pendulum", "backend": "spring"}
    wrapped, bare = (
        envs.create(**options, episode_length=24, action_repeat=2, batch_size=5),
        envs.get_environment(**options),
    )
    drawn, _ = assert_replays(rg.episodes(wrapped, std=0.3), bare, 12, repeat=2, lanes=16)
    assert drawn.x.length.min() < drawn.x.length.max() == 12
    assert rg.episodes(bare).clock.horizon == 1000


def test_a_brax_time_limit_truncates_and_the_next_episode_starts_anew():
    from brax import envs

    env = envs.create("reacher", backend="spring", episode_length=3)
    problem = rg.episodes(
        env, cost=lambda obs, action, after, state: jnp.abs(after - state.obs).sum(), metrics="reward_ctrl"
    )
    params, runner = problem.init(KEY), problem.runner
    steps = jax.jit(lambda: runner.segment(params, runner.idle(params, 2)[0], jax.random.split(KEY), 7)[1])()
    assert steps.ended[:, 0].tolist() == [False, False, True] * 2 + [False]
    assert not steps.terminated.any()
    assert not steps.cost.any()
    np.testing.assert_array_equal(steps.next_observation[:2], steps.observation[1:3])
    firsts = jnp.concatenate([steps.observation[::3], steps.next_observation[2::3]])[..., 4].ravel()  # the targets
    assert len(set(np.round(firsts[:6], 4).tolist())) == 6
    np.testing.assert_allclose(steps.next_observation[2, :, 4], steps.observation[2, :, 4], atol=1e-4)
    np.testing.assert_allclose(steps.metrics["reward_ctrl"], -(steps.action**2).sum(-1), rtol=1e-5)


@pytest.mark.parametrize("backend", [pytest.param("jax", marks=pytest.mark.thorough), "warp"])
def test_playground_replays_with_its_own_length_and_repeat_and_trains(backend):
    env = playground("CartpoleSwingup", impl=backend, episode_length=140, action_repeat=2)
    assert_replays(problem := rg.episodes(env), env, 70, repeat=2)
    if backend == "warp":  # the default, whose lanes share some arrays
        assert rg.train(rg.auto(problem), problem.init(KEY), KEY, 3).history["samples"].tolist() == [0, 0, 8]


def test_each_episode_has_one_of_the_randomized_models():
    from mujoco_playground import wrapper

    def randomized(model):
        axes = jax.tree.map(lambda _: None, model).tree_replace({"actuator_gear": 0})
        return model.tree_replace({"actuator_gear": jnp.array([0.0, 1.0])[:, None, None] * model.actuator_gear}), axes

    env = playground("CartpoleBalance", impl="jax")
    problem = rg.episodes(wrapper.wrap_for_brax_training(env, 4, randomization_fn=randomized), std=1e-6)
    params = problem.init(KEY)
    params.weights["Dense_2"]["bias"] += 1
    pushes = np.diff(rg.draw(problem, params, KEY, 40).x.observation[..., 3]) > 0.05  # the cart's speed
    assert (pushes.all(1) | ~pushes.any(1)).all()
    assert 8 < pushes.all(1).sum() < 32


def test_a_wrapper_of_the_users_acts_unless_it_wants_a_batch():
    from brax import envs

    class Doubled(envs.Wrapper):
        def step(self, state, action):
            state = self.env.step(state, action)
            return state.replace(reward=2 * state.reward)

    def mean(env):
        problem = rg.episodes(env)
        return rg.evaluate(problem, problem.init(KEY), KEY, 4).mean

    assert mean(Doubled(envs.create("fast", episode_length=5))) == 2 * mean(envs.create("fast", episode_length=5)) > 0
    with pytest.raises(ValueError, match="Doubled stands outside VmapWrapper"):
        rg.episodes(Doubled(envs.create("fast", batch_size=2)))


@pytest.mark.thorough
def test_pathwise_through_brax_agrees_with_finite_differences():
    from brax import envs

    problem = rg.episodes(envs.create("reacher", backend="spring", episode_length=4), std=0.1)
    params = problem.init(KEY)
    descent = rg.pathwise(problem, 4).update(None, rg.pathwise(problem, 4).init(params), params, key=KEY)[0]
    direction = optax.tree.scale(0.01 / optax.tree.norm(descent), descent)
    sides = [rg.evaluate(problem, optax.tree.add_scale(params, sign, direction), KEY, 4).mean for sign in (-1, 1)]
    assert (sides[0] - sides[1]) / 0.02 == pytest.approx(optax.tree.norm(descent), rel=0.03)


def test_mujoco_draws_each_kind(monkeypatch):
    """In a process of its own, since MuJoCo picks its OpenGL when it is first imported."""
    monkeypatch.setenv("MUJOCO_GL", "osmesa")
    code = """if True:
    import jax, regrew as rg
    from brax import envs
    from mujoco_playground import registry

    key, size = jax.random.key(0), {"height": 48, "width": 64}
    robots = envs.create("inverted_pendulum", backend="spring"), registry.load("CartpoleSwingup")
    for env, options in [*((robot, size) for robot in robots), ("InvertedPendulum-v5", {})]:
        problem = rg.episodes(env, std=0.2)
        frames = rg.render(problem, problem.init(key), key, steps=3, **options).frames
        assert frames.shape == ((4, 48, 64, 3) if options else (4, 480, 480, 3)), frames.shape
        assert (frames[0] != frames[-1]).any()
    """
    subprocess.run([sys.executable, "-c", code], check=True)
