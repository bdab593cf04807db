"""Imitates how Numba's own manager frees arrays, since programs depend on its side effects.

That manager frees in batches, through cuMemFree. The call waits for the device, so a loop cannot
run far ahead and fill the device with dead arrays. It also returns the memory, for JAX or another
process to take.
"""

import contextlib
from typing import Any

from gpuheap._core import LibraryHeap
from gpuheap._memory.heaps import Heap
from gpuheap.errors import Error

_WORTH_RETURNING = 64 << 20


class FreeBatches:
    """`queue` is Numba's own queue of frees, and `config` its settings."""

    def __init__(self, queue: Any, config: Any, blocks: LibraryHeap, heap: Heap) -> None:
        self._queue, self._config, self._blocks, self._heap = queue, config, blocks, heap
        self._deferred = 0
        self._in_batch = 0
        self._idle_bytes = 0  # What arrays have freed, and no later one has taken.
        self._queued = False

    def allocated(self, nbytes: int) -> None:
        self._idle_bytes = max(self._idle_bytes - nbytes, 0)

    def free(self, address: int, nbytes: int) -> None:
        queue = self._queue
        if queue.is_disabled:
            # Under `defer_cleanup` a program may go on using the memory, in a graph for one.
            self._deferred += 1
            queue.add_item(self._free_deferred, address, nbytes)
            return
        self._blocks.free(address)
        self._idle_bytes += nbytes
        self._in_batch += 1
        if not self._queued and self._idle_bytes >= _WORTH_RETURNING:
            # A program that clears the queue to get its memory back then reaches the heap too.
            self._queued = True
            queue.add_item(self._return_memory, 0, 0)
        if self._idle_bytes > queue.memory_capacity * self._config.CUDA_DEALLOCS_RATIO:
            queue.clear()
        elif self._in_batch + self._deferred > self._config.CUDA_DEALLOCS_COUNT:
            self._in_batch = 0
            if self._deferred > 0:
                queue.clear()
            with contextlib.suppress(Error):  # The next allocation raises the same error.
                self._blocks.hold_back_frees()

    def _free_deferred(self, address: int) -> None:
        self._deferred -= 1
        self._blocks.free(address)

    def _return_memory(self, _handle: int) -> None:
        self._queued = False
        if self._idle_bytes >= _WORTH_RETURNING:
            self._idle_bytes = 0
            with contextlib.suppress(Error):
                self._heap.trim()
