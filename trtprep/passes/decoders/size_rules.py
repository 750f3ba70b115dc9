"""Rules for the ops that read or change a growing size: Shape, slices, concatenation, padding and reshaping."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from trtprep.graph.ir import Node, Value
from trtprep.graph.slice_masks import is_masked, sliced_axes
from trtprep.passes.decoders.prefixes import Factor, Prefixes, constant_entry
from trtprep.passes.loops.analysis import Declined

# A rule adds the stand-ins for a node's outputs, or raises Declined.
Rule = Callable[[Node, Prefixes], Sequence[Value]]


def axes_in(node: Node, position: int, rank: int) -> list[int]:
    """Return the axes that one of the node's inputs lists, counted from the front."""
    axes = node.inputs[position].known
    if axes is None:
        raise Declined("its axes are not constant")
    return [axis % rank for axis in axes.ravel().tolist()]


def _measure(node: Node, build: Prefixes) -> list[Value]:
    """Shape and Size count the real entries only."""
    results = []
    for tensor, output in zip(node.inputs, node.outputs):
        lengths = [build.length(tensor, axis) for axis in range(build.rank(tensor))]
        shape = build.op("Pack", *lengths) if lengths else build.constant([], "int32")
        results.append(build.cast(build.op("Prod", shape, 0) if node.op == "Size" else shape, output.dtype))
    return results


def _range(node: Node, build: Prefixes) -> list[Value]:
    start, limit, step = node.inputs
    if step.known is None or step.known != 1 or node.output.is_float:
        raise Declined("it does not count up by 1")
    count = build.op("Sub", build.largest(limit), build.largest(start))
    return [build.op("AddV2", build.op("Range", build.constant(0, start.dtype), count, step), build.of(start))]


def _from_the_front(index: Value, size: Value, build: Prefixes) -> Value:
    """As in Python, a negative index counts from the back."""
    if index.known is not None:
        return build.op("AddV2", index, size) if index.known < 0 else index
    return build.op("SelectV2", build.op("Less", index, 0), build.op("AddV2", index, size), index)


def _window(stand_in: Value, axis: int, start: Value, room: Value, build: Prefixes) -> Value:
    """Take `room` entries from `start` on. A gather does that, since TensorRT can't size a slice that moves."""
    if start.known == 0 and room.known is not None and stand_in.shape and room.known == stand_in.shape[axis]:
        return stand_in
    return build.take(stand_in, build.op("AddV2", build.op("Range", 0, room, 1), start), axis)


def _strided_slice(node: Node, build: Prefixes) -> list[Value]:
    """Take a window of each axis that grows or whose bounds are computed, and leave the others to the slice itself."""
    data, begin, end, strides = node.inputs
    if strides.known is None:
        raise Declined("its strides are not constant")
    result, masks = build.of(data), {name: node.attrs[name] for name in ("begin_mask", "end_mask")}
    begins, ends = ([constant_entry(each, at) for at in range(strides.known.size)] for each in (begin, end))
    for axis, (position, result_axis) in enumerate(sliced_axes(node, build.rank(data), strides.known.size)):
        if position is None:
            continue
        drops_axis = is_masked(node, "shrink_axis", position)
        has_begin = not is_masked(node, "begin", position)
        has_end = not is_masked(node, "end", position) and not drops_axis
        is_computed = (has_begin and begins[position] is None) or (has_end and ends[position] is None)
        if not is_computed and axis not in build.growing(data):
            continue
        if strides.known[position] != 1:
            raise Declined("it takes a growing axis in steps, or backwards")
        if drops_axis:
            index = build.element(build.of(begin), position) if has_begin else build.constant(0, "int32")
            start = _from_the_front(index, build.length(data, axis), build)
            result, begins[position] = _window(result, axis, start, build.constant(1, "int32"), build), 0
        elif has_begin or has_end:
            start, count = _span(node, position, build.of, build.length(data, axis), build)
            _, room = _span(node, position, build.largest, build.room(result, axis), build)
            build.note_shortfall(node.output, result_axis, build.op("Sub", room, count))
            result = _window(result, axis, start, room, build)
            masks = {name: mask | 1 << position for name, mask in masks.items()}
    bounds = [[entry or 0 for entry in entries] for entries in (begins, ends)]
    return build.like(node, [result, *(build.constant(each, strides.dtype) for each in bounds), strides], **masks)


def _span(
    node: Node, position: int, version_of: Callable[[Value], Value], size: Value, build: Prefixes
) -> tuple[Value, Value]:
    """Return where one axis of a StridedSlice starts and how long it is, at this step or at the last."""
    bounds = []
    for mask, vector, default in (("begin", node.inputs[1], build.constant(0, "int32")), ("end", node.inputs[2], size)):
        if is_masked(node, mask, position):
            bounds.append(default)
        else:
            index = _from_the_front(build.element(version_of(vector), position), size, build)
            bounds.append(build.clipped(index, 0, size))
    start, stop = bounds
    return start, build.op("Maximum", build.op("Sub", stop, start), 0)


def _slice(node: Node, build: Prefixes) -> list[Value]:
    data, begin, sizes = node.inputs
    result = build.of(data)
    for axis in range(build.rank(data)):
        start = build.element(build.of(begin), axis)
        if constant_entry(sizes, axis) == -1:
            if start.known == 0:
                continue
            room = build.op("Sub", build.room(result, axis), build.element(build.largest(begin), axis))
        else:
            room = build.element(build.largest(sizes), axis)
        build.require_prefixes(data, [axis])
        result = _window(result, axis, start, room, build)
    return [result]


def _concat(node: Node, build: Prefixes) -> list[Value]:
    """Join the parts with their padding, and move each part up to the real end of those before it."""
    *parts, _ = node.inputs
    rank = build.rank(parts[0])
    (axis,) = axes_in(node, -1, rank)
    if not any(axis in build.growing(part) for part in parts):
        return build.like(node, [build.of(each) for each in node.inputs])
    joined, gap = build.of(parts[0]), build.shortfall(parts[0], axis)
    for part in parts[1:]:
        added = build.of(part)
        real_end = build.op("Sub", build.room(joined, axis), gap)
        joined = build.op("ConcatV2", joined, added, axis)
        room = build.room(joined, axis)
        if gap.known == 0:
            pass
        elif added.shape and added.shape[axis] == 1:  # the usual one token, for which a select is cheapest
            joined = build.op("SelectV2", build.op("Equal", build.places(room, axis, rank), real_end), added, joined)
        else:
            places = build.op("Range", 0, room, 1)
            sources = build.op("SelectV2", build.op("Less", places, real_end), places, build.op("AddV2", places, gap))
            joined = build.take(joined, sources, axis)
        gap = build.op("AddV2", gap, build.shortfall(part, axis))
    build.note_shortfall(node.output, axis, gap)
    return [joined]


def _pad(node: Node, build: Prefixes) -> list[Value]:
    """The stand-in's own padding gets the op's constant too. What goes in front may be less at the last step."""
    data, pads = node.inputs[:2]
    rank = build.rank(data)
    filler = build.of(node.inputs[2]) if node.op == "PadV2" else build.constant(0, data.dtype)
    padded_axes = [axis for axis in range(rank) if any(constant_entry(pads, 2 * axis + side) != 0 for side in range(2))]
    build.require_prefixes(data, padded_axes)
    result = build.op("PadV2", build.filled(data, padded_axes, filler), build.largest(pads), filler)
    for axis in padded_axes:
        if constant_entry(pads, 2 * axis) is None:
            shift = build.op(
                "Sub", build.element(build.of(pads), 2 * axis), build.element(build.largest(pads), 2 * axis)
            )
            room = build.room(result, axis)
            sources = build.op("Sub", build.places(room, axis, rank), shift)
            is_inside = build.op("Equal", build.clipped(sources, 0, build.op("Sub", room, 1)), sources)
            moved = build.take(result, build.op("Reshape", sources, [-1]), axis)
            result = build.op("SelectV2", is_inside, moved, filler)
    return [result]


def _tile(node: Node, build: Prefixes) -> list[Value]:
    data, times = node.inputs
    stand_in = build.of(data)
    for axis in build.growing(node.output):
        is_kept = axis in build.growing(data) and constant_entry(times, axis) == 1
        if not is_kept and not (stand_in.shape and stand_in.shape[axis] == 1):
            raise Declined("it repeats an axis that grows")
    return build.like(node, [stand_in, build.largest(times)])


def _reshape(node: Node, build: Prefixes) -> list[Value]:
    """The stand-in is reshaped as the last step does it. That is right if each growing length stays in one axis."""
    data, target = node.inputs
    stand_in = build.of(data)
    if build.growing(data):
        _follow_factors(data, node.output, build)
    return build.like(node, [stand_in, build.largest(target)])


def _follow_factors(data: Value, result: Value, build: Prefixes) -> None:
    """Find the axis of the result that each growing length goes into, and what is merged in before it."""
    before, after = build.probes.shapes(data), build.probes.shapes(result)
    usable = before.all(axis=1)  # an empty tensor, such as the first cache, shows nothing
    found: dict[int, list[Factor]] = {axis: [] for axis in build.growing(result)}
    for axis in build.growing(data):
        for factor in build.merged.get((data, axis), [_alone(data, axis, build)]):
            start, length = before[:, :axis].prod(axis=1) * factor.outer, np.array(factor.length)
            new_axis = next((at for at in found if _holds(after[usable], start[usable], length[usable], at)), None)
            if new_axis is None:
                raise Declined("it splits an axis that grows")
            outer = np.where(usable, start // np.maximum(after[:, :new_axis].prod(axis=1), 1), 1)
            found[new_axis].append(dataclasses.replace(factor, outer=tuple(outer.tolist())))
    for axis, factors in found.items():
        if not factors:
            raise Declined("it splits an axis that grows")
        if factors != [_alone(result, axis, build)]:
            build.merged[result, axis] = factors


def _alone(value: Value, axis: int, build: Prefixes) -> Factor:
    """Return the factor of an axis that nothing was merged into."""
    sizes = build.probes.shapes(value)[:, axis].tolist()
    return Factor((1,) * len(sizes), tuple(sizes), (value, axis))


def _holds(shapes: np.ndarray, start: np.ndarray, length: np.ndarray, axis: int) -> bool:
    """Does a length lie wholly in this axis, given the product of the sizes that come before the length?"""
    up_to_axis = shapes[:, :axis].prod(axis=1)
    return not (start % up_to_axis).any() and not (up_to_axis * shapes[:, axis] % (start * length)).any()


def _with_largest_size(position: int) -> Rule:
    """Return the rule for an op that only repeats values, up to the sizes in one of its inputs."""

    def rule(node: Node, build: Prefixes) -> list[Value]:
        inputs = [build.largest(each) if at == position else build.of(each) for at, each in enumerate(node.inputs)]
        return build.like(node, inputs)

    return rule


SIZE_RULES: dict[str, Rule] = {
    **dict.fromkeys(("Shape", "ShapeN", "Size"), _measure),
    **dict.fromkeys(("Pad", "PadV2"), _pad),
    "Range": _range,
    "StridedSlice": _strided_slice,
    "Slice": _slice,
    "ConcatV2": _concat,
    "Tile": _tile,
    "Reshape": _reshape,
    "Fill": _with_largest_size(0),
    "BroadcastTo": _with_largest_size(1),
    "OneHot": _with_largest_size(1),
}
