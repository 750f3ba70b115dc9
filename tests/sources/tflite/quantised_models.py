"""Small quantised .tflite files, made with TFLite's converter."""

import functools

import numpy as np
import tensorflow as tf

from tests.sources.tflite.support import converter_of

SHAPE = (1, 12, 12, 3)
_SIXTEEN_BITS = tf.lite.OpsSet.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8


def weights(*shape):
    return (np.random.default_rng(sum(shape)).standard_normal(shape) / np.sqrt(np.prod(shape[:-1]))).astype("float32")


def pictures(count):
    return np.random.default_rng(count).standard_normal((count, *SHAPE)).astype("float32")


def network(x):
    x = tf.nn.relu(tf.nn.conv2d(x, weights(3, 3, 3, 16), 2, "SAME") + weights(1, 16)[0] / 8)
    y = tf.nn.relu(tf.nn.conv2d(x, weights(3, 3, 16, 16), 1, "SAME") + 0.1)
    x = tf.nn.avg_pool2d(x + y, 2, 2, "VALID")
    return tf.reshape(x, [1, -1]) @ weights(144, 24)


def quantised(function, edges=None, bits=8):
    """`bits` is that of the activations, or None for dynamic-range weights."""
    converter = converter_of(function, tf.TensorSpec(SHAPE))
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if bits:
        converter.representative_dataset = lambda: ([each] for each in pictures(16))
    if bits == 16:
        converter.target_spec.supported_ops = [_SIXTEEN_BITS]
    if edges:
        converter.inference_input_type = converter.inference_output_type = tf.as_dtype(edges)
    return converter.convert()


@functools.cache
def quantised_network(edges=None, bits=8):
    return quantised(network, edges, bits)
