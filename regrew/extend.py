"""All that a new problem, estimator, critic or regularizer needs. CONTRIBUTING.md has a recipe for each."""

from regrew.core.parts import Part, static
from regrew.core.reports import Count, Report, Status
from regrew.core.settings import recorded
from regrew.episodes.critics import Critic
from regrew.estimators.base import estimator, first_report, gradient, with_status
from regrew.problems.base import BaseProblem, PerLane, Samples, Traits, Wrapper, draw_report, lanes_of
from regrew.problems.lanes import Lanes
from regrew.problems.surrogate import Terms, Weighting, gain, log_ratio, terms
from regrew.prox.arguments import weights
from regrew.prox.regularizer import entrywise, rowwise
from regrew.prox.terms import Rule

__all__ = [
    "BaseProblem", "Count", "Critic", "Lanes", "Part", "PerLane", "Report", "Rule", "Samples", "Status", "Terms",
    "Traits", "Weighting", "Wrapper", "draw_report", "entrywise", "estimator", "first_report", "gain", "gradient",
    "lanes_of", "log_ratio", "recorded", "rowwise", "static", "terms", "weights", "with_status",
]  # fmt: skip
