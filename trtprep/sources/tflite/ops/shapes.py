"""TFLite's ops that move elements, or that make a tensor from sizes."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from trtprep.sources.tflite.flatbuffer import ints, schema
from trtprep.sources.tflite.op import Op, Operand, Rules, operands_of, permuted, scalar
from trtprep.tfbridge.ops import make_node_def

_MASKS = ("begin", "end", "ellipsis", "newAxis", "shrinkAxis")


def _reshape(op: Op, x: Operand, shape: Operand = None) -> Operand:
    if shape is None or tf.TensorShape(shape.shape).rank not in (1, None):
        stated = ints(op.option("newShape", None))
        shape = np.array([] if stated == [0] else stated, "int32")  # old files write a scalar's shape as [0]
    are_constant = isinstance(x, np.ndarray) and isinstance(shape, np.ndarray)
    return x.reshape(shape) if are_constant else _sized(tf.reshape(x, shape), shape)


def _sized(result: tf.Tensor, shape: Operand) -> tf.Tensor:
    """State the constant sizes of a shape that is put together, which TensorFlow can't see past a tensor's name."""
    parts = operands_of("Pack", shape) or operands_of("ConcatV2", shape)[:-1]
    if parts and all(part.shape.is_fully_defined() for part in parts):
        known = [np.full(part.shape, -1) if (at := tf.get_static_value(part)) is None else at for part in parts]
        result.set_shape([None if size < 0 else size for size in np.hstack(known)])
    return result


def _strided_slice(op: Op, x: Operand, begin: Operand, end: Operand, strides: Operand) -> tf.Tensor:
    if op.option("offset"):
        end = begin + end
    return tf.strided_slice(x, begin, end, strides, *(op.option(f"{name}Mask") for name in _MASKS))


def _concatenate(op: Op, *parts: Operand) -> tf.Tensor:
    return op.activated(tf.concat(parts, op.option("axis")))


def _pad(op: Op, x: Operand, pads: Operand, filler: Operand = None) -> tf.Tensor:
    return (
        tf.pad(x, pads) if filler is None else tf.raw_ops.PadV2(input=x, paddings=pads, constant_values=scalar(filler))
    )


def _mirror_pad(op: Op, x: Operand, pads: Operand) -> tf.Tensor:
    return tf.pad(x, pads, "REFLECT" if op.option("mode") == schema.MirrorPadMode.REFLECT else "SYMMETRIC")


def _one_hot(op: Op, indices: Operand, depth: Operand, on: Operand, off: Operand) -> tf.Tensor:
    return tf.one_hot(indices, scalar(depth), scalar(on), scalar(off), op.option("axis"))


def _sparse_to_dense(op: Op, indices: Operand, shape: Operand, values: Operand, default: Operand) -> tf.Tensor:
    return tf.raw_ops.SparseToDense(
        sparse_indices=indices,
        output_shape=shape,
        sparse_values=values,
        default_value=scalar(default),
        validate_indices=False,
    )


def _update_slice(op: Op, *inputs: Operand) -> tf.Tensor:
    tensors = [tf.convert_to_tensor(each) for each in inputs]
    graph = tf.compat.v1.get_default_graph()
    attrs = {"T": tensors[0].dtype.name, "Tindices": tensors[2].dtype.name}
    node_def = make_node_def("XlaDynamicUpdateSlice", "update", attrs)
    return graph.create_op(node_def.op, tensors, attrs=dict(node_def.attr)).outputs[0]


def _transpose(op: Op, x: Operand, order: Operand) -> Operand:
    return permuted(x, ints(order % len(order))) if isinstance(order, np.ndarray) else tf.transpose(x, order)


RULES: Rules = {
    "CONCATENATION": _concatenate,
    "DYNAMIC_UPDATE_SLICE": _update_slice,
    "MIRROR_PAD": _mirror_pad,
    "ONE_HOT": _one_hot,
    "PAD": _pad,
    "PADV2": _pad,
    "RESHAPE": _reshape,
    "SPARSE_TO_DENSE": _sparse_to_dense,
    "STRIDED_SLICE": _strided_slice,
    "TRANSPOSE": _transpose,
    "BATCH_TO_SPACE_ND": lambda op, x, block, crops: tf.batch_to_space(x, block, crops),
    "BROADCAST_ARGS": lambda op, a, b: tf.broadcast_dynamic_shape(a, b),
    "BROADCAST_TO": lambda op, x, shape: _sized(tf.broadcast_to(x, shape), shape),
    "DEPTH_TO_SPACE": lambda op, x: tf.nn.depth_to_space(x, op.options.blockSize),
    "EMBEDDING_LOOKUP": lambda op, ids, table: tf.gather(table, ids),
    "EXPAND_DIMS": lambda op, x, axis: tf.expand_dims(x, scalar(axis)),
    "FILL": lambda op, shape, value: _sized(tf.fill(shape, value), shape),
    "GATHER": lambda op, x, places: tf.gather(x, places, axis=op.option("axis"), batch_dims=op.option("batchDims")),
    "GATHER_ND": lambda op, x, places: tf.gather_nd(x, places),
    "MATRIX_DIAG": lambda op, x: tf.linalg.diag(x),
    "MATRIX_SET_DIAG": lambda op, x, diagonal: tf.linalg.set_diag(x, diagonal),
    "PACK": lambda op, *parts: tf.raw_ops.Pack(values=parts, axis=op.option("axis")),
    "RANGE": lambda op, *numbers: tf.range(*map(scalar, numbers)),
    "RANK": lambda op, x: tf.rank(x),
    "REVERSE_SEQUENCE": lambda op, x, sizes: tf.reverse_sequence(x, sizes, op.option("seqDim"), op.option("batchDim")),
    "REVERSE_V2": lambda op, x, axes: tf.reverse(x, axes),
    "SCATTER_ND": lambda op, places, values, shape: tf.scatter_nd(places, values, shape),
    "SHAPE": lambda op, x: tf.shape(x, op.dtypes[0]),
    "SLICE": lambda op, x, begin, sizes: tf.slice(x, begin, sizes),
    "SPACE_TO_BATCH_ND": lambda op, x, block, pads: tf.space_to_batch(x, block, pads),
    "SPACE_TO_DEPTH": lambda op, x: tf.nn.space_to_depth(x, op.options.blockSize),
    "SPLIT": lambda op, axis, x: tf.split(x, op.options.numSplits, scalar(axis)),
    "SPLIT_V": lambda op, x, sizes, axis: tf.split(x, sizes, scalar(axis), op.options.numSplits),
    "SQUEEZE": lambda op, x: tf.squeeze(x, ints(op.option("squeezeDims", None))),
    "TILE": lambda op, x, times: tf.tile(x, times),
    "UNIQUE": lambda op, x: tuple(tf.unique(x, op.dtypes[1])),
    "UNPACK": lambda op, x: tf.unstack(x, op.options.num, op.options.axis),
    "WHERE": lambda op, x: tf.where(x),
}
