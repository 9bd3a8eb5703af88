"""Which outputs of a function are linear in which inputs, read from its trace."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from regrew.core.types import Tree

_NONLINEAR = object()

_ADDITIVE = {"add", "add_any", "sub", "neg", "copy", "convert_element_type", "pvary", "reshard"}


class Dependence(NamedTuple):
    """How a trace's variables depend on some named inputs.

    Attributes:
        origins: By a variable's id, the name of an input x if the variable is a·x + b entry by entry, and
            `_NONLINEAR` if it depends on the inputs in any way that is not proved to be that.
    """

    origins: dict[int, Any]

    def reaches(self, variables: Iterable[Any]) -> bool:
        """Says whether any of the variables depends on the inputs."""
        return any(self.origins.get(id(variable)) is not None for variable in variables)

    def is_linear(self, variable: Any, name: str | None = None) -> bool:
        """Says whether the variable is a·x + b for the input x of that name, or for any one."""
        origin = self.origins.get(id(variable))
        return isinstance(origin, str) and name in (origin, None)


class Trace:
    """A traced function. `inputs` and `outputs` are its arguments and result, with a variable for each array."""

    def __init__(self, function: Callable[..., Tree], *arguments: Tree) -> None:
        closed, result = jax.make_jaxpr(function, return_shape=True)(*arguments)
        self._jaxpr = closed.jaxpr
        self.inputs = jax.tree.structure(arguments).unflatten(self._jaxpr.invars)
        self.outputs = jax.tree.structure(result).unflatten(self._jaxpr.outvars)

    def follow(self, sources: Mapping[str, Any], *, stop: Iterable[Any] = (), uniform: bool = False) -> Dependence:
        """Returns how each variable depends on some inputs.

        Args:
            sources: Input variables by name.
            stop: Variables to treat as constants.
            uniform: Whether only scalar factors count as linear.
        """
        found = {id(variable): name for name, variable in sources.items()}
        _propagate(self._jaxpr, found, set(map(id, stop)), uniform)
        return Dependence(found)


def _propagate(jaxpr: Any, found: dict[int, Any], stop: set[int], uniform: bool) -> None:
    for equation in jaxpr.eqns:
        origins = [found.get(id(variable)) for variable in equation.invars]
        if all(origin is None for origin in origins):
            continue
        if equation.primitive.name in ("jit", "pjit"):
            body = equation.params["jaxpr"].jaxpr
            inside = dict(zip(map(id, body.invars), origins, strict=True))
            _propagate(body, inside, set(), uniform)
            results = [inside.get(id(variable)) for variable in body.outvars]
        else:
            results = [_origin(equation, origins, uniform)] * len(equation.outvars)
        found |= {id(out): result for out, result in zip(equation.outvars, results, strict=True) if id(out) not in stop}


def _origin(equation: Any, origins: list[Any], uniform: bool) -> Any:
    name, sources = equation.primitive.name, {origin for origin in origins if origin is not None}
    if len(sources) > 1:
        return _NONLINEAR
    if name in _ADDITIVE and jnp.issubdtype(equation.outvars[0].aval.dtype, jnp.floating):
        return sources.pop()
    if name == "integer_pow" and equation.params["y"] == 1:
        return sources.pop()
    if (name == "mul" and None in origins) or (name == "div" and origins[1] is None):
        factor = equation.invars[origins.index(None)]
        scalar = not factor.aval.shape
        if scalar and isinstance(factor, Literal) and np.asarray(factor.val) == 0:
            return None
        if scalar or not uniform:
            return sources.pop()
    return _NONLINEAR
