"""Follow how TFLite's integer kernels round, where that differs from rounding the exact result and costs little."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from trtprep.graph.kinds import ops
from trtprep.sources.tflite.constants import Quantisation
from trtprep.sources.tflite.flatbuffer import ints
from trtprep.sources.tflite.op import Op, Operand
from trtprep.sources.tflite.ops import KEEP_THEIR_VALUES
from trtprep.sources.tflite.quantised import copied

_LAYERS = ops("CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED")
_COPY_INTEGERS = KEEP_THEIR_VALUES | ops("SELECT SELECT_V2 MAXIMUM MINIMUM BROADCAST_TO SPLIT SPLIT_V TOPK_V2")
_COMPARISONS = ops("EQUAL NOT_EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL")
_PARTS_IN_A_COMPARISON = 256  # of 1, whatever the scales
_PARTS_IN_A_SUM = 8  # sums that are whole numbers of eighths of a step often tie
_MOST_AVERAGED = 256  # values; with more, ties are rare
_HALF_A_STEP = 2**-9  # as a share of a byte's largest value


def as_the_kernel_reads(op: Op, inputs: Sequence[Operand]) -> Sequence[Operand]:
    """Return the op's inputs, changed so that its rule for floats gives what its kernel for integers does."""
    if op.name in _LAYERS:
        return _with_bias_for_two_roundings(op, inputs)
    if op.name in _COPY_INTEGERS:
        return _with_integers_copied(op, inputs)
    if op.name in _COMPARISONS:
        return [_as_compared(x, each) for x, each in zip(inputs, op.quantisations(op.operator.inputs), strict=True)]
    return inputs


def _with_bias_for_two_roundings(op: Op, inputs: Sequence[Operand]) -> Sequence[Operand]:
    """Return the op's inputs. A layer's bias is raised, so that one rounding gives what TFLite's two do.

    TFLite multiplies the sum by a factor from 0.5 to 1 and rounds, then divides by a power of 2 and rounds again.
    Its optimised kernels send the ties of both upwards.
    """
    if len(inputs) < 3 or not isinstance(inputs[2], np.ndarray):
        return inputs
    x, kernel, result = _quantisations(op, 2)
    if not (x and kernel and result):
        return inputs
    _, exponent = np.frexp(x.scale.astype("float64") * kernel.scale.ravel() / result.scale)
    steps = np.where(exponent < 0, 2.0 ** (exponent - 1), 0)
    return [*inputs[:2], np.asarray(inputs[2] + steps * result.scale, "float32")]


def _with_integers_copied(op: Op, inputs: Sequence[Operand]) -> Sequence[Operand]:
    """Return the op's inputs. It only moves or picks integers, so they stand for what they will in its result."""
    *sources, result = _quantisations(op, len(inputs))
    if result is None or result.scale.ndim:
        return inputs
    return [
        copied(x, source, result) if source and not source.scale.ndim else x
        for x, source in zip(inputs, sources, strict=True)
    ]


def _as_compared(x: Operand, quantisation: Quantisation | None) -> Operand:
    """Bytes are compared in whole 256ths, so close numbers count as equal. That rounds twice too, away from 0."""
    if quantisation is None or not _is_a_byte(quantisation):
        return x
    _, exponent = np.frexp(quantisation.scale)
    half = 0.5 + 2.0 ** (exponent - 1) if exponent < 0 else 0.5
    return tf.sign(x) * tf.floor(tf.abs(x) * _PARTS_IN_A_COMPARISON + np.float32(half))


def with_ties_tipped(op: Op, real: Operand) -> Operand:
    """Return the op's result. If it often lies half way between two steps, it is moved the way that TFLite rounds it.

    In  x / 127.5 - 1  every value does. Sums go away from 0, and averages away from what the integer 0 stands for.
    The result is stretched by too little to move any other value across a tie.
    """
    if op.name in ("ADD", "SUB"):
        *addends, result = _quantisations(op, 2)
        if result and _is_a_byte(result) and all(addends):
            ratios = np.array([each.scale.max() / result.scale for each in addends if each], "float64")
            if _are_whole(ratios * _PARTS_IN_A_SUM) and not _are_whole(ratios):
                return real * np.float32(1 + _HALF_A_STEP / _PARTS_IN_A_SUM)
    if op.name == "AVERAGE_POOL_2D":
        count, result = op.options.filterHeight * op.options.filterWidth, _quantisations(op, 1)[-1]
        if result and _is_a_byte(result) and count in range(2, _MOST_AVERAGED + 1, 2):
            stretch = _HALF_A_STEP / count
            return real * np.float32(1 + stretch) - np.float32(result.real(np.array(0)) * stretch)
    return real


def _quantisations(op: Op, count: int) -> list[Quantisation | None]:
    """Return those of the op's first inputs, and that of its result."""
    return op.quantisations([*ints(op.operator.inputs)[:count], *ints(op.operator.outputs)[:1]])


def _is_a_byte(quantisation: Quantisation) -> bool:
    return np.iinfo(quantisation.dtype).bits == 8 and not quantisation.scale.ndim


def _are_whole(numbers: np.ndarray) -> bool:
    return bool((np.abs(numbers - numbers.round()) < 1e-6).all())
