"""`export`: convert a policy's mode, shrink it, check it against JAX, and write it."""

from __future__ import annotations

import json
import os
import pathlib
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from regrew.core import checks
from regrew.core.arrays import named
from regrew.core.closures import hoist
from regrew.core.params import PolicyParams, as_params
from regrew.core.types import Array, Key, Tree
from regrew.episodes import convolution
from regrew.episodes.moments import Moments
from regrew.episodes.policy import Policy
from regrew.episodes.problem import episodes_in
from regrew.problems.base import BaseProblem
from regrew.problems.evaluation import Evaluation, evaluate

_OPSET = 20
_PROBES = 64  # made-up observations on which the file must agree with JAX
_TOLERANCE = 1e-4  # of an output's largest size
_TIES = 2  # probes whose choice rounding may tip


class Exported(NamedTuple):
    """What `export` wrote.

    Attributes:
        path: The file.
        size: Its bytes.
        inputs: The names of its inputs.
        outputs: The names of its outputs.
        mode: The return and the cost of the policy in the file, as `evaluate` gives them; None if not asked for.
    """

    path: pathlib.Path
    size: int
    inputs: list[str]
    outputs: list[str]
    mode: Evaluation | None


def export(
    problem: BaseProblem,
    params: PolicyParams,
    path: str | os.PathLike[str],
    *,
    samples: int = 16,
    key: Key | None = None,
) -> Exported:
    """Writes a policy's mode as an ONNX file: raw observations in, actions out. It needs the extra `export`.

    The file holds the observation statistics, the mask and the action bounds. Inputs and units whose weights are all
    zero are removed from dense layers. Every array has a first axis for the batch. The input is "observation", or for
    a dict "observation/name" for each entry that the policy sees, and the output is "action". A recurrent policy also
    takes "carry" and gives "next_carry", likewise for each part, and the file's metadata has each one's first value.

    Args:
        problem: Made by `episodes`.
        params: The policy's parameters.
        path: The file to write.
        samples: Episodes on which to score the mode, or 0. A limit binds the sampling policy, which may differ.
        key: A PRNG key for those episodes.

    Returns:
        The file's `.path`, `.size`, `.inputs` and `.outputs`, and `.mode`, whose `.mean` and `.cost` are the mode's.

    Raises:
        ValueError: If the network has an operation that cannot be converted, or the file would act otherwise than
            the policy. Nothing is written then.

    >>> import jax, regrew as rg
    >>> problem = rg.episodes("Pendulum-v1")
    >>> rg.export(problem, problem.init(jax.random.key(0)), "pendulum.onnx").inputs  # doctest: +SKIP
    ['observation']
    """
    runner = episodes_in(problem, "export").runner
    policy, params = runner.policy.of_design(params), as_params(params)
    path, samples = pathlib.Path(path).expanduser(), checks.count("samples", samples, least=0)
    if checks.is_traced(params) or not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(params.weights)):
        raise ValueError("export needs finite parameters, outside jit and vmap")
    seen = jax.eval_shape(lambda: runner.idle(params, runner.env.capacity or 1)[1].observation)  # in a step's dtypes
    given = _probes(policy, params, jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), seen))
    inputs, structure = named({"observation": given[0]}) | named({"carry": given[1]}), jax.tree.structure(given)
    outputs = ["action", *named({"next_carry": given[1]})]

    def act(*arrays: Array) -> list[Array]:
        return jax.tree.leaves(jax.vmap(lambda *one: _mode(policy, params, *one))(*structure.unflatten(arrays)))

    model = _converted(act, inputs, outputs)
    _shrink(model, inputs)
    for name, first in named({"carry": policy.carry}).items():
        model.metadata_props.add(key=name, value=json.dumps(np.asarray(first).tolist()))
    _require_agreement(_run(model, inputs), dict(zip(outputs, act(*inputs.values()), strict=True)))
    mode = (
        evaluate(problem, params, jax.random.key(0) if key is None else key, samples, greedy=True) if samples else None
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    return Exported(path, path.write_bytes(model.SerializeToString()), list(inputs), outputs, mode)


def _mode(policy: Policy, params: PolicyParams, observation: Tree, carry: Tree) -> tuple[Array, Tree]:
    carry, distribution = policy(params, carry, observation)
    if not hasattr(distribution, "mode"):
        raise TypeError(f"export needs a distribution with mode(); {type(distribution).__name__} has none")
    return distribution.mode(), carry


def _probes(policy: Policy, params: PolicyParams, example: Tree) -> tuple[Tree, Tree]:
    """Returns observations, near those that the policy has seen if it keeps their statistics, and carries."""
    random, example = np.random.default_rng(0), policy.view.visible(example)

    def drawn(like: Any, kept: dict[str, Array] | None = None) -> np.ndarray:
        shape, dtype = (_PROBES, *like.shape), like.dtype
        if not jnp.issubdtype(dtype, jnp.floating):
            return random.integers(2, size=shape).astype(dtype)
        usual = Moments(**kept) if kept and kept["mean"].shape == like.shape else Moments.start(())
        return np.asarray(usual.mean + usual.spread * random.normal(size=shape), dtype)

    carry = jax.tree.map(lambda leaf: drawn(jnp.asarray(leaf)), policy.carry)
    if (states := policy.view.states) is not None:
        return (states.start + random.integers(states.n, size=_PROBES)).astype(example.dtype), carry
    return jax.tree.map(drawn, example, *[params.statistics["observations"]] if policy.normalize else []), carry


def _converted(function: Callable[..., list[Array]], inputs: dict[str, Any], outputs: list[str]) -> Any:
    """The converter patches JAX and flax while it traces, so it is given a trace that was made without it."""
    (batch,), cumsum = jax.export.symbolic_shape("batch"), jnp.cumsum
    converter = checks.optional("jax2onnx", "export")
    shapes = [jax.ShapeDtypeStruct((batch, *array.shape[1:]), array.dtype) for array in inputs.values()]
    with convolution.as_written():
        traced, names = hoist(function, *shapes), {"input_names": list(inputs), "output_names": outputs}
    try:
        return converter.to_onnx(lambda *arrays: traced(*arrays), shapes, model_name="policy", opset=_OPSET, **names)
    except Exception as error:  # of any kind, from the rule for one operation, whose file bears its name
        files = [pathlib.Path(frame.filename) for frame in traceback.extract_tb(error.__traceback__)]
        rule = next((f" at the operation {file.stem}" for file in files if file.parent.name == "lax"), "")
        raise ValueError(f"this policy cannot be converted to ONNX{rule}: {error}") from error
    finally:
        jnp.cumsum = cumsum  # the converter leaves its own there, which refuses a positional axis


def _shrink(model: Any, inputs: dict[str, Any]) -> None:
    from regrew.deployment import graphs  # imports onnx

    graph = model.graph
    if any(attribute.HasField("g") for node in graph.node for attribute in node.attribute):
        return  # a loop's body reads tensors by name, at their full width
    opened = type(model)()
    opened.CopyFrom(model)
    for name in {name for node in graph.node for name in node.output if name} - {out.name for out in graph.output}:
        opened.graph.output.add(name=name)
    graphs.shrink(graph, inputs | _run(opened, inputs))


def _run(model: Any, inputs: dict[str, Any]) -> dict[str, np.ndarray]:
    runtime = checks.optional("onnxruntime", "export")
    options = runtime.SessionOptions()
    options.log_severity_level = 4
    try:
        session = runtime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        return dict(zip((output.name for output in session.get_outputs()), session.run(None, inputs), strict=True))
    except Exception as error:  # its exceptions share no base class
        raise ValueError(f"onnxruntime cannot run this policy: {error}") from error


def _require_agreement(found: dict[str, np.ndarray], expected: dict[str, Array]) -> None:
    for name, values in jax.device_get(expected).items():
        continuous = jnp.issubdtype(values.dtype, jnp.floating)
        tolerance = _TOLERANCE * np.abs(values).max(where=np.isfinite(values), initial=0) if continuous else 0
        same = np.isclose(found[name], values, 0, tolerance, equal_nan=True).reshape(_PROBES, -1).all(1)
        if (~same).sum() > (0 if continuous else _TIES):
            raise ValueError(
                f"the converted policy's {name} differs from JAX's on {(~same).sum()} of {_PROBES} trial observations"
            )
