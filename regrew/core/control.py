"""Control flow that keeps its savings under `vmap`, and closures turned into arguments."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap, sequential_vmap
from jax.extend import core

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


def hoist(function: Callable[..., Tree], *args: Tree, numbers: bool = False) -> tuple[Callable[..., Tree], list[Any]]:
    """Traces `function`, and returns it as `(pure, constants)` with `pure(constants, *args)` closure-free.

    With `numbers`, the floats that it is written with outside its loops, such as rates, become constants too.
    """
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    jaxpr, constants, structure = closed.jaxpr, list(closed.consts), jax.tree.structure(shapes)
    if numbers:
        jaxpr, constants = _without_numbers(jaxpr, constants)

    def pure(constants: list[Any], *args: Tree) -> Tree:
        return structure.unflatten(jax.core.eval_jaxpr(jaxpr, constants, *jax.tree.leaves(args)))  # pyright: ignore

    return pure, constants


def _without_numbers(jaxpr: core.Jaxpr, constants: list[Any]) -> tuple[core.Jaxpr, list[Any]]:
    variables, values = list(jaxpr.constvars), list(constants)

    def lifted(atom: Any) -> Any:
        if not isinstance(atom, core.Literal) or not jnp.issubdtype(atom.aval.dtype, jnp.floating):  # pyright: ignore
            return atom
        if np.all(np.isin(atom.val, (0, 1))):  # the compiler folds these away
            return atom
        variables.append(core.Var(atom.aval))
        values.append(np.asarray(atom.val, atom.aval.dtype))  # pyright: ignore
        return variables[-1]

    equations = [
        equation if equation.primitive.name == "pow" else equation.replace(invars=list(map(lifted, equation.invars)))
        for equation in jaxpr.eqns
    ]
    return jaxpr.replace(constvars=variables, eqns=equations), values


def one_by_one(function: Callable[[], Tree]) -> Tree:
    """Returns `function()`. Under `vmap` it runs member by member, so the `cond`s in it stay branches."""
    pure, constants = hoist(function)
    if jax.make_jaxpr(pure)(constants).effects:  # side effects cannot be mapped in any case
        return pure(constants)

    # sequential_vmap cannot be transposed, so derivatives go through the plain function.
    @jax.custom_jvp
    def run(constants: list[Any]) -> Tree:
        return sequential_vmap(pure)(constants)

    run.defjvp(lambda primals, tangents: jax.jvp(pure, primals, tangents))
    return run(constants)


def select(flag: Array, chosen: Tree, otherwise: Tree) -> Tree:
    """Picks between two trees. `flag` is a scalar, or has one entry for each row of every leaf."""

    def pick(first: Array, second: Array) -> Array:
        return jnp.where(jnp.reshape(flag, jnp.shape(flag) + (1,) * (jnp.ndim(first) - jnp.ndim(flag))), first, second)

    return jax.tree.map(pick, chosen, otherwise)


def zeros_of(function: Callable[..., Tree], *args: Tree) -> Tree:
    """Returns zeros shaped like `function(*args)`, without running it."""
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), jax.eval_shape(function, *args))
