"""Build onnx-graphsurgeon nodes whose constants stay lazy."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from trtprep.graph.ir import Shape
from trtprep.graph.names import Namer, source_name
from trtprep.graph.weights import Weights

Tensor = Any  # gs.Variable; `shape` is a list that has None for open sizes, or is None


class Constant(gs.Variable):
    """A tensor that no node makes. It becomes an initializer when the file is written."""

    def __init__(self, name: str, weights: Weights) -> None:
        super().__init__(name, np.dtype(weights.dtype), list(weights.shape))
        self.weights = weights


def values_of(tensor: Tensor) -> np.ndarray | None:
    return tensor.weights.load() if isinstance(tensor, Constant) and tensor.weights.is_small else None


def subgraphs(node: Any) -> list[Any]:
    return [attr for attr in node.attrs.values() if isinstance(attr, gs.Graph)]


def walk(graph: Any) -> Iterator[Any]:
    for node in graph.nodes:
        yield node
        for inner in subgraphs(node):
            yield from walk(inner)


def remove_dead_nodes(graph: Any) -> set[str]:
    """Sweep once, from the outputs back. Return the names of the tensors that are still read."""
    needed = {tensor.name for tensor in graph.outputs}
    live = []
    for node in reversed(graph.nodes):
        if any(tensor.name in needed for tensor in node.outputs):
            live.append(node)
            needed.update((tensor.name for tensor in node.inputs), *map(remove_dead_nodes, subgraphs(node)))
    graph.nodes = live[::-1]
    return needed


def _reshaped(weights: Weights, compute: Callable[[np.ndarray], np.ndarray]) -> Weights:
    return weights.reshape(compute(np.broadcast_to(False, weights.shape)).shape)


# What tf2onnx does to constants, done to their recipes: (weights, attributes, other inputs) -> weights.
_FOLDS: dict[str, Callable[..., Weights]] = {
    "Transpose": lambda weights, attrs: weights.transpose(tuple(attrs.get("perm", range(len(weights.shape))[::-1]))),
    "Cast": lambda weights, attrs: weights.astype(onnx.helper.tensor_dtype_to_np_dtype(attrs["to"]).name),
    "Unsqueeze": lambda weights, attrs, axes: _reshaped(weights, lambda array: np.expand_dims(array, tuple(axes))),
    "Squeeze": lambda weights, attrs, axes=None: _reshaped(
        weights, lambda array: array.squeeze(None if axes is None else tuple(axes))
    ),
    "Reshape": lambda weights, attrs, shape: _reshaped(
        weights, lambda array: array.reshape([size or array.shape[axis] for axis, size in enumerate(shape)])
    ),
}


class OnnxBuilder:
    """Appends nodes to `nodes`, named after `name`."""

    def __init__(self, namer: Namer) -> None:
        self.namer = namer
        self.nodes: list[Any] = []
        self.name = "node"
        self._small: dict[tuple[Any, ...], Constant] = {}

    def constant(self, values: Any, name: str | None = None) -> Constant:
        """Python ints become int64. Equal small constants are stored once."""
        weights = values if isinstance(values, Weights) else Weights.of(values)
        key = (weights.dtype, weights.shape, weights.load().tobytes()) if weights.is_small else (weights,)
        if key not in self._small:
            self._small[key] = Constant(self.namer.claim(name or f"{self.name}/constant"), weights)
        return self._small[key]

    def variable(self, shape: Shape | Sequence[int | None]) -> Tensor:
        return gs.Variable(self.namer.claim(source_name(self.name)), None, None if shape is None else list(shape))

    def node(self, op: str, inputs: Sequence[Any], shapes: Sequence[Any], attrs: dict[str, Any]) -> list[Tensor]:
        tensors = [item if isinstance(item, gs.Variable) else self.constant(item) for item in inputs]
        if op in _FOLDS and isinstance(tensors[0], Constant):
            others = list(map(values_of, tensors[1:]))
            if all(other is not None for other in others) and tensors[0].weights.size:
                return [self.constant(_FOLDS[op](tensors[0].weights, attrs, *others), f"{tensors[0].name}/{op}")]
        outputs = list(map(self.variable, shapes))
        self.nodes.append(gs.Node(op, outputs[0].name, attrs, tensors, outputs))
        return outputs

    def op(self, op: str, *inputs: Any, shape: Any = None, **attrs: Any) -> Tensor:
        return self.node(op, inputs, [shape], attrs)[0]

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        return self.op("Cast", tensor, to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape=tensor.shape)

    def transpose(self, tensor: Tensor, order: Sequence[int]) -> Tensor:
        shape = tensor.shape and [tensor.shape[axis] for axis in order]
        return self.op("Transpose", tensor, perm=list(order), shape=shape)
