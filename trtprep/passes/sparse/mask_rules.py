"""For each op on a list of entries, the rule that gives its result's slots and mask. `masks.py` defines those."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Hashable, Sequence

from trtprep.graph.ir import Node, Value
from trtprep.graph.kinds import ELEMENTWISE, REDUCTIONS, RESHAPING, ops
from trtprep.graph.order import postorder
from trtprep.passes.lengths.arithmetic import Length, Unknown
from trtprep.passes.lengths.padded import PaddingBuilder, fixed, shape_of
from trtprep.passes.lengths.row_rules import DIVIDING
from trtprep.passes.loops.analysis import Declined
from trtprep.passes.lowerings.partitions import counts_up
from trtprep.passes.sparse import repeats
from trtprep.passes.sparse.full_lists import full_sizes
from trtprep.passes.sparse.masks import Coordinates, Listed, Masks, Slots, are_equal
from trtprep.tfbridge.shapes import ShapeError

_ON_SPARSE_TENSORS = ops("SparseReshape SparseFillEmptyRows")
Forms = list[list[Listed]]  # for each of a node's outputs


def follow(values: Sequence[Value], masks: Masks) -> None:
    """Find the forms of these values, as far as they have any."""

    def may_be_list(value: Value) -> bool:
        return value.op in _ON_SPARSE_TENSORS or (value.op in _RULES and (value.shape or ())[:1] == (None,))

    def producers(read: Sequence[Value]) -> list[Node]:
        return [value.node for value in read if may_be_list(value)]

    for node in postorder(producers(values), lambda each: producers(_lists_read_by(each))):
        masks.build.name = node.name
        with contextlib.suppress(Declined, ShapeError):
            masks.forms.update(zip(node.outputs, _RULES[node.op](node, masks)))


def _lists_read_by(node: Node) -> Sequence[Value]:
    if repeats.match(node):
        return ()
    if node.op == "Fill" and node.inputs[0].op == "Shape":
        return node.inputs[0].node.inputs
    if searched := _searched_for(node):
        return [searched]
    return node.inputs


def _where(node: Node, masks: Masks) -> Forms:
    """The Where of a list has no form. A gather by it narrows the slots."""
    (mask,), build = node.inputs, masks.build
    source = repeats.past_reshapes(mask)
    by_lengths = repeats.match_sequence_mask(source)
    if by_lengths and mask is source and mask.rank == 2 and repeats.is_largest(by_lengths.width, by_lengths.lengths):
        return [[masks.indices(*_slots_for_counts(by_lengths.lengths, masks))]]
    if mask in masks.forms or source in masks.dependence.shaped_by_data or not mask.rank:
        raise Declined("the shape of its mask varies")
    key: Hashable = source
    if by_lengths:
        width = Length(by_lengths.width) if isinstance(by_lengths.width, int) else build.lengths(by_lengths.width)[0]
        key = repeats.past_reshapes(by_lengths.lengths), width.key
    slots = masks.slots(key, build.cast(source, "bool"))
    return [[masks.indices(slots, build.lengths(build.op("Shape", mask)))]]


def _slots_for_counts(column: Value, masks: Masks) -> tuple[Slots, list[Length]]:
    """Give each row as many slots as any count can be, and return those with the sizes of their layout."""
    build = masks.build
    most = build.arithmetic.highest(column)
    if most is None or most.fixed == 0 or column.rank != 2 or column in masks.dependence.shaped_by_data:
        raise Declined("its counts have no bound")
    counts = repeats.past_reshapes(column)
    if counts.op == "BroadcastTo":  # tf.repeat writes one, which mostly changes nothing
        given, shape = counts.node.inputs
        if are_equal(build.lengths(build.op("Shape", given)), build.lengths(shape)):
            counts = repeats.past_reshapes(given)
    sizes = [build.padded(counts if counts.rank == 1 else column, 0).length, most]
    places = build.op("Range", 0, build.scalar(most), 1)
    return masks.slots((counts, most.key), build.op("Less", places, build.cast(column, "int32"))), sizes


def _repeat(repeat: repeats.Repeat, masks: Masks) -> Listed:
    """A ragged tensor numbers its values' rows by a repeat of 0, 1, 2 and so on."""
    build = masks.build
    if repeat.rows.rank != 2:
        raise Declined("its rows are not numbers")
    slots, sizes = _slots_for_counts(repeat.counts, masks)
    values = build.op("Reshape", build.op("Tile", repeat.rows, build.vector([Length(1), sizes[1]])), [-1])
    return Listed(slots, values, Coordinates(sizes, [0]) if counts_up(repeats.past_reshapes(repeat.rows)) else None)


def _gather(node: Node, masks: Masks) -> Forms:
    if repeat := repeats.match(node):
        return [[_repeat(repeat, masks)]]
    if node.op == "GatherV2" and (node.inputs[2].known != 0 or node.attrs["batch_dims"]):
        raise Declined("it does not pick rows")
    return [[gathered(node.inputs[0], node.inputs[1], masks)]]


def gathered(table: Value, indices: Value, masks: Masks) -> Listed:
    """Return the form of  table[indices]."""
    build = masks.build
    if table not in masks.forms:
        if table in masks.dependence.shaped_by_data:
            raise Declined("the length of its table varies")
        listed = masks.only(indices)
        picks_in_place = indices.rank == 1 and listed.coordinates and len(listed.coordinates.sizes) == 1
        if picks_in_place and listed.slots.is_in_order and (sizes := full_sizes(table, build)):
            return masks.indices(listed.slots, sizes)
        return Listed(listed.slots, build.take(table, listed.values, 0))
    listed, source = masks.only(table), repeats.past_reshapes(indices)
    if source.op == "Unique" and source.index == 1 and indices.rank == 1:
        if listed.slots is masks.only(source.node.output).slots and listed.slots.distinct_of:
            return Listed(listed.slots.distinct_of, listed.values)
    elif indices.rank == 1 and (condition := _condition_of(source)) and listed.slots.is_in_order:
        is_kept = build.cast(masks.in_slots(condition, listed.slots), "bool")
        if all(form.slots is not listed.slots for form in masks.forms[condition]):  # the condition may be shorter
            count = build.op("Sum", build.cast(masks.only(condition).slots.mask, "int32"), 0)
            is_kept = build.op("LogicalAnd", is_kept, build.op("Less", masks.numbers(listed.slots), count))
        both = build.op("LogicalAnd", listed.slots.mask, is_kept)
        return listed._replace(slots=masks.slots((listed.slots, condition), both))
    raise Declined("it moves the entries")


def _condition_of(places: Value) -> Value | None:
    """Return the vector whose true places these are."""
    if places.op == "StridedSlice" and _columns_taken(places.node) == [0]:
        places = places.node.inputs[0]
    return places.node.inputs[0] if places.op == "Where" and places.node.inputs[0].rank == 1 else None


def _gather_nd(node: Node, masks: Masks) -> Forms:
    table, indices = node.inputs
    listed, build = masks.only(indices), masks.build
    if table in masks.forms or table in masks.dependence.shaped_by_data:
        raise Declined("the length of its table varies")
    shape = build.lengths(build.op("Shape", table))
    with contextlib.suppress(Declined):
        slots, sizes = masks.layout(indices)
        if are_equal(sizes, shape[: len(sizes)]):  # each slot reads its own element
            return [[Listed(slots, build.op("Reshape", table, build.vector([Length(-1), *shape[len(sizes) :]])))]]
    if indices.rank == 1:
        raise Declined("it does not pick entries")
    return [[Listed(listed.slots, build.op("GatherNd", table, masks.masked(listed.slots, listed.values, 0)))]]


def _elementwise(node: Node, masks: Masks) -> Forms:
    rank = len(shape_of(node.output))
    lists = [value for value in node.inputs if value in masks.forms]
    for value in node.inputs:
        has_rows = value.rank == rank or (node.op == "Select" and value is node.inputs[0] and value.rank == 1)
        if has_rows != (value in lists) and (value in lists or shape_of(value)[0] != 1):
            raise Declined("its inputs' rows do not match")
    forms = []
    for slots in dict.fromkeys(form.slots for value in lists for form in masks.forms[value]):
        inputs = [masks.in_slots(value, slots) if value in lists else value for value in node.inputs]
        if node.op in DIVIDING and not node.output.is_float and node.inputs[1] in lists:
            inputs[1] = masks.masked(slots, inputs[1], 1)
        forms.append(Listed(slots, masks.build.like(node, inputs)[0]))
    if node.op == "Cast" and node.output.dtype in ("int32", "int64") and len(forms) == 1:
        forms = [forms[0]._replace(coordinates=masks.only(lists[0]).coordinates)]
    return [forms] if forms else []


def _within_entries(node: Node, masks: Masks) -> Forms:
    """Run an op that works on each row of its first input by itself."""
    data, *others = node.inputs
    build = masks.build
    if data not in masks.forms or any(value in masks.forms for value in others):
        raise Declined("it reads no list")
    if node.op in REDUCTIONS and 0 in [axis % len(shape_of(data)) for axis in fixed(build.lengths(others[0]))]:
        raise Declined("it reduces the entries")
    if node.attrs.get("transpose_a") or (node.op in _ON_MATRICES and data.rank != 2):
        raise Declined("it mixes the entries")
    return [[Listed(form.slots, build.like(node, [form.values, *others])[0]) for form in masks.forms[data]]]


def _searched_for(node: Node) -> Value | None:
    """Return x from  reshape(searchsorted(sequence, x[None]), [-1]),  which is how a vocabulary is looked up."""
    if node.op != "Reshape" or node.output.rank != 1 or node.inputs[0].op not in ("LowerBound", "UpperBound"):
        return None
    row = node.inputs[0].node.inputs[1]
    is_one_row = row.op in RESHAPING and row.shape == (1, None) and row.node.inputs[0].rank == 1
    return row.node.inputs[0] if is_one_row else None


def _search(search: Node, listed: Listed, build: PaddingBuilder) -> Listed:
    (found,) = build.like(search, [search.inputs[0], build.op("Reshape", listed.values, [1, -1])])
    return Listed(listed.slots, build.op("Reshape", found, [-1]))


def _reshape(node: Node, masks: Masks) -> Forms:
    if searched := _searched_for(node):
        return [[_search(node.inputs[0].node, masks.only(searched), masks.build)]]
    old, new = (shape_of(value)[1:] for value in (node.inputs[0], node.output))
    if None in old + new or math.prod(size or 0 for size in old) != math.prod(size or 0 for size in new):
        raise Declined("it splits or joins entries")
    forms = masks.forms.get(node.inputs[0], [])
    return (
        [[form._replace(values=masks.build.op("Reshape", form.values, [-1, *new])) for form in forms]] if forms else []
    )


def _columns_taken(node: Node) -> list[int] | None:
    """Return the columns of a slice of a matrix that takes all of its rows."""
    begin, end, steps = (each.known for each in node.inputs[1:])
    shape, attrs = node.inputs[0].shape, node.attrs
    if begin is None or end is None or steps is None or steps.tolist() != [1, 1] or not shape or len(shape) != 2:
        return None
    takes_all_rows = attrs["ellipsis_mask"] == 1 or (
        attrs["end_mask"] & 1 and (attrs["begin_mask"] & 1 or not begin[0])
    )
    if not takes_all_rows or attrs["new_axis_mask"] or attrs["ellipsis_mask"] > 1 or attrs["shrink_axis_mask"] & 1:
        return None
    columns = list(range(shape[1] or 0))
    if attrs["shrink_axis_mask"]:
        return [columns[begin[1]]] if columns else None
    return columns[None if attrs["begin_mask"] & 2 else begin[1] : None if attrs["end_mask"] & 2 else end[1]] or None


def _strided_slice(node: Node, masks: Masks) -> Forms:
    listed, columns = masks.only(node.inputs[0]), _columns_taken(node)
    if columns is None:
        return _reshape(node, masks) if _only_adds_axes(node) else []
    coordinates = listed.coordinates and listed.coordinates._replace(
        axes=[listed.coordinates.axes[at] for at in columns]
    )
    return [[Listed(listed.slots, masks.build.like(node, [listed.values, *node.inputs[1:]])[0], coordinates)]]


def _only_adds_axes(node: Node) -> bool:
    """Is the slice of the form  x[:, None]?"""
    attrs, steps = node.attrs, node.inputs[3].known
    whole_axes = attrs["begin_mask"] & attrs["end_mask"] | attrs["new_axis_mask"] | attrs["ellipsis_mask"]
    return (
        steps is not None and (steps == 1).all() and whole_axes == 2 ** len(steps) - 1 and not attrs["shrink_axis_mask"]
    )


def _fill(node: Node, masks: Masks) -> Forms:
    """That is how ones_like is written."""
    shape, filler = node.inputs
    if shape.op != "Shape":
        raise Declined("its shape is not a list's")
    like = masks.only(shape.node.inputs[0])
    return [[Listed(like.slots, masks.build.op("Fill", masks.build.op("Shape", like.values), filler))]]


def _unique(node: Node, masks: Masks) -> Forms:
    """Keep the repeats. Only a gather by the op's second output makes use of this form, and it puts them back."""
    (data,), build = node.inputs, masks.build
    if data in masks.forms or data in masks.dependence.shaped_by_data:
        slots, values, _ = masks.only(data)
    else:
        slots, values = Slots(build.op("Fill", build.op("Shape", data), True)), data
    return [[Listed(Slots(slots.mask, distinct_of=slots, is_in_order=False), values)]]


def _sparse_reshape(node: Node, masks: Masks) -> Forms:
    """The slots stay in their order, and only their layout changes."""
    indices, shape, new_shape = node.inputs
    build = masks.build
    old, new = build.lengths(shape), list(build.lengths(new_shape))
    if are_equal(old, new):
        build.know(node.outputs[1], *old)
        return [[masks.only(indices)]]
    slots, _ = masks.layout(indices, shape)
    stated = build.op("Maximum", build.op("Abs", build.product([build.scalar(size) for size in new])), 1)
    rest = build.op("FloorDiv", build.size(slots.mask, 0), stated)
    for axis, size in enumerate(new):
        if size.low < 0:
            resolved = build.op("SelectV2", build.op("Less", build.scalar(size), 0), rest, build.scalar(size))
            new[axis] = Length.of(Unknown(resolved, 0, low=0, high=math.inf, varies=False))
    build.know(node.outputs[1], *new)
    return [[masks.indices(slots, new)]]


def _fill_empty_rows(node: Node, masks: Masks) -> Forms:
    """An empty row's first slot gets the default."""
    indices, values, shape, _ = node.inputs
    build = masks.build
    if indices not in masks.forms:
        _list_all(indices, values, masks)
    try:
        slots, sizes = masks.layout(indices)
    except Declined:
        return _append_empty_rows(node, masks)
    if not sizes[0].equals(build.lengths(shape)[0]):
        return _append_empty_rows(node, masks)
    return _fill_first_slots(node, slots, sizes, masks)


def _fill_ragged_rows(node: Node, masks: Masks) -> Forms:
    """Its first input and its first output are the rows' numbers alone."""
    slots, _, coordinates = masks.only(node.inputs[0])
    if not coordinates or list(coordinates.axes) != [0] or not slots.is_in_order:
        raise Declined("its rows are not those of a mask")
    if not are_equal(coordinates.sizes[:1], masks.build.lengths(node.inputs[2])):
        raise Declined("its rows are not those of the mask")
    (indices,), values = _fill_first_slots(node, slots, coordinates.sizes, masks)
    return [[Listed(indices.slots, masks.build.op("GatherV2", indices.values, 0, 1), coordinates)], values]


def _fill_first_slots(node: Node, slots: Slots, sizes: Sequence[Length], masks: Masks) -> Forms:
    build = masks.build
    filled = masks.masked(slots, masks.in_slots(node.inputs[1], slots), node.inputs[3])
    rows = masks.as_rows(slots.mask, sizes)
    masks.empty_rows[node] = is_empty = build.op("LogicalNot", build.op("Any", rows, 1))
    is_added = build.op("LogicalAnd", build.op("ExpandDims", is_empty, 1), build.op("Equal", build.places(rows, 1), 0))
    slots = masks.slots((slots, sizes[0].key), build.op("LogicalOr", rows, is_added), filled_rows=sizes[0])
    return [[masks.indices(slots, sizes)], [Listed(slots, filled)]]


def _list_all(indices: Value, values: Value, masks: Masks) -> None:
    """Give forms to a sparse tensor's indices and values, if no data decides their number."""
    build = masks.build
    if not masks.dependence.shaped_by_data.isdisjoint([indices, values]):
        raise Declined("the number of its entries varies")
    slots = masks.slots(indices, build.op("Fill", build.op("Shape", values), True))
    sizes = full_sizes(indices, build)
    masks.forms[indices] = [masks.indices(slots, sizes) if sizes else Listed(slots, indices)]
    masks.forms[values] = [Listed(slots, values)]


def _append_empty_rows(node: Node, masks: Masks) -> Forms:
    """Where the entries may be in any rows, add a slot for each row after all of theirs."""
    indices, values, shape, default = node.inputs
    build, sizes = masks.build, masks.build.lengths(shape)
    slots, places, _ = masks.only(indices)
    if sizes[0].varies or not slots.is_in_order:
        raise Declined("the number of its rows varies")
    height = build.scalar(sizes[0])
    rows = masks.masked(slots, build.op("GatherV2", places, 0, 1), -1)
    members = build.op("UnsortedSegmentSum", build.cast(slots.mask, "int32"), rows, height)
    masks.empty_rows[node] = is_empty = build.op("Equal", members, 0)
    added = build.op(
        "Pad", build.op("Reshape", build.op("Range", 0, height, 1), [-1, 1]), [[0, 0], [0, len(sizes) - 1]]
    )
    places = build.op("ConcatV2", places, build.cast(added, "int64"), 0)
    values = build.op("ConcatV2", masks.in_slots(values, slots), build.op("Fill", build.op("Pack", height), default), 0)
    mask = build.op("ConcatV2", slots.mask, is_empty, 0)
    slots = masks.slots((slots, "appended", sizes[0].key), mask, filled_rows=sizes[0], is_in_order=False)
    return [[Listed(slots, places, Coordinates(sizes, range(len(sizes))))], [Listed(slots, values)]]


_ON_MATRICES = ops("MatMul BiasAdd Softmax LogSoftmax")
_RULES: dict[str, Callable[[Node, Masks], Forms]] = {
    **dict.fromkeys(ELEMENTWISE | ops("Select AddN ClipByValue"), _elementwise),
    **dict.fromkeys(REDUCTIONS | _ON_MATRICES, _within_entries),
    **dict.fromkeys(RESHAPING, _reshape),
    **dict.fromkeys(("Gather", "GatherV2"), _gather),
    "OneHot": lambda node, masks: _within_entries(node, masks) if node.attrs["axis"] else [],
    "Where": _where,
    "GatherNd": _gather_nd,
    "StridedSlice": _strided_slice,
    "Fill": _fill,
    "Unique": _unique,
    "SparseReshape": _sparse_reshape,
    "SparseFillEmptyRows": _fill_empty_rows,
    "RaggedFillEmptyRows": _fill_ragged_rows,
}
