"""What the links of an `optax.chain` tell each other: `Notes`, which `step` passes as an extra argument."""

import contextvars
import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import get_opaque_trace_state

from regrew.core import checks, keys
from regrew.core.closures import Operation, Trace, hoist
from regrew.core.reports import find
from regrew.core.types import Array, Key, Tree

_RECEIVED = "regrew_received"  # names, in a trace, what a regularized link was given in place of the gradient

# What an operation gives, by what its operands are; None does not depend on the gradient. The first rows are
# `optax.zero_nans`, and the last are the running mean of `optax.MultiSteps`, m + (g − m) / n.
_KEEPS_SCALE = {
    ("convert_element_type", "gradient"): "gradient",
    ("name", "gradient"): "gradient",
    ("ne", "gradient", "gradient"): "is NaN",
    ("select_n", "is NaN", "gradient", None): "gradient",
    ("sub", "gradient", None): "difference",
    ("div", "difference", None): "share",
    ("add", None, "share"): "gradient",
}


@jax.tree_util.register_static
class Notes:
    """The facts of one update: how many estimators have drawn, and the gradient that the last one gave.

    Attributes:
        doubters: The links that were given something else, if `with_notes` will look into that. Otherwise None.
        drawing: Whether an estimator is running. A link that its score calls is no part of the chain.
    """

    def __init__(self, drawn: int = 0, doubters: list[str] | None = None) -> None:
        self.drawn, self.doubters, self.drawing, self._gradient = drawn, doubters, False, weakref.WeakValueDictionary()

    def emit(self, gradient: Tree) -> Tree:
        self.drawing = False
        self._gradient = weakref.WeakValueDictionary({id(leaf): leaf for leaf in jax.tree.leaves(gradient)})
        return gradient

    def untouched(self, updates: Tree) -> bool:
        """Says whether `updates` is that gradient, or the part of it that a mask or a partition picked."""
        return all(id(leaf) in self._gradient for leaf in jax.tree.leaves(updates))


class _Witness(Notes):
    """Notes that keep the gradient, so that a trace can return it. One from inside a loop or a branch cannot leave."""

    def __init__(self, drawn: int) -> None:
        super().__init__(drawn, doubters=[])
        self.level, self.gradient = get_opaque_trace_state(), None

    def emit(self, gradient: Tree) -> Tree:
        self.gradient = gradient if get_opaque_trace_state() == self.level else None
        return super().emit(gradient)


# `optax.chain` gives a `MultiSteps` no extra arguments, so the links inside one find the step's notes here.
_of_step: contextvars.ContextVar[Notes | None] = contextvars.ContextVar("notes of a step", default=None)


def with_notes(update: Callable[[Notes], Tree], state: Tree, drawn: int = 0) -> Tree:
    """Returns `update(notes)`, for a chain with this state.

    If a regularized link did not get the very gradient, a second trace must show that its scale was kept.
    """

    def run(notes: Notes) -> Tree:
        token = _of_step.set(notes if find(optax.MultiStepsState, state) else None)
        try:
            return update(notes)
        finally:
            _of_step.reset(token)

    def witnessed() -> tuple[Tree, Tree]:
        after = run(witness := _Witness(drawn))
        return witness.gradient, after

    result = run(notes := Notes(drawn, doubters=[]))
    if notes.doubters:
        trace = hoist(witnessed).trace
        sources = trace.ends()[1][: len(jax.tree.leaves(trace.shapes[0]))]
        if _kept(trace, dict.fromkeys(sources, "gradient")) < trace.parameter("name").count(_RECEIVED):
            raise _rescaled(notes.doubters[0])
    return result


def _kept(trace: Trace, marks: dict[int, Any]) -> int:
    """Counts the received arrays that are the gradient, with NaN set to 0 or averaged over steps."""
    count = 0

    def rule(operation: Operation, operands: list[Any]) -> str:
        nonlocal count
        count += operation.params.get("name") == _RECEIVED and operands == ["gradient"]
        for branch in operation.branches:
            inputs = zip(branch.ends()[0], operands[1:], strict=True)
            count += _kept(branch, {name: mark for name, mark in inputs if mark})
        return _KEEPS_SCALE.get((operation.name, *operands), "other")

    trace.propagate(marks, rule, set(marks))
    return count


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
    notes.drawn, notes.drawing = notes.drawn + 1, True
    return (key if notes.drawn == 1 else jax.random.fold_in(key, keys.ESTIMATORS - notes.drawn + 1)), notes


def require_untouched(updates: Tree, extra: dict[str, Any], name: str) -> Tree:
    """Returns `updates`. Raises, here or in `with_notes`, if they are an estimator's gradient rescaled."""
    notes = _notes(extra) or _of_step.get()
    if not notes or not notes.drawn or notes.drawing or notes.untouched(updates):
        return updates
    if notes.doubters is None:
        raise _rescaled(name)
    notes.doubters.append(name)
    return checkpoint_name(updates, _RECEIVED)


def _rescaled(name: str) -> ValueError:
    return ValueError(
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
