"""Unroll the loops in which a tensor's size depends on the counter. TensorRT needs the same sizes at every step."""

from __future__ import annotations

from trtprep.graph.ir import Node, Value
from trtprep.graph.kinds import ELEMENTWISE, SIZE_INPUTS, ops
from trtprep.graph.model import Model
from trtprep.graph.order import reachable
from trtprep.passes.branches.facts import SizeFacts
from trtprep.passes.branches.size_rules import RESIZES
from trtprep.passes.branches.speculation import Speculation
from trtprep.passes.definitions import rewrite
from trtprep.passes.editor import Editor
from trtprep.passes.loops.analysis import Counted, Declined, counted
from trtprep.passes.loops.lists import count_of
from trtprep.passes.loops.regions import copy_between, instantiate
from trtprep.tfbridge.contents import entries_of
from trtprep.tfbridge.size_grid import SizeGrid, is_small

_MOST_STEPS, _MOST_NODES = 32, 20_000
_COMPUTES_SIZES = ELEMENTWISE | ops("Cast Pack ConcatV2 Select SelectV2")


@rewrite("loops whose sizes depend on the counter unrolled", ("While",))
def unroll_counter_sizes(node: Node, editor: Editor) -> list[Value] | None:
    """for i in range(n): y[i] = f(x[:i])  becomes  a copy of the body for each step that the profile allows.

    A copy past the last step repeats that step, so that it can't fail, and its results are dropped.
    """
    try:
        loop = counted(node)
        counters = _counters_in_body(loop)
        if not decides_a_size(counters):
            return None
        return _unrolled(loop, counters, editor)
    except Declined:
        return None


@rewrite("loops whose sizes depend on the counter unrolled, with guards", ("While",))
def unroll_with_guards(node: Node, editor: Editor) -> list[Value] | None:
    """while i < n and go(x): x = f(x, x[:i])  becomes  x = Select(i < n and go(x), f(x, x[:i]), x), for each i.

    This serves a loop that fills no list, and that may end early or take no steps. Each copy of the body is guarded
    as a branch is, since it runs even after the loop has ended.
    """
    try:
        loop = counted(node, may_end_early=True)
        if not decides_a_size(loop.indices) or any(value.dtype == "variant" for value in node.inputs):
            return None
        return _guarded_steps(loop, editor)
    except Declined:
        return None


def _guarded_steps(loop: Counted, editor: Editor) -> list[Value]:
    node, count = loop.loop, loop.count(editor)
    body, cond = node.regions["body"], node.regions["cond"]
    _, most = _range_of(count, editor.model)
    if most > _MOST_STEPS or most * len(list(body.walk())) > _MOST_NODES:
        raise Declined("it may take too many steps")
    facts = SizeFacts(editor.model)
    state = list(node.inputs)
    goes_on = editor.constant(True)
    for step in range(most):
        arguments = list(state)
        for position in loop.counters:
            arguments[position] = editor.constant(step, state[position].dtype)
        goes_on = editor.op("LogicalAnd", goes_on, *instantiate(cond, state, editor, cond.results))
        side = Speculation(editor.graph, facts, goes_on)
        side.copies.update(zip(body.params, arguments))
        for position, new in enumerate(side.copy_region(body)):
            if not facts.keeps_shape(body.params[position], body.results[position]):
                raise Declined("what it carries may change its shape")
            state[position] = editor.op(
                "SelectV2", goes_on, side.build.fitted_like(new, state[position]), state[position]
            )
    _report(node, count, most, editor)
    return state


def _report(loop: Node, count: Value, most: int, editor: Editor) -> None:
    editor.relies_on_profile |= not isinstance(count_of(count), int)
    editor.stage.notice(f"The loop '{loop.name}' is unrolled into {most} steps, since its counter decides a size.")


def _counters_in_body(loop: Counted) -> list[Value]:
    """Return the counters, and what a map over tf.range(n) reads, which is the counter too."""
    body = loop.loop.regions["body"]
    reads = [user for index in loop.indices for user in index.users if user.op == "TensorListGetItem"]
    return [*loop.indices, *(read.output for read in reads if read.graph is body and _counts_up(read.inputs[0]))]


def _counts_up(items: Value) -> bool:
    """Is the list 0, 1, 2 and so on?"""
    if items.op != "TensorListFromTensor" or not items.node.inputs[0].dtype.startswith("int"):
        return False
    numbers = items.node.inputs[0]
    if numbers.op == "Range":
        start, _, step = numbers.node.inputs
        return count_of(start) == 0 and count_of(step) == 1
    return numbers.known is not None and numbers.known.tolist() == list(range(numbers.known.size))


def decides_a_size(counters: list[Value]) -> bool:
    """Does the shape of a tensor depend on one of these scalars?"""

    def computed_from(value: Value) -> list[Value]:
        return [user.output for user in value.users if user.op in _COMPUTES_SIZES and is_small(user.output)]

    uses = [use for value in reachable(counters, computed_from) for use in value.uses]
    return any(_is_size_input(user, position) for user, position in uses)


def _is_size_input(node: Node, position: int) -> bool:
    if node.op == "StridedSlice" and position > 0:
        # x[i] has computed bounds too, but it drops that axis.
        entries = entries_of(node.inputs[position]) or ()
        dropped = node.attrs["shrink_axis_mask"]
        return any(entry is None and not dropped >> axis & 1 for axis, entry in enumerate(entries))
    return position in SIZE_INPUTS.get(node.op, ()) or (node.op in (*RESIZES, "SplitV") and position == 1)


def _unrolled(loop: Counted, counters: list[Value], editor: Editor) -> list[Value]:
    node, count = loop.loop, loop.count(editor)
    body = node.regions["body"]
    lists = [position for position in loop.others if node.inputs[position].dtype == "variant"]
    items = [loop.item_written(position, count) for position in lists]
    state = {position: node.inputs[position] for position in loop.others if position not in lists}
    fewest, most = _range_of(count, editor.model)
    if fewest < 1 or most > _MOST_STEPS or most * len(list(body.walk())) > _MOST_NODES:
        raise Declined("it may take no steps, or too many")

    written = []  # for each step, the item of each list
    for step in range(most):
        is_certain = step < fewest
        index = editor.constant(step, "int32") if is_certain else _at_most_last(step, count, editor)
        given = {counter: editor.cast(index, counter.dtype) for counter in counters}
        given |= {body.params[position]: value for position, value in state.items()}
        results = copy_between(body, given, editor, [*items, *(body.results[position] for position in state)])
        written.append(results[: len(items)])
        for position, new in zip(list(state), results[len(items) :]):
            is_run = editor.op("Less", step, count)
            state[position] = new if is_certain else editor.op("SelectV2", is_run, new, state[position])

    outputs = state | {position: loop.final_counter(position, count, editor) for position in loop.counters}
    for position, rows in zip(lists, zip(*written)):
        outputs[position] = editor.op("TensorListFromTensor", _first_stacked(rows, count, editor), -1)
    _report(node, count, most, editor)
    return [outputs[position] for position in range(len(node.outputs))]


def _at_most_last(step: int, count: Value, editor: Editor) -> Value:
    return editor.op("Minimum", step, editor.op("Sub", count, 1))


def _first_stacked(rows: tuple[Value, ...], count: Value, editor: Editor) -> Value:
    """Stack the first `count` rows."""
    stacked = editor.op("Pack", *rows)
    if stacked.rank is None:
        raise Declined("the rank of what it writes is unknown")
    whole = [-1] * (stacked.rank - 1)
    return editor.op("Slice", stacked, [0] * stacked.rank, editor.concat(editor.op("Pack", count), whole))


def _range_of(count: Value, model: Model) -> tuple[int, int]:
    """Return the least and the most that a count is within the profile."""
    if isinstance(known := count_of(count), int):
        return known, known
    grid = SizeGrid(model)
    counts = grid.contents(count)
    if counts is None or not grid.points.is_complete:
        raise Declined("its number of steps has no known bound")
    return int(counts.min()), int(counts.max())
