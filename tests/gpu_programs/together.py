"""Programs that use several libraries."""

import itertools

import cupy
import numpy as np
import torch
from cuda.core import Device
from cuda.core.utils import StridedMemoryView
from numba import cuda

import gpuheap


def share_of_card(share):
    return int(share * torch.cuda.mem_get_info()[1])


def take_turns():
    nbytes = share_of_card(0.6)
    Device().set_current()
    turns = [
        lambda: torch.empty(nbytes, dtype=torch.uint8, device="cuda"),
        lambda: cupy.empty(nbytes, "u1"),
        lambda: cuda.device_array(nbytes, "u1"),
        lambda: Device().allocate(nbytes, stream=Device().default_stream),
    ]
    last_bytes = []
    for value, allocate in enumerate([*turns, turns[0]]):
        view = cupy.from_dlpack(_with_dlpack(allocate()))
        view.fill(value)
        last_bytes.append(int(view[-1]))
        del view
    stats = gpuheap.heap().stats()
    shares = {name: round(own.peak_live_bytes / nbytes) for name, own in stats.libraries.items()}
    return [last_bytes, shares, stats.peak_held_bytes / nbytes]


def jax_gives_way():
    import jax.numpy as jnp

    nbytes, before = share_of_card(0.6), torch.cuda.mem_get_info()[0]
    jnp.ones(10).block_until_ready()
    taken_at_start = before - torch.cuda.mem_get_info()[0]
    # Or the pool would give its memory back at the next synchronization, asked or not.
    runtime = cupy.cuda.runtime
    threshold = runtime.cudaMemPoolAttrReleaseThreshold
    runtime.memPoolSetAttribute(runtime.deviceGetDefaultMemPool(0), threshold, 2**63)
    cycle = [jnp.zeros(nbytes // 32, "f4").block_until_ready() for _ in range(8)]
    cycle.append(cycle)
    del cycle
    return [taken_at_start / nbytes, cupy.empty(nbytes, "u1").size == nbytes]


def _with_dlpack(array):
    return array if hasattr(array, "__dlpack__") else cupy.asarray(array)


def _with_interface(array):
    return array if hasattr(array, "__cuda_array_interface__") else cupy.from_dlpack(array)


def _core_buffer(values):
    buffer = Device().allocate(values.nbytes, stream=Device().default_stream)
    cupy.from_dlpack(buffer).set(values)
    return buffer


def _gpuheap_view(values):
    buffer = gpuheap.heap().alloc(values.nbytes)
    buffer.upload(values)
    return buffer.view("int8", values.shape)


def _read(ptr, nbytes):
    out = np.empty(nbytes, "i1")
    cupy.cuda.runtime.deviceSynchronize()
    cupy.cuda.runtime.memcpy(out.ctypes.data, ptr, nbytes, cupy.cuda.runtime.memcpyDeviceToHost)
    return out


def every_pair():
    """Return, for each pair, whether the taker has the maker's address and the content lasts."""
    import jax.numpy as jnp

    Device().set_current()
    makers = {
        "torch": lambda values: torch.tensor(values, device="cuda"),
        "cupy": cupy.asarray,
        "numba": cuda.to_device,
        "cuda.core": _core_buffer,
        "jax": jnp.asarray,
        "gpuheap": _gpuheap_view,
    }
    takers = {
        "torch": lambda array: torch.from_dlpack(_with_dlpack(array)),
        "cupy": lambda array: cupy.from_dlpack(_with_dlpack(array)),
        "numba": lambda array: cuda.as_cuda_array(_with_interface(array)),
        "cuda.core": lambda array: StridedMemoryView.from_any_interface(array, stream_ptr=1),
        "jax": lambda array: jnp.from_dlpack(_with_dlpack(array)),
    }

    def address(array):
        if isinstance(array, StridedMemoryView):
            return array.ptr
        return _with_interface(array).__cuda_array_interface__["data"][0]

    values, outcomes = np.arange(1 << 20).astype("i1"), {}
    for (maker, make), (taker, take) in itertools.product(makers.items(), takers.items()):
        made = make(values)
        ptr, taken = address(made), take(made)
        del made
        others = [make(np.zeros_like(values)) for _ in range(2)]
        intact = np.array_equal(_read(ptr, values.size), values)
        outcomes[f"{maker} to {taker}"] = address(taken) == ptr and intact
        del others
    return outcomes
