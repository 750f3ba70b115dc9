"""Find the axis of an output whose length the data decides, among those that are open."""

from __future__ import annotations

from trtprep.graph.ir import Node
from trtprep.graph.model import Model
from trtprep.tfbridge.contents import size_of
from trtprep.tfbridge.shapes import ShapeError, infer_node


def varying_axis(model: Model, output: str) -> int:
    """Return the output's first axis that stays open when the inputs' sizes are fixed, or else its first open one."""
    shape = model.outputs[output].shape or ()
    open_axes = [axis for axis, size in enumerate(shape) if size is None]
    if len(open_axes) == 1:
        return open_axes[0]
    trial = model.copy()
    for name, param in trial.inputs.items():
        if name in model.ranges:
            param.shape = tuple(None if size is None else size.opt for size in model.ranges[name])
    try:
        for node in trial.graph.members:
            infer_node(node)
            _keep_rows(node)
    except ShapeError:  # the check of the profile reports that
        return open_axes[0]
    at_fixed_sizes = trial.outputs[output].shape or shape
    return next((axis for axis in open_axes if at_fixed_sizes[axis] is None), open_axes[0])


def _keep_rows(node: Node) -> None:
    """Add what TensorFlow's shape functions leave out: these ops' results have as many rows as their inputs."""
    if node.op == "CTCGreedyDecoder":
        node.outputs[2].entries = (size_of(node.inputs[0], 1), None)
    elif node.op in ("RaggedTensorToTensor", "RaggedTensorToSparse"):
        splits = node.inputs[-1 if node.op == "RaggedTensorToTensor" else 0].static_shape
        if splits and node.op == "RaggedTensorToSparse":
            node.outputs[2].entries = (splits[0] - 1, None)
        elif splits and len(node.inputs) == 4 and node.output.shape and node.output.shape[0] is None:
            node.output.shape = (splits[0] - 1, *node.output.shape[1:])
