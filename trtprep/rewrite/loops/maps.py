"""Replace a map loop by its body, run once on the whole batch."""

from __future__ import annotations

import functools

from trtprep.graph.ir import Graph, Node, Value
from trtprep.graph.order import operands, postorder
from trtprep.rewrite.driver import Editor, rewrite
from trtprep.rewrite.loops.analysis import Map, NotBatchable, analyse
from trtprep.rewrite.loops.lists import count_of
from trtprep.rewrite.loops.operand import BatchBuilder, Operand
from trtprep.rewrite.loops.rules import RULES
from trtprep.rewrite.loops.shape_rules import SHAPE_QUERIES, answer_shape_query
from trtprep.tfbridge.contents import size_of
from trtprep.tfbridge.ops import is_pure
from trtprep.tfbridge.shapes import ShapeError


@rewrite("map loops turned into batched ops", ("While",))
def batch_map_loops(node: Node, editor: Editor) -> list[Value] | None:
    """for i in range(n): y[i] = f(x[i])  becomes  y = f(x), with each op of f applied along axis 0.

    The batch stays open. A loop that is not a map, or that holds an op with no batching rule,
    is left alone, and the reason is kept on it.
    """
    try:
        return _Batcher(node, analyse(node), editor).results()
    except (NotBatchable, ShapeError) as reason:
        node.attrs["kept_because"] = getattr(reason, "cause", str(reason)).rstrip(".")
        return None


class _Batcher:
    def __init__(self, loop: Node, found: Map, editor: Editor) -> None:
        self.loop, self.map, self.body = loop, found, loop.regions["body"]
        self.lifted: dict[Value, Operand] = {}
        self.build = build = BatchBuilder(editor.graph, loop.name, count=editor.constant(0, "int32"))
        limits = [build.cast(self._lift(limit, loop.regions["cond"]).value, "int32") for limit in found.limits]
        distinct = {count_of(limit): limit for limit in limits}.values()
        build.count = functools.reduce(lambda a, b: build.op("Minimum", a, b), distinct)
        self.indices = {self.body.params[position] for position in found.counters}
        for index in self.indices:
            self.lifted[index] = Operand(build.cast(build.op("Range", 0, build.count, 1), index.dtype), batched=True)

    def results(self) -> list[Value]:
        build, results = self.build, []
        for position, output in enumerate(self.loop.outputs):
            if position in self.map.counters:
                results.append(build.cast(build.op("Maximum", build.count, 0), output.dtype))
                continue
            write = self.map.writes[position]
            size = count_of(self.loop.inputs[position].node.inputs[1])
            if size != count_of(build.count) and not (size == 0 and write.attrs["resize_if_index_out_of_bounds"]):
                raise NotBatchable(f"it may not fill the whole list that node '{write.name}' writes")
            items = build.stacked(self._lift(write.inputs[2], self.body))
            build.name = self.loop.name
            results.append(build.op("TensorListFromTensor", items, -1))
        return results

    def _lift(self, value: Value, region: Graph) -> Operand:
        """Return what stands outside the loop for a value inside it."""

        def pending(node: Node) -> list[Node]:
            return [each.node for each in operands(node) if each.node.graph is region and each not in self.lifted]

        if value.node.graph is region and value not in self.lifted:
            for node in postorder([value.node], pending):
                self.build.name = node.name
                try:
                    self.lifted.update(zip(node.outputs, self._lift_node(node)))
                except NotBatchable as reason:
                    raise NotBatchable(f"node '{node.name}' ({node.op}) can't be batched: {reason}") from None
        return self._operand(value)

    def _operand(self, value: Value) -> Operand:
        return self.lifted.get(value) or Operand(value, batched=False)

    def _lift_node(self, node: Node) -> list[Operand]:
        inputs = list(map(self._operand, node.inputs))
        if not is_pure(node.op):
            raise NotBatchable("it is a loop or a branch" if node.regions else "it is not a pure function")
        if not any(operand.batched for operand in inputs):
            return [Operand(value, False) for value in self.build.like(node, [operand.value for operand in inputs])]
        if node.op in SHAPE_QUERIES:
            return [Operand(value, False) for value in answer_shape_query(node, inputs, self.build)]
        if node.op == "TensorListGetItem":
            return [Operand(self._read(node, inputs[0].shared(), inputs[1].value), True)]
        if node.op not in RULES:
            raise NotBatchable("there is no batching rule for this op")
        return [Operand(value, True) for value in RULES[node.op](node, inputs, self.build)]

    def _read(self, node: Node, items: Value, indices: Value) -> Value:
        build = self.build
        if items.op != "TensorListFromTensor":
            raise NotBatchable("its list does not come from one tensor")
        stacked = items.node.inputs[0]
        if node.inputs[1] not in self.indices:
            return build.op("GatherV2", stacked, indices, 0)
        if count_of(build.count) == size_of(stacked, 0):
            return stacked
        return build.op("StridedSlice", stacked, [0], build.op("Pack", build.count), [1])
