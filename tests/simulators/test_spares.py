import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import KEY

import regrew as rg
from regrew.core import devices


def run(lanes, resets):
    """Episodes last 20 to 39 steps, and each observes the number that its costly reset drew."""

    def reset(key):
        drawn = jax.random.uniform(key)
        jax.debug.callback(resets.append, drawn)
        return (20 + jnp.floor(20 * drawn), drawn), drawn

    def step(state, action, key):
        return (state[0] - 1, state[1]), state[1], 0.0, state[0] == 1

    problem = rg.episodes(rg.Env(reset, step, rg.spaces.Discrete(2), 100))
    params, runner = problem.init(KEY), problem.runner
    steps = jax.jit(
        lambda: runner.segment(params, runner.idle(params, lanes)[0], jax.random.split(KEY, lanes), 300)[1]
    )()
    jax.effects_barrier()
    return steps


@pytest.mark.slow
def test_a_costly_reset_runs_about_once_an_episode_and_any_device_gives_the_same_episodes(monkeypatch):
    found = []
    for on_cpu, most in (True, 1.2), (False, 1.7):
        monkeypatch.setattr(devices, "on_cpu", lambda on_cpu=on_cpu: on_cpu)
        found.append(steps := run(32, resets := []))
        starts = steps.observation[steps.time == 0]
        assert len(set(starts.tolist())) == len(starts) <= len(resets) < most * len(starts)
        np.testing.assert_array_equal(steps.time[steps.ended] + 1, 20 + np.floor(20 * steps.observation[steps.ended]))
    np.testing.assert_array_equal(*(steps.observation for steps in found))
