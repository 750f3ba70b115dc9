"""A GPU's memory and streams, as strict as the documented contract. Queued work runs only when it is waited for.

All of trtprep's streams are one here, STREAM. Any other handle is a stream of another library's.
"""

import ctypes
import os
from collections import Counter, defaultdict

import numpy as np

ALIGNMENT = 256  # bytes
STREAM = 7
_COPY_MILLISECONDS = 0.25
_DEVICE_COPY_MILLISECONDS = 0.125
_LARGEST_PITCH = 2**31 - 1
# Fresh memory is not zero, so that reading it before it is written shows.
_DEVICE_GARBAGE = 0xA5
_HOST_GARBAGE = 0x5A


class Capture:
    """The work that a stream has recorded in place of running it."""

    def __init__(self):
        self.work = []
        self.is_valid = True


class Device:
    def __init__(self):
        self.blocks = {}  # device memory, by address
        self.pinned = {}  # page-locked host memory, by address
        self.owners = {}  # the number of the GPU, for each block that is not on the first
        self.managed = set()  # the blocks that are managed memory
        self.streams = defaultdict(list)  # the work that waits on each, with how long it takes
        self.is_blocking = True  # is STREAM tied to the default stream?
        self.capture = None  # that STREAM is in
        self.graphs = []  # that have not been destroyed
        self.last_error = 0
        self.counts = Counter()  # of uploads, downloads, enqueues, captures, replays and device-wide waits
        self.allocations = 0
        self.launches = 0
        self.profiles_run = []  # the optimisation profile of each enqueue
        self.compiled = []  # the kernels that the double of TensorRT-RTX did not find in a cache
        self.strategy = None  # by which it last compiled for a shape
        self.depth = 0  # of the stack of contexts
        self.clock = 0.0  # milliseconds
        self.next_address = 1 << 20

    @property
    def capability(self):
        """The major and minor number. It is in the environment, so that a child process has the same GPU."""
        return tuple(map(int, os.environ.get("COMPUTE_CAPABILITY", "8.6").split(".")))

    def allocate(self, size):
        assert size > 0, "an allocation of 0 bytes returns a null address"
        address = self.next_address
        self.next_address += (size // ALIGNMENT + 2) * ALIGNMENT  # leaves a gap between blocks
        self.blocks[address] = bytearray([_DEVICE_GARBAGE]) * size
        self.allocations += 1
        return address

    def pin(self, size):
        array = np.full(size, _HOST_GARBAGE, np.uint8)
        self.pinned[array.ctypes.data] = array
        return array

    def free(self, address):
        """CUDA only "may" wait for queued work first, so this does not."""
        assert not self.capture, "memory was freed during a capture"
        del self.blocks[address]

    def start_of(self, address):
        """Return where the block starts that holds the address, or None."""
        if address in self.blocks:
            return address
        return next((start for start, block in self.blocks.items() if start <= address < start + len(block)), None)

    def _view(self, address, size):
        start = self.start_of(address)
        assert start is not None, "a use of memory that was freed, or never allocated"
        assert address + size <= start + len(self.blocks[start]), "a use past the end of a buffer"
        return memoryview(self.blocks[start])[address - start : address - start + size]

    def read(self, address, size):
        return bytes(self._view(address, size))

    def write(self, address, content):
        self._view(address, len(content))[:] = content

    def upload(self, address, host, size):
        assert size <= len(self.pinned[host]), "an asynchronous copy needs pinned memory"
        self.counts["uploads"] += 1
        self.later(lambda: self.write(address, ctypes.string_at(host, size)), _COPY_MILLISECONDS)

    def download(self, host, address, size):
        assert size <= len(self.pinned[host]), "an asynchronous copy needs pinned memory"
        self.counts["downloads"] += 1
        self.later(lambda: ctypes.memmove(host, self.read(address, size), size), _COPY_MILLISECONDS)

    def download_now(self, host, address, size):
        """This is on the default stream, which waits for no stream that is non-blocking."""
        self.counts["downloads"] += 1
        ctypes.memmove(host, self.read(address, size), size)

    def copy(self, target, source, size):
        self.later(lambda: self.write(target, self.read(source, size)), _DEVICE_COPY_MILLISECONDS)

    def copy_rows(self, target, target_pitch, source, source_pitch, width, height):
        assert all(width <= pitch <= _LARGEST_PITCH for pitch in (target_pitch, source_pitch)), "an invalid pitch"

        def work():
            for row in range(height):
                self.write(target + row * target_pitch, self.read(source + row * source_pitch, width))

        self.later(work, _DEVICE_COPY_MILLISECONDS)

    def later(self, work, milliseconds=0, stream=STREAM):
        queue = self.capture.work if self.capture and stream == STREAM else self.streams[stream]
        queue.append((work, milliseconds))

    def record(self, event, stream=STREAM):
        def mark():
            event.time = self.clock

        event.time, event.stream, event.mark = None, stream, mark
        self.later(mark, stream=stream)

    def wait_for(self, event):
        """Make STREAM wait for the event as it was last recorded, whatever is recorded in it later."""
        stream, mark = event.stream, event.mark

        def wait():
            while any(work is mark for work, _ in self.streams[stream]):
                self._step(stream)

        self.later(wait)

    def synchronise(self):
        assert not self.capture, "a stream was waited for while it was being captured"
        while self.streams[STREAM]:
            self._step(STREAM)

    def synchronise_device(self):
        """Streams are not ordered among themselves, so ours goes first, which shows a missing wait."""
        self.counts["device waits"] += 1
        self.synchronise()
        for stream, queue in list(self.streams.items()):
            while queue:
                self._step(stream)

    def _step(self, stream):
        work, milliseconds = self.streams[stream].pop(0)
        work()
        self.clock += milliseconds


GPU = Device()
