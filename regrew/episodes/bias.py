"""A λ for advantages that stays below 1 only while the data show no bias from it.

The gradient at λ = 1 is unbiased. If that at a lower λ is too, their difference has a mean of zero, and its directions
in k batches add up to a length of about √k. A longer sum shows a bias, and any that persists is shown in the end.
"""

from typing import NamedTuple

import jax.numpy as jnp
import optax

from regrew.core import moments
from regrew.core.control import select
from regrew.core.params import trained
from regrew.core.types import Array, Params

_FIRST_GAP = 0.4  # 1 − λ
_WARMING = 60  # batches
_EVIDENCE = 6  # the sum's squared length over k, which is about 1 with no bias
_SHRINKING = 4  # of the gap, each time that a bias is shown


class Evidence(NamedTuple):
    gap: Array
    total: Params  # the sum of the differences' directions at this gap
    batches: Array


def start(params: Params) -> Evidence:
    return Evidence(jnp.array(_FIRST_GAP, float), optax.tree.zeros_like(trained(params), float), jnp.zeros(()))


def gae_lambda(evidence: Evidence, batches: Array) -> Array:
    """A new critic knows nothing, so it is trusted only by degrees."""
    return 1 - evidence.gap * jnp.minimum(batches / _WARMING, 1) ** 2


def weighed(evidence: Evidence, difference: Params) -> Evidence:
    """Adds one batch's difference between the two gradients."""
    direction = moments.divided(optax.tree.cast(difference, float), moments.unit(moments.norm(difference)))
    evidence = Evidence(evidence.gap, optax.tree.add(evidence.total, direction), evidence.batches + 1)
    shown = optax.tree.norm(evidence.total, squared=True) > _EVIDENCE * evidence.batches
    return select(shown, optax.tree.zeros_like(evidence)._replace(gap=evidence.gap / _SHRINKING), evidence)
