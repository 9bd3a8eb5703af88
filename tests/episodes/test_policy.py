import cases
import flax.linen as nn
import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.stats
from cases import KEY
from flax import nnx

import regrew as rg
from regrew.core import devices
from regrew.episodes import critics, networks


def bandit(actions, reward, observation=None):
    def reset(key):
        return 0, jax.random.normal(key, (3,)) if observation is None else observation(key)

    return rg.Env(reset, lambda s, a, key: (s, reset(key)[1], reward(a), False), actions, 2)


def zeros(outputs):
    return nn.Dense(outputs, kernel_init=nn.initializers.zeros)


def learned(problem, steps=60, regularizer=None, optimizer=optax.adam):
    method = optax.chain(rg.score_function(problem, 32), rg.proximal(regularizer, 0.05, optimizer))
    return rg.train(method, problem.init(KEY), KEY, steps).params


def test_actions_that_start_below_zero():
    problem = rg.episodes(bandit(rg.spaces.Discrete(3, start=-1), lambda a: a), zeros(3))
    params = problem.init(KEY)
    assert set(np.ravel(rg.draw(problem, params, KEY, 50).x.action)) == {-1, 0, 1}
    params.weights["bias"] = jnp.array([1.0, 0, 0])
    assert problem.policy(params, [0, 0, 0]).log_prob(-1) == pytest.approx(1 - np.log(np.e + 2))


@pytest.mark.slow
def test_several_choices_at_once():
    problem = rg.episodes(bandit(rg.spaces.MultiDiscrete([2, 3]), jnp.sum), zeros(5))
    distribution = problem.policy(problem.init(KEY), np.zeros(3))
    assert (distribution.log_prob([1, 2]), distribution.entropy()) == pytest.approx((-1.7918, 1.7918), abs=1e-4)
    assert rg.draw(problem, problem.init(KEY), KEY, 99).x.action.max((0, 1)).tolist() == [1, 2]
    assert problem.policy(learned(problem), np.zeros(3)).mode().tolist() == [1, 2]


class Spread(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(2)(x), zeros(2)(x)


class Laplace:
    def __init__(self, centre):
        self.centre = centre

    def sample(self, key):
        return self.centre + 0.2 * jax.random.laplace(key, (2,))

    def log_prob(self, action):
        return -jnp.abs(action - self.centre) / 0.2

    def mode(self):
        return self.centre


class Own(nn.Module):
    @nn.compact
    def __call__(self, x):
        return Laplace(zeros(2)(x))


HALF = nn.Dense(2, dtype=jnp.bfloat16, param_dtype=jnp.bfloat16)


@pytest.mark.slow
@pytest.mark.parametrize("network", [None, Spread(), Own(), HALF, nnx.Linear(3, 2, rngs=nnx.Rngs(0))])
def test_continuous_policies_learn(network):
    problem = rg.episodes(bandit(rg.spaces.Box(-1, [1, np.inf]), lambda a: -jnp.sum((a - 0.5) ** 2)), network)
    params = rg.train(rg.auto(problem), problem.init(KEY), KEY, 200).params
    np.testing.assert_allclose(problem.policy(params, np.zeros(3)).mode(), 0.5, atol=0.15)
    assert (params.log_std is None) == isinstance(network, Spread | Own)
    assert jax.tree.map(jnp.result_type, params) == jax.tree.map(jnp.result_type, problem.init(KEY))


@pytest.mark.slow
def test_bounded_actions_stay_in_bounds_and_the_spread_is_not_regularized():
    problem = rg.episodes(bandit(rg.spaces.Box(2, 3, (1,)), lambda a: 0.0), zeros(1))
    params = learned(problem, 3, rg.prox.l1(100.0))
    assert params.log_std == np.log(0.5).astype(np.float32)
    actions = rg.draw(problem, params, KEY, 50).x.action
    assert 2 <= actions.min() <= actions.max() <= 3


@pytest.mark.slow
def test_bits_from_nested_integer_and_image_observations():
    def observation(key):
        return {"image": jax.random.bits(key, (20, 20, 2), jnp.uint8), "rest": (jnp.int32(4), jnp.ones(2))}

    problem = rg.episodes(bandit(rg.spaces.MultiBinary(3), lambda a: a @ jnp.array([1, -1, 1]), observation))
    params = learned(problem, 15)
    assert problem.policy(params, observation(KEY)).mode().tolist() == [1, 0, 1]
    assert params.statistics["observations"]["image"]["mean"].tolist() == pytest.approx([127.5] * 2, abs=3)


@pytest.mark.slow
def test_masked_actions_are_never_taken():
    def observation(key):
        return {"action_mask": jnp.arange(3) != jax.random.randint(key, (), 1, 3)}

    problem = rg.episodes(bandit(rg.spaces.Discrete(3), lambda a: a, observation))
    x = rg.draw(problem, learned(problem), KEY, 200).x
    assert np.take_along_axis(x.observation["action_mask"], x.action[..., None], -1).all()
    assert x.action.mean() > 1.4


@pytest.mark.slow
def test_statistics_follow_the_observations_and_nothing_else():
    problem = rg.episodes(
        bandit(rg.spaces.Discrete(2), lambda a: a, lambda key: 100 + 5 * jax.random.normal(key, (1,)))
    )
    method = optax.chain(rg.score_function(problem, 64), optax.adamw(0.05, weight_decay=1.0))
    moments = rg.train(method, problem.init(KEY), KEY, 30).params.statistics["observations"]
    assert moments["seen"] == 64 * 2 * 30
    assert (moments["mean"][0], moments["variance"][0]) == pytest.approx((100, 25), abs=2.5)


class Layers(nnx.Module):
    def __init__(self, rngs):
        self.first, self.second = nnx.Linear(3, 4, rngs=rngs), nnx.Linear(4, 2, rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.second(self.dropout(self.norm(self.first(x))))


@pytest.mark.slow
def test_an_nnx_policy_with_frozen_parts_dropout_and_batch_norm():
    model = Layers(nnx.Rngs(0))
    problem = rg.episodes(bandit(rg.spaces.Discrete(2), lambda a: a), model, frozen="first")
    start, before = problem.init(KEY), cases.flat(nnx.state(model, nnx.Param))
    np.testing.assert_array_equal(start.weights["second"]["kernel"], model.second.kernel[...])
    params = learned(problem, 10, rg.prox.l1(0.01), lambda rate: optax.adamw(rate, weight_decay=0.1))
    jax.tree.map(np.testing.assert_array_equal, params.statistics, start.statistics)
    assert set(params.weights) == {"norm", "second"}
    assert not np.allclose(params.weights["second"]["kernel"], start.weights["second"]["kernel"])
    np.testing.assert_array_equal(cases.flat(nnx.state(model, nnx.Param)), before)
    assert not model.dropout.deterministic

    batch = jax.random.normal(KEY, (8, 3))
    alone = [problem.policy(params, batch[0]).logits for _ in range(2)]
    np.testing.assert_allclose(alone, [problem.policy(params, batch).logits[0]] * 2, atol=1e-6)


@pytest.mark.parametrize("layer", [nn.Dropout(0.5, deterministic=False), nn.BatchNorm(use_running_average=False)])
def test_linen_in_training_mode_is_refused(layer):
    with pytest.raises(ValueError, match="training mode"):
        rg.episodes(bandit(rg.spaces.Discrete(2), lambda a: a), nn.Sequential([layer, nn.Dense(2)]))


class Remembering(nn.Module):
    @nn.compact
    def __call__(self, carry, x):
        carry, hidden = nn.GRUCell(8)(carry, x)
        return carry, nn.Dense(2)(hidden)


@pytest.mark.slow
def test_only_a_recurrent_policy_remembers_the_cue():
    def reset(key):
        cue = jax.random.bernoulli(key)
        return (cue, 0), jnp.array([2.0 * cue - 1])

    def step(state, action, key):
        cue, time = state
        return (cue, time + 1), jnp.zeros(1), (time == 4) & (action == cue), False

    env, found = rg.Env(reset, step, rg.spaces.Discrete(2), 5), []
    for problem in rg.episodes(env, Remembering(), carry=jnp.zeros(8)), rg.episodes(env, cases.mlp(2)):
        found.append(
            rg.evaluate(problem, rg.train(rg.auto(problem), problem.init(KEY), KEY, 150).params, KEY, 2000).mean
        )
    assert found[0] > 0.95
    assert found[1] < 0.55


@pytest.mark.slow
def test_the_default_policy_finds_an_action_in_any_units():
    problem = rg.episodes(bandit(rg.spaces.Box(285, 305, (1,)), lambda a: -((a - 299) ** 2)))
    first = problem.policy(problem.init(KEY), np.zeros(3))
    assert (first.mode()[0], np.exp(first.log_std[0])) == pytest.approx((295, 10))
    params = rg.train(rg.auto(problem), problem.init(KEY), KEY, 100).params
    assert problem.policy(params, np.zeros(3)).mode() == pytest.approx(299, abs=0.3)


def test_a_users_network_that_starts_outside_the_box_is_told(recwarn):
    env = bandit(rg.spaces.Box(285, 305, (1,)), jnp.sum)
    rg.episodes(env, nn.Sequential([nn.Dense(1), lambda x: 295 + x]))
    assert not recwarn
    with pytest.warns(UserWarning, match=r"sits at a bound.*return 295\. \+ 10\. \* output"):
        rg.episodes(env, zeros(1))


@hypothesis.given(st.floats(-30, 30), st.floats(-4, 6), st.integers(-5, 5), st.integers(0, 9))
def test_a_rounded_gaussian_has_the_mass_of_each_cell(mean, log_std, low, width):
    values = np.arange(low, low + width + 1)
    edges = scipy.stats.norm.cdf(np.r_[-np.inf, values[:-1] + 0.5, np.inf], np.float32(mean), np.exp(log_std))
    log_probs = [rg.distributions.RoundedNormal(mean, log_std, low, low + width).log_prob(x) for x in values]
    np.testing.assert_allclose(np.exp(log_probs), np.diff(edges), atol=1e-4)
    assert np.isfinite(log_probs).all()


@pytest.mark.slow
def test_privileged_entries_reach_the_critic_and_never_the_policy():
    def reset(key):
        luck = jax.random.normal(key)
        return luck, {"state": jnp.ones(1), "privileged_state": luck}

    env = rg.Env(reset, lambda luck, a, key: (luck, reset(key)[1], luck * (1 + a), True), rg.spaces.Discrete(2), 1)
    problem = rg.episodes(env)
    run = rg.train(
        optax.chain(rg.score_function(rg.with_critic(problem), 64), optax.sgd(0.1)), problem.init(KEY), KEY, 20
    )
    assert run.params.weights["Dense_0"]["kernel"].shape[0] == 1
    seen = problem.policy(run.params, {"state": [1], "privileged_state": 3})
    np.testing.assert_array_equal(seen.logits, problem.policy(run.params, {"state": [1]}).logits)
    memory = run.state[0].memory
    values = [critics.Linear().value(memory.critic, jnp.array([luck, 0, 0])) for luck in (-1.0, 1.0)]
    assert values[1] - values[0] == pytest.approx(3, abs=0.6)
    assert rg.episodes(env, privileged=()).init(KEY).weights["Dense_0"]["kernel"].shape[0] == 2


@pytest.mark.parametrize(
    ("shape", "kernel"),
    [
        ((4, 84, 84), (8, 8, 4)),
        ((84, 84, 4), (8, 8, 4)),
        ((84, 84), (8, 8, 1)),
        ((2, 64, 64, 3), (8, 8, 6)),
        ((10, 10, 4), (3, 3, 4)),
    ],
)
def test_frames_in_any_layout_get_convolutions(shape, kernel):
    problem = rg.episodes(bandit(rg.spaces.Discrete(2), jnp.sum, lambda key: jnp.zeros(shape, jnp.uint8)))
    params = jax.eval_shape(problem.init, KEY)
    assert params.weights["Conv_0"]["kernel"].shape[:3] == kernel
    assert params.statistics["observations"]["mean"].shape == kernel[2:]


@hypothesis.settings(max_examples=8)
@hypothesis.given(
    *[st.tuples(st.integers(1, 4), st.integers(1, 4))] * 2, st.sampled_from(["SAME", "VALID", [(2, 0), (1, 3)]])
)
def test_a_convolution_as_a_product_is_the_convolution(size, strides, padding):
    images, layer = (
        np.random.default_rng(0).normal(size=(2, 9, 7, 3)),
        nn.Conv(2, size, strides, padding, precision="highest"),
    )

    def both():
        variables = layer.init(KEY, images)
        return networks.pure(layer).apply(variables["params"], {}, images), layer.apply(variables, images)

    traced = jax.jit(both).trace()
    assert str(traced.jaxpr).count("conv_general_dilated[") == (2 if devices.on_cpu() else 3)
    np.testing.assert_allclose(*traced.lower().compile()(), atol=1e-5)


class Untidy(Layers):
    def __init__(self, rngs):
        super().__init__(rngs)
        self.gain, self.cache = nnx.Variable(1.0), nnx.Cache(None)

    def __call__(self, x):
        return self.gain * super().__call__(x)


@pytest.mark.slow
def test_an_nnx_policy_with_a_plain_number_and_an_empty_cache():
    problem = rg.episodes(bandit(rg.spaces.Discrete(2), lambda a: a), Untidy(nnx.Rngs(0)))
    assert rg.evaluate(problem, learned(problem), KEY, 100).mean > 1.9


@pytest.mark.parametrize("method", ["adamw", pytest.param("auto", marks=pytest.mark.slow)])
def test_only_the_params_of_an_nnx_module_used_as_theta_are_trained(method):
    model, rows = Untidy(nnx.Rngs(0)), np.random.default_rng(0).normal(size=(32, 3))
    problem = rg.finite_sum(lambda model, x: jnp.sum((model(x) - x[:2] - 1) ** 2), rows)
    methods = {
        "adamw": optax.chain(rg.score_function(problem, 32), optax.adamw(0.03)),
        "auto": rg.auto(problem, rg.prox.l1(1e-3)),
    }
    run = rg.train(methods[method], model, KEY, 400)
    assert run.history["reward"][-1] > -0.01
    assert (run.params.gain[...], run.params.norm.mean[...].tolist(), run.params.norm.var[...].tolist()) == (
        1,
        [0] * 4,
        [1] * 4,
    )
    nnx.update(model, nnx.state(run.params, nnx.Param))
    assert model(rows).shape == (32, 2)  # the user's own still has its dropout
