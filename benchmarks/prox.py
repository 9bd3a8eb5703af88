"""Proximal maps beside optax, jaxopt and pyproximal, and the cost of `proximal` around Adam.

    python benchmarks/prox.py [maps] [simplex] [adam]

JAX peers are jitted, and vmapped over rows; pyproximal gets NumPy arrays. Each row names the fastest peer,
and gives its distance from our answer, since some stop far from the solution. A peer is at memory speed if it
takes less than twice as long as a jitted copy of the input; the geometric mean leaves those out.
"""

import functools
import math
import statistics
import warnings

import harness
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pylops
import pyproximal as pp
from jaxopt import projection
from jaxopt import prox as jaxopt_prox
from jaxopt._src import isotonic
from optax import projections

import regrew as rg
from regrew import prox

BUDGET = 0.04
SIZES = harness.sized(smoke=[100], cpu=[100, 10_000, 1_000_000])
ROWS, WIDTH = harness.sized(smoke=4, cpu=4096), 16
random = np.random.default_rng(0)


def normal(*shape):
    return random.standard_normal(shape, np.float32)


def numpy_peer(operator, step=1.0):
    return lambda x: operator.prox(x.ravel(), step).reshape(x.shape)


def entrywise():
    """Yields (name, our map, {peer: function of one input}), like the other catalogues."""
    yield (
        "l1",
        prox.l1(0.5),
        {"jaxopt": lambda x: jaxopt_prox.prox_lasso(x, 0.5), "pyproximal": numpy_peer(pp.L1(0.5))},
    )
    yield (
        "squared_l2",
        prox.squared_l2(0.5),
        {"jaxopt": lambda x: jaxopt_prox.prox_ridge(x, 0.5), "pyproximal": numpy_peer(pp.L2(sigma=0.5))},
    )
    yield (
        "elastic_net",
        prox.elastic_net(0.5, 0.5),
        {"jaxopt": lambda x: jaxopt_prox.prox_elastic_net(x, (0.5, 1.0))},
    )
    yield (
        "box",
        prox.box(-1, 1),
        {"optax": lambda x: projections.projection_box(x, -1, 1), "pyproximal": numpy_peer(pp.Box(-1, 1))},
    )
    yield "non_negative", prox.non_negative(), {"optax": projections.projection_non_negative}
    yield "linf_ball", prox.linf_ball(1), {"optax": projections.projection_linf_ball}
    yield "huber", prox.huber(1.0), {"pyproximal": numpy_peer(pp.Huber(1.0))}
    yield "l0", prox.l0(0.5), {"pyproximal": numpy_peer(pp.L0(1.0))}
    yield "scad", prox.scad(0.5), {"pyproximal": numpy_peer(pp.SCAD(0.5))}
    for name in ("mcp", "hinge", "linear", "negative_entropy", "log_barrier"):
        yield name, getattr(prox, name)(0.5), {}


def thresholds(n):
    yield (
        "simplex",
        prox.simplex(),
        {
            "optax": projections.projection_simplex,
            "jaxopt": projection.projection_simplex,
            "pyproximal": numpy_peer(pp.Simplex(n, 1.0)),
        },
    )
    yield (
        "l1_ball",
        prox.l1_ball(1.0, -1),
        {
            "optax": projections.projection_l1_ball,
            "jaxopt": projection.projection_l1_ball,
            "pyproximal": numpy_peer(pp.L1Ball(n, 1.0)),
        },
    )


def vectors(n):
    a, ones = normal(n), np.ones(n, np.float32)
    yield from thresholds(n)
    yield "linf_norm", prox.linf_norm(1.0, -1), {"optax": lambda x: x - projections.projection_l1_ball(x)}
    yield (
        "l2_norm",
        prox.group_lasso(0.5, -1),
        {
            "jaxopt": lambda x: jaxopt_prox.prox_group_lasso(x, 0.5),
            "pyproximal": numpy_peer(pp.Euclidean(0.5)),
        },
    )
    yield (
        "l2_ball",
        prox.l2_ball(1.0, -1),
        {"optax": projections.projection_l2_ball, "pyproximal": numpy_peer(pp.EuclideanBall(0.0, 1.0))},
    )
    yield "sphere", prox.sphere(1.0, -1), {"optax": projections.projection_l2_sphere}
    yield (
        "hyperplane",
        prox.hyperplane(a, 1.0, -1),
        {"optax": lambda x: projections.projection_hyperplane(x, jnp.asarray(a), 1.0)},
    )
    yield (
        "halfspace",
        prox.halfspace(a, -1.0, -1),
        {
            "optax": lambda x: projections.projection_halfspace(x, jnp.asarray(a), -1.0),
            "pyproximal": numpy_peer(pp.HalfSpace(a, -1.0)),
        },
    )
    yield (
        "capped_simplex",
        prox.capped_simplex(0.3),
        {
            "jaxopt": lambda x: projection.projection_box_section(x, (0 * ones, 0.3 * ones, ones, 1.0)),
            "pyproximal": pp.projection.HyperPlaneBoxProj(ones, 1.0, 0.0, 0.3),
        },
    )
    yield (
        "box_budget",
        prox.box_budget(-1, 1, 2.0, np.abs(a) + 0.1, -1),
        {
            "jaxopt": lambda x: projection.projection_box_section(x, (-ones, ones, np.abs(a) + 0.1, 2.0)),
            "pyproximal": pp.projection.HyperPlaneBoxProj(np.abs(a) + 0.1, 2.0, -1.0, 1.0),
        },
    )
    yield "top_k", prox.top_k(n // 10, -1), {"pyproximal": numpy_peer(pp.L0Ball(n // 10))}
    yield "total_variation", prox.total_variation(0.5), {"pyproximal": numpy_peer(pp.TV((n,), 0.5))}
    # jaxopt's wrapper fails on this JAX, so its kernel is called directly. Without numba it runs in Python.
    pool = {"jaxopt's kernel": isotonic._isotonic_l2_pav_numba}
    yield "monotone", prox.monotone(increasing=False), pool if isotonic.NUMBA_AVAILABLE or n <= 10_000 else {}
    yield "fused_lasso", prox.fused_lasso(0.2, 0.5), {}
    yield "sorted_l1", prox.sorted_l1(np.linspace(1, 0, n), -1), {}
    yield "second_order_cone", prox.second_order_cone(), {}


def groups(_):
    by_column = jax.vmap(jaxopt_prox.prox_group_lasso, 1, 1)
    yield (
        "group_lasso",
        prox.group_lasso(1.0, -2),
        {"jaxopt": by_column, "pyproximal": lambda x: numpy_peer(pp.L21(len(x)))(x)},
    )
    yield (
        "sparse_group_lasso",
        prox.sparse_group_lasso(0.5, 1.0, -2),
        {"jaxopt": lambda x: by_column(jaxopt_prox.prox_lasso(x, 0.5))},
    )


def systems(n):
    a, b, c = normal(n // 4, n), normal(n // 4), normal(1, n)
    square, operator = a.T @ a / n, functools.partial(pylops.MatrixMult, dtype=np.float32)
    yield (
        "affine",
        prox.affine(a, b, -1),
        {
            "jaxopt": lambda x: projection.projection_affine_set(x, (a, b)),
            "pyproximal": numpy_peer(pp.AffineSet(operator(a), b, 30)),
        },
    )
    yield (
        "quadratic",
        prox.quadratic(square, c[0], -1),
        {"pyproximal": numpy_peer(pp.Quadratic(operator(square), c[0], warm=False))},
    )
    yield (
        "polyhedron",
        prox.polyhedron(a, b, (c, [1.0]), -1),
        {"jaxopt": lambda x: projection.projection_polyhedron(x, (c, jnp.ones(1), a, b), check_feasible=False)},
    )


def matrices(n):
    yield "nuclear_norm", prox.nuclear_norm(1.0), {"pyproximal": numpy_peer(pp.Nuclear((n, n)))}
    yield "nuclear_ball", prox.nuclear_ball(5.0), {"pyproximal": numpy_peer(pp.NuclearBall((n, n), 5.0))}
    yield "doubly_stochastic", prox.doubly_stochastic(), {"jaxopt": projection.projection_birkhoff}
    yield "spectral_ball", prox.spectral_ball(1.0), {}
    yield "psd_cone", prox.psd_cone(), {}
    yield "low_rank", prox.low_rank(2), {}
    yield "orthogonal", prox.orthogonal(), {}


def compare(catalogue, x, batched=False, label=""):
    """Yields a row for each map. A map that no peer has is set beside a copy, and left out of the mean."""
    on_device = jnp.asarray(x)
    copy = functools.partial(jax.jit(lambda x: 2 * x), on_device)
    for name, regularizer, peers in catalogue:
        calls = {}
        for peer, function in peers.items():
            if peer in ("optax", "jaxopt"):
                calls[peer] = functools.partial(jax.jit(jax.vmap(function) if batched else function), on_device)
            elif not batched:
                calls[peer] = functools.partial(function, x)
            elif len(peers) == 1:  # A Python loop over rows would never be the fastest of several.
                calls[peer] = lambda function=function: np.stack([function(row) for row in x])
        call = functools.partial(jax.jit(lambda x, regularizer=regularizer: regularizer.prox(x)), on_device)
        ours, floor, *theirs = harness.side_by_side(call, copy, *calls.values(), budget=BUDGET)
        work = f"{name} {label}{'×'.join(map(str, x.shape))}"
        if not calls:
            yield harness.row(work, "a copy", ours, floor)
            continue
        peer, best = min(zip(calls, theirs, strict=True), key=lambda pair: pair[1].warm)
        distance = float(np.abs(np.asarray(calls[peer]()) - np.asarray(call())).max())
        yield harness.row(work, peer, ours, best, distance=distance, memory_speed=best.warm < 2 * floor.warm)


def every_map():
    for n in SIZES:
        side = math.isqrt(n)
        yield from compare(entrywise(), normal(n))
        yield from compare(vectors(n), normal(n))
        yield from compare(groups(side), normal(side, side))
        yield from compare(matrices(min(side, 300)), normal(min(side, 300), min(side, 300)))
    for n in harness.sized(smoke=[8], cpu=[100, 1000]):
        yield from compare(systems(n), normal(n))
    yield from compare(entrywise(), normal(ROWS, WIDTH))
    yield from compare(vectors(WIDTH), normal(ROWS, WIDTH), batched=True)
    few = max(ROWS // 16, 2)
    yield from compare(groups(4), normal(ROWS, 4, 4), batched=True)
    yield from compare(systems(WIDTH), normal(few, WIDTH), batched=True)
    yield from compare(matrices(4), normal(few, 4, 4), batched=True)


def maps():
    """Target: never slower than the fastest peer, and 2x in geometric mean where it leaves room."""
    compared = []
    for result in every_map():
        compared += [result] * ("memory_speed" in result)
        yield result
    ratios = [result["ratio"] for result in compared if not result["memory_speed"]]
    print(f"geometric mean over {len(ratios)} cases: {statistics.geometric_mean(ratios):.2f}x")
    slower = [f"{result['work']} ({result['ratio']:.2f}x)" for result in compared if result["ratio"] < 0.95]
    print(f"slower than the fastest peer in {len(slower)} of {len(compared)}: {', '.join(slower)}")


def simplex():
    """Target: 10x from 100,000 entries up. Uniform entries crowd the threshold, and take the most rounds."""
    for n in harness.sized(smoke=[100], cpu=[100_000, 1_000_000]):
        yield from compare(thresholds(n), normal(n), label="normal ")
        yield from compare(thresholds(n), random.random(n, np.float32), label="uniform ")


def adam():
    """Target: a step of `proximal` around Adam takes at most 1.3x Adam's, a ratio of 0.77 or more."""

    def stepper(method, params, gradient):
        @functools.partial(jax.jit, donate_argnums=0)
        def step(carry, gradient):
            def one(count, carry):
                updates, state = method.update(optax.tree.scale(1 + count % 2, gradient), carry[1], carry[0])
                return optax.apply_updates(carry[0], updates), state

            return jax.lax.fori_loop(0, 20, one, carry)  # inside a compiled loop, as `train` runs it

        carry = [jax.tree.map(jnp.copy, (params, method.init(params)))]

        def call():
            carry[0] = step(carry[0], gradient)
            return carry[0]

        return call

    regularizers = {"l1": prox.l1(0.1), "box": prox.box(-1, 1), "elastic_net": prox.elastic_net(0.1, 0.1)}
    for width in harness.sized(smoke=[4], cpu=[64, 256, 1024]):
        shapes = {"kernel": (width, width), "bias": (width,), "head": (width, 2)}
        params, gradient = ({k: jnp.asarray(normal(*shape)) for k, shape in shapes.items()} for _ in range(2))
        methods = [optax.adam(1e-3), *(rg.proximal(g, 1e-3, optax.adam) for g in regularizers.values())]
        alone, *costs = harness.side_by_side(*(stepper(m, params, gradient) for m in methods), budget=0.3)
        for name, cost in zip(regularizers, costs, strict=True):
            yield harness.row(f"20 steps of Adam with {name}, width {width}", "optax.adam", cost, alone)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", module="jaxopt|pyproximal")
    harness.run(maps, simplex, adam)
