"""Turn our graph into an onnx-graphsurgeon graph, node by node."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from trtprep.errors import ConversionError
from trtprep.export.own_ops import OWN_MAPPINGS
from trtprep.export.tensors import Constant, OnnxBuilder, Tensor
from trtprep.export.tf2onnx_ops import Unsupported, map_with_tf2onnx
from trtprep.graph.ir import Graph, Node, Value
from trtprep.graph.kinds import has_effect
from trtprep.graph.model import Model

_MOST_BLOCKERS_SHOWN = 10
_NOT_IN_TENSORRT = ("string", "resource", "variant", "complex64", "complex128")


class Blocked(ConversionError):
    """These nodes of this model have no ONNX form."""

    def __init__(self, cause: str, model: Model, nodes: list[Node]) -> None:
        super().__init__(cause)
        self.model, self.nodes = model, nodes


def map_graph(model: Model, build: OnnxBuilder, opset: int) -> Any:
    mapper = _Mapper(build, opset)
    mapped = mapper.graph(model.graph)
    if mapper.blockers:
        raise Blocked(_describe(mapper.blockers), model, [node for node, _ in mapper.blockers])
    return mapped


class _Mapper:
    def __init__(self, build: OnnxBuilder, opset: int) -> None:
        self.build = build
        self.opset = opset
        self.tensors: dict[Value, Tensor] = {}
        self.blockers: list[tuple[Node, str]] = []

    def graph(self, graph: Graph) -> Any:
        outside, self.build.nodes = self.build.nodes, []
        for value in graph.params:
            name = self.build.namer.claim(value.name) if graph.owner else value.name
            self.tensors[value] = gs.Variable(name, np.dtype(value.dtype), value.shape and list(value.shape))
        for node in graph.members:
            self.build.name = node.name
            try:
                outputs = self._map(node, [self.tensors[value] for value in node.inputs])
            except Unsupported as reason:
                self.blockers.append((node, str(reason)))
                outputs = [self.build.variable(value.shape) for value in node.outputs]
            for value, tensor in zip(node.outputs, outputs):
                self.tensors[value] = tensor
                if tensor is not None and value.shape is not None and not isinstance(tensor, Constant):
                    tensor.shape = list(value.shape)
        outputs = [self.tensors[value] for value in graph.results]
        nodes, self.build.nodes = self.build.nodes, outside
        inputs = [self.tensors[value] for value in graph.params]
        return gs.Graph(nodes, inputs, outputs, name=self.build.namer.claim("graph"), opset=self.opset)

    def _map(self, node: Node, inputs: Sequence[Tensor]) -> Sequence[Tensor | None]:
        if node.op == "While":
            reasons = [node.attrs[key] for key in ("not_kept", "not_unrolled") if key in node.attrs]
            raise Unsupported(", and it is not unrolled since ".join(reasons))
        if (has_effect(node) and not node.regions) or node.op == "State":
            raise Unsupported("an engine can't have effects, and --skip left it")
        if node.op == "Const":
            is_text = node.output.dtype == "string"
            return [self.build.variable(None) if is_text else self.build.constant(node.attrs["value"], node.name)]
        if dtype := next((v.dtype for v in (*node.inputs, *node.outputs) if v.dtype in _NOT_IN_TENSORRT), None):
            raise Unsupported(f"TensorRT has no {'tensor lists' if dtype == 'variant' else f'{dtype} type'}")
        if node.op == "If":
            return self._if(node, inputs[0])
        if node.op == "Onnx":
            return self._onnx(node, list(inputs))
        if node.op in OWN_MAPPINGS and (output := OWN_MAPPINGS[node.op](node, inputs, self.build)) is not None:
            return [output]
        return map_with_tf2onnx(node, inputs, self.build, self.opset)

    def _onnx(self, node: Node, inputs: list[Tensor]) -> list[Tensor]:
        attrs = {**node.attrs.get("attrs", {}), **{name: self.graph(region) for name, region in node.regions.items()}}
        for position in node.attrs.get("absent", ()):
            inputs.insert(position, gs.Variable.empty())
        self.build.name = node.name
        return self.build.node(node.attrs["op"], inputs, [value.shape for value in node.outputs], attrs)

    def _if(self, node: Node, predicate: Tensor) -> list[Tensor]:
        if node.inputs[0].dtype != "bool":
            raise Unsupported("its condition is not a bool")
        branches = {f"{name}_branch": self.graph(region) for name, region in node.regions.items()}
        self.build.name = node.name
        return (
            self.build.node("If", [predicate], [value.shape for value in node.outputs], branches)
            if node.outputs
            else []
        )


def _describe(blockers: list[tuple[Node, str]]) -> str:
    # The lists around a loop are blocked only because the loop is.
    if any(node.op == "While" for node, _ in blockers):
        blockers = [(node, reason) for node, reason in blockers if not node.op.startswith("TensorList")]
    lines = [f"node '{node.name}' ({node.op}): {reason}." for node, reason in blockers[:_MOST_BLOCKERS_SHOWN]]
    lines += [f"and {len(blockers) - len(lines)} more."] if len(blockers) > len(lines) else []
    return (
        f"can't export {lines[0]}" if len(lines) == 1 else "\n  ".join([f"can't export {len(blockers)} nodes:", *lines])
    )
