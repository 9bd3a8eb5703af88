"""Prompts as users hold them, and as tokens."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from regrew.core import labels
from regrew.core.parts import Part, static
from regrew.core.types import Array
from regrew.lm.model import Model

_RESERVED = {"prompts", "completions", "completion_ids"}


class Table:
    """The rows as they were given, by column. They stay on the host, for the reward functions."""

    def __init__(self, data: Any) -> None:
        rows = _rows(data)
        if not rows:
            raise ValueError("prompts is empty")
        names = list(dict.fromkeys(name for row in rows for name in row))
        if "prompt" not in names:
            raise ValueError(f'prompts must have a column "prompt"; got the columns {names}')
        if unusable := [name for name in names if name in _RESERVED or not isinstance(name, str)]:
            raise ValueError(f"columns reach a reward function as keywords, so none can be called {unusable[0]!r}")
        self.prompts = [_prompt(number, row.get("prompt")) for number, row in enumerate(rows)]
        self.columns = {name: [row.get(name) for row in rows] for name in names if name != "prompt"}


class Prompts(Part):
    """Tokens (rows, time), padded on the left, with their mask and the rows that they came from."""

    tokens: Array
    mask: Array
    table: Table = static()

    @staticmethod
    def of(data: Any, model: Model, length: int, template: Mapping[str, Any]) -> Prompts:
        """Tokenizes strings as they are, and chats through the tokenizer's template, which is given `template`."""
        table = Table(data)
        encoded = [_encoded(model.tokenizer, prompt, template) for prompt in table.prompts]
        for number, ids in enumerate(encoded):
            if not ids:
                raise ValueError(f"prompt {number} has no tokens")
            if model.context is not None and len(ids) + length > model.context:
                raise ValueError(
                    f"prompt {number} has {len(ids):,} tokens, and with length={length} that is past the model's "
                    f"context of {model.context:,}. Shorten or drop it, or lower length"
                )
            if model.source is not None and max(ids) >= model.source.config.vocab_size:
                raise ValueError(f"prompt {number} has the token {max(ids)}, which the model's vocabulary lacks")
        sizes = np.array([len(ids) for ids in encoded])
        mask = np.arange(sizes.max())[::-1] < sizes[:, None]
        tokens = np.zeros(mask.shape, np.int32)
        tokens[mask] = np.concatenate(encoded)
        return Prompts(jnp.asarray(tokens), jnp.asarray(mask), table)

    @property
    def size(self) -> int:
        return len(self.table.prompts)


def _rows(data: Any) -> list[Mapping[str, Any]]:
    if isinstance(data, str | bytes) or not hasattr(data, "__len__"):
        raise TypeError(f"prompts must be a list of strings, chats or rows, a frame or a Dataset; got {data!r:.60}")
    if isinstance(data, Mapping) or labels.column_names(data) is not None:
        names = labels.entry_names(data) or []
        labels.require_unique("prompts", names)
        if single := [name for name in names if isinstance(data[name], str) or not hasattr(data[name], "__len__")]:
            raise TypeError(f"each column of prompts must have an entry for each row, and {single[0]!r} has one value")
        columns = {name: list(column) for name, column in labels.aligned({name: data[name] for name in names}).items()}
        if len({len(column) for column in columns.values()}) > 1:
            raise ValueError(f"every column must have the same number of rows; got {[*map(len, columns.values())]}")
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return [row if isinstance(row, Mapping) else {"prompt": row} for row in data]


def _prompt(number: int, prompt: Any) -> str | list[dict[str, Any]]:
    if isinstance(prompt, str):
        return str(prompt)
    messages = list(prompt) if isinstance(prompt, list | tuple | np.ndarray) else []
    if not messages or not all(isinstance(message, Mapping) and "role" in message for message in messages):
        raise TypeError(f"prompt {number} must be a string or a list of messages with roles; got {prompt!r:.60}")
    return [dict(message) for message in messages]


def _encoded(tokenizer: Any, prompt: str | list[dict[str, Any]], template: Mapping[str, Any]) -> list[int]:
    if isinstance(prompt, str):
        return tokenizer(prompt)["input_ids"]
    begun = prompt[-1]["role"] == "assistant"
    options = {"add_generation_prompt": not begun, "continue_final_message": begun, **template}
    return tokenizer.apply_chat_template(prompt, tokenize=True, return_dict=True, **options)["input_ids"]
