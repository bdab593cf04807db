"""Imitates how Numba's own manager frees arrays, since programs depend on its side effects.

That manager queues its frees, and makes them in batches through cuMemFree. Until then a graph can
go on using the memory. The call waits for the device, so a loop cannot run far ahead and fill the
device with dead arrays. It also returns the memory, for JAX or another process to take.
"""

import contextlib
from typing import Any

from gpuheap._core import Driver, LibraryHeap
from gpuheap._memory.heaps import Heap
from gpuheap.errors import Error

_WORTH_RETURNING = 64 << 20


class FreeBatches:
    """`queue` is Numba's own queue of frees, and `config` its settings."""

    def __init__(
        self, queue: Any, config: Any, blocks: LibraryHeap, heap: Heap, device: Driver
    ) -> None:
        self._queue, self._config = queue, config
        self._blocks, self._heap, self._device = blocks, heap, device
        self._idle_bytes = 0  # What arrays have freed, and no later one has taken.
        self._queueing = False
        self._clear_queue, queue.clear = queue.clear, self._end_batch

    def allocated(self, nbytes: int) -> None:
        self._idle_bytes = max(self._idle_bytes - nbytes, 0)

    def free(self, address: int, nbytes: int) -> None:
        """A block that is freed at once is queued too, so that batches end where Numba's would."""
        may_be_in_use = self._queue.is_disabled or self._device.has_graphs()
        if not may_be_in_use:
            self._release((address, nbytes))
        self._queueing = True
        self._queue.add_item(self._release if may_be_in_use else _skip, (address, nbytes), nbytes)
        self._queueing = False

    def _release(self, block: tuple[int, int]) -> None:
        address, nbytes = block
        self._blocks.free(address)
        self._idle_bytes += nbytes

    def _end_batch(self) -> None:
        if self._queue.is_disabled:
            return
        self._clear_queue()
        # A program that clears the queue itself wants its memory back.
        most_idle = self._queue.memory_capacity * self._config.CUDA_DEALLOCS_RATIO
        with contextlib.suppress(Error):  # The next allocation raises the same error.
            if self._idle_bytes >= (most_idle if self._queueing else _WORTH_RETURNING):
                self._idle_bytes = 0
                self._heap.trim()
            elif self._queueing:
                self._blocks.hold_back_frees()


def _skip(_block: tuple[int, int]) -> None:
    pass
