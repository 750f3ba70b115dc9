"""Follow the entries that a mask picks from a dense tensor, without ever packing them together.

A list of entries such as  table[ids[mask]]  is held as  table[ids]  and the mask. It has a "slot" for each element of
the dense tensor, and the slots that the mask leaves out may hold anything. So its shape follows from the inputs'.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from trtprep.graph.ir import Node, Value
from trtprep.passes.lengths.arithmetic import Length
from trtprep.passes.lengths.dependence import Dependence
from trtprep.passes.lengths.padded import PaddingBuilder, shape_of
from trtprep.passes.loops.analysis import Declined


@dataclass(frozen=True, eq=False)
class Slots:
    """Which slots hold an entry. Two lists with the same `Slots` object match entry by entry."""

    mask: Value  # a vector
    filled_rows: Length | None = None  # if the slots are cut into this many rows, then each row has an entry
    distinct_of: Slots | None = None  # the list is a tf.unique of one with those slots, and still has its repeats
    is_in_order: bool = True  # the entries come in the order of their slots


class Coordinates(NamedTuple):
    """Says that a list holds its slots' own indices along `axes`, if the slots are laid out with these sizes.

    For slots that are not in order, it only says which axes of a sparse tensor of that shape the list holds.
    """

    sizes: Sequence[Length]
    axes: Sequence[int]


class Listed(NamedTuple):
    """Stands for  values[slots.mask]."""

    slots: Slots
    values: Value
    coordinates: Coordinates | None = None


class Masks:
    """The `Listed` forms that have been found, and ways to add the nodes that work on them."""

    def __init__(self, build: PaddingBuilder, dependence: Dependence) -> None:
        self.build = build
        self.dependence = dependence
        # The result of an op on lists with different slots has a form for each, in case the other is broadcast.
        self.forms: dict[Value, list[Listed]] = {}
        self.empty_rows: dict[Node, Value] = {}  # of each op that fills them
        self._slots: dict[Hashable, Slots] = {}

    def only(self, value: Value) -> Listed:
        """Return the one form of a value, or decline."""
        if len(self.forms.get(value, ())) != 1:
            raise Declined("its entries were not picked by one mask")
        return self.forms[value][0]

    def in_slots(self, value: Value, slots: Slots) -> Value:
        """Return a list's entries in the slots of another, which must be as long unless this one has a single entry."""
        for form in self.forms.get(value, ()):
            if form.slots is slots:
                return form.values
        listed, build = self.only(value), self.build
        if not (listed.slots.is_in_order and slots.is_in_order):
            raise Declined("the order of its entries is not known")
        found = build.true_places(listed.slots.mask)
        numbers = build.op("Minimum", self.numbers(slots), build.scalar(found.length - Length(1)))
        return build.take(listed.values, build.take(found.value, numbers, 0), 0)

    def numbers(self, slots: Slots) -> Value:
        """Return, for each slot, how many entries come before it."""
        return self.build.op("Cumsum", self.build.cast(slots.mask, "int32"), 0, exclusive=True)

    def slots(self, key: Hashable, mask: Value, filled_rows: Length | None = None, is_in_order: bool = True) -> Slots:
        """Return the same slots for all lists that are picked in the same way."""
        if key not in self._slots:
            self._slots[key] = Slots(self.build.op("Reshape", mask, [-1]), filled_rows, is_in_order=is_in_order)
        return self._slots[key]

    def indices(self, slots: Slots, sizes: Sequence[Length]) -> Listed:
        """Return the list of the slots' indices in a tensor of these sizes."""
        build = self.build
        places, columns = build.places(slots.mask, 0), []
        for size in map(build.scalar, reversed(sizes[1:])):
            columns.append(build.op("FloorMod", places, size))
            places = build.op("FloorDiv", places, size)
        values = build.cast(build.op("Pack", places, *reversed(columns), axis=1), "int64")
        return Listed(slots, values, Coordinates(sizes, range(len(sizes))))

    def layout(self, indices: Value, shape: Value | None = None) -> tuple[Slots, Sequence[Length]]:
        """Return the slots and their sizes, if these are the slots' own indices, in a tensor of this shape if given."""
        listed = self.only(indices)
        if not listed.coordinates or indices.rank != 2 or not listed.slots.is_in_order:
            raise Declined("its indices were computed")
        sizes, axes = listed.coordinates
        if list(axes) != list(range(len(sizes))) or (shape and not are_equal(sizes, self.build.lengths(shape))):
            raise Declined("its shape is not that of the mask")
        return listed.slots, sizes

    def masked(self, slots: Slots, values: Value, filler: Value | float) -> Value:
        """Put `filler` in the slots that hold no entry."""
        if not isinstance(filler, Value):
            filler = self.build.constant(filler, values.dtype)
        mask = self.build.op("Reshape", slots.mask, [-1] + [1] * (len(shape_of(values)) - 1))
        return self.build.op("SelectV2", mask, values, filler)

    def as_rows(self, values: Value, sizes: Sequence[Length]) -> Value:
        """Reshape the slots to [rows, slots of one row], and keep the axes after them."""
        build = self.build
        height, *others = map(build.scalar, sizes)
        entry = [build.size(values, axis) for axis in range(1, len(shape_of(values)))]
        return build.op("Reshape", values, build.op("Pack", height, build.product(others), *entry))


def are_equal(a: Sequence[Length], b: Sequence[Length]) -> bool:
    return len(a) == len(b) and all(map(Length.equals, a, b))
