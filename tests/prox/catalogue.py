"""Every map, on a 4×4 matrix, beside an answer reached another way. A new map costs one line here."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import cvxpy as cp
import jax.numpy as jnp
import numpy as np

from regrew import prox

_random = np.random.default_rng(0)
W = _random.uniform(0.2, 1.5, (4, 4))
C = _random.normal(size=(4, 4))
A = _random.normal(size=(24, 16))
Q = A[:5].T @ A[:5]
RANKS = np.linspace(1.0, 0.1, 16)
IDS = np.array([[0, 0, 1, 2], [1, 1, 0, 2], [4, 4, 4, 2], [0, 1, 4, 4]])
REDUNDANT = np.vstack([A[:3], A[0] + A[1]])


class Case(NamedTuple):
    """`make(s)` is the map for a strength or size s. `model(u, s)` is its CVXPY penalty, or constraints."""

    make: Callable
    model: Callable


def flat(u):
    return cp.vec(u, order="C")


def l1(u):
    return cp.sum(cp.abs(u))


def rows(u):
    return cp.sum(cp.norm(u, 2, axis=1))


def variation(u):
    return l1(cp.diff(u, axis=1))


def slope(u):
    drops = RANKS - np.append(RANKS[1:], 0)
    return sum(drop * cp.sum_largest(cp.abs(flat(u)), k) for k, drop in enumerate(drops, 1))


def by_id(u, strengths):
    return sum(strengths[g] * cp.norm(flat(u)[np.flatnonzero(g == IDS)]) for g in np.unique(IDS))


PENALTIES = {
    "l1": Case(lambda s: prox.l1(s * W), lambda u, s: s * l1(cp.multiply(W, u))),
    "l2_norm": Case(prox.l2_norm, lambda u, s: s * cp.norm(u, "fro")),
    "squared_l2": Case(prox.squared_l2, lambda u, s: s / 2 * cp.sum_squares(u)),
    "elastic_net": Case(lambda s: prox.elastic_net(s, 2), lambda u, s: s * l1(u) + cp.sum_squares(u)),
    "linf_norm": Case(lambda s: prox.linf_norm(3 * s, 1), lambda u, s: 3 * s * cp.sum(cp.max(cp.abs(u), 1))),
    "group_lasso": Case(lambda s: prox.group_lasso(2 * s * W[0], 0), lambda u, s: 2 * s * W[0] @ cp.norm(u, 2, 0)),
    "group_lasso by leaf": Case(lambda s: prox.group_lasso(s, None), lambda u, s: s * cp.norm(u, "fro")),
    "group_lasso by id": Case(lambda s: prox.group_lasso(s * RANKS[:5], groups=IDS), lambda u, s: s * by_id(u, RANKS)),
    "sparse_group_lasso": Case(lambda s: prox.sparse_group_lasso(0.3, s, 1), lambda u, s: 0.3 * l1(u) + s * rows(u)),
    "sorted_l1": Case(lambda s: prox.sorted_l1(s * RANKS), lambda u, s: s * slope(u)),
    "huber": Case(lambda s: prox.huber(s, 0.4), lambda u, s: s / 2 * cp.sum(cp.huber(u, 0.4))),
    "hinge": Case(lambda s: prox.hinge(s, 0.5), lambda u, s: s * cp.sum(cp.pos(0.5 - u))),
    "total_variation": Case(lambda s: prox.total_variation(s, None), lambda u, s: s * cp.tv(flat(u))),
    "fused_lasso": Case(lambda s: prox.fused_lasso(0.2, s), lambda u, s: 0.2 * l1(u) + s * variation(u)),
    "nuclear_norm": Case(prox.nuclear_norm, lambda u, s: s * cp.normNuc(u)),
    "negative_entropy": Case(prox.negative_entropy, lambda u, s: -s * cp.sum(cp.entr(u))),
    "log_barrier": Case(prox.log_barrier, lambda u, s: -s * cp.sum(cp.log(u))),
    "linear": Case(lambda s: prox.linear(s * C), lambda u, s: s * C.ravel() @ flat(u)),
    "quadratic": Case(
        lambda s: prox.quadratic(Q, s * A[6]),
        lambda u, s: cp.sum_squares(A[:5] @ flat(u)) / 2 + s * A[6] @ flat(u),
    ),
    "scaled and shifted": Case(lambda s: s * prox.l1(1.0).shift(C), lambda u, s: s * l1(u - C)),
    "moreau_envelope": Case(
        lambda s: prox.moreau_envelope(prox.l1(1.0), s), lambda u, s: cp.sum(cp.huber(u, s)) / (2 * s)
    ),
    "conjugate": Case(lambda s: prox.conjugate(prox.box(-s, 1.0)), lambda u, s: cp.sum(cp.maximum(-s * u, u))),
    "custom": Case(
        lambda s: s * prox.custom(jnp.square, lambda x, step: x / (1 + 2 * step)),
        lambda u, s: s * cp.sum_squares(u),
    ),
    "iterated sum": Case(
        lambda s: prox.group_lasso(s, 1) + prox.total_variation(0.3, 0),
        lambda u, s: s * rows(u) + 0.3 * variation(u.T),
    ),
}

SETS = {
    "box": Case(lambda s: prox.box(-s * W, 0.3), lambda u, s: [-s * W <= u, u <= 0.3]),
    "non_negative": Case(lambda s: prox.non_negative(), lambda u, s: [u >= 0]),
    "linf_ball": Case(prox.linf_ball, lambda u, s: [cp.abs(u) <= s]),
    "l1_ball": Case(lambda s: prox.l1_ball(4 * s), lambda u, s: [l1(u) <= 4 * s]),
    "l2_ball": Case(lambda s: prox.l2_ball(2 * s, 1), lambda u, s: [cp.norm(u, 2, axis=1) <= 2 * s]),
    "simplex": Case(lambda s: prox.simplex(0, s), lambda u, s: [u >= 0, cp.sum(u, 0) == s]),
    "capped_simplex": Case(prox.capped_simplex, lambda u, s: [u >= 0, u <= s, cp.sum(u, 1) == 1]),
    "box_budget": Case(
        lambda s: prox.box_budget(-W, None, s, np.round(C), at_most=True),
        lambda u, s: [u >= -W, np.round(C).ravel() @ flat(u) <= s],
    ),
    "halfspace": Case(lambda s: prox.halfspace(C, -s), lambda u, s: [C.ravel() @ flat(u) <= -s]),
    "hyperplane": Case(lambda s: prox.hyperplane(C[0], s, 1), lambda u, s: [u @ C[0] == s]),
    "affine": Case(
        lambda s: prox.affine(REDUNDANT, s * REDUNDANT[:, 0]), lambda u, s: [A[:3] @ flat(u) == s * A[:3, 0]]
    ),
    "second_order_cone": Case(lambda s: prox.second_order_cone(), lambda u, s: [cp.norm(u[:, :3], 2, 1) <= u[:, 3]]),
    "monotone": Case(lambda s: prox.monotone(None), lambda u, s: [cp.diff(flat(u)) >= 0]),
    "psd_cone": Case(lambda s: prox.psd_cone(), lambda u, s: [u == u.T, u >> 0]),
    "spectral_ball": Case(lambda s: prox.spectral_ball(2 * s), lambda u, s: [cp.sigma_max(u) <= 2 * s]),
    "nuclear_ball": Case(lambda s: prox.nuclear_ball(3 * s), lambda u, s: [cp.normNuc(u) <= 3 * s]),
    "doubly_stochastic": Case(
        lambda s: prox.doubly_stochastic(), lambda u, s: [u >= 0, cp.sum(u, 0) == 1, cp.sum(u, 1) == 1]
    ),
    "polyhedron": Case(
        lambda s: prox.polyhedron(A, s * np.ones(24), (np.ones((1, 16)), [0.1])),
        lambda u, s: [A @ flat(u) <= s, cp.sum(u) == 0.1],
    ),
}


def by_grid(penalty):
    """Minimizes entry by entry on ever finer grids, which always hold 0."""

    def solve(x, s, step):
        best = x
        for width in (np.abs(x).max() + 1, 1e-2, 1e-5):
            grid = np.append(best[..., None] + np.linspace(-width, width, 4001), 0 * x[..., None], -1)
            costs = step * penalty(np.abs(grid), s) + (grid - x[..., None]) ** 2 / 2
            best = np.take_along_axis(grid, costs.argmin(-1)[..., None], -1)[..., 0]
        return best

    return solve


def mcp(x, s, gamma=2.0):
    return np.where(x <= gamma * s, s * x - x**2 / (2 * gamma), gamma * s**2 / 2)


def scad(x, s, a=3.7):
    middle = (2 * a * s * x - x**2 - s**2) / (2 * (a - 1))
    return np.where(x <= s, s * x, np.where(x <= a * s, middle, (a + 1) * s**2 / 2))


def best_pairs(x, *_):
    masks = np.array([mask for mask in itertools.product([0, 1], repeat=4) if sum(mask) == 2])
    return x * masks[(x**2 @ masks.T).argmax(1)]


def leading_plane(x, *_):
    basis = np.linalg.eigh(x @ x.T)[1][:, -2:]
    return basis @ basis.T @ x


def polar(x, *_):
    for _ in range(60):
        x = (x + np.linalg.inv(x).T) / 2
    return x


# Here the model is `solve(x, s, step)`.
NOT_CONVEX = {
    "l0": Case(prox.l0, by_grid(lambda x, s: s * (x != 0))),
    "mcp": Case(lambda s: prox.mcp(s, 2.0), by_grid(mcp)),
    "scad": Case(prox.scad, by_grid(scad)),
    "top_k": Case(lambda s: prox.top_k(2, 1), best_pairs),
    "sparsity": Case(lambda s: prox.sparsity(zeros=0.5), lambda x, s, step: x * (np.abs(x) > np.median(np.abs(x)))),
    "low_rank": Case(lambda s: prox.low_rank(2), leading_plane),
    "sphere": Case(prox.sphere, lambda x, s, step: s * x / np.linalg.norm(x)),
    "orthogonal": Case(lambda s: prox.orthogonal(), polar),
}


def solve(objective, constraints=()):
    """Solves to well below 1e-6 in the argument, which an interior point's gap does not promise."""
    problem = cp.Problem(cp.Minimize(objective), list(constraints))
    problem.solve(cp.SCS, eps_abs=1e-10, eps_rel=1e-10, max_iters=200_000)
    return problem.value


def reference(model, x, step=1.0):
    """Returns CVXPY's prox. `model(u)` gives a penalty, constraints, or a pair of both."""
    u = cp.Variable(x.shape)
    parts = model(u)
    penalty, constraints = parts if isinstance(parts, tuple) else (0, parts) if isinstance(parts, list) else (parts, [])
    solve(penalty + cp.sum_squares(cp.multiply(1 / np.sqrt(2 * step), u - x)), constraints)
    return u.value
