"""Rewrite chosen nodes of an ONNX model to compute in FP16. Inputs and outputs keep their types."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import onnx
from onnx import TensorProto, numpy_helper

from trtprep.precision.runs import cast, copy_of, set_nodes

_NEVER = ("Cast", "Shape", "Size", "Range", "ConstantOfShape", "NonZero", "Loop", "If")


def half_inputs(node: Any, model: Any, types: Mapping[str, int]) -> list[int]:
    """Return the positions of the FP32 inputs that the op also takes in FP16. Resize's scales, for one, are not."""
    if node.op_type in _NEVER:
        return []
    formals = onnx.defs.get_schema(node.op_type, model.opset_import[0].version).inputs
    return [
        position
        for position, name in enumerate(node.input)
        if types.get(name) == TensorProto.FLOAT and "tensor(float16)" in formals[min(position, len(formals) - 1)].types
    ]


def in_half(model: Any, types: Mapping[str, int], chosen: Collection[str]) -> Any:
    """A tensor's own name always means its FP32 form, so that loops and outputs need no change."""
    twin, weights = copy_of(model), {each.name: each for each in model.graph.initializer}
    nodes, halves, only_half, added = [], set[str](), set[str](), []

    def widen(names: Iterator[str]) -> None:
        for name in [name for name in dict.fromkeys(names) if name in only_half]:
            only_half.remove(name)
            nodes.append(cast(f"{name}#half", name, TensorProto.FLOAT))
            nodes[-1].name = f"{name}#float"

    for node in twin.graph.node:
        node = copy_of(node)
        narrow = half_inputs(node, model, types) if node.name in chosen else []
        if node.op_type in ("Shape", "Size") and node.input[0] in only_half:
            node.input[0] += "#half"
        for position in narrow:
            if (name := node.input[position]) not in halves and name in weights:
                added.append(
                    numpy_helper.from_array(numpy_helper.to_array(weights[name]).astype("float16"), f"{name}#half")
                )
            elif name not in halves:
                nodes.append(cast(name, f"{name}#half", TensorProto.FLOAT16))
            halves.add(name)
            node.input[position] = f"{name}#half"
        widen(reads(node))
        for position, name in enumerate(node.output) if narrow else ():
            if types.get(name) == TensorProto.FLOAT:
                halves.add(name)
                only_half.add(name)
                node.output[position] = f"{name}#half"
        nodes.append(node)
    widen(output.name for output in model.graph.output)
    set_nodes(twin.graph, nodes)
    used = {name for node in nodes for name in reads(node)}
    del twin.graph.initializer[:]
    twin.graph.initializer.extend([*(each for name, each in weights.items() if name in used), *added])
    return twin


def reads(node: Any) -> Iterator[str]:
    yield from node.input
    for graph in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        for inner in graph.node:
            yield from reads(inner)
