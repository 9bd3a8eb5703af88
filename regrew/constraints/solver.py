"""The method of multipliers, in one loop: each iteration takes a Newton step and may move the anchors."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from regrew.constraints.expansion import Expansion, expand, probes_like
from regrew.constraints.linear import dot
from regrew.constraints.newton import Merit, newton_step
from regrew.constraints.optimality import KKT, length, residuals, subgradient
from regrew.constraints.program import Program
from regrew.constraints.status import Status
from regrew.core.control import anywhere, select
from regrew.core.types import Array, Scalar
from regrew.prox.solvers import largest

_RUNNING = -1
_FAR = 1e12  # times the start's length
_PATIENCE = 3  # iterations at the rounding floor


class Outcome(NamedTuple):
    x: Array
    multipliers: Array
    status: Array
    kkt: KKT
    tolerance: KKT
    iterations: Array
    products: Array
    prox_step: Array  # the s that stationarity was measured with
    sizes: Array  # each constraint's change over a unit of length


class _Units(NamedTuple):
    """The program's scales at the start. Tolerances shrink with them, so that small units cannot pass."""

    length: Array
    gradient: Array
    slopes: Array


class _State(NamedTuple):
    outcome: Outcome
    units: _Units
    anchors: Array
    penalty: Array  # constraint i has ρᵢ = penalty / sizeᵢ²; 0 until the units are set
    radius: Array
    violation: Array  # when the anchors last moved
    imbalance: Array  # the 2-norm of the stationarity residual
    moved: Array  # the last step's length
    resting: Array  # iterations in a row at the rounding floor


def solve(program: Program, x0: Array, tolerance: Scalar, max_iterations: Scalar) -> Outcome:
    probes = probes_like(x0)

    def iterate(state: _State) -> _State:
        at = expand(program, state.outcome.x, state.outcome.multipliers, probes)
        # Scaling in the first iteration, not before it, keeps one copy of the derivatives in the program.
        judged = select(state.penalty == 0, _scaled(state, at), state)
        judged = _judged(program, judged, at, tolerance, max_iterations)
        running = judged.outcome.status == _RUNNING
        stepped = jax.lax.cond(anywhere(running), lambda: _advanced(program, judged, at), lambda: judged)
        nudged = state.outcome._replace(x=_nudged(program, at.x), iterations=jnp.int32(1))
        awkward = (
            (state.outcome.iterations == 0) & (judged.outcome.status != Status.SUCCESS) & _is_singular(program, at)
        )
        return select(awkward & (max_iterations > 0), state._replace(outcome=nudged), select(running, stepped, judged))

    # A vanishing step moves the start into the regularizer's set and no further.
    x = program.prox(x0, program.epsilon**2)
    zero, zeros, count = jnp.zeros((), x.dtype), jnp.zeros(program.is_inequality.size, x.dtype), jnp.int32(0)
    blank = KKT(zero, zero, zero, zero)
    outcome = Outcome(x, zeros, jnp.int32(_RUNNING), blank, blank, count, count, zero, zeros)
    units = _Units(zero, zero, zeros)
    start = _State(outcome, units, zeros, zero, length(x), zero + jnp.inf, zero, zero, count)
    return jax.lax.while_loop(lambda state: state.outcome.status == _RUNNING, iterate, start).outcome


def _is_singular(program: Program, at: Expansion) -> Array:
    """Says whether derivatives give no lead, as at 0 for ‖x‖ ≤ 1 (they are NaN) or ‖x‖² = 1 (they vanish)."""
    flat = jnp.any((at.slopes == 0) & (program.clip(at.constraints) != 0))
    defined = jnp.isfinite(at.value + jnp.sum(at.constraints))
    return defined & (flat | ~jnp.isfinite(jnp.sum(at.gradient) + at.curvature))


def _nudged(program: Program, x: Array) -> Array:
    """Moves each coordinate up by a different small amount, so that no symmetry survives."""
    offsets = 0.01 * length(x) * (2 + jnp.cos(jnp.arange(x.size, dtype=x.dtype)))
    return program.prox(x + offsets, program.epsilon**2)


def _span(x: Array) -> Array:
    """Like `length`, in the 2-norm that the constraints' slopes are measured in."""
    return jnp.maximum(1, jnp.linalg.norm(x))


def _sizes(at: Expansion) -> Array:
    """Returns each constraint's slope or, where that vanishes, as at a ball's centre, a stand-in."""
    return jnp.maximum(at.slopes, 0.1 * jnp.abs(at.constraints) / _span(at.x))


def _scaled(state: _State, at: Expansion) -> _State:
    """Sets the units and the first penalty from the derivatives at the start."""
    reach, sizes = length(at.x), _sizes(at)
    sizes = jnp.where(sizes > 0, sizes, 1)
    slopes = jnp.where(at.slopes > 0, at.slopes, jnp.minimum(sizes, 1))
    gradient = largest(at.gradient) + at.curvature * reach
    units = _Units(reach, jnp.where(gradient > 0, gradient, 1), slopes)
    outcome = state.outcome._replace(sizes=sizes)
    return state._replace(outcome=outcome, units=units, penalty=2 * units.gradient / reach)


def _judged(program: Program, state: _State, at: Expansion, tolerance: Scalar, limit: Scalar) -> _State:
    """Measures the KKT residuals and sets the status."""
    x, multipliers, units = at.x, state.outcome.multipliers, state.units
    reach, weights, violations = length(x), jnp.abs(multipliers), jnp.abs(program.clip(at.constraints))
    # The unit fades with distance, or −log x would pass for stationary on its way out.
    force = jnp.maximum(largest(at.gradient), jnp.minimum(1, units.gradient) * jnp.minimum(1, units.length / reach))
    gradient = at.gradient + at.transposed_jacobian(multipliers)
    report = residuals(program, x, at.constraints, multipliers, gradient, reach / force)

    def within(rounding: float) -> tuple[Array, KKT]:
        """Tests against the tolerance, plus what a relative error of `rounding` does to each residual."""
        blur = rounding * at.slopes * jnp.linalg.norm(x)
        allowed = tolerance * jnp.minimum(1, units.slopes) + blur
        terms = at.curvature * largest(x) + jnp.sqrt(at.curvature * jnp.abs(at.value)) + dot(weights, at.slopes)
        slackness = tolerance * force + largest(weights * allowed)
        limits = KKT(
            largest(allowed),
            jnp.zeros_like(force),
            slackness,
            tolerance * force + (rounding and rounding * (terms + force)),
        )
        return jnp.all(violations <= allowed) & jnp.all(jnp.stack(report) <= jnp.stack(limits)), limits

    (exact, strict), (at_floor, lenient) = within(0.0), within(4 * program.epsilon)
    resting = jnp.where(at_floor & (state.moved <= 1e-3 * reach), state.resting + 1, 0)

    # Multipliers that dwarf the objective and still leave a violation cancel each other: Farkas' certificate.
    pressure = dot(weights, jnp.maximum(units.slopes, at.slopes))
    short = 1 / (at.curvature + state.penalty + force / reach)
    imbalance = jnp.linalg.norm(gradient + subgradient(program, x - short * gradient, short))
    objective = 1e5 * jnp.maximum(force, units.gradient)
    infeasible = (
        (imbalance < 1e-3 * pressure)
        & (report.feasibility > lenient.feasibility)
        & (dot(weights, violations) > objective * reach)
        & (pressure > objective)
    )
    feasible = largest(violations / jnp.maximum(state.outcome.sizes, at.slopes)) <= 1e-3 * reach
    fell = (at.value == -jnp.inf) & (state.outcome.iterations > 0)
    # Sums, because a maximum may drop a NaN.
    finite = jnp.isfinite(at.value + jnp.sum(at.constraints) + jnp.sum(gradient))
    status = jnp.int32(_RUNNING)
    for condition, verdict in [  # later rows take precedence
        (state.outcome.iterations >= limit, Status.ITERATION_LIMIT),
        (infeasible, Status.INFEASIBLE),
        (exact | (resting >= _PATIENCE), Status.SUCCESS),
        (~finite | ~(exact | jnp.isfinite(at.curvature)), Status.NOT_FINITE),
        (feasible & (fell | (reach > _FAR * units.length)), Status.UNBOUNDED),
    ]:
        status = jnp.where(condition, jnp.int32(verdict), status)
    outcome = state.outcome._replace(
        status=status, kkt=report, tolerance=select(exact, strict, lenient), prox_step=reach / force
    )
    return state._replace(outcome=outcome, resting=resting, imbalance=imbalance)


def _anchored(program: Program, state: _State, at: Expansion) -> _State:
    """Moves the anchors to the multipliers if the merit is minimized well enough to trust them."""
    outcome = state.outcome
    shift = jnp.linalg.norm((outcome.multipliers - state.anchors) * outcome.sizes)
    violation = shift / state.penalty
    accurate = state.imbalance <= jnp.where(violation < 0.9 * state.violation, 0.1, 0.01) * shift
    stationary = outcome.kkt.stationarity <= outcome.tolerance.stationarity
    # A stiffer penalty speeds the multipliers up and slows Newton's method down, so it grows only while
    # feasibility, in the units of a gradient, lags behind stationarity.
    slow = (violation > 0.1 * state.violation) & (outcome.kkt.feasibility > outcome.tolerance.feasibility)
    lagging = state.imbalance <= 0.1 * violation * state.units.gradient / state.units.length + 1e-3 * shift
    moved = state._replace(
        outcome=outcome._replace(sizes=jnp.maximum(_sizes(at), outcome.sizes / 3)),
        anchors=outcome.multipliers,
        penalty=state.penalty * jnp.where(slow & lagging, 5, 1),
        violation=violation,
    )
    return select((accurate | stationary) & (shift > 0), moved, state)


def _advanced(program: Program, state: _State, at: Expansion) -> _State:
    """Takes a Newton step."""
    state = _anchored(program, state, at)
    outcome, sizes = state.outcome, state.outcome.sizes
    merit = Merit(program, state.anchors, state.penalty / sizes**2)
    accuracy = jnp.clip(jnp.sqrt(outcome.kkt.stationarity / state.units.gradient), 1e-3, 0.1)
    step = newton_step(merit, at, state.radius, accuracy)

    # Under too weak a penalty the merit can fall without end, away from the feasible set.
    distance, was = (largest(program.clip(c) / sizes) for c in (step.constraints, at.constraints))
    strayed = distance > jnp.maximum(1.5 * was, 0.5 * _span(at.x))
    return state._replace(
        outcome=outcome._replace(
            x=jnp.where(strayed, at.x, step.x),
            multipliers=jnp.where(strayed, outcome.multipliers, step.multipliers),
            status=jnp.where(step.blocked, jnp.int32(Status.NOT_FINITE), outcome.status),
            iterations=outcome.iterations + 1,
            products=outcome.products + step.products,
        ),
        penalty=state.penalty * jnp.where(strayed, 3, 1),
        radius=jnp.where(strayed, largest(step.x - at.x) / 2, step.radius),
        moved=largest(step.x - at.x),
    )
