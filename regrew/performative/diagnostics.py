"""How good a deployed model is, how far it is from stable, and whether retraining would get there."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from regrew.core import checks, moments, programs
from regrew.core.params import as_params
from regrew.core.types import Array, Key, Params
from regrew.performative.deployment import drawn, frozen
from regrew.performative.retraining import retrained
from regrew.problems.base import BaseProblem
from regrew.problems.evaluation import evaluate
from regrew.prox import Regularizer

_ROUNDS = 10


class Risk(NamedTuple):
    mean: Array
    stderr: Array


def risk(problem: BaseProblem, regularizer: Regularizer | None, params: Params, key: Key, samples: int) -> Risk:
    """Returns the performative risk, E_{z~D(θ)} ℓ(θ, z) + G(θ)."""
    reward = evaluate(problem, params, key, samples)
    return Risk(-reward.mean + (0 if regularizer is None else regularizer.value(params)), reward.stderr)


def instability(problem: BaseProblem, regularizer: Regularizer | None, params: Params, key: Key, samples: int) -> Array:
    """Returns how far one round of retraining moves θ; the stable point is within that over 1 − its rate."""
    return _moves(problem, regularizer, params, key, samples, 1)[0]


def contraction_rate(
    problem: BaseProblem, regularizer: Regularizer | None, params: Params, key: Key, samples: int
) -> Array:
    """Returns the factor by which a round of retraining from θ multiplies the error: it converges if below 1.

    The rounds share their random numbers, so sampling noise does not hide the rate. Start away from the stable
    point: the result is 0 if the second round does not move.
    """
    moves = _moves(problem, regularizer, params, key, samples, _ROUNDS)
    last = jnp.maximum(jnp.cumprod(moves > 1e-3 * moves[0]).sum() - 1, 1)  # later moves are lost in rounding
    return jnp.where(moves[0] == 0, 0, moves[last] / moves[last - 1])


def _moves(
    problem: BaseProblem, regularizer: Regularizer | None, params: Params, key: Key, samples: int, rounds: int
) -> Array:
    """Returns the lengths of the rounds' moves, NaN from one that found no minimum."""
    still, lanes = frozen(problem, "samples", samples)

    def run(params: Params, key: Key, regularizer: Regularizer | None) -> Array:
        def retrain(params: Params, _: None) -> tuple[Params, Array]:
            losses, _report = drawn(still, lanes, params, key)
            move, trouble = retrained(lambda point: losses(point).sum(), regularizer, params)
            return optax.apply_updates(params, move), jnp.where(trouble, jnp.nan, moments.norm(move))

        return jax.lax.scan(retrain, params, length=rounds)[1]

    return programs.call(run, as_params(params), checks.key(key), regularizer, owner=problem)
