"""How each ONNX op (opset 13 to 17) works on a tensor whose Transpose is pending."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import onnx

from trtprep.export.layout import Layout, Order, is_reshape_target, stored_shape
from trtprep.export.tensors import Constant, values_of
from trtprep.graph.kinds import ops

_ELEMENTWISE = ops(
    """Abs Acos Acosh Asin Asinh Atan Atanh Cast Ceil Clip Cos Cosh Elu Erf Exp Floor HardSigmoid HardSwish IsInf IsNaN
    LeakyRelu Log Neg Not Reciprocal Relu Round Selu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Tan Tanh
    Add And Div Equal Greater GreaterOrEqual Less LessOrEqual Max Min Mod Mul Or Pow Sub Sum Where Xor
    Gelu QuantizeLinear DequantizeLinear"""
)
_REDUCTIONS = ops("ReduceMean ReduceMax ReduceMin ReduceProd ReduceSum ReduceL2 ArgMax ArgMin")
_ONLY_AT_EDGES = (onnx.TensorProto.UINT8, onnx.TensorProto.INT8, onnx.TensorProto.DOUBLE)
_OPEN_SIZE = 2**61 - 1  # a prime, standing in for an open size so that it only matches itself


def _first(node: Any, layout: Layout) -> tuple[Any, Order]:
    """Return the first input as it is stored, and its order, which is () if none is pending."""
    order = layout.order_of(node.inputs[0])
    return layout.stored_as(node.inputs[0], order) if order else None, order


def _without(order: Order, dropped: Collection[int]) -> list[int]:
    """Return the order that is left when some of the stored tensor's axes are gone."""
    kept = [axis for axis in order if axis not in dropped]
    return [sorted(kept).index(axis) for axis in kept]


def _elementwise(node: Any, layout: Layout) -> bool:
    if node.op == "Cast" and node.attrs["to"] in _ONLY_AT_EDGES:
        return False
    order = max(map(layout.order_of, node.inputs), key=len)
    ranks = [len(layout.order_of(t)) or (None if t.shape is None else len(t.shape)) for t in node.inputs if t.name]
    if any(rank is None or rank > len(order) for rank in ranks):
        return False
    inputs = []
    for tensor in node.inputs:
        rank = len(layout.order_of(tensor) or tensor.shape or ())
        if not layout.order_of(tensor) and set(tensor.shape or ()) <= {1}:
            inputs.append(layout.plain(tensor))
            continue
        if missing := len(order) - rank:
            shape = tensor.shape and [*[1] * missing, *tensor.shape]
            tensor = layout.build.op("Unsqueeze", layout.plain(tensor), list(range(missing)), shape=shape)
        inputs.append(layout.stored_as(tensor, order))
    return layout.emit(node, inputs, order)


def _concat(node: Any, layout: Layout) -> bool:
    order = max(map(layout.order_of, node.inputs), key=len)
    return layout.emit(node, [layout.stored_as(t, order) for t in node.inputs], order, axis=order[node.attrs["axis"]])


def _along_axis(node: Any, layout: Layout) -> bool:
    stored, order = _first(node, layout)
    if not order or (node.op == "Gather" and len(node.inputs[1].shape or ()) != 1):
        return False
    axis = node.attrs.get("axis", -1 if "Softmax" in node.op else 0)
    return layout.emit(node, [stored, *map(layout.plain, node.inputs[1:])], order, axis=order[axis])


def _reduction(node: Any, layout: Layout) -> bool:
    stored, order = _first(node, layout)
    is_arg = node.op.startswith("Arg")
    axes = (
        values_of(node.inputs[1])
        if len(node.inputs) > 1
        else [node.attrs.get("axis", 0)]
        if is_arg
        else node.attrs.get("axes")
    )
    if not order or axes is None or not len(axes):
        return False
    moved = [order[axis] for axis in axes]
    left = order if node.attrs.get("keepdims", 1) and node.op != "Squeeze" else _without(order, moved)
    if len(node.inputs) > 1:
        return layout.emit(node, [stored, moved], left)
    return layout.emit(node, [stored], left, **({"axis": moved[0]} if is_arg else {"axes": moved}))


def _unsqueeze(node: Any, layout: Layout) -> bool:
    """A new axis is stored beside its neighbour in the image, so that a Tile and a Reshape can merge them."""
    stored, order = _first(node, layout)
    axes = values_of(node.inputs[1])
    if not order or axes is None or len(axes) != 1:
        return False
    axis = int(axes[0]) % (len(order) + 1)
    place = order[axis - 1] + 1 if axis > 1 else order[1] if axis else 0
    shifted = [each + (each >= place) for each in order]
    return layout.emit(node, [stored, [place]], [*shifted[:axis], place, *shifted[axis:]])


def _slice(node: Any, layout: Layout) -> bool:
    stored, order = _first(node, layout)
    starts, ends, *rest = map(layout.plain, node.inputs[1:])
    count = starts.shape[0] if starts.shape else None
    axes = values_of(rest[0]) if rest and rest[0].name else None if count is None else np.arange(count)
    if not order or axes is None or (starts.dtype is None and not (rest and rest[0].name)):
        return False
    dtype = axes.dtype if rest and rest[0].name else starts.dtype
    return layout.emit(node, [stored, starts, ends, np.array([order[axis] for axis in axes], dtype), *rest[1:]], order)


def _entry_per_axis(node: Any, layout: Layout) -> bool:
    stored, order = _first(node, layout)
    if not order or (entries := values_of(node.inputs[1])) is None:
        return False
    moved = np.concatenate([stored_shape(row, order) for row in entries.reshape(-1, len(order))])
    return layout.emit(node, [stored, moved, *map(layout.plain, node.inputs[2:])], order)


def _shape(node: Any, layout: Layout) -> bool:
    stored, order = _first(node, layout)
    sizes = layout.build.op("Gather", layout.build.op("Shape", stored), list(order), shape=[len(order)])
    layout.defer(node.outputs[0], sizes, [0])
    return True


def _reshape(node: Any, layout: Layout) -> bool:
    stored, order = _first(node, layout)
    before, after = node.inputs[0].shape, node.outputs[0].shape
    if not order or not before or not after or not is_reshape_target(before) or not is_reshape_target(after):
        return False
    if (new_order := _order_after_reshape(before, after, order)) is None:
        if not _reorder_dense_weights(node, before, order, layout):
            return False
        new_order = (0, 1)
    return layout.emit(node, [stored, [size or -1 for size in stored_shape(after, new_order)]], new_order)


def _order_after_reshape(before: Sequence[int | None], after: Sequence[int | None], order: Order) -> Order | None:
    """The stored tensor can be reshaped if each run of axes that is merged or split is stored as a run."""
    old = [axis for axis, size in enumerate(before) if size != 1]
    place = {axis: position for position, axis in enumerate(sorted(old, key=order.__getitem__))}
    keys, run, balance = [], [-1], [1, 1]
    for axis, size in enumerate(after):
        if size != 1 and balance[0] == balance[1]:
            run = []
        balance[1] *= size or _OPEN_SIZE
        while balance[0] < balance[1] and old:
            balance[0] *= before[old[0]] or _OPEN_SIZE
            run.append(place[old.pop(0)])
        if not run or run != list(range(run[0], run[0] + len(run))):
            return None
        keys.append((run[0], axis))
    # With axes left over, the two open sizes are not the same size.
    return tuple(sorted(keys).index(key) for key in keys) if balance[0] == balance[1] and not old else None


def _reorder_dense_weights(node: Any, before: Sequence[Any], order: Order, layout: Layout) -> bool:
    """Flatten -> MatMul needs no Transpose if the matrix's rows are put in the stored order."""
    flat = node.outputs[0]
    if (
        order[0] != 0
        or None in before[1:]
        or flat.shape != [before[0], math.prod(before[1:])]
        or flat.name in layout.results
    ):
        return False
    users = list(flat.outputs)
    if not all(u.op == "MatMul" and isinstance(u.inputs[1], Constant) and len(u.inputs[1].shape) == 2 for u in users):
        return False
    rows = tuple(order.index(axis) - 1 for axis in range(1, len(order)))
    for user in users:
        matrix = user.inputs[1]
        reordered = matrix.weights.reshape((*before[1:], matrix.shape[1])).transpose((*rows, len(rows)))
        user.inputs[1] = layout.build.constant(reordered.reshape(tuple(matrix.shape)), f"{matrix.name}/reordered")
    return True


LAYOUT_RULES: dict[str, Callable[[Any, Layout], bool]] = {
    **dict.fromkeys(_ELEMENTWISE, _elementwise),
    **dict.fromkeys(ops("Split Softmax LogSoftmax Gather"), _along_axis),
    **dict.fromkeys(_REDUCTIONS | {"Squeeze"}, _reduction),
    **dict.fromkeys(ops("Pad Tile"), _entry_per_axis),
    "Concat": _concat,
    "Unsqueeze": _unsqueeze,
    "Slice": _slice,
    "Shape": _shape,
    "Reshape": _reshape,
}
