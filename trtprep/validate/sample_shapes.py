"""Choose the input shapes to check a model on, so that a fault at any size of its profile is likely to show."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from trtprep.graph.model import Model
from trtprep.options.named_sizes import Axis
from trtprep.options.profile import CORNERS, Corner
from trtprep.options.shapes import Range, format_shape
from trtprep.tfbridge.shapes import ShapeError, infer_graph

Shapes = dict[str, tuple[int, ...]]  # for each input

# The memory cap, in elements: of any one tensor that a sample leads to, and of all those together.
MOST_IN_A_TENSOR = 2**26
MOST_IN_A_RUN = 2**31
_RANDOM_BUDGET = 2**27  # elements, for all random shapes together
_MOST_RANDOM = 64
_COST_OF_A_NODE = 20_000  # as many elements take as long as starting one op does
_STEPS_OF_A_LOOP = 20  # a guess, for the cost


class Work(NamedTuple):
    """What one run of a model takes, in elements."""

    largest: int
    total: int
    cost: int  # stands for the time: it also counts the ops, and the steps of loops

    @property
    def fits(self) -> bool:
        return self.largest <= MOST_IN_A_TENSOR and self.total <= MOST_IN_A_RUN


def corner(model: Model, which: Corner) -> Shapes:
    """Return the smallest, tuned or largest shape of each input whose sizes all have a range."""
    bounded = {name: ranges for name, ranges in model.ranges.items() if None not in ranges and name in model.inputs}
    return {name: tuple(getattr(size, which) for size in ranges) for name, ranges in bounded.items()}


def sized_copy(model: Model, shapes: Shapes) -> Model | None:
    """Return a copy whose tensors have the shapes that these inputs lead to, or None if a node can't take them."""
    sized = model.copy()
    for name, shape in shapes.items():
        sized.inputs[name].shape = shape
    try:
        infer_graph(sized.graph)
    except ShapeError:
        return None
    return sized


def describe_shapes(shapes: Mapping[str, tuple[int, ...]]) -> str:
    return ", ".join(f"{name}={format_shape(shape)}" for name, shape in shapes.items())


def takes(model: Model, shapes: Mapping[str, tuple[int, ...]]) -> bool:
    """Do these shapes lie within the model's ranges?"""
    pairs = (pair for name, shape in shapes.items() for pair in zip(shape, model.ranges.get(name, ())))
    return all(sizes is None or sizes.min <= size <= sizes.max for size, sizes in pairs)


class _Group(NamedTuple):
    """Named sizes with one range and at one position, such as the batches of two inputs that no node ties."""

    position: int
    sizes: Range
    names: list[str]

    def at(self, size: int) -> dict[str, int]:
        return dict.fromkeys(self.names, size)


class ShapePlan:
    """The shapes to try in all of a model's profiles. `base` has the inputs, and the sizes of axes without a range."""

    def __init__(self, model: Model, base: Shapes) -> None:
        self._model = model
        self._works: dict[str, Work | None] = {}
        self.profiles = [ProfilePlan(each, base, self.work) for each in model.profiles()]
        self.smallest = self.profiles[0].smallest

    def work(self, shapes: Shapes) -> Work | None:
        """Return None if the model can't take these shapes."""
        key = describe_shapes(shapes)
        if key not in self._works:
            sized = sized_copy(self._model, shapes)
            self._works[key] = _work_of(sized) if sized else None
        return self._works[key]

    def fits(self, shapes: Shapes) -> bool:
        return self.profiles[0].fits(shapes)

    @property
    def is_capped(self) -> bool:
        return any(profile.is_capped for profile in self.profiles)

    @property
    def biggest(self) -> list[Shapes]:
        return [shapes for profile in self.profiles for shapes in profile.biggest]

    def further(self) -> list[Shapes]:
        shapes = []
        for profile in self.profiles:
            if len(self.profiles) > 1:
                shapes += [each for each in profile.corners.values() if not profile.is_capped or self.fits(each)]
            shapes += profile.further(_RANDOM_BUDGET // len(self.profiles))
        return list({describe_shapes(each): each for each in shapes}.values())

    def with_size(self, size: int, others: Shapes) -> Iterator[Shapes]:
        """Yield `others` with each group of sizes in turn at this size, where its range has it."""
        return (shapes for profile in self.profiles for shapes in profile.with_size(size, others))

    def keeps_ties(self, shapes: Shapes) -> bool:
        """Are the sizes equal that may be tied, though the graph did not show it?"""
        holding = [profile for profile in self.profiles if takes(profile.model, shapes)]
        return any(profile.keeps_ties(shapes) for profile in holding or self.profiles)


class ProfilePlan:
    """The shapes to try in one profile. Tied axes keep their ties, and the sizes of a group mostly move together."""

    def __init__(self, model: Model, base: Shapes, work: Callable[[Shapes], Work | None]) -> None:
        self.model, self._work = model, work
        self._named = named = model.open_sizes()
        self._ranges = named.ranges if base else {}
        self._base = base | {name: shape for name, shape in corner(model, "min").items() if name in base}
        alike = named.alike() if base else []
        self.groups = [_Group(named.position_of(names[0]), self._ranges[names[0]], names) for names in alike]
        self.corners = {
            which: self._with({name: getattr(sizes, which) for name, sizes in self._ranges.items()})
            for which in CORNERS
        }
        self.smallest, self.largest = self.corners["min"], self.corners["max"]
        self.cut_short: dict[Axis, int] = {}  # the most that fitted, for each axis whose largest size did not

    def fits(self, shapes: Shapes) -> bool:
        work = self._work(shapes)
        return work is not None and work.fits

    @functools.cached_property
    def is_capped(self) -> bool:
        return bool(self.groups) and not self.fits(self.largest)

    @functools.cached_property
    def biggest(self) -> list[Shapes]:
        """Return the largest shapes, or if those pass the cap, as much of them at a time as fits."""
        if not self.is_capped:
            return [self.largest] if self.groups else []
        but_batch = self._with({name: each.sizes.max for each in self.groups if each.position for name in each.names})
        found = [but_batch] if self.fits(but_batch) else []
        for group in self.groups:
            if not (group.position and found and found[0] is but_batch):
                found += self._as_large_as_fits(group)
        return found

    def further(self, random_budget: int) -> list[Shapes]:
        """Return the largest shapes, odd ones, each size on its own, and random ones if those cost little."""
        planned = [*self.biggest, *self._odd(), *self._each_alone()]
        if self.is_capped:
            return list(filter(self.fits, planned))
        return planned + self._random(random_budget)

    def with_size(self, size: int, others: Shapes) -> Iterator[Shapes]:
        sizes = self._named.sizes_in(others) if takes(self.model, others) else {}
        for group in self.groups:
            # The size that a condition looks at may be an axis that has an offset.
            totals = [total for total in self._named.axes.values() if total.names == (group.names[0],)]
            for each in dict.fromkeys([size, *(size - total.offset for total in totals)]):
                if group.sizes.min <= each <= group.sizes.max:
                    yield self._with(sizes | group.at(each))

    def keeps_ties(self, shapes: Shapes) -> bool:
        sizes = self._named.sizes_in(shapes)
        return all(len({sizes.get(name) for name in group.names}) == 1 for group in self.groups)

    def _with(self, sizes: Mapping[str, int]) -> Shapes:
        """Return the shapes for these sizes, with all others at their smallest."""
        return self._named.shapes_at(
            {name: sizes.get(name, each.min) for name, each in self._ranges.items()}, self._base
        )

    def _as_large_as_fits(self, group: _Group) -> list[Shapes]:
        size = group.sizes.max
        while size > group.sizes.min:
            work = self._work(shapes := self._with(group.at(size)))
            if work is None:  # the model ties these sizes to others
                break
            if work.fits:
                return [shapes]
            size = max(size // 2, group.sizes.min)
            smaller = self._with(group.at(size))
            for axis, total in self._named.axes.items():
                if axis.input in smaller and not set(total.names).isdisjoint(group.names):
                    self.cut_short[axis] = smaller[axis.input][axis.position]
        return []

    def _odd(self) -> list[Shapes]:
        """Each group gets another odd size, so that swapped axes and wrong padding show."""
        chosen: dict[str, int] = {}
        for turn, group in enumerate(self.groups):
            if group.position:
                odd = ((group.sizes.min + group.sizes.opt) // 2 + 2 * turn + 1) | 1
                largest_odd = max((group.sizes.max - 1) | 1, group.sizes.min)
                chosen |= group.at(min(odd, largest_odd))
        return [self._with(chosen)] if chosen else []

    def _each_alone(self) -> Iterator[Shapes]:
        for group in self.groups:
            yield self._with(group.at(group.sizes.max))
            if group.sizes.min == 0:  # an empty axis beside full ones, and the first size that is not empty
                yield self._with({name: sizes.max for name, sizes in self._ranges.items()} | group.at(0))
                yield self._with(group.at(1))
            if len(group.names) > 1 and group.sizes.max > 2:
                # A size of 1 would broadcast, which hides whether the sizes are tied.
                low = max(group.sizes.min, 2)
                for name in group.names:
                    yield self._with(group.at(low) | {name: low + 1})

    def _random(self, budget: int) -> list[Shapes]:
        work = self._work(self.largest) if self.groups else None
        count = min(_MOST_RANDOM, budget // work.cost) if work else 0
        random = np.random.default_rng(0)
        # Each group goes through its sizes in a shuffled order, so a short range is covered whole.
        orders: dict[str, np.ndarray] = {}
        for _, sizes, names in self.groups:
            span = sizes.max - sizes.min + 1
            order = np.resize(sizes.min + random.choice(span, min(span, count), replace=False), count)
            orders |= dict.fromkeys(names, order)
        return [self._with({name: int(order[turn]) for name, order in orders.items()}) for turn in range(count)]


def _work_of(sized: Model) -> Work:
    largest = total = cost = 1
    for node in [*(value.node for value in sized.graph.params), *sized.graph.walk()]:
        if node.op in ("Const", "State"):
            continue
        sizes = [math.prod(size or 1 for size in value.shape or ()) for value in node.outputs]
        largest = max([largest, *sizes])
        # A list is written in place, so each op that hands it on adds nothing.
        written = sum(size for size, value in zip(sizes, node.outputs) if value.dtype != "variant")
        is_repeated = any(graph.owner and graph.owner.op == "While" for graph in node.graph.enclosing())
        total += written
        cost += (written + _COST_OF_A_NODE) * (_STEPS_OF_A_LOOP if is_repeated else 1)
    return Work(largest, total, cost)
