"""The constants that a new node starts from: near what its tree had reached, and inside its operator's domain."""

from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from regrew.fex import trees
from regrew.fex.losses import Loss
from regrew.fex.normal_form import distributes, times
from regrew.fex.operators import IDENTITY, POWER, SUM, Primitive
from regrew.fex.trees import Node

_POINTS = 128
_TRIES = 32  # of where an operator's argument lies
_FEW = 10  # columns, up to which a leaf gets them all
_NUDGE, _SMALL = 1e-3, 0.05  # as shares of a node's values


class Starts:
    """Makes nodes, and sets their constants by their values on some typical points.

    Attributes:
        points: Those points.
        units: Each coordinate's signed geometric mean, or 0 if it has both signs, so that no power may use it.
        leaves: The operators that a leaf can have.
        relevant: The coordinates that the best formulas so far use.
        width: The most that a tree may use.
    """

    def __init__(self, loss: Loss, dimension: int, unary: Sequence[Primitive], random: np.random.Generator) -> None:
        self.random, self.loss, self.width = random, loss, dimension
        self.relevant: set[int] = set()
        if (known := loss.inputs) is None:
            positive = any(one.name in ("log", "sqrt", POWER.name) for one in unary)
            known = random.uniform(0.1 if positive else -1, 1, (_POINTS, dimension))
        extremes = known if loss.extremes is None else loss.extremes
        self.points, signs = known[:_POINTS], np.sign(extremes[0]) * (np.sign(extremes) == np.sign(extremes[0])).all(0)
        self.units = signs * np.exp(np.log(np.abs(np.where(signs, self.points, 1))).mean(0))
        self._spreads = {one.name: self._spread(one, extremes) for one in unary}
        self.leaves = [one for one in unary if self._spreads[one.name].any()] or [IDENTITY]
        self._target = None if loss.outputs is None else loss.outputs[:_POINTS]
        self._most_columns = max(len(known) // 2, 3)

    def _spread(self, operator: Primitive, extremes: np.ndarray) -> np.ndarray:
        """Returns how much each coordinate's feature varies, or 0 if it is not finite on all of the data."""
        points = np.concatenate([self.points, extremes])
        with np.errstate(all="ignore"):
            features = np.asarray(operator.function(points / self.units if operator is POWER else points), float)
            bounded = np.abs(features).max(0) < np.finfo(self.loss.dtype).max ** 0.4
            return np.where(bounded & (np.ptp(features, axis=0) > 0), features.std(0), 0)

    def leaf(self, operator: Primitive) -> Node:
        """Returns a leaf that varies by about 1 or less, in half of the cases mostly through a few coordinates."""
        spreads, random = self._spreads[operator.name], self.random
        usable = self._chosen_coordinates(spreads > 0)
        weights = random.normal(size=len(spreads)) * usable
        if random.random() < 0.5:
            weights[random.permutation(np.flatnonzero(usable))[random.integers(1, 4) :]] *= 0.03
        weights *= random.uniform(0.2, 1) / np.linalg.norm(weights) / np.where(usable, spreads, 1)
        units = np.where(self.units, self.units, 1) if operator is POWER else np.ones(len(spreads))
        used = tuple(weight if is_usable else 0 for weight, is_usable in zip(weights.tolist(), usable, strict=True))
        return Node(operator, (), 1.0 if operator is POWER else 1, 0, used, tuple(units.tolist()))

    def _chosen_coordinates(self, usable: np.ndarray) -> np.ndarray:
        """Of many columns, a leaf mostly gets the `relevant` ones and two others. It never gets enough to fit noise."""
        if self._target is None:
            return usable
        order = sorted(self.random.permutation(np.flatnonzero(usable)), key=lambda column: column not in self.relevant)
        focused = len(usable) > _FEW and self.relevant and self.random.random() < 0.85
        most = min(len(self.relevant) + 2 if focused else self.width, self._most_columns)
        return np.isin(np.arange(len(usable)), order[:most])

    def applied(self, operator: Primitive, child: Node, target: np.ndarray | None, shifted: bool) -> Node:
        """Returns the operator of the child, which is moved to where the operator is defined and like any target."""
        if operator is IDENTITY:
            return child
        values = self.values(child)
        middle, reach = (values.max() + values.min()) / 2, np.ptp(values) / 2
        signs, least = self.random.choice([1, -1], _TRIES), -1.5 if target is None else -3
        scales = signs * np.exp(self.random.uniform(least, 1, _TRIES)) / reach
        shifts = 1.5 * self.random.normal(size=_TRIES) - scales * middle
        if not shifted and operator.degree is None:  # the first half leave the origin where it is
            shifts[: _TRIES // 2] = -scales[: _TRIES // 2] * float(child.shift)
        wider = np.append(values, middle + 1.1 * reach * np.array([-1, 1]))
        tried = np.asarray(operator.function(scales[:, None] * wider + shifts[:, None]), float)
        likeness = np.isfinite(tried).all(1) * 1.0
        if target is not None:
            own, wanted = tried[:, :-2], target
            if _needs_shift(target, shifted):
                own, wanted = own - own.mean(1, keepdims=True), target - target.mean()
            unexplained = wanted @ wanted - (own @ wanted) ** 2 / (own**2).sum(1)
            likeness *= np.nan_to_num(1 / (1 + unexplained / (len(target) * target.var())))
        best = np.minimum(likeness, 0.9).argmax()
        return Node(operator, (_moved(child, scales[best], shifts[best]),), 1.0)

    def joined(self, old: Node, join: Primitive, new: Node, shifted: bool, say: float | None = None) -> Node:
        """Returns old ∘ new, in which `new` has about this much say."""
        say = float(np.exp(self.random.uniform(-3, 0))) if say is None else say
        before, values = self.values(old), self.values(new)
        if join.name == SUM.name:
            scale = self.random.choice([say, -say]) * before.std() / values.std()
            return Node(join, (_moved(old, 1, -scale * values.mean()), _moved(new, scale, 0, shifted=False)))
        if shifted:
            scale = self.random.choice([say, -say]) / np.ptp(values)
            return Node(join, (_moved(old, 1, 0), _moved(new, scale, 1 - scale * values.mean())), 1, 0.0)
        new = new._replace(shift=0)
        if new.is_power:
            new = new._replace(weights=tuple(weight and float(weight * say) for weight in new.weights))
        bare = old if self.random.random() < 0.5 else old._replace(shift=0)
        return self.matched(Node(join, (bare, new), 1.0), before, False)

    def as_root(self, tree: Node, shifted: bool) -> Node:
        """Scales a tree to the data's targets, or at random where there are none."""
        if self._target is not None:
            return self.matched(tree, self._target, shifted)
        values = self.values(tree)
        scale = self.random.choice([1, -1]) * np.exp(self.random.uniform(-2, 0.5)) / values.std()
        return _moved(tree, scale, 0.7 * self.random.normal() - scale * values.mean())

    def matched(self, node: Node, target: np.ndarray, shifted: bool) -> Node:
        """Scales a node, and shifts it if it may, so that its values are like the target's."""
        shifted = _needs_shift(target, shifted) or not (node.children or node.is_power)
        values = self.values(node if shifted else (node := node._replace(shift=0)))
        own, wanted = (values - values.mean(), target - target.mean()) if shifted else (values, target)
        likeness = own @ wanted / (size := np.linalg.norm(own))
        scale = np.copysign(max(abs(likeness), 0.3 * np.linalg.norm(wanted)), likeness) / size
        return _moved(node, scale, target.mean() - scale * values.mean() if shifted else 0, shifted)

    def loosened(self, tree: Node, zeros_too: bool) -> Node:
        """Frees the constants that refinement has fixed."""

        def loosened(node: Node) -> Node:
            if node.is_power:
                node = trees.in_units(node, np.where(self.units, self.units, 1).tolist())
            weights = [weight and float(weight) for weight in node.weights]
            if zeros_too and not all(weights):
                spreads = self._spreads[node.operator.name]
                size = 1 if node.is_power else np.abs(weights * spreads).max()
                spreads = spreads * self._chosen_coordinates(spreads > 0)
                weights = [w or (float(_NUDGE * size / s) if s else 0) for w, s in zip(weights, spreads, strict=True)]
            scale = node.scale if distributes(node) else float(node.scale)
            return node._replace(scale=scale, shift=node.shift and float(node.shift), weights=tuple(weights))

        return trees.mapped(loosened, tree)

    def rounded(self, node: Node) -> Node:
        """A wrong tree mimics the right one with odd exponents and small terms. Without them it no longer can."""
        if node.is_power:
            steps = np.array(node.weights, float) * 2
            steps = np.where(np.abs(steps % 2 - 1) < 0.2, steps.round(), 2 * (steps / 2).round())
            if steps.any():
                node = node._replace(weights=tuple(Fraction(int(step), 2) or 0 for step in steps))
        elif node.weights:
            sizes = np.abs(node.weights * self._spreads[node.operator.name])
            kept = sizes >= _SMALL * sizes.max()
            node = node._replace(weights=tuple(w if keep else 0 for w, keep in zip(node.weights, kept, strict=True)))
        small = node.shift and abs(node.shift) < _SMALL * np.abs(self.values(node)).mean()
        return node._replace(shift=0) if small else node

    def values(self, node: Node) -> np.ndarray:
        return trees.values(node, self.points)


def _needs_shift(target: np.ndarray, shifted: bool) -> bool:
    return shifted or target.min() < 0 < target.max()


def _moved(node: Node, scale: Any, shift: Any, shifted: bool = True) -> Node:
    """Returns scale·node + shift. Without `shifted`, a shift of zero stays fixed."""
    total = float(scale * float(node.shift) + shift)
    return times(node, float(scale))._replace(shift=total if shifted else total or 0)
