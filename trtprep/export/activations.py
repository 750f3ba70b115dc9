"""Use ONNX's own ops for the activations that TensorFlow has to spell out."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping

import numpy as np
import onnx_graphsurgeon as gs

from trtprep.export.tensors import Constant, OnnxBuilder, Tensor, all_graphs, values_of

Producers = Mapping[str, gs.Node]  # by the name of their first result


def fuse_activations(graph: gs.Graph, build: OnnxBuilder) -> None:
    """The last node of each activation takes the op over. The others stay, and are dead if nothing else reads them."""
    for each in all_graphs(graph):
        producers = {node.outputs[0].name: node for node in each.nodes}
        for node in each.nodes:
            if node.op in ("Add", "Sub"):
                _fuse_prelu(node, producers, build)
            elif node.op == "Mul":
                _fuse_hard_sigmoid(node, producers)


def _fuse_prelu(add: gs.Node, producers: Producers, build: OnnxBuilder) -> None:
    """Relu(x) + c * Relu(-x), as Keras writes it,  becomes  PRelu(x, -c). The difference becomes PRelu(x, c)."""
    is_sum = add.op == "Add"
    for positive, negative in itertools.permutations(add.inputs) if is_sum else [add.inputs]:
        for x in _inputs_of("Relu", positive, producers):
            for factor, below in itertools.permutations(_inputs_of("Mul", negative, producers), 2):
                negated = _inputs_of("Relu", below, producers)
                is_mirror = any(each is x for tensor in negated for each in _inputs_of("Neg", tensor, producers))
                if is_mirror and isinstance(factor, Constant) and _is_slope(factor, x):
                    add.op = "PRelu"
                    add.inputs = [x, build.constant(-factor.weights.load(), f"{add.name}/slope") if is_sum else factor]
                    return


def _is_slope(factor: Constant, x: Tensor) -> bool:
    """ONNX broadcasts the slope to x, and not the other way."""
    if factor.weights.dtype != "float32" or not x.shape or len(factor.shape) > len(x.shape):
        return False
    return all(own in (1, size) for own, size in zip(reversed(factor.shape), reversed(x.shape)))


def _fuse_hard_sigmoid(product: gs.Node, producers: Producers) -> None:
    """Clip(x + 3, 0, 6) * (1 / 6), or the same with other numbers,  becomes  HardSigmoid(x)."""
    for clipped, factor in itertools.permutations(product.inputs):
        scale, operands = _number(factor), _inputs_of("Clip", clipped, producers)
        if scale is None or len(operands) != 3:
            continue
        shifted, least, most = operands
        if _number(least) != 0 or scale <= 0 or not math.isclose((_number(most) or 0) * scale, 1, rel_tol=2e-7):
            continue
        for x, addend in itertools.permutations(_inputs_of("Add", shifted, producers), 2):
            if (shift := _number(addend)) is not None and x.shape is not None and x.shape == product.outputs[0].shape:
                product.op, product.attrs = "HardSigmoid", {"alpha": scale, "beta": shift * scale}
                product.inputs = [x]
                return


def _inputs_of(op: str, tensor: Tensor, producers: Producers) -> list[Tensor]:
    """Return the inputs of the node that makes the tensor, or none if that is another op."""
    node = producers.get(tensor.name)
    return list(node.inputs) if node and node.op == op else []


def _number(tensor: Tensor) -> float | None:
    values = values_of(tensor)
    return float(values.item()) if values is not None and values.size == 1 and values.dtype == np.float32 else None
