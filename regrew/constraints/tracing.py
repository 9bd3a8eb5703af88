"""A user's function as a trace, so that the compiled solver is reused exactly when it would compute the same."""

import dataclasses
import functools
from collections.abc import Callable

import jax
from jax.flatten_util import ravel_pytree

from regrew.core import programs
from regrew.core.arrays import digest, frozen
from regrew.core.closures import Closure, hoist
from regrew.core.devices import full_precision
from regrew.core.types import Array, Tree


def ravel(tree: Tree) -> Array:
    return ravel_pytree(tree)[0]


@full_precision()
def hoisted(function: Callable[..., Tree], *args: Tree) -> Closure:
    """Traces `function` as it is now. Two with custom derivatives are alike only if those are too, to second order."""
    closure = frozen(hoist(function, *args))
    if not closure.trace.has_custom_rules:
        return closure
    if programs.tracing(closure):
        return Closure(dataclasses.replace(closure.trace, tag=object()), closure.constants)

    def first(closure: Closure, *args: Tree) -> Tree:
        if "custom_vjp_call" not in closure.trace.operations:
            return jax.jvp(closure, args, args)
        results, pull_back = jax.vjp(closure, *args)
        return pull_back(results)

    second = hoist(lambda closure, *args: jax.jvp(functools.partial(first, closure), args, args), closure, *args)
    trace = dataclasses.replace(closure.trace, tag=(second.trace.signature, digest(*second.constants)))
    return Closure(trace, closure.constants)
