"""The ops on a sparse tensor, which is the indices of its entries, their values, and its dense shape."""

from __future__ import annotations

from collections.abc import Callable

import tensorflow as tf

from trtprep.graph.ir import Node, Value
from trtprep.graph.order import reachable
from trtprep.passes.lowerings.tracing import Tensor, constant, fixed, lowest, product, sizes
from trtprep.passes.refusals import Unsupported

# Where a sparse tensor's indices and values are among the inputs of the ops that take its entries in any order.
_TAKES_ANY_ORDER = {"ScatterNd": (0, 1), "SparseToDense": (0, 2), "TensorScatterAdd": (1, 2), "SparseSlice": (0, 1)}


def _dimensions(shape: Tensor) -> list[Tensor]:
    return list(tf.unstack(shape, fixed(sizes(shape)[0], "the number of its axes")))


def _reduce(node: Node, indices: Tensor, values: Tensor, shape: Tensor, axes: Tensor) -> Tensor:
    """The maximum is that of the entries alone, and 0 where there are none."""
    how = {"axis": constant(node, 3, "axes").ravel().tolist(), "keepdims": node.attrs["keep_dims"]}
    if node.op == "SparseReduceSum":
        return tf.reduce_sum(tf.scatter_nd(indices, values, shape), **how)
    dense, marks = (
        tf.raw_ops.SparseToDense(sparse_indices=indices, output_shape=shape, sparse_values=held, default_value=default)
        for held, default in ((values, lowest(values.dtype)), (1, 0))
    )
    return tf.where(tf.reduce_max(marks, **how) > 0, tf.reduce_max(dense, **how), tf.zeros((), values.dtype))


def _add_to_dense(node: Node, indices: Tensor, values: Tensor, shape: Tensor, dense: Tensor) -> Tensor:
    return dense + tf.scatter_nd(indices, values, shape)


def _with_dense(node: Node, indices: Tensor, values: Tensor, shape: Tensor, dense: Tensor) -> Tensor:
    combine = {"SparseDenseCwiseMul": tf.multiply, "SparseDenseCwiseAdd": tf.add, "SparseDenseCwiseDiv": _divide}
    return combine[node.op](values, tf.gather_nd(tf.broadcast_to(dense, shape), indices))


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return tf.raw_ops.Div(x=a, y=b)


def _bincount(node: Node, indices: Tensor, ids: Tensor, shape: Tensor, size: Tensor, weights: Tensor) -> Tensor:
    if len(_dimensions(shape)) == 1:
        return count_by_row(node, tf.zeros_like(ids), 1, ids, size, weights)[0]
    return count_by_row(node, indices[:, 0], shape[0], ids, size, weights)


def count_by_row(node: Node, rows: Tensor, height: Tensor, ids: Tensor, size: Tensor, weights: Tensor) -> Tensor:
    """Return a bincount for each row, as the sum of its ids' one-hot vectors."""
    marks = tf.one_hot(ids, tf.cast(size, "int32"), dtype=weights.dtype)
    if not node.attrs["binary_output"] and weights.shape.num_elements() != 0:
        marks = tf.where(marks > 0, weights[:, None], marks)
    totals = tf.math.unsorted_segment_sum(marks, rows, height)
    return tf.minimum(totals, 1) if node.attrs["binary_output"] else totals


def _slice(node: Node, indices: Tensor, values: Tensor, shape: Tensor, start: Tensor, size: Tensor) -> list[Tensor]:
    is_inside = tf.reduce_all((indices >= start) & (indices < start + size), 1)
    kept = tf.where(is_inside)[:, 0]
    return [tf.gather(indices, kept) - start, tf.gather(values, kept), tf.maximum(tf.minimum(size, shape - start), 0)]


def _reorder(node: Node, indices: Tensor, values: Tensor, shape: Tensor) -> list[Tensor]:
    """Sorting is left out, where nothing can tell."""
    if not all(map(_takes_any_order, reachable([node], _slices_of))):
        raise Unsupported(
            "it sorts a sparse tensor's entries, and more than a conversion to a dense tensor reads them",
            "Transpose or reorder the dense tensor instead.",
        )
    return [indices, values]


def _slices_of(node: Node) -> list[Node]:
    return [user for user in node.outputs[0].users if user.op == "SparseSlice"]


def _takes_any_order(node: Node) -> bool:
    """Do all readers of the node's indices and values take both, and place each value by its index?"""
    entries: list[Value] = node.outputs[:2]
    return all(
        [user.inputs[position] for position in _TAKES_ANY_ORDER.get(user.op, ())] == entries
        for value in entries
        for user in value.users
    )


def _reshape(node: Node, indices: Tensor, shape: Tensor, new_shape: Tensor) -> list[Tensor]:
    old, stated = _dimensions(shape), _dimensions(new_shape)
    rest = product(old) // tf.maximum(tf.abs(product(stated)), 1)

    def resolved(size: Tensor) -> Tensor:
        known = tf.get_static_value(size)
        return size if known is not None and known >= 0 else tf.where(size < 0, rest, size)

    def strides(dimensions: list[Tensor]) -> Tensor:
        return tf.stack([tf.cast(product(dimensions[axis + 1 :]), "int64") for axis in range(len(dimensions))])

    new = [resolved(new_shape[axis]) for axis in range(len(stated))]
    flat = tf.reduce_sum(indices * strides(old), 1, keepdims=True)
    return [flat // strides(new) % tf.stack(new), tf.stack(new)]


def _matmul(node: Node, indices: Tensor, values: Tensor, shape: Tensor, dense: Tensor) -> Tensor:
    row_axis, column_axis = (1, 0) if node.attrs["adjoint_a"] else (0, 1)
    rows = tf.gather(tf.transpose(dense) if node.attrs["adjoint_b"] else dense, indices[:, column_axis])
    return tf.math.unsorted_segment_sum(rows * values[:, None], indices[:, row_axis], shape[row_axis])


_Formulas = dict[str, Callable[..., Tensor | list[Tensor]]]
# These are written out first, so that a mask may serve for what they become.
READERS: _Formulas = {
    **dict.fromkeys(("SparseReduceSum", "SparseReduceMax"), _reduce),
    **dict.fromkeys(("SparseDenseCwiseMul", "SparseDenseCwiseAdd", "SparseDenseCwiseDiv"), _with_dense),
    "SparseTensorDenseAdd": _add_to_dense,
    "SparseBincount": _bincount,
    "SparseReorder": _reorder,
}
# These are written out only if no mask serves.
MOVERS: _Formulas = {"SparseReshape": _reshape, "SparseSlice": _slice, "SparseTensorDenseMatMul": _matmul}
