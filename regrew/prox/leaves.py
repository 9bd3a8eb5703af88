"""Parameters as arrays named by path, which is how regularizers see them."""

import re
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from regrew.core import checks
from regrew.core.params import PolicyParams, is_number_list, statistics_of, trained, with_statistics
from regrew.core.types import Array, Params, Tree

# Ordered, because JAX sorts a plain dict's keys and maps on the whole tree read the leaves in turn.
Leaves = OrderedDict[str, Array]


def _name(path: tuple[Any, ...]) -> str:
    # An nnx variable keeps its array under `.value`, which linen's paths lack.
    if path and path[-1] == jax.tree_util.GetAttrKey("value"):
        path = path[:-1]
    return jax.tree_util.keystr(path, simple=True, separator="/")


def flatten(params: Params) -> Leaves:
    """Returns the trained arrays by path, such as "params/Dense_0/kernel"."""
    leaves = Leaves()
    for path, leaf in jax.tree.leaves_with_path(trained(params)):
        name = _name(path)
        while name in leaves:  # {"a/b": ...} beside {"a": {"b": ...}}
            name += "/"
        leaves[name] = leaf
    return leaves


def replace(params: Params, leaves: Leaves) -> Params:
    """Returns `params` with the given leaves swapped in, each in the dtype of the one it replaces."""
    new = [leaves[path].astype(old.dtype) if path in leaves else old for path, old in flatten(params).items()]
    return with_statistics(jax.tree.structure(trained(params)).unflatten(new), statistics_of(params))


def pick(leaves: Leaves, paths: Iterable[str]) -> Leaves:
    return Leaves((path, leaves[path]) for path in paths)


def each(function: Callable[..., Any], leaves: Leaves, *others: Leaves) -> Leaves:
    """Maps over `leaves`. The others may hold more paths."""
    return Leaves((path, function(leaves[path], *(other[path] for other in others))) for path in leaves)


def same_step(step: Any, leaves: Leaves) -> Leaves:
    """Returns one step for all leaves. Those of a dtype share an array, by which maps know it is one step."""
    steps = {leaf.dtype: jnp.asarray(step, leaf.dtype) for leaf in leaves.values()}
    return each(lambda leaf: steps[leaf.dtype], leaves)


def matcher(pattern: str) -> Callable[[str], bool]:
    """Matches whole parts of a path, with a lone `*` for any text. nnx's `layers/0` is also `layers_0`."""
    if not isinstance(pattern, str):
        raise TypeError(f'pattern must be a string, such as "kernel"; got {pattern!r}')
    wild = re.sub(r"(?<![.\])])(?<!\\\w)\*", ".*", pattern)
    try:
        search = re.compile(f"(?:^|/)(?:{wild})(?:/|$)").search
    except re.error as error:
        raise ValueError(f"pattern {pattern!r} is not a regular expression: {error}") from None
    return lambda path: bool(search(path) or search(re.sub(r"/(?=\d+(/|$))", "_", path)))


def matching(params: Params, patterns: tuple[str, ...]) -> list[str]:
    """Returns the paths that match every pattern. With no pattern, a policy offers only its weights."""
    paths = list(flatten(params))
    if not patterns and isinstance(params, PolicyParams):
        return list(flatten(PolicyParams(params.weights)))
    for pattern in patterns:
        matches = list(filter(matcher(pattern), paths))
        if not matches:
            raise ValueError(f"pattern {pattern!r} matches no leaf. The paths are: {', '.join(paths)}")
        paths = matches
    return paths


def setting(name: str, value: Any) -> Tree:
    """Returns a number, list or array, or a tree of them, as floats that take the parameters' precision."""

    def convert(leaf: Any) -> Any:
        if any(map(np.iscomplexobj, jax.tree.leaves(leaf))):
            raise TypeError(f"{name} must be real; got complex numbers")
        if checks.is_traced(leaf):
            return checks.floating(leaf)
        checks.require(name, leaf, lambda x: x == x, "made of numbers other than NaN")
        if isinstance(leaf, jax.Array):
            return checks.floating(leaf)
        return np.array(leaf, float) if np.ndim(leaf) else float(leaf)

    if value is None:
        raise TypeError(f"{name} must be made of numbers; got None")
    return jax.tree.map(convert, trained(value), is_leaf=is_number_list)


def per_leaf(name: str, value: Tree, leaves: Leaves) -> Leaves:
    """Returns a setting for each leaf, from one array for all of them or a tree like the parameters."""
    given = flatten(value)

    def find(path: str, leaf: Array) -> Array:
        # A setting may be a prefix of the parameters' tree, or mirror only a policy's weights.
        for parts in (path.split("/"), path.removeprefix("weights/").split("/")):
            for length in range(len(parts), -1, -1):
                if (found := given.get("/".join(parts[:length]))) is not None:
                    return broadcastable(name, found, leaf.shape, path).astype(leaf.dtype)
        raise ValueError(f"{name} has no entry for the leaf {path!r}; it has {', '.join(given)}")

    return Leaves((path, find(path, leaf)) for path, leaf in leaves.items())


def broadcastable(name: str, value: Any, shape: tuple[int, ...], path: str = "") -> Array:
    """Returns `value` as an array, after checking that it broadcasts to `shape`."""
    sizes = np.shape(value)
    if len(sizes) > len(shape) or any(a not in (1, b) for a, b in zip(sizes[::-1], shape[::-1], strict=False)):
        raise ValueError(f"{name} has shape {sizes}, which does not fit shape {shape} of {describe(path)}")
    return jnp.asarray(value)


def describe(path: str) -> str:
    return f"the leaf {path!r}" if path else "the parameters"
