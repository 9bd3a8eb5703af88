"""From one generation to the next: rank the candidates, move the Gaussian or restart it, and draw again."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from regrew.core import moments
from regrew.core.control import any_across_vmap, select
from regrew.core.types import Array, Key, Tree
from regrew.estimators.evolution import adaptation, objective, restarts
from regrew.estimators.evolution import model as models
from regrew.estimators.evolution.noise import Noise
from regrew.estimators.evolution.objective import Scored
from regrew.estimators.evolution.state import Generation, State
from regrew.problems.black_box import Gaussian
from regrew.problems.variables import Variables
from regrew.prox import Regularizer

# The model's agreement (Kendall's τ) from which it is used.
_PROPOSES = 0.3  # it adds its minimum to a generation, and orders the others
_SHAPES = 0.5  # the covariance moves toward its inverse Hessian
_RANKS, _RANKS_AFTER_RESTART = 0.55, 0.7  # its ranking stands for the true one; a restart is a sign of a rugged score
_SHAPE_RATE = 0.05


class Settings(NamedTuple):
    """What stays fixed in a search."""

    variables: Variables
    regularizer: Regularizer | None
    batch: int  # the points scored in a step
    first: int  # the first population
    largest: int
    modelled: bool


def normal(plan: Settings, key: Key) -> Array:
    """Draws standard normal rows. Where scores are costly the first few are made orthogonal, to spread them evenly."""
    z = jax.random.normal(key, (plan.largest, plan.variables.start.size), plan.variables.start.dtype)
    if not plan.modelled:
        return z
    count = min(plan.first, z.shape[1])
    blocks = z[: plan.first // count * count].reshape(-1, count, z.shape[1])
    q, r = jnp.linalg.qr(blocks.mT)
    lengths = jnp.sign(jnp.diagonal(r, axis1=1, axis2=2)) * jnp.linalg.norm(blocks, axis=2)
    return z.at[: len(blocks) * count].set((q.mT * lengths[..., None]).reshape(-1, z.shape[1]))


def drawn(plan: Settings, gaussian: Gaussian, z: Array, size: Array, costs: int) -> Generation:
    """Returns the generation of the first `size` rows of `z`."""
    raw = gaussian.coloured(z)
    inside = objective.feasible(plan.regularizer, plan.variables, raw)
    points = jax.vmap(plan.variables.legal)(objective.sparse(plan.regularizer, plan.variables, inside, gaussian.std))
    scored = Scored.none((len(z),), gaussian.mean, costs)._replace(points=points)
    outside = (((raw - inside) / gaussian.std) ** 2).mean(1)
    return Generation(z, scored, outside, size, jnp.int32(0), size, jnp.array(False))


def reviewed(plan: Settings, gaussian: Gaussian, state: State, key: Key) -> tuple[Gaussian, State]:
    """Goes on to the next generation if this one can be ranked, and otherwise asks for twice as many of its scores."""
    now, prices, model = state.generation, state.course.prices, None
    ranked = now.done >= now.size
    if prices.multiplier.size:
        latest = now.scored if state.archive is None else state.archive.row(slice(-plan.first, None))
        prices = select(state.archived >= plan.first, prices.updated(latest), prices)
    if state.archive is not None:
        known = jnp.arange(len(state.archive.score), 0, -1) <= state.archived
        merits = objective.merits(state.archive._replace(score=jnp.where(known, state.archive.score, jnp.nan)), prices)
        merits = jnp.nan_to_num(jnp.where(jnp.isnan(merits), jnp.nanmin(merits) - objective.spread(merits), merits))
        model = models.fitted(gaussian.whitened(state.archive.points), merits, known)
        model = model._replace(agreement=jnp.where(state.noise.matters, -1, model.agreement))
        ranked |= model.agreement >= _enough_to_rank(state)
    waiting = gaussian, state._replace(generation=now._replace(due=jnp.minimum(2 * now.done, now.size)))
    state = state._replace(course=state.course._replace(prices=prices))
    return where(ranked, lambda: _next(plan, gaussian, state, model, key), waiting)


def where(flag: Array, changed: Callable[[], Tree], same: Tree) -> Tree:
    """Returns `changed()` if `flag`, and skips it if no member of a sweep needs it."""
    return jax.lax.cond(any_across_vmap(flag), lambda: select(flag, changed(), same), lambda: same)


def _enough_to_rank(state: State) -> Array:
    return jnp.where(state.restarts == 0, _RANKS, _RANKS_AFTER_RESTART)


def _next(
    plan: Settings, old: Gaussian, state: State, model: models.Quadratic | None, key: Key
) -> tuple[Gaussian, State]:
    now, (n,), costs = state.generation, old.mean.shape, state.best.excess.size
    index = jnp.arange(len(now.z))
    members = (index < now.size) & ~(now.audit & (index == 0))
    merits = jnp.where(members, objective.merits(now.scored, state.course.prices), jnp.nan)
    noise, values, proposal, bend = state.noise.given(objective.spread(merits)), merits, old.mean, None
    if model is not None:
        failed = (index < now.done) & jnp.isnan(merits)
        predicted = jnp.where(members & ~failed, -model(old.whitened(now.scored.points)), jnp.nan)
        values = jnp.where(now.done < now.size, predicted, merits)
        z, shape = models.minimum(model, 2 * math.sqrt(n))
        proposal = plan.variables.clipped(old.coloured(z))
        bend = -_SHAPE_RATE * ((model.agreement >= _SHAPES) & (state.archived > 2 * n)) * shape

    # A proposal may be far away, and would throw the paths.
    z = now.z * jnp.minimum(1, (math.sqrt(n) + 2) / moments.unit(jnp.linalg.norm(now.z, axis=1, keepdims=True)))
    selection = _selection(values, now.outside, members, noise._replace(matters=state.noise.matters))
    gaussian, paths = adaptation.adapted(old, state.course.paths, z, selection, noise.rate, ~state.noise.matters, bend)
    lost = (now.done >= now.size) & jnp.isnan(merits).all() & jnp.isfinite(state.best.score)
    gaussian = select(lost, restarts.retreated(old, state.best.points), gaussian)
    gaussian = gaussian._replace(std=jnp.maximum(gaussian.std, plan.variables.least_spread))
    noise = noise.steered(paths.size, gaussian.mean)
    course = state.course._replace(paths=paths).aged(merits, state.best)
    course = course._replace(flat=jnp.where(lost, 0, course.flat))

    restart = (course.stalled(plan.variables, gaussian, now.size) & ~noise.matters) | restarts.degenerate(gaussian)
    restart_key, key = jax.random.split(key)
    fresh = restarts.restarted(plan.variables, gaussian, state.restarts, restart_key), course.fresh(old.mean, costs)
    gaussian, course = select(restart, fresh, (gaussian, course))
    size, z = jnp.where(restart, jnp.minimum(2 * now.size, plan.largest), now.size), normal(plan, key)
    if model is None:
        following = drawn(plan, gaussian, z, size, costs)
    else:
        useful = ~restart & ~noise.matters & ((model.agreement > _PROPOSES) | (state.archived < 4 * n))
        proposed = gaussian.whitened(proposal)
        z = z.at[0].set(jnp.where(useful & jnp.isfinite(proposed).all(), proposed, z[0]))
        following = drawn(plan, gaussian, z, size, costs)
        forecasts = jnp.where(useful, jnp.nan_to_num(model(old.whitened(following.scored.points))), 0)
        following = _reordered(following, jnp.argsort(jnp.where(index < size, forecasts, jnp.inf), stable=True))
        hopeful = useful & (model.agreement > _enough_to_rank(state) - 0.2)
        fewest = plan.batch * jnp.maximum(size // (8 * plan.batch), 1)
        following = following._replace(due=jnp.where(hopeful, fewest, size))

    # The best point is scored again ever more seldom, and whenever another ties with it, as two wins of a game do.
    count, tied = state.generations + 1, (members & (now.scored.above(state.best) == 0)).sum() > 1
    audit = (((count >= 4) & (count & (count - 1) == 0)) | (tied & ~noise.matters)) & jnp.isfinite(state.best.score)
    return gaussian, state._replace(
        generation=where(audit, lambda: _audited(following, state.best.points), following),
        course=course,
        noise=noise,
        archived=jnp.where(restart, 0, state.archived),
        generations=count,
        restarts=state.restarts + restart,
    )


def _selection(values: Array, outside: Array, members: Array, noise: Noise) -> adaptation.Selection:
    """Weighs the members by their values less their distance out of bounds. Those that failed, NaN, come last."""
    scale = moments.unit(jnp.where(noise.matters, noise.scale, objective.spread(values)))
    values = (values - jnp.nanmean(values)) / scale - outside
    values = jnp.where(jnp.isnan(values), jnp.nan_to_num(jnp.nanmin(values)) - 1 - outside, values)
    by_value = adaptation.by_value(jnp.where(members, values - values.mean(where=members), 0), members.sum())
    return select(noise.matters, by_value, adaptation.by_rank(jnp.where(members, values, -jnp.inf), members.sum()))


def _reordered(generation: Generation, order: Array) -> Generation:
    return jax.tree.map(lambda leaf: leaf[order] if leaf.ndim else leaf, generation)


def _audited(generation: Generation, best: Array) -> Generation:
    """Puts the best point first. A lucky score seldom comes twice, so this is where noise shows soonest."""
    later = _reordered(generation, jnp.arange(len(generation.z)) - 1)
    scored = later.scored._replace(points=later.scored.points.at[0].set(best))
    return later._replace(scored=scored, audit=jnp.array(True))
