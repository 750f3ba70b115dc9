"""Image ops whose tf2onnx form TensorRT turns down."""

from __future__ import annotations

import numpy as np

from trtprep.graph.ir import Node, Value
from trtprep.rewrite.driver import Editor, rewrite

_MOST_PATCH_ELEMENTS = 8192


@rewrite("symmetric padding turned into slices", ("MirrorPad",))
def pad_by_slices(node: Node, editor: Editor) -> Value | None:
    """MirrorPad(x, SYMMETRIC)  becomes  Concat(reversed first rows, x, reversed last rows), along each axis."""
    result, pads = node.inputs[0], node.inputs[1].known
    if node.attrs["mode"] != "SYMMETRIC" or pads is None:
        return None
    for axis, (before, after) in enumerate(pads.tolist()):
        if before or after:
            first = [editor.op("GatherV2", result, list(range(before))[::-1], axis)] if before else []
            backwards = editor.op("ReverseV2", result, [axis])
            last = [editor.op("GatherV2", backwards, list(range(after)), axis)] if after else []
            result = editor.op("ConcatV2", *first, result, *last, axis)
    return result


@rewrite("patch extraction turned into a convolution", ("ExtractImagePatches",))
def patches_by_convolution(node: Node, editor: Editor) -> Value | None:
    """ExtractImagePatches  becomes  a convolution whose kernel is an identity matrix."""
    images, (_, height, width, _) = node.inputs[0], node.attrs["ksizes"]
    channels = (images.shape or [None])[-1]
    if not channels or not images.is_float or (size := height * width * channels) > _MOST_PATCH_ELEMENTS:
        return None
    kernel = editor.constant(np.eye(size, dtype=images.dtype).reshape(height, width, channels, size))
    attrs = {"strides": node.attrs["strides"], "dilations": node.attrs["rates"], "padding": node.attrs["padding"]}
    return editor.op("Conv2D", images, kernel, **attrs)
