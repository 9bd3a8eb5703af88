"""From good candidates to short formulas: long fits, nearby trees, pruning and round numbers."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from regrew import prox
from regrew.core.devices import contract
from regrew.core.types import Array
from regrew.fex.controller import SHORT
from regrew.fex.fitting import Candidate, Effort, Fitter, trimmed
from regrew.fex.operators import IDENTITY
from regrew.fex.trees import Space

_STRENGTHS = 10.0 ** np.arange(-9, 0, 0.5)


@dataclasses.dataclass(frozen=True)
class Standard:
    """How losses compare.

    Attributes:
        scale: The size of the loss of a formula that explains nothing.
        observations: How many numbers a long fit rests on.
        precision: The spacing of floats at 1.
    """

    scale: float
    observations: int
    precision: float

    def score(self, loss: float) -> float:
        """The controller's reward: log(1 + scale / loss), which is 0 for an overflow. It goes on rising below 0."""
        floor = self.precision**2 * self.scale
        return math.log1p(self.scale / max(loss, floor)) + math.log1p(max(-loss, 0) / self.scale)

    def rounding(self, candidate: Candidate) -> float:
        """The loss that rounding alone explains. Constants that cancel each other earn only so much allowance."""
        assert candidate.curvature is not None
        sensitivity = float(np.diag(candidate.curvature) @ candidate.constants.astype(float) ** 2)
        return 4 * self.precision**2 * (self.scale + min(sensitivity, 1e4 * self.scale))

    def price(self, lowest: Candidate) -> float:
        """The loss that a constant or an operator must save: the Bayesian information criterion's, near `lowest`."""
        return abs(lowest.loss) * 1.5 * math.log(self.observations + 1) / self.observations + self.rounding(lowest) / 4

    def cost(self, space: Space, candidate: Candidate, lowest: Candidate) -> float:
        operators = np.count_nonzero(np.array(candidate.tree[: space.nodes]) > IDENTITY)
        scales_of_one = np.count_nonzero(np.abs(space.split(candidate.constants)[0][:, 0]) == 1)
        return candidate.loss + self.price(lowest) * (np.count_nonzero(candidate.constants) - scales_of_one + operators)


@dataclasses.dataclass(frozen=True)
class Refiner:
    fit: Fitter
    standard: Standard

    def __call__(self, pool: Sequence[Candidate]) -> list[Candidate]:
        """Returns the pool's formulas and the best one's neighbours, each fitted at length and made short."""
        refined = self._ranked(self._long(pool, 100))
        if not refined:
            return []
        refined = self._ranked([*map(self._pruned, refined[:2]), *refined[2:]])
        for _ in range(4):
            best = refined[0]
            refined = self._ranked([*refined, *map(self._pruned, self._nearby(best))])
            if refined[0].tree == best.tree:
                break
        return [self._rounded(refined[0]), *refined[1:]]

    def _long(self, candidates: Sequence[Candidate], iterations: int = 30) -> list[Candidate]:
        return self.fit(candidates, Effort(iterations, 1e-5, self.fit.loss.fitted))

    def _ranked(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        finite = [candidate for candidate in candidates if candidate.loss < np.inf]
        lowest = min(finite, key=lambda candidate: candidate.loss, default=None)
        return sorted(finite, key=lambda candidate: self.standard.cost(self.fit.space, candidate, lowest))  # pyright: ignore

    def _nearby(self, best: Candidate) -> list[Candidate]:
        """Returns the best few of the trees with one operator changed. Many trees mimic the right one closely."""
        space, starts = self.fit.space, {}
        for node, tree in space.neighbours(best.tree):
            fresh = self.fit.start(tree)
            kept = np.where(fresh.free & (best.constants != 0), best.constants, fresh.constants * 0.1)
            both = kept, np.where(space.beneath(node), fresh.constants, kept)
            starts.setdefault(space.canonical(tree), [fresh._replace(constants=constants) for constants in both])
        fitted = self.fit([start for pair in starts.values() for start in pair], SHORT)
        shortlist = {candidate.tree: candidate for candidate in reversed(self._ranked(fitted))}
        refined = self._ranked(self._long(self._ranked(list(shortlist.values()))[:8], 60))
        return [candidate for candidate in refined if candidate.loss < self.standard.cost(space, best, best)]

    def _pruned(self, candidate: Candidate) -> Candidate:
        """Refits on each support of the l1 path and keeps the cheapest, for as long as that removes constants."""
        while True:
            candidate, trials = self._normalized(candidate), {}
            assert candidate.curvature is not None
            for constants in np.asarray(_l1_path(*candidate[1:3], candidate.curvature / self.standard.scale)):
                trial = trimmed(self.fit.space, candidate._replace(constants=constants))
                trials.setdefault(trial.free.tobytes(), trial)
            trials.pop(candidate.free.tobytes(), None)
            best = self._ranked([candidate, *self._long(list(trials.values()), 15)])[0]
            if best is candidate:
                return candidate
            candidate = best

    def _normalized(self, candidate: Candidate) -> Candidate:
        """Fixes shifts at 0 and factors at ±1 where others can do their work, which would mislead the l1 path."""
        every = np.arange(self.fit.space.size)
        inner, leaves = self.fit.space.split(every)
        candidate = candidate._replace(free=candidate.constants != 0)
        for place in (*leaves[:, -1], *inner[::-1, 1], *leaves[:, -1]):
            candidate = self._fixed(candidate, every == place, 0)
        for places in (*inner[:, :1], *leaves[:, :-1]):
            largest = places[np.abs(candidate.constants[places]).argmax()]
            candidate = self._fixed(candidate, every == largest, np.sign(candidate.constants))
        return candidate

    def _rounded(self, candidate: Candidate) -> Candidate:
        """Fixes the constants that all but have two digits."""
        for _ in range(2):
            short = np.array([float(f"{constant:.2g}") for constant in candidate.constants])
            candidate = self._fixed(candidate, np.isclose(candidate.constants, short, rtol=2e-5, atol=0), short)
        return candidate

    def _fixed(self, candidate: Candidate, places: np.ndarray, values: np.ndarray | float) -> Candidate:
        """Returns the candidate with these values in these places, and refitted, if that costs next to nothing."""
        if not (places := places & candidate.free).any():
            return candidate
        constants = np.where(places, values, candidate.constants)
        trial = trimmed(self.fit.space, candidate._replace(constants=constants, free=candidate.free & ~places))
        (trial,) = self._long([trial])
        return trial if trial.loss <= candidate.loss + self.standard.price(candidate) else candidate


@jax.jit
def _l1_path(constants: Array, free: Array, curvature: Array) -> Array:
    """For each strength λ, minimizes the loss's quadratic model plus λ Σ |θᵢ / constantᵢ|, by ADMM."""
    units = jnp.where(free, constants, 0)
    values, vectors = jnp.linalg.eigh(curvature * units * units[:, None])
    l1 = prox.l1(1.0)

    def solution(strength: Array) -> Array:
        pull = strength / (jnp.maximum(values, 0) + strength)

        def iterate(_: Array, loop: tuple[Array, Array]) -> tuple[Array, Array]:
            sparse, dual = loop
            smooth = 1 + contract(vectors, pull * contract(sparse - dual - 1, vectors))
            sparse = l1.prox(smooth + dual, 1.0)
            return sparse, dual + smooth - sparse

        shares, _ = jax.lax.fori_loop(0, 200, iterate, (jnp.ones_like(constants), jnp.zeros_like(constants)))
        return jnp.where(free, constants * shares, constants)

    return jax.vmap(solution)(jnp.asarray(_STRENGTHS, constants.dtype))
