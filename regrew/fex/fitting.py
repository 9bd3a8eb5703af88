"""Fitting the constants of many different trees with one compiled program."""

import concurrent.futures
import functools
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from regrew.core import devices, programs
from regrew.core.control import select
from regrew.core.devices import full_precision
from regrew.core.types import Array, Key
from regrew.fex.losses import Loss
from regrew.fex.operators import ZERO
from regrew.fex.trees import Choices, Formula, Space


class Candidate(NamedTuple):
    """A tree with its constants. A fit moves only the `free` ones."""

    tree: Choices
    constants: np.ndarray
    free: np.ndarray
    loss: float = np.inf
    curvature: np.ndarray | None = None  # half the loss's Hessian, or a stand-in that is never negative


class Effort(NamedTuple):
    iterations: int
    tolerance: float  # a step that gains a smaller share of the loss is the last
    blocks: range


class _Point(NamedTuple):
    constants: Array
    loss: Array
    gradient: Array
    curvature: Array


def _fit(
    space: Space, loss: Loss, key: Key, settings: Any, tree: Array, start: Array, free: Array, steps: Array
) -> Any:
    """Levenberg-Marquardt. Its first step only measures the start, so no steps cost nothing."""
    tolerance, first, last = settings
    limits, used = jnp.finfo(start.dtype), free | (start != 0)
    blank = _Point(start, jnp.zeros((), start.dtype), jnp.zeros_like(start), jnp.zeros(start.shape * 2, start.dtype))

    def measured(constants: Array) -> _Point:
        def add(block: Array, sums: Any) -> Any:
            terms = loss.model(functools.partial(Formula, space, tree), constants, key, block)
            return tuple(
                total + (term / (last - first)).astype(total.dtype) for total, term in zip(sums, terms, strict=True)
            )

        value, gradient, curvature = jax.lax.fori_loop(first, last, add, blank[1:])
        gradient, curvature = jnp.where(used, gradient, 0), jnp.where(used & used[:, None], curvature, 0)
        value = jnp.where(jnp.isfinite(value + gradient.sum() + curvature.sum()), value, jnp.inf)
        return _Point(constants, value, gradient, loss.positive(curvature))

    def advance(loop: tuple[Any, ...]) -> tuple[Any, ...]:
        step, best, damping, scales, _ = loop
        # The second term stands in where the loss has no curvature.
        scales = jnp.fmax(
            scales / 4, jnp.fmax(jnp.diag(best.curvature), best.gradient**2 / (jnp.abs(best.loss) + 1e-30))
        )
        unit = jnp.where(free & (scales > limits.tiny), jax.lax.rsqrt(scales), 0)
        damped = best.curvature * unit * unit[:, None] + damping * jnp.eye(len(start), dtype=start.dtype)
        move = unit * jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(damped), unit * best.gradient)
        trial = measured(best.constants - move)
        better = trial.loss < best.loss
        settled = (step > 0) & (damping < 1e-3) & (jnp.abs(best.loss - trial.loss) <= tolerance * jnp.abs(best.loss))
        best, damping = select(better, trial, best), jnp.maximum(damping * jnp.where(better, 0.2, 5), limits.eps)
        return step + 1, best, damping, scales, settled | (damping > 1e4) | jnp.isinf(best.loss)

    loop = (jnp.int32(0), blank._replace(loss=blank.loss + jnp.inf), blank.loss + 0.5, blank.gradient, jnp.array(False))
    best = jax.lax.while_loop(lambda loop: (loop[0] < steps) & ~loop[4], advance, loop)[1]
    return best.constants, best.loss, best.curvature


class Fitter:
    """Fits batches of trees from one space. On a CPU each core takes its trees in turn, and each stops when done."""

    def __init__(self, space: Space, loss: Loss, key: Key) -> None:
        self.space, self.loss, self.dtype = space, loss, jax.dtypes.canonicalize_dtype(float)
        self.random = np.random.default_rng(np.asarray(jax.random.key_data(key)))
        on_cpu = devices.on_cpu()
        self.capacity, self.threads = (4, os.cpu_count() or 1) if on_cpu else (64, 1)

        def fit(key: Key, settings: Any, *batch: Array) -> Any:
            one = functools.partial(_fit, space, loss, key, settings)
            return jax.lax.map(lambda row: one(*row), batch) if on_cpu else jax.vmap(one)(*batch)

        blank = Candidate((ZERO,) * len(space.options), np.zeros(space.size), np.zeros(space.size, bool))
        example = key, *self._arguments([blank], Effort(0, 0, range(1)))
        with full_precision():  # for the products in the user's loss
            self.program = functools.partial(programs.compiled(fit, *example), key)
        inputs = self.random.uniform(-1, 1, (64, space.dimension)) if loss.inputs is None else loss.inputs
        features = jax.jit(lambda x: [operator.function(x) for operator in space.unary])(inputs.astype(self.dtype))
        self.features = np.asarray(features, float)

    def __call__(self, candidates: Sequence[Candidate], effort: Effort) -> list[Candidate]:
        """Returns the candidates fitted. One that overflows has an infinite loss."""
        x64 = self.dtype == np.float64  # a setting of each thread

        def fitted(chunk: Sequence[Candidate]) -> list[Candidate]:
            with jax.enable_x64(x64):
                results = jax.device_get(self.program(*self._arguments(chunk, effort)))
            return [
                old._replace(constants=constants, loss=float(loss), curvature=curvature)
                for old, constants, loss, curvature in zip(chunk, *results, strict=False)
            ]

        size = self.capacity if self.threads == 1 else np.clip(len(candidates) // (2 * self.threads), 1, self.capacity)
        chunks = [candidates[first : first + size] for first in range(0, len(candidates), size)]
        with concurrent.futures.ThreadPoolExecutor(self.threads) as pool:
            return [candidate for chunk in pool.map(fitted, chunks) for candidate in chunk]

    def _arguments(self, chunk: Sequence[Candidate], effort: Effort) -> tuple[Any, ...]:
        trees, constants, free, *_ = zip(*chunk, *[chunk[0]] * (self.capacity - len(chunk)), strict=True)
        steps = np.where(np.arange(self.capacity) < len(chunk), effort.iterations + 1, 0).astype(np.int32)
        settings = self.dtype.type(effort.tolerance), np.int32(effort.blocks.start), np.int32(effort.blocks.stop)
        return settings, np.array(trees, np.int32), np.array(constants, self.dtype), np.array(free), steps

    def start(self, tree: Choices) -> Candidate:
        """Returns random constants at which each leaf varies by about 1, or less, over typical points."""
        space, constants = self.space, self.random.normal(size=self.space.size)
        inner, leaves = space.split(constants)
        outer = np.array(tree[: space.nodes])
        features = self.features[outer[space.inner :]]
        with np.errstate(all="ignore"):
            spread = features.std(1)
            usable = (spread > 0) & (np.abs(features).max(1) < np.finfo(self.dtype).max ** 0.4)
            reach = np.exp(self.random.uniform(-2, 0.5, (len(leaves), 1))) / np.sqrt(space.dimension)
            leaves[:, :-1] = np.where(usable, leaves[:, :-1] * reach / spread, 0)
            leaves[:, -1] = 0.7 * leaves[:, -1] - np.where(usable, leaves[:, :-1] * features.mean(1), 0).sum(1)
        inner[:, 0] = np.sign(inner[:, 0]) * (outer[: space.inner] != ZERO)
        inner[:, 1] *= 0.5
        root = inner[0] if space.inner else leaves[0]
        root *= self.loss.outputs[1] or 1
        root[-1] += self.loss.outputs[0]
        return trimmed(space, Candidate(tree, constants, constants != 0))


def trimmed(space: Space, candidate: Candidate) -> Candidate:
    """Zeroes and fixes whatever lies beneath a node that is constant."""
    tree, constants = list(candidate.tree), candidate.constants.copy()
    rows = [row for part in space.split(constants) for row in part]
    for node, row in enumerate(rows):
        if node and tree[(node - 1) // 2] == ZERO:
            row[:] = 0
        if tree[node] == ZERO or not row[:-1].any():
            tree[node], row[:-1] = ZERO, 0
    return candidate._replace(tree=tuple(tree), constants=constants, free=candidate.free & (constants != 0))
