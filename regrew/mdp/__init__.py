"""Tabular Markov decision processes, with exact answers."""

from regrew.mdp.evaluation import occupancy, state_values, value
from regrew.mdp.generators import chain, grid_world, random, river_swim
from regrew.mdp.planning import Solution, solve
from regrew.mdp.tabular import Tabular
from regrew.mdp.toy_text import from_gymnasium

__all__ = [
    "Solution",
    "Tabular",
    "chain",
    "from_gymnasium",
    "grid_world",
    "occupancy",
    "random",
    "river_swim",
    "solve",
    "state_values",
    "value",
]
