"""The best trees of each length, from which new ones are made."""

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple

from regrew.fex import trees
from regrew.fex.fitting import SHORT, Candidate, Effort, Fitter
from regrew.fex.standards import Standard, free_constants
from regrew.fex.trees import Node

KEPT = 4  # trees of each length
_FIRST_TRIES = 3  # of a shape. Later it is fitted at its 4th, 9th, 16th ... draw
_SLACK = 0.1  # by which a tree may score less than a shorter one, and still be kept


class Member(NamedTuple):
    candidate: Candidate  # after a long fit
    score: float
    first_score: float  # after a short one


class Pool:
    """Fits trees and keeps the best, one for each shape.

    Attributes:
        members: By length, the best first.
        scored: The number of short fits.
    """

    def __init__(self, fit: Fitter, standard: Standard) -> None:
        self.fit, self.standard, self.scored = fit, standard, 0
        self.members: dict[int, list[Member]] = {}
        self._draws = collections.Counter()

    def is_due(self, tree: Node, rounded: bool) -> bool:
        """Counts a draw of this tree's shape, with or without rounded exponents, and says whether that earns a fit."""
        self._draws[shape := (trees.shape(tree), rounded)] += 1
        return (draws := self._draws[shape]) <= _FIRST_TRIES or math.isqrt(draws) ** 2 == draws

    def offer(self, starts: Sequence[Node]) -> list[float]:
        """Fits trees, and returns how far each scores above the best that is no longer. The good ones are kept."""
        self.scored += len(starts)
        fitted = self.fit(starts, SHORT)
        scores = [self._score(candidate, len(self.fit.loss.fitted)) for candidate in fitted]
        gains = [score - self._best(trees.symbol_count(c.tree)) for c, score in zip(fitted, scores, strict=True)]
        hopeful = [(c.tree, score) for c, score in zip(fitted, scores, strict=True) if self._is_hopeful(c.tree, score)]
        further = self.fit([tree for tree, _ in hopeful], Effort(40, 1e-3, self.fit.loss.fitted))
        for candidate, (_, first_score) in zip(further, hopeful, strict=True):
            self._keep(Member(candidate, self._score(candidate, 1), first_score))
        return gains

    def add(self, candidate: Candidate) -> None:
        """Keeps a tree that has had its long fit, if it is good."""
        (short,) = self.fit([candidate.tree], Effort(0, 0, SHORT.blocks))
        self._keep(Member(candidate, self._score(candidate, 1), self.standard.score(short.loss)))

    def parent(self, length: int, rank: int) -> Node:
        """Both numbers count among the lengths and the members that there are, round and round."""
        lengths = sorted(self.members)
        members = self.members[lengths[length % len(lengths)]]
        return members[rank % len(members)].candidate.tree

    def leaders(self, count: int) -> list[Member]:
        return [member for length in sorted(self.members) for member in self.members[length][:count]]

    def _score(self, candidate: Candidate, parts: int) -> float:
        """Scores the loss to expect on fresh points, by Akaike's final prediction error, after a fit to one part."""
        share = free_constants(candidate.tree) * parts / (self.standard.observations + 1)
        growth = 2 * share / (1 - share) if share < 0.9 else 1 / self.standard.precision**2
        return self.standard.score(candidate.loss + growth * abs(candidate.loss))

    def _best(self, longest: int) -> float:
        return max((own[0].first_score for length, own in self.members.items() if length <= longest), default=0)

    def _is_hopeful(self, tree: Node, score: float) -> bool:
        length, shape = trees.symbol_count(tree), trees.shape(tree)
        members = self.members.get(length, [])
        rivals = [member for member in members if trees.shape(member.candidate.tree) == shape] or members[KEPT - 1 :]
        bar = max(self._best(length - 1) - _SLACK, *(rival.first_score + 0.01 for rival in rivals), 0)
        return score > bar

    def _keep(self, new: Member) -> None:
        if new.candidate.loss < math.inf:
            length, best = trees.symbol_count(new.candidate.tree), {}
            for member in sorted([new, *self.members.get(length, [])], key=lambda member: -member.score):
                best.setdefault(trees.shape(member.candidate.tree), member)
            self.members[length] = list(best.values())[:KEPT]
