"""Memory for one tensor of an engine, which grows when it must and is otherwise reused."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from trtprep.engine.cuda import Cuda


class Buffer:
    def __init__(self, gpu: Cuda, dtype: str) -> None:
        self.gpu, self.dtype = gpu, np.dtype(dtype)
        self.shape: tuple[int, ...] = ()
        self.address = 0
        self._host = np.empty(0, np.uint8)

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def array(self) -> np.ndarray:
        """Return the pinned memory, which the next call overwrites."""
        return self._host[: self.size].view(self.dtype).reshape(self.shape)

    def reserve(self, size: int) -> int:
        """Return an address with room for this many bytes. TensorRT takes no null, even for an empty tensor."""
        if not self.address or size > len(self._host):
            self.release()
            self.address = self.gpu.allocate(max(size, 1))
            self._host = self.gpu.pinned(max(size, 1))
        return self.address

    def upload(self) -> None:
        if self.size:
            self.gpu.upload(self.address, self._host[: self.size])

    def download(self) -> None:
        if self.size:
            self.gpu.download(self._host[: self.size], self.address)

    def release(self) -> None:
        if self.address:
            self.gpu.free(self.address)
        if len(self._host):
            self.gpu.unpin(self._host)
        self.address, self._host = 0, np.empty(0, np.uint8)


def allocator_for(buffer: Buffer, trt: Any) -> Any:
    """Return what TensorRT asks for memory once it knows how long an output is."""

    class Allocator(trt.IOutputAllocator):
        def reallocate_output(self, name: str, memory: Any, size: int, alignment: int) -> int:
            return buffer.reserve(size)

        def reallocate_output_async(self, name: str, memory: Any, size: int, alignment: int, stream: Any) -> int:
            return buffer.reserve(size)

        def notify_shape(self, name: str, shape: Any) -> None:
            buffer.shape = tuple(shape)

    return Allocator()
