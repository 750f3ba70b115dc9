"""The rows of --data as a sequence of batches, each of which is read only when it is asked for."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from trtprep.validate.columns import Column
from trtprep.validate.samples import Sample

_SEED = 22


@dataclass(frozen=True)
class Batching:
    """How rows may be put together."""

    inputs: frozenset[str]  # those that have a value for each row; any other gets the same feed in every batch
    least: int  # rows that the engine takes
    size: int  # rows in a full batch
    unit: int  # rows that stay together when some are chosen
    axes: Mapping[str, int] = field(default_factory=dict)  # of each input and output whose rows are not its first axis


@dataclass(frozen=True, eq=False)
class Dataset:
    """Without `batching`, the arrays don't fall into rows, and are a single sample."""

    feeds: Mapping[str, Column]
    expected: Mapping[str, Column]
    batching: Batching | None
    rows: np.ndarray  # the positions in the columns that belong to this dataset

    def __len__(self) -> int:
        return -(-len(self.rows) // self.batching.size) if self.batching else 1

    def __getitem__(self, position: int) -> Sample:
        if not self.batching:
            return Sample(*({name: each[name].read(None) for name in each} for each in (self.feeds, self.expected)))
        rows, batching = self._batch(position), self.batching

        def read(name: str, column: Column, is_batched: bool = True) -> np.ndarray:
            return column.rows(rows if is_batched else None, batching.axes.get(name, 0))

        feeds = {name: read(name, column, name in batching.inputs) for name, column in self.feeds.items()}
        return Sample(feeds, {name: read(name, column) for name, column in self.expected.items()})

    def __iter__(self) -> Iterator[Sample]:
        return (self[position] for position in range(len(self)))

    def batch_sizes(self) -> list[int]:
        return [len(self._batch(position)) for position in range(len(self))] if self.batching else [1]

    def _batch(self, position: int) -> np.ndarray:
        """A last batch that would be too short for the engine overlaps the one before it."""
        assert self.batching
        start = min(position * self.batching.size, max(len(self.rows) - self.batching.least, 0))
        return self.rows[start : start + self.batching.size]

    def split(self, count: int) -> tuple[Dataset, Dataset] | None:
        """Return about `count` rows, chosen at random, and the others. None if either part would make no batch."""
        if not self.batching:
            return None
        unit = self.batching.unit
        unit_count, taken = len(self.rows) // unit, max(1, count // unit)
        if taken >= unit_count:
            return None
        chosen = np.random.default_rng(_SEED).permutation(unit_count)[:taken]
        is_chosen = np.isin(np.arange(len(self.rows)) // unit, chosen)
        feeds_only = replace(self, expected={})
        return replace(feeds_only, rows=self.rows[is_chosen]), replace(feeds_only, rows=self.rows[~is_chosen])

    def thinned(self, count: int) -> Dataset:
        """Return about `count` rows, or all if there are no more."""
        parts = self.split(count)
        return parts[0] if parts else self

    def in_smallest_batches(self) -> Dataset:
        if not self.batching:
            return self
        return replace(self, batching=replace(self.batching, size=min(self.batching.unit, self.batching.size)))

    def joined(self, batches: Sequence[np.ndarray], name: str = "") -> np.ndarray | list[np.ndarray]:
        """Return an output's batches as one array with a row for each of ours, or as a list if it has no such rows."""
        if not self.batching:
            return batches[0]
        axis = self.batching.axes.get(name, 0)
        has_rows = [np.shape(each)[axis : axis + 1] for each in batches] == [(size,) for size in self.batch_sizes()]
        if not has_rows or len({each.shape[:axis] + each.shape[axis + 1 :] for each in batches}) > 1:
            return list(batches)
        positions = np.concatenate([self._batch(position) for position in range(len(self))])
        _, first_places = np.unique(positions, return_index=True)
        return np.concatenate(batches, axis).take(first_places, axis)


def single_sample(feeds: Mapping[str, np.ndarray]) -> Dataset:
    return Dataset({name: Column.of(array) for name, array in feeds.items()}, {}, None, np.arange(1))
