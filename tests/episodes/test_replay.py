"""Stored steps, the critic of actions, and the two stages of `auto`."""

import sys

import flax.linen as nn
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import operations
import optax
import pytest
from cases import KEY
from hypothesis import given
from hypothesis import strategies as st

import regrew as rg
from regrew.episodes import action_values, buffer, critics, exploration
from regrew.episodes.moments import Moments
from regrew.problems.lanes import Lanes

ENDS = st.lists(st.sampled_from(["goes on", "goes on", "terminates", "is cut"]), min_size=12, max_size=12)


@jax.jit
def targets(rows):
    """Writes three segments of 4 steps to a ring of 8, and reads the oldest 5 steps that it keeps."""
    ring = buffer.empty(jax.tree.map(lambda leaf: leaf[0], rows), 8)
    for segment in range(3):
        ring = buffer.written(ring, jax.tree.map(lambda leaf, at=4 * segment: leaf[at : at + 4], rows), segment)
    return buffer.sample(ring, jnp.arange(4, 9)[:, None] % 8, 3, 0.5), buffer.positions(ring, 3, 4, KEY[None], (99,), 3)


@given(ENDS)
def test_a_target_sums_its_own_episodes_rewards(ends):
    times = [0]
    for end in ends[:-1]:
        times.append(times[-1] + 1 if end == "goes on" else 0)
    steps, last = np.arange(12.0)[:, None], np.array([end == "terminates" for end in ends])[:, None]
    found, positions = jax.device_get(targets(buffer.Ring(steps, steps, steps[..., None], np.c_[times], last)))
    assert set(positions.ravel()) == {4, 5, 6, 7, 0}
    for row, first in enumerate(range(4, 9)):
        total, weight, step = 0, 1, first
        while step < first + 3 and ends[step] != "is cut" and weight:
            total, weight, step = total + weight * step, weight / 2 * (ends[step] == "goes on"), step + 1
        assert found.known[row, 0] == (step > first)
        assert (found.rewards[row, 0, 0], found.discount[row, 0]) == (total, weight)
        assert not weight or found.later_observation[row, 0] == step


def delayed(actions, pay):
    """Each step pays for the action before it."""

    def step(state, action, key):
        return (owed := 1.0 * pay(action)), owed, state, False

    return rg.Env(lambda key: (0.0, 0.0), step, actions, 10)


@pytest.mark.parametrize(
    ("actions", "pay", "best"),
    [
        (rg.spaces.Box(285, 305, (1,)), lambda a: -1e6 * (a[0] - 297) ** 2, [297]),
        pytest.param(rg.spaces.Discrete(12, 3), lambda a: -jnp.abs(a - 9), 9, marks=pytest.mark.slow),
        pytest.param(rg.spaces.MultiDiscrete([2, 3]), lambda a: 1e-3 * (a[1] - a[0]), [0, 2], marks=pytest.mark.slow),
        pytest.param(rg.spaces.MultiBinary(2), lambda a: 1.0 * a[0] - a[1], [1, 0], marks=pytest.mark.slow),
    ],
)
def test_replay_finds_the_best_action_in_any_units(actions, pay, best):
    problem = rg.episodes(delayed(actions, pay))
    stored = rg.replay(problem, 8, updates=8, minibatch=64, memory=2**16, critic=Features())
    run = rg.train(rg.reuse(stored, 8, optax.adam(1e-3), minibatches=8), problem.init(KEY), KEY, 300)
    np.testing.assert_allclose(problem.policy(run.params, 0.0).mode(), best, rtol=0.003)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(run.state.memory.lanes.rows[2])) <= 2**16


@pytest.mark.slow
def test_thirty_inputs_of_noise_do_not_stop_a_pole_from_being_balanced():
    class Noisy(gymnasium.ObservationWrapper):
        def observation(self, observation):
            return np.concatenate([observation, self.np_random.normal(size=30)])

    def make():
        env = Noisy(gymnasium.make("CartPole-v1"))
        env.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (34,), np.float64)
        return env

    problem = rg.episodes(make)
    run = rg.train(rg.auto(problem), problem.init(KEY), KEY, env_steps=30_000)
    assert rg.evaluate(problem, run.params, KEY, 16).mean > 400  # a critic with no gates gives 200


@pytest.mark.parametrize("ends_early", [False, True])
def test_late_noise_is_held_only_while_episodes_end_early(ends_early):
    hold = exploration.noise_filter(KEY, Lanes(400), jnp.ones(2), jnp.array(ends_early), jnp.array(1e7), 32)
    noise = hold(jax.random.normal(KEY, (32, 400, 2)))
    assert np.mean(noise[0] == noise[1]) == pytest.approx(0.15 * ends_early, abs=0.04)


@pytest.mark.slow
def test_a_cost_shapes_the_critics_features_only_as_far_as_it_is_priced():
    def features(cost, price):
        problem = rg.episodes(delayed(rg.spaces.Discrete(3), lambda a: a), cost=cost)
        problem = rg.replay(problem, 8, updates=30, minibatch=32, memory=2**14, critic=Features())
        params, lanes = problem.init(KEY), problem.lanes(8)
        draw = jax.jit(lambda price: problem.at_prices(price).draw(params, problem.start(params, lanes), KEY, lanes))
        return [draw(one)[0].critic.network["Dense_0"]["kernel"] for one in price]

    (alone,), costly = features(None, [None]), features(lambda obs, action, after: obs == 1, [0.0, 10.0])
    free, priced = (np.linalg.norm(kernel - alone) for kernel in costly)
    assert free < priced / 10


def test_of_two_critics_a_target_takes_the_lesser_reward_and_the_mean_cost():
    problem = rg.episodes(delayed(rg.spaces.Box(-1, 1, (1,)), lambda a: a[0]))
    critic, state = rg.replay(problem).credit.critic, action_values.Situation(jnp.zeros((1, 1)), jnp.zeros(1))
    pair = zip(critic.init(KEY, jnp.zeros(1), 2), ([1.0, 3.0], [2.0, 4.0]), strict=True)
    weights = [own._replace(head=own.head.at[-1, 0, 0].set(jnp.array(values))) for own, values in pair]
    policy = problem.policy(problem.init(KEY), jnp.zeros(1))
    assert critic.of_policy(weights, state, policy, jnp.zeros((1, 1))).tolist() == [[1, 3.5]]


class Features(nn.Module):
    @nn.compact
    def __call__(self, *inputs):
        return nn.relu(nn.Dense(32)(jnp.concatenate(list(map(jnp.ravel, inputs)))))


@pytest.mark.slow
def test_devices_give_the_run_of_one_and_a_checkpoint_holds_the_stored_steps(tmp_path):
    problem = rg.replay(rg.episodes("Pendulum-v1", nn.Dense(1)), 4, updates=2, memory=2**14, critic=Features())

    def trained(problem, steps, **options):
        method = optax.chain(rg.score_function(problem, 6), optax.sgd(1e-4))
        return rg.train(method, problem.init(KEY), KEY, steps, **options).params.log_std

    whole, _ = trained(problem, 6), trained(problem, 3, checkpoint=tmp_path)
    np.testing.assert_array_equal(trained(problem, 6, checkpoint=tmp_path), whole)
    np.testing.assert_allclose(trained(rg.shard(problem, jax.make_mesh((4,), ("batch",))), 6), whole, rtol=1e-4)


@pytest.mark.slow
def test_a_sweep_too_large_to_keep_its_stored_steps_returns_the_rest(tmp_path, monkeypatch):
    problem = rg.replay(rg.episodes("Pendulum-v1", nn.Dense(1)), 4, updates=2, memory=2**14, critic=Features())
    method = optax.chain(rg.score_function(problem, 6), optax.sgd(1e-4))
    monkeypatch.setattr(sys.modules["regrew.training.sweep"], "_MOST_STORED_BYTES", 2**15)
    whole = rg.sweep(method, problem.init, KEY, 3, seeds=3, keep_state=True)
    for _ in range(2):
        light = rg.sweep(method, problem.init, KEY, 3, seeds=3, checkpoint=tmp_path)
        np.testing.assert_allclose(light.runs.params.log_std, whole.runs.params.log_std, rtol=1e-6)
    np.testing.assert_array_equal(rg.load_run(tmp_path).params.log_std, light.runs.params.log_std)
    with pytest.raises(ValueError, match="keep_state=True"):
        rg.train(method, light[0], KEY, 1)


def test_what_replay_cannot_do_is_named():
    problem = rg.episodes(delayed(rg.spaces.Discrete(2), lambda a: a))
    with pytest.raises(ValueError, match="one batch takes"):
        rg.score_function(rg.replay(problem, memory=100), 8).init(problem.init(KEY))
    with pytest.raises(ValueError, match="returns logits or a mean"):
        rg.replay(rg.episodes(problem.env, entropy=0.1))


def scripted(rewards):
    """A method that takes 10 environment steps, earns `rewards` of its own steps so far, and moves θ by that."""

    def report(count):
        counts = {"samples": rg.extend.Count.of(count), "env_steps": rg.extend.Count.of(10 * count)}
        return rg.extend.Report({"reward": rewards(1.0 * count)}, counts)

    def update(updates, state, params, **extra):
        return rewards(1.0 * state[0]), (state[0] + 1, report(state[0] + 1))

    return optax.GradientTransformationExtraArgs(lambda params: (jnp.int32(0), report(jnp.int32(0))), update)


@pytest.mark.parametrize(
    ("rewards", "switch"),
    [
        (lambda t: t, (400, 400)),
        (lambda t: 0 * t, (100, 100)),
        (lambda t: jnp.minimum(t, 150), (225, 340)),
        (lambda t: -t, (20, 20)),
    ],
    ids=["rising", "flat", "rising, then flat", "falling"],
)
def test_a_stage_ends_when_its_reward_stops_rising(rewards, switch):
    method = rg.staged(scripted(rewards), scripted(lambda t: 0 * t - 1), after=1000, trial=200)
    run = rg.train(method, 0.0, KEY, 400)
    first = (run.history["stage"] == 1).sum()
    assert switch[0] <= first <= switch[1]
    assert run.history["env_steps"].tolist() == list(range(10, 4001, 10))
    assert run.params == rewards(np.arange(first)).sum() - (400 - first)
    assert jax.jit(lambda key: rg.train(method, 0.0, key, 400).params)(KEY) == run.params


@pytest.mark.slow
def test_lambda_rises_only_where_it_gives_a_bias():
    def gap(env):
        problem = rg.with_critic(rg.episodes(env, nn.Dense(2, kernel_init=nn.initializers.zeros)), gae_lambda="auto")
        method = optax.chain(rg.score_function(problem, 16), optax.sgd(0))
        return rg.train(method, problem.init(KEY), KEY, 60).state[0].memory.evidence.gap

    assert gap(operations.saving(100)) < 1e-3
    assert gap(operations.offset(0)) >= 0.02


@pytest.mark.slow
def test_a_network_as_the_critic_of_states_learns_the_values_in_any_units():
    problem = rg.episodes(operations.offset(1e4, 10), nn.Dense(2, kernel_init=nn.initializers.zeros))
    judged = rg.with_critic(problem, critic=Features())
    memory = rg.train(optax.chain(rg.score_function(judged, 16), optax.sgd(0)), problem.init(KEY), KEY, 200).state[0][0]
    for left in (2.0, 9.0):
        value = judged.credit.critic.value(memory.critic, memory.inputs.standard(jnp.array([left, 10 - left])))
        np.testing.assert_allclose(value, left * 10_000.5, rtol=0.01)


@pytest.mark.slow
def test_a_critic_learns_no_slope_from_the_luck_of_a_few_episodes():
    """What a random walk has still to gain is independent of where it is, but a fit to one walk has a slope near −1."""
    walks = np.random.default_rng(0).normal(0, 0.15, (600, 64, 1, 1)).cumsum(1).astype(np.float32)
    critic = critics.as_critic(nn.Sequential([nn.Dense(256), nn.relu]))

    def fit(state, walk):
        state = critic.fit(state, walk, walk[-1] - walk, jnp.ones((64, 1)), rg.extend.Lanes(1))
        return state, critic.value(state, jnp.ones(1)) - critic.value(state, jnp.zeros(1))

    assert abs(jax.lax.scan(fit, critic.start(1, 1), walks)[1][300:].mean()) < 0.04  # −0.14 with no pool


@given(st.lists(st.floats(-100, 100, width=32), min_size=6, max_size=6), st.integers(0, 3))
def test_statistics_weigh_each_value_by_a_power_of_its_time(values, recency):
    moments, weights = Moments.start(()), np.diff(np.arange(7.0) ** (recency + 1))
    for value in values:
        moments = moments.updated(jnp.full((1, 1), value), jnp.ones((1, 1)), rg.extend.Lanes(1), recency=recency)
    mean = np.average(values, weights=weights)
    spread = np.average((values - mean) ** 2, weights=weights) ** 0.5
    np.testing.assert_allclose([moments.mean, moments.spread], [mean, spread], atol=2e-3)


@pytest.mark.slow
def test_auto_ends_on_the_stated_return_which_a_discount_would_lose():
    problem = rg.episodes(operations.saving(100))
    run = rg.train(rg.auto(problem), problem.init(KEY), KEY, env_steps=600_000)
    assert run.history["reward"][run.history["stage"] == 1][-1] < 125  # which a coin earns
    assert rg.evaluate(problem, run.params, KEY, 100).mean > 0.99 * 150


@pytest.mark.slow
@pytest.mark.parametrize("critic", [rg.with_critic, lambda problem: rg.replay(problem, 8, updates=8, minibatch=64)])
def test_a_critic_reads_the_trunk_and_never_moves_it(critic):
    env = delayed(rg.spaces.Discrete(2), lambda a: a)
    trunk = nn.Sequential([lambda x: jnp.stack([x, 1.0, 2.0]), nn.Dense(2), nn.tanh])
    problem = rg.episodes(env, nn.Dense(2), trunk=trunk, frozen="trunk")
    start = problem.init(KEY)
    run = rg.train(rg.reuse(critic(problem), 8, optax.adam(1e-2), minibatches=4), start, KEY, 100)
    assert problem.policy(run.params, 0.0).log_prob(1) > np.log(0.9)
    layer, policy = start.statistics["network"]["frozen"]["trunk"]["layers_1"], problem.runner.policy
    expected = np.tanh(np.array([0.5, 1, 2]) @ layer["kernel"] + layer["bias"])
    np.testing.assert_allclose(policy.for_critic(run.params, 0.5), expected, rtol=1e-6)
    assert policy.critic_view.example.shape == (2,)


def paid_its_action(horizon, longest=np.inf):
    def step(time, action, key):
        return time + 1, jnp.zeros(1), action[0], time + 1 >= longest

    return rg.Env(lambda key: (0, jnp.zeros(1)), step, rg.spaces.Box(0, 1, (1,)), horizon)


@pytest.mark.slow
def test_the_critic_looks_further_once_the_return_is_flat_unless_episodes_end_early():
    def decay_after(env, *steps):
        problem = rg.replay(rg.episodes(env), updates=1, minibatch=8)
        method = optax.chain(rg.score_function(problem, 8), optax.sgd(0))
        runs = [rg.train(method, problem.init(KEY), KEY, env_steps=count) for count in steps]
        return [run.state[0].memory.foresight.decay for run in runs]

    assert decay_after(paid_its_action(500), 50_000, 400_000) == pytest.approx([0.99, 1 - 1 / 500])
    assert decay_after(paid_its_action(500, longest=400), 400_000) == pytest.approx([0.99])


@pytest.mark.slow
@pytest.mark.thorough
def test_a_swimmer_finds_the_stroke_that_a_discount_hides():
    """With a decay of 0.99 throughout, it earns about 45."""
    pytest.importorskip("mujoco")
    problem = rg.episodes("Swimmer-v5")
    run = rg.train(rg.auto(problem), problem.init(KEY), KEY, env_steps=300_000)
    assert rg.evaluate(problem, run.params, KEY, 8).mean > 120
