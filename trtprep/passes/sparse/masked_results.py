"""Compute the dense result of an op on sparse entries from their slots and mask, at a cost linear in the slots."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from trtprep.graph.ir import Graph, Node, Value
from trtprep.passes.lengths.arithmetic import Arithmetic, Length
from trtprep.passes.lengths.dependence import Dependence
from trtprep.passes.lengths.padded import PaddingBuilder, shape_of
from trtprep.passes.loops.analysis import Declined
from trtprep.passes.lowerings.segments import SORTED_SEGMENTS
from trtprep.passes.sparse.mask_rules import follow, gathered
from trtprep.passes.sparse.masks import Masks, Slots

_UNSORTED = {f"UnsortedSegment{kind}": kind for kind in ("Sum", "Prod", "Max", "Min")}
_FILLING = ("SparseFillEmptyRows", "RaggedFillEmptyRows")
_SUMS = ("Sum", "Mean", "SqrtN")
_NEUTRAL = {"Prod": 1, "Max": -math.inf, "Min": math.inf}  # and 0 for the others


def by_mask(node: Node, graph: Graph, dependence: Dependence) -> list[Value] | None:
    """Add what replaces the node's outputs to `graph`, if the entries that it reads were picked by a mask."""
    if node.op not in _RESULTS or (node.op == "GatherV2" and node.inputs[1].op != "Unique"):
        return None
    count_before = len(graph.members)
    masks = Masks(PaddingBuilder(graph, Arithmetic(dependence.by_data, dependence.shaped_by_data)), dependence)
    follow(node.outputs if node.op in _FILLING else node.inputs, masks)
    masks.build.name = node.name
    try:
        return _RESULTS[node.op](node, masks)
    except Declined:
        for added in graph.nodes[count_before:]:
            added.remove()
        return None


def _segments(node: Node, masks: Masks) -> list[Value]:
    """If the segments are the rows of the mask, reduce along each row."""
    inputs, build = list(node.inputs), masks.build
    count = inputs.pop() if node.op in _UNSORTED or node.op.endswith("WithNumSegments") else None
    data, ids = inputs[0], inputs[-1]
    slots, _, coordinates = masks.only(ids)
    if not coordinates or list(coordinates.axes) != [0] or ids.rank != 1:
        raise Declined("its segments are not the rows of a mask")
    if node.op.startswith("Sparse"):
        masks.forms[node.output] = [gathered(data, inputs[1], masks)]
        data = node.output
    values = masks.in_slots(data, slots)

    kind = (_UNSORTED | SORTED_SEGMENTS)[node.op]
    height = coordinates.sizes[0]
    if slots.is_in_order:
        rows = masks.as_rows(masks.masked(slots, values, _neutral(kind, values.dtype)), coordinates.sizes)
        members = build.op("Sum", build.cast(masks.as_rows(slots.mask, coordinates.sizes), "int32"), 1)
        result = build.op("Sum" if kind in _SUMS else kind, rows, 1)
    elif kind in _SUMS:
        numbers = masks.masked(slots, masks.only(ids).values, -1)
        result, members = (
            build.op("UnsortedSegmentSum", each, numbers, build.scalar(height))
            for each in (values, build.cast(slots.mask, "int32"))
        )
    else:
        raise Declined("its entries are not in order")
    for_each_row = build.op("Reshape", members, [-1] + [1] * (len(shape_of(result)) - 1))
    if kind in ("Mean", "SqrtN"):
        divisor = build.cast(build.op("Maximum", for_each_row, 1), result.dtype)
        result = build.op("Div", result, divisor if kind == "Mean" else build.op("Sqrt", divisor))

    # TensorFlow's unsorted Max and Min start from a finite value, and the sorted ones give 0 for no entries.
    empty = build.constant(
        _finite_neutral(kind, result.dtype) if node.op in _UNSORTED else kind == "Prod", result.dtype
    )
    if kind in ("Max", "Min"):
        if node.op in _UNSORTED:
            result = build.op(f"{kind}imum", result, empty)
        else:
            result = build.op("SelectV2", build.op("Greater", for_each_row, 0), result, empty)
    if count:
        return [_with_rows(result, height, build.lengths(count)[0], empty, build)]
    return [result if _fills_rows(slots, height) else _to_last_entry(result, members, build)]


def _neutral(kind: str, dtype: str) -> float:
    return _NEUTRAL.get(kind, 0) if "float" in dtype else _finite_neutral(kind, dtype)


def _finite_neutral(kind: str, dtype: str) -> float:
    if kind not in ("Max", "Min"):
        return _NEUTRAL.get(kind, 0)
    holds = np.finfo(dtype) if "float" in dtype else np.iinfo(dtype)
    return holds.min if kind == "Max" else holds.max  # type: ignore[return-value]


def _fills_rows(slots: Slots, height: Length) -> bool:
    return slots.filled_rows is not None and slots.filled_rows.equals(height)


def _with_rows(result: Value, height: Length, wanted: Length, empty: Value, build: PaddingBuilder) -> Value:
    """Return as many rows as the op asks for, which is mostly their number although that can't be shown."""
    if height.equals(wanted):
        return result
    one_more = [[0, 1]] + [[0, 0]] * (len(shape_of(result)) - 1)
    return build.take(build.op("PadV2", result, one_more, empty), build.op("Range", 0, build.scalar(wanted), 1), 0)


def _to_last_entry(result: Value, members: Value, build: PaddingBuilder) -> Value:
    """A sorted segment op leaves out the empty rows at the end."""
    numbers = build.op("AddV2", build.places(members, 0), 1)
    last = build.op("Max", build.op("Mul", numbers, build.op("Minimum", members, 1)), 0)
    return build.op("StridedSlice", result, [0], build.op("Pack", build.op("Maximum", last, 0)), [1])


def _dense(indices: Value, values: Value, shape: Value, default: Value | float, masks: Masks) -> Value:
    """The slots are the dense tensor's elements."""
    build = masks.build
    slots, sizes = masks.layout(indices, shape)
    if values.rank == 0:
        values = build.op("Fill", build.op("Shape", slots.mask), values)
    else:
        values = masks.in_slots(values, slots)
    return build.op("Reshape", masks.masked(slots, values, default), build.vector(sizes))


def _sparse_to_dense(node: Node, masks: Masks) -> list[Value]:
    indices, shape, values, default = node.inputs
    return [_dense(indices, values, shape, default, masks)]


def _scatter(node: Node, masks: Masks) -> list[Value]:
    indices, values, shape = node.inputs
    return [_dense(indices, values, shape, 0, masks)]


def _matmul(node: Node, masks: Masks) -> list[Value]:
    """A dense product would spread a NaN or an infinity of the other matrix, so that must be a finite constant."""
    indices, values, shape, other = node.inputs
    if not other.weights or not np.isfinite(other.weights.load()).all():
        raise Declined("its dense matrix may hold infinities")
    flags = {"transpose_a": node.attrs["adjoint_a"], "transpose_b": node.attrs["adjoint_b"]}
    return [masks.build.op("MatMul", _dense(indices, values, shape, 0, masks), other, **flags)]


def _empty_rows(node: Node, masks: Masks) -> list[Value]:
    """Replace only the output that marks the empty rows. The others go when their readers do."""
    indices, values, is_empty, places = node.outputs
    if not is_empty.uses or node not in masks.empty_rows:
        raise Declined("there is nothing to replace")
    return [indices, values, masks.empty_rows[node], places]


def _undo_unique(node: Node, masks: Masks) -> list[Value]:
    """f(unique(x).y)[unique(x).idx]  is  f(x),  if f works on each entry alone."""
    table, indices, axis = node.inputs
    is_of_list = indices.node.inputs[0] in masks.forms  # then the op that ends that list does this
    if axis.known != 0 or node.attrs["batch_dims"] or is_of_list or table not in masks.forms:
        raise Declined("it does not undo a tf.unique of a dense vector")
    return [gathered(table, indices, masks).values]


_RESULTS: dict[str, Callable[[Node, Masks], list[Value]]] = {
    **dict.fromkeys(_UNSORTED | SORTED_SEGMENTS, _segments),
    "SparseToDense": _sparse_to_dense,
    "ScatterNd": _scatter,
    "SparseTensorDenseMatMul": _matmul,
    **dict.fromkeys(_FILLING, _empty_rows),
    "GatherV2": _undo_unique,
}
MASKED_OPS = frozenset(_RESULTS)
