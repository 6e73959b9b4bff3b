"""A stand-in for CUDA that carries out each copy as late as CUDA may. Its device memory is host memory."""

import ctypes
import threading
from collections import Counter, deque
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
from safetensors.numpy import save_file

import fd_loader as fd


class LateDriver:
    """A buffer that is reused too early shows as wrong bytes. `faults` maps a call and its number to an error."""

    def __init__(self, stream=7, faults=None):
        self.stream, self.faults = stream, faults or {}
        self.calls = Counter()
        self.queue = deque()
        self.done = 0
        self.held = Counter()
        self.ring = None
        self.most_queued = 0
        self._thread = threading.current_thread()

    def _enter(self, call):
        assert threading.current_thread() is self._thread
        assert call == "current" or self.held["current"]
        self.calls[call] += 1
        if error := self.faults.get((call, self.calls[call])):
            raise error

    @contextmanager
    def _holding(self, what, value=None):
        self._enter(what)
        self.held[what] += 1
        try:
            yield value
        finally:
            assert not self.queue, f"{what} was given up with copies pending"
            self.held[what] -= 1

    def current(self):
        return self._holding("current")

    def pinned(self, address, size):
        self.ring = range(address, address + size)
        return self._holding("pinned")

    def event(self):
        return self._holding("event", SimpleNamespace(after=0))

    def copy(self, destination, source, size, stream):
        self._enter("copy")
        assert stream == self.stream and self.held["pinned"]
        assert source in self.ring and source + size - 1 in self.ring
        self.queue.append((destination, source, size))
        self.most_queued = max(self.most_queued, len(self.queue))

    def copy_rows(self, destination, pitch, source, width, rows, stream):
        for row in range(rows):
            self.copy(destination + row * pitch, source + row * width, width, stream)

    def record(self, event, stream):
        self._enter("record")
        assert stream == self.stream
        event.after = self.done + len(self.queue)

    def wait(self, event):
        self._enter("wait")
        self._run(event.after)

    def drain(self, stream):
        assert stream == self.stream
        self._run(self.done + len(self.queue))
        self._enter("drain")

    def _run(self, until):
        while self.done < until:
            ctypes.memmove(*self.queue.popleft())
            self.done += 1

    @property
    def is_clean(self):
        return not self.queue and not +self.held


def saved(folder, sizes, seed=0):
    rng = np.random.default_rng(seed)
    arrays = {f"t{n}": rng.integers(1, 256, size, np.uint8) for n, size in enumerate(sizes)}
    save_file(arrays, folder / "model.safetensors")
    checkpoint = fd.open_checkpoint(folder)
    return {name: checkpoint[name] for name in arrays}, arrays


def differing(found, expected):
    return [name for name in expected if not np.array_equal(found[name], expected[name])]
