"""Map Python-style slices. tf2onnx miscounts axes when a new axis meets an ellipsis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx

from trtprep.export.tensors import OnnxBuilder, Tensor
from trtprep.graph.ir import Node
from trtprep.tfbridge.contents import entries_of

_END = 2**31 - 1  # TensorRT 8 holds indices in 32 bits


def map_strided_slice(node: Node, inputs: Sequence[Tensor], build: OnnxBuilder) -> Tensor | None:
    """x[1:, None, ..., i]  becomes  a Slice, a Squeeze or Gather for each single index, and an Unsqueeze."""
    rank, strides = node.inputs[0].rank, node.inputs[3].known
    if rank is None or strides is None:
        return None

    def has(mask: str, position: int) -> bool:
        return bool(node.attrs[f"{mask}_mask"] >> position & 1)

    def bound(which: int, position: int) -> Any:
        """Return an entry of `begin` (1) or `end` (2): an int, or a tensor with one element."""
        entry = (entries_of(node.inputs[which]) or [None] * len(strides))[position]
        if isinstance(entry, int):
            return max(-_END, min(entry, _END))
        return build.op("Cast", build.op("Gather", inputs[which], [position]), to=onnx.TensorProto.INT64)

    named = sum(not has("new_axis", at) and not has("ellipsis", at) for at in range(len(strides)))
    ranges: dict[int, tuple[Any, Any, int]] = {}
    singles: dict[int, Any] = {}
    added: list[int] = []
    axis = 0
    for position, stride in enumerate(strides.tolist()):
        if has("ellipsis", position):
            axis += rank - named
        elif has("new_axis", position):
            added.append(axis - len(singles) + len(added))
        else:
            if has("shrink_axis", position):
                singles[axis] = index = 0 if has("begin", position) else bound(1, position)
                if isinstance(index, int):
                    ranges[axis] = index, index + 1 or _END, 1
            elif stride != 1 or not (has("begin", position) and has("end", position)):
                first, last = (0, _END) if stride > 0 else (-1, -_END)
                start = first if has("begin", position) else bound(1, position)
                ranges[axis] = start, last if has("end", position) else bound(2, position), stride
            axis += 1

    result = _slice(inputs[0], ranges, build)
    for axis, index in singles.items():
        if not isinstance(index, int):
            result = build.op("Gather", result, index, axis=axis)
    if singles:
        result = build.op("Squeeze", result, list(singles))
    for axis in added:
        result = build.op("Unsqueeze", result, [axis])
    return result


def map_slice(node: Node, inputs: Sequence[Tensor], build: OnnxBuilder) -> Tensor:
    begin, size = (value.known for value in node.inputs[1:])
    if begin is not None and size is not None:
        bounds = enumerate(zip(begin.tolist(), size.tolist()))
        ranges = {axis: (at, _END if n < 0 else at + n, 1) for axis, (at, n) in bounds if (at, n) != (0, -1)}
        return _slice(inputs[0], ranges, build)
    starts, sizes = (build.op("Cast", tensor, to=onnx.TensorProto.INT64) for tensor in inputs[1:])
    ends = build.op("Add", starts, sizes)
    if size is None or (size < 0).any():
        ends = build.op("Where", build.op("Less", sizes, [0]), build.op("Shape", inputs[0]), ends)
    return build.op("Slice", inputs[0], starts, ends, *([list(range(rank))] if (rank := node.inputs[0].rank) else []))


def map_reverse(node: Node, inputs: Sequence[Tensor], build: OnnxBuilder) -> Tensor | None:
    axes = node.inputs[1].known
    return None if axes is None else _slice(inputs[0], dict.fromkeys(axes.tolist(), (-1, -_END, -1)), build)


def _slice(data: Tensor, ranges: dict[int, tuple[Any, Any, int]], build: OnnxBuilder) -> Tensor:
    def vector(entries: Sequence[Any]) -> Any:
        if all(isinstance(entry, int) for entry in entries):
            return list(entries)
        return build.op("Concat", *([entry] if isinstance(entry, int) else entry for entry in entries), axis=0)

    if not ranges:
        return data
    starts, ends, steps = map(vector, zip(*ranges.values()))
    return build.op("Slice", data, starts, ends, list(ranges), steps)
