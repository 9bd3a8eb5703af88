"""Reward functions, called on the host as TRL calls them."""

import asyncio
import concurrent.futures
import copy
import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from regrew.core import checks, host, labels, reading
from regrew.core.types import Array
from regrew.lm.prompts import Table


@dataclasses.dataclass(frozen=True, eq=False)
class Scorer:
    """The user's reward functions, their weights, and a callback that sees what they saw."""

    functions: tuple[Callable[..., Any], ...]
    weights: tuple[float, ...]
    callback: Callable[..., Any] | None
    tokenizer: Any

    @staticmethod
    def of(score: Any, weights: Any, callback: Any, tokenizer: Any) -> Scorer:
        functions = tuple(score) if isinstance(score, list | tuple) else (score,)
        if not functions or not all(map(callable, functions)):
            raise TypeError(f"score must be a function or a list of functions; got {score!r}")
        if callback is not None and not callable(callback):
            raise TypeError(f"callback must be a function; got {callback!r}")
        weights = np.ones(len(functions)) if weights is None else np.atleast_1d(checks.real("weights", weights))
        if weights.shape != (len(functions),) or not np.isfinite(weights).all():
            raise ValueError(f"weights must be {len(functions)} finite numbers, one for each score; got {weights}")
        return Scorer(functions, tuple(map(float, weights)), callback, tokenizer)

    @property
    def names(self) -> list[str]:
        """Returns each function's name, numbered where several share it."""
        names = [getattr(getattr(f, "func", f), "__name__", type(f).__name__).strip("<>") for f in self.functions]
        return [f"{name}_{place}" if names.count(name) > 1 else name for place, name in enumerate(names, 1)]

    def __call__(self, table: Table, rows: Array, tokens: Array, lengths: Array, real: Array) -> tuple[Array, Array]:
        """Scores the answers (prompts, answers) of the `real` prompts, from inside compiled code.

        Returns:
            Each function's score, or 0 where it gave None, and whether it gave one: (prompts, answers, functions).
        """
        shape = (*lengths.shape, len(self.functions))
        results = jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(float)), jax.ShapeDtypeStruct(shape, bool)
        rows, real = (jnp.broadcast_to(each[:, None], lengths.shape) for each in (rows, real))
        return host.call(host.pure, _Call(self, table), results, rows, tokens, lengths, real)


@dataclasses.dataclass(frozen=True)
class _Call:
    """Equal for one scorer and one table, so that calling it again compiles nothing."""

    scorer: Scorer
    table: Table

    def __call__(self, rows: Any, tokens: Any, lengths: Any, real: Any) -> tuple[np.ndarray, np.ndarray]:
        scores = np.full((*real.shape, len(self.scorer.functions)), np.nan)
        if real.any():
            ids = [answer[:length].tolist() for answer, length in zip(tokens[real], lengths[real], strict=True)]
            scores[real] = self._scores(rows[real].tolist(), ids)
        return np.nan_to_num(scores), ~np.isnan(scores)

    def _scores(self, rows: list[int], ids: list[list[int]]) -> np.ndarray:
        """Returns (answers, functions), with NaN for None."""
        scorer, prompts = self.scorer, [self.table.prompts[row] for row in rows]
        completions = [
            text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]
            for prompt, text in zip(prompts, decoded(scorer.tokenizer, ids), strict=True)
        ]

        def arguments() -> dict[str, Any]:
            """Copies, since a function may append to a chat."""
            texts = {"prompts": prompts, "completions": completions, "completion_ids": ids}
            columns = {name: [column[row] for row in rows] for name, column in self.table.columns.items()}
            return columns | {name: list(map(copy.deepcopy, values)) for name, values in texts.items()}

        results = _awaited([function(**arguments()) for function in scorer.functions])
        scores = np.stack([_read(*pair, len(rows)) for pair in zip(scorer.names, results, strict=True)], 1)
        if scorer.callback is not None:
            totals = [None if np.isnan(row).all() else float(np.nan_to_num(row) @ scorer.weights) for row in scores]
            scorer.callback(**arguments() | {"scores": totals})
        return scores


def decoded(tokenizer: Any, ids: list[list[int]]) -> list[str]:
    return [tokenizer.decode(answer, skip_special_tokens=True) for answer in ids]


def _awaited(results: list[Any]) -> list[Any]:
    """Runs the results of `async` functions together, in a thread, since a notebook's own has a running loop."""
    if not any(map(inspect.isawaitable, results)):
        return results

    async def finished(result: Any) -> Any:
        return await result if inspect.isawaitable(result) else result

    async def together() -> list[Any]:
        return await asyncio.gather(*map(finished, results))

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(asyncio.run, together()).result()


def _read(name: str, result: Any, size: int) -> np.ndarray:
    label = f"the result of the score {name}"
    if result is None:
        return np.full(size, np.nan)
    if labels.is_pandas(result):
        result = labels.by_number(label, result, "Put the scores in the order of the batch").to_numpy()
    entries = list(result) if np.iterable(result) and not isinstance(result, str | dict) else None
    if entries is None or len(entries) != size:
        raise ValueError(f"{label} must be a number or None for each of {size} completions; got {result!r:.80}")
    skipped = np.array([entry is None for entry in entries])
    scores = reading.numbers(label, [0 if entry is None else entry for entry in entries]).astype(float)
    if scores.size != size:
        raise ValueError(f"{label} must be one number for each completion; got shape {scores.shape}")
    if not (finite := np.isfinite(scores.ravel())).all():
        raise ValueError(f"{label} has {scores.flat[finite.argmin()]} at {finite.argmin()}; use None to skip an answer")
    return np.where(skipped, np.nan, scores.ravel())
