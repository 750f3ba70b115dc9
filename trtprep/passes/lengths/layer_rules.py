"""Rules for the layers that follow a length regulator, whose varying axis is time and not the batch."""

from __future__ import annotations

import math

from trtprep.graph.ir import Node
from trtprep.graph.kinds import BATCH_NORM, CONVOLUTION
from trtprep.passes.lengths.arithmetic import Length
from trtprep.passes.lengths.padded import Operand, Padded, PaddingBuilder, Rule, shape_of, tensor_of, whole
from trtprep.passes.lengths.row_rules import MATMULS, alike, by_row, with_one_length
from trtprep.passes.loops.analysis import Declined


def _matmul(node: Node, operands: list[Operand], build: PaddingBuilder) -> list[Operand]:
    """Padded rows or columns give padded ones. Along the axis that is summed over, the padding becomes zeros."""
    flags = ("transpose_a", "transpose_b") if node.op == "MatMul" else ("adj_x", "adj_y")
    ranks = [len(shape_of(tensor_of(each))) for each in operands]
    summed_axes = [ranks[0] - (2 if node.attrs[flags[0]] else 1), ranks[1] - (1 if node.attrs[flags[1]] else 2)]
    padded = [(side, each) for side, each in enumerate(operands) if isinstance(each, Padded)]
    if all(each.axis == summed_axes[side] for side, each in padded):
        parts = with_one_length([build.padded(each, axis) for each, axis in zip(operands, summed_axes)], build)
        _, values = alike(parts, build)
        return list(
            build.like(node, [build.filled(part._replace(value=value), 0) for part, value in zip(parts, values)])
        )
    (side, data), *others = padded
    if others:
        raise Declined("the lengths of two of its axes would vary")
    if data.axis >= ranks[side] - 2:
        axis = max(ranks) - 2 + side
    elif ranks[1 - side] == 2:
        axis = data.axis
    else:
        raise Declined("the number of its matrices varies")
    return [Padded(build.like(node, [tensor_of(each) for each in operands])[0], data.length, axis)]


def _softmax(node: Node, operands: list[Operand], build: PaddingBuilder) -> list[Operand]:
    (data,) = operands
    assert isinstance(data, Padded)
    is_along_padding = data.axis == len(data.shape) - 1
    return [
        data._replace(value=build.like(node, [build.filled(data, -math.inf) if is_along_padding else data.value])[0])
    ]


def _convolve(node: Node, operands: list[Operand], build: PaddingBuilder) -> list[Operand]:
    """With zeros in the padding, a window that passes the last real entry reads what it would past the end."""
    data = operands[0]
    if not isinstance(data, Padded) or data.axis == 0:
        return by_row(node, operands, build)
    kernel = whole(operands[1])
    is_spatial = node.attrs["data_format"].endswith("C") and data.axis < len(data.shape) - 1
    if not is_spatial or node.attrs["strides"][data.axis] != 1 or node.attrs["padding"] == "EXPLICIT":
        raise Declined("it takes strides along the axis that varies, or has its channels first")
    length = data.length
    if node.attrs["padding"] == "VALID":
        lost = ((shape_of(kernel)[data.axis - 1] or 1) - 1) * node.attrs["dilations"][data.axis]
        length -= build.smaller(Length(lost), length)
        data = build.with_more_room(data, lost)
    return [Padded(build.like(node, [build.filled(data, 0), kernel])[0], length, data.axis)]


def _batch_norm(node: Node, operands: list[Operand], build: PaddingBuilder) -> list[Operand]:
    """With stored statistics it works on each element alone, and without them on each channel.

    Keras 2's layer normalisation is such an op, with a channel for each frame.
    """
    data = operands[0]
    if not isinstance(data, Padded) or any(value.uses for value in node.outputs[1:]):
        raise Declined("it mixes the entries")
    others = operands[1:]
    if node.attrs["is_training"]:
        if data.axis != node.attrs["data_format"].index("C"):
            raise Declined("it mixes the entries")
        room = build.size(data.value, data.axis)
        others[:2] = [build.with_room(build.padded(each, 0), room).value for each in others[:2]]
    result, *statistics = build.like(node, [data.value, *map(whole, others)])
    return [data._replace(value=result), *(data._replace(value=value) for value in statistics)]


LAYER_RULES: dict[str, Rule] = {
    **dict.fromkeys(MATMULS, _matmul),
    **dict.fromkeys(("Softmax", "LogSoftmax"), _softmax),
    **dict.fromkeys(CONVOLUTION, _convolve),
    **dict.fromkeys(BATCH_NORM, _batch_norm),
}
