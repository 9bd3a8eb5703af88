"""What the iterative maps share: tolerances, and derivatives taken at the solution."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.custom_batching import sequential_vmap

from regrew.core import devices, host
from regrew.core.control import unpacked
from regrew.core.devices import full_precision
from regrew.core.types import Array, Tree

MAX_ITERATIONS = 50_000


def tolerance(dtype: jnp.dtype) -> float:
    """Returns the residual at which iterations stop, relative to the largest entry in play."""
    return 1e-12 if dtype == jnp.float64 else 5e-7


def largest(tree: Tree) -> Array:
    """Returns ‖tree‖∞, which is 0 for empty arrays."""
    return functools.reduce(jnp.maximum, (jnp.abs(leaf).max(initial=0) for leaf in jax.tree.leaves(tree)))


def implicit(solve: Callable[..., Tree], formula: Callable[..., Tree], *inputs: Tree) -> Tree:
    """Returns `solve(*inputs)`, with the derivative of `formula(solution, *inputs)` in its inputs.

    Once the solution shows which constraints hold with equality, a formula gives it again, as does one more
    Newton step. So the search is never differentiated, and the formula runs only if a derivative is wanted.
    """
    # A fresh function, since custom_jvp would otherwise fill in the solver's default arguments.
    solved = jax.custom_jvp(lambda *inputs: solve(*inputs))

    @solved.defjvp
    @full_precision()
    def _(primals: Tree, tangents: Tree) -> tuple[Array, Array]:
        solution = solved(*primals)
        return solution, jax.jvp(functools.partial(formula, solution), primals, tangents)[1]

    return solved(*inputs)


def row_by_row(function: Callable[..., Array], x: Array, *shared: Array) -> Array:
    """Applies a function of one vector to each row in turn, under `vmap` too.

    A batched loop would run as long as its slowest row, and copy all its arrays in every iteration. An accelerator
    hands the rows to the host, since it would start several kernels for each entry.
    """
    rows = x.reshape(-1, x.shape[-1])
    arguments = rows, *(jnp.broadcast_to(number, len(rows)) for number in shared)
    if devices.on_cpu():
        return _each_row(function, *arguments).reshape(x.shape)
    return host.call(host.pure, _OnHost(function), jax.ShapeDtypeStruct(rows.shape, x.dtype), *arguments).reshape(
        x.shape
    )


@dataclasses.dataclass(frozen=True)
class _OnHost:
    function: Callable[..., Array]

    def __call__(self, rows: np.ndarray, *shared: np.ndarray) -> np.ndarray:
        with jax.default_device("cpu"), jax.enable_x64(rows.dtype == np.float64):
            flat = rows.reshape(-1, rows.shape[-1]), *map(np.ravel, shared)
            return np.asarray(_each_row(self.function, *flat)).reshape(rows.shape)


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _each_row(function: Callable[..., Array], *arguments: Array) -> Array:
    return jax.lax.map(lambda row: sequential_vmap(function)(*row), arguments)


def divide(numerator: Array | float, denominator: Array, otherwise: Array | float = 0.0) -> Array:
    """Divides, giving `otherwise` and a finite derivative where the denominator is 0."""
    zero = denominator == 0
    return jnp.where(zero, otherwise, numerator / jnp.where(zero, 1, denominator))


def fixed_point(update: Callable[[Tree], Tree], start: Tree, size: Array) -> Tree:
    """Iterates an averaged map until it moves by less than tolerance × `size`; NaN if it never does.

    The point is a list of trees, and the caller's answer is their sum. It is NaN too if the map contracts so slowly
    that a small move says nothing about that sum.

    Derivatives solve the linearized fixed-point equation, so they work in both modes and store no iterates.
    """

    def solve_linear(matvec: Callable[[Tree], Tree], target: Tree) -> Tree:
        # matvec is I − J for an averaged J, so this converges even where that is singular.
        def correct(guess: Tree) -> Tree:
            return optax.tree.add(guess, optax.tree.sub(target, matvec(guess)))

        return _iterate(correct, target, largest(target), patience=10)[0]

    def solve(_: Any, start: Tree) -> Tree:
        point, sweeps = _iterate(update, start, jax.lax.stop_gradient(size))
        settled = _settled(update, point, jax.lax.stop_gradient(size), sweeps)
        return jax.tree.map(lambda leaf: jnp.where(settled, leaf, jnp.nan), point)

    return jax.lax.custom_root(
        lambda point: optax.tree.sub(point, update(point)),
        start,
        solve,
        lambda matvec, target: jax.lax.custom_linear_solve(matvec, target, solve_linear, solve_linear),
    )


def _settled(update: Callable[[Tree], Tree], point: list[Tree], size: Array, sweeps: Array) -> Array:
    """Says whether the moves that are still to come would leave the sum of the trees where it is.

    Sets that meet at a narrow angle θ hide an error e behind moves of θe. The linearized map, whose rounding is
    relative to the move, follows the last one until only such a slow part v is left. Then θ is ‖Σv‖ / ‖v‖.
    """
    dtype = _coarsest(point)
    # At a smaller angle than this, two sets are one as far as rounding can tell.
    least_angle, allowed = tolerance(dtype), tolerance(dtype) ** 0.5 * size
    # The iterates may end within rounding of a kink, whose tiny slopes look like a narrow angle. A true one persists.
    _, linear = jax.linearize(update, optax.tree.scale(1 + tolerance(dtype) ** (1 / 3), point))

    def doubtful(move: list[Tree], count: Array) -> Array:
        length, shift = largest(move), largest(functools.reduce(optax.tree.add, move))
        angle = divide(shift, length)
        slow = (count <= sweeps + 10) | (length > angle * allowed)
        return (angle > least_angle) & (length > least_angle * allowed) & slow

    # Rounding may have swallowed a move, in any direction.
    rounding, random = float(jnp.finfo(dtype).eps) * size, np.random.default_rng(0)

    def last_move(new: Array, old: Array) -> Array:
        noise = jnp.sin(random.uniform(1, 2) * jnp.arange(1, old.size + 1)).reshape(old.shape)
        return (new - old + rounding * noise).astype(old.dtype)

    last = jax.tree.map(last_move, update(point), point)
    end = jax.lax.while_loop(
        unpacked(lambda move, count: doubtful(move, count) & (count < MAX_ITERATIONS)),
        unpacked(lambda move, count: (linear(move), count + 1)),
        (last, jnp.int32(0)),
    )
    return ~doubtful(*end)


def _coarsest(tree: Tree) -> jnp.dtype:
    return min((leaf.dtype for leaf in jax.tree.leaves(tree)), key=lambda dtype: dtype.itemsize)


def _iterate(update: Callable[[Tree], Tree], start: Tree, size: Array, patience: float = 1) -> tuple[Tree, Array]:
    dtype = _coarsest(start)

    def advance(carry: tuple[Tree, Array, Array]) -> tuple[Tree, Array, Array]:
        point, _, count = carry
        new = update(point)
        # Rounding grows with the iterates, but those of an empty set grow for ever: hence the cap.
        scale = jnp.clip(largest(new), size, 100 * size)
        return new, largest(optax.tree.sub(new, point)) > patience * tolerance(dtype) * scale, count + 1

    point, moving, count = jax.lax.while_loop(
        unpacked(lambda _, moving, count: moving & (count < MAX_ITERATIONS)),
        advance,
        (start, jnp.array(True), jnp.int32(0)),
    )
    return jax.tree.map(lambda leaf: jnp.where(moving, jnp.nan, leaf), point), count
