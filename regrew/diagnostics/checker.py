"""A check for the mistakes in a problem that give no error, only wrong gradients."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from regrew.core import checks, moments, programs
from regrew.core.params import as_params, statistics_of, trained, with_statistics
from regrew.core.types import Array, Key, Params
from regrew.episodes.pathwise import Pathwise
from regrew.estimators import lengths
from regrew.estimators.base import gradient
from regrew.problems import base
from regrew.problems.surrogate import EXACT, FRESH

_DIRECTIONS = 4
_STANDARD_ERRORS = 5


class Finding(NamedTuple):
    kind: str  # "not_finite", "moving_support", "mismatch" or "jump"
    message: str


def check(problem: base.BaseProblem, params: Params, key: Key, samples: int = 10_000) -> list[Finding]:
    """Returns what is wrong with a problem at `params`; an empty list if nothing shows.

    For θ′ near θ and ℓ = log π_θ′ − log π_θ, a `log_prob` that matches `sample` gives
    E_θ[σ(ℓ) h(ℓ)] = E_θ′[σ(−ℓ) h(ℓ)] for any h, with σ the logistic function. Both sides are bounded, so
    their difference is judged in standard errors: at five, a false alarm is about one in 100,000.

    For episodes that `pathwise` accepts, it also compares that gradient with the score function's. They differ if
    the simulator has a jump, which only `pathwise` misses.

    Args:
        problem: Any problem.
        params: Where to check it.
        key: A PRNG key.
        samples: The samples of each comparison. More of them show a smaller fault.

    Returns:
        A list of findings, each with a `.kind` and a `.message`.

    >>> import jax, regrew as rg
    >>> wide = rg.Problem(lambda m, key: m + 2 * jax.random.normal(key), lambda m, x: -((x - m) ** 2) / 2, score=abs)
    >>> [finding.kind for finding in rg.check(wide, 0.0, jax.random.key(0))]
    ['mismatch']
    """
    lanes = base.lanes_of(problem, checks.count("samples", samples, least=100))
    params, keys = as_params(params), jax.random.split(checks.key(key), _DIRECTIONS + 2)
    call = functools.partial(programs.call, owner=problem)

    def draw(params: Params, key: Key) -> Any:
        return call(lambda p, k: problem.draw(p, problem.start(p, lanes), k, lanes)[0], params, key)

    def log_weights(params: Params, batch: Any) -> np.ndarray:
        weigh = lambda params, batch: problem.surrogate(params, batch, EXACT).log_weight  # noqa: E731
        return np.asarray(call(weigh, params, batch), float)[: lanes.size]

    batch = draw(params, keys[0])
    ascent, terms = call(lambda *args: gradient(problem, *args), params, batch)
    found = list(_not_finite(ascent, terms.values, log_weights(params, batch)))
    if found or not problem.traits.score_term:
        return found
    units = optax.tree.ones_like(trained(params))
    if problem.traits.steps is None and not problem.traits.only_rows:
        units = call(functools.partial(lengths.measured, problem), params, keys[0])
    for key in keys[2:]:
        direction = optax.tree.mul(
            optax.tree.random_like(key, trained(params)), optax.tree.cast_like(units, trained(params))
        )
        moved, forward = _nearby(params, direction, lambda moved: log_weights(moved, batch))
        if np.isnan(forward).any():
            continue  # θ′ left the parameters' domain
        if not forward.any():
            found += _moves_unseen(problem, params, moved, keys[0], lanes.size)
        else:
            found += _compared(forward, -log_weights(params, draw(moved, keys[1])))
        if found:
            break
    return found or list(_jumps(problem, params, ascent, keys[1], lanes.size))


def _jumps(problem: base.BaseProblem, params: Params, ascent: Params, key: Key, size: int) -> Iterator[Finding]:
    """Compares the two estimators' slopes episode by episode, along the gradient of other samples and at random."""
    if problem.traits.steps is None or problem.traits.critic:
        return
    try:
        lanes = (smooth := problem.replace(credit=Pathwise())).lanes(size)
    except ValueError:  # pathwise refuses these episodes
        return

    def slopes(params: Params, ascent: Params, key: Key) -> Array:
        def along(problem: base.BaseProblem, direction: Params) -> Array:
            batch = problem.draw(params, problem.start(params, lanes), key, lanes)[0]

            def values(point: Params) -> Array:
                return problem.surrogate(with_statistics(point, statistics_of(params)), batch, FRESH).values[:size]

            return jax.jvp(values, (trained(params),), (direction,))[1]

        randoms = (optax.tree.random_like(key, ascent) for key in jax.random.split(key, _DIRECTIONS - 1))
        directions = jax.tree.map(lambda *leaves: jnp.stack(leaves), ascent, *randoms)
        return jax.vmap(lambda direction: along(smooth, direction) - along(problem, direction))(directions)

    direction = optax.tree.cast_like(
        moments.divided(trained(ascent), moments.unit(moments.norm(ascent))), trained(params)
    )
    gaps = np.asarray(programs.call(slopes, params, direction, key, owner=problem), float)
    errors = np.abs(gaps.mean(1)) / np.maximum(gaps.std(1) / np.sqrt(size), np.finfo(float).tiny)
    if not np.isfinite(gaps).all():
        yield Finding(
            "jump", "the simulator's derivative is NaN or infinite in some episodes, so pathwise cannot be used"
        )
    elif errors.max() > _STANDARD_ERRORS:
        yield Finding(
            "jump",
            f"pathwise's gradient differs from the score function's by {errors.max():.0f} standard errors, so the "
            "simulator or its reward has a jump: a threshold, a rounding or an early end. pathwise would be biased; "
            "the estimators that use the score function are not",
        )


def _nearby(
    params: Params, direction: Params, log_weights: Callable[[Params], np.ndarray]
) -> tuple[Params, np.ndarray]:
    """Returns a θ′ in the direction whose log-weights spread by about a half, and those."""
    length, tries = 1e-3, 12
    while True:
        moved = with_statistics(optax.tree.add_scale(trained(params), length, direction), statistics_of(params))
        found, tries = log_weights(moved), tries - 1
        size = np.inf if np.isnan(found).any() else np.sqrt(np.mean(found**2))
        if 0.3 < size < 0.7 or np.isinf(found).any() or not tries:
            return moved, found
        length *= float(np.clip(0.5 / max(size, 1e-9), 0.3, 3))


def _not_finite(ascent: Params, values: Array, log_weights: np.ndarray) -> Iterator[Finding]:
    paths = [
        jax.tree_util.keystr(path) for path, leaf in jax.tree.leaves_with_path(ascent) if not np.isfinite(leaf).all()
    ]
    if not np.isfinite(log_weights).all():
        yield Finding("not_finite", "log_prob is NaN or infinite at some of the problem's own samples")
    elif not jnp.isfinite(values).all():
        yield Finding("not_finite", "the reward or the cost is NaN or infinite at some samples")
    elif paths:
        yield Finding(
            "not_finite",
            f"the gradient of params{', params'.join(paths)} is NaN or infinite, though the values are finite. "
            "Look for sqrt, log or a norm at 0, also in the unused side of a `where`",
        )


def _moves_unseen(problem: base.BaseProblem, params: Params, moved: Params, key: Key, size: int) -> Iterator[Finding]:
    first, second = (problem.samples(point, key, problem.lanes(size)).x for point in (params, moved))
    if not all(map(jnp.array_equal, jax.tree.leaves(first), jax.tree.leaves(second), strict=True)):
        yield Finding(
            "moving_support",
            "the samples move with θ and log_prob does not: it ignores θ, or the support moves. The score "
            "function sees neither; use rg.pathwise or rg.zeroth_order",
        )


def _compared(forward: np.ndarray, backward: np.ndarray) -> Iterator[Finding]:
    """`forward` is ℓ at samples of θ, and `backward` at samples of θ′."""
    if np.isinf(forward).any() or np.isinf(backward).any():
        yield Finding(
            "moving_support",
            "samples that θ draws are impossible under a nearby θ′. The score function misses the moving "
            "edge; use rg.pathwise or rg.zeroth_order",
        )
        return
    for test in (np.ones_like, lambda ratio: np.tanh(ratio / np.sqrt(np.mean(forward**2)))):
        left, right = (
            test(ratio) * (1 + np.tanh(sign * ratio / 2)) / 2 for sign, ratio in ((1, forward), (-1, backward))
        )
        # Rare samples can carry a share of about 1/n that the standard error has not seen.
        error = np.sqrt((left.var() + right.var()) / len(left)) + 1 / len(left)
        if abs(left.mean() - right.mean()) > _STANDARD_ERRORS * error:
            yield Finding(
                "mismatch",
                f"log_prob does not match sample, by {abs(left.mean() - right.mean()) / error:.0f} standard errors. "
                "Check its scale, a normalizer that depends on θ, and whether the support moves with θ",
            )
            return
