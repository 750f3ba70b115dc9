"""Give a list that a loop appends to a fixed length, and keep the number of its real elements beside it."""

from __future__ import annotations

import contextlib
import functools
from typing import NamedTuple

from trtprep.graph.ir import Node, Value
from trtprep.graph.kinds import ops
from trtprep.graph.order import reachable, tidy
from trtprep.passes.branches.facts import SizeFacts
from trtprep.passes.decoders.buffers import carry, filled_part, refuse, report_buffers
from trtprep.passes.decoders.growth import growths_of
from trtprep.passes.decoders.steps import bound_steps, change_of, counter_after, counters_of, offset_of
from trtprep.passes.definitions import graph_pass
from trtprep.passes.editor import Editor
from trtprep.passes.loops.analysis import Declined, counted
from trtprep.passes.loops.lists import count_of
from trtprep.tfbridge.builder import Builder
from trtprep.tfbridge.shapes import infer_graph

_WRITES = ops("TensorListSetItem TensorListPushBack")
_READS_ALL = ops("TensorListStack TensorListConcat TensorListConcatV2")
_READS = _READS_ALL | ops("TensorListLength TensorListGetItem TensorListGather")
_STARTS = ops("TensorListReserve EmptyTensorList TensorListFromTensor")


def appends(node: Node) -> bool:
    """May this op make a list longer?"""
    return node.op == "TensorListPushBack" or bool(node.attrs.get("resize_if_index_out_of_bounds"))


@graph_pass()
def bound_growing_lists(editor: Editor) -> bool:
    """while ...: items.append(x)  becomes  while ...: items[count] = x; count += 1,  with room for every step.

    What stacks the list then reads items[:count].
    """
    graph, changed = editor.model.graph, False
    for loop in editor.model.loops():
        if not growing_lists_of(loop) or fills_lists_in_order(loop, SizeFacts(editor.model)):
            continue
        try:
            _bound_lists(loop, editor)
        except Declined as reason:
            refuse(loop, reason, editor)
        changed = True  # a list that is declined may have got its count
        tidy(graph)
        infer_graph(graph)
    return changed


def growing_lists_of(loop: Node) -> list[int]:
    """Return the positions of the carried lists that the loop's body may make longer."""
    results = loop.regions["body"].results
    return [
        position
        for position, result in enumerate(results)
        if result.dtype == "variant" and any(appends(each.node) for each in reachable([result], _earlier_in_step))
    ]


def fills_lists_in_order(loop: Node, facts: SizeFacts) -> bool:
    """Does each step add one element, for a number of steps that sizes decide? ONNX's Loop does that by itself."""
    try:
        counted_loop = counted(loop)
        for position in growing_lists_of(loop):
            counted_loop.item_written(position, None)
    except Declined:
        return False
    starts_empty = all(_starts_empty(loop.inputs[position]) for position in growing_lists_of(loop))
    return starts_empty and all(map(facts.follows_from_sizes, counted_loop.limits))


def _starts_empty(items: Value) -> bool:
    return items.op == "EmptyTensorList" or count_of(items.node.inputs[1]) == 0


def _earlier_in_step(items: Value) -> list[Value]:
    """Return the lists that this one is made from, within one step of a loop."""
    node = items.node
    if node.op in _WRITES:
        return [node.inputs[0]]
    if node.op == "While":
        return [node.inputs[items.index], node.regions["body"].results[items.index]]
    if node.op == "If":
        return [region.results[items.index] for region in node.regions.values()]
    return []


class _List(NamedTuple):
    """One list through all its writes."""

    start: Node  # the op that makes it
    states: list[Value]  # what it is before and after each write, branch and step


def _bound_lists(loop: Node, editor: Editor) -> None:
    lists = {position: _follow(loop, position) for position in growing_lists_of(loop)}
    lengths = _Lengths()
    for each in lists.values():
        _replace_length_queries(each, lengths)
    build = Builder(loop.graph, loop.name)
    tidy(editor.model.graph)
    infer_graph(editor.model.graph)
    growths = {}
    with contextlib.suppress(Declined):  # a tensor that grows may bound the loop, and has its own pass to refuse it
        growths = growths_of(loop, editor.model)
    steps = bound_steps(loop, growths, editor.model, build)
    rooms = {position: _room(loop, position, each, steps.most, lengths, build) for position, each in lists.items()}
    for position, each in lists.items():
        _give_room(each, rooms[position], lengths, build)
    if steps.exactly:  # then so are the lengths, and the outputs need no padding
        for position in counters_of(loop):
            loop.outputs[position].replace_with(counter_after(loop, position, steps.exactly, build))
    report_buffers(loop, steps.most, "bound_growing_lists", editor)


def _replace_length_queries(items: _List, lengths: _Lengths) -> None:
    """With a scalar in place of each TensorListLength, a condition on the length shows the loop's bound."""
    for state in items.states:
        for user in state.users:
            if user.op == "TensorListLength":
                user.output.replace_with(lengths.of(state))


def _follow(loop: Node, position: int) -> _List:
    """Find every state of a carried list. Decline if an op without a rule makes or reads one."""

    def neighbours(items: Value) -> list[Value]:
        found = _earlier_in_step(items)
        for user, slot in items.uses:
            owner = user.graph.owner if user.op == "Return" else user
            if owner is loop:
                found += [loop.outputs[slot], *(region.params[slot] for region in loop.regions.values())]
            elif owner and owner.op == "If":
                found.append(owner.outputs[slot])
            elif user.op in _WRITES:
                found.append(user.output)
            elif user.op not in _READS:
                raise Declined(f"the list that it appends to goes into node '{(owner or user).name}'")
        return found

    states = list(reachable([loop.outputs[position]], neighbours))
    makers = [each.node for each in states if each.op not in (*_WRITES, "If", "Input") and each.node is not loop]
    if len(makers) != 1 or makers[0].op not in _STARTS or makers[0].graph not in loop.graph.enclosing():
        raise Declined("the list that it appends to does not start as a new list or as the rows of a tensor")
    return _List(makers[0], states)


class _Lengths:
    """Computes the length of each state of a list as a scalar, which branches and loops hand on beside the list."""

    def __init__(self) -> None:
        self._found: dict[Value, Value] = {}

    def of(self, items: Value) -> Value:
        if items not in self._found:
            self._found[items] = self._compute(items)
        return self._found[items]

    def _compute(self, items: Value) -> Value:
        node = items.node
        build = Builder(node.graph, node.name)
        if node.op == "EmptyTensorList":
            return build.constant(0, "int32")
        if node.op == "TensorListReserve":
            return node.inputs[1]
        if node.op == "TensorListFromTensor":
            return build.op("Squeeze", build.sizes(node.inputs[0], 0, 1))
        if node.op == "If":
            return self._through_branches(node, items.index)
        if node.op in _WRITES:
            return self._after_write(node, build)
        loop = node if node.op == "While" else node.graph.owner
        assert loop
        self._carry(loop, items.index if node is loop else node.graph.params.index(items))
        return self._found[items]

    def _after_write(self, write: Node, build: Builder) -> Value:
        before = self.of(write.inputs[0])
        if not appends(write):
            return before
        if write.op == "TensorListPushBack" or self._is_at_end(write, before):
            return build.op("AddV2", before, 1)
        return build.op("Maximum", before, build.op("AddV2", write.inputs[1], 1))

    def _is_at_end(self, write: Node, length: Value) -> bool:
        """Does the write always add one element? Then the length is a counter, and may decide sizes in the loop."""
        items, index, _ = write.inputs
        if index is length or (index.op == "TensorListLength" and index.node.inputs[0] is items):
            return True
        body, loop = write.graph, write.graph.owner
        if not loop or loop.op != "While" or items not in body.params:
            return False
        position, offset = body.params.index(items), offset_of(index, body)
        if not offset or offset.least != offset.most or body.results[position] is not write.output:
            return False
        counter, first_length = loop.inputs[offset.position].known, self.of(loop.inputs[position]).known
        if counter is None or first_length is None or change_of(loop, offset.position) != (offset.position, 1, 1):
            return False
        return bool(counter + offset.least == first_length)

    def _through_branches(self, branch: Node, index: int) -> Value:
        lengths = [self.of(region.results[index]) for region in branch.regions.values()]
        for region, length in zip(branch.regions.values(), lengths):
            region.results = [*region.results, length]
        branch.outputs.append(Value(branch, len(branch.outputs), "int32", ()))
        return branch.outputs[-1]

    def _carry(self, loop: Node, position: int) -> None:
        body = loop.regions["body"]
        self._found[loop.outputs[position]] = carry(loop, self.of(loop.inputs[position]))
        for region in loop.regions.values():
            self._found[region.params[position]] = region.params[-1]
        body.results = [*body.results, self.of(body.results[position])]


def _real_elements(read: Node, length: Value, build: Builder) -> Value:
    """Add what a Stack or a Concat gives for the first `length` elements."""
    stacked = build.op("TensorListStack", read.inputs[0], -1, element_dtype=read.attrs["element_dtype"])
    real = filled_part(stacked, 0, length, build)
    if read.op == "TensorListStack":
        return real
    return build.op("Reshape", real, build.concat([-1], build.sizes(stacked, 2)))


def _room(loop: Node, position: int, items: _List, steps: Value, lengths: _Lengths, build: Builder) -> Value:
    """Add the most elements that the list can have: it ends where the furthest write of the last step may go."""
    body = loop.regions["body"]
    ends = [lengths.of(loop.inputs[position])]
    later = reachable([loop.outputs[position]], lambda each: [user.output for user in each.users if user.op in _WRITES])
    room_after = 0
    for write in (each.node for each in items.states if appends(each.node) and each.uses):
        place = _place_of(write, lengths)
        offset = offset_of(place, body)
        if offset and (change := change_of(loop, offset.position)):
            moved = build.op("Mul", build.op("Sub", steps, 1), max(change.most, 0))
            first = build.op("AddV2", build.cast(loop.inputs[offset.position], "int32"), offset.most + 1)
            ends.append(build.op("AddV2", first, moved))
        elif write.output in later and place is lengths.of(write.inputs[0]):
            room_after += 1
        elif write.output in later or body in write.graph.enclosing():
            raise Declined(f"node '{write.name}' writes at a place that has no bound")
    return build.op("AddV2", functools.reduce(lambda a, b: build.op("Maximum", a, b), ends), room_after)


def _place_of(write: Node, lengths: _Lengths) -> Value:
    return lengths.of(write.inputs[0]) if write.op == "TensorListPushBack" else write.inputs[1]


def _give_room(items: _List, room: Value, lengths: _Lengths, build: Builder) -> None:
    start = items.start
    if start.graph is not build.graph and room.known is None:
        raise Declined("the list that it appends to is made outside the branch or loop that it is in")
    build = Builder(start.graph, start.name)
    size = room if room.known is None else build.constant(room.known)
    if start.op == "TensorListFromTensor":
        rows = start.inputs[0]
        added = build.concat(build.op("Sub", build.op("Pack", size), build.sizes(rows, 0, 1)), build.sizes(rows, 1))
        longer = build.op("ConcatV2", rows, build.op("Fill", added, build.constant(0, rows.dtype)), 0)
        fixed = build.op("TensorListFromTensor", longer, -1)
    else:
        fixed = build.op("TensorListReserve", start.inputs[0], size, element_dtype=start.attrs["element_dtype"])
    whole_reads = [(user, state) for state in items.states for user in state.users if user.op in _READS_ALL]
    for read, state in whole_reads:
        read.output.replace_with(_real_elements(read, lengths.of(state), Builder(read.graph, read.name)))
    places = {
        state.node: _place_of(state.node, lengths) for state in items.states if appends(state.node) and state.uses
    }
    for write, place in places.items():
        write.op, write.attrs = "TensorListSetItem", {"resize_if_index_out_of_bounds": False}
        write.set_inputs([write.inputs[0], place, write.inputs[-1]])
    start.output.replace_with(fixed)
