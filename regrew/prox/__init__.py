"""Regularizers: penalties and sets, each with its value and its proximal map."""

from regrew.prox.entrywise import box, l1
from regrew.prox.regularizer import Regularizer
from regrew.prox.thresholds import simplex

__all__ = ["Regularizer", "box", "l1", "simplex"]
