"""Read the bit masks with which a StridedSlice says what it does with each axis."""

from __future__ import annotations

from typing import NamedTuple

from trtprep.graph.ir import Node


class SlicedAxis(NamedTuple):
    """What a StridedSlice does with one axis of its input."""

    position: int | None  # in the slice's begin, end and strides; None if the slice does not name this axis
    result_axis: int


def is_masked(node: Node, mask: str, position: int) -> bool:
    """Is the bit for this position set in a StridedSlice's begin_mask, end_mask or other mask?"""
    return bool(node.attrs[f"{mask}_mask"] >> position & 1)


def sliced_axes(node: Node, rank: int, positions: int) -> list[SlicedAxis]:
    """Describe each axis of the input of a StridedSlice whose begin, end and strides have `positions` entries."""
    named = [
        at for at in range(positions) if not is_masked(node, "new_axis", at) and not is_masked(node, "ellipsis", at)
    ]
    axes: list[SlicedAxis] = []
    result_axis = 0
    for at in range(positions):
        if is_masked(node, "ellipsis", at):
            for _ in range(rank - len(named)):
                axes.append(SlicedAxis(None, result_axis))
                result_axis += 1
        elif is_masked(node, "new_axis", at):
            result_axis += 1
        else:
            axes.append(SlicedAxis(at, result_axis))
            if not is_masked(node, "shrink_axis", at):
                result_axis += 1
    while len(axes) < rank:
        axes.append(SlicedAxis(None, result_axis))
        result_axis += 1
    return axes
