"""Choosing the units, from the start and from the derivatives along the way.

Each variable has a span, the distance that it is expected to move. The units equilibrate the derivatives, as in
Ruiz's method, and stay near the spans so that a variable on a plateau is not sent far away.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from regrew.constraints.expansion import Expansion
from regrew.constraints.program import Program
from regrew.constraints.scaled import ScaledProgram, Units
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


def first_scaling(program: Program, x0: Array) -> Scaling:
    """Moves the start into the regularizer's set, and guesses units under which no derivative overflows."""
    x, sizes, widths = x0, jnp.abs(x0), jnp.zeros_like(x0)
    if program.regularized:
        # A vanishing step moves a point into the set and no further. The start's neighbours find the bounds.
        points = jnp.stack([x0, x0 - sizes, x0 + sizes])
        x, below, above = jax.vmap(program.prox, (0, None))(points, jnp.full_like(x0, jnp.finfo(x0.dtype).tiny))
        sizes, widths = program.tie(jnp.abs(x)), jnp.abs(above - below)
    units = Units(*(_power_of_two(_or(jnp.abs(part), 1)) for part in (sizes, *program.evaluate(x))))
    return Scaling(units, x, widths, sizes, jnp.int32(0))


def rescaled(scaling: Scaling, program: ScaledProgram, at: Expansion) -> Scaling:
    """Returns the scaling for the next iteration, given the derivatives in the present one.

    The first rounds measure the spans and the next ones balance the units. After that both follow the steps.
    """
    units, size = scaling.units, jnp.abs(at.x)
    measuring, settled, ready = scaling.round < _MEASURING, scaling.round >= _SETTLED, scaling.round == READY
    spans = program.tie(jnp.where(measuring, _first_spans(scaling, program, at), _later_spans(scaling, at)))
    trusted = (spans > 0) & (settled | (spans == program.tie(size)))

    change = jnp.maximum(largest(at.gradient), jnp.abs(at.regularization) / size.size)
    objective = _or(jnp.maximum(change, at.curvature), 1)
    # The curvature grows with the multipliers, which must not feed back into their unit.
    running = jnp.maximum(jnp.maximum(change, jnp.minimum(at.curvature, 1)), jnp.where(change > 0, 1 / 4, 1))
    constraints = _or(jnp.maximum(at.slopes, 0.1 * jnp.abs(at.constraints)), 1)
    # Derivatives that overflow at a start of 0 call for a shorter unit.
    guess = program.tie(jnp.where(jnp.isinf(at.curvatures) & (size == 0), program.epsilon**2, 1))
    variables = jnp.where(measuring, _or(spans, guess), _balanced(program, at, objective, spans, trusted))
    factors = Units(
        jnp.maximum(variables, program.tie(_LEEWAY * program.epsilon * size)),
        jnp.where(ready, running, objective),
        jnp.where(ready, jnp.maximum(constraints, 1 / 4), constraints),
    )
    old, factor = jnp.hstack(units), _or(jnp.hstack(factors), 1)
    # Small factors are ignored, so that the units come to rest. Constraints with equal slopes start out equal.
    is_variable = jnp.arange(old.size) < size.size
    together = jnp.where((factor > 1 / 3) & (factor < 3) & (ready | is_variable), old, _power_of_two(old * factor))
    new = Units(together[: size.size], together[size.size], together[size.size + 1 :])

    steady = jnp.all((together == old) | (measuring & ~is_variable))
    following = jnp.where(steady, jnp.where(measuring, _MEASURING, READY), jnp.minimum(scaling.round + 1, READY))
    # The functions' units follow the variables' a round late, so a jump calls for a round without a step.
    jumped = largest(jnp.log(new.variables / units.variables)) > jnp.log(_LEEWAY)
    following = jnp.where(ready & jumped, _SETTLED, following)
    settling = ~settled & (following >= _SETTLED) & jnp.any(spans > 0)
    spans = jnp.where(settling & ~trusted, new.variables, spans * units.variables)
    return scaling._replace(units=new, spans=spans, round=following)


def _first_spans(scaling: Scaling, program: ScaledProgram, at: Expansion) -> Array:
    """Returns the start's sizes, unless the program disagrees: a start may be near 0, or far from its own origin."""
    size, (typical, longest) = jnp.abs(at.x), _newton_distances(program, at)
    plausible = (typical <= _LEEWAY**2 * size) & (size <= _LEEWAY * longest)
    spans = jnp.where(plausible | jnp.all(typical == 0), size, typical)
    widths = _or(scaling.widths / scaling.units.variables, jnp.inf)
    return jnp.where(_LEEWAY * widths < size, jnp.minimum(spans, widths), spans)


def _later_spans(scaling: Scaling, at: Expansion) -> Array:
    """Corrects the spans by the distances moved.

    They shrink together, but for a variable that is far from its origin or has come back from far away.
    """
    spans, start = scaling.spans / scaling.units.variables, scaling.start / scaling.units.variables
    travel = jnp.abs(at.x - start)
    used = _or(largest(_or(travel / spans, 0)), 1)
    extent = jnp.maximum(jnp.abs(at.x), spans * ((start != 0) | (2 * at.curvatures > at.curvature)))
    used = jnp.where((travel > 0) & (4 * _LEEWAY * travel < extent), travel / spans, used)
    return jnp.where(spans > 0, jnp.maximum(spans * jnp.clip(_LEEWAY * used, 1 / 16, 1), travel), largest(travel))


def _balanced(program: ScaledProgram, at: Expansion, objective: Array, spans: Array, trusted: Array) -> Array:
    """Returns factors for the variables' units that even out their influence, and match the spans on average."""
    size, influence = jnp.abs(at.x), jnp.maximum(jnp.abs(at.gradient), at.curvatures) / objective
    # A constraint takes its unit from its variables, so it would keep an arbitrary unit of theirs as it is.
    on_constraints = at.column_norms(1 / _or(at.slopes, 1))
    if at.derivatives is None:  # A slope that is estimated too low would shrink its variables at every round.
        on_constraints = jnp.minimum(on_constraints, jnp.maximum(on_constraints.mean(), 1)) * (at.curvatures == 0)
    else:
        on_constraints *= (spans > 0) | (at.curvatures == 0)
    factors = _or(program.tie(jnp.maximum(influence, on_constraints)), 1) ** -0.5
    high = jnp.where(trusted, _LEEWAY * jnp.maximum(spans, program.tie(size)), jnp.inf)
    low = jnp.where(trusted, program.tie(jnp.minimum(spans, size)) / _LEEWAY, 0)
    wanted = jnp.where(jnp.any(spans > 0), spans, 1) / jnp.minimum(factors, high)
    return jnp.clip(factors * _or(_geometric_mean(wanted), 1), low, high)


def _newton_distances(program: ScaledProgram, at: Expansion) -> tuple[Array, Array]:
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


def _power_of_two(value: Array) -> Array:
    """Rounds by clearing the mantissa's bits, since the compiler may rearrange arithmetic and spoil the result."""
    limits = jnp.finfo(value.dtype)
    bits = jnp.clip(value * 2**0.5, 16 * limits.tiny, 1 / (16 * limits.tiny)).view(f"int{limits.bits}")
    return (bits >> limits.nmant << limits.nmant).view(value.dtype)


def _or(value: Array, otherwise: Array | float) -> Array:
    """Replaces what is 0 or not finite."""
    return jnp.where((value > 0) & (value < jnp.inf), value, otherwise)
