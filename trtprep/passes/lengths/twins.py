"""Build the padded twins of a graph's values: by the rule for each op, and by copying branches and maps."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from trtprep.graph.ir import Graph, Node, Value
from trtprep.graph.kinds import NMS
from trtprep.graph.model import Model
from trtprep.graph.order import operands, postorder
from trtprep.passes.branches.facts import SizeFacts
from trtprep.passes.branches.guard_builder import GuardBuilder
from trtprep.passes.branches.guards import add_guarded
from trtprep.passes.lengths.arithmetic import Arithmetic, Length
from trtprep.passes.lengths.dependence import Dependence
from trtprep.passes.lengths.first_rows import NO_BOUND, keep_cut
from trtprep.passes.lengths.layer_rules import LAYER_RULES
from trtprep.passes.lengths.length_rules import LENGTH_RULES, STARTING_RULES
from trtprep.passes.lengths.padded import Operand, Padded, PaddingBuilder, bound, tensor_of
from trtprep.passes.lengths.row_rules import ROW_RULES
from trtprep.passes.loops.analysis import Counted, Declined, counted
from trtprep.passes.loops.regions import StepResult, scan
from trtprep.tfbridge.builder import Builder
from trtprep.tfbridge.ops import is_pure

RULES = ROW_RULES | LAYER_RULES | LENGTH_RULES
NO_RULE = "there is no rule for this op"


def makes_open_length(node: Node) -> bool:
    return node.op in STARTING_RULES and node.output.static_shape is None


class Twins:
    """Adds nodes beside the graph's own, and changes none of those."""

    def __init__(self, graph: Graph, dependence: Dependence, model: Model) -> None:
        self.model = model
        self.dependence = dependence
        self.build = PaddingBuilder(graph, Arithmetic(dependence.by_data, dependence.shaped_by_data))
        self.guards: GuardBuilder | None = None  # while a branch that may not be taken is being copied
        self.padded: dict[Value, Padded] = {}
        self.replacements: dict[Value, Value] = {}  # for the values of this graph at which a chain ends

    def record(self, old: Value, new: Operand, replacements: dict[Value, Value]) -> None:
        """Keep a rule's result as a twin, or in `replacements` if its length is fixed again."""
        if isinstance(new, Padded) and new.length.terms and new.length.low == new.length.high:
            new = new._replace(length=Length(int(new.length.low)))
        if not isinstance(new, Padded):
            replacements[old] = new
        elif new.length.varies or new.length.fixed == 0:  # an empty tensor keeps its padding too
            self.padded[old] = new
        else:
            replacements[old] = self.build.with_room(new, self.build.scalar(new.length)).value

    def _operand(self, value: Value) -> Operand:
        """Return what the twins read in place of one of the model's values."""
        if value in self.padded:
            return self.padded[value]
        if value in self.build.outside:
            return self.build.outside[value]
        return self.replacements.get(value, value)

    def apply_rule(self, node: Node) -> Sequence[Operand]:
        """Add what stands for the node's outputs, or decline."""
        self.build.name = node.name
        if node.regions and any(self.padded[value].is_cut for value in operands(node) if value in self.padded):
            raise Declined(NO_BOUND)
        if node.op == "If":
            return self._both_branches(node)
        if node.op == "While":
            return self._map_loop(counted(node))
        if node.op not in RULES:
            raise Declined(NO_RULE)
        inputs = [self._operand(value) for value in node.inputs]
        return keep_cut(node, inputs, RULES[node.op](node, inputs, self.build), self.build)

    def _both_branches(self, node: Node) -> list[Operand]:
        """Replace an If by both of its branches, computed outside it, and a select for each result."""
        (condition,) = self.build.lengths(node.inputs[0])
        then, otherwise = node.regions["then"], node.regions["else"]
        if condition.fixed is not None:
            branch = then if condition.fixed else otherwise
            return self._copy_region(branch, branch.results)
        choice = self.build.cast(tensor_of(self._operand(node.inputs[0])), "bool")
        if_true = self._copy_region(then, then.results, choice)
        if_false = self._copy_region(otherwise, otherwise.results, self.build.op("LogicalNot", choice))
        self.build.name = node.name
        return [self._select(choice, a, b) for a, b in zip(if_true, if_false)]

    def _select(self, choice: Value, a: Operand, b: Operand) -> Operand:
        """Choose between two operands. If their lengths may differ, both are padded to the larger room."""
        build = self.build
        padded_axes = [each.axis for each in (a, b) if isinstance(each, Padded)]
        if not padded_axes and _same_fixed_shape(tensor_of(a), tensor_of(b)):
            return build.op("SelectV2", choice, a, b)
        different_shapes = Declined("its branches give different shapes")
        if not tensor_of(a).rank:
            raise different_shapes
        axis = padded_axes[0] if padded_axes else 0
        a, b = build.padded(a, axis), build.padded(b, axis)
        if not a.room or not b.room:
            raise different_shapes
        room = max(a.room, b.room)
        a, b = build.with_room(a, room), build.with_room(b, room)
        if not _same_fixed_shape(a.value, b.value):
            raise different_shapes
        length = a.length
        if not a.length.equals(b.length):
            length = build.counted(build.op("SelectV2", choice, build.scalar(a.length), build.scalar(b.length)), room)
        return Padded(build.op("SelectV2", choice, a.value, b.value), length, axis)

    def _map_loop(self, loop: Counted) -> list[Operand]:
        """Copy a map that reads twins. If its number of steps varies, the copy takes as many as there may be."""
        build, node, body = self.build, loop.loop, loop.loop.regions["body"]
        if any(limit.node.graph is node.regions["cond"] for limit in loop.limits):
            raise Declined("its condition computes its number of steps")
        items = [loop.item_written(position, loop.count(build)) for position in loop.others]
        steps = functools.reduce(build.smaller, (build.lengths(limit)[0] for limit in loop.limits))
        count, outer = build.scalar(steps), build.graph
        varying: dict[int, Padded] = {}  # those of the items whose length varies

        def step(inside: Builder, rows: list[Value], state: list[Value], number: Value) -> StepResult:
            build.graph = inside.graph
            is_real = build.op("Less", number, count) if steps.varies else None
            for index in loop.indices:
                build.outside[index] = build.cast(number, index.dtype)
            written = self._copy_region(body, items, is_real)
            varying.update((at, each) for at, each in enumerate(written) if isinstance(each, Padded))
            if varying and (steps.varies or not all(each.room for each in varying.values())):
                raise Declined("the length of what each step writes varies")
            return StepResult([], [*map(tensor_of, written), *(build.scalar(each.length) for each in varying.values())])

        try:
            room = build.constant(bound(steps), "int32") if steps.varies else count
            _, stacked = scan(Builder(outer, node.name), [], [], step, room)
        finally:
            build.graph = outer
        outputs: dict[int, Operand] = {
            position: loop.final_counter(position, count, build) for position in loop.counters
        }
        for position, rows in zip(loop.others, stacked):
            outputs[position] = Padded(rows, steps) if steps.varies else build.op("TensorListFromTensor", rows, -1)
        for (at, item), lengths in zip(varying.items(), stacked[len(items) :]):
            # A list can only be stacked if its items are equally long, and no other op has a rule for this twin.
            length = build.counted(build.op("Maximum", build.op("Max", lengths, 0), 0), item.room)
            outputs[loop.others[at]] = Padded(stacked[at], length, item.axis + 1)
        return [outputs[position] for position in range(len(node.outputs))]

    def _copy_region(self, region: Graph, wanted: Sequence[Value], taken: Value | None = None) -> list[Operand]:
        """Copy what a region's values need to where the builder is. The results count only if `taken` is true."""

        def inside(values: Sequence[Value]) -> list[Node]:
            return [value.node for value in values if value.node in region.members]

        outer = self.guards
        if outer:
            taken = self.build.op("LogicalAnd", outer.taken, taken) if taken else outer.taken
        if taken:
            facts = outer.facts if outer else SizeFacts(self.model)
            self.guards = GuardBuilder(self.build.graph, self.build.name, facts, taken)
        try:
            for node in postorder(inside(wanted), lambda each: inside(operands(each))):
                for old, new in zip(node.outputs, self._copy_node(node)):
                    self.record(old, new, self.build.outside)
        finally:
            self.guards = outer
        return [self._operand(value) for value in wanted]

    def _starts_chain(self, node: Node) -> bool:
        return makes_open_length(node) and node.output in self.dependence.shaped_by_data

    def _copy_node(self, node: Node) -> Sequence[Operand]:
        """The copy runs even when its branch is not taken, so it must be safe on any data."""
        inputs = [self._operand(value) for value in operands(node)]
        has_own_rule = node.op in NMS or node.op in ("If", "TensorListGetItem") or self._starts_chain(node)
        if has_own_rule or any(isinstance(each, Padded) for each in inputs):
            return self.apply_rule(node)
        if not is_pure(node.op):
            raise Declined(f"node '{node.name}' ({node.op}) can't run outside its branch")
        tensors = [tensor_of(each) for each in inputs]
        if node.op == "GatherV2" and node.inputs[2].known == 0 and not node.attrs["batch_dims"]:
            return [self.build.take(tensors[0], tensors[1], 0)]
        if self.guards is None:
            return self.build.like(node, tensors)
        try:
            return add_guarded(node, tensors, self.guards)
        except Declined as why:
            raise Declined(f"node '{node.name}' ({node.op}) may fail where its branch is not taken: {why}") from None


def _same_fixed_shape(a: Value, b: Value) -> bool:
    return a.static_shape is not None and a.static_shape == b.static_shape
