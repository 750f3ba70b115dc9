"""Greedy CTC decoding: take the best class of each frame, and drop the blanks and the repeats."""

from __future__ import annotations

import tensorflow as tf

from trtprep.graph.ir import Node
from trtprep.passes.lowerings.tracing import Tensor, sizes


def decode_greedily(node: Node, logits: Tensor, lengths: Tensor) -> list[Tensor]:
    """Return the labels as a sparse tensor's indices, values and shape, and each row's negated sum of best logits."""
    logits = tf.transpose(tf.ensure_shape(logits, [None] * 3), [1, 0, 2])
    batch, frames, classes = sizes(logits)
    blank = node.attrs["blank_index"]
    best = tf.argmax(logits, 2, tf.int32)
    is_frame = tf.range(frames) < lengths[:, None]
    is_label = is_frame & tf.not_equal(best, blank + classes if blank < 0 else blank)
    if node.attrs["merge_repeated"]:
        previous = tf.pad(best + 1, [[0, 0], [1, 0]])[:, :-1] - 1
        is_label &= tf.not_equal(best, previous)

    marks = tf.cast(is_label, "int32")
    found = tf.where(is_label)
    columns = tf.gather_nd(tf.cumsum(marks, 1, exclusive=True), found)
    indices = tf.stack([found[:, 0], tf.cast(columns, "int64")], 1)
    longest = tf.maximum(tf.reduce_max(tf.reduce_sum(marks, 1)), 0)
    scores = tf.where(is_frame, tf.reduce_max(logits, 2), tf.zeros((), logits.dtype))
    return [indices, tf.gather_nd(best, found), tf.stack([batch, longest]), -tf.reduce_sum(scores, 1, keepdims=True)]
