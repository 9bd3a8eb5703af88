"""New trees from old ones."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from regrew.fex import trees
from regrew.fex.operators import IDENTITY, POWER, SINE, Primitive
from regrew.fex.starts import Starts
from regrew.fex.trees import Node
from regrew.fex.waves import Periodogram

# The chances that a tree grows at its root, that a sine starts from the periodogram, and that a leaf is the parent's.
_AT_ROOT, _FROM_A_PEAK, _REUSE = 0.3, 0.6, 0.3
_WAVES = 3  # that are kept for each parent


class Kind(enum.IntEnum):
    """What happens to a subtree S, given a new piece N = outer(leaf)."""

    GROW = 0  # S ∘ N
    WRAP = 1  # outer(S)
    REPLACE = 2  # N
    SWAP = 3  # S with another operator
    CUT = 4  # one of its children
    RESTART = 5  # S with new constants
    NEW = 6  # the whole tree becomes outer(leaf ∘ leaf), or leaf ∘ N
    KEEP = 7  # S, which only serves to round the parent
    WAVE = 8  # the whole tree ∘ a sine


class Edit(NamedTuple):
    kind: Kind
    place: int  # which subtree, counted round and round
    outer: Primitive
    join: Primitive
    leaf: Primitive
    shifted: bool  # whether new factors have a shift of their own
    rounded: bool  # whether the parent's exponents are held at simple values, and its small terms dropped


class Editor:
    """Makes the trees that a search fits."""

    def __init__(self, starts: Starts, unary: Sequence[Primitive]) -> None:
        self.starts, self.random, self._waves, self._periodogram = starts, starts.random, {}, None
        if starts.loss.inputs is not None and SINE in unary:
            self._periodogram = Periodogram(starts.loss.inputs, starts.units if POWER in unary else None)

    def first(self, operator: Primitive, shifted: bool) -> Node:
        """Returns a tree of one leaf."""
        return self.starts.as_root(self.starts.leaf(operator), shifted)

    def __call__(self, parent: Node, edit: Edit) -> Node | None:
        """Returns the edited tree, or None if the edit does not apply."""
        with np.errstate(all="ignore"):
            if edit.kind == Kind.NEW or parent.is_constant:
                tree = self._new(edit)
            else:
                start = self.starts.loosened(parent, edit.shifted)
                places = list(trees.walk(trees.mapped(self.starts.rounded, start) if edit.rounded else start))
                if edit.kind == Kind.CUT:
                    places = [place for place in places if place[1].children] or places
                at_root = edit.kind == Kind.WAVE or (edit.kind == Kind.GROW and self.random.random() < _AT_ROOT)
                path, old = places[-1 if at_root else edit.place % len(places)]
                new = self._changed(old, edit, parent)
                tree = new and trees.with_subtree(places[-1][1], path, new)
        return tree if tree and np.isfinite(np.array(trees.constants(tree), float)).all() else None

    def _changed(self, old: Node, edit: Edit, parent: Node) -> Node | None:
        target, shifted = self.starts.values(old), edit.shifted
        match edit.kind:
            case Kind.GROW:
                return self.starts.joined(old, edit.join, self._piece(edit, parent), shifted)
            case Kind.WAVE if wave := self._wave(parent, shifted):
                return self.starts.joined(old, edit.join, wave, shifted)
            case Kind.WRAP if edit.outer is not IDENTITY:
                new = self.starts.applied(edit.outer, old, target, shifted)
            case Kind.REPLACE:
                new = self._piece(edit, parent)
            case Kind.SWAP if not old.children:
                new = self.starts.leaf(edit.leaf)
            case Kind.SWAP if len(old.children) == 1:
                new = self.starts.applied(edit.outer, old.children[0], target, shifted)
            case Kind.SWAP:
                left, right = old.children[:: self.random.choice([1, -1])]
                new = self.starts.joined(left, edit.join, right, shifted)
            case Kind.CUT if old.children:
                new = old.children[self.random.integers(len(old.children))]
            case Kind.KEEP if edit.rounded:
                return old
            case Kind.RESTART:
                new = trees.mapped(lambda node: self._restarted(node, shifted), old)
            case _:
                return None
        return self.starts.matched(new, target, shifted)

    def _new(self, edit: Edit) -> Node:
        if edit.place % 4 == 0:
            return self.starts.as_root(self._piece(edit, None), edit.shifted)
        other = self.starts.leaf(POWER if POWER in self.starts.leaves and edit.place % 3 else self._any_leaf())
        if edit.place % 4 == 1:
            joined = self.starts.joined(other, edit.join, self.starts.leaf(edit.leaf), edit.shifted, 1)
            return self.starts.as_root(self.starts.applied(edit.outer, joined, None, edit.shifted), edit.shifted)
        return self.starts.as_root(
            self.starts.joined(other, edit.join, self._piece(edit, None), edit.shifted, 1), edit.shifted
        )

    def _any_leaf(self) -> Primitive:
        return self.starts.leaves[self.random.integers(len(self.starts.leaves))]

    def _restarted(self, node: Node, shifted: bool) -> Node:
        if len(node.children) == 2:
            return self.starts.joined(node.children[0], node.operator, node.children[1], shifted, 1)
        if node.children:
            return self.starts.applied(node.operator, node.children[0], None, shifted)
        return self.starts.leaf(node.operator)

    def _wave(self, parent: Node | None, shifted: bool) -> Node | None:
        """Returns a sine at a peak of the periodogram of what the parent leaves unexplained."""
        if self._periodogram is None:
            return None
        if (key := parent and trees.shape(parent)) not in self._waves:
            explained = 0 if parent is None else trees.values(parent, self._periodogram.points)
            self._waves[key] = self._periodogram(np.nan_to_num(self.starts.loss.outputs - explained), _WAVES)  # pyright: ignore
        if not (waves := self._waves[key]):
            return None
        return Node(SINE, (self.starts.loosened(waves[min(self.random.geometric(0.6), len(waves)) - 1], shifted),), 1.0)

    def _piece(self, edit: Edit, parent: Node | None) -> Node:
        oscillates = edit.outer.name in ("sin", "cos") and self.random.random() < _FROM_A_PEAK
        if oscillates and (wave := self._wave(parent, edit.shifted)):
            return wave
        leaf = self.starts.leaf(edit.leaf)
        known = [node for node in trees.nodes(parent) if node.operator is edit.leaf and node.weights] if parent else []
        if known and self.random.random() < _REUSE:
            leaf = self.starts.loosened(known[self.random.integers(len(known))], False)._replace(shift=0)
        return self.starts.applied(edit.outer, leaf, None, edit.shifted)
