"""A language model's answers to prompts, as a problem.

An answer x earns score(x) − β·(log π_θ(x) − log π_ref(x)), whose mean is the score's less β·KL(π_θ ‖ π_ref). Each
token is a decision of the surrogate. The reference is read once, at the draw; as θ moves, the penalty changes by the
tokens' log-ratios, which the surrogate has already.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from regrew.core import checks, moments, programs
from regrew.core.arrays import named_shapes
from regrew.core.params import as_params
from regrew.core.parts import static
from regrew.core.reports import Report
from regrew.core.types import Array, Key, Metrics, Params, Scalar, Tree
from regrew.distributions.sequences import Sequences
from regrew.lm import exporting, likelihood, sampling
from regrew.lm.likelihood import Texts
from regrew.lm.model import Model
from regrew.lm.network import Weights
from regrew.lm.prompts import Prompts
from regrew.lm.scoring import Scorer, decoded
from regrew.problems import base, surrogate
from regrew.problems.data import Rows
from regrew.problems.lanes import Lanes

_COSTS = ("kl", "length")


class Answers(NamedTuple):
    """The samples that `rg.draw` returns."""

    row: Array  # the prompt's number
    tokens: Array  # padded after the end token
    length: Array  # with the end token


class Draw(NamedTuple):
    """Arrays are (prompts, answers, ...)."""

    rows: Array  # (prompts,)
    texts: Texts
    log_probs: Array  # of each token
    scores: Array  # each function's, and 0 for None
    given: Array  # False for None
    score: Array
    kl: Array | None

    @property
    def scored(self) -> Array:
        return self.given.any(-1)


class Batch(NamedTuple):
    """Arrays are (prompts, answers, ...)."""

    lanes: Lanes
    texts: Texts
    log_probs: Array
    scored: Array
    values: Array  # reward and costs, as drawn
    advantages: Array
    tokens_per_prompt: Array  # a scalar


class LanguageProblem(base.BaseProblem):
    """What `rg.lm.problem` returns; see there. A batch size counts prompts."""

    model: Model
    prompts: Prompts
    kl: Scalar | None
    scorer: Scorer = static()
    samples_per_input: int = static()
    length: int = static()
    lora: int | None = static()
    temperature: float = static()
    cost: str | tuple[str, ...] | None = static()
    template: tuple[tuple[str, Any], ...] = static()
    baseline: bool = static(default=True)
    greedy: bool = static(default=False)

    def __repr__(self) -> str:
        trained = "all weights" if self.lora is None else f"adapters of rank {self.lora}"
        return f"LanguageProblem({self.model}, {self.prompts.size:,} prompts, {trained})"

    def init(self, key: Key) -> Weights:
        """Returns the parameters of the pretrained model: adapters that add nothing, or differences of 0."""
        return self.model.network.init(checks.key(key), self.lora)

    def generate(self, params: Params, prompts: Any, key: Key, *, greedy: bool = False) -> list[str]:
        """Returns the text of one answer to each prompt, in order.

        Args:
            params: The parameters.
            prompts: In any form that `rg.lm.problem` takes.
            key: A PRNG key.
            greedy: Take the likeliest token at each step.
        """
        other = dataclasses.replace(self.on(prompts), samples_per_input=1, greedy=greedy)

        def run(params: Params, key: Key) -> Texts:
            return other._answered(params, key, Lanes(other.prompts.size))[1]

        texts = jax.device_get(programs.call(run, as_params(params), checks.key(key)))
        ids = [row[:length].tolist() for row, length in zip(texts.tokens[:, 0], texts.lengths[:, 0], strict=True)]
        return decoded(self.model.tokenizer, ids)

    def evaluate(self, params: Params, prompts: Any, key: Key, *, greedy: bool = False) -> Metrics:
        """Answers each of these prompts `samples_per_input` times, or once if `greedy`.

        Args:
            params: The parameters.
            prompts: In any form that `rg.lm.problem` takes, with the columns that the reward functions read.
            key: A PRNG key.
            greedy: Take the likeliest token at each step. "kl" is then those answers' log-ratio to the reference.

        Returns:
            The history's metrics, and "stderr", the standard error of the score over prompts.
        """
        other = dataclasses.replace(self.on(prompts), greedy=greedy)
        other = dataclasses.replace(other, samples_per_input=1) if greedy else other
        lanes = Lanes(other.prompts.size)

        def run(params: Params, key: Key) -> Metrics:
            draw = other._drawn(params, key, lanes)
            scores = _filled(draw.score, draw.scored, lanes).mean(1)
            stderr = scores.std(ddof=1) / lanes.size**0.5 if lanes.size > 1 else jnp.array(jnp.inf)
            return other._metrics(draw, lanes) | {"stderr": stderr}

        return programs.call(run, as_params(params), checks.key(key))

    def on(self, prompts: Any) -> Self:
        """Returns the same problem on other prompts, sharing the frozen model."""
        return dataclasses.replace(self, prompts=Prompts.of(prompts, self.model, self.length, dict(self.template)))

    def distribution(self, params: Params, prompt: Any) -> Sequences:
        """Returns the distribution of the answer's tokens for one string or chat."""
        tokens, network = self.on([prompt]).prompts.tokens[0], self.model.network.tuned(self._checked(params))
        return Sequences(network, tokens, self.length, self.model.end, temperature=self.temperature)

    def export(
        self, params: Params, folder: str | os.PathLike[str], *, merge: bool = True, dtype: Any = "float32"
    ) -> None:
        """Writes the tuned model to a folder.

        Args:
            params: The parameters.
            folder: It is made if need be. An earlier export of the same kind is overwritten.
            merge: True writes a whole checkpoint, for `transformers` or `rg.lm.load`. False writes only the
                parameters, for `restore`: adapters as PEFT reads them, or else the differences that are not 0.
            dtype: Of a whole checkpoint. "bfloat16" halves it, and rounds away changes below a 500th of a weight.
        """
        params = self._checked(params)
        if merge:
            exporting.write_merged(self.model, params, folder, dtype)
        elif self.lora is None:
            exporting.write_difference(self.model, params, folder)
        else:
            exporting.write_adapter(self.model, params, folder, self.lora)

    def restore(self, folder: str | os.PathLike[str]) -> Weights:
        """Returns the parameters that `export(..., merge=False)` wrote."""
        like = self.init(jax.random.key(0))
        if self.lora is None:
            return exporting.read_difference(like, folder)
        return exporting.read_adapter(self.model, like, folder)

    @property
    def traits(self) -> base.Traits:
        return base.Traits(
            differentiable=False,
            python_score=True,
            rows=self.prompts.size,
            samples_per_row=self.samples_per_input,
            tokens=self.length,
            learning_rate=self.model.network.learning_rate(self.lora),
        )

    def draw(self, params: Params, memory: Tree, key: Key, lanes: Lanes) -> tuple[Batch, Tree, Report]:
        draw = self._drawn(params, key, lanes)
        # A batch in which nothing was scored teaches nothing, and is no reason to stop.
        reward, cost = jnp.where(_share(draw.scored, lanes) > 0, self._reward(draw, lanes), 0), self._cost(draw)
        values = base.channels(reward, cost)
        counted = jnp.ones(values.shape, bool).at[..., 0].set(draw.scored)
        advantages, tokens = self._advantages(values, counted, lanes), lanes.mean(draw.texts.lengths.sum(1))
        batch = Batch(lanes, draw.texts, draw.log_probs, draw.scored, values, advantages, tokens)
        reward, cost = jax.tree.map(lambda values: _share(values, lanes), (reward, cost))
        report = base.draw_report(reward, cost, lanes.size * self.samples_per_input)
        return batch, memory, report._replace(metrics=self._metrics(draw, lanes) | report.metrics)

    def surrogate(self, params: Params, batch: Batch, weighting: surrogate.Weighting) -> surrogate.Terms:
        lengths = batch.lanes.masked(batch.texts.lengths)
        if weighting.fresh:  # an answer with no advantage adds nothing to the gradient, so it is not read
            lengths = jnp.where(batch.advantages.any(-1), lengths, 0)
        texts = batch.texts._replace(lengths=lengths)
        log_probs: Any = likelihood.tuned_log_probs(self.temperature, self.model.network, self._checked(params), texts)
        ratios = surrogate.log_ratio(log_probs, batch.log_probs, weighting)
        ratios = jnp.where(jnp.arange(self.length) < lengths[..., None], ratios, 0)

        def gain(ratios: Array, advantages: Array, scored: Array) -> Array:  # of one prompt's answers
            change = None if weighting.fresh else self._change(ratios.T, scored)
            return surrogate.gain(ratios.T, advantages[None], change, weighting)

        values = (batch.values + jax.vmap(gain)(ratios, batch.advantages, batch.scored)).mean(1)
        return surrogate.terms(batch.lanes, values, jax.lax.collapse(ratios, 1).T, batch.tokens_per_prompt)

    def samples(self, params: Params, key: Key, lanes: Lanes) -> base.Samples:
        draw = self._drawn(params, key, lanes)
        x = Answers(jnp.broadcast_to(draw.rows[:, None], draw.score.shape), draw.texts.tokens, draw.texts.lengths)
        samples = base.Samples(x, draw.log_probs.sum(-1), self._reward(draw, lanes), self._cost(draw))
        return samples if self.samples_per_input > 1 else jax.tree.map(lambda leaf: leaf[:, 0], samples)

    def _checked(self, params: Params) -> Weights:
        expected = jax.eval_shape(lambda: self.init(jax.random.key(0)))
        if not isinstance(params, dict) or named_shapes(params) != named_shapes(expected):
            raise ValueError(f"params must be shaped like problem.init(key), for this model and lora={self.lora}")
        return {name: checks.floating(params[name]).astype(like.dtype) for name, like in expected.items()}

    def _answered(self, params: Params, key: Key, lanes: Lanes) -> tuple[Array, Texts, Array]:
        row_key, key = jax.random.split(key)
        rows = Rows(jnp.arange(self.prompts.size), self.prompts.size).take(row_key, lanes)
        keys = jax.vmap(lambda key: jax.random.split(key, self.samples_per_input))(lanes.keys(key))
        network = self.model.network.tuned(jax.lax.stop_gradient(self._checked(params)))
        tokens, mask, end = self.prompts.tokens[rows], self.prompts.mask[rows], self.model.end
        return rows, *sampling.answers(network, tokens, mask, keys, self.length, end, self.temperature, self.greedy)

    def _drawn(self, params: Params, key: Key, lanes: Lanes) -> Draw:
        rows, texts, log_probs = self._answered(params, key, lanes)
        scores, given = self.scorer(self.prompts.table, rows, texts.tokens, texts.lengths, lanes.real())
        # A model that gives NaN still draws tokens, and its step must fail.
        score = (scores * np.array(self.scorer.weights, scores.dtype)).sum(-1) + 0 * log_probs.sum(-1)
        if self.kl is None:
            return Draw(rows, texts, log_probs, scores, given, score, None)
        # At the pretrained model the two passes would differ by rounding alone, which Adam would take for a signal.
        changed = self.model.network.is_changed_by(self._checked(params))
        wanted = texts._replace(lengths=jnp.where(changed, texts.lengths, 0))
        ratios = log_probs - likelihood.log_probs(self.temperature, self.model.network, wanted)
        return Draw(rows, texts, log_probs, scores, given, score, jnp.where(changed, ratios.sum(-1), 0))

    def _reward(self, draw: Draw, lanes: Lanes) -> Array:
        penalty = 0 if self.kl is None or draw.kl is None else self.kl * draw.kl
        return _filled(draw.score - penalty, draw.scored, lanes)

    def _cost(self, draw: Draw) -> Array | None:
        return self._chosen_costs(kl=draw.kl, length=draw.texts.lengths.astype(float))

    def _chosen_costs(self, **costs: Any) -> Array | None:
        if isinstance(self.cost, tuple):
            return jnp.stack([costs[name] for name in self.cost], -1)
        return None if self.cost is None else costs[self.cost]

    def _change(self, ratios: Array, scored: Array) -> Array | None:
        """Returns how each token's reward and costs have changed since the draw, (length, answers, channels).

        Its log-ratio to the reference has grown by log w. Adding 1/w − 1, whose weighted mean is 0, takes out the
        slope at w = 1, which is all noise.
        """
        if self.kl is None:
            return None
        growth = surrogate.divergence(-ratios)
        return base.channels(-self.kl * growth * scored, self._chosen_costs(kl=growth, length=jnp.zeros_like(growth)))

    def _advantages(self, values: Array, counted: Array, lanes: Lanes) -> Array:
        """Subtracts the mean of the other answers that count: those to the same prompt, if it has several."""
        if not self.baseline or self.samples_per_input == lanes.size == 1:
            return jnp.where(counted, values, 0)

        def total(values: Array) -> Array:
            values = jnp.where(counted, values, 0)
            return values.sum(1, keepdims=True) if self.samples_per_input > 1 else lanes.sum(values)

        count = total(jnp.ones_like(values))
        mean = moments.centre(values, lambda values: total(values) / jnp.maximum(count, 1))
        return jnp.where(counted, moments.difference(values, mean) * count / jnp.maximum(count - 1, 1), 0)

    def _metrics(self, draw: Draw, lanes: Lanes) -> Metrics:
        tokens, lengths, scored = draw.texts.tokens, draw.texts.lengths, draw.scored
        highest, lowest = (
            draw.score.max(1, where=scored, initial=-jnp.inf),
            draw.score.min(1, where=scored, initial=jnp.inf),
        )
        metrics = {
            "reward": _share(self._reward(draw, lanes), lanes),
            "score": _mean(draw.score, scored, lanes),
            "length": _share(lengths, lanes),
            "cut_off": _share(~jnp.isin(tokens, np.array(self.model.end, np.int32)).any(-1), lanes),
            "tied": _share((highest <= lowest)[:, None], lanes),
            "unscored": _share(~scored, lanes),
        }
        if len(names := self.scorer.names) > 1:
            each = _mean(draw.scores, draw.given, lanes)
            metrics |= {f"score/{name}": each[place] for place, name in enumerate(names)}
        return metrics if draw.kl is None else metrics | {"kl": _share(draw.kl, lanes)}


def _share(values: Array, lanes: Lanes) -> Array:
    """Returns the mean over all answers."""
    return lanes.mean(values.astype(float).mean(1))


def _mean(values: Array, counted: Array, lanes: Lanes) -> Array:
    """Returns the mean over the answers that count, or NaN if none does."""
    return _share(jnp.where(counted, values, 0), lanes) / _share(counted, lanes)


def _filled(values: Array, counted: Array, lanes: Lanes) -> Array:
    """Gives an answer that does not count the mean of those that do, so that it changes no mean."""
    return jnp.where(counted, values, _mean(values, counted, lanes))


def problem(
    model: Model,
    prompts: Any,
    score: Callable[..., Any] | Sequence[Callable[..., Any]],
    *,
    samples_per_input: int = 8,
    length: int = 256,
    kl: Scalar | None = 0.0,
    lora: int | None = 8,
    temperature: float = 1.0,
    cost: str | Sequence[str] | None = None,
    weights: Sequence[float] | None = None,
    callback: Callable[..., Any] | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> LanguageProblem:
    """Maximize E[score] − kl·KL(π_θ ‖ π_ref) over a model's answers, where π_ref is the model as it was given.

    The history gains "score", "kl" (in nats for a whole answer), "length", and the shares "cut_off" (answers with no
    end token), "tied" (prompts whose answers all score the same) and "unscored".

    Args:
        model: From `rg.lm.load` or `rg.lm.Model`.
        prompts: Strings, chats, or rows with a "prompt" column: a list of dicts, a frame or a `datasets.Dataset`.
        score: A reward function as TRL calls it, `score(prompts=, completions=, completion_ids=, **columns)`, or a
            list of them, which are added. It returns a number for each completion, or None to skip it. An answer
            that every function skips is left out.
        samples_per_input: Answers to each prompt. Each one's baseline is the mean of the others.
        length: The most tokens in an answer.
        kl: The penalty's weight; it may be traced. None also spares the pass that measures the KL.
        lora: The rank of the adapters on every linear layer. With None, the parameters are every weight's difference
            from its pretrained value, so `rg.prox.l1` changes few of them.
        temperature: Divides the logits, the reference's too.
        cost: "kl", "length" or a list of both: what a `limit` bounds the mean of.
        weights: One for each reward function.
        callback: Called on every batch with a reward function's arguments and `scores=`, to look at the texts.
        chat_template_kwargs: Passed to the chat template, such as `{"enable_thinking": False}`.

    Returns:
        A problem with `init`, `generate`, `evaluate` and `export`. A batch size counts prompts.

    >>> import regrew as rg
    >>> def brief(completions, **_):
    ...     return [-len(text) for text in completions]
    >>> model = rg.lm.load("HuggingFaceTB/SmolLM2-135M-Instruct")  # doctest: +SKIP
    >>> task = rg.lm.problem(model, ["A fact:"], brief, kl=0.05)  # doctest: +SKIP
    >>> run = rg.train(rg.auto(task), task.init(jax.random.key(0)), jax.random.key(1), 20)  # doctest: +SKIP
    """
    if not isinstance(model, Model):
        raise TypeError(f"model must come from rg.lm.load or rg.lm.Model; got {model!r:.80}")
    length, lora = checks.count("length", length), None if lora is None else checks.count("lora", lora)
    if kl is not None:
        checks.require("kl", kl, lambda x: (x.ndim == 0) & (x >= 0) & np.isfinite(x), "a non-negative number")
    checks.positive("temperature", temperature)
    costs = () if cost is None else tuple(cost) if isinstance(cost, list | tuple) else (cost,)
    for name in costs:
        checks.one_of("cost", name, _COSTS)
        if name == "kl" and kl is None:
            raise ValueError('cost="kl" needs the KL to be measured; pass kl=0.0 in place of None')
    template = dict(chat_template_kwargs or {})
    made = LanguageProblem(
        dataclasses.replace(model, network=model.network.prepared(lora)),
        Prompts.of(prompts, model, length, template),
        kl if kl is None or checks.is_traced(kl) else float(kl),
        Scorer.of(score, weights, callback, model.tokenizer),
        checks.count("samples_per_input", samples_per_input),
        length,
        lora,
        float(temperature),
        cost if isinstance(cost, str) else tuple(map(str, costs)) or None,
        tuple(template.items()),
    )
    jax.eval_shape(made.init, jax.random.key(0))  # refuses adapters on a model that takes none
    return made
