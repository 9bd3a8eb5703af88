"""The search for a local minimum: descend to a stationary point, then perturb it and descend again.

The perturbations test the second-order conditions. From beside a minimum, Newton's method comes straight back.
From beside a saddle or a maximum it meets negative curvature, and follows it to a lower point. That needs no
matrix, and the steps keep to the directions that bounds, kinks and weakly active constraints allow.
One perturbation is enough where none of those is weakly active and the steps come back superlinearly.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from regrew.constraints.descent import ISOLATED, RUNNING, SINGULAR, TOO_FAR, State, descend, first_state
from regrew.constraints.expansion import DENSE_UP_TO, SEED
from regrew.constraints.optimality import KKT
from regrew.constraints.program import Program
from regrew.constraints.scaled import ScaledProgram, Units
from regrew.constraints.scaling import first_scaling
from regrew.constraints.status import Status
from regrew.core.control import select
from regrew.core.types import Array, Scalar

_KICK = 1e-2  # a perturbation's size, in the variables' units


class SearchEnd(NamedTuple):
    """Where the search ended. The point and the multipliers are in `units`."""

    x: Array
    multipliers: Array
    units: Units
    status: Array
    kkt: KKT
    tolerance: KKT
    iterations: Array
    products: Array


class _Search(NamedTuple):
    start: State  # of the next descent
    best: State
    survived: Array  # the perturbations from which nothing lower than `best` was found
    kick: Array
    restarted: Array
    two_sided: Array  # whether G would let the opposite perturbation move as this one does


def solve(program: Program, x0: Array, tolerance: Scalar, max_iterations: Scalar) -> SearchEnd:
    directions = _directions(program, x0)

    def search_on(search: _Search) -> _Search:
        best = search.best
        end = descend(scaled, search.start, best, tolerance, max_iterations)
        probing, found = end.probed >= 0, end.status == Status.SUCCESS
        worth = end.scaling.units.objective / best.scaling.units.objective
        lower = (best.status != Status.SUCCESS) | ((end.merit + end.noise) * worth < best.merit - best.noise)
        replaced = ~probing & (lower | ~found)
        shrink = probing & (end.status == TOO_FAR) & (end.probed == 0) & (search.kick > program.epsilon**4)
        survived = jnp.where(replaced, 0, search.survived + ~shrink)
        survived = jnp.where((end.status == ISOLATED) & search.two_sided, len(directions), survived)
        kick = jnp.where(shrink, 1e-3 * search.kick, jnp.where(replaced, _KICK, search.kick))
        best = select(replaced, end, best)

        # The violation has saddles too, so a failure to become feasible gets a second, stiffer try.
        retry = (best.status == Status.INFEASIBLE) & ~search.restarted
        restart = retry | (best.status == SINGULAR)
        around = best._replace(x=jnp.where(retry, best.scaling.start / best.scaling.units.variables, best.x))
        direction = directions[survived % len(directions)]
        x, two_sided = _perturbed(scaled._replace(units=best.scaling.units), around, direction, kick)
        probe = best._replace(
            x=x,
            status=jnp.int32(RUNNING),
            anchors=best.multipliers,
            penalty=10 * best.penalty,
            radius=jnp.maximum(4 * kick, 2 * jnp.max(jnp.abs(x - best.x))),
            violation=start.violation,
            least_error=start.least_error,
            moved=start.moved,
            probed=jnp.int32(0),
        )
        fresh = first_state(best.scaling._replace(start=x * best.scaling.units.variables, round=jnp.int32(0)))
        fresh = fresh._replace(penalty=fresh.penalty * jnp.where(retry, 100, 1))
        following = select(restart, fresh, probe)._replace(iterations=end.iterations + restart, products=end.products)
        going = restart | ((best.status == Status.SUCCESS) & (survived < len(directions)))
        following = following._replace(status=jnp.where(going, RUNNING, best.status))
        return _Search(following, best, survived, kick, search.restarted | retry, two_sided)

    scaling = first_scaling(program, x0)
    scaled, start = ScaledProgram(program, scaling.units), first_state(scaling)
    search = _Search(start, start, jnp.int32(0), jnp.asarray(_KICK, x0.dtype), jnp.array(False), jnp.array(False))
    search = jax.lax.while_loop(lambda search: search.start.status == RUNNING, search_on, search)
    best = search.best
    results = best.status, KKT(*best.report[0]), KKT(*best.report[1]), best.iterations, search.start.products
    return SearchEnd(best.x, best.multipliers, best.scaling.units, *results)


def _directions(program: Program, x: Array) -> Array:
    """Returns opposite pairs, with entries of unequal sizes so that no symmetry survives."""
    random = np.random.default_rng(SEED + 1)
    rows = [random.uniform(0.3, 1, x.size)]
    if 1 < x.size <= DENSE_UP_TO and (program.regularized or program.is_inequality.any()):
        rows.append(random.uniform(0.3, 1, x.size) * (-1) ** np.arange(x.size))
    return jnp.asarray([sign * row for row in rows for sign in (1, -1)], x.dtype)


def _perturbed(program: ScaledProgram, state: State, direction: Array, kick: Array) -> tuple[Array, Array]:
    """Moves x by `kick`, or by more if rounding would swallow that. What the gradient holds at a bound stays.

    Also says whether the opposite move is its mirror image, as it is unless a bound or a kink is weakly active.
    """
    offset = direction * jnp.maximum(kick, 64 * program.epsilon * jnp.abs(state.x))
    if not program.regularized:
        return state.x + offset, jnp.array(True)
    step = jnp.where(state.status == Status.SUCCESS, 1 / jnp.maximum(1, state.curvature), 0)
    center = state.x - jnp.where(step > 0, step * state.gradient, 0)
    ahead, behind = jax.vmap(program.prox, (0, None))(jnp.stack([center + offset, center - offset]), step)
    return ahead, jnp.all(jnp.abs(ahead + behind - 2 * state.x) <= 0.1 * jnp.abs(offset))
