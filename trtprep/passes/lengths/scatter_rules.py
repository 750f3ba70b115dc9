"""Rules for the ops that write a varying number of entries into a dense tensor."""

from __future__ import annotations

from trtprep.graph.ir import Node, Value
from trtprep.graph.kinds import ops
from trtprep.passes.lengths.arithmetic import Length
from trtprep.passes.lengths.padded import Operand, Padded, PaddingBuilder, Rule, shape_of, tensor_of, whole
from trtprep.passes.lengths.row_rules import alike, with_one_length
from trtprep.passes.loops.analysis import Declined

_UNSORTED = ops("UnsortedSegmentSum UnsortedSegmentProd UnsortedSegmentMax UnsortedSegmentMin")


def _rows(operands: list[Operand], build: PaddingBuilder) -> list[Padded]:
    """Give operands that have a row for each entry one length and one room."""
    first, values = alike(with_one_length([build.padded(each, 0) for each in operands], build), build)
    return [first._replace(value=value) for value in values]


def _shape_with_room(sizes: list[Length], build: PaddingBuilder) -> tuple[Value, int | None]:
    """Return a result's shape with its padding, and the axis that varies if one does."""
    axis = next((at for at, size in enumerate(sizes) if size.varies), None)
    return build.vector(sizes, axis, 0 if axis is None else build.room_for(sizes[axis])), axis


def _sparse_to_dense(node: Node, operands: list[Operand], build: PaddingBuilder) -> list[Operand]:
    """Scatter the real entries into a flat table. One of the result's sizes may vary."""
    sizes = build.lengths(node.inputs[1])
    shape, axis = _shape_with_room(sizes, build)
    if tensor_of(operands[2]).rank == 0:
        indices = build.padded(operands[0], 0)
        values = build.op("Fill", build.sizes(indices.value, 0, 1), operands[2])
    else:
        indices, (values, *_) = _rows([operands[0], operands[2]], build)
    rows = build.op("Reshape", build.cast(indices.value, "int32"), [-1, len(sizes)])
    each_size = build.node("Unpack", [shape], {"num": len(sizes)}).outputs
    strides = build.op("Pack", *(build.product(each_size[at + 1 :]) for at in range(len(sizes))))
    targets = build.op("Sum", build.op("Mul", rows, strides), 1)
    table = build.op("Fill", build.op("Pack", build.product(each_size)), whole(operands[3]))
    is_real = build.is_real(Padded(targets, indices.length))
    dense = build.op("Reshape", build.scattered(values, targets, is_real, table), shape)
    return [dense if axis is None else Padded(dense, sizes[axis], axis)]


def _segments(node: Node, operands: list[Operand], build: PaddingBuilder) -> list[Operand]:
    """The padding gets the id -1, which belongs to no segment."""
    if tensor_of(operands[1]).rank != 1:
        raise Declined("its ids are not a vector")
    data, ids = _rows(operands[:2], build)
    (count,) = build.lengths(node.inputs[2])
    room = build.room_for(count) if count.varies else build.scalar(count)
    (result,) = build.like(node, [data.value, build.filled(ids, -1), room])
    return [Padded(result, count) if count.varies else result]


def _add_by_scatter(node: Node, operands: list[Operand], build: PaddingBuilder) -> list[Operand]:
    """The padding adds 0 to the first element."""
    first = 0 if node.op == "ScatterNd" else 1
    if len(shape_of(tensor_of(operands[first]))) != 2:
        raise Declined("its indices are not a matrix")
    rows: list[Value] = [build.filled(each, 0) for each in _rows(operands[first : first + 2], build)]
    if node.op != "ScatterNd":
        return list(build.like(node, [whole(operands[0]), *rows]))
    sizes = build.lengths(node.inputs[2])
    shape, axis = _shape_with_room(sizes, build)
    (dense,) = build.like(node, [*rows, build.cast(shape, rows[0].dtype)])
    return [dense if axis is None else Padded(dense, sizes[axis], axis)]


SCATTER_RULES: dict[str, Rule] = {
    "SparseToDense": _sparse_to_dense,
    **dict.fromkeys(_UNSORTED, _segments),
    **dict.fromkeys(ops("ScatterNd TensorScatterAdd TensorScatterSub"), _add_by_scatter),
}
