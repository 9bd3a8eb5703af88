"""The method for a black box: CMA-ES, with a model of the score, restarts, limits and noise."""

from regrew.estimators.evolution.method import evolution

__all__ = ["evolution"]
