import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from mdp.models import M_REWARDS, M_TRANSITIONS, tables, three_states

from regrew import mdp

SLOTS = np.broadcast_to([2, 1, 0], (3, 2, 3))


def changed(table, index, value):
    table = np.array(table, float)
    table[index] = value
    return table


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"discount": 1.5}, r"discount must be in \[0, 1\]; got 1.5"),
        ({"discount": -0.1}, "discount must be in"),
        ({"discount": np.nan}, "discount must be in"),
        ({"transitions": changed(M_TRANSITIONS, (2, 1), [0.45, 0.9, 0.45])}, "1.8 at state 2, action 1"),
        (
            {"transitions": changed(M_TRANSITIONS, (1, 0), [1.5, -0.5, 0])},
            "non-negative.*-0.5 at state 1, action 0",
        ),
        ({"transitions": M_TRANSITIONS.transpose(1, 0, 2)}, r"layout \(S, A, S\)"),
        ({"transitions": [[[1]], [[1, 0]]]}, "transitions must be numbers, in rows of one shape"),
        ({"rewards": M_REWARDS.T}, r"rewards must be \(S, A\)"),
        (
            {"rewards": changed(M_REWARDS, (0, 1), np.nan)},
            "rewards must be finite; got nan at state 0, action 1",
        ),
        ({"initial": [1, 1, 0]}, "initial must sum to 1"),
        ({"initial": 0}, r"initial must be \(S,\)"),
    ],
)
def test_bad_tables_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        mdp.Tabular(**{"transitions": M_TRANSITIONS, "rewards": M_REWARDS, "discount": 0.9} | arguments)


@pytest.mark.parametrize("state", [3, -1, 0.5])
def test_a_successor_must_be_a_state(state):
    with pytest.raises(ValueError, match="next_states must be whole numbers from 0 to 2"):
        mdp.Tabular.sparse(changed(SLOTS, (1, 1, 0), state), M_TRANSITIONS, M_REWARDS, 0.9)


def test_ten_float32_tenths_are_a_distribution():
    model = mdp.Tabular(np.full((10, 1, 10), 0.1, np.float32), np.ones((10, 1)), 0.9)
    np.testing.assert_allclose(model.initial, 0.1)


def test_lists_integers_and_float64_give_the_same_model():
    swap = np.array([[[0, 1]], [[1, 0]]])
    clean = mdp.Tabular(jnp.asarray(swap, float), jnp.array([[1.0], [2.0]]), 0.5)
    for transitions in (swap, swap.tolist(), swap.astype(float), swap.astype(bool)):
        other = mdp.Tabular(transitions, [[1], [2]], 0.5)
        jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), other, clean)


@pytest.mark.parametrize("sparse", [False, True])
def test_samples_follow_the_tables(sparse):
    arguments = M_REWARDS, 0.9, [0.2, 0, 0.8]
    model = (
        mdp.Tabular.sparse(SLOTS, M_TRANSITIONS[..., ::-1], *arguments)
        if sparse
        else mdp.Tabular(M_TRANSITIONS, *arguments)
    )
    np.testing.assert_allclose(model.transitions, M_TRANSITIONS, atol=1e-7)
    draw = jax.jit(jax.vmap(lambda key: (model.sample_start(key), model.sample_next(1, 1, key))))
    samples = draw(jax.random.split(jax.random.key(0), 4000))
    for drawn, expected in zip(samples, np.array([[0.2, 0, 0.8], [0, 0.4, 0.6]]), strict=True):
        stderr = np.sqrt(expected * (1 - expected) / 4000)
        assert (np.abs(np.bincount(drawn) / 4000 - expected) <= 4 * stderr).all()


def test_a_batch_of_models_needs_vmap():
    with pytest.raises(ValueError, match="vmap"):
        mdp.solve(jax.tree.map(lambda leaf: np.stack([leaf, leaf]), three_states()))


def test_generators_follow_their_descriptions():
    transitions, rewards = tables(mdp.chain(3))
    np.testing.assert_allclose(transitions[1], [[0.8, 0, 0.2], [0.2, 0, 0.8]], atol=1e-7)
    np.testing.assert_allclose(rewards[2], [3.6, 8.4], rtol=1e-6)

    transitions, rewards = tables(mdp.river_swim(3))
    np.testing.assert_allclose(transitions[:, 1], [[0.4, 0.6, 0], [0.05, 0.6, 0.35], [0, 0.4, 0.6]], atol=1e-7)
    np.testing.assert_allclose(rewards, [[0.005, 0], [0, 0], [0, 1]], atol=1e-7)

    transitions, _ = tables(mdp.grid_world(2, 3, walls=[(0, 1)]))
    np.testing.assert_allclose(transitions[0, 1], [0.9, 0, 0, 0.1, 0, 0], atol=1e-7)
    with pytest.raises(ValueError, match="walls"):
        mdp.grid_world(2, 3, walls=[(1, 2)])


def test_an_environment_without_a_table_is_refused():
    with pytest.raises(TypeError, match=r"unwrapped\.P"):
        mdp.from_gymnasium(gymnasium.make("CartPole-v1"), 0.9)
