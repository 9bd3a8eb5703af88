"""The part of a step that follows from its key alone, such as its noise and its rows, made for many steps at once.

A small step spends its time starting kernels, and most of those only draw random numbers.
"""

from typing import Any

from jax.extend import core

from regrew.core.control import Pure, bytes_of, equations

_UNMAPPED = {"pure_callback", "ffi_call", "custom_vmap_call", "shard_map", "while"}  # `vmap` slows or alters them
_SMALL = 512  # bytes; an operation this large is worth its kernel's start


def split(step: Pure, constants: int) -> tuple[Pure, Pure]:
    """From `step(constants, state, key)`, returns `draw(constants, key)` and `rest(constants, state, drawn)`."""
    jaxpr = step.jaxpr
    fixed, key = jaxpr.invars[:constants], jaxpr.invars[-1]
    mappable = "fry" in str(key.aval)  # other generators give other numbers under `vmap`
    known, random = {*fixed, key} if mappable else set(fixed), {key}
    early, late = [], []
    for equation in jaxpr.eqns:
        inputs = _variables(equation.invars)
        if ready := known.issuperset(inputs) and _is_light(equation):
            known.update(equation.outvars)
            early.append(equation)
        if ready and not random.isdisjoint(inputs):
            random.update(equation.outvars)
        else:  # what needs no key stays on both sides, and the compiler drops the copy that nothing reads
            late.append(equation)
    read = _variables([*(atom for equation in late for atom in equation.invars), *jaxpr.outvars])
    drawn = [variable for variable in dict.fromkeys(read) if variable in random]
    draw = jaxpr.replace(invars=[*fixed, key], eqns=early, outvars=drawn, effects=set())
    rest = jaxpr.replace(invars=jaxpr.invars[:-1] + drawn, eqns=late)
    return Pure(draw, [variable.aval for variable in drawn]), Pure(rest, step.shapes)


def _variables(atoms: Any) -> list[core.Var]:
    return [atom for atom in atoms if isinstance(atom, core.Var)]


def _is_light(equation: core.JaxprEqn) -> bool:
    inner = [eqn for jaxpr in core.jaxprs_in_params(equation.params) for eqn in equations(jaxpr)]
    return not equation.effects and all(
        bytes_of(eqn.outvars) <= _SMALL and eqn.primitive.name not in _UNMAPPED for eqn in (equation, *inner)
    )
