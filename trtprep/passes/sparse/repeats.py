"""tf.repeat, which TensorFlow writes as a tile by the largest count, and a mask that drops the spare copies.

That has two lengths that depend on the data. A search in the running total of the counts has only the result's.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import tensorflow as tf

from trtprep.graph.ir import Node, Value
from trtprep.graph.kinds import RESHAPING
from trtprep.passes.editor import Editor
from trtprep.passes.lengths.arithmetic import Arithmetic
from trtprep.passes.lengths.dependence import Dependence
from trtprep.passes.lengths.padded import PaddingBuilder
from trtprep.passes.lowerings.partitions import counts_up
from trtprep.passes.lowerings.tracing import Tensor, product, sizes, trace
from trtprep.tfbridge.contents import entries_of, size_of

_LARGEST_COUNT = 2**10  # a higher bound is not stated, since times the number of counts it might overflow


class Repeat(NamedTuple):
    """`rows` has an axis of size 1 where the copies go. `counts` has its axes up to that one, or is a vector."""

    rows: Value
    counts: Value
    axis: int = 0  # for a vector of counts, the axis that they are for


class SequenceMask(NamedTuple):
    """The mask  range(width) < lengths,  where the last axis of `lengths` has size 1."""

    lengths: Value
    width: Value | int


def past_reshapes(value: Value) -> Value:
    """Return the earliest tensor that has the same elements in the same order."""
    while value.op in RESHAPING or _casts_between_sizes(value):
        value = value.node.inputs[0]
    return value


def _casts_between_sizes(value: Value) -> bool:
    return value.op == "Cast" and {value.dtype, value.node.inputs[0].dtype} <= {"int32", "int64"}


def match_sequence_mask(mask: Value) -> SequenceMask | None:
    if mask.op != "Less":
        return None
    places, lengths = mask.node.inputs
    if places.rank != 1 or lengths.is_float or not lengths.shape or lengths.shape[-1] != 1:
        return None
    places = past_reshapes(places)
    if not counts_up(places):
        return None
    is_constant = places.op != "Range" or places.static_shape is not None
    return SequenceMask(
        lengths, math.prod(places.static_shape or ()) if is_constant else past_reshapes(places.node.inputs[1])
    )


def match(node: Node) -> Repeat | None:
    """Recognise  tile(rows, largest count)[sequence_mask(counts, largest count)]."""
    if node.op != "GatherV2" or node.inputs[2].known != 0 or node.attrs["batch_dims"] or node.inputs[1].rank != 1:
        return None
    tiled, found = map(past_reshapes, node.inputs[:2])
    if tiled.op != "Tile" or found.op != "Where" or found.node.inputs[0].rank != 1:
        return None
    mask = match_sequence_mask(past_reshapes(found.node.inputs[0]))
    rows, times = tiled.node.inputs
    if not mask or not rows.shape or not node.output.shape or not is_largest(mask.width, mask.lengths):
        return None
    leading = mask.lengths.shape or ()
    expected_times = [mask.width if axis == len(leading) - 1 else 1 for axis in range(len(rows.shape))]
    has_same_rows = rows.shape[len(leading) :] == node.output.shape[1:] and all(
        a is None or b is None or a == b for a, b in zip(rows.shape, leading)
    )
    return Repeat(rows, mask.lengths) if has_same_rows and _packed(times) == expected_times else None


def is_largest(width: Value | int, counts: Value) -> bool:
    """Is the width  maximum(0, reduce_max(counts))?"""
    if isinstance(width, int) or width.op != "Maximum":
        return False
    others = [past_reshapes(each) for each in width.node.inputs if each.known != 0]
    return (
        len(others) == 1 and others[0].op == "Max" and past_reshapes(others[0].node.inputs[0]) is past_reshapes(counts)
    )


def _packed(vector: Value) -> list[Value | int]:
    """Return the scalars that a vector was made of, with numbers for the constant ones."""
    parts = vector.node.inputs[:-1] if vector.op == "ConcatV2" else [vector]
    scalars: list[Value | int] = []
    for part in parts:
        for each in part.node.inputs if part.op == "Pack" else [part]:
            scalars += [past_reshapes(each)] if each.known is None else each.known.ravel().tolist()
    return scalars


def match_along_axis(node: Node) -> Repeat | None:
    """Recognise the reshape that ends a repeat along a later axis, whose counts are the same for all of the earlier."""
    repeat = match(node.inputs[0].node) if node.op == "Reshape" else None
    if not repeat or (broadcast := past_reshapes(repeat.counts)).op != "BroadcastTo" or not broadcast.rank:
        return None
    counts, axis = broadcast.node.inputs[0], broadcast.rank - 1
    stated = entries_of(node.inputs[1])
    if counts.rank != 1 or not axis or repeat.counts.rank != axis + 2 or len(stated or ()) + 1 != repeat.rows.rank:
        return None
    data = past_reshapes(repeat.rows)
    if not stated or data.rank != len(stated):
        return None
    # The reshape's other sizes must be the data's. If its total is constant, one of them may have become -1.
    has_total = counts.known is not None and stated[axis] == counts.known.sum()
    others = [(size, size_of(data, at)) for at, size in enumerate(stated) if at != axis]
    keeps_sizes = all(size == own or (size == -1 and has_total) for size, own in others)
    return Repeat(repeat.rows, counts, axis) if keeps_sizes else None


def by_search(node: Node, repeat: Repeat, editor: Editor, dependence: Dependence) -> list[Value] | None:
    """repeat(x, counts)  becomes  x[searchsorted(cumsum(counts), range(sum(counts)))]."""
    joined_axes = repeat.counts.rank or 0

    def body(rows: Tensor, counts: Tensor, most: Tensor | None = None) -> Tensor:
        if repeat.axis:
            rows = tf.squeeze(rows, [repeat.axis + 1])
        else:
            rows = tf.reshape(rows, [product(sizes(rows)[:joined_axes]), *sizes(rows)[joined_axes:]])
        counts = tf.maximum(tf.cast(tf.reshape(counts, [-1]), "int32"), 0)
        total = tf.reduce_sum(counts)
        if most is not None:  # this changes nothing, and states the bound
            total = tf.minimum(total, tf.size(counts) * most)
        sources = tf.raw_ops.UpperBound(sorted_inputs=tf.cumsum(counts)[None], values=tf.range(total)[None])
        return tf.gather(rows, sources[0], axis=repeat.axis)

    inputs = [repeat.rows, repeat.counts]
    build = PaddingBuilder(editor.graph, Arithmetic(dependence.by_data, dependence.shaped_by_data))
    most = build.arithmetic.highest(repeat.counts)
    if most and (most.terms or repeat.counts.static_shape is None) and most.constant <= _LARGEST_COUNT:
        inputs.append(build.scalar(most))
    return trace(node, editor, body, inputs)
