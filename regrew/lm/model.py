"""A language model with its tokenizer."""

from __future__ import annotations

import dataclasses
import pathlib
from typing import Any

from regrew.core import checks
from regrew.core.arrays import frozen
from regrew.core.parts import Part, static
from regrew.distributions.sequences import CausalModel, end_tokens
from regrew.lm.network import Plugged, TunableModel


@dataclasses.dataclass(frozen=True, eq=False)
class Source:
    """Where a model was loaded from, and what an export repeats of it."""

    name: str
    folder: pathlib.Path
    config: Any
    generation: dict[str, Any]


class Model(Part):
    """A causal language model and its tokenizer. `rg.lm.load` makes one; so can you, from a model of your own.

    Args:
        network: A `rg.distributions.CausalModel`.
        tokenizer: A `transformers` tokenizer.
        end: The token that ends an answer, or several; the tokenizer's end token by default.
        context: The most tokens in a prompt and its answer, or None for no limit.
        source: Set by `rg.lm.load`.

    >>> import jax, transformers, regrew as rg
    >>> class Unigram(rg.distributions.CausalModel):
    ...     logits: jax.Array
    ...
    ...     def prefill(self, tokens, mask, room):
    ...         return ()
    ...
    ...     def extend(self, cache, tokens):
    ...         return jax.numpy.tile(self.logits, (len(tokens), 1)), cache
    >>> model = rg.lm.Model(Unigram(jax.nn.one_hot(100, 259)), transformers.ByT5Tokenizer())  # byte 97 is token 100
    >>> task = rg.lm.problem(model, ["Say"], lambda completions, **_: map(len, completions), length=3, lora=None)
    >>> task.generate(task.init(jax.random.key(0)), ["Say"], jax.random.key(1), greedy=True)
    ['aaa']
    """

    network: TunableModel
    tokenizer: Any = static()
    _: dataclasses.KW_ONLY
    end: Any = static(default=None)
    context: int | None = static(default=None)
    source: Source | None = static(default=None)

    def __post_init__(self) -> None:
        if not isinstance(self.network, CausalModel):
            raise TypeError(f"network must be a rg.distributions.CausalModel; got {type(self.network).__name__}")
        self._set(
            network=self.network if isinstance(self.network, TunableModel) else Plugged(frozen(self.network)),
            end=end_tokens(self.tokenizer.eos_token_id if self.end is None else self.end),
            context=None if self.context is None else checks.count("context", self.context),
        )

    def __repr__(self) -> str:
        return f"Model({self.source.name if self.source else type(self.network).__name__})"
