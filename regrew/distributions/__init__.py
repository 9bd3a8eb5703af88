"""Distributions with `sample(key)`, `log_prob(x)` and `mode()`. Leading axes are batch axes."""

from regrew.distributions.continuous import ClippedNormal, Normal, RoundedNormal, SquashedNormal
from regrew.distributions.discrete import Bits, Categorical
from regrew.distributions.sequences import CausalModel, Sequences

__all__ = [
    "Bits",
    "Categorical",
    "CausalModel",
    "ClippedNormal",
    "Normal",
    "RoundedNormal",
    "Sequences",
    "SquashedNormal",
]
