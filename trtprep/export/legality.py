"""Check a mapped node against what the target can build."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_graphsurgeon as gs

from trtprep.export.tensors import Constant
from trtprep.graph.ir import Mark, Node, Value
from trtprep.graph.kinds import SIZE_INPUTS
from trtprep.graph.order import reachable
from trtprep.passes.refusals import Refusals, Unsupported, lacking_operator
from trtprep.targets.rules import MOST_AXES, lacking_feature
from trtprep.targets.table import Target


def why_not_built(node: Node, mapped: Sequence[gs.Node], target: Target, refusals: Refusals) -> Unsupported | None:
    """Return why the target can't build the ONNX nodes that `node` became, or None if it can."""
    if why := refusals.not_built.get(node):
        return why
    if Mark.FILLED_PART in node.marks and (why := refusals.not_padded.get(node)):
        return why
    for each in mapped:
        is_second_input_constant = len(each.inputs) > 1 and isinstance(each.inputs[1], Constant)
        if feature := lacking_feature(target, each.op, is_second_input_constant):
            return refusals.not_padded.get(node) or lacking_operator(feature, target)
    if any((value.rank or 0) > MOST_AXES for value in (*node.inputs, *node.outputs)):
        return Unsupported(f"TensorRT's tensors have at most {MOST_AXES} axes", "Merge neighbouring axes.")
    # TensorRT-RTX reports this when it builds here. With another target, it would only show on the user's device.
    if target.version and (deciding := input_that_decides_shape(node)):
        return Unsupported(
            f"the shape of its result depends on the values of input '{deciding.name}'",
            "Bind that input with --set, or cut the graph before this node.",
        )
    return None


def input_that_decides_shape(node: Node) -> Value | None:
    """Return a model input whose values, and not only its shape, flow into the sizes of the node's result."""

    def sources(value: Value) -> Sequence[Value]:
        if value.known is not None or value.op in ("Shape", "Size"):
            return ()
        return value.node.inputs

    sizes = [node.inputs[position] for position in SIZE_INPUTS.get(node.op, ())]
    for value in reachable(sizes, sources):
        if value.op == "Input" and value.node.graph.owner is None:
            return value
    return None
