"""Turn our graph into an onnx-graphsurgeon graph, node by node."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from trtprep.export.blockers import Blocked, Blocker
from trtprep.export.legality import why_not_built
from trtprep.export.opsets import mapping_opset
from trtprep.export.own_ops import OWN_MAPPINGS
from trtprep.export.tensors import Constant, OnnxBuilder, Tensor
from trtprep.export.tf2onnx_ops import map_with_tf2onnx
from trtprep.graph.ir import Graph, Node, Value
from trtprep.graph.kinds import AXIS_INPUT, NMS, REDUCTIONS, has_effect
from trtprep.graph.model import Model
from trtprep.graph.names import PLUGIN_DOMAIN
from trtprep.passes.lowerings.complex_numbers import is_complex, is_paired
from trtprep.passes.refusals import Refusals, Unsupported
from trtprep.targets.table import Target

_NOT_IN_TENSORRT = ("string", "resource", "variant", "uint64", "uint32")
_REAL_PARTS = "Take and return tf.math.real and tf.math.imag as two tensors."


class Mapped(NamedTuple):
    graph: gs.Graph
    tensors: dict[Value, Tensor]  # what each value became
    unbuildable: list[Blocker]  # nodes that are sound ONNX, and that the target can't build


def map_graph(
    model: Model, build: OnnxBuilder, target: Target, refusals: Refusals, source_ops: Mapping[str, str]
) -> Mapped:
    """Map every node of the model, and raise `Blocked` if some have no ONNX form.

    `source_ops` has each node's op before lowering, by its name.
    """
    mapper = _Mapper(build, target, refusals)
    graph = mapper.graph(model.graph)
    blocked = mapper.blocked
    for value in filter(is_complex, (*model.graph.params, *model.graph.results)):
        if value.op == "Input" or is_paired(value):
            blocked[value.node] = Unsupported("an engine's inputs and outputs can't be complex", _REAL_PARTS)
    # The lists around a loop are blocked only because the loop is.
    if any(node.op == "While" for node in blocked):
        blocked = {node: why for node, why in blocked.items() if not node.op.startswith("TensorList")}
    blockers = [Blocker(node.name, source_ops.get(node.name, node.op), why) for node, why in blocked.items()]
    if not mapper.only_unbuildable.issuperset(blocked):
        raise Blocked(blockers)
    return Mapped(graph, mapper.tensors, blockers)


class _Mapper:
    """Maps graphs and their regions. It goes on past a node that it can't map, so that one run finds every blocker."""

    def __init__(self, build: OnnxBuilder, target: Target, refusals: Refusals) -> None:
        self.build = build
        self.target = target
        self.refusals = refusals
        self.opset = mapping_opset(target)
        self.tensors: dict[Value, Tensor] = {}
        self.blocked: dict[Node, Unsupported] = {}
        self.only_unbuildable: set[Node] = set()  # those of the blocked nodes that did get an ONNX form

    def graph(self, graph: Graph) -> gs.Graph:
        outer_nodes = self.build.nodes
        self.build.nodes = []
        for value in graph.params:
            name = self.build.namer.claim(value.name) if graph.owner else value.name
            shape = None if value.shape is None else list(value.shape)
            self.tensors[value] = gs.Variable(name, np.dtype(value.dtype), shape)
        for node in graph.members:
            for value, tensor in zip(node.outputs, self._map_or_block(node)):
                self.tensors[value] = tensor
                if tensor is not None and value.shape is not None and not isinstance(tensor, Constant):
                    tensor.shape = list(value.shape)
        outputs = [self.tensors[value] for value in graph.results]
        nodes = self.build.nodes
        self.build.nodes = outer_nodes
        inputs = [self.tensors[value] for value in graph.params]
        return gs.Graph(nodes, inputs, outputs, name=self.build.namer.claim("graph"), opset=self.opset)

    def _map_or_block(self, node: Node) -> Sequence[Tensor | None]:
        self.build.name = node.name
        count_before = len(self.build.nodes)
        try:
            self._check_mappable(node)
            outputs = self._map(node, [self.tensors[value] for value in node.inputs])
        except Unsupported as reason:
            if not self._is_blocked_by_another(node):
                self.blocked[node] = reason
            return [self.build.variable(value.shape) for value in node.outputs]
        if why := why_not_built(node, self.build.nodes[count_before:], self.target, self.refusals):
            self.blocked[node] = why
            self.only_unbuildable.add(node)
        return outputs

    def _is_blocked_by_another(self, node: Node) -> bool:
        """Does the node fail only because of a neighbour?

        A complex op that can't be split into real ones leaves the nodes around it complex too. Only it is named.
        """
        if node.op == "Complex" and is_paired(node.output):
            return True
        reads_unsplit = any(is_complex(value) and not is_paired(value) for value in node.inputs)
        return reads_unsplit and not self.refusals.not_lowered.get(node)

    def _check_mappable(self, node: Node) -> None:
        """Raise `Unsupported` for what a pass has refused, and for what no mapping takes whatever the op."""
        refusals = self.refusals
        if node.op == "While":
            if why := refusals.not_bounded.get(node):
                raise why
            reasons = [refusals.not_kept.get(node), refusals.not_unrolled.get(node)]
            remedy = "Carry tensors of fixed shape, or run the loop on the host."
            raise Unsupported(", and it is not unrolled since ".join(filter(None, reasons)), remedy)
        if node.op in NMS and "NonMaxSuppression" in self.target.lacks and (why := refusals.not_padded.get(node)):
            raise why
        if node.op == "DenseToDenseSetOperation" and (why := refusals.not_padded.get(node)):
            raise why
        if why := refusals.not_lowered.get(node):
            raise why
        if (has_effect(node) and not node.regions) or node.op == "State":
            raise Unsupported("an engine can't have effects, and --skip left it", "Drop that --skip.")
        if node.op == "Const":
            return
        values = (*node.inputs, *node.outputs)
        for value in values:
            if value.dtype in _NOT_IN_TENSORRT:
                lacking = "tensor lists" if value.dtype == "variant" else f"{value.dtype} type"
                raise Unsupported(f"{self.target.title} has no {lacking}")
        if any(map(is_complex, values)):
            raise Unsupported("it has no form on pairs of real tensors", "Write it on the real and imaginary parts.")
        if node.op in AXIS_INPUT and node.inputs[AXIS_INPUT[node.op]].known is None:
            raise Unsupported("its axes must be constant", "Make them a constant, or bind the input with --set.")

    def _map(self, node: Node, inputs: Sequence[Tensor]) -> Sequence[Tensor | None]:
        if node.op == "Const":
            if node.output.dtype == "string":  # whatever reads it is blocked
                return [self.build.variable(None)]
            return [self.build.constant(node.attrs["value"], node.name)]
        if node.op in REDUCTIONS and node.inputs[1].shape == (0,):  # over no axes
            return [inputs[0]]
        if node.op == "If":
            return self._if(node, inputs[0])
        if node.op == "Plugin":
            return self._plugin(node, inputs)
        if node.op == "Onnx":
            return self._onnx(node, list(inputs))
        if node.op in OWN_MAPPINGS:
            output = OWN_MAPPINGS[node.op](node, inputs, self.build)
            if output is not None:
                return output if isinstance(output, list) else [output]
        return map_with_tf2onnx(node, inputs, self.build, self.opset)

    def _onnx(self, node: Node, inputs: list[Tensor]) -> list[Tensor]:
        attrs = dict(node.attrs.get("attrs", {}))
        for name, region in node.regions.items():
            attrs[name] = self.graph(region)
        for position in node.attrs.get("absent", ()):
            inputs.insert(position, gs.Variable.empty())
        self.build.name = node.name
        return self.build.node(node.attrs["op"], inputs, [value.shape for value in node.outputs], attrs)

    def _plugin(self, node: Node, inputs: Sequence[Tensor]) -> list[Tensor]:
        name = node.attrs["plugin"]
        if onnx.defs.has(name):
            raise Unsupported(f"TensorRT would take the plugin {name} for ONNX's op", "Give the plugin another name.")
        typed = [
            tensor if value.dtype == param.dtype else self.build.cast(tensor, param.dtype)
            for tensor, value, param in zip(inputs, node.inputs, node.attrs["reads"])
        ]
        outputs = self.build.node(name, typed, [value.shape for value in node.outputs], dict(node.attrs["fields"]))
        self.build.nodes[-1].domain = PLUGIN_DOMAIN
        for tensor, value in zip(outputs, node.outputs):
            tensor.dtype = np.dtype(value.dtype)
        return outputs

    def _if(self, node: Node, predicate: Tensor) -> list[Tensor]:
        if node.inputs[0].dtype != "bool":
            raise Unsupported("its condition is not a bool", "Compare it with 0.")
        branches = {f"{name}_branch": self.graph(region) for name, region in node.regions.items()}
        self.build.name = node.name
        if not node.outputs:
            return []
        return self.build.node("If", [predicate], [value.shape for value in node.outputs], branches)
