"""Immutable pytrees with named fields, from which problems are built."""

from __future__ import annotations

import abc
import dataclasses
from typing import Any, dataclass_transform

import jax


def static(default: Any = dataclasses.MISSING, *, init: bool = True) -> Any:
    """Marks a field of a `Part` that holds no arrays, such as a size or a function.

    Args:
        default: The field's default, if it has one.
        init: Whether the constructor takes the field.

    Returns:
        A dataclass field.

    >>> import jax, regrew as rg
    >>> class Window(rg.extend.Part):
    ...     length: int = rg.extend.static(default=8)
    >>> jax.tree.leaves(Window())
    []
    """
    return dataclasses.field(default=default, init=init, metadata={"static": True})


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(static,))
class Part(abc.ABC):  # noqa: B024
    """Makes each subclass a frozen dataclass and a pytree, whose leaves are the arrays in its fields.

    >>> class Arms(Part):
    ...     payoffs: jax.Array
    ...     name: str = static(default="arms")
    >>> jax.tree.leaves(Arms(2.0))
    [2.0]
    """

    def __init_subclass__(cls) -> None:
        fields = dataclasses.fields(dataclasses.dataclass(frozen=True, eq=False)(cls))  # pyright: ignore
        fixed = [field.name for field in fields if field.metadata.get("static")]
        arrays = [field.name for field in fields if field.name not in fixed]

        def flatten(part: Any) -> tuple[Any, Any]:
            children = [(jax.tree_util.GetAttrKey(name), getattr(part, name)) for name in arrays]
            return children, tuple(getattr(part, name) for name in fixed)

        def unflatten(settings: Any, children: Any) -> Any:
            part = object.__new__(cls)  # not through the constructor, whose checks cannot read JAX's placeholders
            vars(part).update(zip(fixed + arrays, (*settings, *children), strict=True))
            return part

        jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)

    def _set(self, **fields: Any) -> None:
        """For `__post_init__`: keeps the checked forms of arguments, and what follows from them."""
        vars(self).update(fields)
