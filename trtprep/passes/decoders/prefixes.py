"""Stand-ins of fixed shape for the tensors of a loop's body whose sizes grow from step to step.

Each stand-in has the shape that its tensor has at the loop's last step. Along an axis that grows, the real entries come
first, and the rest is padding that may hold anything. Any number of axes may grow, as both do in self-attention.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from trtprep.graph.ir import Graph, Value
from trtprep.graph.kinds import ADD, MOVES_DATA, ops
from trtprep.graph.order import postorder
from trtprep.passes.decoders.growth import StepShapes
from trtprep.passes.loops.analysis import Declined
from trtprep.tfbridge.builder import Builder, Operand
from trtprep.tfbridge.contents import entries_of
from trtprep.tfbridge.size_grid import READS_SHAPE

# Sizes that these compute from a counter don't go up and down, so a few steps show where they are largest.
_COMPUTES_SIZES = ADD | MOVES_DATA.keys() | ops("Sub Mul Neg Cast Minimum Maximum Prod FloorDiv Less Greater")
_MERGED = "it works along an axis into which a growing one was merged"


@dataclass(frozen=True)
class Factor:
    """A growing length that a reshape has merged into an axis. `outer` and `length` have a number for each probe."""

    outer: tuple[int, ...]  # the product of the sizes that were merged in before it
    length: tuple[int, ...]
    origin: tuple[Value, int] = field(compare=False)  # a tensor and its axis that have this length alone


def constant_entry(vector: Value, position: int) -> int | None:
    """Return one element of a small tensor of integers, if it is known before run time."""
    entries = entries_of(vector)
    entry = entries[position] if entries else None
    return entry if isinstance(entry, int) else None


class Prefixes(Builder):
    """Adds the nodes of the new body, and knows what stands for each value of the old one."""

    def __init__(self, graph: Graph, old_body: Graph, probes: StepShapes, steps_left: Value) -> None:
        """`steps_left` is the scalar that says how many steps may follow the current one."""
        super().__init__(graph)
        self.probes = probes
        self.stand_ins: dict[Value, Value | Declined] = {}  # a refusal counts only if something needs that value
        self.at_last_step: dict[Value, Value] = {}
        self.merged: dict[tuple[Value, int], list[Factor]] = {}  # by value and axis
        self._old_body = old_body
        self._steps_left = steps_left
        self._uneven_shortfalls: dict[tuple[int, ...], Value] = {}

    def is_inside(self, value: Value) -> bool:
        return self._old_body in value.node.graph.enclosing()

    def of(self, value: Value) -> Value:
        """Return the stand-in. One for a size or a counter holds the real number."""
        found = self.stand_ins[value] if self.is_inside(value) else value
        if isinstance(found, Declined):
            raise found
        return found

    def largest(self, sizes: Value) -> Value:
        """Return what a tensor of sizes holds at the last step. That gives the stand-ins their shapes."""

        def needs(value: Value) -> Iterable[Value]:
            is_done = value in self.at_last_step or not self.is_inside(value) or value.op in READS_SHAPE
            return () if is_done else value.node.inputs

        for value in postorder([sizes], needs):
            if value not in self.at_last_step and self.is_inside(value):
                self.at_last_step[value] = self._compute_largest(value)
        return self.at_last_step.get(sizes, sizes)

    def _compute_largest(self, value: Value) -> Value:
        node = value.node
        build = Builder(self._new_graph_of(value), node.name)
        if node.op in READS_SHAPE:
            return build.like(node, [self.of(each) for each in node.inputs])[value.index]
        if node.op not in _COMPUTES_SIZES:
            raise Declined(f"a size depends on '{value.name}', which does not rise evenly with the steps")
        return build.like(node, [self.at_last_step.get(each, each) for each in node.inputs])[value.index]

    def _new_graph_of(self, value: Value) -> Graph:
        """Return the counterpart of the region that a value is in. That is the current one, or one around it."""
        depth = len(list(value.node.graph.enclosing()))
        return list(self.graph.enclosing())[-depth]

    def growing(self, value: Value) -> list[int]:
        """Return the axes of a value of the old body that grow."""
        return list(self.probes.shortfalls(value))

    def rank(self, value: Value) -> int:
        if (rank := self.of(value).rank) is None:
            raise Declined(f"the rank of '{value.name}' is unknown")
        return rank

    def is_prefix(self, value: Value, axis: int) -> bool:
        """Do the real entries come first along this axis? They don't where a batch was merged in before a length."""
        factors = self.merged.get((value, axis), [])
        return len(factors) <= 1 and all(set(factor.outer) == {1} for factor in factors)

    def shortfall(self, value: Value, axis: int) -> Value:
        """Add the number of entries of padding along an axis."""
        at_probes = self.probes.shortfalls(value).get(axis)
        if at_probes is None:
            return self.constant(0, "int32")
        self.require_prefixes(value, [axis])
        steps_left = np.array(self.probes.steps_left)
        rate = max(at_probes) // steps_left.max()
        if np.array_equal(at_probes, rate * steps_left):
            return self.op("Mul", self._steps_left, int(rate))
        found = self._uneven_shortfalls.get(at_probes)
        if found is None or found.node.graph not in self.graph.enclosing():
            raise Declined(f"the size of '{value.name}' does not rise evenly with the steps")
        return found

    def note_shortfall(self, value: Value, axis: int, shortfall: Value) -> None:
        """Keep the padding of an axis that may stop growing, as a sliding window does, for all that grow like it."""
        if at_probes := self.probes.shortfalls(value).get(axis):
            self._uneven_shortfalls.setdefault(at_probes, shortfall)

    def room(self, stand_in: Value, axis: int) -> Value:
        """Add the size of an axis with its padding."""
        return self.element(self.op("Shape", stand_in), axis)

    def length(self, value: Value, axis: int) -> Value:
        """Add the real size of an axis."""
        room = self.room(self.of(value), axis)
        return self.op("Sub", room, self.shortfall(value, axis)) if axis in self.growing(value) else room

    def element(self, vector: Value, position: int) -> Value:
        """Add one element of a tensor of integers, as an int32 scalar."""
        if (entry := constant_entry(vector, position)) is not None:
            return self.constant(np.clip(entry, -(2**31), 2**31 - 1), "int32")
        return self.cast(self.op("GatherV2", self.op("Reshape", vector, [-1]), position, 0), "int32")

    def places(self, count: Value, axis: int, rank: int) -> Value:
        """Add 0, 1, 2 and so on, shaped to broadcast along one axis of a tensor of this rank."""
        return self.op("Reshape", self.op("Range", 0, count, 1), [-1] + [1] * (rank - axis - 1))

    def is_real(self, value: Value, axis: int) -> Value:
        """Add a mask that broadcasts against the stand-in, and is false on the padding of one axis."""
        places = self.places(self.room(self.of(value), axis), axis, self.rank(value))
        if self.is_prefix(value, axis):
            return self.op("Less", places, self.length(value, axis))
        factor, *others = self.merged[value, axis]
        sizes = self.probes.shapes(value)[:, axis]
        if others or not np.array_equal(sizes, np.multiply(factor.outer, factor.length)):
            raise Declined(_MERGED)
        origin, origin_axis = factor.origin
        places_in_run = self.op("FloorMod", places, self.room(self.of(origin), origin_axis))
        return self.op("Less", places_in_run, self.length(origin, origin_axis))

    def filled(self, value: Value, axes: Iterable[int], filler: Operand) -> Value:
        """Return the stand-in with `filler` in the padding of those of these axes that grow."""
        stand_in = self.of(value)
        masks = [self.is_real(value, axis) for axis in sorted(set(axes).intersection(self.growing(value)))]
        if not masks:
            return stand_in
        is_real = functools.reduce(lambda a, b: self.op("LogicalAnd", a, b), masks)
        scalar = filler if isinstance(filler, Value) else self.constant(filler, value.dtype)
        return self.op("SelectV2", is_real, stand_in, scalar)

    def require_prefixes(self, value: Value, axes: Iterable[int]) -> None:
        """Decline an op that counts places along an axis in which padding lies between the real entries."""
        if not all(self.is_prefix(value, axis) for axis in axes):
            raise Declined(_MERGED)

    def clipped(self, numbers: Value, least: Operand, most: Operand) -> Value:
        return self.op("Maximum", self.op("Minimum", numbers, most), least)

    def take(self, stand_in: Value, places: Value, axis: int) -> Value:
        """Gather along an axis. Places past its ends are for padding, so any entry does for them."""
        last = self.op("Sub", self.room(stand_in, axis), 1)
        return self.op("GatherV2", stand_in, self.clipped(places, 0, last), axis)
