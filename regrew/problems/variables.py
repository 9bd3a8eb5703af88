"""The arguments of a black box as one vector: their bounds, and which of them are whole numbers or choices."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from regrew.core import checks
from regrew.core.params import as_params, is_number_list
from regrew.core.parts import Part, static
from regrew.core.types import Array, Tree
from regrew.spaces import Discrete

_LEAST_SPREAD = {"integer": 0.2, "choice": 0.3}  # so that a neighbouring value is still tried now and then


class Slot(NamedTuple):
    """One leaf of the user's tree. A choice among n takes n entries, of which the largest wins."""

    shape: tuple[int, ...]
    kind: str  # "real", "integer" or "choice"
    first: int = 0  # the number of a choice's first option


class Variables(Part):
    """Each array has an entry for each coordinate of the search."""

    start: Array
    spread: Array
    low: Array
    high: Array
    slots: tuple[Slot, ...] = static()
    structure: Any = static()

    @staticmethod
    def of(start: Tree, low: Tree, high: Tree, spread: Tree, integer: Tree) -> Variables:
        """Checks what `black_box` was given."""
        found, structure = jax.tree.flatten_with_path(start, is_leaf=is_number_list)
        numbers = as_params([(leaf,) for _, leaf in found if not isinstance(leaf, Discrete)])
        dtype = jnp.result_type(jnp.float32, *jax.tree.leaves(numbers))
        given = {"low": low, "high": high, "spread": spread, "integer": integer}
        settings = zip(*(_for_each_leaf(name, value, start) for name, value in given.items()), strict=True)
        leaves = [
            _leaf(jax.tree_util.keystr(path), leaf, dtype, *own)
            for (path, leaf), own in zip(found, settings, strict=True)
        ]
        if not sum(math.prod(slot.shape) for slot, _ in leaves):
            raise ValueError("start has no entries, so there is nothing to search")
        slots, columns = zip(*leaves, strict=True)
        vectors = (jnp.concatenate([part.ravel() for part in column]) for column in zip(*columns, strict=True))
        return Variables(*vectors, slots=slots, structure=structure)

    @property
    def least_spread(self) -> np.ndarray:
        """Is 0 for a real number."""
        spreads = [np.full(math.prod(slot.shape), _LEAST_SPREAD.get(slot.kind, 0)) for slot in self.slots]
        return np.concatenate(spreads).astype(self.start.dtype)

    def tree(self, vector: Array) -> Tree:
        """Returns the coordinates in the shape of `start`."""
        return self.structure.unflatten(self._parts(vector))

    def vector(self, tree: Tree) -> Array:
        """Undoes `tree`."""
        leaves = jax.tree.leaves(tree)
        if jax.tree.structure(tree) != self.structure or list(map(jnp.shape, leaves)) != [s.shape for s in self.slots]:
            raise ValueError("these parameters belong to another search; start from problem.init(key)")
        return jnp.concatenate([leaf.ravel() for leaf in leaves]).astype(self.start.dtype)

    def clipped(self, vector: Array) -> Array:
        return jnp.clip(vector, self.low, self.high)

    def legal(self, vector: Array) -> Array:
        """Returns the nearest coordinates that may be scored: in bounds, rounded, and one-hot for a choice."""

        def nearest(slot: Slot, part: Array, inside: Array) -> Array:
            if slot.kind == "choice":
                return jax.nn.one_hot(part.argmax(), part.size, dtype=part.dtype)
            return jnp.round(inside) if slot.kind == "integer" else inside

        parts = map(nearest, self.slots, self._parts(vector), self._parts(self.clipped(vector)), strict=True)
        return jnp.concatenate([part.ravel() for part in parts])

    def point(self, vector: Array) -> Tree:
        """Returns what the score is given for these coordinates."""

        def value(slot: Slot, part: Array) -> Array:
            if slot.kind == "real":
                return part
            return part.astype(int) if slot.kind == "integer" else slot.first + part.argmax()

        return self.structure.unflatten(map(value, self.slots, self._parts(self.legal(vector)), strict=True))

    def _parts(self, vector: Array) -> list[Array]:
        parts = jnp.split(vector, np.cumsum([math.prod(slot.shape) for slot in self.slots])[:-1])
        return [part.reshape(slot.shape) for slot, part in zip(self.slots, parts, strict=True)]


def _for_each_leaf(name: str, setting: Tree, start: Tree) -> list[Any]:
    """Returns a setting for each leaf of `start`, from one for all or a tree like it. A dict may leave out keys."""
    if jax.tree.structure(setting, is_leaf=_is_setting).num_nodes == 1 or _is_setting(start):
        return [setting] * len(jax.tree.leaves(start, is_leaf=is_number_list))
    if isinstance(setting, dict) and isinstance(start, dict) and setting.keys() <= start.keys():
        setting = dict.fromkeys(start) | setting
    (parts, form), (settings, own_form) = _children(start), _children(setting)
    if form != own_form:
        raise ValueError(f"{name} must be one value for all variables, or a tree like start; got {setting!r}")
    return [leaf for own, part in zip(settings, parts, strict=True) for leaf in _for_each_leaf(name, own, part)]


def _is_setting(node: Any) -> bool:
    return node is None or is_number_list(node) or jax.tree_util.treedef_is_leaf(jax.tree.structure(node))


def _children(node: Tree) -> tuple[list[Any], Any]:
    return jax.tree.flatten(node, is_leaf=lambda child: child is not node)


def _leaf(
    path: str, start: Any, dtype: Any, low: Any, high: Any, spread: Any, integer: Any
) -> tuple[Slot, list[Array]]:
    """Returns a leaf's slot, and its start, spread and bounds."""
    if isinstance(start, Discrete):
        return Slot((start.n,), "choice", start.start), [jnp.full(start.n, value, dtype) for value in (0.5, 0.3, 0, 1)]
    if not isinstance(integer, bool | np.bool_ | None):
        raise ValueError(f"integer{path} must be True or False for a whole leaf; give integers a leaf of their own")
    xp: Any = jnp if checks.is_traced((start, low, high, spread)) else np  # NumPy keeps every digit of a bound

    def read(name: str, value: Any) -> Any:
        value = checks.floating(value) if checks.is_traced(value) else checks.real(name + path, value).astype(float)
        try:
            return xp.broadcast_to(value, np.shape(start))
        except ValueError:
            raise ValueError(f"{name}{path} has shape {value.shape}, and start{path} {np.shape(start)}") from None

    x, most = read("start", start), float(jnp.finfo(dtype).max) / 8
    low, high = read("low", -np.inf if low is None else low), read("high", np.inf if high is None else high)
    checks.require(f"start{path}", x, lambda x: abs(x) < most, "finite")
    checks.require(f"high{path} − low{path}", high - low, lambda width: width >= 0, "at least 0")
    if not checks.is_traced((x, low, high)):
        slack = 1e-7 * abs(x)  # a start on a bound may have been rounded
        checks.require(f"start{path}", x, lambda x: (x + slack >= low) & (x - slack <= high), "between low and high")
    low, high = xp.where(low < -most, -np.inf, low), xp.where(high > most, np.inf, high)
    if spread is None:
        spread = xp.where(xp.isfinite(high - low) & (high > low), (high - low) / 5, xp.where(x == 0, 1, abs(x)))
    checks.positive(f"spread{path}", spread := read("spread", spread))
    if integer:
        exact = 2.0 ** min(jnp.finfo(dtype).nmant + 1, 30)
        checks.require(f"start{path}", x, lambda x: (x % 1 == 0) & (abs(x) <= exact), f"whole, up to {exact:,.0f}")
        low, high, spread = xp.ceil(xp.maximum(low, -exact)), xp.floor(xp.minimum(high, exact)), xp.maximum(spread, 0.5)
    inner_low, inner_high = (bound.astype(dtype) for bound in (low, high))
    if xp is np:  # rounded inward, unless no number of this precision lies between
        above, below = xp.nextafter(inner_low, np.inf), xp.nextafter(inner_high, -np.inf)
        inner_high = xp.where(inner_high > high, below, inner_high)
        inner_low = xp.minimum(xp.where(inner_low < low, above, inner_low), inner_high)
    x = xp.clip(x.astype(dtype), inner_low, inner_high)
    slot = Slot(np.shape(x), "integer" if integer else "real")
    return slot, [jnp.asarray(part, dtype) for part in (x, spread, inner_low, inner_high)]
