"""Predictions of every action's reward in each row of a log, for the doubly robust estimate."""

import copy
from typing import Any

import jax
import numpy as np

from regrew.core import checks
from regrew.core.types import Array, Tree
from regrew.problems.data import as_column, entries

_FOLDS = 5
_MOST_ACTIONS = 10_000  # that get a model each


def predictions(model: Any, x: Tree, action: Any, rewards: Array) -> Array:
    """Returns a table of (rows, actions): the user's own, checked, or one from cross-fitting their model."""
    if not entries(x):
        raise ValueError("with a reward model, x must be a dict, a tuple or a frame that holds the actions")
    checks.one_of("action", action, list(entries(x)))
    actions, name = x[action], f"x[{action!r}]"
    if getattr(actions, "ndim", None) != 1 or actions.dtype.kind not in "iu":
        raise ValueError(f"{name} must hold one integer for each row, the number of its action")
    checks.require(name, actions.min(), lambda least: least >= 0, "numbered from 0")
    if hasattr(model, "fit"):
        if checks.is_traced((x, rewards)):
            raise TypeError("a reward model cannot be fitted inside jit or vmap; pass its predictions")
        contexts = jax.tree.leaves([part for place, part in entries(x).items() if place != action])
        features = np.column_stack([np.reshape(part, (len(actions), -1)) for part in contexts or [0 * actions]])
        model = _cross_fitted(model, features.astype(float), np.asarray(actions), np.asarray(rewards, float))
    table = checks.precise(as_column("reward_model", model, floats=True))
    if table.ndim != 2 or len(table) != len(actions):
        raise ValueError(
            f"reward_model must have the shape (rows, actions), with {len(actions)} rows; got {table.shape}"
        )
    checks.require("reward_model's largest prediction", abs(table).max(), np.isfinite, "finite")
    checks.require(
        name, actions.max(), lambda most: most < table.shape[1], f"below {table.shape[1]}, as reward_model has"
    )
    return table


def _cross_fitted(model: Any, features: np.ndarray, actions: np.ndarray, rewards: np.ndarray) -> np.ndarray:
    """Predicts each fifth of the rows from the others. An action that those never took gets the worst reward."""
    if (count := actions.max() + 1) > _MOST_ACTIONS:
        raise ValueError(f"a model is fitted for at most {_MOST_ACTIONS:,} actions, numbered from 0; got {count - 1:,}")
    folds = np.random.default_rng(0).permutation(len(actions)) % _FOLDS
    worst, span = rewards.min(), np.ptp(rewards) or 1.0
    targets, table = (rewards - worst) / span, np.zeros((len(actions), count))
    for fold in np.unique(folds):
        held = folds == fold
        for action in np.unique(actions[~held]):
            used = ~held & (actions == action)
            table[held, action] = _predicted(model, features[used], targets[used], features[held])
    return worst + span * table.clip(0, 1)


def _predicted(model: Any, features: np.ndarray, targets: np.ndarray, others: np.ndarray) -> Any:
    """A classifier's prediction is the mean of its classes, the distinct rewards."""
    values, classes = np.unique(targets, return_inverse=True)
    if len(values) == 1:
        return values[0]
    model = copy.deepcopy(model)
    if hasattr(model, "predict_proba"):
        model.fit(features, classes)
        return model.predict_proba(others) @ values
    model.fit(features, targets)
    return np.ravel(model.predict(others))
