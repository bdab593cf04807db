"""Numba's external memory manager. Pinned, mapped and managed memory stay with its base class."""

import contextlib
import functools
import weakref
from typing import Any

from cuda.bindings.driver import CUdeviceptr, CUresult
from numba.cuda.cudadrv import driver

from gpuheap import _core, adapters
from gpuheap.adapters import devices
from gpuheap.adapters.numba_cuda import ipc
from gpuheap.errors import Error, OutOfMemoryError
from gpuheap.heaps import Heap


class HeapManager(driver.GetIpcHandleMixin, driver.HostOnlyCUDAMemoryManager):  # type: ignore[misc]
    interface_version = 1
    _frees_in_batch = 0

    @functools.cached_property
    def _heap(self) -> Heap:
        device = self.context.device  # A bare `CUdevice`, in a context that another library made.
        heap = devices.open_heap(int(getattr(device, "id", device)))
        # Managed memory waits there for a batch to fill.
        heap.on_pressure(lambda _: self.deallocations.clear())
        return heap

    @functools.cached_property
    def _blocks(self) -> _core.LibraryHeap:
        _managers.add(self)
        return _core.LibraryHeap(self._heap, "numba")

    def initialize(self) -> None:
        if not self.deallocations.memory_capacity:
            self.deallocations.memory_capacity = self.get_memory_info().total

    def memalloc(self, size: int) -> Any:
        try:
            # Numba names no stream, neither here nor at the free.
            address = self._blocks.allocate_for_any_stream(size)
        except OutOfMemoryError as error:
            raise driver.CudaAPIError(CUresult.CUDA_ERROR_OUT_OF_MEMORY, str(error)) from None
        context, pointer = weakref.proxy(self.context), CUdeviceptr(address)
        if address == 0:
            return driver.MemoryPointer(context, pointer, 0)
        # Slices refer to the block only weakly, and count their references themselves.
        self.allocations[address] = block = driver.AutoFreePointer(
            context, pointer, size, finalizer=functools.partial(self._free, address)
        )
        return block.own()

    def _free(self, address: int) -> None:
        self.allocations.pop(address, None)
        self._blocks.free(address)
        # Numba would free a batch here, and wait for the device to do so.
        self._frees_in_batch += 1
        full = self._frees_in_batch > driver.config.CUDA_DEALLOCS_COUNT
        if full and not self.deallocations.is_disabled:
            self._frees_in_batch = 0
            with contextlib.suppress(Error):  # The next allocation raises it.
                self._blocks.hold_back_frees()

    def get_memory_info(self) -> Any:
        free, total = driver.driver.cuMemGetInfo()
        free += self._blocks.idle_bytes()
        if (limit := self._heap.limit) is not None:
            free = min(free, max(limit - self._heap.stats().live_bytes, 0))
        return driver.MemoryInfo(free=free, total=total)

    def get_ipc_handle(self, memory: Any) -> Any:
        address = int(memory.handle)
        block = self._blocks.block_around(address) if self._heap.stitching else None
        if block is None:
            return super().get_ipc_handle(memory)
        source = self.context.device.get_device_identity()
        start, _ = block
        return ipc.offer(self._heap, memory, start, address - start, source)

    def size_of_block(self, address: int) -> int | None:
        block = self._blocks.block_around(address)
        return block and block[1]

    def reset(self) -> None:
        super().reset()
        # Programs reset in order to get memory back, and the context may be destroyed next.
        self._heap.trim()


_managers: weakref.WeakSet[HeapManager] = weakref.WeakSet()  # Those that have used their heap.
_numba_memory_manager = HeapManager  # What Numba looks for in the module that its setting names.


def answer_for_sizes() -> None:
    """The driver would give the size of a whole page, and a fill of that wipes other blocks."""
    ask_driver = driver.device_memory_size

    @functools.wraps(ask_driver)
    def device_memory_size(devmem: Any) -> Any:
        if getattr(devmem, "_cuda_memsize_", None) is None:
            address = driver.device_pointer(devmem) or 0
            for manager in list(_managers):  # The array need not be on the current device.
                if size := manager.size_of_block(address):
                    return size
        return ask_driver(devmem)

    driver.device_memory_size = device_memory_size


def take_over(context: Any) -> None:
    """Replace the manager of a context that is older than the installation."""
    earlier = context.memory_manager
    if isinstance(earlier, HeapManager):
        return
    context.memory_manager = manager = HeapManager(context=context)
    manager.allocations, manager.deallocations = earlier.allocations, earlier.deallocations
    if earlier.allocations:
        adapters.warn(
            "gpuheap was installed after Numba had allocated on the GPU. Only later arrays use "
            "the heap. Call gpuheap.install() first, or use `gpuheap run`."
        )
