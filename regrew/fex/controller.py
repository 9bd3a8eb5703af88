"""The policy that chooses which tree to edit, and how."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from regrew.core import programs
from regrew.core.types import Array, Key, Method
from regrew.distributions import Categorical
from regrew.fex import pool
from regrew.fex.edits import Edit, Editor, Kind
from regrew.fex.operators import IDENTITY, POWER, Primitive
from regrew.fex.spaces import Space
from regrew.problems.host import host
from regrew.problems.sampled import Problem
from regrew.training.step import step

_EXPLORATION = 0.5  # the share of each choice that follows the first odds, whatever has been learned
_PLACES = 12  # in a tree, counted round and round
_KINDS = dict(zip(Kind, (6, 3, 3, 3, 1, 2, 3, 1, 1), strict=True))  # their odds
_LENGTHS = 0.2, 1, 2, 2, 2, 1.5, 1, 0.7, 0.5  # odds of a parent, from the shortest kind on
_PLAIN = {IDENTITY.name: 0.4, POWER.name: 1.0}
Action = tuple[int, ...]


class Controller:
    """Draws each part of an edit from its own logits, and learns from how the trees that they make score."""

    def __init__(
        self,
        members: pool.Pool,
        editor: Editor,
        unary: Sequence[Primitive],
        binary: Sequence[Primitive],
        method: Callable[[Problem], Method],
    ) -> None:
        self.pool, self.editor, self._make_method = members, editor, method
        outer = [one for one in unary if one is not POWER]
        choices = [  # the options for each field of an edit, and their first odds
            (list(_KINDS), list(_KINDS.values())),
            (range(_PLACES), np.ones(_PLACES)),
            (outer, _odds(outer)),
            (binary, np.ones(len(binary))),
            (editor.starts.leaves, _odds(editor.starts.leaves)),
            *[((False, True), np.ones(2))] * 2,
        ]
        self._options = [options for options, _ in choices]
        odds = [*(row for _, row in choices), _LENGTHS, 1 / np.arange(1, pool.KEPT + 1)]
        width = max(map(len, odds))
        self._first = np.array([np.pad(row / np.sum(row), (0, width - len(row))) for row in odds], np.float32)
        self._rewards: dict[Action, float] = {}
        self._asked: list[Action] = []
        self._step = None

    def round(self, key: Key, space: Space) -> float:
        """Takes one step among the trees of a space, and returns the share of its draws that earned a fit.

        A callback must not wait for another compiled program. So the step first runs only to learn which edits
        it draws, and runs again once they have their rewards.
        """
        self._step = self._step or self._compiled(key)
        self._rewards.clear()
        drawn, before = 0, self.pool.scored
        while True:
            self._asked.clear()
            logits, state, _ = jax.block_until_ready(self._step(*self._position, key))
            asked = [action for action in dict.fromkeys(self._asked) if action not in self._rewards]
            if not asked:
                break
            drawn += len(asked)
            self._try(asked, space)
        self._position = logits, state
        return (self.pool.scored - before) / max(drawn, 1)

    def _compiled(self, key: Key) -> Callable[..., Any]:
        first, allowed = self._first, self._first > 0

        def policy(logits: Array) -> Categorical:
            learned = jax.nn.softmax(logits + np.log(np.where(allowed, first, 1)), where=allowed)
            mixed = (1 - _EXPLORATION) * learned + _EXPLORATION * first
            return Categorical(jnp.log(jnp.where(allowed, mixed, 1)), allowed, event_dims=1)

        def sample(logits: Array, key: Key) -> Array:
            return policy(logits).sample(key)

        problem = Problem(sample, lambda logits, x: policy(logits).log_prob(x), score=host(self._scores))
        method, logits = self._make_method(problem), jnp.zeros(first.shape)
        self._position = logits, programs.call(method.init, logits)
        return programs.compiled(functools.partial(step, method), *self._position, key, cpu=programs.NO_PASSES)

    def _try(self, actions: list[Action], space: Space) -> None:
        """The reward is log(1 + L / loss), for the least loss L of a tree that is no longer; or 0 without a fit."""
        due = {}
        for action in actions:
            *choices, length, rank = action
            edit = Edit(*(options[choice] for options, choice in zip(self._options, choices, strict=True)))  # pyright: ignore
            tree = self.editor(self.pool.parent(length, rank), edit)
            if tree and space.holds(tree) and self.pool.is_due(tree, edit.rounded):
                due[action] = tree
        rewards = np.logaddexp(0, self.pool.offer(list(due.values())))
        self._rewards |= dict.fromkeys(actions, 0.0) | dict(zip(due, rewards, strict=True))

    def _scores(self, batch: Any) -> list[float]:
        actions = list(map(tuple, batch.tolist()))
        self._asked += actions
        return [self._rewards.get(action, 0.0) for action in actions]


def _odds(operators: Sequence[Primitive]) -> np.ndarray:
    """The identity and the power of a leaf share half of the odds, and all the other operators the rest."""
    plain = np.array([_PLAIN.get(one.name, 0) for one in operators])
    return np.where(plain > 0, plain / (plain.sum() or 1), 1 / max((plain == 0).sum(), 1))
