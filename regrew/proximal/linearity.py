"""Which outputs of a function are linear in which inputs."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple

import jax

from regrew.core.closures import Operation, hoist
from regrew.core.types import Tree

Factors = Literal["any", "scalar", "fixed"]

_NONLINEAR = object()
_ADDITIVE = {"add", "add_any", "sub", "neg", "copy", "convert_element_type", "pvary", "reshard"}


class Dependence(NamedTuple):
    """How a trace's variables depend on some named inputs.

    Attributes:
        origins: For each variable, the name of an input x if the variable is a·x + b entry by entry, and
            `_NONLINEAR` if it depends on the inputs in any way that is not proved to be that.
    """

    origins: dict[int, Any]

    def reaches(self, variables: Iterable[Any]) -> bool:
        """Says whether any of the variables depends on the inputs."""
        return any(self.origins.get(variable) is not None for variable in variables)

    def is_linear(self, variable: Any, name: str | None = None) -> bool:
        """Says whether the variable is a·x + b for the input x of that name, or for any one."""
        origin = self.origins.get(variable)
        return isinstance(origin, str) and name in (origin, None)


class Flow:
    """A traced function. `inputs` and `outputs` are its arguments and result, with a variable for each array."""

    def __init__(self, function: Callable[..., Tree], *arguments: Tree) -> None:
        self._trace = hoist(function, *arguments).trace
        self.shapes, structure, (inputs, outputs) = (
            self._trace.shapes,
            jax.tree.structure(arguments),
            self._trace.ends(),
        )
        self.inputs = structure.unflatten(inputs[len(inputs) - structure.num_leaves :])
        self.outputs = jax.tree.structure(self.shapes).unflatten(outputs)

    def follow(self, sources: Mapping[str, Any], *, stop: Iterable[Any] = (), factors: Factors = "any") -> Dependence:
        """Returns how each variable depends on some inputs.

        Args:
            sources: Input variables by name.
            stop: Variables to treat as constants.
            factors: Those that count as linear: any, only scalars, or only numbers that are not traced.
        """
        marks = {variable: name for name, variable in sources.items()}
        return Dependence(self._trace.propagate(marks, functools.partial(_origin, factors), set(stop)))


def _origin(factors: Factors, operation: Operation, origins: list[Any]) -> Any:
    name, sources = operation.name, {origin for origin in origins if origin is not None}
    if len(sources) > 1:
        return _NONLINEAR
    if (name in _ADDITIVE and operation.floating) or (name == "integer_pow" and operation.params["y"] == 1):
        return sources.pop()
    if (name == "mul" and None in origins) or (name == "div" and origins[1] is None):
        if operation.literals[factor := origins.index(None)] == 0:
            return None
        kinds = {"any": True, "scalar": not operation.shapes[factor], "fixed": operation.literals[factor] is not None}
        if kinds[factors]:
            return sources.pop()
    return _NONLINEAR
