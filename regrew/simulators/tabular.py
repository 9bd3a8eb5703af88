"""A tabular model as an environment."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from regrew import spaces
from regrew.core import checks
from regrew.core.types import Array, Key
from regrew.mdp import Tabular
from regrew.simulators.env import Env


def from_tabular(mdp: Tabular) -> Env:
    def reset(mdp: Tabular, key: Key) -> tuple[Array, Array]:
        state = mdp.sample_start(key)
        return state, state

    def step(mdp: Tabular, terminal: Array, state: Array, action: Array, key: Key) -> tuple[Array, ...]:
        following, reward = mdp.sample_transition(state, action, key)
        return following, following, reward, terminal[following]

    # With a discount, costs and entropy go on in a terminal state, as they do for `mdp.solve`.
    terminal = mdp.terminal if mdp.undiscounted else jnp.zeros(mdp.n_states, bool)
    actions, states = spaces.Discrete(mdp.n_actions), spaces.Discrete(mdp.n_states)
    return Env(Partial(reset, mdp), Partial(step, mdp, terminal), actions, None, observations=states)


def available_actions(mdp: Tabular, mask: Callable[[Array], Array] | None) -> Callable[[Array], Array] | None:
    """Returns the user's mask, less the actions that the model does not offer."""
    if not checks.is_traced(mdp.rewards) and np.isfinite(np.asarray(mdp.rewards)).all():
        return mask

    def allowed(state: Array) -> Array:
        offered = mdp.available[state.argmax() if state.ndim else state]  # a state may come one-hot
        return offered if mask is None else offered & jnp.asarray(mask(state), bool)

    return allowed
