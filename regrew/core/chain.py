"""What the links of one `optax.chain` know of each other while it is traced.

A chain hands every link the same key object, and each link the arrays that the last one returned. Their
identities tell an estimator how many drew before it, and `proximal` whether the gradient reached it
untouched. The record holds weak references, so it keeps no array or tracer alive.
"""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import jax

from regrew.core import checks
from regrew.core.types import Key, Tree


class _Record(threading.local):
    key: Any = staticmethod(lambda: None)
    gradient: tuple[Any, ...] = ()
    estimators = 0
    inside_step = False


_record = _Record()


def _is_last_gradient(updates: Tree) -> bool:
    leaves = jax.tree.leaves(updates)
    return len(leaves) == len(_record.gradient) and all(
        leaf is reference() for leaf, reference in zip(leaves, _record.gradient, strict=True)
    )


def _estimators_before(updates: Tree, key: Any) -> int:
    same_chain = _record.key() is key and (_record.inside_step or _is_last_gradient(updates))
    return _record.estimators if same_chain else 0


@contextlib.contextmanager
def one_update() -> Iterator[None]:
    """Marks one pass through a whole chain."""
    outer = dict(vars(_record))
    vars(_record).clear()
    _record.inside_step = True
    try:
        yield
    finally:
        vars(_record).clear()
        vars(_record).update(outer)


def claim_key(updates: Tree, key: Any) -> tuple[Key, int]:
    """Returns an estimator's own key and its position. The first of a chain gets the key as it came."""
    if key is None:
        raise TypeError("an estimator samples, so it needs a key: update(updates, state, params, key=key)")
    position, own = _estimators_before(updates, key), checks.key(key)
    # Counting down keeps clear of the indices that samples fold into the first estimator's key.
    return (jax.random.fold_in(own, 2**31 - 1 - position) if position else own), position


def emit(gradient: Tree, key: Any, position: int) -> Tree:
    """Records, and returns, the gradient that the estimator at `position` hands on."""
    _record.key = weakref.ref(key)
    _record.gradient = tuple(map(weakref.ref, jax.tree.leaves(gradient)))
    _record.estimators = position + 1
    return gradient


def require_untouched(updates: Tree, key: Any, name: str) -> None:
    """Raises if a transform stands between an estimator and the link called `name`."""
    if key is not None and _record.key() is key and not _is_last_gradient(updates):
        raise ValueError(
            f"a transform between the estimator and {name} rescales the gradient but not the regularizer, "
            "which moves the optimum. Put it inside: rg.proximal(regularizer, rate, lambda rate: "
            "optax.chain(optax.clip_by_global_norm(0.5), optax.sgd(rate)))"
        )
