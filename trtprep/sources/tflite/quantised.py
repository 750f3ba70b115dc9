"""Quantised tensors in the graph. Each is held as the real numbers that it stands for, rounded as the file says."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from trtprep.graph.kinds import ops
from trtprep.sources.tflite.constants import Quantisation

# TFLite's integer kernels for these use tables or series, or round more than once.
_APPROXIMATED = ops(
    """LOGISTIC TANH SOFTMAX LOG_SOFTMAX HARD_SWISH GELU ELU EXP LOG SQRT RSQRT DIV L2_NORMALIZATION MEAN SUM
    SQUARED_DIFFERENCE RESIZE_BILINEAR"""
)
# These round a state at each step of a sequence.
_RECURRENT = ops("LSTM UNIDIRECTIONAL_SEQUENCE_LSTM SVDF WHILE IF")
_STEPS_IF_APPROXIMATED, _STEPS_IF_RECURRENT = 2, 8
_FINER_IN_16_BITS = 64  # their tables are interpolated, and far coarser than their steps


def allowed_steps(op: str, dtype: str) -> int:
    """Return by how many steps TFLite's kernel for an op may miss the exact result, rounded."""
    if op not in _APPROXIMATED | _RECURRENT:
        return 1
    steps = _STEPS_IF_RECURRENT if op in _RECURRENT else _STEPS_IF_APPROXIMATED
    return steps * _FINER_IN_16_BITS if dtype == "int16" else steps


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
    if quantisation.scale.ndim:  # a scale for each channel
        zero_point = quantisation.zero_point.astype("float32")
        steps = tf.clip_by_value(tf.round(real / quantisation.scale) + zero_point, limits.min, limits.max)
        return dequantised(steps, quantisation)
    least, most = (float(quantisation.real(np.array(each))) for each in (limits.min, limits.max))
    return tf.quantization.fake_quant_with_min_max_args(real, least, most, num_bits=limits.bits)


def saturated(real: tf.Tensor, quantisation: Quantisation) -> tf.Tensor:
    """Clip to the range that the tensor can hold, without rounding."""
    limits = np.iinfo(quantisation.dtype)
    least, most = (quantisation.real(np.array(each)) for each in (limits.min, limits.max))
    return tf.maximum(tf.minimum(real, most), least)


def copied(real: tf.Tensor, source: Quantisation, target: Quantisation) -> tf.Tensor:
    """Return what the source's integers stand for in the target. Each has one scale.

    Kernels that only move values copy the integers, even if the converter has given the two tensors different ranges.
    """
    if source == target:
        return real
    return real * (target.scale / source.scale) + target.real(source.zero_point)
