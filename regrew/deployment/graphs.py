"""Making an ONNX graph smaller where its weights are zero, without changing what it computes.

A *column* is an entry along a tensor's last axis: an input, or a unit of a layer.
"""

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

_ENTRYWISE = {
    *("Add", "Sub", "Mul", "Div", "Pow", "Neg", "Abs", "Sqrt", "Reciprocal", "Exp", "Log", "Erf", "Sin", "Cos"),
    *("Relu", "LeakyRelu", "Elu", "Selu", "Gelu", "Tanh", "Sigmoid", "Softplus", "Softsign", "Max", "Min", "Clip"),
    *("Where", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal", "And", "Or", "Not", "Cast", "Identity"),
}
_SPARSE, _SMALL = 0.25, 256  # the share of a matrix that may be nonzero, and the entries that are not worth packing

Values = dict[str, np.ndarray]


def shrink(graph: Any, values: Values) -> None:
    """Removes from dense layers the columns that nothing reads, and those that never vary.

    Args:
        graph: It is changed in place. It may have no loops or branches.
        values: The inputs and every node's result for one batch, which give the shapes and the constants.
    """
    values = values | {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    constant = {tensor.name for tensor in graph.initializer} | {""}
    for node in graph.node:
        constant.update(node.output if constant.issuperset(node.input) else ())
    layers = _layers(graph, values, constant)
    needed = _needed(graph, values, layers)
    builder = _Builder(values, constant, needed)
    for node in graph.node:
        if node.output[0] in constant:
            builder.tensors += [numpy_helper.from_array(values[name], name) for name in node.output]
        elif node.output[0] in layers:
            builder.dense(node, *layers[node.output[0]])
        elif node.op_type in _ENTRYWISE and node.output[0] in needed:
            builder.entrywise(node)
        else:
            builder.nodes.append(node)

    read, nodes = {output.name for output in graph.output}, []
    for node in reversed(builder.nodes):
        if not read.isdisjoint(node.output):
            read.update(node.input)
            nodes.insert(0, node)
    tensors = [tensor for tensor in (*graph.initializer, *builder.tensors) if tensor.name in read]
    graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, tensors))


def _layers(graph: Any, values: Values, constant: set[str]) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Returns each dense layer's kernel and bias, with the inputs that never vary moved into the bias."""
    varying: dict[str, Any] = dict.fromkeys(constant, np.False_)
    layers = {}
    for node in graph.node:
        if _is_dense(node, values, constant):
            source, kernel, *bias = (values[name] for name in node.input)
            varies = np.broadcast_to(varying.get(node.input[0], np.True_), len(kernel))
            bias = np.ravel(sum(bias)) + np.where(varies, 0, source[0]) @ kernel
            layers[node.output[0]] = (kernel := kernel * varies[:, None]), bias.astype(kernel.dtype)
            varying[node.output[0]] = kernel.any(0)
        elif node.op_type in _ENTRYWISE:
            varying[node.output[0]] = sum(varying.get(name, np.True_) for name in node.input) > 0
        elif node.op_type == "Expand":
            varying[node.output[0]] = varying.get(node.input[0], np.True_)
    return layers


def _is_dense(node: Any, values: Values, constant: set[str]) -> bool:
    settings = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    plain = not (settings.get("transA") or settings.get("transB")) and settings.get("alpha", 1) == 1
    if node.op_type not in ("Gemm", "MatMul") or not plain or not constant.issuperset(node.input[1:]):
        return False
    source, kernel, *bias = (values[name] for name in node.input)
    unscaled = all(settings.get("beta", 1) == 1 or not part.any() for part in bias)
    return source.ndim == kernel.ndim == 2 and node.input[0] not in constant and unscaled


def _needed(graph: Any, values: Values, layers: dict[str, Any]) -> Values:
    """Says for each tensor which of its columns the outputs depend on."""
    needed: Values = {}

    def need(name: str, columns: Any = True) -> None:
        if name and values[name].ndim:
            width = values[name].shape[-1]
            needed[name] = needed.get(name, np.zeros(width, bool)) | (columns if width > 1 else True)

    for output in graph.output:
        need(output.name)
    for node in reversed(graph.node):
        columns = needed.get(node.output[0])
        if node.output[0] in layers and columns is not None:
            need(node.input[0], _rows(layers[node.output[0]][0], columns))
        elif node.op_type == "Shape" and _gives_batch_size(node, graph, values):
            need(node.input[0], False)
        else:
            for name in node.input:
                need(name, columns if node.op_type in _ENTRYWISE and columns is not None else True)
    return needed


def _gives_batch_size(shape: Any, graph: Any, values: Values) -> bool:
    readers = [node for node in graph.node if shape.output[0] in node.input]
    first_entry = all(node.op_type == "Gather" and not values[node.input[1]].any() for node in readers)
    return first_entry and values[shape.input[0]].ndim > 1 and not shape.attribute


def _rows(kernel: np.ndarray, columns: np.ndarray) -> np.ndarray:
    rows = np.count_nonzero(kernel[:, columns], 1) > 0
    return rows if rows.any() else np.arange(len(rows)) == 0


class _Builder:
    """Writes the nodes again, each for the columns that are `needed` of its result."""

    def __init__(self, values: Values, constant: set[str], needed: Values) -> None:
        self.values, self.constant, self.needed = values, constant, needed
        self.nodes: list[Any] = []
        self.tensors: list[Any] = []
        self.narrowed: set[str] = set()

    def dense(self, node: Any, kernel: np.ndarray, bias: np.ndarray) -> None:
        if (columns := self.needed.get(node.output[0])) is not None:
            rows = _rows(kernel, columns)
            inputs = (
                self._columns(node.input[0], rows),
                self._matrix(kernel[rows][:, columns]),
                self._tensor(bias[columns]),
            )
            self.nodes.append(helper.make_node("Gemm", inputs, node.output))
            self.narrowed.add(node.output[0])

    def entrywise(self, node: Any) -> None:
        new = onnx.NodeProto()
        new.CopyFrom(node)
        new.input[:] = [self._columns(name, self.needed[node.output[0]]) for name in node.input]
        self.nodes.append(new)
        self.narrowed.add(node.output[0])

    def _columns(self, name: str, wanted: np.ndarray) -> str:
        """Returns the name of a tensor that holds just these columns of another."""
        if not name or self.values[name].shape[-1:] in ((), (1,)):
            return name
        wanted = wanted[self.needed[name]] if name in self.narrowed else wanted
        if wanted.all():
            return name
        if name in self.constant:
            return self._tensor(self.values[name][..., wanted])
        return self._node("Gather", name, self._tensor(np.flatnonzero(wanted)), axis=-1)

    def _matrix(self, matrix: np.ndarray) -> str:
        """A matrix that is mostly zeros is stored as its other entries. A runtime fills it in once, as it loads."""
        places = np.flatnonzero(matrix).astype(np.int32)
        if matrix.size <= _SMALL or not 0 < len(places) <= _SPARSE * matrix.size:
            return self._tensor(matrix)
        zero = numpy_helper.from_array(np.zeros(1, matrix.dtype))
        zeros = self._node("ConstantOfShape", self._tensor(np.array([matrix.size], np.int64)), value=zero)
        filled = self._node("ScatterElements", zeros, self._tensor(places), self._tensor(matrix.ravel()[places]))
        return self._node("Reshape", filled, self._tensor(np.array(matrix.shape, np.int64)))

    def _tensor(self, array: np.ndarray) -> str:
        self.tensors.append(numpy_helper.from_array(array, f"kept_{len(self.tensors)}"))
        return self.tensors[-1].name

    def _node(self, kind: str, *inputs: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(kind, inputs, [f"made_{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]
