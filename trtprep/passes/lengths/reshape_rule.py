"""The rule for Reshape, which may keep a padded tensor's entries, split them, or join them."""

from __future__ import annotations

import math

from trtprep.graph.ir import Node, Value
from trtprep.passes.lengths.arithmetic import Length
from trtprep.passes.lengths.padded import Operand, Padded, PaddingBuilder, fixed
from trtprep.passes.loops.analysis import Declined


def reshape(node: Node, operands: list[Operand], build: PaddingBuilder) -> list[Operand]:
    """Reshape the padding too where it stays at the end of one axis. Otherwise gather the real elements."""
    data = operands[0]
    target = build.lengths(node.inputs[1])
    if not isinstance(data, Padded):
        raise Declined("it has other open sizes")
    result = _with_axes_of_one(data, target, build) or _as_rows(data, target, build)
    return [result or _by_gather(data, target, build)]


def _with_axes_of_one(data: Padded, target: list[Length], build: PaddingBuilder) -> Padded | None:
    """Handle a target that is known to have the same sizes up to the varying one, but for sizes of 1."""
    axis = next((at for at, size in enumerate(target) if size.equals(data.length)), None)
    if axis is None:
        return None
    leading = [build.padded(data.value, at).length for at in range(data.axis)]
    old, new = ([size.key for size in sizes if size.fixed != 1] for sizes in (leading, target[:axis]))
    if old != new:
        return None
    shape = build.vector(target, axis, build.size(data.value, data.axis))
    return Padded(build.op("Reshape", data.value, shape), data.length, axis)


def _as_rows(data: Padded, target: list[Length], build: PaddingBuilder) -> Operand | None:
    """Handle entries of a fixed size that each split into several, with only axes of size 1 before them."""
    leading_shape, entry_shape = data.shape[: data.axis], data.shape[data.axis + 1 :]
    if None in entry_shape or any(size != 1 for size in leading_shape):
        return None
    entry_size = math.prod(size for size in entry_shape if size is not None)
    if entry_size and all(size.fixed and size.fixed > 0 for size in target):  # the op fails at any other length
        count = math.prod(fixed(target)) // entry_size
        return build.op("Reshape", build.with_room(data, count).value, fixed(target))
    axis = next((at for at, size in enumerate(target) if size.fixed != 1), 0)
    if any(size.terms for size in target[axis + 1 :]):
        return None
    new_shape = fixed(target[axis + 1 :])  # of one entry
    if not target or min([entry_size, *new_shape]) < 1 or entry_size % math.prod(new_shape) != 0:
        return None
    result = build.op("Reshape", data.value, [1] * axis + [-1, *new_shape])
    return Padded(result, data.length * (entry_size // math.prod(new_shape)), axis)


def _by_gather(data: Padded, target: list[Length], build: PaddingBuilder) -> Padded:
    """View both tensors as [outer, length, inner], and find where each element of the result is in the input."""
    open_axes = [at for at, size in enumerate(target) if size.varies or size.fixed == -1]
    if len(open_axes) != 1:
        raise Declined("the lengths of two of its axes would vary" if open_axes else "it joins entries")
    if data.is_cut:
        raise Declined("it moves the entries, and the length has no bound")
    (axis,) = open_axes
    old_sizes = [build.size(data.value, at) for at in range(len(data.shape))]
    new_sizes = [build.scalar(size) for size in target]
    # Elements move in blocks, which are whole feature vectors where those are kept.
    inner, new_inner = build.product(old_sizes[data.axis + 1 :]), build.product(new_sizes[axis + 1 :])
    block = 1 if inner.known is None or new_inner.known is None else math.gcd(int(inner.known), int(new_inner.known))
    inner, new_inner = (build.op("FloorDiv", size, max(block, 1)) for size in (inner, new_inner))
    outer, new_outer = build.product(old_sizes[: data.axis]), build.product(new_sizes[:axis])

    def new_length(old_length: Value) -> Value:
        divisor = build.op("Maximum", build.product([new_outer, new_inner]), 1)
        return build.op("FloorDiv", build.product([outer, old_length, inner]), divisor)

    count = build.scalar(data.length)
    room = build.op("Maximum", new_length(old_sizes[data.axis]), 1)
    length = target[axis] if target[axis].varies else build.counted_up_to(new_length(count), room)
    starts = build.op("Mul", build.op("Range", 0, new_outer, 1), build.product([build.scalar(length), new_inner]))
    real_places = build.op(
        "AddV2", build.op("ExpandDims", starts, 1), build.op("Range", 0, build.product([room, new_inner]), 1)
    )
    run = build.op("Maximum", build.product([count, inner]), 1)
    gap = build.op("Sub", build.product([old_sizes[data.axis], inner]), run)
    sources = build.op("AddV2", real_places, build.op("Mul", build.op("FloorDiv", real_places, run), gap))
    moved = build.take(build.op("Reshape", data.value, [-1, max(block, 1)]), sources, 0)
    return Padded(build.op("Reshape", moved, build.vector(target, axis, room)), length, axis)
