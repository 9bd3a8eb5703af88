"""Parameters: how users' input becomes a pytree of arrays, and which parts of a policy are trained."""

from numbers import Number
from typing import Any, NamedTuple

import jax
import numpy as np

from regrew.core import checks
from regrew.core.types import Params, Tree


class PolicyParams(NamedTuple):
    """Everything that a policy needs to act.

    Attributes:
        weights: The network's trained arrays. A bare regularizer acts on these alone.
        log_std: The log-spread of continuous actions, or None. Trained, and regularized only by name.
        statistics: Observation statistics and the network's untrained arrays, or None. They get no
            gradient and no regularizer, and only `step` rewrites them.
    """

    weights: Tree
    log_std: Tree = None
    statistics: Tree = None


class Design(NamedTuple):
    """The rules that a policy's weights were trained under, which hold for those weights in every later release.

    Attributes:
        network: The edition of the default networks, and of how they are shown observations.
        actions: The edition of how their outputs become actions. A user's own network always has the first.
    """

    network: int = 1
    actions: int = 1


LATEST_DESIGN = Design()


def design_of(params: PolicyParams) -> Design:
    """Later editions mark their statistics with a key such as "design 2 1", which survives `jit` and any format."""
    marks = [name.split()[1:] for name in params.statistics or {} if str(name).startswith("design ")]
    return Design(*map(int, *marks)) if marks else Design()


def require_known_design(params: PolicyParams) -> None:
    if any(edition > latest for edition, latest in zip(design_of(params), LATEST_DESIGN, strict=True)):
        raise ValueError(f"this policy has {design_of(params)}, from a later release; upgrade regrew")


def as_params(params: Any) -> Params:
    """Returns floating JAX arrays for the numbers, lists of numbers and NumPy arrays in `params`."""

    def convert(leaf: Any) -> jax.Array:
        return checks.floating(leaf, "a parameter")

    if isinstance(params, PolicyParams):
        return with_statistics(jax.tree.map(convert, trained(params)), params.statistics)
    return jax.tree.map(convert, params, is_leaf=is_number_list)


def is_number_list(node: Any) -> bool:
    """Says whether `node` is a list, maybe nested, that its writer meant as one array."""
    return (
        isinstance(node, list)
        and len(node) > 0
        and all(isinstance(item, Number | np.bool_) or is_number_list(item) for item in node)
    )


def trained(params: Params) -> Params:
    """Returns `params` without its statistics: the tree that gradients and optimizers' states follow."""
    return with_statistics(params, None)


def statistics_of(params: Params) -> Tree:
    return params.statistics if isinstance(params, PolicyParams) else None


def with_statistics(params: Params, statistics: Tree) -> Params:
    return params._replace(statistics=statistics) if isinstance(params, PolicyParams) else params
