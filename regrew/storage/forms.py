"""The form of a tree of parameters as JSON, so that it can be rebuilt with no example."""

from typing import Any

import jax

from regrew.core.params import PolicyParams
from regrew.core.types import Tree

UNKNOWN = object()
UNRECORDED = {"other": None}  # the form in a sweep of format 1
_SEQUENCES = {"list": list, "tuple": tuple, "PolicyParams": PolicyParams}


def form_of(tree: Tree) -> Any:
    if tree is None or jax.tree_util.all_leaves([tree]):
        return None if tree is None else "array"
    if type(tree) is dict and all(isinstance(name, str | int) for name in tree):
        return {"dict": [[name, form_of(tree[name])] for name in sorted(tree)]}
    if type(tree) in _SEQUENCES.values():
        return {type(tree).__name__: list(map(form_of, tree))}
    return {"other": type(tree).__name__}


def template(form: Any) -> Tree:
    """Returns a tree of that form, or UNKNOWN if it holds a type that we cannot make."""
    if not isinstance(form, dict):
        return form
    ((kind, children),) = form.items()
    if kind == "other":
        return UNKNOWN
    tree = {name: template(child) for name, child in children} if kind == "dict" else list(map(template, children))
    tree = PolicyParams(*tree) if kind == "PolicyParams" else tuple(tree) if kind == "tuple" else tree
    return UNKNOWN if UNKNOWN in jax.tree.leaves(tree) else tree
