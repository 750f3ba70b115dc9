"""The steps from a model to its ONNX graph: lower a copy, map the ops, remove transposes, and fuse nodes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from trtprep.export.activations import fuse_activations
from trtprep.export.biases import fuse_biases
from trtprep.export.blockers import Blocker, rank_blockers
from trtprep.export.dimension_names import name_open_dimensions
from trtprep.export.layout import Layout
from trtprep.export.layout_rules import LAYOUT_RULES
from trtprep.export.mapping import map_graph
from trtprep.export.onnx_file import checked_model, fit_to_parser, write_onnx
from trtprep.export.opsets import asked_opset, raise_opset
from trtprep.export.parser_fit import record_repairs
from trtprep.export.tensors import OnnxBuilder, Tensor, remove_dead_nodes, subgraphs
from trtprep.graph.ir import Shape, Value
from trtprep.graph.model import Model
from trtprep.graph.names import COUNTER, Namer
from trtprep.options.table import Options
from trtprep.parser.onnx_view import graphs_in
from trtprep.passes import schedule
from trtprep.passes.editor import Editor
from trtprep.passes.manager import PassManager
from trtprep.passes.refusals import Refusals
from trtprep.report.model import Stage
from trtprep.targets.table import Target
from trtprep.tfbridge.shapes import infer_graph


class Held(NamedTuple):
    """How the ONNX graph holds a tensor of the source."""

    tensor: Tensor
    order: tuple[int, ...]  # the transpose that it still needs, or () for none


@dataclass(frozen=True)
class OnnxGraph:
    """An ONNX graph that can be written as it is, or with some inner tensors as further outputs."""

    graph: gs.Graph
    output_count: int  # the graph's outputs past these are the inner tensors
    inner_names: dict[Value, str]
    source_ops: dict[str, str]  # each node's op before lowering, by its name
    shapes: dict[str, Shape]  # of the outputs
    dtypes: dict[str, str]  # of the inputs and outputs
    held: list[tuple[str, Held]]  # by the name in the source
    counterparts: dict[Value, Held]  # by the value of the model that was exported, in loops and branches too
    unbuildable: list[Blocker]  # nodes that are sound ONNX, and that the target can't build
    if_rankless: dict[str, Blocker]  # for each output of unknown rank, the node at which the rank is lost
    relies_on_profile: bool  # is it right only within the inputs' ranges?
    target: Target

    def source_tensors(self) -> dict[str, Held]:
        """Return the source's tensors that the outermost graph computes."""
        made = {tensor.name for node in self.graph.nodes for tensor in node.outputs}
        return {source: held for source, held in self.held if held.tensor.name in made}

    def check(self) -> None:
        """Run ONNX's checker and the parser's rules, as writing does."""
        fit_to_parser(*checked_model(self.graph, self.if_rankless), self.target)

    def write_with_inner(self, path: Path) -> None:
        write_onnx(*checked_model(self.graph, self.if_rankless), path)

    def write(self, path: Path, stage: Stage) -> list[str]:
        """Write the model itself, fitted to the target's parser, and return its ops.

        This drops the inner outputs, so `write_with_inner` must come first.
        """
        self.graph.outputs = self.graph.outputs[: self.output_count]
        model, large = checked_model(self.graph, self.if_rankless)
        record_repairs(fit_to_parser(model, large, self.target), self.target, stage)
        ops = [node.op_type for graph in graphs_in(model.graph) for node in graph.node]
        write_onnx(model, large, path)
        return ops


def to_onnx_graph(
    model: Model, inner: Sequence[Value], refusals: Refusals, options: Options, stage: Stage
) -> OnnxGraph:
    """Lower a copy of the model, map it to ONNX, and optimise that. Raise `Blocked` if some nodes have no ONNX form.

    The `inner` values become further outputs. `refusals` are the rewrite stage's.
    """
    lowered = model.copy(also_return=inner)
    for copy, value in zip(lowered.values(), model.values(), strict=True):
        copy.stands_for = (value,)
    source_ops = {node.name: node.op for node in lowered.graph.walk() if node.op != "Const"}
    if not all(value.static_shape for value in lowered.graph.params):
        infer_graph(lowered.graph)  # a copy has forgotten which values are sizes
    editor = Editor(lowered, options, stage, refusals)
    PassManager(editor).run(schedule.EXPORT_STAGE)

    build = OnnxBuilder(Namer([*lowered.inputs, *lowered.outputs], COUNTER))
    graph, tensors, unbuildable = map_graph(lowered, build, options.target, refusals, source_ops)
    layout = Layout(build, LAYOUT_RULES)
    layout.settle(graph)
    held = [
        (value.source, Held(*layout.stored(tensor)))
        for value, tensor in tensors.items()
        if value.source and tensor is not None and tensor.name not in layout.shuffled
    ]
    counterparts = {
        original: Held(*layout.stored(tensor))
        for value, tensor in tensors.items()
        for original in value.stands_for
        if tensor is not None
    }
    fuse_activations(graph, build)
    remove_dead_nodes(graph)
    fuse_biases(graph, build)
    raise_opset(graph, build, asked_opset(options))
    _give_outputs_own_nodes(graph, build)
    for tensor, (name, value) in zip(graph.outputs, lowered.outputs.items()):
        tensor.name = name
        tensor.dtype = np.dtype(value.dtype)
        tensor.shape = None if value.shape is None else list(value.shape)
    name_open_dimensions(graph, model)
    return OnnxGraph(
        graph,
        output_count=len(model.output_names),
        inner_names=dict(zip(inner, lowered.output_names[len(model.output_names) :])),
        source_ops=source_ops,
        shapes={name: value.shape for name, value in lowered.outputs.items()},
        dtypes={name: value.dtype for name, value in (lowered.inputs | lowered.outputs).items()},
        held=held,
        counterparts=counterparts,
        unbuildable=unbuildable,
        if_rankless=rank_blockers(model),
        relies_on_profile=editor.relies_on_profile,
        target=options.target,
    )


def _give_outputs_own_nodes(graph: gs.Graph, build: OnnxBuilder) -> None:
    """Make each output a distinct result of one of the graph's own nodes."""
    unclaimed = {tensor.name for node in graph.nodes for tensor in node.outputs}
    for node in graph.nodes:
        for inner in subgraphs(node):
            _give_outputs_own_nodes(inner, build)
            for tensor in inner.outputs:
                tensor.dtype = tensor.shape = None
    build.nodes = graph.nodes
    outputs = []
    for tensor in graph.outputs:
        build.name = tensor.name
        outputs.append(tensor if tensor.name in unclaimed else build.op("Identity", tensor))
        unclaimed.discard(tensor.name)
    graph.outputs = outputs
