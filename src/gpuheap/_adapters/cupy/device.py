"""CuPy's default memory pool, with the heap behind it."""

from types import MethodType
from typing import Any

import cupy
from cupy.cuda import memory
from cupy_backends.cuda import stream as backend_stream

from gpuheap import _core
from gpuheap._adapters import devices
from gpuheap._adapters.cupy import memory_hooks, own_pool
from gpuheap._base import drivers
from gpuheap._memory import pressure
from gpuheap._memory.heaps import Heap


class HeapPool(memory.MemoryPool):  # type: ignore[misc]
    """Each call concerns the current device.

    The base class parses and keeps the limits, and serves a context that the program has made.
    """

    def __init__(self) -> None:
        super().__init__()
        self._allocator = _core.CuPyAllocator(Hooks(self))
        # An ordinary method would run Python on every allocation.
        self.malloc = MethodType(self._allocator.malloc, self)
        memory_hooks.when_first_used(self._allocator.watch)

    def used_bytes(self) -> int:
        return self._allocator.used_bytes(_current_device()) + int(super().used_bytes())

    def free_bytes(self) -> int:
        """Return what CuPy has freed, as far as the heap still holds that much idle."""
        device = _current_device()
        freed = self._allocator.peak_bytes(device) - self._allocator.used_bytes(device)
        idle = _core.LibraryHeap(devices.open_heap(device), "cupy").idle_bytes()
        return max(min(freed, idle), 0) + int(super().free_bytes())

    def total_bytes(self) -> int:
        return self.used_bytes() + self.free_bytes()

    def n_free_blocks(self) -> int:
        """Return 1 or 0, since the heap can stitch all that is free into one block."""
        return int(self.free_bytes() > 0)

    def free_all_blocks(self, stream: Any = None) -> None:
        heap = devices.open_heap(device := _current_device())
        own_pool.free_all_blocks(self, heap, stream)
        if not self._allocator.forget_frees(device, None if stream is None else stream.ptr):
            return  # CuPy waits for the device only if it has something to free.
        if stream is not None and drivers.open_device("cuda", device).has_graphs():
            # Unlike `empty_cache`, this keeps the memory that graphs may still use, as CuPy would
            # for the other streams.
            heap.trim()
        else:
            _core.LibraryHeap(heap, "cupy").empty_cache()

    def set_limit(self, size: int | None = None, fraction: float | None = None) -> None:
        super().set_limit(size, fraction)
        self._allocator.set_limit(_current_device(), self.get_limit())


class PooledMemory(memory.UnownedMemory):  # type: ignore[misc]
    """An array's memory. CuPy's class of this name cannot be made outside its own pool."""

    identity = "Memory"

    def free(self) -> None:
        super().__init__(0, self.size, None, self.device_id)  # This drops the block's owner.


class Hooks:
    """What cpp/frontends/python/cupy.cpp needs of CuPy."""

    memory_type = PooledMemory
    pointer_type = memory.MemoryPointer
    error_type = memory.OutOfMemoryError
    count_devices = staticmethod(cupy.cuda.runtime.getDeviceCount)
    collect_garbage = staticmethod(pressure.collector.collect)
    current_device = cupy.cuda.device.__pyx_capi__["get_device_id"]
    current_stream = backend_stream.__pyx_capi__["get_stream_ptr"]

    def __init__(self, pool: HeapPool) -> None:
        self._pool = pool

    def open(self, device: int) -> tuple[Heap, int]:
        """Return the heap and the limit of the current device, which is `device`."""
        heap = devices.open_heap(device)
        heap.on_pressure(lambda _: _drop_fft_plans(device))
        return heap, self._pool.get_limit()

    def malloc_natively(self, size: int) -> Any:
        return own_pool.malloc(self._pool, devices.open_heap(_current_device()), size)

    def malloc_watched(self, size: int) -> Any:
        return memory_hooks.malloc(self._pool._allocator.malloc_unwatched, size)


def _current_device() -> int:
    return int(cupy.cuda.runtime.getDevice())


def _drop_fft_plans(device: int) -> None:
    if drivers.open_device("cuda", device).has_graphs():
        return  # A captured FFT refers to its plan's tables, so the plans must stay.
    with cupy.cuda.Device(device):
        cupy.fft.config.get_plan_cache().clear()
