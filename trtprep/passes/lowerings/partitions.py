"""DynamicPartition and DynamicStitch, without lengths that depend on the data."""

from __future__ import annotations

import math

import numpy as np
import tensorflow as tf

from trtprep.graph.ir import Node, Value
from trtprep.graph.kinds import BATCH_NORM, CONVOLUTION, ELEMENTWISE, ops
from trtprep.graph.order import postorder
from trtprep.passes.definitions import rewrite
from trtprep.passes.editor import Editor
from trtprep.passes.lowerings.tracing import Tensor, array_of, lowering, product, rank, sizes
from trtprep.passes.refusals import Unsupported

STITCH = ops("DynamicStitch ParallelDynamicStitch")
_GATHER = ops("Gather GatherV2")
# Each row of their result depends only on the same row of their first input, if that has two axes or more.
_ROW_BY_ROW = CONVOLUTION | BATCH_NORM | ops("MatMul BiasAdd Softmax LogSoftmax MaxPool AvgPool")


@rewrite("partitions that are stitched back turned into selects", STITCH)
def select_instead_of_stitch(node: Node, editor: Editor) -> Value | None:
    """Stitch(Partition(range, p), [f(part 0), g(part 1)])  becomes  where(p == 0, f(x), g(x)).

    That is the form of a mixture of experts, or of a sharded embedding. The parts' lengths depend on the data, so
    each function runs on all the rows instead. It must compute each row independently of the others.
    """
    count = len(node.inputs) // 2
    places, parts = node.inputs[:count], node.inputs[count:]
    split = places[0].node
    if split.op != "DynamicPartition" or list(places) != split.outputs or not counts_up(split.inputs[0]):
        return None
    choice = split.inputs[1]
    result = None
    for number, part in enumerate(parts):
        if part.rank is None:
            return None
        whole = _on_all_rows(part, choice, number, editor)
        if whole is None:
            return None
        one_for_each_row = [-1] + [1] * (part.rank - 1)
        is_chosen = editor.op("Reshape", editor.op("Equal", choice, number), one_for_each_row)
        result = whole if result is None else editor.op("SelectV2", is_chosen, whole, result)
    return result


def counts_up(value: Value) -> bool:
    """Is the value 0, 1, 2 and so on?"""
    if value.op == "Range":
        start, _, step = value.node.inputs
        return bool(start.known == 0 and step.known == 1)
    array = array_of(value)
    return array is not None and np.array_equal(array, np.arange(array.size))


def _on_all_rows(part: Value, choice: Value, number: int, editor: Editor) -> Value | None:
    """Copy the ops that compute `part` from partition `number`, so that they read the unpartitioned tensors.

    Return None if one of them mixes rows, or if `part` does not come from that partition.
    """

    def producers(node: Node) -> list[Node]:
        return [] if node.op == "DynamicPartition" else [value.node for value in node.inputs]

    whole: dict[Value, Value] = {}  # for a value with one partition's rows, the value with all of them
    for node in postorder([part.node], producers):
        if node.op == "DynamicPartition" and node.inputs[1] is choice:
            whole[node.outputs[number]] = node.inputs[0]
            continue
        is_part = [value in whole for value in node.inputs]
        if not any(is_part):
            continue
        if not _keeps_rows_apart(node, is_part):
            return None
        inputs = [whole.get(value, value) for value in node.inputs]
        if node.op in _GATHER:  # another shard's row may lie past this table's end
            last = editor.op("Sub", editor.op("GatherV2", editor.op("Shape", inputs[0]), 0, 0), 1)
            inputs[1] = editor.op("ClipByValue", editor.cast(inputs[1], "int32"), 0, last)
        whole[node.output] = editor.like(node, inputs)[0]
    return whole.get(part)


def _keeps_rows_apart(node: Node, is_part: list[bool]) -> bool:
    """Is each row of the result computed from the same row of the inputs that `is_part` marks, and from no other?"""
    shape = node.output.shape
    if not shape or any(value.rank is None for value in node.inputs):
        return False
    if node.op in ELEMENTWISE:
        return all(
            value.rank == len(shape) if has_rows else _broadcasts_over_rows(value, len(shape))
            for value, has_rows in zip(node.inputs, is_part)
        )
    if node.op in _GATHER:
        is_along_rows = all(axis.known == 0 for axis in node.inputs[2:])
        return not is_part[0] and is_along_rows and not node.attrs.get("batch_dims")
    input_shape = node.inputs[0].shape
    if any(is_part[1:]) or not input_shape:
        return False
    if node.op == "Reshape":
        row_size = _row_size(shape)
        return shape[0] is None and row_size is not None and row_size == _row_size(input_shape)
    mixes_rows = node.attrs.get("transpose_a") or node.attrs.get("is_training")
    return node.op in _ROW_BY_ROW and len(shape) > 1 and not mixes_rows


def _broadcasts_over_rows(value: Value, result_rank: int) -> bool:
    shape = value.shape or ()
    return len(shape) != result_rank or shape[0] == 1


def _row_size(shape: tuple[int | None, ...]) -> int | None:
    """Return the number of elements in one row, if it is fixed."""
    if None in shape[1:]:
        return None
    return math.prod(size for size in shape[1:] if size is not None)


@lowering("partitions turned into gathers", ("DynamicPartition",))
def partition_by_gathers(node: Node, data: Tensor, choice: Tensor) -> list[Tensor]:
    """DynamicPartition(x, p)  becomes  x[p == 0], x[p == 1] and so on. These are constant gathers if p is constant."""
    rows = tf.reshape(data, [product(sizes(choice)), *sizes(data)[rank(choice) :]])
    known = array_of(node.inputs[1])
    if known is None:
        return [tf.boolean_mask(rows, tf.equal(tf.reshape(choice, [-1]), value.index)) for value in node.outputs]
    return [tf.gather(rows, np.flatnonzero(known == value.index).astype("int32")) for value in node.outputs]


@lowering("stitches turned into gathers", STITCH)
def stitch_by_gather(node: Node, *inputs: Tensor) -> Tensor:
    """DynamicStitch(constant places, parts)  becomes  a gather from the joined parts."""
    count = len(inputs) // 2
    places = []
    for value in node.inputs[:count]:
        array = array_of(value)
        if array is None:
            raise Unsupported("the length of its result depends on the data", "Use tf.scatter_nd, with a fixed shape.")
        places.append(array)
    rows = [tf.reshape(part, [at.size, *sizes(part)[at.ndim :]]) for at, part in zip(places, inputs[count:])]
    targets = np.concatenate([at.ravel() for at in places])
    sources = np.zeros(targets.max(initial=-1) + 1, "int32")
    np.maximum.at(sources, targets, np.arange(targets.size, dtype="int32"))  # the last write wins
    return tf.gather(tf.concat(rows, 0), sources)
