"""A GPU's memory and its one stream, as strict as the documented contract. Queued work waits for a synchronise."""

import ctypes

import numpy as np


class Device:
    def __init__(self):
        self.blocks, self.pinned, self.queue = {}, {}, []
        self.allocations = self.launches = self.depth = 0
        self.clock, self.next_address = 0.0, 1 << 20

    def allocate(self, size):
        assert size > 0, "an allocation of 0 bytes returns a null address"
        address, self.next_address = self.next_address, self.next_address + (size // 256 + 2) * 256
        self.blocks[address], self.allocations = bytearray(b"\xa5" * size), self.allocations + 1
        return address

    def pin(self, size):
        array = np.full(size, 0x5A, np.uint8)
        self.pinned[array.ctypes.data] = array
        return array

    def read(self, address, size):
        assert size <= len(self.blocks[address]), "a read past the end of a buffer"
        return bytes(self.blocks[address][:size])

    def write(self, address, content):
        assert len(content) <= len(self.blocks[address]), "a write past the end of a buffer"
        self.blocks[address][: len(content)] = content

    def upload(self, address, host, size):
        assert size <= len(self.pinned[host]), "an asynchronous copy needs pinned memory"
        self.later(lambda: self.write(address, ctypes.string_at(host, size)), 0.25)

    def download(self, host, address, size):
        assert size <= len(self.pinned[host]), "an asynchronous copy needs pinned memory"
        self.later(lambda: ctypes.memmove(host, self.read(address, size), size), 0.25)

    def later(self, work, milliseconds=0):
        self.queue.append((work, milliseconds))

    def record(self, event):
        event.time = None
        self.later(lambda: setattr(event, "time", self.clock))

    def synchronise(self):
        while self.queue:
            work, milliseconds = self.queue.pop(0)
            work()
            self.clock += milliseconds


STREAM = 7
GPU = Device()
