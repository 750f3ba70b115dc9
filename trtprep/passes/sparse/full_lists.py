"""Recognise the indices of a sparse matrix that has every entry, as a bucketized feature column writes them."""

from __future__ import annotations

import numpy as np

from trtprep.graph.ir import Value
from trtprep.passes.lengths.arithmetic import Length
from trtprep.passes.lengths.padded import PaddingBuilder
from trtprep.passes.lowerings.partitions import counts_up
from trtprep.passes.lowerings.tracing import array_of
from trtprep.passes.sparse.repeats import past_reshapes
from trtprep.tfbridge.contents import entries_of


def full_sizes(indices: Value, build: PaddingBuilder) -> list[Length] | None:
    """Return the matrix's sizes if these are [0, 0], [0, 1] and so on, for all of its elements."""
    while indices.op == "Cast" or (indices.op == "SparseReshape" and _keeps_shape(indices, build)):
        indices = indices.node.inputs[0]
    if (array := array_of(indices)) is not None:
        return _of_constant(array)
    if indices.op != "Transpose" or indices.node.inputs[0].op != "Pack" or indices.rank != 2:
        return None
    packed, order = indices.node.inputs
    if packed.node.attrs["axis"] != 0 or len(packed.node.inputs) != 2 or entries_of(order) != (1, 0):
        return None
    rows, columns = map(past_reshapes, packed.node.inputs)
    if columns.op != "Tile" or not columns.node.inputs[0].static_shape or not counts_up(columns.node.inputs[0]):
        return None
    width = Length(columns.node.inputs[0].static_shape[0])
    if width.fixed != 1:  # each row's number comes once for each column
        if rows.op != "Tile" or [each.fixed for each in build.lengths(rows.node.inputs[1])] != [1, width.fixed]:
            return None
        if (rows.node.inputs[0].shape or ())[1:] != (1,):
            return None
        rows = past_reshapes(rows.node.inputs[0])
    return [build.lengths(rows.node.inputs[1])[0], width] if rows.op == "Range" and counts_up(rows) else None


def _keeps_shape(reshaped: Value, build: PaddingBuilder) -> bool:
    old, new = map(build.lengths, reshaped.node.inputs[1:])
    return [each.key for each in old] == [each.key for each in new]


def _of_constant(indices: np.ndarray) -> list[Length] | None:
    if indices.ndim != 2 or not indices.size or np.prod(indices[-1] + 1) != len(indices):
        return None
    sizes = (indices[-1] + 1).tolist()
    return list(map(Length, sizes)) if np.array_equal(indices, np.argwhere(np.ones(sizes))) else None
