"""Parameters: how users' input becomes a pytree of arrays, and which parts of a policy are trained."""

from __future__ import annotations

import sys
from numbers import Number
from typing import Any, NamedTuple

import jax
import numpy as np

from regrew.core import checks
from regrew.core.reports import replaced
from regrew.core.types import Params, Tree


class PolicyParams(NamedTuple):
    """Everything that a policy needs to act.

    Attributes:
        weights: The network's trained arrays. A bare regularizer acts on these alone.
        log_std: The log-spread of continuous actions, or None. Trained, and regularized only by name.
        statistics: Observation statistics and the network's untrained arrays, or None. They get no gradient and no
            regularizer, and only `step` rewrites them.

    >>> import jax, regrew as rg
    >>> params = rg.episodes("Pendulum-v1").init(jax.random.key(0))
    >>> sorted(params.weights), params.log_std.shape
    (['Dense_0', 'Dense_1', 'Dense_2'], (1,))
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


LATEST_DESIGN = Design(2, 2)


def design_of(params: PolicyParams) -> Design:
    """Later editions mark their statistics with a key such as "design 2 1", which survives `jit` and any format."""
    marks = [name.split()[1:] for name in params.statistics or {} if str(name).startswith("design ")]
    return Design(*map(int, marks[0])) if marks else Design()


def mark_of(design: Design) -> dict[str, None]:
    """Returns the entry of a policy's statistics that `design_of` reads."""
    return {} if design == Design() else {f"design {design.network} {design.actions}": None}


def require_known_design(params: PolicyParams) -> None:
    if any(edition > latest for edition, latest in zip(design_of(params), LATEST_DESIGN, strict=True)):
        raise ValueError(f"this policy has {design_of(params)}, from a later release; upgrade regrew")


def as_params(params: Any) -> Params:
    """Returns floating JAX arrays for the numbers, lists of numbers and NumPy arrays in `params`."""

    def convert(leaf: Any) -> jax.Array:
        return checks.floating(leaf, "a parameter")

    if isinstance(params, PolicyParams):
        return with_statistics(jax.tree.map(convert, trained(params)), params.statistics)
    if nnx := _nnx():
        params = replaced(nnx.Module, _repeatable, params)
    return jax.tree.map(convert, params, is_leaf=is_number_list)


def _nnx() -> Any:
    """Returns flax.nnx if the user has imported it. If not, no parameter can be one of its objects."""
    return sys.modules.get("flax.nnx")


def _repeatable(node: Any) -> Any:
    """Returns a copy of an nnx module that gives one input one output: in evaluation mode, with no random streams."""
    nnx = _nnx()
    node = nnx.clone(node)
    node.eval()
    nnx.pop(node, nnx.RngState)
    return node


def _is_untrained(node: Any) -> bool:
    return bool(nnx := _nnx()) and isinstance(node, nnx.Variable) and not isinstance(node, nnx.Param)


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
    """Returns a policy's statistics, or the values of the nnx variables that are no `Param`; None if there are none."""
    if isinstance(params, PolicyParams):
        return params.statistics
    return [node.get_value() for node in jax.tree.leaves(params, _is_untrained) if _is_untrained(node)] or None


def with_statistics(params: Params, statistics: Tree) -> Params:
    if isinstance(params, PolicyParams):
        return params._replace(statistics=statistics)
    values = iter(statistics or ())

    def filled(node: Any) -> Any:
        return node.replace(value=next(values, None)) if _is_untrained(node) else node

    return jax.tree.map(filled, params, is_leaf=_is_untrained) if _nnx() else params
