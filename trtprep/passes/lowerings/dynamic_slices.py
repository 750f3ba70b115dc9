"""XLA's slices of a fixed size at a computed place. transformers' `generate` writes its cache with them."""

from __future__ import annotations

import tensorflow as tf

from trtprep.graph.ir import Node
from trtprep.passes.lowerings.tracing import Size, Tensor, along, lowering, rank, sizes


@lowering("XLA's dynamic slices written out", ("XlaDynamicSlice", "XlaDynamicUpdateSlice"))
def expand_dynamic_slices(node: Node, x: Tensor, *others: Tensor) -> Tensor:
    """XlaDynamicUpdateSlice(x, part, start)  becomes  a select between x and the part, moved to its place.

    XlaDynamicSlice becomes gathers. As in XLA, a start that is too near an end is moved until the slice fits.
    """
    if node.op == "XlaDynamicUpdateSlice":
        return _update(x, *others)
    starts, wanted = others
    known = tf.get_static_value(wanted)
    lengths = tf.unstack(tf.cast(wanted, "int32"), rank(x)) if known is None else known.tolist()
    for axis, (size, length) in enumerate(zip(sizes(x), lengths)):
        if not _are_equal(size, length):
            x = tf.gather(x, _start(starts, axis, size, length) + tf.range(length), axis=axis)
    return x


def _update(x: Tensor, part: Tensor, starts: Tensor) -> Tensor:
    is_written = tf.constant(True)
    for axis, (size, length) in enumerate(zip(sizes(x), sizes(part))):
        if _are_equal(size, length):
            continue
        places_in_part = tf.range(size) - _start(starts, axis, size, length)
        is_written &= along((places_in_part >= 0) & (places_in_part < length), axis, rank(x))
        if not _are_equal(length, 1):  # one entry is broadcast
            part = tf.gather(part, tf.clip_by_value(places_in_part, 0, length - 1), axis=axis)
    return tf.where(is_written, part, x)


def _start(starts: Tensor, axis: int, size: Size, length: Size) -> Tensor:
    return tf.maximum(tf.minimum(tf.cast(starts[axis], "int32"), size - length), 0)


def _are_equal(a: Size, b: Size) -> bool:
    return isinstance(a, int) and isinstance(b, int) and a == b
