"""Regularizers: penalties and sets, each with its value and its proximal map."""

from regrew.prox.birkhoff import doubly_stochastic
from regrew.prox.budgets import box_budget, capped_simplex
from regrew.prox.calculus import conjugate, custom, moreau_envelope
from regrew.prox.entrywise import (
    box,
    elastic_net,
    hinge,
    huber,
    l1,
    linear,
    linf_ball,
    log_barrier,
    negative_entropy,
    non_negative,
    squared_l2,
)
from regrew.prox.linear_algebra import affine, halfspace, hyperplane, quadratic
from regrew.prox.nonconvex import l0, mcp, scad, top_k
from regrew.prox.norms import group_lasso, l2_ball, l2_norm, second_order_cone, sparse_group_lasso, sphere
from regrew.prox.optimality import gradient_mapping, subdifferential_distance
from regrew.prox.polyhedra import polyhedron
from regrew.prox.regularizer import Regularizer
from regrew.prox.sequences import fused_lasso, monotone, sorted_l1, total_variation
from regrew.prox.sizes import sparsity
from regrew.prox.spectral import low_rank, nuclear_ball, nuclear_norm, orthogonal, psd_cone, spectral_ball
from regrew.prox.thresholds import l1_ball, linf_norm, simplex

__all__ = [
    "Regularizer",
    "affine",
    "box",
    "box_budget",
    "capped_simplex",
    "conjugate",
    "custom",
    "doubly_stochastic",
    "elastic_net",
    "fused_lasso",
    "gradient_mapping",
    "group_lasso",
    "halfspace",
    "hinge",
    "huber",
    "hyperplane",
    "l0",
    "l1",
    "l1_ball",
    "l2_ball",
    "l2_norm",
    "linear",
    "linf_ball",
    "linf_norm",
    "log_barrier",
    "low_rank",
    "mcp",
    "monotone",
    "moreau_envelope",
    "negative_entropy",
    "non_negative",
    "nuclear_ball",
    "nuclear_norm",
    "orthogonal",
    "polyhedron",
    "psd_cone",
    "quadratic",
    "scad",
    "second_order_cone",
    "simplex",
    "sorted_l1",
    "sparse_group_lasso",
    "sparsity",
    "spectral_ball",
    "sphere",
    "squared_l2",
    "subdifferential_distance",
    "top_k",
    "total_variation",
]
