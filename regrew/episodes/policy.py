"""A policy: from an observation, through a network, to a distribution over the action space."""

import dataclasses
import operator
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from regrew import distributions, spaces
from regrew.core import checks, programs
from regrew.core.params import LATEST_DESIGN, Design, PolicyParams, design_of, mark_of, require_known_design
from regrew.core.parts import Part, static
from regrew.core.types import Array, Key, Tree
from regrew.episodes import actions, networks
from regrew.episodes.observations import View, flat, privileged_names
from regrew.problems.lanes import Lanes
from regrew.prox.leaves import matcher
from regrew.simulators.base import Simulator

_STUCK = 3  # spreads outside the box, where one action in 700 still falls inside


class Policy(Part):
    """See `episodes` for the fields. Weights of an earlier design of the default network go to `earlier`."""

    actions: spaces.Space = static()
    view: View = static()
    critic_view: View = static()
    network: networks.Network = static()
    design: Design = static()
    normalize: bool = static()
    learn_std: bool = static()
    mask: Callable[[Tree], Array] | None = static()
    carry: Tree
    log_std: Any
    earlier: Policy | None = None
    ours: bool = static(default=True)  # whether the distribution is ours, and not one that the network returns

    @staticmethod
    def of(
        env: Simulator, network: Any, *, std: Any, normalize: bool | None, mask: Any, frozen: Any, **fields: Any
    ) -> Policy:
        example = env.example()
        hidden = privileged_names(example, fields.pop("privileged"))
        if mask is None and isinstance(example, dict) and "action_mask" in example:
            mask = operator.itemgetter("action_mask")
        if mask is not None and not isinstance(env.actions, spaces.Discrete | spaces.MultiDiscrete):
            raise ValueError(f"an action mask needs Discrete or MultiDiscrete actions; got {env.actions}")
        if network is None and fields["carry"] is not None:
            raise ValueError("carry is the first state of a recurrent network, and no network was given")
        if (trunk := fields.pop("trunk")) is not None and network is None:
            raise ValueError("a trunk gives its features to a network of your own, and none was given")
        fields |= {"mask": mask, "log_std": actions.first_log_std(env.actions, std)}

        def designed(design: Design, hidden: tuple[str, ...]) -> Policy:
            states = env.observations if design.network >= env.one_hot_since else None
            view = View(example, states, hidden, arranged=design.network > 1)
            made = networks.pure(network or networks.default_policy(design.network, view, env.actions))
            made = made if trunk is None else networks.on_trunk(networks.pure(trunk), made)
            made = made if frozen is None else networks.with_frozen(made, matcher(frozen))
            standard = network is None and states is None if normalize is None else normalize
            return Policy(env.actions, view, view.whole(env.observations), made, design, standard, **fields)

        if network is None:
            policy = dataclasses.replace(designed(LATEST_DESIGN, hidden), earlier=designed(Design(), ()))
        else:
            policy = designed(Design(), hidden)
        first = jax.eval_shape(lambda: policy._first_excess(policy.view.blank()))  # does the network fit?
        if network is None:
            return policy
        if first is not None:
            policy._warn_if_stuck(env)
        if trunk is not None:
            shared = jax.eval_shape(lambda: policy.for_critic(policy.init(jax.random.key(0)), policy.view.blank()))
            policy = dataclasses.replace(policy, critic_view=View(shared, None))
        return dataclasses.replace(policy, ours=policy._has_our_distribution())

    def init(self, key: Key) -> PolicyParams:
        inputs = self._blank_inputs()
        weights, untrained = self.network.init(key, *inputs)
        statistics: dict[str, Any] = mark_of(self.design) | (
            {"network": untrained} if jax.tree.leaves(untrained) else {}
        )
        if self.normalize:
            statistics["observations"] = self.view.first_statistics()
        log_std = None
        if self.log_std is not None and self.learn_std:
            output = jax.eval_shape(lambda: self._bare_mean(self.network.apply(weights, untrained, *inputs)))
            log_std = None if output is None else jnp.asarray(self.log_std)
        return PolicyParams(weights, log_std, statistics or None)

    def of_design(self, params: PolicyParams) -> Policy:
        """Returns the policy under whose rules these weights were trained."""
        if not isinstance(params, PolicyParams):
            raise TypeError(f"a policy's params come from problem.init(key); got {type(params).__name__}")
        require_known_design(params)
        return self if self.earlier is None or design_of(params) == self.design else self.earlier.of_design(params)

    def __call__(self, params: PolicyParams, carry: Tree, observation: Tree) -> tuple[Tree, Any]:
        """Returns the next carry and the distribution, for one observation."""
        if (own := self.of_design(params)) is not self:
            return own(params, carry, observation)
        untrained, inputs = self._inputs(params, observation)
        if self.carry is None:
            output = self.network.apply(params.weights, untrained, inputs)
        else:
            following, output = self.network.apply(params.weights, untrained, carry, inputs)
            carry = jax.tree.map(lambda new, old: new.astype(old.dtype), following, jax.tree.map(jnp.asarray, carry))
        if hasattr(output, "log_prob"):
            return carry, output
        if isinstance(self.actions, spaces.Box):
            log_std = self.log_std if params.log_std is None else params.log_std
            return carry, actions.gaussian(self.actions, output, log_std, scaled=self.design.actions > 1)
        return carry, self.choices(observation, output)

    def choices(self, observation: Tree, logits: Array) -> Any:
        """Returns the distribution of discrete actions that has these logits, under the observation's mask."""
        return actions.choices(self.actions, logits, self.mask and self.mask(self.view.visible(observation)))

    def for_critic(self, params: PolicyParams, observation: Tree) -> Tree:
        """Returns a critic's observation: the whole one, or else the trunk's features and the privileged entries.

        No gradient flows back through them, so θ follows J − G alone.
        """
        if self.network.trunk is None:
            return observation
        features = self.network.trunk(params.weights, *self._inputs(params, observation))
        return jax.lax.stop_gradient(flat([features, *(observation[name] for name in self.view.hidden)]))

    def statistics(
        self, params: PolicyParams, observations: Tree, weights: Array, lanes: Lanes, recency: int = 0
    ) -> Tree:
        """Returns the statistics after seeing (time, lanes) observations, or None if it keeps none."""
        if not (own := self.of_design(params)).normalize:
            return None
        updated = own.view.updated(params.statistics["observations"], observations, weights, lanes, recency)
        return params.statistics | {"observations": updated}

    def _inputs(self, params: PolicyParams, observation: Tree) -> tuple[Tree, Tree]:
        """Returns the network's untrained arrays, and the observation as it sees it."""
        statistics, view = jax.lax.stop_gradient(params.statistics or {}), self.view
        inputs = view.standard(statistics["observations"], observation) if self.normalize else view.encode(observation)
        return statistics.get("network", {}), inputs

    def _bare_mean(self, output: Any) -> Array | None:
        """Returns the network's output if it is a bare mean, and None if it brings its own spread."""
        output = output if self.carry is None else output[1]
        return output if isinstance(output, jax.Array) else None

    def _has_our_distribution(self) -> bool:
        found = []

        def run(*inputs: Tree) -> None:
            output = self.network.apply(*self.network.init(jax.random.key(0), *inputs), *inputs)
            found.append(not hasattr(output, "log_prob"))

        jax.eval_shape(lambda: run(*self._blank_inputs()))
        return found[0]

    def _blank_inputs(self) -> tuple[Tree, ...]:
        encoded = self.view.encode(self.view.blank())
        return (encoded,) if self.carry is None else (self.carry, encoded)

    def _first_excess(self, observation: Tree) -> Array | None:
        """Returns the spreads by which fresh weights miss a box that 0 is outside of; None for other actions."""
        _, first = self(self.init(jax.random.key(0)), self.carry, observation)
        if not isinstance(first, distributions.ClippedNormal) or not isinstance(self.actions, spaces.Box):
            return None
        away = (self.actions.low > 0) | (self.actions.high < 0)
        excess = jnp.abs(first.mean - jnp.clip(first.mean, first.low, first.high)) / jnp.exp(first.log_std)
        return jnp.where(away & (self.actions.low < self.actions.high), excess, 0).max() if away.any() else None

    def _warn_if_stuck(self, env: Simulator) -> None:
        """It is no error, since the user may be about to load other weights."""

        def excess() -> Any:
            first = jax.tree.map(lambda leaf: leaf[0], env.reset_lanes(jax.random.split(jax.random.key(0), size))[1])
            return self._first_excess(first)

        size = env.capacity or 1
        if not programs.tracing(()) and not checks.is_traced(found := programs.call(excess)) and found > _STUCK:
            assert isinstance(self.actions, spaces.Box)
            centre, scale = (np.array2string(x.squeeze()) for x in (self.actions.centre, self.actions.scale))
            warnings.warn(
                f"the network's first mean is {found:.0f} spreads outside the actions {self.actions}, so every action "
                f"sits at a bound, where nothing is learned. Its output is the action itself: return {centre} + "
                f"{scale} * output, or leave the network to regrew",
                stacklevel=5,
            )
