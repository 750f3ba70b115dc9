"""TFLite's resizes."""

from __future__ import annotations

import tensorflow as tf

from trtprep.sources.tflite.flatbuffer import ints, shape_of
from trtprep.sources.tflite.op import NotTranslated, Op, Operand, Rules

_PIXEL = 1024  # the bilinear kernel for signed integers counts positions in this many parts of a pixel
_AXES = (1, 2)


def _resize(op: Op, x: Operand, size: Operand) -> tf.Tensor:
    corners, centres = bool(op.option("alignCorners")), bool(op.option("halfPixelCenters"))
    if corners and centres:
        raise NotTranslated("with both aligned corners and half-pixel centres")
    if op.name == "RESIZE_NEAREST_NEIGHBOR":
        return tf.raw_ops.ResizeNearestNeighbor(images=x, size=size, align_corners=corners, half_pixel_centers=centres)
    (quantisation,) = op.quantisations(op.operator.outputs)
    if quantisation is None or quantisation.dtype == "uint8" or _has_exact_positions(op, corners, centres):
        return tf.raw_ops.ResizeBilinear(images=x, size=size, align_corners=corners, half_pixel_centers=centres)
    for axis, new in zip(_AXES, tf.unstack(size, len(_AXES))):
        x = _interpolated(x, axis, _positions(tf.shape(x)[axis], new, corners, centres))
    return x


def _has_exact_positions(op: Op, corners: bool, centres: bool) -> bool:
    """Is the distance between two pixels a whole number of parts, at the sizes that the file states?"""
    source, result = (ints(op.graph.tensors[each[0]].shape) for each in (op.operator.inputs, op.operator.outputs))
    if source[1:3] == [1, 1]:  # a single pixel, or what a file states for sizes that it leaves open
        return None not in shape_of(op.graph.tensors[op.operator.inputs[0]])[1:3]
    inset = int(corners)
    spans = [(source[axis] - inset, max(result[axis] - inset, 1)) for axis in _AXES]
    return all(old * _PIXEL % (2 * new if centres else new) == 0 for old, new in spans)


def _positions(old: tf.Tensor, new: tf.Tensor, corners: bool, centres: bool) -> tf.Tensor:
    """Return where the integer kernel reads each pixel. It rounds their distance, so the error grows along the axis."""
    before, after = (old - 1, tf.maximum(new - 1, 1)) if corners else (old, new)
    distance = (before * _PIXEL + after // 2) // after
    start = distance // 2 - _PIXEL // 2 if centres else 0
    return tf.minimum(tf.maximum(start + distance * tf.range(new), 0), (old - 1) * _PIXEL)


def _interpolated(x: tf.Tensor, axis: int, positions: tf.Tensor) -> tf.Tensor:
    below, above = (tf.gather(x, each // _PIXEL, axis=axis) for each in (positions, positions + _PIXEL - 1))
    shares = tf.cast(positions % _PIXEL, "float32") / _PIXEL
    return below + (above - below) * tf.reshape(shares, [-1] + [1] * (3 - axis))


RULES: Rules = dict.fromkeys(("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"), _resize)
