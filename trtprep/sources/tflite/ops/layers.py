"""TFLite's layers: convolutions, products, pools and normalisations."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from trtprep.sources.tflite.op import NotTranslated, Op, Operand, Rules, biased, permuted

_LEAST_NORM = 1e-6


def _along(op: Op, option: str, axes: str = "HW") -> list[int]:
    """Return an option that is stored for each axis, such as strideH and strideW, for all axes of a batch."""
    return [1, *(op.option(option.format(axis), 1) for axis in axes), 1]


def _convolution(op: Op, x: Operand, kernel: Operand, bias: Operand = None) -> tf.Tensor:
    product = tf.raw_ops.Conv2D(
        input=x,
        filter=permuted(kernel, [1, 2, 3, 0]),
        strides=_along(op, "stride{}"),
        padding=op.padding,
        dilations=_along(op, "dilation{}Factor"),
    )
    return op.activated(biased(product, bias))


def _depthwise(op: Op, x: Operand, kernel: Operand, bias: Operand = None) -> tf.Tensor:
    _, height, width, outputs = kernel.shape
    strides, dilations = _along(op, "stride{}"), _along(op, "dilation{}Factor")
    if strides[1] != strides[2] or max(dilations) > 1:  # TensorFlow's depthwise kernel has neither
        grouped = permuted(kernel, [1, 2, 0, 3])
        product = tf.raw_ops.Conv2D(input=x, filter=grouped, strides=strides, padding=op.padding, dilations=dilations)
    else:
        channels = x.shape[-1] or outputs // op.options.depthMultiplier  # which many files state wrongly
        shape = [height, width, channels, outputs // channels]
        kernel = kernel.reshape(shape) if isinstance(kernel, np.ndarray) else tf.reshape(kernel, shape)
        product = tf.raw_ops.DepthwiseConv2dNative(input=x, filter=kernel, strides=strides, padding=op.padding)
    return op.activated(biased(product, bias))


def _transposed(op: Op, shape: Operand, kernel: Operand, x: Operand, bias: Operand = None) -> tf.Tensor:
    product = tf.raw_ops.Conv2DBackpropInput(
        input_sizes=shape,
        filter=permuted(kernel, [1, 2, 0, 3]),
        out_backprop=x,
        strides=_along(op, "stride{}"),
        padding=op.padding,
    )
    return op.activated(biased(product, bias))


def _convolution_3d(op: Op, x: Operand, kernel: Operand, bias: Operand = None) -> tf.Tensor:
    strides, dilations = _along(op, "stride{}", "DHW"), _along(op, "dilation{}Factor", "DHW")
    return op.activated(biased(tf.nn.convolution(x, kernel, strides, op.padding, dilations=dilations), bias))


def _transposed_3d(op: Op, shape: Operand, kernel: Operand, x: Operand, bias: Operand = None) -> tf.Tensor:
    strides, dilations = _along(op, "stride{}", "DHW"), _along(op, "dilation{}Factor", "DHW")
    return op.activated(
        biased(tf.nn.conv3d_transpose(x, kernel, shape, strides, op.padding, dilations=dilations), bias)
    )


def _fully_connected(op: Op, x: Operand, weights: Operand, bias: Operand = None) -> tf.Tensor:
    if op.option("weightsFormat"):
        raise NotTranslated("with shuffled weights")
    weights = permuted(weights, [1, 0])
    x = tf.convert_to_tensor(x)
    is_in_rows = x.shape.rank == 2 and x.shape[1] == weights.shape[0]
    if not op.option("keepNumDims") and not is_in_rows:
        x = tf.reshape(x, [-1, weights.shape[0] or tf.shape(weights)[0]])
    product = tf.matmul(x[None], weights)[0] if x.shape.rank == 1 else tf.matmul(x, weights)
    return op.activated(biased(product, bias), has_tanh=True)


def _pool(op: Op, x: Operand) -> tf.Tensor:
    window = [1, op.options.filterHeight, op.options.filterWidth, 1]
    strides = _along(op, "stride{}")
    if op.name == "L2_POOL_2D":
        return op.activated(tf.sqrt(tf.nn.avg_pool2d(tf.square(x), window, strides, op.padding)))
    pool = tf.nn.max_pool2d if op.name == "MAX_POOL_2D" else tf.nn.avg_pool2d
    return op.activated(pool(x, window, strides, op.padding))


def _softmax(op: Op, x: Operand) -> tf.Tensor:
    beta = op.options.beta
    return tf.nn.softmax(x if beta == 1 else x * beta)


def _normalise(op: Op, x: Operand) -> tf.Tensor:
    return op.activated(x / tf.maximum(tf.sqrt(tf.reduce_sum(x * x, -1, keepdims=True)), _LEAST_NORM))


def _local_response(op: Op, x: Operand) -> tf.Tensor:
    return tf.nn.local_response_normalization(x, op.options.radius, op.options.bias, op.options.alpha, op.options.beta)


def _batch_product(op: Op, a: Operand, b: Operand) -> tf.Tensor:
    """Integers that are not quantised are summed in the result's wider type."""
    a, b = (tf.cast(each, op.dtypes[0]) for each in (a, b))
    return tf.matmul(a, b, adjoint_a=bool(op.option("adjX")), adjoint_b=bool(op.option("adjY")))


RULES: Rules = {
    **dict.fromkeys(("AVERAGE_POOL_2D", "L2_POOL_2D", "MAX_POOL_2D"), _pool),
    "BATCH_MATMUL": _batch_product,
    "CONV_2D": _convolution,
    "CONV_3D": _convolution_3d,
    "CONV_3D_TRANSPOSE": _transposed_3d,
    "DEPTHWISE_CONV_2D": _depthwise,
    "FULLY_CONNECTED": _fully_connected,
    "L2_NORMALIZATION": _normalise,
    "LOCAL_RESPONSE_NORMALIZATION": _local_response,
    "SOFTMAX": _softmax,
    "TRANSPOSE_CONV": _transposed,
}
