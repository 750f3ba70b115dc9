"""What can be proved of a model's tensors: their sizes as formulas, and which follow from sizes alone."""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from trtprep.graph.ir import Node, Value
from trtprep.graph.kinds import ADD, MOVES_DATA
from trtprep.graph.model import Model
from trtprep.graph.order import postorder
from trtprep.options.named_sizes import BATCH, Axis
from trtprep.options.shapes import Sum
from trtprep.passes.branches.formulas import Formula, either, larger, number, product, smaller, unknown
from trtprep.passes.branches.size_rules import SIZE_RULES, NotKnown, Sizes
from trtprep.passes.loops.shape_rules import SHAPE_QUERIES
from trtprep.tfbridge.contents import entries_of
from trtprep.tfbridge.kernels import RunError, evaluate
from trtprep.tfbridge.ops import is_pure

_ARITHMETIC: dict[str, Callable[[Formula, Formula], Formula]] = {
    **dict.fromkeys(ADD, operator.add),
    "Sub": operator.sub,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "FloorMod": operator.mod,
    "Minimum": smaller,
    "Maximum": larger,
}


class Fact(NamedTuple):
    sizes: list[Formula] | None  # None is an unknown rank
    entries: list[Formula] | None  # the elements of a small integer tensor
    follows_from_sizes: bool


class SizeFacts:
    """Works out facts when they are asked for. An open size of an input is taken to be at least its range's least.

    The batch is only taken to be at least 1, since `trtprep build` may move its range. Tied axes share their unknowns.
    """

    def __init__(self, model: Model) -> None:
        self._facts: dict[Value, Fact] = {}
        sizes = model.open_sizes(guess=1)
        self.named = {
            name: unknown(name, each.min if sizes.position_of(name) and name != BATCH else min(each.min, 1))
            for name, each in sizes.ranges.items()
        }
        self._record_inputs(model, sizes.axes)

    def _record_inputs(self, model: Model, axes: Mapping[Axis, Sum]) -> None:
        for name, value in model.inputs.items():
            totals = (axes.get(Axis(name, position)) for position in range(value.rank or 0))
            self._record(value, [total and self._formula(total) for total in totals])

    def _formula(self, total: Sum) -> Formula:
        return sum((self.named[name] for name in total.names), number(total.offset))

    def sizes(self, value: Value) -> list[Formula]:
        if (sizes := self._fact(value).sizes) is None:
            raise NotKnown
        return list(sizes)

    def entries(self, value: Value) -> list[Formula]:
        """Return the elements of a small integer tensor, flattened."""
        if (entries := self._fact(value).entries) is None:
            raise NotKnown
        return list(entries)

    def follows_from_sizes(self, value: Value) -> bool:
        """Is the value computed from constants and shapes alone, so that TensorRT knows it before it runs?"""
        return self._fact(value).follows_from_sizes

    def have_same_shape(self, a: Value, b: Value) -> bool:
        return a.rank is not None and self._fact(a).sizes == self._fact(b).sizes

    def assume_same_shape(self, param: Value, initial: Value) -> None:
        """Give a loop's parameter the sizes of its first value. The caller must check that the body keeps them."""
        self._record(param, self._fact(initial).sizes or ())

    def keeps_shape(self, param: Value, result: Value) -> bool:
        """Does a loop's body hand on the sizes that it gets? Of a list that starts empty, only the length counts."""
        before, after = self._fact(param).sizes, self._fact(result).sizes
        return before is not None and after is not None and before == after[: len(before)]

    def _fact(self, value: Value) -> Fact:
        def pending(values: Sequence[Value]) -> list[Node]:
            return [each.node for each in values if each not in self._facts]

        for node in postorder(pending([value]), lambda each: pending(each.inputs)):
            if node.output not in self._facts:
                self._work_out(node)
        return self._facts[value]

    def _work_out(self, node: Node) -> None:
        owner = node.graph.owner
        if node.op == "Input" and owner and owner.op == "While":
            self._work_out_params(owner)
        if node.op == "If":
            self._work_out_if(node)
        elif node.op == "While":
            body = node.regions["body"]
            for output, param, result in zip(node.outputs, body.params, body.results):
                written = result if output.dtype == "variant" and self.keeps_shape(param, result) else param
                self._record(output, self._fact(written).sizes or ())
        elif node.output not in self._facts:
            sizes: Sizes = ()
            entries: Sequence[list[Formula] | None] = [None] * len(node.outputs)
            with contextlib.suppress(NotKnown):
                if node.op in SIZE_RULES and not all(value.static_shape is not None for value in node.outputs):
                    sizes = SIZE_RULES[node.op](node, self)
            with contextlib.suppress(NotKnown, RunError):
                if all(value.known is None and entries_of(value) for value in node.outputs):
                    entries = self._entries_of_results(node)
            is_computed = is_pure(node.op) and all(map(self.follows_from_sizes, node.inputs))
            for value, each in zip(node.outputs, entries):
                self._record(value, sizes, each, is_computed or node.op in SHAPE_QUERIES)

    def _work_out_if(self, node: Node) -> None:
        for output, a, b in zip(node.outputs, *(region.results for region in node.regions.values())):
            pairs = zip(self._fact(a).sizes or (), self._fact(b).sizes or ())
            self._record(output, [either((output, axis), *pair) for axis, pair in enumerate(pairs)])

    def _work_out_params(self, loop: Node) -> None:
        """Assume that the carried values keep their sizes, and try again without each one that may not."""
        body, cond = loop.regions["body"], loop.regions["cond"]
        assumed = {param: self._fact(initial).sizes or [] for param, initial in zip(body.params, loop.inputs)}
        count_before = len(self._facts)
        while True:
            for param, twin in zip(body.params, cond.params):
                self._record(param, assumed.get(param, ()))
                self._record(twin, assumed.get(param, ()))
            carried = zip(body.params, body.results)
            changing = [param for param, result in carried if param in assumed and not self.keeps_shape(param, result)]
            if not changing:
                return
            for param in changing:
                del assumed[param]
            while len(self._facts) > count_before:
                self._facts.popitem()

    def _record(
        self, value: Value, sizes: Sizes, entries: list[Formula] | None = None, follows_from_sizes: bool = False
    ) -> None:
        """Store what was found, together with what shape inference knows. All else becomes a new unknown."""
        shape = value.shape
        if value.dtype == "variant" and sizes:
            shape = (None,) * len(sizes)
        complete = None
        if shape is not None:
            found = sizes if len(sizes) == len(shape) else [None] * len(shape)
            complete = [
                number(fixed) if fixed is not None else size or unknown((value, axis))
                for axis, (fixed, size) in enumerate(zip(shape, found))
            ]
        if entries is None and (inferred := entries_of(value)) is not None:
            entries = [
                number(entry) if isinstance(entry, int) else unknown((value, "entry", position), None)
                for position, entry in enumerate(inferred)
            ]
        self._facts[value] = Fact(complete, entries, follows_from_sizes or value.known is not None)

    def _entries_of_results(self, node: Node) -> list[list[Formula]]:
        if node.op in ("Shape", "ShapeN"):
            return [self.sizes(value) for value in node.inputs]
        if node.op == "Size":
            return [[product(self.sizes(node.inputs[0]))]]
        if node.op == "TensorListLength":
            return [self.sizes(node.inputs[0])[:1]]
        if node.op == "Cast":
            return [self.entries(node.inputs[0])]
        if node.op == "Neg":
            return [[entry * -1 for entry in self.entries(node.inputs[0])]]
        count = math.prod(node.output.static_shape or ())
        if node.op == "Prod" and count == 1:
            return [[product(self.entries(node.inputs[0]))]]
        if node.op in _ARITHMETIC:
            operands = [self._spread_entries(value, count) for value in node.inputs]
            return [list(map(_ARITHMETIC[node.op], *operands))]
        if node.op == "SelectV2" and node.inputs[0].rank == 0:
            choices = zip(*(self._spread_entries(value, count) for value in node.inputs[1:]))
            return [[either((node.inputs[0], a), a, b) for a, b in choices]]
        return self._moved_entries(node)

    def _spread_entries(self, value: Value, count: int) -> list[Formula]:
        """Return an operand's entries for an elementwise op with `count` results."""
        entries = self.entries(value)
        if len(entries) not in (1, count):
            raise NotKnown
        return entries * (count // len(entries))

    def _moved_entries(self, node: Node) -> list[list[Formula]]:
        """Run an op that only moves elements on their places in a pool, to see where each ends up."""
        if node.op not in MOVES_DATA:
            raise NotKnown
        pool = [number(0)]  # what padding adds
        arrays = []
        for position, value in enumerate(node.inputs):
            if position in range(len(node.inputs))[MOVES_DATA[node.op]]:
                entries = self.entries(value)
                arrays.append(
                    np.arange(len(pool), len(pool) + len(entries), dtype=value.dtype).reshape(value.static_shape or ())
                )
                pool += entries
            elif value.known is None:
                raise NotKnown
            else:
                arrays.append(value.known)
        return [[pool[place] for place in moved.ravel()] for moved in evaluate(node.op, node.attrs, arrays)]
