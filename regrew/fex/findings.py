"""The refined formulas of a search, and the result that they make."""

import dataclasses
import math
from typing import Any

from regrew.fex import results, trees
from regrew.fex.fitting import Candidate, Effort
from regrew.fex.pool import Pool
from regrew.fex.refinement import Refiner
from regrew.fex.results import Result
from regrew.fex.standards import description

_RUNNERS_UP = 5
_HEAVY = 3
_CLOSE = 0.2  # in score, within which a tree that is not the best of its length may still be the result


class Findings:
    """Refines a pool's leaders.

    Attributes:
        found: The refined formulas, the cheapest first.
    """

    def __init__(self, pool: Pool, refine: Refiner, symbols: tuple[Any, ...]) -> None:
        self.pool, self.refine, self.symbols, self.standard = pool, refine, symbols, pool.standard
        self.found: list[Candidate] = []
        self.exact = False
        self._seen: dict[int, Candidate] = {}  # by id, which stays unique while they are kept

    def update(self, *, thorough: bool) -> None:
        """Refines the best tree, or also the best of each length and any that come close."""
        leaders = self.pool.leaders(3 if thorough else 1)
        bar = max((member.score for member in leaders), default=0) - _CLOSE * thorough
        firsts = {id(member) for member in self.pool.leaders(1)} if thorough else ()
        for member in leaders:
            if (member.score >= bar or id(member) in firsts) and id(member.candidate) not in self._seen:
                self._seen[id(member.candidate)] = member.candidate
                self.add(self.refine(member.candidate))

    def add(self, candidate: Candidate) -> None:
        if candidate.loss < math.inf:
            self._seen[id(candidate)] = candidate
            self.found = self._ranked([*self.found, candidate])
            self.pool.add(candidate)
            self.exact = self._is_exact(self.found[0], self._fresh_loss(self.found[0]))

    def coordinates(self) -> set[int]:
        """Returns those that the best few formulas use."""
        return set().union(*(trees.coordinates(candidate.tree) for candidate in self.found[:2]))

    def has_gained_on(self, earlier: list[Candidate]) -> bool:
        """Says whether the chosen formula is cheaper than the first of these, by more than a refit gains."""
        if not (earlier and self.found):
            return False
        old, new = earlier[0], self.found[0]
        shortened = description(old.tree) - description(new.tree)
        return old.loss - new.loss + self.standard.price(new) * shortened > self.standard.noise(new)

    @property
    def is_unrivalled(self) -> bool:
        """Whether longer trees do no better than the chosen formula, so that its error looks like noise."""
        best = max(member.score for member in self.pool.leaders(1))
        return bool(self.found) and best - self.standard.score(self.found[0].loss) < _CLOSE

    def result(self) -> Result:
        best = [self._result(candidate) for candidate in self._distinct(self.found, _RUNNERS_UP + 1)]
        if not (best := [result for result in best if result.loss < math.inf]):
            raise ValueError("the loss or its derivatives were NaN or infinite for every formula tried")
        simplest = min(self.found, key=lambda one: (one.tree.is_constant, len(one.tree.children), one.loss))
        thinned = [one for start in self._distinct([self.found[0], simplest], 2) for one in self.refine.thinned(start)]
        steps = _front([*self.found, *thinned], lambda one: (_parts(one.tree), one.loss))
        others = [self._result(one) for one in steps if one is not self.found[0]]
        front = _front([best[0], *others], lambda one: (one.size, 0 if one.exact else one.loss))
        return dataclasses.replace(best[0], runners_up=tuple(best[1:]), front=tuple(front))

    def _ranked(self, candidates: list[Candidate]) -> list[Candidate]:
        """Goes from short to long. The longer of two must gain enough even by the errors' tails of the shorter.

        Where those are heavy a few rows make most of the loss, so it must also do better on the held-out ones.
        """
        best, *longer = sorted(candidates, key=lambda one: description(one.tree))
        for one in longer:
            price = self.standard.price(one._replace(tails=max(one.tails, best.tails)))
            price /= max(1 - 2 * description(one.tree) / self.standard.observations, 0.1)  # few rows are easy to fit
            gains = best.loss - one.loss > price * (description(one.tree) - description(best.tree))
            if gains and (best.tails < _HEAVY or self._fresh_loss(one) < self._fresh_loss(best)):
                best = one
        price = self.standard.price(best)
        return sorted(candidates, key=lambda one: (one is not best, one.loss + price * description(one.tree)))

    def _distinct(self, candidates: list[Candidate], most: int) -> list[Candidate]:
        distinct = {}
        for candidate in candidates:
            if len(distinct) < most:
                distinct.setdefault(results.expression(candidate.tree, self.symbols, digits=2), candidate)
        return list(distinct.values())

    def _fresh_loss(self, candidate: Candidate) -> float:
        return self.pool.fit([candidate.tree], Effort(0, 0, self.pool.fit.loss.fresh))[0].loss

    def _is_exact(self, candidate: Candidate, fresh_loss: float) -> bool:
        return max(abs(fresh_loss), abs(candidate.loss)) <= 2 * self.standard.rounding(candidate)

    def _result(self, candidate: Candidate) -> Result:
        candidate, names = self.refine.rounded(candidate), [symbol.name for symbol in self.symbols]
        function = results.Function(candidate.tree, self.refine.points, names, self.pool.fit.loss.columns)
        written, loss = results.expression(candidate.tree, self.symbols), self._fresh_loss(candidate)
        return Result(function, written, self.symbols, loss, self._is_exact(candidate, loss))


def _parts(tree: trees.Node) -> int:
    """Counts operators, variables and numbers, roughly as SymPy will."""
    variables = sum(bool(weight) for node in trees.nodes(tree) for weight in node.weights)
    return len(trees.nodes(tree)) + variables + sum(abs(value) not in (0, 1) for value in trees.constants(tree))


def _front(items: list[Any], size_and_loss: Any) -> list[Any]:
    """Returns the items whose loss no smaller one reaches, the smallest first."""
    front, least = [], math.inf
    for item in sorted(items, key=size_and_loss):
        if (loss := size_and_loss(item)[1]) < least:
            front, least = [*front, item], loss
    return front
