"""An optimisation profile: the shapes that an engine takes, and the one that it is tuned for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypedDict

from trtprep.errors import InputError
from trtprep.options.shapes import Dimensions, Range, format_shape

Corner = Literal["min", "opt", "max"]
CORNERS: tuple[Corner, ...] = ("min", "opt", "max")
FIXED_FOR_A_DLA = "The batch is fixed at 1, since a DLA takes one shape. --batch sets another size."


class CornerShapes(TypedDict):
    """One input's part of a profile, as reports and manifests store it."""

    min: list[int]
    opt: list[int]
    max: list[int]


def corner_shapes(ranges: Sequence[Range]) -> CornerShapes:
    return {
        "min": [size.min for size in ranges],
        "opt": [size.opt for size in ranges],
        "max": [size.max for size in ranges],
    }


def ranges_between(shapes: CornerShapes) -> tuple[Range, ...]:
    return tuple(map(Range, shapes["min"], shapes["opt"], shapes["max"]))


def require_one_shape(ranges: Mapping[str, Dimensions], remedy: str) -> None:
    """Refuse a range for a DLA. TensorRT would build the engine, and run all of it on the GPU."""
    for name, sizes in ranges.items():
        if any(size and size.fixed is None for size in sizes):
            raise InputError(f"--dla: a DLA takes one shape, and input '{name}' is {format_shape(sizes)}.", remedy)


@dataclass(frozen=True)
class Profile:
    """The range of every dimension, for each input that has an open one. Inputs of fixed shape are left out."""

    ranges: Mapping[str, tuple[Range, ...]]

    @classmethod
    def from_stored(cls, stored: Mapping[str, CornerShapes]) -> Profile:
        return cls({name: ranges_between(shapes) for name, shapes in stored.items()})

    def to_stored(self) -> dict[str, CornerShapes]:
        return {name: corner_shapes(ranges) for name, ranges in self.ranges.items()}

    def shapes(self, corner: Corner) -> dict[str, list[int]]:
        """Return each input's smallest, tuned or largest shape."""
        return {name: shapes[corner] for name, shapes in self.to_stored().items()}

    @property
    def batches(self) -> list[Range]:
        """Return the range of each input's first dimension."""
        return [ranges[0] for ranges in self.ranges.values()]
