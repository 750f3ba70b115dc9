"""Segment reductions. Scatters and counts end here too, since TensorRT's scatter can only overwrite."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from trtprep.graph.ir import Node, Value
from trtprep.passes.definitions import rewrite
from trtprep.passes.editor import Editor
from trtprep.passes.lowerings.tracing import (
    Tensor,
    along,
    array_of,
    largest_inputs,
    lowering,
    lowest,
    product,
    rank,
    sizes,
    trace,
)
from trtprep.passes.refusals import Unsupported

_MOST_MASKED = 2**26  # elements of the (segments, rows, features) tensor
_MOST_WASTE = 16  # padded places for each real one, in a table of constant ids


class _Reduction(NamedTuple):
    reduce: Callable[..., Tensor]
    combine: Callable[[Tensor, Tensor], Tensor]
    start: Callable[[tf.DType], Tensor]  # the result for a segment without rows


_REDUCTIONS = {
    "Sum": _Reduction(tf.reduce_sum, tf.add, lambda dtype: tf.constant(0, dtype)),
    "Prod": _Reduction(tf.reduce_prod, tf.multiply, lambda dtype: tf.constant(1, dtype)),
    "Max": _Reduction(tf.reduce_max, tf.maximum, lambda dtype: tf.constant(dtype.min, dtype)),
    "Min": _Reduction(tf.reduce_min, tf.minimum, lambda dtype: tf.constant(dtype.max, dtype)),
}


@rewrite("segment reductions written out", [f"UnsortedSegment{kind}" for kind in _REDUCTIONS])
def reduce_segments(node: Node, editor: Editor) -> list[Value] | None:
    """UnsortedSegmentSum  becomes  a gather and a sum if the ids are constant, and else a masked sum.

    Where the mask would pass 2**26 elements it becomes a loop, which takes one row of each segment at a time.
    All three give the same answers at any size, and none lets a NaN into another segment.
    """
    kind = node.op.removeprefix("UnsortedSegment")
    how = _REDUCTIONS[kind]
    table = _rows_by_segment(node)
    is_mask_small = _is_mask_small(node, editor)

    def body(data: Tensor, ids: Tensor, count: Tensor) -> Tensor:
        features = sizes(data)[rank(ids) :]
        start = how.start(data.dtype)
        count = tf.cast(count, "int32")
        rows = tf.reshape(data, [product(sizes(ids)), product(features)])
        ids = tf.reshape(tf.cast(ids, "int32"), [-1])
        if table is not None:
            result = how.reduce(tf.gather(_with_spare_row(rows, start), table), 1)
        elif is_mask_small:
            is_member = tf.equal(tf.range(count)[:, None], ids)
            result = how.reduce(tf.where(is_member[..., None], rows, start), 1)
        else:
            result = _reduce_in_a_loop(rows, ids, count, how)
        if kind in ("Max", "Min"):  # TensorFlow starts from a finite value, which an infinity may lose to
            result = how.combine(result, start)
        return tf.reshape(result, [count, *features])

    return trace(node, editor, body, node.inputs)


def _is_mask_small(node: Node, editor: Editor) -> bool:
    """Is one copy of the data for each segment affordable, even at the largest shapes?"""
    data, _, count = largest_inputs(node, editor)
    if count.known is None or not data.shape:
        return False
    data_size = math.prod(size or math.inf for size in data.shape)
    return data_size * int(count.known) <= _MOST_MASKED


def _with_spare_row(rows: Tensor, value: Tensor) -> Tensor:
    return tf.concat([rows, tf.fill([1, sizes(rows)[1]], value)], 0)


def _rows_by_segment(node: Node) -> np.ndarray | None:
    """Return a table of each segment's row numbers, padded with the number of a spare row after the last.

    Return None unless the ids and the number of segments are constant, or if the table would be mostly padding.
    """
    ids = array_of(node.inputs[1])
    if ids is None or node.inputs[2].known is None:
        return None
    ids = ids.ravel()
    count = int(node.inputs[2].known)
    rows = np.flatnonzero((ids >= 0) & (ids < count))
    rows = rows[np.argsort(ids[rows], kind="stable")]
    segments = ids[rows]
    places_in_segment = np.arange(len(rows)) - np.searchsorted(segments, segments)
    width = places_in_segment.max(initial=0) + 1
    if count * width > _MOST_WASTE * (len(ids) + count):
        return None
    table = np.full((count, width), len(ids), "int32")
    table[segments, places_in_segment] = rows
    return table


def _reduce_in_a_loop(rows: Tensor, ids: Tensor, count: Tensor, how: _Reduction) -> Tensor:
    """Reduce the segments with a scatter that can only overwrite, by taking one row of each in every turn.

    Each waiting row writes its own number to its segment. The row whose write wins is added to the segment's total,
    and gets the id `count`, which marks a row as done. A segment that no row writes to takes a neutral spare row.
    """
    length, width = sizes(rows)
    numbers = tf.range(length)
    start = how.start(rows.dtype)
    padded = _with_spare_row(rows, start)

    def any_waits(waiting: Tensor, total: Tensor) -> Tensor:
        return tf.reduce_any(waiting < count)

    def turn(waiting: Tensor, total: Tensor) -> tuple[Tensor, Tensor]:
        winners = tf.tensor_scatter_nd_update(tf.fill([count + 1], length), waiting[:, None], numbers)
        waiting = tf.where(tf.equal(tf.gather(winners, waiting), numbers), count, waiting)
        return waiting, how.combine(total, tf.gather(padded, winners[:count]))

    waiting = tf.where((ids >= 0) & (ids < count), ids, count)
    total = tf.fill([count, width], start)
    invariants = tf.TensorShape([None]), tf.TensorShape([None, None])
    _, total = tf.while_loop(any_waits, turn, (waiting, total), invariants)
    return total


def segment_reduction(kind: str, data: Tensor, ids: Tensor, count: Tensor, empty: Tensor) -> Tensor:
    """Reduce the segments by Sum, Prod, Mean, SqrtN, Max or Min.

    Unlike TensorFlow's unsorted ops, Max and Min keep infinities, and give `empty` for a segment without rows.
    """

    def by_segment(how: str, values: Tensor) -> Tensor:
        return getattr(tf.math, f"unsorted_segment_{how}")(values, ids, count)

    members = along(by_segment("sum", tf.ones_like(ids, data.dtype)), 0, rank(data) - rank(ids) + 1)
    if kind in ("Sum", "Prod"):
        return by_segment(kind.lower(), data)
    if kind in ("Mean", "SqrtN"):
        total = by_segment("sum", data)
        divisor = members if kind == "Mean" else tf.sqrt(members)
        return tf.raw_ops.Div(x=total, y=tf.maximum(divisor, 1))
    result = by_segment(kind.lower(), data)
    if data.dtype.is_floating:
        infinity = lowest(data.dtype) if kind == "Max" else -lowest(data.dtype)
        has_other_values = by_segment("max", tf.cast(tf.not_equal(data, infinity), data.dtype)) > 0
        result = tf.where(has_other_values, result, infinity)
    return tf.where(members > 0, result, empty)


# The ops that take sorted ids, and the reduction of each.
SORTED_SEGMENTS = {
    **{f"Segment{kind}": kind for kind in (*_REDUCTIONS, "Mean")},
    **{f"SparseSegment{kind}": kind for kind in ("Sum", "Mean", "SqrtN")},
    **{f"SparseSegment{kind}WithNumSegments": kind for kind in ("Sum", "Mean", "SqrtN")},
}


@lowering("sorted segments given a count", SORTED_SEGMENTS)
def count_sorted_segments(node: Node, data: Tensor, *rest: Tensor) -> Tensor:
    """SegmentMax(x, ids)  becomes  UnsortedSegmentMax(x, ids, ids[-1] + 1), with 0 for empty segments."""
    if node.op.startswith("Sparse"):
        data = tf.gather(data, rest[0])
        rest = rest[1:]
    if node.op.endswith("WithNumSegments"):
        ids, count = rest
    else:
        (ids,) = rest
        known_ids = array_of(node.inputs[-1])
        if known_ids is None:
            raise Unsupported(
                "the number of its segments depends on the data",
                "Use the tf.math.unsorted_segment op of the same name, with a fixed num_segments.",
            )
        count = int(known_ids.max(initial=-1)) + 1
    return segment_reduction(SORTED_SEGMENTS[node.op], data, ids, count, tf.zeros((), data.dtype))
