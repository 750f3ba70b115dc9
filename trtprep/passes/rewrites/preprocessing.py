"""Fold the channel order, mean and std of a frame's preprocessing into the first convolution."""

from __future__ import annotations

import numpy as np

from trtprep.graph.ir import Mark, Node, Value
from trtprep.graph.kinds import is_zero
from trtprep.passes.definitions import rewrite
from trtprep.passes.editor import Editor
from trtprep.passes.lowerings.windows import padding_of

_LAST_AXIS = 3  # where the preprocessing has the channels


@rewrite("preprocessing folded into the first convolution", ("Conv2D",))
def fold_preprocessing(node: Node, editor: Editor) -> Value | None:
    """Conv((x[..., ::-1] - mean) / std, w)  becomes  Conv(x, w[:, :, ::-1] / std) + bias.

    The mean stays outside a convolution that pads, since the padding must be zero after it is taken off. It stays
    outside for INT8 too, whose scales are symmetric: pixels from 0 to 255 would use only half of the steps.
    """
    data, kernel = node.inputs
    between: list[Node] = []
    channel_axis = node.attrs["data_format"].index("C")
    while (earlier_axis := _channel_axis_before(data.node, channel_axis)) is not None:
        between.append(data.node)
        data, channel_axis = data.node.inputs[0], earlier_axis
    step = data.node
    if Mark.PREPROCESSING not in step.marks or channel_axis != _LAST_AXIS or kernel.weights is None:
        return None
    pixels, numbers = step.inputs[0], step.inputs[1].known
    if numbers is None or data.shape is None or kernel.weights.shape[2] != data.shape[_LAST_AXIS]:
        return None  # it convolves in groups
    weights, bias = kernel.weights.load().astype("float64"), None
    if step.op == "RealDiv":
        weights = weights / numbers[:, None]
    elif step.op == "GatherV2":
        is_source = np.eye((pixels.shape or ())[_LAST_AXIS] or 0)[numbers]  # a row for each of the model's channels
        weights = np.einsum("hwco,cf->hwfo", weights, is_source)
    elif editor.options.precision == "int8" or _pads(node) or any(each.op != "Transpose" for each in between):
        return None
    else:
        bias = -np.einsum("hwco,c->o", weights, numbers)
    for each in reversed(between):
        (pixels,) = editor.like(each, [pixels, *each.inputs[1:]])
    (result,) = editor.like(node, [pixels, editor.constant(weights, kernel.dtype, kernel.name)])
    if bias is None:
        return result
    return editor.op("BiasAdd", result, editor.constant(bias, kernel.dtype), data_format=node.attrs["data_format"])


def _channel_axis_before(node: Node, axis: int) -> int | None:
    """Follow the channels back through a transpose, or a padding of the other axes with zeros. Else return None."""
    if node.op not in ("Transpose", "Pad", "PadV2") or (numbers := node.inputs[1].known) is None:
        return None
    if node.op == "Transpose":
        return int(numbers[axis])
    return None if numbers[axis].any() or not all(map(is_zero, node.inputs[2:])) else axis


def _pads(node: Node) -> bool:
    """May a window reach past the picture's edge?"""
    if node.attrs["padding"] == "VALID":
        return False
    shape, kernel_shape = node.inputs[0].shape, node.inputs[1].static_shape
    assert shape and kernel_shape
    for side, window in zip("HW", kernel_shape):
        axis = node.attrs["data_format"].index(side)
        extent = (window - 1) * node.attrs["dilations"][axis] + 1
        # A size of 1 gets the most padding that any size does.
        if any(padding_of(node, axis, shape[axis] or 1, extent)):
            return True
    return False
