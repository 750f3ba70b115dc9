"""Carry a length that has no bound, where the model itself keeps only the first rows of the result.

In  f(repeat(x, counts))[:100],  only 100 rows need to be computed. The twin of the repeat is then "cut": its length
may pass its room. That room is a guess from the slices and pads further on, and the rules here prove it right. A cut
twin goes only through ops that need no later row, and ends only where the length is known to fit the room.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from trtprep.graph.ir import Node
from trtprep.graph.kinds import AXIS_INPUT, BATCH_NORM, ELEMENTWISE, ops
from trtprep.graph.order import reachable
from trtprep.passes.lengths.arithmetic import Arithmetic
from trtprep.passes.lengths.dependence import MEASURING, Dependence
from trtprep.passes.lengths.padded import MOST_ROWS, Operand, Padded, PaddingBuilder
from trtprep.passes.lengths.row_rules import BY_ROW, MATMULS, axes_of
from trtprep.passes.loops.analysis import Declined

NO_BOUND = "it needs every entry, and their number has no bound"
_SETS_LENGTH = {"Slice": 2, "StridedSlice": 2, "Pad": 1, "PadV2": 1}  # and the input that says to what
# Where the result is still padded, none of its entries comes from a later entry of a padded input.
_ENTRY_BY_ENTRY = ELEMENTWISE | BATCH_NORM | MATMULS | _SETS_LENGTH.keys()
_ENTRY_BY_ENTRY |= ops(
    "Select AddN BiasAdd ClipByValue EnsureShape Transpose ConcatV2 Tile BroadcastTo Pack Unpack Squeeze OneHot"
)


def rows_kept_after(start: Node, dependence: Dependence) -> int | None:
    """Guess how many rows of a node's result the model keeps: the most that a later slice, pad or broadcast names."""

    def readers(node: Node) -> list[Node]:
        return [user for value in node.outputs if value.static_shape is None for user in value.users]

    arithmetic = Arithmetic(
        dependence.by_data, dependence.shaped_by_data
    )  # of its own, since these nodes' turn has not come
    named: list[float] = []
    for node in reachable([start], readers):
        if node.op in _SETS_LENGTH:
            with contextlib.suppress(Declined):
                named += [length.high for length in arithmetic.of(node.inputs[_SETS_LENGTH[node.op]])]
        elif node.op in ELEMENTWISE or node.op == "Select":
            named += _sizes_given_to_open_axes(node)
    return max((int(rows) for rows in named if 0 < rows <= MOST_ROWS), default=None)


def _sizes_given_to_open_axes(node: Node) -> list[int]:
    """A mask that is multiplied with a tensor of a fixed length must have that length too."""
    result = node.output.shape or ()
    pairs = [pair for value in node.inputs for pair in zip(reversed(value.shape or ()), reversed(result))]
    return [size for own, size in pairs if own is None and size]


def keep_cut(
    node: Node, operands: Sequence[Operand], results: Sequence[Operand], build: PaddingBuilder
) -> list[Operand]:
    """Return a rule's results, marked as cut if an operand is. Decline if the op needs the rows that are missing."""
    cut = {position: each for position, each in enumerate(operands) if isinstance(each, Padded) and each.is_cut}
    if not cut or node.op in MEASURING:
        return list(results)
    room = min(each.shape[each.axis] or 0 for each in cut.values())
    marked: list[Operand] = []
    for result in results:
        if not isinstance(result, Padded) or not all(
            _needs_no_later_row(node, *each, result, build) for each in cut.items()
        ):
            raise Declined(NO_BOUND)
        result = result._replace(is_cut=False)
        if result.length.high > room:
            if not result.length.varies:
                raise Declined(NO_BOUND)
            result = build.with_room(result, room)._replace(is_cut=True)
        marked.append(result)
    return marked


def _needs_no_later_row(node: Node, position: int, data: Padded, result: Padded, build: PaddingBuilder) -> bool:
    if node.op in _ENTRY_BY_ENTRY or node.op == "ExpandDims":
        return True
    if node.op == "Reshape":
        return result.length.equals(data.length)
    if node.op in ("Gather", "GatherV2", "GatherNd", "LowerBound", "UpperBound"):
        return position == 1
    if node.op in ("Softmax", "LogSoftmax"):
        return data.axis != len(data.shape) - 1
    if node.op in AXIS_INPUT:
        return data.axis not in axes_of(node, len(data.shape), build)
    return node.op in BY_ROW and data.axis == 0
