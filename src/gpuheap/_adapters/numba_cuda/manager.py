"""Numba's external memory manager. Pinned, mapped and managed memory stay with its base class."""

import functools
import weakref
from typing import Any

from cuda.bindings.driver import CUdeviceptr, CUresult
from numba.cuda.cudadrv import driver

from gpuheap import _adapters, _core
from gpuheap._adapters import devices
from gpuheap._adapters.numba_cuda import ipc
from gpuheap._adapters.numba_cuda.frees import FreeBatches
from gpuheap._base import drivers
from gpuheap._memory.heaps import Heap
from gpuheap.errors import OutOfMemoryError

_extents_by_driver = driver.device_extents


class HeapManager(driver.HostOnlyCUDAMemoryManager):  # type: ignore[misc]
    interface_version = 1

    @functools.cached_property
    def _device(self) -> _core.Driver:
        # In a context that another library made, this is a bare `CUdevice` with no `id`.
        device = self.context.device
        return drivers.open_device("cuda", int(getattr(device, "id", device)))

    @functools.cached_property
    def _heap(self) -> Heap:
        heap = devices.open_heap(self._device.device)
        # Another library's shortage must not free what a graph may still use.
        heap.on_pressure(lambda _: self._device.has_graphs() or self.deallocations.clear())
        return heap

    @functools.cached_property
    def _blocks(self) -> _core.LibraryHeap:
        _managers.add(self)
        return _core.LibraryHeap(self._heap, "numba")

    @functools.cached_property
    def _batches(self) -> FreeBatches:
        self.initialize()
        return FreeBatches(
            self.deallocations, driver.config, self._blocks, self._heap, self._device
        )

    def initialize(self) -> None:
        if not self.deallocations.memory_capacity:
            self.deallocations.memory_capacity = self.get_memory_info().total

    def memalloc(self, size: int) -> Any:
        if self._device.has_graphs():
            # This clears the queue and tries again if memory is short.
            address = self._attempt_allocation(lambda: self._allocate(size))
        else:
            address = self._allocate(size)
        context, pointer = weakref.proxy(self.context), CUdeviceptr(address)
        if address == 0:
            return driver.MemoryPointer(context, pointer, 0)
        self._batches.allocated(size)
        # Slices refer to the block only weakly, and count their references themselves.
        self.allocations[address] = block = driver.AutoFreePointer(
            context, pointer, size, finalizer=functools.partial(self._free, address, size)
        )
        return block.own()

    def _allocate(self, size: int) -> int:
        try:
            # Numba names no stream, neither here nor at the free.
            return self._blocks.allocate_for_any_stream(size)
        except OutOfMemoryError as error:
            raise driver.CudaAPIError(CUresult.CUDA_ERROR_OUT_OF_MEMORY, str(error)) from None

    def _free(self, address: int, size: int) -> None:
        self.allocations.pop(address, None)
        self._batches.free(address, size)

    def get_memory_info(self) -> Any:
        free, total = driver.driver.cuMemGetInfo()
        if drivers.behind_shim():  # It has answered for the heap already.
            return driver.MemoryInfo(free=free, total=total)
        free += self._blocks.idle_bytes()
        if (limit := self._heap.limit) is not None:
            free = min(free, max(limit - self._heap.stats().live_bytes, 0))
        return driver.MemoryInfo(free=free, total=total)

    def get_ipc_handle(self, memory: Any) -> Any:
        address = int(memory.handle)
        block = self._blocks.block_around(address) if self._heap.stitching else None
        source = self.context.device.get_device_identity()
        if block is None:
            # CUDA's handle stands for its own whole allocation, which may hold other blocks too.
            base, _ = _extents_by_driver(memory)
            handle = driver.driver.cuIpcGetMemHandle(base)
            return driver.IpcHandle(memory, handle, memory.size, source, offset=address - base)
        start, _ = block
        return ipc.offer(self._heap, memory, start, address - start, source)

    def reset(self) -> None:
        super().reset()
        # Programs reset in order to get memory back, and the context may be destroyed next.
        self._heap.trim()


_managers: weakref.WeakSet[HeapManager] = weakref.WeakSet()  # Those that have used their heap.
_numba_memory_manager = HeapManager  # What Numba looks for in the module that its setting names.


def answer_for_extents() -> None:
    """Make Numba's `device_extents` return the bounds of a block.

    The driver would return those of a whole page, and a fill of that range wipes other blocks.
    """

    @functools.wraps(_extents_by_driver)
    def device_extents(devmem: Any) -> Any:
        address = driver.device_pointer(devmem) or 0
        for manager in list(_managers):  # The array need not be on the current device.
            if block := manager._blocks.block_around(address):
                start, size = block
                return start, start + size
        return _extents_by_driver(devmem)

    driver.device_extents = device_extents


def take_over(context: Any) -> None:
    """Replace the manager of a context that is older than the installation."""
    earlier = context.memory_manager
    if isinstance(earlier, HeapManager):
        return
    context.memory_manager = manager = HeapManager(context=context)
    manager.allocations, manager.deallocations = earlier.allocations, earlier.deallocations
    if earlier.allocations:
        _adapters.warn_installed_after(
            "Numba had allocated on the GPU. Only later arrays use the heap."
        )
