"""The total reward of a Markov chain, in SciPy and float64.

With no discount, sweeps need not converge and give no error bound, so the linear system is solved outright.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from regrew.core import host
from regrew.core.types import Tree
from regrew.mdp import graphs

# A system of up to this many states is cheap to factorize, however much its factors fill in.
_SMALL = 500
_MAX_PRODUCTS = 300


def with_numpy(function: Callable[..., Tree], like: Tree, *args: Tree) -> Tree:
    """Returns `function(*args)`, which takes NumPy arrays, in the shapes and dtypes of `like`. It can be traced."""
    args = jax.lax.stop_gradient(jax.tree.map(jnp.asarray, args))
    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), like)
    return host.call(functools.partial(jax.pure_callback, vmap_method="sequential"), function, shapes, *args)


def solver(chain: Any, moving: np.ndarray, transpose: bool = False) -> Callable[[np.ndarray], np.ndarray]:
    """Returns b ↦ (I − P)⁻¹b, where P is `chain` in the `moving` rows and 0 in the others.

    A chain that mixes fast has dense factors but suits a Krylov method, and the reverse, so that is tried first.
    """
    leaving = scipy.sparse.diags_array(moving.astype(float)) @ (chain - scipy.sparse.diags_array(chain.diagonal()))
    # The chance of leaving is summed: 1 − P(s, s) would cancel where it is small.
    system = (scipy.sparse.diags_array(np.where(moving, leaving.sum(axis=1), 1)) - leaving).tocsr()
    system = system.T if transpose else system
    factors = None

    def roughly(target: np.ndarray) -> np.ndarray:
        nonlocal factors
        size = np.abs(target).max()
        if size == 0 or not np.isfinite(size):
            return size * target
        if factors is None and len(target) > _SMALL:
            with np.errstate(all="ignore"):
                # A random start keeps the method from breaking down on a target with few non-zeros.
                start = np.random.default_rng(0).random(len(target))
                found, _ = scipy.sparse.linalg.bicgstab(system, target / size, start, rtol=1e-10, maxiter=_MAX_PRODUCTS)
                if np.abs(system @ found - target / size).max() < 1e-7:
                    return size * found
        factors = factors or scipy.sparse.linalg.splu(system.tocsc())
        return factors.solve(target)

    def solve(target: np.ndarray) -> np.ndarray:
        target = np.asarray(target, float)
        found = roughly(target)
        found += roughly(target - system @ found)
        return found if transpose else np.where(moving, found, target)

    return solve


def limits(chain: Any, gains: np.ndarray, losses: np.ndarray, resolution: float) -> tuple[np.ndarray, np.ndarray]:
    """Returns what each state earns in recurrent classes, and which states are transient and earn nothing there.

    The first is 0, inf, −inf, or NaN where the sum has no limit.

    Args:
        chain: (S, S).
        gains: (S,): the positive part of each state's reward.
        losses: (S,): the size of the negative part.
        resolution: The relative difference below which gains and losses count as equal.
    """
    labels = graphs.closed_classes(chain)
    recurrent = labels >= 0
    rises, falls = (recurrent & np.isin(labels, labels[part > 0]) for part in (gains, losses))
    if (mixed := rises & falls).any():
        # Compare what is gained and lost between two visits to one state of the class.
        names, roots = np.unique(labels, return_index=True)
        root = roots[np.searchsorted(names, labels)]
        between = mixed & (root != np.arange(len(root)))
        solve = solver(chain, between)
        gained, lost = ((part + chain @ solve(between * part))[root] for part in (gains, losses))
        rises &= ~mixed | (gained >= lost * (1 - resolution))
        falls &= ~mixed | (lost >= gained * (1 - resolution))
    rises, falls = graphs.reaches(chain, rises), graphs.reaches(chain, falls)
    return np.select([rises & falls, rises, falls], [np.nan, np.inf, -np.inf], 0), ~(recurrent | rises | falls)
