import cases
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import operations
import optax
import pytest
from cases import KEY
from gymnax.environments import Pendulum

import regrew as rg


def drift(reward, horizon=3, ends=lambda x: False):
    def step(x, action, key):
        x = x + action + 0.1 * jax.random.normal(key, (1,))
        return x, x, reward(x[0]), ends(x[0])

    return rg.Env(lambda key: (jnp.ones(1),) * 2, step, rg.spaces.Box(-np.inf, np.inf, (1,)), horizon)


def gradient(problem, params, size):
    method = rg.pathwise(problem, size)
    return jax.jit(lambda: method.update(None, method.init(params), params, key=KEY)[0])


def test_the_gradient_of_a_regulator_is_its_closed_forms():
    problem = rg.episodes(drift(lambda x: -(x**2), 45), nn.Dense(1, use_bias=False), discount=0.9, std=0.2)
    params = problem.init(KEY)._replace(weights={"kernel": jnp.full((1, 1), -0.3)})

    def loss(gain, log_std):
        noise, square, total = 0.01 + jnp.exp(2 * log_std), 1.0, 0.0
        for time in range(45):
            square = (1 + gain) ** 2 * square + noise
            total += 0.9**time * square
        return total

    expected = jax.jit(jax.grad(loss, (0, 1)))(-0.3, np.log(0.2))
    np.testing.assert_allclose(cases.flat(gradient(problem, params, 4000)()), expected, rtol=0.03)


@pytest.mark.slow
def test_memory_grows_as_the_root_of_the_horizon():
    def memory(horizon):
        def step(x, action, key):
            return jnp.tanh(x + action), x[:2], x.mean(), False

        problem = rg.episodes(
            rg.Env(lambda key: (jnp.ones(1000), jnp.ones(2)), step, rg.spaces.Box(-1, 1, (1,)), horizon)
        )
        return gradient(problem, problem.init(KEY), 8).lower().compile().memory_analysis().temp_size_in_bytes

    assert memory(64_000) < min(8 * memory(1000), 8 * 1000 * 4 * 3 * 64_000**0.5)


@pytest.mark.slow
def test_nan_after_an_episode_ends_stays_out_of_the_gradient():
    def step(x, action, key):
        following = x - 1 - 0.1 * jnp.tanh(action)
        return following, following, jnp.sqrt(x[0]), following[0] < 0

    env = rg.Env(lambda key: (1 + 9 * jax.random.uniform(key, (1,)),) * 2, step, rg.spaces.Box(-9, 9, (1,)), 50)
    problem = rg.episodes(env)
    run = rg.train(optax.chain(rg.pathwise(problem, 256), optax.sgd(0.0)), problem.init(KEY), KEY, 1)
    x = rg.draw(problem, problem.init(KEY), jax.random.fold_in(KEY, 0), 256).x
    assert run.history["env_steps"][0] == x.length.sum()
    assert run.params.statistics["observations"]["mean"][0] == pytest.approx(x.observation[x.mask].mean(), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "kinds"),
    [
        (drift(lambda x: -(x**2)), []),
        (drift(lambda x: 1.0 * (x > 1)), ["jump"]),
        (drift(lambda x: 1.0, ends=lambda x: x > 1.5), ["jump"]),
    ],
)
def test_check_finds_a_jump(env, kinds):
    problem = rg.episodes(env, nn.Dense(1, kernel_init=nn.initializers.zeros))
    assert [finding.kind for finding in rg.check(problem, problem.init(KEY), KEY, 4000)] == kinds


@pytest.mark.slow
def test_gymnax_passes_its_derivatives():
    problem = rg.episodes("Pendulum-v1", horizon=10, std=0.01)
    params = problem.init(KEY)
    descent = gradient(problem, params, 4)()
    direction = optax.tree.scale(0.01 / optax.tree.norm(descent), descent)
    sides = [rg.evaluate(problem, optax.tree.add_scale(params, sign, direction), KEY, 4).mean for sign in (-1, 1)]
    assert (sides[0] - sides[1]) / 0.02 == pytest.approx(optax.tree.norm(descent), rel=0.02)


class Opaque(Pendulum):
    _supports_transition_gradients = False


@pytest.mark.parametrize(("env", "message"), [("CartPole-v1", "whole numbers"), (Opaque(), "stops the derivatives")])
def test_what_has_no_derivative_is_refused(env, message):
    with pytest.raises(ValueError, match=message):
        rg.pathwise(rg.episodes(env), 4)


@pytest.mark.slow
def test_the_hedge_nears_black_scholes():
    problem = rg.episodes(operations.hedge())
    method = optax.chain(rg.pathwise(problem, 32), optax.adam(optax.cosine_decay_schedule(0.02, 600), b2=0.9))
    params = rg.train(method, problem.init(KEY), KEY, 600).params
    assert np.sqrt(-rg.evaluate(problem, params, KEY, 4000).mean) < 0.8
