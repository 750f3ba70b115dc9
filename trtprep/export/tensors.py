"""Build onnx-graphsurgeon nodes whose constants stay lazy."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from numpy.typing import ArrayLike

from trtprep.graph.ir import Attrs
from trtprep.graph.names import Namer, source_name
from trtprep.graph.weights import HUGE_SIZE, Weights

Tensor: TypeAlias = gs.Variable  # its `shape` is a list that has None for open sizes, or is None
Sizes: TypeAlias = Sequence[int | None]
NodeInput: TypeAlias = "Tensor | ArrayLike"  # numbers become a constant


class Constant(gs.Variable):
    """A tensor that no node makes. It becomes an initializer when the file is written."""

    def __init__(self, name: str, weights: Weights) -> None:
        super().__init__(name, np.dtype(weights.dtype), list(weights.shape))
        self.weights = weights


def values_of(tensor: Tensor) -> np.ndarray | None:
    """Return the values of a small constant, or None for any other tensor."""
    return tensor.weights.load() if isinstance(tensor, Constant) and tensor.weights.is_small else None


def subgraphs(node: gs.Node) -> list[gs.Graph]:
    return [attr for attr in node.attrs.values() if isinstance(attr, gs.Graph)]


def walk(graph: gs.Graph) -> Iterator[gs.Node]:
    """Yield every node, each before the nodes of its subgraphs."""
    for node in graph.nodes:
        yield node
        for inner in subgraphs(node):
            yield from walk(inner)


def all_graphs(graph: gs.Graph) -> list[gs.Graph]:
    """Return the graph and its subgraphs, at any depth."""
    return [graph, *(inner for node in walk(graph) for inner in subgraphs(node))]


def remove_dead_nodes(graph: gs.Graph) -> set[str]:
    """Remove the nodes that no output needs. Return the names of the tensors that are still read."""
    needed = {tensor.name for tensor in graph.outputs}
    live = []
    for node in reversed(graph.nodes):
        if any(tensor.name in needed for tensor in node.outputs):
            live.append(node)
            needed.update(tensor.name for tensor in node.inputs)
            for inner in subgraphs(node):
                needed |= remove_dead_nodes(inner)
    graph.nodes = live[::-1]
    return needed


# What tf2onnx does to constants. These ops are applied to a constant's recipe, and add no node.
_FOLDED = ("Transpose", "Cast", "Unsqueeze", "Squeeze", "Reshape")


def _fold(op: str, weights: Weights, attrs: Attrs, arguments: Sequence[np.ndarray]) -> Weights:
    """Apply one of the `_FOLDED` ops without reading the weights. `arguments` are the values of its other inputs."""
    if op == "Transpose":
        axes_reversed = reversed(range(len(weights.shape)))
        return weights.transpose(tuple(attrs.get("perm", axes_reversed)))
    if op == "Cast":
        return weights.astype(onnx.helper.tensor_dtype_to_np_dtype(attrs["to"]).name)
    # NumPy works out the new shape, on a stand-in that takes no memory.
    stand_in = np.broadcast_to(False, weights.shape)
    if op == "Unsqueeze":
        result = np.expand_dims(stand_in, tuple(arguments[0]))
    elif op == "Squeeze":
        result = stand_in.squeeze(tuple(arguments[0]) if arguments else None)
    else:  # in a Reshape, 0 keeps the old size
        result = stand_in.reshape([size or weights.shape[axis] for axis, size in enumerate(arguments[0])])
    return weights.reshape(result.shape)


class OnnxBuilder:
    """Appends nodes to `nodes`, named after `name`."""

    def __init__(self, namer: Namer) -> None:
        self.namer = namer
        self.nodes: list[gs.Node] = []
        self.name = "node"
        self._constants: dict[object, Constant] = {}

    def constant(self, values: Weights | ArrayLike, name: str | None = None) -> Constant:
        """Return a constant with these values. Python ints become int64. Equal small or huge ones are stored once."""
        weights = values if isinstance(values, Weights) else Weights.of(values)
        # A decoder transposes its embeddings before its loop and again inside it, and one copy serves both.
        # Other layers keep a copy each, which INT8 can then scale for that layer alone.
        key = weights.identity() if weights.is_small or weights.size >= HUGE_SIZE else weights
        if key not in self._constants:
            self._constants[key] = Constant(self.namer.claim(name or f"{self.name}/constant"), weights)
        return self._constants[key]

    def variable(self, shape: Sizes | None) -> Tensor:
        return gs.Variable(self.namer.claim(source_name(self.name)), None, None if shape is None else list(shape))

    def node(self, op: str, inputs: Sequence[NodeInput], shapes: Sequence[Sizes | None], attrs: Attrs) -> list[Tensor]:
        """Add a node with an output for each of `shapes`, and return the outputs."""
        tensors = [item if isinstance(item, gs.Variable) else self.constant(item) for item in inputs]
        folded = self._folded(op, tensors, attrs)
        if folded is not None:
            return [folded]
        outputs = [self.variable(shape) for shape in shapes]
        self.nodes.append(gs.Node(op, outputs[0].name, attrs, tensors, outputs))
        return outputs

    def _folded(self, op: str, inputs: Sequence[Tensor], attrs: Attrs) -> Constant | None:
        """Return the op's result as a constant, or None if it needs a node."""
        if op not in _FOLDED:
            return None
        data, *others = inputs
        if not isinstance(data, Constant) or data.weights.size == 0:
            return None
        arguments = []
        for tensor in others:
            values = values_of(tensor)
            if values is None:
                return None
            arguments.append(values)
        return self.constant(_fold(op, data.weights, attrs, arguments), f"{data.name}/{op}")

    def op(self, op: str, *inputs: NodeInput, shape: Sizes | None = None, **attrs: object) -> Tensor:
        """Add a node with one output, and return that."""
        return self.node(op, inputs, [shape], attrs)[0]

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        return self.op("Cast", tensor, to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape=tensor.shape)

    def transpose(self, tensor: Tensor, order: Sequence[int]) -> Tensor:
        shape = tensor.shape and [tensor.shape[axis] for axis in order]
        return self.op("Transpose", tensor, perm=list(order), shape=shape)
