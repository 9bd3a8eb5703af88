"""Expression trees, as the search edits them.

Every node is scale·g + shift. At a leaf g is Σᵢ wᵢ f(xᵢ), or for the operator "power" Πᵢ xᵢ^wᵢ. Elsewhere it is an
operator of one child or of two. A constant that is a Python float is free to be fitted; any other number is fixed.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from regrew.fex.operators import IDENTITY, POWER, Primitive

Constant = Any
Path = tuple[int, ...]  # which child to take, from the root down


class Node(NamedTuple):
    operator: Primitive
    children: tuple[Node, ...] = ()
    scale: Constant = 1
    shift: Constant = 0
    weights: tuple[Constant, ...] = ()  # of a leaf, one for each coordinate
    units: tuple[float, ...] = ()  # by which a leaf first divides the coordinates

    @property
    def is_power(self) -> bool:
        return self.operator.name == POWER.name

    @property
    def is_constant(self) -> bool:
        return self.scale == 0 or not (self.children or any(self.weights))


def constant(value: Constant, dimension: int) -> Node:
    return Node(IDENTITY, (), 1, value, (0,) * dimension, (1.0,) * dimension)


def is_free(value: Constant) -> bool:
    return isinstance(value, float)


def walk(tree: Node, path: Path = ()) -> Iterator[tuple[Path, Node]]:
    """Yields every node, children first."""
    for index, child in enumerate(tree.children):
        yield from walk(child, (*path, index))
    yield path, tree


def nodes(tree: Node) -> list[Node]:
    return [node for _, node in walk(tree)]


def mapped(function: Callable[[Node], Node], tree: Node) -> Node:
    """Changes every node, in the order of `walk`."""
    return function(tree._replace(children=tuple(mapped(function, child) for child in tree.children)))


def with_subtree(tree: Node, path: Path, new: Node) -> Node:
    if not path:
        return new
    children = list(tree.children)
    children[path[0]] = with_subtree(children[path[0]], path[1:], new)
    return tree._replace(children=tuple(children))


def constants(tree: Node) -> list[Constant]:
    return [value for node in nodes(tree) for value in (node.scale, node.shift, *node.weights)]


def with_constants(tree: Node, values: Sequence[Constant]) -> Node:
    """The inverse of `constants`."""
    rest = iter(values)

    def filled(node: Node) -> Node:
        return node._replace(scale=next(rest), shift=next(rest), weights=tuple(next(rest) for _ in node.weights))

    return mapped(filled, tree)


def coordinates(tree: Node) -> set[int]:
    """Returns those that the tree uses."""
    return {index for node in nodes(tree) for index, weight in enumerate(node.weights) if weight}


def shape(tree: Node) -> tuple[Any, ...]:
    """Returns the operators alone. Trees that differ in the order of commuting arguments have one shape."""
    children = [shape(child) for child in tree.children]
    return tree.operator.name, *(sorted(children) if tree.operator.commutative else children)


def symbol_count(tree: Node) -> int:
    """Counts the leaves and the operators of one argument."""
    return 0 if tree.is_constant else sum(len(node.children) < 2 for node in nodes(tree))


def in_units(leaf: Node, units: Sequence[float]) -> Node:
    """Returns the same function with other units, which have the signs of the old ones, where its operator allows."""
    if leaf.children or not (leaf.is_power or leaf.operator.degree):
        return leaf
    ratios, units = np.abs(np.divide(units, leaf.units)), tuple(np.copysign(units, leaf.units).tolist())
    if leaf.is_power:
        with np.errstate(over="ignore"):
            factor = np.exp(np.log(ratios) @ np.array(leaf.weights, float))
        return leaf._replace(scale=leaf.scale if factor == 1 else float(leaf.scale * factor), units=units)
    factors = ratios ** float(leaf.operator.degree or 0)
    weights = tuple(float(w * k) if w and k != 1 else w for w, k in zip(leaf.weights, factors, strict=True))
    return leaf._replace(weights=weights, units=units)


def evaluated(tree: Node, coordinates: Sequence[Any], number: Callable[[Constant], Any], symbolic: bool = False) -> Any:
    """Returns the tree's value, where the coordinates are arrays or symbols and `number` converts each constant."""
    function = tree.operator.symbolic if symbolic else tree.operator.function
    if tree.children:
        inner = function(*(evaluated(child, coordinates, number, symbolic) for child in tree.children))
    else:
        parts = zip(tree.weights, tree.units, coordinates, strict=True)
        used = [(number(w), x if unit == 1 else x / number(unit)) for w, unit, x in parts if w]
        if tree.is_power:
            inner = math.prod(x**w for w, x in used)
        else:
            inner = functools.reduce(operator.add, (w * function(x) for w, x in used), number(0))
    return number(tree.scale) * inner + number(tree.shift)


def values(tree: Node, points: np.ndarray) -> np.ndarray:
    """Returns the tree's value at each point, in NumPy. Outside its domain that is NaN."""
    with np.errstate(all="ignore"):
        return np.asarray(evaluated(tree, np.moveaxis(points, -1, 0), np.float64), float) + np.zeros(points.shape[:-1])  # pyright: ignore
