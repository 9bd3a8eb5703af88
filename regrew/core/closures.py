"""Functions traced apart from the arrays that they close over. This is the only file that reads a jaxpr."""

import dataclasses
import enum
import functools
import gc
import hashlib
import os
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from regrew.core.arrays import bytes_of, digest
from regrew.core.devices import broadcasting
from regrew.core.parts import Part, static
from regrew.core.types import Tree

_CUSTOM = ("custom_jvp_call", "custom_vjp_call", "custom_vmap_call")  # a body, and rules for transforming it
_PLAIN = (str, int, np.number, np.dtype, enum.Enum, core.Primitive, jax.core.ShapedArray, type(None))  # pyright: ignore
_JAX, _REGREW = (os.path.join(folder, "") for folder in (*jax.__path__, os.path.dirname(os.path.dirname(__file__))))
with jax.ensure_compile_time_eval():
    _UNTRACED = core.get_opaque_trace_state()


class Operation(NamedTuple):
    name: str
    params: dict[str, Any]
    shapes: list[tuple[int, ...]]  # of its operands
    literals: list[Any]  # the operands that are written as numbers; None for the others
    floating: bool  # whether its result is

    @property
    def branches(self) -> list[Trace]:
        """Those of a `cond`. Each takes all its operands but the first."""
        return [Trace(branch.jaxpr, None) for branch in self.params.get("branches", ())]


@dataclasses.dataclass(frozen=True, eq=False)
class Trace:
    """A function's operations. Two traces are equal if they evaluate alike, operation by operation.

    Custom derivatives and batching rules cannot be compared; `tag` is where a caller that uses them tells them apart.
    """

    jaxpr: core.Jaxpr
    shapes: Tree  # of the result
    tag: Hashable = None

    @functools.cached_property
    def signature(self) -> Hashable:
        return _signature(self.jaxpr), jax.tree.structure(self.shapes), self.tag

    def __hash__(self) -> int:
        return hash((len(self.jaxpr.eqns), *self.jaxpr.in_avals))

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Trace) and self.signature == other.signature)

    @functools.cached_property
    def operations(self) -> set[str]:
        return {equation.primitive.name for equation in _equations(self.jaxpr)}

    @property
    def calls_host(self) -> bool:
        return not self.operations.isdisjoint({"pure_callback", "io_callback", "debug_callback", "debug_print"})

    @property
    def has_effects(self) -> bool:
        return bool(self.jaxpr.effects)

    @property
    def has_custom_rules(self) -> bool:
        return not self.operations.isdisjoint(_CUSTOM)

    @functools.cached_property
    def embedded(self) -> list[Any]:
        """The arrays that stay inside the program, as those that a jitted helper closes over do."""
        return list(_embedded(self.jaxpr))

    def parameter(self, name: str) -> list[Any]:
        """Returns the values that the operations give a parameter, such as the "length" of each `scan`."""
        return [equation.params[name] for equation in _equations(self.jaxpr) if name in equation.params]

    def sizes(self) -> list[int]:
        """Returns the bytes of each operation's results."""
        return [bytes_of([variable.aval for variable in eqn.outvars]) for eqn in _equations(self.jaxpr)]

    def ends(self) -> tuple[list[int], list[int]]:
        """Returns a number that names each input variable, and each output."""
        return list(map(id, self.jaxpr.invars)), list(map(id, self.jaxpr.outvars))

    def propagate(
        self, marks: dict[int, Any], rule: Callable[[Operation, list[Any]], Any], stop: set[int]
    ) -> dict[int, Any]:
        """Marks the results of each operation that has a marked operand by `rule`, but for the variables in `stop`."""
        return _propagated(self.jaxpr, dict(marks), rule, stop)

    def digest(self) -> str:
        """Returns a hash of the operations that holds in another process, though not with other libraries."""
        plain = [repr(part) for part in jax.tree.leaves(_signature(self.jaxpr)) if isinstance(part, _PLAIN)]
        return hashlib.sha256(" ".join(plain).encode()).hexdigest()

    def users_numbers(self) -> set[str]:
        """Returns the numbers that code outside regrew and JAX computes with, such as a schedule's length."""
        return {repr(abs(number)) for number in _users_numbers(self.jaxpr) if 0 < abs(number) < np.inf} - {"1.0"}


class Closure(Part):
    """A traced function. Its `constants`, the arrays that it read, are the leaves."""

    trace: Trace = static()
    constants: list[Any]

    def __call__(self, *args: Tree) -> Tree:
        results = jax.core.eval_jaxpr(self.trace.jaxpr, [], *self.constants, *jax.tree.leaves(args))  # pyright: ignore
        return jax.tree.structure(self.trace.shapes).unflatten(results)

    def with_floats_as_constants(self) -> Closure:
        """Moves the floats outside loops, such as rates, among the constants. The compiler can fold 0 and 1 away."""
        return _lifted(self, lambda value, dtype: jnp.issubdtype(dtype, jnp.floating) and value not in (0, 1))


def outermost() -> bool:
    """Says whether no transformation of JAX's is under way."""
    return core.get_opaque_trace_state() == _UNTRACED


def simplified_constants() -> bool:
    """Says whether JAX writes whole arrays into a trace, which is an option of 0.11."""
    return jax.config.values.get("jax_use_simplified_jaxpr_constants", False)


@broadcasting
def hoist(function: Callable[..., Tree], *args: Tree) -> Closure:
    """Traces `function` as it is now. JAX would reuse its trace of a function that it has seen, hence the lambda."""
    if simplified_constants() and outermost():
        gc.collect()  # while an old trace lingers, JAX reuses its conversion of a NumPy array that may have changed
    closed, shapes = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*args)
    jaxpr = closed.jaxpr.replace(constvars=[], invars=[*closed.jaxpr.constvars, *closed.jaxpr.invars])
    return _lifted(Closure(Trace(jaxpr, shapes), list(closed.consts)), lambda value, _: np.ndim(value) > 0)


def _lifted(closure: Closure, chosen: Callable[[Any, Any], Any]) -> Closure:
    """Makes constants of the chosen literals. With JAX's simplified constants, whole arrays are literals."""
    jaxpr, variables, values = closure.trace.jaxpr, {}, []

    def lift(atom: Any) -> Any:
        if not isinstance(atom, core.Literal) or not chosen(atom.val, atom.aval.dtype):  # pyright: ignore
            return atom
        name = id(atom.val) if np.ndim(atom.val) else len(values)  # an array is passed once, however often it is read
        if name not in variables:
            variables[name] = core.Var(atom.aval)
            values.append(atom.val if np.ndim(atom.val) else np.asarray(atom.val, atom.aval.dtype))  # pyright: ignore
        return variables[name]

    def lifted(eqn: core.JaxprEqn) -> core.JaxprEqn:
        fixed_exponent = eqn.primitive.name == "pow" and not eqn.invars[1].aval.shape  # pyright: ignore
        return eqn.replace(invars=[lift(eqn.invars[0]), eqn.invars[1]] if fixed_exponent else [*map(lift, eqn.invars)])

    eqns, outvars = list(map(lifted, jaxpr.eqns)), list(map(lift, jaxpr.outvars))
    jaxpr = jaxpr.replace(invars=[*variables.values(), *jaxpr.invars], eqns=eqns, outvars=outvars)
    return Closure(Trace(jaxpr, closure.trace.shapes), values + closure.constants)


def _signature(value: Any) -> Any:
    """Returns nested tuples that are equal only for equal programs."""
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        jaxpr = getattr(value, "jaxpr", value)
        defined = [*jaxpr.constvars, *jaxpr.invars, *(variable for eqn in jaxpr.eqns for variable in eqn.outvars)]
        numbers = {variable: number for number, variable in enumerate(defined)}

        def read(atoms: Any) -> tuple[Any, ...]:
            return tuple((_signature(a.val), a.aval) if isinstance(a, core.Literal) else numbers[a] for a in atoms)

        def operation(eqn: core.JaxprEqn) -> tuple[Any, ...]:
            names = eqn.params.keys() & {"call", "call_jaxpr"} if eqn.primitive.name in _CUSTOM else eqn.params
            return eqn.primitive, read(eqn.invars), eqn.ctx, *((n, _signature(eqn.params[n])) for n in sorted(names))

        types, constants = tuple(variable.aval for variable in defined), _signature(getattr(value, "consts", ()))
        return types, constants, tuple(map(operation, jaxpr.eqns)), read(jaxpr.outvars)
    if isinstance(value, tuple | list):
        return tuple(map(_signature, value))
    if isinstance(value, np.ndarray | jax.Array):
        return digest(value)
    return repr(value) if isinstance(value, float | np.floating | complex) else value  # NaN equals NaN; −0 is not 0


def _inner(eqn: core.JaxprEqn) -> list[Any]:
    return [part for part in jax.tree.leaves(eqn.params) if isinstance(part, core.Jaxpr | core.ClosedJaxpr)]


def _equations(jaxpr: Any) -> Iterator[core.JaxprEqn]:
    """Yields every operation, those inside loops and branches too."""
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in _inner(eqn):
            yield from _equations(inner)


def _embedded(jaxpr: Any) -> Iterator[Any]:
    for eqn in _equations(jaxpr):
        inner = _inner(eqn)
        atoms = [*eqn.invars, *(atom for part in inner for atom in getattr(part, "jaxpr", part).outvars)]
        yield from (atom.val for atom in atoms if isinstance(atom, core.Literal) and np.ndim(atom.val))
        yield from (constant for part in inner for constant in getattr(part, "consts", ()))


def _propagated(jaxpr: Any, marks: dict[int, Any], rule: Callable[..., Any], stop: set[int]) -> dict[int, Any]:
    for eqn in jaxpr.eqns:
        given = [marks.get(id(atom)) for atom in eqn.invars]
        if all(mark is None for mark in given):
            continue
        if eqn.primitive.name == "jit":
            body = eqn.params["jaxpr"].jaxpr
            inside = _propagated(body, dict(zip(map(id, body.invars), given, strict=True)), rule, set())
            results = [inside.get(id(atom)) for atom in body.outvars]
        else:
            literals = [a.val if isinstance(a, core.Literal) and not np.ndim(a.val) else None for a in eqn.invars]
            floating = all(jnp.issubdtype(result.aval.dtype, jnp.floating) for result in eqn.outvars)
            operation = Operation(
                eqn.primitive.name, eqn.params, [a.aval.shape for a in eqn.invars], literals, floating
            )  # pyright: ignore
            results = [rule(operation, given)] * len(eqn.outvars)
        marks |= {id(out): mark for out, mark in zip(eqn.outvars, results, strict=True) if id(out) not in stop}
    return marks


def _users_numbers(jaxpr: Any) -> Iterator[float]:
    for eqn in jaxpr.eqns:
        files = (
            (code.co_filename for code in eqn.source_info.traceback.raw_frames()[0])
            if eqn.source_info.traceback
            else ()
        )
        if not next((file for file in files if not file.startswith(_JAX)), _REGREW).startswith(_REGREW):
            scalars = [atom for atom in eqn.invars if isinstance(atom, core.Literal) and not np.ndim(atom.val)]
            yield from (float(np.real(np.asarray(atom.val, atom.aval.dtype))) for atom in scalars)  # pyright: ignore
        for inner in _inner(eqn):
            # A library's jitted function keeps the frames of whoever called it first.
            source = getattr(inner, "jaxpr", inner).debug_info.func_filename or ""
            if eqn.primitive.name != "jit" or not source.startswith((_JAX, _REGREW)):
                yield from _users_numbers(inner)
