"""Tell the values and shapes that depend on what the inputs hold from those that follow from the inputs' shapes."""

from __future__ import annotations

import math
from collections.abc import Sequence

from trtprep.graph.ir import Graph, Node, Value
from trtprep.graph.kinds import NMS, ops
from trtprep.graph.order import operands, reachable

MEASURING = ops("Shape Size")
_LARGEST_SHAPE_INPUT = 64  # TensorRT can take up to this many integers of an input as sizes
_SIZED_BY_ALL_INPUTS = NMS | ops("Where Range Fill Unique UniqueWithCounts DenseToDenseSetOperation")
_SIZED_BY_LATER_INPUTS = ops("Slice StridedSlice TopKV2 Tile BroadcastTo")


class Dependence:
    """`by_data` has the values that depend on the data, and `shaped_by_data` those whose shape does."""

    def __init__(self, graph: Graph) -> None:
        self.by_data = set(graph.params)
        self.shaped_by_data: set[Value] = set()
        for node in graph.walk():
            self.update(node)

    def update(self, node: Node) -> None:
        """Judge a node's outputs by what is now known of its inputs."""
        inputs = operands(node)
        self.by_data.update(value for value in inputs if value.op == "Input")
        self.by_data.difference_update(node.outputs)
        self.shaped_by_data.difference_update(node.outputs)
        # TensorRT takes the length of a Where for data, even if only sizes decide it, as for a grid of anchors.
        starts = node.op == "Where" or not self.by_data.isdisjoint(deciding_length(node))
        if starts or not self.shaped_by_data.isdisjoint(inputs):
            self.shaped_by_data.update(value for value in node.outputs if value.static_shape is None)
        sources = self.shaped_by_data if node.op in MEASURING else self.by_data
        if not sources.isdisjoint(inputs):
            self.by_data.update(node.outputs)


def deciding_length(node: Node) -> Sequence[Value]:
    """Return the inputs whose values decide the length of the result, if this op can start a chain."""
    if node.op in _SIZED_BY_LATER_INPUTS:
        return node.inputs[1:]
    if node.op == "Fill":
        return node.inputs[:1]
    return node.inputs if node.op in _SIZED_BY_ALL_INPUTS else ()


def is_sized_by_contents(node: Node) -> bool:
    """Does the length of the result depend on an input of the model that holds data, and not a list of sizes?"""

    def sources(value: Value) -> Sequence[Value]:
        if value.op == "If":  # `passes.branches` deals with a choice between sizes
            return [region.results[value.index] for region in value.node.regions.values()]
        return () if value.known is not None or value.op in MEASURING else operands(value.node)

    def holds_contents(value: Value) -> bool:
        shape = value.static_shape
        return value.is_float or shape is None or math.prod(shape) > _LARGEST_SHAPE_INPUT

    found = reachable(deciding_length(node), sources)
    inputs = [value for value in found if value.op == "Input" and not value.node.graph.owner]
    # Integers that are summed, or of which the largest is taken, are lengths of rows and no shape.
    is_reduced = any(value.op in ("Sum", "Max") for value in found)
    return any(holds_contents(value) or (is_reduced and value.rank) for value in inputs)
