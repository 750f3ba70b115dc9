"""Constant tensors that are read or computed only when someone needs their values."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

# Up to this many elements a constant is kept in memory and shown to other libraries.
SMALL_SIZE = 1024
# From this many on, as in a table of embeddings, a second copy costs more than it gains.
HUGE_SIZE = 2**22
# A longer recipe is worked out at once, so that reading it never recurses deeply or repeats much.
_MOST_STEPS = 32


class Origin(NamedTuple):
    """An operation, with all its settings, and the constants that it was applied to."""

    operation: Hashable
    inputs: tuple[Weights, ...]


class Weights:
    """A constant's type and shape, and a recipe for its values."""

    def __init__(
        self,
        dtype: str,
        shape: tuple[int, ...],
        read: Callable[[], ArrayLike],
        steps: int = 1,
        origin: Origin | None = None,
    ) -> None:
        self.dtype = dtype
        self.shape = tuple(int(size) for size in shape)
        self._read = read
        self._kept: np.ndarray | None = None
        self._origin = origin
        self.steps = steps
        if steps > _MOST_STEPS:
            self._kept, self._origin = self.load(), None
            self.steps = 1

    @classmethod
    def of(cls, values: object, dtype: str | None = None) -> Weights:
        """Return weights that hold a copy of these values."""
        array = np.array(values, object if dtype == "string" else dtype)
        return cls("string" if array.dtype == object else array.dtype.name, array.shape, lambda: array)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_small(self) -> bool:
        return self.size <= SMALL_SIZE

    @property
    def nbytes(self) -> int:
        return self.size * (8 if self.dtype == "string" else np.dtype(self.dtype).itemsize)

    def load(self) -> np.ndarray:
        """Return the values, read-only: copies of a graph share their weights, and a check must hold for all."""
        if self._kept is not None:
            return self._kept
        array = np.asarray(self._read(), object if self.dtype == "string" else self.dtype).reshape(self.shape)
        array.flags.writeable = False
        if self.is_small:
            self._kept = array
        return array

    def identity(self) -> Hashable:
        """Return a key that only equal constants share. Large ones are not read: they must have the same origin."""
        if self.is_small and self.dtype != "string":
            return self.dtype, self.shape, self.load().tobytes()
        if self._origin is None:
            return self
        return self.dtype, self.shape, self._origin.operation, *(each.identity() for each in self._origin.inputs)

    def derive(self, compute: Callable[[np.ndarray], ArrayLike], shape: tuple[int, ...] | None = None) -> Weights:
        """Return weights that are computed from these when they are read."""
        return Weights(self.dtype, self.shape if shape is None else shape, lambda: compute(self.load()), self.steps + 1)

    def reshape(self, shape: tuple[int, ...]) -> Weights:
        return Weights(self.dtype, shape, self.load, self.steps + 1, Origin("reshape", (self,)))

    def transpose(self, order: tuple[int, ...]) -> Weights:
        shape, origin = tuple(self.shape[axis] for axis in order), Origin(("transpose", *order), (self,))
        return Weights(self.dtype, shape, lambda: self.load().transpose(order), self.steps + 1, origin)

    def astype(self, dtype: str) -> Weights:
        return Weights(dtype, self.shape, lambda: self.load().astype(dtype), self.steps + 1, Origin("cast", (self,)))
