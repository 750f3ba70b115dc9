"""Name the open dimensions of the ONNX inputs and outputs. TensorRT takes equal names for equal sizes."""

from __future__ import annotations

import onnx_graphsurgeon as gs

from trtprep.graph.model import Model
from trtprep.options.named_sizes import Axis
from trtprep.passes.tied_sizes.outputs import output_sizes


def name_open_dimensions(graph: gs.Graph, model: Model) -> None:
    """Only tied axes share a name. An output's axis gets one where it is a known sum of the inputs' sizes."""
    inputs = model.open_sizes().axes
    for tensor in graph.inputs:
        for position, size in enumerate(tensor.shape):
            if size is None:
                axis = Axis(tensor.name, position)
                tensor.shape[position] = str(inputs.get(axis, axis.own_name))
    shapes = {tensor.name: tensor.shape for tensor in graph.outputs}
    for (name, position), total in output_sizes(model).items():
        shape = shapes[name]
        if shape and len(shape) == model.outputs[name].rank and shape[position] is None:
            shape[position] = str(total)
