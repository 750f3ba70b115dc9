"""Find sizes that a model takes, for the inputs whose shapes it leaves open.

The search starts from a likely size. A node that turns a size down mostly names the one that it wants, so the numbers
in its message are tried next, and a change is kept if the model then fails later than it did.
"""

from __future__ import annotations

import re
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from trtprep.errors import ConversionError
from trtprep.graph.model import Model
from trtprep.options.named_sizes import Axis
from trtprep.options.shapes import DEFAULT_BATCH, Dimensions, Range
from trtprep.options.table import Options
from trtprep.tfbridge.kernels import RunError
from trtprep.tfbridge.shapes import ShapeError, infer_graph
from trtprep.validate.data import feed_shapes
from trtprep.validate.runners import run_graph
from trtprep.validate.samples import STYLES, Sample, feeds_at

Shapes = dict[str, Dimensions]  # None is an open batch
_Axis = tuple[str, int]

_FIRST_SIZES = (224, 32)  # the second is for a model that turns the first down only as a whole, by an assert
_COMMON_SIZES = (256, 299, 128, 112, 96, 64, 48, 32, 28, 16, 8, 512, 1024, 16000)
_CHANNELS = 3
_LEAST_RANK_OF_IMAGES = 4
_RANKS = (2, 4, 3, 1, 5)  # for an input of unknown rank, the likeliest first
_MOST_INFERENCES = 400
_MOST_RUNS = 8
_MOST_SECONDS = 60


class _Fault(NamedTuple):
    place: int  # of the node in running order; past the last if the model fails only when it runs
    reason: str


def fitting_shapes(model: Model, options: Options) -> Iterator[Shapes]:
    """Yield shapes for the open inputs. Shape inference accepts them, and the model ran on them if it could be run."""
    search = _Search(model.copy(), options)
    if options.data and options.data.is_file() and (shapes := search.shapes_of(feed_shapes(options.data))):
        yield shapes
    ranks = _RANKS if any(name not in model.ranges for name in model.inputs) else _RANKS[:1]
    for size in _FIRST_SIZES:
        starts = [search.first_guess(size, rank) for rank in ranks]
        # The rank with which the model gets furthest is the likeliest.
        for start in sorted(starts, key=search.distance):
            if shapes := search.repaired(start):
                yield shapes
                break


class _Search:
    """Overwrites the model's shapes, so give it a copy."""

    def __init__(self, model: Model, options: Options) -> None:
        self.model, self.options = model, options
        self.open = [name for name in model.inputs if name not in model.ranges or None in model.ranges[name]]
        self.places = {node: place for place, node in enumerate(model.graph.walk())}
        self.of_open_size = [value for node in self.places for value in node.outputs if value.static_shape is None]
        self.inferences_left, self.runs_left = _MOST_INFERENCES, _MOST_RUNS
        self.deadline = time.monotonic() + _MOST_SECONDS

    def shapes_of(self, feeds: dict[str, tuple[int, ...]]) -> Shapes | None:
        """Return the shapes of the user's own feeds, if there is one of the right rank for each open input."""
        shapes = {}
        for name in self.open:
            if name not in feeds:
                return None
            known = self._known(name, len(feeds[name]))
            if len(known) != len(feeds[name]):
                return None
            sizes = [size or Range.of(fed) for size, fed in zip(known, feeds[name])]
            shapes[name] = (*known[:1], *sizes[1:])
        return self._with_ties(shapes)

    def first_guess(self, size: int, rank: int) -> Shapes:
        """Give this size to each open axis but the batch and an image's channels. `rank` is for inputs without one."""
        shapes = {}
        for name in self.open:
            batch, *others = self._known(name, rank)
            if len(others) + 1 >= _LEAST_RANK_OF_IMAGES:
                others[-1] = others[-1] or Range.of(_CHANNELS)
            shapes[name] = (batch, *(each or Range.of(size) for each in others))
        return self._with_ties(shapes)

    def distance(self, shapes: Shapes) -> int:
        """Return how many nodes are left where shape inference fails."""
        fault = self._inference_fault(shapes)
        return len(self.places) - fault.place if fault else 0

    def repaired(self, shapes: Shapes) -> Shapes | None:
        """Change one size after another, each time getting further through the model, until it takes them all."""
        fault = self._fault(shapes)
        while fault:
            for changed in self._neighbours(shapes, fault):
                if self.inferences_left <= 0 or time.monotonic() > self.deadline:
                    return None
                later = self._fault(changed)
                if later is None or later.place > fault.place:
                    shapes, fault = changed, later
                    break
            else:
                # A model that runs on none of these may need other values, and not other sizes.
                return shapes if fault.place == len(self.places) else None
        return shapes

    def _with_ties(self, shapes: Shapes) -> Shapes:
        """Return the shapes with each tied axis at the size that follows from the others. A tied batch stays open."""
        named = self.model.sizes
        tuned = {name: tuple(size.opt if size else 1 for size in shape) for name, shape in shapes.items()}
        ranges = {name: Range.of(max(size, 1)) for name, size in named.sizes_in(tuned).items()} | named.ranges
        found = {axis: total.range_in(ranges) for axis, total in named.tied.items()}
        tied = {axis: None if size is DEFAULT_BATCH else size for axis, size in found.items() if size}
        return {
            name: tuple(tied.get(Axis(name, position), size) for position, size in enumerate(shape))
            for name, shape in shapes.items()
        }

    def _known(self, name: str, rank: int) -> Dimensions:
        """Return what the model and the user have said of an input's dimensions."""
        ranges = self.model.ranges.get(name, (None,) * rank)
        return tuple(None if size is DEFAULT_BATCH else size for size in ranges)

    def _neighbours(self, shapes: Shapes, fault: _Fault) -> Iterator[Shapes]:
        """Yield the shapes with some axes changed: first together those that have one size, and then each alone."""
        free = [
            (name, axis)
            for name, shape in shapes.items()
            for axis, known in enumerate(self._known(name, len(shape)))
            if known is None
        ]
        by_size: dict[Range, list[_Axis]] = {}
        for name, axis in free:
            if size := shapes[name][axis]:
                by_size.setdefault(size, []).append((name, axis))
        together = list(by_size.values())
        # The first axis comes last. It may be time, but is mostly a batch.
        alone = [[each] for each in reversed(free)]
        named = sorted({int(digits) for digits in re.findall(r"\b[1-9]\d{0,5}\b", fault.reason)}, reverse=True)
        # Axes that are all 1 would fit almost any model, by broadcasting, and be of no use.
        above_one = [size for size in named if size > 1]
        if fault.place == len(self.places) and above_one and self.model.sizes.tied:
            above_one.append(above_one[-1] // 2)  # a table of positions must hold a cache and the new tokens together
        for groups, sizes in ((together, above_one), (alone, named), (together, _COMMON_SIZES)):
            for axes in groups:
                changed = (self._with_ties(_resized(shapes, axes, size)) for size in sizes)
                yield from (each for each in changed if each != shapes)

    def _fault(self, shapes: Shapes) -> _Fault | None:
        return self._inference_fault(shapes) or self._run_fault()

    def _inference_fault(self, shapes: Shapes) -> _Fault | None:
        self.inferences_left -= 1
        batch = self.options.batch or DEFAULT_BATCH
        for name, ranges in (self.model.ranges | shapes).items():
            self.model.inputs[name].shape = tuple((size or batch).opt for size in ranges)
        try:
            infer_graph(self.model.graph)
        except ShapeError as error:
            return _Fault(self.places.get(error.node, 0), error.reason)
        for value in self.of_open_size:
            # A sound that is shorter than one frame has a spectrogram, but an empty one.
            if value.is_float and value.shape and 0 in value.shape:
                return _Fault(self.places[value.node], "")
        return None

    def _run_fault(self) -> _Fault | None:
        """Run the model at the shapes that were last inferred. An index past the end of a table shows only then."""
        model, last = self.model, len(self.places)
        if self.runs_left <= 0:
            return _Fault(last, "")
        self.runs_left -= 1
        shapes = {name: value.static_shape or () for name, value in model.inputs.items()}
        try:
            feeds = feeds_at(model, shapes, STYLES[-1], np.random.default_rng(0))
            run_graph(model, [Sample(feeds, {})], model.graph.results, self.options.timeout)
        except RunError as error:
            says_nothing_of_sizes = error.lacks_kernel or error.is_timeout
            return None if says_nothing_of_sizes else _Fault(last, str(error))
        except ConversionError as error:  # the sample is too large, or the model has ops that are never run
            return _Fault(last, error.cause)
        return None


def _resized(shapes: Shapes, axes: list[_Axis], size: int) -> Shapes:
    return {
        name: tuple(Range.of(size) if (name, axis) in axes else each for axis, each in enumerate(shape))
        for name, shape in shapes.items()
    }
