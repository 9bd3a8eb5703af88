"""Brax and MuJoCo Playground environments, which have one form."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from regrew import spaces
from regrew.core import checks
from regrew.core.parts import Part, static
from regrew.core.types import Array, Key, Tree
from regrew.simulators.base import Functional, Outcome

_BRAX_EPISODE = 1000  # the default of `brax.envs.create`
_NEVER = 2**31 - 1
# The wrappers for training, whose work regrew does itself.
_RESETTING = {"AutoResetWrapper", "BraxAutoResetWrapper", "EvalWrapper"}
_RANDOMIZING = {
    "DomainRandomizationVmapWrapper": "_sys_v",
    "BraxDomainRandomizationVmapWrapper": "_mjx_model_v",
}
_BATCHING = {"VmapWrapper", *_RANDOMIZING}


class State(NamedTuple):
    own: Any
    variant: Array | None  # which of the randomized models this episode has


class Robot(Functional, Part):
    """`env` runs one episode and never resets. Under domain randomization, each episode draws one of `variants`.

    Those are the randomized arrays of the model, or None for the arrays that all variants share.
    """

    env: Any = static()
    actions: Any = static()
    horizon: int | None = static()
    seconds: float = static()  # of a step
    randomizer: Any = static()
    variants: list[Any]

    @staticmethod
    def of(env: Any) -> Robot:
        training, layers = checks.optional("brax.envs.wrappers.training", "robots"), _layers(env)
        single, settings = layers[-1], getattr(layers[-1], "_config", {})
        if settings.get("vision"):
            raise ValueError("a Playground environment with vision=True renders a fixed batch; use one without")
        length, repeat = settings.get("episode_length", _BRAX_EPISODE), settings.get("action_repeat", 1)
        timed, batching, randomizer, variants = False, None, None, []
        for layer in reversed(layers[:-1]):
            if (name := _library_name(layer)) in _BATCHING:
                batching = name
                if name in _RANDOMIZING:
                    randomizer, variants = layer, _variants(layer)
            elif name == "EpisodeWrapper":  # kept for its action repeat, but the clock counts the time
                timed, length, repeat = True, layer.episode_length, layer.action_repeat
                single = training.EpisodeWrapper(single, _NEVER, repeat)
            elif name not in _RESETTING:
                if batching:
                    raise ValueError(
                        f"{type(layer).__name__} stands outside {batching}, so it works on a batch, and regrew "
                        "batches episodes itself. Wrap the environment in it first"
                    )
                inner, single = single, copy.copy(layer)
                single.env = inner
        if repeat > 1 and not timed:
            single = training.EpisodeWrapper(single, _NEVER, repeat)
        with jax.ensure_compile_time_eval():
            seconds = float(getattr(layers[-1], "dt", 0.05)) * repeat
        return Robot(single, spaces.Box(-1, 1, (env.action_size,)), -(-length // repeat), seconds, randomizer, variants)

    @property
    def _on_warp(self) -> bool:
        return getattr(getattr(getattr(self.env, "mjx_model", None), "impl", None), "value", None) == "warp"

    @property
    def shardable(self) -> bool:
        return not self._on_warp  # whose lanes share one list of contacts

    def reset_one(self, key: Key) -> tuple[Tree, Tree]:
        variant = None
        if self.randomizer is not None:
            key, choice = jax.random.split(key)
            variant = jax.random.randint(choice, (), 0, len(jax.tree.leaves(self.variants)[0]))
        with self._model(variant):
            state = self.env.reset(jax.random.key_data(key))
        return State(state, variant), state.obs

    def step_one(self, state: State, action: Array, key: Key) -> Outcome:
        with self._model(state.variant):
            new = self.env.step(state.own, action)
        return Outcome(State(new, state.variant), new.obs, new.reward, new.done, False, new.info | new.metrics)

    def own_state(self, state: State) -> Tree:
        return state.own

    def differentiable(self) -> Robot:
        if self._on_warp:
            raise ValueError("MuJoCo Warp has no derivatives; use score_function")
        return self

    def frames(self, snapshots: list[Any], **options: Any) -> tuple[list[np.ndarray], float]:
        if hasattr(snapshots[0], "pipeline_state"):  # which is all that Brax's renderer takes
            snapshots = [state.pipeline_state for state in snapshots]
        return self.env.render(snapshots, **options), 1 / self.seconds

    @contextlib.contextmanager
    def _model(self, variant: Array | None) -> Iterator[None]:
        """Puts a variant's model in the environment while it is traced, as the library's own wrapper does."""
        if variant is None:
            yield
            return
        shared, structure = jax.tree.flatten(_models(self.randomizer))
        leaves = (same if own is None else own[variant] for same, own in zip(shared, self.variants, strict=True))
        with self.randomizer.v_env_fn(structure.unflatten(leaves)):
            yield


def is_robot(env: Any) -> bool:
    return any(kind.__module__.split(".")[0] in ("brax", "mujoco_playground") for kind in type(env).__mro__)


def _layers(env: Any) -> list[Any]:
    """Returns the wrappers from the outside in, and last the environment."""
    return [env] if env.unwrapped is env else [env, *_layers(env.env)]


def _library_name(wrapper: Any) -> str | None:
    """Returns the name of the training wrapper that this is, or derives from."""
    known = {"EpisodeWrapper", *_RESETTING, *_BATCHING}
    return next((kind.__name__ for kind in type(wrapper).__mro__ if kind.__name__ in known), None)


def _models(randomizer: Any) -> Tree:
    return getattr(randomizer, _RANDOMIZING[str(_library_name(randomizer))])


def _variants(randomizer: Any) -> list[Any]:
    def is_none(axis: Any) -> bool:
        return axis is None

    def varying(axis: int | None, part: Tree) -> list[Any]:
        return [None if axis is None else jax.numpy.moveaxis(leaf, axis, 0) for leaf in jax.tree.leaves(part)]

    axes, structure = jax.tree.flatten(randomizer._in_axes, is_none)
    parts = structure.flatten_up_to(_models(randomizer))
    return [leaf for axis, part in zip(axes, parts, strict=True) for leaf in varying(axis, part)]
