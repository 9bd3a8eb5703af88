import json

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import KEY
from flax import nnx
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import regrew as rg

pytest.importorskip("onnxruntime")
import onnx
import onnxruntime

pytestmark = pytest.mark.slow
RANDOM = np.random.default_rng(0)


def env(observation, actions):
    return rg.Env(lambda key: (0, observation), lambda state, action, key: (0, observation, 1.0, False), actions, 3)


def shaken(params, size=0.3):
    """Returns weights that are far from their start, so that every part of the network matters."""
    return params._replace(
        weights=jax.tree.map(lambda w: w + RANDOM.normal(0, size, w.shape).astype(w.dtype), params.weights)
    )


def run(exported, **inputs):
    onnx.checker.check_model(exported.path, full_check=True)
    return onnxruntime.InferenceSession(exported.path).run(None, inputs)


def matrices(exported):
    return sorted(
        tuple(t.dims) for t in onnx.load(exported.path).graph.initializer if len(t.dims) == 2 and t.dims[0] > 1
    )


def test_the_file_holds_the_statistics_and_the_bounds_and_reports_the_mode(tmp_path):
    problem = rg.episodes("Pendulum-v1", horizon=20, cost=lambda obs, action, after: jnp.abs(action[0]))
    params = shaken(rg.train(rg.reuse(problem, 4, rg.proximal(None, 0.0)), problem.init(KEY), KEY, 1).params, 0.15)
    exported, observations = rg.export(problem, params, tmp_path / "new" / "policy.onnx"), RANDOM.normal(0, 3, (200, 3))
    (actions,) = run(exported, observation=observations.astype(np.float32))
    np.testing.assert_allclose(actions, problem.policy(params, observations).mode(), atol=1e-5)
    assert 0.05 < np.mean(np.abs(actions) == 2) < 0.95
    greedy, sampling = (rg.evaluate(problem, params, KEY, 16, greedy=greedy) for greedy in (True, False))
    assert (exported.mode.mean, exported.mode.cost) == (greedy.mean, greedy.cost) != (sampling.mean, sampling.cost)
    assert exported.size == exported.path.stat().st_size
    assert jnp.cumsum(jnp.ones((2, 1)), 0).tolist() == [[1], [2]]  # JAX is left as it was


@pytest.mark.parametrize(
    ("observations", "actions", "network"),
    [
        (RANDOM.normal(size=(9, 12)).astype(np.float32), rg.spaces.Discrete(9, 3), None),
        (RANDOM.normal(size=(9, 2, 3)).astype(np.float32), rg.spaces.MultiDiscrete([2, 5]), None),
        (RANDOM.normal(size=(9, 3)).astype(np.float32), rg.spaces.MultiBinary((2, 2)), None),
        (RANDOM.integers(9, size=(9, 3), dtype=np.int32), rg.spaces.Box(0, 20, (2,), integer=True), None),
        (RANDOM.integers(2, size=(9, 10, 10, 4)).astype(bool), rg.spaces.Discrete(3), None),
        (RANDOM.integers(256, size=(3, 4, 52, 52), dtype=np.uint8), rg.spaces.Discrete(3), None),
        (
            RANDOM.normal(size=(9, 3)).astype(np.float32),
            rg.spaces.Box(-1, 1, (2,)),
            nnx.Sequential(
                nnx.Linear(3, 8, rngs=nnx.Rngs(0)),
                nnx.LayerNorm(8, rngs=nnx.Rngs(1)),
                nnx.gelu,
                nnx.Linear(8, 2, rngs=nnx.Rngs(2)),
            ),
        ),
    ],
)
def test_every_kind_of_observation_and_action(observations, actions, network, tmp_path):
    problem = rg.episodes(env(observations[0], actions), network)
    params = shaken(problem.init(KEY), 0.1)
    (found,) = run(rg.export(problem, params, tmp_path / "policy.onnx", samples=0), observation=observations)
    np.testing.assert_allclose(found, problem.policy(params, observations).mode(), atol=1e-5)


def test_a_dict_has_an_input_for_each_entry_that_the_policy_sees(tmp_path):
    x, mask = (
        RANDOM.normal(size=(30, 3)).astype(np.float32),
        RANDOM.permuted(np.tile([True, True, False, False], (30, 1)), axis=1),
    )
    problem = rg.episodes(env({"x": x[0], "action_mask": mask[0], "privileged": x[0]}, rg.spaces.Discrete(4)))
    params = shaken(problem.init(KEY))
    exported = rg.export(problem, params, tmp_path / "policy.onnx", samples=0)
    (found,) = run(exported, **{"observation/x": x, "observation/action_mask": mask})
    np.testing.assert_array_equal(found, problem.policy(params, {"x": x, "action_mask": mask}).mode())
    assert mask[np.arange(30), found].all()


def test_a_recurrent_policy_follows_jax_through_an_episode(tmp_path):
    class Remembering(nn.Module):
        @nn.compact
        def __call__(self, carry, observation):
            carry, hidden = nn.LSTMCell(8)(carry, observation)
            return carry, nn.Dense(1)(hidden)

    problem = rg.episodes("Pendulum-v1", Remembering(), carry=(jnp.zeros(8), jnp.ones(8)))
    params, carry = shaken(problem.init(KEY)), None
    exported = rg.export(problem, params, tmp_path / "policy.onnx", samples=0)
    kept = {
        entry.key: np.float32([json.loads(entry.value)])
        for entry in onnx.load(exported.path).metadata_props
        if "carry" in entry.key
    }
    for observation in RANDOM.normal(size=(5, 3)).astype(np.float32):
        carry, distribution = problem.policy(params, observation, carry)
        action, kept["carry/0"], kept["carry/1"] = run(exported, observation=observation[None], **kept)
        np.testing.assert_allclose(action[0], distribution.mode(), atol=1e-5)


@settings(max_examples=6, phases=[Phase.generate])
@given(st.integers(0, 999), st.sampled_from([nn.relu, nn.tanh, nn.elu, nn.swish, nn.gelu]))
def test_what_is_switched_off_is_removed(tmp_path_factory, seed, activation):
    network = nn.Sequential([nn.Dense(16), activation, nn.Dense(16), activation, nn.Dense(2)])
    problem = rg.episodes(env(np.zeros(10, np.float32), rg.spaces.Box(-9, 9, (2,))), network, normalize=True)
    params, random = shaken(problem.init(KEY)), np.random.default_rng(seed)
    first, second, third = (params.weights[f"layers_{index}"] for index in (0, 2, 4))
    inputs, units, later = (random.permutation(size) for size in (10, 16, 16))
    first["kernel"] = first["kernel"].at[inputs[:7]].set(0).at[:, units[:3]].set(0)  # those units are constants
    second["kernel"], third["kernel"] = second["kernel"].at[units[3:8]].set(0), third["kernel"].at[later[:11]].set(0)
    exported = rg.export(problem, params, tmp_path_factory.mktemp("export") / "policy.onnx", samples=0)
    assert matrices(exported) == [(3, 8), (5, 2), (8, 5)]
    observations = random.normal(size=(20, 10)).astype(np.float32)
    np.testing.assert_allclose(
        run(exported, observation=observations)[0], problem.policy(params, observations).mode(), atol=1e-5
    )


def test_scattered_zeros_take_no_room(tmp_path):
    network = nn.Sequential([nn.Dense(256), nn.relu, nn.Dense(256), nn.relu, nn.Dense(1)])
    problem, observations = rg.episodes("Pendulum-v1", network), RANDOM.normal(size=(20, 3)).astype(np.float32)
    sparse = rg.prox.sparsity(zeros=0.95).prox(dense := shaken(problem.init(KEY), 0.1))
    small, large = (
        rg.export(problem, params, tmp_path / f"{n}.onnx", samples=0) for n, params in enumerate([sparse, dense])
    )
    assert small.size < large.size / 8
    np.testing.assert_allclose(
        run(small, observation=observations)[0], problem.policy(sparse, observations).mode(), atol=1e-5
    )


def test_an_operation_that_cannot_be_converted_is_named_and_nothing_is_written(tmp_path):
    def in_python(x):
        return jax.pure_callback(np.sin, x, x, vmap_method="expand_dims")

    problem, path = rg.episodes("Pendulum-v1", nn.Sequential([in_python, nn.Dense(1)])), tmp_path / "policy.onnx"
    path.write_text("an earlier policy")
    with pytest.raises(ValueError, match="pure_callback"):
        rg.export(problem, problem.init(KEY), path)
    assert path.read_text() == "an earlier policy"


def test_a_float_that_starts_as_the_integer_0_is_a_float_in_the_file(tmp_path):
    env = rg.Env(lambda key: (0, 0), lambda x, action, key: (x + 0.5, x + 0.5, 1.0, False), rg.spaces.Box(-9, 9), 3)
    problem = rg.episodes(env)
    params = shaken(problem.init(KEY))
    (found,) = run(rg.export(problem, params, tmp_path / "policy.onnx", samples=0), observation=np.float32([0.5]))
    np.testing.assert_allclose(found[0], problem.policy(params, 0.5).mode(), atol=1e-5)
