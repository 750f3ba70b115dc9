"""Open sizes by name: which axes of the inputs they make up, and their ranges in each optimisation profile.

Axes are tied if they share a name. A name is free: it may take any size of its range, whatever the others are.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from trtprep.options.shapes import Range, Sum, covering

BATCH = "batch"  # the name whose range --batch gives


class Axis(NamedTuple):
    input: str
    position: int

    @property
    def own_name(self) -> str:
        """What its size is called if nothing else names it."""
        return f"{self.input}_dim{self.position}"

    def __str__(self) -> str:
        return f"axis {self.position} of '{self.input}'"


@dataclass(frozen=True)
class NamedSizes:
    axes: Mapping[Axis, Sum] = field(default_factory=dict)
    profiles: tuple[Mapping[str, Range], ...] = ({},)  # a name that has no range yet is in none of them

    @property
    def ranges(self) -> dict[str, Range]:
        """Return the range of each name that covers all profiles."""
        return {name: covering([profile[name] for profile in self.profiles]) for name in self.profiles[0]}

    @property
    def tied(self) -> dict[Axis, Sum]:
        """Return the axes that share a name with another."""
        uses = Counter(name for total in self.axes.values() for name in set(total.names))
        return {axis: total for axis, total in self.axes.items() if any(uses[name] > 1 for name in total.names)}

    @property
    def batch(self) -> Sum | None:
        """Return the size that is called the batch, or else the only one that inputs lead with."""
        if Sum((BATCH,)) in self.axes.values():
            return Sum((BATCH,))
        leading = {total for axis, total in self.axes.items() if axis.position == 0}
        return leading.pop() if len(leading) == 1 else None

    def position_of(self, name: str) -> int:
        """Return the first position at which an input has this size. 0 makes it a batch."""
        return min(axis.position for axis, total in self.axes.items() if name in total.names)

    def alike(self) -> list[list[str]]:
        """Return the names in groups that share a position and a range.

        Those may be tied in a way that the graph did not show, so samples mostly move them together.
        """
        groups: dict[tuple[int, Range], list[str]] = {}
        for name, sizes in self.ranges.items():
            groups.setdefault((self.position_of(name), sizes), []).append(name)
        return list(groups.values())

    def shapes_at(self, sizes: Mapping[str, int], others: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
        """Return the shapes of `others`, with each axis that these sizes make up changed to fit them."""
        found = {axis: total.at(sizes) for axis, total in self.axes.items() if set(total.names) <= set(sizes)}
        return {
            name: tuple(found.get(Axis(name, position), size) for position, size in enumerate(shape))
            for name, shape in others.items()
        }

    def sizes_in(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, int]:
        """Return the size that each name has in these shapes, as far as they tell. The first axis to tell counts."""
        axes = sorted((axis for axis in self.axes if axis.input in shapes), key=lambda axis: len(self.axes[axis].names))
        sizes: dict[str, int] = {}
        for axis in axes * 2:  # a sum may tell one of its names only once a later sum has told another
            rest = self.axes[axis].with_sizes(sizes)
            if len(set(rest.names)) == 1:
                sizes[rest.names[0]] = (shapes[axis.input][axis.position] - rest.offset) // len(rest.names)
        return sizes

    def broken_tie(self, shapes: Mapping[str, tuple[int, ...]]) -> str | None:
        """Return a clause about the first axis of these shapes that does not have the size that its tie gives it."""
        sizes = self.sizes_in(shapes)
        for axis, total in self.axes.items():
            if axis.input not in shapes or not set(total.names) <= set(sizes):
                continue
            found = shapes[axis.input][axis.position]
            if found != total.at(sizes):
                sources = [self._telling(name, shapes) for name in dict.fromkeys(total.names)]
                since = " and ".join(f"{each} ({self.axes[each]}) is {shapes[each[0]][each[1]]}" for each in sources)
                return f"{axis} is {found}, but it is tied to be {total} = {total.at(sizes)}, since {since}"
        return None

    def _telling(self, name: str, shapes: Mapping[str, tuple[int, ...]]) -> Axis:
        axes = [axis for axis, total in self.axes.items() if name in total.names and axis.input in shapes]
        return min(axes, key=lambda axis: len(self.axes[axis].names))

    def pinned(self, sizes: Mapping[str, int]) -> NamedSizes:
        """Return these with some names fixed at one size in every profile."""
        fixed = {name: Range.of(size) for name, size in sizes.items()}
        return NamedSizes(self.axes, tuple({**profile, **fixed} for profile in self.profiles))

    def without_fixed(self) -> NamedSizes:
        """Leave out the names that have only one size or no axis, and the axes that are then fixed."""
        fixed = {name: sizes.min for name, sizes in self.ranges.items() if sizes.min == sizes.max}
        axes = {axis: rest for axis, total in self.axes.items() if (rest := total.with_sizes(fixed)).names}
        used = {name for total in axes.values() for name in total.names}
        return NamedSizes(axes, tuple({name: each[name] for name in each if name in used} for each in self.profiles))

    def renamed(self, names: Mapping[str, str]) -> NamedSizes:
        axes = {
            axis: Sum.of((names.get(name, name) for name in total.names), total.offset)
            for axis, total in self.axes.items()
        }
        profiles = ({names.get(name, name): sizes for name, sizes in each.items()} for each in self.profiles)
        return NamedSizes(axes, tuple(profiles))

    def moved(self, places: Mapping[Axis, Axis]) -> NamedSizes:
        """Follow the inputs to other names, or their axes to other positions."""
        moved = NamedSizes({places[axis]: total for axis, total in self.axes.items()}, self.profiles)
        return moved.renamed({old.own_name: new.own_name for old, new in places.items()})
