"""Trees, patterns, kinds of input, errors, and measures of stationarity."""

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from regrew import prox
from regrew.core.params import PolicyParams
from regrew.prox.leaves import flatten


def lists(tree):
    return jax.tree.map(lambda leaf: np.asarray(leaf, float).round(6).tolist(), tree)


def zeroed(regularizer, params):
    ones = jax.tree.map(jnp.ones_like, params)
    return {path for path, leaf in flatten(regularizer.prox(ones)).items() if not leaf.any()}


def test_scalar_bounds_cover_a_tree():
    assert lists(prox.box(0, 1).prox({"w": [-1, 2], "b": 0.5})) == {"w": [0, 1], "b": 0.5}


def test_simplex_acts_on_rows_and_with_none_on_the_whole_tree():
    params = {"a": [[2, 0], [1, 1]], "b": [[0, 3]]}
    assert lists(prox.simplex().prox(params)) == {"a": [[1, 0], [0.5, 0.5]], "b": [[0, 1]]}
    assert lists(prox.simplex(None, 2).prox(params)) == {"a": [[0.5, 0], [0, 0]], "b": [[0, 1.5]]}


def test_a_row_may_span_axes():
    x = np.random.default_rng(0).normal(size=(2, 3, 4))
    expected = x / np.sqrt((x**2).sum((0, 2), keepdims=True))
    np.testing.assert_allclose(prox.sphere(1, (0, 2)).prox(x), expected, rtol=1e-5)


def test_groups_may_span_leaves():
    regularizer = prox.group_lasso(1, groups={"kernel": [[0, 1]], "bias": [0, 1]})
    result = regularizer.prox({"kernel": [[3, 0.3]], "bias": [4, 0.4]})
    assert lists(result) == {"kernel": [[2.4, 0]], "bias": [3.2, 0]}


def test_strengths_may_be_traced_and_regularizers_are_pytrees():
    params, expected = (jnp.array([1, -0.2]), jnp.array([2.0])), ([0.5, 0], [1.5])
    assert lists(jax.jit(lambda strength: prox.l1(strength).prox(params))(0.5)) == expected
    assert lists(jax.jit(lambda regularizer: regularizer.prox(params))(prox.l1(0.5))) == expected


def test_matrices_may_be_traced():
    matrix, x = np.array([[2.0, 1.0], [1.0, 3.0]]), np.array([1.0, -2.0])
    for make in (
        prox.quadratic,
        lambda matrix: prox.affine(matrix[:1], [1.0]),
        lambda matrix: prox.polyhedron(matrix, [-1, 0]),
    ):
        traced = jax.jit(lambda matrix, make=make: (make(matrix).prox(x), make(matrix).value(x)))(matrix)
        chex.assert_trees_all_close(traced, (make(matrix).prox(x), make(matrix).value(x)), atol=1e-5)


def test_settings_may_be_trees_or_their_prefixes():
    params = {"a": {"w": [3.0], "b": [3.0]}, "c": [3.0]}
    assert lists(prox.l1({"a": 1, "c": [2]}).prox(params)) == {"a": {"w": [2], "b": [2]}, "c": [1]}
    assert lists(prox.box({"a": 4, "c": 0}, 5).prox(params)) == {"a": {"w": [4], "b": [4]}, "c": [3]}


@pytest.mark.parametrize("convert", [list, np.array, jnp.array, lambda x: np.array(x, float)])
def test_all_kinds_of_array_give_the_same_result(convert):
    result = prox.l1(convert([1, 2])).shift(convert([0, 1])).prox(convert([3, -2]), np.float64(0.5))
    assert result.dtype == jnp.float32 and lists(result) == [2.5, -1]


def test_each_leaf_keeps_its_dtype(float64):
    params = [jnp.full(2, 3, dtype) for dtype in (jnp.bfloat16, jnp.float32, jnp.float64)]
    chex.assert_trees_all_equal_dtypes((prox.l1(np.ones(2)) + prox.l2_ball(1)).prox(params), params)


def test_patterns_pick_the_same_leaves_in_linen_and_nnx():
    class Network(nnx.Module):
        def __init__(self):
            self.layers_0, self.layers_1 = (nnx.Linear(2, 2, rngs=nnx.Rngs(0)) for _ in range(2))

    linen = jax.eval_shape(nn.Sequential([nn.Dense(2), nn.Dense(2)]).init, jax.random.key(0), jnp.ones(2))
    for params in (linen["params"], nnx.state(nnx.eval_shape(Network))):
        erase = prox.l1(9)
        assert zeroed(erase.on("kernel"), params) == {"layers_0/kernel", "layers_1/kernel"}
        assert zeroed(erase.on("layers_*/bias$"), params) == {"layers_0/bias", "layers_1/bias"}
        assert zeroed(erase.on("layers_1").on("kernel|scale"), params) == {"layers_1/kernel"}


def test_a_pattern_matches_whole_parts_of_a_path():
    assert zeroed(prox.l1(9).on("Dense_1"), {"Dense_1": 1.0, "Dense_10": 1.0}) == {"Dense_1"}


def test_a_policy_offers_its_weights_and_by_name_its_spread():
    params = PolicyParams({"w": jnp.ones(2)}, jnp.ones(2), {"mean": jnp.ones(2), "count": jnp.int32(3)})
    assert lists(prox.l1(9).prox(params)) == lists(params._replace(weights={"w": jnp.zeros(2)}))
    assert zeroed(prox.l1(9).on("log_std"), params) == {"log_std"}
    assert prox.l1(1).on("*").value(params) == 4
    for center in (params, params.weights):
        assert prox.l1(1).shift(center).value(params) == 0


def test_a_custom_map_may_see_the_whole_tree():
    centered = prox.custom(lambda x: 0.0, lambda x, step: x - x.mean(), acts_on="tree")
    assert lists(centered.prox({"a": [1, 2], "b": 6})) == {"a": [-2, -1], "b": 3}


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: prox.l1(-1), "strength must be non-negative"),
        (lambda: prox.l1(float("nan")), "strength.*NaN"),
        (lambda: prox.l1("big"), "strength must be made of numbers"),
        (lambda: prox.l2_ball(-1), "radius must be non-negative"),
        (lambda: prox.l1_ball([1, 2]), "radius must be a single number"),
        (lambda: prox.box(1, 0), "bounds cross"),
        (lambda: prox.box({"a": [0, 2]}, 1), "bounds cross"),
        (lambda: prox.box(np.inf, np.inf), "empty"),
        (lambda: prox.affine([[1, 1], [2, 2]], [1, 3]), "empty"),
        (lambda: prox.hyperplane([0, 0], 1), "normal must not be zero"),
        (lambda: prox.quadratic([[1, 0], [0, -1]]), "positive semidefinite"),
        (lambda: prox.sorted_l1([1, 2]), "non-increasing"),
        (lambda: prox.sorted_l1([2, 1]).prox([1, 2, 3]), "needs 3 weights"),
        (lambda: prox.group_lasso(1), "axis"),
        (lambda: prox.group_lasso([1, 2], 1).prox(np.ones((2, 2))), "length 1 along axis 1"),
        (lambda: prox.group_lasso(1, 1).prox({"bias": [1.0]}), "axis 1 is out of range.*'bias'"),
        (lambda: prox.nuclear_norm(1).prox({"bias": [1.0]}), r"'bias'.*\.on"),
        (lambda: prox.psd_cone().prox(np.ones((2, 3))), "square"),
        (lambda: prox.affine([[1, 1]], [1]).prox([1, 2, 3]), "2 columns, but acts on 3"),
        (lambda: prox.l1([1, 2]).prox([1, 2, 3]), r"strength has shape \(2,\)"),
        (lambda: prox.l1({"a": 1}).prox({"b": 1}), "no entry for the leaf 'b'"),
        (lambda: prox.l1(1).on("kernal").prox({"a": {"kernel": 1.0, "bias": 1.0}}), "a/bias, a/kernel"),
        (lambda: prox.l1(1).prox([1.0], -1.0), "step must be non-negative"),
        (lambda: -1 * prox.l1(1), "factor must be non-negative"),
        (lambda: prox.conjugate(prox.l0(1)), "convex"),
        (lambda: prox.custom(jnp.sum, lambda x, step: x.sum()).prox([1, 2]), "input's shape"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_gradient_mapping():
    """J = −½‖θ − c‖² with G = ½‖θ‖₁ is stationary at (.7, .1, 0)."""
    center = np.array([1.2, 0.6, -0.3])
    for point, expected in [([0.7, 0.1, 0], [0, 0, 0]), ([0, 0, 0], [0.7, 0.1, 0])]:
        assert lists(prox.gradient_mapping(prox.l1(0.5), point, center - point, 0.5)) == expected
    assert lists(prox.gradient_mapping(None, [1, 2], [3, 4], 0.1)) == [3, 4]


@pytest.mark.parametrize(
    "regularizer, point, gradient, expected",
    [
        (prox.l1(0.5), [1e-9, 0, 0], [2.5, 0.4, -4.5], 5),
        (2 * prox.l1(0.5) + prox.box(0, 1), [1, 0, 0.5], [-7, -4, 3], 5),
        (prox.simplex(), [0.5, 0.5, 0], [1, 3, 9], 2**0.5),
        (prox.l2_norm(5), [3, 4, 0], [0, 0, 0], 5),
        (None, [1, 1, 1], [0, 3, 4], 5),
    ],
)
def test_subdifferential_distance(regularizer, point, gradient, expected, float64):
    np.testing.assert_allclose(prox.subdifferential_distance(regularizer, point, gradient), expected, rtol=1e-6)


@pytest.mark.parametrize("pattern", ["layers_0/kernel", "layers/0/kernel", "layers_[01]/kernel"])
def test_an_nnx_sequence_answers_to_linens_paths_too(pattern):
    from flax import nnx

    layers = nnx.Linear(1, 1, rngs=nnx.Rngs(0)), nnx.tanh, nnx.Linear(1, 1, rngs=nnx.Rngs(1))
    state = nnx.state(nnx.Sequential(*layers))
    assert prox.l1(1.0).on(pattern).value(state) == abs(layers[0].kernel[...].item())
