"""The policy over trees, and the cache of their scores."""

import collections
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from regrew.core import programs
from regrew.core.types import Array, Key, Method
from regrew.distributions import Categorical
from regrew.fex.fitting import Candidate, Effort, Fitter
from regrew.fex.trees import Choices
from regrew.problems.host import host
from regrew.problems.sampled import Problem
from regrew.training.step import step

_EXPLORATION = 0.1
_FITTED_AT = (1, 3, 9)  # a tree that keeps being drawn earns a new start at these draws
SHORT = Effort(20, 1e-3, range(1))


class Controller:
    """Draws each operator from its own logits, and learns from the scores of the trees that they make.

    Attributes:
        cache: The best fit of each tree so far.
        scored: The number of fits.
    """

    def __init__(self, fit: Fitter, score: Callable[[float], float], method: Callable[[Problem], Method]) -> None:
        self.fit, self.score, self.scored = fit, score, 0
        self.cache: dict[Choices, Candidate] = {}
        self._draws: collections.Counter[Choices] = collections.Counter()
        self._asked: list[Choices] = []
        options = fit.space.options[:, None]
        allowed = np.arange(options.max()) < options

        def policy(logits: Array) -> Categorical:
            mixed = (1 - _EXPLORATION) * jax.nn.softmax(logits, where=allowed) + _EXPLORATION / options
            return Categorical(jnp.log(mixed), allowed, event_dims=1)

        def sample(logits: Array, key: Key) -> Array:
            return policy(logits).sample(key)

        self.method = method(Problem(sample, lambda logits, x: policy(logits).log_prob(x), score=host(self._scores)))
        logits = jnp.zeros(allowed.shape)
        self._uniform = self._position = logits, programs.call(self.method.init, logits)
        self._step = None

    def round(self, key: Key) -> bool:
        """Takes one step, and says whether anything is left to try.

        A callback must not wait for another compiled program. So the step first runs only to learn which trees
        it draws, and runs again once they are in the cache.
        """
        self._step = self._step or programs.compiled(functools.partial(step, self.method), *self._position, key)
        drawn = fitted = 0
        while True:
            self._asked.clear()
            logits, state, _ = jax.block_until_ready(self._step(*self._position, key))
            asked = self._asked if not drawn else [tree for tree in self._asked if tree not in self.cache]
            if not asked:
                break
            drawn, fitted = drawn + len(asked), fitted + self._fit(asked)
        stale, was_uniform = 8 * fitted < drawn, self._position is self._uniform
        self._position = self._uniform if stale else (logits, state)  # one that finds nothing new starts afresh
        return not (stale and was_uniform)

    def _fit(self, trees: list[Choices]) -> int:
        due = []
        for tree in trees:
            self._draws[tree] += 1
            due += [tree] * (self._draws[tree] in _FITTED_AT)
        for tree, candidate in zip(due, self.fit([self.fit.start(tree) for tree in due], SHORT), strict=True):
            if tree not in self.cache or candidate.loss < self.cache[tree].loss:
                self.cache[tree] = candidate._replace(curvature=None)
        self.scored += len(due)
        return len(due)

    def _scores(self, batch: Any) -> list[float]:
        trees = [self.fit.space.canonical(tree) for tree in batch.tolist()]
        self._asked += trees
        return [self.score(self.cache[tree].loss) if tree in self.cache else 0.0 for tree in trees]
