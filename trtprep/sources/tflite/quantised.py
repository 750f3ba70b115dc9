"""Quantised tensors in the graph. Each is held as the real numbers that it stands for, rounded as the file says."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from trtprep.sources.tflite.constants import Quantisation


def dequantised(integers: tf.Tensor, quantisation: Quantisation) -> tf.Tensor:
    return (tf.cast(integers, "float32") - quantisation.zero_point.astype("float32")) * quantisation.scale


def quantised(real: tf.Tensor, quantisation: Quantisation) -> tf.Tensor:
    """Return the integers for numbers that are rounded already, as every quantised tensor's are."""
    return tf.cast(tf.round(real / quantisation.scale) + quantisation.zero_point.astype("float32"), quantisation.dtype)


def rounded(real: tf.Tensor, quantisation: Quantisation) -> tf.Tensor:
    """Move each number to the nearest that the tensor can hold."""
    limits = np.iinfo(quantisation.dtype)
    if limits.bits > 16:
        return real  # its steps are finer than float32's
    least, most = (float(quantisation.real(np.array(each))) for each in (limits.min, limits.max))
    return tf.quantization.fake_quant_with_min_max_args(real, least, most, num_bits=limits.bits)
