"""Arithmetic that tf2onnx lacks or gets wrong, or that TensorRT turns down."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from trtprep.graph.ir import Node, Value
from trtprep.rewrite.driver import Editor, rewrite

_COMPOSITES: dict[str, Callable[..., Value]] = {
    "Erfc": lambda build, x: build.op("Sub", 1.0, build.op("Erf", x)),
    "Inv": lambda build, x: build.op("Reciprocal", x),
    "L2Loss": lambda build, x: build.op(
        "Mul", build.op("Sum", build.op("Reshape", build.op("Mul", x, x), [-1]), 0), 0.5
    ),
    "Rint": lambda build, x: build.op("Round", x),
    "ClipByValue": lambda build, x, low, high: build.op("Maximum", build.op("Minimum", x, high), low),
}


@rewrite("composite ops written out", _COMPOSITES)
def expand_composites(node: Node, editor: Editor) -> Value:
    """Erfc(x)  becomes  1 - Erf(x), and so on."""
    return _COMPOSITES[node.op](editor, *node.inputs)


@rewrite("integer division rounded down", ("FloorDiv", "FloorMod"))
def round_division_down(node: Node, editor: Editor) -> Value | None:
    """FloorDiv(a, b)  becomes  Div(a, b), less 1 where that rounded up: ONNX rounds integers towards zero."""
    if node.output.is_float:
        return None
    a, b = node.inputs
    zero = editor.constant(0, a.dtype)
    quotient = editor.op("Div", a, b)
    rest = editor.op("Sub", a, editor.op("Mul", quotient, b))
    negative_rest = editor.op("LogicalAnd", editor.op("Less", rest, zero), editor.op("Greater", b, zero))
    positive_rest = editor.op("LogicalAnd", editor.op("Greater", rest, zero), editor.op("Less", b, zero))
    rounded_up = editor.op("LogicalOr", negative_rest, positive_rest)
    if node.op == "FloorMod":
        return editor.op("SelectV2", rounded_up, editor.op("AddV2", rest, b), rest)
    return editor.op("SelectV2", rounded_up, editor.op("Sub", quotient, editor.constant(1, a.dtype)), quotient)


@rewrite("selects made to broadcast", ("Select",))
def broadcast_selects(node: Node, editor: Editor) -> Value:
    """Select(rows, a, b)  becomes  SelectV2(rows[:, None, ...], a, b)."""
    condition, *choices = node.inputs
    for _ in range((node.output.rank or 1) - 1 if condition.rank == 1 else 0):
        condition = editor.op("ExpandDims", condition, -1)
    return editor.op("SelectV2", condition, *choices)


@rewrite("narrow integers inside the graph carried as int32", ("Cast",))
def widen_narrow_integers(node: Node, editor: Editor) -> Value | None:
    """x -> uint8 -> float  becomes  x -> int32 -> modulo 256 -> float, and the like for int8 and 16 bits.

    TensorRT has uint8 only at its edges, and no 16-bit integers.
    """
    narrow = node.inputs[0]
    if narrow.dtype in ("uint8", "int8", "uint16", "int16") and narrow.op == "Cast":
        limits = np.iinfo(narrow.dtype)
        whole = editor.cast(narrow.node.inputs[0], "int32")
        if limits.min:
            whole = editor.op("Sub", whole, limits.min)
        whole = editor.op("FloorMod", whole, 2**limits.bits)
        return editor.cast(editor.op("AddV2", whole, limits.min) if limits.min else whole, node.output.dtype)
    if narrow.dtype != "uint8":
        return None
    if node.output.dtype not in ("float32", "float16"):
        return editor.cast(editor.cast(narrow, "float32"), node.output.dtype)
    return None
