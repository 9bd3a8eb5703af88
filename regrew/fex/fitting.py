"""Fitting the constants of many different trees with one compiled program."""

import concurrent.futures
import functools
import itertools
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from regrew.core import devices, programs
from regrew.core.control import select
from regrew.core.devices import full_precision
from regrew.core.types import Array, Key
from regrew.fex import trees
from regrew.fex.losses import Loss
from regrew.fex.spaces import Formula, Space, Wiring
from regrew.fex.trees import Node


class Candidate(NamedTuple):
    """A fitted tree."""

    tree: Node
    loss: float
    curvature: np.ndarray  # half the loss's Hessian in `trees.constants`, or a stand-in that is never negative
    tails: float = 1.0  # see `Loss.tails`


class Effort(NamedTuple):
    iterations: int
    tolerance: float  # a step that gains a smaller share of the loss is the last
    blocks: range
    damping: float = 1e-9  # the first one; less suits a start that is near the optimum


SHORT = Effort(40, 1e-3, range(1), 0.03)


class _Point(NamedTuple):
    constants: Array
    loss: Array
    gradient: Array
    curvature: Array


class _Loop(NamedTuple):
    step: Array
    best: _Point
    damping: Array
    scales: Array  # of the damping, for each constant
    done: Array


class _Job(NamedTuple):
    wiring: Wiring
    start: Any
    free: Any
    steps: Any


def _fit(space: Space, loss: Loss, key: Key, settings: Any, job: _Job) -> _Point:
    """Levenberg-Marquardt. Its first step only measures the start, so no steps cost nothing."""
    (tolerance, first, last, first_damping), start = settings, job.start
    limits, used = jnp.finfo(start.dtype), job.free | (start != 0)
    blank = _Point(start, jnp.zeros((), start.dtype), jnp.zeros_like(start), jnp.zeros(start.shape * 2, start.dtype))

    def measured(constants: Array) -> _Point:
        def add(block: Array, sums: Any) -> Any:
            terms = loss.model(functools.partial(Formula, space, job.wiring), constants, key, block)
            return tuple(
                total + (term / (last - first)).astype(total.dtype) for total, term in zip(sums, terms, strict=True)
            )

        value, gradient, curvature = jax.lax.fori_loop(first, last, add, (blank.loss, blank.gradient, blank.curvature))
        gradient, curvature = jnp.where(used, gradient, 0), jnp.where(used & used[:, None], curvature, 0)
        value = jnp.where(jnp.isfinite(value + gradient.sum() + curvature.sum()), value, jnp.inf)
        return _Point(constants, value, gradient, loss.positive(curvature))

    def advance(loop: _Loop) -> _Loop:
        best = loop.best
        flat = best.gradient**2 / (jnp.abs(best.loss) + limits.tiny)  # stands in where the loss has no curvature
        scales = jnp.fmax(loop.scales / 4, jnp.fmax(jnp.diag(best.curvature), flat))
        unit = jnp.where(job.free & (scales > limits.tiny), jax.lax.rsqrt(scales), 0)
        damped = best.curvature * unit * unit[:, None] + loop.damping * jnp.eye(len(start), dtype=start.dtype)
        move = unit * jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(damped), unit * best.gradient)
        trial = measured(best.constants - move)
        better, small = trial.loss < best.loss, jnp.abs(best.loss - trial.loss) <= tolerance * jnp.abs(best.loss)
        rise = jnp.where(loop.damping < 1e-5, 30, 3)
        settled = (loop.step > 0) & (loop.damping < 1e-3) & small
        best, damping = (
            select(better, trial, best),
            jnp.maximum(loop.damping * jnp.where(better, 0.2, rise), limits.eps),
        )
        return _Loop(loop.step + 1, best, damping, scales, settled | (damping > 1e4) | jnp.isinf(best.loss))

    loop = _Loop(
        jnp.int32(0), blank._replace(loss=blank.loss + jnp.inf), first_damping, blank.gradient, jnp.array(False)
    )
    return jax.lax.while_loop(lambda loop: (loop.step < job.steps) & ~loop.done, advance, loop).best


class Fitter:
    """Fits batches of trees, each by the first program that holds it.

    On a CPU each core takes its trees in turn, and each fit stops when it is done.
    """

    def __init__(self, loss: Loss, key: Key, space: Space) -> None:
        self.loss, self.key, self.dtype = loss, key, loss.dtype
        self.capacity, self.threads = (8, os.cpu_count() or 1) if devices.on_cpu() else (64, 1)
        self._programs: dict[Space, Callable[..., _Point]] = {}
        self.compile(space)

    def compile(self, space: Space) -> None:
        """Makes room for the trees of one more space."""

        def fit(key: Key, settings: Any, jobs: _Job) -> _Point:
            one = functools.partial(_fit, space, self.loss, key, settings)
            return jax.lax.map(one, jobs) if devices.on_cpu() else jax.vmap(one)(jobs)

        example = self._arguments(space, [trees.constant(0, space.dimension)], SHORT)[0]
        with jax.enable_x64(self.dtype == np.float64):
            with full_precision():  # for the products in a user's loss
                program = programs.compiled(fit, self.key, *example)
            program(self.key, *example)  # or each thread would compile it
        self.space, self._programs[space] = space, program

    def __call__(self, starts: Sequence[Node], effort: Effort) -> list[Candidate]:
        """Returns the trees fitted. One that overflows has an infinite loss."""

        def fitted(space: Space, chunk: list[int]) -> list[Candidate]:
            arguments, places = self._arguments(space, [starts[index] for index in chunk], effort)
            with jax.enable_x64(self.dtype == np.float64):  # a setting of each thread
                points = jax.tree.map(np.asarray, self._programs[space](self.key, *arguments))
            return [_unpacked(starts[index], points, row, places[row]) for row, index in enumerate(chunk)]

        *earlier, latest = self._programs
        homes = [next((space for space in earlier if space.holds(tree)), latest) for tree in starts]
        size, chunks = min(max(-(-len(starts) // self.threads), 1), self.capacity), []
        for space in self._programs:
            own = [index for index, home in enumerate(homes) if home is space]
            chunks += [(space, own[first : first + size]) for first in range(0, len(own), size)]
        with concurrent.futures.ThreadPoolExecutor(self.threads) as pool:
            parts = (pool.map if len(starts) > 2 else map)(lambda job: zip(job[1], fitted(*job), strict=True), chunks)
            found = dict(itertools.chain.from_iterable(parts))
        return [found[index] for index in range(len(starts))]

    def _arguments(self, space: Space, starts: Sequence[Node], effort: Effort) -> tuple[Any, list[np.ndarray]]:
        jobs, all_places, number = [], [], self.dtype.type
        for tree in starts:
            (wiring, constants, places), free = space.packed(tree), np.zeros(space.size, bool)
            free[places] = list(map(trees.is_free, trees.constants(tree)))
            wiring = wiring._replace(units=wiring.units.astype(self.dtype))
            jobs.append(_Job(wiring, constants.astype(self.dtype), free, np.int32(effort.iterations * free.any() + 1)))
            all_places.append(places)
        jobs += [jobs[0]._replace(steps=np.int32(0))] * (self.capacity - len(jobs))
        first, last = np.int32(effort.blocks.start), np.int32(effort.blocks.stop)
        settings = number(effort.tolerance), first, last, number(max(effort.damping, 100 * np.finfo(self.dtype).eps))
        return (settings, jax.tree.map(lambda *rows: np.array(rows), *jobs)), all_places


def _unpacked(tree: Node, points: _Point, row: int, places: np.ndarray) -> Candidate:
    pairs = zip(trees.constants(tree), points.constants[row, places].tolist(), strict=True)
    tree = trees.with_constants(tree, [new if trees.is_free(old) else old for old, new in pairs])
    return Candidate(tree, float(points.loss[row]), np.asarray(points.curvature[row][np.ix_(places, places)], float))
