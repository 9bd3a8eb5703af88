"""From a good fit to a short formula: a constant that the data cannot tell from a simple number becomes it."""

import dataclasses
from collections.abc import Callable, Iterator
from fractions import Fraction

import numpy as np

from regrew.fex import numbers, trees
from regrew.fex.fitting import Candidate, Effort, Fitter
from regrew.fex.normal_form import in_normal_form
from regrew.fex.operators import INVERSE
from regrew.fex.standards import Standard, description
from regrew.fex.trees import Constant, Node

_COUPLING = 30
_TURNED = {"sin": ("cos", -np.pi / 2), "cos": ("sin", np.pi / 2)}
Proposal = Callable[[float, float], Constant | None]  # from a constant's value and standard error


@dataclasses.dataclass(frozen=True)
class Refiner:
    fit: Fitter
    standard: Standard
    points: np.ndarray

    def __call__(self, candidate: Candidate) -> Candidate:
        """Returns the formula fitted at length and made short."""
        freed = trees.mapped(_with_free_exponents, candidate.tree)
        candidate = self._shortened(self._refitted(freed, 100))
        for path, node in trees.walk(candidate.tree):
            if node.operator.name in _TURNED and node.children and trees.is_free(node.children[0].shift):
                turned = self._turned(candidate, path, node)
                if turned.loss < np.inf and description(turned.tree) < description(candidate.tree):
                    return turned
        return candidate

    def _turned(self, candidate: Candidate, path: trees.Path, node: Node) -> Candidate:
        """Writes a sine as a cosine, or the reverse, whose phase may be the simple number."""
        (name, turn), (child,), space = _TURNED[node.operator.name], node.children, self.fit.space
        if name not in space.indices:
            return candidate
        node = node._replace(
            operator=space.unary[space.indices[name]], children=(child._replace(shift=child.shift + turn),)
        )
        return self._shortened(self._refitted(trees.with_subtree(candidate.tree, path, node), 5))

    def _shortened(self, candidate: Candidate) -> Candidate:
        candidate = self._tidied(candidate)
        while candidate.loss < np.inf:
            before = description(candidate.tree)
            candidate = self._fixed(candidate, _zero)
            candidate = self._fixed(candidate, numbers.simple_exponent, _exponents)
            candidate = self._fixed(candidate, numbers.simple, _in_natural_units)
            if description(candidate.tree) >= before:
                break
        return candidate

    def rounded(self, candidate: Candidate) -> Candidate:
        """Returns the formula fitted to all the data, without the digits that mean nothing."""
        if self.fit.loss.whole != self.fit.loss.fitted:
            return self.fit([candidate.tree], Effort(10, 1e-7, self.fit.loss.whole))[0]
        candidate = self._fixed(candidate, numbers.decimal, _exponents)
        return self._fixed(candidate, numbers.decimal, _in_natural_units)

    def thinned(self, candidate: Candidate) -> Iterator[Candidate]:
        """Yields ever shorter formulas, each without the variable that the one before needed least."""
        while len(places := np.flatnonzero(_weights(candidate.tree)).tolist()) > 1:
            values = trees.constants(candidate.tree)
            loose = [float(value) if value and place in places else value for place, value in enumerate(values)]
            tree = trees.with_constants(candidate.tree, loose)
            candidate = self._refitted(tree if tree.is_power else tree._replace(shift=float(tree.shift)), 0)
            losses = np.array(loose, float) ** 2 / np.diag(self._covariance(candidate)).clip(1e-300)
            candidate = self._tidied(self._tried(candidate, {min(places, key=lambda place: losses[place]): 0}))
            if not candidate.loss < np.inf or np.count_nonzero(_weights(candidate.tree)) >= len(places):
                return
            yield candidate

    def _fixed(
        self, candidate: Candidate, proposal: Proposal, among: Callable[[Node], np.ndarray] | None = None
    ) -> Candidate:
        """Fixes free constants at what is proposed, the surest first, wherever a refit then loses next to nothing."""
        waiting = np.array([trees.is_free(value) for value in trees.constants(candidate.tree)])
        waiting &= True if among is None else among(candidate.tree)
        start, together = candidate, True
        while waiting.any() and candidate.loss < np.inf:
            values, price = np.array(trees.constants(candidate.tree), float), self.standard.price(candidate)
            variances = np.diag(self._covariance(candidate)).clip(1e-300)
            errors = np.sqrt(variances * self.standard.noise(candidate))
            targets = {place: proposal(values[place], errors[place]) for place in np.flatnonzero(waiting).tolist()}
            moves = {place: (float(to) - values[place]) ** 2 for place, to in targets.items() if to is not None}
            likely = [place for place in moves if moves[place] / variances[place] <= 3 * price]
            if not likely:
                break
            # What a move costs if nothing else follows it, unless the others can make up for most of that.
            alone = {p: moves[p] * max(candidate.curvature[p, p] / _COUPLING, 1 / variances[p]) for p in likely}
            free = [place for place in likely if alone[place] <= price / 4]
            chosen = free if together and len(free) > 1 else [min(likely, key=lambda p: moves[p] / variances[p])]
            trial = self._tried(candidate, {place: targets[place] for place in chosen})
            slack = sum(moves[place] / variances[place] for place in chosen) * (len(chosen) > 1)
            bound = candidate.loss + price + slack - self.standard.rounding(candidate) / 4
            accepted = trial.loss <= max(bound, self.standard.rounding(candidate) / 2)
            if accepted or len(chosen) == 1:
                candidate, waiting[chosen] = trial if accepted else candidate, False
            else:
                together = False
        return start if candidate is start else self._tidied(candidate)

    def _tried(self, candidate: Candidate, targets: dict[int, Constant]) -> Candidate:
        """Refits with these constants fixed, from where the loss's quadratic model says that the others should go."""
        old = trees.constants(candidate.tree)
        starts = [[targets.get(place, value) for place, value in enumerate(old)]]
        if len(targets) == 1:
            ((place, target),), covariance = targets.items(), self._covariance(candidate)
            if covariance[place, place] > 0:
                moves = (covariance[place] / covariance[place, place] * (float(target) - old[place])).tolist()
                starts.append([v + move if trees.is_free(v) else v for v, move in zip(starts[0], moves, strict=True)])
        measured = self.fit([trees.with_constants(candidate.tree, start) for start in starts], Effort(0, 0, range(1)))
        return self._refitted(min(measured, key=lambda one: one.loss).tree, 15)

    def _covariance(self, candidate: Candidate) -> np.ndarray:
        """Returns the inverse curvature in the free constants. It is huge for one that the loss does not feel."""
        free = np.array([trees.is_free(value) for value in trees.constants(candidate.tree)])
        diagonal = np.diag(candidate.curvature)
        unit = np.where(free, np.where(diagonal > 0, diagonal, 1e-200) ** -0.5, 0)
        values, vectors = np.linalg.eigh(np.nan_to_num(candidate.curvature * unit * unit[:, None]))
        vectors *= unit[:, None]
        return vectors / np.maximum(values, 10 * np.finfo(self.fit.dtype).eps) @ vectors.T

    def _tidied(self, candidate: Candidate) -> Candidate:
        if not candidate.loss < np.inf:
            return candidate
        with np.errstate(all="ignore"):
            tree = in_normal_form(candidate.tree, self.points, INVERSE.name in self.fit.space.indices)
        return self._refitted(tree, 5)

    def _refitted(self, tree: Node, iterations: int) -> Candidate:
        (candidate,) = self.fit([tree], Effort(iterations, 1e-5, self.fit.loss.fitted))
        return candidate._replace(tails=self.fit.loss.tails(candidate.tree))


def _with_free_exponents(node: Node) -> Node:
    """An edit may have rounded them on trial."""
    return node._replace(weights=tuple(float(w) if isinstance(w, Fraction) else w for w in node.weights))


def _zero(value: float, error: float) -> Constant:
    return 0


def _marked(tree: Node, marks: Callable[[Node], tuple[bool, bool, list[bool]]]) -> np.ndarray:
    """Returns a mask over `trees.constants`, from one for each node's scale, shift and weights."""
    return np.array([mark for scale, shift, rest in map(marks, trees.nodes(tree)) for mark in (scale, shift, *rest)])


def _weights(tree: Node) -> np.ndarray:
    return _marked(tree, lambda node: (False, False, [bool(weight) for weight in node.weights]))


def _exponents(tree: Node) -> np.ndarray:
    return _marked(tree, lambda node: (False, False, [node.is_power] * len(node.weights)))


def _in_natural_units(tree: Node) -> np.ndarray:
    """Until all exponents are fixed, the other constants depend on the units that the fit happens to use."""
    settled = all(set(np.abs(node.units)) <= {1} for node in trees.nodes(tree))
    return np.full(len(trees.constants(tree)), settled)
