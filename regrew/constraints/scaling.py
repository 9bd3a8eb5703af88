"""Choosing the units, from the start and from the derivatives along the way.

Each variable has a span, the distance that it is expected to move. The units equilibrate the derivatives, as in
Ruiz's method, and stay near the spans so that a variable on a plateau is not sent far away.
"""

from typing import NamedTuple

import jax.numpy as jnp

from regrew.constraints.expansion import Expansion
from regrew.constraints.scaled import Scaled, Units
from regrew.core.types import Array
from regrew.prox.solvers import largest

_LEEWAY = 32  # how far a unit may be from its span
_MEASURING, _BALANCING = 3, 8  # the most rounds of each, before the first step
_SETTLED = _MEASURING + _BALANCING
READY = _SETTLED + 1


class Scaling(NamedTuple):
    units: Units
    start: Array  # this and the next two are in the user's units
    widths: Array  # between a variable's bounds, if that is less than its size
    spans: Array  # 0 while nothing is known
    round: Array  # `READY` while steps may be taken


def first_scaling(x: Array, widths: Array, value: Array, constraints: Array) -> Scaling:
    """Returns a guess under which the derivatives are unlikely to overflow."""
    units = Units(*(_power_of_two(_or(jnp.abs(part), 1)) for part in (x, value, constraints)))
    return Scaling(units, x, widths, jnp.abs(x), jnp.int32(0))


def rescaled(scaling: Scaling, program: Scaled, at: Expansion) -> Scaling:
    """Returns the scaling for the next iteration, given the derivatives in the present one."""
    units, measuring, settled = scaling.units, scaling.round < _MEASURING, scaling.round >= _SETTLED
    ready = scaling.round == READY
    size, travel = jnp.abs(at.x), jnp.abs(at.x - scaling.start / units.variables)
    change = jnp.maximum(largest(at.gradient), jnp.abs(at.regularization) / at.x.size)
    objective = _or(jnp.maximum(change, at.curvature), 1)
    slopes = _or(at.slopes, 1)

    # A start's size is its span, unless a Newton step disagrees: a start may be near 0, or far from its own origin.
    typical, longest = _newton_distances(program, at)
    plausible = (typical <= _LEEWAY**2 * size) & (size <= _LEEWAY * longest)
    measured = jnp.where(plausible | jnp.all(typical == 0), size, typical)
    widths = _or(scaling.widths / units.variables, jnp.inf)
    measured = jnp.where(_LEEWAY * widths < size, jnp.minimum(measured, widths), measured)
    # From then on the distances moved correct the spans.
    spans = scaling.spans / units.variables
    used = _or(largest(_or(travel / spans, 0)), 1)
    used = jnp.where((travel > 0) & (4 * _LEEWAY * travel < size), travel / spans, used)
    moved = jnp.where(spans > 0, jnp.maximum(spans * jnp.clip(_LEEWAY * used, 1 / 16, 1), travel), largest(travel))
    spans = program.tie(jnp.where(measuring, measured, moved))

    influence = jnp.maximum(jnp.abs(at.gradient), at.curvatures) / objective
    # A constraint takes its unit from its variables, so it would keep an arbitrary unit of theirs as it is.
    influence = jnp.maximum(influence, at.column_norms(1 / slopes) * ((spans > 0) | (at.curvatures == 0)))
    balanced = _or(program.tie(influence), 1) ** -0.5
    capped = (spans > 0) & (settled | (spans == size))
    high = jnp.where(capped, _LEEWAY * jnp.maximum(spans, program.tie(size)), jnp.inf)
    low = jnp.where(capped, program.tie(jnp.minimum(spans, size)) / _LEEWAY, 0)
    wanted = jnp.where(jnp.any(spans > 0), spans, 1) / jnp.minimum(balanced, high)
    balanced = jnp.clip(balanced * _or(_geometric_mean(wanted), 1), low, high)

    # Derivatives that overflow at a start of 0 call for a shorter unit.
    overflow = jnp.isinf(at.curvatures) & (size == 0)
    variables = jnp.where(measuring, _or(spans, program.tie(jnp.where(overflow, program.epsilon**2, 1))), balanced)
    # The curvature grows with the multipliers, which must not feed back into their unit.
    running = jnp.maximum(jnp.maximum(change, jnp.minimum(at.curvature, 1)), jnp.where(change > 0, 1 / 4, 1))
    constraints = _or(jnp.maximum(at.slopes, 0.1 * jnp.abs(at.constraints)), 1)
    factors = Units(
        jnp.maximum(variables, program.tie(_LEEWAY * program.epsilon * size)),
        jnp.where(ready, running, objective),
        jnp.where(ready, jnp.maximum(constraints, 1 / 4), constraints),
    )
    new = Units(*map(_moved, units, factors))

    steady = jnp.all(new.variables == units.variables)
    steady &= measuring | ((new.objective == units.objective) & jnp.all(new.constraints == units.constraints))
    following = jnp.where(steady, jnp.where(measuring, _MEASURING, READY), jnp.minimum(scaling.round + 1, READY))
    # The functions' units follow the variables' a round late, so a jump calls for a round without a step.
    jumped = largest(jnp.log(new.variables / units.variables)) > jnp.log(_LEEWAY)
    following = jnp.where(ready & jumped, _SETTLED, following)
    settling = ~settled & (following >= _SETTLED) & jnp.any(spans > 0)
    spans = jnp.where(settling & ~capped, new.variables, spans * units.variables)
    return scaling._replace(units=new, spans=spans, round=following)


def _newton_distances(program: Scaled, at: Expansion) -> tuple[Array, Array]:
    """Returns how far each variable alone must move to zero a constraint or an entry of the gradient.

    The first result is a typical such distance and the second is the longest. Both are 0 if there is none.
    """
    residuals = jnp.abs(jnp.concatenate([at.constraints, at.gradient]))
    noise = 16 * program.epsilon * jnp.concatenate([at.constraint_reach, at.gradient_reach])
    residuals = jnp.where(residuals > noise, residuals, 0)
    if at.derivatives is None:
        gaps, gradient = jnp.split(residuals, [at.constraints.size])
        weights = _or(1 / at.slopes, 0) * (gaps > 0)
        distances = jnp.stack([gradient / at.curvatures, at.column_norms(weights * gaps) / at.column_norms(weights)], 1)
    else:
        distances = residuals / jnp.abs(at.derivatives)
    # Where the gradient vanishes at 0, as at a saddle, the value is the only clue.
    level = jnp.sqrt(jnp.abs(at.value)) / jnp.sqrt(at.curvatures) * jnp.all((at.gradient == 0) & (at.x == 0))
    distances = _or(jnp.column_stack([distances, level]), 0)
    return _or(_geometric_mean(distances), 0), distances.max(1)


def _geometric_mean(values: Array) -> Array:
    """Averages the positive entries along the last axis. It is NaN if there are none."""
    return jnp.exp(jnp.mean(jnp.log(values), axis=-1, where=values > 0))


def _moved(unit: Array, factor: Array) -> Array:
    """Multiplies a unit by about `factor`. Small factors are ignored, so that the units come to rest."""
    factor = _or(factor, 1)
    return jnp.where((factor > 1 / 3) & (factor < 3), unit, _power_of_two(unit * factor))


def _power_of_two(value: Array) -> Array:
    """Rounds by clearing the mantissa's bits, since the compiler may rearrange arithmetic and spoil the result."""
    limits = jnp.finfo(value.dtype)
    bits = jnp.clip(value * 2**0.5, 16 * limits.tiny, 1 / (16 * limits.tiny)).view(f"int{limits.bits}")
    return (bits >> limits.nmant << limits.nmant).view(value.dtype)


def _or(value: Array, otherwise: Array | float) -> Array:
    """Replaces what is 0 or not finite."""
    return jnp.where((value > 0) & (value < jnp.inf), value, otherwise)
