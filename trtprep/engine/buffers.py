"""Memory for one tensor of an engine, which grows when it must and is otherwise reused."""

from __future__ import annotations

import math

import numpy as np

from trtprep.engine.cuda import Cuda


class Buffer:
    """A block on the GPU, and its twin in pinned host memory, which is made only if it is used."""

    def __init__(self, gpu: Cuda, dtype: str) -> None:
        self.gpu = gpu
        self.dtype = np.dtype(dtype)
        self.shape: tuple[int, ...] = ()
        self.address = 0
        self._size = 0
        self._host = np.empty(0, np.uint8)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def array(self) -> np.ndarray:
        """Return the pinned memory, which the next call overwrites."""
        return self._pinned().view(self.dtype).reshape(self.shape)

    def reserve(self, size: int) -> int:
        """Return an address with room for this many bytes. TensorRT takes no null, even for an empty tensor."""
        if not self.address or size > self._size:
            self.release()
            self._size = max(size, 1)
            self.address = self.gpu.allocate(self._size)
        return self.address

    def upload(self) -> None:
        if self.nbytes:
            self.gpu.upload(self.address, self._pinned())

    def download(self) -> None:
        if self.nbytes:
            self.gpu.download(self._pinned(), self.address)

    def release(self) -> None:
        if self.address:
            self.gpu.free(self.address)
        if len(self._host):
            self.gpu.unpin(self._host)
        self.address = 0
        self._host = np.empty(0, np.uint8)

    def _pinned(self) -> np.ndarray:
        if self.nbytes and not len(self._host):
            self._host = self.gpu.pinned(self._size)
        return self._host[: self.nbytes]
