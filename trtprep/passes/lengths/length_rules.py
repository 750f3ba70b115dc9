"""Rules for the ops that make a length or change it. Those that make one need no padded input."""

from __future__ import annotations

import math

from trtprep.graph.ir import Node, Value
from trtprep.graph.kinds import NMS
from trtprep.graph.slice_masks import is_masked, sliced_axes
from trtprep.passes.lengths.arithmetic import Length
from trtprep.passes.lengths.padded import (
    MOST_ROWS,
    Operand,
    Padded,
    PaddingBuilder,
    Rule,
    bound,
    fixed,
    shape_of,
    tensor_of,
    whole,
)
from trtprep.passes.lengths.row_rules import along_axes, axes_of, by_row, lowest_of
from trtprep.passes.lengths.scatter_rules import SCATTER_RULES
from trtprep.passes.lengths.set_rules import SET_RULES
from trtprep.passes.loops.analysis import Declined
from trtprep.passes.lowerings.nms import add_suppression

NOT_BY_DATA = "its length does not depend on the data"


def _varying_axis(data: Operand, sizes: list[Length]) -> int:
    """Return the axis along which the data is padded, or else that of the first size that depends on the data."""
    if isinstance(data, Padded):
        return data.axis
    for axis, size in enumerate(sizes):
        if size.varies:
            return axis
    raise Declined(NOT_BY_DATA)


def _fixed_except(entries: list[Length], axis: int, instead: int) -> list[int]:
    """Return the entries as numbers, with `instead` in place of the one for this axis."""
    return fixed([*entries[:axis], Length(instead), *entries[axis + 1 :]])


def _window(data: Padded, start: Length, length: Length, build: PaddingBuilder) -> Padded:
    """Return `length` entries from `start` on, with no more room than they can need."""
    if data.is_cut and start.fixed != 0:
        raise Declined("it needs later entries, and the length has no bound")
    most = length.high
    if data.room is not None and data.room < most:
        most = data.room
        if length.fixed is None:  # the same number, with a tighter bound
            length = build.at_most(length, most)
    room = None if most == math.inf else max(1, int(most))
    return build.with_room(data, room, start)._replace(length=length)


def _where(node: Node, operands: list[Operand], build: PaddingBuilder) -> list[Operand]:
    """Return the indices of the true elements in their order, padded to the number of all elements."""
    (mask,) = operands
    value = build.filled(mask, 0)
    rank = len(shape_of(value))
    if rank == 0:
        raise Declined("its input is a scalar")
    found = build.true_places(build.op("Reshape", build.cast(value, "bool"), [-1]))
    places = found.value
    columns = []  # of the flat places' indices along each axis, from the last
    for axis in range(rank - 1, 0, -1):
        columns.append(build.op("FloorMod", places, build.size(value, axis)))
        places = build.op("FloorDiv", places, build.size(value, axis))
    result = build.cast(build.op("Pack", places, *reversed(columns), axis=1), "int64")
    return [Padded(result, found.length)]


def _suppress(node: Node, operands: list[Operand], build: PaddingBuilder) -> list[Operand]:
    """Pad what a non-max suppression keeps to the most that it may keep. Boxes that are padding get no score."""
    if node.op.endswith("Overlaps"):
        whole(operands[0])  # declines a padded matrix of overlaps
    boxes, scores = (build.padded(each, 0) for each in operands[:2])
    if any(isinstance(each, Padded) for each in operands[:2]):
        room = min((each.room for each in (boxes, scores) if each.room is not None), default=None)
        boxes, scores = build.with_room(boxes, room), build.with_room(scores, room)
    real_scores = build.filled(scores, -math.inf) if scores.length.varies else scores.value
    (asked,) = build.lengths(node.inputs[2])
    pads_itself = node.attrs.get("pad_to_max_output_size")
    if pads_itself:
        (most,) = fixed([asked])
    elif scores.room is None:
        most = bound(asked)
    else:
        most = bound(build.smaller(asked, Length(scores.room)))
    thresholds = [whole(each) for each in operands[3:]]
    places, kept_scores, count = add_suppression(node, boxes.value, real_scores, thresholds, most, build)
    length = build.smaller(build.counted(count, most), asked)
    results: list[Operand] = [each if pads_itself else Padded(each, length) for each in (places, kept_scores)]
    if len(node.outputs) == 1:
        return results[:1]
    # V4 returns the places and their count, and V5 the scores between the two.
    build.know(node.outputs[-1], length)
    return [*results[: len(node.outputs) - 1], build.scalar(length)]


def _suppress_batches(node: Node, operands: list[Operand], build: PaddingBuilder) -> list[Operand]:
    """Our own Suppress has results of a fixed length already. Boxes that are padding get no score."""
    rank = len(shape_of(tensor_of(operands[1])))
    boxes, scores = build.padded(operands[0], rank - 1), build.padded(operands[1], rank - 1)
    room = min((each.room for each in (boxes, scores) if each.room is not None), default=None)
    real_scores = build.filled(build.with_room(scores, room), -math.inf)
    return list(build.like(node, [build.with_room(boxes, room).value, real_scores, *map(whole, operands[2:])]))


def _range(node: Node, operands: list[Operand], build: PaddingBuilder) -> list[Operand]:
    (start,), (limit,), (step,) = map(build.lengths, node.inputs)
    length = limit - start
    _varying_axis(operands[0], [length])  # declines a length that does not depend on the data
    if step.fixed != 1:
        raise Declined("its step is not 1")
    room, is_cut = _new_room(node, length, build)
    places = build.op("AddV2", build.op("Range", 0, room, 1), build.scalar(start))
    return [Padded(build.cast(places, node.output.dtype), length, 0, is_cut)]


def _fill(node: Node, operands: list[Operand], build: PaddingBuilder) -> list[Operand]:
    sizes = build.lengths(node.inputs[0])
    filler = whole(operands[1])
    axis = _varying_axis(filler, sizes)
    room, is_cut = _new_room(node, sizes[axis], build)
    return [Padded(build.op("Fill", build.vector(sizes, axis, room), filler), sizes[axis], axis, is_cut)]


def _tile(node: Node, operands: list[Operand], build: PaddingBuilder) -> list[Operand]:
    """Tile the other axes as before. Along an axis that is repeated a varying number of times, gather."""
    data, times = operands[0], build.lengths(node.inputs[1])
    axis = _varying_axis(data, times)
    tiled = build.op("Tile", tensor_of(data), build.vector(times, axis, 1))
    if isinstance(data, Padded) and times[axis].fixed == 1:
        return [data._replace(value=tiled)]
    size = shape_of(tiled)[axis]
    if isinstance(data, Padded) or not size:
        raise Declined("it repeats an axis whose size is not fixed")
    room, is_cut = _new_room(node, times[axis] * size, build)
    sources = build.op("FloorMod", build.op("Range", 0, room, 1), size)
    return [Padded(build.op("GatherV2", tiled, sources, axis), times[axis] * size, axis, is_cut)]


def _broadcast(node: Node, operands: list[Operand], build: PaddingBuilder) -> list[Operand]:
    data, sizes = operands[0], build.lengths(node.inputs[1])
    added_axes = len(sizes) - len(shape_of(tensor_of(data)))
    if isinstance(data, Padded):
        axis = data.axis + added_axes
        if not sizes[axis].equals(data.length):
            raise Declined("it may repeat the axis that varies")
        room, is_cut = build.size(data.value, data.axis), data.is_cut
    else:
        axis = _varying_axis(data, sizes)
        if axis >= added_axes and shape_of(data)[axis - added_axes] != 1:
            raise Declined("its input has that length already")
        room, is_cut = _new_room(node, sizes[axis], build)
    return [
        Padded(build.op("BroadcastTo", tensor_of(data), build.vector(sizes, axis, room)), sizes[axis], axis, is_cut)
    ]


def _new_room(node: Node, length: Length, build: PaddingBuilder) -> tuple[Value, bool]:
    """Return the room for a tensor that is made from nothing, and whether that cuts it."""
    if rows := build.rows_kept(node, length):
        return build.constant(rows, "int32"), True
    return build.room_for(length), False


def _top_k(node: Node, operands: list[Operand], build: PaddingBuilder) -> list[Operand]:
    """Take as many as k may be, with the lowest value in the padding.

    The padding comes last even beside real entries that are as low, since ties go to the first.
    """
    (k,) = build.lengths(node.inputs[1])
    data = operands[0]
    last_axis = len(shape_of(tensor_of(data))) - 1
    if isinstance(data, Padded) and data.axis != last_axis:
        fixed([k])  # declines a k that varies too
        return by_row(node, operands, build)
    _varying_axis(data, [k])  # declines if neither the data's length nor k depends on the data
    data = build.padded(data, last_axis)
    most = bound(k if data.room is None else Length(int(min(k.high, data.room))))
    if not data.room:
        data = build.with_more_room(data, most)
    values = build.like(node, [build.filled(data, lowest_of(data.value.dtype)), most])
    return [Padded(value, k, last_axis) for value in values]


def _slice(node: Node, operands: list[Operand], build: PaddingBuilder) -> list[Operand]:
    """Slice the other axes as before, and then take a window of the varying one."""
    starts, sizes = map(build.lengths, node.inputs[1:])
    axis = _varying_axis(operands[0], sizes)
    data = build.padded(operands[0], axis)
    sliced = build.op("Slice", data.value, build.vector(starts, axis, 0), build.vector(sizes, axis, -1))
    data = data._replace(value=sliced)
    length = build.if_negative(sizes[axis], data.length - starts[axis], data.room)  # a size of -1 takes the rest
    return [_window(data, starts[axis], length, build)]


def _strided_slice(node: Node, operands: list[Operand], build: PaddingBuilder) -> list[Operand]:
    """Slice the other axes as before, and then take a window of the varying one."""
    starts, ends, strides = map(build.lengths, node.inputs[1:])
    value = tensor_of(operands[0])
    axes = sliced_axes(node, len(shape_of(value)), len(strides))

    def stated_end(position: int | None) -> Length:
        if position is None or is_masked(node, "shrink_axis", position) or is_masked(node, "end", position):
            return Length(0)
        return ends[position]

    def unchanged_slice() -> Value:
        return build.like(node, [value, *map(build.vector, (starts, ends, strides))])[0]

    data = build.padded(operands[0], _varying_axis(operands[0], [stated_end(each.position) for each in axes]))
    position, result_axis = axes[data.axis]
    if position is None:
        return [Padded(unchanged_slice(), data.length, result_axis)]
    start = Length(0) if is_masked(node, "begin", position) else starts[position]
    is_whole_axis = is_masked(node, "begin", position) and is_masked(node, "end", position)
    if is_whole_axis and strides[position].fixed == -1:
        forwards = [value, fixed(starts), fixed(ends), _fixed_except(strides, position, 1)]
        return [build.reversed(data._replace(value=build.like(node, forwards)[0], axis=result_axis))]
    if start.low < 0 or strides[position].fixed != 1:
        raise Declined("it counts from the end, or in steps")
    if is_masked(node, "shrink_axis", position):
        return [unchanged_slice()]
    end = data.length if is_masked(node, "end", position) else _resolved_end(ends[position], data.length, build)
    inputs = [value, build.vector(starts, position), build.vector(ends, position), fixed(strides)]
    whole_axis = {mask: node.attrs[mask] | 1 << position for mask in ("begin_mask", "end_mask")}
    (sliced,) = build.like(node, inputs, **whole_axis)
    return [_window(Padded(sliced, end, result_axis, data.is_cut), start, end - build.smaller(start, end), build)]


def _resolved_end(end: Length, length: Length, build: PaddingBuilder) -> Length:
    """Return where x[:end] stops, from 0 to x's length. As in Python, a negative end counts from the back."""
    if end.low < 0:
        from_the_back = length - build.smaller(-end, length)
        end = build.if_negative(end, from_the_back, None)
    return build.smaller(end, length)


def _pad(node: Node, operands: list[Operand], build: PaddingBuilder) -> list[Operand]:
    """What the op adds after the varying axis is made of the padding, with the op's constant in it."""
    data = operands[0]
    pads = build.lengths(node.inputs[1])
    if not isinstance(data, Padded):
        raise Declined("its padding's length varies")
    before, after = pads[::2], pads[1::2]
    filler = [whole(each) for each in operands[2:]]  # only PadV2 has one
    (shift,) = fixed([before[data.axis]])
    total = before[data.axis] + data.length + after[data.axis]
    if data.is_cut and shift:
        raise Declined("it moves the entries, and the length has no bound")
    room = None if data.is_cut else build.room_for(total - Length(shift))
    value = build.filled(build.with_room(data, room), filler[0] if filler else 0)
    other_pads = build.op("Reshape", build.vector(pads, 2 * data.axis + 1), [-1, 2])
    return [Padded(build.like(node, [value, other_pads, *filler])[0], total, data.axis)]


def _concat(node: Node, operands: list[Operand], build: PaddingBuilder) -> list[Operand]:
    """Join the parts with their padding, and close the gaps with a gather."""
    first = next(each for each in operands if isinstance(each, Padded))
    if axes_of(node, len(first.shape), build) != [first.axis]:
        return along_axes(node, operands, build)
    parts = [build.padded(each, first.axis) for each in operands[:-1]]
    parts = [
        part if part.room is not None or part.is_cut else build.with_room(part, build.room_for(part.length))
        for part in parts
    ]
    joined = build.op("ConcatV2", *(part.value for part in parts), first.axis)
    total = sum((part.length for part in parts), Length(0))
    room = build.size(joined, first.axis)
    if total.high <= MOST_ROWS:
        room = build.op("Minimum", room, bound(total))

    # Each place in the result reads from further on in `joined`, by the padding of the parts before its own.
    counts = build.op("Pack", *(build.scalar(part.length) for part in parts))
    rooms = build.op("Pack", *(build.size(part.value, first.axis) for part in parts))
    places = build.op("Range", 0, room, 1)
    is_past = build.op("GreaterEqual", build.op("ExpandDims", places, 1), build.op("Cumsum", counts, 0))
    part_numbers = build.op("Sum", build.cast(is_past, "int32"), 1)
    gaps = build.op("Cumsum", build.op("Sub", rooms, counts), 0, exclusive=True)
    sources = build.op("AddV2", places, build.take(gaps, part_numbers, 0))
    return [Padded(build.take(joined, sources, first.axis), total, first.axis)]


def _measure(node: Node, operands: list[Operand], build: PaddingBuilder) -> list[Operand]:
    """Shape and Size count the real entries only."""
    (data,) = operands
    assert isinstance(data, Padded)
    sizes = [
        data.length if axis == data.axis else build.padded(data.value, axis).length for axis in range(len(data.shape))
    ]
    if node.op == "Size":
        sizes = [data.length * math.prod(_fixed_except(sizes, data.axis, 1))]
    build.know(node.output, *sizes)
    scalars = [build.cast(build.scalar(size), node.output.dtype) for size in sizes]
    return [scalars[0] if node.op == "Size" else build.op("Pack", *scalars)]


# The ops that can make a length depend on the data.
STARTING_RULES: dict[str, Rule] = {
    **dict.fromkeys(NMS, _suppress),
    "Where": _where,
    "Range": _range,
    "Fill": _fill,
    "Tile": _tile,
    "BroadcastTo": _broadcast,
    "TopKV2": _top_k,
    "Slice": _slice,
    "StridedSlice": _strided_slice,
    **SET_RULES,
}
LENGTH_RULES: dict[str, Rule] = {
    **STARTING_RULES,
    **dict.fromkeys(("Pad", "PadV2"), _pad),
    **dict.fromkeys(("Shape", "Size"), _measure),
    "ConcatV2": _concat,
    "Suppress": _suppress_batches,
    **SCATTER_RULES,
}
