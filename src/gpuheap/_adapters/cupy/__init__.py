"""CuPy on the heap."""

import functools

import cupy

from gpuheap import _adapters, _core
from gpuheap._adapters import devices, paging
from gpuheap._base import settings
from gpuheap.errors import Error


@functools.cache
def attach() -> None:
    if cupy.cuda.runtime.is_hip or not devices.expect_gpu():
        return
    earlier = cupy.get_default_memory_pool()
    if cupy.cuda.get_allocator() != earlier.malloc:
        raise Error("The program has given it another one. Leave out `set_allocator`.")

    if settings.observing():
        from gpuheap._adapters.cupy.observer import Observer

        cupy.cuda.set_allocator(Observer(earlier).malloc)
        return

    from gpuheap._adapters.cupy.device import HeapPool
    from gpuheap._adapters.cupy.pinned import PinnedHeapPool

    paging.expect_peers()
    pool = HeapPool()
    _take_over(earlier, pool)
    cupy._default_memory_pool = pool
    cupy.cuda.set_allocator(pool.malloc)
    _adapters.warn_if_replaced("CuPy", lambda: cupy.cuda.get_allocator() == pool.malloc)

    cupy.get_default_pinned_memory_pool().free_all_blocks()
    cupy._default_pinned_memory_pool = pinned = PinnedHeapPool()
    cupy.cuda.set_pinned_memory_allocator(pinned.malloc)


def _take_over(earlier: cupy.cuda.MemoryPool, pool: cupy.cuda.MemoryPool) -> None:
    for device in _core.gpus_in_use():
        with cupy.cuda.Device(device):
            earlier.free_all_blocks()
            if earlier.get_limit() > 0:
                pool.set_limit(earlier.get_limit())
            if earlier.used_bytes() > 0:
                devices.open_heap(device).on_pressure(lambda _: earlier.free_all_blocks())
                _adapters.warn_installed_after(
                    "CuPy had allocated on the GPU. Those arrays stay in CuPy's own pool, and only "
                    "later ones use the heap."
                )
