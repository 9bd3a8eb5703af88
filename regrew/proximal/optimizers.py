"""What `proximal` establishes about its optimizer: whether it can take a regularizer, and whether it has a metric."""

import enum
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from regrew.core.reports import find
from regrew.core.types import Method, Params, Tree
from regrew.prox.leaves import Leaves, flatten
from regrew.prox.sums import Sum
from regrew.proximal.linearity import Dependence, Flow
from regrew.proximal.updates import Rate

Factory = Callable[[Any], optax.GradientTransformation | optax.MultiSteps]

_READS_LOSS = "sets its step from the loss's value, which leaves out G"
_KEEPS_POINT = "keeps its own copy of the parameters, which the proximal map cannot reach"

# By the name of the state's class, since not every supported optax has them all.
_REFUSED = {
    "ScaleByLBFGSState": "lbfgs (scale_by_lbfgs) fits a smooth model, which a kink or a bound in G breaks",
    "ScaleByBacktrackingLinesearchState": f"scale_by_backtracking_linesearch {_READS_LOSS}",
    "ScaleByZoomLinesearchState": f"scale_by_zoom_linesearch {_READS_LOSS}",
    "MomoState": f"momo {_READS_LOSS}",
    "MomoAdamState": f"momo_adam {_READS_LOSS}",
    "COCOBState": f"cocob (scale_by_cocob) {_KEEPS_POINT}",
    "LookaheadState": f"lookahead {_KEEPS_POINT}",
    "MadgradState": f"madgrad (scale_by_madgrad) {_KEEPS_POINT}",
    "MechanicState": f"mechanize {_KEEPS_POINT}",
    "ScheduleFreeState": f"schedule_free (schedule_free_adamw, schedule_free_sgd) {_KEEPS_POINT}",
    "SAMState": "sam follows the gradient at another point than the one where G is taken",
    "DifferentiallyPrivateAggregateState": "dpsgd (differentially_private_aggregate) takes a gradient for each "
    "example. Aggregate them before proximal",
}
# These keep the first parameters only to measure a distance.
_MEASURE_DISTANCE = {"DoGState", "DoWGState", "ProdigyState", "ScaleByDistanceOverGradientsState"}


class Form(enum.Enum):
    """How an optimizer's update depends on the gradient."""

    SCALED = "a multiple of the gradient, as in SGD"
    AVERAGED = "a multiple of the gradient's moving average, entry by entry, as in Adam"
    CLIPPED = "the same, after clipping or another transform that does more than scale the gradient"
    GENERAL = "anything else"


def build(optimizer: Factory, learning_rate: Rate) -> Method:
    """Returns the optimizer at the given rate, as a transform that accepts extra arguments."""
    if isinstance(optimizer, optax.GradientTransformation) or not callable(optimizer):
        raise TypeError(
            "optimizer must be a function of the rate, such as optax.adam or "
            f"lambda rate: optax.sgd(rate, momentum=0.9); got {type(optimizer).__name__}"
        )
    transform = optimizer(learning_rate)
    if isinstance(transform, optax.MultiSteps):
        return Method(transform.init, transform.update)  # pyright: ignore
    if not isinstance(transform, optax.GradientTransformation):
        raise TypeError(f"optimizer must return an optax transform; got {type(transform).__name__}")
    return optax.with_extra_args_support(transform)


def examine(optimizer: Method, state: optax.OptState, params: Params, regularizer: Sum) -> Form:
    """Returns the optimizer's form on G's leaves. Raises if it would not reach the optimum of loss + G."""
    classes = _classes(state)
    if refused := [name for name in classes if name in _REFUSED]:
        raise _refusal(_REFUSED[refused[0]])

    def update(gradient: Tree, state: optax.OptState, params: Params, value: Any) -> tuple[Tree, optax.OptState]:
        return optimizer.update(gradient, state, params, value=value, grad=gradient, value_fn=lambda *_, **__: value)

    try:
        step = Flow(update, params, state, params, jnp.zeros(()))
    except TypeError, ValueError:  # It needs arguments of its own, which only `update` is given.
        step = None
    if _MEASURE_DISTANCE.isdisjoint(classes) and _uses_a_copy(optimizer, params, step):
        raise _refusal(f"it {_KEEPS_POINT}")
    if step is None:
        return Form.GENERAL
    gradient, _, _, value = step.inputs
    moves = flatten(step.outputs[0])
    if step.follow({"value": value}).reaches(moves.values()) and "ReduceLROnPlateauState" not in classes:
        raise _refusal(f"like polyak_sgd (scale_by_polyak), it {_READS_LOSS}")
    of_gradient = step.follow(flatten(gradient))
    frozen = {path for path in regularizer.paths if not of_gradient.reaches([moves[path]])}
    for block in regularizer.blocks:
        if len(block.paths) > 1 and not frozen.isdisjoint(block.paths):
            raise ValueError(
                f"the optimizer freezes {', '.join(sorted(frozen.intersection(block.paths)))}, which the "
                "regularizer couples with other leaves. Pick the trained leaves with .on"
            )
    return _form(step, [path for path in regularizer.paths if path not in frozen])


def adam_field(state: optax.OptState, name: str) -> Leaves:
    """Returns "mu", "nu" or "count" of the Adam states in `state`, for each path that they cover."""
    return Leaves(
        (path, adam.count if name == "count" else leaf)
        for adam in find(optax.ScaleByAdamState, state)
        for path, leaf in flatten(adam.nu if name == "nu" else adam.mu).items()
    )


def has_fixed_decay(update: Callable[..., Tree], gradient: Tree, state: optax.OptState) -> bool:
    """Says whether Adam's β₁ is a plain number other than 0. One that is traced or scheduled may turn out to be 0."""
    step = Flow(update, gradient, state)
    of_mean = step.follow(adam_field(step.inputs[1], "mu"), factors="fixed")
    return all(map(of_mean.is_linear, adam_field(step.outputs[1], "mu").values()))


def _uses_a_copy(optimizer: Method, params: Params, step: Flow | None) -> bool:
    """Says whether the state starts with a copy of the parameters on which an update may depend."""
    start = Flow(optimizer.init, params)
    copied = list(map(start.follow(flatten(start.inputs[0])).is_linear, jax.tree.leaves(start.outputs)))
    if step is None:
        return any(copied)
    copies = {str(index): leaf for index, leaf in enumerate(jax.tree.leaves(step.inputs[1])) if copied[index]}
    return step.follow(copies).reaches(jax.tree.leaves(step.outputs[0]))


def _form(step: Flow, paths: list[str]) -> Form:
    gradient, old = flatten(step.inputs[0]), step.inputs[1]
    moves, new = flatten(step.outputs[0]), step.outputs[1]
    mean, square = adam_field(new, "mu"), adam_field(new, "nu")
    moments = [*mean.values(), *square.values()]

    def linear(dependence: Dependence, variables: Leaves) -> bool:
        return all(path in variables and dependence.is_linear(variables[path], path) for path in paths)

    # Any other memory of gradients, such as momentum, adds to later steps what this step's slope does not show.
    floating = jax.tree.map(lambda leaf: jnp.issubdtype(leaf.dtype, jnp.floating), step.shapes[1])
    memory = itertools.compress(jax.tree.leaves(new), jax.tree.leaves(floating))
    of_gradient = step.follow(gradient, factors="scalar")
    if of_gradient.reaches(leaf for leaf in memory if leaf not in moments):
        return Form.GENERAL
    if not mean:
        return Form.SCALED if linear(of_gradient, moves) else Form.GENERAL
    of_mean, of_square = step.follow(adam_field(old, "mu")), step.follow(adam_field(old, "nu"))
    if step.follow(gradient, stop=moments).reaches(moves.values()) or of_square.reaches(mean.values()):
        return Form.GENERAL
    if not (linear(of_mean, mean) and linear(of_mean, moves)):
        return Form.GENERAL
    return Form.AVERAGED if linear(of_gradient, mean) else Form.CLIPPED


def _classes(state: optax.OptState) -> list[str]:
    """Returns the names of the named tuples in a state, outermost first."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: hasattr(node, "_fields"))
    named = [node for node in nodes if hasattr(node, "_fields")]
    return list(dict.fromkeys(name for node in named for name in [type(node).__name__, *_classes(tuple(node))]))


def _refusal(reason: str) -> ValueError:
    return ValueError(
        f"proximal cannot reach the optimum of loss + G with this optimizer: {reason}. "
        "Use another, such as optax.adam, or rg.fista for exact gradients"
    )
