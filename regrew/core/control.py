"""Control flow that keeps its savings under `vmap`, and closures turned into arguments."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap, sequential_vmap
from jax.extend import core

from regrew.core import devices
from regrew.core.types import Array, Tree


@custom_vmap
def anywhere(flag: Array) -> Array:
    """Returns `flag`; under `vmap`, one answer for all members: whether it holds in any of them.

    A `cond` or `while_loop` on it stays a real branch in a sweep, where a per-member test would run both
    sides and select. The branch must be harmless for the members that did not ask for it.
    """
    return flag


@anywhere.def_vmap
def _(_size: int, _batched: Any, flags: Array) -> tuple[Array, bool]:
    return anywhere(jnp.any(flags, axis=0)), False


@dataclasses.dataclass(frozen=True, eq=False)
class Pure:
    """A traced function, called as `pure(constants, *args)`. `shapes` are those of its result."""

    jaxpr: core.Jaxpr
    shapes: Tree

    def __call__(self, constants: list[Any], *args: Tree) -> Tree:
        results = jax.core.eval_jaxpr(self.jaxpr, [], *constants, *jax.tree.leaves(args))  # pyright: ignore
        return jax.tree.structure(self.shapes).unflatten(results)

    @property
    def calls_host(self) -> bool:
        return any(equation.primitive.name.endswith(("callback", "print")) for equation in equations(self.jaxpr))

    @property
    def branches(self) -> bool:
        return any(equation.primitive.name in ("cond", "while") for equation in equations(self.jaxpr))

    @property
    def holds_host_state(self) -> bool:
        return any(eqn.primitive.name == "io_callback" and eqn.params["ordered"] for eqn in equations(self.jaxpr))


def equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """Yields every operation, those inside loops and branches too."""
    yield from jaxpr.eqns
    for inner in core.subjaxprs(jaxpr):
        yield from equations(inner)


def bytes_of(variables: Any) -> int:
    return sum(variable.aval.size * variable.aval.dtype.itemsize for variable in variables)


def hoist(function: Callable[..., Tree], *args: Tree, numbers: bool = False) -> tuple[Pure, list[Any]]:
    """Traces `function`, and returns it apart from the arrays that it closes over.

    With `numbers`, the floats that it is written with outside its loops, such as rates, become constants too.
    """
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    jaxpr, variables, constants = closed.jaxpr, list(closed.jaxpr.constvars), list(closed.consts)

    def lifted(atom: Any) -> Any:
        if not isinstance(atom, core.Literal) or not jnp.issubdtype(atom.aval.dtype, jnp.floating):  # pyright: ignore
            return atom
        if np.all(np.isin(atom.val, (0, 1))):  # the compiler folds these away
            return atom
        variables.append(core.Var(atom.aval))
        constants.append(np.asarray(atom.val, atom.aval.dtype))  # pyright: ignore
        return variables[-1]

    rewritten = [
        eqn.replace(invars=list(map(lifted, eqn.invars))) if numbers and eqn.primitive.name != "pow" else eqn
        for eqn in jaxpr.eqns
    ]
    # As plain inputs, since a jaxpr may hold on to its constants, and JAX reuses a NumPy array's live conversion.
    return Pure(jaxpr.replace(constvars=[], invars=variables + jaxpr.invars, eqns=rewritten), shapes), constants


def one_by_one(function: Callable[[], Tree]) -> Tree:
    """Returns `function()`. Under `vmap` a CPU runs it member by member, so the `cond`s in it stay branches.

    An accelerator loses less by running every branch for all members at once, unless one calls Python.
    """
    pure, constants = hoist(function)
    if pure.jaxpr.effects or not (devices.on_cpu() or pure.calls_host):  # side effects cannot be mapped in any case
        return pure(constants)

    # sequential_vmap cannot be transposed, so derivatives go through the plain function.
    @jax.custom_jvp
    def run(constants: list[Any]) -> Tree:
        return sequential_vmap(lambda constants: pure(constants))(constants)

    run.defjvp(lambda primals, tangents: jax.jvp(pure, primals, tangents))
    return run(constants)


def select(flag: Array, chosen: Tree, otherwise: Tree) -> Tree:
    """Picks between two trees. `flag` is a scalar, or has one entry for each row of every leaf."""

    def pick(first: Array, second: Array) -> Array:
        return jnp.where(jnp.reshape(flag, jnp.shape(flag) + (1,) * (jnp.ndim(first) - jnp.ndim(flag))), first, second)

    return jax.tree.map(pick, chosen, otherwise)


def everywhere(test: Callable[..., Array], *trees: Tree) -> Array:
    """Says whether `test` holds at every entry of the trees. Small leaves are joined, to compile one kernel."""
    groups = list(zip(*map(jax.tree.leaves, trees), strict=True))
    small = [group for group in groups if jnp.size(group[0]) <= 4096]
    joined = [[jnp.concatenate(list(map(jnp.ravel, column))) for column in zip(*small, strict=True)]] if small else []
    large = [group for group in groups if jnp.size(group[0]) > 4096]
    return functools.reduce(jnp.logical_and, (test(*group).all() for group in joined + large), jnp.array(True))


def fold(combine: Any, table: Array) -> Array:
    """Reduces the last axis. A short one is unrolled, so that XLA vectorizes across rows, in one pass."""
    if table.shape[-1] > 16:
        return combine.reduce(table, axis=-1)
    return functools.reduce(combine, jnp.unstack(table, axis=-1))


def zeros_of(function: Callable[..., Tree], *args: Tree) -> Tree:
    """Returns zeros shaped like `function(*args)`, without running it."""
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), jax.eval_shape(function, *args))
