"""Programs whose libraries allocate, capture or share by CUDA's own calls."""

import ctypes
import multiprocessing
import sys


def _live_bytes():
    heap = sys.modules["gpuheap"].heap() if "gpuheap" in sys.modules else None
    return heap and heap.stats().live_bytes


def _add_one(handle, count):
    import cupy

    address = cupy.cuda.runtime.ipcOpenMemHandle(handle)
    memory = cupy.cuda.UnownedMemory(address, 4 * count, None, 0)
    cupy.ndarray(count, "f4", cupy.cuda.MemoryPointer(memory, 0))[:] += 1
    cupy.cuda.runtime.ipcCloseMemHandle(address)


def legacy_ipc_handle():
    import cupy

    count = 300_000
    arrays = [cupy.full(count, value, "f4") for value in (10, 20, 30)]
    cupy.cuda.runtime.deviceSynchronize()
    handle = cupy.cuda.runtime.ipcGetMemHandle(arrays[1].data.ptr)
    child = multiprocessing.get_context("spawn").Process(target=_add_one, args=(handle, count))
    child.start()
    child.join()
    return [cupy.unique(array).tolist() for array in arrays]


def native_capture_beside_libraries():
    """Memory changes libraries during a capture that only the driver is told of."""
    import cupy
    import numpy as np
    from numba import cuda

    driver, stream = ctypes.CDLL("libcuda.so.1"), cupy.cuda.Stream(non_blocking=True)
    handle, graph, runnable = ctypes.c_void_p(stream.ptr), ctypes.c_void_p(), ctypes.c_void_p()
    source, result = cuda.to_device(np.full(1 << 20, 5, "u1")), cupy.zeros(1 << 20, "u1")
    dropped = cupy.ones(64 << 20, "u1")
    cuda.synchronize()
    assert driver.cuStreamBeginCapture_v2(handle, 2) == 0  # The relaxed mode.
    ends = result.data.ptr, source.__cuda_array_interface__["data"][0]
    driver.cuMemcpyDtoDAsync_v2(*map(ctypes.c_void_p, ends), ctypes.c_size_t(1 << 20), handle)
    del dropped
    _taken = cuda.device_array(64 << 20, "u1")
    assert driver.cuStreamEndCapture(handle, ctypes.byref(graph)) == 0
    assert driver.cuGraphInstantiateWithFlags(ctypes.byref(runnable), graph, None) == 0
    del source  # Numba frees it only with its batch, so the graph can still read it.
    cuda.synchronize()
    _others = [cuda.to_device(np.zeros(1 << 20, "u1")) for _ in range(4)]
    assert driver.cuGraphLaunch(runnable, handle) == 0
    stream.synchronize()
    return cupy.unique(result).tolist()


def jax_arrays():
    import jax
    import jax.numpy as jnp

    jnp.ones(8).block_until_ready()
    before = _live_bytes()
    array = jnp.ones(64 << 20, "u1").block_until_ready()
    grown = _live_bytes() - before
    try:
        jnp.ones(2 << 30, "u1").block_until_ready()
    except jax.errors.JaxRuntimeError as error:
        return [grown >> 20, "RESOURCE_EXHAUSTED" in str(error), int(array[-1])]
    return None


def cupys_own_pool_and_cufft():
    import cupy

    pool, before = cupy.cuda.MemoryPool(), _live_bytes()
    _block = pool.malloc(32 << 20)
    grown = _live_bytes() - before
    return [grown >> 20, float(abs(cupy.fft.fft(cupy.ones(100_003))[0]).round())]


def pytorch_statistics():
    import torch

    tensor = torch.ones(64 << 20, dtype=torch.uint8, device="cuda")
    return [torch.cuda.memory_allocated() >> 20, _live_bytes() >> 20, int(tensor[-1])]


def rmm_job():
    """CuPy's arrays come from each of RMM's resources in turn."""
    import cupy
    import rmm
    from rmm.allocators.cupy import rmm_cupy_allocator

    cupy.cuda.set_allocator(rmm_cupy_allocator)
    plain, results = rmm.mr.CudaMemoryResource(), []
    pool = rmm.mr.PoolMemoryResource(plain, initial_pool_size=64 << 20)
    for resource in plain, pool, rmm.mr.CudaAsyncMemoryResource():
        rmm.mr.set_current_device_resource(resource)
        field = cupy.random.default_rng(0).random((1024, 1024))
        for _ in range(20):
            field = cupy.sort(field @ field.T / 512, axis=1) % 1
        results.append(float(field.sum()))
        del field
    return results
