"""Whatever has labels is matched by label, or refused."""

import cases
import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from cases import KEY
from flax import linen

import regrew as rg

TABLE = pd.DataFrame({"a": [1.0, 2, 3, 4, 5], "b": [0.5, -1, 2, 0, 7], "y": [3, 1, 4, 1, 9]}, index=[*"vwxyz"])
X, Y, BACKWARD = TABLE[["a", "b"]], TABLE["y"], TABLE[::-1]
ORDERS = st.permutations(range(5))


def rows_of(problem):
    """Returns the rows as a set of tuples, whatever their order."""
    return set(map(tuple, np.column_stack(jax.tree.leaves(problem.data.columns)).tolist()))


def finite_sum(data):
    return rg.finite_sum(lambda theta, row: theta, data)


@hypothesis.given(ORDERS, ORDERS, ORDERS, st.permutations(["a", "b"]))
def test_any_order_of_labelled_rows_and_columns_gives_the_same_problem(first, second, third, names):
    x, other, y = X.iloc[first], (2 * X).iloc[second][names], Y.iloc[third]
    expected = {(a, b, 2 * a, 2 * b, y) for a, b, y in TABLE.to_numpy()}
    assert rows_of(finite_sum((x, other, y))) == expected
    assert rows_of(rg.conditional([x, {"other": other}, y], jnp.add, None, score=jnp.add)) == expected
    log = rg.logged(jnp.add, x=x[names], logged_log_prob=-other["a"], rewards=y.to_frame())
    assert rows_of(log) == {(-2 * a, y, a, b) for a, b, y in TABLE.to_numpy()}


@pytest.mark.parametrize("index", [[0, 0, 1, 1, 0], [4, 2, 0, 1, 3]])
def test_identical_indexes_and_plain_arrays_pair_by_position(index):
    data = X.set_axis(index), Y.set_axis(index), np.arange(5)
    assert rows_of(finite_sum(data)) == {(*row, place) for place, row in enumerate(TABLE.to_numpy())}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((X, Y.reset_index(drop=True)), r"data\[1\] and data\[0\] have different labels.*to_numpy"),
        ((X, Y[:4]), "have different labels"),
        ((X.set_axis([0, 0, 1, 1, 2]), Y.set_axis([0, 1, 0, 1, 2])), "repeat labels"),
        ((X, Y[::-1], np.arange(5)), r"data\[2\] has no labels"),
        ((X, TABLE[["b", "a", "a"]]), "several columns of one name"),
    ],
)
def test_labels_that_do_not_match_are_refused(data, message):
    with pytest.raises(ValueError, match=message):
        finite_sum(data)


def test_a_record_array_is_read_by_name():
    columns = finite_sum(TABLE.to_records(index=False)).data.columns
    assert {name: column.tolist() for name, column in columns.items()} == TABLE.to_dict("list")


def test_groups_follow_their_rows():
    groups = (BACKWARD["y"] > 3).astype(int)
    problem = rg.performative.reweighted(lambda theta, y: y, Y, groups, lambda theta: jnp.array([-50.0, 0]))
    assert set(rg.draw(problem, 0.0, KEY, 64).reward.tolist()) == {-4, -9}


def test_a_sensitivity_follows_its_feature():
    def strategic(sensitivity):
        return rg.performative.strategic(jnp.dot, [X], jnp.dot, sensitivity, iterations=1)

    (moved,) = strategic(pd.Series({"b": 0, "a": 10})).sample(jnp.ones(2), KEY, [jnp.zeros(2)])
    assert moved.tolist() == [10, 0]
    with pytest.raises(ValueError, match="sensitivity and the features' columns have different labels"):
        strategic(pd.Series({"b": 0, "c": 10}))


def test_a_regression_pairs_x_with_y_by_label():
    for x in (X, {"a": X["a"], "b": BACKWARD["b"]}):
        loss = rg.fex.regression(x, BACKWARD["a"] - 2 * BACKWARD["b"])
        assert loss(lambda x: x[0] - 2 * x[1], KEY) == 0
    assert rg.fex.regression(X["a"], 3 * BACKWARD["a"])(lambda x: 3 * x[0], KEY) == 0
    with pytest.raises(ValueError, match="by another's name"):
        rg.fex.search(rg.fex.regression(X, Y), 2, KEY, names=["b", "a"])


@pytest.mark.slow
@pytest.mark.parametrize("labels", [["b", "a"], [1, 0]])
def test_a_formula_reads_labelled_points_by_name(labels):
    x = pd.DataFrame(np.random.default_rng(0).uniform(1, 2, (40, 2)), columns=labels)
    first, second = labels
    y = x[first] - 3 * x[second]
    u = rg.fex.search(rg.fex.regression(x, y[::-1]), 2, KEY, depths=[1]).function
    for points in (x, x[[second, first]].assign(extra="text"), {second: x[second][::-1], first: x[first]}):
        np.testing.assert_allclose(u(points), y, rtol=1e-4)
    assert u(pd.Series({second: 1, first: 5})) == pytest.approx(2, rel=1e-4)
    with pytest.raises(ValueError, match="must have the names"):
        u(x.set_axis(["p", "q"], axis=1))


def test_a_host_score_is_matched_by_label():
    drawn = rg.draw(cases.gaussian(score=rg.host(lambda x: pd.Series(3 * x).sort_values())), 0.0, KEY, 8)
    np.testing.assert_allclose(drawn.reward, 3 * drawn.x, rtol=1e-6)


def test_a_host_score_may_look_its_samples_up():
    table = pd.Series([5.0, 6, 7])

    def scores(function, x):
        return rg.host(function).of_batch((jnp.array(x),), None).tolist()

    assert scores(lambda x: table.loc[x], [2, 2, 0]) == [7, 7, 5]
    with pytest.raises(Exception, match="could be the samples or their places"):
        scores(lambda x: table.loc[x], [2, 1, 0])
    with pytest.raises(Exception, match="must be labelled by the numbers 0 to 2"):
        scores(lambda x: pd.Series(x, x).sort_index(), [9, 7, 8])


class Weighted(linen.Module):
    """The second logit is the sum of the observation's parts, each times its place."""

    def __call__(self, observation):
        return jnp.stack([0.0, sum(place * jnp.sum(x) for place, x in enumerate(jax.tree.leaves(observation)))])


def observing(observation):
    env = rg.Env(lambda key: (0, observation), lambda *_: (0, observation, 0.0, True), rg.spaces.Discrete(2), 1)
    problem = rg.episodes(env, Weighted())
    params = problem.init(KEY)
    return lambda obs: problem.policy(params, obs).logits[..., 1].tolist()


def test_a_policy_reads_observations_by_name_or_refuses_them():
    only_b = observing({"a": 0.0, "b": 0.0})
    assert only_b(TABLE[["y", "b", "a"]]) == only_b({"a": X["a"], "b": BACKWARD["b"]}) == X["b"].tolist()
    assert only_b(pd.Series({"b": 2, "a": 1})) == 2
    with pytest.raises(ValueError, match="obs must have the shapes"):
        only_b({"a": 1.0, "c": 2.0})
    with pytest.raises(ValueError, match="int32 cannot hold"):
        only_b({"a": 0, "b": np.int64(3e9)})
    unnamed = observing(np.zeros(2))
    assert unnamed(X.set_axis([0, 1], axis=1)) == [0] * 5
    for obs in (X, X.iloc[0]):
        with pytest.raises(ValueError, match="count by position"):
            unnamed(obs)


@pytest.mark.parametrize(
    "call",
    [
        lambda series: rg.prox.l1(series),
        lambda series: rg.prox.box(0, {"w": series}),
        lambda series: rg.prox.affine([series], [1]),
        lambda series: rg.prox.l1(1.0).prox(series),
        lambda series: rg.prox.l1(1.0).value({"w": series.to_frame()}),
        lambda series: rg.distributions.Categorical(series),
        lambda series: rg.spaces.Box(0, series),
        lambda series: rg.fex.interior(KEY, 1, 2, 0, series),
    ],
)
def test_labels_are_refused_where_entries_count_by_position(call):
    call(pd.Series([1.0, 2.0]))
    for index in (["b", "a"], [1, 0]):
        with pytest.raises(ValueError, match=r"count by position.*to_numpy"):
            call(pd.Series([1.0, 2.0], index))
