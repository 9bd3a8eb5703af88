"""What the links of an `optax.chain` tell each other: `Notes`, which `step` passes as an extra argument."""

import contextvars
import weakref
from typing import Any

import jax
import jax.numpy as jnp

from regrew.core import checks, keys
from regrew.core.types import Array, Key, Tree


@jax.tree_util.register_static
class Notes:
    """The facts of one update: how many estimators have drawn, and the gradient that the last one gave."""

    def __init__(self, drawn: int = 0) -> None:
        self.drawn, self._gradient = drawn, weakref.WeakValueDictionary()

    def emit(self, gradient: Tree) -> Tree:
        self._gradient = weakref.WeakValueDictionary({id(leaf): leaf for leaf in jax.tree.leaves(gradient)})
        return gradient

    def untouched(self, updates: Tree) -> bool:
        """Says whether `updates` is that gradient, or the part of it that a mask or a partition picked."""
        return all(id(leaf) in self._gradient for leaf in jax.tree.leaves(updates))


# A chain that is called by hand gets only a key. Its notes stay with that key, for as long as it is the latest.
_by_hand: contextvars.ContextVar[Any] = contextvars.ContextVar("notes", default=(lambda: None, None))


def claim_key(updates: Tree, extra: dict[str, Any]) -> tuple[Key, Notes]:
    """Returns an estimator's own key, and the notes. The first estimator of a chain gets the key as it came."""
    if extra.get("key") is None:
        raise TypeError("an estimator samples, so it needs a key: update(updates, state, params, key=key)")
    key, notes = checks.key(extra["key"]), _notes(extra)
    if notes is None or ("notes" not in extra and not (updates is not None and notes.untouched(updates))):
        _by_hand.set((weakref.ref(extra["key"]), notes := Notes()))
    if "notes" not in extra and updates is not None:  # which may be an earlier estimator's gradient, transformed
        key = _salted(key, jax.tree.leaves(jax.lax.stop_gradient(updates)))
    notes.drawn += 1
    return (key if notes.drawn == 1 else jax.random.fold_in(key, keys.ESTIMATORS - notes.drawn + 1)), notes


def require_untouched(updates: Tree, extra: dict[str, Any], name: str) -> None:
    """Raises if a transform stands between an estimator and the link called `name`."""
    if (notes := _notes(extra)) and notes.drawn and not notes.untouched(updates):
        raise ValueError(
            f"a transform between the estimator and {name} rescales the gradient but not the regularizer, "
            "which moves the optimum. Put it inside: rg.proximal(regularizer, rate, lambda rate: "
            "optax.chain(optax.clip_by_global_norm(0.5), optax.sgd(rate)))"
        )


def _notes(extra: dict[str, Any]) -> Notes | None:
    key, notes = _by_hand.get()
    return extra.get("notes", notes if extra.get("key") is not None and key() is extra["key"] else None)


@jax.jit
def _salted(key: Key, gradient: list[Array]) -> Key:
    """Folds a gradient's bits into the key, unless it is zero."""
    bits = (jnp.where(leaf == 0, 0, jnp.asarray(leaf, jnp.float32).view(jnp.uint32)) for leaf in gradient)
    salt = sum(((word * jnp.uint32(0x9E3779B1)) ^ (word >> 15)).sum(dtype=jnp.uint32) for word in bits)
    return jnp.where(salt == 0, key, jax.random.fold_in(jax.random.fold_in(key, keys.ESTIMATORS), salt))
