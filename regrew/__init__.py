"""Maximize E[R] − G in JAX: problems, regularizers, methods as optax transforms, and one loop."""

from regrew import constraints, distributions, extend, fex, lm, mdp, performative, plot, prox, qreps, spaces
from regrew.auto import auto
from regrew.auto.study import Study
from regrew.core.params import PolicyParams
from regrew.core.reports import Status
from regrew.deployment.exporting import export
from regrew.diagnostics import theory
from regrew.diagnostics.checker import check
from regrew.diagnostics.stationarity import stationarity
from regrew.diagnostics.variance import compare
from regrew.episodes.problem import episodes
from regrew.episodes.rendering import render
from regrew.episodes.replay import replay
from regrew.episodes.segments import segments
from regrew.episodes.with_critic import with_critic
from regrew.estimators.evolution import evolution
from regrew.estimators.pacing import paced
from regrew.estimators.page import page
from regrew.estimators.perturbation import pathwise, zeroth_order
from regrew.estimators.recursive import hessian_aided, srvr_pg, storm, svrpg
from regrew.estimators.reuse import reuse
from regrew.estimators.score_function import score_function
from regrew.estimators.staged import staged
from regrew.problems.black_box import black_box
from regrew.problems.evaluation import draw, evaluate, expectation
from regrew.problems.host import host
from regrew.problems.sampled import Problem, conditional
from regrew.problems.sharded import shard
from regrew.problems.sums import finite_sum, logged
from regrew.proximal import dual_averaging, fista, proximal
from regrew.simulators.env import Env
from regrew.storage.saves import CheckpointError
from regrew.training.loading import load, load_run, save
from regrew.training.run import Run, TrainingError
from regrew.training.step import solution, step
from regrew.training.sweep import sweep
from regrew.training.sweep_result import Sweep
from regrew.training.train import train

__all__ = [
    "CheckpointError",
    "Env",
    "PolicyParams",
    "Problem",
    "Run",
    "Status",
    "Study",
    "Sweep",
    "TrainingError",
    "auto",
    "black_box",
    "check",
    "compare",
    "conditional",
    "constraints",
    "distributions",
    "draw",
    "dual_averaging",
    "episodes",
    "evaluate",
    "evolution",
    "expectation",
    "export",
    "extend",
    "fex",
    "finite_sum",
    "fista",
    "hessian_aided",
    "host",
    "lm",
    "load",
    "load_run",
    "logged",
    "mdp",
    "paced",
    "page",
    "pathwise",
    "performative",
    "plot",
    "prox",
    "proximal",
    "qreps",
    "render",
    "replay",
    "reuse",
    "save",
    "score_function",
    "segments",
    "shard",
    "solution",
    "spaces",
    "srvr_pg",
    "staged",
    "stationarity",
    "step",
    "storm",
    "svrpg",
    "sweep",
    "theory",
    "train",
    "with_critic",
    "zeroth_order",
]
