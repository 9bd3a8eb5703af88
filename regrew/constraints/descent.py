"""The method of multipliers, in one loop: each iteration takes a Newton step and may move the anchors."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from regrew.constraints.convergence import Residuals, progress
from regrew.constraints.expansion import Expansion, expand
from regrew.constraints.linear import dot
from regrew.constraints.newton import Merit, newton_step
from regrew.constraints.scaled import ScaledProgram
from regrew.constraints.scaling import READY, Scaling, rescaled
from regrew.constraints.status import Status
from regrew.core.control import any_across_vmap, select
from regrew.core.types import Array, Scalar
from regrew.prox.solvers import largest

# Statuses that the user never sees.
RUNNING = -1
SINGULAR = -2  # the derivatives at the start give no direction
RETURNED = -3  # a perturbation led to nothing lower
ISOLATED = -4  # and it came back as it does only to a minimum with positive curvature and no weak constraint
TOO_FAR = -5  # a perturbation was too long to tell

_FAR = 1e12  # times the first span
_PATIENCE = 12  # iterations without progress at the rounding floor; one with a short step counts 4
_PENALTY = 16  # at first
_PROBE_STEPS = 200


class State(NamedTuple):
    """An iterate, in the units of its `scaling`."""

    x: Array
    multipliers: Array
    scaling: Scaling
    status: Array
    report: Array  # as in `Residuals`
    iterations: Array
    products: Array
    anchors: Array  # the multipliers in the merit
    penalty: Array
    radius: Array  # of the trust region
    violation: Array  # when the anchors last moved
    horizon: Array  # in the user's units: a variable that goes further is taken to go without end
    least_error: Array
    resting: Array  # iterations in a row at the rounding floor
    merit: Array  # f + G + y·c, with y the multipliers
    noise: Array  # the merit's rounding error
    imbalance: Array
    gradient: Array  # of the Lagrangian
    curvature: Array
    moved: Array  # the last step's length
    shrank: Array  # whether that was a small part of the one before
    probed: Array  # steps since a perturbation; −1 if there was none, or once they have led to a lower point


def first_state(scaling: Scaling) -> State:
    x, zeros = scaling.start / scaling.units.variables, jnp.zeros_like(scaling.units.constraints)
    zero, count = jnp.zeros((), x.dtype), jnp.int32(0)
    endless = zero + jnp.inf
    return State(
        x=x,
        multipliers=zeros,
        scaling=scaling,
        status=jnp.int32(RUNNING),
        report=jnp.zeros((2, 4), x.dtype),
        iterations=count,
        products=count,
        anchors=zeros,
        penalty=zero + _PENALTY,
        radius=zero + 0.25,
        violation=endless,
        horizon=jnp.full_like(x, jnp.inf),
        least_error=endless,
        resting=count,
        merit=endless,
        noise=zero,
        imbalance=zero,
        gradient=jnp.zeros_like(x),
        curvature=zero,
        moved=endless,
        shrank=jnp.array(False),
        probed=jnp.int32(-1),
    )


def descend(program: ScaledProgram, start: State, candidate: State, tolerance: Scalar, max_iterations: Scalar) -> State:
    """Iterates until the status is set. If `start` perturbs a `candidate`, it stops early on finding nothing lower."""

    def iterate(state: State) -> State:
        scaled = program._replace(units=state.scaling.units)
        at = expand(scaled, state.x, state.multipliers)
        measured = progress(scaled, at, state.multipliers, tolerance, _slowed(scaled, state))
        # Scaling within the loop, not before it, keeps one copy of the derivatives in the compiled program.
        ready = state.scaling.round == READY
        state = select(ready, _judged(scaled, state, at, measured, max_iterations), state)
        state = select(state.probed >= 0, _compared(scaled, state, at, measured, start, candidate), state)
        running = state.status == RUNNING
        stepping = running & ready
        stepped = jax.lax.cond(any_across_vmap(stepping), lambda: _advanced(scaled, state, at, measured), lambda: state)
        state = select(stepping, stepped, state)
        scaling = rescaled(state.scaling, scaled, at)
        return _converted(state, select(running & (state.probed < 0), scaling, state.scaling))

    return jax.lax.while_loop(lambda state: state.status == RUNNING, iterate, start)


def _slowed(program: ScaledProgram, state: State) -> Array:
    """Says whether the last step was short. Along a narrow valley, a residual at rounding is not enough."""
    return state.moved <= 1e-3 + 4 * program.epsilon * largest(state.x)


def _converted(state: State, scaling: Scaling) -> State:
    """Returns the same iterate in other units."""
    old, new = state.scaling.units, scaling.units
    lengths, prices = old.variables / new.variables, old.objective / new.objective * (new.constraints / old.constraints)
    typical = jnp.where(jnp.isfinite(state.moved), jnp.exp(jnp.mean(jnp.log(lengths))), 1)
    return state._replace(
        x=state.x * lengths,
        multipliers=jnp.where(state.multipliers == 0, 0, state.multipliers * prices),
        anchors=jnp.where(state.anchors == 0, 0, state.anchors * prices),
        scaling=scaling,
        radius=state.radius * typical,
        violation=state.violation * typical,
    )


def _judged(program: ScaledProgram, state: State, at: Expansion, measured: Residuals, limit: Scalar) -> State:
    """Sets the status by the first-order conditions."""
    multipliers, units = state.multipliers, program.units
    weights, violations = jnp.abs(multipliers), jnp.abs(program.clip(at.constraints))
    stalled = (measured.error <= 1) & (measured.error >= 0.9 * state.least_error)
    resting = jnp.where(stalled, state.resting + jnp.where(_slowed(program, state), 4, 1), 0)

    # Multipliers that dwarf the objective and still leave a violation cancel each other: Farkas' certificate.
    pressure = dot(weights, jnp.where(at.slopes > 0, at.slopes, 1)) + at.curvature
    objective = 1e5 * jnp.maximum(1, largest(at.gradient))
    infeasible = (
        (measured.imbalance < 1e-3 * pressure)
        & (measured.infeasibility > 1)
        & (dot(weights, violations) > objective)
        & (pressure > objective)
    )

    # Without curvature, a start gives no hint of how far away the solution may be.
    size = jnp.abs(at.x) * units.variables
    hinted = jnp.where(at.curvatures > 0, jnp.maximum(1, jnp.maximum(size, units.variables)), 1e21)
    horizon = jnp.where(jnp.isinf(state.horizon), _FAR * jnp.maximum(hinted, size), state.horizon)
    fell = (at.value == -jnp.inf) & (state.iterations > 0)
    feasible = largest(violations / jnp.maximum(1, at.slopes)) <= 1e-3 * jnp.maximum(1, largest(at.x))

    # Sums, because a maximum may drop a NaN.
    defined = jnp.isfinite(at.value + jnp.sum(at.constraints))
    gradient = at.gradient + at.transposed_jacobian(multipliers)
    finite = defined & jnp.isfinite(jnp.sum(gradient)) & (measured.converged | jnp.isfinite(jnp.sum(at.curvatures)))
    # Derivatives give no lead at 0 for ‖x‖ ≤ 1, where they are NaN, or for ‖x‖² = 1, where they vanish.
    singular = defined & (~finite | jnp.any((at.slopes == 0) & (violations > 0)))
    if (nonsmooth := program.program.nonsmooth) and not nonsmooth.is_set:
        finite &= jnp.all((program.unit_steps > 0) & jnp.isfinite(program.unit_steps))

    status = jnp.int32(RUNNING)
    for condition, verdict in [  # later rows take precedence
        (state.iterations >= limit, Status.ITERATION_LIMIT),
        (infeasible, Status.INFEASIBLE),
        (measured.converged | (resting >= _PATIENCE), Status.SUCCESS),
        (~finite, Status.NOT_FINITE),
        (singular & (state.iterations == 0) & (limit > 0), SINGULAR),
        (feasible & (fell | jnp.any(size > horizon)), Status.UNBOUNDED),
    ]:
        status = jnp.where(condition, jnp.int32(verdict), status)
    return state._replace(
        status=status,
        report=measured.report,
        horizon=horizon,
        least_error=jnp.where(measured.error <= 1, jnp.minimum(state.least_error, measured.error), jnp.inf),
        resting=resting,
        merit=at.value + at.regularization + dot(multipliers, at.constraints),
        noise=Merit(program, multipliers, state.penalty).noise(at),
        imbalance=measured.imbalance,
        gradient=gradient,
        curvature=at.curvature,
    )


def _compared(
    program: ScaledProgram, state: State, at: Expansion, measured: Residuals, start: State, candidate: State
) -> State:
    """After a perturbation, says whether the steps have found a lower point than the candidate, or never will."""
    merit = at.value + at.regularization + Merit(program, state.anchors, state.penalty).penalty(at.constraints)
    distance, kick = jnp.linalg.norm(at.x - candidate.x), largest(start.x - candidate.x)
    lower = merit < candidate.merit - candidate.noise - state.noise - 2 * candidate.imbalance * distance
    # While the curvature is far from the candidate's, the steps are too far away to say anything about it.
    near = at.curvature <= 4 * candidate.curvature
    close = 1e-3 * kick + 4 * program.epsilon * largest(at.x * (start.x != candidate.x))
    still = (distance <= close) | ((state.moved <= close) & (measured.error <= 1))
    returned = (near & still) | (state.moved == 0) | (state.probed >= _PROBE_STEPS)
    # Along a flat direction, as in x³, each of Newton's steps is at least half as long as the one before.
    weak = program.is_inequality & (candidate.multipliers - at.constraints <= kick * jnp.maximum(at.slopes, 1))
    isolated = (largest(at.x - candidate.x) <= close) & state.shrank & ~jnp.any(weak)
    status = jnp.where(returned, jnp.where(isolated, ISOLATED, RETURNED), RUNNING)
    # At 0 nothing may have shown the variables' scale, so the perturbation can be far too long.
    blind = ~jnp.any(state.scaling.spans > 0) & (candidate.curvature > 0) & ~near & (state.probed == 0)
    status = jnp.where(blind | (state.status == Status.NOT_FINITE) | (state.status == SINGULAR), TOO_FAR, status)
    return state._replace(
        status=jnp.where(lower, RUNNING, status).astype(jnp.int32), probed=jnp.where(lower, -1, state.probed)
    )


def _anchored(state: State, measured: Residuals) -> State:
    """Moves the anchors to the multipliers if the merit is minimized well enough to trust them."""
    shift = jnp.linalg.norm(state.multipliers - state.anchors)
    violation = shift / state.penalty
    accurate = measured.imbalance <= jnp.where(violation < 0.9 * state.violation, 0.1, 0.01) * shift
    # A stiffer penalty speeds the multipliers up and slows Newton's method down, so it grows only while
    # feasibility, in the units of a gradient, lags behind stationarity.
    slow = (violation > 0.1 * state.violation) & (jnp.maximum(measured.infeasibility, measured.slackness) > 1)
    lagging = measured.imbalance <= 0.1 * violation + jnp.minimum(violation, 1e-3) * shift
    moved = state._replace(
        anchors=state.multipliers, penalty=state.penalty * jnp.where(slow & lagging, 5, 1), violation=violation
    )
    return select((accurate | (measured.stationarity <= 1)) & (shift > 0) & (state.probed < 0), moved, state)


def _advanced(program: ScaledProgram, state: State, at: Expansion, measured: Residuals) -> State:
    """Takes a Newton step."""
    state = _anchored(state, measured)
    probing = state.probed >= 0
    # A stiff penalty magnifies rounding, so it eases when the steps are stuck and only stationarity is missing.
    stuck = (state.moved <= 4 * program.epsilon * jnp.maximum(1, largest(at.x))) & (measured.stationarity > 1)
    eased = stuck & (jnp.maximum(measured.infeasibility, measured.slackness) <= 1) & ~probing
    state = state._replace(penalty=jnp.where(eased, jnp.maximum(state.penalty / 5, _PENALTY), state.penalty))
    accuracy = jnp.where(probing, 1e-3, jnp.clip(jnp.sqrt(measured.imbalance / at.x.size**0.5), 1e-3, 0.1))
    step = newton_step(Merit(program, state.anchors, state.penalty), at, state.radius, accuracy)

    # Under too weak a penalty the merit can fall without end, away from the feasible set.
    distance, was = (largest(program.clip(c)) for c in (step.constraints, at.constraints))
    strayed = distance > jnp.maximum(1.5 * was, 0.5 * at.x.size**0.5)
    moved = largest(step.x - at.x)
    return state._replace(
        x=jnp.where(strayed, at.x, step.x),
        multipliers=jnp.where(strayed, state.multipliers, step.multipliers),
        status=jnp.where(step.blocked, jnp.int32(Status.NOT_FINITE), state.status),
        iterations=state.iterations + ~probing,
        probed=state.probed + probing,
        products=state.products + step.products,
        penalty=state.penalty * jnp.where(strayed, 3, 1),
        radius=jnp.where(strayed, moved / 2, step.radius),
        moved=step.planned,
        shrank=3 * step.planned < state.moved,
    )
