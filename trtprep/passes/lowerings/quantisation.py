"""Fake quantisation as float arithmetic. TensorRT's own Q/DQ is 8-bit and symmetric, and would change the rest."""

from __future__ import annotations

import tensorflow as tf

from trtprep.graph.ir import Node
from trtprep.graph.kinds import FAKE_QUANT, QUANTISE_AND_BACK
from trtprep.passes.lowerings.tracing import Tensor, along, constant, lowering, rank
from trtprep.tfbridge.kernels import on_cpu


@lowering("fake quantisation written out", FAKE_QUANT)
def expand_fake_quant(node: Node, x: Tensor, *limits: Tensor) -> Tensor:
    """FakeQuant(x, low, high)  becomes  floor(clip(x) / step + 0.5) * step, with the range moved so that 0 is exact."""
    if limits:
        low, high, step, per_unit, zero = _grid(node, *limits)
    else:
        with on_cpu():  # computed now, since a quantised model has one of these for each layer
            grid = _grid(node, tf.constant(node.attrs["min"]), tf.constant(node.attrs["max"]))
        low, high, step, per_unit, zero = (each.numpy() for each in grid)
    above = tf.clip_by_value(x, low, high) - low
    # One kernel divides where the others multiply, and that decides ties.
    steps = above / step if node.op == "FakeQuantWithMinMaxVars" else above * per_unit
    return tf.floor(steps - zero + 0.5) * step


def _grid(node: Node, low: Tensor, high: Tensor) -> list[Tensor]:
    """Return the moved range's two ends, its step, the steps in 1, and the steps from its low end to 0."""
    first = 1.0 if node.attrs["narrow_range"] else 0.0  # the first and last integer levels
    last = 2.0 ** node.attrs["num_bits"] - 1
    is_empty = tf.equal(low, 0) & tf.equal(high, 0)
    step = tf.where(is_empty, 1.0, (high - low) / (last - first))
    zero_point = tf.floor(tf.clip_by_value(first - low / step, first, last) + 0.5)
    per_unit = tf.math.divide_no_nan(last - first, high - low)
    low, high = (tf.where(is_empty, 0.0, (end - zero_point) * step) for end in (first, last))
    return [low, high, step, per_unit, tf.floor(-low * per_unit + 0.5)]


@lowering("quantise-and-dequantise written out", QUANTISE_AND_BACK)
def expand_quantise_and_dequantise(node: Node, x: Tensor, *limits: Tensor) -> Tensor:
    """QuantizeAndDequantize(x)  becomes  round(clip(x) * scale) / scale."""
    attrs = node.attrs
    axis = attrs.get("axis", -1)  # -1 means one range for the whole tensor
    first, last = _first_and_last_level(node)
    if attrs["range_given"]:
        low, high = (along(limit, axis, rank(x)) if axis >= 0 else limit for limit in limits[:2])
    else:
        others = [each for each in range(rank(x)) if each != axis]
        low, high = tf.reduce_min(x, others, keepdims=True), tf.reduce_max(x, others, keepdims=True)
    # Each end of the range asks for a scale, and the smaller one is used.
    scale_from_low = tf.where(first * low > 0, first / low, x.dtype.max)
    scale_from_high = tf.where(last * high > 0, last / high, x.dtype.max)
    low_decides = scale_from_low < scale_from_high
    scale = tf.where(low_decides, scale_from_low, scale_from_high)
    step = tf.where(low_decides, low / (first or 1), high / last)
    if attrs["range_given"]:
        x = tf.clip_by_value(x, tf.where(low_decides, low, first * step), tf.where(low_decides, last * step, high))
    if attrs.get("round_mode") == "HALF_UP":
        return tf.floor(x * scale + 0.5) * step
    return tf.round(x * scale) * step


def _first_and_last_level(node: Node) -> tuple[int, int]:
    """Return the range of the integers that a QuantizeAndDequantize rounds to."""
    bits_are_input = node.op == "QuantizeAndDequantizeV3"
    bits = int(constant(node, 3, "number of bits")) if bits_are_input else node.attrs["num_bits"]
    if not node.attrs["signed_input"]:
        return 0, 2**bits - 1
    last = 2 ** (bits - 1) - 1
    first = -last if node.attrs.get("narrow_range") else -last - 1
    return first, last
