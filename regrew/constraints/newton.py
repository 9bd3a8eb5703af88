"""One semismooth Newton step on the augmented Lagrangian, with a search along the prox's path.

With anchors λ and penalties ρ, the merit is φ + G, where φ = f + Σ (clip(λ + ρc)² − λ²) / 2ρ. Every point
tried is a prox, so f and the constraints are never evaluated outside the regularizer's set.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from regrew.constraints.expansion import Expansion
from regrew.constraints.linear import Operator, dot, truncated_cg
from regrew.constraints.optimality import subgradient
from regrew.constraints.program import Program
from regrew.constraints.scaled import ScaledProgram
from regrew.core.types import Array, Scalar
from regrew.prox.solvers import largest

_TRIALS = 30


def penalty_term(program: Program | ScaledProgram, anchors: Array, penalties: Scalar, constraints: Array) -> Array:
    """Returns Σ (clip(λ + ρc)² − λ²) / 2ρ, factored since a difference of squares would cancel."""
    felt = jnp.maximum(constraints, jnp.where(program.is_inequality, -anchors / penalties, -jnp.inf))
    return dot(felt, anchors + penalties * felt / 2)


class Merit(NamedTuple):
    program: ScaledProgram
    anchors: Array
    penalties: Scalar

    def multipliers(self, constraints: Array) -> Array:
        """Returns the penalty term's gradient in c: the first-order estimate of the multipliers."""
        return self.program.clip(self.anchors + self.penalties * constraints)

    def penalty(self, constraints: Array) -> Array:
        return penalty_term(self.program, self.anchors, self.penalties, constraints)

    def noise(self, at: Expansion) -> Array:
        """Returns the merit's rounding error."""
        weights = jnp.abs(self.multipliers(at.constraints))
        moving_parts = dot(jnp.abs(at.gradient), jnp.abs(at.x)) + dot(weights, at.constraint_reach)
        terms = jnp.abs(at.value) + jnp.abs(at.regularization) + jnp.abs(self.penalty(at.constraints))
        return 4 * self.program.epsilon * (2 * terms + moving_parts)


class Step(NamedTuple):
    x: Array
    constraints: Array  # c at the new point
    multipliers: Array
    planned: Array  # the length of the whole step
    radius: Array  # for the next step
    blocked: Array  # every point tried was NaN
    products: Array  # with the Hessian


def newton_step(merit: Merit, at: Expansion, radius: Array, accuracy: Array) -> Step:
    """Steps at most `radius` in any coordinate. A large system is solved to the relative `accuracy`."""
    program, x = merit.program, at.x
    estimate = merit.multipliers(at.constraints)
    stiffness = jnp.where((estimate > 0) | ~program.is_inequality, merit.penalties, 0)
    gradient = at.gradient + at.transposed_jacobian(estimate)

    def hessian(v: Array) -> Array:
        return at.hessian(v) + at.transposed_jacobian(stiffness * at.jacobian(v))

    solve = functools.partial(_solve, at, stiffness, radius, accuracy)
    if program.regularized:
        bound = at.curvature + dot(stiffness, at.slopes**2) + largest(gradient) / radius
        way, prox_step, planned, interior, products = _proximal_direction(program, x, gradient, hessian, bound, solve)
    else:
        way, interior, products = solve(hessian, -gradient)
        prox_step, planned = 0.0, way

    before, noise = at.value + at.regularization + merit.penalty(at.constraints), merit.noise(at)

    def attempt(trial: _Trial) -> _Trial:
        fraction = trial.fraction / 2
        point = program.prox(x + fraction * way, fraction * prox_step)
        value, constraints = program.evaluate(point)
        extra = program.regularization(point)
        change = value + extra + merit.penalty(constraints) - before
        slope = dot(gradient, point - x) + extra - at.regularization
        accepted = change <= 1e-4 * jnp.minimum(slope, 0) + noise
        # Rounding inside the functions can exceed the estimate, and must not stop the last Newton steps.
        accepted |= interior & (fraction == 1) & (jnp.maximum(change, -slope) <= program.epsilon ** (2 / 3))
        return _Trial(fraction, point, constraints, change, accepted)

    zero = jnp.zeros_like(before)
    start = _Trial(zero + 2, x, at.constraints, zero, jnp.array(False))
    trial = jax.lax.while_loop(lambda t: ~t.accepted & (t.fraction > 2.0**-_TRIALS), attempt, start)
    point = jnp.where(trial.accepted, trial.x, x)
    constraints = jnp.where(trial.accepted, trial.constraints, at.constraints)

    # After a whole Newton step the linearized constraints give better multipliers than the true ones,
    # whose second-order terms and rounding the penalty would magnify.
    as_planned = jnp.all(jnp.abs(point - x - planned) <= 0.1 * largest(planned) + 8 * program.epsilon * jnp.abs(x))
    whole = interior & (trial.fraction == 1) & as_planned
    multipliers = merit.multipliers(jnp.where(whole, at.constraints + at.jacobian(planned), constraints))

    taken = trial.fraction * largest(planned)
    radius = jnp.where(
        trial.fraction == 1, jnp.maximum(radius, 3 * taken), jnp.clip(radius / 3, 2 * taken, 1e3 * taken)
    )
    # A step that the prox bent, and that passed only within rounding, may be one of a cycle.
    radius = jnp.where(~as_planned & (trial.change > 0), taken / 2, radius)
    radius = jnp.maximum(radius, program.epsilon * largest(x) + jnp.finfo(x.dtype).tiny ** 0.5)
    return Step(point, constraints, multipliers, largest(planned), radius, jnp.isnan(trial.change), products)


class _Trial(NamedTuple):
    fraction: Array
    x: Array
    constraints: Array
    change: Array  # of the merit
    accepted: Array


def _proximal_direction(
    program: ScaledProgram,
    x: Array,
    gradient: Array,
    hessian: Operator,
    bound: Array,
    solve: Callable[[Operator, Array], tuple[Array, Array, Array]],
) -> tuple[Array, Array, Array, Array, Array]:
    """Solves ∇φ(prox(z)) + (z − prox(z))/s = 0 to first order in z.

    Multiplied by the prox's Jacobian P the system is symmetric: (PHP + P(I − P)/s) w = −P·residual.
    Returns the way from x to z + w, s, the move that this predicts for x, and `_solve`'s other results.
    """
    # A short proximal gradient step finds the face of G to work on. A longer step with the same subgradient
    # lands on the same point, and holds a coordinate at a kink that the Newton step would cross.
    short = 1 / jnp.maximum(bound, program.epsilon**2)
    pull = subgradient(program, x - short * gradient, short)
    step = short * jnp.clip(1 / (short * largest(pull)), 1, 100)
    z = x - short * (gradient + pull) + step * pull
    base, jacobian = jax.linearize(lambda z: program.prox(z, step), z)

    def matrix(w: Array) -> Array:
        moved = jacobian(w)
        return jacobian(hessian(moved) + (w - moved) / step)

    residual = gradient + hessian(base - x) + (z - base) / step
    w, interior, products = solve(matrix, -jacobian(residual))
    return z + w - x, step, base - x + jacobian(w), interior, products


def _solve(
    at: Expansion, stiffness: Array, radius: Array, accuracy: Scalar, matrix: Operator, target: Array
) -> tuple[Array, Array, Array]:
    """Runs `truncated_cg`, preconditioned by the matrix's diagonal or, in a large program, by an estimate of it."""
    size, epsilon = target.size, float(jnp.finfo(target.dtype).eps)
    if at.derivatives is None:
        # The mean restrains the variables whose constraints are not active yet.
        held = at.column_norms(jnp.sqrt(stiffness)) ** 2
        diagonal, limit = at.curvatures + held + held.mean(), min(4 * size, 2000)
    else:
        dense = jax.vmap(matrix)(jnp.eye(size, dtype=target.dtype))
        matrix, accuracy = functools.partial(dot, dense), epsilon**0.7
        diagonal, limit = jnp.abs(jnp.diagonal(dense)), 4 * size
    diagonal += (jnp.abs(target) + epsilon * largest(target)) / radius
    return truncated_cg(matrix, target, jnp.where(diagonal > 0, diagonal, 1), radius, accuracy, limit)
