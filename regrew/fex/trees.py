"""Expression trees as arrays, so that one program can evaluate any of them.

A leaf is Σᵢ wᵢ f(xᵢ) + b, and an inner node is a·f(left ∘ right) + b. Node n has the children 2n + 1 and 2n + 2.
A tree is the indices of each node's f, then of each inner node's ∘. Its constants are each inner node's (a, b),
then each leaf's (w, b).
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from regrew.core.devices import contract
from regrew.core.types import Array
from regrew.fex import operators
from regrew.fex.operators import ZERO, Operator

Choices = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Space:
    """All the trees of one depth."""

    depth: int
    dimension: int
    unary: tuple[Operator, ...]
    binary: tuple[Operator, ...]

    @property
    def inner(self) -> int:
        return 2 ** (self.depth - 1) - 1

    @property
    def nodes(self) -> int:
        return 2**self.depth - 1

    @property
    def size(self) -> int:
        """The number of constants."""
        return 2 * self.inner + (self.inner + 1) * (self.dimension + 1)

    @property
    def options(self) -> np.ndarray:
        """How many operators each place of a tree chooses from."""
        return np.repeat([len(self.unary), len(self.binary)], [self.nodes, self.inner])

    def split(self, constants: Any) -> tuple[Any, Any]:
        """Returns a row for each inner node and a row for each leaf. A row ends with its shift."""
        return constants[: 2 * self.inner].reshape(-1, 2), constants[2 * self.inner :].reshape(self.inner + 1, -1)

    def upward(self, tree: Any, inner: Any, leaves: Sequence[Any], unary: Callable, binary: Callable) -> list[Any]:
        """Returns every node's value from the leaves', given how to apply an operator by its index."""
        values = [None] * self.inner + list(leaves)
        for node in reversed(range(self.inner)):
            joined = binary(tree[self.nodes + node], values[2 * node + 1], values[2 * node + 2])
            values[node] = inner[node][0] * unary(tree[node], joined) + inner[node][1]
        return values

    def canonical(self, tree: Sequence[int]) -> Choices:
        """Returns one tree for all that differ only in the order of commuting arguments, or beneath a zero."""

        def nested(node: int, dead: bool) -> tuple[Any, ...]:
            outer = ZERO if dead else int(tree[node])
            if node >= self.inner:
                return (outer,)
            joint = 0 if outer == ZERO else int(tree[self.nodes + node])
            children = [nested(2 * node + side, outer == ZERO) for side in (1, 2)]
            return outer, joint, *(sorted(children) if self.binary[joint].commutative else children)

        nodes = [nested(0, False)]
        for node in range(self.inner):
            nodes += nodes[node][2:]
        return tuple(node[0] for node in nodes) + tuple(node[1] for node in nodes[: self.inner])

    def neighbours(self, tree: Choices) -> Iterator[tuple[int, Choices]]:
        """Yields the trees that differ in one operator, each with that operator's node."""
        for place, options in enumerate(self.options):
            for other in set(range(options)) - {tree[place]}:
                yield place % self.nodes, (*tree[:place], other, *tree[place + 1 :])

    def beneath(self, node: int) -> np.ndarray:
        """Marks the constants of a node and of its descendants."""
        marked = np.arange(self.nodes) == node
        for child in range(1, self.nodes):
            marked[child] |= marked[(child - 1) // 2]
        return np.repeat(marked, np.where(np.arange(self.nodes) < self.inner, 2, self.dimension + 1))


@dataclasses.dataclass(frozen=True, eq=False)
class Formula:
    """A tree with its constants: the function u of one point that a loss is given."""

    space: Space
    tree: Any
    constants: Any

    def __call__(self, x: Any) -> Array:
        return self._above(self._leaves(self._features(x, 0)))

    def laplacian(self, x: Any, among: np.ndarray) -> Array:
        """Returns Σ ∂²u/∂xᵢ² over the coordinates that `among` marks, in time linear in the dimension.

        With u = F(s₁(x), s₂(x), ...) for the leaves s, it is Σ Fₖ Δsₖ + Σ Fₖₗ ∇sₖ·∇sₗ, and a leaf is a sum of
        functions of one coordinate each.
        """
        values, slopes, bends = (self._features(x, order) for order in range(3))
        weights, leaves = self.space.split(self.constants)[1][:, :-1] * among, self._leaves(values)
        total = 0
        first, along = jax.linearize(jax.grad(self._above), leaves)
        for k in range(len(leaves)):
            total += first[k] * contract(bends[k], weights[k])
            second = along([jnp.full_like(leaf, place == k) for place, leaf in enumerate(leaves)])
            for j in range(k + 1):
                total += (1 if j == k else 2) * second[j] * contract(slopes[j] * slopes[k], weights[j] * weights[k])
        return jnp.asarray(total)

    def _features(self, x: Any, order: int) -> list[Array]:
        space, x = self.space, one_point(x, self.space.dimension)
        x = x.astype(jnp.result_type(x, self.constants))
        # A coordinate that a leaf does not use may be outside its operator's domain.
        used = space.split(self.constants)[1][:, :-1] != 0
        return [
            operators.unary(space.unary, order, self.tree[space.inner + leaf], jnp.where(used[leaf], x, 1))
            for leaf in range(len(used))
        ]

    def _leaves(self, features: list[Array]) -> list[Array]:
        rows = self.space.split(self.constants)[1]
        return [contract(values, row[:-1]) + row[-1] for values, row in zip(features, rows, strict=True)]

    def _above(self, leaves: list[Array]) -> Array:
        space = self.space
        return space.upward(
            self.tree,
            space.split(self.constants)[0],
            leaves,
            lambda index, y: operators.unary(space.unary, 0, index, y),
            lambda index, a, b: operators.binary(space.binary, index, a, b),
        )[0]


def one_point(x: Any, dimension: int) -> Array:
    """Checks what a loss gives to u."""
    x = jnp.asarray(x)
    if x.shape != (dimension,):
        raise ValueError(f"u takes one point of shape ({dimension},); got shape {x.shape}. Use jax.vmap(u)")
    return x
