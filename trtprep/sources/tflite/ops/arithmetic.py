"""TFLite's elementwise ops, reductions and conversions."""

from __future__ import annotations

import itertools

import numpy as np
import tensorflow as tf

from trtprep.sources.tflite.flatbuffer import ints
from trtprep.sources.tflite.op import NotTranslated, Op, Operand, Rules, is_all, operands_of, scalar

_LARGEST_LOG = np.log(np.finfo("float32").max)
_UNARY = {
    "ABS": "Abs",
    "CEIL": "Ceil",
    "COS": "Cos",
    "ELU": "Elu",
    "EXP": "Exp",
    "FLOOR": "Floor",
    "LOGICAL_NOT": "LogicalNot",
    "LOGISTIC": "Sigmoid",
    "LOG_SOFTMAX": "LogSoftmax",
    "NEG": "Neg",
    "RELU": "Relu",
    "RELU6": "Relu6",
    "ROUND": "Round",
    "RSQRT": "Rsqrt",
    "SIGN": "Sign",
    "SIN": "Sin",
    "SQRT": "Sqrt",
    "SQUARE": "Square",
    "TANH": "Tanh",
    "ZEROS_LIKE": "ZerosLike",
}
_BINARY = {
    "ADD": "AddV2",
    "ATAN2": "Atan2",
    "BITWISE_XOR": "BitwiseXor",
    "EQUAL": "Equal",
    "FLOOR_MOD": "FloorMod",
    "GREATER": "Greater",
    "GREATER_EQUAL": "GreaterEqual",
    "LESS": "Less",
    "LESS_EQUAL": "LessEqual",
    "LOGICAL_AND": "LogicalAnd",
    "LOGICAL_OR": "LogicalOr",
    "MAXIMUM": "Maximum",
    "MINIMUM": "Minimum",
    "MUL": "Mul",
    "NOT_EQUAL": "NotEqual",
    "POW": "Pow",
    "RIGHT_SHIFT": "RightShift",
    "SQUARED_DIFFERENCE": "SquaredDifference",
    "SUB": "Sub",
}
_REDUCTIONS = {
    "MEAN": "Mean",
    "SUM": "Sum",
    "REDUCE_ALL": "All",
    "REDUCE_ANY": "Any",
    "REDUCE_MAX": "Max",
    "REDUCE_MIN": "Min",
    "REDUCE_PROD": "Prod",
}
_SEGMENTS = {f"UNSORTED_SEGMENT_{kind.upper()}": f"UnsortedSegment{kind}" for kind in ("Sum", "Max", "Min", "Prod")}


def _unary(op: Op, x: Operand) -> tf.Tensor:
    function = getattr(tf.raw_ops, _UNARY[op.name])
    if op.name == "LOG_SOFTMAX":
        return function(logits=x)
    return function(features=x) if op.name in ("ELU", "RELU", "RELU6") else function(x=x)


def _binary(op: Op, x: Operand, y: Operand) -> tf.Tensor:
    if op.name == "ATAN2":
        return tf.atan2(x, y)
    return op.activated(getattr(tf.raw_ops, _BINARY[op.name])(x=x, y=y))


def _divide(op: Op, x: Operand, y: Operand) -> tf.Tensor:
    divide = tf.raw_ops.TruncateDiv if "int" in op.dtypes[0] else tf.raw_ops.RealDiv
    return op.activated(divide(x=x, y=y))


def _floor_divide(op: Op, x: Operand, y: Operand) -> tf.Tensor:
    """TFLite divides floats in 64 bits. So 1 // 0.1 is 9, where a quotient in 32 bits is rounded up to 10."""
    quotient = tf.raw_ops.FloorDiv(x=x, y=y)
    if quotient.dtype != tf.float32:
        return quotient
    exact = tf.round((x - tf.math.floormod(x, y)) / y)
    return tf.where(tf.equal(exact, quotient - 1), exact, quotient)


def _log(op: Op, x: Operand) -> tf.Tensor:
    """TFLite's sums end at the largest float. Only so does its softplus, which is log(exp(x) + 1), stay finite."""
    terms = operands_of("AddV2", x)
    for power, one in itertools.permutations(terms, 2):
        if (exponents := operands_of("Exp", power)) and is_all(one, 1) and power.shape == x.shape:
            return tf.minimum(tf.nn.softplus(exponents[0]), _LARGEST_LOG)
    return tf.minimum(tf.math.log(x), _LARGEST_LOG) if terms else tf.math.log(x)


def _reduce(op: Op, x: Operand, axes: Operand) -> tf.Tensor:
    if op.name == "MEAN" and op.dtypes[0] in ("uint8", "int8", "int16"):  # TFLite's kernel would divide by the scale
        raise NotTranslated("of short integers that have no scale")
    if isinstance(axes, np.ndarray) and (rank := tf.TensorShape(x.shape).rank):
        axes = np.unique(axes % rank).astype("int32")  # TFLite allows an axis twice
    return getattr(tf.raw_ops, _REDUCTIONS[op.name])(input=x, axis=axes, keep_dims=bool(op.option("keepDims")))


def _arg_extreme(op: Op, x: Operand, axis: Operand) -> tf.Tensor:
    find = tf.raw_ops.ArgMax if op.name == "ARG_MAX" else tf.raw_ops.ArgMin
    return find(input=x, dimension=scalar(axis), output_type=op.dtypes[0])


def _top_k(op: Op, x: Operand, k: Operand) -> list[tf.Tensor]:
    values, places = tf.math.top_k(x, tf.cast(scalar(k), "int32"))
    return [values, tf.cast(places, op.dtypes[1])]


def _segments(op: Op, x: Operand, ids: Operand, count: Operand) -> tf.Tensor:
    return getattr(tf.raw_ops, _SEGMENTS[op.name])(data=x, segment_ids=ids, num_segments=scalar(count))


def _as_floats(op: Op, x: Operand) -> Operand:
    """Quantised and sparse tensors are real and dense already, so only 16-bit floats have to change."""
    return x.astype(op.dtypes[0], copy=False) if isinstance(x, np.ndarray) else tf.cast(x, op.dtypes[0])


def _fake_quant(op: Op, x: Operand) -> tf.Tensor:
    options = op.options
    return tf.quantization.fake_quant_with_min_max_args(
        x, options.min, options.max, options.numBits, options.narrowRange
    )


def _fourier(op: Op, x: Operand, lengths: Operand) -> tf.Tensor:
    if isinstance(lengths, np.ndarray) and ints(lengths)[0] == x.shape[-2] == 1:  # as the converter writes one axis
        return tf.raw_ops.RFFT(input=x, fft_length=lengths[1:])
    return tf.raw_ops.RFFT2D(input=x, fft_length=lengths)


RULES: Rules = {
    **dict.fromkeys(_UNARY, _unary),
    **dict.fromkeys(_BINARY, _binary),
    **dict.fromkeys(_REDUCTIONS, _reduce),
    **dict.fromkeys(_SEGMENTS, _segments),
    **dict.fromkeys(("ARG_MAX", "ARG_MIN"), _arg_extreme),
    **dict.fromkeys(("DEQUANTIZE", "QUANTIZE", "DENSIFY"), _as_floats),
    "DIV": _divide,
    "FAKE_QUANT": _fake_quant,
    "FLOOR_DIV": _floor_divide,
    "LOG": _log,
    "RFFT2D": _fourier,
    "TOPK_V2": _top_k,
    "ADD_N": lambda op, *terms: tf.raw_ops.AddN(inputs=terms),
    "BITCAST": lambda op, x: tf.bitcast(x, op.dtypes[0]),
    "BUCKETIZE": lambda op, x: tf.raw_ops.Bucketize(input=x, boundaries=list(map(float, op.options.boundaries))),
    "CAST": lambda op, x: tf.cast(x, op.dtypes[0]),
    "COMPLEX_ABS": lambda op, x: tf.abs(x),
    "CUMSUM": lambda op, x, axis: tf.cumsum(x, axis, bool(op.option("exclusive")), bool(op.option("reverse"))),
    "GELU": lambda op, x: tf.nn.gelu(x, bool(op.option("approximate"))),
    "HARD_SWISH": lambda op, x: x * (tf.nn.relu6(x + 3) * (1 / 6)),
    "IMAG": lambda op, x: tf.math.imag(x),
    "LEAKY_RELU": lambda op, x: tf.raw_ops.LeakyRelu(features=x, alpha=op.option("alpha", 0.0)),
    "PRELU": lambda op, x, slope: tf.nn.relu(x) + tf.nn.relu(-x) * -slope,
    "REAL": lambda op, x: tf.math.real(x),
    "RELU_0_TO_1": lambda op, x: tf.maximum(tf.minimum(x, 1), 0),
    "RELU_N1_TO_1": lambda op, x: tf.maximum(tf.minimum(x, 1), -1),
    "SEGMENT_SUM": lambda op, x, ids: tf.math.segment_sum(x, ids),
    "SELECT": lambda op, condition, a, b: tf.raw_ops.Select(condition=condition, x=a, y=b),
    "SELECT_V2": lambda op, condition, a, b: tf.where(condition, a, b),
}
