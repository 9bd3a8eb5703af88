"""Maximize E[R] − G in JAX: problems, regularizers, methods as optax transforms, and one loop."""

from regrew import distributions, mdp, prox, spaces
from regrew.core.params import PolicyParams
from regrew.core.reports import Status
from regrew.episodes.env import Env
from regrew.episodes.problem import episodes
from regrew.estimators.page import page
from regrew.estimators.recursive import hessian_aided, srvr_pg, storm, svrpg
from regrew.estimators.score_function import score_function
from regrew.problems.evaluation import draw, evaluate, expectation
from regrew.problems.host import host
from regrew.problems.sampled import Problem, conditional
from regrew.problems.sharded import shard
from regrew.problems.sums import finite_sum, logged
from regrew.proximal import proximal
from regrew.training.run import Run, TrainingError
from regrew.training.step import solution, step
from regrew.training.train import train
