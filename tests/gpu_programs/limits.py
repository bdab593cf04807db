"""What counts against the card, the limit and PyTorch's memory fraction."""

import contextlib
import ctypes
import gc
import subprocess
import tempfile
import threading
import weakref

import cupy
import torch
from gpu_programs.common import out_of_memory, raw

ADDRESSES_ONLY = """
#include <dlfcn.h>
void* take(long size, int device, void* stream) {
  void* address;
  int (*reserve)(void**, long, long, long, long) =
      dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuMemAddressReserve");
  reserve(&address, size, 0, 0, 0);
  return address;
}
void give(void* address, long size, int device, void* stream) {}
"""


def sleeping_pool():
    """Inference servers unmap their pools while they sleep, and PyTorch goes on counting those."""
    library = f"{tempfile.mkdtemp()}/asleep.so"
    command = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(command, input=ADDRESSES_ONLY, text=True, check=True)
    allocator = torch.cuda.memory.CUDAPluggableAllocator(library, "take", "give")
    pool = torch.cuda.MemPool(allocator._allocator)
    with torch.cuda.use_mem_pool(pool):
        asleep = raw(torch.cuda.mem_get_info()[1] - (700 << 20))
    # PyTorch would crash at exit, where it destroys these three in any order.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object([asleep, pool, allocator]))
    return (1 << 30) - cupy.empty(1 << 30, "uint8").nbytes


def allow_pytorch(nbytes):
    torch.cuda.set_per_process_memory_fraction(nbytes / torch.cuda.mem_get_info()[1])


def fraction_beside_cupy():
    """The fraction is PyTorch's alone, whether CuPy's memory is live or idle."""
    allow_pytorch(512 << 20)
    array = cupy.empty(1 << 30, "uint8")
    wrong = out_of_memory(lambda: raw(400 << 20)) is not None
    del array
    return wrong + (out_of_memory(lambda: raw(600 << 20)) is None)


def fraction_below_the_cache():
    """What was cached can be used until the cache is emptied, even if CuPy has taken it."""
    raw(400 << 20)
    torch.cuda.synchronize()
    _array = cupy.empty(400 << 20, "uint8")
    allow_pytorch(100 << 20)
    wrong = out_of_memory(lambda: raw(380 << 20)) is not None
    torch.cuda.empty_cache()
    return wrong + (out_of_memory(lambda: raw(380 << 20)) is None)


def reserve_beside_cupy():
    """Programs take what is reserved and not allocated for room that PyTorch can use."""
    _array, tensor = cupy.empty(1 << 30, "uint8"), raw(100 << 20)
    figures = torch.cuda.memory_reserved(), torch.cuda.max_memory_reserved()
    return sum(not 0 <= reserved - tensor.nbytes <= 32 << 20 for reserved in figures)


def collector_that_is_turned_off():
    """A shortage of PyTorch's leaves garbage alone, and one of CuPy's collects it."""
    gc.disable()
    cycle = [raw(1 << 20)]
    cycle.append(cycle)
    garbage = weakref.ref(cycle[0])
    del cycle
    out_of_memory(lambda: raw(1 << 40))
    wrong = garbage() is None
    with contextlib.suppress(MemoryError):
        cupy.empty(1 << 40, "uint8")
    return wrong + (garbage() is not None)


def fraction_with_pools_beside_threads():
    """Returns the peak MiB reserved, under a fraction of 2 GiB."""
    allow_pytorch(2 << 30)
    for _ in range(10):
        start, kept, pool = threading.Barrier(5), [], torch.cuda.MemPool()

        def fill(start=start, kept=kept):
            start.wait()
            while out_of_memory(lambda: kept.append(raw(150 << 20))) is None:
                pass

        threads = [threading.Thread(target=fill) for _ in range(4)]
        for thread in threads:
            thread.start()
        with torch.cuda.use_mem_pool(pool):
            fill()
            for thread in threads:
                thread.join()
        kept.clear()
        torch.cuda.empty_cache()
    return torch.cuda.max_memory_reserved() >> 20
