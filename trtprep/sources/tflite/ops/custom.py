"""Custom ops: TensorFlow's own behind the Flex delegate, the detectors' post-processing, and MediaPipe's."""

from __future__ import annotations

import struct

import tensorflow as tf
from flatbuffers import flexbuffers
from google.protobuf.message import DecodeError

from trtprep.sources.detection_post_process import NAME as DETECTION_POST_PROCESS
from trtprep.sources.detection_post_process import Settings, post_process
from trtprep.sources.tflite.op import NotTranslated, Op, Operand, Rule, biased, permuted
from trtprep.tfbridge.ops import op_def
from trtprep.tfbridge.private import NodeDef

FLEX = "Flex"
POOL_WITH_INDICES = "MaxPoolingWithArgmax2D"
_SAME = 1  # in the C structs that are MediaPipe's options
_INDEX_MARGIN = 0.1  # MediaPipe adds this to an index, which it keeps in a float


def flex(op: Op, *inputs: Operand) -> list[tf.Tensor]:
    """The options hold the op's name, and its node as TensorFlow wrote it."""
    try:
        node = NodeDef.FromString(flexbuffers.GetRoot(op.custom_options).AsVector[1].AsStringBytes)
    except (DecodeError, struct.error) as error:
        raise ValueError(error) from None
    if op_def(node.op) is None:
        raise NotTranslated
    attrs = {name: attr for name, attr in node.attr.items() if not name.startswith("_")}
    tensors = [tf.convert_to_tensor(each) for each in inputs]
    return list(tf.compat.v1.get_default_graph().create_op(node.op, tensors, attrs=attrs).outputs)


def _detections(op: Op, encoded_boxes: Operand, scores: Operand, anchors: Operand) -> list[tf.Tensor]:
    return post_process(encoded_boxes, scores, anchors, Settings.of(flexbuffers.Loads(op.custom_options)))


def _transposed_with_bias(op: Op, x: Operand, kernel: Operand, bias: Operand) -> tf.Tensor:
    """What SAME padding takes off the result depends on the input's size, as it does for a forward convolution."""
    padding, stride_x, stride_y = struct.unpack_from("3i", op.custom_options)
    channels, *window, _ = kernel.shape
    sides, strides = x.shape[1:3], (stride_y, stride_x)
    if None in sides:
        raise NotTranslated("on a picture of open size")
    full = [stride * (side - 1) + extent for side, stride, extent in zip(sides, strides, window)]
    product = tf.raw_ops.Conv2DBackpropInput(
        input_sizes=[tf.shape(x)[0] if x.shape[0] is None else x.shape[0], *full, channels],
        filter=permuted(kernel, [1, 2, 0, 3]),
        out_backprop=x,
        strides=[1, *strides, 1],
        padding="VALID",
    )
    cuts = [max(0, extent - (side - 1) % stride - 1) for side, stride, extent in zip(sides, strides, window)]
    if padding == _SAME and any(cuts):
        rows, columns = (slice(cut // 2, cut // 2 + whole - cut) for cut, whole in zip(cuts, full))
        product = product[:, rows, columns]
    return biased(product, bias)


def _pool_window(op: Op) -> tuple[int, int]:
    """Return the height and width of a MediaPipe pool's windows, which must lie side by side."""
    _, stride_x, stride_y, width, height, activation = struct.unpack_from("6i", op.custom_options)
    if (stride_y, stride_x) != (height, width) or activation:
        raise NotTranslated("with an activation, or with windows that overlap or leave gaps")
    return height, width


def _pool_with_indices(op: Op, x: Operand) -> list[tf.Tensor]:
    """An index counts along the rows of its window."""
    height, width = _pool_window(op)
    if None in x.shape[1:] or x.shape[1] % height or x.shape[2] % width:
        raise NotTranslated("on a picture that its windows don't fill")
    candidates = [x[:, row::height, column::width] for row in range(height) for column in range(width)]
    largest = tf.nn.max_pool2d(x, (height, width), (height, width), "VALID")
    indices = len(candidates) - 1 + _INDEX_MARGIN
    for index in reversed(range(len(candidates) - 1)):  # so that the first of equals wins
        indices = tf.where(tf.equal(candidates[index], largest), index + _INDEX_MARGIN, indices)
    return [largest, indices + tf.zeros_like(largest) if len(candidates) == 1 else indices]


def _unpool(op: Op, x: Operand, indices: Operand) -> tf.Tensor:
    if not indices.dtype.is_floating:
        raise NotTranslated("with indices into the whole picture")
    height, width = _pool_window(op)
    _, rows, columns, channels = x.shape
    whole = tf.floor(indices)
    parts = tf.concat([tf.where(tf.equal(whole, index), x, 0.0) for index in range(height * width)], 3)
    by_window = tf.reshape(parts, [-1, rows, columns, height, width * channels])
    return tf.reshape(tf.transpose(by_window, [0, 1, 3, 2, 4]), [-1, rows * height, columns * width, channels])


RULES: dict[str, Rule] = {
    DETECTION_POST_PROCESS: _detections,
    "Convolution2DTransposeBias": _transposed_with_bias,
    POOL_WITH_INDICES: _pool_with_indices,
    "MaxUnpooling2D": _unpool,
}
