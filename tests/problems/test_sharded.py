import os
import pathlib
import re
import socket
import subprocess
import sys

import cases
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import KEY

import regrew as rg

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="uses simulated CPU devices")
ROWS = np.random.default_rng(0).normal(size=(23, 3)).astype(np.float32)


def mesh():
    return jax.make_mesh((jax.device_count(),), ("batch",))


def cartpole():
    problem = rg.episodes("CartPole-v1", cases.mlp(2), horizon=40, normalize=True)
    return problem, problem.init(KEY)


def segments():
    problem, params = cartpole()
    return rg.segments(problem, 16), params


PROBLEMS = {
    "sampled": lambda: cases.distance()[:2],
    "host": lambda: (cases.gaussian(score=rg.host(lambda x: np.sin(x).sum(1))), jnp.zeros(3)),
    "finite sum": lambda: (rg.finite_sum(lambda p, row: jnp.sum((p - row) ** 2), ROWS), jnp.zeros(3)),
    "logged": lambda: (
        rg.logged(lambda p, x: x @ p, ROWS, ROWS[:, 0] / 9, ROWS[:, 1], self_normalize=True),
        jnp.zeros(3),
    ),
    "episodes": cartpole,
    "segments": segments,
}
ESTIMATORS = {
    "score_function": lambda problem: rg.score_function(problem, 10),
    "page": lambda problem: rg.page(problem, 10, 3, 0.3),
    "steered page": lambda problem: rg.page(problem, 101),
    "svrpg": lambda problem: rg.svrpg(problem, 10, 3),
    "storm": lambda problem: rg.storm(problem, 10, 3),
    "hessian_aided": lambda problem: rg.hessian_aided(problem, 10, 3, 0.3),
    "pathwise": lambda problem: rg.pathwise(problem, 10),
    "zeroth_order": lambda problem: rg.zeroth_order(problem, 10),
}
PAIRS = [("sampled", name) for name in ESTIMATORS] + [("segments", "score_function")]
PAIRS += [(name, "page") for name in ("host", "finite sum", "logged", "episodes")]


def trained(problem, params, estimator):
    return rg.train(optax.chain(ESTIMATORS[estimator](problem), rg.proximal(rg.prox.l1(0.01), 0.01)), params, KEY, 5)


@pytest.mark.parametrize(
    ("name", "estimator"), [*PAIRS[:2], *(pytest.param(*pair, marks=pytest.mark.slow) for pair in PAIRS[2:])]
)
def test_four_devices_agree_with_one(name, estimator):
    problem, params = PROBLEMS[name]()
    one, four = (trained(p, params, estimator) for p in (problem, rg.shard(problem, mesh())))
    np.testing.assert_allclose(cases.flat(four.params), cases.flat(one.params), rtol=2e-3, atol=2e-4)
    for metric in one.history:
        np.testing.assert_allclose(four.history[metric], one.history[metric], rtol=2e-3, atol=1e-5)


def test_the_gradient_is_a_mean_not_a_sum():
    problem = rg.shard(rg.finite_sum(lambda w, x: w * x, [1, 2, 3, 4]), mesh())
    estimator = rg.score_function(problem, 4)
    assert estimator.update(None, estimator.init(1.0), 1.0, key=KEY)[0] == 2.5
    assert sorted(rg.draw(problem, 1.0, KEY, 3).x.tolist()) == sorted(rg.draw(problem.problem, 1.0, KEY, 3).x.tolist())


@pytest.mark.slow
def test_the_only_traffic_is_sums_whose_size_is_free_of_the_batch():
    problem, params = cartpole()
    method = rg.page(rg.shard(problem, mesh()), 4001, 1001)
    text = jax.jit(lambda *args: rg.step(method, *args)).lower(params, method.init(params), KEY).compile().as_text()
    found = re.findall(r"= (.*?) (all-[a-z-]+|collective-[a-z]+|reduce-scatter)\(", text)
    assert {kind for _, kind in found} == {"all-reduce"}
    assert max(int(size) for shapes, _ in found for size in re.findall(r"[\[,](\d+)(?=[\],])", shapes)) < 100


WORKER = """
import sys, jax
jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), cluster_detection_method="deactivate",
                           coordinator_bind_address=sys.argv[1])
import test_sharded as t
problem, params = t.PROBLEMS["sampled"]()
method = t.optax.chain(t.ESTIMATORS["page"](t.rg.shard(problem, t.mesh())), t.rg.proximal(t.rg.prox.l1(0.01), 0.01))
t.rg.train(method, params, t.KEY, 2, checkpoint=sys.argv[3])
print(*t.np.asarray(t.rg.train(method, params, t.KEY, 5, checkpoint=sys.argv[3]).params))
"""


@pytest.mark.slow
def test_two_processes_agree_with_one(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    here = pathlib.Path(__file__).parent
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, (here, here.parent))),
        "JAX_NUM_CPU_DEVICES": "1",
    }
    command = [sys.executable, "-c", WORKER, address]
    workers = [subprocess.Popen([*command, rank, tmp_path], env=environment, stdout=subprocess.PIPE) for rank in "01"]
    try:
        outputs = [worker.communicate(timeout=120)[0].splitlines()[-1].split() for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    alone = trained(*PROBLEMS["sampled"](), "page").params
    np.testing.assert_allclose(np.array(outputs, float), [alone, alone], atol=1e-5)
