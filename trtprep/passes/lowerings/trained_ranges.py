"""For a lower precision, turn the fake quantisation of activations into Q/DQ nodes or clips."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from trtprep.graph.ir import Node, Value
from trtprep.graph.kinds import FAKE_QUANT, QUANTISE_AND_BACK
from trtprep.graph.model import Model
from trtprep.passes.definitions import rewrite
from trtprep.passes.editor import Editor
from trtprep.tfbridge.kernels import evaluate

PER_TENSOR = (FAKE_QUANT | QUANTISE_AND_BACK) - {"FakeQuantWithMinMaxVarsPerChannel"}
_INT8 = np.iinfo("int8")
_PROBE_POINTS = 2**14  # enough to hit every level of an 8-bit range


@rewrite("ranges of quantisation-aware training kept", PER_TENSOR, precisions=("int8", "fp16"))
def keep_trained_ranges(node: Node, editor: Editor) -> Value | None:
    """FakeQuant(x)  becomes  QuantizeLinear -> DequantizeLinear with its own step, if its levels fit a signed byte.

    TensorRT has no zero point. So any other range becomes a clip, inside which the calibration chooses the step.
    """
    x = node.inputs[0]
    arguments = _constant_scalars(node.inputs[1:])
    if arguments is None or not node.attrs.get("range_given", True) or x.dtype != "float32":
        return None
    levels = _levels(node, arguments)
    low, high = float(levels[0]), float(levels[-1])
    step = (high - low) / (len(levels) - 1) if len(levels) > 1 else 1.0
    first, last = round(low / step), round(high / step)
    is_half = editor.options.precision == "fp16"  # only a full-integer model is exported so
    spans_int8 = first <= -_INT8.max and last == _INT8.max  # QuantizeLinear then clips by itself
    if is_half or not spans_int8:
        x = editor.op("Maximum", editor.op("Minimum", x, high), low)
    if is_half:
        editor.summary = "rounding left out, and its ranges kept as clips"
        return x
    if first < _INT8.min or last > _INT8.max:
        editor.summary = "ranges that TensorRT can't use turned into clips"
        return x
    for op, dtype in (("QuantizeLinear", "int8"), ("DequantizeLinear", "float32")):
        x = editor.node("Onnx", [x, np.float32(step), np.int8(0)], {"op": op, "types": [(dtype, x.shape)]}).output
    return x


def is_quantisation_aware(model: Model) -> bool:
    """Does the model round its activations, as quantisation-aware training leaves it?"""
    return any(node.op in PER_TENSOR for node in model.graph.walk())


def _constant_scalars(values: Sequence[Value]) -> list[np.ndarray] | None:
    """Return the values, if every one is a constant scalar."""
    scalars = []
    for value in values:
        if value.known is None or value.rank:
            return None
        scalars.append(value.known)
    return scalars


def _levels(node: Node, arguments: list[np.ndarray]) -> np.ndarray:
    """Return the values that the op can give, in order, by running it on a ramp that is wider than its range."""
    limits = arguments[:2] if arguments else (node.attrs["min"], node.attrs["max"])
    reach = 2 * max(abs(float(limit)) for limit in limits)
    ramp = np.linspace(-reach, reach, _PROBE_POINTS, dtype="float32")
    return np.unique(evaluate(node.op, node.attrs, [ramp, *arguments])[0])
