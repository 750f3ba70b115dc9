"""Choose many input shapes of a profile at once, for work that needs only sizes and no tensors."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import numpy as np

from trtprep.graph.model import Model
from trtprep.options.shapes import Range

MOST_OF_AN_AXIS = 2**15  # a longer range is thinned
_MOST_COMBINED = 2**12  # points at which several axes move, for the grid and again for the random ones
_MOST_CORNERS = 64

_Axis = tuple[str, int]  # an input's name, and a position in its shape


class SizePoints(NamedTuple):
    """A point is one shape for each input. The most telling points come first."""

    sizes: dict[_Axis, np.ndarray]  # of each open axis, at each point
    is_tied: np.ndarray  # for each point: are the sizes that share a position and a range equal there?
    is_complete: bool = True  # do the tied points hold every combination of sizes?

    @property
    def total(self) -> int:
        return len(self.is_tied)


def size_points(model: Model) -> SizePoints:
    """Return the profile's corners, every size of each axis, and then a grid and random points.

    Tied axes keep their ties at every point. Other sizes that are alike mostly move together.
    """
    named = model.open_sizes()
    groups, covered = named.alike(), named.ranges
    if not groups:
        return SizePoints({}, np.ones(1, bool))
    random = np.random.default_rng(0)
    ranges = [covered[names[0]] for names in groups]
    rows = np.concatenate([_corners(ranges), *(random.permutation(f(ranges)) for f in (_each_alone, _combined))])
    _, firsts = np.unique(rows, axis=0, return_index=True)
    rows = rows[np.sort(firsts)]
    untied_count = _MOST_COMBINED // 4 if any(len(names) > 1 for names in groups) else 0
    by_name = {}
    for together, sizes, names in zip(rows.T, ranges, groups):
        for name in names:
            by_name[name] = np.concatenate([together, random.integers(sizes.min, sizes.max + 1, untied_count)])
    columns: dict[_Axis, np.ndarray] = {
        axis: np.sum([by_name[name] for name in total.names], 0) + total.offset for axis, total in named.axes.items()
    }
    is_complete = len(rows) == math.prod(sizes.max - sizes.min + 1 for sizes in ranges)
    return SizePoints(columns, np.arange(len(rows) + untied_count) < len(rows), is_complete)


def _corners(ranges: list[Range]) -> np.ndarray:
    usual = [[getattr(sizes, corner) for sizes in ranges] for corner in ("min", "opt", "max")]
    mixed = itertools.product(*((sizes.min, sizes.max) for sizes in ranges))
    return np.array([*usual, *itertools.islice(mixed, _MOST_CORNERS)])


def _each_alone(ranges: list[Range]) -> np.ndarray:
    """Take each axis through its range, with the others at their tuned sizes."""
    blocks = []
    for moving, sizes in enumerate(ranges):
        steps = _spread(sizes, MOST_OF_AN_AXIS)
        block = np.tile([each.opt for each in ranges], (len(steps), 1))
        block[:, moving] = steps
        blocks.append(block)
    return np.concatenate(blocks)


def _combined(ranges: list[Range]) -> np.ndarray:
    """Return every combination of sizes if those are few. Otherwise return an even grid, and as many random points."""
    is_small = math.prod(sizes.max - sizes.min + 1 for sizes in ranges) <= 2 * _MOST_COMBINED
    side = 2 * _MOST_COMBINED if is_small else int(_MOST_COMBINED ** (1 / len(ranges)))
    grid = np.array(list(itertools.product(*(_spread(sizes, side) for sizes in ranges))))
    random = np.random.default_rng(1)
    scattered = np.stack([random.integers(sizes.min, sizes.max + 1, _MOST_COMBINED) for sizes in ranges], 1)
    return np.concatenate([grid, scattered])


def _spread(sizes: Range, most: int) -> np.ndarray:
    return np.linspace(sizes.min, sizes.max, min(most, sizes.max - sizes.min + 1)).round().astype("int64")
