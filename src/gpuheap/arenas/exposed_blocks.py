"""Blocks of an arena that the host sees as buffers."""

import weakref
from collections.abc import Callable

from gpuheap import _core


class ExposedBlock:
    """Lives as long as any buffer or view of one block, and keeps the block's memory mapped."""

    def __init__(self, ptr: int, memory: object) -> None:
        self.ptr = ptr
        self.reach = 0  # The longest buffer so far. A view of it may outlive the block.
        self.invalidated = False
        self._memory = memory
        self._owns = False
        self._buffers: weakref.WeakSet[_core.Buffer] = weakref.WeakSet()

    def make_buffer(self, heap: _core.Heap, nbytes: int) -> _core.Buffer:
        # Sizes differ if a kernel has freed the block and got its place again.
        self.reach = max(self.reach, nbytes)
        buffer = heap._borrow(self.ptr, nbytes, self)
        self._buffers.add(buffer)
        return buffer

    def free_when_dropped(self, free: Callable[[int], None]) -> None:
        # `__del__` would not do: while it runs, a thread that has got the same address again could
        # still find this object.
        if not self._owns:
            weakref.finalize(self, free, self.ptr).atexit = False
            self._owns = True

    def invalidate(self) -> None:
        """Invalidate the buffers. Views cannot be invalidated, so this object outlives them."""
        self.invalidated = True
        for buffer in list(self._buffers):
            buffer.free()
