"""CuPy's own pool, for a context that the program has made. It counts against the heap's limit."""

import threading
from typing import Any

from cupy.cuda import memory

from gpuheap import _core
from gpuheap._base import drivers
from gpuheap._memory.heaps import Heap

# Without the lock, two threads could both take the last room under the limit.
_lock = threading.RLock()


def malloc(pool: Any, heap: Heap, size: int) -> Any:
    """Allocate with the methods of CuPy's `MemoryPool`, not with those that `pool` overrides."""
    if drivers.behind_shim():  # It counts that memory, and keeps the limit.
        return memory.MemoryPool.malloc(pool, size)
    with _lock:
        try:
            return _malloc_within_limit(pool, heap, size)
        except memory.OutOfMemoryError:
            free_all_blocks(pool, heap)
            heap.trim()
            return _malloc_within_limit(pool, heap, size)


def free_all_blocks(pool: Any, heap: Heap, stream: Any = None) -> None:
    memory.MemoryPool.free_all_blocks(pool, stream)
    _count(pool, heap)


def _malloc_within_limit(pool: Any, heap: Heap, size: int) -> Any:
    if heap.limit is not None and (held := heap.stats().held_bytes) + size > heap.limit:
        raise memory.OutOfMemoryError(size, held, heap.limit)
    try:
        return memory.MemoryPool.malloc(pool, size)
    finally:
        _count(pool, heap)


def _count(pool: Any, heap: Heap) -> None:
    if drivers.behind_shim():
        return
    _core.LibraryHeap(heap, "cupy").observe_use(0, 0, memory.MemoryPool.total_bytes(pool), 0)
