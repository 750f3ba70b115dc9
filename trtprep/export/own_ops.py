"""Ops that we map ourselves, because tf2onnx's handler gives wrong values or needs to see the nodes around it.

A mapping returns the output, or None to leave the node to tf2onnx.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from trtprep.export.lowering.resize import image_sizes, repeats_pixels
from trtprep.export.slices import map_reverse, map_strided_slice
from trtprep.export.tensors import OnnxBuilder, Tensor
from trtprep.export.tf2onnx_ops import Unsupported
from trtprep.graph.ir import Node
from trtprep.graph.kinds import BATCH_NORM
from trtprep.rewrite.cudnn import CUDNN_RNN

Mapping = Callable[[Node, Sequence[Tensor], OnnxBuilder], Tensor | None]


def _select(node: Node, inputs: Sequence[Tensor], build: OnnxBuilder) -> Tensor:
    """tf2onnx multiplies by the mask, which lets NaN through from the side that was not chosen."""
    condition, a, b = inputs
    if node.output.dtype != "bool":
        return build.op("Where", condition, a, b)
    return build.op("Or", build.op("And", condition, a), build.op("And", build.op("Not", condition), b))


def _resize(node: Node, inputs: Sequence[Tensor], build: OnnxBuilder) -> Tensor:
    """tf2onnx always passes float scales, which can round to a size that is one too small."""
    data, size = inputs
    if node.inputs[0].dtype != node.output.dtype:
        data = build.op("Cast", data, to=onnx.TensorProto.FLOAT, shape=data.shape)
    planes = _transpose(data, (0, 3, 1, 2), build)
    batch, height, width, channels = node.output.shape or (None,) * 4
    absent, fixed = gs.Variable.empty(), image_sizes(node)
    if fixed and all(float(np.float32(new / old)) * old == new for old, new in fixed):
        extent: list[Any] = [np.array([1, 1, *(new / old for old, new in fixed)], "float32")]
    elif batch and channels and height and width:
        extent = [absent, [batch, channels, height, width]]
    else:
        leading = build.op("Slice", build.op("Shape", planes), [0], [2])
        extent = [absent, build.op("Concat", leading, build.op("Cast", size, to=onnx.TensorProto.INT64), axis=0)]
    corners = (
        "align_corners" if node.attrs["align_corners"] else "half_pixel" if node.attrs["half_pixel_centers"] else ""
    )
    attrs = {"mode": "linear"}
    if node.op == "ResizeNearestNeighbor":
        corners = "" if repeats_pixels(node) else corners
        attrs = {"mode": "nearest", "nearest_mode": "round_prefer_ceil" if corners else "floor"}
    attrs["coordinate_transformation_mode"] = corners or "asymmetric"
    (resized,) = build.node("Resize", [planes, absent, *extent], [(batch, channels, height, width)], attrs)
    return _transpose(resized, (0, 2, 3, 1), build)


def _transposed_convolution(node: Node, inputs: Sequence[Tensor], build: OnnxBuilder) -> Tensor | None:
    """With known image sizes this is one ConvTranspose, whatever the batch."""
    _, kernel, data = inputs
    shape, before = node.output.shape, node.inputs[2].shape
    if not shape or not before or None in (*shape[1:], *before[1:]) or node.attrs["data_format"].startswith("NC"):
        return None
    if node.attrs["padding"] == "EXPLICIT" or shape[-1] != kernel.shape[-2]:
        raise Unsupported("it has explicit padding or groups")
    strides, dilations = (np.array(node.attrs[name][1:-1]) for name in ("strides", "dilations"))
    full = (np.array(before[1:-1]) - 1) * strides + (np.array(kernel.shape[:-2]) - 1) * dilations + 1
    excess = full - np.array(shape[1:-1])
    start = np.maximum(excess, 0) // 2
    spatial = range(1, len(shape) - 1)
    result = build.op(
        "ConvTranspose",
        _transpose(data, (0, len(shape) - 1, *spatial), build),
        _transpose(kernel, (len(shape) - 1, len(shape) - 2, *range(len(spatial))), build),
        shape=(shape[0], shape[-1], *shape[1:-1]),
        strides=strides.tolist(),
        dilations=dilations.tolist(),
        pads=[*start.tolist(), *(np.maximum(excess, 0) - start).tolist()],
        output_padding=np.maximum(-excess, 0).tolist(),
    )
    return _transpose(result, (0, *(axis + 1 for axis in spatial), 1), build)


def _transpose(tensor: Tensor, order: tuple[int, ...], build: OnnxBuilder) -> Tensor:
    return build.op(
        "Transpose", tensor, perm=list(order), shape=tensor.shape and [tensor.shape[axis] for axis in order]
    )


def _refuse(reason: str) -> Mapping:
    def refuse(node: Node, inputs: Sequence[Tensor], build: OnnxBuilder) -> None:
        raise Unsupported(reason)

    return refuse


OWN_MAPPINGS: dict[str, Mapping] = {
    **dict.fromkeys(("Identity", "EnsureShape", "StopGradient"), lambda node, inputs, build: inputs[0]),
    **dict.fromkeys(("ResizeBilinear", "ResizeNearestNeighbor"), _resize),
    **dict.fromkeys(("Conv2DBackpropInput", "Conv3DBackpropInputV2"), _transposed_convolution),
    "SelectV2": _select,
    "StridedSlice": map_strided_slice,
    "ReverseV2": map_reverse,
    **dict.fromkeys(BATCH_NORM, _refuse("the model reads its batch statistics")),
    **dict.fromkeys(CUDNN_RNN, _refuse("only one layer in one direction, with constant weights, can be unpacked")),
    "CropAndResize": _refuse("tf2onnx's form of it gives wrong values"),
}
