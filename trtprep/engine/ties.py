"""Sizes that are tied across inputs, such as a mask that is one longer than a cache.

A tied axis is the sum of some named sizes and an offset. Knowing some axes gives the named sizes, and so the others.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from trtprep.errors import InputError
from trtprep.report.model import Tensor

Shapes = Mapping[str, Sequence[int]]


class Axis(NamedTuple):
    """One axis of an input, and what its size is the sum of."""

    input: str
    position: int
    sizes: tuple[str, ...]
    offset: int = 0

    @property
    def formula(self) -> str:
        return "+".join(self.sizes) + (f"{self.offset:+}" if self.offset else "")

    def size_at(self, named: Mapping[str, int]) -> int:
        return sum(named[name] for name in self.sizes) + self.offset

    def __str__(self) -> str:
        return f"axis {self.position} of '{self.input}'"


def tied_axes(inputs: Iterable[Tensor]) -> list[Axis]:
    axes = []
    for tensor in inputs:
        for position in sorted({tie["axis"] for tie in tensor.ties}):
            terms = [tie for tie in tensor.ties if tie["axis"] == position]
            sizes = tuple(term["size"] for term in terms)
            axes.append(Axis(tensor.name, position, sizes, sum(term["offset"] for term in terms)))
    return axes


def check_ties(axes: Iterable[Axis], shapes: Shapes) -> None:
    """Raise `InputError`, naming the inputs, if these shapes break a tie."""
    named_sizes({axis: shapes[axis.input][axis.position] for axis in axes})


def named_sizes(known: Mapping[Axis, int]) -> dict[str, int]:
    """Return the named sizes that follow from these axes. Raise `InputError` if the axes contradict each other."""
    named: dict[str, int] = {}
    origins: dict[str, list[Axis]] = {}  # the axes that each size was worked out from
    waiting = list(known)
    while solvable := [axis for axis in waiting if len(set(axis.sizes) - named.keys()) <= 1]:
        axis = min(solvable, key=lambda each: len(each.sizes))
        waiting.remove(axis)
        involved = [origin for name in axis.sizes for origin in origins.get(name, [])] + [axis]
        if unknown := [name for name in axis.sizes if name not in named]:
            rest = axis.size_at(named | {unknown[0]: 0})
            named[unknown[0]] = (known[axis] - rest) // len(unknown)  # a sum may hold one name twice
            origins[unknown[0]] = involved
        if axis.size_at(named) != known[axis]:
            facts = ", ".join(f"{each} ({each.formula}) is {known[each]}" for each in dict.fromkeys(involved))
            raise InputError(
                f"the inputs don't fit each other: {facts}.", f"With those sizes, {axis} must be {axis.size_at(named)}."
            )
    return named
