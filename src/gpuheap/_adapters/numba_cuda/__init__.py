"""Numba's CUDA target on the heap."""

import functools

from numba import cuda

from gpuheap import _adapters
from gpuheap._adapters import devices, paging
from gpuheap.errors import Error


@functools.cache
def attach() -> None:
    if not hasattr(cuda.cudadrv.driver, "set_memory_manager") or not devices.expect_gpu():
        return  # Numba's simulator has no `set_memory_manager`.
    if getattr(cuda, "implementation", None) != "NVIDIA":
        raise Error("Its built-in CUDA target is no longer developed. Install numba-cuda.")

    from numba.cuda.cudadrv import driver

    from gpuheap._adapters.numba_cuda import ipc, manager

    ipc.enable()  # A Numba that keeps its own allocator can still receive arrays.
    if driver.config.CUDA_MEMORY_MANAGER not in ("default", manager.__name__):
        raise Error("NUMBA_CUDA_MEMORY_MANAGER names another one. Unset it.")
    if driver._memory_manager not in (None, driver.NumbaCUDAMemoryManager, manager.HeapManager):
        raise Error("The program has given it another one. Leave out `set_memory_manager`.")

    paging.expect_peers()
    manager.answer_for_extents()
    driver.config.CUDA_MEMORY_MANAGER = manager.__name__
    driver.set_memory_manager(manager.HeapManager)
    for device in driver.driver.list_devices():
        if device.primary_context is not None:
            manager.take_over(device.primary_context)
    _adapters.warn_if_replaced("Numba", lambda: driver._memory_manager is manager.HeapManager)
