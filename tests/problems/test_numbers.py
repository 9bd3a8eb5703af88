"""Numbers keep their meaning on the way in, or are refused."""

import decimal
import tracemalloc

import cases
import gymnasium
import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from cases import KEY

import regrew as rg
from regrew.core import checks, rounding

IDS, TIMES = [0, 16777216, 16777217], 1.7e9 + np.array([0.0, 30.5, 10])
MASKED = np.ma.masked_less([1.0, -999, 2], 0)


def stored(column):
    return rg.finite_sum(lambda theta, row: theta, {"x": column}).data.columns["x"]


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (MASKED, " is a masked array"),
        *((pd.Series(["02139", "10001"], dtype=dtype), " must.*text") for dtype in (object, "string", "category")),
        (np.array([1, b"2"], object), " must.*text"),
        (pd.DataFrame({"age": [30], "zip": ["02139"]}), r"\['zip'\] must.*text"),
        (pd.Series(pd.to_datetime(["2020-01-01"])), " must be an array of real numbers"),
        (pd.Series(pd.to_datetime(["2020-01-01"], utc=True)), " must be numbers"),
        (pd.array([True, None], "boolean"), " has NaN in row 1"),
        (pd.DataFrame({"a": [1.0, 2], "b": [1, np.nan]}), r"\['b'\] has NaN in row 1"),
        (np.array([1j]), " must be an array of real numbers"),
        (np.array([1, np.complex64(1j)], object), " must be an array of real numbers"),
        (jnp.array([1j]), " must be an array of real numbers"),
        (TIMES, " would lose too many digits.*offset"),
        (np.append(TIMES, np.inf), " would lose too many digits"),
        (np.array([1e-50, 1e-50]), " would lose too many digits"),
        (np.array([1e-40, 3e-40]), " would lose too many digits"),
        (np.column_stack([[0, 1e9, 5], TIMES]), r"\[:, 1\] would lose too many digits"),
        (pd.DataFrame({"size": [0, 1e9, 5], "time": TIMES}), r"\['time'\] would lose too many digits"),
        (np.array(IDS, float), " holds the integers 16777216 and 16777217"),
        (np.concatenate([[2.0**24], np.zeros(200_000), [2.0**24 + 1]]), " holds the integers"),
        (pd.DataFrame({"id": IDS, "size": 0.5}), r"\['id'\] holds the integers 16777216 and 16777217"),
        (pd.DataFrame({"n": [1], "id": [-(2**31) - 1]}), r"\['id'\] spans.*int32 cannot hold"),
        (np.array([2**32], np.uint64), " spans.*uint32 cannot hold"),
    ],
)
def test_a_column_that_would_be_misread_is_named(column, message):
    with pytest.raises(ValueError, match=r"data\['x'\]" + message):
        stored(column)


@pytest.mark.parametrize(
    "column",
    [
        IDS,
        *(pd.Series(IDS, dtype=dtype) for dtype in ("int64", "Int64", "UInt32", "category", object)),
        pd.DataFrame({"id": pd.array(IDS, "Int64"), "flag": [True, False, True]}),
    ],
)
def test_integers_stay_integers(column):
    assert stored(column).reshape(3, -1)[:, 0].tolist() == IDS


@pytest.mark.parametrize(
    "column",
    [
        np.random.default_rng(0).normal(size=(50, 4)) * [1e-20, 1, 1e9, 1e20],
        np.full(3, 1.7e9 + 30),
        np.array([0.3, 0.1 + 0.2]),
        np.array([1e-50, 0, 1]),
        np.array([331002651.0, 1439323776, 83783942]),
        np.array([-np.inf, 0.1, 0.2]),
        pd.array([0.1, 0.2], "Float64"),
        pd.Series([decimal.Decimal("0.1"), 2]),
    ],
)
def test_ordinary_columns_are_rounded(column):
    np.testing.assert_array_equal(stored(column), np.asarray(column, float).astype(np.float32))


def test_float64_keeps_what_float32_cannot(float64):
    assert stored(pd.DataFrame({"id": IDS, "time": TIMES})).T.tolist() == [IDS, TIMES.tolist()]
    with pytest.raises(ValueError, match="equal in float64"):
        stored(pd.DataFrame({"id": [2**53, 2**53 + 1], "size": 0.5}))


@hypothesis.settings(max_examples=60)
@hypothesis.given(st.integers(-45, 40), st.integers(0, 7), st.integers(0, 2), st.sampled_from("CF"))
def test_a_matrix_is_refused_exactly_when_a_column_would_move_too_far(scale, offset, place, order):
    table = np.asarray(np.random.default_rng(0).normal(size=(20, 3)), order=order)
    column = table[:, place] = (table[:, place] + 10.0**offset) * 10.0**scale
    with np.errstate(over="ignore"):
        rounded = np.where(np.abs(column) < 2.0**-126, 0, column.astype(np.float32))
    if np.abs(rounded - column).max() > np.ptp(column) / 1000:
        with pytest.raises(ValueError, match=rf"table\[:, {place}\] would lose"):
            rounding.require_kept("table", table, np.float32)
    else:
        rounding.require_kept("table", table, np.float32)


def test_the_checks_need_little_memory():
    table = np.random.default_rng(0).integers(0, 1000, (500_000, 4)) * [1, 0.1, 1000001, 0] + [0, 0, 0, 0.1]
    tracemalloc.start()
    rounding.require_kept("table", table, np.float32)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < table.nbytes / 5


@pytest.mark.parametrize(
    "call",
    [
        lambda times: rg.logged(jnp.add, np.zeros(5), np.zeros(5), times),
        lambda times: rg.performative.location_scale(jnp.add, (times, np.zeros(5))),
    ],
)
def test_integers_that_become_floats_are_checked_as_floats(call):
    with pytest.raises(ValueError, match="would lose too many digits"):
        call(1_700_000_000 + np.arange(5))


@pytest.mark.parametrize("value", [3_000_000_000, np.int64(3e9), np.array([3_000_000_000]), [3_000_000_000]])
def test_a_large_integer_parameter_does_not_wrap(value):
    assert checks.floating(value) == 3e9


def test_a_distribution_refuses_integers_that_would_wrap():
    for call in (rg.distributions.Normal, rg.distributions.Normal(0.0).log_prob):
        with pytest.raises(ValueError, match="int32 cannot hold"):
            call(np.array([3_000_000_000]))


class Counter(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 2**40, (1,), np.int64), gymnasium.spaces.Discrete(2)

    def __init__(self, count, reward):
        self.count, self.reward = count, reward

    def reset(self, *, seed=None, options=None):
        return np.array([0]), {}

    def step(self, action):
        return np.array([self.count]), self.reward, False, False, {}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("count", "reward", "vector", "message"),
    [
        (3_000_000_000, 1, False, "observation spans.*int32 cannot hold"),
        (3_000_000_000, 1, True, "observation spans.*int32 cannot hold"),
        (1, np.complex64(1j), False, "reward must be an array of real numbers"),
    ],
)
def test_a_gymnasium_environments_numbers_are_checked(count, reward, vector, message):
    env = gymnasium.vector.SyncVectorEnv([lambda: Counter(count, reward)]) if vector else Counter(count, reward)
    problem = rg.episodes(env, horizon=2)
    with pytest.raises((ValueError, TypeError), match=message):
        rg.evaluate(problem, problem.init(KEY), KEY, 1)


L1 = rg.prox.l1(1.0)
ENTRIES = {
    "prox": lambda x: L1.prox(x, 1),
    "value": lambda x: L1.value({"w": x}),
    "strength": rg.prox.l1,
    "proximal": lambda x: rg.proximal(L1, 0.1).init(x),
    "gradient": lambda x: (method := rg.proximal(L1, 0.1)).update(x, method.init(1.0), 1.0),
    "fista": lambda x: rg.fista(L1, 0.1).init(x),
    "dual_averaging": lambda x: rg.dual_averaging(L1, 0.1).init(x),
    "start": lambda x: rg.constraints.minimize(jnp.abs, x),
    "objective": lambda x: rg.constraints.minimize(lambda _: x, 1.0),
    "parameter": lambda x: rg.evaluate(cases.gaussian(score=jnp.abs), x, KEY, 2),
    "reward": lambda x: rg.evaluate(cases.gaussian(reward=lambda *_: x), 0.0, KEY, 2),
    "require": lambda x: checks.positive("rate", x),
    "precise": checks.precise,
    "distribution": lambda x: rg.distributions.Normal(0.0, x),
    "sample": rg.distributions.Normal(0.0).log_prob,
    "prompt": lambda x: rg.distributions.Sequences(jnp.exp, x, 1),
    "box": lambda x: rg.spaces.Box(0, x),
}


@pytest.mark.parametrize("call", ENTRIES.values(), ids=ENTRIES)
def test_complex_and_masked_numbers_are_refused(call):
    for value in (3 + 4j, np.array(3 + 0j), jnp.array(3 + 4j)):
        with pytest.raises(TypeError, match="real"):
            call(value)
    with pytest.raises((TypeError, ValueError), match="masked array"):
        call(np.ma.masked_all(()))


def test_traced_complex_numbers_are_refused():
    for call in (ENTRIES["prox"], ENTRIES["require"], stored, rg.distributions.Normal(0.0).log_prob):
        with pytest.raises(TypeError, match="real"):
            jax.eval_shape(call, jnp.ones(2, complex))


@pytest.mark.parametrize(
    ("scores", "message"), [(MASKED, "masked array"), (np.ones(3) * 1j, "real numbers"), (["1", "2", "3"], "text")]
)
def test_a_host_score_must_return_real_numbers(scores, message):
    with pytest.raises(Exception, match=message):
        rg.host(lambda x: scores).of_batch((np.zeros(3, np.float32),), None).block_until_ready()
