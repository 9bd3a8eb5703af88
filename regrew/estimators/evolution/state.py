"""What a search carries from step to step."""

from typing import NamedTuple

from regrew.core.reports import Report
from regrew.core.types import Array
from regrew.estimators.evolution.noise import Noise
from regrew.estimators.evolution.objective import Scored
from regrew.estimators.evolution.restarts import Course


class Generation(NamedTuple):
    """Candidates in the order in which they are scored. The arrays have room for the largest population."""

    z: Array  # whitened, as drawn
    scored: Scored  # their points, made legal; the first `done` have their scores
    outside: Array  # the mean squared distance that they were moved into bounds, in standard deviations
    size: Array
    done: Array
    due: Array  # how many must be scored before the model is asked again
    audit: Array  # whether the first is the best point again, to see if its score repeats


class State(NamedTuple):
    generation: Generation
    course: Course
    noise: Noise
    archive: Scored | None  # the latest evaluations, newest last, for the model
    archived: Array  # how many since the last restart
    best: Scored
    best_std: Array  # the spreads when it was found
    generations: Array
    restarts: Array
    report: Report
