"""CuPy's default pinned memory pool, with the pinned heap behind it."""

from cupy.cuda import pinned_memory, runtime

from gpuheap import _core

_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation


class PinnedHeapPool(pinned_memory.PinnedMemoryPool):  # type: ignore[misc]
    """CuPy itself keeps a block alive until the transfers that it started on it are done.

    The base class serves a context that the program has made itself.
    """

    def __init__(self) -> None:
        super().__init__()
        self._allocator = _core.CuPyPinnedAllocator(
            pinned_memory.PinnedMemoryPointer,
            lambda: runtime.CUDARuntimeError(_OUT_OF_MEMORY),
            super().malloc,
        )
        self.malloc = self._allocator.malloc

    def free_all_blocks(self) -> None:
        super().free_all_blocks()  # The base class releases the sources of finished transfers.
        self._allocator.trim()

    def n_free_blocks(self) -> int:
        """Return 1 or 0, as for device memory."""
        return int(super().n_free_blocks()) + int(self._allocator.idle_bytes() > 0)
