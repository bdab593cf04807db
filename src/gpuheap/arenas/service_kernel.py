"""An arena's service on a GPU: one kernel, compiled with NVRTC when the first arena is made."""

import ctypes

import numpy as np
from numpy.typing import NDArray

from gpuheap import _core
from gpuheap._base import nvrtc
from gpuheap.arenas.pages import divide_up

_THREADS = 128
SOURCE = b"""
#include <gpuheap/device/service.cuh>
using namespace gpuheap::device;

extern "C" __global__ void gpuheap_serve_arena(u64 handle, u32 request, u32 items, u64* words) {
  const u32 item = blockIdx.x * blockDim.x + threadIdx.x;
  if (item < items) serve({handle}, static_cast<Request>(request), item, words);
}
"""


class ServiceKernel:
    def __init__(self, heap: _core.Heap) -> None:
        self._kernel = nvrtc.load_kernel(heap.device, SOURCE, "gpuheap_serve_arena")
        self._stream = heap.stream()

    def serve(self, handle: int, request: int, items: int, words: NDArray[np.uint64]) -> None:
        # The kernel works on pinned memory, so that a heap at its limit can still be asked.
        # Entering the kernel makes its context current, so no other GPU gets one for that memory.
        with self._kernel, _core.alloc_pinned(words.nbytes, driver="cuda") as pinned:
            ctypes.memmove(pinned.ptr, words.ctypes.data, words.nbytes)
            blocks, arguments = divide_up(items, _THREADS), [handle, request, items, pinned.ptr]
            self._kernel.launch(blocks, _THREADS, self._stream.handle, arguments)
            self._stream.synchronize()
            ctypes.memmove(words.ctypes.data, pinned.ptr, words.nbytes)
