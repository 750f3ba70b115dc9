"""Padded tensors, and the builder that the rules add their ops with."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from trtprep.graph.ir import Graph, Node, Size, Value
from trtprep.passes.lengths.arithmetic import Arithmetic, Length, Unknown, with_ceilings
from trtprep.passes.loops.analysis import Declined
from trtprep.tfbridge.builder import Builder

_ZERO = Length(0)
_MOST_RANKED = 3840  # the largest k of TensorRT's TopK
MOST_ROWS = 2**20  # a longer bound counts as none, since padding to it would cost too much


class Padded(NamedTuple):
    """Stands for the first `length` entries of `value` along `axis`. The rest may hold anything, NaN too."""

    value: Value
    length: Length
    axis: int = 0
    is_cut: bool = False  # the length may pass the room, and then only the first entries are there; see first_rows.py

    @property
    def shape(self) -> tuple[int | None, ...]:
        return shape_of(self.value)

    @property
    def room(self) -> int | None:
        """The number of entries with the padding, if that is fixed and holds every real entry."""
        return None if self.is_cut else self.shape[self.axis]


Operand = Padded | Value


def tensor_of(operand: Operand) -> Value:
    return operand.value if isinstance(operand, Padded) else operand


def shape_of(value: Value) -> tuple[int | None, ...]:
    """Return the shape, or decline if even the rank is unknown."""
    if value.shape is None:
        raise Declined("its rank is unknown")
    return value.shape


def whole(operand: Operand) -> Value:
    """Return an operand's tensor, or decline if it is padded."""
    if isinstance(operand, Padded):
        raise Declined("that input must have a fixed length")
    return operand


def fixed(lengths: Sequence[Length]) -> list[int]:
    """Return the lengths as numbers, or decline if one is not constant."""
    if any(each.terms for each in lengths):
        raise Declined("more than one of its sizes is only known at run time")
    return [each.constant for each in lengths]


def bound(length: Length) -> int:
    """Return the room that a length needs, which is at least 1, or decline if there is no bound."""
    if length.high > MOST_ROWS:
        raise Declined("its length has no bound")
    return max(1, int(length.high))


class PaddingBuilder(Builder):
    """A `Builder` that can also compute with lengths and padded tensors."""

    def __init__(self, graph: Graph, arithmetic: Arithmetic) -> None:
        super().__init__(graph)
        self.arithmetic = arithmetic
        self.outside: dict[Value, Value] = {}  # for a value in a branch or a map, its copy
        self.rows_kept: Callable[[Node, Length], int | None] = lambda node, length: None  # where to cut a new twin
        self._derived: dict[Hashable, Length] = {}

    def lengths(self, value: Value) -> list[Length]:
        """Return what is known of each element of a small tensor of integers."""
        return self.arithmetic.of(value)

    def know(self, value: Value, *lengths: Length) -> None:
        """Record what a tensor's elements are, for later calls of `lengths`."""
        self.arithmetic.found[value] = list(lengths)

    def scalar(self, length: Length) -> Value:
        """Add the ops that compute a length, as an int32 scalar."""
        parts = []
        if length.constant != 0 or not length.terms:
            parts.append(self.constant(length.constant, "int32"))
        for unknown, factor in length.terms:
            value = self.outside.get(unknown.value, unknown.value)
            value = self.size(value, unknown.index) if unknown.is_size else self.cast(value, "int32")
            if value.rank:
                value = self.op("GatherV2", self.op("Reshape", value, [-1]), unknown.index, 0)
            parts.append(value if factor == 1 else self.op("Mul", value, factor))
        return functools.reduce(lambda a, b: self.op("AddV2", a, b), parts)

    def counted(self, count: Value, most: float | None) -> Length:
        """Return the length for a scalar that is known to be from 0 to `most`."""
        return Length.of(Unknown(count, index=0, low=0, high=math.inf if most is None else most))

    def counted_up_to(self, count: Value, room: Value) -> Length:
        """Return the length for a scalar from 0 to `room`, which is a scalar that the inputs' shapes decide."""
        if room.known is not None:
            return self.counted(count, int(room.known))
        ceiling = Length.of(Unknown(room, index=0, low=0, high=math.inf, varies=False))
        return Length.of(Unknown(count, index=0, low=0, high=math.inf, ceilings=(ceiling,)))

    def room_for(self, length: Length) -> Value:
        """Add the room that a length needs, which is at least 1 and may be an open size. Decline if there is none."""
        ceiling = length.ceiling
        if length.high <= MOST_ROWS or ceiling is None or ceiling.fixed is not None:
            return self.constant(bound(length), "int32")
        return self.op("Maximum", self.scalar(ceiling), 1)

    def vector(self, lengths: Sequence[Length], position: int | None = None, instead: Value | int = 0) -> Value:
        """Add the lengths as a vector, with `instead` at one position. Decline if the others depend on the data."""
        if any(each.varies for at, each in enumerate(lengths) if at != position):
            raise Declined("the lengths of two of its axes would vary")
        entries = [instead if at == position else self.scalar(each) for at, each in enumerate(lengths)]
        return self.op("Pack", *entries) if entries else self.constant([], "int32")

    def product(self, factors: Sequence[Value]) -> Value:
        """Multiply int32 scalars."""
        return functools.reduce(lambda a, b: self.op("Mul", a, b), factors, self.constant(1, "int32"))

    def smaller(self, a: Length, b: Length) -> Length:
        """Return the minimum of two lengths, both of which must be at least 0."""
        if (a - b).high <= 0:
            return a
        if (a - b).low >= 0:
            return b
        key = ("smaller", frozenset({a.key, b.key}))
        most = min(a.high, b.high)
        return self._once(key, lambda: self.op("Minimum", self.scalar(a), self.scalar(b)), most, (a, b))

    def at_most(self, length: Length, most: int) -> Length:
        """Return the same number, which is known to be from 0 to `most`, with those bounds."""
        return self._once(("same", length.key), lambda: self.scalar(length), most, (length,))

    def _once(
        self, key: Hashable, compute: Callable[[], Value], most: float, ceilings: Sequence[Length] = ()
    ) -> Length:
        """Give all results of one computation one unknown, so that they are known to be equal."""
        key = (self.graph, key, most)
        if key not in self._derived:
            self._derived[key] = Length.of(Unknown(compute(), 0, low=0, high=most, ceilings=with_ceilings(ceilings)))
        return self._derived[key]

    def if_negative(self, test: Length, then: Length, most: int | None) -> Length:
        """Return `then` where `test` is below 0, and else `test`, given that the result is from 0 to `most`."""
        if test.high < 0:
            return then
        if test.low >= 0:
            return test

        def chosen() -> Value:
            number = self.scalar(test)
            return self.op("SelectV2", self.op("Less", number, 0), self.scalar(then), number)

        high = max(then.high, test.high)
        return self._once(("if negative", test.key, then.key), chosen, high if most is None else min(high, most))

    def size(self, value: Value, axis: int) -> Value:
        """Add shape(value)[axis], as a constant if it is fixed."""
        size = value.shape[axis] if value.shape else None
        if size is not None:
            return self.constant(size, "int32")
        return self.op("Squeeze", self.sizes(value, axis, axis + 1))

    def padded(self, operand: Operand, axis: int) -> Padded:
        """View any operand as padded along this axis. A plain tensor's length is then its whole size."""
        if isinstance(operand, Padded):
            if operand.axis != axis:
                raise Declined("the lengths of two of its axes would vary")
            return operand
        size = shape_of(operand)[axis]
        if size is not None:
            return Padded(operand, Length(size), axis)
        return Padded(operand, self.arithmetic.size(Size(operand, axis)), axis)

    def take(self, table: Value, indices: Value, axis: int, batch_dims: int = 0) -> Value:
        """Gather, with the indices clipped into range, since those that come from padding may be anything."""
        last = self.op("Sub", self.size(table, axis), 1)
        inside = self.op("Maximum", self.op("Minimum", self.cast(indices, "int32"), last), 0)
        return self.op("GatherV2", table, inside, axis, batch_dims=batch_dims)

    def places(self, value: Value, axis: int) -> Value:
        """Add 0, 1, 2 and so on, for each entry along an axis."""
        return self.op("Range", 0, self.size(value, axis), 1)

    def reversed(self, padded: Padded) -> Padded:
        """Reverse the real entries. The padding stays at the end."""
        if padded.is_cut:
            raise Declined("it needs the last entry, and the length has no bound")
        sources = self.op("Sub", self.scalar(padded.length - Length(1)), self.places(padded.value, padded.axis))
        return padded._replace(value=self.take(padded.value, sources, padded.axis))

    def true_places(self, mask: Value) -> Padded:
        """Return the places of a vector's true elements, in their order."""
        is_true = self.cast(mask, "int32")
        (room,) = shape_of(is_true)
        if room is not None and room <= _MOST_RANKED:
            # Sort by a key that is 0 for the false elements, and is higher for a true one the earlier it comes.
            keys = self.op("Mul", self.cast(is_true, "float32"), np.arange(room, 0, -1, dtype="float32"))
            places = self.node("TopKV2", [keys, room], {}).outputs[1]
        else:
            places = self.scattered(self.places(mask, 0), self.op("Cumsum", is_true, 0, exclusive=True), mask)
        return Padded(places, self.counted_up_to(self.op("Sum", is_true, 0), self.size(mask, 0)))

    def scattered(self, values: Value, targets: Value, mask: Value, table: Value | None = None) -> Value:
        """Write a vector's values to their targets in `table`, or in zeros of its size, where the mask is true."""
        if table is None:
            table = self.op("ZerosLike", values)
        spare_place = self.size(table, 0)
        targets = self.op("ExpandDims", self.op("SelectV2", mask, targets, spare_place), 1)
        with_spare = self.op("ConcatV2", table, self.constant([0], table.dtype), 0)
        return self.op("StridedSlice", self.op("TensorScatterUpdate", with_spare, targets, values), [0], [-1], [1])

    def with_room(self, padded: Padded, room: Value | int | None, start: Length = _ZERO) -> Padded:
        """Cut or extend the padding, so that the tensor holds `room` entries from `start` on. None keeps its room."""
        if isinstance(room, Value) and room.known is not None:
            room = int(room.known)
        if room in (None, padded.shape[padded.axis]) and start.fixed == 0:
            return padded
        places = self.op("Range", 0, self.size(padded.value, padded.axis) if room is None else room, 1)
        return padded._replace(value=self.take(padded.value, self.op("AddV2", places, self.scalar(start)), padded.axis))

    def with_more_room(self, padded: Padded, extra: int) -> Padded:
        """Add this many entries of padding."""
        pads = [[0, extra if axis == padded.axis else 0] for axis in range(len(padded.shape))]
        return padded._replace(value=self.op("Pad", padded.value, pads))

    def is_real(self, padded: Padded) -> Value:
        """Return a mask that broadcasts against the tensor, and is false on its padding."""
        mask = self.op("Less", self.places(padded.value, padded.axis), self.scalar(padded.length))
        trailing = len(padded.shape) - padded.axis - 1
        if trailing == 0:
            return mask
        return self.op("Reshape", mask, [-1] + [1] * trailing)

    def filled(self, operand: Operand, filler: Value | float) -> Value:
        """Return an operand's tensor, with `filler` in all of its padding."""
        if not isinstance(operand, Padded):
            return operand
        if not isinstance(filler, Value):
            filler = self.constant(filler, operand.value.dtype)
        return self.op("SelectV2", self.is_real(operand), operand.value, filler)


# A rule computes a node's outputs from its inputs, some of which may be padded, or raises Declined.
Rule = Callable[[Node, list[Operand], PaddingBuilder], Sequence[Operand]]
