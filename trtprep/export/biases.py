"""Put biases into the convolutions and matrix products that they follow."""

from __future__ import annotations

from collections import Counter
from typing import Any

from trtprep.export.tensors import Constant, OnnxBuilder, subgraphs, walk


def fuse_biases(graph: Any, build: OnnxBuilder) -> None:
    """Conv -> Add(bias)  becomes  Conv with a bias, and a 2-D MatMul -> Add(bias)  becomes  Gemm."""
    graphs = [graph, *(inner for node in walk(graph) for inner in subgraphs(node))]
    reads = Counter(tensor.name for node in walk(graph) for tensor in node.inputs)
    reads.update(tensor.name for each in graphs for tensor in each.outputs)
    for each in graphs:
        producers = {node.outputs[0].name: node for node in each.nodes}
        for add in [node for node in each.nodes if node.op == "Add"]:
            product, bias = add.inputs
            linear = producers.get(product.name)
            if linear and reads[product.name] == 1 and isinstance(bias, Constant) and _is_bias(linear, product, bias):
                # The Add takes the op over, which keeps the nodes in order and its result's name.
                add.op, add.name, add.attrs = linear.op.replace("MatMul", "Gemm"), linear.name, linear.attrs
                add.inputs = [
                    *linear.inputs,
                    build.constant(bias.weights.reshape((bias.weights.size,)), f"{linear.name}/bias"),
                ]


def _is_bias(linear: Any, product: Any, bias: Constant) -> bool:
    if linear.op not in ("Conv", "ConvTranspose", "MatMul") or len(linear.inputs) > 2 or len(product.shape or ()) < 2:
        return False
    if linear.op == "MatMul" and (len(product.shape) != 2 or "float" not in bias.weights.dtype):
        return False
    by_channel = [1, product.shape[1], *[1] * (len(product.shape) - 2)]
    return bool([*[1] * (len(by_channel) - len(bias.shape)), *bias.shape] == by_channel)
