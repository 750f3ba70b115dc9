"""Rules for the ops that keep a tensor's length: each entry is worked on by itself, or all are reduced."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from trtprep.graph.ir import Node, Value
from trtprep.graph.kinds import AXIS_INPUT, CONVOLUTION, ELEMENTWISE, INTERPOLATING_RESIZE, MOVES_DATA, ops
from trtprep.passes.lengths.arithmetic import Length, counts_true_elements
from trtprep.passes.lengths.padded import Operand, Padded, PaddingBuilder, Rule, fixed, shape_of, tensor_of, whole
from trtprep.passes.lengths.reshape_rule import reshape
from trtprep.passes.loops.analysis import Declined

DIVIDING = ops("Div FloorDiv FloorMod Mod TruncateDiv TruncateMod")
_NEVER_BROADCASTS = ops("Select AddN BiasAdd ClipByValue")  # but for scalars
_ADDS_AXIS = ops("ExpandDims Pack OneHot")
_REMOVES_AXES = ops("Unpack Squeeze ArgMax ArgMin")
# Each row of their result depends only on the same row of their first input, if that has two axes or more.
BY_ROW = CONVOLUTION | INTERPOLATING_RESIZE
BY_ROW |= ops("MaxPool AvgPool ResizeNearestNeighbor DepthToSpace SpaceToDepth LRN")
MATMULS = ops("MatMul BatchMatMul BatchMatMulV2")
# What the padding must hold so as not to change the result.
_NEUTRAL = {"Sum": 0, "Any": 0, "Cumsum": 0, "Prod": 1, "All": 1, "Cumprod": 1}


def alike(operands: Sequence[Operand], build: PaddingBuilder) -> tuple[Padded, list[Value]]:
    """Return the padded operand with the least room, and every operand's tensor, the padded ones cut to that room.

    The padded ones must have the same length.
    """
    padded = [each for each in operands if isinstance(each, Padded)]
    first = min(padded, key=lambda each: math.inf if each.room is None else each.room)
    room = build.size(first.value, first.axis)

    def fitted(operand: Operand) -> Value:
        return (
            build.with_room(operand, room).value
            if isinstance(operand, Padded) and operand is not first
            else tensor_of(operand)
        )

    return first, list(map(fitted, operands))


def elementwise(node: Node, operands: list[Operand], build: PaddingBuilder) -> list[Operand]:
    """The op runs on the padding too."""
    ranks = [len(shape_of(tensor_of(each))) for each in operands]
    first = next(each for each in operands if isinstance(each, Padded))
    if node.attrs.get("data_format", "NHWC") != "NHWC":
        raise Declined("its channels come first")
    if node.op == "Select" and ranks[0] == 1:  # its condition chooses whole rows
        axes = [0] * len(operands)
    else:
        axes = [rank + first.axis - len(first.shape) for rank in ranks]
    spanning = {
        position: build.padded(each, axis)
        for position, (each, axis) in enumerate(zip(operands, axes))
        if isinstance(each, Padded) or (axis >= 0 and shape_of(each)[axis] != 1)
    }
    broadcasts = node.op not in _NEVER_BROADCASTS
    matched = dict(zip(spanning, with_one_length(list(spanning.values()), build, broadcasts)))
    first, values = alike([matched.get(position, each) for position, each in enumerate(operands)], build)
    if node.op in DIVIDING and not node.output.is_float and 1 in matched:
        values[1] = build.filled(matched[1]._replace(value=values[1]), 1)  # an integer division by 0 would fail
    return [Padded(value, first.length, max(axes)) for value in build.like(node, values)]


def with_one_length(parts: list[Padded], build: PaddingBuilder, broadcasts: bool = False) -> list[Padded]:
    """Give the same length and room to an op's operands, whose lengths may not be known to be equal.

    TensorFlow fails unless they are equal, or the op broadcasts and repeats an entry that is alone.
    """
    if all(each.length.equals(parts[0].length) for each in parts):
        return parts
    tightest = min(parts, key=lambda each: (each.length.fixed in (None, 1), each.room or math.inf))
    length, room = tightest.length, build.size(tightest.value, tightest.axis)
    if broadcasts and length.fixed in (None, 1):
        count = build.scalar(length)
        for other in (each for each in parts if each is not tightest):
            count = build.op("SelectV2", build.op("Equal", count, 1), build.scalar(other.length), count)
            room = build.op("Maximum", room, build.size(other.value, other.axis))
        is_cut = any(each.is_cut for each in parts)
        length = build.counted(count, None) if is_cut else build.counted_up_to(count, room)
    places = build.op("Range", 0, room, 1)
    results = []
    for part in parts:
        sources = build.op("Minimum", places, build.scalar(part.length - Length(1)))
        table = part if part.room else build.with_more_room(part, 1)  # it may be empty
        results.append(Padded(build.take(table.value, sources, part.axis), length, part.axis))
    return results


def by_row(node: Node, operands: list[Operand], build: PaddingBuilder) -> list[Operand]:
    """The op runs on the padding too, which must be whole rows of its first input."""
    data = build.padded(operands[0], 0)
    others = [whole(each) for each in operands[1:]]
    if len(data.shape) < 2:
        raise Declined("it mixes the entries")
    return [data._replace(value=value) for value in build.like(node, [data.value, *others])]


def axes_of(node: Node, rank: int, build: PaddingBuilder) -> list[int]:
    """Return the axes that the op works along, counted from the front. `rank` is that of its input."""
    if node.op in AXIS_INPUT:
        axes = fixed(build.lengths(node.inputs[AXIS_INPUT[node.op]]))
    elif node.op == "Squeeze":
        axes = list(node.attrs["squeeze_dims"])
        if not axes:
            raise Declined("which axes it removes is only known at run time")
    else:
        axes = [node.attrs["axis"]]
    if node.op in _ADDS_AXIS:
        rank += 1
    return [axis % rank for axis in axes]


def along_axes(node: Node, operands: list[Operand], build: PaddingBuilder) -> list[Operand]:
    """An op along other axes runs on the padding too, and may only move the padded axis."""
    axis = next(each.axis for each in operands if isinstance(each, Padded))
    if node.op in ("ConcatV2", "Pack"):
        joined = [build.padded(each, axis) for each in operands[MOVES_DATA[node.op]]]
        operands = [*with_one_length(joined, build), *operands[len(joined) :]]
    first, values = alike(operands, build)
    axes = axes_of(node, len(first.shape), build)
    if node.op in _ADDS_AXIS:
        if axes[0] <= axis:
            axis += 1
    elif axis in axes:
        return [_along_padded_axis(node, first, axes, values[1:], build)]
    elif node.op in _REMOVES_AXES or not node.attrs.get("keep_dims", True):
        axis -= len([each for each in axes if each < first.axis])
    return [Padded(value, first.length, axis) for value in build.like(node, values)]


def _along_padded_axis(
    node: Node, data: Padded, axes: list[int], others: list[Value], build: PaddingBuilder
) -> Operand:
    """Reduce or accumulate, with a value in the padding that can't change the result."""
    dtype = data.value.dtype
    if node.op == "ReverseV2":
        other_axes = [axis for axis in axes if axis != data.axis]
        value = build.op("ReverseV2", data.value, other_axes) if other_axes else data.value
        return build.reversed(data._replace(value=value))
    if node.op == "Mean" and data.value.is_float:
        total = build.op("Sum", build.filled(data, 0), *others, **node.attrs)
        sizes = [build.scalar(data.length) if axis == data.axis else build.size(data.value, axis) for axis in axes]
        count = build.op("Prod", build.op("Pack", *sizes), 0)
        return build.op("RealDiv", total, build.cast(count, dtype))
    if node.op in ("Max", "ArgMax") and dtype != "bool":
        neutral = lowest_of(dtype)
    elif node.op in ("Min", "ArgMin") and dtype != "bool":
        neutral = highest_of(dtype)
    elif node.op in _NEUTRAL:
        neutral = _NEUTRAL[node.op]
    else:
        raise Declined("it works along the axis that varies")
    (result,) = build.like(node, [build.filled(data, neutral), *others])
    if counts_true_elements(node) and data.value.static_shape is not None:
        build.know(node.output, build.counted(result, math.prod(data.value.static_shape)))
    return data._replace(value=result) if node.op in ("Cumsum", "Cumprod") else result


def lowest_of(dtype: str) -> float:
    return -math.inf if "float" in dtype else np.iinfo(dtype).min


def highest_of(dtype: str) -> float:
    return math.inf if "float" in dtype else np.iinfo(dtype).max


def _transpose(node: Node, operands: list[Operand], build: PaddingBuilder) -> list[Operand]:
    first, values = alike(operands, build)
    order = [axis % len(first.shape) for axis in fixed(build.lengths(node.inputs[1]))]
    return [Padded(build.like(node, values)[0], first.length, order.index(first.axis))]


def _search(node: Node, operands: list[Operand], build: PaddingBuilder) -> list[Operand]:
    """The padding of a sorted sequence gets the highest value, and each place that is found stops at its length."""
    sequence, values = operands
    if any(isinstance(each, Padded) and each.axis != 1 for each in operands):
        raise Declined("the number of its sequences varies")
    (found,) = build.like(node, [build.filled(sequence, highest_of(tensor_of(sequence).dtype)), tensor_of(values)])
    if isinstance(sequence, Padded):
        found = build.op("Minimum", found, build.cast(build.scalar(sequence.length), found.dtype))
    return [values._replace(value=found) if isinstance(values, Padded) else found]


def _gather(node: Node, operands: list[Operand], build: PaddingBuilder) -> list[Operand]:
    """The result is padded where the indices are, or where the table is along another axis than the gathered one."""
    table, indices = operands[:2]
    rank = len(shape_of(tensor_of(table)))
    axis = 0
    if node.op == "GatherV2":
        axis = fixed(build.lengths(node.inputs[2]))[0] % rank
    keeps_padded_axis = isinstance(table, Padded) and table.axis != axis
    batch_dims = node.attrs.get("batch_dims", 0)
    pads_batch = isinstance(indices, Padded) and indices.axis < batch_dims
    if batch_dims < 0 or pads_batch or (keeps_padded_axis and (batch_dims or isinstance(indices, Padded))):
        raise Declined("the lengths of two of its axes would vary")
    result = build.take(tensor_of(table), tensor_of(indices), axis, batch_dims)
    if isinstance(indices, Padded):
        return [Padded(result, indices.length, axis + indices.axis - batch_dims)]
    assert isinstance(table, Padded)
    added_axes = len(shape_of(result)) - rank
    if table.axis == axis:
        return [result]
    return [Padded(result, table.length, table.axis + added_axes if axis < table.axis else table.axis)]


def _gather_nd(node: Node, operands: list[Operand], build: PaddingBuilder) -> list[Operand]:
    table, indices = operands
    is_along_coordinates = isinstance(indices, Padded) and indices.axis == len(indices.shape) - 1
    picked_axes = shape_of(tensor_of(indices))[-1] or 0
    if is_along_coordinates or (isinstance(table, Padded) and table.axis >= picked_axes):
        raise Declined("it does not pick entries")
    result = build.op("GatherNd", tensor_of(table), build.filled(indices, 0))
    return [indices._replace(value=result) if isinstance(indices, Padded) else result]


def _crop(node: Node, operands: list[Operand], build: PaddingBuilder) -> list[Operand]:
    """The padding asks for an empty box of the first image, which is always there."""
    image, size = whole(operands[0]), whole(operands[3])
    first, values = alike(with_one_length([build.padded(each, 0) for each in operands[1:3]], build), build)
    boxes, image_numbers = (build.filled(first._replace(value=value), 0) for value in values)
    return [first._replace(value=build.like(node, [image, boxes, image_numbers, size])[0])]


def _list_of_rows(node: Node, operands: list[Operand], build: PaddingBuilder) -> list[Operand]:
    """The twin of a list is the twin of its stacked elements, so making a list and stacking it change nothing."""
    if not isinstance(operands[0], Padded) or (operands[0].axis != 0 and node.op != "TensorListStack"):
        raise Declined("the length of the list's elements varies")
    return operands[:1]


def _list_item(node: Node, operands: list[Operand], build: PaddingBuilder) -> list[Operand]:
    if isinstance(operands[0], Padded) and operands[0].axis != 0:
        raise Declined("the length of the list's elements varies")
    rows = tensor_of(operands[0])
    if rows.op == "TensorListFromTensor":
        rows = rows.node.inputs[0]
    if rows.dtype == "variant":
        raise Declined("its list does not come from one tensor")
    return [build.take(rows, whole(operands[1]), 0)]


ROW_RULES: dict[str, Rule] = {
    **dict.fromkeys(ELEMENTWISE | _NEVER_BROADCASTS, elementwise),
    **dict.fromkeys(BY_ROW, by_row),
    **dict.fromkeys(AXIS_INPUT.keys() | ops("Pack Unpack Squeeze OneHot"), along_axes),
    **dict.fromkeys(("Gather", "GatherV2"), _gather),
    "EnsureShape": lambda node, operands, build: operands,
    "Transpose": _transpose,
    **dict.fromkeys(("LowerBound", "UpperBound"), _search),
    "Reshape": reshape,
    "GatherNd": _gather_nd,
    "CropAndResize": _crop,
    **dict.fromkeys(("TensorListFromTensor", "TensorListStack"), _list_of_rows),
    "TensorListGetItem": _list_item,
}
