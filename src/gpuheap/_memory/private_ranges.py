"""Giving a heap's private ranges back, which must wait for the device.

Where that is not allowed, in a stream's function or during a capture, the range is kept until a
heap is trimmed or short of memory, or another range comes or goes.
"""

import os

from gpuheap import _core
from gpuheap.errors import Error

_abandoned: list[tuple[_core.Heap, int, int, int]] = []


def abandon(heap: _core.Heap, begin: int, size: int, process: int) -> None:
    _abandoned.append((heap, begin, size, process))
    unreserve_abandoned()


def unreserve_abandoned() -> None:
    for _ in range(len(_abandoned)):
        try:
            heap, begin, size, process = entry = _abandoned.pop(0)
        except IndexError:  # Another thread took it.
            return
        try:
            if process == os.getpid() and not heap.closed:
                heap._unreserve_private(begin, size)
        except Error:
            _abandoned.append(entry)
