"""Q-REPS: mirror descent on an MDP's linear program, through its dual, the logistic Bellman error."""

from regrew.qreps.empirical import Batch, empirical_bellman_error, game, learner_loss, sample_weights
from regrew.qreps.exact_rounds import exact
from regrew.qreps.program import (
    logistic_bellman_error,
    logistic_value,
    optimal_occupancy,
    optimal_policy,
    primal_objective,
)
from regrew.qreps.sampled_rounds import sampled

__all__ = [
    "Batch",
    "empirical_bellman_error",
    "exact",
    "game",
    "learner_loss",
    "logistic_bellman_error",
    "logistic_value",
    "optimal_occupancy",
    "optimal_policy",
    "primal_objective",
    "sample_weights",
    "sampled",
]
