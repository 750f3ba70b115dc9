"""The ops on ragged tensors. Such a tensor is its values, and the "splits" at which each row starts and ends."""

from __future__ import annotations

from collections.abc import Callable

import tensorflow as tf

from trtprep.graph.ir import Node, Value
from trtprep.graph.kinds import is_zero
from trtprep.passes.lowerings.tracing import Tensor, constant, rank, sizes
from trtprep.passes.refusals import KEEP_A_MASK, Unsupported
from trtprep.passes.sparse.repeats import past_reshapes
from trtprep.passes.sparse.sparse_ops import count_by_row


def lengths_behind(node: Node) -> Value | None:
    """Return x if the node is  splits[1:] - splits[:-1]  for  splits = concat([0], cumsum(x)).  Its bound shows."""
    if node.op != "Sub" or node.output.is_float or node.output.rank != 1:
        return None
    ends, starts = node.inputs
    if _sliced_range(ends) != (1, None) or _sliced_range(starts) != (0, -1):
        return None
    splits = past_reshapes(ends.node.inputs[0])
    if splits is not past_reshapes(starts.node.inputs[0]) or splits.op != "ConcatV2" or len(splits.node.inputs) != 3:
        return None
    first, totals, _ = splits.node.inputs
    if first.shape != (1,) or not is_zero(first) or totals.op != "Cumsum":
        return None
    return None if totals.node.attrs["exclusive"] or totals.node.attrs["reverse"] else totals.node.inputs[0]


def _sliced_range(value: Value) -> tuple[int, int | None] | None:
    """Return the start and end of  vector[start:end],  if they are constant."""
    if value.op != "StridedSlice" or value.node.inputs[0].rank != 1 or value.rank != 1:
        return None
    begin, end, step = (each.known for each in value.node.inputs[1:])
    attrs = value.node.attrs
    if begin is None or end is None or step is None or step.tolist() != [1] or attrs["ellipsis_mask"]:
        return None
    return 0 if attrs["begin_mask"] else int(begin[0]), None if attrs["end_mask"] else int(end[0])


def _row_lengths(splits: Tensor) -> Tensor:
    return splits[1:] - splits[:-1]


def _longest(lengths: Tensor) -> Tensor:
    return tf.maximum(tf.reduce_max(tf.cast(lengths, "int32")), 0)


def _refuse_nesting(ragged_axes: int) -> None:
    if ragged_axes != 1:
        raise Unsupported("its tensor has more than one ragged axis", KEEP_A_MASK)


def _to_tensor(node: Node, shape: Tensor, values: Tensor, default: Tensor, *partitions: Tensor) -> Tensor:
    """Gather each row's values, and put the default past its end."""
    kinds = [each.decode() if isinstance(each, bytes) else each for each in node.attrs["row_partition_types"]]
    _refuse_nesting(len(kinds) - kinds.count("FIRST_DIM_SIZE"))
    if kinds == ["ROW_SPLITS"]:
        lengths = _row_lengths(partitions[0])
    else:
        count, rows = partitions
        lengths = tf.math.unsorted_segment_sum(tf.ones_like(rows), rows, count)
    lengths = tf.cast(lengths, "int32")

    wanted = _wanted_sizes(node, shape, rank(values) + 1)
    if wanted[0] is not None:
        lengths = tf.pad(lengths, [[0, tf.maximum(wanted[0] - tf.size(lengths), 0)]])[: wanted[0]]
        lengths = tf.reshape(lengths, [wanted[0]])
    columns = tf.range(_longest(lengths) if wanted[1] is None else wanted[1])
    is_value = columns < lengths[:, None]
    sources = tf.where(is_value, tf.cumsum(lengths, exclusive=True)[:, None] + columns, 0)
    with_spare = tf.pad(values, [[0, 1]] + [[0, 0]] * (rank(values) - 1))  # there may be no values at all
    is_value = is_value[(..., *[tf.newaxis] * (rank(values) - 1))]
    return tf.where(is_value, tf.gather(with_spare, sources), default)


def _wanted_sizes(node: Node, shape: Tensor, axes: int) -> list[Tensor | int | None]:
    """Return the number of rows and of columns that the op asks for, with None for as many as there are."""
    if rank(shape) == 0:
        return [None, None]
    stated = node.inputs[0]
    entries = stated.known.tolist() if stated.known is not None else list(stated.entries or [None] * axes)
    for entry, size in zip(entries[2:], (node.inputs[1].shape or ())[1:]):
        if isinstance(entry, int) and size is not None and entry not in (-1, size):
            raise Unsupported("it changes the shape of the values", "Pad or slice the dense tensor instead.")
    computed = tf.unstack(tf.cast(shape, "int32"), axes)
    return [
        None if entry == -1 else entry if isinstance(entry, int) else size for entry, size in zip(entries, computed)
    ]


def _to_sparse(node: Node, *inputs: Tensor) -> list[Tensor]:
    *all_splits, values = inputs
    _refuse_nesting(len(all_splits))
    if rank(values) != 1:
        raise Unsupported("its values have axes of their own", "Use to_tensor, and a mask.")
    lengths = _row_lengths(all_splits[0])
    width = _longest(lengths)
    return [tf.where(tf.sequence_mask(lengths, width)), values, tf.stack([sizes(lengths)[0], width])]


def _bincount(node: Node, splits: Tensor, ids: Tensor, size: Tensor, weights: Tensor) -> Tensor:
    lengths = _row_lengths(splits)
    (height,) = sizes(lengths)
    return count_by_row(node, tf.repeat(tf.range(height), lengths), height, ids, size, weights)


def _range(node: Node, starts: Tensor, limits: Tensor, steps: Tensor) -> list[Tensor]:
    if not starts.dtype.is_integer or (constant(node, 2, "step") != 1).any():
        raise Unsupported("it does not count up in steps of 1", KEEP_A_MASK)
    lengths = tf.reshape(tf.maximum(limits - starts, 0), [-1])
    splits = tf.concat([tf.zeros([1], lengths.dtype), tf.cumsum(lengths)], 0)
    offsets = tf.repeat(starts - splits[:-1], lengths)
    return [splits, offsets + tf.cast(tf.range(tf.size(offsets)), offsets.dtype)]


FORMULAS: dict[str, Callable[..., Tensor | list[Tensor]]] = {
    "RaggedTensorToTensor": _to_tensor,
    "RaggedTensorToSparse": _to_sparse,
    "RaggedBincount": _bincount,
    "RaggedRange": _range,
}
