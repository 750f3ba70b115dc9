"""Find the tensor lists that TFLite's converter wrote out as plain tensors.

Without its lists, a loop can't be recognised as an LSTM, a GRU or a map, and what it carries seems to change in size.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from trtprep.sources.tflite.op import Operand, is_all, operands_of, origin


class Write(NamedTuple):
    row: tf.Tensor | int
    item: tf.Tensor


def is_blank(start: Operand) -> bool:
    """Is it all zeros, as a new list is?"""
    filled = operands_of("Fill", start)
    return is_all(filled[1] if filled else start, 0)


def write_between(before: tf.Tensor, after: tf.Tensor) -> Write | None:
    """Match  after = concat([before[:i], [item], before[i + 1:]]), or  after = [item]  if that is the only row."""
    readers = len(before.consumers())
    if before.shape.rank and before.shape[0] == 1 and not readers:
        item = _only_row(after, before.shape)
        return None if item is None else Write(0, item)
    parts = operands_of("ConcatV2", after)
    if len(parts) != 4 or not is_all(parts[3], 0) or readers != 2:
        return None
    head, item, tail = operands_of("Slice", parts[0]), _only_row(parts[1], before.shape), operands_of("Slice", parts[2])
    if not head or not tail or item is None or head[0] is not before or tail[0] is not before:
        return None
    index, following = _first_entry(head[2], -1), _first_entry(tail[1], 0)
    if index is None or not is_all(head[1], 0) or not is_all(tail[2], -1):
        return None
    terms = operands_of("AddV2", following)
    return Write(index, item) if terms and origin(terms[0]) is index and is_all(terms[1], 1) else None


def _only_row(rows: tf.Tensor, like: tf.TensorShape) -> tf.Tensor | None:
    """Return x, if `rows` is [x] and x has the shape of a row of `like`."""
    operands = operands_of("Reshape", rows) or operands_of("ExpandDims", rows)
    if not operands or not like[1:].is_fully_defined():
        return None
    return operands[0] if operands[0].shape == like[1:] and rows.shape == [1, *like[1:]] else None


def _first_entry(vector: tf.Tensor, others: int) -> tf.Tensor | None:
    """Return the scalar i, if the vector is [i, others, others, ...]."""
    parts = operands_of("ConcatV2", vector)
    if len(parts) != 3 or not is_all(parts[1], others):
        return None
    first = _only_row(parts[0], tf.TensorShape([1]))
    return origin(first) if first is not None and first.dtype == tf.int32 else None


def new_list(blank: Operand) -> tf.Tensor:
    count = blank.shape[0] or _open_length(blank)
    return tf.raw_ops.TensorListReserve(element_shape=_row_shape(blank), num_elements=count, element_dtype=blank.dtype)


def _open_length(blank: Operand) -> tf.Tensor:
    """Prefer the very number that sized it, which shows that a loop of that many steps fills the list."""
    filled = operands_of("Fill", blank)
    sizes = operands_of("ConcatV2", filled[0]) if filled else []
    count = _only_row(sizes[0], tf.TensorShape([1])) if sizes else None
    return tf.shape(blank)[0] if count is None else tf.cast(count, "int32")


def stacked(items: tf.Tensor, blank: Operand) -> tf.Tensor:
    rows = tf.raw_ops.TensorListStack(input_handle=items, element_shape=_row_shape(blank), element_dtype=blank.dtype)
    rows.set_shape(blank.shape)
    return rows


def _row_shape(blank: Operand) -> np.ndarray:
    return np.array([-1 if size is None else size for size in blank.shape[1:]], "int32")
