import multiprocessing
import pickle
import sys
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from numba import cuda
from numba.cuda.cudadrv import driver
from numba.cuda.cudadrv.driver import CudaAPIError

MiB = 1 << 20

np.row_stack = np.vstack  # numba-cuda 0.30 compiles nothing without it, and NumPy 2.5 dropped it.


@cuda.jit
def copy_after(milliseconds, source, target):
    for _ in range(milliseconds):
        cuda.nanosleep(1_000_000)
    for i in range(cuda.grid(1), source.size, cuda.gridsize(1)):
        target[i] = source[i]


@cuda.jit
def fill(array, value):
    for i in range(cuda.grid(1), array.size, cuda.gridsize(1)):
        array[i] = value


def raw(nbytes):
    return cuda.device_array(nbytes, "u1")


def slices_outlive_their_array():
    tail = cuda.to_device(np.arange(MiB))[MiB - 3 :]
    others = [cuda.to_device(np.zeros(MiB, int)) for _ in range(3)]
    on_host = np.zeros(3, int)
    copy_after[1, 3](0, tail, on_host)
    return [on_host.tolist(), len(others), raw(0).size]


def fills_by_the_size_of_an_allocation():
    arrays = [cuda.to_device(np.ones(10, "u4")) for _ in range(3)]
    size = driver.device_memory_size(arrays[1])
    driver.device_memset(arrays[1], 0, size)
    return [size, *(int(array.copy_to_host().sum()) for array in arrays)]


def streams_keep_their_arrays():
    reader, writer = cuda.stream(), cuda.stream()
    source, target = raw(8 * MiB), raw(8 * MiB)
    fill[64, 256](source, 1), copy_after[64, 256](0, source, target), fill[64, 256](target, 0)
    cuda.synchronize()
    copy_after[64, 256, reader](300, source, target)
    del source
    for other in [raw(8 * MiB) for _ in range(4)]:
        fill[64, 256, writer](other, 7)
    cuda.synchronize()
    return int(target.copy_to_host().sum())


def runs_out():
    try:
        raw(1 << 40)
    except CudaAPIError as error:
        return [int(error.code), raw(MiB).size]
    return None


def free_memory():
    kept, _ = raw(256 * MiB), raw(128 * MiB).size
    return [cuda.current_context().get_memory_info().free, kept.size]


def extents_of_neighbours():
    return [end - start for start, end in map(driver.device_extents, [raw(4096), raw(4096)])]


def scratch_of_a_graph():
    """The freed array stays valid for as long as it waits in Numba's queue."""
    from cuda.bindings import driver as bindings

    stream, scratch = cuda.stream(), raw(4 * MiB)
    handle = int(stream.handle)
    bindings.cuStreamBeginCapture(handle, bindings.CUstreamCaptureMode(0))
    bindings.cuMemsetD8Async(scratch.__cuda_array_interface__["data"][0], 9, scratch.size, handle)
    _, graph = bindings.cuStreamEndCapture(handle)
    _, executable = bindings.cuGraphInstantiate(graph, 0)
    del scratch
    cuda.synchronize()
    others = [cuda.to_device(np.ones(4 * MiB, "u1")) for _ in range(3)]
    cuda.synchronize()
    (status,) = bindings.cuGraphLaunch(executable, handle)
    stream.synchronize()
    return [int(status), *(int(other.copy_to_host().max()) for other in others)]


def returns_its_memory():
    """Whether the driver has the memory again, after a large array and after a cleared queue."""

    def free_bytes():
        return driver.driver.cuMemGetInfo()[0]

    context = cuda.current_context()
    before = free_bytes()
    raw(before // 3)
    after_large = free_bytes()
    raw(1024 * MiB)
    context.memory_manager.deallocations.clear()
    return [before - free < 512 * MiB for free in (after_large, free_bytes())]


def resets_and_closes():
    def round_trip():
        return int(cuda.to_device(np.ones(4 * MiB, "u1")).copy_to_host().sum())

    sums, kept = [round_trip(), round_trip()], raw(MiB)
    cuda.current_context().reset()
    sums += round_trip(), kept.size
    cuda.close()
    try:
        sums.append(round_trip())
    except CudaAPIError as error:  # Some releases of Numba cannot start again.
        sums.append(str(error))
    return sums


def _double(handle):
    with handle as array:
        seen = array.copy_to_host()
        array.copy_to_device(2 * seen)
        cuda.synchronize()
    return int(seen.sum())


def sends_arrays():
    holes = [raw(8 * MiB) for _ in range(6)][::2]
    arrays = [cuda.to_device(np.ones(count, "u1")) for count in (100, 20 * MiB)]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        seen = list(child.map(_double, [array[10:].get_ipc_handle() for array in arrays]))
    return [len(holes), seen, [int(array.copy_to_host().sum()) for array in arrays]]


def sends_arrays_after_install():
    """The child is not on the heap."""
    import gpuheap

    gpuheap.install()
    assert b"gpuheap._adapters" not in pickle.dumps(raw(100).get_ipc_handle())
    return sends_arrays()


def installs_late():
    import warnings

    import gpuheap

    older = cuda.to_device(np.ones(MiB, "u1"))
    with warnings.catch_warnings(record=True) as heard:
        gpuheap.install()
    newer = raw(MiB)
    newer.copy_to_device(older)
    del older
    live = sys.modules["gpuheap"].heap().stats().libraries["numba"].live_bytes
    return [int(newer.copy_to_host().sum()), live, str(heard[0].message)]
