"""Trees as arrays, so that one compiled program can evaluate any tree up to some size.

A space has slots for leaves, and then slots for the other nodes. Each of the latter reads earlier slots, and the last
is the root.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from regrew.core.devices import contract
from regrew.core.types import Array
from regrew.fex import trees
from regrew.fex.operators import POWER, Primitive
from regrew.fex.trees import Node

_MOST_UNROLLED = 2  # branches. With more, XLA would compute each anew for every later one that may read it


class Wiring(NamedTuple):
    """A tree without its constants."""

    unary: Any  # (slots,) each slot's operator of one argument, which may be the identity
    binary: Any  # (branches,) its operator of two, or −1
    operands: Any  # (branches, 2) the slots that it reads
    columns: Any  # (width,) the coordinates that it uses
    units: Any  # (leaves, width)


@dataclasses.dataclass(frozen=True)
class Space:
    """All the trees with at most 2ⁿ⁻¹ leaves, for a depth of n, and with 2ⁿ − 2 other nodes.

    A tree uses at most `width` of the coordinates, and the time of a fit follows that number.
    """

    depth: int
    dimension: int
    width: int
    unary: tuple[Primitive, ...]
    binary: tuple[Primitive, ...]

    @property
    def leaves(self) -> int:
        return 2 ** (self.depth - 1)

    @property
    def branches(self) -> int:
        return 2**self.depth - 2

    @property
    def size(self) -> int:
        """The number of constants. The last is 0, and stands for the weights of the coordinates that are not used."""
        return self.leaves * (self.width + 2) + 2 * self.branches + 1

    @functools.cached_property
    def indices(self) -> dict[str, int]:
        return {one.name: index for group in (self.unary, self.binary) for index, one in enumerate(group)}

    def holds(self, tree: Node) -> bool:
        nodes = trees.nodes(tree)
        leaves = sum(not node.children for node in nodes)
        fits = leaves <= self.leaves and len(nodes) - leaves <= self.branches
        fits = fits and (self.width == self.dimension or len(trees.coordinates(tree)) <= self.width)
        return fits and all(node.operator.name in self.indices for node in nodes)

    def split(self, constants: Any) -> tuple[Any, Any]:
        """Returns a row of scale, shift and weights for each leaf, and one of scale and shift for each other slot."""
        border = self.leaves * (self.width + 2)
        return constants[:border].reshape(self.leaves, -1), constants[border:-1].reshape(self.branches, 2)

    def packed(self, tree: Node) -> tuple[Wiring, np.ndarray, np.ndarray]:
        """Returns a tree's wiring, the constants of all slots, and where among them those of `trees.constants` are."""
        unary, binary = np.zeros(self.leaves + self.branches, np.int32), np.full(self.branches, -1, np.int32)
        operands, units = np.zeros((self.branches, 2), np.int32), np.ones((self.leaves, self.width))
        columns = np.arange(self.width, dtype=np.int32)
        if self.width < self.dimension:
            columns[:] = np.argsort(~np.isin(np.arange(self.dimension), list(trees.coordinates(tree))))[: self.width]
        narrow, branch_rows = self.split(np.arange(self.size))
        leaf_rows = np.full((self.leaves, self.dimension + 2), self.size - 1)
        leaf_rows[:, :2], leaf_rows[:, 2 + columns] = narrow[:, :2], narrow[:, 2:]
        rows = [*leaf_rows, *branch_rows]
        leaf_slots, branch_slots = iter(range(self.leaves)), iter(range(self.leaves, len(unary)))
        slots: dict[trees.Path, int] = {}
        for path, node in trees.walk(tree):
            slot = slots[path] = next(branch_slots if node.children else leaf_slots)
            if len(node.children) == 2:
                binary[slot - self.leaves] = self.indices[node.operator.name]
            else:
                unary[slot] = self.indices[node.operator.name]
            if node.children:
                operands[slot - self.leaves] = slots[(*path, 0)], slots[(*path, len(node.children) - 1)]
            else:
                units[slot] = np.take(node.units, columns)
        places, constants = np.concatenate([rows[slot] for slot in slots.values()]), np.zeros(self.size)
        constants[places] = trees.constants(tree)
        for slot in branch_slots:  # those left over hand the root on
            operands[slot - self.leaves], constants[rows[slot][0]] = slots[()], 1
        return Wiring(unary, binary, operands, columns, units), constants, places


@dataclasses.dataclass(frozen=True, eq=False)
class Formula:
    """A packed tree: the function u of one point that a loss is given."""

    space: Space
    wiring: Wiring
    constants: Any

    def __call__(self, x: Any) -> Array:
        return self._above(self._sums(self._features(x, 0)))

    def laplacian(self, x: Any, among: np.ndarray) -> Array:
        """Returns Σ ∂²u/∂xᵢ² over the coordinates that `among` marks, in time linear in the dimension.

        With u = F(s₁(x), s₂(x), ...) for the leaves' sums s, it is Σ Fₖ Δsₖ + Σ Fₖₗ ∇sₖ·∇sₗ, and each s is a sum of
        functions of one coordinate each.
        """
        values, slopes, bends = (self._features(x, order) for order in range(3))
        weights, sums = self._weights * among, self._sums(values)
        total = 0
        first, along = jax.linearize(jax.grad(self._above), sums)
        for k in range(len(sums)):
            total += first[k] * contract(bends[k], weights[k])
            second = along([jnp.full_like(one, place == k) for place, one in enumerate(sums)])
            for j in range(k + 1):
                total += (1 if j == k else 2) * second[j] * contract(slopes[j] * slopes[k], weights[j] * weights[k])
        return jnp.asarray(total)

    @property
    def _weights(self) -> Array:
        return self.space.split(self.constants)[0][:, 2:]

    def _features(self, x: Any, order: int) -> list[Array]:
        """Returns, for each leaf, a derivative of its operator at each coordinate."""
        x = one_point(x, self.space.dimension)
        x = x[self.wiring.columns] if self.space.width < self.space.dimension else x
        x, features = x.astype(jnp.result_type(x, self.constants)), []
        for leaf, (weights, units) in enumerate(zip(self._weights, self.wiring.units, strict=True)):
            inside = jnp.where(weights != 0, x / units, 0.5)  # one that is not used may be outside the domain
            features.append(_unary(self.space.unary, order, self.wiring.unary[leaf], inside) / units**order)
        return features

    def _sums(self, features: list[Array]) -> list[Array]:
        return [contract(values, weights) for values, weights in zip(features, self._weights, strict=True)]

    def _above(self, sums: list[Array]) -> Array:
        space, wiring, (leaves, branches) = self.space, self.wiring, self.space.split(self.constants)
        slots = []
        for leaf, inner in enumerate(sums):
            if POWER.name in space.indices:
                is_power = wiring.unary[leaf] == space.indices[POWER.name]
                inner = jnp.where(is_power, jnp.exp(jnp.where(is_power, inner, 0)), inner)
            slots.append(leaves[leaf, 0] * inner + leaves[leaf, 1])

        def value(read: Callable[[Array], Array], branch: Any) -> Array:
            joined = _binary(space.binary, wiring.binary[branch], *map(read, wiring.operands[branch]))
            inner = _unary(space.unary, 0, wiring.unary[space.leaves + branch], joined)
            return branches[branch, 0] * inner + branches[branch, 1]

        if space.branches <= _MOST_UNROLLED:
            for branch in range(space.branches):
                slots.append(value(lambda slot: jax.lax.select_n(slot, *slots), branch))
            return slots[-1]

        def fill(branch: Array, slots: Array) -> Array:
            return jax.lax.dynamic_update_index_in_dim(
                slots, value(slots.__getitem__, branch), space.leaves + branch, 0
            )

        return jax.lax.fori_loop(0, space.branches, fill, jnp.pad(jnp.stack(slots), (0, space.branches)))[-1]


def one_point(x: Any, dimension: int) -> Array:
    """Checks what a loss gives to u."""
    x = jnp.asarray(x)
    if x.shape != (dimension,):
        raise ValueError(f"u takes one point of shape ({dimension},); got shape {x.shape}. Use jax.vmap(u)")
    return x


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _unary(operators: tuple[Primitive, ...], order: int, index: Array, y: Array) -> Array:
    """Returns a derivative of the chosen operator at y.

    Differentiating it only raises `order`, so no tangent passes through the choice. That keeps the program
    small, and keeps out the infinities of the operators that were not chosen.
    """
    return _chosen(operators, order, index, y)


@_unary.defjvp
def _(operators: tuple[Primitive, ...], order: int, primals: Any, tangents: Any) -> tuple[Array, Array]:
    return _unary(operators, order, *primals), _unary(operators, order + 1, *primals) * tangents[1]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _chosen(operators: tuple[Primitive, ...], order: int, index: Array, y: Array) -> Array:
    def differentiated(function: Callable[[Array], Array], order: int, y: Array) -> Array:
        if order == 0:
            return function(y).astype(y.dtype)
        return jax.jvp(functools.partial(differentiated, function, order - 1), (y,), (jnp.ones_like(y),))[1]

    return jax.lax.switch(index, [functools.partial(differentiated, op.function, order) for op in operators], y)


def _binary(operators: tuple[Primitive, ...], index: Array, a: Array, b: Array) -> Array:
    """Returns the chosen operator's value, or `a`. The others are given ones, so that their gradients stay finite."""
    value = a
    for place, operator in enumerate(operators):
        chosen = index == place
        value = jnp.where(chosen, operator.function(jnp.where(chosen, a, 1), jnp.where(chosen, b, 1)), value)
    return value
