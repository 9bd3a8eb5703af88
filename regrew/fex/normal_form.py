"""One way to write each function. Many constants of a tree can do each other's work: 2·(3x) is 6x."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from regrew.fex import trees
from regrew.fex.operators import IDENTITY, INVERSE, PRODUCT, QUOTIENT, SUM
from regrew.fex.trees import Constant, Node


class _Term(NamedTuple):
    size: float  # of its typical values
    coefficient: Constant


def in_normal_form(tree: Node, points: np.ndarray, invertible: bool) -> Node:
    """Returns the same function, with constants moved outward so that those left behind are exactly 0 or ±1.

    Args:
        tree: Any tree.
        points: Typical points, which say which term of a sum leads.
        invertible: Whether the operator "inverse" may be used.
    """

    def factor(node: Node) -> Constant:
        return abs(max(_terms(node, points), key=lambda term: term.size).coefficient)

    def tidied(node: Node) -> Node:
        if node.is_power and not any(map(trees.is_free, node.weights)):
            node = trees.in_units(node, np.ones(len(node.units)).tolist())
        return _gathered(_folded(node, points, invertible), factor)

    return trees.mapped(tidied, tree)


def balanced(tree: Node, points: np.ndarray) -> Node:
    """Returns the same function, with values near 1 below its root, so that none leaves the range of float32."""
    units = [float(size) or 1.0 for size in np.abs(points).mean(0)]
    return trees.mapped(
        lambda node: _gathered(trees.in_units(node, units), lambda child: _size(trees.values(child, points))), tree
    )


def _folded(node: Node, points: np.ndarray, invertible: bool) -> Node:
    """Removes what is constant."""
    fixed = [child.is_constant for child in node.children]
    if (node.is_constant and not node.is_power) or node.scale == 0:
        return trees.constant(node.shift, points.shape[1])
    if node.is_constant or (fixed and all(fixed)):
        return trees.constant(float(trees.values(node, points[:1])[0]), points.shape[1])
    if not any(fixed):
        return node
    number, other = node.children[fixed.index(True)].shift, node.children[fixed.index(False)]
    if node.operator.name == SUM.name:
        other = _plus(other, number)
    elif node.operator.name == PRODUCT.name:
        other = times(other, number)
    elif node.operator.name == QUOTIENT.name and fixed[1] and number:
        other = _over(other, number)
    elif node.operator.name == QUOTIENT.name and fixed[0] and invertible:
        other = Node(INVERSE, (other,), number)
    else:
        return node
    return _folded(_plus(times(other, node.scale), node.shift), points, invertible)


def _gathered(node: Node, factor: Callable[[Node], Constant]) -> Node:
    """Takes a factor or a shift out of each child, where the node's operator lets one through."""
    name, children = node.operator.name, node.children
    if distributes(node):
        shift = sum(child.shift for child in children)
        inner = node._replace(scale=1, shift=shift, children=tuple(child._replace(shift=0) for child in children))
        return _plus(times(inner, node.scale), node.shift)
    if not children:
        return node
    if name == IDENTITY.name:
        return _plus(times(children[0], node.scale), node.shift)
    if name in (PRODUCT.name, QUOTIENT.name) or node.operator.degree:
        factors = [factor(child) or 1 for child in children]
        if len(children) == 2:
            gain = factors[0] * factors[1] if name == PRODUCT.name else _ratio(*factors)
        else:
            gain = factors[0] if factors[0] == 1 else float(np.float64(factors[0]) ** float(node.operator.degree or 0))
        return node._replace(
            scale=_product(node.scale, gain), children=tuple(map(_over, children, factors, strict=True))
        )
    shift = children[0].shift
    if name == "exp" and trees.is_free(shift) and abs(shift) < 50:
        return node._replace(scale=float(node.scale * math.exp(shift)), children=(children[0]._replace(shift=0),))
    if name in ("sin", "cos") and trees.is_free(shift) and math.isfinite(shift):
        turns = round(shift / math.pi)
        inner = children[0]._replace(shift=shift - turns * math.pi)
        return node._replace(scale=-node.scale if turns % 2 else node.scale, children=(inner,))
    if name == "log" and (own := factor(children[0])) not in (0, 1):
        return _plus(node._replace(children=(_over(children[0], own),)), float(node.scale * math.log(own)))
    return node


def distributes(node: Node) -> bool:
    """Says whether a node is a sum, whose terms can take its scale."""
    return node.operator.name == SUM.name or not (node.children or node.is_power)


def _terms(node: Node, points: np.ndarray) -> Iterator[_Term]:
    """Yields the terms of a node that `_gathered` has seen."""
    yield _Term(abs(float(node.shift)), node.shift)
    if not distributes(node):
        yield _Term(_size(trees.values(node._replace(shift=0), points)), node.scale)
        return
    for child in node.children:
        yield from _terms(child, points)
    for weight, column in zip(node.weights, points.T, strict=False):
        if weight:
            with np.errstate(all="ignore"):
                yield _Term(abs(float(weight)) * _size(np.asarray(node.operator.function(column))), weight)


def _size(values: np.ndarray) -> float:
    return float(np.abs(values[np.isfinite(values)]).sum() / len(values))


def _scaled(node: Node, change: Callable[[Constant], Constant]) -> Node:
    if not distributes(node):
        return node._replace(scale=change(node.scale), shift=change(node.shift))
    children = tuple(_scaled(child, change) for child in node.children)
    return node._replace(children=children, shift=change(node.shift), weights=tuple(map(change, node.weights)))


def times(node: Node, factor: Constant) -> Node:
    """A sum passes the factor to its terms. As a constant of its own, it would bend the valley that a fit follows."""
    return _scaled(node, lambda value: _product(value, factor))


def _over(node: Node, divisor: Constant) -> Node:
    return _scaled(node, lambda value: _ratio(value, divisor))


def _plus(node: Node, shift: Constant) -> Node:
    free = trees.is_free(shift) or trees.is_free(node.shift)
    return node._replace(shift=float(node.shift) + float(shift) if free else node.shift + shift)


def _product(first: Constant, second: Constant) -> Constant:
    """It is fixed if both are, or if either is a fixed zero."""
    if any(value == 0 and not trees.is_free(value) for value in (first, second)):
        return 0
    return float(first) * float(second) if trees.is_free(first) or trees.is_free(second) else first * second


def _ratio(first: Constant, second: Constant) -> Constant:
    if first == 0 or abs(first) == abs(second):
        return int(np.sign(float(first)) * np.sign(float(second)))
    return _product(first, second if abs(second) == 1 else 1 / second)
