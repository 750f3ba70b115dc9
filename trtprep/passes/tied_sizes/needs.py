"""Find the sizes that one node needs to be equal, by asking its op's shape function."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from trtprep.graph.ir import Node, Shape, Value
from trtprep.passes.branches.formulas import Formula, product
from trtprep.passes.branches.size_rules import Facts, NotKnown, batch_axes_of, constants
from trtprep.tfbridge.ops import is_pure
from trtprep.tfbridge.shapes import operand_of, output_shapes

_Place = tuple[int, int]  # an input's position, and one of its axes
_SMALL, _LARGE = 24, 48  # sizes to ask about, which most strides and blocks divide
# For each op, the inputs that hold the rows and their indices.
_LIST_ROWS = {"TensorListScatterIntoExistingList": (1, 2), "TensorListScatterV2": (0, 1), "TensorListGather": (0, 1)}
_MOST_PARTNERS = 4  # of an op's inputs, each of which is compared with all later ones


class Need(NamedTuple):
    a: Formula
    b: Formula
    may_broadcast: bool = False  # does a size of 1 serve as well?


def needs_of(node: Node, facts: Facts) -> Iterator[Need]:
    """Yield the pairs of sizes that must be equal. The caller may learn from one before the next is looked for."""
    if node.op == "Reshape":
        yield from _of_reshape(node, facts)
    elif node.op == "BroadcastTo":
        pairs = zip(facts.sizes(node.inputs[0])[::-1], facts.entries(node.inputs[1])[::-1])
        yield from (Need(a, b, may_broadcast=True) for a, b in pairs)
    elif node.op == "GatherV2":  # whose shape function leaves this to the kernel
        table, indices = map(facts.sizes, node.inputs[:2])
        yield from map(Need, table[: batch_axes_of(node)], indices)
    elif _can_be_asked(node):
        yield from _by_asking(node, facts)


def kept_sizes(node: Node, facts: Facts) -> list[list[Formula | None]]:
    """For an op without a rule for its sizes, return those of each output that are an input's, and None for others."""
    if node.op in ("SpaceToBatchND", "BatchToSpaceND"):  # a dilated convolution's, whose paddings may be computed
        batch, *others = facts.sizes(node.inputs[0])
        blocks = product(facts.entries(node.inputs[1])[: len(constants(node.inputs[1]))])
        return [[batch * blocks if node.op == "SpaceToBatchND" else batch // blocks, *[None] * len(others)]]
    if node.op in _LIST_ROWS:  # TF1's way to unstack a sequence for a loop, and to stack its results
        rows, indices = (facts.sizes(node.inputs[position]) for position in _LIST_ROWS[node.op])
        return [[*indices, *rows[1:]] if node.op == "TensorListGather" else [None, *rows[1:]]]
    if not _can_be_asked(node):
        raise NotKnown
    formulas = {place: facts.sizes(node.inputs[place[0]])[place[1]] for place in _open_places(node)}
    distinct = list(dict.fromkeys(formulas.values()))
    trials = [{each: base * (turn + 1) for turn, each in enumerate(distinct)} for base in (_SMALL, _SMALL * 101)]
    first, second = (_ask(node, {place: trial[each] for place, each in formulas.items()}) for trial in trials)
    if first is None or second is None:
        raise NotKnown
    by_sizes: dict[object, Formula] = {(trials[0][each], trials[1][each]): each for each in distinct}
    return [[by_sizes.get(pair) for pair in zip(a or (), b or ())] for a, b in zip(first, second)]


def _of_reshape(node: Node, facts: Facts) -> Iterator[Need]:
    """Without a -1, a target must hold as many elements as the tensor does."""
    sizes, target = facts.sizes(node.inputs[0]), facts.entries(node.inputs[1])
    if not all(size.is_at_least(0) for size in target):
        yield from _of_leading_axes(sizes, target)
        return
    for size in list(sizes):
        if size in target:
            sizes.remove(size)
            target.remove(size)
    yield Need(product(sizes), product(target))


def _of_leading_axes(sizes: list[Formula], target: list[Formula]) -> Iterator[Need]:
    """Reshape(cache, [batch * heads, -1, depth]) takes every length of the cache only if that has this batch too.

    The -1 would also take a multiple of the batch, so ranges that disagree are no fault.
    """
    if len(sizes) < 2 or not target or len(target[0].unknowns) != 1:
        return
    (batch,) = target[0].unknowns
    is_new = all(batch not in size.unknowns for size in sizes)
    if is_new and any(product([batch, *sizes[1:count]]) == target[0] for count in range(1, len(sizes))):
        yield Need(sizes[0], batch, may_broadcast=True)


def _by_asking(node: Node, facts: Facts) -> Iterator[Need]:
    places = _open_places(node)
    partners = list(dict.fromkeys(position for position, _ in places))[:_MOST_PARTNERS]
    for one, other in itertools.combinations(places, 2):
        if one[0] == other[0] or one[0] not in partners:
            continue
        a, b = (facts.sizes(node.inputs[position])[axis] for position, axis in (one, other))

        def takes(first: int, second: int, one: _Place = one, other: _Place = other) -> bool:
            return _ask(node, {one: first, other: second}) is not None

        if a == b or takes(_SMALL, _LARGE) or takes(_LARGE, _SMALL):
            continue
        if takes(_SMALL, _SMALL) and takes(_LARGE, _LARGE):
            yield Need(a, b, may_broadcast=takes(1, _LARGE) or takes(_LARGE, 1))


def _can_be_asked(node: Node) -> bool:
    return bool(node.inputs) and not node.regions and is_pure(node.op) and not any(map(_is_handle, node.inputs))


def _is_handle(value: Value) -> bool:
    return value.dtype in ("variant", "resource")


def _open_places(node: Node) -> list[_Place]:
    shapes = enumerate(value.shape or () for value in node.inputs)
    return [(position, axis) for position, shape in shapes for axis, size in enumerate(shape) if size is None]


def _ask(node: Node, sizes: Mapping[_Place, int]) -> list[Shape] | None:
    """Return the outputs' shapes if some open sizes of the inputs were these, or None if the op refuses them."""
    operands = []
    for position, value in enumerate(node.inputs):
        shape = value.shape and tuple(sizes.get((position, axis), size) for axis, size in enumerate(value.shape))
        operands.append(operand_of(value, node.op)._replace(shape=shape))
    return output_shapes(node, operands)
