"""A frozen model, and the parameters that tune it."""

import abc
import dataclasses
from typing import ClassVar, Self

import jax
import jax.numpy as jnp

from regrew.core.arrays import named
from regrew.core.checks import precise
from regrew.core.types import Array, Key, Tree
from regrew.distributions.sequences import CausalModel

Weights = dict[str, Array]


class TunableModel(CausalModel):
    """What a problem asks of a model. Its parameters are a change to the frozen weights, which is nil at first.

    Attributes:
        packs: `logits` takes several answers in a row.
    """

    packs: ClassVar[bool] = False

    @abc.abstractmethod
    def init(self, key: Key, lora: int | None) -> Weights:
        """Returns adapters of rank `lora`, or with None, a difference for every weight."""

    @abc.abstractmethod
    def tuned(self, params: Weights) -> Self:
        """Returns the model that these parameters stand for."""

    def is_changed_by(self, params: Weights) -> Array:
        """Says whether these parameters may stand for another model than the frozen one."""
        return jnp.stack([leaf.any() for leaf in params.values()]).any()

    def learning_rate(self, lora: int | None) -> float:
        """Returns a first rate for Adam. It errs on the high side, since `auto` lowers it where steps are too long."""
        return 2e-2

    def prepared(self, lora: int | None) -> Self:
        """Returns the frozen model in the form that suits this kind of parameters."""
        return self

    def for_sampling(self) -> Self:
        """Returns the same model in the form that is cheapest to run many times, with no derivative."""
        return self

    def for_gradient(self) -> Self:
        """Returns the same model in the form that is cheapest to differentiate in reverse mode."""
        return self

    def logits(self, cache: Tree, tokens: Array, positions: Array) -> Array:
        """`extend` for answers to one prompt that lie end to end. The `positions` start from 0 in each."""
        return self.extend(cache, tokens)[0]


class Plugged(TunableModel):
    """A user's own model. Every floating array in it is a weight."""

    model: CausalModel

    def prefill(self, tokens: Array, mask: Array, room: int) -> Tree:
        return self.model.prefill(tokens, mask, room)

    def extend(self, cache: Tree, tokens: Array) -> tuple[Array, Tree]:
        return self.model.extend(cache, tokens)

    def init(self, key: Key, lora: int | None) -> Weights:
        if lora is not None:
            raise ValueError("adapters need a model from rg.lm.load; pass lora=None to train this model's own arrays")
        return {name: jnp.zeros_like(precise(leaf)) for name, leaf in named(self.model).items() if is_floating(leaf)}

    def tuned(self, params: Weights) -> Self:
        leaves = [leaf + params[name] if name in params else leaf for name, leaf in named(self.model).items()]
        return dataclasses.replace(self, model=jax.tree.structure(self.model).unflatten(leaves))


def is_floating(leaf: Array) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating)
