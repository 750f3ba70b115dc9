"""How each ONNX op (opset 13 to 17) works on a tensor whose Transpose is pending."""

from __future__ import annotations

import math
from collections.abc import Collection

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from trtprep.export.layout import Layout, LayoutRule, Order, is_reshape_target, reshape_target, stored_shape
from trtprep.export.tensors import Constant, Sizes, Tensor, values_of
from trtprep.graph.kinds import ops

_ELEMENTWISE = ops(
    """Abs Acos Acosh Asin Asinh Atan Atanh Cast Ceil Clip Cos Cosh Elu Erf Exp Floor HardSigmoid HardSwish IsInf IsNaN
    LeakyRelu Log Neg Not Reciprocal Relu Round Selu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Tan Tanh
    Add And Div Equal Greater GreaterOrEqual Less LessOrEqual Max Min Mod Mul Or Pow Sub Sum Where Xor
    Gelu QuantizeLinear DequantizeLinear"""
)
_REDUCTIONS = ops("ReduceMean ReduceMax ReduceMin ReduceProd ReduceSum ReduceL2 ArgMax ArgMin")
# TensorRT takes these types only as inputs and outputs, so no Transpose may follow a Cast to one.
_ONLY_AT_EDGES = (onnx.TensorProto.UINT8, onnx.TensorProto.INT8, onnx.TensorProto.DOUBLE)
_OPEN_SIZE = 2**61 - 1  # a prime, standing in for an open size so that it only matches itself


def _first_input(node: gs.Node, layout: Layout) -> tuple[Tensor, Order]:
    """Return the first input as it is stored, and its order, which is () if none is pending."""
    stored, _ = layout.stored(node.inputs[0])
    return stored, layout.order_of(node.inputs[0])


def _longest_order(node: gs.Node, layout: Layout) -> Order:
    return max((layout.order_of(tensor) for tensor in node.inputs), key=len)


def _rank(tensor: Tensor, layout: Layout) -> int | None:
    if order := layout.order_of(tensor):
        return len(order)
    return None if tensor.shape is None else len(tensor.shape)


def _without(order: Order, dropped: Collection[int]) -> Order:
    """Return the order that is left when some of the stored tensor's axes are gone."""
    kept = [axis for axis in order if axis not in dropped]
    return tuple(sorted(kept).index(axis) for axis in kept)


def _elementwise(node: gs.Node, layout: Layout) -> bool:
    """Store all operands in the order that is pending on the one of highest rank."""
    if node.op == "Cast" and node.attrs["to"] in _ONLY_AT_EDGES:
        return False
    order = _longest_order(node, layout)
    ranks = [_rank(tensor, layout) for tensor in node.inputs if not tensor.is_empty()]
    if any(rank is None or rank > len(order) for rank in ranks):
        return False
    return layout.emit(node, [_broadcastable(tensor, order, layout) for tensor in node.inputs], order)


def _broadcastable(tensor: Tensor, order: Order, layout: Layout) -> Tensor:
    """Return an operand in the form that broadcasts against tensors that have `order` pending."""
    is_one_number = all(size == 1 for size in tensor.shape or ())
    if is_one_number and not layout.order_of(tensor):
        return layout.plain(tensor)
    missing = len(order) - (_rank(tensor, layout) or 0)
    if missing:
        shape = [1] * missing + list(tensor.shape) if tensor.shape else tensor.shape
        tensor = layout.build.op("Unsqueeze", layout.plain(tensor), list(range(missing)), shape=shape)
    return layout.stored_as(tensor, order)


def _concat(node: gs.Node, layout: Layout) -> bool:
    order = _longest_order(node, layout)
    inputs = [layout.stored_as(tensor, order) for tensor in node.inputs]
    return layout.emit(node, inputs, order, axis=order[node.attrs["axis"]])


def _along_axis(node: gs.Node, layout: Layout) -> bool:
    """Renumber the `axis` attribute of an op that keeps the rank of its first input."""
    stored, order = _first_input(node, layout)
    changes_rank = node.op == "Gather" and len(node.inputs[1].shape or ()) != 1
    if not order or changes_rank:
        return False
    default_axis = -1 if "Softmax" in node.op else 0
    axis = node.attrs.get("axis", default_axis)
    return layout.emit(node, [stored, *map(layout.plain, node.inputs[1:])], order, axis=order[axis])


def _reduction(node: gs.Node, layout: Layout) -> bool:
    """Renumber the axes of a reduction or a Squeeze, which are its second input, or else an attribute."""
    stored, order = _first_input(node, layout)
    has_axes_input = len(node.inputs) > 1
    has_one_axis = node.op in ("ArgMax", "ArgMin")
    axes: Collection[int] | None
    if has_axes_input:
        axes = values_of(node.inputs[1])
    elif has_one_axis:
        axes = [node.attrs.get("axis", 0)]
    else:
        axes = node.attrs.get("axes")
    if not order or axes is None or len(axes) == 0:
        return False
    stored_axes = [order[axis] for axis in axes]
    keeps_rank = node.op != "Squeeze" and node.attrs.get("keepdims", 1)
    new_order = order if keeps_rank else _without(order, stored_axes)
    if has_axes_input:
        return layout.emit(node, [stored, stored_axes], new_order)
    if has_one_axis:
        return layout.emit(node, [stored], new_order, axis=stored_axes[0])
    return layout.emit(node, [stored], new_order, axes=stored_axes)


def _unsqueeze(node: gs.Node, layout: Layout) -> bool:
    """Store the new axis beside its neighbour in the image, so that a Tile and a Reshape can merge them."""
    stored, order = _first_input(node, layout)
    axes = values_of(node.inputs[1])
    if not order or axes is None or len(axes) != 1:
        return False
    axis = int(axes[0]) % (len(order) + 1)
    if axis == 0:
        stored_axis = 0
    elif axis == 1:  # the axis before it is the batch, so it goes before the one that follows
        stored_axis = order[1]
    else:
        stored_axis = order[axis - 1] + 1
    new_order = [each + 1 if each >= stored_axis else each for each in order]
    new_order.insert(axis, stored_axis)
    return layout.emit(node, [stored, [stored_axis]], new_order)


def _slice(node: gs.Node, layout: Layout) -> bool:
    stored, order = _first_input(node, layout)
    starts, ends, *optional = map(layout.plain, node.inputs[1:])  # the optional inputs are the axes and the steps
    has_axes = bool(optional) and not optional[0].is_empty()
    axes = values_of(optional[0]) if has_axes else _default_slice_axes(starts)
    if not order or axes is None:
        return False
    stored_axes = np.array([order[axis] for axis in axes], axes.dtype)
    return layout.emit(node, [stored, starts, ends, stored_axes, *optional[1:]], order)


def _default_slice_axes(starts: Tensor) -> np.ndarray | None:
    """Return 0, 1, ... with the length and dtype of `starts`, or None if one of those is unknown."""
    if not starts.shape or starts.shape[0] is None or starts.dtype is None:
        return None
    return np.arange(starts.shape[0], dtype=starts.dtype)


def _entry_per_axis(node: gs.Node, layout: Layout) -> bool:
    """Reorder the second input, which has an entry for each axis: once for a Tile, and twice over for a Pad."""
    stored, order = _first_input(node, layout)
    entries = values_of(node.inputs[1])
    if not order or entries is None:
        return False
    reordered = np.concatenate([stored_shape(row, order) for row in entries.reshape(-1, len(order))])
    return layout.emit(node, [stored, reordered, *map(layout.plain, node.inputs[2:])], order)


def _shape(node: gs.Node, layout: Layout) -> bool:
    """Take the shape of the stored tensor, and reorder its entries instead of the data."""
    stored, order = _first_input(node, layout)
    sizes = layout.build.op("Gather", layout.build.op("Shape", stored), list(order), shape=[len(order)])
    layout.defer(node.outputs[0], sizes, [0])
    return True


def _reshape(node: gs.Node, layout: Layout) -> bool:
    """Reshape the stored tensor, if an order can describe the result or the weights that read it can be reordered."""
    stored, order = _first_input(node, layout)
    before, after = node.inputs[0].shape, node.outputs[0].shape
    if not order or not before or not after or not is_reshape_target(before) or not is_reshape_target(after):
        return False
    new_order = _order_after_reshape(before, after, order)
    if new_order is None:
        if not _only_flattens_for_dense_layers(node, order, layout):
            return False
        _reorder_dense_weights(node, order, layout)
        layout.shuffled.add(node.outputs[0].name)
        new_order = (0, 1)
    return layout.emit(node, [stored, reshape_target(stored_shape(after, new_order))], new_order)


def _order_after_reshape(before: Sizes, after: Sizes, order: Order) -> Order | None:
    """Return the order that is pending once the stored tensor is reshaped, or None if it needs a Transpose first.

    A Reshape merges and splits runs of neighbouring axes. Each run must be stored as a run, in the same order.
    With NHWC stored as NCHW, merging H and W passes, and leaves (0, 2, 1) pending. Merging W and C does not.
    """
    unread = [axis for axis, size in enumerate(before) if size != 1]
    stored_axes = sorted(unread, key=lambda axis: order[axis])
    run = [-1]  # the stored positions of the old axes in the current run; leading axes of size 1 sort first
    old_elements = new_elements = 1  # in the axes so far; a run ends where the two are equal
    sort_keys = []
    for axis, size in enumerate(after):
        if size != 1 and old_elements == new_elements:
            run = []
        new_elements *= size or _OPEN_SIZE
        while old_elements < new_elements and unread:
            old_axis = unread.pop(0)
            old_elements *= before[old_axis] or _OPEN_SIZE
            run.append(stored_axes.index(old_axis))
        if not run or run != list(range(run[0], run[0] + len(run))):
            return None
        sort_keys.append((run[0], axis))
    if unread or old_elements != new_elements:  # the two open sizes are not the same size
        return None
    return tuple(sorted(sort_keys).index(key) for key in sort_keys)


def _only_flattens_for_dense_layers(node: gs.Node, order: Order, layout: Layout) -> bool:
    """Does the Reshape flatten all but the batch, and is its result only multiplied by constant matrices?"""
    batch, *sizes = node.inputs[0].shape
    flat = node.outputs[0]
    if order[0] != 0 or None in sizes or flat.shape != [batch, math.prod(sizes)] or flat.name in layout.results:
        return False
    return all(
        user.op == "MatMul" and isinstance(user.inputs[1], Constant) and len(user.inputs[1].shape) == 2
        for user in flat.outputs
    )


def _reorder_dense_weights(flatten: gs.Node, order: Order, layout: Layout) -> None:
    """Put the rows of each matrix in the stored order, so that Flatten -> MatMul needs no Transpose."""
    sizes = flatten.inputs[0].shape[1:]
    row_axes = [order.index(axis) - 1 for axis in range(1, len(order))]
    column_axis = len(row_axes)
    for user in list(flatten.outputs[0].outputs):
        matrix = user.inputs[1]
        reordered = matrix.weights.reshape((*sizes, matrix.shape[1])).transpose((*row_axes, column_axis))
        user.inputs[1] = layout.build.constant(reordered.reshape(tuple(matrix.shape)), f"{matrix.name}/reordered")


LAYOUT_RULES: dict[str, LayoutRule] = {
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
