"""A call computes with what its functions read at the time of the call. CI repeats this with JAX's constants flag."""

import concurrent.futures
import functools
import gc
import logging
import threading

import cases
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import KEY
from hypothesis import given, settings
from hypothesis import strategies as st

import regrew as rg
from regrew.constraints import kkt, minimize
from regrew.core import programs
from regrew.core.closures import hoist

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def descent(loss, estimator=rg.score_function):
    """One step lands on the mean of the targets."""
    return optax.chain(estimator(rg.finite_sum(loss, [0.0, 0.0]), 2), optax.sgd(1.0))


def episodes(read):
    env = rg.Env(lambda key: (0.0, 0.0), lambda *_: (0.0, 0.0, read(), False), rg.spaces.Discrete(2), 1)
    return rg.episodes(env)


def loss_of(read):
    return lambda x, row=0.0: (x - read() - row) ** 2 / 2


def training(estimator):
    def make(read):
        method = descent(loss_of(read), estimator)
        return lambda: rg.train(method, 0.0, KEY, 2).params

    return make


def stepping(read):
    method = descent(loss_of(read))
    return lambda: rg.step(method, 0.0, method.init(0.0), KEY)[0]


def monitoring(read):
    method, monitor = optax.identity(), lambda x, key: {"seen": x + read()}
    return lambda: rg.train(method, 0.0, KEY, 2, monitor=monitor, every=2).history["seen"][1]


def evaluating(read):
    problem = cases.gaussian(score=lambda x: read())
    return lambda: rg.evaluate(problem, 0.0, KEY, 4).mean


def simulating(read):
    problem = episodes(read)
    return lambda: rg.evaluate(problem, problem.init(KEY), KEY, 2).mean


def sweeping(read):
    method = descent(loss_of(read))
    return lambda: rg.sweep(method, 0.0, KEY, 1, seeds=2).runs.params[1]


def minimizing(read):
    loss = loss_of(read)
    return lambda: minimize(loss, 0.0).x


def checking_kkt(read):
    loss = loss_of(read)
    return lambda: kkt(loss, 0.0).stationarity


def retraining(read):
    problem = rg.performative.problem(lambda x, key: 0.0, loss_of(read))
    method = rg.performative.repeated_risk_minimization(problem, batch_size=1)
    return lambda: rg.train(method, 0.0, KEY, 1).params


def reusing(read):
    method = rg.reuse(rg.finite_sum(loss_of(read), [0.0, 0.0]), 2, optax.sgd(1.0), radius=1.0)
    return lambda: rg.train(method, 0.0, KEY, 1).params


def projecting(read):
    point = rg.prox.custom(jnp.zeros_like, lambda x, step: x * 0 + read())
    return lambda: point.prox(0.0)


def differentiating(read):
    slope = rg.fex.derivative(lambda x: read() * x[0], 0)
    return lambda: slope([0.0])


CALLS = [
    training(rg.score_function),
    training(functools.partial(rg.page, refresh_probability=0.0)),
    evaluating,
    minimizing,
    *map(
        slow,
        [stepping, monitoring, simulating, sweeping, checking_kkt, retraining, reusing, projecting, differentiating],
    ),
    *(slow(training(estimator)) for estimator in (rg.page, rg.svrpg, rg.srvr_pg, rg.storm, rg.hessian_aided)),
]


@pytest.mark.parametrize("make", CALLS)
@pytest.mark.parametrize("dtype", [np.float64, slow(np.float32)])
def test_a_changed_value_is_seen(make, dtype):
    class Settings:
        number, array = 1.0, np.zeros(1000, dtype)

        @property
        def target(self):
            return self.number + jnp.mean(self.array * jnp.ones(1000))

    call = make(lambda: Settings().target)
    assert call() == pytest.approx(1, abs=1e-3)
    Settings.array += 2
    assert call() == pytest.approx(3, abs=1e-3)
    Settings.number = 3.0
    assert call() == pytest.approx(5, abs=1e-3)


@pytest.mark.parametrize("make", [CALLS[0], *map(slow, [monitoring, simulating, sweeping, evaluating, minimizing])])
@pytest.mark.parametrize("wrap", [jax.jit, slow(lambda read: read)])
def test_a_second_problem_has_its_own_data(make, wrap):
    for value in (1.0, 5.0):
        target = jnp.full(1000, value)
        assert make(wrap(lambda: (target * jnp.ones(1000)).mean()))() == pytest.approx(value, abs=1e-3)  # noqa: B023


def test_an_array_mended_after_an_error_is_seen():
    target = np.full(1000, np.nan)
    method = descent(loss_of(lambda: jnp.mean(target * jnp.ones(1000))))
    with pytest.raises(rg.TrainingError) as caught:  # which keeps its frames, as a notebook does
        rg.train(method, 0.0, KEY, 1)
    target[:] = 2
    assert (rg.train(method, 0.0, KEY, 1).params, caught.value.run.steps) == (2, 0)


def test_a_checkpoint_does_not_resume_on_other_data(tmp_path):
    def run(value):
        target = jnp.full(1000, value)
        return rg.train(
            descent(jax.jit(lambda x, row: ((x - target) ** 2).mean() / 2)), 0.0, KEY, 1, checkpoint=tmp_path
        )

    assert run(1.0).params == run(1.0).params == pytest.approx(1)
    with pytest.raises(rg.CheckpointError, match="the data"):
        run(5.0)


@pytest.mark.slow
def test_a_changed_custom_derivative_is_seen():
    def solve(shift):
        square = jax.custom_jvp(lambda x: x**2)
        square.defjvp(lambda x, dx: (x[0] ** 2, 2 * (x[0] - shift) * dx[0]))
        return kkt(square, 0.0).stationarity

    assert (solve(1.0), solve(3.0)) == (2, 6)


@settings(max_examples=30)
@given(*[st.tuples(st.sampled_from([jnp.sin, jnp.cos]), st.sampled_from([0.0, -0.0, 2.0]), st.integers(1, 2))] * 2)
def test_traces_are_equal_only_if_they_compute_alike(first, second):
    def trace(function, number, length):
        scale = jnp.full(3, number)
        helper = jax.jit(lambda x: function(x) / scale)
        return hoist(lambda x: jax.lax.scan(lambda x, _: (helper(x), None), x, length=length)[0], jnp.ones(3)).trace

    assert (trace(*first) == trace(*second)) == (repr(first) == repr(second))


def test_an_equal_call_compiles_nothing(caplog):
    problem = cases.gaussian(score=rg.host(np.sin))

    def calls(weight):
        return rg.evaluate(problem, 0.0, KEY, 4), kkt(lambda x: jax.nn.softplus(weight * x).sum(), np.zeros(2))

    calls(np.ones(2))
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        calls(np.zeros(2))
    assert "XLA compilation" not in caplog.text


def test_a_helper_named_like_a_callback_is_none():
    @jax.jit
    def reward_callback(theta, x):
        return jnp.sqrt(2.5 - theta)

    walk = optax.stateless(lambda updates, params: jnp.ones_like(params))
    with pytest.raises(rg.TrainingError) as caught:
        rg.train(optax.chain(rg.score_function(cases.gaussian(reward_callback), 4), walk), 0.0, KEY, 9)
    assert caught.value.run.steps == 3
    assert np.isfinite(caught.value.run.history["reward"]).all()


def aligned(size):
    """On a CPU, JAX shares the memory of an array that starts at a multiple of 64 bytes."""
    memory = np.ones(size + 16, np.float32)
    return memory[-memory.ctypes.data % 64 // 4 :][:size]


@pytest.mark.parametrize(
    "make",
    [
        lambda y: rg.finite_sum(lambda x, row: row, y),
        lambda y: rg.logged(lambda x, row: 0.0, y, y, y),
        lambda y: rg.prox.l1(y),
        lambda y: rg.prox.box(-y, y),
        lambda y: rg.mdp.Tabular(np.ones((1, 256, 1)), y[None], 0.5),
    ],
)
def test_later_writes_to_an_array_change_nothing_made_from_it(make):
    made = make(y := aligned(256))
    before = [np.array(leaf) for leaf in jax.tree.leaves(made)]
    y *= 3
    jax.tree.map(np.testing.assert_array_equal, jax.tree.leaves(made), before)


def test_each_thread_gets_its_own_error():
    problem = cases.gaussian(score=rg.host(lambda x: x if x.mean() < 100 else 1 / 0))
    method = optax.chain(rg.score_function(problem, 4), optax.stateless(lambda updates, params: params))  # θ doubles
    started, later, finished = (threading.Event() for _ in range(3))

    def other():
        started.wait(60)
        return rg.train(method, 0.0, KEY, 20, callback=lambda *_: later.set() or finished.wait(60))

    def leave(step, metrics):
        """The first run fails once the second has begun, which must not take the error for its own."""
        started.set()
        later.wait(60)

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        good = pool.submit(other)
        with pytest.raises(rg.TrainingError, match="step 2: ZeroDivisionError"):
            rg.train(method, 90.0, KEY, 5, callback=leave)
        finished.set()
    assert good.result().steps == 20


def test_estimators_in_a_users_own_jit_draw_independently():
    one = rg.score_function(cases.gaussian(score=lambda x: x), 8)
    ratio = cases.ascents(optax.chain(one, optax.scale(-1), one), jnp.float32(0), repeats=4000).var()
    ratio /= cases.ascents(one, jnp.float32(0), repeats=4000).var()
    assert ratio == pytest.approx(2, abs=0.35)  # the same samples twice would give 0


@pytest.mark.parametrize("wrap", [lambda f: f, slow(jax.jit)])
@pytest.mark.parametrize("call", [lambda f: minimize(f, 0.0), slow(lambda f: rg.train(descent(f), 0.0, KEY, 1))])
def test_dropped_arrays_are_freed(call, wrap):
    def used():
        array = jnp.ones(100_003)
        call(wrap(lambda x, row=None: ((x - array) ** 2).mean()))

    used()
    gc.collect()
    assert [array for array in jax.live_arrays() if array.size == 100_003] == []


def test_dropped_programs_are_freed():
    """Each holds some memory maps, of which a process has a fixed number."""

    def live_after(power):
        rg.train(descent(lambda x, row: x**power), 1.0, KEY, 1)
        programs.forget()
        gc.collect()
        return len(jax.devices()[0].client.live_executables())

    assert live_after(2) >= live_after(3)
