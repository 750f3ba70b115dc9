"""Rules for the ops that compute on growing tensors. One that mixes entries gets padding that changes nothing."""

from __future__ import annotations

import functools

from trtprep.graph.ir import Node, Value
from trtprep.graph.kinds import AXIS_INPUT, BATCH_NORM, ELEMENTWISE, ops
from trtprep.passes.decoders.prefixes import Prefixes
from trtprep.passes.decoders.size_rules import Rule, axes_in
from trtprep.passes.lengths.row_rules import highest_of, lowest_of
from trtprep.passes.loops.analysis import Declined

_ENTRY_BY_ENTRY = ELEMENTWISE | ops("Select AddN BiasAdd ClipByValue Transpose ExpandDims Squeeze Pack Rank")
_DIVIDING = ops("Div FloorDiv FloorMod Mod TruncateDiv TruncateMod")
_NEUTRAL = {"Sum": 0, "Any": 0, "Cumsum": 0, "Prod": 1, "All": 1, "Cumprod": 1}
_ALONG_A_GROWING_AXIS = "it works along an axis that grows"


def _unchanged(node: Node, build: Prefixes) -> list[Value]:
    """The op runs on the padding too."""
    return build.like(node, [build.of(each) for each in node.inputs])


def _band(node: Node, build: Prefixes) -> list[Value]:
    """The diagonals start at the first entry, so padding at the ends does not move them."""
    rank = build.rank(node.inputs[0])
    build.require_prefixes(node.inputs[0], [rank - 2, rank - 1])
    return _unchanged(node, build)


def _divide(node: Node, build: Prefixes) -> list[Value]:
    """An integer division by padding that holds 0 would fail."""
    dividend, divisor = node.inputs
    axes = [] if divisor.is_float else build.growing(divisor)
    return build.like(node, [build.of(dividend), build.filled(divisor, axes, 1)])


def _accumulate(node: Node, build: Prefixes) -> list[Value]:
    data, axes_input = node.inputs
    axes = axes_in(node, 1, build.rank(data))
    if node.op.startswith("Arg"):
        build.require_prefixes(data, axes)
    if node.op in _NEUTRAL:
        neutral: float = _NEUTRAL[node.op]
    else:
        neutral = lowest_of(data.dtype) if "Max" in node.op else highest_of(data.dtype)
    return build.like(node, [build.filled(data, axes, neutral), axes_input])


def _mean(node: Node, build: Prefixes) -> list[Value]:
    data, axes_input = node.inputs
    axes = axes_in(node, 1, build.rank(data))
    if set(axes).isdisjoint(build.growing(data)):
        return _unchanged(node, build)
    total = build.op("Sum", build.filled(data, axes, 0), axes_input, **node.attrs)
    count = functools.reduce(lambda a, b: build.op("Mul", a, b), (build.length(data, axis) for axis in axes))
    return [build.op("RealDiv" if data.is_float else "TruncateDiv", total, build.cast(count, data.dtype))]


def _rank_last_axis(node: Node, build: Prefixes) -> list[Value]:
    """The lowest value gets no share of a softmax, and comes last in a top-k."""
    data, *others = node.inputs
    if any(value.known is None for value in others):
        raise Declined("its k is not constant")
    build.require_prefixes(data, [build.rank(data) - 1])
    return build.like(node, [build.filled(data, [build.rank(data) - 1], lowest_of(data.dtype)), *others])


def _matrix_product(node: Node, build: Prefixes) -> list[Value]:
    """Both sides of the sum get zeros, since the other side's padding may hold NaN."""
    a, b = node.inputs
    turns_a, turns_b = (node.attrs.get(f"transpose_{ab}") or node.attrs.get(f"adj_{xy}") for ab, xy in ("ax", "by"))
    summed_in_a = build.rank(a) - (2 if turns_a else 1)
    summed_in_b = build.rank(b) - (1 if turns_b else 2)
    build.require_prefixes(a, [summed_in_a])
    build.require_prefixes(b, [summed_in_b])
    return build.like(node, [build.filled(a, [summed_in_a], 0), build.filled(b, [summed_in_b], 0)])


def _einsum(node: Node, build: Prefixes) -> list[Value]:
    terms, result = node.attrs["equation"].replace(" ", "").split("->")
    operands = []
    for value, term in zip(node.inputs, terms.split(",")):
        under_ellipsis = "." * (build.rank(value) - len(term.replace("...", "")))
        letters = term.replace("...", under_ellipsis)
        operands.append(build.filled(value, [axis for axis, letter in enumerate(letters) if letter not in result], 0))
    return build.like(node, operands)


def _gather(node: Node, build: Prefixes) -> list[Value]:
    """Indices that are padding may be anything, so they become 0."""
    table, indices, *others = node.inputs
    build.require_prefixes(table, build.growing(table))
    return build.like(node, [build.of(table), build.filled(indices, build.growing(indices), 0), *others])


def _scatter(node: Node, build: Prefixes) -> list[Value]:
    """Updates that are padding go to a spare row, which is then dropped."""
    table, indices, updates = node.inputs
    build.require_prefixes(table, build.growing(table))
    if not build.growing(indices):
        return _unchanged(node, build)
    stand_in = build.of(table)
    depth = build.probes.shapes(indices)[0, -1]
    in_spare_row = build.cast(build.op("Pack", build.room(stand_in, 0), *[0] * (depth - 1)), indices.dtype)
    longer = build.op("Pad", stand_in, [[0, 1]] + [[0, 0]] * (build.rank(table) - 1))
    (written,) = build.like(
        node, [longer, build.filled(indices, build.growing(indices), in_spare_row), build.of(updates)]
    )
    return [build.op("StridedSlice", written, [0], [-1], [1])]


def _along_fixed_axes(node: Node, build: Prefixes) -> list[Value]:
    data = node.inputs[1 if node.op == "Split" else 0]
    rank = build.rank(data)
    axes = [node.attrs["axis"] % rank] if node.op == "Unpack" else axes_in(node, AXIS_INPUT[node.op], rank)
    if not set(axes).isdisjoint(build.growing(data)):
        raise Declined(_ALONG_A_GROWING_AXIS)
    return _unchanged(node, build)


def _batch_norm(node: Node, build: Prefixes) -> list[Value]:
    """Keras 2's layer normalisation is a batch norm in training mode, with a channel for each position."""
    data = node.inputs[0]
    channels = 1 if node.attrs["data_format"].startswith("NC") else build.rank(data) - 1
    if node.attrs["is_training"] and set(build.growing(data)) - {channels}:
        raise Declined(_ALONG_A_GROWING_AXIS)
    return _unchanged(node, build)


def _convolution(node: Node, build: Prefixes) -> list[Value]:
    """Windows that reach past the real end find zeros there, as with the op's own padding."""
    data, kernel = node.inputs
    along = [axis for axis in build.growing(data) if axis > 0]
    if build.growing(kernel) or any(node.attrs["strides"][axis] != 1 for axis in along):
        raise Declined("it takes strides along an axis that grows")
    build.require_prefixes(data, along)
    return build.like(node, [build.filled(data, along, 0), build.of(kernel)])


VALUE_RULES: dict[str, Rule] = {
    **dict.fromkeys(_ENTRY_BY_ENTRY, _unchanged),
    **dict.fromkeys(_DIVIDING, _divide),
    **dict.fromkeys((*_NEUTRAL, "Max", "Min", "ArgMax", "ArgMin"), _accumulate),
    **dict.fromkeys(("Softmax", "LogSoftmax", "TopKV2"), _rank_last_axis),
    **dict.fromkeys(("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"), _matrix_product),
    **dict.fromkeys(("Gather", "GatherV2", "GatherNd"), _gather),
    **dict.fromkeys(("TensorScatterUpdate", "TensorScatterAdd"), _scatter),
    **dict.fromkeys(("Unpack", "Split", "SplitV", "ReverseV2"), _along_fixed_axes),
    **dict.fromkeys(BATCH_NORM, _batch_norm),
    **dict.fromkeys(("Conv2D", "DepthwiseConv2dNative"), _convolution),
    "MatrixBandPart": _band,
    "Mean": _mean,
    "Einsum": _einsum,
    "EnsureShape": lambda node, build: [build.of(node.inputs[0])],
}
