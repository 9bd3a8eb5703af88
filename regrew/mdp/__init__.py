"""Tabular Markov decision processes, with exact answers."""

from regrew.mdp.evaluation import occupancy, state_values, value
from regrew.mdp.tabular import Tabular

__all__ = ["Tabular", "occupancy", "state_values", "value"]
